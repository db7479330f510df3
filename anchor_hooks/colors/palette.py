"""The 216 colors, in palette (R-major) order."""

import colorsys
import itertools

import numpy as np

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Model
from anchor_adapters.errors import AnchorHooksError
from anchor_adapters.ngpt.tokenizer import Tokenizer


def redness[Channel: (float, np.ndarray)](r: Channel, g: Channel, b: Channel) -> Channel:
    """How red a color is, from 0 to 1.

    Args:
        r: The red channel, from 0 to 1: a number or an array.
        g: The green channel.
        b: The blue channel.
    """
    return r * (1 - g / 2 - b / 2)


def greenness[Channel: (float, np.ndarray)](r: Channel, g: Channel, b: Channel) -> Channel:
    """How green a color is, from 0 to 1.

    Args:
        r: The red channel, from 0 to 1: a number or an array.
        g: The green channel.
        b: The blue channel.
    """
    return redness(g, r, b)


def _similarity_to_red(r: float, g: float, b: float) -> float:
    h, s, v = colorsys.rgb_to_hsv(r, g, b)
    hue = max(0, 1 - 4 * min(h, 1 - h))
    vivid = (s * v + 1) / 2
    return (vivid * hue + 1 - vivid) * s * v


LEVELS = np.array(list(itertools.product(range(6), repeat=3)))
RGB = LEVELS / 5
NAMES = tuple("c" + "".join(f"{3 * level:x}" for level in color) for color in LEVELS)
VOCABULARY = Tokenizer(("\n", "+", "=", *NAMES)).vocabulary
TOKENS = np.array([VOCABULARY.index(name) for name in NAMES])
# Every redness is a whole number of fiftieths. Rounding makes each compare exactly with a literal such as 0.8.
REDNESS = redness(*RGB.T).round(2)
SIMILARITY = np.array([_similarity_to_red(*color) for color in RGB]) ** 1.5
"""How like pure red each color looks, by hue and vividness: what alignment is graded against."""

for _table in (LEVELS, RGB, TOKENS, REDNESS, SIMILARITY):
    _table.flags.writeable = False


def check_vocabulary(model: Model) -> None:
    """Refuse a model that was not trained on these colors.

    Args:
        model: Any model.
    """
    adapter = adapt(model)
    if getattr(getattr(adapter.model, "tokenizer", None), "vocabulary", None) != VOCABULARY:
        raise AnchorHooksError(
            f"{adapter.name} was not trained on the 216-color task: its vocabulary is different. "
            "The hooks and analyses still take it, with its own tokens."
        )
