"""Arrangements of tokens for the same block: for hooks, for training, and for many short lines."""
