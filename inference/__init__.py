"""Exact nested inference for NumPyro."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# This must come first. ArviZ leaves NumPyro half imported, and going straight to a submodule then breaks it.
from numpyro import enable_x64

from ._compat import make_handler_stack_thread_local
from .api import Model, infer
from .diagnostics.errors import LimitError, ModelError, limits
from .diagnostics.progress import create_progress_bar
from .distributions.choice import Choice
from .distributions.domain import Domain
from .enumeration.conditions import require
from .enumeration.tabulated_functions import tabulate
from .iteration.fixed_points import find_fixed_point
from .sum_product.log_weights import temper

if TYPE_CHECKING:
    from .display.plots import grouped_bars
    from .explanation.report import Explanation
    from .fitting import (
        Estimate,
        Evidence,
        FitWarning,
        add_predictions,
        encode_labels,
        fit,
        inner_posterior,
        marginal_likelihood,
        optimize,
        per,
        plot_predictions,
        plot_recovery,
        predictions,
        recover,
        sample_linear_predictor,
    )

__all__ = [
    "Choice",
    "Domain",
    "Estimate",
    "Evidence",
    "Explanation",
    "FitWarning",
    "LimitError",
    "Model",
    "ModelError",
    "add_predictions",
    "create_progress_bar",
    "encode_labels",
    "find_fixed_point",
    "fit",
    "grouped_bars",
    "infer",
    "inner_posterior",
    "limits",
    "marginal_likelihood",
    "optimize",
    "per",
    "plot_predictions",
    "plot_recovery",
    "predictions",
    "recover",
    "require",
    "sample_linear_predictor",
    "tabulate",
    "temper",
]


# In single precision, a threshold can land on either side of a grid point.
if "JAX_ENABLE_X64" not in os.environ:
    enable_x64()
make_handler_stack_thread_local()


def __getattr__(name: str) -> Any:
    # pandas, Matplotlib and ArviZ take seconds to import, so they wait until they are needed.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    modules = {"grouped_bars": ".display.plots", "Explanation": ".explanation.report"}
    return getattr(import_module(modules.get(name, ".fitting"), __name__), name)
