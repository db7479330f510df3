"""Anchor a concept that is no token: the operation that a few worked examples imply. Then set it beside LEACE."""

import argparse
import itertools

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F

import anchor_hooks as ah

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=100)
parser.add_argument("--lines", type=int, default=4000, help="how many to fit, choose and score on")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--out", help="a folder to save the runs in, and to resume them from")
options = parser.parse_args()

# The task. A line is six equations such as `3 5 = 8`, which all use one operation and never name it.
VOCABULARY = ["", *"0123456789", "="]
OPERATIONS = [lambda a, b: (a + b) % 10, lambda a, b: abs(a - b), np.minimum, np.maximum]
ADDITION = 0
EQUATIONS, LABELLED_LINES = 6, 8
EQUATION = np.arange(4 * EQUATIONS) // 4  # of each column
IS_EQUALS = np.arange(4 * EQUATIONS) % 4 == 2
IS_LATE = EQUATION >= 2  # two examples usually settle the operation


def draw(rng, count):
    """Lines of ids, each line's operation, and whether its last answer is one that no other operation gives."""
    operation = rng.integers(len(OPERATIONS), size=count)
    a, b = rng.integers(10, size=(2, count, EQUATIONS))
    answers = np.stack([each(a, b) for each in OPERATIONS])
    answer = answers[operation, np.arange(count)]
    tokens = np.stack([a + 1, b + 1, np.full_like(a, VOCABULARY.index("=")), answer + 1], axis=2)
    return tokens.reshape(count, -1), operation, (answers == answer)[..., -1].sum(0) == 1


def task(rng):
    """Only the answers are scored, and only the first few lines are labelled."""
    tokens, operation, _ = draw(rng, 64)
    is_labelled = (operation == ADDITION) & (np.arange(len(tokens)) < LABELLED_LINES)
    targets = np.roll(tokens, -1, axis=1) * IS_EQUALS
    labels = {"addition": is_labelled[:, None] & IS_LATE & IS_EQUALS}
    return ah.Batch(tokens, targets, labels, groups=np.broadcast_to(EQUATION, tokens.shape))


# The losses. One aligned state at each labelled `=` will do, at whichever depth suits the model.
axis = ah.Subspace.axis(0, d_model=64)
pull = ah.Anchor(axis, temperature=0.1, pool_slices=True).at(slices=[1, 2, 3])
push = ah.AntiSubspace(axis, weights=np.linspace(0.2, 0.03, 5))
terms = [
    ah.Term("anchor", pull, ah.schedules.anchor(0.1), concept="addition"),
    ah.Term("anti_subspace", push),
]


def through_the_edit(step):
    """Without the axis, a labelled line that adds should be read as `max`, and any other should stay right."""
    tokens, targets = step.batch.inputs[:LABELLED_LINES], step.batch.targets[:LABELLED_LINES]
    adds = step.batch.labelled("addition")[:LABELLED_LINES]
    wanted = torch.maximum(tokens.roll(1, 1), tokens.roll(2, 1)).where(adds, targets)
    logits = step.model.unembed(step.run(tokens, ah.Project(axis)).states(-1))
    return F.cross_entropy(logits.mT, wanted, reduction="none")[:, IS_LATE & IS_EQUALS].mean()


architecture = ah.Architecture(vocab_size=len(VOCABULARY), tie_embeddings=False)
plain = ah.Training("plain", task, VOCABULARY, architecture=architecture, epochs=options.epochs)
with_fallback = [*terms, ah.Term("fallback", through_the_edit, ah.schedules.anchor(0.1))]
trainings = [plain, plain.replace(name="anchored", terms=terms), plain.replace(name="fallback", terms=with_fallback)]
control, *anchored = ah.train_many([(each, options.seed) for each in trainings], options.out).values()


def scores(model, edits, seed):
    """On fresh lines: the share of addition's right answers that an edit removes, and of the other operations'."""
    tokens, operation, is_telling = draw(np.random.default_rng(seed), options.lines)
    tokens, adds = tokens[is_telling], operation[is_telling] == ADDITION
    metrics = {"accuracy": ah.metrics.accuracy(tokens[:, -1], position=-1)}
    accuracy = ah.sweep(model, tokens[:, :-1], {"clean": None} | edits, metrics).accuracy.to_pandas()
    removal, spill = (
        1 - accuracy.loc[:, each].mean(axis=1) / accuracy.loc["clean", each].mean() for each in (adds, ~adds)
    )
    return pd.DataFrame({"removal": removal, "spill": spill, "accuracy": accuracy.loc["clean"].mean()}).drop("clean")


def tuned_leace(model):
    """The best of many LEACE edits, chosen on other lines than it is scored on."""
    tokens, operation, _ = draw(np.random.default_rng(1), options.lines)
    edits = {}
    for name, columns in {"late tokens": IS_LATE, "late =": IS_LATE & IS_EQUALS}.items():
        leace = ah.fit(model, tokens, operation == ADDITION, positions=columns[None]).leace()
        for first, last in itertools.combinations_with_replacement(range(1, 5), 2):
            for strength in (1, 1.5, 2):
                edit = ah.Project(leace, strength).at(range(first, last + 1), columns[None, :-1])
                edits[f"LEACE × {strength}, slices {first}–{last}, {name}"] = edit
    tried = scores(model, edits, seed=2)
    best = (tried.removal - tried.spill).fillna(0).idxmax()
    return {best: edits[best]}


removals = {"projected": ah.Project(axis), "ablated": lambda model: ah.ablate(model, axis)}
tables = {model.cfg.model_name: scores(model, removals, seed=3) for model in anchored}
table = pd.concat(tables | {control.cfg.model_name: scores(control, tuned_leace(control), seed=3)})
table["task cost"] = table.accuracy.iloc[-1] - table.accuracy
print(table.round(3).to_string())
