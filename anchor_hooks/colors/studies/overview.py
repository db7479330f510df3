"""The report's opening tables, which set our runs beside the published ones."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

import anchor_hooks as ah
from anchor_hooks.colors.studies import published
from anchor_hooks.colors.studies.page import Chapter, Row, Spread, Table

_PLACEMENT_COLUMNS = {
    "held_out_accuracy": "held-out accuracy",
    "margin": "margin",
    "mean_alignment": "mean alignment",
    "grading_r2": "grading r², per run",
}


def tables(placement: dict[str, xr.Dataset], chapters: Iterable[Chapter]) -> list[Table]:
    """The headline figures and each condition's placement, leaving out a table that has no rows."""
    rows: list[Row] = []
    for name, runs in placement.items():
        ours: Row = {label: Spread.of(runs[key]) for key, label in _PLACEMENT_COLUMNS.items()}
        pooled = runs.alignment.mean(["seed", "slice"])
        ours["grading r², seeds pooled"] = float(np.corrcoef(pooled, ah.colors.SIMILARITY)[0, 1] ** 2)
        ours["leak R²"] = Spread.of(runs.leak_r2.mean("slice"))
        column = list(published.CONDITIONS).index(name)
        theirs = {label: published.PLACEMENT[key][column] for key, label in _PLACEMENT_COLUMNS.items()}
        theirs["grading r², seeds pooled"] = published.POOLED_GRADING[column]
        theirs["leak R²"] = None
        rows.append({"condition": name, "source": "here", **ours})
        rows.append({"condition": name, "source": "published", **theirs})
    caption = (
        "How red is placed, on each color's op1 state, as a mean over slices. Leak R² is how well redness reads "
        "without the axis; raw RGB alone scores 0.86. The published margin of either-t100 takes each slice's best "
        "prompt position. Where the authors give one grading r², it is shown as that of the seeds' mean alignment."
    )
    figures = {name: value for chapter in chapters for name, value in chapter.figures.items()}
    compared: list[Row] = [
        {"measure": name, "here": value, "published": published.FIGURES[name]} for name, value in figures.items()
    ]
    tables = [Table("published", "Headline figures. The authors' runs have other seeds.", compared)]
    return [table for table in (*tables, Table("placement", caption, rows)) if table.rows]
