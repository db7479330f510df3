import numpy as np
import pytest
import torch

import anchor_hooks as ah
from anchor_adapters.geometry import angle
from helpers import close, randn, refused


def test_vectors_give_an_orthonormal_span_that_keeps_the_first_direction():
    subspace = ah.Subspace.from_vectors(np.array([[0, 2e-30, 0, 0], [0, 5, 5, 0], [0, 1, 2, 0]]))
    close(subspace.basis, [[0, 1, 0, 0], [0, 0, 1, 0]])
    assert subspace.is_orthogonal


def test_alignment_is_signed_for_a_direction_and_unsigned_for_a_span():
    state = torch.tensor([-3.0, 0, 4])
    close(ah.Subspace.axis(0, 3).alignment(state), -0.6)
    close(ah.Subspace.axis([0, 1], 3).alignment(state), 0.6)


def test_a_subspace_does_not_follow_later_changes_to_its_vector():
    vector = torch.tensor([1.0, 0])
    subspace = ah.Subspace.from_vectors(vector, mean=vector)
    vector.zero_()
    close(subspace.mean, [1, 0])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ah.Subspace.from_vectors([0.0, 0.0]), "zero vector"),
        (lambda: ah.Subspace.from_vectors([1.0, np.nan]), "NaN"),
        (lambda: ah.Subspace.from_vectors(randn(8, 1)), "transposing"),
        (lambda: ah.Subspace.from_vectors("red"), "array of numbers"),
        (lambda: ah.Subspace.from_vectors(randn(8), mean=randn(7)), "mean"),
        (lambda: ah.Subspace.axis(64, 64), "from 0 to 63"),
        (lambda: ah.Subspace(randn(1, 4), randn(1, 4), randn(4)), "orthonormal"),
    ],
)
def test_bad_directions_are_refused(make, message):
    with refused(message):
        make()


@pytest.mark.parametrize("radians", [0.0, 1e-6, 1e-4, 1.0, torch.pi / 2, 3.0])
def test_angles_resolve_far_below_arccos(radians):
    turned = 7 * torch.tensor([np.cos(radians), np.sin(radians)], dtype=torch.float32)
    assert float(angle(torch.tensor([2.0, 0]), turned)) == pytest.approx(radians, rel=1e-5, abs=0)
