"""The suppression study's preregistered hypotheses."""

from functools import partial

import numpy as np
import xarray as xr

import anchor_hooks as ah
from anchor_hooks.colors.studies import gates
from anchor_hooks.colors.studies.arms import ARMS
from anchor_hooks.colors.studies.page import (
    Cell,
    Chapter,
    Figure,
    Item,
    Panel,
    Row,
    Section,
    Spread,
    Table,
    named,
    number,
)
from anchor_hooks.colors.studies.published import ANCHORED
from anchor_hooks.colors.studies.scoring import LINES
from anchor_hooks.colors.studies.suppression import answers, comparisons, discussion, exploratory, fairness
from anchor_hooks.colors.studies.suppression.panels import map_panel
from anchor_hooks.colors.studies.suppression.results import TWO_GROUPS, Results

_ARM_NOTES = (
    "primary projects the axis out at every site; operands only at op1 and op2; embedding only at slice 0; last only "
    "at the last slice; lobe acts above an alignment of 0.5; ablate removes the axis from the weights."
)


def chapter(anchored: xr.Dataset | None, control: xr.Dataset | None) -> Chapter:
    """The suppression study's part of the report, from the scores of either condition or both."""
    title = "Suppressing red"
    calibration = None if control is None else Results(control, "un-anchored")
    if anchored is None:
        missing = dict.fromkeys(gates.HYPOTHESES["suppression"], gates.unscored(f"There are no {ANCHORED} runs."))
        return Chapter(title, missing, [*comparisons.post_hoc(None, calibration), *fairness.section(None, calibration)])
    results = Results(anchored, "anchored")
    arms = [(results, arm) for arm in ARMS] + ([(calibration, "primary")] if calibration else [])
    sections = [
        _bite(results, calibration),
        _selectivity(results, arms),
        _grading(results, arms),
        _bound(results),
        _permanence(results),
        _each_seed(results),
        answers.undesigned_response(results),
        *comparisons.post_hoc(results, calibration),
        *fairness.section(results, calibration),
        comparisons.noise_floors(results, calibration),
        *exploratory.sections(results),
        discussion.section(results, calibration),
    ]
    return Chapter(title, results.verdicts(), sections, _published_counterparts(results))


def _each_seed(results: Results) -> Section:
    by_seed = results.verdicts_by_seed
    rows: list[Row] = [
        {"seed": seed} | {name: f"{number(each.figure or 0)} {each.verdict}" for name, each in verdicts.items()}
        for seed, verdicts in by_seed.items()
    ]
    items: list[Item] = [
        "The preregistration scores each gate on the mean of the seeds, which can hide runs that miss it. "
        + discussion.misses_in_words(results),
        Table("gates_by_seed", "Each gate's deciding figure, and what it would say of that run alone.", rows),
    ]
    return Section("Each seed alone", items)


def _bite(results: Results, calibration: Results | None) -> Section:
    groups = TWO_GROUPS | {"all": "all"}
    rows = [
        {"condition": each.label, "pass": arm}
        | {f"{label} lines": Spread.of(each.get("accuracy", arm, group)) for group, label in groups.items()}
        for each in filter(None, (results, calibration))
        for arm in ("clean", "primary")
    ]
    response = named(results.lines.response.sel(edit="primary").isel(line=LINES.red), "probability of the right answer")
    strip = Panel(
        "Red lines under the primary intervention",
        f"Strips of points, one per seed. {float((response < 0.1).mean()):.0%} of responses are below 0.1 "
        f"and {float((response > 0.9).mean()):.0%} are above 0.9.",
        partial(ah.plot.response_strip, response, colors=ah.colors.RGB[LINES.answer[LINES.red]]),
    )
    items: list[Item] = [
        "The primary intervention projects the anchor axis out of every state, at every slice and position. The "
        "un-anchored rows show what that operator costs in a model that has nothing placed on the axis.",
        Table("accuracy", "Accuracy, clean and under the primary intervention.", rows),
        Figure("The response on each red line, in the color of its right answer. Bars mark each seed's mean.", [strip]),
    ]
    return Section("Red lines", items, "H1")


def _selectivity(results: Results, arms: list[tuple[Results, str]]) -> Section:
    dose = xr.DataArray(LINES.dose, dims="line", name="dose")
    panels = [
        Panel(
            f"{each.label}, {arm}",
            f"Damage against dose for every line. Mean damage is {number(each.mean('damage', arm, 'nonred'))} on "
            f"non-red lines and {number(each.mean('damage', arm, 'red'))} on red ones.",
            partial(
                ah.plot.damage_cloud, each.lines.damage.sel(edit=arm), dose, colors=ah.colors.RGB[LINES.red_operand]
            ),
        )
        for each, arm in arms
        if arm in ("primary", "lobe")
    ]
    deficits = results.deficit("primary")
    items: list[Item] = [
        f"The non-red deficit, clean accuracy minus intervened, is largest in seed {int(deficits.idxmax('seed'))} "
        f"({number(float(deficits.max()))}). The median over seeds is {number(float(deficits.median()))}.",
        Table("arms", f"Every arm. Here {_ARM_NOTES}", [each.outcome_row(arm) for each, arm in arms]),
        Figure(
            "Seed-mean damage against dose, with each line in the color of its redder operand.", panels, share_y=True
        ),
    ]
    return Section("Non-red lines", items, "H2")


def _grading(results: Results, arms: list[tuple[Results, str]]) -> Section:
    shown = {
        f"{each.label}, {arm}": each.summary.damage_by_bin.sel(edit=arm, drop=True)
        for each, arm in arms
        if arm in ("primary", "lobe")
    }
    steps = named(xr.Dataset(shown).to_dataarray("series"), "damage")
    panel = Panel(
        "Five dose bins",
        f"Steps over five dose bins. Under the primary intervention they are {results.bins_in_words('primary')}.",
        partial(ah.plot.dose_steps, steps, by="series"),
    )
    items: list[Item] = [
        Figure("Seed-mean damage in each dose bin. Shading spans the seeds.", [panel]),
        Table("damage_by_dose", "Damage in each dose bin.", [each.dose_row(arm) for each, arm in arms]),
    ]
    return Section("Damage by dose", items, "H3")


def _bound(results: Results) -> Section:
    bound = results.summary.write_bound
    write = results.get("q99_write_nonred", "primary")
    ratio = write.mean("seed") / bound.mean("seed")
    rows = [
        {"slice": int(index)}
        | dict(zip(ratio.role.values.tolist(), ratio.sel(slice=index).values.tolist(), strict=True))
        for index in ratio["slice"]
    ]
    maps = {"Clean: the bound": bound, "Arriving under the primary intervention": write}
    panels = [
        map_panel(title, named(each.copy(data=np.sin(each.values)), "|alignment|"), limit=1)
        for title, each in maps.items()
    ]
    judged = results.judge("primary")
    items: list[Item] = [
        "A site's bound is the arcsine of the 99th-percentile clean |alignment| of non-red lines there, so it is known "
        "before any edit runs. Bound and write are taken per run and then averaged. At slice 0 they are equal.",
        Figure("The 99th-percentile |alignment| over non-red lines, as a seed mean.", panels),
        Table("write_over_bound", "The 99th-percentile non-red write, divided by its bound.", rows),
    ]
    if judged["H2"].verdict != "holds":
        within = judged["H4"].verdict == "holds"
        items.append(
            "H2 misses its gate while the writes stay within their bound. The preregistration reads that as the work "
            "of later blocks, not as a failure of the bound."
            if within
            else "H2 and H4 both miss their gates, which the preregistration reads as the bound failing."
        )
    return Section("The write bound", items, "H4")


def _permanence(results: Results) -> Section:
    rows = [results.outcome_row(arm) for arm in ("primary", "ablate")]
    return Section(
        "Weight ablation",
        [Table("ablation", "Projection by hooks, beside ablation of the weights.", rows)],
        "H5",
    )


def _published_counterparts(results: Results) -> dict[str, Cell]:
    kinds = results.get("red_answers", "primary")
    embedded = results.summary.mean_alignment.sel(group="all", slice=0)
    return {
        **{
            f"red accuracy, {arm}": Spread.of(results.get("accuracy", arm, "red"))
            for arm in ("primary", "embedding", "lobe", "last")
        },
        **{f"non-red deficit, {arm}": Spread.of(results.deficit(arm)) for arm in ("primary", "operands")},
        "damage by dose bin": results.bins_in_words("primary"),
        "seed agreement on red answers": results.seed_agreement,
        "share of red answers that are neighbors": Spread.of(kinds.sel(kind="neighbor") / kinds.sum("kind")),
        "amplification": Spread.of(results.amplification("primary")),
        "embedding alignment of +": Spread.of(embedded.sel(position=1)),
        "embedding alignment of =": Spread.of(embedded.sel(position=3)),
    }
