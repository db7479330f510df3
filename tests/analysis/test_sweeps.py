import gc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anchor_hooks as ah
from anchor_hooks.analysis.metrics import kl_divergence
from helpers import LAYERS, build, close, direction, randn, random_tokens, refused, shared, tiny_ngpt, using_threads

TOKENS, SUBSPACE = random_tokens(12, 5), direction()
PROJECT = ah.Project(SUBSPACE)
LAST = {"response": ah.metrics.response(9, -1)}

operators = st.sampled_from(
    [
        PROJECT,
        ah.Project(direction(1, rank=3), 0.5),
        ah.Lobe(SUBSPACE, 0.05),
        ah.Repel(SUBSPACE, 0.05, 0.0, smooth=True),
        ah.Steer(SUBSPACE, 0.5),
        ah.Apply(lambda states: states + states[:, :1]),
    ]
)
positions = st.sampled_from([None, 0, -1, slice(1, None), ah.Token(5), [0, -2], random_tokens(24, 1) % 2 == 0])
placed = st.builds(
    lambda op, *place: op.at(*place), operators, st.none() | st.sets(st.integers(0, LAYERS), min_size=1), positions
)
# Three distinct tokens, so that lines share prefixes of every length.
lines = st.lists(st.lists(st.integers(4, 6), min_size=2, max_size=5), min_size=24, max_size=24)


@settings(max_examples=60)
@given(lines, placed, placed, st.sampled_from([None, 1, 7, 12]), st.sampled_from(["ngpt", "ngpt", "gpt2"]))
def test_a_sweep_equals_plain_hooks(lines, first, second, batch_size, name):
    model, edit = shared(name), first >> second
    metrics = {"write": ah.metrics.writes(), "moved": ah.metrics.displacement(None)}
    swept = ah.sweep(model, lines, edit, metrics, batch_size=batch_size)
    early = ah.sweep(model, lines, edit, {"logits": ah.Metric(lambda t: t.logits(1), reads=1)}, batch_size=batch_size)
    (logits, cache), (_, clean) = ah.run_with_cache(model, lines, edit), ah.run_with_cache(model, lines)
    close(swept.write, ah.writes(cache))
    close(swept.moved, ah.displacement(cache, clean, None))
    close(early.logits, logits[:, 1], 1e-4)
    close(ah.writes(ah.cache_stream(model, lines, edit, batch_size=batch_size)), ah.writes(cache))


@pytest.mark.parametrize("index", range(LAYERS + 1))
def test_the_ready_made_metrics_match_the_logits(any_model, index):
    mask = (torch.arange(5) < 2 + torch.arange(12)[:, None] % 4).long()
    edit, last, rows = PROJECT.at(index, slice(1, None)), mask.sum(1) - 1, torch.arange(12)
    metrics = {
        "kl": ah.metrics.kl(),
        "last_kl": ah.metrics.kl(-1),
        "loss": ah.metrics.loss(),
        "gap": ah.metrics.logit_diff(7, TOKENS[:, 0], -1),
        "touched": ah.metrics.touched(),
    }
    swept = ah.sweep(any_model, TOKENS, edit, metrics, attention_mask=mask, batch_size=5)
    p, q = (ah.run_with_cache(any_model, TOKENS, e, attention_mask=mask)[0].log_softmax(-1) for e in (None, edit))
    kl, surprise = (p.exp() * (p - q)).sum(-1), -q[:, :-1].gather(2, TOKENS[:, 1:, None])[..., 0]
    close(swept.kl, (kl * mask).sum(1) / mask.sum(1))
    close(swept.last_kl, kl[rows, last])
    close(swept.loss, (surprise * mask[:, 1:]).sum(1) / last)
    close(swept.gap, q[rows, last, 7] - q[rows, last, TOKENS[:, 0]])
    close(swept.touched, last / (last + 1))


def test_kl_is_zero_against_itself_despite_minus_infinity():
    p = torch.tensor([0.0, -torch.inf, 1.0]).log_softmax(0)
    assert kl_divergence(p, p) == 0
    assert kl_divergence(randn(3).log_softmax(0), p) == torch.inf


def test_models_of_any_depth_edits_and_grids_become_dimensions():
    models = {"deep": tiny_ngpt(n_layer=2), "deeper": tiny_ngpt()}
    edits = {"clean": None, "made": lambda model: PROJECT, "ablated": lambda model: ah.ablate(model, SUBSPACE)}
    alignment = ah.sweep(models, TOKENS, edits, {"alignment": ah.metrics.alignment(SUBSPACE)}).alignment
    assert alignment.dims == ("model", "edit", "slice", "line", "position")
    assert alignment.sel(model="deep", slice=3).isnull().all()
    assert (abs(alignment).max(["model", "slice", "line", "position"]) < 1e-5).values.tolist() == [False, True, True]
    grid = ah.Grid(lambda depth, strength: ah.Project(SUBSPACE, strength).at(depth), depth=range(2), strength=[0.5, 1])
    swept = ah.sweep(models["deep"], TOKENS, grid, LAST).response
    close(swept.sel(depth=1, strength=0.5), ah.sweep(models["deep"], TOKENS, grid.edits[2], LAST).response)


def test_equal_names_in_a_list_lose_nothing(ngpt):
    assert ah.sweep([ngpt, ngpt], TOKENS, [PROJECT, ah.Project(direction(1))], LAST).response.shape == (2, 2, 12)


def test_labels_that_are_not_scalars_become_text(ngpt):
    grid = ah.Grid(lambda slices: PROJECT.at(slices), slices=[[0, 1], [2]])
    assert ah.sweep({("a", 1): ngpt}, TOKENS, grid, LAST).sel(model="('a', 1)").slices.values.tolist() == [
        "[0, 1]",
        "[2]",
    ]


def test_batches_on_two_threads_equal_one_and_the_thread_count_is_restored(ngpt):
    tokens, threads, results = random_tokens(400, 4) % 5, torch.get_num_threads(), []
    edits = [PROJECT, PROJECT.at(positions=random_tokens(400, 4) % 2 == 0), lambda model: ah.ablate(model, SUBSPACE)]
    for count in (2, 1):
        torch.set_num_threads(count)
        results.append(ah.sweep(ngpt, tokens, edits, {"moved": ah.metrics.displacement()}, batch_size=20).moved)
        assert torch.get_num_threads() == count
    torch.set_num_threads(threads)
    close(*results)


def test_a_grid_may_name_an_axis_position_and_take_tensors(ngpt):
    grid = ah.Grid(
        lambda position, s: ah.Project(SUBSPACE, s).at(0, position), position=[2, 0], s=torch.tensor([0.5, 1])
    )
    coords = ah.sweep(ngpt, TOKENS, grid, LAST).drop_vars("line").coords
    assert {name: each.values.tolist() for name, each in coords.items()} == {"position": [2, 0], "s": [0.5, 1]}


def test_dropout_is_off_during_a_sweep():
    model = build("gpt2").train()
    model.blocks[0].eval()
    modes = [module.training for module in model.original_model.modules()]
    assert ah.sweep(model, TOKENS, ah.Project(SUBSPACE, 0), {"kl": ah.metrics.kl()}).kl.max() == 0
    assert model.training
    assert [module.training for module in model.original_model.modules()] == modes


@pytest.mark.parametrize("name", ["ngpt", "gpt2"])
def test_a_trace_that_is_kept_still_gives_its_clean_pass(name):
    model, kept = build(name).train(), []
    ah.sweep(model, TOKENS, PROJECT, {"none": lambda trace: kept.append(trace) or np.zeros(12)})
    close(kept[0].clean.states(1), ah.cache_stream(model, TOKENS)["resid_post", 0])


def test_one_sweep_can_read_several_inputs(model):
    inputs = {"prompt": TOKENS, "text": random_tokens(3, 9)}
    swept = ah.sweep(model, inputs, [PROJECT], {"prompt": LAST, "text": {"write": ah.metrics.writes()}})
    assert dict(swept.sizes) == {"edit": 1, "prompt": 12, "slice": 4, "text": 3, "text_position": 9}


def test_a_patch_follows_its_lines_across_batches(model):
    logits, cache = ah.run_with_cache(model, TOKENS.flip(0))
    swept = ah.sweep(model, TOKENS, ah.Patch(cache).at(1), {"logits": lambda t: t.logits(2)}, batch_size=5)
    close(swept.logits, logits[:, 2], 1e-4)


def test_an_enclosing_edit_counts_in_a_sweep(model):
    outer = ah.Steer(direction(1), 1.0).at([0, 2], -1)
    with outer.applied(model):
        swept = ah.sweep(model, TOKENS, PROJECT.at(2), LAST | {"write": ah.metrics.writes()})
    _, cache = ah.run_with_cache(model, TOKENS, outer >> PROJECT.at(2))
    close(swept.write, ah.writes(cache))
    close(swept.response, ah.response(cache, 9, -1))


def test_the_clean_pass_runs_only_for_a_metric_that_reads_it():
    model, calls = build("gpt2"), []
    with model.blocks[1].mlp.original_component.register_forward_hook(lambda *_: calls.append(1)):
        counts = []
        for run in (
            lambda: ah.cache_stream(model, TOKENS, PROJECT.at(1)),
            lambda: ah.sweep(model, TOKENS, PROJECT, LAST),
            lambda: ah.sweep(model, TOKENS, PROJECT, {"kl": ah.metrics.kl()}),
        ):
            run()
            counts.append(len(calls))
    assert counts == [1, 2, 4]


@pytest.mark.parametrize("threads", [1, 2])
def test_no_graph_or_earlier_batch_is_kept(model, threads):
    """Each thread has one batch in hand, with its edited and its clean trace."""

    def live_traces(trace):
        assert not (trace.states(-1) - trace.clean.states(-1)).requires_grad
        return np.full(2, sum(type(each) is ah.Trace for each in gc.get_objects(generation=None)))

    gc.collect()
    with using_threads(threads):
        assert 2 <= ah.sweep(model, TOKENS, PROJECT, {"live": live_traces}, batch_size=2).live.max() <= 2 * threads


@pytest.mark.parametrize(
    ("edits", "metrics", "message"),
    [
        ({}, LAST, "edits is empty"),
        (PROJECT, {}, "metrics must be a dict"),
        (PROJECT, {"kl": ah.metrics.kl}, r"as ah.metrics.kl\(\) gives"),
        (PROJECT, {"mean": lambda trace: trace.logits(0).mean()}, "batch of 12 lines"),
        ([PROJECT], {"edit": ah.metrics.kl()}, "names two things"),
        (PROJECT, {"early": ah.Metric(lambda trace: trace.logits(0), reads=3)}, "`reads` names another"),
        (
            [PROJECT.at(positions=torch.eye(12, 5).bool()), PROJECT],
            {"early": ah.Metric(lambda trace: trace.logits(2), reads=3)},
            "`reads` names another",
        ),
        (PROJECT.at(positions=5), LAST, "past the end"),
    ],
)
def test_bad_arguments_are_named(ngpt, edits, metrics, message):
    with refused(message):
        ah.sweep(ngpt, TOKENS.index_fill(1, torch.tensor(0), 5), edits, metrics)
