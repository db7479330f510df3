"""Where input enters: text, chats, ids or a tokenizer's output become a `Frame`."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from typing import TypeGuard

import numpy as np
import torch
from jaxtyping import Int
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.tokenization import Tokenization

Array = Tensor | ArrayLike
"""A tensor, an array, a labelled array, or nested lists of those."""
Lines = str | Tensor | Frame | Mapping[str, object] | Iterable[object]
"""Text, a chat (a list of messages), token ids or a tokenizer's output; or a list, Series or array of those."""


def frame_of(lines: Lines, tokenization: Tokenization, mask: Array | None = None, side: str = "right") -> Frame:
    """Any form of input as one batch. Lines of different lengths are padded on `side`."""
    if isinstance(lines, Frame):
        return lines if mask is None else replace(lines, real=real_tokens(mask, lines.real.shape))
    tokens, real = tokens_and_mask(lines, tokenization, mask, side)
    return Frame.of_bare_ids(tokens, tokenization) if real is None else Frame(real, tokens, tokenization)


def tokens_and_mask(
    lines: object, tokenization: Tokenization, mask: object = None, side: str = "right"
) -> tuple[Int[Tensor, "line column"], Mask | None]:
    """The ids of any form of input, and which are real. That is None for bare ids, which don't say."""
    if side not in ("left", "right"):
        raise AnchorHooksError(f"padding_side must be 'left' or 'right', not {brief(side)}.")
    lines, stated_mask = _unpacked(as_python(lines))
    mask = stated_mask if mask is None else mask
    if was_text := is_text(lines):
        lines = _encoded(lines, tokenization)
    real: Mask | None
    if is_ragged(lines):
        rows = [token_ids(f"Line {n} of the input", line, tokenization.d_vocab) for n, line in enumerate(lines)]
        padded = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
        tokens, real = padded.masked_fill(padded < 0, tokenization.pad or 0), padded >= 0
    else:
        tokens = torch.atleast_2d(token_ids("The input", lines, tokenization.d_vocab))
        real = torch.ones_like(tokens, dtype=torch.bool) if was_text else None
    if tokens.ndim != 2:
        raise AnchorHooksError(f"Token ids must have shape [line, position], not {list(tokens.shape)}.")
    if is_ragged(mask):
        mask = pad_sequence([as_tensor("attention_mask", row) for row in mask], batch_first=True, padding_side=side)
    return tokens, real if mask is None else real_tokens(mask, tokens.shape).to(tokens.device)


def is_text(lines: object) -> bool:
    """Whether an input is text or chats, and not ids."""
    lines = as_python(lines)
    if not isinstance(lines, list | tuple):
        return isinstance(lines, str)
    return _is_chat(lines) or any(isinstance(line, str) or _is_chat(as_python(line)) for line in lines)


def is_tokenizer_output(lines: object) -> bool:
    """Whether an input is what a `transformers` tokenizer returns."""
    return isinstance(lines, Mapping) and "input_ids" in lines


def as_tensor(name: str, value: object) -> Tensor:
    """A tensor from any `Array`. `name` is what an error calls it."""
    if isinstance(value, Tensor):
        return value
    try:
        if isinstance(value, list | tuple) and value and all(isinstance(item, Tensor) for item in value):
            return torch.stack(list(value))
        return torch.from_numpy(np.array(value))
    except (TypeError, ValueError, RuntimeError) as error:
        raise AnchorHooksError(f"{name} must be a rectangular array of numbers, not {brief(value)}.") from error


def as_numpy(name: str, value: object) -> np.ndarray:
    """An array from any `Array`, even a tensor on a GPU."""
    tensor = as_tensor(name, value).detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def token_ids(name: str, value: object, d_vocab: int) -> Int[Tensor, ...]:
    """`value` as ids below `d_vocab`. `name` is what an error calls it."""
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


def real_tokens(attention_mask: object, shape: Sequence[int]) -> Mask:
    """An attention mask as booleans, checked against the `shape` of its tokens."""
    mask = torch.atleast_2d(as_tensor("attention_mask", attention_mask))
    if list(mask.shape) != list(shape):
        raise AnchorHooksError(f"attention_mask has shape {list(mask.shape)}, but the tokens have {list(shape)}.")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise AnchorHooksError("attention_mask must be 1 at real tokens and 0 at pads, but it holds other values.")
    return mask.bool()


def as_python(lines: object) -> object:
    """A Series, an array of objects or a dataset's column as a list. Tensors and arrays of numbers stay."""
    if isinstance(lines, str | bytes | Tensor | list | tuple | Mapping):
        return lines
    if hasattr(lines, "columns") or hasattr(lines, "column_names"):
        raise AnchorHooksError(f"The input is a {type(lines).__name__}. Give one of its columns, as in table['text'].")
    if isinstance(lines, Set):
        raise AnchorHooksError("The input is a set, which has no order for labels or results to follow. Give a list.")
    if getattr(getattr(lines, "dtype", None), "kind", "O") in "biufc":
        return lines
    if hasattr(lines, "tolist"):
        return lines.tolist()
    return list(lines) if isinstance(lines, Iterable) and hasattr(lines, "__len__") else lines


def _unpacked(lines: object) -> tuple[object, object]:
    """The ids and the mask of a tokenizer's output, or of a list of them. Any other input has no mask."""
    if isinstance(lines, Mapping):
        if not is_tokenizer_output(lines):
            raise AnchorHooksError(
                f"The input is a dict with the keys {brief(list(lines))}. A tokenizer's output has input_ids, and a "
                "chat is a list of messages."
            )
        return lines["input_ids"], lines.get("attention_mask")
    if not isinstance(lines, list | tuple) or not lines or not all(map(is_tokenizer_output, lines)):
        return lines, None
    rows: list[Tensor] = []
    for output in lines:
        ids = torch.atleast_2d(as_tensor("input_ids", output["input_ids"]))
        real = real_tokens(output.get("attention_mask", torch.ones_like(ids)), ids.shape)
        rows += [row[kept] for row, kept in zip(ids, real, strict=True)]
    return rows, [torch.ones_like(row) for row in rows]


def _encoded(lines: object, tokenization: Tokenization) -> list[list[int]]:
    def encode(line: object) -> list[int]:
        if isinstance(line, str):
            return tokenization.encode(str(line))  # not NumPy's subclass, which some tokenizers refuse
        if isinstance(chat := as_python(line), list | tuple) and _is_chat(chat):
            return tokenization.encode_chat(chat)
        raise AnchorHooksError(f"{brief(line)} is neither text nor a chat, as other lines are.")

    if not isinstance(lines, list | tuple) or _is_chat(lines):
        return [encode(lines)]
    encoded: list[list[int]] = []
    try:
        encoded.extend(map(encode, lines))
    except AnchorHooksError as error:
        raise AnchorHooksError(f"In line {len(encoded)}: {error}") from error
    return encoded


def _is_chat(line: object) -> bool:
    if not isinstance(line, list | tuple) or not line:
        return False
    return all(isinstance(each, Mapping) and not is_tokenizer_output(each) for each in line)


def is_ragged(lines: object) -> TypeGuard[Sequence[object]]:
    """Whether an input is a list of rows that differ in length."""
    if not isinstance(lines, list | tuple) or not all(map(is_row, lines)):
        return False
    return len({len(line) for line in lines}) > 1


def is_row(line: object) -> bool:
    """Whether a value is a list or an array with one axis."""
    return isinstance(line, list | tuple) or getattr(line, "ndim", None) == 1
