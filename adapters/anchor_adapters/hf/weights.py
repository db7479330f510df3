"""Which weights of a `transformers` model or a bridge write its stream, and which read it."""

import re
from collections.abc import Iterator
from functools import partial

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from anchor_adapters.base import Adapter, Reader, Writer
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.hf.paths import Paths, module_at
from anchor_adapters.points import STREAM, Point

# TransformerLens doesn't map the inside of experts. These are the names that transformers gives their last layer.
_EXPERT_OUTPUT = re.compile(r"(^|\.)(down_proj|w2|output_linear)(_bias|(\._original_component)?\.(weight|bias))?$")


def block_writers(block: nn.Module, width: int, paths: Paths | None = None) -> Iterator[Writer]:
    """The weights with which a block writes the stream. A bridge's needs no `paths`, as its parts have our names."""
    part = partial(_part, block, paths)
    if part("ln1_post") is not None or part("ln2_post") is not None:
        raise normalizes_outputs()
    yield from layer_writers(part("attn.o"))
    if part("mlp.out") is not None:
        yield from layer_writers(part("mlp.out"))
    else:
        yield from expert_writers(module_at(block, "_original_component") or block, width)


def embedding_writers(layer: nn.Module) -> Iterator[Writer]:
    """The table of a token or position embedding."""
    return (writer._replace(is_embedding=True) for writer in layer_writers(layer))


def layer_writers(layer: nn.Module | None) -> Iterator[Writer]:
    """The weight and the bias of an embedding or a linear layer."""
    layer = _unwrapped(layer)
    weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
    if not isinstance(weight, Tensor):
        raise unknown_writers()
    yield Writer(unquantized(weight), 0 if isinstance(layer, nn.Linear) else -1)
    if bias is not None:
        yield Writer(bias, 0)


def expert_writers(parent: nn.Module, width: int) -> Iterator[Writer]:
    """The last layer of each expert in a module, shared experts included."""
    found = {name: weight for name, weight in parent.named_parameters() if _EXPERT_OUTPUT.search(_without_peft(name))}
    if not found:
        raise unknown_writers()
    for name, weight in found.items():
        owner = parent.get_submodule(name.rpartition(".")[0])
        # Experts are stacked on the first axis. Where a matrix is square, only its owner knows which way it lies.
        is_last = name.endswith("bias") or getattr(owner, "is_transposed", False) or weight.shape[-2] != width
        yield Writer(unquantized(weight), -1 if is_last else -2)


def block_readers(adapter: Adapter, layer: int, paths: Paths | None = None) -> Iterator[Reader]:
    """The weights with which a block reads the stream: all its matrices that take its width, and are no writers."""
    block, width = adapter.blocks[layer], adapter.width
    part = partial(_part, block, paths)
    attention, first_norm, second_norm = part("attn"), part("ln1"), part("ln2")
    if attention is None or first_norm is None:
        raise unknown_readers()
    start, middle = Point(STREAM, layer), Point("resid_mid", layer)
    if adapter.tap(middle) is None:  # its attention and its MLP run side by side
        middle = start
    in_attention = set(attention.parameters())
    known = {writer.weight for writer in block_writers(block, width, paths)}
    for owner in block.modules():
        for name, weight in owner.named_parameters(recurse=False):
            if weight.ndim < 2 or name.endswith("bias") or weight in known:
                continue
            known.add(weight)
            place = (start, first_norm) if weight in in_attention else (middle, second_norm or first_norm)
            reader = _reader(*place, owner, name)
            if weight.shape[reader.axis] == width:
                yield reader


def head_reader(head: nn.Module, norm: nn.Module | None, last_slice: Point) -> Reader:
    """The weight that turns the final states into logits."""
    if norm is None:
        raise unknown_readers()
    return _reader(last_slice, norm, _unwrapped(head), "weight")


def unquantized(weight: Tensor) -> Tensor:
    """A weight, unless it can't hold the result of a projection."""
    if not weight.is_floating_point() or weight.element_size() < 2:
        raise AnchorHooksError("This model's weights are quantized. To change them, load it in float16 or wider.")
    return weight


def normalizes_outputs() -> AnchorHooksError:
    """The error for a block whose weights don't decide what it writes."""
    return AnchorHooksError(
        "This architecture normalizes each sublayer's output and scales it coordinate by coordinate, "
        "which puts back what its weights leave out. Use ah.Project instead."
    )


def unknown_writers() -> AnchorHooksError:
    """The error for a block that we can't take apart."""
    return AnchorHooksError(
        "Can't find every weight that writes this model's stream. Each block must be attention and an MLP or a "
        "mixture of experts, not a recurrent layer. Use ah.Project instead."
    )


def unknown_readers() -> AnchorHooksError:
    """The error for a model whose norms aren't where we look."""
    return AnchorHooksError(
        "Can't find every weight that reads this model's stream. A norm must come before each sublayer and the head."
    )


def _reader(point: Point, norm: nn.Module, owner: nn.Module, name: str) -> Reader:
    is_transposed = isinstance(owner, Conv1D) or getattr(owner, "is_transposed", False)
    bias = getattr(owner, "bias" if name == "weight" else f"{name}_bias", None)
    return Reader(point, norm, unquantized(getattr(owner, name)), -2 if is_transposed else -1, bias)


def _part(block: nn.Module, paths: Paths | None, name: str) -> nn.Module | None:
    return module_at(block, name if paths is None else paths.get(f"blocks.{name}"))


def _unwrapped[Layer: nn.Module | None](layer: Layer) -> Layer:
    """A layer without PEFT's and a bridge's wrappers."""
    inner = getattr(layer, "base_layer", None) or getattr(layer, "_original_component", None)
    return layer if inner is None else _unwrapped(inner)


def _without_peft(name: str) -> str:
    return name.replace(".base_layer", "")
