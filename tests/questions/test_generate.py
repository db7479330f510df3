import copy

import numpy as np
import pytest
import scipy.stats
import torch

import anchor_hooks as ah
from helpers import VOCAB, attachments, close, direction, logits_of, random_tokens, refused, shared

PROMPTS = [[5, 9, 12, 40, 7], [8, 31, 6], [17, 4, 90, 22]]
EDITS = {
    "clean": None,
    "everywhere": ah.Steer(direction(), 2.0).at(2),
    "generated": ah.Steer(direction(1), 3.0).at(1, "generated"),
    "last of the prompt": ah.Steer(direction(2), 6.0).at(2, -1),
    "by line": ah.Steer(direction(3), [0.0, 4.0, -4.0]).at(1),
    "gated": ah.Steer(direction(4), 3.0).at(2).when(direction(5), above=0),
}


def generate(*arguments, **options):
    return ah.generate(*arguments, **{"max_new_tokens": 5, "progress": False} | options)


def one_at_a_time(model, edit, line):
    """Greedy decoding of one unpadded line, whole at each step, with the positions spelled out."""
    adapter, ids, length = ah.adapt(model), list(PROMPTS[line]), len(PROMPTS[line])
    edit = {
        "generated": EDITS["generated"].at(positions=slice(length - 1, None)),
        "last of the prompt": EDITS["last of the prompt"].at(positions=length - 1),
        "by line": ah.Steer(direction(3), [0.0, 4.0, -4.0][line]).at(1),
    }.get(edit, EDITS[edit])
    while len(ids) < length + 5 and not (len(ids) > length and ids[-1] in adapter.end_tokens):
        tokens = torch.tensor([ids])
        ids.append(int(ah.run_with_cache(model, tokens, edit, attention_mask=tokens > -1)[0][0, -1].argmax()))
    return adapter.tokenization.decode_reply(ids[length:])


@pytest.mark.parametrize("batch_size", [None, 4])
def test_stacked_edits_write_what_each_does_alone(each, batch_size):
    before = attachments(each)
    found = generate(each, PROMPTS, EDITS, batch_size=batch_size).text
    assert attachments(each) == before
    assert found.values.tolist() == [[one_at_a_time(each, edit, line) for line in range(3)] for edit in EDITS]
    assert len(set(found.values[:, 1])) > 2


@pytest.mark.parametrize("name", ["llama-plain", "mamba-plain", "mixtral-plain"])
def test_the_generation_config_holds_as_in_the_models_own_generate(name):
    model, tokens = copy.deepcopy(shared(name)), random_tokens(2, 4)
    model.generation_config.update(repetition_penalty=3.0, do_sample=True, eos_token_id=list(range(0, VOCAB, 7)))
    edit, ends = EDITS["generated"], model.generation_config.eos_token_id
    with edit.applied(model):
        own = model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=12, do_sample=False)[:, 4:]
    expected = [ids[: next((n for n, each in enumerate(ids, 1) if each in ends), 12)] for ids in own.tolist()]
    found = generate(model, tokens, [None, edit], max_new_tokens=12).text.values[1]
    assert [list(map(int, text.split())) for text in found] == expected


def test_a_bridge_without_a_kv_cache_writes_what_the_plain_model_does():
    texts = (generate(shared(name), random_tokens(2, 4), EDITS["generated"]).text for name in ("mamba", "mamba-plain"))
    assert next(texts).equals(next(texts))


def test_fluency_is_the_clean_models_loss_on_the_new_tokens():
    model = shared("llama-plain")
    result = generate(model, PROMPTS, EDITS, {"length": lambda texts: [len(text) for text in texts]})
    for line, prompt in enumerate(PROMPTS):
        cell = result.sel(edit="everywhere", line=line)
        new = torch.tensor(list(map(int, cell.text.item().split())))
        logits = logits_of(model, torch.cat([torch.tensor(prompt), new])[None])[0, len(prompt) - 1 : -1]
        close(cell.fluency, torch.nn.functional.cross_entropy(logits, new))
        assert cell.length == len(cell.text.item())


def test_samples_follow_the_seed_and_not_the_batch():
    model, state = shared("gpt2-plain"), torch.get_rng_state()
    options = {"temperature": 1.0, "samples": 3, "fluency": False}
    first = generate(model, PROMPTS, EDITS, **options).text
    assert first.dims == ("edit", "line", "sample") and len(set(first.values[0, 0])) == 3
    assert first.equals(generate(model, PROMPTS, EDITS, batch_size=7, **options).text)
    assert not first.equals(generate(model, PROMPTS, EDITS, seed=1, **options).text)
    assert torch.get_rng_state().equal(state)


def test_samples_have_the_models_own_probabilities():
    model = shared("gpt2-plain")
    weights = (logits_of(model, torch.tensor(PROMPTS[:1]))[0, -1].detach() / 0.8).softmax(0)
    falling = weights.sort(descending=True)
    nucleus = falling.indices[: int((falling.values.cumsum(0) < 0.7).sum()) + 1]
    assert 3 < len(nucleus) < VOCAB / 2
    options = {"temperature": 0.8, "top_p": 0.7, "samples": 2000, "max_new_tokens": 1, "fluency": False}
    counts = np.bincount(generate(model, PROMPTS[:1], **options).text.values[0].astype(int), minlength=VOCAB)
    assert counts[nucleus].sum() == 2000
    expected = 2000 * (weights[nucleus] / weights[nucleus].sum()).double().numpy()
    assert scipy.stats.chisquare(counts[nucleus], expected, sum_check=False).pvalue > 1e-3


def test_a_grid_an_enclosing_edit_and_another_model():
    model = shared("llama-plain")
    grid = ah.Grid(lambda amount, depth: ah.Steer(direction(), amount).at(depth), amount=[0, 2], depth=[1, 2])
    result = generate(model, PROMPTS, grid).text
    assert result.dims == ("amount", "depth", "line")
    with EDITS["by line"].applied(model):
        enclosed = generate(model, PROMPTS, [None, EDITS["everywhere"]]).text
    assert (enclosed.values[1] == generate(model, PROMPTS, EDITS["by line"] >> EDITS["everywhere"]).text).all()
    ablated = ah.ablate(model, direction(rank=8))
    assert (generate(model, PROMPTS, {"a": None, "b": ablated}).text.values[1] == generate(ablated, PROMPTS).text).all()


def test_pads_on_the_right_are_moved_and_dropout_is_off():
    model = copy.deepcopy(shared("gpt2-plain")).train()
    frame = ah.adapt(model).frame(PROMPTS)
    found = generate(model, frame.ids, EDITS, attention_mask=frame.real).text
    assert found.equals(generate(shared("gpt2-plain"), PROMPTS, EDITS).text) and model.training
    with refused("pad its prompts on the left"):
        generate(model, frame.ids, EDITS["everywhere"].at(positions=frame.real), attention_mask=frame.real)


def test_the_table_keeps_text_as_text():
    result = generate(shared("gpt2-plain"), PROMPTS, {"<script>$x$": None})
    assert "&lt;script&gt;$x$" in result._repr_html_() and "<script" not in result._repr_html_()
    assert result.text.values[0, 0] in result.sel(line=[0])._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": []}, "empty"),
        ({"scorers": {"short": lambda texts: [1.0]}}, "one number for each"),
        ({"scorers": {"whole": len}}, "one number for each"),
        ({"scorers": {"words": lambda texts: texts}}, "numbers"),
        ({"scorers": {"text": len}}, "names two things"),
        ({"scorers": len}, "dict of functions"),
        ({"samples": 3}, "temperature above 0"),
        ({"max_new_tokens": 60}, "don't fit"),
        ({"edits": EDITS["everywhere"].at(positions=30)}, "past the end"),
        ({"temperature": 1, "samples": 9_000_000}, "one call writes up to"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, message, monkeypatch):
    model = shared("gpt2-plain")
    monkeypatch.setattr(type(model), "generate", None)
    with refused(message):
        generate(model, **{"prompts": PROMPTS} | arguments)


def test_a_function_sees_all_the_lines_at_once(monkeypatch):
    monkeypatch.setattr("anchor_hooks.questions.generating._LINES_PER_BATCH", 2)
    seen = []
    generate(shared("gpt2-plain"), PROMPTS, [None, ah.Apply(lambda x: seen.append(len(x)) or x).at(1)])
    assert set(seen) == {3}
