"""Holding a newly anchored model against the original, and against LEACE, on data that no fit saw."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import xarray as xr

from anchor_adapters.base import Adapter
from anchor_adapters.running import run_whole
from anchor_adapters.scope import Editor
from anchor_hooks.analysis.metrics import kl_divergence
from anchor_hooks.anchoring.effects import EffectMeter
from anchor_hooks.anchoring.lines import Line, batched, framed
from anchor_hooks.edits.operators import Project
from anchor_hooks.edits.placement import Key
from anchor_hooks.subspaces.subspace import Subspace

_STATES = ("anchored", "projected", "LEACE")
_LOGITS_AT_ONCE = 2**25
_KEPT = (0.8, 1.2)
_MOST_LEFT = 0.5
_MOST_KL_UNEDITED = 0.02
# A removal may cost the greatest of these. The budget was met on other lines than are checked.
_MOST_KL_PROJECTED, _MOST_TIMES_LEACE, _MOST_TIMES_BUDGET = 0.1, 4, 2
_LEACE_HAS_FAILED = 0.1  # as it can when fitted on little text; such a KL excuses no more than this one


@dataclass(frozen=True, eq=False)
class Arm:
    """A model under some edits."""

    adapter: Adapter
    editors: Sequence[Editor] = ()


@torch.no_grad()
def kl_costs(original: Adapter, arms: Sequence[Arm], text: Sequence[Line], batch_size: int | None) -> list[float]:
    """KL(original ‖ arm) of the next token, for each arm, as a mean over the tokens of some ordinary text."""
    totals = torch.zeros(len(arms), dtype=torch.float64)
    most_tokens = max(_LOGITS_AT_ONCE // original.tokenization.d_vocab, 1)
    tokens_read = 0
    for lines in batched(text, batch_size or max(most_tokens // max(map(len, text)), 1)):
        frame = framed(original, lines)
        real = frame.real.cpu().nonzero()
        stride = math.ceil(len(real) / most_tokens)  # 1, unless the logits of all the tokens would fill the memory
        evenly_spread = real[::stride]
        chosen = evenly_spread[:, 0], evenly_spread[:, 1]
        clean = run_whole(original, frame, chosen=chosen).float().log_softmax(-1)
        for number, arm in enumerate(arms):
            edited = run_whole(arm.adapter, frame, arm.editors, chosen=chosen).float().log_softmax(-1)
            totals[number] += kl_divergence(clean, edited).sum().cpu()
        tokens_read += len(evenly_spread)
    return (totals / tokens_read).tolist()


def compare(
    original: Adapter,
    anchored: Adapter,
    axes: Mapping[str, Subspace],
    leaces: Sequence[Mapping[Key, Subspace]],
    meters: Sequence[EffectMeter],
    text: Sequence[Line],
    batch_size: int | None,
) -> xr.Dataset:
    """Each concept's effect and the KL, in the anchored model, with that concept projected out, and under LEACE."""
    unedited = Arm(anchored)
    projected = [Arm(anchored, [Project(axis).plan(anchored)]) for axis in axes.values()]
    # LEACE's fit leaves out each line's first token, and so must its edit.
    erased = [Arm(original, [Project(leace).at(positions=slice(1, None)).plan(original)]) for leace in leaces]
    arms = [unedited, *projected, *erased]
    kl_of = dict(zip(arms, kl_costs(original, arms, text, batch_size), strict=True))

    by_concept = []
    for meter, *removals in zip(meters, projected, erased, strict=True):
        own_arms = unedited, *removals
        variables = {
            "effect": ("state", [meter.share(arm.adapter, arm.editors) for arm in own_arms]),
            "kl": ("state", [kl_of[arm] for arm in own_arms], {"units": "nats"}),
            "original_effect": ((), meter.original_effect, {"units": "nats"}),
        }
        by_concept.append(xr.Dataset(variables, coords={"state": list(_STATES)}))
    return xr.concat(by_concept, "concept").assign_coords(concept=list(axes))


def faults_in(results: xr.Dataset, budget: float) -> list[str]:
    """Why a result doesn't count as a success, if it doesn't. Each test is written so that NaN fails it."""
    faults = []
    for name in results.concept.values.tolist():
        own = results.sel(concept=name)
        kept, left, _ = own.effect.values
        unedited_kl, projected_kl, leace_kl = own.kl.values
        if not _KEPT[0] <= kept <= _KEPT[1]:
            faults.append(f"unedited, the new model has {kept:.0%} of the effect of {name!r}")
        if not abs(left) <= _MOST_LEFT:
            faults.append(f"projecting out {name!r} leaves {left:.0%} of its effect")
        beside_leace = _MOST_TIMES_LEACE * min(leace_kl, _LEACE_HAS_FAILED)
        if not projected_kl <= max(_MOST_KL_PROJECTED, beside_leace, _MOST_TIMES_BUDGET * budget):
            faults.append(f"projecting out {name!r} costs a KL of {projected_kl:.2g}")
        if not unedited_kl <= _MOST_KL_UNEDITED:
            faults.append(f"unedited, the new model has a KL of {unedited_kl:.2g} from the original")
    return list(dict.fromkeys(faults))
