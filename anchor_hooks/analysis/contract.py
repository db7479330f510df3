"""What an edit promises: a projection's write has a closed form, and a site that it skips doesn't move."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from anchor_adapters.geometry import PerState, States, length, widened
from anchor_adapters.points import Point
from anchor_adapters.scope import Editor
from anchor_adapters.trace import Trace
from anchor_hooks.edits.operators import Project
from anchor_hooks.edits.plan import Actions, Plan
from anchor_hooks.subspaces.subspace import Subspace

CLAUSES = ("closed_form", "skipped")
_SKIPPED, _NO_CLOSED_FORM = -1.0, -2.0


def projection_write(states: States, subspace: Subspace, strength: float | Tensor) -> PerState:
    """The write of an orthogonal projection: `arcsin |α|` at full strength."""
    coefficients = subspace.coefficients(states)
    inside, outside = length(coefficients), length(subspace.add(widened(states), -coefficients))
    left = torch.hypot((1 - strength) * inside, outside) > 1e-6 * inside
    write = (torch.atan2(inside, outside) - torch.atan2((1 - strength) * inside, outside)).abs()
    return torch.where(left, write, torch.pi / 2)


def contract_errors(trace: Trace, editors: Sequence[Editor]) -> Float[Tensor, "line clause"]:
    """Each line's worst error in each clause, and NaN in a line whose states are not finite.

    Sites where several operators meet, or whose operator has a condition or no closed form, are held to neither clause.
    """
    actions: dict[Point, Actions] = {}
    for plan in (editor for editor in editors if isinstance(editor, Plan)):
        for point, listed in plan.for_pass(trace.frame, trace.packing).actions.items():
            actions[point] = actions.get(point, []) + listed
            trace.stored(point)  # an edit that the trace doesn't show can't be checked

    def promise(point: Point) -> Tensor:
        return _promised_writes(trace.stored(point, arriving=True), actions.get(point, []))

    names = dict.fromkeys(point.name for point in trace.leaving)
    promised = torch.cat([trace.per_site(promise, name).flatten(2) for name in names], dim=2)
    found = torch.cat([trace.writes(name).flatten(2) for name in names], dim=2)
    real = trace.real[..., None]
    missed = (found - promised).abs().where(real & (promised >= 0), 0.0)
    moved = found.where(real & (promised == _SKIPPED), 0.0)
    errors = torch.stack([missed.amax((1, 2)), moved.amax((1, 2))], dim=1)
    return errors.where(trace.is_finite()[:, None], torch.nan)


def _promised_writes(states: Tensor, actions: Actions) -> Tensor:
    writes = torch.full(states.shape[:-1], _SKIPPED, device=states.device)
    for operator, site, _, gates in actions:
        head = (...,) if site.point.head is None else (slice(None), slice(None), site.point.head)
        own = torch.full_like(writes[head], _NO_CLOSED_FORM)
        if isinstance(operator, Project) and site.subspace.is_orthogonal and not gates:
            formula = projection_write(states[head], site.subspace, operator.strength).float()
            own = formula.where(writes[head] == _SKIPPED, own)
        writes[head] = own if site.selected is None else own.where(site.selected.to(own.device), writes[head])
    return writes
