"""The fair baseline: the best edit of an un-anchored model, chosen on half of the lines and scored on the rest."""

from typing import NamedTuple

import xarray as xr

from anchor_hooks.colors.studies.arms import ARMS
from anchor_hooks.colors.studies.page import Item, Row, Section, Spread, Table
from anchor_hooks.colors.studies.scoring import by_half
from anchor_hooks.colors.studies.suppression.results import Results


class Pick(NamedTuple):
    """An edit for each seed, and how it did on the lines that had no say in choosing it. All are by seed."""

    edit: xr.DataArray
    red_accuracy: xr.DataArray
    nonred_deficit: xr.DataArray
    between_deficit: xr.DataArray

    @staticmethod
    def among(accuracy: xr.DataArray, clean: xr.DataArray) -> Pick:
        """Each seed's candidate with the fewest errors, from `accuracy` by candidate, half and band."""
        deficit = clean - accuracy
        errors = accuracy.sel(band="red", drop=True) + deficit.sel(band="nonred", drop=True)
        edit = errors.sel(half="choosing", drop=True).idxmin("candidate")
        accuracy, deficit = (each.sel(half="scoring", candidate=edit) for each in (accuracy, deficit))
        return Pick(edit, accuracy.sel(band="red"), deficit.sel(band="nonred"), deficit.sel(band="between"))

    @property
    def errors(self) -> xr.DataArray:
        """The share of red lines that are still right, plus the share of non-red lines that are lost."""
        return self.red_accuracy.reset_coords(drop=True) + self.nonred_deficit.reset_coords(drop=True)

    def row(self, condition: str, choice: str) -> Row:
        """As a row of the table."""
        return {
            "condition": condition,
            "choice": choice,
            "red accuracy": Spread.of(self.red_accuracy),
            "non-red deficit": Spread.of(self.nonred_deficit),
            "errors": Spread.of(self.errors),
            "deficit in between": Spread.of(self.between_deficit),
            "edits chosen": "; ".join(dict.fromkeys(map(str, self.edit.values))),
        }


def anchored_pick(results: Results, arms: tuple[str, ...] = ARMS) -> Pick:
    """The best of some of the anchored `arms`."""
    accuracy = by_half(results.lines.accuracy.sel(edit=["clean", *arms])).rename(edit="candidate")
    return Pick.among(accuracy.drop_sel(candidate="clean"), accuracy.sel(candidate="clean", drop=True))


def post_hoc_pick(control: Results | None) -> Pick | None:
    """The best edit of the un-anchored runs, unless the study lacks those or is in format version 1."""
    if control is None or "candidate_accuracy" not in control.summary:
        return None
    return Pick.among(control.summary.candidate_accuracy, by_half(control.lines.accuracy.sel(edit="clean", drop=True)))


def section(results: Results | None, control: Results | None) -> list[Section]:
    """The section that sets the anchored runs beside tuned edits of the `control`."""
    if control is None or (post_hoc := post_hoc_pick(control)) is None:
        return []
    count = control.summary.sizes["candidate"]
    rows = [post_hoc.row(control.label, f"the best of {count} fitted edits")]
    if results is not None:
        rows.append(anchored_pick(results, ("primary",)).row(results.label, "none: the primary intervention"))
        rows.append(anchored_pick(results).row(results.label, f"the best of {len(ARMS)} arms"))
    items: list[Item] = [
        "This is our own addition. The fitted directions above are used as they come, and a careful user would gate "
        f"and tune them. So each un-anchored run tries {count} edits of the operands: the three op1 fits, at slice 0 "
        "or at every slice, and the orthogonal ones also only above an alignment. The one with the fewest errors (red "
        "accuracy plus non-red deficit) on half of the pairs of colors is scored on the other half. Both halves have "
        "the same colors, and the fits use every color's redness, where training saw only sparse labels.",
        Table("tuned_post_hoc", "On the scoring half. Lines in between have a dose from 0.2 to 0.8.", rows),
    ]
    return [Section("A tuned edit of the un-anchored model", items)]
