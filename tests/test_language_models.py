"""Real pretrained models, with their tokenizers."""

import functools
import re

import numpy as np
import pytest
import torch
import transformers
from transformer_lens.model_bridge import TransformerBridge

import anchor_hooks as ah
from helpers import TL3, close, greedy, moved, refused

pytestmark = pytest.mark.download
PROMPTS = ["Hello", "The cat sat on the"]
MALE, FEMALE = ["The king", "My father", "A boy"], ["The queen", "My mother", "A girl"]


@functools.lru_cache(maxsize=1)
def load(name):
    if name == "hooked":
        from transformer_lens import HookedTransformer

        plain = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        return HookedTransformer.from_pretrained("distilgpt2", hf_model=plain, device="cpu").eval()
    repository = "HuggingFaceTB/SmolLM2-135M-Instruct" if name == "smol" else "distilbert/distilgpt2"
    try:
        model = TransformerBridge.boot_transformers(repository, device="cpu", dtype=torch.float32)
    except OSError:
        if name != "smol":
            raise
        pytest.skip(f"{repository} can't be downloaded")
    if name == "compat":
        model.enable_compatibility_mode(disable_warnings=True)
    return model.eval()


@pytest.fixture(scope="module", params=["raw", "compat", "smol"] + ["hooked"] * TL3)
def lm(request):
    return load(request.param)


@pytest.fixture(scope="module")
def gender(lm):
    return ah.fit_contrast(lm, MALE, FEMALE).diff_in_means()


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_positions_skip_the_pads_that_the_model_adds_to_text(lm, gender, side):
    with ah.Steer(gender, 9.0).at(2, [0, -1]).applied(lm):
        together, cache = lm.run_with_cache(PROMPTS, padding_side=side)
        alone = lm(PROMPTS[0])[0]
    length = len(alone)
    close(
        (together[0, -length:] if side == "left" else together[0, :length]).log_softmax(-1), alone.log_softmax(-1), 2e-3
    )
    assert np.flatnonzero(moved(cache)[2, 0]).tolist() == sorted({0, length - 1})


@pytest.mark.parametrize("positions", [-1, 2, "generated"])
def test_ragged_text_continues_as_it_does_alone(lm, gender, positions):
    with ah.Steer(gender, 20.0).at(3, positions).applied(lm):
        together = greedy(lm, PROMPTS, 4, return_type="tokens")[:, -4:]
        alone = [greedy(lm, prompt, 4, return_type="tokens", use_past_kv_cache=False)[0, -4:] for prompt in PROMPTS]
    assert torch.equal(together, torch.stack(alone))


def test_transformers_own_generate_is_followed_too(lm, gender):
    if not hasattr(lm, "original_model"):
        pytest.skip("a HookedTransformer wraps no transformers model")
    tokens = lm.to_tokens(PROMPTS[1])
    with ah.Steer(gender, 20.0).at(3, -1).applied(lm), ah.record(lm) as recording:
        lm.original_model.generate(
            tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=3, min_new_tokens=3, do_sample=False
        )
    assert np.flatnonzero(moved(recording.cache)[3, 0]).tolist() == [tokens.shape[1] - 1]


def test_a_fit_leaves_out_pads_and_the_bos_token(lm):
    lines = [lm.to_tokens(prompt, prepend_bos=True)[0] for prompt in PROMPTS]
    counts = [ah.fit(lm, lines, [0, 1], slices=0, include_bos=bos)[0].count for bos in (False, True)]
    assert counts == [6, 8]


@torch.no_grad()
def test_a_sweep_of_text_equals_the_models_own_logits(lm, gender):
    edit, (he, she) = ah.Project(gender).at(3), map(lm.to_single_token, (" he", " she"))
    swept = ah.sweep(lm, PROMPTS, edit, {"gap": ah.metrics.logit_diff(" he", " she")})
    with edit.applied(lm):
        close(swept.gap, [(logits := lm(prompt)[0, -1])[he] - logits[she] for prompt in PROMPTS], 1e-3)


@pytest.mark.parametrize("side", ["left", "right"])
@torch.no_grad()
def test_pads_are_told_from_ids_and_plain_caches_that_come_without_a_mask(lm, gender, side):
    edit, tokens = ah.Steer(gender, 9.0).at(2, -1), lm.to_tokens(PROMPTS, padding_side=side)
    close(ah.writes(ah.cache_stream(lm, tokens, edit)), ah.writes(ah.cache_stream(lm, PROMPTS, edit)), 1e-4)
    _, plain = lm.run_with_cache(PROMPTS, padding_side=side)
    close(ah.alignment(plain, gender), ah.alignment(ah.cache_stream(lm, PROMPTS), gender), 1e-4)


def test_shaded_text_is_escaped(lm, gender):
    cache = ah.cache_stream(lm, "a <b> c", ah.Project(gender))
    html = ah.plot.tokens(ah.writes(cache), cache).html
    assert "&lt;" in html
    assert html.count("<span") == cache.frame.real.numel()


@torch.no_grad()
def test_ablation_and_export(lm, gender, tmp_path):
    ablated = ah.ablate(lm, gender[3])
    logits, cache = ah.run_with_cache(ablated, PROMPTS[1])
    assert abs(ah.alignment(cache, gender[3])).max() < 1e-5
    if not hasattr(lm, "original_model"):
        with refused("Only a TransformerBridge"):
            ah.export(ablated, tmp_path)
        return
    ah.export(ablated, tmp_path)
    close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(cache.frame.tokens).logits, logits, 2e-3)
    exported, original = map(transformers.AutoTokenizer.from_pretrained, (tmp_path, lm.tokenizer.name_or_path))
    assert exported(PROMPTS).input_ids == original(PROMPTS).input_ids
    assert (exported.chat_template, exported.special_tokens_map) == (
        original.chat_template,
        original.special_tokens_map,
    )


def test_shaded_text_keeps_characters_that_take_several_tokens(lm, gender):
    text = "Zoë ate 寿司 🍣 today"
    cache = ah.cache_stream(lm, text)
    assert text in "".join(re.findall(r">([^<]*)</span>", ah.plot.tokens(ah.alignment(cache, gender), cache).html))


def test_a_token_that_lacks_its_leading_space_is_named_and_an_absent_one_is_not(lm, gender):
    def edited(*words):
        edit = ah.Steer(gender, 9.0).at(2, [ah.Token(word) for word in words])
        return int(moved(ah.cache_stream(lm, "The cat and the dog", edit)).sum())

    with refused(r"Token\(' and'\) is"):
        edited("and")
    assert [edited(" and"), edited("and", " and"), edited("or")] == [1, 1, 0]
