"""The interventions of the suppression study."""

from collections.abc import Callable

import numpy as np
import torch

import anchor_hooks as ah
from anchor_adapters.base import Model

Arm = ah.Edit | Callable[[Model], Model]
"""An edit, or a function from a model to a changed one."""
STRENGTHS = {"gamma-0.25": 0.25, "gamma-0.5": 0.5, "gamma-0.75": 0.75, "primary": 1.0}
ARMS = ("primary", "operands", "embedding", "last", "lobe", "ablate")
FITS = ("diff-in-means", "probe", "leace")
GATES = (0.2, 0.3, 0.4, 0.5, 0.6)
RANDOM_DRAWS = 4
PUBLISHED_JITTER = 1e-6
SITES = {"operands": ["op1", "op2"], "decode": ["="]}


def red_axis(model: ah.NGPT) -> ah.Subspace:
    """The axis that the published recipes anchor red on."""
    return ah.Subspace.axis(0, d_model=model.cfg.d_model)


def anchored_arms(red: ah.Subspace) -> dict[str, Arm]:
    """The nine interventions on the anchor axis, by name."""
    primary = ah.Project(red)
    arms: dict[str, Arm] = {
        "primary": primary,
        "operands": primary.at(positions=SITES["operands"]),
        "embedding": primary.at(slices=0),
        "last": primary.at(slices=-1),
        "lobe": ah.Lobe(red, threshold=0.5),
        "ablate": lambda model: ah.ablate(model, red),
    }
    return arms | {name: ah.Project(red, strength) for name, strength in STRENGTHS.items() if name != "primary"}


def fitted_tiers(red: ah.Subspace, stream: list[torch.Tensor], lines: ah.colors.Lines) -> dict[str, ah.Edit]:
    """Directions searched for after training, in each slice's clean states `[line, position, d_model]`."""
    on_op1 = _op1_fits(stream, lines)
    edits: dict[str, ah.Edit] = {f"{fit}@op1-fit": ah.Project(by_slice) for fit, by_slice in on_op1.items()}

    reddest_so_far = {0: ah.colors.REDNESS[lines.op1], 2: lines.dose, 3: lines.dose}
    for site, columns in (("operands", [0, 2]), ("decode", [3])):
        labels = np.stack([reddest_so_far[column] for column in columns], axis=1)
        matched = [{"axis": red} | _fits(states[:, columns], labels) for states in stream]
        for fit in ("axis", *FITS):
            for index, subspaces in enumerate(matched):
                edits[f"{fit}@{site}:{index}"] = ah.Project(subspaces[fit]).at(index, SITES[site])
    return edits


def tuning_candidates(stream: list[torch.Tensor], lines: ah.colors.Lines) -> dict[str, ah.Edit]:
    """What a careful user would try on an un-anchored model: each op1 fit, gated or not, at a few depths."""
    edits: dict[str, ah.Edit] = {}
    for fit, by_slice in _op1_fits(stream, lines).items():
        kinds: dict[str, ah.Edit] = {fit: ah.Project(by_slice)}
        if fit != "leace":  # a lobe needs an orthogonal direction
            kinds |= {f"{fit} above {gate}": ah.Lobe(by_slice, gate, power=0) for gate in GATES}
        for kind, edit in kinds.items():
            edits[f"{kind}, at slice 0"] = edit.at(0, SITES["operands"])
            edits[f"{kind}, at every slice"] = edit.at(positions=SITES["operands"])
    return edits


def random_grid(width: int, slices: range) -> ah.Grid:
    """The matched-site tier with directions that mean nothing."""
    return ah.Grid(
        lambda draw, site, slice: ah.Project(ah.Subspace.random(width, seed=draw)).at(slice, SITES[site]),
        draw=range(RANDOM_DRAWS),
        site=list(SITES),
        slice=slices,
    )


def depth_grid(red: ah.Subspace, slices: range) -> ah.Grid:
    """The projection up to each slice, and from each slice on."""
    spans = {"up to": lambda index: slices[: index + 1], "from": lambda index: slices[index:]}
    return ah.Grid(lambda span, slice: ah.Project(red).at(span(slice)), span=spans, slice=slices)


def site_grid(red: ah.Subspace, slices: range) -> ah.Grid:
    """The projection at each single (slice, position)."""
    return ah.Grid(lambda slice, position: ah.Project(red).at(slice, position), slice=slices, position=range(6))


def _op1_fits(stream: list[torch.Tensor], lines: ah.colors.Lines) -> dict[str, list[ah.Subspace]]:
    """Each kind of fit at every slice, on the state of each color as op1."""
    one_per_color = np.unique(lines.op1, return_index=True)[1].tolist()
    by_slice = [_fits(states[one_per_color, 0], ah.colors.REDNESS) for states in stream]
    return {fit: [each[fit] for each in by_slice] for fit in FITS}


def _fits(states: torch.Tensor, redness: np.ndarray) -> dict[str, ah.Subspace]:
    graded = ah.Fitter().update(states, redness)
    contrast = ah.Subspace.diff_in_means(states, redness >= ah.colors.RED_DOSE)
    return dict(zip(FITS, (contrast, graded.ridge(), graded.leace(jitter=PUBLISHED_JITTER)), strict=True))
