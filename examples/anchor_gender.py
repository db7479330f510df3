"""Anchor grammatical gender in distilgpt2 with the loss hooks, suppress it, and compare that with a tuned LEACE."""

import time

import gender_task as task
import torch
from tqdm.auto import trange

import anchor_hooks as ah

SLICES, BATCH, KL_BUDGET = range(1, 6), 16, 0.02
options, original, model = task.options(__doc__), task.load(), task.load()
steps, passages = (2, 12) if options.quick else (240, 384)

# The two ends of one direction that is chosen in advance, each with the tokens that belong there.
axis = ah.Subspace.random(model.cfg.d_model)
ends = [ah.Anchor(ah.Subspace.from_vectors(sign * axis.basis)).at(SLICES) for sign in (1, -1)]
words = [[f" {case(pair[side])}" for pair in task.FIT + task.PRONOUNS for case in (str, str.title)] for side in (0, 1)]
ids = [[model.to_tokens(word, prepend_bos=False)[0] for word in each] for each in words]
ids = [torch.cat([tokens for tokens in each if len(tokens) == 1]) for each in ids]
keep_clear = ah.AntiSubspace(axis).at(SLICES)

# Half of the corpus opens with a gendered noun, so that every batch has labels.
male, female = task.sides(task.FIT, task.FIT_TEMPLATES)
starts = male + female + ["The", "In", "A", "It", "This", "We"] * 24
corpus = task.sample(starts[::18] if options.quick else starts * 6, 32, seed=1)

started = time.perf_counter()
model.requires_grad_(False)
trained = list(model.blocks.requires_grad_(True).parameters())
optimizer = torch.optim.Adam(trained, lr=2e-4, betas=(0.9, 0.95))
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1) * (1 - step / steps))
for _ in (bar := trange(steps, desc="Anchoring")):
    tokens = corpus[torch.randint(len(corpus), (BATCH,))]
    with torch.no_grad():
        target = original(tokens).log_softmax(-1)
    with ah.record(model) as stream:
        kl = ah.metrics.kl_divergence(target, model(tokens).log_softmax(-1)).mean()
    labelled = [torch.isin(tokens, each) for each in ids]
    pull = sum(anchor(stream, mask) for anchor, mask in zip(ends, labelled, strict=True)) / 2
    optimizer.zero_grad()
    (kl + 0.3 * pull + keep_clear(stream, ~(labelled[0] | labelled[1]))).backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    schedule.step()
    bar.set_postfix(kl=kl.item(), pull=pull.item())
print(f"Fine-tuned for {time.perf_counter() - started:.0f} s.")

fit_text, tune_text, text = task.unrelated_text(original, passages, seed=0).tensor_split(
    [passages // 3, passages * 5 // 12]
)
for name, nouns in (("labelled", task.FIT), ("unseen", task.TEST)):
    placed = ah.alignment(ah.cache_stream(model, [f"The {noun}" for pair in nouns for noun in pair]), axis)
    at_noun = placed.sel(slice=list(SLICES), position=2).mean("slice").values
    print(f"Alignment of {name} nouns: male {at_noun[::2].mean():+.2f}, female {at_noun[1::2].mean():+.2f}")


def tuned(target, candidates):
    """The edit that leaves the least gap on the tuning nouns, among those within the KL budget."""
    candidates = {name: edit.at(positions=task.AFTER_BOS) for name, edit in candidates.items()}
    results = task.evaluate(target, candidates, task.TUNE, tune_text)
    within = results.kl <= max(KL_BUDGET, float(results.kl.min()))
    best = results.gap.where(within).idxmin().item()
    return {best: candidates[best]}


spans = {"1-5": SLICES} if options.quick else {"all": slice(None), "1-5": SLICES, "1-2": [1, 2], "3-5": [3, 4, 5]}
settings = [(f"{strength} at {name}", strength, span) for strength in (1, 1.5) for name, span in spans.items()]
both_ends = dict.fromkeys(range(7), axis)
suppression = {f"project {name}": ah.Project(axis, strength).at(span) for name, strength, span in settings}
suppression |= {
    f"lobe {name}": task.two_sided_lobe(both_ends, 0.1, strength).at(span) for name, strength, span in settings
}
fits = dict(
    zip(("nouns", "nouns among text"), (fit.leace() for fit in task.fit_gender(original, fit_text)), strict=True)
)
leace = {
    f"LEACE on {on} {name}": ah.Project(fit, strength).at(span)
    for on, fit in fits.items()
    for name, strength, span in settings
}

plain = {"project 1 at 1-5": ah.Project(axis).at(SLICES, task.AFTER_BOS)}
chosen = {"clean": None} | plain | tuned(model, suppression)
print("The anchored model, with KL from its own clean pass:")
task.show(task.evaluate(model, chosen, task.TEST, text))
print("The same on the labelled nouns:")
task.show(task.evaluate(model, chosen, task.FIT, tune_text))
print("The original model. The last row is the fine-tune's own cost:")
task.show(task.evaluate(original, {"clean": None} | tuned(original, leace) | {"anchored": model}, task.TEST, text))
