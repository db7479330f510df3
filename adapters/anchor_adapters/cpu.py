"""Getting the most from a CPU on small tensors. Each means has a plain way beside it."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

MOST_WORKERS = 4  # more would mostly wait for the GIL
NUMBERS_IN_CACHE = 2**20
"""How large a batch's states can be, for a block's work on them to stay in the processor's cache."""
_MOST_REUSED_BYTES = 31 << 20
_FEW_TOKENS = 160


def can_use_onednn(x: Tensor) -> bool:
    """Whether `onednn_product` takes `x`. If not, a plain product does the same."""
    return x.is_cpu and x.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def onednn_product(weight: Tensor, x: Tensor, then: str) -> Tensor:
    """`weight @ x`, `then` the exact "gelu" or "none". With AMD's AVX-512 it runs at twice the speed of MKL's."""
    if x.ndim > 2:
        return onednn_product(weight, x.flatten(1), then).unflatten(1, x.shape[1:])
    return torch.ops.mkldnn._linear_pointwise.default(weight, x.T, None, then, [], "none")


def fastest_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. Without AVX-512, oneDNN beats MKL only on a few tokens, and if it needn't transpose the weight."""
    is_small = weight.is_contiguous() and x.numel() <= _FEW_TOKENS * x.shape[-1]
    if not is_small and torch.backends.cpu.get_cpu_capability() != "AVX512":
        return torch.nn.functional.linear(x, weight, bias)
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(x.contiguous(), weight, bias, "none", [], "")


def thread_count() -> int:
    """How many worker threads to use."""
    return min(torch.get_num_threads(), MOST_WORKERS)


def cache_sized(states: Tensor, dim: int = 0) -> list[slice]:
    """The lines of `states` in runs that each fit the cache. Work on a much larger tensor is mostly page faults."""
    if states.numel() <= NUMBERS_IN_CACHE or not states.is_cpu:
        return [slice(None)]
    keep_working_memory()
    lines = states.shape[dim]
    size = max(NUMBERS_IN_CACHE * lines // states.numel(), 1)
    return [slice(first, first + size) for first in range(0, lines, size)]


def fresh(like: Tensor, *shape: int) -> Tensor:
    """`like.new_empty(shape)`. A large one comes from NumPy, which asks for huge pages and so spares most faults."""
    size = math.prod(shape) * like.element_size()
    if size <= _MOST_REUSED_BYTES or not like.is_cpu or type(like) is not Tensor:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(size, np.uint8)).view(like.dtype).view(shape)


@contextmanager
def workers(count: int, threads_each: int | None = None) -> Iterator[Callable[..., Iterator[Any]]]:
    """A `map` over `count` threads, which share out PyTorch's own. They run in the caller's grad mode.

    On small tensors this is up to twice as fast as splitting every operation, since data stays in one core's cache.
    """
    keep_working_memory()
    threads, grad, inference = torch.get_num_threads(), torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    if count == 1 and threads_each is None:
        yield map
        return

    def set_up() -> None:
        torch.get_num_threads()  # a thread's first call adopts the global count, so get that over with
        torch.set_num_threads(threads_each or max(threads // count, 1))

    def pool_map(function: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
        return pool.map(torch.inference_mode(inference)(torch.set_grad_enabled(grad)(function)), *arguments)

    pool = ThreadPoolExecutor(count, initializer=set_up)
    try:
        set_up()
        yield pool_map if count > 1 else map
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def keep_working_memory() -> None:
    """glibc returns freed memory above a threshold that follows the largest block it has seen freed (up to 32 MiB).

    Freeing one untouched block of that size spares a loop over small tensors its page faults, a quarter of its time.
    """
    torch.empty(_MOST_REUSED_BYTES, dtype=torch.uint8)
