"""The `Measure` of a distribution with finitely many values."""

from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..compiler.evaluation import run_in_graph
from ..diagnostics.errors import ModelError
from ..ir.indexing import pad_index_lists, reshape
from ..ir.node import Node
from ..ir.ops import Array
from ..sum_product.log_weights import LogWeight, invert_weight, normalize_log_weights, to_log_weight, to_node
from ..sum_product.reductions import compute_weighted_mean, sum_last_dimension, sum_segments
from .columnar import ColumnarValues, get_template, make_entry
from .deduplication import deduplicate_entries, merge_weighted_entries
from .expectations import check_numeric_value, compute_expectation, convert_to_number, make_non_scalar_error
from .label_supports import VaryingLabelSupport
from .rounding import compute_match_mask
from .support import Support
from .table import LogWeights, RowMetadata, WeightTable, check_plate_shape, find_columns
from .values import is_varying

if TYPE_CHECKING:
    from .measure import Measure

_MAX_GUMBEL_SIZE = 4
"""Rows with at most this many values draw a random number for each. Longer rows invert their CDF."""


class Approximation(Protocol):
    """Describes a result that has no tolerance, such as a sampled one. It contains no traced value."""

    def compute_error(self, measure: "Measure") -> ArrayLike: ...

    def check_query(self, measure: "Measure", query_name: str) -> None:
        """Raise a `ModelError` if `measure` has no sound estimate of the `Choice` member `query_name`."""

    def check_log_prob(self, measure: "Measure", log_prob: LogWeight) -> LogWeight:
        """Return `log_prob`, unless it is -inf only because the approximation may have missed a value."""
        ...

    def check_gradient(self, measure: FiniteMeasure, outputs: object, is_vectorized: bool) -> None:
        """Raise a `ModelError` if `outputs`, a function of `measure`, may have a wrong gradient."""

    def transform_approximation(self, transform: Callable[["Measure"], "Measure"]) -> Approximation:
        """Return the approximation of `transform(measure)`."""
        ...

    def merge_approximation(self, other: Approximation) -> Approximation:
        """Return the approximation of a batch that has the rows of both."""
        ...


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ErrorEstimate:
    """The error of a result that was integrated numerically, truncated or approximated."""

    error: float | jax.Array = 0.0
    """The error from integration and truncation, to which that of `approximation` is added."""
    min_log_prob: float | jax.Array | None = None
    """After truncation: the smallest log probability that is still accurate to `tolerance`."""
    tolerance: float = field(default=0.0, metadata={"static": True})
    effective_sample_size: float | jax.Array | None = None
    approximation: Approximation | None = field(default=None, metadata={"static": True})


@dataclass(eq=False)
class FiniteMeasure(WeightTable):
    """A `WeightTable` that implements `Measure`, which documents the members."""

    log_normalizer: LogWeight = 0.0
    _: KW_ONLY
    compute_full_support: Callable[[], FiniteMeasure] | None = None
    error_estimate: ErrorEstimate | None = None

    is_continuous = False

    @classmethod
    def from_log_weights(
        cls, support: Support, log_weights: LogWeights, rows: RowMetadata | None = None
    ) -> FiniteMeasure:
        """Return the measure that is proportional to `log_weights`."""
        if isinstance(log_weights, list):
            return cls(support, *normalize_log_weights(log_weights))
        log_weights = to_node(log_weights)
        log_total = sum_last_dimension(log_weights)
        measure = cls(support, log_weights, invert_weight(log_total), log_total, rows=rows)
        return measure.normalize_weights() if measure.batch_shape or isinstance(log_total, float) else measure

    @property
    def is_numeric(self) -> bool:
        return self.support.is_numeric

    def iterate_templates(self) -> Iterator[object]:
        support = self.support
        return map(get_template, (support.union if type(support) is VaryingLabelSupport else support).entries)

    def to_finite(self) -> FiniteMeasure:
        return self

    @run_in_graph
    def compute_probs(self) -> jax.Array:
        return jnp.exp(self.compute_merged_log_probs())

    @run_in_graph
    def compute_row_probs(self) -> jax.Array:
        """Return the probabilities of each row's own values, in the layout of `support_indices`."""
        return jnp.exp(self.compute_column_log_probs())

    @run_in_graph
    def find_mode_indices(self) -> jax.Array:
        indices = self.support_indices
        if indices is None or self.support.is_traced:
            return jnp.argmax(self.compute_log_masses(), -1)
        return jnp.asarray(indices)[np.arange(len(indices)), self.compute_column_log_probs().argmax(-1)]

    def check_gradient(self, outputs: object, is_vectorized: bool = False) -> None:
        """`is_vectorized` says whether the nodes in `outputs` were computed with the values along an axis."""
        if self.error_estimate and self.error_estimate.approximation:
            self.error_estimate.approximation.check_gradient(self, outputs, is_vectorized)

    expectation = compute_expectation

    def variance(self) -> LogWeight:
        values = self.support.array
        if values is None:
            numbers = [convert_to_number(check_numeric_value(value)) for value in self.support.values]
            values = jnp.stack([*map(to_node, numbers)], -1)
        mean = to_node(self.expectation(None))
        event_dims = [1] * (mean.ndim - len(self.batch_shape))
        log_probs = reshape(self.compute_log_probs(), (*self.batch_shape, *event_dims, self.support.size))
        deviations = to_node(values) - reshape(mean, (*mean.shape, 1))
        return compute_weighted_mean(log_probs, to_node(deviations**2))

    def entropy(self) -> LogWeight:
        if self.support.is_traced:
            log_probs, log_masses = self.compute_log_probs(), self.compute_log_masses()
        else:
            log_probs = log_masses = self.compute_column_log_probs()
        return to_log_weight(0.0 - compute_weighted_mean(log_probs, log_masses))

    def cdf(self, bound: Node) -> LogWeight:
        values, bounds = self._get_scalar_values(), bound[..., None]
        is_below = (values <= bounds) | compute_match_mask(values, bound, not self.support.is_traced)
        self.check_gradient(is_below)
        indicator = jnp.where(jnp.isnan(bounds), np.nan, is_below)
        return compute_weighted_mean(self.compute_log_probs(), to_node(indicator))

    def icdf(self, level: Node) -> LogWeight:
        probs = jnp.exp(self.compute_log_probs())
        values = jnp.broadcast_to(self._get_scalar_values(), probs.shape)
        order = jnp.argsort(values, -1)
        values, probs = jnp.take_along_axis(values, order, -1), jnp.take_along_axis(probs, order, -1)
        threshold = level[..., None] * (1 - 256 * jnp.finfo(probs.dtype).eps)
        is_reached = (jnp.cumsum(probs, -1) >= threshold) & (probs > 0)
        self.check_gradient(is_reached)
        quantile = jnp.where(is_reached, values, np.inf).min(-1)
        return to_log_weight(jnp.where((level >= 0) & is_reached.any(-1), quantile, np.nan))

    def _get_scalar_values(self) -> Node:
        if self.support.array is None:
            raise make_non_scalar_error()
        return to_node(self.support.array)

    def compute_kl_divergence(self, other: FiniteMeasure) -> LogWeight:
        if not self.support.size:
            return 0.0
        if self.support.is_traced or other.support.is_traced:
            other_log_probs = jnp.stack([to_node(other.log_prob(value)) for value in self.support.values], -1)
        else:
            indices = np.array([*map(other.support.find_index, self.support.values)])
            columns = other.find_value_columns(indices[None]) if other.batch_shape else indices
            other_log_probs = other.gather_log_probs(columns)
        log_ratios = to_node(self.compute_log_masses() - other_log_probs)
        return compute_weighted_mean(self.compute_log_probs(), log_ratios)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...]) -> object:
        shape, support_indices = sample_shape + self.batch_shape, self.support_indices
        if not self.batch_shape and self.error_estimate and self.error_estimate.approximation:
            # `categorical` would need a random number for each pair of a draw and one of the many values.
            indices = jax.random.choice(key, self.support.size, shape, p=self.compute_row_probs())
            return self.support.take_values(indices)
        if support_indices is None and (not self.batch_shape or self.support.size <= _MAX_GUMBEL_SIZE):
            log_probs = run_in_graph(self.compute_log_probs)()
            return self.support.take_values(jax.random.categorical(key, log_probs, shape=shape))
        probs = self.select_unique_rows().compute_row_probs()
        indices = _invert_cdf(probs, self.inverse_indices, jax.random.uniform(key, shape, probs.dtype))
        if support_indices is not None:
            indices = jnp.asarray(np.maximum(support_indices, 0))[np.arange(len(support_indices)), indices]
        return self.support.take_values(indices)

    def pushforward(self, transform: Callable[[object], object]) -> FiniteMeasure:
        entries, rows = [*map(transform, self.support.entries)], self.rows
        if rows is None or rows.support_indices is None:
            support, log_weights = merge_weighted_entries(entries, self.log_weights)
        else:
            support, index_map = deduplicate_entries(entries)
            indices = (
                rows.support_indices if index_map is None else np.append(index_map, -1)[rows.support_indices]
            )
            sorted_indices = np.sort(indices)
            has_duplicates = ((np.diff(sorted_indices) == 0) & (sorted_indices[:, 1:] >= 0)).any()
            rows, log_weights = replace(rows, support_indices=indices), self.log_weights
            if has_duplicates:
                unique_indices = pad_index_lists([dict.fromkeys(row[row >= 0].tolist()) for row in indices])
                rows = replace(rows, support_indices=unique_indices, inverse_indices=None)
                columns = find_columns(unique_indices, indices)
                log_weights = sum_segments(self.compute_column_log_probs(), columns, unique_indices.shape[1])
        measure = FiniteMeasure(support, log_weights, self.log_scale, self.log_normalizer, rows=rows)
        if compute_full := self.compute_full_support:
            measure.compute_full_support = lambda: compute_full().pushforward(transform)
        return measure

    def expand(self, batch_shape: tuple[int, ...]) -> FiniteMeasure:
        if batch_shape == self.batch_shape:
            return self
        check_plate_shape(self.batch_shape, batch_shape)
        measure = self.normalize_weights()
        log_probs = to_node(measure.log_weights)
        measure.log_weights = jnp.broadcast_to(log_probs, (*batch_shape, log_probs.shape[-1]))
        measure.log_normalizer = to_node(jnp.broadcast_to(to_node(self.log_normalizer), batch_shape))
        if compute_full := self.compute_full_support:
            measure.compute_full_support = lambda: compute_full().expand(batch_shape)
        return measure

    def map_nodes(self, transform: Callable[[Node], Node]) -> FiniteMeasure:
        """Return this unbatched measure with `transform(node)` in place of each node."""

        def map_leaf[T](leaf: T) -> T | Node:
            return transform(leaf) if type(leaf) is Node else leaf

        def map_entry(entry: object) -> object:
            if type(entry) is not ColumnarValues:
                return map_leaf(entry)
            return replace(entry, columns={path: map_leaf(column) for path, column in entry.columns.items()})

        support, log_weights = self.support, self.log_weights
        if type(support) is VaryingLabelSupport:
            support = VaryingLabelSupport(support.union, transform(support.indices))
        elif support.is_traced:
            support = Support([*map(map_entry, support.entries)], is_traced=True)
        measure = FiniteMeasure(
            support,
            [*map(map_leaf, log_weights)] if isinstance(log_weights, list) else map_leaf(log_weights),
            map_leaf(self.log_scale),
            map_leaf(self.log_normalizer),
            error_estimate=self.error_estimate and jax.tree.map(map_leaf, self.error_estimate),
        )
        if compute_full := self.compute_full_support:
            measure.compute_full_support = lambda: compute_full().map_nodes(transform)
        return measure

    def check_shared_values(self) -> None:
        if any(entry.batch_shape for entry in self.support.columnar_entries):
            raise ModelError("After vmap, each row has its own traced values. Query it inside the function.")

    def select_rows(self, indices: Array) -> FiniteMeasure:
        self.check_shared_values()
        support, support_indices = self.support, self.support_indices
        if support_indices is None or is_varying(indices) or indices.ndim > 1:
            return FiniteMeasure(
                support, to_node(self.compute_log_probs().reshape(-1, support.size)[indices])
            )
        log_probs = self.compute_column_log_probs().reshape(-1, support_indices.shape[1])[indices]
        support_indices = support_indices[np.asarray(indices) % len(support_indices)]
        if indices.ndim:
            return FiniteMeasure(support, to_node(log_probs), rows=RowMetadata(support_indices))
        values, (columns,) = support.values, np.nonzero(support_indices >= 0)
        entries = [make_entry(values[index]) for index in support_indices[columns]]
        return FiniteMeasure(Support(entries, support.is_traced), to_node(log_probs[columns]))

    def select_unique_rows(self) -> FiniteMeasure:
        if self.inverse_indices is None:
            return self
        _, first_rows = np.unique(self.inverse_indices, return_index=True)
        support_indices = None if self.support_indices is None else self.support_indices[first_rows]
        return FiniteMeasure(self.support, self.log_weights, rows=RowMetadata(support_indices))

    def reindex_like(self, other: FiniteMeasure) -> FiniteMeasure:
        """Return these probabilities in the layout of `other`, whose support must include `self.support`."""
        if self.support.is_traced or other.support.is_traced:
            return other.normalize_weights()
        indices = np.array([*map(self.support.find_index, other.support.values), -1])
        queries = indices[None, :-1] if other.support_indices is None else indices[other.support_indices]
        columns = self.find_value_columns(queries)
        log_probs = self.gather_log_probs(columns if self.batch_shape else columns[0])
        layout = other.normalize_weights()
        return replace(layout, log_weights=log_probs, log_scale=0.0, log_normalizer=self.log_normalizer)


@jax.jit
def _invert_cdf(probs: jax.Array, inverse_indices: np.ndarray | None, levels: jax.Array) -> jax.Array:
    """Return each row's last column of nonzero probability whose interval starts at or below its level."""

    def visit_column(column: int, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        (cdf, columns), column_probs = carry, probs[..., column]
        starts = jnp.where(column_probs > 0, cdf, np.inf)
        starts = starts if inverse_indices is None else starts[..., inverse_indices]
        return cdf + column_probs, jnp.where(starts <= levels, column, columns)

    # On a CPU, this loop is several times as fast as `cumsum` and `argmax`.
    initial_carry = jnp.zeros(probs.shape[:-1], probs.dtype), jnp.zeros(levels.shape, int)
    return jax.lax.fori_loop(0, probs.shape[-1], visit_column, initial_carry)[1]
