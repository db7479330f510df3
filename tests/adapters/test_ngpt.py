import copy

import numpy as np
import pytest
import torch
import transformer_lens
from transformer_lens import ActivationCache, patching

import anchor_hooks as ah
from helpers import LAYERS, TL3, close, greedy, random_tokens, refused, tiny_ngpt

TOKENS = random_tokens(3, 7)
LINE = "cf00 + c3c0 ="


@pytest.mark.parametrize(
    "typed",
    ["cf00+c3c0=", "  cf00  +\tc3c0 = ", "CF00 + C3C0 =", "#f00 + #33CC00 =", "\ufeffcf00\u00a0＋ c3c0 ＝"],
)
def test_a_line_as_people_type_it_gives_the_same_tokens(ngpt, typed):
    assert torch.equal(ngpt.to_tokens(typed), ngpt.to_tokens(LINE))


@pytest.mark.parametrize("ending", ["\r\n", "\r", " \n"])
def test_any_line_ending_is_the_newline_token(ngpt, ending):
    assert ngpt.to_str_tokens(f"cf00{ending}c000") == ["cf00", "\n", "c000"]


@pytest.mark.parametrize(
    "convert", [torch.Tensor.tolist, torch.Tensor.numpy, list, lambda ids: ids.numpy().astype(np.uint8)]
)
def test_ids_may_be_lists_or_arrays(ngpt, convert):
    assert torch.equal(ngpt(convert(TOKENS)), ngpt(TOKENS))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("cf01 + c000", "Unknown token 'cf01'"),
        (["cf00", "c000", "cf01"], "In line 2: Unknown token"),
        ("", "empty"),
        ([], "empty"),
        (["cf00", " "], "Line 1 of the input is empty"),
        ([[1, 999]], "token id 999"),
        ([-1], "token id -1"),
        (torch.ones(1, 3), "integer token ids"),
        (["cf00", 3], "In line 1: 3 is neither text nor a chat"),
        (None, "rectangular array"),
        ([4] * 65, "65 tokens"),
    ],
)
def test_bad_input_is_named(ngpt, given, message):
    with refused(message):
        ngpt(given)


def test_text_methods_round_trip(ngpt):
    text = "cf00 + c3c0 = c960\nc000"
    assert ngpt.to_string(ngpt.to_tokens(text)) == [text]
    assert ngpt.to_single_str_token(ngpt.to_single_token("#f00")) == "cf00"
    assert ngpt.get_token_position("=", text) == 3
    assert ngpt.to_str_tokens(["cf00 +", "c000"]) == [["cf00", "+"], ["c000"]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_that_the_model_adds_is_hidden(ngpt, side):
    logits = ngpt(["c000 +", LINE], padding_side=side)
    close(logits[0, -2:] if side == "left" else logits[0, :2], ngpt("c000 +")[0])


def test_padding_side_declares_the_pads_in_ids(ngpt):
    close(ngpt([0, 5, 6], padding_side="left")[0, 1:], ngpt([5, 6])[0])


def test_tools_that_read_weights_take_the_model(ngpt):
    vectors = transformer_lens.SVDInterpreter(ngpt).get_singular_vectors("OV", 0, head_index=0, num_vectors=2)
    assert vectors.shape == (220, 1, 2)
    scores = ngpt.all_composition_scores("V")
    assert scores[0, :, 1].all()
    assert not scores[1, :, :2].any()


def test_a_pad_in_bare_ids_is_attended_to(ngpt):
    assert not torch.allclose(ngpt([0, 5, 6])[0, 1:], ngpt([5, 6])[0], atol=1e-3)


def test_caching_changes_no_bit(ngpt):
    logits, cache = ngpt.run_with_cache(TOKENS)
    assert torch.equal(logits, ngpt(TOKENS))
    assert isinstance(cache, ActivationCache)
    assert set(cache) == set(ngpt.hook_dict)
    assert all(each.is_contiguous() for each in cache.values())


def test_the_weight_views_reproduce_the_activations(ngpt):
    logits, cache = ngpt.run_with_cache(TOKENS)
    for part in "qkv":
        close(
            torch.einsum("bpd,hde->bphe", cache["resid_pre", 1], getattr(ngpt, f"W_{part.upper()}")[1]), cache[part, 1]
        )
    close(torch.einsum("bphe,hed->bpd", cache["z", 1], ngpt.W_O[1]), cache["blocks.1.hook_attn_raw"])
    close(cache["resid_mid", 1] @ ngpt.W_in[1], cache["pre", 1])
    close(cache["post", 1] @ ngpt.W_out[1], cache["blocks.1.hook_mlp_raw"])
    close(cache["resid_post", -1] @ ngpt.W_U + ngpt.b_U, logits)


def test_decompositions_add_up_to_the_stream_and_the_logits(ngpt):
    logits, cache = ngpt.run_with_cache(TOKENS)
    parts = cache.decompose_resid(apply_ln=True)
    close(parts.sum(0), cache["resid_post", -1])
    close(cache.accumulated_resid(incl_mid=True, apply_ln=True), parts.cumsum(0))
    close(cache.logit_attrs(parts, "cf00").sum(0), logits[..., ngpt.to_single_token("cf00")])


@pytest.mark.parametrize("method", ["stack_head_results", "stack_neuron_results", "get_full_resid_decomposition"])
def test_head_and_neuron_decompositions_refuse(ngpt, method):
    _, cache = ngpt.run_with_cache(TOKENS)
    for each in (cache, cache.apply_slice_to_batch_dim(0)):
        with refused("don't add up"):
            getattr(each, method)(-1)


def test_activation_patching_finds_the_token_that_differs(ngpt):
    clean, corrupted = ngpt.to_tokens(LINE), ngpt.to_tokens("c00f + c3c0 =")
    logits, cache = ngpt.run_with_cache(clean)

    def metric(patched):
        return (patched - logits)[0, -1].norm()

    found = patching.get_act_patch_block_every(ngpt, corrupted, cache, metric)
    close(found[0, 0], [0, *[metric(ngpt(corrupted)).item()] * 3])
    assert patching.get_act_patch_attn_head_all_pos_every(ngpt, corrupted, cache, metric).shape == (5, LAYERS, 2)


def test_editing_a_pattern_in_place_moves_values_and_keeps_gradients(ngpt):
    def attend_to_first(pattern, hook):
        pattern[:] = torch.eye(7)[0]

    with ngpt.hooks([("blocks.1.attn.hook_pattern", attend_to_first)]):
        loss, cache = ngpt.run_with_cache(TOKENS, return_type="loss")
    loss.backward()
    close(cache["z", 1], cache["v", 1][:, :1].expand(-1, 7, -1, -1))
    assert ngpt.blocks[0].attn.qkv.grad.norm() > 0


def test_zeroing_a_sublayers_change_skips_it(ngpt):
    with ngpt.hooks([("blocks.1.hook_attn_out", lambda change, hook: change.zero_())]):
        _, cache = ngpt.run_with_cache(TOKENS)
    close(cache["resid_mid", 1], cache["resid_pre", 1])


def test_hooks_leave_gradients_as_they_were(ngpt):
    plain = torch.autograd.grad(ngpt(TOKENS, return_type="loss"), ngpt.W_E)[0]
    _, cache = ngpt.run_with_cache(TOKENS, return_type="loss", incl_bwd=True)
    close(ngpt.W_E.grad, plain)
    close(cache["blocks.0.hook_mlp_out_grad"], cache["blocks.0.hook_resid_post_grad"])


@pytest.mark.parametrize("layer", [0, 2, LAYERS, -1])
def test_a_pass_can_stop_and_start_at_any_layer(ngpt, layer):
    assert torch.equal(ngpt(ngpt(TOKENS, stop_at_layer=layer), start_at_layer=layer), ngpt(TOKENS))


@pytest.mark.parametrize("options", [{}, {"line_mask_token": 1}])
def test_generation_is_the_same_with_and_without_a_kv_cache(options):
    model, prompts = tiny_ngpt(**options), ["c000 + cfff\nc333", "c666"]
    together = greedy(model, prompts, 6)
    assert together == greedy(model, prompts, 6, use_past_kv_cache=False) == [greedy(model, p, 6) for p in prompts]


def test_the_anchored_model_mixes_colors(anchored):
    assert greedy(anchored, LINE, 2) == "cf00 + c3c0 = c960\n"
    assert anchored.generate(LINE, 9, do_sample=False, eos_token_id=1) == "cf00 + c3c0 = c960\n"


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float64, 1e-5), (torch.float16, 2e-2), (torch.bfloat16, 1e-1)])
def test_a_copy_can_change_dtype_alone(ngpt, dtype, atol):
    twin = copy.deepcopy(ngpt).to(dtype)
    assert (twin.cfg.dtype, twin(TOKENS).dtype, ngpt.W_E.dtype) == (dtype, dtype, torch.float32)
    assert twin.unembed.readout is twin.W_E
    close(twin(TOKENS), ngpt(TOKENS), atol)


def test_moving_to_another_device_keeps_the_tie(ngpt):
    ngpt.to("meta")
    assert ngpt.cfg.device == "meta"
    assert ngpt.unembed.readout is ngpt.W_E


def test_as_hooked_transformer(ngpt):
    if not TL3:
        with refused("already accepted"):
            ngpt.as_hooked_transformer()
        return
    hooked = ngpt.as_hooked_transformer()
    assert isinstance(hooked, transformer_lens.HookedTransformer)
    assert isinstance(hooked.cfg, transformer_lens.HookedTransformerConfig)
    edit = ah.Project(ah.Subspace.axis(0, 32)).at(positions="op2")
    assert torch.equal(ah.run_with_cache(copy.deepcopy(hooked), LINE, edit)[0], ah.run_with_cache(ngpt, LINE, edit)[0])
    assert greedy(hooked, LINE, 3) == greedy(ngpt, LINE, 3)


def test_the_answer_is_read_at_the_equals_sign_of_a_vocabulary_without_a_plus():
    model = ah.NGPT.untrained(ah.Architecture(), ["a", "b", "="])
    logits, cache = ah.run_with_cache(model, "a b = a")
    close(ah.response(cache, "b"), logits[:, 2].softmax(-1)[:, model.to_single_token("b")])
    with refused("must pick one token"):
        ah.response(ah.cache_stream(model, "a b"), "b")


def test_an_architecture_is_not_a_checkpoint():
    with refused(r"NGPT.untrained\(architecture"):
        ah.NGPT(ah.Architecture())


def test_the_views_that_transformer_lens_tools_read(ngpt):
    states, tokens, _, mask = ngpt.input_to_embed(LINE)
    close(ngpt(states, start_at_layer=0, tokens=tokens, attention_mask=mask), logits := ngpt(LINE))
    final, answer = ngpt(LINE, stop_at_layer=ngpt.cfg.n_layers)[0, -1], ngpt.to_single_token("c960")
    close(final @ ngpt.tokens_to_residual_directions("c960"), logits[0, -1, answer])
    assert torch.equal(ngpt.tl_parameters()["blocks.1.attn.W_K"], ngpt.blocks[1].attn.W_K)
    assert ngpt.all_head_labels()[-3:] == ["L1H1", "L2H0", "L2H1"]
    assert ngpt.accumulated_bias(1).tolist() == [0] * ngpt.cfg.d_model
    ngpt.set_use_attn_result(False)
    with refused("nGPT"):
        ngpt.set_use_attn_result(True)


def test_the_prompts_of_lines_are_their_first_four_tokens(anchored):
    lines = ah.colors.probe_lines()[::500]
    assert torch.equal(anchored.to_tokens(lines.prompts), lines.tokens[:, :4])
