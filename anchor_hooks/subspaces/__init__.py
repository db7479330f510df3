"""Where a concept lives, and how to find that out from labelled states."""
