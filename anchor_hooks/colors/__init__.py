"""The color-mixing task: its palette, its lines, and how well a model has placed a concept."""

from anchor_hooks.colors.lines import (
    DOSE_BINS,
    RED_DOSE,
    Lines,
    held_out_lines,
    held_out_pairs,
    probe_lines,
    training_lines,
)
from anchor_hooks.colors.palette import (
    LEVELS,
    NAMES,
    REDNESS,
    RGB,
    SIMILARITY,
    TOKENS,
    VOCABULARY,
    check_vocabulary,
    greenness,
    redness,
)
from anchor_hooks.colors.placement import op1_states, placement

__all__ = [
    "DOSE_BINS",
    "LEVELS",
    "NAMES",
    "REDNESS",
    "RED_DOSE",
    "RGB",
    "SIMILARITY",
    "TOKENS",
    "VOCABULARY",
    "Lines",
    "check_vocabulary",
    "greenness",
    "held_out_lines",
    "held_out_pairs",
    "op1_states",
    "placement",
    "probe_lines",
    "redness",
    "training_lines",
]
