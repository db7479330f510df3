"""Telling two trainings apart by what their functions do, since files hold no code."""

import numpy as np
import torch

from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.io.container import Document
from anchor_hooks.training.specification import Training, digest
from anchor_hooks.training.stepper import Stepper

_STEPS = 3
_ROUNDING = 1e-3  # processors differ by far less than this


def identity(training: Training, seed: int) -> Document:
    """What a run's files must match, to be resumed or loaded in place of training."""
    return training.describe(lambda: _repeatable_fingerprint(training, seed)) | {"seed": seed}


def differences(ours: Document, found: Document) -> list[str]:
    """The names under which two identities differ."""
    return [name for name in ours | found if not _is_same(name, ours.get(name, ...), found.get(name, ...))]


def _repeatable_fingerprint(training: Training, seed: int) -> Document:
    first, again = _fingerprint(training, seed), _fingerprint(training, seed)
    if differing := differences(first, again):
        culprit = "The task" if "batches" in differing else "A term"
        raise AnchorHooksError(
            f"{culprit} gave two results for the same step, so the run could be neither repeated nor resumed. "
            "Draw random numbers only from the generator that it is given."
        )
    return first


@torch.inference_mode(False)
def _fingerprint(training: Training, seed: int) -> Document:
    stepper = Stepper(training.untrained(seed), training, seed, torch.float32)
    batches = [stepper.batch(step) for step in range(_STEPS)]
    arrays = [array for each in batches for array in (each.inputs, each.targets, each.groups, *each.labels.values())]
    with stepper.running(compile=False):
        losses = [stepper.gradients(step)[0].tolist() for step in range(_STEPS)]
    for name, is_finite in zip(training.loss_names, np.isfinite(losses).T, strict=True):
        if not is_finite.all():
            raise AnchorHooksError(f"The term {name!r} is NaN or infinite at the start. Is it a mean over nothing?")
    return {"batches": digest([array.tolist() for array in arrays]), "first_losses": losses}


def _is_same(name: str, ours: object, found: object) -> bool:
    if name != "first_losses" or np.shape(ours) != np.shape(found):  # type: ignore[call-overload]
        return ours == found
    return bool(np.allclose(ours, found, rtol=_ROUNDING, atol=1e-6))  # type: ignore[arg-type]
