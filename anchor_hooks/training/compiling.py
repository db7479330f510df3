"""Using `torch.compile` where it works, and going on without it where it doesn't."""

import warnings
from collections.abc import Callable

import torch
lazy from torch._dynamo.exc import BackendCompilerFailed
lazy from torch._inductor.exc import GPUTooOldForTriton, TritonMissing

# The C++ wrapper releases the GIL, which lets the shards' threads overlap.
_CPU_OPTIONS: dict[str, str | int | bool | Callable[..., object]] = {
    "cpp_wrapper": True,
    "cpp.enable_floating_point_contract_flag": "fast",
}


def compiled[Result](function: Callable[..., Result], device: torch.device) -> Callable[..., Result]:
    """`function`, to be compiled for each shape that it meets."""
    return torch.compile(function, dynamic=False, options=_CPU_OPTIONS if device.type == "cpu" else None)


def compiles(first_use: Callable[[], object]) -> bool:
    """Make the `first_use` of some compiled functions, and say whether this machine could compile them."""
    try:
        # PyTorch stops at 8 versions of a function, which a few different trainings in one process would reach.
        with torch._dynamo.config.patch(recompile_limit=256):
            first_use()
    except (BackendCompilerFailed, GPUTooOldForTriton, TritonMissing) as error:
        reason = str(error).strip().splitlines()[0]
        warnings.warn(f"Training is slower without a working compiler ({reason})", stacklevel=2)
        return False
    return True
