"""The adapter for plain `transformers` models."""

import copy
import inspect
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self, cast

from jaxtyping import Int
from torch import Tensor, nn
lazy from transformers import PreTrainedModel, PreTrainedTokenizerBase

from anchor_adapters.base import Adapter, Logits, Reader, Writer
from anchor_adapters.decoding import Choose, Decoder, NewTokens
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.frame import Frame, Mask
from anchor_adapters.hf.decoding import CachedDecoder, end_tokens_of, generated, position_ids
from anchor_adapters.hf.named_hooks import NamedHook, NamedHooks
from anchor_adapters.hf.paths import module_at, paths_of, tap_in
from anchor_adapters.hf.watcher import TransformersWatcher
from anchor_adapters.hf.weights import block_readers, block_writers, embedding_writers, head_reader
from anchor_adapters.inputs import Lines, is_text, is_tokenizer_output
from anchor_adapters.passes import Arguments
from anchor_adapters.points import EMBEDDINGS, STREAM, Point, Tap
from anchor_adapters.scope import Scope
from anchor_adapters.tokenization import PretrainedTokenization, Tokenization


class TransformersAdapter(Adapter):
    """A `transformers` causal language model, which is never converted or changed. `ah.adapt` gives one.

    Args:
        model: The model, with or without PEFT.
        tokenizer: Its tokenizer, which only text and chats need.
    """

    can_pad_left = True

    def __init__(self, model: nn.Module, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self._core = core = _language_model_in(model)
        self.tokenizer, self._paths = tokenizer, paths_of(core)
        config, embedding = core.config.get_text_config(), core.get_input_embeddings()
        self.can_skip_blocks = shares_no_keys(core)
        super().__init__(
            model,
            embedding=embedding,
            blocks=cast(nn.ModuleList, core.get_submodule(self._paths["blocks"])),
            head=core.get_output_embeddings(),
            tokenization=_tokenization(tokenizer, core, len(cast(Tensor, embedding.weight))),
            name=PurePath(core.name_or_path or "").name or type(core).__name__,
            width=getattr(config, "hidden_size", None),
            n_heads=getattr(config, "num_attention_heads", None) or 1,
            n_ctx=getattr(config, "max_position_embeddings", None) or sys.maxsize,
        )

    def __call__(self, lines: Lines | None = None, **options: Any) -> object:
        """Call the model, as `model.model(...)` would.

        Args:
            lines: Text or chats, which are padded on the right; or ids, or a tokenizer's output.
            **options: The model's own arguments.
        """
        return self.model(**self._model_inputs(lines, "right") | options)

    def generate(self, lines: Lines | None = None, **options: Any) -> object:
        """Call the model's own `generate`.

        Args:
            lines: Text or chats; or ids, or a tokenizer's output.
            **options: The arguments of transformers' `generate`.

        Returns:
            For text or chats, a list with each new text, without its prompt. Otherwise what transformers returns.
        """
        inputs = self._model_inputs(lines, "left")
        if "stop_strings" in options:
            options.setdefault("tokenizer", self.tokenizer)
        output = self.model.generate(**inputs | options)  # type: ignore[operator]
        if self.tokenizer is None or not is_text(lines) or not isinstance(output, Tensor):
            return output
        return self.tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    def hooks(self, fwd_hooks: Iterable[NamedHook]) -> AbstractContextManager[None]:
        """A context in which the model runs with TransformerLens-style hooks.

        Args:
            fwd_hooks: Pairs of a hook point's name and a function, as from `edit.fwd_hooks` or `ah.ablation_hooks`.
        """
        return Scope(self, [NamedHooks(self, fwd_hooks)]).following()

    def refresh(self) -> None:
        """Catch up with a model that has since been given PEFT layers or more tokens, in place."""
        has_same_ends = (self.embedding, self.head) == (
            self._core.get_input_embeddings(),
            self._core.get_output_embeddings(),
        )
        if not has_same_ends or len(self.W_E) != self.tokenization.d_vocab:
            TransformersAdapter.__init__(self, self.model, self.tokenizer)

    @property
    def core(self) -> nn.Module:
        return self._core

    def forward(self, tokens: Int[Tensor, "line column"], real: Mask) -> Logits:
        options: Arguments = {"attention_mask": real.long(), "use_cache": False}
        # The model's own forward pass would count pads that come before a token. Its `generate` does this too.
        if self._takes_positions and (real[:, 1:] > real[:, :-1]).any():
            options["position_ids"] = position_ids(real)
        return self.model(input_ids=tokens, return_dict=True, **options).logits

    def tap(self, point: Point) -> Tap | None:
        if point.name == STREAM:
            return super().tap(point)
        if point.name in EMBEDDINGS:
            module = self.embedding if point.name == "embed" else module_at(self._core, self._paths.get("pos_embed"))
            return None if module is None else Tap(module)
        return tap_in(self.blocks[point.depth], point.name, self._paths)

    def watcher(self) -> TransformersWatcher:
        return TransformersWatcher(self._core, self.tokenization)

    def writers(self) -> Iterator[Writer]:
        for name in EMBEDDINGS:
            if tap := self.tap(Point(name, 0)):
                yield from embedding_writers(tap.module)
        for block in self.blocks:
            yield from block_writers(block, self.width, self._paths)

    def readers(self) -> Iterator[Reader]:
        for layer in range(len(self.blocks)):
            yield from block_readers(self, layer, self._paths)
        yield head_reader(self.head, module_at(self._core, self._paths.get("ln_final")), self.stream[-1])

    def decoder(self) -> Decoder:
        return CachedDecoder(self._core)

    def continuations(self, prompts: Frame, steps: int, choose: Choose) -> NewTokens:
        return generated(self.model, prompts, steps, choose)

    @property
    def end_tokens(self) -> Sequence[int]:
        return end_tokens_of(self._core)

    def copy(self) -> Self:
        if any(vars(module).get("_disable_adapters") for module in self.modules()):
            raise AnchorHooksError("This model's PEFT adapters are disabled. Enable them, or call unload() first.")
        model = copy.deepcopy(self.model)
        untie(_language_model_in(model))  # before merging, as a LoRA may be on only one of the two
        return type(self)(_merged(model), self.tokenizer)

    def as_transformers(self) -> PreTrainedModel:
        if hasattr(self.model, "peft_config"):
            return self.copy()._core
        shared = {id(weight): weight for weight in (*self._core.parameters(), *self._core.buffers())}
        return copy.deepcopy(self._core, shared)  # saving changes the config

    def tokenizer_to_export(self) -> PreTrainedTokenizerBase | None:
        return self.tokenizer

    @cached_property
    def _takes_positions(self) -> bool:
        return "position_ids" in inspect.signature(type(self._core).forward).parameters

    def _model_inputs(self, lines: Lines | None, padding_side: str) -> Arguments:
        if lines is None or isinstance(lines, Tensor):
            return {} if lines is None else {"input_ids": lines.to(self.W_E.device)}
        self.refresh()
        frame = self.frame(lines, padding_side=padding_side)
        extras = dict(lines) if is_tokenizer_output(lines) else {}  # type: ignore[arg-type]
        extras = {name: each.to(self.W_E.device) if isinstance(each, Tensor) else each for name, each in extras.items()}
        return extras | {"input_ids": frame.tokens, "attention_mask": frame.real.long()}


def untie(model: PreTrainedModel) -> None:
    """Give a model's head a weight of its own, so that the embedding can change without it."""
    head = next(each for each in model.get_output_embeddings().modules() if "weight" in each._parameters)
    head.weight = nn.Parameter(head.weight.detach().clone(), head.weight.requires_grad)
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    vars(model).get("all_tied_weights_keys", {}).clear()


def shares_no_keys(model: PreTrainedModel) -> bool:
    """Whether each block attends with keys and values of its own. Gemma 4's later ones read those of earlier ones."""
    return not getattr(model.config.get_text_config(), "num_kv_shared_layers", 0)


def _language_model_in(model: nn.Module) -> PreTrainedModel:
    """The `transformers` model itself, inside any PEFT wrapper."""
    if any(getattr(config, "is_prompt_learning", False) for config in getattr(model, "peft_config", {}).values()):
        raise AnchorHooksError(
            "Prompt and prefix tuning add tokens that the input doesn't show. LoRA and its kin work."
        )
    core = next((each for each in model.modules() if hasattr(type(each), "get_output_embeddings")), None)
    if core is None or (head := core.get_output_embeddings()) is None:  # type: ignore[operator]
        raise AnchorHooksError(f"{type(model).__name__} has no language head. Load it with AutoModelForCausalLM.")
    if hasattr(head, "_original_component"):
        raise AnchorHooksError("A TransformerBridge has rebuilt this model in place. Pass the bridge, or load it anew.")
    return cast("PreTrainedModel", core)


def _merged(model: nn.Module) -> nn.Module:
    if not hasattr(model, "peft_config"):
        return model
    if hasattr(model, "merge_and_unload"):
        model = model.merge_and_unload()  # type: ignore[operator]
    else:  # transformers' own `add_adapter` puts PEFT's layers in without a wrapper
        for name, layer in list(model.named_modules()):
            if hasattr(layer, "base_layer"):
                layer.merge()
                model.set_submodule(name, layer.get_base_layer())
    for name in ("peft_config", "_hf_peft_config_loaded"):
        vars(model).pop(name, None)
    return model


def _tokenization(tokenizer: PreTrainedTokenizerBase | None, model: PreTrainedModel, d_vocab: int) -> Tokenization:
    if tokenizer is None:
        config = model.config.get_text_config()
        special = (getattr(config, f"{kind}_token_id", None) for kind in ("pad", "bos", "eos"))
        return Tokenization(d_vocab, *(each if isinstance(each, int) else None for each in special))
    if not hasattr(tokenizer, "added_tokens_decoder"):
        raise AnchorHooksError(f"Expected a tokenizer from AutoTokenizer, not a {type(tokenizer).__name__}.")
    return PretrainedTokenization(tokenizer, d_vocab)
