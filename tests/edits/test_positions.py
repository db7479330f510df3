import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import anchor_hooks as ah
from helpers import LAYERS, direction, greedy, moved, random_tokens, refused, shared

STEER = ah.Steer(direction(), 1.0)
TOKENS = random_tokens(2, 6)


def edited_positions(model, tokens, positions, **options):
    _, cache = ah.run_with_cache(model, tokens, STEER.at(0, positions), **options)
    return [np.flatnonzero(line).tolist() for line in moved(cache)[0]]


@given(
    st.sets(st.integers(0, LAYERS), min_size=1),
    st.sets(st.integers(0, 5), min_size=1),
    st.sampled_from(["ngpt", "gpt2"]),
)
def test_exactly_the_chosen_sites_change_and_the_rest_are_bit_identical(slices, positions, name):
    model, chosen = shared(name), torch.zeros(LAYERS + 1, 2, 6, dtype=torch.bool)
    chosen[torch.tensor(list(slices))[:, None], :, torch.tensor(list(positions))] = True
    with ah.record(model) as recording, STEER.at(slices, positions).applied(model):
        model(TOKENS)
    changed = [(recording.states(k) != recording.states(k, arriving=True)).any(-1) for k in range(LAYERS + 1)]
    assert torch.equal(torch.stack(changed), chosen)


bounds = st.none() | st.integers(-8, 8)


@given(bounds, bounds, st.none() | st.integers(1, 3))
def test_a_slice_selects_what_python_would_in_each_ragged_line(start, stop, step):
    span, lines = slice(start, stop, step), [[5, 6, 7], [5, 6, 7, 8, 9, 10]]
    expected = [list(range(len(line))[span]) for line in lines]
    if any(expected):
        assert edited_positions(shared("ngpt"), lines, span) == expected
    else:
        with refused("select nothing"):
            edited_positions(shared("ngpt"), lines, span)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        (-1, [[1], [3]]),
        (range(2), [[0, 1], [0, 1]]),
        (np.array([0, -1]), [[0, 1], [0, 3]]),
        (ah.Token(7), [[1], [0, 2]]),
        ("prompt", [[0, 1], [0, 1, 2, 3]]),
        ("generated", [[1], [3]]),
        (torch.tensor([[1, 0, 1, 0], [0, 0, 0, 1]]).bool(), [[0], [3]]),
        ([[False], [True]], [[], [0, 1, 2, 3]]),
    ],
)
def test_each_kind_of_selector_on_a_ragged_batch(model, positions, expected):
    assert edited_positions(model, [[5, 7], [7, 6, 7, 8]], positions) == expected


@pytest.mark.parametrize(
    ("text", "positions", "expected"),
    [
        ("cf00 + c3c0 = c960\nc000 + c666 =", [" OP2", "\n"], [2, 5, 8]),
        ("c3c0 = c960\nc000 + c666 =", "op2", [0, 6]),
        ("cf00 + cf00 =", ah.Token("#F00"), [0, 2]),
    ],
)
def test_names_mean_roles_in_every_line_even_from_mid_line(ngpt, text, positions, expected):
    assert edited_positions(ngpt, text, positions) == [expected]


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"slices": 99}, "Slice 99"),
        ({"slices": slice(9, 12)}, "selects none"),
        ({"slices": []}, "non-empty"),
        ({"slices": 1.5}, "integer"),
        ({"positions": "opp1"}, "no position named 'opp1'"),
        ({"positions": 6}, "Position 6 is past the end"),
        ({"positions": -7}, "Position -7"),
        ({"positions": []}, "empty"),
        ({"positions": range(10**9)}, "up to 65,536"),
        ({"positions": [1, 0, 1, 0, 0, 0]}, "repeats an index"),
        ({"positions": torch.tensor([3, 3])}, "a position for each line"),
        ({"positions": 0.5}, "Can't select"),
        ({"positions": [True, False]}, r"mask\[:, None\]"),
        ({"positions": torch.ones(2, 5, dtype=torch.bool)}, r"shape \[2, 5\]"),
        ({"positions": ah.Token(999)}, "token id 999"),
    ],
)
def test_a_place_that_does_not_exist_is_named(model, place, message):
    with refused(message), STEER.at(**place).applied(model):
        model(TOKENS)
    with refused(message):
        model.run_with_hooks(TOKENS, fwd_hooks=STEER.at(**place).fwd_hooks(model, tokens=TOKENS))


def test_pads_that_to_tokens_adds_on_the_right_are_never_selected_or_fitted(ngpt):
    tokens = ngpt.to_tokens(["cf00 + c3c0 =", "cf00 +"])
    with STEER.at(0, -1).applied(ngpt):
        _, cache = ngpt.run_with_cache(tokens)
    assert [np.flatnonzero(line).tolist() for line in moved(cache)[0]] == [[3], [1]]
    assert edited_positions(ngpt, tokens, -1) == [[3], [1]]
    assert ah.fit(ngpt, tokens, [0, 1])[0].count == 6
    with STEER.at(0, -1).applied(ngpt):
        assert torch.equal(greedy(ngpt, tokens, 2)[1, 4:], greedy(ngpt, tokens[1:, :2], 2)[0, 2:])


def test_a_role_that_the_prompt_lacks_is_named(ngpt):
    with refused("'ans' is past the end"):
        edited_positions(ngpt, "cf00 + c3c0 =", "ans")
