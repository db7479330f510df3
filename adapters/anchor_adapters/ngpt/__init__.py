"""The reduced nGPT of the Sparse Concept Anchoring studies, with HookedTransformer's surface."""
