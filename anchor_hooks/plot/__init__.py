"""One function for each figure. Each takes labelled results and an optional Axes, and returns the Axes."""

from anchor_hooks.plot.points import amplification, damage_cloud, response_strip
from anchor_hooks.plot.series import answer_kinds, curves, dose_steps, frontier
from anchor_hooks.plot.sites import probe_traces, site_map
from anchor_hooks.plot.text import ShadedText, tokens

__all__ = [
    "ShadedText",
    "amplification",
    "answer_kinds",
    "curves",
    "damage_cloud",
    "dose_steps",
    "frontier",
    "probe_traces",
    "response_strip",
    "site_map",
    "tokens",
]
