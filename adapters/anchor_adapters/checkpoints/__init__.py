"""Reading and writing nGPT checkpoints."""
