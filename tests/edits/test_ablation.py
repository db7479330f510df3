import copy
from contextlib import ExitStack

import peft
import pytest
import torch
import transformers

import anchor_hooks as ah
from helpers import (
    LANGUAGE_MODELS,
    TL3,
    WIDTH,
    build,
    close,
    direction,
    logits_of,
    randn,
    random_tokens,
    refused,
    shared,
    tiny_ngpt,
)

TOKENS, SUBSPACE = random_tokens(3, 8, seed=4), direction(rank=2)
ABLATABLE = [name for name in (*LANGUAGE_MODELS, "granite") if name != "gemma2"]


@pytest.mark.parametrize("tied", [True, False])
def test_an_ablated_ngpt_never_carries_the_subspace_and_the_original_is_untouched(tied):
    model = tiny_ngpt(tie_embeddings=tied)
    before, ablated = model(TOKENS), ah.ablate(model, SUBSPACE)
    assert ah.check_contract(ablated.run_with_cache(TOKENS)[1], ablated=SUBSPACE).max() < 1e-6
    close(SUBSPACE.basis @ ablated.W_U, torch.zeros(2, 220))
    close(ablated.W_out.norm(dim=-1), torch.ones(3, 40))
    assert torch.equal(model(TOKENS), before)


@pytest.mark.parametrize("subspace", [SUBSPACE, direction()], ids=repr)
@pytest.mark.parametrize("name", [*ABLATABLE, "falcon", "opt"])
def test_an_ablated_language_model_equals_its_hook_form_and_keeps_its_unembedding(name, subspace):
    model = shared(name)
    before, ablated = model(TOKENS), ah.ablate(model, subspace)
    logits, cache = ah.run_with_cache(ablated, TOKENS)
    assert abs(ah.alignment(cache, subspace)).max() < 1e-5
    close(logits, model.run_with_hooks(TOKENS, fwd_hooks=ah.ablation_hooks(model, subspace)), 1e-4)
    assert torch.equal(ablated.W_U, model.W_U)
    assert torch.equal(model(TOKENS), before)


@pytest.mark.parametrize("name", [name for name in ABLATABLE if name != "hooked"])
def test_plain_transformers_loads_an_export_with_the_same_logits(name, tmp_path):
    ablated = ah.ablate(shared(name), SUBSPACE)
    ah.export(ablated, tmp_path / "out")
    close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(TOKENS).logits, ablated(TOKENS), 1e-4)
    with refused("already exists"):
        ah.export(ablated, tmp_path / "out")


@pytest.mark.parametrize("name", ["gpt2", "neox"])
def test_an_export_has_the_weights_that_were_fine_tuned_through_the_bridge(name, tmp_path):
    model = build(name)
    model(TOKENS, return_type="loss").backward()
    torch.optim.SGD(model.parameters(), lr=0.3).step()
    ah.export(model, tmp_path)
    close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ablation_in_half_precision(dtype, tmp_path):
    ablated = ah.ablate(build("llama", dtype), SUBSPACE)
    assert ah.check_contract(ah.cache_stream(ablated, TOKENS), ablated=SUBSPACE).max() < torch.finfo(dtype).eps
    ah.export(ablated, tmp_path)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).dtype == dtype


@pytest.mark.parametrize("name", ["gemma2", "olmo2"])
def test_architectures_that_normalize_sublayer_outputs_are_refused(name):
    with refused("normalizes each sublayer's output|rescales the stream"):
        ah.ablate(shared(name), SUBSPACE)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantized_weights_are_refused(dtype):
    model = build("llama")
    layer = model.blocks[1].mlp.out.original_component
    layer.weight = torch.nn.Parameter(layer.weight.detach().to(dtype), requires_grad=False)
    with refused("quantized"):
        ah.ablate(model, SUBSPACE)


def test_an_oblique_subspace_is_refused(model):
    with refused("orthogonal"):
        ah.ablate(model, ah.Subspace.leace(randn(99, WIDTH), randn(99)))


def test_an_export_that_fills_the_disk_leaves_nothing_behind(tmp_path, monkeypatch):
    def fail_partway(self, folder):
        assert not (tmp_path / "out").exists()  # so a kill at this point would leave no half of a model there
        folder.mkdir()
        (folder / "config.json").write_text("{")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", fail_partway)
    with refused("No space left"):
        ah.export(shared("gpt2"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


PLAIN = ["gpt2", "llama", "neox", "falcon", "opt", "granite", "mixtral", "qwen_moe", "gpt_oss"]
BRIDGED_EXPERTS = [] if TL3 else ["mixtral", "qwen_moe", "gpt_oss"]


@pytest.mark.parametrize(
    "name", [*(f"{name}-plain" for name in PLAIN), "gpt2-lora", "llama-lora", "qwen_moe-lora", *BRIDGED_EXPERTS]
)
@torch.no_grad()
def test_plain_models_loras_and_experts_are_ablated_and_exported(name, tmp_path):
    model, many = build(name), random_tokens(40, 20, seed=9)  # enough to reach every expert
    weights, config = copy.deepcopy(model.state_dict()), model.config.to_dict()
    ablated = ah.ablate(model, SUBSPACE)
    assert abs(ah.alignment(ah.cache_stream(ablated, many), SUBSPACE)).max() < 1e-5
    for exported, folder in ((ablated, tmp_path / "ablated"), (model, tmp_path / "as it is")):
        ah.export(exported, folder)
        close(
            transformers.AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits, logits_of(exported, TOKENS), 1e-4
        )
    assert all(torch.equal(weights[key], value) for key, value in model.state_dict().items())
    assert model.config.to_dict() == config


@pytest.mark.parametrize("name", ["llama-plain", "llama-lora", "mixtral-plain"])
@torch.no_grad()
def test_an_ablated_plain_model_equals_hand_written_hooks_and_ours(name):
    model = shared(name)
    decoder, basis = model.get_decoder(), SUBSPACE.basis

    def remove(module, args, output):
        states = output[0] if isinstance(output, tuple) else output
        states = states - states @ basis.T @ basis
        return (states, *output[1:]) if isinstance(output, tuple) else states

    with ExitStack() as stack:
        for module in [
            decoder.embed_tokens,
            *(part for layer in decoder.layers for part in (layer.self_attn, layer.mlp)),
        ]:
            stack.enter_context(module.register_forward_hook(remove))
        expected = model(TOKENS).logits
    ablated = ah.ablate(model, SUBSPACE)
    assert type(ablated).__name__.endswith("ForCausalLM")
    close(ablated(TOKENS).logits, expected, 1e-4)
    with ah.adapt(model).hooks(ah.ablation_hooks(model, SUBSPACE)):
        close(model(TOKENS).logits, expected, 1e-4)


@torch.no_grad()
def test_a_lora_that_transformers_itself_added_is_merged(tmp_path):
    model = build("llama-plain")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["o_proj", "lm_head"], init_lora_weights=False))
    assert abs(ah.alignment(ah.cache_stream(ah.ablate(model, SUBSPACE), TOKENS), SUBSPACE)).max() < 1e-5
    ah.export(model, tmp_path)
    assert not list(tmp_path.glob("adapter*"))
    close(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits, 1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gemma2-plain", "normalizes"),
        ("olmo2-plain", "normalizes|rescales the stream"),
        ("mamba-plain", "recurrent"),
        ("bloom-plain", "still has an alignment"),
        ("projected_opt-plain", "projected"),
        ("outside", "doesn't list the weights"),
    ],
)
def test_a_plain_model_that_cannot_lose_a_subspace_is_refused(name, message):
    with refused(message):
        ah.ablate(shared(name), SUBSPACE)
