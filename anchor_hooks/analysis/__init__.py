"""Measurements of a stream, from one cache or across a sweep."""

from anchor_hooks.analysis import metrics

__all__ = ["metrics"]
