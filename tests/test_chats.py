"""Text and chats on real models, plain and bridged, against hand-written PyTorch hooks."""

import copy
import functools
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from transformer_lens.model_bridge.sources import build_bridge_from_module

import anchor_hooks as ah
from helpers import close, greedy, moved, refused

pytestmark = pytest.mark.download
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
ASKED = [{"role": "user", "content": "Describe the sea."}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "It is vast."}]
LONGER = [*ANSWERED, {"role": "user", "content": "And the sky?"}, {"role": "assistant", "content": "\nBlue."}]
TEXTS = ["The capital of France is", "Hello there"]
STEER = ah.Steer(ah.Subspace.random(16), 1.0).at(0)


@functools.cache
def pretrained(name):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return ah.adapt(model, transformers.AutoTokenizer.from_pretrained(name))


@functools.cache
def small(name, kind):
    """A real tokenizer on tiny random weights, for what depends on the tokens alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes)).eval()
    if kind == "plain":
        return ah.adapt(model, tokenizer)
    return build_bridge_from_module(model, "LlamaForCausalLM", hf_config=model.config, tokenizer=tokenizer).eval()


@pytest.fixture(params=["plain", "bridge"])
def kind(request):
    return request.param


def selected_text(model, lines, positions):
    cache = ah.cache_stream(model, lines, STEER.at(positions=positions))
    rows = zip(cache.frame.tokens, moved(cache)[0], strict=True)
    return [model.tokenizer.decode(ids[torch.from_numpy(chosen)]) for ids, chosen in rows]


def ids_of(model, lines):
    frame = ah.adapt(model).frame(lines)
    return [ids[real].tolist() for ids, real in zip(frame.tokens, frame.real, strict=True)]


def test_every_form_of_a_chat_gives_the_templates_own_ids(kind):
    model, tokenizer, chats = small(SMOL, kind), small(SMOL, "plain").tokenizer, [ANSWERED, ASKED]
    texts = [tokenizer.apply_chat_template(each, tokenize=False, add_generation_prompt=each is ASKED) for each in chats]
    expected = tokenizer(texts, add_special_tokens=False).input_ids
    encoded = [tokenizer(texts, padding=True, padding_side=side, return_tensors="pt") for side in ("left", "right")]
    for form in (chats, pd.Series(chats), texts, pd.Series(texts), np.array(texts), tokenizer(texts), *encoded):
        assert ids_of(model, form) == expected
        assert ah.fit(model, form, [0, 1])[0].count == sum(map(len, expected)) - 2
    assert ids_of(model, ANSWERED) == expected[:1]


def test_text_is_tokenized_as_the_models_class_does_and_never_gets_a_second_bos():
    plain, bridge = small(GPT2, "plain"), small(GPT2, "bridge")
    assert ids_of(plain, TEXTS) == plain.tokenizer(TEXTS).input_ids
    assert ids_of(bridge, TEXTS[0]) == bridge.to_tokens(TEXTS[0]).tolist()
    assert ids_of(bridge, "<|endoftext|>Hello") == ids_of(plain, "<|endoftext|>Hello") == [[50256, 15496]]


def test_the_assistants_turns_start_at_the_state_that_picks_their_first_word(kind):
    model = small(SMOL, kind)
    expected = ["\nIt is vast.<|im_end|>", "\nIt is vast.<|im_end|>\n\nBlue.<|im_end|>", "\n"]
    assert selected_text(model, [ANSWERED, LONGER, ASKED], "assistant") == expected
    assert selected_text(model, [ANSWERED], "response") == expected[:1]
    for rest in ("~assistant", ~ah.Positions("assistant")):
        assert selected_text(model, ANSWERED, rest)[0].endswith("the sea.<|im_end|>\n<|im_start|>assistant\n")
    assert ah.fit_contrast(model, [ANSWERED], [ANSWERED], positions="response")[0].count == 12
    with refused("no reply in line 1"):
        ah.fit(model, [ANSWERED, ASKED], [0, 1], positions="assistant")
    with refused("no reply in line 0"):
        selected_text(model, TEXTS, "assistant")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}<|endoftext|>{% endif %}",
            "] It is vast.<|endoftext|>] \nBlue.<|endoftext|>",
        ),
        ("{{ m.role | title }}: {{ m.content }}\n", ": It is vast.\n: \nBlue.\n"),
        (
            "<|im_start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
            "{{ m.content }}<|im_end|>\n",
            "\nIt is vast.<|im_end|>\n<think></think>\nBlue.<|im_end|>",
        ),
    ],
)
def test_the_turns_are_found_under_other_styles_of_template(template, expected):
    tokenizer = copy.deepcopy(small(SMOL, "plain").tokenizer)
    prompt = {"{%": "", "{{": "Assistant:", "<|": "<|im_start|>assistant\n"}[template[:2]]
    tokenizer.chat_template = (
        "{% for m in messages %}" + template + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"
    )
    assert selected_text(ah.adapt(small(SMOL, "plain"), tokenizer), LONGER, "assistant") == [expected]


def test_a_patch_pairs_the_replies_of_chats_of_different_lengths(kind):
    model = small(SMOL, kind)
    source = ah.cache_stream(
        model, [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "No, not at all."}]
    )
    patched = ah.cache_stream(model, ANSWERED, ah.Patch(source).at(1, "assistant"))
    close(patched["resid_post", 0][patched.frame.assistant], source["resid_post", 0][source.frame.assistant][:6])


@pytest.mark.parametrize(("name", "text"), [(GPT2, "The cat sat<|endoftext|>"), (SMOL, "The cat sat<|im_end|>")])
@torch.no_grad()
def test_text_that_ends_in_the_pad_token_is_edited_alike_in_any_batch(kind, name, text):
    model, end = small(name, kind), text.removeprefix("The cat sat")
    for lines in ([text], [text, "A much longer line of text than that"], [text, text]):
        assert selected_text(model, lines, -1)[0] == end
        with STEER.at(positions=-1).applied(model), ah.record(model) as recording:
            model(lines if len(lines) > 1 else text)
        assert np.flatnonzero(moved(recording.cache)[0, 0]).tolist() == [len(ids_of(model, text)[0]) - 1]


@torch.no_grad()
def test_bare_ids_that_may_end_in_a_pad_or_in_the_end_of_text_need_a_mask(kind):
    model = small(SMOL, kind)
    tokens = torch.tensor(ids_of(model, "The cat sat<|im_end|>"))
    with refused("no attention_mask"):
        ah.cache_stream(model, tokens)
    with refused("no attention_mask"), STEER.at(positions=-1).applied(model):
        model(tokens)
    with STEER.applied(model):  # here it makes no difference
        model(tokens)
    cache = ah.cache_stream(model, tokens, STEER.at(positions=-1), attention_mask=torch.ones_like(tokens))
    assert moved(cache)[0, 0, -1]


@torch.no_grad()
def test_a_bridges_one_trailing_pad_and_left_pads_in_generate_are_not_counted():
    model, texts, edit = small(GPT2, "bridge"), ["The cat", "The cat sat"], STEER.at(positions=[1, -1])
    expected = ah.writes(ah.cache_stream(model, texts, edit))
    close(ah.writes(ah.cache_stream(model, model.to_tokens(texts), edit)), expected)
    with ah.record(model) as recording:
        model.run_with_hooks(model.to_tokens(texts), fwd_hooks=edit.fwd_hooks(model))
    close(ah.writes(recording.cache), expected)
    with edit.applied(model), ah.record(model) as recording:
        greedy(model, model.to_tokens(texts, padding_side="left"), 1)
    close(ah.writes(recording.cache), expected)


def test_a_bridges_own_cache_without_its_embedding_needs_a_mask():
    model = small(GPT2, "bridge")
    _, cache = model.run_with_cache(TEXTS, names_filter=lambda name: "resid" in name)
    with refused("Pass attention_mask="):
        ah.alignment(cache, STEER.subspace)
    found = ah.alignment(cache, STEER.subspace, attention_mask=ah.adapt(model).frame(TEXTS).real)
    close(found, ah.alignment(ah.cache_stream(model, TEXTS), STEER.subspace))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("a \ud83d", "lone surrogate"),
        ([{"role": "user", "content": "\ud83d"}], "lone surrogate"),
        (pd.Series(["a", None]), "In line 1: (nan|None) is neither"),
        ([{"role": "User", "content": "Hi"}], "no role 'User'"),
        ([{"from": "human", "value": "Hi"}], "needs a 'role'"),
        (ASKED[0], "a chat is a list"),
    ],
)
def test_bad_text_is_named(kind, lines, message):
    with refused(message):
        ah.cache_stream(small(SMOL, kind), lines)


@pytest.mark.parametrize(
    ("name", "prompt", "answer", "continuation"),
    [
        (GPT2, TEXTS[0], "Paris", " Paris"),
        (GPT2, TEXTS[0], " Paris", " Paris"),
        (GPT2, "She moved to", "New York City", " New York City"),
        (GPT2, 'He said "', "Hello", "Hello"),
        (GPT2, "2 + 2 =", "4", " 4"),
        (GPT2, "Hello", ", world", ", world"),
        (SMOL, ASKED, "The sea is", "The sea is"),
    ],
)
@torch.no_grad()
def test_an_answer_is_tokenized_as_it_continues_its_prompt(name, prompt, answer, continuation):
    model = pretrained(name)
    (before,), after = ids_of(model, prompt), model.tokenizer(continuation).input_ids
    log_probs = model(torch.tensor([before + after])).logits[0, len(before) - 1 : -1].log_softmax(-1)
    close(
        np.log(ah.response(ah.cache_stream(model, prompt), answer)), [log_probs[range(len(after)), after].sum()], 1e-3
    )


def test_a_prompt_whose_last_space_belongs_to_the_answer_is_refused():
    with refused("ends in a space"):
        ah.response(ah.cache_stream(small(GPT2, "plain"), "The capital is "), "Paris")


@torch.no_grad()
def test_steering_the_reply_equals_a_hand_written_hook():
    model, direction = pretrained(SMOL), ah.Subspace.random(576)
    chats, options = [ASKED, [{"role": "user", "content": "Hi"}]], {"max_new_tokens": 5, "do_sample": False}

    def on_the_newest_token(module, args, output):
        output[:, -1] += 150 * direction.basis[0]

    with model.model.model.layers[11].register_forward_hook(on_the_newest_token):
        expected = [model.generate([chat], **options)[0] for chat in chats]
    with ah.Steer(direction, 150).at(12, "assistant").applied(model):
        assert model.generate(chats, **options) == expected
    assert model.generate(chats, **options) != expected


@pytest.mark.parametrize(
    ("name", "blocks", "head_layer", "mlp"),
    [(GPT2, "transformer.h", "attn.c_proj", "mlp"), (SMOL, "model.layers", "self_attn.o_proj", "mlp")],
)
@torch.no_grad()
def test_edits_inside_the_blocks_of_a_real_model_equal_hand_written_hooks(name, blocks, head_layer, mlp):
    model, direction = pretrained(name), ah.Subspace.random(pretrained(name).width)
    block, vector = model.model.get_submodule(blocks)[3], direction.basis[0]

    def without_head_two(module, args):
        return args[0].index_fill(-1, torch.arange(128, 192), 0)

    with ExitStack() as stack:
        stack.enter_context(block.get_submodule(head_layer).register_forward_pre_hook(without_head_two))
        stack.enter_context(block.get_submodule(mlp).register_forward_hook(lambda *call: call[2] + 20 * vector))
        expected = torch.stack([model(text).logits[0, -1] for text in TEXTS])
    edit = ah.Apply(torch.zeros_like).at(layers=3, heads=2) >> ah.Steer(direction, 20).at(point="mlp_out", layers=3)
    close(ah.sweep(model, TEXTS, edit, {"logits": lambda trace: trace.logits()}).logits, expected, 2e-3)
    assert len(ah.cache_stream(model, TEXTS, point=["attn_out", "resid_mid", "post"])["resid_mid", 3]) == 2


def test_an_ablated_chat_model_exports_with_its_tokenizer(tmp_path):
    model = pretrained(SMOL)
    ablated = ah.ablate(model, ah.fit_contrast(model, [ANSWERED], [LONGER], slices=9).diff_in_means()[9])
    ah.export(ablated, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    inputs = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True, return_tensors="pt")
    close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(**inputs).logits, ablated(ASKED).logits, 1e-3)


@torch.no_grad()
def test_a_given_chats_response_is_the_same_under_a_kv_cache_and_with_an_answer():
    model, edit = small(SMOL, "plain"), STEER.at(positions="response")
    with edit.applied(model):
        assert torch.equal(model(LONGER, use_cache=True).logits, model(LONGER).logits)
    for chat in (LONGER, LONGER[:3]):
        cache = ah.cache_stream(model, chat, edit)
        assert 0 < ah.response(cache, "a few words") < ah.response(cache, "a few") < ah.response(cache, "a")
    with refused("no reply"), STEER.at(positions="assistant").applied(model):
        model(TEXTS, use_cache=True)


def test_a_model_with_another_vocabulary_is_no_arm_of_a_sweep():
    with refused("another vocabulary"):
        ah.sweep(small(SMOL, "plain"), TEXTS, [small(GPT2, "plain")], {"loss": ah.metrics.loss()})


def test_an_adapted_model_stops_at_strings():
    assert pretrained(GPT2).generate("1, 2, 3, 4", max_new_tokens=9, stop_strings=["6"], do_sample=False) == [", 5, 6"]
