import numpy as np
import pytest
import torch
import xarray as xr

import anchor_hooks as ah
from anchor_adapters import cpu
from helpers import LAYERS, WIDTH, close, direction, greedy, random_tokens, refused, tiny_ngpt

TOKENS, SUBSPACE = random_tokens(5, 6), direction()
ANSWERS, EDIT = TOKENS[:, 0], ah.Project(SUBSPACE)


def test_the_analyses_match_their_definitions_with_a_plain_clean_cache(any_model):
    clean_logits, clean = any_model.run_with_cache(TOKENS)
    logits, cache = ah.run_with_cache(any_model, TOKENS, EDIT)
    final, edited = (each["resid_post", LAYERS - 1].double() for each in (clean, cache))
    alignment, writes = ah.alignment(clean, SUBSPACE), ah.writes(cache)
    assert alignment.dims == writes.dims == ("slice", "line", "position")
    close(alignment[-1], torch.cosine_similarity(final, SUBSPACE.basis[0], dim=-1))
    close(writes, np.arcsin(abs(ah.alignment(cache, SUBSPACE, arriving=True))))
    displacement = torch.cosine_similarity(final, edited, dim=-1).acos()
    close(ah.displacement(cache, clean), displacement)
    close(ah.amplification(cache, clean, 3), displacement[:, 3].numpy() / writes.values[..., :4].sum((0, 2)))
    before, after = (each[:, 3].softmax(-1)[range(5), ANSWERS] for each in (clean_logits, logits))
    close(ah.response(cache, ANSWERS, 3), after)
    close(ah.damage(cache, clean, ANSWERS, 3), before - after)
    close(ah.accuracy(cache, logits[:, 3].argmax(-1) + torch.eye(5)[0].long(), 3), [0, 1, 1, 1, 1])


def test_a_large_cache_is_read_in_parts_with_the_same_results(model, monkeypatch):
    mask = torch.arange(6) < torch.tensor([[3], [2], [6], [4], [5]])
    edit = EDIT.at([0, 2], random_tokens(5, 6, seed=1) % 2 == 0)
    cache, clean = (ah.run_with_cache(model, TOKENS, each, attention_mask=mask)[1] for each in (edit, None))

    def results():
        return [
            ah.alignment(cache, SUBSPACE, arriving=True),
            ah.writes(cache),
            ah.displacement(cache, clean, None),
            ah.amplification(cache, clean, -1),
            ah.damage(cache, clean, ANSWERS, -1),
            ah.check_contract(cache, edit),
            ah.write_bound(clean, edit >> ah.Patch(cache).at(1)),
            ah.write_bound(clean, edit, 0.5),
            ah.write_bound(clean, ah.Apply(lambda states: states.flip(0))),
        ]

    whole = results()
    monkeypatch.setattr(cpu, "NUMBERS_IN_CACHE", 2 * 6 * WIDTH)
    for found, expected in zip(results(), whole, strict=True):
        xr.testing.assert_allclose(found, expected, atol=1e-6)
    with refused("past the end of line 3"):
        ah.response(ah.cache_stream(model, [[5, 6]] * 3 + [[5], [5] * 6]), 5, 1)


def test_the_answer_is_read_at_the_equals_sign_and_positions_carry_roles(anchored):
    lines = ah.colors.probe_lines()[::200]
    _, cache = anchored.run_with_cache(lines.tokens)
    assert ah.accuracy(cache, [ah.colors.NAMES[each] for each in lines.answer]).mean() > 0.95
    assert ah.writes(cache).role.values.tolist() == ["op1", "+", "op2", "=", "ans", "newline"]


def test_the_bound_is_an_order_statistic_and_exact_at_the_first_edited_slice(model):
    tokens, lines = random_tokens(40, 4), np.arange(40) % 2 == 0
    clean = ah.cache_stream(model, tokens)
    bound = ah.write_bound(clean, EDIT.at([1, 2]), 0.9, lines=lines)
    close(bound[1:3], np.sort(np.arcsin(abs(ah.alignment(clean, SUBSPACE).values[1:3, lines])), 1)[:, -2])
    close(bound[:2], ah.order_statistic(ah.writes(ah.cache_stream(model, tokens, EDIT.at([1, 2])))[:2, lines], 0.9))


def test_the_99th_percentile_of_1689_is_the_17th_largest():
    assert ah.order_statistic(xr.DataArray([*range(1, 1690), np.nan], dims="line")) == 1689 - 16


def test_short_lines_end_in_nan(model):
    _, cache = ah.run_with_cache(model, [[5, 6], [5, 6, 7]], EDIT)
    assert ah.writes(cache).isnull().any("slice").values.tolist() == [[False, False, True], [False] * 3]
    assert ah.order_statistic(ah.writes(cache)).notnull().all()
    with refused("clean cache"):
        ah.write_bound(cache, EDIT)


def test_parts_of_a_cache_keep_their_meaning(ngpt):
    _, cache = ah.run_with_cache(ngpt, [[5, 6], [5, 6, 7]], EDIT)
    close(ah.writes(cache.apply_slice_to_batch_dim(0)), ah.writes(cache)[:, :1, :2])
    _, partial = ngpt.run_with_cache([5, 6], names_filter="blocks.1.hook_resid_post", remove_batch_dim=True)
    assert ah.alignment(partial, SUBSPACE)["slice"].values.tolist() == [2]
    with refused("lacks slice 3"):
        ah.response(partial, 5, -1)
    with refused("only some positions"):
        ah.alignment(ngpt.run_with_cache(TOKENS, pos_slice=-1)[1], SUBSPACE)


def test_a_filtered_cache_still_has_every_write(model):
    full, clean = (ah.cache_stream(model, TOKENS, edit) for edit in (EDIT, None))
    _, filtered = ah.run_with_cache(model, TOKENS, EDIT, names_filter="blocks.2.hook_resid_post")
    close(ah.amplification(filtered, clean), ah.amplification(full, clean))
    assert len(full.accumulated_resid()) == LAYERS + 1


def test_the_contract_holds_for_its_own_edit_and_no_other(any_model):
    edit = ah.Project(direction(rank=3), 0.6).at([0, 2], [1, -1])
    _, cache = ah.run_with_cache(any_model, TOKENS, edit)
    assert ah.check_contract(cache, edit).max() < 1e-6
    with refused("'skipped'"):
        ah.check_contract(cache, edit.at(slices=0))
    with refused("'closed_form'"):
        ah.check_contract(cache, edit.at(slices=[0, 1, 2]))
    with refused("'carried'"):
        ah.check_contract(cache, edit, ablated=SUBSPACE)


@pytest.mark.parametrize("other", [random_tokens(5, 6, seed=1), TOKENS[:4], TOKENS[:, :5]])
def test_caches_of_different_inputs_are_refused(model, other):
    with refused("different inputs"):
        ah.displacement(ah.run_with_cache(model, TOKENS, EDIT)[1], model.run_with_cache(other)[1])


def test_bad_arguments_are_named(ngpt):
    result = ngpt.run_with_cache(TOKENS)
    for call, message in [
        (lambda: ah.writes(result), r"returns \(logits, cache\)"),
        (lambda: ah.alignment(result[1], ah.Subspace.axis(0, 5)), "width 5"),
        (lambda: ah.response(result[1], ANSWERS[:2]), "there are 5 lines"),
        (lambda: ah.response(result[1], ANSWERS, [0, 1]), "one token in each line"),
        (lambda: ah.write_bound(result[1], EDIT, lines=np.zeros(5, bool)), "selects no line"),
        (lambda: ah.displacement(result[1], tiny_ngpt(n_embd=8).run_with_cache(TOKENS)[1]), "different widths"),
        (lambda: ah.write_bound(result[1], EDIT, lines=[0, 1, 1, 0, 1]), "make it boolean"),
        (lambda: ah.order_statistic(np.arange(5.0)), "with a line dimension"),
        (lambda: ah.Anchor(SUBSPACE)(result[1]), "ah.record"),
        (lambda: ah.score("either-t100"), "ah.load"),
        (lambda: ah.load("lam0", dtype="float16"), "such as torch.float16"),
        (lambda: ah.run_with_cache(ngpt, TOKENS[:0]), "empty"),
        (lambda: ah.run_with_cache(ngpt, TOKENS, SUBSPACE), "Expected an edit"),
        (lambda: ah.run_with_cache(torch.nn.Linear(1, 1), TOKENS), "Expected a TransformerLens model"),
    ]:
        with refused(message):
            call()


def test_the_contract_and_the_bound_read_every_step_of_a_recorded_generation(model):
    edit = EDIT.at(1, [0, "generated"])
    with ah.record(model) as clean:
        greedy(model, TOKENS, 3)
    with edit.applied(model), ah.record(model) as edited:
        greedy(model, TOKENS, 3)
    assert ah.check_contract(edited.cache, edit).max() < 1e-6
    assert np.flatnonzero(ah.write_bound(clean.cache, edit)[1]).tolist() == [0, 5, 6, 7]
