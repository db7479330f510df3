"""A study's folder: results.json, report.html and arrays/*.nc, which replace only an earlier study's files."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import xarray as xr

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.io.container import Document, check_version
from anchor_adapters.io.files import Location, PathLike, check_writable, local_path, reading, write_atomically
from anchor_hooks.colors.studies.published import CONDITIONS, FALLBACK

STUDIES = ("suppression", "probes")
RESULTS_VERSION = 2
MAX_RESULTS_BYTES = 2**26
_ARRAYS = [f"{part}-{name}" for part in (*STUDIES, "placement") for name in CONDITIONS] + [f"extension-{FALLBACK}"]
_ABOUT = ("studies", "quick", "bundled", "runs", "skipped", "departures")
_REPORT_TITLE = b"<title>Red in an anchored transformer</title>"


def read_folder(location: Location) -> tuple[dict[str, xr.Dataset], Document]:
    """The arrays of the study at `location`, and what it says about itself."""
    with reading(location / "results.json"):
        names, about = _read_results(location)
    arrays = {}
    for name in names:
        with reading(file := location / f"arrays/{name}.nc"):
            stored = xr.load_dataset(file.read(), engine="scipy")
            arrays[name] = stored.assign_coords(seed=[int(seed) for seed in stored.seed.values])
    return arrays, about


def write_folder(folder: PathLike, arrays: Mapping[str, xr.Dataset], results: Document, report: str) -> None:
    """Write a study's files. Earlier ones are replaced only once all the new ones are written."""
    check_out_folder(folder)
    root = local_path(folder)
    files = {root / f"arrays/{name}.nc": _as_netcdf(each) for name, each in arrays.items()}
    results = {"format_version": RESULTS_VERSION, "arrays": list(arrays)} | results
    files[root / "results.json"] = json.dumps(results, indent=1, allow_nan=False).encode()
    files[root / "report.html"] = report.encode(errors="replace")
    write_atomically(files)
    for name in set(_ARRAYS) - set(arrays):
        if (earlier := root / f"arrays/{name}.nc").exists():  # it would pass for part of this study
            earlier.replace(earlier.with_suffix(".nc.superseded"))


def check_out_folder(folder: PathLike) -> None:
    """Refuse a folder that can't be written, or in which a study would replace a file that no study wrote."""
    check_writable(folder)
    root = local_path(folder)
    wanted = ["results.json", "report.html", *(f"arrays/{name}.nc" for name in _ARRAYS)]
    replaceable = _earlier_files(root)
    for name in wanted:
        if (root / name).exists() and name not in replaceable:
            raise AnchorHooksError(
                f"{root / name} is not from an earlier study, and is left as it is. Choose another folder."
            )
    check_writable(root / "arrays")


def _earlier_files(root: Path) -> set[str]:
    try:
        with reading(root):
            names, _ = _read_results(Location.of(root))
    except AnchorHooksError:
        return set()
    report = root / "report.html"
    has_our_report = report.is_file() and _REPORT_TITLE in report.read_bytes()
    return {"results.json", *["report.html"] * has_our_report, *(f"arrays/{name}.nc" for name in names)}


def _read_results(location: Location) -> tuple[list[str], Document]:
    results = json.loads((location / "results.json").read(MAX_RESULTS_BYTES))
    check_version(results["format_version"], RESULTS_VERSION)
    about = {key: results["about"][key] for key in _ABOUT}
    names = _among("arrays", results["arrays"], _ARRAYS)
    _among("studies", about["studies"], STUDIES)
    return names, about


def _among(key: str, names: object, known: Sequence[str]) -> list[str]:
    if not isinstance(names, list) or not names or not all(name in known for name in names):
        raise AnchorHooksError(f"its {key} are {brief(names)}, and each must be one of {', '.join(known)}.")
    return names


def _as_netcdf(dataset: xr.Dataset) -> bytes:
    if int(dataset.seed.max()) > np.iinfo(np.int32).max:  # netCDF 3 has no wider integer
        dataset = dataset.assign_coords(seed=dataset.seed.astype(str))
    return bytes(dataset.to_netcdf(engine="scipy"))
