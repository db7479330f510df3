import numpy as np
import pytest
import torch
from transformer_lens import patching

import anchor_hooks as ah
from anchor_adapters.cache_reading import trace_of
from helpers import close, direction, random_tokens, refused, shared

TARGET = random_tokens(3, 6)
SOURCE = torch.cat([TARGET[:, :2], random_tokens(3, 4, seed=1)], dim=1)
METRIC = ah.metrics.logit_diff([7, 8, 9], 11, position=-1)


@pytest.mark.parametrize("name", ["gpt2", "llama-compat"])
@pytest.mark.parametrize(
    ("point", "theirs"),
    [
        (None, patching.get_act_patch_resid_pre),
        ("attn_out", patching.get_act_patch_attn_out),
        ("mlp_out", patching.get_act_patch_mlp_out),
        ("z", patching.get_act_patch_attn_head_out_all_pos),
    ],
)
def test_it_equals_transformer_lens(name, point, theirs):
    model = shared(name)
    with torch.no_grad():
        cache = model.run_with_cache(SOURCE)[1]
        expected = theirs(model, TARGET, cache, lambda logits: (logits[:, -1, 7:10].diag() - logits[:, -1, 11]).mean())
    close(ah.patch_map(model, SOURCE, TARGET, METRIC, point).mean("line")[:3], expected)


def test_each_site_is_one_patch_even_with_short_lines_and_long_answers(each):
    target, source = (
        [row[:length] for row, length in zip(x.tolist(), (6, 4, 5), strict=True)] for x in (TARGET, SOURCE)
    )
    metric = ah.metrics.logit_diff([[7, 8], [9, 5], [6, 6]], 11, position=-1)
    found = ah.patch_map(each, source, target, metric)
    assert found.dims == ("slice", "position", "line") and np.isnan(found[:, 4:, 1]).all()
    patch = ah.Patch(ah.cache_stream(each, source))
    for index, position in [(0, 2), (1, 3), (3, 3)]:
        close(found[index, position], ah.sweep(each, target, patch.at(index, position), {"m": metric}).m)
    close(found[:, :2] - found.unpatched, np.zeros((4, 2, 3)))


@pytest.mark.parametrize("name", ["ngpt", "gpt2", "llama-plain"])
@pytest.mark.parametrize("point", [None, "mlp_out", "z"])
def test_the_gradient_is_the_slope_toward_the_source(name, point):
    model, metric = shared(name), ah.metrics.logit_diff([[7, 8], [9, 5], [6, 6]], 11, position=-1)
    estimate = ah.patch_map(model, SOURCE, TARGET, metric, point, method="gradient", batch_size=2)
    states = trace_of(ah.cache_stream(model, SOURCE, point=point), point=point).states(1, point=point)
    states = states[:, :, 1] if point == "z" else states
    place = {"point": "z", "layers": 1, "heads": 1} if point == "z" else {"point": point, "layers": 1}
    place = {"slices": 1} if point is None else place

    def nudged(share):
        edit = ah.Apply(lambda x: torch.cat([x[:, :6].lerp(states, share), x[:, 6:]], dim=1))
        return ah.sweep(model, TARGET, edit.at(positions=slice(6) if point == "z" else 4, **place), {"m": metric}).m

    slope = (nudged(0.02) - nudged(-0.02)) / 0.04
    close(
        (estimate - estimate.unpatched)[1, 1 if point == "z" else 4],
        slope,
        atol=min(1e-3, 0.05 * float(abs(slope).max())),
    )
    assert abs(slope).max() > 2e-3 and all(weight.grad is None for weight in model.parameters())


def test_heads_can_be_patched_at_one_position():
    model = shared("gpt2-plain")
    patch = ah.Patch(ah.cache_stream(model, SOURCE, point="z")).at(point="z", layers=1, heads=2, positions=-1)
    found = ah.patch_map(model, SOURCE, TARGET, METRIC, "z", positions=-1)
    close(found.sel(layer=1, head=2), ah.sweep(model, TARGET, patch, {"m": METRIC}).m)


def test_a_stacked_sweep_equals_each_edit_alone(each):
    edits = {f"{index}, {at}": ah.Steer(direction(at), 0.5).at(index, at) for index in (0, 2) for at in range(4)}
    edits |= {"nothing": ah.Steer(direction(), 0.0).at(2), "by line": ah.Steer(direction(), [1.0, 0, -1]).at(2)}
    metrics = {
        "m": METRIC,
        "kl": ah.metrics.kl(),
        "writes": ah.metrics.writes(),
        "moved": ah.metrics.displacement(None),
    }
    stacked, alone = (ah.sweep(each, TARGET, edits, metrics, batch_size=size) for size in (None, 3))
    for name in metrics:
        close(stacked[name], alone[name])
    assert isinstance(each, ah.NGPT) or not stacked.kl.sel(edit="nothing").any()  # its packed passes round otherwise
    assert not stacked.moved.sel(edit="2, 3")[..., :3].any()


def test_a_stack_computes_only_the_tokens_from_a_patch_on(monkeypatch):
    model, rows = shared("llama-plain"), []
    layer, forward = model.model.layers[-1].mlp.up_proj, torch.nn.Linear.forward

    def counting(self, x):
        rows.append(x[..., 0].numel() * (self is layer))
        return forward(self, x)

    monkeypatch.setattr(torch.nn.Linear, "forward", counting)
    ah.sweep(model, TARGET, [ah.Steer(direction(n), 1.0).at(1, -1) for n in range(8)], {"m": METRIC})
    assert 8 * len(TARGET) <= sum(rows) <= 2 * TARGET.numel() + 8 * len(TARGET) + 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"source": SOURCE[:2]}, "source has 2 lines"),
        ({"source": SOURCE[:, :5]}, "don't line up"),
        ({"metric": ah.metrics.writes()}, "one number for each line"),
        ({"metric": ah.metrics.accuracy(7, -1), "method": "gradient"}, "no gradient"),
        ({"method": "fast"}, "method must be"),
        ({"positions": -1}, "is for point='z'"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with refused(message):
        ah.patch_map(shared("gpt2-plain"), **{"source": SOURCE, "target": TARGET, "metric": METRIC} | arguments)
