"""Files: where they are, how they are written safely, and the container behind our formats."""
