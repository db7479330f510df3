"""Finding runs: among the bundled weights, in a folder, or in a content-addressed store of the authors' layout."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch

from anchor_adapters.errors import AnchorHooksError, brief, did_you_mean, whole_number
from anchor_adapters.io.container import kind_of
from anchor_adapters.io.files import MAX_FILE_BYTES, Location, PathLike, reading
from anchor_adapters.ngpt.formats import Checkpoint, read_checkpoint
from anchor_adapters.ngpt.model import NGPT

BUNDLED = Path(__file__).parents[1] / "weights"
PUBLISHED_UNDER = {"lam0": "ex-2.1.10", "lam0.1": "ex-2.1.6", "end90-hold30": "ex-2.1.8", "either-t100": "ex-2.1.10"}
MAX_REF_BYTES = 2**20
_RUN_NAME = re.compile(r"(?P<condition>.+)-s(?P<seed>\d{1,19})", re.DOTALL)
_REF = re.compile(r"(?P<store>.*)/refs/reports/m2/(?P<experiment>[^/]+)/checkpoints/[^/]+\.json", re.DOTALL)


@dataclass(frozen=True)
class Run:
    """A checkpoint that has been found but not yet read. Its condition and seed come from `<condition>-s<seed>`."""

    location: Location
    name: str
    condition: str | None
    seed: int | None
    experiment: str | None

    @staticmethod
    def at(location: Location) -> Run:
        """The run at a `location`, by its name."""
        path, ref = PurePosixPath(location.path), _REF.fullmatch(location.path)
        named = _RUN_NAME.fullmatch(path.stem) or (path.stem == "checkpoint" and _RUN_NAME.fullmatch(path.parent.name))
        condition, seed = (named["condition"], int(named["seed"])) if named else (None, None)
        return Run(location, named[0] if named else path.stem, condition, seed, ref["experiment"] if ref else None)

    def checkpoint(self) -> Checkpoint:
        """Read and check the file."""
        with reading(self.location):
            if ref := _REF.fullmatch(self.location.path):
                return _stored_checkpoint(Location(self.location.fs, ref["store"]), self.location)
            with self.location.on_disk() as path:
                return read_checkpoint(path)

    def load(self) -> NGPT:
        """The model, named for the run."""
        model = NGPT(self.checkpoint())
        model.cfg.model_name = self.name
        return model


def find_runs(source: PathLike | None = None) -> list[Run]:
    """The runs in a folder and its direct subfolders, or in a store.

    Args:
        source: A path or an fsspec URL, such as the authors' store, `hf://buckets/z0u/sca2-store`. By default, the
            bundled runs.
    """
    location = Location.of(BUNDLED if source is None else source)
    with reading(location):
        if location.kind() != "directory":
            return [Run.at(location)]
        if (location / "refs/reports/m2").is_folder():
            return [Run.at(ref) for ref in (location / "refs/reports/m2").files(depth=3) if _REF.fullmatch(ref.path)]
        return [Run.at(file) for file in location.files(depth=2) if _is_model(file)]


def as_published(runs: list[Run]) -> list[Run]:
    """Where a store has a condition under several experiments, only the runs under the one that published it."""
    published = {
        run.condition: run.experiment for run in runs if (run.condition, run.experiment) in PUBLISHED_UNDER.items()
    }
    return [run for run in runs if published.get(run.condition, run.experiment) == run.experiment]


def load(
    source: PathLike,
    seed: int | None = None,
    *,
    condition: str | None = None,
    experiment: str | None = None,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> NGPT:
    """Load an anchored nGPT.

        ah.load("either-t100", seed=3)
        ah.load("runs", condition="mine", seed=3)
        ah.load("hf://buckets/z0u/sca2-store", condition="either-t100", seed=0)

    The bundled conditions are `either-t100` (seeds 0–8), `fallback` (0–4), and `lam0`, `lam0.1` and `end90-hold30`
    (0–2). For a folder with one of those names, write `./lam0`. In a folder or a store, runs are named
    `<condition>-s<seed>`. The layout of the authors' store is tested on a sample, and the live bucket is untested.

    Args:
        source: A bundled condition, an .eqx or .safetensors file, a folder or a store, as a path or an fsspec URL.
        seed: Which run, where `source` holds several. Of a bundled condition, seed 0 unless you say.
        condition: Which condition, where it holds several.
        experiment: Which of a store's experiments. By default, the one that published the condition.
        device: Where to put the model.
        dtype: Its precision.
    """
    seed = None if seed is None else whole_number("seed", seed, 0)
    if dtype is not None and not getattr(dtype, "is_floating_point", False):
        raise AnchorHooksError(f"dtype must be a floating-point type such as torch.float16, not {brief(dtype)}.")
    location = Location.of(source)
    named = isinstance(source, str) and [run for run in find_runs() if source in (run.name, run.condition)]
    if named:
        runs, seed = named, 0 if seed is None and len(named) > 1 else seed
    elif re.fullmatch(r"[\w.-]+", str(source)) and not location.fs.exists(location.path):
        bundled = dict.fromkeys(str(run.condition) for run in find_runs())
        raise AnchorHooksError(
            f"{brief(str(source))} is neither a file nor a bundled condition ({', '.join(bundled)})."
            + did_you_mean(str(source), bundled)
        )
    else:
        runs = find_runs(source)
    wanted: dict[str, object] = {"condition": condition, "seed": seed, "experiment": experiment}
    wanted = {key: value for key, value in wanted.items() if value is not None}
    matches = as_published([run for run in runs if all(getattr(run, key) == value for key, value in wanted.items())])
    if len(matches) != 1:
        listed = matches or runs
        names = ", ".join(run.name for run in listed[:12]) + ", …" * (len(listed) > 12)
        asked = "".join(f", {key}={brief(value)}" for key, value in wanted.items()).replace(",", " with", 1)
        mend = f"It has {names}. Pick one by its path, or with condition= and seed=." if runs else "Check the path."
        raise AnchorHooksError(f"{source} holds {len(matches) or 'no'} checkpoints{asked}. {mend}")
    return matches[0].load().to(device=device, dtype=dtype)


def _is_model(file: Location) -> bool:
    path = PurePosixPath(file.path)
    if path.suffix.lower() not in (".eqx", ".safetensors") or path.name.startswith("."):
        return False
    if file.fs.size(file.path) > MAX_FILE_BYTES:  # listed, so that loading it names the limit
        return True
    with file.on_disk() as local:
        return kind_of(local) in ("model", None)


def _stored_checkpoint(store: Location, ref: Location) -> Checkpoint:
    children = json.loads(_inside(store, ref).read(MAX_REF_BYTES))["children"]
    hashes = [child["sha256"] for child in children if child["name"] == "checkpoint.eqx"]
    if len(hashes) != 1 or not re.fullmatch(r"[0-9a-f]{64}", hashes[0]):
        raise AnchorHooksError(f"it must list one checkpoint.eqx with a 64-digit sha256, but has {brief(hashes)}.")
    blob = store / f"cas/{hashes[0][:2]}/{hashes[0]}"
    if not blob.fs.isfile(blob.path):
        raise AnchorHooksError(f"the store lacks its contents, {blob}. Fetch that file too.")
    with _inside(store, blob).on_disk() as path:
        if hashlib.sha256(path.read_bytes()).hexdigest() != hashes[0]:
            raise AnchorHooksError(f"{blob} doesn't match its sha256 hash. Fetch it again.")
        return read_checkpoint(path)


def _inside(store: Location, file: Location) -> Location:
    if store.is_local and not Path(file.path).resolve().is_relative_to(Path(store.path).resolve()):
        raise AnchorHooksError(f"{file} is a link that leads outside the store. Copy the file in.")
    return file
