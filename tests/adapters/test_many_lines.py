"""A large input goes through a block in parts, by other arithmetic. That must not show."""

import pytest
import torch

import anchor_hooks as ah
from anchor_adapters import cpu
from anchor_adapters.ngpt.block import Attention
from helpers import WIDTH, close, direction, greedy, random_tokens, tiny_ngpt

TOKENS = random_tokens(23, 4) % 6
RAGGED = (torch.arange(4) >= torch.arange(23)[:, None] % 3).long()
VARIANTS = [{}, {"line_mask_token": 1}, {"learnable_alpha": True}, {"residual_alpha_exp": 0.0}]


@pytest.fixture(params=[1, 9], ids="{} lines at a time".format)
def in_parts(request, monkeypatch):
    """Call a function with a cache so small that TOKENS no longer fits, having checked that it was split."""

    def call(function):
        sizes, heads = [], Attention.heads_output
        with monkeypatch.context() as patch:
            patch.setattr(cpu, "NUMBERS_IN_CACHE", request.param * 4 * WIDTH)
            patch.setattr(cpu, "_MOST_REUSED_BYTES", 0)
            patch.setattr(Attention, "heads_output", lambda *args: sizes.append(args[1].shape[-1]) or heads(*args))
            result = function()
        assert min(sizes) <= request.param
        return result

    return call


@pytest.mark.parametrize("options", VARIANTS)
@pytest.mark.parametrize("mask", [None, RAGGED], ids=["full", "padded"])
@torch.no_grad()
def test_edited_logits_are_the_same(in_parts, options, mask):
    model = tiny_ngpt(**options)
    edit = ah.Project(direction()).at(1, ah.Token(2)) >> ah.Apply(lambda states: states + states.mean(0)).at(2)
    with edit.applied(model):
        close(in_parts(lambda: model(TOKENS, attention_mask=mask)), model(TOKENS, attention_mask=mask))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_other_dtypes_stay_as_they_are(in_parts, ngpt, dtype):
    logits = in_parts(lambda: ngpt.to(dtype)(TOKENS))
    assert logits.dtype == dtype
    close(logits, ngpt(TOKENS), 32 * torch.finfo(dtype).eps)


def test_a_pass_that_keeps_its_graph_gives_the_same_gradients(ngpt, monkeypatch):
    def gradients():
        return torch.autograd.grad(ngpt(TOKENS, return_type="loss"), ngpt.W_E)[0]

    whole = gradients()
    monkeypatch.setattr(cpu, "NUMBERS_IN_CACHE", WIDTH)
    close(gradients(), whole)


@pytest.mark.parametrize("mask", [None, RAGGED], ids=["full", "padded"])
def test_generation_keeps_its_kv_cache(in_parts, ngpt, mask):
    def stream():
        with ah.record(ngpt) as recording:
            greedy(ngpt, TOKENS, 3, attention_mask=mask)
        return recording.states(3)

    close(in_parts(stream), stream())


@torch.no_grad()
def test_forward_mode_derivatives_and_vmap_work_at_any_size(ngpt, monkeypatch):
    def transformed():
        states, rest = ngpt(TOKENS, stop_at_layer=1), lambda states: ngpt(states, start_at_layer=1)
        return torch.func.jvp(rest, (states,), (states.flip(0),))[1] + torch.vmap(rest)(states[None])[0]

    whole = transformed()
    monkeypatch.setattr(cpu, "NUMBERS_IN_CACHE", WIDTH)
    close(transformed(), whole, 1e-4)


@torch.no_grad()
def test_autocast_stays_close_at_any_size(in_parts, ngpt):
    expected = ngpt(TOKENS)
    with torch.autocast("cpu"):
        close(ngpt(TOKENS), expected, 0.1)
        close(in_parts(lambda: ngpt(TOKENS)), expected, 0.1)


@torch.no_grad()
def test_a_hook_inside_a_block_sees_every_line_and_given_states_are_left_alone(in_parts, ngpt):
    states, seen = ngpt(TOKENS, stop_at_layer=0), []
    kept = states.clone()
    with ngpt.hooks([("blocks.1.mlp.hook_post", lambda post, hook: seen.append(post.shape[:2]))]):
        in_parts(lambda: ngpt(states, start_at_layer=0))
    assert seen == [TOKENS.shape]
    assert torch.equal(states, kept)


@pytest.mark.parametrize("point", [name for name in tiny_ngpt().hook_dict if name.startswith("blocks.1.")])
@torch.no_grad()
def test_a_hook_at_any_point_sees_and_does_the_same_and_what_it_keeps_stays(in_parts, ngpt, point):
    kept = []

    def halve(states, hook):
        kept.extend([states, states / 2])
        return kept[-1]

    with ngpt.hooks([(point, halve)]):
        close(in_parts(lambda: ngpt(TOKENS)), ngpt(TOKENS))
    assert len(kept) == 4
    close(torch.stack(kept[:2]), torch.stack(kept[2:]))


@torch.no_grad()
def test_what_a_hook_on_a_whole_sublayer_keeps_stays(in_parts, ngpt):
    kept = []
    ngpt.blocks[1].mlp.register_forward_hook(lambda module, inputs, output: kept.append(output))
    in_parts(lambda: ngpt(TOKENS))
    ngpt(TOKENS)
    close(*kept)


@pytest.mark.parametrize("place", [{"positions": ah.Token(2)}, {"slices": 0, "positions": 2}, {"slices": [1, 3]}])
def test_a_sweep_that_shares_the_first_blocks_work_gives_the_models_own_logits(ngpt, place):
    tokens = random_tokens(400, 4) % 5 + 1
    alike, by_line = ah.Project(direction()).at(**place), ah.Steer(direction(), torch.linspace(0, 1, 400)).at(**place)
    logits = ah.sweep(ngpt, tokens, [alike, by_line], {"logits": lambda trace: trace.logits(-1)}).logits
    for number, edit in enumerate([alike, by_line]):
        with edit.applied(ngpt):
            close(logits[number], ngpt(tokens)[:, -1])
