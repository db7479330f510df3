"""Patch each head of GPT-2 small on the indirect-object task, beside the circuit of Wang et al. (arXiv 2211.00593)."""

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import anchor_hooks as ah

NAME = "openai-community/gpt2"
NAMES = ["John", "Mary", "Tom", "James", "Anna", "Paul", "Sarah", "David", "Kate", "Mark", "Laura", "Peter"]
SCENES = [("store", "drink"), ("park", "ball"), ("school", "book"), ("office", "ring")]
CIRCUIT = {"name movers": [(9, 9), (9, 6), (10, 0)], "negative name movers": [(10, 7), (11, 10)]}

rng = np.random.default_rng(0)
clean, corrupted, receivers, givers = [], [], [], []
for number, (place, gift) in enumerate(SCENES * 8):
    giver, receiver, *strangers = map(str, rng.choice(NAMES, 5, replace=False))
    sentence = f"When {{}} and {{}} went to the {place}, {{}} gave a {gift} to"
    clean.append(sentence.format(*[giver, receiver][:: 1 if number // 4 % 2 else -1], giver))
    corrupted.append(sentence.format(*strangers))
    receivers.append(receiver)
    givers.append(giver)

# As in the paper, a head of the clean run takes its output from a sentence with three other names.
model = ah.adapt(AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME))
metric = ah.metrics.logit_diff(receivers, givers)
patched = ah.patch_map(model, corrupted, clean, metric, point="z", positions=-1, progress=True)
change = (patched.mean("line") / patched.unpatched.mean() - 1).to_series().sort_values()

print(f"The clean logit difference is {patched.unpatched.mean():.2f}. The largest changes in it:")
print(change.iloc[[*range(8), *range(-4, 0)]].round(3).to_string())
for role, heads in CIRCUIT.items():
    print(
        role,
        *(f"{head}: {change[head]:+.3f}, rank {change.index.get_loc(head) + 1} of 144" for head in heads),
        sep="\n  ",
    )
