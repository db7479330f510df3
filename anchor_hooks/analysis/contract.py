"""What an edit promises: a projection's write has a closed form, and a site that it skips doesn't move."""

import torch
from jaxtyping import Float
from torch import Tensor

from anchor_hooks.analysis.trace import Trace
from anchor_hooks.hooks.operators import Project
from anchor_hooks.hooks.plan import Pass
from anchor_hooks.subspaces.geometry import PerState, States, length, widened
from anchor_hooks.subspaces.subspace import Subspace

CLAUSES = ("closed_form", "skipped")


def projection_write(states: States, subspace: Subspace, strength: float | Tensor) -> PerState:
    """The write of an orthogonal projection: `arcsin |α|` at full strength."""
    coefficients = subspace.coefficients(states)
    inside, outside = length(coefficients), length(subspace.add(widened(states), -coefficients))
    left = torch.hypot((1 - strength) * inside, outside) > 1e-6 * inside
    write = (torch.atan2(inside, outside) - torch.atan2((1 - strength) * inside, outside)).abs()
    return torch.where(left, write, torch.pi / 2)


def contract_errors(trace: Trace, edit: Pass | None) -> Float[Tensor, "line clause"]:
    """Sites where several operators meet, or whose operator has no closed form, are held to neither clause."""

    def expected(index: int) -> Tensor:
        """The closed form, NaN where there is none, and -1 at a skipped site."""
        states = trace.stored(index, arriving=True)
        write = torch.full(states.shape[:-1], -1.0, device=states.device)
        for operator, site in edit.actions.get(index, ()) if edit else ():
            own = torch.full_like(write, torch.nan)
            if isinstance(operator, Project) and site.subspace.is_orthogonal:
                own = projection_write(states, site.subspace, operator.strength).where(write == -1, own).float()
            write = own if site.selected is None else own.where(site.selected, write)
        return write

    promised, found = trace.per_site(expected), trace.writes().nan_to_num(torch.inf)
    real = trace.real[..., None]
    errors = (found - promised).abs().where(real & (promised >= 0), 0.0), found.where(real & (promised == -1), 0.0)
    return torch.stack([error.amax((1, 2)) for error in errors], dim=1)
