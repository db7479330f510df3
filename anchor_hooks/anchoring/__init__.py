"""Anchoring a concept in a pretrained language model. `procedure.py` tells the story, and the rest are its steps."""
