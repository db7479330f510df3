"""`patch_map` and `generate` beside the loops that they replace, and the time of `tune` and `audit`.

    pip install --no-deps steering-vectors  # which pins an older transformers
    python examples/benchmarks/questions.py [patching] [generating] [checking]

Rivals are timed in turns, and their results are compared first. Prints Markdown.
"""

import statistics
import sys
import time
from functools import partial

import numpy as np
import torch
import transformers
from steering_vectors import SteeringVector
from transformer_lens import patching as lens_patching
from transformer_lens.model_bridge import TransformerBridge

import anchor_hooks as ah

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["Describe the sea.", "Tell me a story about a fox.", "How do I bake bread?", "Why is the sky blue?"]
ROUNDS = 2
torch.set_grad_enabled(False)


def both_classes(name):
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    return {
        "plain": ah.adapt(plain, tokenizer),
        "bridge": TransformerBridge.boot_transformers(name, device="cpu").eval(),
    }


def random_ids(*shape, seed=0):
    return torch.randint(1000, 40_000, shape, generator=torch.Generator().manual_seed(seed))


def race(job, calls, compare=None):
    """Print the median seconds of each call. With `compare`, the first is the rival."""
    seconds, results = {name: [] for name in calls}, {}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            results[name] = call()
            seconds[name].append(time.perf_counter() - start)
    rival = next(iter(calls))
    cells = []
    for name, each in seconds.items():
        cells.append(f"{name} {statistics.median(each):.2f} s")
        if compare and name != rival:
            ratio = statistics.median(seconds[rival]) / statistics.median(each)
            cells[-1] += f", {ratio:.1f}× ({compare(results[rival], results[name])})"
    print(f"| {job} | {' | '.join(cells)} |", flush=True)


def patching():
    models = both_classes(GPT2)
    rivals = {None: lens_patching.get_act_patch_resid_pre, "z": lens_patching.get_act_patch_attn_head_out_all_pos}

    def by_lens(point, source, target):
        cache = models["bridge"].run_with_cache(source)[1]
        return rivals[point](models["bridge"], target, cache, lambda x: (x[:, -1, 5] - x[:, -1, 6]).mean()).numpy()

    def ours(model, point, source, target, method="patch"):
        return ah.patch_map(model, source, target, ah.metrics.logit_diff(5, 6), point, method=method).mean("line")

    def largest_error(theirs, found):
        return f"within {abs(theirs - found.values[: len(theirs)]).max():.0e}"

    for point, shape in [(None, (4, 15)), ("z", (4, 15)), (None, (1, 6)), ("z", (12, 20))]:
        lines = point, random_ids(*shape), random_ids(*shape, seed=1)  # no token is shared, which is our worst case
        calls = {name: partial(ours, model, *lines) for name, model in models.items()}
        race(f"{point or 'stream'}, {shape}", {"TransformerLens": partial(by_lens, *lines)} | calls, largest_error)
        race("by gradient", {name: partial(call, method="gradient") for name, call in calls.items()})


def generating():
    models = both_classes(SMOL)
    plain, direction = models["plain"], ah.Subspace.random(576)

    def loop(chats, settings, count):
        tokenizer = plain.tokenizer
        batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        texts = []
        for layer, amount in settings:
            with SteeringVector({layer: direction.basis[0]}).apply(plain.model, multiplier=amount):
                written = plain.model.generate(**batch, max_new_tokens=count, do_sample=False)
            texts.append(tokenizer.batch_decode(written[:, batch["input_ids"].shape[1] :], skip_special_tokens=True))
        return np.array(texts, dtype=object)

    def ours(model, chats, settings, count, fluency=False):
        edits = [ah.Steer(direction, amount).at(layer + 1) for layer, amount in settings]
        return ah.generate(model, chats, edits, max_new_tokens=count, fluency=fluency, progress=False).text.values

    for layers, amounts, prompts, count in [([10, 14, 18, 22], [-60, -30, 30, 60], 4, 32), ([14], [-30, 30], 1, 8)]:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS[:prompts]]
        job = chats, [(layer, amount) for layer in layers for amount in amounts], count
        calls = {"steering-vectors": partial(loop, *job)} | {
            name: partial(ours, each, *job) for name, each in models.items()
        }
        calls["plain, with fluency"] = partial(ours, plain, *job, fluency=True)
        name = f"{len(job[1])} edits × {prompts} chats × {count} tokens"
        race(name, calls, lambda theirs, found: f"{(theirs == found).sum()} of {found.size} equal")


def checking():
    models, direction = both_classes(GPT2), ah.Subspace.random(768)
    grid = ah.Grid(lambda depth, amount: ah.Steer(direction, amount).at(depth), depth=[2, 4], amount=[1, 2, 4, 8])
    for count in (40, 400):
        lines, text, metric = random_ids(count, 8), random_ids(8, 32, seed=1), ah.metrics.logit_diff(5, 6)
        tune = partial(ah.tune, grid=grid, lines=lines, metric=metric, text=text, max_kl=10, progress=False)
        audit = partial(ah.audit, edit=ah.Project(direction), lines=lines, labels=lines[:, -1] > 20_000, text=text)
        race(f"tune 8 edits, {count} lines", {name: partial(tune, model) for name, model in models.items()})
        race(f"audit, {count} lines", {name: partial(audit, model, progress=False) for name, model in models.items()})


for part in (patching, generating, checking):
    if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
        part()
