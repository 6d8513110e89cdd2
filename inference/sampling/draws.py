"""The weighted return values of a sampled call."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..distributions.columnar import ColumnarValues
from ..distributions.deduplication import deduplicate_entries
from ..distributions.equality import compute_equality_key
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.support import Support
from ..distributions.table import concatenate_log_weights
from ..distributions.values import KeyPath, map_leaves
from ..ir.node import Node
from ..ir.ops import Array
from ..sum_product.log_weights import LOG_ZERO, NUMBER_TYPES, multiply_weights, to_node
from ..sum_product.reductions import sum_segments
from .runner import Outcome

REPLICATE_COUNT = 16
NO_REPLICATE = -1
"""The replicate index of an execution whose weight is exact."""


class WeightedOutcome(NamedTuple):
    outcome: Outcome
    log_weight: float | np.ndarray
    """The weight of each particle, apart from the outcome's `traced_log_weight`."""
    sample_count: float | np.ndarray
    """The number of samples that each particle represents."""
    replicate_index: int | np.ndarray
    """Indices that differ by `REPLICATE_COUNT` are parts of one replicate."""


@dataclass(eq=False)
class Draws:
    """Each array has an element for each particle whose weight is not known to be 0."""

    support: Support
    value_indices: np.ndarray
    log_weights: np.ndarray | Node
    counts: np.ndarray
    replicate_indices: np.ndarray

    @classmethod
    def from_outcomes(cls, items: Sequence[WeightedOutcome], uses_columns: bool) -> Draws:
        """If `uses_columns`, all numbers in the values are stored in arrays, as vectorized ones are."""
        groups: dict[Hashable, list[WeightedOutcome]] = {}
        for item in items:
            item = item._replace(outcome=_extract_numbers(item)) if uses_columns else item
            layout = [(path, column.shape[1:], column.dtype) for path, column in item.outcome.columns.items()]
            key = compute_equality_key(item.outcome.template), frozenset(layout)
            groups.setdefault(key, []).append(item)
        support, value_indices = _merge_supports([*map(_create_group_support, groups.values())])
        items = [item for group in groups.values() for item in group]
        log_weights, counts, replicates = map(np.hstack, [*zip(*items, strict=True)][1:])
        rows = np.flatnonzero(log_weights > LOG_ZERO)
        if any(item.outcome.traced_log_weight is not None for item in items):
            log_factors = concatenate_log_weights([*map(_get_traced_log_weight, items)])
            log_weights = to_node(multiply_weights([to_node(log_weights), log_factors]))
        return cls(support, value_indices, log_weights[rows], counts[rows], replicates[rows])

    @cached_property
    def _log_maxima(self) -> np.ndarray:
        """The largest weight of each value, by which its weights are scaled to avoid underflow."""
        log_maxima = np.full(self.support.size, LOG_ZERO)
        np.maximum.at(log_maxima, self.value_indices, self.log_weights)
        return log_maxima

    def compute_measure(self, replicate_weights: np.ndarray | None = None) -> FiniteMeasure:
        """Return the normalized measure, with each replicate's draws multiplied by `replicate_weights`."""
        support, indices = self.support, self.value_indices
        if isinstance(self.log_weights, Node):
            return FiniteMeasure.from_log_weights(
                support, sum_segments(self.log_weights, indices, support.size)
            )
        weights = np.exp(self.log_weights - self._log_maxima[indices])
        if replicate_weights is not None:
            weights *= np.r_[replicate_weights, replicate_weights, 1.0][self.replicate_indices]
        log_weights = self._log_maxima + np.log(np.bincount(indices, weights, support.size))
        log_total = float(log_weights.max() + np.log(np.exp(log_weights - log_weights.max()).sum()))
        return FiniteMeasure(support, log_weights - log_total, 0.0, log_total)


def _extract_numbers(item: WeightedOutcome) -> Outcome:
    columns = dict(item.outcome.columns)

    def extract_leaf(path: KeyPath, leaf: object) -> object:
        if isinstance(leaf, (*NUMBER_TYPES, np.ndarray)) and np.asarray(leaf).dtype.kind in "biuf":
            columns[path] = np.asarray(leaf)[None].repeat(np.size(item.sample_count), 0)
            return None
        return leaf

    return item.outcome._replace(template=map_leaves(extract_leaf, item.outcome.template), columns=columns)


def _get_traced_log_weight(item: WeightedOutcome) -> Node:
    log_weight = item.outcome.traced_log_weight
    return to_node(np.zeros(np.size(item.sample_count))) if log_weight is None else log_weight


def _create_group_support(group: Sequence[WeightedOutcome]) -> tuple[Support, np.ndarray]:
    """Return the values of outcomes with one layout, and the index of each possible particle's value."""
    template, paths, *_ = group[0].outcome
    rows = np.flatnonzero(np.hstack([item.log_weight for item in group]) > LOG_ZERO)
    if not paths:
        return Support([template]), np.zeros(len(rows), int)
    columns = {}
    for path in paths:
        arrays = [item.outcome.columns[path] for item in group]
        columns[path] = (jnp if Node in map(type, arrays) else np).concatenate(arrays)[rows]
    support, indices = deduplicate_entries([ColumnarValues.from_columns(template, columns)])
    return support, np.arange(len(rows)) if indices is None else indices


def _merge_supports(parts: Sequence[tuple[Support, np.ndarray]]) -> tuple[Support, np.ndarray]:
    if len(parts) == 1:
        return parts[0]
    starts = accumulate((support.size for support, _ in parts), initial=0)
    indices = np.concatenate([start + indices for start, (_, indices) in zip(starts, parts, strict=False)])
    support, merged_indices = deduplicate_entries(
        [entry for support, _ in parts for entry in support.entries]
    )
    return support, indices if merged_indices is None else merged_indices[indices]


class SampleSet(NamedTuple):
    """The result of a sampling method."""

    draws: Draws | None
    """None if the model is impossible."""
    effective_size: float | Node | None
    """None if the samples cover every execution."""
    has_continuous_draws: bool = False
    has_evidence: bool = True
    """Whether the total weight estimates the evidence."""
    is_reliable: bool | Array = True
    error_message: str = ""
    """It is raised if the draws are not reliable."""
