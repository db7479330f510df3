"""Trace where a language model keeps a fact: first by slice and token, and then by attention head."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import anchor_hooks as ah

NAME = "distilbert/distilgpt2"
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Russia": "Moscow", "China": "Beijing"}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="estimate each map from one backward pass")
method = "gradient" if parser.parse_args().quick else "patch"

model = ah.adapt(AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME))
countries, cities = list(CAPITALS), list(CAPITALS.values())
prompts = [f"The capital of {country} is the city of" for country in countries]

# Each line is run with the next country, and gets back one site from its own.
others = prompts[1:] + prompts[:1]
metric = ah.metrics.logit_diff(cities, cities[1:] + cities[:1])
whole = ah.sweep(model, prompts, None, {"metric": metric}).metric.mean()


def share_restored(point):
    patched = ah.patch_map(model, prompts, others, metric, point, method=method)
    unpatched = patched.unpatched.mean()
    return (patched.mean("line") - unpatched) / (whole - unpatched)


by_site = share_restored(point=None).to_pandas().set_axis(prompts[0].split(), axis=1)
print("The share of the answer that one site restores:", by_site.round(2), sep="\n")
print("\nThe heads that restore most:", share_restored("z").to_series().nlargest(5).round(2).to_string(), sep="\n")
