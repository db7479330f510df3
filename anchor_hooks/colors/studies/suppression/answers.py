"""What red lines decode to once red is gone."""

from functools import partial

import numpy as np

import anchor_hooks as ah
from anchor_hooks.colors.studies.page import Cell, Figure, Item, Panel, Row, Section, Spread, Swatch, Table
from anchor_hooks.colors.studies.scoring import LINES
from anchor_hooks.colors.studies.suppression.results import Results


def undesigned_response(results: Results) -> Section:
    """The section on the answers that red lines get under the primary intervention."""
    answers = results.get("red_answers", "primary")
    shares = answers / answers.sum("kind")
    seeds = answers.sizes["seed"]
    measures: dict[str, Cell] = {
        "probability outside the color tokens": Spread.of(results.get("off_vocabulary_mass", "primary", "red")),
        "distance from the true mix": Spread.of(results.get("red_answer_distance", "primary")),
        "distance from the visible operand": Spread.of(results.get("red_answer_distance_to_visible", "primary")),
        **{f"share: {kind.replace('_', ' ')}": Spread.of(shares.sel(kind=kind)) for kind in shares.kind.values},
        f"share of lines on which {seeds // 2 + 1} or more of {seeds} seeds agree": results.seed_agreement,
    }
    rows: list[Row] = [{"measure": name, "value": value} for name, value in measures.items()]
    commonest = str(shares.mean("seed").idxmax("kind").item()).replace("_", " ")
    panel = Panel(
        "What red lines decode to",
        f"A stacked bar for each seed. The commonest kind of answer is: {commonest}.",
        partial(ah.plot.answer_kinds, answers),
    )
    red = LINES[LINES.red]
    decoded = results.lines.prediction.sel(edit="primary").isel(line=LINES.red)
    examples = [
        {"op1": Swatch.of(red.op1[line]), "op2": Swatch.of(red.op2[line]), "true mix": Swatch.of(red.answer[line])}
        | {f"seed {int(each.seed)}": _token(int(each)) for each in decoded.isel(line=line)[:9]}
        for line in np.linspace(0, len(red) - 1, 8).astype(int)
    ]
    items: list[Item] = [
        "Nothing in training says what a suppressed line should decode to. Distances are on the unit cube, and a "
        "neighbor is within one level of the true mix on every channel.",
        Table("undesigned_response", "Red lines under the primary intervention.", rows),
        Figure(
            "The kinds of decoded answer, by first match of true, red operand, visible operand and neighbor.", [panel]
        ),
        Table("example_answers", "Eight evenly spaced red lines, and what each seed decodes.", examples),
    ]
    return Section("The undesigned response", items)


def _token(token: int) -> str:
    return Swatch(ah.colors.VOCABULARY[token]) if token in ah.colors.TOKENS else "no color"
