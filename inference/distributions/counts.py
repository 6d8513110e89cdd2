"""Observations that are given as a count for each value."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeGuard, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, MultinomialProbs, constraints
from numpyro.distributions.batch_util import promote_batch_shape
from scipy.special import gammaln

from ..compiler.evaluation import run_in_graph
from ..diagnostics.errors import ModelError, abbreviate_value
from ..ir.ops import Array
from ..sum_product.log_weights import (
    LogWeight,
    multiply_last_dimension,
    multiply_weights,
    raise_to_power,
    to_log_indicator,
    to_log_weight,
    to_node,
)
from .alignment import align_to_measure, convert_to_pandas, find_shared_index
from .columns import convert_to_array, describe_invalid_cell, is_pandas, is_scalar, widen_dtype
from .finite_measure import FiniteMeasure
from .measure import build_measure
from .values import is_varying

if TYPE_CHECKING:
    import pandas as pd

type KeyedCounts = Mapping[object, object] | pd.DataFrame | pd.Series


class Counts(Distribution):
    """A multinomial distribution over the values of a `Choice`, as `Choice.counts` returns it.

    Args:
        measure: The distribution of one trial.
        total: The number of trials, for all rows or for each. If None, `log_prob` accepts any total.
    """

    pytree_data_fields = ("measure", "total")

    def __init__(self, measure: FiniteMeasure, total: object = None) -> None:
        if hasattr(total, "to_numpy"):
            total = widen_dtype(convert_to_array(align_to_measure("The total", total, measure)))
        self.measure, self.total = measure, cast("ArrayLike | None", total)
        super().__init__(measure.batch_shape, (measure.support.size,), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        """Vectors of non-negative integers."""
        return constraints.independent(constraints.nonnegative_integer, 1)

    def expand(self, batch_shape: Sequence[int]) -> Counts:
        """Return this distribution with a larger batch.

        Args:
            batch_shape: The shape to which the batch is broadcast.
        """
        if tuple(batch_shape) == self.measure.batch_shape:
            return Counts(self.measure, self.total)
        return Counts(build_measure(lambda: self.measure.expand(tuple(batch_shape))), self.total)

    def sample(self, key: jax.Array | None, sample_shape: tuple[int, ...] = ()) -> ArrayLike:
        """Return random counts, of shape `sample_shape + batch_shape + event_shape`.

        Args:
            key: A JAX random key.
            sample_shape: The shape of the independent draws from each row.
        """
        if self.total is None:
            raise ModelError("To draw counts, give the number of trials in each row: choice.counts(total).")
        max_total = int(np.max(self.total))
        multinomial = MultinomialProbs(self.measure.compute_probs(), self.total, total_count_max=max_total)
        return multinomial.sample(key, sample_shape)

    def log_prob(self, value: object, intermediates: object = None) -> jax.Array:
        """Return the multinomial log probability of the counts in each row.

        Args:
            value: A mapping or DataFrame from value to count, or an array in the order of the values.
            intermediates: Unused; part of NumPyro's interface.
        """
        return self._compute_log_prob(value)

    @run_in_graph
    def _compute_log_prob(self, counts: object) -> LogWeight:
        measure = self.measure
        if measure.support.is_traced and _has_keys(counts):
            columns = [_validate_counts(column) for _, column in self.align_counts(counts)]
            log_probs = [measure.log_prob(value) for value, _ in counts.items()]
            log_factors = [*map(raise_to_power, log_probs, columns, strict=True)]
        else:
            columns, unknown_columns = self.split_counts(counts)
            log_factors = [to_log_indicator(sum(unknown_columns.values()) == 0)]
            if isinstance(measure.log_weights, list):
                log_factors.append(raise_to_power(measure.log_scale, sum(columns)))
                log_factors += map(raise_to_power, measure.log_weights, columns, strict=True)
            else:
                log_powers = raise_to_power(measure.compute_log_probs(), stack_counts(columns))
                log_factors.append(multiply_last_dimension(to_node(log_powers)))
        if approximation := measure.error_estimate and measure.error_estimate.approximation:
            log_factors = [approximation.check_log_prob(measure, multiply_weights(log_factors))]
        total = sum(columns)
        log_coefficient = compute_log_factorial(total) - sum(map(compute_log_factorial, columns))
        has_total = to_log_indicator(self.total is None or total == self.total)
        return multiply_weights([*log_factors, to_log_weight(log_coefficient), has_total])

    def align_counts(self, counts: KeyedCounts, reorder: bool = True) -> list[tuple[object, object]]:
        """Return each value of `counts` with its column, in the order of the rows.

        Args:
            counts: A mapping or DataFrame from value to count.
            reorder: If false, pandas rows in a different order raise a `ModelError`.
        """
        if not any(is_pandas(column) for _, column in counts.items()):
            return list(counts.items())
        columns = {f"The count of {value!r}": column for value, column in counts.items()}
        find_shared_index(columns, defines_rows=False)
        if is_pandas(counts) and counts.ndim == 2:
            return list(align_to_measure("The table of counts", counts, self.measure, reorder).items())
        # A list has no index, so its row order is ambiguous if a pandas column is reordered.
        reorder = reorder and all(is_pandas(column) or is_scalar(column) for column in columns.values())
        return [
            (value, align_to_measure(f"The count of {value!r}", column, self.measure, reorder))
            for value, column in counts.items()
        ]

    def split_counts(self, counts: object) -> tuple[list[Array], dict[object, Array]]:
        """Return the column of `counts` for each value of the support, and the columns of other values."""
        counts, support = convert_to_pandas(counts), self.measure.support
        if not _has_keys(counts):
            array = counts if is_varying(counts) else np.asarray(counts)
            if array.shape[-1:] != self.event_shape:
                raise ModelError(
                    f"Counts of shape {array.shape} do not match the values "
                    f"{abbreviate_value(support.values)}. Give a dict or DataFrame, by value."
                )
            return [_validate_counts(array[..., index]) for index in range(support.size)], {}
        columns: list[Array] = [np.zeros((), int)] * support.size
        unknown_columns = {}
        for value, column in self.align_counts(counts):
            column, index = _validate_counts(column), support.find_index(value)
            if index < 0:
                unknown_columns[value] = column
            else:
                columns[index] = columns[index] + column
        return columns, unknown_columns


def _promote_scanned_counts(counts: Counts) -> Counts:
    """Return `counts` with the batch shape that it has after `scan` has stacked its arrays."""
    if counts.total is None:
        return Counts(counts.measure)
    total = jnp.asarray(counts.total)
    missing_dims = range(1, 1 + len(counts.measure.batch_shape) - total.ndim)
    return Counts(counts.measure, jnp.expand_dims(total, missing_dims))


promote_batch_shape.register(Counts, cast("Callable[..., NoReturn]", _promote_scanned_counts))


def compute_log_factorial(count: ArrayLike) -> Array:
    return jax.lax.lgamma(to_node(count) + 1) if is_varying(count) else gammaln(np.asarray(count, float) + 1)


def stack_counts(columns: Sequence[Array]) -> Array:
    xp = jnp if any(map(is_varying, columns)) else np
    return xp.stack(xp.broadcast_arrays(*columns), -1)


def _has_keys(counts: object) -> TypeGuard[KeyedCounts]:
    return hasattr(counts, "keys")


def _validate_counts(column: object) -> Array:
    if is_varying(column):
        return column
    cells = numbers = np.asarray(column)
    if cells.dtype.kind not in "biuf":
        flat_numbers = [cell if is_scalar(cell) else np.nan for cell in cells.ravel().tolist()]
        numbers = np.reshape(flat_numbers, cells.shape)
    is_invalid = ~(np.isfinite(numbers) & (numbers >= 0) & (numbers == np.floor(numbers * 1.0)))
    if is_invalid.any():
        description = describe_invalid_cell(column, cells, is_invalid)
        raise ModelError(f"A count is {description}, but counts must be non-negative whole numbers.")
    return widen_dtype(numbers)
