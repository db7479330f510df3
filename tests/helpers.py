"""Small models and shorthands that the tests share."""

import contextlib
import functools
import warnings
from importlib.metadata import version

import pytest
import torch
import transformers

import anchor_hooks as ah
import outside

TL3 = version("transformer-lens").startswith("3.")
VOCAB, WIDTH, LAYERS = 220, 32, 3
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

_SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
_GROUPED = _SIZES | {"num_key_value_heads": 2}
_CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=VOCAB, n_embd=WIDTH, n_layer=LAYERS, n_head=4, n_positions=64, bos_token_id=1, eos_token_id=1
    ),
    "llama": lambda: transformers.LlamaConfig(**_GROUPED, tie_word_embeddings=True),
    "neox": lambda: transformers.GPTNeoXConfig(**_SIZES),
    "qwen": lambda: transformers.Qwen2Config(**_GROUPED),
    "gemma2": lambda: transformers.Gemma2Config(**_GROUPED, head_dim=8, final_logit_softcapping=2.0),
    "falcon": lambda: transformers.FalconConfig(
        vocab_size=VOCAB, hidden_size=WIDTH, num_hidden_layers=LAYERS, num_attention_heads=4
    ),
    "opt": lambda: transformers.OPTConfig(
        vocab_size=VOCAB,
        hidden_size=WIDTH,
        ffn_dim=48,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        word_embed_proj_dim=WIDTH,
    ),
    "mixtral": lambda: transformers.MixtralConfig(**_GROUPED, num_local_experts=3),
    "qwen_moe": lambda: transformers.Qwen2MoeConfig(
        **_GROUPED, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=24
    ),
    # Its experts' matrices lie the other way, and are square, as in the real model.
    "gpt_oss": lambda: transformers.GptOssConfig(
        **_GROUPED | {"intermediate_size": WIDTH}, head_dim=8, num_local_experts=4, num_experts_per_tok=2
    ),
    "bloom": lambda: transformers.BloomConfig(vocab_size=VOCAB, hidden_size=WIDTH, n_layer=LAYERS, n_head=4),
    "mamba": lambda: transformers.MambaConfig(**_SIZES, state_size=8),
    "projected_opt": lambda: transformers.OPTConfig(**_SIZES, ffn_dim=48, word_embed_proj_dim=16),
    "gpt1": lambda: transformers.OpenAIGPTConfig(vocab_size=VOCAB, n_embd=WIDTH, n_layer=LAYERS, n_head=4),
    "bidirectional": lambda: transformers.Gemma3TextConfig(**_GROUPED, head_dim=8, use_bidirectional_attention=True),
    "longrope": lambda: transformers.Phi3Config(
        **_GROUPED,
        pad_token_id=0,
        original_max_position_embeddings=4,
        rope_parameters={"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4},
    ),
    "shared_kv": lambda: transformers.Gemma4TextConfig(
        **_GROUPED,
        head_dim=8,
        global_head_dim=8,
        layer_types=["sliding_attention", "full_attention", "full_attention"],
        num_kv_shared_layers=1,
        vocab_size_per_layer_input=VOCAB,
        hidden_size_per_layer_input=8,
    ),
    "olmo2": lambda: transformers.Olmo2Config(**_GROUPED, eos_token_id=1),
    "granite": lambda: transformers.GraniteConfig(
        **_GROUPED, residual_multiplier=0.3, embedding_multiplier=4.0, logits_scaling=3.0
    ),
}
LANGUAGE_MODELS = ["gpt2", "gpt2-compat", "llama", "llama-compat", "neox", "neox-compat", "qwen", "gemma2"]
LANGUAGE_MODELS += ["hooked"] * TL3
ALL_MODELS = ["ngpt", *LANGUAGE_MODELS]
EACH_CLASS = ["ngpt", "gpt2", "llama-compat"] + ["hooked"] * TL3
EVERY_ADAPTER = [*EACH_CLASS, "gpt2-plain", "llama-plain", "llama-lora", "outside"]


def tiny_ngpt(seed=0, **options):
    sizes = {"vocab_size": VOCAB, "n_embd": WIDTH, "n_head": 2, "n_head_dim": 6, "n_ff": 40, "n_layer": LAYERS}
    return ah.NGPT.untrained(ah.Architecture(**sizes | options), ah.colors.VOCABULARY, seed)


def build(name, dtype=torch.float32, seed=0):
    """A random model with three blocks of width 32. Its biases and norm gains are random too.

    It is a bridge, unless the name ends in -plain or -lora.
    """
    if name == "outside":
        return outside.ToyAdapter(outside.Toy(VOCAB, WIDTH, LAYERS, seed).to(dtype))
    if name == "ngpt":
        return tiny_ngpt(seed).to(dtype)
    with torch.random.fork_rng(), warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        if name == "hooked":
            from transformer_lens import HookedTransformer

            # Rotary, as without a tokenizer its own cached generation misplaces learned positions.
            config = {"n_layers": LAYERS, "d_model": WIDTH, "d_head": 8, "n_ctx": 64, "d_vocab": VOCAB}
            model = HookedTransformer(
                config | {"act_fn": "gelu", "positional_embedding_type": "rotary", "dtype": dtype, "device": "cpu"}
            )
        else:
            config = _CONFIGS[name.split("-")[0]]()
            model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=dtype)
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn(parameter.shape)
        if name.endswith("-lora"):
            from peft import LoraConfig, get_peft_model

            model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    if name == "hooked" or name.endswith(("-plain", "-lora")):
        return model.eval()
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    bridge = build_bridge_from_module(model.eval(), type(model).__name__, hf_config=config, model_name=name)
    if name.endswith("compat"):
        bridge.enable_compatibility_mode(disable_warnings=True)
    return bridge.eval()


shared = functools.cache(build)


def random_tokens(lines, columns, seed=0):
    return torch.randint(4, VOCAB, (lines, columns), generator=torch.Generator().manual_seed(seed))


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def direction(seed=0, rank=1):
    return ah.Subspace.random(WIDTH, rank, seed)


def greedy(model, tokens, new, **options):
    return model.generate(tokens, max_new_tokens=new, do_sample=False, stop_at_eos=False, verbose=False, **options)


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def attachments(model):
    """All that is on a model's modules, apart from their weights."""
    modules = list(ah.adapt(model).modules())
    hooks = [
        [*module._forward_hooks, *module._forward_pre_hooks, *module._forward_pre_hooks_with_kwargs]
        for module in modules
    ]
    methods = [[name for name, value in vars(module).items() if callable(value)] for module in modules]
    return hooks, methods, [module.training for module in modules]


def logits_of(model, tokens, mask=None):
    """By the user's own call of any model."""
    output = (model.model if isinstance(model, ah.Adapter) else model)(tokens, attention_mask=mask)
    return getattr(output, "logits", output)


def moved(cache, point=None):
    """Which (slice, line, position) an edit changed."""
    return ah.writes(cache, point=point).values > 0


def refused(match):
    return pytest.raises(ah.AnchorHooksError, match=match)


def close(found, expected, atol=1e-5):
    found, expected = (torch.as_tensor(getattr(x, "data", x) if hasattr(x, "dims") else x) for x in (found, expected))
    torch.testing.assert_close(
        *(x.detach().cpu().double() for x in (found, expected)), atol=atol, rtol=0, equal_nan=True
    )
