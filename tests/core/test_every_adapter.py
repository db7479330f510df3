"""One suite of properties, over every adapter."""

import copy
import io
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformer_lens import ActivationCache

import anchor_hooks as ah
import shapes
from helpers import (
    EVERY_ADAPTER,
    LAYERS,
    attachments,
    build,
    close,
    direction,
    logits_of,
    moved,
    random_tokens,
    refused,
    shared,
    using_threads,
)

TOKENS, SUBSPACE = random_tokens(4, 6), direction()
PROJECT, STEER = ah.Project(SUBSPACE), ah.Steer(SUBSPACE, 2.0)
LINES = [[5, 6, 7], [8, 9, 10, 11, 12], [13, 14]]
LAST = {"logits": lambda trace: trace.logits(-1)}
ragged = st.lists(st.lists(st.integers(4, 40), min_size=2, max_size=6), min_size=2, max_size=4)
edits = st.builds(
    lambda operator, *place: operator.at(*place),
    st.sampled_from([PROJECT, STEER, ah.Lobe(SUBSPACE, 0.05)]),
    st.none() | st.sets(st.integers(0, LAYERS), min_size=1),
    st.sampled_from([None, 0, -1, slice(1, None), ah.Token(5), ~ah.Positions(-1)]),
)


@pytest.mark.parametrize("name", EVERY_ADAPTER)
@settings(max_examples=8)
@given(ragged, edits)
@torch.no_grad()
def test_every_route_gives_what_the_users_own_call_gives_for_a_line_alone(name, lines, edit):
    model = shared(name)
    with edit.applied(model):
        expected = torch.stack([logits_of(model, torch.tensor([line]))[0, -1] for line in lines])
    logits, cache = ah.run_with_cache(model, lines, edit)
    close(logits[range(len(lines)), [len(line) - 1 for line in lines]], expected, 1e-4)
    close(ah.sweep(model, lines, edit, LAST, batch_size=3).logits, expected, 1e-4)
    close(ah.response(ah.cache_stream(model, lines, edit), 9, -1), expected.softmax(-1)[:, 9])
    assert isinstance(cache, ActivationCache)
    assert ah.check_contract(cache, edit).max() < 1e-5


@pytest.mark.parametrize(
    "form",
    [
        pd.Series,
        lambda lines: pd.Series(lines, index=[7, 3, 5]),
        lambda lines: np.array(list(map(np.array, lines)), dtype=object),
        lambda lines: list(map(torch.tensor, lines)),
        lambda lines: {"input_ids": lines, "attention_mask": [[1] * len(line) for line in lines]},
        lambda lines: [{"input_ids": line} for line in lines],
        lambda lines: {
            "input_ids": torch.tensor([[4] * (5 - len(line)) + line for line in lines]),
            "attention_mask": torch.tensor([[0] * (5 - len(line)) + [1] * len(line) for line in lines]),
        },
    ],
)
def test_every_form_of_ids_gives_the_same(each, form):
    edit = STEER.at(1, -1)
    close(ah.sweep(each, form(LINES), edit, LAST).logits, ah.sweep(each, LINES, edit, LAST).logits, 1e-4)
    fits = (ah.fit(each, lines, [0, 1, 0]).diff_in_means()[2].basis for lines in (form(LINES), LINES))
    close(*fits, 1e-4)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (pd.DataFrame({"text": ["a"], "label": [0]}), "DataFrame. Give one of its columns"),
        ({"text": ["a"]}, "dict with the keys"),
        ({(5, 6), (7, 8)}, "no order"),
        (b"ab", "rectangular array"),
    ],
)
def test_what_is_not_lines_is_refused(each, lines, message):
    with refused(message):
        ah.fit(each, lines, [0, 1])


def test_a_selector_and_its_opposite_share_out_the_real_tokens(each):
    for selector in (ah.Positions(0, -1), ah.Token(6), ah.Positions(slice(1, 3))):
        some, rest = (moved(ah.cache_stream(each, LINES, STEER.at(0, it)))[0] for it in (selector, ~selector))
        assert (some ^ rest).tolist() == [[column < len(line) for column in range(5)] for line in LINES]


def test_a_language_models_first_token_is_left_out_of_a_fit(each):
    assert ah.fit(each, LINES, [0, 1, 0])[1].count == (10 if isinstance(each, ah.NGPT) else 7)
    assert ah.fit(each, LINES, [0, 1, 0], include_bos=True)[1].count == 10
    assert ah.fit(each, LINES, [0.0, np.nan, -100], include_bos=True)[1].count == 3
    if not isinstance(each, ah.NGPT):
        with refused("In line 1 only the first token"):
            ah.fit_contrast(each, [[5, 6], [7]], [[8, 9]])


@pytest.mark.parametrize("positions", ["response", "generated"])
def test_a_fit_on_a_response_that_is_not_there_is_refused(each, positions):
    with refused("finds no reply in line 0"):
        ah.fit(each, LINES, [0, 1, 0], positions=positions)


@pytest.mark.parametrize("positions", [None, -1, "generated", "prompt", [[True] * 5]])
@torch.no_grad()
def test_an_answer_of_several_tokens_is_scored_as_the_prompts_continuation(each, positions):
    answers, edit = [[20, 21, 22], [23], [24, 25]], STEER.at(1, positions)
    expected = []
    for prompt, answer in zip(LINES, answers, strict=True):
        end = len(prompt)
        same = {"-1": end - 1, "generated": slice(end - 1, None), "None": None}.get(str(positions), slice(end))
        with STEER.at(1, same).applied(each):
            log_probs = logits_of(each, torch.tensor([prompt + answer]))[0, end - 1 : -1].log_softmax(-1)
        expected.append(log_probs[range(len(answer)), answer].sum())
    swept = ah.sweep(each, LINES, edit, {"response": ah.metrics.response(answers, -1)}, batch_size=2)
    for found in (swept.response, ah.response(ah.cache_stream(each, LINES, edit), answers, -1)):
        close(np.log(found), torch.stack(expected), 1e-4)


@torch.no_grad()
def test_an_answer_is_accurate_only_if_all_of_it_is_greedy(each):
    tokens = TOKENS[:2]
    for _ in range(3):
        tokens = torch.column_stack([tokens, logits_of(each, tokens)[:, -1].argmax(-1)])
    answers = tokens[:, 6:].clone()
    answers[1, 2] = (answers[1, 2] + 1) % 200
    assert ah.accuracy(ah.cache_stream(each, TOKENS[:2]), answers, -1).values.tolist() == [1, 0]


def test_a_patch_pairs_the_selected_tokens_of_lines_of_different_lengths(each):
    source = ah.cache_stream(each, [[20, 21, 22, 23, 24, 25], [26, 27, 28], [29, 30, 31, 32]])
    theirs = source["resid_post", 0]
    patched = ah.cache_stream(each, LINES, ah.Patch(source).at(1, [0, -1]), batch_size=2)["resid_post", 0]
    close(patched[:, 0], theirs[:, 0])
    close(patched[range(3), [2, 4, 1]], theirs[range(3), [5, 2, 3]])
    patched = ah.cache_stream(each, LINES, ah.Patch(source).at(1, slice(-2, None)))["resid_post", 0]
    close(patched[1, 3:5], theirs[1, 1:3])
    with refused("line 1 has a counterpart"):
        ah.cache_stream(each, LINES, ah.Patch(source).at(1, slice(1, None)))


@torch.no_grad()
def test_analyses_disturb_neither_an_open_recording_nor_an_open_edit(each):
    other = ah.cache_stream(each, LINES)
    expected = ah.response(other, [[9, 8]], -1)
    with STEER.applied(each), ah.record(each) as recording:
        logits = logits_of(each, TOKENS)
        writes = ah.writes(recording.cache)
        close(ah.response(other, [[9, 8]], -1), expected)
        close(ah.response(recording.cache, 9, -1), logits[:, -1].softmax(-1)[:, 9])
        ah.sweep(each, LINES, PROJECT.at(2), {"kl": ah.metrics.kl()})
        ah.fit(each, LINES, [0, 1, 0])
        close(ah.writes(recording.cache), writes)
        assert torch.equal(logits_of(each, TOKENS), logits)


@torch.no_grad()
def test_a_copy_made_inside_a_scope_is_clean(each):
    model = ah.adapt(each).model
    plain, before = logits_of(model, TOKENS), attachments(each)
    with STEER.applied(each), ah.record(each):
        twin = ah.adapt(each).copy().model if hasattr(model, "original_model") else copy.deepcopy(model)
        assert torch.equal(logits_of(twin, TOKENS), plain)
    twin = type(each)(twin) if isinstance(each, ah.Adapter) else twin
    assert attachments(each) == before
    assert [list(map(len, part)) for part in attachments(twin)[:2]] == [list(map(len, part)) for part in before[:2]]


def test_a_plain_model_can_be_pickled_inside_a_scope():
    model, file = build("llama-plain"), io.BytesIO()
    with STEER.applied(model):
        torch.save(model, file)
    assert b"anchor_" not in file.getvalue()


@pytest.mark.parametrize("name", ["ngpt", "gpt2", "llama-plain"])
@pytest.mark.thorough
def test_an_interrupt_at_any_line_of_a_sweep_leaves_the_model_as_it_was(name):
    model = build(name).train()
    files = "attachments.py", "interrupts.py", "scope.py", "running.py", "batching.py"
    edits, metrics = [PROJECT.at(1), ah.Apply(torch.tanh).at(2)], {"kl": ah.metrics.kl()}

    def sweep_until(stop):
        """Returns how many lines ran, of the files that attach to a model or run it."""
        count = 0

        def trace(frame, event, argument):
            nonlocal count
            if not frame.f_code.co_filename.endswith(files):
                return None
            count += 1
            if count == stop:
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            ah.sweep(model, TOKENS[:1], edits, metrics)
        finally:
            sys.settrace(None)
        return count

    with shapes.unchecked(), using_threads(1):
        sweep_until(None)
        before = attachments(model)
        for stop in np.random.default_rng(0).integers(1, sweep_until(None), 100).tolist():
            with pytest.raises(KeyboardInterrupt):
                sweep_until(stop)
            assert attachments(model) == before
            assert torch.is_grad_enabled()
    (other := threading.Thread(target=ah.cache_stream, args=[model, TOKENS[:1]], daemon=True)).start()
    other.join(10)
    assert not other.is_alive()  # no turn was left taken


@torch.no_grad()
def test_threads_take_turns_with_a_model(each):
    def run(length):
        return logits_of(each, TOKENS[:, :length])

    with STEER.at(1, -1).applied(each), ThreadPoolExecutor(2) as pool:
        lengths = [3, 6] * 5
        for length, logits in zip(lengths, list(pool.map(run, lengths)), strict=True):
            close(logits, run(length))


def test_states_that_are_not_finite_show_as_nan_and_fail_the_contract(each):
    spoil = ah.Apply(lambda states: states * torch.nan).at(1, torch.eye(4, 6).bool() & (torch.arange(4) == 2)[:, None])
    swept = ah.sweep(
        each, TOKENS, spoil >> PROJECT.at(2), {"touched": ah.metrics.touched(), "right": ah.metrics.accuracy(9, -1)}
    )
    assert swept.touched.isnull().values.tolist() == swept.right.isnull().values.tolist() == [False, False, True, False]
    with refused("Some states are NaN"):
        ah.check_contract(ah.cache_stream(each, TOKENS, spoil >> PROJECT.at(2)), spoil >> PROJECT.at(2))


def test_swapped_caches_are_refused(each):
    clean, once, twice = (ah.cache_stream(each, TOKENS, edit) for edit in (None, STEER, STEER >> PROJECT))
    for cache, less_edited in ((once, clean), (twice, once)):
        assert abs(ah.damage(cache, less_edited, 9, -1)).max() > 0
        with refused("look swapped"):
            ah.damage(less_edited, cache, 9, -1)
    assert not ah.damage(clean, clean, 9, -1).any()


@pytest.mark.parametrize("name", ["ngpt", "llama-plain"])
def test_an_ablated_models_cache_is_known_for_the_edited_one(name):
    clean, cache = (ah.cache_stream(each, TOKENS) for each in (shared(name), ah.ablate(shared(name), SUBSPACE)))
    with refused("look swapped"):
        ah.damage(clean, cache, 9, -1)


@pytest.mark.parametrize("name", EVERY_ADAPTER)
def test_a_cache_that_outlives_its_weights_gives_states_and_no_logits(name):
    model = build(name)
    adapter = ah.adapt(model)
    caches = [ah.cache_stream(model, TOKENS), ah.run_with_cache(model, TOKENS)[1]]
    caches += [model.run_with_cache(TOKENS)[1]] if hasattr(model, "run_with_cache") else []
    expected = ah.alignment(caches[0], SUBSPACE)
    next(each for each in adapter.head.parameters() if each.ndim == 2).data[9] += 1
    for cache in caches:
        close(ah.alignment(cache, SUBSPACE), expected)
        with refused("weights have changed"):
            ah.response(cache, 9, -1)


def test_edits_and_losses_keep_their_precision_under_autocast(each):
    subspace = direction(rank=2)
    with torch.autocast("cpu"), ah.Project(subspace).at(0).applied(each), ah.record(each) as recording:
        logits_of(each, TOKENS)
        under_autocast = ah.AntiSubspace(direction(1))(recording)
    assert subspace.alignment(recording.states(0)).max() < 1e-6
    assert under_autocast == ah.AntiSubspace(direction(1))(recording)


def test_an_apply_sees_all_the_lines_unless_it_is_told_otherwise(each, monkeypatch):
    monkeypatch.setattr("anchor_adapters.cpu.NUMBERS_IN_CACHE", 6 * 32)
    edit = ah.Apply(lambda states: states + states.mean(0)).at(1)
    close(ah.sweep(each, TOKENS, edit, LAST).logits, ah.run_with_cache(each, TOKENS, edit)[0][:, -1], 1e-4)
    with refused("say so with batch_size=1"):
        ah.sweep(each, random_tokens(17, 6), edit, LAST)


def test_gradients_reach_the_weights_through_an_edit_and_a_loss(each):
    with STEER.applied(each), ah.record(each) as recording:
        logits_of(each, TOKENS)
    learned = [weight for weight in ah.adapt(each).blocks[0].parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(ah.Anchor(direction(1))(recording, -1), learned, allow_unused=True)
    assert any(gradient is not None and gradient.any() for gradient in gradients)


def test_a_patch_of_all_but_a_replaced_word_keeps_its_positions(each):
    source, target = ah.cache_stream(each, [[10, 11, 12, 13]]), [[10, 21, 12, 13]] * 2
    expected = ah.sweep(each, target, ah.Patch(source).at(1, [0, 2, 3]), LAST).logits
    for rest in (~ah.Token(21), ~ah.Positions(torch.tensor(target) == 21)):
        close(ah.sweep(each, target, ah.Patch(source).at(1, rest), LAST, batch_size=1).logits, expected, 1e-4)
