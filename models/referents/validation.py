"""Validation of numeric arguments. An invalid value raises ValueError or, if it is traced, becomes NaN.

In each function, `name` is the argument's name in error messages.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypedDict, cast

import jax.numpy as jnp
import numpy as np
from jax.core import Tracer

from .. import rsa
from .arrays import Array, Scalar, compute_log, is_traced, mask_invalid

if TYPE_CHECKING:
    import pandas as pd

type VectorLike = Sequence[Scalar] | Array | pd.Series

MAX_DEPTH = 50
"""Each level of reasoning is compiled, and adds frames to Python's call stack."""


class ListenerOptions(TypedDict, total=False):
    """The options of `predict_referent` that define the listener."""

    pragmatic: bool
    threshold: Scalar | None
    rsa_alpha: Scalar
    depth: int
    d: Scalar | None


class ListenerSettings(NamedTuple):
    """Validated `ListenerOptions`. The literal listener has depth 0."""

    threshold: Scalar | None
    d: Scalar | None
    alpha: Scalar
    depth: int


def validate_options(
    pragmatic: bool = False,
    threshold: Scalar | None = None,
    rsa_alpha: Scalar = 3,
    depth: int = 1,
    d: Scalar | None = None,
) -> ListenerSettings:
    _check_static(pragmatic, "pragmatic")
    depth = validate_depth(depth, "depth")
    depth = depth if pragmatic else 0
    d, alpha = validate_exponents(d, rsa_alpha, depth, "rsa_alpha")
    threshold = None if threshold is None else validate_number(threshold, "threshold", minimum=-math.inf)
    return ListenerSettings(threshold, d, alpha, depth)


def validate_exponents(
    d: object, alpha: object, depth: int, alpha_name: str = "alpha"
) -> tuple[Scalar | None, Scalar]:
    """Return `d`, which may be None, and `alpha`, which is 0 if there is no speaker at `depth`."""
    alpha = validate_exponent(alpha, alpha_name)
    d = None if d is None else validate_exponent(d, "d")
    if depth and d is not None:
        # The speaker raises the entries to both powers. Adding 0 times their product propagates its NaN.
        alpha = alpha + 0 * validate_exponent(d * alpha, f"d * {alpha_name}")
    return d, alpha if depth else 0.0


def validate_number(value: object, name: str, minimum: float = 0.0, maximum: float = math.inf) -> Scalar:
    """Return `value`, which must be a finite scalar within the bounds."""
    if isinstance(value, Tracer) and value.ndim == 0:
        return mask_invalid(value, jnp.isfinite(value) & (minimum <= value) & (value <= maximum))
    number = cast(float, value)
    with suppress(TypeError):
        if getattr(value, "ndim", 0) == 0 and math.isfinite(number) and minimum <= number <= maximum:
            return float(number)
    if maximum < math.inf:
        bounds = f" from {minimum:g} to {maximum:g}"
    else:
        bounds = f", {minimum:g} or more" if minimum > -math.inf else ""
    raise ValueError(f"{name} is {value!r}, but must be one finite number{bounds}.")


def validate_exponent(value: object, name: str) -> Scalar:
    """Return `value`, a power of probabilities, which multiplies the rounding errors of their logarithms."""
    return validate_number(value, name, maximum=rsa.MAX_ALPHA)


def validate_integer(value: object, name: str, minimum: int = 0, maximum: float = math.inf) -> int:
    """Return `value`, which must be a concrete whole number within the bounds."""
    _check_static(value, name)
    if validate_number(value, name, minimum, maximum) % 1:
        raise ValueError(f"{name} is {value!r}, but must be a whole number.")
    return int(cast(float, value))


def validate_depth(value: object, name: str) -> int:
    return validate_integer(value, name, maximum=MAX_DEPTH)


def _check_static(value: object, name: str) -> None:
    if isinstance(value, Tracer):
        raise ValueError(f"{name} cannot be traced. Under jax.jit, name it in static_argnames.")


def to_float_array(values: object, name: str) -> Array:
    """Return a NumPy array of doubles, or a JAX array if any of `values` is traced."""
    if not isinstance(values, np.ndarray) and is_traced(values):
        return jnp.asarray(values) * 1.0
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must hold only numbers, in rows of equal length: {error}") from None


def to_log_prior(prior: object, object_count: int, name: str = "prior") -> Array:
    """Validate a weight for each object, and return the logarithms. None is uniform."""
    if prior is None:
        return np.zeros(object_count)
    weights = to_float_array(prior, name)
    if weights.shape != (object_count,):
        raise ValueError(
            f"{name} has shape {weights.shape}, but needs one weight for each of {object_count} objects."
        )
    if isinstance(weights, np.ndarray) and not is_valid_prior(weights):
        raise ValueError(
            f"{name} is {weights.tolist()}, but weights must be finite, 0 or more, and not all 0."
        )
    return compute_log_priors(weights)


def compute_log_priors(priors: Array) -> Array:
    """Return the logarithms of the priors along the last axis, with NaN for an invalid traced prior."""
    if is_traced(priors):
        priors = mask_invalid(priors, is_valid_prior(priors)[..., None])
    return compute_log(priors)


def is_valid_prior(weights: Array) -> Array:
    max_weight = weights.max(axis=-1)
    return (weights.min(axis=-1) >= 0) & (max_weight > 0) & (max_weight < np.inf)
