"""Continuing prompts, a token at a time."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from anchor_adapters.frame import Frame, Mask

NextLogits = Float[Tensor, "line d_vocab"]
Decoder = Callable[[Int[Tensor, "line column"], Mask], NextLogits]
"""From ids that are padded on the left, and their mask, to the next token's logits. Each call has one more column."""
Choose = Callable[[NextLogits], Int[Tensor, " line"]]
"""Picks each line's next token. It is called once for each step."""
NewTokens = Int[Tensor, "line step"]
"""What follows each prompt. Whatever comes after a line's end token means nothing."""


def decoded(decode: Decoder, prompts: Frame, steps: int, choose: Choose, end_tokens: Sequence[int] = ()) -> NewTokens:
    """Up to `steps` new tokens. It stops early once every line has had one of the `end_tokens`."""
    tokens, real = prompts.ids, prompts.real
    ends, has_ended = tokens.new_tensor(end_tokens), torch.zeros_like(real[:, 0])
    for _ in range(steps):
        chosen = choose(decode(tokens, real).float()).to(tokens.device)
        tokens, real = torch.column_stack([tokens, chosen]), F.pad(real, (0, 1), value=True)
        has_ended = has_ended | torch.isin(chosen, ends)
        if has_ended.all():
            break
    return tokens[:, prompts.real.shape[1] :]
