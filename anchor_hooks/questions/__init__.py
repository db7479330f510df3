"""From a question to a checked answer: what a model now says, where to edit, how hard, and whether it worked."""
