"""The parts that a report is made of."""

import base64
import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

import anchor_hooks as ah
from anchor_adapters.io.container import Document
from anchor_hooks.colors.studies.gates import Verdict
from anchor_hooks.colors.studies.statistics import plain


class Spread(NamedTuple):
    """A mean over seeds, with their range."""

    mean: float
    min: float
    max: float

    @staticmethod
    def of(values: xr.DataArray) -> Spread:
        """The mean and range of all the values."""
        return Spread(float(values.mean()), float(values.min()), float(values.max()))


class Swatch(str):
    """A color token, shown beside its color."""

    @staticmethod
    def of(color: int) -> Swatch:
        """The swatch for an index in the palette."""
        return Swatch(ah.colors.NAMES[color])


Cell = str | int | float | Spread | None
Row = dict[str, Cell]
"""A table's cells, by column."""


@dataclass(frozen=True)
class Table:
    """Rows under a caption. `key` names it in results.json, and a `folded` one starts closed."""

    key: str
    caption: str
    rows: Sequence[Mapping[str, Cell]]
    folded: bool = False

    def as_json(self) -> list[Document]:
        """The rows, as results.json holds them."""
        return [{name: _json_cell(cell) for name, cell in row.items()} for row in self.rows]


@dataclass(frozen=True)
class Panel:
    """One image of a figure, with its alternative text."""

    title: str
    alt: str
    draw: Callable[[Axes], Axes]


@dataclass(frozen=True)
class Figure:
    """Panels are separate images, so that they wrap on a narrow screen."""

    caption: str
    panels: Sequence[Panel]
    share_y: bool = False

    def images(self) -> Iterator[tuple[Panel, str]]:
        """Each panel with its image, as a data URI."""
        canvases = [Canvas(figsize=(4.2, 3.1), dpi=150, layout="constrained") for _ in self.panels]
        axes = [panel.draw(canvas.add_subplot()) for panel, canvas in zip(self.panels, canvases, strict=True)]
        lows, highs = zip(*(ax.get_ylim() for ax in axes), strict=True)
        for panel, canvas, ax in zip(self.panels, canvases, axes, strict=True):
            if self.share_y:
                ax.set_ylim(min(lows), max(highs))
            file = io.BytesIO()
            canvas.savefig(file, format="png", pil_kwargs={"compress_level": 4})
            yield panel, "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


Item = str | Table | Figure
"""A paragraph, a table or a figure."""


@dataclass(frozen=True)
class Section:
    """A titled run of items, under the verdict of its `hypothesis` if it has one."""

    title: str
    items: Sequence[Item]
    hypothesis: str | None = None


@dataclass(frozen=True)
class Chapter:
    """One study's part of the report. `figures` are those that have a published counterpart."""

    title: str
    verdicts: dict[str, Verdict]
    sections: list[Section] = field(default_factory=list)
    figures: dict[str, Cell] = field(default_factory=dict)


def named(values: xr.DataArray, name: str) -> xr.DataArray:
    """With the name that an axis should show, and no other attributes."""
    return values.drop_attrs().assign_attrs(long_name=name)


def number(value: float, digits: int = 3) -> str:
    """A value as the report prints it."""
    return f"{value:z.{digits}f}".replace("-", "−") if math.isfinite(value) else "undefined"


def _json_cell(cell: Cell) -> object:
    if isinstance(cell, Spread):
        return {name: plain(value) for name, value in cell._asdict().items()}
    return plain(cell) if isinstance(cell, float) else cell
