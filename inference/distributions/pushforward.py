"""The distribution of a function of a measure's values. The function may be undefined at probability 0."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..diagnostics.errors import ModelError
from ..ir.user_code import run_as_user_code
from ..sum_product.log_weights import LOG_ZERO, LogWeight, to_node
from .callbacks import call_on_scalars, find_type_test
from .columnar import make_entry
from .expectations import check_numeric_value, find_possible_values, raise_if_possible
from .finite_measure import FiniteMeasure
from .measure import Measure
from .support import Support


def map_values(measure: FiniteMeasure, function: Callable[[object], object]) -> FiniteMeasure:
    """Return the distribution of the user's `function(value)`."""
    call, compute_full = run_as_user_code(function), measure.compute_full_support
    if measure.support.columnar_entries:
        call = partial(call_on_scalars, call, find_type_test(function))

    def map_value(index: int, value: object) -> object:
        result = call(value)
        if result is None:
            raise ModelError("The function of marginal() returned None. Is a `return` missing?")
        return result

    return replace(
        _map_each_value(measure, map_value),
        compute_full_support=compute_full and (lambda: map_values(compute_full(), function)),
    )


def map_entries(measure: Measure, transform: Callable[[object], object]) -> Measure:
    """Return `measure.pushforward(transform)`. For an impossible value, `transform` may raise."""
    try:
        result = measure.pushforward(transform)
    except ModelError:
        if not isinstance(measure, FiniteMeasure):
            raise
        result = _map_each_value(measure, lambda index, value: transform(value))
    if compute_full := measure.compute_full_support:
        return replace(result, compute_full_support=lambda: map_entries(compute_full(), transform))
    return result


def query_numbers(measure: Measure, query: Callable[[Measure], LogWeight]) -> LogWeight:
    """Return `query(measure)`, for which only the possible values must be numeric."""
    if not isinstance(measure, FiniteMeasure) or measure.support.array is not None:
        return query(measure)
    try:
        return query(measure)
    except ModelError, TypeError, ValueError:
        is_possible = find_possible_values(measure)

        def check_value(index: int, value: object) -> object:
            if not is_possible[index]:
                raise ModelError("The value is impossible.")
            return check_numeric_value(value)

        with suppress(ModelError):
            numbers = _map_each_value(measure, check_value)
            return query(replace(numbers, error_estimate=measure.error_estimate))
        raise


def _map_each_value(measure: FiniteMeasure, function: Callable[[int, object], object]) -> FiniteMeasure:
    """Return the distribution of `function(index, value)`, without the impossible values where it raises."""
    measure.check_shared_values()
    entries, undefined_indices, size = {}, [], measure.support.size
    for index, value in enumerate(measure.support.copy_values()):
        try:
            entries[index] = make_entry(function(index, value))
        except Exception as error:
            undefined_indices.append(index)
            is_tracer_error = isinstance(error, (jax.errors.JAXTypeError, jax.errors.JAXIndexError))
            if measure.compute_log_probs().is_traced and (is_tracer_error or len(undefined_indices) == size):
                raise
            raise_if_possible(error, measure, index)
    measure.check_gradient(entries)
    if undefined_indices and measure.compute_log_probs().is_traced:
        is_undefined = (measure.compute_log_probs()[..., np.array(undefined_indices)] != LOG_ZERO).any(-1)
        measure, mask = measure.normalize_weights(), jnp.where(is_undefined[..., None], np.nan, 0.0)
        measure = replace(measure, log_weights=to_node(to_node(measure.log_weights) + mask))
    # A weight of 0 may be added to any value.
    placeholder = next(iter(entries.values()), False)
    support = Support([entries.get(index, placeholder) for index in range(size)])
    return replace(measure, support=support, compute_full_support=None).pushforward(lambda entry: entry)
