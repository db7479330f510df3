"""Composable TransformerLens hooks that remove a concept from the residual stream, and measure what that did.

The public names are listed in `__init__.pyi`. They load on first use, so that the command line starts at once.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
