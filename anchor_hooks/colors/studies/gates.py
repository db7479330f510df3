"""The preregistered gates: from statistics to verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from jaxtyping import Float

Outcome = Literal["holds", "partial", "fails", "not resolved", "unscored"]
BOUND_SLACK = 1.25
CEILING_GATE = 0.12
DECODABILITY_GATE = 0.10
MIN_CONTROL_R2 = 0.5
_EDGE = 1e-9  # a figure that lands on its gate passes, whichever way it was rounded


@dataclass(frozen=True)
class Verdict:
    """What a gate says of a hypothesis."""

    verdict: Outcome
    figure: float | None
    """The number that decided it."""
    reason: str
    """That number in words, or why there is none."""


HYPOTHESES = {
    "suppression": {
        "H1": ("Does suppression bite?", "red accuracy ≤ 0.5; partial ≤ 0.8"),
        "H2": ("Is it selective?", "non-red accuracy within 0.02 of clean; partial within 0.05"),
        "H3": (
            "Does damage grade with dose?",
            "no dip between bins over 0.02, and top minus bottom ≥ 0.5; partial with one dip and the ends in order",
        ),
        "H4": (
            "Do writes stay within their bound?",
            "every deeper site ≤ 1.25 × its bound; partial with one site ≤ 2 ×",
        ),
        "H5": ("Can removal be permanent?", "the H1 and H2 gates both hold for ablated weights; partial if one does"),
    },
    "probes": {
        "H1": ("Is op2 unreadable before its position?", "R² < 0.12 in every condition, slice and channel"),
        "H2": (
            "Does decodability survive anchoring?",
            "each channel's R² within 0.10 of the control's; a miss inside the seed band is not resolved; "
            "partial with one miss beyond the band, of at most 0.2",
        ),
    },
}


def unscored(reason: str) -> Verdict:
    """The verdict where there is nothing to judge by."""
    return Verdict("unscored", None, reason)


def bites(red_accuracy: float) -> Verdict:
    """Suppression H1: whether accuracy on red lines falls far enough."""
    return Verdict(_graded(red_accuracy, 0.5, 0.8), red_accuracy, f"Red accuracy is {red_accuracy:.3f}.")


def selective(clean: float, edited: float) -> Verdict:
    """Suppression H2: whether accuracy on non-red lines stays near its clean value."""
    gap = abs(clean - edited)
    reason = f"Non-red accuracy goes from {clean:.3f} to {edited:.3f}, a change of {gap:.4f}."
    return Verdict(_graded(gap, 0.02, 0.05), gap, reason)


def grades(damage_by_bin: Float[np.ndarray, " bin"]) -> Verdict:
    """Suppression H3: whether damage rises with dose."""
    drops = -np.diff(damage_by_bin)
    span = float(damage_by_bin[-1] - damage_by_bin[0])
    dips = int((drops > 0.02 + _EDGE).sum())
    outcome = _outcome(holds=not dips and span >= 0.5 - _EDGE, partial=dips == 1 and span > 0)
    reason = f"The top bin's damage minus the bottom's is {span:.3f}, and the largest dip is {max(drops.max(), 0):.3f}."
    if dips:
        reason += f" Dips over the gate: {dips}."
    return Verdict(outcome, span, reason)


def bounded(write: Float[np.ndarray, "slice position"], bound: Float[np.ndarray, "slice position"]) -> Verdict:
    """Suppression H4: whether the writes after slice 0 stay within their bound."""
    ratio = write[1:] / np.maximum(bound[1:], 1e-12)
    over = int((ratio > BOUND_SLACK + _EDGE).sum())
    worst = float(ratio.max())
    outcome = _outcome(holds=not over, partial=over == 1 and worst <= 2 + _EDGE)
    reason = f"The largest write is {worst:.2f} × its bound, with {over} of {ratio.size} sites over the gate."
    return Verdict(outcome, worst, reason)


def permanent(bite: Verdict, selectivity: Verdict) -> Verdict:
    """Suppression H5, from the H1 and H2 verdicts on ablated weights."""
    outcomes: tuple[Outcome, ...] = ("fails", "partial", "holds")
    held = [bite.verdict, selectivity.verdict].count("holds")
    deciding = selectivity if bite.verdict == "holds" else bite
    return Verdict(outcomes[held], deciding.figure, f"{bite.reason} {selectivity.reason}")


def under_ceiling(highest_r2: float) -> Verdict:
    """Probes H1: whether op2 is unreadable before its position."""
    reason = f"The highest R² for op2 before its position is {highest_r2:.3f}.".replace("-", "−")
    return Verdict("holds" if highest_r2 < CEILING_GATE else "fails", highest_r2, reason)


def decodable(gaps: Float[np.ndarray, "target channel"], bands: Sequence[float]) -> Verdict:
    """Probes H2: whether decodability survives anchoring.

    `gaps` is the control's R² minus the anchored condition's, and `bands` each target's resolution.
    """
    if not len(gaps):
        return unscored(f"No target reaches an R² of {MIN_CONTROL_R2} in the control's selection seed.")
    missed = gaps > DECODABILITY_GATE + _EDGE
    resolved = missed & (gaps >= np.array(bands)[:, None])
    outcome: Outcome = "not resolved" if missed.any() else "holds"
    if resolved.any():
        outcome = "partial" if resolved.sum() == 1 and gaps[resolved][0] <= 0.2 + _EDGE else "fails"
    candidates = np.where(resolved, gaps, -np.inf) if resolved.any() else gaps
    target, channel = divmod(int(candidates.argmax()), gaps.shape[1])
    reason = (
        f"{missed.sum()} of {gaps.size} channels miss the gate, {resolved.sum()} of them beyond the seed band. "
        f"The deciding deficit is {gaps[target, channel]:.3f}, against a band of {bands[target]:.3f}."
    )
    return Verdict(outcome, float(gaps[target, channel]), reason)


def _graded(figure: float, holds: float, partial: float) -> Outcome:
    return _outcome(holds=figure <= holds + _EDGE, partial=figure <= partial + _EDGE)


def _outcome(holds: bool, partial: bool) -> Outcome:
    if holds:
        return "holds"
    return "partial" if partial else "fails"
