"""HookedTransformer's methods for text and tokens."""

from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.inputs import encode_lines, is_text, token_batch, token_ids
from anchor_adapters.ngpt.tokenizer import Tokenizer


class TextMethods:
    cfg: Any
    tokenizer: Tokenizer

    def tokens_and_mask(
        self, input: Any, prepend_bos: bool | None = None, padding_side: str | None = None, attention_mask: Any = None
    ) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        """Text or ids as a batch, and which are real. Ids have pads only if `padding_side` says so."""
        if prepend_bos:
            raise AnchorHooksError("This model has no BOS token. Leave prepend_bos out.")
        if was_text := is_text(input):
            input = encode_lines(input, self.tokenizer.encode)
        side = padding_side or self.tokenizer.padding_side
        tokens, real = token_batch(input, self.cfg.d_vocab, self.tokenizer.pad_token_id, side, attention_mask)
        if padding_side and not was_text and attention_mask is None:
            real = real & (tokens != self.tokenizer.pad_token_id)
        return tokens.to(self.cfg.device), real.to(self.cfg.device)

    def to_tokens(
        self,
        input: Any,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        move_to_device: bool = True,
        truncate: bool = False,
    ) -> Int[Tensor, "batch pos"]:
        tokens, real = self.tokens_and_mask(input, prepend_bos, padding_side)
        if truncate and tokens.shape[1] > self.cfg.n_ctx:
            lines = [line[kept][: self.cfg.n_ctx] for line, kept in zip(tokens, real, strict=True)]
            tokens, _ = self.tokens_and_mask(lines, padding_side=padding_side)
        return tokens if move_to_device else tokens.cpu()

    def to_string(self, tokens: Any) -> str | list[str]:
        ids = torch.atleast_1d(token_ids("tokens", tokens, self.cfg.d_vocab))
        return self.tokenizer.decode(ids.tolist()) if ids.ndim == 1 else list(map(self.tokenizer.decode, ids.tolist()))

    def to_str_tokens(self, input: Any, prepend_bos: bool | None = None, padding_side: str | None = None) -> list[Any]:
        tokens, real = self.tokens_and_mask(input, prepend_bos, padding_side)
        lines = [list(map(self.tokenizer.word, line[kept].tolist())) for line, kept in zip(tokens, real, strict=True)]
        return lines if len(lines) > 1 or (is_text(input) and not isinstance(input, str)) else lines[0]

    def to_single_token(self, string: str) -> int:
        ids = self.tokenizer.encode(string)
        if len(ids) != 1:
            raise AnchorHooksError(f"{brief(string)} is {len(ids)} tokens, not one.")
        return ids[0]

    def to_single_str_token(self, int_token: int) -> str:
        return self.tokenizer.word(int(token_ids("int_token", int_token, self.cfg.d_vocab)))

    def get_token_position(self, single_token: str | int, input: Any, mode: str = "first", **options: Any) -> int:
        token = self.to_single_token(single_token) if isinstance(single_token, str) else int(single_token)
        tokens = self.to_tokens(input, **options)
        if len(tokens) != 1 or mode not in ("first", "last"):
            raise AnchorHooksError("get_token_position takes one prompt, and the mode 'first' or 'last'.")
        found = (tokens[0] == token).nonzero()
        if not len(found):
            raise AnchorHooksError(f"The token {brief(single_token)} is not in the prompt.")
        return int(found[0 if mode == "first" else -1])
