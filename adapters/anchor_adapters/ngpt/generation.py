"""HookedTransformer's `generate`."""

import torch
from torch import Tensor
from tqdm.auto import trange
from transformer_lens.cache.key_value_cache import TransformerLensKeyValueCache
from transformer_lens.utilities import sample_logits

from anchor_adapters.errors import AnchorHooksError, brief, whole_number
from anchor_adapters.inputs import Array, Lines, is_text, token_ids
from anchor_adapters.ngpt.text import TextMethods


@torch.no_grad()
def generate(
    self: TextMethods,
    input: Lines,
    max_new_tokens: int = 10,
    stop_at_eos: bool = True,
    eos_token_id: int | list[int] | None = None,
    do_sample: bool = True,
    top_k: int | None = None,
    top_p: float | None = None,
    temperature: float = 1.0,
    freq_penalty: float = 0.0,
    use_past_kv_cache: bool = True,
    prepend_bos: bool | None = None,
    padding_side: str | None = None,
    return_type: str = "input",
    verbose: bool = False,
    attention_mask: Array | None = None,
) -> Tensor | str | list[str]:
    """Continue each prompt, with HookedTransformer's arguments.

    The vocabulary has no end token, so lines stop early only at a given `eos_token_id`.
    """
    if return_type not in ("input", "str", "tokens"):
        raise AnchorHooksError(f"return_type must be 'input', 'str' or 'tokens', not {brief(return_type)}.")
    tokens, real = self.tokens_and_mask(
        input, prepend_bos, padding_side or ("left" if is_text(input) else None), attention_mask
    )
    if attention_mask is None:
        real = real & self.tokenization.real_tokens(tokens)
    whole_number("max_new_tokens", max_new_tokens, 0, self.cfg.n_ctx - int(real.sum(1).max()) + 1)
    stops = tokens.new_empty(0)
    if stop_at_eos and eos_token_id is not None:
        stops = token_ids("eos_token_id", eos_token_id, self.cfg.d_vocab).to(tokens.device)
    cache = TransformerLensKeyValueCache.init_cache(self.cfg, tokens.device, len(tokens)) if use_past_kv_cache else None
    finished = torch.zeros_like(real[:, 0])
    done = 0
    for _ in trange(max_new_tokens, disable=not verbose):
        logits = self(tokens[:, done:], attention_mask=real[:, done:], past_kv_cache=cache)
        last_real = real[:, done:].cumsum(1).argmax(1)
        chosen = sample_logits(
            logits[torch.arange(len(logits)), last_real].float(),
            top_k=top_k,
            top_p=top_p,
            temperature=temperature if do_sample else 0.0,
            freq_penalty=freq_penalty,
            tokens=tokens,
        ).masked_fill(finished, self.tokenizer.pad_token_id)
        done = tokens.shape[1] if use_past_kv_cache else 0
        tokens, real = torch.column_stack([tokens, chosen]), torch.column_stack([real, torch.ones_like(finished)])
        finished = finished | torch.isin(chosen, stops)
        if finished.all():
            break
    if return_type == "tokens" or (return_type == "input" and not is_text(input)):
        return tokens
    texts = self.to_string(tokens)
    return texts[0] if len(texts) == 1 else texts
