"""A language model as a folder that plain `transformers` loads."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
lazy from transformers import PreTrainedModel, PreTrainedTokenizerBase

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.io.files import PathLike, local_path, staging_path
from anchor_adapters.running import run_whole
from anchor_adapters.survey import agree, check_holds_only_weights, sample_frame


def export(model: Model, folder: PathLike, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
    """Write a language model to a folder that plain `transformers` loads, having checked that it gives the same logits.

    Args:
        model: A `transformers` model or a TransformerBridge. A LoRA is merged into the weights that are written.
        folder: A new or empty folder. After a failure it is as it was.
        tokenizer: The tokenizer to write beside it. By default the model's own, as it was published.
    """
    write_folder(adapt(model), folder, tokenizer, {})


@torch.no_grad()
def write_folder(
    adapter: Adapter, folder: PathLike, tokenizer: PreTrainedTokenizerBase | None, other_files: Mapping[str, bytes]
) -> None:
    """`export`, with some more files by name. The folder appears whole or not at all."""
    target = local_path(folder)
    check_holds_only_weights(adapter, "Export")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise AnchorHooksError(f"{target} already exists, and is left as it is. Export to a new folder.")
    plain, frame = adapter.as_transformers(), sample_frame(adapter)
    tokenizer = adapter.tokenizer_to_export() if tokenizer is None else tokenizer
    staged = staging_path(target)
    try:
        _save(plain, staged)
        reloaded = type(plain).from_pretrained(staged, dtype=adapter.W_E.dtype)
        if not agree(run_whole(adapt(reloaded), frame), run_whole(adapter, frame), adapter.W_E.dtype):
            raise AnchorHooksError(
                f"Loaded again as {type(plain).__name__}, these weights give other logits, so nothing was written. "
                "If it is a bridge, export one without compatibility mode."
            )
        del reloaded  # it may map the files that are about to move
        if tokenizer is not None:
            tokenizer.save_pretrained(staged)
        for name, data in other_files.items():
            (staged / name).write_bytes(data)
        _move_folder(staged, target)
    except (OSError, SafetensorError) as error:
        raise AnchorHooksError(f"Can't write {target}: {error}") from error
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def _save(model: PreTrainedModel, folder: Path) -> None:
    try:
        model.save_pretrained(folder)
    except ValueError as error:  # as for a generation config that sets a temperature and doesn't sample
        raise AnchorHooksError(f"transformers refuses to save this model: {error}") from error


def _move_folder(staged: Path, target: Path) -> None:
    was_there = target.exists()
    if was_there:
        target.rmdir()  # Windows can't rename over a folder. This fails unless it is still empty.
    try:
        os.replace(staged, target)
    except OSError:
        if was_there:
            target.mkdir()
        raise
