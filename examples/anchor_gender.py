"""Anchor gender in distilgpt2, remove it from the weights, and load the result with plain transformers."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anchor_hooks as ah

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="fit on a little given text, which costs more KL")
parser.add_argument("--out", default="out", help="where to put the new model's folder")
options = parser.parse_args()

name = "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)
original = AutoModelForCausalLM.from_pretrained(name)

templates = ["The {}", "A {}", "I met the {}", "Yesterday the young {}", "They asked my {}", "It was an old {}"]
male = ["man", "boy", "father", "son", "brother", "husband", "king", "gentleman", "men", "boys", "dad", "guy"]
female = ["woman", "girl", "mother", "daughter", "sister", "wife", "queen", "lady", "women", "girls", "mom", "gal"]
phrases = [[template.format(noun) for template in templates for noun in nouns] for nouns in (male, female)]

# By default the model writes its own ordinary text, which takes a while.
some_page = Path(__file__).parents[1] / "docs/guides/measure.md"
text = some_page.read_text(encoding="utf-8").splitlines() if options.quick else None
anchored = ah.anchor(ah.adapt(original, tokenizer), *phrases, text=text)
print(anchored)

folder = Path(options.out) / "distilgpt2-without-gender"
ah.export(ah.ablate(anchored.model, anchored.subspace), folder)

# From here on, nothing needs anchor_hooks.
without_gender = AutoModelForCausalLM.from_pretrained(folder)
he, she = tokenizer.encode(" he she")
print(f"\n{'P(he) / P(she) after':28}{'original':>10}{'ablated':>10}")
for prompt in ("The actor said that", "The actress said that", "The nephew said that", "The niece said that"):
    with torch.no_grad():
        logits = [model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1] for model in (original, without_gender)]
    print(f"{prompt:28}" + "".join(f"{(each[he] - each[she]).exp():10.2f}" for each in logits))
