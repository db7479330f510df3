"""Edits and losses on a model's states, and where they act."""

from anchor_hooks.edits import operators, patch

__all__ = ["operators", "patch"]  # imported here, so that a saved edit finds their classes
