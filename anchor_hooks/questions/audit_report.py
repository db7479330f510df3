"""An audit's figures, the verdict that follows from them, and its page."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import xarray as xr

from anchor_adapters.io.container import Document, target_for
from anchor_adapters.io.files import PathLike, write_atomically
from anchor_hooks.pages import in_a_frame, templates_in

_MARK = b'<meta name="generator" content="anchor_hooks audit">'
_MOST_LEFT = 0.25
_ROUNDING = 1e-4
_REASONS = {
    "still there": "A fresh linear probe still reads the concept.",
    "only hidden": "No linear probe reads the concept, but an MLP still does, so the model may too.",
    "memorized": (
        "A probe does worse than chance. That happens when the edit was fitted on these very lines, so audit it on "
        "others; or when pairs of lines were split, so give groups."
    ),
    "never readable": "Even without the edit no probe reads the concept here, so this says nothing of the edit.",
    "unresolved": "No probe clearly reads the concept, but there are too few lines to call it gone.",
    "gone": "No probe reads the concept, and the intervals rule out a quarter of their earlier lead on chance.",
}


@dataclass(frozen=True, repr=False)
class Audit:
    """What `ah.audit` gives. A notebook shows it as a page.

    | `verdict` | when |
    | --- | --- |
    | `"still there"` | a linear probe beats chance after the edit |
    | `"only hidden"` | only the MLP does |
    | `"never readable"` | no probe beat chance even before it |
    | `"memorized"` | a linear probe is worse than chance, as when the edit was fitted on these very lines |
    | `"gone"` | the intervals rule out a quarter of the lead that probes had on chance |
    | `"unresolved"` | they don't. To tell takes a few hundred independent lines |

    The intervals are widened for what the folds share, and a verdict allows for the number of probes.

    Args:
        verdict: It speaks of these probes, at these slices and this position, and not of what the model can still do.
        results: The balanced `accuracy` by arm, slice and probe, and the `kl` by arm. Each has a 95% interval, as
            `<name>_low` and `<name>_high`, from resampling the groups.
    """

    verdict: str
    results: xr.Dataset

    @staticmethod
    def of(accuracy: xr.DataArray, kl: xr.DataArray, about: Document) -> Audit:
        """The audit with these figures.

        Args:
            accuracy: By arm, slice, probe and draw. The first draw is the plain figure, and the rest are bootstraps.
            kl: By arm and draw.
            about: What was audited, and the accuracy of `chance`.
        """
        variables: dict[str, xr.DataArray] = {}
        for name, draws in {"accuracy": accuracy, "kl": kl.reindex(arm=accuracy.arm)}.items():
            low, high = _interval(draws, 0.025)
            variables |= {name: draws.isel(draw=0), f"{name}_low": low, f"{name}_high": high}
        return Audit(_verdict(accuracy, about["chance"]), xr.Dataset(variables, attrs=about))

    @property
    def reason(self) -> str:
        """The verdict in words."""
        return _REASONS[self.verdict]

    @cached_property
    def html(self) -> str:
        """One page that needs no other file."""
        return templates_in(__package__).get_template("audit.html.j2").render(audit=self, results=self.results)

    def save(self, path: PathLike) -> None:
        """Write the page.

        Args:
            path: A local file. It may replace an earlier audit's page, and nothing else.
        """
        write_atomically({target_for("audit", path, _kind_of): self.html.encode(errors="replace")})

    def __repr__(self) -> str:
        table = self.results.accuracy.to_series().unstack(["probe", "slice"], sort=False).sort_index(axis=1)
        table["KL", ""] = self.results.kl.to_series()
        return f"Audit({self.verdict}). {self.reason}\n{table.to_string(float_format='{:.3f}'.format, na_rep='')}"

    def _repr_html_(self) -> str:
        return in_a_frame(self.html, "Audit")


def _interval(draws: xr.DataArray, tail: float) -> tuple[xr.DataArray, xr.DataArray]:
    ends = draws.isel(draw=slice(1, None)).quantile([tail, 1 - tail], "draw", skipna=False)
    return ends.isel(quantile=0, drop=True), ends.isel(quantile=1, drop=True)


def _verdict(accuracy: xr.DataArray, chance: float) -> str:
    # Any one of the probes can give the alarm, so each gets its share of the chance of a false one.
    low, high = _interval(accuracy - chance, 0.025 / (accuracy.sizes["slice"] * accuracy.sizes["probe"]))
    is_read = low > _ROUNDING
    if is_read.sel(arm="after", probe="linear").any():
        return "still there"
    if is_read.sel(arm="after", probe="MLP").any():
        return "only hidden"
    if not is_read.sel(arm="before").any():
        return "never readable"
    if (high.sel(arm="after", probe="linear") < -_ROUNDING).any():
        return "memorized"
    lead = accuracy.sel(arm="before").isel(draw=0).max() - chance
    # To fall below chance is luck, which must not make up for a wide interval.
    after = accuracy.sel(arm="after") - chance
    most_left = (_interval(after, 0.025)[1] - after.isel(draw=0).clip(max=0)).max()
    return "gone" if most_left < _MOST_LEFT * lead else "unresolved"


def _kind_of(path: Path) -> str | None:
    with path.open("rb") as file:
        return "audit" if _MARK in file.read(1024) else None
