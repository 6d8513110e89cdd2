"""Converts the distribution of a latent site to a finite `Choice`, within `limits.elements`."""

from collections.abc import Sequence
from itertools import chain, combinations
from math import exp, lgamma, prod
from typing import cast

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from ..diagnostics.errors import ModelError, limits, make_limit_error
from ..ir.axes import has_row_axis
from ..ir.graph import ConcretizationRequired, get_current_graph
from ..ir.indexing import reshape, stack, take
from ..ir.lazy_stacks import create_lazy_stack
from ..ir.node import Node, get_axes, has_variables
from ..ir.ops import Array
from ..sum_product.log_weights import NUMBER_TYPES, to_log_weight, to_node
from .choice import Choice, get_finite_measure, has_finite_support, wrap_measure
from .columnar import ColumnarValues
from .deduplication import merge_weighted_entries
from .finite_measure import FiniteMeasure
from .likelihoods import (
    compute_site_log_prob,
    convert_plain_bernoulli,
    create_category_choice,
    tabulate_log_probs,
    unwrap_distribution,
)
from .measure import raise_missing_support
from .normalization import is_compound, mask_unnormalized_rows, unwrap_latent
from .overrides import find_overrides, is_unmodified
from .support import Support, make_integer_support
from .values import ARRAY_TYPES, is_varying

_CATEGORICAL_TYPES = (dist.CategoricalProbs, dist.CategoricalLogits)


def is_enumerable(distribution: Distribution) -> bool:
    """Return whether `convert_to_choice` handles `distribution`. Other sites need integration variables."""
    if type(distribution) is Choice:
        return distribution.has_enumerate_support
    if type(distribution) is dist.BernoulliProbs or type(distribution) in _CATEGORICAL_TYPES:
        return True
    base = unwrap_distribution(distribution)
    if isinstance(base, Choice):
        return has_finite_support(base)
    if is_unmodified(base, dist.Delta):
        return base is distribution and not distribution.batch_shape
    if is_compound(base) or isinstance(base, dist.Independent):
        return False
    support = base.support
    if _has_custom_enumeration(base) or support is None or constraints.is_dependent(support):
        return True
    if isinstance(support, constraints.integer_interval):
        return not has_variables(support.upper_bound)
    return support.is_discrete and not hasattr(support, "lower_bound")


def convert_to_choice(name: str, distribution: Distribution) -> Choice:
    if type(distribution) is Choice or is_unmodified(distribution, Choice):
        return distribution
    if choice := convert_plain_bernoulli(distribution):
        return choice
    if isinstance(distribution, _CATEGORICAL_TYPES) and not find_overrides(type(distribution)):
        return create_category_choice(distribution)
    if is_unmodified(distribution, dist.Delta) and not distribution.batch_shape:
        support = get_finite_measure(Choice([distribution.v])).support
        return wrap_measure(FiniteMeasure(support, [to_log_weight(distribution.log_density)]))
    base = unwrap_latent(name, distribution)
    if base is not distribution and isinstance(base, Choice) and not distribution.event_shape:
        return convert_to_choice(name, base).expand(distribution.batch_shape)
    support, log_probs = _tabulate_distribution(name, distribution, base)
    return wrap_measure(FiniteMeasure(support, mask_unnormalized_rows(name, base, log_probs)))


def _tabulate_distribution(name: str, distribution: Distribution, base: Distribution) -> tuple[Support, Node]:
    """Return the support of `distribution`, and its log-probabilities along the last dimension."""
    is_custom = _has_custom_enumeration(base) and base.event_shape == distribution.event_shape
    if isinstance(distribution, Choice):
        source = Choice(distribution.enumerate_support(expand=False)) if is_custom else distribution
        support = get_finite_measure(source).support
        log_probs = (compute_site_log_prob(name, distribution, value) for value in support.values)
        columns = [jnp.broadcast_to(log_prob, distribution.batch_shape) for log_prob in log_probs]
        return support, to_node(jnp.stack(columns, -1))
    if is_custom:
        values = _enumerate_custom_support(name, base)
    elif isinstance(distribution.support, constraints.multinomial):
        values = _enumerate_count_vectors(name, distribution, distribution.support.upper_bound)
    else:
        support = make_integer_support(*_find_integer_bounds(name, distribution, base))
        return support, tabulate_log_probs(name, distribution, cast("Array", support.array))
    entry = ColumnarValues.from_columns(None, {(): values})
    support, log_probs = merge_weighted_entries([entry], tabulate_log_probs(name, distribution, values))
    return support, to_node(log_probs)


def _has_custom_enumeration(distribution: Distribution) -> bool:
    return "enumerate_support" in find_overrides(type(distribution))


def _enumerate_custom_support(name: str, distribution: Distribution) -> Array:
    """Return `enumerate_support()` without its batch dimensions, along which it must be constant."""
    values = distribution.enumerate_support(expand=False)
    values = values if is_varying(values) else np.asarray(values)
    values = values.reshape(len(values), -1, *distribution.event_shape)
    if values.shape[1] > 1 and (is_varying(values) or (values != values[:, :1]).any()):
        raise ModelError(
            f"The enumerate_support of {type(distribution).__name__} at site {name!r} differs between the "
            f"elements of batch_shape={distribution.batch_shape}. Sample each element at a site of its own."
        )
    return values[:, 0]


def _enumerate_count_vectors(name: str, distribution: Distribution, total_count: ArrayLike) -> np.ndarray:
    """Return every vector of `distribution.event_shape` whose counts sum to some element of `total_count`."""
    (length,) = distribution.event_shape
    totals = np.unique(np.nan_to_num(_get_concrete_bound(name, total_count)).clip(0).astype(int)).tolist()
    log_sizes = [lgamma(total + length) - lgamma(total + 1) - lgamma(length) for total in totals]
    _check_support_size(name, distribution, sum(exp(min(log_size, 700)) for log_size in log_sizes))
    return np.concatenate([_enumerate_compositions(total, length) for total in totals])


def _enumerate_compositions(total: int, length: int) -> np.ndarray:
    if length == 1:
        return np.array([[total]])
    separators = np.fromiter(chain.from_iterable(combinations(range(total + length - 1), length - 1)), int)
    return np.diff(separators.reshape(-1, length - 1), prepend=-1, append=total + length - 1) - 1


def _find_integer_bounds(name: str, distribution: Distribution, base: Distribution) -> tuple[int, int]:
    """Return the least and greatest value of `distribution`, which is `base` within any wrappers."""
    support = distribution.support
    if support is constraints.boolean:
        return 0, 1
    if not isinstance(support, constraints.integer_interval):
        raise ModelError(
            f"Cannot enumerate site {name!r}: {type(base).__name__} has no finite support of single values. "
            "Sample it outside the model and pass it in as an argument."
        )
    low = int(_get_concrete_bound(name, support.lower_bound).min())
    high = int(np.nan_to_num(_get_concrete_bound(name, support.upper_bound)).max())
    _check_support_size(name, distribution, high - low + 1)
    return low, high


def _get_concrete_bound(name: str, value: ArrayLike) -> np.ndarray:
    bound = get_current_graph().lift_value(value)
    if bound.is_traced:
        raise ModelError(
            f"Cannot enumerate site {name!r}: the number of its values is traced. Pass it as a plain number "
            "(under jax.jit, as a static argument)."
        )
    if has_row_axis(bound.axes) and np.ptp(bound.get_concrete_value(), 0).any():
        raise ConcretizationRequired(bound.axes[:1])  # Each row has its own support.
    return bound.get_concrete_value()


def _check_support_size(name: str, distribution: Distribution, value_count: float) -> None:
    # About 8 arrays of the support's size are in memory while its weights are computed.
    element_count = 8 * value_count * prod(distribution.shape())
    if element_count > limits.elements:
        raise make_limit_error(
            "elements",
            f"Site {name!r} has {value_count:.3g} values, whose weights need {element_count:.3g} numbers",
            "Use a smaller total_count or range, or a continuous approximation such as dist.Normal.",
        )


def select_batch_element(choice: Choice, index: tuple[int, ...]) -> Choice:
    measure, graph = get_finite_measure(choice), get_current_graph()
    log_probs = take(measure.compute_log_probs(), *map(graph.make_constant, index))
    # A site needs to know only that values may be missing, and why.
    compute_full, estimate = measure.compute_full_support and raise_missing_support, measure.error_estimate
    return wrap_measure(
        FiniteMeasure(measure.support, log_probs, compute_full_support=compute_full, error_estimate=estimate)
    )


def stack_batch_values(values: Sequence[object], batch_shape: tuple[int, ...]) -> Array:
    """Return the values that were sampled for the elements of a batch, as one array."""
    nodes = [*filter(has_variables, values)]
    if len(nodes) == len(values):
        return reshape(stack(nodes), batch_shape + nodes[0].shape)
    numbers = [value for value in values if isinstance(value, (*NUMBER_TYPES, *ARRAY_TYPES))]
    if len(numbers) < len(values):
        return np.fromiter(values, object, len(values)).reshape(batch_shape)
    if any(map(get_axes, numbers)) and not np.ndim(numbers[0]):
        dtype, graph = jnp.result_type(*numbers), get_current_graph()
        return create_lazy_stack(
            [graph.lift_value(jnp.asarray(number, dtype)) for number in numbers], batch_shape
        )
    return jnp.array(numbers).reshape(batch_shape + np.shape(numbers[0]))
