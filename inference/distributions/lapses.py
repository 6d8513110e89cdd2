"""Mixtures of a distribution with a uniform choice among its options, for `Choice.with_lapse`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..compiler.evaluation import run_in_graph
from ..diagnostics.errors import LimitError, ModelError, abbreviate_value
from ..ir.indexing import reshape
from ..ir.node import Node
from ..ir.ops import Array
from ..sum_product.log_weights import LOG_ZERO, LogWeight, compute_log_weight, mix_weights, to_node
from .deduplication import deduplicate_entries
from .finite_measure import FiniteMeasure
from .label_supports import VaryingLabelSupport
from .labels import request_concrete_values
from .support import Support, compute_equality_matrix
from .table import RowMetadata, WeightTable, have_equal_unique_rows
from .values import is_varying, split_varying_leaves


class Lapse(NamedTuple):
    """The operands of `with_lapse` when the options are each row's own support."""

    base: FiniteMeasure
    rate: object

    @run_in_graph
    def score_values(self, mixture: FiniteMeasure, value: object) -> LogWeight:
        """Return `mixture.log_prob(value)`. Mixing after the lookup halves the cost of a large gradient."""
        rows = None if mixture.support_indices is None else RowMetadata(mixture.support_indices)
        uniform = WeightTable(mixture.support, _normalize_options(_make_option_mask(mixture)), rows=rows)
        return mix_weights(self.base.log_prob(value), uniform.log_prob(value), to_node(self.rate))


def add_lapse(measure: FiniteMeasure, rate: object, options: Sequence[object] | None) -> FiniteMeasure:
    if type(measure.support) is VaryingLabelSupport:
        request_concrete_values([measure.support.indices])
    rate = to_node(rate)
    if not is_varying(rate):
        rates = rate.get_concrete_value()
        if not ((rates >= 0) & (rates <= 1)).all():
            raise ModelError(f"A lapse rate must be between 0 and 1, not {abbreviate_value(rates.tolist())}.")
    values = measure.support.array
    if options is None and values is not None and values.dtype == bool:
        options = [False, True]
    if options is None:
        # With one rate for all rows, duplicate rows remain equal.
        full_measure = _find_all_values(measure)
        measure, option_weights = _add_rejected_values(measure, full_measure, use_unique_rows=not rate.shape)
    else:
        measure, option_weights = _add_listed_options(measure, options)
    row_rates = reshape(to_node(rate), (*rate.shape, 1))
    log_probs = mix_weights(to_node(measure.log_weights), _normalize_options(option_weights), row_rates)
    return replace(measure, log_weights=log_probs)


def _normalize_options(option_weights: Array) -> Node:
    return to_node(compute_log_weight(option_weights / option_weights.sum(-1, keepdims=True)))


def _make_option_mask(measure: FiniteMeasure) -> np.ndarray:
    indices = measure.support_indices
    return np.ones(measure.support.size, bool) if indices is None else indices >= 0


def _find_all_values(measure: FiniteMeasure) -> FiniteMeasure:
    """Return a measure whose support includes the values of rejected executions."""
    if measure.compute_full_support is None:
        return measure
    try:
        full_measure = measure.compute_full_support().to_finite()
    except LimitError as error:
        error.model_traceback.append(
            "with_lapse() was continuing rejected executions to find their values. List them as options=."
        )
        raise
    if full_measure.compute_full_support:
        raise ModelError(
            "with_lapse() chooses uniformly among a model's values, but they may be infinitely many: they "
            "come from an unbounded count, loop or recursion, or from samples. List the possible responses, "
            "as in with_lapse(rate, options=range(10))."
        )
    return full_measure


def _add_rejected_values(
    measure: FiniteMeasure, full_measure: FiniteMeasure, use_unique_rows: bool
) -> tuple[FiniteMeasure, Array]:
    """Return `measure` on the support of `full_measure`, and the weight of each column in a lapse."""
    use_unique_rows = use_unique_rows and have_equal_unique_rows([measure, full_measure])
    result = measure.select_unique_rows() if use_unique_rows else measure
    layout = full_measure.select_unique_rows() if use_unique_rows else full_measure
    result = result.normalize_weights() if full_measure is measure else result.reindex_like(layout)
    option_weights = is_option = _make_option_mask(result)
    if result.support.is_traced:
        # Equal values in separate columns share the weight of one option.
        is_equal, indices = compute_equality_matrix(result.support), result.support_indices
        if indices is not None:
            is_equal = is_equal[..., indices[:, :, None], indices[:, None, :]]
        option_weights = jnp.where(is_option, 1 / (is_equal & is_option[..., None, :]).sum(-1), 0)
    rows = full_measure.rows if use_unique_rows else result.rows
    new_measure = FiniteMeasure(result.support, result.log_weights, 0.0, measure.log_normalizer, rows=rows)
    return new_measure, option_weights


def _add_listed_options(measure: FiniteMeasure, options: Sequence[object]) -> tuple[FiniteMeasure, Array]:
    """Return `measure` on a support that includes `options`, and a mask of `options` in that support."""
    option_support, _ = deduplicate_entries([split_varying_leaves(option)[0] for option in options])
    if measure.support.is_traced:
        return _prepend_options(measure, option_support)
    support, _ = deduplicate_entries([*measure.support.values, *option_support.values])
    log_probs = map(measure.log_prob, support.values)
    columns = [jnp.broadcast_to(to_node(log_prob), measure.batch_shape) for log_prob in log_probs]
    rows = measure.rows and replace(measure.rows, support_indices=None, inverse_indices=None)
    is_option = np.array([option_support.find_index(value) >= 0 for value in support.values])
    return FiniteMeasure(support, jnp.stack(columns, -1), 0.0, measure.log_normalizer, rows=rows), is_option


def _prepend_options(measure: FiniteMeasure, options: Support) -> tuple[FiniteMeasure, Array]:
    """Like `_add_listed_options`, for a traced support, in which a value may have several columns."""
    support = Support([*options.entries, *measure.support.entries], is_traced=True)
    option_shape, indices = (*measure.batch_shape, options.size), measure.support_indices
    log_probs = jnp.concatenate([np.full(option_shape, LOG_ZERO), measure.compute_column_log_probs()], -1)
    if indices is not None:
        option_indices = np.broadcast_to(np.arange(options.size), (len(indices), options.size))
        indices = np.hstack([option_indices, np.where(indices < 0, -1, indices + options.size)])
    rows = measure.rows and replace(measure.rows, support_indices=indices, inverse_indices=None)
    is_option = np.arange(log_probs.shape[-1]) < options.size
    return FiniteMeasure(support, log_probs, 0.0, measure.log_normalizer, rows=rows), is_option
