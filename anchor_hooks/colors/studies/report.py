"""A study's results: its arrays, and the verdicts, tables and report that follow from them."""

from dataclasses import asdict
from functools import cached_property

import xarray as xr

from anchor_adapters.io.container import Document
from anchor_adapters.io.files import Location, PathLike, reading
from anchor_hooks.colors.studies import decodability, fallback_chapter, gates, overview, published
from anchor_hooks.colors.studies.page import Chapter, Table, number
from anchor_hooks.colors.studies.results_folder import read_folder, write_folder
from anchor_hooks.colors.studies.statistics import plain
from anchor_hooks.colors.studies.suppression import hypotheses
from anchor_hooks.pages import in_a_frame, templates_in


class Study:
    """What `ah.run_study` gives. It renders as the report in a notebook.

    Args:
        arrays: A Dataset over seeds for each `<part>-<condition>`. All else is computed from those.
        about: Which studies were carried out, and on which runs.
    """

    def __init__(self, arrays: dict[str, xr.Dataset], about: Document) -> None:
        self.arrays = arrays
        self.about = about

    @staticmethod
    def open(folder: PathLike) -> Study:
        """Reopen a saved study.

        Args:
            folder: Where it was saved, or its results.json.
        """
        location = Location.of(folder)
        location = Location(location.fs, location.path.removesuffix("/results.json"))
        study = Study(*read_folder(location))
        with reading(location / "arrays"):
            _ = study.verdicts, study.tables  # so that arrays that lack something fail here, by name
        return study

    @cached_property
    def verdicts(self) -> dict[str, dict[str, Document]]:
        """By study and hypothesis: the `verdict`, its deciding `figure`, `reason` and `gate`, and the published one."""
        return {
            study: {
                name: asdict(verdict)
                | dict(zip(("question", "gate"), gates.HYPOTHESES[study][name], strict=True))
                | {"figure": plain(verdict.figure), "published": published.VERDICTS[study][name]}
                for name, verdict in chapter.verdicts.items()
            }
            for study, chapter in self._chapters.items()
            if chapter.verdicts
        }

    @cached_property
    def tables(self) -> dict[str, list[Document]]:
        """Every table in the report, as rows."""
        items = [item for chapter in self._chapters.values() for section in chapter.sections for item in section.items]
        return {table.key: table.as_json() for table in (*self._overview, *items) if isinstance(table, Table)}

    @cached_property
    def html(self) -> str:
        """The report, as one self-contained page."""
        environment = templates_in(__package__)
        environment.filters |= {"number": number, "kind": lambda value: type(value).__name__}
        context = {"chapters": self._chapters, "verdicts": self.verdicts, "overview": self._overview}
        return environment.get_template("report.html.j2").render(about=self.about, **context)

    def save(self, folder: PathLike) -> None:
        """Write report.html, results.json and arrays/*.nc. Earlier files are replaced only once all are written.

        Args:
            folder: Where they go. It is refused if that would replace a file that no study wrote.
        """
        results = {"about": self.about, "verdicts": self.verdicts, "tables": self.tables}
        write_folder(folder, self.arrays, results, self.html)

    def __repr__(self) -> str:
        lines = [
            f"{study:<12}{name}  {each['verdict']:<13}{each['question']} {each['reason']}"
            for study, verdicts in self.verdicts.items()
            for name, each in verdicts.items()
        ]
        caveat = "Quick run: one seed of each condition, so a verdict may differ from the full study's."
        return "\n".join([caveat] * self.about["quick"] + lines)

    def _repr_html_(self) -> str:
        return in_a_frame(self.html, "Report")

    def _part(self, part: str) -> dict[str, xr.Dataset]:
        return {name: self.arrays[key] for name in published.CONDITIONS if (key := f"{part}-{name}") in self.arrays}

    @cached_property
    def _chapters(self) -> dict[str, Chapter]:
        scores = self._part("suppression")
        chapters = {}
        if "suppression" in self.about["studies"]:
            chapters["suppression"] = hypotheses.chapter(scores.get(published.ANCHORED), scores.get(published.CONTROL))
        if "probes" in self.about["studies"]:
            chapters["probes"] = decodability.chapter(self._part("probes"))
        if (runs := self.arrays.get(f"extension-{published.FALLBACK}")) is not None:
            chapters["extension"] = fallback_chapter.chapter(runs)
        return chapters

    @cached_property
    def _overview(self) -> list[Table]:
        return overview.tables(self._part("placement"), self._chapters.values())
