"""Replaces NumPyro's validation of parameters and values while a graph is recording.

NumPyro raises at an invalid parameter and warns of a value outside the support, but vectorized code computes
both for rejected executions. Here the parameter becomes NaN, which is an error only if its execution is not
rejected, and the value has a log-probability of −inf. Turning validation off would lose that −inf.
"""

import logging
from contextlib import AbstractContextManager
from functools import cache, partial
from types import MethodType
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from .._compat import patch_validation
from ..compiler.evaluation import register_graph_context
from ..diagnostics.source_locations import get_current_line
from ..ir.graph import get_current_graph, is_recording
from ..ir.node import Node, has_variables
from ..ir.ops import Array
from ..ir.variables import mark_validity_check

_OPEN_CONSTRAINT_TYPES = (type(constraints.positive), constraints.greater_than)


class _LoggedWarnings(dict[str, Distribution]):
    """The warnings that one graph has logged, with the distribution that caused each."""


@register_graph_context
def defer_validation() -> AbstractContextManager[None]:
    return patch_validation(_mask_invalid_parameters, _compute_support_mask)


def get_unmasked_parameter(distribution: Distribution, name: str) -> ArrayLike:
    """Return the parameter `name` as it was passed, before invalid elements were replaced by NaN."""
    return vars(distribution).get("unmasked_parameters", {}).get(name, getattr(distribution, name))


def is_always_true(condition: ArrayLike) -> bool:
    """Return whether `condition` is concrete, and true everywhere."""
    if type(condition) is Node:
        return condition.data is not None and bool(condition.data.all())
    return condition is True or (not isinstance(condition, Tracer) and bool(np.all(condition)))


def _compute_support_mask(distribution: Distribution, value: ArrayLike) -> ArrayLike:
    support = distribution.support
    if support is None or constraints.is_dependent(support):
        return True
    if support is constraints.real and has_variables(value):
        return True
    mask = cast(Array, support(value))
    is_symbolic = has_variables(value) or has_variables(mask)
    if not is_always_true(mask) and not is_symbolic and jnp.result_type(value).kind == "f":
        # 0.3 * 10 is the count 3, up to rounding error.
        mask = mask | cast(Array, support(jnp.rint(value * 1e12) / 1e12))
        if is_recording() and type(support) in _OPEN_CONSTRAINT_TYPES:
            _warn_at_open_bound(distribution, value == vars(support)["lower_bound"])
    # An invalid parameter may be a bound of the support. That is an error, not a probability of 0.
    invalid_mask = vars(distribution).get("invalid_mask")
    return mask if invalid_mask is None else mask | invalid_mask


def _warn_at_open_bound(distribution: Distribution, is_at_bound: ArrayLike) -> None:
    """Warn of a value at an open bound: NumPyro excludes 0 from `Exponential`, despite a finite density."""
    concrete_mask = is_at_bound.data if type(is_at_bound) is Node else is_at_bound
    if concrete_mask is None or isinstance(concrete_mask, Tracer) or not np.any(concrete_mask):
        return
    message = (
        f"NumPyro gives {type(distribution).__name__} no density at the edge of its support, so that value "
        f"has probability 0. To keep it, move it just inside, as with x + 1e-12.\n    {get_current_line()}"
    )
    if get_current_graph().get_state(_LoggedWarnings).setdefault(message, distribution) is distribution:
        logging.getLogger("gricean").warning(message)


def _mask_invalid_parameters(distribution: Distribution, strict: bool = True) -> None:
    """Replace invalid parameters by NaN. Set `unmasked_parameters`, and an `invalid_mask` over the batch."""
    attributes = vars(distribution)
    for name, constraint in (_collect_constraints(type(distribution)) | distribution.arg_constraints).items():
        value = attributes.get(name)
        if value is None or constraints.is_dependent(constraint) or _can_skip_check(name, constraint, value):
            continue
        # NumPyro rejects limits that are well defined, such as a rate of 0 or a logit of −inf.
        perturbed_value = jnp.nan_to_num(jnp.where(value == 0, 1e-30, value), nan=np.nan)
        if constraint is constraints.simplex:
            # NumPyro also rejects probabilities that were rounded for display.
            total = perturbed_value.sum(-1, keepdims=True)
            perturbed_value = perturbed_value / jnp.where(abs(total - 1) < 0.02, total, 1)
        is_invalid = mark_validity_check(~jnp.logical_or(constraint(value), constraint(perturbed_value)))
        attributes.setdefault("unmasked_parameters", {})[name] = value
        event_dims = range(-constraint.event_dim, 0)
        attributes[name] = jnp.where(jnp.expand_dims(is_invalid, event_dims), np.nan, value)
        # Some parameters have dimensions after the batch dimensions.
        is_invalid = is_invalid.any(tuple(range(len(distribution.batch_shape), is_invalid.ndim)))
        attributes["invalid_mask"] = is_invalid | attributes.get("invalid_mask", False)
        attributes["log_prob"] = partial(_compute_masked_log_prob, distribution)


def _compute_masked_log_prob(distribution: Distribution, *args: object, **kwargs: object) -> jax.Array:
    """Return `log_prob`, with NaN at `invalid_mask`. Some formulas give −inf there, a silent rejection."""
    log_prob = MethodType(type(distribution).log_prob, distribution)
    return jnp.where(vars(distribution)["invalid_mask"], np.nan, log_prob(*args, **kwargs))


def _can_skip_check(name: str, constraint: constraints.Constraint, value: object) -> bool:
    """Return whether `value` needs no masking. NumPy validates concrete values much faster than a graph."""
    if constraint is constraints.real:
        return True
    if type(value) is Node and value.data is not None:
        return is_always_true(constraint(value.data))
    if isinstance(value, Tracer):
        return name == "probs"  # Sites take their logarithm, which is NaN where they are invalid.
    if isinstance(value, (int, float)):
        return is_always_true(constraint(value))
    return not hasattr(value, "__array__") or is_always_true(constraint(np.asarray(value)))


@cache
def _collect_constraints(cls: type) -> dict[str, constraints.Constraint]:
    """Merge `arg_constraints` along the MRO: `Chi2` lists only `df`, but uses the parameters of `Gamma`."""
    merged_constraints = {}
    for base in reversed(cls.__mro__):
        declared_constraints = vars(base).get("arg_constraints")
        merged_constraints |= declared_constraints if isinstance(declared_constraints, dict) else {}
    return merged_constraints
