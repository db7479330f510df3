"""Training an nGPT from scratch, on any task and with any loss terms."""
