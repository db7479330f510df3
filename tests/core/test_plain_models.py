"""Plain transformers and PEFT models: generation, compiling, and being left as they were."""

import contextlib
import copy
import threading

import numpy as np
import peft
import pytest
import torch
import transformers
from transformer_lens.factories.architecture_adapter_factory import SUPPORTED_ARCHITECTURES

import anchor_hooks as ah
import outside
import shapes
from anchor_adapters import products
from helpers import (
    LAYERS,
    attachments,
    build,
    close,
    direction,
    greedy,
    logits_of,
    moved,
    random_tokens,
    refused,
    shared,
)

TOKENS, SUBSPACE = random_tokens(2, 5), direction()
STEER = ah.Steer(SUBSPACE, 8.0)
GREEDY = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}


@pytest.fixture(params=["gpt2-plain", "llama-plain", "llama-lora", "mamba-plain"])
def plain(request):
    return shared(request.param)


@pytest.mark.parametrize("name", ["gpt2", "llama", "neox", "qwen", "gemma2", "falcon", "opt"])
@torch.no_grad()
def test_a_plain_model_and_its_bridge_have_one_stream_and_share_their_fits(name):
    edit = ah.Project(ah.fit(shared(name), random_tokens(9, 5), torch.arange(9) % 2).diff_in_means()).at(positions=-1)
    (logits, cache), (expected, bridged) = (
        ah.run_with_cache(shared(each), TOKENS, edit) for each in (f"{name}-plain", name)
    )
    close(logits, expected, 1e-4)
    for key in [("resid_pre", 0), ("resid_post", -1), ("mlp_out", 1), ("z", 1)]:
        close(cache[key], bridged[key], 1e-4)


@pytest.mark.parametrize(("positions", "expected"), [(-1, [2]), (0, [0]), ("generated", [2, 3, 4, 5])])
@pytest.mark.parametrize("use_cache", [True, False])
def test_positions_follow_generation_and_skip_left_pads(plain, positions, expected, use_cache):
    mask = torch.tensor([[0, 0, 1, 1, 1], [1] * 5])
    with STEER.at(1, positions).applied(plain):
        with ah.record(plain) as recording:
            together = plain.generate(input_ids=TOKENS, attention_mask=mask, use_cache=use_cache, **GREEDY)
        assert torch.equal(together[:1, 2:], plain.generate(input_ids=TOKENS[:1, 2:], **GREEDY))
    assert np.flatnonzero(moved(recording.cache)[1, 0]).tolist() == expected


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"num_return_sequences": 2, "do_sample": True, "top_k": 1}])
def test_a_mask_of_positions_follows_its_line_into_beams_and_samples(options):
    model, mask = shared("llama-plain"), torch.tensor([[0, 0, 0, 0, 1], [0, 1, 0, 0, 0]]).bool()
    with STEER.at(1, mask).applied(model):
        together = model.generate(TOKENS, **GREEDY | options).chunk(2)
    for line, position in enumerate([4, 1]):
        with STEER.at(1, position).applied(model):
            assert torch.equal(together[line], model.generate(TOKENS[line : line + 1], **GREEDY | options))


@pytest.mark.parametrize("name", ["llama-plain", "llama"])
@pytest.mark.parametrize("is_passed", [True, False])
def test_beams_from_a_generation_config_are_not_recorded(name, is_passed):
    model = build(name)
    inner = getattr(model, "original_model", model)
    config = copy.deepcopy(inner.generation_config) if is_passed else inner.generation_config
    config.num_beams = 2
    with refused("Beam search"), ah.record(model) as recording:
        inner.generate(TOKENS, **GREEDY, **{"generation_config": config} if is_passed else {})
        ah.writes(recording.cache)


def test_the_filler_that_a_call_names_is_not_recorded():
    model = shared("llama-plain")
    end = int(model.generate(TOKENS, **GREEDY)[0, 5])
    with ah.record(model) as recording:
        model.generate(TOKENS, max_new_tokens=4, do_sample=False, eos_token_id=end, pad_token_id=3)
    assert recording.frame.lengths.tolist() == [5, 8]


@torch.no_grad()
def test_an_analysis_between_the_steps_of_a_loop_leaves_its_positions_alone():
    model = shared("llama-plain")
    with STEER.at(1, [-1, 5]).applied(model), ah.record(model) as recording:
        past = model(TOKENS, use_cache=True).past_key_values
        ah.cache_stream(model, random_tokens(3, 9))
        model(TOKENS[:, :1], past_key_values=past)
    assert np.flatnonzero(moved(recording.cache)[1, 0]).tolist() == [4, 5]


@torch.no_grad()
def test_hidden_states_show_the_edit_however_they_are_asked_for():
    model, mask = build("llama-plain"), torch.tensor([[1, 1, 1, 0, 0], [1] * 5])
    expected = ah.cache_stream(model, TOKENS, STEER.at(1, -1), attention_mask=mask)["resid_post", 0]
    for caller in (model, model, model.model):  # the first call makes transformers add hooks of its own
        with STEER.at(1, -1).applied(model):
            found = caller(TOKENS, attention_mask=mask, output_hidden_states=True).hidden_states[1]
        close(found[mask == 1], expected[mask == 1])


@torch.no_grad()
def test_the_users_own_hooks_count_in_recordings_and_sweeps():
    model = shared("llama-plain")
    expected = ah.cache_stream(model, TOKENS, STEER.at(LAYERS))
    with (
        ah.record(model) as recording,
        model.model.layers[-1].register_forward_hook(lambda *a: a[2].add_(8 * SUBSPACE.basis)),
    ):
        model(TOKENS)
        close(ah.writes(recording.cache), ah.writes(expected))
        swept = ah.sweep(model, TOKENS, ah.Project(SUBSPACE, 0).at(2), {"response": ah.metrics.response(9)})
    close(swept.response, ah.response(expected, 9))


@torch.no_grad()
def test_fwd_hooks_run_on_an_adapted_model():
    model, edit = ah.adapt(shared("llama-plain")), STEER.at(1, -1) >> STEER.at(point="resid_mid")
    with model.hooks(edit.fwd_hooks(model)):
        hooked = model(TOKENS).logits
    close(hooked, ah.run_with_cache(model, TOKENS, edit)[0])


@pytest.mark.parametrize("name", ["gpt2-plain", "gpt2-lora"])
def test_a_model_is_as_it_was_after_every_call(name, tmp_path):
    model = build(name).train()
    before, weights, config = attachments(model), copy.deepcopy(model.state_dict()), model.config.to_dict()
    random_state = torch.get_rng_state()
    fitted = ah.fit(model, TOKENS, [0, 1], point="z").diff_in_means()
    ah.sweep(model, TOKENS, [STEER.at(1), ah.Project(fitted)], {"kl": ah.metrics.kl()})
    assert torch.equal(torch.get_rng_state(), random_state)
    ah.run_with_cache(model, TOKENS, STEER)
    ah.export(ah.ablate(model, SUBSPACE), tmp_path / "ablated")
    assert (attachments(model), model.config.to_dict()) == (before, config)
    assert model.state_dict().keys() == weights.keys()
    assert all(map(torch.equal, model.state_dict().values(), weights.values(), strict=True))
    model.save_pretrained(tmp_path / "own")


@torch.no_grad()
def test_a_lora_counts_until_it_is_disabled():
    model, metrics = shared("gpt2-lora"), {"logits": lambda trace: trace.logits()}
    close(ah.sweep(model, TOKENS, None, metrics).logits, model(TOKENS).logits[:, -1], 1e-4)
    with model.disable_adapter():
        close(ah.sweep(model, TOKENS, None, metrics).logits, shared("gpt2-plain")(TOKENS).logits[:, -1], 1e-4)


@pytest.mark.parametrize("name", ["ngpt", "llama-plain"])
@pytest.mark.parametrize("how", ["wrapped", "in place", "forward"])
@torch.no_grad()
def test_a_compiled_model_that_has_already_run_is_edited_and_then_clean_again(name, how):
    model, edit = build(name), STEER.at(1, -1)
    clean, edited = (ah.run_with_cache(model, TOKENS, each)[0] for each in (None, edit))
    compiled = torch.compile(model, backend="eager") if how == "wrapped" else model
    if how == "in place":
        model.compile(backend="eager")
    if how == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    with shapes.unchecked():
        close(logits_of(compiled, TOKENS), clean)
        for given in (compiled, model):
            with edit.applied(given):
                close(logits_of(compiled, TOKENS), edited)
        close(ah.response(ah.cache_stream(compiled, TOKENS, edit), 9, -1), edited[:, -1].softmax(-1)[:, 9])
        close(logits_of(compiled, TOKENS), clean)
    torch.compiler.reset()


def test_a_stream_that_outlives_its_block_is_refused():
    model = shared("gpt2")
    options = {
        "max_new_tokens": 3,
        "max_tokens_per_yield": 1,
        "do_sample": False,
        "stop_at_eos": False,
        "verbose": False,
    }
    with STEER.at(1, -1).applied(model):
        whole = torch.cat(list(model.generate_stream(TOKENS, **options)), dim=1)
        assert torch.equal(whole, greedy(model, TOKENS, 3))
        unread, half_read = (model.generate_stream(TOKENS, **options) for _ in range(2))
        next(half_read)
    for stream in (unread, half_read):
        with refused("the block ended before it did"):
            next(stream)


def test_a_generating_thread_that_outlives_its_block_is_refused():
    model, (started, ended), errors = shared("llama-plain"), (threading.Event() for _ in range(2)), []

    def wait_for_the_end(ids, scores):
        started.set()
        ended.wait(10)
        return scores

    def generate():
        with refused("the block ended before it did") as caught:
            model.generate(TOKENS, logits_processor=[wait_for_the_end], **GREEDY)
        errors.append(caught)

    with STEER.applied(model):
        (thread := threading.Thread(target=generate)).start()
        started.wait(10)
    ended.set()
    thread.join()
    assert len(errors) == 1


def test_a_family_that_transformer_lens_does_not_list_has_its_stream(monkeypatch):
    monkeypatch.delitem(SUPPORTED_ARCHITECTURES, "LlamaForCausalLM")
    model = build("llama-plain")
    close(*(ah.run_with_cache(each, TOKENS, STEER)[0] for each in (model, shared("llama"))), 1e-4)
    with refused("no such single place"):
        STEER.at(point="mlp_out").applied(model)


def test_what_cannot_be_followed_is_refused():
    model = build("llama-plain")
    tuned = peft.get_peft_model(
        build("llama-plain"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=9, d_model=4, d_ff=4, num_layers=1))
    for call, message in [
        (lambda: ah.adapt(tuned), "add tokens"),
        (lambda: ah.adapt(t5), "encoder and a decoder"),
        (lambda: ah.adapt(model.model), "no language head"),
        (lambda: ah.adapt(shared("llama").original_model), "Pass the bridge"),
        (lambda: ah.adapt(model, "gpt2"), "Expected a tokenizer"),
        (lambda: ah.adapt("gpt2"), "Expected a TransformerLens model"),
        (lambda: ah.cache_stream(model, "Hello"), r"ah.adapt\(model, tokenizer\)"),
        (lambda: ah.cache_stream(model, TOKENS, STEER.at(positions="assistant")), r"ah.adapt\(model, tokenizer\)"),
        (lambda: ah.run_with_cache(model, TOKENS, pos_slice=0), "option of TransformerLens"),
    ]:
        with refused(message):
            call()
    model.train()._set_gradient_checkpointing()  # the public name differs between versions
    with refused("Gradient checkpointing"), STEER.applied(model):
        model(TOKENS)


@pytest.mark.parametrize("positions", [-1, "prompt", "generated"])
@torch.no_grad()
def test_a_loop_may_take_turns_with_two_caches_and_open_the_edit_for_each_step(positions):
    model, edit, prompts = shared("llama-plain"), STEER.at(1, positions), [TOKENS[:1, :3], TOKENS[1:]]
    with edit.applied(model):
        expected = model.generate(prompts[0], **GREEDY, output_logits=True, return_dict_in_generate=True)
        pasts = [model(prompt, use_cache=True).past_key_values for prompt in prompts]
        close(model(expected.sequences[:, 3:4], past_key_values=pasts[0]).logits[:, 0], expected.logits[1], 1e-4)
    with edit.applied(model):
        close(model(expected.sequences[:, 4:5], past_key_values=pasts[0]).logits[:, 0], expected.logits[2], 1e-4)


@torch.no_grad()
def test_a_prompt_that_goes_on_after_its_end_was_edited_is_refused_and_a_reused_cache_is_not():
    model = shared("llama-plain")
    with refused("took the end of an earlier pass"), STEER.at(1, "generated").applied(model):
        model.generate(TOKENS, past_key_values=model(TOKENS[:, :3], use_cache=True).past_key_values, **GREEDY)
    with STEER.at(1, [ah.Token(int(TOKENS[0, 1])), ah.Token(int(TOKENS[0, 4]))]).applied(model):
        past = model(TOKENS[:, :3], use_cache=True).past_key_values
        assert torch.equal(model.generate(TOKENS, past_key_values=past, **GREEDY), model.generate(TOKENS, **GREEDY))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"guidance_scale": 1.5}, "guidance_scale"), ({"prompt_lookup_num_tokens": 3}, "Speculative")],
)
def test_decoding_whose_passes_are_not_its_result_is_not_recorded(options, message):
    with refused(message), ah.record(shared("llama-plain")) as recording:
        shared("llama-plain").generate(TOKENS[:1], **GREEDY, **options)
        ah.writes(recording.cache)


def test_a_selector_of_the_users_own_is_refused_under_beam_search():
    with refused("Beam search reorders"), STEER.at(1, outside.Every(2)).applied(shared("llama-plain")) as model:
        model.generate(TOKENS, num_beams=2, **GREEDY)


@pytest.mark.parametrize("layer", ["lm_head", "o_proj"])
@torch.no_grad()
def test_a_cache_from_a_disabled_lora_gives_its_own_logits_or_none(layer):
    base = build("llama-plain")
    adapted, expected = ah.adapt(base), base(TOKENS).logits[:, -1].softmax(-1)[:, 9]
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=[layer], init_lora_weights=False))
    close(ah.response(ah.cache_stream(adapted, TOKENS), 9), model(TOKENS).logits[:, -1].softmax(-1)[:, 9])
    with model.disable_adapter():
        cache = ah.cache_stream(model, TOKENS)
        with refused("adapters are disabled"):
            ah.ablate(model, SUBSPACE)
    with refused("other adapters are on") if layer == "lm_head" else contextlib.nullcontext():
        close(ah.response(cache, 9), expected)


def test_a_model_that_transformers_will_not_save_is_named(tmp_path):
    model = build("llama-plain")
    model.generation_config.temperature = 0.6
    with refused("(?s)refuses to save.*temperature"):
        ah.export(model, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["gpt2-plain", "llama-lora", "gpt2", "neox-plain"])
def test_faster_products_give_the_models_own_logits(name, monkeypatch):
    monkeypatch.setattr("anchor_adapters.products._FEWEST_WEIGHTS", 1)
    monkeypatch.setattr("torch.backends.cpu.get_cpu_capability", lambda: "AVX512")
    model, tokens = shared(name), random_tokens(20, 5)
    with torch.profiler.profile() as profile:
        swept = ah.sweep(model, tokens, None, {"logits": lambda trace: trace.logits()})
    assert any("mkldnn" in event.key for event in profile.key_averages()) == torch.backends.mkldnn.is_available()
    close(swept.logits, logits_of(model, tokens)[:, -1])


def test_a_slice_of_a_weight_takes_the_plain_product(monkeypatch):
    monkeypatch.setattr("anchor_adapters.cpu.fastest_linear", None)
    layer, states = torch.nn.Linear(300, 300), torch.ones(20, 300)
    layer.weight = torch.nn.Parameter(torch.ones(300, 900)[:, :300].T)
    with torch.no_grad():
        assert products.product(layer, states).equal(layer(states))
