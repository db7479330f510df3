"""Edits and losses on the residual stream, and where they act."""
