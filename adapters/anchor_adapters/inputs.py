"""Token ids and attention masks, from whatever form the user has them in."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchor_adapters.errors import AnchorHooksError, brief


def as_tensor(name: str, value: Any) -> Tensor:
    """A tensor from a tensor, an array, a labelled array or a list of any of those."""
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
            return torch.stack(list(value))
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise AnchorHooksError(f"{name} must be a rectangular array of numbers, not {brief(value)}.") from error


def is_text(value: object) -> bool:
    if isinstance(value, str | Tensor) or not isinstance(value, Collection):
        return isinstance(value, str)
    return len(value) > 0 and all(isinstance(item, str) for item in value)


def encode_lines(text: Any, encode: Callable[[str], list[int]]) -> list[list[int]]:
    if isinstance(text, str):
        return [encode(text)]
    lines: list[list[int]] = []
    try:
        lines.extend(map(encode, text))
    except AnchorHooksError as error:
        raise AnchorHooksError(f"In line {len(lines)}: {error}") from error
    return lines


def token_ids(name: str, value: Any, d_vocab: int) -> Int[Tensor, "..."]:
    ids = as_tensor(name, value)
    if not ids.numel():
        raise AnchorHooksError(f"{name} is empty. Give at least one line of at least one token.")
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise AnchorHooksError(f"{name} must be text or integer token ids, not {ids.dtype} values.")
    ids = ids.long()
    for extreme in map(int, ids.aminmax()):
        if not 0 <= extreme < d_vocab:
            raise AnchorHooksError(f"{name} holds token id {extreme}, but the model's ids are 0 to {d_vocab - 1}.")
    return ids


def token_batch(
    value: Any, d_vocab: int, pad: int, side: str = "right", attention_mask: Any = None
) -> tuple[Int[Tensor, "line column"], Bool[Tensor, "line column"]]:
    """Ids as one batch, with the mask of its real tokens. Lines of different lengths are padded on `side`."""
    if side not in ("left", "right"):
        raise AnchorHooksError(f"padding_side must be 'left' or 'right', not {brief(side)}.")
    if _is_ragged(value):
        lines = [token_ids(f"Line {number} of the input", line, d_vocab) for number, line in enumerate(value)]
        tokens = pad_sequence(lines, batch_first=True, padding_value=-1, padding_side=side)
        tokens, real = tokens.masked_fill(tokens < 0, pad), tokens >= 0
    else:
        tokens = torch.atleast_2d(token_ids("The input", value, d_vocab))
        real = torch.ones_like(tokens, dtype=torch.bool)
    if tokens.ndim != 2:
        raise AnchorHooksError(f"Token ids must have shape [line, position], not {list(tokens.shape)}.")
    return tokens, real if attention_mask is None else real_tokens(attention_mask, tokens.shape).to(tokens.device)


def real_tokens(attention_mask: Any, shape: Sequence[int]) -> Bool[Tensor, "line column"]:
    mask = torch.atleast_2d(as_tensor("attention_mask", attention_mask))
    if list(mask.shape) != list(shape):
        raise AnchorHooksError(f"attention_mask has shape {list(mask.shape)}, but the tokens have {list(shape)}.")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise AnchorHooksError("attention_mask must be 1 at real tokens and 0 at pads, but it holds other values.")
    return mask.bool()


def trailing_run(mask: Bool[Tensor, "line column"]) -> Bool[Tensor, "line column"]:
    return mask.flip(1).cummin(1).values.flip(1)


def _is_ragged(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not all(np.ndim(line) == 1 for line in value):
        return False
    return len({len(line) for line in value}) > 1
