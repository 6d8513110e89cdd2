"""Warnings about coefficients that the data cannot identify, or that their default prior does not suit."""

import warnings
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from ...diagnostics.errors import abbreviate_value
from ..reporting import FitWarning
from .design import DesignMatrix

_MAX_MAGNITUDE_FOR_DEFAULT_PRIOR = 100
_MIN_EIGENVALUE = 1e-12


def check_fixed_effects(name: str, matrix: DesignMatrix, has_default_prior: Sequence[bool]) -> None:
    magnitudes = abs(matrix.values).max(0)
    for label, magnitude, is_default in zip(matrix.labels, magnitudes, has_default_prior, strict=True):
        if is_default and magnitude > _MAX_MAGNITUDE_FOR_DEFAULT_PRIOR:
            _warn_once(
                f"In the formula for {name!r}, the predictor {label!r} reaches {magnitude:.3g}, but its "
                "default prior suits values of about 1, and a link such as jnp.exp may overflow. Put its "
                "numeric columns in scale(), or give it a prior in priors=."
            )
    norms = np.linalg.norm(matrix.values, axis=0)
    normalized = matrix.values / np.where(norms > 0, norms, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(normalized.T @ normalized)
    is_dependent = np.linalg.norm(eigenvectors[:, eigenvalues < _MIN_EIGENVALUE], axis=1) > 1e-6
    if labels := [matrix.labels[index] for index in np.flatnonzero(is_dependent)]:
        _warn_once(
            f"In the formula for {name!r}, the data cannot identify the coefficients "
            f"{abbreviate_value(labels)}, as their columns are zero or linearly dependent. Their estimates "
            "depend on the priors. Look for an empty cell, a constant column or a redundant term."
        )


@lru_cache
def _warn_once(message: str) -> None:
    """Issue each warning once, although one fit traces its analysis many times."""
    warnings.warn(message, FitWarning, stacklevel=1)
