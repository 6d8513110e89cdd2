"""Models of speakers, listeners and word learners, built on `gricean.inference`."""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["compute_referent_probs", "predict_referent", "predict_referents", "read_matrix"]

# Importing the engine enables double precision. Before JAX is imported, JAX_ENABLE_X64 has that effect.
if "jax" in sys.modules:
    import_module("gricean.inference")
else:
    os.environ.setdefault("JAX_ENABLE_X64", "1")

if TYPE_CHECKING:
    from .referents import compute_referent_probs, predict_referent, predict_referents, read_matrix
else:
    # Import lazily: the CLI is in this package, and its --help must not import JAX or pandas.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from . import referents

        return getattr(referents, name)

    def __dir__():
        return sorted({*globals(), *__all__})
