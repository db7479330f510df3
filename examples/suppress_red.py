"""Remove red from an anchored model, and measure what that did."""

import anchor_hooks as ah

model = ah.load("either-t100", seed=0)
lines = ah.colors.probe_lines()
suppress = ah.Project(ah.Subspace.axis(0, d_model=64))

for prompt in ("cf00 + c3cc =", "c00f + c663 ="):
    with suppress.applied(model):
        edited = model.generate(prompt, 1, do_sample=False)
    print(f"{model.generate(prompt, 1, do_sample=False)}   suppressed: {edited}")

clean, cache = ah.cache_stream(model, lines.tokens), ah.cache_stream(model, lines.tokens, suppress)
accuracy = ah.accuracy(cache, lines.answer_tokens)
print(f"Accuracy: {accuracy[lines.red].mean():.3f} on red lines, {accuracy[lines.nonred].mean():.3f} on non-red ones.")

bound = ah.write_bound(clean, suppress, lines=lines.nonred)
write = ah.order_statistic(ah.writes(cache).isel(line=lines.nonred))
print("The 99th-percentile non-red write, over the bound that the clean pass predicted:")
print((write / bound).swap_dims(position="role").to_pandas().round(2))
