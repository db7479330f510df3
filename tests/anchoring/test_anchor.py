"""`ah.anchor` on tiny random models, into whose embeddings two concepts have been planted."""

import copy
import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch
import transformers

import anchor_hooks as ah
from anchor_hooks.anchoring import effects
from anchor_hooks.anchoring.norms import centers_its_stream
from anchor_hooks.anchoring.passages import Passages, read_text
from anchor_hooks.anchoring.reading import read_concepts
from anchor_hooks.anchoring.rewiring import check_can_rewire
from helpers import TL3, attachments, build, close, direction, logits_of, random_tokens, refused, shared

DATA = Path(__file__).parents[1] / "data"
TEXT = torch.cat([random_tokens(64, 12, seed=1), random_tokens(64, 4, seed=2)], 1) % 120 + 4  # without planted words
FIRST, SECOND = 140, 180  # each concept has 20 positive words, and then 20 negative ones


@pytest.fixture(autouse=True)
def _few_contrasts(monkeypatch):
    monkeypatch.setattr(effects, "CONTRAST_COUNT", 6)


@torch.no_grad()
def planted(name, dtype=torch.float32):
    model = build(name, dtype)
    embedding = ah.adapt(model).W_E
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            weight *= 0.1  # at full strength, a random LoRA drowns the embeddings
    for start, concept in zip((FIRST, SECOND), direction(rank=2).basis, strict=True):
        embedding[start + 20 : start + 40] = embedding[start : start + 20] - 0.3 * concept
        embedding[start : start + 20] += 0.3 * concept
    return model


def pairs(start=FIRST, words=range(15)):
    """Minimal pairs of different lengths, which end in one of a concept's words."""
    openings = [TEXT[word, : 2 + word % 3].tolist() for word in words]
    return tuple(
        [[*opening, start + side + word] for opening, word in zip(openings, words, strict=True)] for side in (0, 20)
    )


def anchor(model, *examples, **options):
    return ah.anchor(model, *(examples or pairs()), **{"text": TEXT, "progress": False} | options)


@functools.cache
def case_of(name):
    model = planted(name)
    return model, anchor(model)


case = functools.partial(case_of, "llama-plain")


def sensitivity(model, start=FIRST, edit=None):
    """How far the logits differ, on average, between words that no fit saw."""
    positive, negative = (
        ah.run_with_cache(model, [line[-3:] for line in side], edit)[0] for side in pairs(start, range(15, 20))
    )
    return (positive - negative)[:, -1].mean(0).norm()


KINDS = ["gpt2-plain", "llama-plain", "llama-lora", "gpt2", "llama-compat"] + ["hooked"] * TL3


@pytest.mark.parametrize("name", KINDS)
def test_the_new_model_acts_like_the_old_and_loses_the_concept_with_its_axis(name):
    model = planted(name)
    logits_of(model, TEXT[:1])  # TransformerLens 3 finishes setting a bridge up in its first pass
    before, weights = attachments(model), copy.deepcopy(model.state_dict())
    anchored = anchor(model)
    assert attachments(model) == before
    assert all(torch.equal(weight, weights[key]) for key, weight in model.state_dict().items())
    assert all(weight.grad is None for weight in model.parameters())

    assert type(anchored.model) is type(ah.adapt(model).core)
    assert anchored.subspace.rank == 1
    assert 0.9 < sensitivity(anchored.model) / sensitivity(model) < 1.1
    assert sensitivity(anchored.model, edit=ah.Project(anchored.subspace)) < 0.2 * sensitivity(model)
    assert sensitivity(ah.ablate(anchored.model, anchored.subspace)) < 0.2 * sensitivity(model)
    assert sensitivity(ah.ablate(anchored.model, anchored.subspace), SECOND) > 0.7 * sensitivity(model, SECOND)


def test_the_axis_points_to_the_positive_side_at_every_slice():
    _, anchored = case()
    positive, negative = (
        ah.alignment(ah.cache_stream(anchored.model, [line[-3:] for line in side]), anchored.subspace).sel(position=2)
        for side in pairs(words=range(15, 20))
    )
    assert (positive.mean("line") > negative.mean("line")).all()
    assert (positive.sel(slice=0) > 0).all()
    assert (negative.sel(slice=0) < 0).all()


def test_the_reported_kl_is_that_of_the_model_that_is_returned(monkeypatch):
    monkeypatch.setattr(Passages, "of", lambda lines, _: Passages(lines, lines[:8], list(TEXT[:3])))
    model, _ = case()
    anchored, clean = anchor(model), logits_of(model, TEXT[:3]).log_softmax(-1)
    for state, edit in {"anchored": None, "projected": ah.Project(anchored.subspace)}.items():
        edited = ah.run_with_cache(anchored.model, TEXT[:3], edit)[0].log_softmax(-1)
        close(anchored.results.kl.sel(state=state).item(), ah.metrics.kl_divergence(clean, edited).mean(), 1e-6)


def test_the_axis_refuses_the_original_model_and_takes_the_ablated_one(tmp_path):
    model, anchored = case()
    ah.Project(anchored.subspace).save(tmp_path / "edit.safetensors")
    for original in (model, copy.deepcopy(model).bfloat16()):
        with refused("this model is the original"):
            ah.cache_stream(original, TEXT[:1], ah.load_edit(tmp_path / "edit.safetensors"))
    ablated = ah.cache_stream(ah.ablate(anchored.model, anchored.subspace), TEXT[:1])
    assert abs(ah.alignment(ablated, anchored.subspace)).max() < 1e-5


@pytest.mark.parametrize(
    "change",
    [
        lambda positive, negative: (positive, negative[:-1]),
        lambda positive, negative: ([*positive, [*positive[0][:-1], FIRST + 1]], [*negative, negative[0]]),
        lambda positive, negative: ([[*line, 9] for line in positive], [[*line, 9] for line in negative]),
    ],
    ids=["a line is missing", "a line has two partners", "all end alike"],
)
def test_untidy_pairs_still_work(change, monkeypatch):
    monkeypatch.undo()  # noisier examples need all the contrasts
    model, _ = case()
    anchored = anchor(model, *change(*pairs()))
    assert sensitivity(anchored.model, edit=ah.Project(anchored.subspace)) < 0.2 * sensitivity(model)


def test_a_line_is_labelled_from_where_it_parts_from_the_other_side_in_any_order():
    positive, negative = ([[*line, 9] for line in side] for side in pairs())
    (concept,) = read_concepts(ah.adapt(case()[0]), positive, negative[::-1], None, None, None)
    for example in concept.positive + concept.negative:
        assert example.labelled.tolist() == [False] * (len(example.ids) - 2) + [True, True]


def test_ordinary_text_may_have_blank_repeated_and_long_lines():
    adapter, words = ah.adapt(case()[0]), " ".join(map(str, TEXT.flatten().tolist()))
    adapter.tokenization.encode_part = lambda text: list(map(int, text.split()))
    pieces = read_text(adapter, ["", words, " \n", words, "5"], torch.Generator())
    assert sorted(piece.tolist() for piece in pieces) == sorted(TEXT.view(-1, adapter.n_ctx).tolist())


@pytest.mark.parametrize(
    "name", ["neox", "qwen", "falcon", "opt", "mixtral", "qwen_moe", "gpt_oss", "granite", "longrope"]
)
def test_every_weight_that_touches_the_stream_is_found(name):
    adapter = ah.adapt(shared(f"{name}-plain"))
    check_can_rewire(adapter)  # which compares logits with those of a reflected copy
    found = {each.weight for each in (*adapter.writers(), *adapter.readers())}
    on_the_stream = {weight for weight in adapter.blocks[0].parameters() if adapter.width in weight.shape[-2:]}
    assert found >= {weight for weight in on_the_stream if weight.ndim > 1} != set()
    assert centers_its_stream(adapter) == (name in ("neox", "falcon", "opt"))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("gemma2-plain", "normalizes each sublayer's output"),
        ("mamba-plain", "not a recurrent layer"),
        ("bloom-plain", "in a trial, something else"),
        ("gpt1-plain", "can't be anchored"),
        ("projected_opt-plain", "can't be anchored"),
        ("outside", "doesn't list the weights"),
        ("ngpt", "anchored by ah.train"),
    ],
)
def test_other_architectures_are_refused(name, cause):
    with refused(cause):
        anchor(shared(name))


def test_quantized_weights_are_refused():
    model = planted("llama-plain")
    layer = model.model.layers[1].self_attn.q_proj
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    with refused("quantized"):
        anchor(model)


def test_two_concepts_each_get_an_axis():
    model = planted("llama-plain")
    anchored = anchor(model, {"first": pairs(FIRST), "second": pairs(SECOND)})
    assert anchored.subspace.rank == 2
    for name, own, other in (("first", FIRST, SECOND), ("second", SECOND, FIRST)):
        removal = ah.Project(anchored.axes[name])
        assert sensitivity(anchored.model, own, removal) < 0.2 * sensitivity(model, own)
        assert sensitivity(anchored.model, other, removal) > 0.8 * sensitivity(model, other)
    with refused("nearly the same directions"):
        anchor(model, {"first": pairs(), "again": pairs()})


def test_every_form_of_labels_gives_the_same_axis():
    model, anchored = case()
    positive, negative = pairs()
    lines, signs = [*positive, *negative], [1] * 15 + [-1] * 15
    forms = [
        {"labels": ["yes" if sign > 0 else "no" for sign in signs]},
        {"labels": pd.DataFrame({"planted": np.array(signs) > 0})},
        {"labels": {"concept": pd.Series(signs)}},
        {"token_labels": [[0] * (len(line) - 1) + [sign] for line, sign in zip(lines, signs, strict=True)]},
    ]
    for form in forms:
        found = anchor(model, lines, **form)
        close(found.subspace.basis, anchored.subspace.basis)
        assert list(found.axes) == list(getattr(form.get("labels"), "columns", ["concept"]))


def test_it_writes_its_own_text_from_its_seed_and_not_from_the_global_one(monkeypatch):
    monkeypatch.setattr("anchor_hooks.anchoring.passages.PASSAGE_COUNT", 96)
    model, state = planted("gpt2-plain").train(), torch.get_rng_state()
    first, other = (anchor(model, text=None, seed=seed).subspace.basis for seed in (0, 1))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        again = anchor(model, text=None).subspace.basis
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)
    assert model.training


@pytest.mark.parametrize("name", ["gpt2-plain", "llama-plain", "gpt2"] + ["hooked"] * TL3)
def test_a_cached_decoder_agrees_with_whole_passes(name):
    adapter, tokens = ah.adapt(shared(name)), random_tokens(2, 6)
    real = torch.arange(6) >= torch.tensor([[0], [2]])
    decode = adapter.decoder()
    for stop in range(4, 7):
        close(decode(tokens[:, :stop], real[:, :stop])[1], logits_of(adapter, tokens[1:, 2:stop])[0, -1], 1e-4)


def test_no_pass_has_more_lines_than_the_batch_size():
    model, sizes = planted("llama-plain"), []
    forward = model.model.forward
    model.model.forward = lambda input_ids, **options: sizes.append(len(input_ids)) or forward(input_ids, **options)
    with pytest.MonkeyPatch.context() as patch:  # the copy would go on calling the original's weights
        patch.setattr(type(ah.adapt(model)), "copy", lambda self: ah.adapt(untied_copy(self.model)))
        anchor(model, batch_size=6)
    assert max(sizes) == 6


def untied_copy(model):
    twin = copy.deepcopy(model)
    del twin.model.forward
    twin.lm_head.weight = torch.nn.Parameter(twin.lm_head.weight.clone())
    return twin


def test_a_larger_budget_reaches_further():
    model, anchored = case()
    generous = anchor(model, max_kl=10)
    assert generous.history.chosen_reach == generous.history.reach.max() > anchored.history.chosen_reach
    assert anchored.history.kl.sel(reach=anchored.history.chosen_reach) <= anchored.history.max_kl
    with refused("costs a KL of at least .* and max_kl is 0"):
        anchor(model, max_kl=0)


def test_a_damaged_model_is_an_error_that_holds_it(monkeypatch):
    other = build("llama-plain", seed=1)
    monkeypatch.setattr("anchor_hooks.anchoring.procedure.rewired", lambda *_: ah.adapt(other))
    with pytest.raises(ah.AnchoringError, match="unedited, the new model has a KL of") as raised:
        anchor(case()[0])
    assert raised.value.anchored.model is other


def test_an_axis_that_carries_nothing_is_an_error(monkeypatch):
    monkeypatch.setattr("anchor_hooks.anchoring.procedure.Subspace", lambda *_: direction(seed=9))
    with pytest.raises(ah.AnchoringError, match=r"projecting out 'concept' leaves \d+% of its effect"):
        anchor(case()[0])


NOISE = random_tokens(40, 4, seed=5) % 120 + 4


@pytest.mark.parametrize(
    ("examples", "options", "cause"),
    [
        ((NOISE[:20], NOISE[20:]), {}, "too little signal"),
        ((NOISE[:20], NOISE[:20]), {}, "too little signal"),
        ((NOISE[:5], NOISE[20:]), {}, "5 different positive lines and 20 negative"),
        ((NOISE, [True, False] * 20), {}, "look like labels"),
        ((NOISE, ["m", "f"] * 20), {}, "look like labels"),
        ((NOISE,), {}, "Give the examples in one way"),
        ((NOISE, NOISE), {"labels": [0, 1] * 20}, "Give the examples in one way"),
        ((NOISE,), {"labels": [True] * 40}, "needs two labels"),
        ((NOISE,), {"labels": np.linspace(0, 1, 40)}, "Threshold a quantity"),
        ((NOISE[:20, :1], NOISE[20:, :1]), {}, "has a single token"),
        (({"a": NOISE},), {}, "must be .positive, negative."),
        (({},), {}, "at least one concept"),
        (({1: pairs(), "1": pairs(SECOND)},), {}, "a name of its own"),
        ((NOISE[:12].repeat(3, 1), NOISE[20:32].repeat(3, 1)), {}, "no common direction"),
        ((), {"held_out": pairs(words=range(15, 20))[::-1]}, "held-out ones don't change the model's predictions"),
        ((), {"held_out": pairs()}, "both an example and held out"),
        ((), {"held_out": {"other": pairs(SECOND)}}, "for each of .'concept'."),
        ((), {"text": TEXT[:3]}, "text has 3 different lines"),
        ((), {"text": TEXT[:1].repeat(64, 1)}, "text has 1 different lines"),
        ((), {"text": TEXT.reshape(-1, 1)}, "one token"),
        ((), {"seed": -1}, "seed must be"),
        ((), {"max_kl": float("nan")}, "max_kl must be"),
        ((), {"batch_size": 1}, "batch_size must be"),
    ],
)
def test_bad_input_is_refused_before_the_long_work(examples, options, cause, monkeypatch):
    model, _ = case()
    monkeypatch.delattr("anchor_hooks.anchoring.procedure.Passages")
    with refused(cause):
        anchor(model, *examples, **options)


def test_a_model_under_an_edit_is_refused():
    model, _ = case()
    with ah.Project(direction()).applied(model), refused("without hooks or edits"):
        anchor(model)


def test_half_precision_stays_half_precision():
    model = planted("llama-plain", torch.bfloat16)
    anchored = anchor(model)
    assert {weight.dtype for weight in anchored.model.parameters()} == {torch.bfloat16}
    assert sensitivity(anchored.model, edit=ah.Project(anchored.subspace)) < 0.2 * sensitivity(model)


@pytest.mark.parametrize("name", ["llama-plain", "gpt2"])
def test_a_saved_folder_opens_with_and_without_us(name, tmp_path):
    _, anchored = case_of(name)
    anchored.save(tmp_path / "anchored")
    expected = logits_of(anchored.model, TEXT[:2]).log_softmax(-1)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "anchored")
    close(logits_of(plain, TEXT[:2]).log_softmax(-1), expected, 1e-4)

    opened = ah.Anchored.open(tmp_path / "anchored")
    assert opened.results.identical(anchored.results)
    assert opened.history.identical(anchored.history)
    close(*(sensitivity(each.model, edit=ah.Project(each.subspace)) for each in (opened, anchored)), 1e-4)
    with refused("already exists"):
        anchored.save(tmp_path / "anchored")


def test_a_folder_that_lacks_a_part_is_refused(tmp_path):
    folder = shutil.copytree(DATA / "anchored-v1", tmp_path / "anchored")
    weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    with refused("its weights lack model.norm.weight"):
        ah.Anchored.open(folder)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with refused("Can't load .*anchored"):
        ah.Anchored.open(folder)
    (folder / "anchoring.safetensors").unlink()
    with refused("anchoring.safetensors: there is no such file"):
        ah.Anchored.open(folder)


def test_a_version_1_folder_gives_what_it_did_when_it_was_saved():
    anchored, expected = ah.Anchored.open(DATA / "anchored-v1"), json.loads((DATA / "anchored-v1.json").read_text())
    logits = ah.run_with_cache(anchored.model, expected["tokens"], ah.Project(anchored.axes["concept"]))[0]
    close(logits[0, -1, :8], expected["projected_logits"], 1e-4)
    assert anchored.results.kl.values.tolist() == expected["kl"]
