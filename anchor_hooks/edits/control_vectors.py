"""llama.cpp's control vectors: GGUF files with one vector to add after each layer."""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor
lazy import gguf

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.io.container import target_for
from anchor_adapters.io.files import PathLike, write_atomically
from anchor_hooks.subspaces.moments import finite_array

ControlVectors = Mapping[int, Float[Tensor, " d_model"]]
"""What to add at each slice."""

_ARCHITECTURE = "controlvector"
_KIND = "control vector"
# llama.cpp adds `direction.n` to the output of layer n, which is slice n + 1. It has none for layer 0.
_FIRST_SLICE = 2


def write_control_vectors(path: PathLike, vectors: ControlVectors) -> None:
    """Write a file that adds these `vectors` at a scale of 1. It may replace only another such file."""
    if min(vectors) < _FIRST_SLICE:
        raise AnchorHooksError(
            f"llama.cpp can't steer slice {min(vectors)}. Place the edit from slice {_FIRST_SLICE} on, with .at."
        )
    target = target_for(_KIND, path, _kind_of)
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(written := Path(folder) / "vectors.gguf", _ARCHITECTURE)
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(vectors))
        for index, vector in sorted(vectors.items()):
            writer.add_tensor(f"direction.{index - 1}", vector.detach().cpu().float().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        write_atomically({target: written.read_bytes()})


def read_control_vectors(path: Path) -> ControlVectors:
    """The vectors of a GGUF file, without those that are zero."""
    vectors: dict[int, Tensor] = {}
    for tensor in gguf.GGUFReader(path).tensors:
        if not (named := re.fullmatch(r"direction\.([1-9]\d{0,5})", tensor.name)):
            raise AnchorHooksError(f"it holds {brief(tensor.name)}, and a control vector only direction.1 and onward.")
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32 or tensor.data.ndim != 1:
            raise AnchorHooksError(f"its {tensor.name} is not one float32 vector.")
        vectors[int(named[1]) + 1] = finite_array(tensor.name, torch.tensor(tensor.data))
    if not (vectors := {index: vector for index, vector in vectors.items() if vector.any()}):
        raise AnchorHooksError("it has no direction that isn't zero.")
    return vectors


def is_gguf(path: Path) -> bool:
    """Whether a file starts as GGUF files do."""
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _kind_of(path: Path) -> str | None:
    try:
        return _KIND if read_control_vectors(path) else None
    except ValueError, KeyError, IndexError, OSError:
        return None
