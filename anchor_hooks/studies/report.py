"""A study's results: its arrays, and the verdicts, tables and report that follow from them."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import jinja2
import xarray as xr

import anchor_hooks as ah
from anchor_adapters.container import check_version
from anchor_adapters.errors import brief
from anchor_adapters.files import Location, PathLike, local_path, reading, write_atomically
from anchor_hooks.studies import decodability, gates, overview, published
from anchor_hooks.studies.page import Chapter, Table, number
from anchor_hooks.studies.statistics import plain
from anchor_hooks.studies.suppression import hypotheses

STUDIES = ("suppression", "probes")
RESULTS_VERSION = 1
MAX_RESULTS_BYTES = 2**26
_ARRAYS = [f"{part}-{name}" for part in (*STUDIES, "placement") for name in published.CONDITIONS]
_ABOUT = ("studies", "quick", "bundled", "runs", "skipped", "departures")


class Study:
    """What `ah.run_study` gives. It renders as the report in a notebook.

    `arrays` holds a Dataset over seeds for each `<part>-<condition>`, and all else is computed from those.
    """

    def __init__(self, arrays: dict[str, xr.Dataset], about: dict[str, Any]) -> None:
        self.arrays, self.about = arrays, about

    @staticmethod
    def open(folder: PathLike) -> "Study":
        """Reopen a saved study."""
        location = Location.of(folder)
        location = Location(location.fs, location.path.removesuffix("/results.json"))
        with reading(location / "results.json"):
            results = json.loads((location / "results.json").read(MAX_RESULTS_BYTES))
            check_version(results["format_version"], RESULTS_VERSION)
            about = {key: results["about"][key] for key in _ABOUT}
            names = _among("arrays", results["arrays"], _ARRAYS)
            _among("studies", about["studies"], STUDIES)
        arrays = {}
        for name in names:
            with reading(file := location / f"arrays/{name}.nc"):
                arrays[name] = xr.load_dataset(file.read(), engine="scipy")
        study = Study(arrays, about)
        with reading(location / "arrays"):
            _ = study.verdicts, study.tables  # so that arrays that lack something fail here, by name
        return study

    @cached_property
    def verdicts(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By study and hypothesis: the `verdict`, its deciding `figure`, `reason` and `gate`, and the published one."""
        return {
            study: {
                name: asdict(verdict)
                | dict(zip(("question", "gate"), gates.HYPOTHESES[study][name], strict=True))
                | {"figure": plain(verdict.figure), "published": published.VERDICTS[study][name]}
                for name, verdict in chapter.verdicts.items()
            }
            for study, chapter in self._chapters.items()
        }

    @cached_property
    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Every table in the report, as rows."""
        items = [item for chapter in self._chapters.values() for section in chapter.sections for item in section.items]
        return {table.key: table.as_json() for table in (*self._overview, *items) if isinstance(table, Table)}

    @cached_property
    def html(self) -> str:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
        )
        environment.filters |= {"number": number, "kind": lambda value: type(value).__name__}
        context = {"chapters": self._chapters, "verdicts": self.verdicts, "overview": self._overview}
        return environment.get_template("report.html.j2").render(about=self.about, **context)

    def save(self, folder: PathLike) -> None:
        """Write report.html, results.json and arrays/*.nc. Earlier files are replaced only once all are written."""
        results = {"format_version": RESULTS_VERSION, "about": self.about, "arrays": list(self.arrays)}
        results |= {"verdicts": self.verdicts, "tables": self.tables}
        files = {f"arrays/{name}.nc": bytes(each.to_netcdf(engine="scipy")) for name, each in self.arrays.items()}
        files["results.json"] = json.dumps(results, indent=1, allow_nan=False).encode()
        files["report.html"] = self.html.encode(errors="replace")
        write_atomically({local_path(folder) / name: data for name, data in files.items()})
        others = [local_path(folder) / f"arrays/{name}.nc" for name in _ARRAYS if name not in self.arrays]
        for path in filter(Path.exists, others):  # an earlier study's, which would pass for part of this one
            path.replace(path.with_suffix(".nc.superseded"))

    def __repr__(self) -> str:
        lines = [
            f"{study:<12}{name}  {each['verdict']:<13}{each['question']} {each['reason']}"
            for study, verdicts in self.verdicts.items()
            for name, each in verdicts.items()
        ]
        caveat = "Quick run: one seed of each condition, so a verdict may differ from the full study's."
        return "\n".join([caveat] * self.about["quick"] + lines)

    def _repr_html_(self) -> str:
        frame = '<iframe srcdoc="{{ page }}" title="Report" style="width:100%;height:80vh;border:0"></iframe>'
        return jinja2.Template(frame, autoescape=True).render(page=self.html)

    def _part(self, part: str) -> dict[str, xr.Dataset]:
        return {name: self.arrays[key] for name in published.CONDITIONS if (key := f"{part}-{name}") in self.arrays}

    @cached_property
    def _chapters(self) -> dict[str, Chapter]:
        scores, chapters = self._part("suppression"), {}
        if "suppression" in self.about["studies"]:
            chapters["suppression"] = hypotheses.chapter(scores.get(published.ANCHORED), scores.get(published.CONTROL))
        if "probes" in self.about["studies"]:
            chapters["probes"] = decodability.chapter(self._part("probes"))
        return chapters

    @cached_property
    def _overview(self) -> list[Table]:
        return overview.tables(self._part("placement"), self._chapters.values())


def _among(key: str, names: Any, known: Sequence[str]) -> list[str]:
    if not isinstance(names, list) or not names or not all(name in known for name in names):
        raise ah.AnchorHooksError(f"its {key} are {brief(names)}, and each must be one of {', '.join(known)}.")
    return names
