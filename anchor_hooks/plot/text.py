"""Text with each token shaded by a value, for notebooks."""

from collections.abc import Iterator
from dataclasses import dataclass

import jinja2
import numpy as np
import xarray as xr
from jaxtyping import Int
from torch import Tensor
from transformer_lens import ActivationCache

from anchor_adapters.cache_reading import trace_of
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.tokenization import Tokenization
from anchor_hooks.plot.canvas import other_dims, quantity, require_dims

MAX_TOKENS = 50_000
_MOST_JOINED = 8
_TEMPLATE = jinja2.Environment(autoescape=True).from_string(
    '<div class="tex2jax_ignore mathjax_ignore" style="font-family:monospace;line-height:1.8">'
    '{% for line in lines %}<div style="white-space:pre-wrap">{% for text, value in line %}'
    '<span title="{{ "%.3f" | format(value) }}" style="'
    'background:rgba({{ "214,39,40" if value > 0 else "31,119,214" }},'
    '{{ "%.2f" | format(0.7 * [value | abs / limit, 1] | min) }})">{{ text }}</span>{% endfor %}</div>{% endfor %}'
    '<small>{{ name }}: full red is {{ "%.3g" | format(limit) }}, and blue is negative</small></div>'
)


@dataclass(frozen=True)
class ShadedText:
    """Shows in a notebook.

    Args:
        html: The markup.
    """

    html: str

    def _repr_html_(self) -> str:
        return self.html


def tokens(values: xr.DataArray, cache: ActivationCache, *, limit: float | None = None) -> ShadedText:
    """Shade the tokens of a cache by `ah.alignment` or `ah.writes` of it, as the mean over any slices left in.

    Tokens that spell one character between them are shown as one, with the largest of their values.

    Args:
        values: By line and position.
        cache: The cache that they are of.
        limit: The value that gets the full color. By default, the largest.
    """
    require_dims(values, "position")
    frame = trace_of(cache).frame
    values = values if "line" in values.dims else values.expand_dims("line")
    shades = values.mean(other_dims(values, "line", "position")).transpose("line", "position")
    if frame.tokens is None or shades.line.max() >= len(frame.real) or shades.size > MAX_TOKENS:
        raise AnchorHooksError(
            f"Give up to {MAX_TOKENS:,} values, and the cache from ah.run_with_cache that they are of."
        )
    lines = []
    for line, row in zip(shades.line.values, np.nan_to_num(shades.values), strict=True):
        shown = dict(zip(shades.position.values, row, strict=True))
        lines.append(
            [
                (text, max(found, key=abs))
                for positions, text in _pieces(frame.tokenization, frame.tokens[line][frame.real[line]])
                if (found := [shown[position] for position in positions if position in shown])
            ]
        )
    limit = limit or float(abs(shades.fillna(0)).max()) or 1.0
    return ShadedText(_TEMPLATE.render(lines=lines, limit=limit, name=quantity(values)))


def _pieces(tokenization: Tokenization, ids: Int[Tensor, " position"]) -> Iterator[tuple[range, str]]:
    """The shortest runs of positions that decode to whole characters, with their text."""
    start = 0
    for end in range(1, len(ids) + 1):
        text = tokenization.decode(ids[start:end].tolist())
        if not text.endswith("\N{REPLACEMENT CHARACTER}") or end in (start + _MOST_JOINED, len(ids)):
            yield range(start, end), text.replace("\n", "↵\n")
            start = end
