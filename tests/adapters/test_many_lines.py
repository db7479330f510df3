"""A large input goes through a block in parts, by other arithmetic. That must not show."""

import pytest
import torch

import anchor_hooks as ah
from anchor_adapters import cpu
from anchor_adapters.ngpt.block import Block
from helpers import WIDTH, close, direction, greedy, random_tokens, tiny_ngpt

TOKENS = random_tokens(23, 4) % 6
RAGGED = (torch.arange(4) >= torch.arange(23)[:, None] % 3).long()
VARIANTS = [{}, {"line_mask_token": 1}, {"learnable_alpha": True}, {"residual_alpha_exp": 0.0}]


@pytest.fixture(params=[1, 9], ids="{} lines at a time".format)
def in_parts(request, monkeypatch):
    """Call a function with a cache so small that TOKENS no longer fits, having checked that it was split."""

    def call(function):
        sizes, sublayers = [], Block.sublayers
        with monkeypatch.context() as patch:
            patch.setattr(cpu, "NUMBERS_IN_CACHE", request.param * 4 * WIDTH)
            patch.setattr(Block, "sublayers", lambda self, h, c: sizes.append(h.shape[-1]) or sublayers(self, h, c))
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
