"""The probe study: what ridge probes read of each color, with and without anchoring."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import xarray as xr

import anchor_hooks as ah
from anchor_hooks.colors.studies import gates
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
from anchor_hooks.colors.studies.published import ANCHORED, CONDITIONS, CONTROL, LATE_OP2_R2
from anchor_hooks.colors.studies.scoring import LINES, TARGETS
from anchor_hooks.colors.studies.statistics import noise_floor, seed_variance

Conditions = dict[str, xr.Dataset]


@dataclass(frozen=True)
class Comparison:
    """H2 for one target, at the site that the control's first seed reads best."""

    target: str
    site: dict[str, str | int]
    selection_r2: float
    control: xr.DataArray
    anchored: xr.DataArray

    @staticmethod
    def of(target: str, control: xr.DataArray, anchored: xr.DataArray) -> Comparison:
        """Pick the site with the control's first seed, and keep its other seeds for scoring."""
        selection = control.sel(target=target).isel(seed=0).mean("channel").transpose("slice", "position")
        depth, position = np.unravel_index(selection.values.argmax(), selection.shape)  # ties go to the earlier site
        site: dict[str, str | int] = {"target": target, "slice": int(depth), "position": int(position)}
        scoring_seeds = control.sel(site).isel(seed=slice(1, None))
        return Comparison(target, site, float(selection.max()), scoring_seeds, anchored.sel(site))

    @property
    def gaps(self) -> np.ndarray:
        """The control's seed-mean R² minus the anchored condition's, by channel."""
        return (self.control.mean("seed") - self.anchored.mean("seed")).values

    @property
    def band(self) -> float:
        """The smallest gap that the seeds resolve."""
        return noise_floor(self.control, self.anchored)

    @property
    def is_scored(self) -> bool:
        """Whether the control reads this target well enough for a comparison."""
        return self.selection_r2 >= gates.MIN_CONTROL_R2


def chapter(runs: Conditions) -> Chapter:
    """The probe study's part of the report, from each condition's probes."""
    r2 = {name: each.r2 for name, each in runs.items()}
    figures: dict[str, Cell] = {}
    sections = [_maps(r2), _ceiling(r2, figures), _decodability(r2), _off_key(runs)]
    sections += [_channels_against_alignment(runs, figures), _drag(runs, figures), _late_slices(r2)]
    return Chapter("Probing the color channels", verdicts(r2), sections, figures)


def verdicts(r2: dict[str, xr.DataArray]) -> dict[str, gates.Verdict]:
    """H1 and H2, from each condition's R²."""
    ceiling = gates.under_ceiling(max(float(_before_op2(each).max()) for each in r2.values()))
    if missing := [name for name in CONDITIONS if name not in r2]:
        ceiling = gates.unscored(f"There are no runs of {', '.join(missing)}. In the rest: {ceiling.reason}")
    if lacking := _lacking_seeds(r2):
        return {"H1": ceiling, "H2": gates.unscored(lacking)}
    scored = [each for each in _comparisons(r2) if each.is_scored]
    gaps = np.array([each.gaps for each in scored]) if scored else np.empty((0, len("RGB")))
    return {"H1": ceiling, "H2": gates.decodable(gaps, [each.band for each in scored])}


def _lacking_seeds(r2: dict[str, xr.DataArray]) -> str | None:
    control, anchored = (r2[name].sizes["seed"] if name in r2 else 0 for name in (CONTROL, ANCHORED))
    if control >= 3 and anchored >= 2:
        return None
    return (
        f"It needs 3 seeds of {CONTROL} (one to pick sites, two for a variance) and 2 of {ANCHORED}, "
        f"and there are {control} and {anchored}."
    )


def _comparisons(r2: dict[str, xr.DataArray]) -> list[Comparison]:
    return [Comparison.of(target, r2[CONTROL], r2[ANCHORED]) for target in TARGETS]


def _before_op2(r2: xr.DataArray) -> xr.DataArray:
    return r2.sel(target="op2", position=[0, 1]).mean("seed")


def _maps(r2: dict[str, xr.DataArray]) -> Section:
    def panel(values: xr.DataArray, target: str) -> Panel:
        own = values.sel(position=TARGETS[target]).mean(["seed", "channel"]).values
        alt = (
            f"Bars of R² by slice and position. At its own token, {target} reads {number(own[0], 2)} in the embedding "
        )
        draw = partial(ah.plot.probe_traces, values, own=TARGETS[target])
        return Panel(f"The color of {target}", f"{alt}and {number(own[-1], 2)} in the last slice.", draw)

    items: list[Item] = [
        "At each site, ridge probes decode the R, G and B of both operands and the answer. To score a channel at a "
        "level, every line with that level in any role leaves the fit. Bars show each channel's seed-mean R² in its "
        "color, whiskers span the seeds, negative scores are drawn at 0, and the decoded token is in bold. The answer "
        "is in the input from its own position on."
    ]
    for name, values in r2.items():
        caption = f"{name} ({CONDITIONS[name]}), {values.sizes['seed']} seed{'s' * (values.sizes['seed'] > 1)}."
        items.append(Figure(caption, [panel(values.sel(target=target), target) for target in TARGETS]))
    floors = [
        {"condition": name}
        | {f"{target} probe": float((seed_variance(each.sel(target=target)) ** 0.5).mean()) for target in TARGETS}
        for name, each in r2.items()
    ]
    items.append(Table("probe_noise", "The between-seed standard deviation of R², as a mean over sites.", floors))
    return Section("The maps", items)


def _ceiling(r2: dict[str, xr.DataArray], figures: dict[str, Cell]) -> Section:
    before = xr.Dataset({name: _before_op2(each) for name, each in r2.items()}).to_dataarray("condition")
    constant = before.sel(slice=0, position=1)
    from_op1 = before.sel(position=0)
    rows: list[Row] = [
        {
            "condition": name,
            "highest": float(before.sel(condition=name).max()),
            "at the constant site": float(constant.sel(condition=name).mean()),
            "lowest from op1": float(from_op1.sel(condition=name).min()),
            "highest from op1": float(from_op1.sel(condition=name).max()),
        }
        for name in r2
    ]
    figures["op2 R² at a constant site"] = number(float(constant.mean()), 4)
    figures["op2 R² from the op1 position"] = (
        f"{number(float(from_op1.min()), 2)} to {number(float(from_op1.max()), 2)}"
    )
    items: list[Item] = [
        "This checks the protocol. Before op2 a state knows only op1, which caps R² at 0.086. A probe with no "
        "information scores below 0 under this holdout: + in the embedding never varies, and shows by how much.",
        Table("before_op2", "Seed-mean R² for op2, at the op1 and + positions of every slice.", rows),
    ]
    return Section("Before op2", items, "H1")


def _decodability(r2: dict[str, xr.DataArray]) -> Section:
    title = "Decodability under anchoring"
    if _lacking_seeds(r2):
        return Section(title, [], "H2")
    readings: list[Row] = []
    deficits: list[Row] = []
    for each in _comparisons(r2):
        where: Row = {"target": each.target, "site": f"slice {each.site['slice']}, {each.anchored.role.item()}"}
        for name, values in r2.items():
            at_site = each.control if name == CONTROL else values.sel(each.site)
            readings.append(where | {"condition": name} | {c: Spread.of(at_site.sel(channel=c)) for c in "RGB"})
        deficits.append(
            where
            | {"selection R²": each.selection_r2}
            | {f"Δ{channel}": float(gap) for channel, gap in zip("RGB", each.gaps, strict=True)}
            | {"band": each.band, "status": "scored" if each.is_scored else "unscored"}
        )
    items: list[Item] = [
        f"For each target, seed {int(r2[CONTROL].seed[0])} of the control picks its best site, and takes no further "
        "part. Δ is the other control seeds' mean R² minus the full recipe's, so a positive Δ is a cost. The band is "
        "twice the pooled between-seed standard deviation.",
        Table("decodability", "The deciding comparison.", deficits),
        Table("decodability_readings", "R² at those sites, in every condition.", readings),
    ]
    return Section(title, items, "H2")


def _at_op1(run: xr.Dataset, target: str) -> xr.DataArray:
    """Seed-mean predictions from the op1 position, by (slice, channel, color)."""
    return run.prediction_by_op1.sel(target=target, position=0, drop=True).mean("seed").astype(float)


def _per_color(values: np.ndarray) -> xr.DataArray:
    return xr.DataArray(values, dims=("color", "channel")[: values.ndim])


def _off_key(runs: Conditions) -> Section:
    level = _per_color(ah.colors.LEVELS[:, 0]).rename("level")
    predicted = {name: 5 * _at_op1(run, "op2").sel(slice=0, channel="R", drop=True) for name, run in runs.items()}
    curves = xr.Dataset(predicted).to_dataarray("condition").groupby(level).mean()
    curves = named(curves, "predicted R level of op2").assign_coords(level=named(curves.level, "R level of op1"))
    ideal = xr.DataArray(2 + np.arange(6) % 2, name="best possible")
    spread = float((curves.max("condition") - curves.min("condition")).max())
    mean = curves.mean("condition").values
    panel = Panel(
        "Predicting op2 from op1's embedding",
        f"A curve for each condition, going on average from {number(mean[0], 1)} to {number(mean[-1], 1)}, and a "
        "dashed line that alternates between 2 and 3.",
        partial(ah.plot.curves, curves, "level", by="condition", reference=ideal),
    )
    rows = [
        {"condition": name}
        | {f"level {at}": value for at, value in enumerate(curves.sel(condition=name).values.tolist())}
        for name in runs
    ]
    items: list[Item] = [
        "Operands match in parity, so the best guess at op2's level alternates between 2 and 3. The conditions' "
        f"out-of-fold predictions differ from one another by at most {number(spread, 2)} levels.",
        Figure("The mean out-of-fold prediction of op2's R level, for each R level of op1.", [panel]),
        Table("off_key_prediction", "The same in numbers.", rows, folded=True),
    ]
    return Section("E1: The off-key prediction", items)


def _channels_against_alignment(runs: Conditions, figures: dict[str, Cell]) -> Section:
    title = "E2: Decoded channels against alignment"
    rows: list[Row] = []
    of_red: list[float] = []
    of_others: list[float] = []
    for name, run in runs.items():
        if name != CONTROL:
            alignment = run.color_alignment.mean(["seed", "slice"])
            r = xr.corr(_at_op1(run, "op1").mean("slice"), alignment, "color")
            graded = float(xr.corr(alignment, _per_color(ah.colors.SIMILARITY)))
            channels = {f"decoded {channel}": float(r.sel(channel=channel)) for channel in "RGB"}
            rows.append({"condition": name, **channels, "similarity to red": graded})
            of_red.append(channels["decoded R"])
            of_others += [channels["decoded G"], channels["decoded B"]]
    if not rows:
        return Section(title, ["This needs anchored runs, and there are none."])
    figures["correlation of decoded R with alignment"] = float(np.mean(of_red))
    figures["correlation of decoded G and B with alignment"] = float(np.mean(of_others))
    caption = "Correlations with alignment over the 216 colors, at op1, as means over seeds and slices."
    return Section(title, [Table("channels_against_alignment", caption, rows)])


def _drag(runs: Conditions, figures: dict[str, Cell]) -> Section:
    similarity = ah.colors.SIMILARITY
    of_partners = _per_color(np.bincount(LINES.op2, similarity[LINES.op1]) / np.bincount(LINES.op2))
    rows: list[Row] = []
    drags: list[float] = []
    for name, run in runs.items():
        error = _at_op1(run, "op1").sel(slice=0) - _per_color(ah.colors.RGB)
        drag = float(abs(xr.corr(error, of_partners, "color")).max())
        own = float(xr.corr(error.sel(channel="R"), _per_color(similarity)))
        drags.append(drag)
        rows.append(
            {
                "condition": name,
                "largest |r| with the partners' mean": drag,
                "r of the R error with the color's own": own,
            }
        )
    figures["largest |r| of probe error with the partner mean"] = max(drags)
    items: list[Item] = [
        "If labels dragged the partners of red colors along, a probe's errors would follow how red those partners are.",
        Table("drag", "Errors in decoding op1 from its embedding, correlated with similarity to red.", rows),
    ]
    return Section("E3: Drag in the embedding", items)


def _late_slices(r2: dict[str, xr.DataArray]) -> Section:
    own = {name: each.sel(target="op2", position=TARGETS["op2"]).mean("channel") for name, each in r2.items()}
    rows: list[Row] = [
        {
            "condition": name,
            "embedding": Spread.of(each.isel(slice=0)),
            "last slice": Spread.of(each.isel(slice=-1)),
            "last slice, published": LATE_OP2_R2[name],
        }
        for name, each in own.items()
    ]
    caption = "R² for op2 at its own position, as a mean over channels. The authors added this after seeing their data."
    items: list[Item] = [Table("late_decodability", caption, rows)]
    if CONTROL in own:
        control = own[CONTROL].isel(slice=-1)
        changes = [_change(name, each.isel(slice=-1), control) for name, each in own.items() if name != CONTROL]
        items.append(
            f"At the last slice the control reads {number(float(control.mean()), 2)} here, and "
            f"{LATE_OP2_R2[CONTROL]} in the published runs. {' '.join(changes)}"
        )
    return Section("E4: Late-slice decodability", items)


def _change(name: str, values: xr.DataArray, control: xr.DataArray) -> str:
    change, floor = float(values.mean() - control.mean()), noise_floor(values, control)
    published = float(LATE_OP2_R2[name]) - float(LATE_OP2_R2[CONTROL])
    reading = "beyond the noise between seeds" if abs(change) > floor else "not resolved"
    return f"{name} differs from it by {number(change, 2)} (published: {number(published, 2)}), which is {reading}."
