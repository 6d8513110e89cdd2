"""Fitting NumPyro models that contain exact inner ones.

`density.py` turns an analysis into a log density, which `fit` samples and `optimize` maximizes.
`predictive.py` reruns the analysis for each draw, for `predictions`, the predictive checks and `recover`.
"""

from .estimate import Estimate, optimize
from .evidence import Evidence, marginal_likelihood
from .figures import plot_recovery
from .formulas.predictor import sample_linear_predictor
from .groups import per
from .labels import encode_labels
from .predictive import add_predictions, inner_posterior, plot_predictions, predictions
from .recovery import recover
from .reporting import FitWarning
from .sampling import fit

__all__ = [
    "Estimate",
    "Evidence",
    "FitWarning",
    "add_predictions",
    "encode_labels",
    "fit",
    "inner_posterior",
    "marginal_likelihood",
    "optimize",
    "per",
    "plot_predictions",
    "plot_recovery",
    "predictions",
    "recover",
    "sample_linear_predictor",
]
