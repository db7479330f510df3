"""The container behind our file formats: safetensors, plus one versioned and checksummed JSON document."""

import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief, is_whole
from anchor_adapters.io.files import PathLike, local_path

Document = dict[str, Any]
"""Parsed JSON, which can hold anything."""
_KEY_PREFIX = "anchor_hooks."
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"PK\x03\x04")


@dataclass(frozen=True)
class Format:
    """One kind of file, at the version that this release writes. It reads every earlier version too."""

    kind: str
    version: int

    def pack(self, document: Mapping[str, object], tensors: Mapping[str, Tensor]) -> bytes:
        """The bytes of a file that holds `document` and `tensors`."""
        stored = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
        body = json.loads(json.dumps(document))
        entry = {"format_version": self.version, "sha256": _checksum(body, stored), "document": body}
        return safetensors.torch.save(stored, {_KEY_PREFIX + self.kind: json.dumps(entry)})

    def read(self, path: Path) -> tuple[Document, dict[str, Tensor]]:
        """The document and the tensors of the file at `path`, checked against their hash."""
        try:
            with safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                self._check_kind(_kind_in(metadata))
                # Copies, because the library's tensors are mapped from a file that may change.
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise _unreadable(path, error) from error
        entry = json.loads(metadata[_KEY_PREFIX + self.kind])
        check_version(entry["format_version"], self.version)
        if entry["sha256"] != _checksum(entry["document"], tensors):
            raise AnchorHooksError("its contents don't match their hash, so it is damaged. Get a fresh copy.")
        return entry["document"], tensors

    def _check_kind(self, found: str | None) -> None:
        if found != self.kind:
            holds = f"it holds a saved {found}, not a saved" if found else "it is not an anchor_hooks"
            openers = "Models open with ah.load, edits with ah.load_edit, and subspaces with ah.Subspace.open."
            raise AnchorHooksError(f"{holds} {self.kind}. {openers}")


def kind_of(path: Path) -> str | None:
    """Which of our safetensors formats a file is in, if any."""
    try:
        with safe_open(path, "pt") as file:
            return _kind_in(file.metadata() or {})
    except SafetensorError, OSError:
        return None


def target_for(kind: str, path: PathLike, identify: Callable[[Path], str | None] = kind_of) -> Path:
    """Where to save a file of this `kind`. It may replace only an empty file, or one that `identify` finds alike."""
    target = local_path(path)
    if os.fspath(path).endswith(("/", os.sep)):
        raise AnchorHooksError(f"{path} names a folder. Add a file name, such as {kind}.safetensors.")
    is_free = not target.exists() or target.is_dir() or (target.is_file() and not target.stat().st_size)
    if is_free:  # writing to a folder fails later, with its own message
        return target
    found = identify(target) if target.is_file() else None
    if found != kind:
        holds = f"holds a saved {found}" if found else f"is not a saved {kind}"
        raise AnchorHooksError(f"{target} {holds}, and is left as it is. Choose another name, or delete it.")
    return target


def check_version(found: object, newest: int) -> None:
    """Refuse a format version that is not from 1 to `newest`."""
    if not is_whole(found) or found not in range(1, newest + 1):
        mend = "Upgrade anchor_hooks." if is_whole(found) else "Get a fresh copy."
        raise AnchorHooksError(f"its format version is {brief(found)}, and this release reads up to {newest}. {mend}")


def _kind_in(metadata: Mapping[str, str]) -> str | None:
    return next((key.removeprefix(_KEY_PREFIX) for key in metadata if key.startswith(_KEY_PREFIX)), None)


def _unreadable(path: Path, error: SafetensorError) -> AnchorHooksError:
    with path.open("rb") as file:
        head = file.read(32)
    if not head:
        return AnchorHooksError("it is empty.")
    if head.startswith(b"version https://git-lfs"):
        return AnchorHooksError("it is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    if head.startswith(_PICKLE_STARTS):
        return AnchorHooksError(
            "it is a pickle or a zip archive, as torch.save writes. Those can run code, so they are never loaded. "
            "Use a file written by `save`."
        )
    return AnchorHooksError(f"it is truncated, padded, or not a file of ours ({error}). Get a fresh copy.")


def _checksum(document: Mapping[str, object], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
