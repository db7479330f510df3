"""The report's chapter on our own extension: runs that were trained to give a chosen answer without red."""

import xarray as xr

from anchor_hooks.colors.studies import gates
from anchor_hooks.colors.studies.fallback_scoring import RELEARNING_LINES
from anchor_hooks.colors.studies.page import Chapter, Item, Row, Section, Spread, Table, number
from anchor_hooks.colors.studies.statistics import noise_floor

_REMOVALS = ["primary", "ablate", "operands"]
_LEAST_FALLBACK, _MOST_DEFICIT, _LEAST_ACCURACY = 0.98, 0.002, 0.99
_READABLE_R2 = 0.5


def chapter(runs: xr.Dataset) -> Chapter:
    """It has no verdicts, as nothing in it was preregistered."""
    return Chapter("Our extension: a designed answer", {}, [_answers(runs), _gone_or_masked(runs)])


def _answers(runs: xr.Dataset) -> Section:
    deficit = runs.nonred_accuracy.sel(edit="clean", drop=True) - runs.nonred_accuracy
    by_arm: list[Row] = [
        {
            "arm": str(arm),
            "red lines that get the fallback": Spread.of(runs.fallback_given.sel(edit=arm)),
            "red accuracy": Spread.of(runs.red_accuracy.sel(edit=arm)),
            "non-red deficit": Spread.of(deficit.sel(edit=arm)),
        }
        for arm in runs.edit.values
    ]
    by_seed = [_goals(runs.sel(seed=seed), deficit.sel(seed=seed)) for seed in runs.seed.values]
    met = sum(row["goals"] == "all met" for row in by_seed)
    items: list[Item] = [
        "This chapter is not the SCA authors' work, and no verdict above reads it. These runs add a term to the full "
        "recipe: with the axis projected out, a labelled line should be answered with its less red operand, and a line "
        "without red should stay right. They were trained through the primary intervention alone. The authors report "
        "a chosen answer on 0.57 of red lines, for a fallback of their own.",
        Table(
            "fallback_arms", "Each arm. Without an edit, a line gets the fallback only where that is the mix.", by_arm
        ),
        f"Our goals for each run, under primary, ablate and operands, are the fallback on {_LEAST_FALLBACK} of red "
        f"lines and a non-red deficit of at most {_MOST_DEFICIT}; and then a clean held-out accuracy of "
        f"{_LEAST_ACCURACY}, and writes within {gates.BOUND_SLACK} × their bound. "
        f"{met} of {len(by_seed)} runs meet them all.",
        Table("fallback_by_seed", "Each run, at the worst of those three arms.", by_seed),
    ]
    return Section("What red lines get", items)


def _goals(run: xr.Dataset, deficit: xr.DataArray) -> Row:
    given, lost = float(run.fallback_given.sel(edit=_REMOVALS).min()), float(deficit.sel(edit=_REMOVALS).max())
    accuracy, writes = float(run.held_out_accuracy), gates.bounded(run.q99_write_nonred.values, run.write_bound.values)
    goals = {
        "fallback given": (given, given >= _LEAST_FALLBACK),
        "non-red deficit": (lost, lost <= _MOST_DEFICIT),
        "held-out accuracy": (accuracy, accuracy >= _LEAST_ACCURACY),
        "write over bound": (writes.figure, writes.verdict == "holds"),
    }
    missed = [name for name, (_, is_met) in goals.items() if not is_met]
    row: Row = {"seed": int(run.seed)}
    row |= {name: figure for name, (figure, _) in goals.items()}
    return row | {"goals": f"misses {', '.join(missed)}" if missed else "all met"}


def _gone_or_masked(runs: xr.Dataset) -> Section:
    def rows(values: xr.DataArray, by: str, across: str) -> list[Row]:
        return [
            {
                by: str(name),
                **{f"{across} {at}": Spread.of(values.sel({by: name, across: at})) for at in values[across].values},
            }
            for name in values[by].values
        ]

    items: list[Item] = [
        Table(
            "fallback_probe",
            "R² of a ridge probe for redness on op1's state, for colors that it was not fitted on.",
            rows(runs.redness_r2, "weights", "slice"),
        ),
        Table(
            "fallback_relearning",
            f"Accuracy on held-out red lines, while the ablated model is fine-tuned on true mixes, {RELEARNING_LINES} "
            "lines a step. The scrambled start also has random embeddings for its red colors, so there red is gone.",
            rows(runs.relearned, "start", "step"),
        ),
        _reading(runs),
    ]
    return Section("Gone, or only masked?", items)


def _reading(runs: xr.Dataset) -> str:
    r2 = float(runs.redness_r2.sel(weights="ablated").mean("seed").max())
    ablated, scrambled = (runs.relearned.sel(start=start).isel(step=-1) for start in ("ablated", "scrambled"))
    is_faster = float(ablated.mean() - scrambled.mean()) > noise_floor(ablated, scrambled)
    signs = "Red is masked, not gone" if r2 > _READABLE_R2 or is_faster else "Neither test finds red left in these runs"
    return (
        f"{signs}. After ablation a probe reads redness with an R² of up to {number(r2, 2)}. After "
        f"{int(runs.step[-1])} steps of fine-tuning, red accuracy is {number(float(ablated.mean()), 2)}, against "
        f"{number(float(scrambled.mean()), 2)} from a scrambled start, which is "
        f"{'beyond' if is_faster else 'not shown to be beyond'} the noise between seeds."
    )
