"""The two checkpoint formats: the authors' .eqx, and our safetensors file."""

import codecs
import io
import json
import math
import re
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anchor_adapters.container import HEAD_BYTES, Format, is_safetensors, refuse_pickle, target_for
from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.files import PathLike, write_atomically
from anchor_adapters.ngpt.architecture import Architecture
from anchor_adapters.ngpt.tokenizer import Tokenizer

MODEL_FORMAT = Format("model", version=1)
MAX_HEADER_BYTES = 2**24
_AUTHORS_SETTINGS = ("data", "optimizer", "scheduler", "seed")
_NPY_HEADER = re.compile(
    rb"\{'descr': '(?P<type>[^']*)', 'fortran_order': (?P<fortran>True|False), 'shape': \((?P<shape>[\d, ]*)\), \} *\n"
)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """All that defines a trained nGPT, checked for consistency."""

    architecture: Architecture
    vocabulary: tuple[str, ...]
    weights: dict[str, Tensor]
    provenance: dict[str, Any]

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


def check_head(head: bytes) -> None:
    """Refuse what is plainly no checkpoint, before all of it is read."""
    refuse_pickle(head)
    if head.startswith(b"version https://git-lfs"):
        raise AnchorHooksError("it is a Git LFS pointer, not the checkpoint. Run `git lfs pull`.")
    if not is_safetensors(head) and not head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{"):
        raise AnchorHooksError("it is neither an .eqx nor a safetensors checkpoint." if head else "it is empty.")


def parse_checkpoint(data: bytes) -> Checkpoint:
    check_head(data[:HEAD_BYTES])
    if not is_safetensors(data[:HEAD_BYTES]):
        return _parse_eqx(data)
    document, weights = MODEL_FORMAT.unpack(data)
    architecture = Architecture.from_header(document["config"])
    return Checkpoint(architecture, Tokenizer(document["vocabulary"]).vocabulary, weights, dict(document["provenance"]))


def save_checkpoint(checkpoint: Checkpoint, path: PathLike) -> None:
    if str(path).lower().endswith(".eqx"):
        data = _eqx_bytes(checkpoint)
    else:
        document = {
            "config": asdict(checkpoint.architecture),
            "vocabulary": checkpoint.vocabulary,
            "provenance": checkpoint.provenance,
        }
        data = MODEL_FORMAT.pack(document, checkpoint.weights)
    write_atomically({target_for("model", path): data})


def _check_shape(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if found != expected:
        raise AnchorHooksError(
            f"{name} has shape {brief(found)}, but its header's config calls for {expected}. Get a fresh copy."
        )


def _parse_eqx(data: bytes) -> Checkpoint:
    file = io.BytesIO(data)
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
    if extra := len(data) - file.tell():
        raise AnchorHooksError(f"it has {extra:,} trailing bytes after the weights that its header describes.")
    provenance = config | {"metrics": header.get("metrics")} | header.get("anchor_hooks", {})
    return Checkpoint(architecture, vocabulary, weights, provenance)


def _read_record(file: io.BytesIO, name: str, shape: tuple[int, ...]) -> Tensor:
    """One .npy record. Not np.load: that allocates whatever a record claims before it reads."""

    def take(size: int) -> bytes:
        if len(chunk := file.read(size)) < size:
            raise AnchorHooksError(f"it is truncated: it ends inside {name}. Get a fresh copy.")
        return chunk

    magic, major = take(6), take(2)[0]
    record = magic == b"\x93NUMPY" and _NPY_HEADER.fullmatch(
        take(int.from_bytes(take(2 if major == 1 else 4), "little"))
    )
    if not record:
        raise AnchorHooksError(f"the record for {name} is not a .npy array. Get a fresh copy, transferred as binary.")
    _check_shape(name, tuple(map(int, re.findall(rb"\d+", record["shape"]))), shape)
    if record["type"] not in (b"<f4", b">f4"):
        raise AnchorHooksError(f"{name} has the type {brief(record['type'].decode())}, and .eqx weights are float32.")
    values = np.frombuffer(take(4 * math.prod(shape)), record["type"].decode())
    return torch.from_numpy(values.reshape(shape, order="F" if record["fortran"] == b"True" else "C").astype("f4"))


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
