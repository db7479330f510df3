"""What projecting at every slice adds to distilgpt2, beside other ways of doing it, and what a sweep saves.

    pip install nnsight scikit-learn && pip install --no-deps steering-vectors  # which pins an older transformers
    python examples/benchmarks/language_models.py

Each way is timed in turns with the same call unedited, on the model class that it works with. Prints Markdown.
"""

import statistics
import time
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import nnsight
import torch
import transformers
from steering_vectors import SteeringVector, ablation_operator
from transformer_lens.model_bridge import TransformerBridge

import anchor_hooks as ah

NAME, NEW_TOKENS = "distilbert/distilgpt2", 16
torch.set_grad_enabled(False)
bridge = TransformerBridge.boot_transformers(NAME, device="cpu").eval()
plain = transformers.AutoModelForCausalLM.from_pretrained(NAME)
traced = nnsight.TransformersModel(NAME, task="text-generation", dispatch=True)
subspace = ah.Subspace.random(768)
edit, vector = ah.Project(subspace), subspace.basis[0]
on_outputs = edit.at(range(1, 7))  # what the other libraries edit
tokens = torch.randint(50_000, (4, 64), generator=torch.Generator().manual_seed(0))
GREEDY = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
HF_GREEDY = GREEDY | {"min_new_tokens": NEW_TOKENS, "pad_token_id": 50256}


def project(states, hook=None):
    return states - (states @ vector)[..., None] * vector


@contextmanager
def by_hand():
    with ExitStack() as stack:
        for block in plain.transformer.h:
            stack.enter_context(block.register_forward_hook(lambda module, args, states: project(states)))
        yield


def with_nnsight(ids, generate):
    if generate:
        with traced.generate(ids, **HF_GREEDY) as tracer:
            for _ in tracer.iter[:NEW_TOKENS]:
                for block in traced.transformer.h:
                    block.output = project(block.output)
    else:
        with traced.trace(ids):
            for block in traced.transformer.h:
                block.output = project(block.output)


def on_bridge(context, ids, generate):
    with context():
        return bridge.generate(ids, stop_at_eos=False, verbose=False, **GREEDY) if generate else bridge(ids)


def on_plain(context, ids, generate, model=plain):
    with context():
        return model.generate(ids, attention_mask=torch.ones_like(ids), **HF_GREEDY) if generate else model(ids)


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def added(edited, unedited, rounds):
    """The median of paired ratios in percent, and that median's standard error."""
    ratios = []
    for turn in range(-2, rounds):
        times = {call: seconds(call) for call in ((edited, unedited) if turn % 2 else (unedited, edited))}
        ratios += [100 * (times[edited] / times[unedited] - 1)] * (turn >= 0)
    low, middle, high = statistics.quantiles(ratios)
    return f"{middle:+.1f}% ± {0.93 * (high - low) / rounds**0.5:.1f}"


names = ["blocks.0.hook_resid_pre", *(f"blocks.{layer}.hook_resid_post" for layer in range(6))]
steering = SteeringVector(dict.fromkeys(range(6), vector))
unedited_bridge, unedited_plain = partial(on_bridge, nullcontext), partial(on_plain, nullcontext)
ways = {
    "anchor_hooks, plain model": (partial(on_plain, partial(on_outputs.applied, ah.adapt(plain))), unedited_plain),
    "a hand-written PyTorch hook": (partial(on_plain, by_hand), unedited_plain),
    "anchor_hooks, bridge": (partial(on_bridge, partial(edit.applied, bridge)), unedited_bridge),
    "a hand-written TransformerLens hook": (
        partial(on_bridge, lambda: bridge.hooks([(n, project) for n in names])),
        unedited_bridge,
    ),
    "steering-vectors": (
        partial(on_plain, partial(steering.apply, plain, operator=ablation_operator())),
        unedited_plain,
    ),
    "nnsight": (with_nnsight, unedited_plain),
}
jobs = {"forward, 1 × 16": (tokens[:1, :16], False, 150), "forward, 4 × 64": (tokens, False, 50)}
jobs[f"{NEW_TOKENS} cached tokens"] = (tokens[:1, :16], True, 40)
print("| time added by | " + " | ".join(jobs) + " |\n" + "| --- " * (len(jobs) + 1) + "|")
for name, calls in ways.items():
    cells = [
        added(*(partial(call, ids, generate) for call in calls), rounds) for ids, generate, rounds in jobs.values()
    ]
    print(f"| {name} | " + " | ".join(cells) + " |", flush=True)

prompts, edits = tokens.view(16, 16), [edit.at(index) for index in range(7)]


def loop():
    logits = torch.stack([bridge.run_with_hooks(prompts, fwd_hooks=[(name, project)])[:, -1] for name in names])
    return logits[..., 5] - logits[..., 6]


def sweep(model):
    return torch.tensor(ah.sweep(model, prompts, edits, {"gap": ah.metrics.logit_diff(5, 6)}).gap.values)


print()
for name, model in {"bridge": bridge, "plain model": plain}.items():
    torch.testing.assert_close(sweep(model), loop(), atol=1e-3, rtol=0)
    timed = [(seconds(loop), seconds(partial(sweep, model))) for _ in range(5)]
    looped, swept = map(statistics.median, zip(*timed, strict=True))
    print(f"Seven edits, {name}: {looped:.2f} s in a loop, {swept:.2f} s swept, {looped / swept:.1f}×.")
