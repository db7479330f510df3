"""The container behind our file formats: safetensors, plus one versioned and checksummed JSON document."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief, is_whole
from anchor_adapters.files import Location, PathLike, local_path

HEAD_BYTES = 512


def is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def kind_of(head: bytes) -> str | None:
    """Which of our formats a file is in, from its first bytes."""
    match = re.search(rb'"anchor_hooks\.(\w+)"', head)
    return match[1].decode() if match and is_safetensors(head) else None


def refuse_pickle(head: bytes) -> None:
    if re.match(rb"\x80[\x02-\x05]|PK\x03\x04", head) and not is_safetensors(head):
        raise AnchorHooksError(
            "it is a pickle or a zip archive, as torch.save writes. Those can run code, so they are never loaded. "
            "Use a file written by `save`."
        )


def target_for(kind: str, path: PathLike) -> Path:
    """Where to save a model or an edit. The two share an extension, and one never replaces the other."""
    target = local_path(path)
    if os.fspath(path).endswith(("/", os.sep)):
        raise AnchorHooksError(f"{path} names a folder. Add a file name, such as {kind}.safetensors.")
    if target.is_file() and os.access(target, os.R_OK):
        found = kind_of(Location.of(target).head(HEAD_BYTES)) or ("model" if target.suffix == ".eqx" else kind)
        if found != kind:
            raise AnchorHooksError(f"{target} holds a saved {found}, and is left as it is. Choose another name.")
    return target


def check_version(found: object, readable: int) -> None:
    if found != readable:
        mend = "Upgrade anchor_hooks." if is_whole(found) else "Get a fresh copy."
        raise AnchorHooksError(f"its format version is {brief(found)}, and this release reads {readable}. {mend}")


@dataclass(frozen=True)
class Format:
    kind: str
    version: int

    def pack(self, document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> bytes:
        stored = {name: t.detach().cpu().clone(memory_format=torch.contiguous_format) for name, t in tensors.items()}
        body = json.loads(json.dumps(document))
        entry = {"format_version": self.version, "sha256": _checksum(body, stored), "document": body}
        return safetensors.torch.save(stored, {f"anchor_hooks.{self.kind}": json.dumps(entry)})

    def unpack(self, data: bytes) -> tuple[dict[str, Any], dict[str, Tensor]]:
        refuse_pickle(data[:HEAD_BYTES])
        found = kind_of(data[:HEAD_BYTES])
        if found != self.kind:
            holds = f"it holds a saved {found}, not a saved" if found else "it is not an anchor_hooks"
            raise AnchorHooksError(f"{holds} {self.kind}. Models open with ah.load, and edits with ah.load_edit.")
        try:
            tensors = safetensors.torch.load(data)
        except safetensors.SafetensorError as error:
            raise AnchorHooksError(f"it is truncated, padded or damaged ({error}). Get a fresh copy.") from error
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        entry = json.loads(header["__metadata__"][f"anchor_hooks.{self.kind}"])
        check_version(entry["format_version"], self.version)
        if entry["sha256"] != _checksum(entry["document"], tensors):
            raise AnchorHooksError("its contents don't match their hash, so it is damaged. Get a fresh copy.")
        return entry["document"], tensors


def _checksum(document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
