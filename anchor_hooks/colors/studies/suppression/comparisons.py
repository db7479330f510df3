"""The placed axis beside fitted directions, and which differences exceed the noise between seeds."""

import numpy as np
import xarray as xr

from anchor_hooks.colors.studies.arms import ARMS, FITS, SITES
from anchor_hooks.colors.studies.page import Figure, Item, Row, Section, Spread, Table, named
from anchor_hooks.colors.studies.statistics import noise_floor, seed_variance
from anchor_hooks.colors.studies.suppression.panels import curve_panel
from anchor_hooks.colors.studies.suppression.results import TWO_GROUPS, Results


def post_hoc(results: Results | None, control: Results | None) -> list[Section]:
    """The section on directions fitted in the un-anchored `control`."""
    title = "Directions fitted after training"
    if control is None:
        return [Section(title, ["These need un-anchored (lam0) runs, and there are none."])]

    def row(each: Results, arm: str) -> Row:
        return each.outcome_row(arm) | each.damage_ratio(arm)

    first_tier = [(control, arm) for arm in ("primary", *(f"{fit}@op1-fit" for fit in FITS))]
    first_tier = [(results, "primary"), *first_tier] if results else first_tier
    slices = control.summary["slice"].values
    fits = ["axis", *FITS]
    names = [[[f"{fit}@{site}:{index}" for index in slices] for fit in fits] for site in SITES]
    labels = xr.DataArray(names, {"site": list(SITES), "fit": fits, "slice": slices})
    damage = control.summary.damage.sel(edit=labels)
    panels = [
        curve_panel(
            f"At the {site} site: {label} lines", named(damage.sel(site=site, group=group), "damage"), "slice", "fit"
        )
        for site in SITES
        for group, label in TWO_GROUPS.items()
    ]
    matched = [str(arm) for arm in labels.values.ravel()]
    items: list[Item] = [
        "How selective is a direction that was searched for in an un-anchored model, beside one that was placed? The "
        "preregistered tier fits one direction per slice on the 216 op1 states, and applies all of them at every "
        "position. A ratio's interval is Fieller's, over seeds. It is unresolved where the seeds can't tell the "
        "non-red damage from 0, and the ratio then says nothing.",
        Table("post_hoc_op1_fit", "The op1-fit tier, beside the axis.", [row(*each) for each in first_tier]),
        Table("post_hoc_op1_fit_by_dose", "The same by dose.", [each.dose_row(arm) for each, arm in first_tier]),
        "A fit can misbehave on states unlike those it saw, so the matched-site tier fits at one slice and site (the "
        "operands, or the = that decodes the answer) and acts only there.",
        Figure("Damage from the matched-site tier, slice by slice. Shading spans the seeds.", panels, share_y=True),
        Table("post_hoc_matched", "The matched-site tier in full.", [row(control, arm) for arm in matched], True),
        Table("post_hoc_matched_by_dose", "The matched-site tier by dose.", list(map(control.dose_row, matched)), True),
    ]
    if "random_damage" in control.summary:  # which studies in format version 1 lack
        items += _random_floor(damage, control.summary.random_damage)
    return [Section(title, items)]


def _random_floor(damage: xr.DataArray, random: xr.DataArray) -> list[Item]:
    floor = random.sel(group="red").max(["draw", "seed"])
    red = damage.sel(group="red")
    rows: list[Row] = []
    for site in SITES:
        for index in red["slice"].values:
            here, most = red.sel(site=site, slice=index), float(floor.sel(site=site, slice=index))
            above = [str(fit) for fit in here.fit.values if here.sel(fit=fit).min() > most]
            row: Row = {"site": site, "slice": int(index), "random, at most": most}
            row |= {str(fit): Spread.of(here.sel(fit=fit)) for fit in here.fit.values}
            rows.append(row | {"above it in every seed": ", ".join(above) or "none"})
    return [
        f"Removing any direction does some damage. The floor is the most that one of {random.sizes['draw']} random "
        "directions did to red lines at the same site, in any seed.",
        Table("post_hoc_random_floor", "Red damage in the matched-site tier, beside random directions.", rows),
    ]


def noise_floors(results: Results, control: Results | None) -> Section:
    """The section that sets each arm's difference from the primary one against the noise between seeds."""
    others = [(results, arm) for arm in ARMS[1:]]
    if control:
        others += [(control, arm) for arm in ("primary", *(f"{fit}@op1-fit" for fit in FITS))]

    def rows(statistic: str) -> list[Row]:
        found: list[Row] = []
        for group, label in TWO_GROUPS.items():
            primary = results.get(statistic, "primary", group)
            for each, arm in others:
                values = each.get(statistic, arm, group)
                difference = float(values.mean() - primary.mean())
                floor = noise_floor(values, primary)
                resolved = "resolved" if abs(difference) >= floor and difference else "not resolved"
                found.append(
                    {
                        "lines": label,
                        "condition": each.label,
                        "arm": arm,
                        "seed s.d.": float(seed_variance(values)) ** 0.5,
                        "minus primary": difference,
                        "floor": floor,
                        "reading": "too few seeds" if np.isnan(floor) else resolved,
                    }
                )
        return found

    items: list[Item] = [
        "A difference from the anchored primary intervention that is smaller than twice the pooled between-seed "
        "standard deviation is not resolved. The gates don't use this floor.",
        Table("noise_floor_accuracy", "Differences in accuracy.", rows("accuracy")),
        Table("noise_floor_damage", "Differences in damage.", rows("damage"), folded=True),
    ]
    return Section("Which differences exceed the seed noise?", items)
