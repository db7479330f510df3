import numpy as np
import pytest
import torch

import anchor_hooks as ah
from helpers import close, direction, random_tokens, refused, shared

LINES, TEXT = random_tokens(12, 5), random_tokens(6, 8, seed=1)
GRID = ah.Grid(lambda amount, depth: ah.Steer(direction(), amount).at(depth), amount=[-1, 0.5, 1, 30], depth=[1, 3])


def along(trace):
    return direction().coefficients(trace.state(-1))[:, 0]


def tune(**arguments):
    given = {"grid": GRID, "lines": LINES, "metric": along, "text": TEXT, "max_kl": 0.1, "progress": False}
    return ah.tune(shared("llama-plain"), **given | arguments)


def test_it_takes_the_best_within_the_budget():
    tuned = tune()
    swept = ah.sweep(
        shared("llama-plain"), {"a": LINES, "b": TEXT}, GRID, {"a": {"m": along}, "b": {"kl": ah.metrics.kl()}}
    )
    means = swept.mean(["a", "b"])
    close(tuned.results.kl.mean("part"), means.kl)
    close(tuned.results.metric.mean("part"), means.m.where(means.amount < 30))
    assert means.m.sel(tuned.settings) == means.m.where(means.amount < 30).max() < means.m.max()
    assert (tuned.edit.amount, tuned.edit.slices) == (tuned.settings["amount"], (tuned.settings["depth"],))
    assert "held out" in repr(tuned)


def test_the_held_out_lines_have_no_say_and_groups_stay_whole():
    def powers_of_two(trace):
        return 2.0 ** torch.arange(12)[trace.lines]

    lines = torch.cat([LINES[:11], LINES[:1]])  # the repeat joins the first group and the last
    held_out = tune(lines=lines, metric=powers_of_two, groups=np.arange(12) // 2).results.unedited.values[1]
    splits = [sum(2**line for line in range(12) if line // 2 in pair) / (2 * len(pair)) for pair in whole_groups()]
    assert np.isclose(splits, held_out).any()

    def luck(trace):
        return torch.randn(12, generator=torch.Generator().manual_seed(int(along(trace).sum().abs() * 1e3)))

    many = [ah.Steer(direction(seed), 0.1).at(1) for seed in range(40)]
    tuned = tune(grid=dict(enumerate(many)), metric=luck)
    assert tuned.settings["edit"] == tuned.results.metric.sel(part="tuning").idxmax()
    assert tuned.settings["edit"] != tuned.results.metric.sel(part="held out").idxmax()


def whole_groups():
    groups = [{0, 5}, {1}, {2}, {3}, {4}]
    return [first | second for n, first in enumerate(groups) for second in groups[:n]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_kl": 1e-9}, "The cheapest costs"),
        ({"grid": GRID.edits[0]}, "several edits"),
        ({"groups": [0] * 12}, "two or more different"),
        ({"groups": [0, 1]}, "one label for each of the 12"),
        ({"text": TEXT[:1]}, "text needs two or more"),
        ({"metric": lambda trace: trace.state(-1)}, "one number for each line"),
        ({"metric": lambda trace: along(trace) * torch.nan}, "metric is NaN"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with refused(message):
        tune(**arguments)
