"""The suppression study's ungated parts: the undesigned response, fitted directions, noise, and E1 to E5."""

from functools import partial
from typing import Any

import numpy as np
import xarray as xr

import anchor_hooks as ah
from anchor_hooks.studies.arms import ARMS, FITS, SITES, STRENGTHS
from anchor_hooks.studies.page import Figure, Panel, Section, Spread, Swatch, Table, number
from anchor_hooks.studies.scoring import LINES, mean_over
from anchor_hooks.studies.statistics import noise_floor, seed_variance
from anchor_hooks.studies.suppression_results import Results, named

_TWO_GROUPS = {"red": "red", "nonred": "non-red"}


def map_panel(title: str, values: xr.DataArray, limit: float | None = None) -> Panel:
    mean = values.mean("seed")
    peak = mean.isel(mean.argmax(...))
    alt = f"A heat map by slice and position. It peaks at {number(float(peak), 2)}, at slice {int(peak['slice'])}, "
    return Panel(title, f"{alt}position {peak.role.item()}.", partial(ah.plot.site_map, values, limit=limit))


def undesigned_response(results: Results) -> Section:
    answers = results.get("red_answers", "primary")
    shares, seeds = answers / answers.sum("kind"), answers.sizes["seed"]
    measures = {
        "probability outside the color tokens": Spread.of(results.get("off_vocabulary_mass", "primary", "red")),
        "distance from the true mix": Spread.of(results.get("red_answer_distance", "primary")),
        "distance from the visible operand": Spread.of(results.get("red_answer_distance_to_visible", "primary")),
        **{f"share: {kind.replace('_', ' ')}": Spread.of(shares.sel(kind=kind)) for kind in shares.kind.values},
        f"share of lines on which {seeds // 2 + 1} or more of {seeds} seeds agree": results.seed_agreement,
    }
    commonest = str(shares.mean("seed").idxmax().item()).replace("_", " ")
    panel = Panel(
        "What red lines decode to",
        f"A stacked bar for each seed. The commonest kind of answer is: {commonest}.",
        partial(ah.plot.answer_kinds, answers),
    )
    red = LINES[LINES.red]
    decoded = results.lines.prediction.sel(edit="primary").isel(line=LINES.red)
    examples = [
        {"op1": _swatch(red.op1[line]), "op2": _swatch(red.op2[line]), "true mix": _swatch(red.answer[line])}
        | {f"seed {int(each.seed)}": _token(int(each)) for each in decoded.isel(line=line)[:9]}
        for line in np.linspace(0, len(red) - 1, 8).astype(int)
    ]
    items: list[Any] = [
        "Nothing in training says what a suppressed line should decode to. Distances are on the unit cube, and a "
        "neighbor is within one level of the true mix on every channel.",
        Table("undesigned_response", "Red lines under the primary intervention.", _measure_rows(measures)),
        Figure(
            "The kinds of decoded answer, by first match of true, red operand, visible operand and neighbor.", [panel]
        ),
        Table("example_answers", "Eight evenly spaced red lines, and what each seed decodes.", examples),
    ]
    return Section("The undesigned response", items)


def post_hoc(results: Results | None, control: Results | None) -> list[Section]:
    title = "Directions fitted after training"
    if control is None:
        return [Section(title, ["These need un-anchored (lam0) runs, and there are none."])]

    def row(each: Results, arm: str) -> dict[str, Any]:
        return each.outcome_row(arm) | {"red per non-red damage": each.damage_ratio(arm)}

    first_tier = [(control, arm) for arm in ("primary", *(f"{fit}@op1-fit" for fit in FITS))]
    first_tier = [(results, "primary"), *first_tier] if results else first_tier
    slices, fits = control.summary["slice"].values, ["axis", *FITS]
    names = [[[f"{fit}@{site}:{index}" for index in slices] for fit in fits] for site in SITES]
    labels = xr.DataArray(names, {"site": list(SITES), "fit": fits, "slice": slices})
    damage = control.summary.damage.sel(edit=labels)
    panels = [
        _curve_panel(
            f"At the {site} site: {label} lines", named(damage.sel(site=site, group=group), "damage"), "slice", "fit"
        )
        for site in SITES
        for group, label in _TWO_GROUPS.items()
    ]
    matched = [str(arm) for arm in labels.values.ravel()]
    items: list[Any] = [
        "How selective is a direction that was searched for in an un-anchored model, beside one that was placed? The "
        "preregistered tier fits one direction per slice on the 216 op1 states, and applies all of them at every "
        "position. A ratio is undefined where non-red damage is not positive.",
        Table("post_hoc_op1_fit", "The op1-fit tier, beside the axis.", [row(*each) for each in first_tier]),
        Table("post_hoc_op1_fit_by_dose", "The same by dose.", [each.dose_row(arm) for each, arm in first_tier]),
        "A fit can misbehave on states unlike those it saw, so the matched-site tier fits at one slice and site (the "
        "operands, or the = that decodes the answer) and acts only there.",
        Figure("Damage from the matched-site tier, slice by slice. Shading spans the seeds.", panels, share_y=True),
        Table("post_hoc_matched", "The matched-site tier in full.", [row(control, arm) for arm in matched], True),
        Table("post_hoc_matched_by_dose", "The matched-site tier by dose.", list(map(control.dose_row, matched)), True),
    ]
    return [Section(title, items)]


def noise_floors(results: Results, control: Results | None) -> Section:
    others = [(results, arm) for arm in ARMS[1:]]
    if control:
        others += [(control, arm) for arm in ("primary", *(f"{fit}@op1-fit" for fit in FITS))]

    def rows(statistic: str) -> list[dict[str, Any]]:
        found = []
        for group, label in _TWO_GROUPS.items():
            primary = results.get(statistic, "primary", group)
            for each, arm in others:
                values = each.get(statistic, arm, group)
                difference, floor = float(values.mean() - primary.mean()), noise_floor(values, primary)
                resolved = "resolved" if abs(difference) >= floor and difference else "not resolved"
                found.append(
                    {"lines": label, "condition": each.label, "arm": arm}
                    | {"seed s.d.": float(seed_variance(values)) ** 0.5, "minus primary": difference, "floor": floor}
                    | {"reading": "too few seeds" if np.isnan(floor) else resolved}
                )
        return found

    items: list[Any] = [
        "A difference from the anchored primary intervention that is smaller than twice the pooled between-seed "
        "standard deviation is not resolved. The gates don't use this floor.",
        Table("noise_floor_accuracy", "Differences in accuracy.", rows("accuracy")),
        Table("noise_floor_damage", "Differences in damage.", rows("damage"), folded=True),
    ]
    return Section("Which differences exceed the seed noise?", items)


def exploratory(results: Results) -> list[Section]:
    return [part(results) for part in (_strength, _place, _against_alignment, _lobe, _amplification, _depth_and_site)]


def _strength(results: Results) -> Section:
    arms = ["clean", *STRENGTHS]
    swept = _two_groups(results.summary.sel(edit=arms))
    write = named(swept.red_operand_write.mean("seed"), "write on the red operand at slice 0 (radians)")
    swept = swept.assign_coords(strength=("edit", [0, *STRENGTHS.values()]), write=write)
    panels = [
        _curve_panel("Accuracy against strength", swept.accuracy, "strength", "group"),
        _curve_panel("Damage against the write", swept.damage, "write", "group"),
    ]
    rows = [
        {"strength": strength, "write": Spread.of(results.get("red_operand_write", arm))}
        | {name: cell for name, cell in results.outcome_row(arm).items() if isinstance(cell, Spread)}
        for arm, strength in STRENGTHS.items()
    ]
    figure = Figure("The projection at partial strength. Shading spans the seeds.", panels)
    return Section("E1: Strength", [figure, Table("strength", "The write is on the red operand at slice 0.", rows)])


def _place(results: Results) -> Section:
    caption = "What the gates would say of each arm. Only the primary intervention is scored."
    return Section("E2: Where the edit acts", [Table("where", caption, _gate_rows(results, ["embedding", "last"], 3))])


def _against_alignment(results: Results) -> Section:
    damage = results.lines.damage.sel(edit="primary").mean("seed")
    alignment = named(results.lines.red_operand_alignment.mean("seed"), "clean alignment of the redder operand")
    colors = enumerate(ah.colors.NAMES)
    by_color = mean_over(damage, "color", {name: (LINES.op1 == each) | (LINES.op2 == each) for each, name in colors})
    color_alignment = named(results.lines.color_alignment.mean("seed"), "clean alignment of the color as op1")

    def panels(y: xr.DataArray, x: xr.DataArray, rgb: np.ndarray) -> list[Panel]:
        return [
            Panel(
                f"Slice {index}",
                f"Damage against alignment. Their correlation is {number(float(xr.corr(x.sel(slice=index), y)), 2)}.",
                partial(ah.plot.damage_cloud, y, x.sel(slice=index), colors=rgb),
            )
            for index in x["slice"].values
        ]

    rows = [
        {"color": _swatch(color), "redness": float(ah.colors.REDNESS[color]), "damage": float(by_color[color])}
        | {f"alignment, slice {int(each['slice'])}": float(each) for each in color_alignment.isel(color=color)}
        for color in np.argsort(-by_color.values)[:12]
    ]
    items: list[Any] = [
        Figure(
            "Each line, in the color of its redder operand. Seed means.",
            panels(damage, alignment, ah.colors.RGB[LINES.red_operand]),
        ),
        Figure(
            "Each color, with the mean damage of the lines that have it as an operand. Seed means.",
            panels(by_color, color_alignment, ah.colors.RGB),
        ),
        Table("most_damaged_colors", "The twelve most damaged colors.", rows),
    ]
    return Section("E3: Damage against alignment", items)


def _lobe(results: Results) -> Section:
    writes = {arm: named(results.get("q99_write_nonred", arm), "write (radians)") for arm in ("primary", "lobe")}
    limit = max(float(each.mean("seed").max()) for each in writes.values())
    panels = [map_panel(arm, each, limit) for arm, each in writes.items()]
    items: list[Any] = [
        Table("lobe", "What the gates would say of the lobe.", _gate_rows(results, ["lobe"], 4)),
        Figure("The 99th-percentile write on non-red lines, as a seed mean.", panels),
    ]
    return Section("E4: The lobe", items)


def _amplification(results: Results) -> Section:
    nonred, rows, panels = results.lines.isel(line=LINES.nonred), [], []
    for arm in ("primary", "last"):
        moved, written = nonred.displacement.sel(edit=arm), nonred.prompt_write_sum.sel(edit=arm)
        ratio = Spread.of(results.amplification(arm))
        rows.append(
            {"arm": arm, "displacement": Spread.of(moved.mean("line")), "write sum": Spread.of(written.mean("line"))}
            | {"ratio of means": ratio, "share of lines above 1": Spread.of((moved > written).mean("line"))}
        )
        axes = named(moved, "displacement at = (radians)"), named(written, "sum of the prompt's writes (radians)")
        draw = partial(ah.plot.amplification, *axes, colors=ah.colors.RGB[LINES.answer[LINES.nonred]])
        panels.append(Panel(arm, f"Displacement against summed writes. Their ratio is {number(ratio.mean)}.", draw))
    items: list[Any] = [
        "A ratio above 1 would mean that the blocks amplify the edit on its way to the logits. No block follows the "
        "last arm's edit, so that arm is the reference.",
        Figure("Non-red lines, each in the color of its answer. Seed means; the dashed line is a ratio of 1.", panels),
        Table("amplification", "Non-red lines, in radians.", rows),
    ]
    return Section("E5: Amplification", items)


def _depth_and_site(results: Results) -> Section:
    maps = _two_groups(results.summary)
    depth, site = named(maps.depth_damage, "damage"), named(maps.site_damage, "damage")
    depth = depth.assign_coords(span=["only slices ≤ ℓ", "only slices ≥ ℓ"], slice=named(depth["slice"], "slice ℓ"))
    groups = maps.group.values
    rows = [
        {"edited": f"{span.removesuffix('ℓ')}{index}"}
        | {f"{group} damage": Spread.of(depth.sel(span=span, slice=index, group=group)) for group in groups}
        for span in depth.span.values.tolist()
        for index in depth["slice"].values
    ]
    items: list[Any] = [
        Figure(
            "Damage when the projection acts only up to, or only from, a slice. Shading spans the seeds.",
            [_curve_panel(f"{group} lines", depth.sel(group=group), "slice", "span") for group in groups],
            share_y=True,
        ),
        Table("depth", "The depth sweep in numbers.", rows, folded=True),
        Figure(
            "Seed-mean damage when the projection acts at one site alone. Sites after = can't reach the answer.",
            [map_panel(f"{group} lines", site.sel(group=group), float(site.mean("seed").max())) for group in groups],
        ),
    ]
    return Section("Depth and single sites", items)


def _gate_rows(results: Results, arms: list[str], hypotheses: int) -> list[dict[str, Any]]:
    judged = {arm: results.judge(arm) for arm in ("primary", *arms)}
    return [
        {"gate": name, "arm": arm, "reading": verdicts[name].verdict, "statistic": verdicts[name].reason}
        for name in list(judged["primary"])[:hypotheses]
        for arm, verdicts in judged.items()
    ]


def _curve_panel(title: str, values: xr.DataArray, x: str, by: str) -> Panel:
    mean = values.mean("seed").transpose(by, ...)
    ends = "; ".join(
        f"{row[by].item()} goes from {number(float(row[0]), 2)} to {number(float(row[-1]), 2)}" for row in mean
    )
    return Panel(title, f"Curves along {x}: {ends}.", partial(ah.plot.curves, values, x, by=by))


def _two_groups(summary: xr.Dataset) -> xr.Dataset:
    return summary.sel(group=list(_TWO_GROUPS)).assign_coords(group=list(_TWO_GROUPS.values()))


def _measure_rows(measures: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"measure": name, "value": value} for name, value in measures.items()]


def _swatch(color: int) -> Swatch:
    return Swatch(ah.colors.NAMES[color])


def _token(token: int) -> str:
    return Swatch(ah.colors.VOCABULARY[token]) if token in ah.colors.TOKENS else "no color"
