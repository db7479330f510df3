"""Models that break an assumption which holds for GPT-2 and Llama."""

import copy

import numpy as np
import pytest
import torch
import transformers

import anchor_hooks as ah
from helpers import LAYERS, TL3, close, direction, greedy, logits_of, moved, random_tokens, refused, shared

pytestmark = pytest.mark.skipif(TL3, reason="TransformerLens 3 bridges only some of these")
TOKENS, PROJECT = random_tokens(2, 6), ah.Project(direction())


@pytest.mark.parametrize(
    "name", ["bidirectional", "longrope", "shared_kv", "gpt1", "projected_opt", "mamba", "mixtral", "bloom", "gemma2"]
)
@pytest.mark.parametrize("kind", ["", "-plain"])
@torch.no_grad()
def test_a_sweep_that_reads_an_early_token_equals_the_whole_pass(name, kind):
    model, edits = shared(name + kind), [PROJECT.at(index) for index in range(LAYERS + 1)]
    swept = ah.sweep(model, TOKENS, edits, {"logits": ah.Metric(lambda trace: trace.logits(2), reads=2)})
    for edit, logits in zip(edits, swept.logits.values, strict=True):
        with edit.applied(model):
            close(logits, logits_of(model, TOKENS)[:, 2], 1e-4)


@pytest.mark.parametrize(("positions", "expected"), [(0, [0]), ("prompt", [0, 1, 2, 3]), ("generated", [3, 4, 5])])
def test_positions_go_on_under_a_recurrent_state(positions, expected):
    model, mask = shared("mamba"), torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    with PROJECT.at(1, positions).applied(model), ah.record(model) as recording:
        greedy(model, TOKENS, 3, attention_mask=mask)
    assert np.flatnonzero(moved(recording.cache)[1, 0]).tolist() == expected


@torch.no_grad()
def test_positions_follow_only_a_recurrent_state_that_was_filled_in_their_sight():
    model = shared("mamba")
    with PROJECT.at(1, 6).applied(model), ah.record(model) as recording:
        state = model.original_model(TOKENS, use_cache=True).cache_params
        branch = copy.deepcopy(state)
        model.original_model(TOKENS[:, :1], cache_params=state, use_cache=True)
        assert np.flatnonzero(moved(recording.cache)[1, 0]).tolist() == [6]
        with refused("recurrent state"):
            model.original_model(TOKENS[:, :1], cache_params=branch, use_cache=True)


def test_positions_are_refused_where_a_pass_drops_tokens_partway():
    pytest.importorskip("transformers", "5.23", "earlier ones may keep every token")
    model = shared("shared_kv")
    with refused("slice 3 sees only some"), PROJECT.at(3, 0).applied(model):
        model.original_model.generate(TOKENS, max_new_tokens=2, do_sample=False)


@pytest.mark.parametrize(
    ("name", "message"), [("gpt1", "still has an alignment"), ("projected_opt", "embedding is projected")]
)
@pytest.mark.parametrize("ablation", [ah.ablate, ah.ablation_hooks])
def test_an_ablation_that_would_leave_the_subspace_in_is_refused(ablation, name, message):
    with refused(message):
        ablation(shared(name), direction())


def test_a_model_without_a_final_norm_exports(tmp_path):
    ah.export(shared("gpt1"), tmp_path)
    close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, shared("gpt1")(TOKENS), 1e-4)
