"""The two checkpoint formats: the authors' .eqx, and our safetensors file."""

import codecs
import io
import json
import math
import tokenize
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.io.container import Document, Format, kind_of, target_for
from anchor_adapters.io.files import PathLike, write_atomically
from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.tokenizer import Tokenizer

MODEL_FORMAT = Format("model", version=1)
MAX_HEADER_BYTES = 2**24
_AUTHORS_SETTINGS = ("data", "optimizer", "scheduler", "seed")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """All that defines a trained nGPT, checked for consistency."""

    architecture: Architecture
    vocabulary: tuple[str, ...]
    weights: dict[str, Tensor]
    provenance: Document

    def __post_init__(self) -> None:
        shapes = self.architecture.shapes()
        if odd := sorted(shapes.keys() ^ self.weights.keys()):
            raise AnchorHooksError(f"its weights and its config disagree about whether there is a {brief(odd[0])}.")
        for name, weight in self.weights.items():
            _check_shape(name, tuple(weight.shape), shapes[name])
            if not weight.is_floating_point() or not weight.isfinite().all():
                raise AnchorHooksError(f"the weight {name} holds NaN, infinite or non-float values. Use a sound run.")
        if len(self.vocabulary) > self.architecture.vocab_size:
            raise AnchorHooksError(
                f"its vocabulary has {len(self.vocabulary)} tokens, but vocab_size is {self.architecture.vocab_size}."
            )


def read_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint in a file of either format, told apart by its content."""
    if _starts_as_eqx(path):
        with path.open("rb") as file:
            return _read_eqx(file)
    document, weights = MODEL_FORMAT.read(path)
    architecture = Architecture.from_header(document["config"])
    return Checkpoint(architecture, Tokenizer(document["vocabulary"]).vocabulary, weights, dict(document["provenance"]))


def save_checkpoint(checkpoint: Checkpoint, path: PathLike) -> None:
    """Write the authors' format if `path` ends in `.eqx`, and ours otherwise."""
    if str(path).lower().endswith(".eqx"):
        data = _eqx_bytes(checkpoint)
    else:
        document = {
            "config": asdict(checkpoint.architecture),
            "vocabulary": checkpoint.vocabulary,
            "provenance": checkpoint.provenance,
        }
        data = MODEL_FORMAT.pack(document, checkpoint.weights)
    write_atomically({target_for("model", path, _kind_of_either): data})


def _starts_as_eqx(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(512)
    # A safetensors file opens with a length, whose first byte may happen to be a brace. JSON never holds a zero byte.
    return head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{") and b"\0" not in head[:8]


def _kind_of_either(path: Path) -> str | None:
    try:
        if not _starts_as_eqx(path):
            return kind_of(path)
        with path.open("rb") as file:
            _read_eqx(file)
    except OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError:
        return None
    return "model"


def _check_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected:
        raise AnchorHooksError(
            f"{name} has shape {brief(found)}, but its header's config calls for {expected}. Get a fresh copy."
        )


def _read_eqx(file: BinaryIO) -> Checkpoint:
    line = file.readline(MAX_HEADER_BYTES)
    if not line.endswith(b"\n"):
        raise AnchorHooksError(f"its header line is truncated, or longer than {MAX_HEADER_BYTES:,} bytes.")
    try:
        header = json.loads(line)
    except ValueError as error:
        raise AnchorHooksError(
            f"its first line must be the whole JSON header ({error}). An .eqx file is binary, and doesn't survive a "
            "text editor. Get a fresh copy."
        ) from error
    config = dict(header["config"])
    architecture = Architecture.from_header(config.pop("model"))
    vocabulary = Tokenizer(config.pop("tokenizer")["vocabulary"]).vocabulary
    weights = {name: _read_record(file, name, shape) for name, shape in architecture.shapes().items()}
    end_of_weights = file.tell()
    if extra := file.seek(0, io.SEEK_END) - end_of_weights:
        raise AnchorHooksError(f"it has {extra:,} trailing bytes after the weights that its header describes.")
    provenance = config | {"metrics": header.get("metrics")} | header.get("anchor_hooks", {})
    return Checkpoint(architecture, vocabulary, weights, provenance)


def _read_record(file: BinaryIO, name: str, shape: tuple[int, ...]) -> Tensor:
    """One .npy record. Its header is checked first, since NumPy allocates whatever a header claims."""
    start = file.tell()
    try:
        major, _ = npy.read_magic(file)
        found, _, dtype = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(file)
    except (ValueError, SyntaxError, tokenize.TokenError, MemoryError) as error:
        raise AnchorHooksError(
            f"the record for {name} is truncated, or not a .npy array. Get a fresh copy, transferred as binary."
        ) from error
    _check_shape(name, found, shape)
    if dtype.kind != "f" or dtype.itemsize != 4:
        raise AnchorHooksError(f"{name} has the type {brief(dtype.str)}, and .eqx weights are float32.")
    if file.tell() + 4 * math.prod(shape) > file.seek(0, io.SEEK_END):
        raise AnchorHooksError(f"it is truncated: it ends inside {name}. Get a fresh copy.")
    file.seek(start)
    return torch.from_numpy(np.load(file).astype("f4", order="C"))


def _eqx_bytes(checkpoint: Checkpoint) -> bytes:
    ours = dict(checkpoint.provenance)
    config = {
        "model": asdict(checkpoint.architecture),
        "tokenizer": {"vocabulary": checkpoint.vocabulary[1:]},
        **{name: ours.pop(name) for name in _AUTHORS_SETTINGS if name in ours},
    }
    header = {"config": config, "metrics": ours.pop("metrics", None)} | ({"anchor_hooks": ours} if ours else {})
    file = io.BytesIO()
    file.write(json.dumps(header).encode() + b"\n")
    for name in checkpoint.architecture.shapes():
        np.save(file, checkpoint.weights[name].float().contiguous().numpy())
    return file.getvalue()
