"""Text with each token shaded by a value, for notebooks."""

from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np
import xarray as xr

from anchor_adapters.cache_reading import CacheReader
from anchor_adapters.errors import AnchorHooksError
from anchor_hooks.plot.canvas import other_dims, quantity, require_dims

MAX_TOKENS = 50_000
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
    html: str

    def _repr_html_(self) -> str:
        return self.html


def tokens(values: xr.DataArray, cache: Any, *, limit: float | None = None) -> ShadedText:
    """Shade the tokens of a cache by `ah.alignment` or `ah.writes` of it, as the mean over any slices left in."""
    require_dims(values, "position")
    reader = CacheReader(cache)
    frame, model = reader.frame, reader.stream.model
    values = values if "line" in values.dims else values.expand_dims("line")
    shades = values.mean(other_dims(values, "line", "position")).transpose("line", "position")
    if frame.tokens is None or shades.line.max() >= len(frame.real) or shades.size > MAX_TOKENS:
        raise AnchorHooksError(
            f"Give up to {MAX_TOKENS:,} values, and the cache from ah.run_with_cache that they are of."
        )
    lines = []
    for line, row in zip(shades.line.values, np.nan_to_num(shades.values), strict=True):
        ids = frame.tokens[line][frame.real[line]]
        words = model.to_str_tokens(ids) if model.tokenizer else [f"{each} " for each in ids.tolist()]
        words = [word.replace("\n", "↵\n") + " " * (reader.stream.on_sphere and word != "\n") for word in words]
        lines.append(
            [(words[at], value) for at, value in zip(shades.position.values, row, strict=True) if at < len(words)]
        )
    limit = limit or float(abs(shades.fillna(0)).max()) or 1.0
    return ShadedText(_TEMPLATE.render(lines=lines, limit=limit, name=quantity(values)))
