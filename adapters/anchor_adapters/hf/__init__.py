"""Plain `transformers` causal language models, with or without PEFT."""
