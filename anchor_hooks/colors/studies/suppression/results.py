"""One condition's scores over its seeds, and the table rows that recur in the suppression study."""

from functools import cached_property

import xarray as xr

from anchor_hooks.colors.studies import gates
from anchor_hooks.colors.studies.page import Row, Spread, number
from anchor_hooks.colors.studies.statistics import ratio_interval, seed_agreement, summarize, with_outcomes

TWO_GROUPS = {"red": "red", "nonred": "non-red"}


class Results:
    """One condition's scores, line by line in `lines` and as means in `summary`."""

    def __init__(self, scores: xr.Dataset, label: str) -> None:
        self.label = label
        self.lines = with_outcomes(scores)
        self.summary = summarize(scores)
        self.seed_agreement = seed_agreement(scores.prediction.sel(edit="primary"))

    def get(self, statistic: str, arm: str, group: str | None = None) -> xr.DataArray:
        """A statistic of one arm, by seed."""
        return self.summary[statistic].sel({"edit": arm} | ({"group": group} if group else {}), drop=True)

    def mean(self, statistic: str, arm: str, group: str | None = None) -> float:
        """A statistic of one arm, as the mean over seeds."""
        return float(self.get(statistic, arm, group).mean())

    def deficit(self, arm: str) -> xr.DataArray:
        """The accuracy that an arm costs on non-red lines, by seed."""
        return self.get("accuracy", "clean", "nonred") - self.get("accuracy", arm, "nonred")

    def amplification(self, arm: str) -> xr.DataArray:
        """Mean displacement over mean summed writes on non-red lines, by seed."""
        written = self.get("prompt_write_sum", arm, "nonred")
        return self.get("displacement", arm, "nonred") / written.where(written > 0)

    def damage_ratio(self, arm: str) -> Row:
        """Red damage for each unit of non-red damage, with its interval."""
        red, nonred = self.get("damage", arm, "red"), self.get("damage", arm, "nonred")
        interval = ratio_interval(red, nonred)
        return {
            "red per non-red damage": float(red.mean() / nonred.mean()) if nonred.mean() > 0 else float("nan"),
            "its 95% interval": " to ".join(number(end, 1) for end in interval) if interval else "unresolved",
        }

    def judge(self, arm: str, seed: int | None = None) -> dict[str, gates.Verdict]:
        """What the gates H1 to H4 say of an arm, on the mean of the seeds or on one `seed`."""
        figures = self.summary[["accuracy", "damage_by_bin", "q99_write_nonred", "write_bound"]]
        figures = figures.mean("seed") if seed is None else figures.sel(seed=seed)
        clean, edited = figures.sel(edit="clean"), figures.sel(edit=arm)
        return {
            "H1": gates.bites(float(edited.accuracy.sel(group="red"))),
            "H2": gates.selective(*(float(each.accuracy.sel(group="nonred")) for each in (clean, edited))),
            "H3": gates.grades(edited.damage_by_bin.values),
            "H4": gates.bounded(edited.q99_write_nonred.values, edited.write_bound.values),
        }

    def verdicts(self, seed: int | None = None) -> dict[str, gates.Verdict]:
        """H1 to H4 for the primary intervention, and H5 for ablation."""
        ablated = self.judge("ablate", seed)
        return self.judge("primary", seed) | {"H5": gates.permanent(ablated["H1"], ablated["H2"])}

    @cached_property
    def verdicts_by_seed(self) -> dict[int, dict[str, gates.Verdict]]:
        """What the gates would say of each run alone."""
        return {int(seed): self.verdicts(int(seed)) for seed in self.summary.seed.values}

    def bins_in_words(self, arm: str) -> str:
        """The seed-mean damage in each dose bin, as text."""
        return ", ".join(number(value, 2) for value in self.get("damage_by_bin", arm).mean("seed").values)

    def outcome_row(self, arm: str) -> Row:
        """An arm's accuracy and damage on red and non-red lines."""
        return {
            "condition": self.label,
            "arm": arm,
            "red accuracy": Spread.of(self.get("accuracy", arm, "red")),
            "non-red accuracy": Spread.of(self.get("accuracy", arm, "nonred")),
            "non-red deficit": Spread.of(self.deficit(arm)),
            "red damage": Spread.of(self.get("damage", arm, "red")),
            "non-red damage": Spread.of(self.get("damage", arm, "nonred")),
        }

    def dose_row(self, arm: str) -> Row:
        """An arm's damage in each dose bin."""
        damage = self.get("damage_by_bin", arm)
        bins = {f"dose {label}": Spread.of(damage.sel(dose_bin=label)) for label in damage.dose_bin.values}
        return {"condition": self.label, "arm": arm, **bins}
