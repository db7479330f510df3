"""The exploratory analyses, which have no gates."""

from functools import partial

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

import anchor_hooks as ah
from anchor_hooks.colors.studies.arms import STRENGTHS
from anchor_hooks.colors.studies.page import Figure, Item, Panel, Row, Section, Spread, Swatch, Table, named, number
from anchor_hooks.colors.studies.scoring import LINES, mean_over
from anchor_hooks.colors.studies.suppression.panels import curve_panel, map_panel
from anchor_hooks.colors.studies.suppression.results import TWO_GROUPS, Results


def sections(results: Results) -> list[Section]:
    """E1 to E5, then the maps of depth and single sites."""
    return [part(results) for part in (_strength, _place, _against_alignment, _lobe, _amplification, _depth_and_site)]


def _strength(results: Results) -> Section:
    arms = ["clean", *STRENGTHS]
    swept = _two_groups(results.summary.sel(edit=arms))
    write = named(swept.red_operand_write.mean("seed"), "write on the red operand at slice 0 (radians)")
    swept = swept.assign_coords(strength=("edit", [0, *STRENGTHS.values()]), write=write)
    panels = [
        curve_panel("Accuracy against strength", swept.accuracy, "strength", "group"),
        curve_panel("Damage against the write", swept.damage, "write", "group"),
    ]
    rows: list[Row] = [
        {
            "strength": strength,
            "write": Spread.of(results.get("red_operand_write", arm)),
            **{name: cell for name, cell in results.outcome_row(arm).items() if isinstance(cell, Spread)},
        }
        for arm, strength in STRENGTHS.items()
    ]
    figure = Figure("The projection at partial strength. Shading spans the seeds.", panels)
    return Section("E1: Strength", [figure, Table("strength", "The write is on the red operand at slice 0.", rows)])


def _place(results: Results) -> Section:
    caption = "What the gates would say of each arm. Only the primary intervention is scored."
    deficits = {arm: number(float(results.deficit(arm).mean())) for arm in ("embedding", "primary", "operands")}
    items: list[Item] = [
        Table("where", caption, _gate_rows(results, ["embedding", "last"], 3)),
        "No block follows the last arm, so it acts on the readout alone. Its red accuracy of "
        f"{number(results.mean('accuracy', 'last', 'red'))} shows how much the unembedding reads the axis, and says "
        "nothing of whether the blocks use it.",
        "A smaller edit need not be a safer one. The embedding arm's non-red deficit is "
        f"{deficits['embedding']}, against {deficits['primary']} when every slice is edited, and "
        f"{deficits['operands']} when + and = are spared.",
    ]
    return Section("E2: Where the edit acts", items)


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
                partial(_cloud_with_square_law, y, x.sel(slice=index), rgb),
            )
            for index in x["slice"].values
        ]

    rows: list[Row] = [
        {
            "color": Swatch.of(color),
            "redness": float(ah.colors.REDNESS[color]),
            "damage": float(by_color[color]),
            **{f"alignment, slice {int(each['slice'])}": float(each) for each in color_alignment.isel(color=color)},
        }
        for color in np.argsort(-by_color.values)[:12]
    ]
    items: list[Item] = [
        "In the authors' earlier work, error grew as the squared cosine. The dashed curves are the multiples of the "
        "squared alignment that fit best. Over lines, their R² by slice is "
        + ", ".join(
            number(_square_law(damage, alignment.sel(slice=index))[1], 2) for index in alignment["slice"].values
        )
        + ".",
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


def _square_law(damage: xr.DataArray, alignment: xr.DataArray) -> tuple[float, float]:
    """The k for which k · alignment² is nearest to the damage, and the share of its variance that this explains."""
    y, squared = damage.values, alignment.values**2
    k = y @ squared / (squared @ squared)
    return float(k), float(1 - np.mean((y - k * squared) ** 2) / y.var())


def _cloud_with_square_law(damage: xr.DataArray, alignment: xr.DataArray, rgb: np.ndarray, ax: Axes) -> Axes:
    ah.plot.damage_cloud(damage, alignment, ax, colors=rgb)
    x = np.linspace(float(alignment.min()), float(alignment.max()))
    ax.plot(x, _square_law(damage, alignment)[0] * x**2, color="black", linestyle="--", linewidth=1)
    return ax


def _lobe(results: Results) -> Section:
    writes = {arm: named(results.get("q99_write_nonred", arm), "write (radians)") for arm in ("primary", "lobe")}
    limit = max(float(each.mean("seed").max()) for each in writes.values())
    panels = [map_panel(arm, each, limit) for arm, each in writes.items()]
    items: list[Item] = [
        Table("lobe", "What the gates would say of the lobe.", _gate_rows(results, ["lobe"], 4)),
        Figure("The 99th-percentile write on non-red lines, as a seed mean.", panels),
    ]
    return Section("E4: The lobe", items)


def _amplification(results: Results) -> Section:
    nonred = results.lines.isel(line=LINES.nonred)
    rows: list[Row] = []
    panels = []
    for arm in ("primary", "last"):
        moved = nonred.displacement.sel(edit=arm)
        written = nonred.prompt_write_sum.sel(edit=arm)
        ratio = Spread.of(results.amplification(arm))
        rows.append(
            {
                "arm": arm,
                "displacement": Spread.of(moved.mean("line")),
                "write sum": Spread.of(written.mean("line")),
                "ratio of means": ratio,
                "share of lines above 1": Spread.of((moved > written).mean("line")),
            }
        )
        axes = named(moved, "displacement at = (radians)"), named(written, "sum of the prompt's writes (radians)")
        draw = partial(ah.plot.amplification, *axes, colors=ah.colors.RGB[LINES.answer[LINES.nonred]])
        panels.append(Panel(arm, f"Displacement against summed writes. Their ratio is {number(ratio.mean)}.", draw))
    items: list[Item] = [
        "A ratio above 1 would mean that the blocks amplify the edit on its way to the logits. No block follows the "
        "last arm's edit, so that arm is the reference.",
        Figure("Non-red lines, each in the color of its answer. Seed means; the dashed line is a ratio of 1.", panels),
        Table("amplification", "Non-red lines, in radians.", rows),
    ]
    return Section("E5: Amplification", items)


def _depth_and_site(results: Results) -> Section:
    maps = _two_groups(results.summary)
    depth = named(maps.depth_damage, "damage")
    site = named(maps.site_damage, "damage")
    depth = depth.assign_coords(span=["only slices ≤ ℓ", "only slices ≥ ℓ"], slice=named(depth["slice"], "slice ℓ"))
    groups = maps.group.values
    rows = [
        {"edited": f"{span.removesuffix('ℓ')}{index}"}
        | {f"{group} damage": Spread.of(depth.sel(span=span, slice=index, group=group)) for group in groups}
        for span in depth.span.values.tolist()
        for index in depth["slice"].values
    ]
    items: list[Item] = [
        Figure(
            "Damage when the projection acts only up to, or only from, a slice. Shading spans the seeds.",
            [curve_panel(f"{group} lines", depth.sel(group=group), "slice", "span") for group in groups],
            share_y=True,
        ),
        Table("depth", "The depth sweep in numbers.", rows, folded=True),
        Figure(
            "Seed-mean damage when the projection acts at one site alone. Sites after = can't reach the answer.",
            [map_panel(f"{group} lines", site.sel(group=group), float(site.mean("seed").max())) for group in groups],
        ),
    ]
    return Section("Depth and single sites", items)


def _gate_rows(results: Results, arms: list[str], hypotheses: int) -> list[Row]:
    judged = {arm: results.judge(arm) for arm in ("primary", *arms)}
    return [
        {"gate": name, "arm": arm, "reading": verdicts[name].verdict, "statistic": verdicts[name].reason}
        for name in list(judged["primary"])[:hypotheses]
        for arm, verdicts in judged.items()
    ]


def _two_groups(summary: xr.Dataset) -> xr.Dataset:
    return summary.sel(group=list(TWO_GROUPS)).assign_coords(group=list(TWO_GROUPS.values()))
