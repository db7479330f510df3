"""Anchor a concept that is no token: the operation that a few worked examples imply. Then set it beside LEACE."""

import argparse
import itertools

import numpy as np
import pandas as pd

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
EQUATIONS = 6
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
    """Only the answers are scored, and only a tenth of the lines that add are labelled."""
    tokens, operation, _ = draw(rng, 64)
    is_labelled = (operation == ADDITION) & (rng.random(len(tokens)) < 0.1)
    targets = np.roll(tokens, -1, axis=1) * IS_EQUALS
    labels = {"addition": is_labelled[:, None] & IS_LATE}
    return ah.Batch(tokens, targets, labels, groups=np.broadcast_to(EQUATION, tokens.shape))


# The losses. One aligned state in each labelled equation will do, at whichever token and depth suits the model.
axis = ah.Subspace.axis(0, d_model=64)
pull = ah.Anchor(axis, temperature=0.1, pool_slices=True).at(slices=[1, 2, 3])
push = ah.AntiSubspace(axis, weights=np.linspace(0.2, 0.03, 5))
terms = [
    ah.Term("anchor", pull, ah.schedules.anchor(0.1), concept="addition"),
    ah.Term("anti_subspace", push),
]
architecture = ah.Architecture(vocab_size=len(VOCABULARY), tie_embeddings=False)
plain = ah.Training("plain", task, VOCABULARY, architecture=architecture, epochs=options.epochs)
runs = [(plain, options.seed), (plain.replace(name="anchored", terms=terms), options.seed)]
control, anchored = ah.train_many(runs, options.out).values()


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
    best = (tried.removal - tried.spill).idxmax()
    return {best: edits[best]}


removals = {"anchored, projected": ah.Project(axis), "anchored, ablated": lambda model: ah.ablate(model, axis)}
table = pd.concat([scores(anchored, removals, seed=3), scores(control, tuned_leace(control), seed=3)])
table["task cost"] = table.accuracy.iloc[-1] - table.accuracy
print(table.round(3).to_string())
