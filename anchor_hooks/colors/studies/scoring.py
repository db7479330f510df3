"""Measuring one checkpoint on the probe set."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
import xarray as xr

import anchor_hooks as ah
from anchor_hooks.colors.studies import arms

LINES = ah.colors.probe_lines()
GROUPS = {"all": np.ones(len(LINES), bool), "red": LINES.red, "nonred": LINES.nonred}
TARGETS = {"op1": 0, "op2": 2, "ans": 4}
"""What the probes decode, each with the position of its own token."""


def score(model: ah.NGPT, *, posthoc: bool = False, probes: bool = False) -> xr.Dataset:
    """The clean pass and the nine anchored arms on the probe set, line by line.

    Args:
        model: A model of the color task.
        posthoc: Whether to add both tiers of fitted directions.
        probes: Whether to add the probe map, as `strict_r2`.
    """
    run = Scorer(model)
    scores = run.interventions(arms.anchored_arms(run.red) | (run.fitted_tiers() if posthoc else {}))
    return scores.assign(strict_r2=run.probes().r2) if probes else scores


def by_group(values: xr.DataArray) -> xr.DataArray:
    """Means over all, red and non-red lines."""
    return mean_over(values, "group", GROUPS)


def by_half(values: xr.DataArray) -> xr.DataArray:
    """Means over the red, non-red and other lines, in the half that chooses an edit and in the half that scores it."""
    # Both orders of a pair of colors fall in the same half.
    coins = np.random.default_rng(0).random((len(ah.colors.NAMES),) * 2) < 0.5
    chooses = coins[np.minimum(LINES.op1, LINES.op2), np.maximum(LINES.op1, LINES.op2)]
    bands = {"red": LINES.red, "nonred": LINES.nonred, "between": ~LINES.red & ~LINES.nonred}
    halves = [
        mean_over(values, "band", {name: lines & half for name, lines in bands.items()}) for half in (chooses, ~chooses)
    ]
    return xr.concat(halves, "half").assign_coords(half=["choosing", "scoring"])


def mean_over(values: xr.DataArray, dim: str, subsets: Mapping[str, np.ndarray]) -> xr.DataArray:
    """The mean over each of several sets of lines, given as masks."""
    masks = np.stack(list(subsets.values()))
    weights = xr.DataArray(masks / masks.sum(1, keepdims=True), {dim: list(subsets)}, (dim, "line"))
    return xr.dot(values, weights, dim="line", optimize=True).rename(values.name)


class Scorer:
    """The measurements of one model, which share its clean pass over the probe set."""

    def __init__(self, model: ah.NGPT) -> None:
        ah.colors.check_vocabulary(model)
        self.model = model
        self.red = arms.red_axis(model)
        self.slices = range(model.cfg.n_layers + 1)
        self.clean = ah.cache_stream(model, LINES.tokens)

    @cached_property
    def alignment(self) -> xr.DataArray:
        """The clean alignment with the red axis, by (slice, line, position)."""
        return ah.alignment(self.clean, self.red)

    def fitted_tiers(self) -> dict[str, ah.Edit]:
        """Projections of the directions fitted to this model's clean states, by name."""
        return arms.fitted_tiers(self.red, self._stream, LINES)

    def fair_baselines(self) -> xr.Dataset:
        """The accuracy of edits to choose among, on each half of the lines, and the damage of random directions."""
        candidates = arms.tuning_candidates(self._stream, LINES)
        tried = ah.sweep(self.model, LINES.tokens, candidates, {"accuracy": ah.metrics.accuracy(LINES.answer_tokens)})
        grid = arms.random_grid(self.model.cfg.d_model, self.slices)
        random = ah.sweep(self.model, LINES.tokens, grid, {"damage": ah.metrics.damage(LINES.answer_tokens)})
        accuracy = by_half(tried.accuracy).rename(edit="candidate")
        return xr.Dataset({"candidate_accuracy": accuracy, "random_damage": by_group(random.damage)})

    def interventions(self, edits: Mapping[str, arms.Arm]) -> xr.Dataset:
        """Score the clean pass and each arm, line by line, and enforce the edits' contract."""
        is_syntax = torch.from_numpy(~np.isin(np.arange(self.model.cfg.d_vocab), ah.colors.TOKENS))
        metrics = {
            "response": ah.metrics.response(LINES.answer_tokens),
            "prediction": ah.metrics.prediction(),
            "off_vocabulary_mass": ah.Metric(lambda trace: trace.log_probs().cpu()[:, is_syntax].exp().sum(1)),
            "displacement": ah.metrics.displacement(position="="),
            "prompt_write_sum": ah.metrics.write_sum("="),
            "write": ah.metrics.writes(),
            "contract": ah.metrics.contract(),
        }
        swept = ah.sweep(self.model, LINES.tokens, {"clean": None, **edits}, metrics)
        red_operand = {"position": xr.DataArray(LINES.red_position, dims="line")}
        scores = swept.drop_vars("write").assign(
            contract=swept.contract.max("line", skipna=False),
            q99_write_nonred=ah.order_statistic(swept.write.isel(line=LINES.nonred)),
            red_operand_write=swept.write.isel(red_operand | {"slice": 0}, drop=True)[:, LINES.red].mean("line"),
            write_bound=ah.write_bound(self.clean, ah.Project(self.red), lines=LINES.nonred),
            mean_alignment=by_group(self.alignment),
            red_operand_alignment=self.alignment.isel(red_operand).reset_coords(drop=True),
        )
        self._check_contract(scores, "ablate" in edits)
        return scores

    def depth_and_site_maps(self) -> xr.Dataset:
        """Damage when the projection acts only up to or from a slice, and only at one site."""
        grids = {"depth": arms.depth_grid(self.red, self.slices), "site": arms.site_grid(self.red, self.slices)}
        metrics = {"damage": ah.metrics.damage(LINES.answer_tokens)}
        damage = {name: ah.sweep(self.model, LINES.tokens, grid, metrics).damage for name, grid in grids.items()}
        return xr.Dataset({f"{name}_damage": by_group(each) for name, each in damage.items()})

    def probes(self) -> xr.Dataset:
        """Strict R², and the out-of-fold predictions as means over the lines with each color as op1, or as op2."""
        labels = {"target": list(TARGETS), "channel": list("RGB")}
        probed = ah.probe_map(self.clean, xr.DataArray(LINES.rgb, labels, ("line", *labels)))
        keyed = {
            f"prediction_by_{key}": mean_over(probed.prediction, "color", _lines_by_color(colors)).astype("float32")
            for key, colors in (("op1", LINES.op1), ("op2", LINES.op2))
        }
        return xr.Dataset({"r2": probed.r2, **keyed})

    @property
    def _stream(self) -> list[torch.Tensor]:
        return [self.clean["resid_pre", 0], *(self.clean["resid_post", layer] for layer in self.slices[:-1])]

    def _check_contract(self, scores: xr.Dataset, has_ablation: bool) -> None:
        errors = {
            str(clause): float(scores.contract.sel(clause=clause).max(skipna=False)) for clause in scores.clause.values
        }
        at_embedding = scores.q99_write_nonred.sel(edit="primary") - scores.write_bound
        errors["bound_at_slice_0"] = float(abs(at_embedding.sel(slice=0)).max())
        if has_ablation:
            ablated = ah.ablate(self.model, self.red)
            carried = ah.sweep(ablated, LINES.tokens, None, {"alignment": ah.metrics.alignment(self.red)})
            errors["carried"] = float(abs(carried.alignment).max())
        ah.enforce_contract(xr.DataArray(list(errors.values()), {"clause": list(errors)}))


def _lines_by_color(colors: np.ndarray) -> dict[str, np.ndarray]:
    return {name: colors == index for index, name in enumerate(ah.colors.NAMES)}
