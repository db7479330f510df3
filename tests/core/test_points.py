"""Points inside blocks: against hand-written PyTorch hooks, and right or refused on each class of model."""

from contextlib import ExitStack

import pytest
import torch

import anchor_hooks as ah
from helpers import LAYERS, TL3, build, close, direction, greedy, logits_of, moved, random_tokens, refused, shared

TOKENS = random_tokens(3, 6)
POINTS = ["attn_out", "resid_mid", "mlp_out", "post", "z"]
# For each family: its blocks, and in a block the attention, its last layer, the MLP and its last layer.
MODULES = {
    "gpt2": ("transformer.h", "attn", "attn.c_proj", "mlp", "mlp.c_proj"),
    "llama": ("model.layers", "self_attn", "self_attn.o_proj", "mlp", "mlp.down_proj"),
    "qwen": ("model.layers", "self_attn", "self_attn.o_proj", "mlp", "mlp.down_proj"),
    "neox": ("gpt_neox.layers", "attention", "attention.dense", "mlp", "mlp.dense_4h_to_h"),
    "falcon": ("transformer.h", "self_attention", "self_attention.dense", "mlp", "mlp.dense_4h_to_h"),
    "opt": ("model.decoder.layers", "self_attn", "self_attn.out_proj", "fc2", "fc2"),
    "gemma2": (
        "model.layers",
        "post_attention_layernorm",
        "self_attn.o_proj",
        "post_feedforward_layernorm",
        "mlp.down_proj",
    ),
    "olmo2": (
        "model.layers",
        "post_attention_layernorm",
        "self_attn.o_proj",
        "post_feedforward_layernorm",
        "mlp.down_proj",
    ),
    "mixtral": ("model.layers", "self_attn", "self_attn.o_proj", "mlp", None),
}
LACKING = {("neox", "resid_mid"), ("falcon", "resid_mid"), ("mixtral", "post")}


def bend(states):
    return states.tanh() - 0.5


def by_hand(model, family, point, layer=1, head=2):
    """The logits when `bend` acts at a point, on the last token."""
    blocks, attention, o, mlp, down = MODULES[family]
    block, kept = model.get_submodule(blocks)[layer], {}

    def on_last(states, columns=slice(None)):
        changed = states.reshape(*TOKENS.shape, -1).clone()
        changed[:, -1, columns] = bend(changed[:, -1, columns])
        return changed.reshape(states.shape)

    def on_output(change):
        return lambda _, args, out: (change(out[0]), *out[1:]) if isinstance(out, tuple) else change(out)

    hooks = {
        "attn_out": lambda: block.get_submodule(attention).register_forward_hook(on_output(on_last)),
        "mlp_out": lambda: block.get_submodule(mlp).register_forward_hook(on_output(on_last)),
        "post": lambda: block.get_submodule(down).register_forward_pre_hook(lambda _, args: on_last(args[0])),
        "z": lambda: block.get_submodule(o).register_forward_pre_hook(
            lambda _, args: on_last(args[0], slice(8 * head, 8 * head + 8))
        ),
        # The attention's output is made to be whatever leads to the edited sum.
        "resid_mid": lambda: block.get_submodule(attention).register_forward_hook(
            on_output(lambda out: on_last(kept["stream"] + out) - kept["stream"])
        ),
    }
    with ExitStack() as stack:
        stack.enter_context(block.register_forward_pre_hook(lambda _, args: kept.update(stream=args[0].clone())))
        stack.enter_context(hooks[point]())
        return model(TOKENS).logits


def bent_at(point):
    return ah.Apply(bend).at(positions=-1, point=point, layers=1, heads=2 if point == "z" else None)


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("kind", ["-plain", ""])
@pytest.mark.parametrize("family", MODULES)
@torch.no_grad()
def test_an_edit_at_a_point_equals_a_hand_written_hook(family, kind, point):
    model, edit = shared(family + kind), bent_at(point)
    if (family, point) in LACKING:
        with refused(f"has no {point} in layer 1: its block has no such single place"):
            edit.applied(model)
        return
    if TL3 and family + kind == "olmo2-plain" and point in POINTS[:3]:  # whose norms it lists as coming first
        with refused("did not add up"):
            edit.applied(model)
        return
    expected = by_hand(shared(f"{family}-plain"), family, point)
    assert not torch.allclose(expected, logits_of(model, TOKENS), atol=1e-3)
    with edit.applied(model):
        close(logits_of(model, TOKENS), expected, 1e-4)
    close(ah.sweep(model, TOKENS, edit, {"logits": lambda trace: trace.logits()}).logits, expected[:, -1], 1e-4)


@pytest.mark.parametrize("point", POINTS)
@torch.no_grad()
def test_a_lora_counts_at_every_point(point):
    model = shared("llama-lora")
    with bent_at(point).applied(model):
        found = model(TOKENS).logits
    close(found, by_hand(model.get_base_model(), "llama", point), 1e-4)
    assert not torch.allclose(found, by_hand(shared("llama-plain"), "llama", point), atol=1e-3)


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize("name", ["ngpt"] + ["hooked"] * TL3)
@torch.no_grad()
def test_an_edit_at_a_point_equals_a_transformer_lens_hook(name, point):
    def hook(states, hook):
        where = (slice(None), -1, 1) if point == "z" else (slice(None), -1)
        states[where] = bend(states[where])
        if name == "ngpt" and point == "resid_mid":
            states /= states.norm(dim=-1, keepdim=True)

    model, edit = shared(name), bent_at(point).at(heads=1 if point == "z" else None)
    expected = model.run_with_hooks(TOKENS, fwd_hooks=[(ah.Point(point, 1).hook_name, hook)])
    close(ah.run_with_cache(model, TOKENS, edit)[0], expected, 1e-4)
    close(model.run_with_hooks(TOKENS, fwd_hooks=edit.fwd_hooks(model)), expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("granite-plain", "attn_out"),
        ("granite-plain", "mlp_out"),
        ("bloom-plain", "attn_out"),
        ("gpt1-plain", "resid_mid"),
    ],
)
def test_a_point_that_is_not_what_its_name_says_is_refused(name, point):
    with refused("did not add up"):
        bent_at(point).applied(shared(name))


@pytest.fixture(params=["ngpt", "gpt2", "llama-compat", "llama-plain"] + ["hooked"] * TL3)
def model(request):
    return shared(request.param)


@pytest.mark.parametrize("point", POINTS)
def test_a_fit_at_a_point_makes_an_edit_there_and_results_by_layer(model, point, tmp_path):
    tokens, labels = random_tokens(12, 5), torch.arange(12) % 2
    fitted = ah.fit(model, tokens, labels, point=point, layers=[0, -1]).diff_in_means()
    ah.Project(fitted).at(positions=slice(1, None)).save(tmp_path / "edit")
    edit = ah.load_edit(tmp_path / "edit")
    cache = ah.cache_stream(model, tokens, edit, point=point)
    alignment, writes = ah.alignment(cache, fitted), ah.writes(cache, point=point)
    assert alignment.dims == writes.dims == ("layer", *["head"] * (point == "z"), "line", "position")
    assert abs(alignment.sel(layer=[0, 2], position=slice(1, None))).max() < 1e-5 < writes.sel(layer=2).max()
    assert alignment.sel(layer=1).isnull().all()
    assert ah.check_contract(cache, edit).max() < 1e-5
    swept = ah.sweep(
        model, tokens, edit, {"write": ah.metrics.writes(point), "touched": ah.metrics.touched()}, batch_size=5
    )
    close(swept.write, writes)
    close(swept.touched, [0.8] * 12)
    close(ah.writes(ah.run_with_cache(model, tokens, edit)[1], point=point).sel(layer=[0, 2]), writes.sel(layer=[0, 2]))
    clean = ah.cache_stream(model, tokens, point=point)
    close(ah.write_bound(clean, edit, 1, point=point).sel(layer=0), writes.sel(layer=0).max("line"))
    assert ah.probe_map(clean, labels.float(), folds=3, point=point).r2.dims == (*writes.dims[:-2], "position")
    with refused(f"Pass point='{point}'"):
        ah.writes(cache)
    with refused("keys mean something else"):
        ah.Project(fitted).at(slices=0).applied(model)


@pytest.mark.parametrize("point", POINTS)
@torch.no_grad()
def test_patching_every_layer_at_a_point_takes_the_sources_states(model, point, tmp_path):
    _, source = ah.run_with_cache(model, TOKENS.flip(0))
    ah.Patch(source).at(point=point).save(tmp_path / "edit")
    patched = ah.cache_stream(model, TOKENS, ah.load_edit(tmp_path / "edit"))
    close(patched[point, LAYERS - 1], ah.cache_stream(model, TOKENS.flip(0), point=point)[point, LAYERS - 1])


def test_only_the_named_heads_move_also_while_generating(model):
    width = ah.cache_stream(model, TOKENS, point="z")["z", 0].shape[-1]
    edit = ah.Steer(ah.Subspace.random(width), 3.0).at(positions="generated", layers=1, heads=1)
    with edit.applied(model), ah.record(model) as recording:
        model.generate(TOKENS, max_new_tokens=3, do_sample=False) if hasattr(model, "lm_head") and not hasattr(
            model, "cfg"
        ) else greedy(model, TOKENS, 3)
    changed = moved(recording.cache, "z")
    assert changed.any((0, 2, 3)).nonzero()[0].tolist() == [1]
    assert changed.any((0, 1, 2)).nonzero()[0].tolist() == [5, 6, 7]


@pytest.mark.parametrize("name", ["ngpt", "gpt2", "llama-plain"])
def test_a_loss_and_an_edit_at_a_point_are_differentiable(name):
    model, amount = build(name, torch.float64), torch.tensor(0.3, dtype=torch.float64, requires_grad=True)

    def loss(amount):
        with (
            ah.Steer(direction(), amount).at(point="resid_mid").applied(model),
            ah.record(model, "mlp_out") as recording,
        ):
            logits_of(model, TOKENS)
        return ah.AntiSubspace(direction(1)).at(point="mlp_out", layers=[1, 2])(recording)

    assert torch.autograd.gradcheck(loss, amount, eps=1e-2, atol=0, rtol=1e-2)
    with refused("Give point='post' to"), ah.record(model) as recording:
        logits_of(model, TOKENS)
        ah.Anchor(ah.Subspace.random(ah.cache_stream(model, TOKENS, point="post")["post", 0].shape[-1])).at(
            point="post"
        )(recording)


@pytest.mark.parametrize("name", ["gpt2", "gpt2-plain", "llama-plain", "falcon-plain"])
def test_a_decomposition_adds_up_under_edits_at_any_point(name):
    steer = ah.Steer(direction(), 2.0)
    edit = steer.at(2) >> steer.at(point="attn_out", layers=0)
    edit = edit if name == "falcon-plain" else edit >> steer.at(point="resid_mid", layers=1)
    _, cache = ah.run_with_cache(shared(name), TOKENS, edit)
    close(cache.decompose_resid().sum(0), cache["resid_post", -1], 1e-4)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ({"point": "mlp"}, "no point 'mlp'"),
        ({"point": "resid_post"}, "use slices="),
        ({"point": "mlp_out", "slices": 1}, "slices= means the residual stream"),
        ({"layers": 1}, "layers= needs a point="),
        ({"point": "mlp_out", "heads": 1}, "has no heads"),
        ({"point": "mlp_out", "layers": 3}, "Layer 3 doesn't exist"),
        ({"point": "z", "heads": 9}, "Head 9 doesn't exist"),
        ({"point": "post"}, "width 32, but post has width"),
    ],
)
def test_a_bad_place_is_named(model, place, message):
    with refused(message):
        ah.Project(direction()).at(**place).applied(model)


def test_fwd_hooks_refuse_a_bridges_resid_mid():
    with refused("would reach only the MLP"):
        bent_at("resid_mid").fwd_hooks(shared("gpt2"))
