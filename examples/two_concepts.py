"""Anchor red and green on two axes of one model, and remove each alone."""

import argparse

import numpy as np

import anchor_hooks as ah

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=100)
concepts = {"red": ah.Concept(ah.colors.redness, axis=0), "green": ah.Concept(ah.colors.greenness, axis=1)}
model = ah.train(ah.Recipe("red-green", tuple(concepts.values()), epochs=parser.parse_args().epochs), seed=0)

lines = ah.colors.probe_lines()
red, green = (np.array(each.strengths)[[lines.op1, lines.op2]].max(0) for each in concepts.values())
groups = {
    "red lines": (red >= 0.8) & (green <= 0.2),
    "green lines": (green >= 0.8) & (red <= 0.2),
    "neither": (red <= 0.2) & (green <= 0.2),
}
edits = {f"without {name}": ah.Project(ah.Subspace.axis(each.axis, 64)) for name, each in concepts.items()}
swept = ah.sweep(model, lines.tokens, {"clean": None} | edits, {"accuracy": ah.metrics.accuracy(lines.answer_tokens)})
print(
    swept.assign({name: swept.accuracy[:, mask].mean("line") for name, mask in groups.items()})
    .drop_dims("line")
    .to_pandas()
    .round(3)
)
