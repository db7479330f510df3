"""HookedTransformer's methods for text and tokens."""

from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor

from anchor_adapters.errors import AnchorHooksError, brief
from anchor_adapters.inputs import Array, Lines, is_text, token_ids
from anchor_adapters.ngpt.network import Network


class TextMethods(Network):
    """Each takes and gives what HookedTransformer's method of that name does."""

    def to_tokens(
        self,
        input: Lines,
        prepend_bos: bool | None = None,
        padding_side: str | None = None,
        move_to_device: bool = True,
        truncate: bool = False,
    ) -> Int[Tensor, "batch pos"]:
        """The ids of some lines, padded to one length."""
        tokens, real = self.tokens_and_mask(input, prepend_bos, padding_side)
        if truncate and tokens.shape[1] > self.cfg.n_ctx:
            lines = [line[kept][: self.cfg.n_ctx] for line, kept in zip(tokens, real, strict=True)]
            tokens, _ = self.tokens_and_mask(lines, padding_side=padding_side)
        return tokens if move_to_device else tokens.cpu()

    def to_string(self, tokens: Array) -> str | list[str]:
        """The text of one line of ids, or of each."""
        ids = torch.atleast_1d(token_ids("tokens", tokens, self.cfg.d_vocab))
        return self.tokenizer.decode(ids.tolist()) if ids.ndim == 1 else list(map(self.tokenizer.decode, ids.tolist()))

    def to_str_tokens(
        self, input: Lines, prepend_bos: bool | None = None, padding_side: str | None = None
    ) -> list[str] | list[list[str]]:
        """The words of one line, or of each."""
        tokens, real = self.tokens_and_mask(input, prepend_bos, padding_side)
        lines = [list(map(self.tokenizer.word, line[kept].tolist())) for line, kept in zip(tokens, real, strict=True)]
        return lines if len(lines) > 1 or (is_text(input) and not isinstance(input, str)) else lines[0]

    def to_single_token(self, string: str) -> int:
        """The id of one word."""
        ids = self.tokenizer.encode(string)
        if len(ids) != 1:
            raise AnchorHooksError(f"{brief(string)} is {len(ids)} tokens, not one.")
        return ids[0]

    def to_single_str_token(self, int_token: int) -> str:
        """The word of one id."""
        return self.tokenizer.word(int(token_ids("int_token", int_token, self.cfg.d_vocab)))

    def get_token_position(self, single_token: str | int, input: Lines, mode: str = "first", **options: Any) -> int:
        """Where a token first, or last, stands in a prompt."""
        token = self.to_single_token(single_token) if isinstance(single_token, str) else int(single_token)
        tokens = self.to_tokens(input, **options)
        if len(tokens) != 1 or mode not in ("first", "last"):
            raise AnchorHooksError("get_token_position takes one prompt, and the mode 'first' or 'last'.")
        found = (tokens[0] == token).nonzero()
        if not len(found):
            raise AnchorHooksError(f"The token {brief(single_token)} is not in the prompt.")
        return int(found[0 if mode == "first" else -1])
