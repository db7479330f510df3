"""TransformerLens models: bridges, and HookedTransformer on version 3."""
