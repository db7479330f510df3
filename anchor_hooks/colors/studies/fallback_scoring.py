"""Measuring a run that was trained to fall back on the visible operand, and whether its red is gone or masked."""

import numpy as np
import torch
import xarray as xr

import anchor_hooks as ah
from anchor_hooks.colors.studies import arms
from anchor_hooks.colors.studies.scoring import LINES

ARMS = ("primary", "ablate", "operands", "lobe")
RELEARNING_STEPS = (0, 10, 20, 30)
RELEARNING_LINES, RELEARNING_RATE = 32, 1e-3


def measure(model: ah.NGPT) -> xr.Dataset:
    """What the report shows of one run."""
    red = arms.red_axis(model)
    ablated, every = ah.ablate(model, red), arms.anchored_arms(red)
    edits = {"clean": None} | {name: every[name] for name in ARMS} | {"ablate": ablated}
    ends = LINES[LINES.red | LINES.nonred]
    prediction = ah.sweep(model, ends.tokens, edits, {"prediction": ah.metrics.prediction()}).prediction
    is_right = prediction == ends.answer_tokens.numpy()
    falls_back = prediction == ah.colors.TOKENS[ends.visible_operand]

    nonred = LINES[LINES.nonred].tokens
    written = ah.sweep(model, nonred, every["primary"], {"write": ah.metrics.writes()}).write
    return xr.Dataset(
        {
            "fallback_given": falls_back.isel(line=ends.red).mean("line"),
            "red_accuracy": is_right.isel(line=ends.red).mean("line"),
            "nonred_accuracy": is_right.isel(line=ends.nonred).mean("line"),
            "held_out_accuracy": _accuracy(model, ah.colors.held_out_lines()),
            "q99_write_nonred": ah.order_statistic(written),
            "write_bound": ah.write_bound(ah.cache_stream(model, nonred), ah.Project(red)),
            "redness_r2": _redness_r2({"clean": model, "ablated": ablated}),
            "relearned": _relearned({"ablated": ablated, "scrambled": _scrambled(ablated.clone())}),
        }
    )


def _accuracy(model: ah.NGPT, lines: ah.colors.Lines) -> float:
    return float(ah.sweep(model, lines.tokens, None, {"right": ah.metrics.accuracy(lines.answer_tokens)}).right.mean())


def _redness_r2(models: dict[str, ah.NGPT]) -> xr.DataArray:
    """How well a probe reads the redness of colors that it never saw, from their states as op1."""
    caches = (ah.cache_stream(model, ah.colors.TOKENS[:, None]) for model in models.values())
    scores = [ah.probe_map(cache, ah.colors.REDNESS, folds=5, position=0).r2 for cache in caches]
    return xr.concat(scores, "weights").assign_coords(weights=list(models))


def _scrambled(model: ah.NGPT) -> ah.NGPT:
    """The model, changed in place so that nothing of its red colors is left: their embeddings are random."""
    red_tokens = ah.colors.TOKENS[ah.colors.REDNESS >= ah.colors.RED_DOSE]
    noise = torch.randn(len(red_tokens), model.cfg.d_model, generator=torch.Generator().manual_seed(0))
    model.W_E.detach()[red_tokens] = torch.nn.functional.normalize(noise, dim=1)
    return model


def _relearned(models: dict[str, ah.NGPT]) -> xr.DataArray:
    """The accuracy on held-out red lines, while each model is fine-tuned in place on the true mixes of other ones."""
    seen, held_out = ah.colors.training_lines(), ah.colors.held_out_lines()
    # Half of each batch is red, as someone who wanted it back would have it.
    chance = np.where(seen.red, 0.5 / seen.red.sum(), 0.5 / (~seen.red).sum())
    accuracies = []
    for model in models.values():
        rng, optimizer = np.random.default_rng(0), torch.optim.Adam(model.parameters(), RELEARNING_RATE, fused=True)
        for step in range(RELEARNING_STEPS[-1] + 1):
            if step:
                _learn(model, optimizer, seen[rng.choice(len(seen), RELEARNING_LINES, p=chance)])
            if step in RELEARNING_STEPS:
                accuracies.append(_accuracy(model, held_out[held_out.red]))
    coords = {"start": list(models), "step": list(RELEARNING_STEPS)}
    return xr.DataArray(np.reshape(accuracies, (len(models), -1)), coords)


@torch.enable_grad()
def _learn(model: ah.NGPT, optimizer: torch.optim.Optimizer, lines: ah.colors.Lines) -> None:
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(lines.tokens[:, :4])[:, -1], lines.answer_tokens).backward()
    optimizer.step()
    model.constrain_weights()
