"""A tiny task from outside the package, with a stream loss of each kind."""

import numpy as np

import anchor_hooks as ah

VOCABULARY = ["", *"abcdefg"]
SIZES = {"vocab_size": 8, "n_embd": 16, "n_head": 2, "n_head_dim": 4, "n_ff": 24, "n_layer": 2, "tie_embeddings": False}
AXIS = ah.Subspace.axis(0, 16)
STREAM_TERMS = [
    ah.Term("pooled", ah.Anchor(AXIS, 0.1, pool_slices=True).at([1, 2]), 0.3, concept="starts low"),
    ah.Term("flat", ah.Anchor(AXIS, weights=[2, 0.5]).at(point="attn_out", positions=slice(3, 30)), 0.2, concept="a"),
    ah.Term("heads", ah.AntiSubspace(ah.Subspace.axis(1, 4)).at(point="z", heads=1), 0.4),
    ah.Term("neurons", ah.AntiSubspace(ah.Subspace.axis(2, 24)).at(point="post", layers=1), lambda done: 1 - done),
]


def task(rng, lines=7, columns=40):
    """Repeat the token before last. An odd number of lines and two bands of columns make uneven parts."""
    tokens = rng.integers(1, 8, size=(lines, columns))
    labels = {"a": tokens == 1, "starts low": tokens[:, 0] < 5}
    return ah.Batch(
        tokens, np.pad(tokens[:, :-1], [(0, 0), (1, 0)]), labels, np.tile(np.arange(columns) // 5, (lines, 1))
    )


def training(*terms, architecture=None, **options):
    options = {
        "architecture": ah.Architecture(**SIZES | (architecture or {})),
        "epochs": 3,
        "steps_per_epoch": 4,
    } | options
    return ah.Training("echo", options.pop("task", task), VOCABULARY, terms, **options)
