"""Edits under generation, padding, failure and other precisions: the ways that hook libraries go wrong."""

import copy

import numpy as np
import pytest
import torch
import transformers

import anchor_hooks as ah
from helpers import (
    EACH_CLASS,
    LAYERS,
    TL3,
    WIDTH,
    attachments,
    build,
    close,
    direction,
    greedy,
    moved,
    randn,
    random_tokens,
    refused,
    shared,
)

STEER = ah.Steer(direction(), 8.0)
TOKENS = random_tokens(2, 5)


@pytest.mark.parametrize(
    ("positions", "expected"),
    [(2, [2]), (-1, [4]), (7, [7]), ("prompt", range(5)), ("generated", range(4, 12)), (slice(-2, 7), range(3, 7))],
)
def test_generation_edits_the_same_positions_with_and_without_a_kv_cache(any_model, positions, expected):
    outputs = []
    for cached in (True, False):
        with STEER.at(1, positions).applied(any_model), ah.record(any_model) as recording:
            outputs.append(greedy(any_model, TOKENS, 8, use_past_kv_cache=cached))
        assert np.flatnonzero(moved(recording.cache).any((0, 1))).tolist() == list(expected)
    assert torch.equal(*outputs)


def test_a_token_selector_follows_generated_tokens(model):
    token = int(greedy(model, TOKENS[:1], 1)[0, -1])
    with STEER.at(1, ah.Token(token)).applied(model), ah.record(model) as recording:
        output = greedy(model, TOKENS[:1], 6)
    assert moved(recording.cache)[1, 0].tolist() == (output[0, :-1] == token).tolist()


def test_selecting_the_response_already_changes_the_first_new_token(model):
    prompt = random_tokens(1, 11)
    target = (int(greedy(model, prompt, 1)[0, 11]) + 1) % 200
    with ah.Steer(ah.Subspace.from_vectors(model.W_U[:, target].detach()), 1e3).at(-1, "response").applied(model):
        assert greedy(model, prompt, 1)[0, 11] == target


def test_a_position_that_generation_never_reaches_is_refused(model):
    with refused("Position 12"), STEER.at(positions=12).applied(model):
        greedy(model, TOKENS, 8)


@pytest.mark.parametrize("name", ["ngpt", "gpt2", "llama-compat"])
@pytest.mark.parametrize("positions", [0, -1, 2, "generated"])
@pytest.mark.parametrize("cached", [True, False])
def test_ragged_prompts_continue_as_they_do_alone(name, positions, cached):
    model, tokens, mask = shared(name), random_tokens(2, 6), torch.tensor([[0] * 4 + [1] * 2, [1] * 6])
    with STEER.at(1, positions).applied(model):
        together = greedy(model, tokens, 5, attention_mask=mask, use_past_kv_cache=cached)
        assert torch.equal(together[:1, 4:], greedy(model, tokens[:1, 4:], 5))
        assert torch.equal(together[1:], greedy(model, tokens[1:], 5))


@pytest.mark.parametrize(("left", "right"), [(1, 0), (3, 0), (0, 2)])
def test_pads_change_no_real_logit_and_no_statistic(any_model, left, right):
    edit = STEER.at(positions=[0, -2]) >> ah.Project(direction(1))
    padded, mask = (torch.nn.functional.pad(each, (left, right)) for each in (TOKENS, torch.ones_like(TOKENS)))
    expected, alone = ah.run_with_cache(any_model, TOKENS, edit)
    logits, cache = ah.run_with_cache(any_model, padded, edit, attention_mask=mask)
    hooked = any_model.run_with_hooks(padded, attention_mask=mask, fwd_hooks=edit.fwd_hooks(any_model, mask))
    for each in (logits, hooked):
        close(each[:, left : left + 5], expected, 1e-4)
    close(ah.writes(cache), ah.writes(alone), 1e-4)


@pytest.mark.parametrize("cached", [True, False])
def test_fwd_hooks_refuse_to_place_positions_while_decoding(model, cached):
    with refused("decoding step"), model.hooks(fwd_hooks=STEER.at(positions=0).fwd_hooks(model)):
        greedy(model, TOKENS, 3, use_past_kv_cache=cached)
    with model.hooks(fwd_hooks=STEER.fwd_hooks(model)):
        everywhere = greedy(model, TOKENS, 3, use_past_kv_cache=cached)
    with STEER.applied(model):
        assert torch.equal(greedy(model, TOKENS, 3), everywhere)


def test_an_exception_leaves_the_model_as_it_was(model):
    logits, count = model(TOKENS), attachments(model)
    with pytest.raises(ZeroDivisionError), STEER.applied(model), ah.Apply(lambda _: 1 / 0).applied(model):
        greedy(model, TOKENS, 2)
    with refused("width 33"):
        (STEER >> ah.Project(ah.Subspace.axis(0, WIDTH + 1))).applied(model)
    assert attachments(model) == count
    assert torch.equal(model(TOKENS), logits)


@torch.no_grad()
def test_inputs_weights_and_earlier_caches_stay_bit_identical(model):
    _, cache = model.run_with_cache(TOKENS)
    kept = [TOKENS, *model.parameters(), *cache.values()]
    copies = [each.clone() for each in kept]
    with (ah.Patch(cache) >> ah.Apply(torch.Tensor.zero_) >> STEER).applied(model):
        model(TOKENS)
    assert all(map(torch.equal, kept, copies, strict=True))


def test_an_edit_outlives_reset_hooks_and_inner_caching(model):
    with STEER.applied(model):
        edited = model(TOKENS)
        model.run_with_cache(TOKENS)
        model.reset_hooks()
        assert torch.equal(model(TOKENS), edited)
    assert not torch.allclose(model(TOKENS), edited)


def test_contexts_that_end_out_of_order_leave_nothing_at_work(ngpt):
    plain, contexts = ngpt(TOKENS[:, :2]), [STEER.at(positions=4).applied(ngpt) for _ in range(2)]
    for context in contexts:
        context.__enter__()
    for context in contexts:
        context.__exit__(None, None, None)
    assert torch.equal(ngpt(TOKENS[:, :2]), plain)


def test_a_copy_made_inside_applied_is_a_plain_model(ngpt):
    plain = ngpt(TOKENS)
    with STEER.applied(ngpt), ah.record(ngpt):
        twin = copy.deepcopy(ngpt)
        twin.unembed.s_z.data *= 2
        close(twin(TOKENS), 2 * plain)
    close(twin(TOKENS), 2 * plain)


@torch.no_grad()
def test_the_prompt_ends_where_it_does_however_transformers_feeds_it():
    model, edit, prompt = build("llama"), STEER.at(1, -1), torch.cat([TOKENS[:1, :4], TOKENS[:1, :3]], dim=1)

    def generate(**options):
        return model.original_model.generate(prompt, max_new_tokens=4, do_sample=False, **options).tolist()

    plain, prefilled = generate(), [transformers.DynamicCache() for _ in range(2)]
    for cache in prefilled:
        model(prompt[:, :4], past_key_values=cache, use_cache=True)
    with edit.applied(model):
        edited = generate()
        assert edited == generate(prefill_chunk_size=4) == generate(prompt_lookup_num_tokens=3) != plain
        assert edited == generate(past_key_values=prefilled[0])
    with refused("filled without this edit"), STEER.at(1, 1).applied(model):
        generate(past_key_values=prefilled[1])
    with refused("Beam search"), ah.record(model) as recording:
        generate(num_beams=2)
        ah.writes(recording.cache)
    with STEER.applied(model):
        assert generate(cache_implementation="static") == generate()
    with refused("static KV cache"), edit.applied(model):
        generate(cache_implementation="static")


def test_a_position_that_an_open_ended_generation_never_reached_is_refused_afterwards(model):
    with refused("Position 40"), STEER.at(positions=40).applied(model):
        model.generate(TOKENS, stop_at_eos=False, verbose=False)


def test_filler_after_a_line_has_ended_is_not_recorded(ngpt):
    with ah.record(ngpt) as recording:
        ngpt.generate(TOKENS, 5, do_sample=False, eos_token_id=int(greedy(ngpt, TOKENS, 1)[0, -1]))
    assert recording.frame.lengths.tolist() == [6, 9]


def test_edits_at_one_site_make_one_write_with_enclosing_ones(model):
    first, second = STEER.at(1), ah.Project(direction(1)).at(1)
    _, composed = ah.run_with_cache(model, TOKENS, first >> second)
    with first.applied(model):
        _, nested = ah.run_with_cache(model, TOKENS, second)
    _, clean = model.run_with_cache(TOKENS)
    close(ah.writes(nested), ah.writes(composed))
    close(ah.writes(nested).sel(slice=1), ah.displacement(nested, clean, slice=1))


def test_a_decomposition_of_an_edited_cache_includes_the_writes(model):
    with STEER.at([0, 2], 1).applied(model):
        _, cache = model.run_with_cache(TOKENS)
    parts, labels = cache.decompose_resid(pos_slice=1, return_labels=True)
    assert labels[-2:] == ["0_edit", "2_edit"]
    close(parts.sum(0), cache["resid_post", LAYERS - 1][:, 1], 1e-4)
    close(cache.decompose_resid(1).sum(0), cache["resid_pre", 1], 1e-4)
    with refused("would mislead" if isinstance(model, ah.NGPT) else "leave out what the edit wrote"):
        cache.get_full_resid_decomposition()


@pytest.mark.parametrize("name", [*EACH_CLASS, "neox", "qwen", "gemma2"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_edit_and_analysis_follows_the_states_dtype(name, dtype):
    model, subspace = build(name, dtype), ah.Subspace.from_vectors(randn(WIDTH).double())
    _, clean = ah.run_with_cache(model, TOKENS)
    edit = (
        ah.Patch(clean, subspace).at(positions="prompt")
        >> ah.Lobe(subspace, 0.1)
        >> ah.Repel(subspace, 0.1, 0.0)
        >> STEER
    )
    edit = edit >> ah.Apply(torch.Tensor.double) >> ah.Project(subspace)
    logits, cache = ah.run_with_cache(model, TOKENS, edit)
    assert cache["resid_post", 0].dtype == dtype
    assert abs(ah.alignment(cache, subspace)).max() < torch.finfo(dtype).eps
    close(np.log(ah.response(cache, 9, -1)), logits[:, -1].float().log_softmax(-1)[:, 9], 8 * torch.finfo(dtype).eps)
    swept = ah.sweep(model, TOKENS, edit, {"moved": ah.metrics.displacement()})
    close(swept.moved, ah.displacement(cache, clean), 5e-2)
    with ah.record(model) as recording, edit.applied(model):
        assert greedy(model, TOKENS, 2).shape == (2, 7)
    assert ah.AntiSubspace(subspace)(recording) < torch.finfo(dtype).eps ** 2


def test_a_subspace_follows_the_states_device():
    assert direction().alignment(torch.empty(3, WIDTH, device="meta")).device.type == "meta"


def test_an_edit_first_used_in_generation_can_still_be_trained_through(model):
    edit = ah.Project(ah.Subspace.from_vectors(randn(WIDTH).double()))
    with edit.applied(model):
        with torch.inference_mode():
            model(TOKENS)
        assert torch.autograd.grad(model(TOKENS).sum(), next(model.parameters()))[0].any()


@torch.no_grad()
def test_an_edit_that_start_at_layer_would_skip_is_refused(model):
    if TL3 and hasattr(model, "original_model"):
        pytest.skip("TransformerLens 3's bridge has no start_at_layer")
    edit, clean = STEER.at([1, 3]), model(TOKENS, stop_at_layer=2)
    with refused("starts after slice 1"), edit.applied(model):
        model(clean, start_at_layer=2)
    with edit.applied(model):
        close(model(model(TOKENS, stop_at_layer=2), start_at_layer=2), model(TOKENS), 1e-4)


def test_fwd_hooks_see_the_pads_and_roles_in_the_ids(ngpt):
    tokens, edit = ngpt.to_tokens(["c3c0 = c960", "cf00 + c3c0 ="]), STEER.at(1, [-1, "op2"])
    with edit.applied(ngpt):
        expected = ngpt(tokens)
    close(ngpt.run_with_hooks(tokens, fwd_hooks=edit.fwd_hooks(ngpt)), expected)


def test_a_decomposition_includes_a_hook_of_the_users_own_on_resid_pre(model):
    with model.hooks(fwd_hooks=[("blocks.1.hook_resid_pre", lambda states, hook: states + 1)]):
        _, cache = ah.run_with_cache(model, TOKENS)
    close(cache.decompose_resid().sum(0), cache["resid_post", LAYERS - 1], 1e-4)
