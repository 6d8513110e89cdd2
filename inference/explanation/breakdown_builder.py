"""Builds a `Breakdown` from recorded executions.

The weights of the values are summed under the prior, and again after each factor. A factor's column is the
change in log weight, so the weights multiply to the result even if several executions return one value.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler.evaluation import evaluate_tree
from ..diagnostics.errors import ModelError
from ..diagnostics.source_locations import shorten_source_line
from ..distributions.choice import Choice, get_measure, wrap_measure
from ..distributions.equality import compute_equality_key
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.introspection import find_captured_nodes
from ..distributions.labels import VectorizedLabel, split_label
from ..distributions.measure import Measure
from ..distributions.values import is_flat_value, is_varying, iterate_leaves, split_varying_leaves
from ..enumeration.aggregation import summarize_result
from ..enumeration.results import Returned
from ..integration.eliminator import QuadratureEliminator
from ..ir.graph import get_current_graph
from ..ir.node import Node
from ..sum_product.log_weights import (
    LOG_ZERO,
    NUMBER_TYPES,
    LogWeight,
    compute_log_weight,
    multiply_weights,
    to_log_weight,
    to_node,
)
from .breakdown import Breakdown, Column
from .costs import format_name_range
from .factor_recorder import RecordedExecution
from .value_text import abbreviate_repr

_MAX_FACTOR_COLUMNS = 10
_MAX_DETERMINISTIC_COLUMNS = 30
_MAX_ARRAY_SIZE = 8
_MAX_LABELS = 300
_VARYING_VALUE_LABEL = "(varies)"

type _RecordedLeaf = tuple[object, RecordedExecution]
"""One leaf of a `deterministic` site's value, and the execution that recorded it."""


def build_breakdown(executions: Sequence[RecordedExecution]) -> Breakdown:
    groups = _group_factor_sites(executions)

    def keep_factors(group_count: int) -> list[RecordedExecution]:
        sites = set().union(*groups[:group_count])
        return [
            replace(execution, factors=[factor for factor in execution.factors if factor[0] in sites])
            for execution in executions
        ]

    def compute_row(group_count: int) -> np.ndarray:
        return _compute_log_weights([_compute_finite_measure(keep_factors(group_count))], posterior)[0]

    posterior = _compute_finite_measure(executions)
    # Under an improper prior, only the later sums are finite.
    undefined_row = np.full(posterior.support.size, np.nan)
    rows = [_compute_or_default(undefined_row, partial(compute_row, count)) for count in range(len(groups))]
    log_weights = np.array([*rows, *_compute_log_weights([posterior], posterior)])
    cells = _tabulate_deterministic_sites(executions, posterior, log_weights[-1])
    is_rejected = log_weights[-1] == LOG_ZERO
    if cells and is_rejected.any():
        prior_cells = _tabulate_deterministic_sites(keep_factors(0), posterior, log_weights[0])
        cells = {name: np.where(is_rejected, prior_cells[name], cells[name]) for name in cells}
    values, columns = posterior.support.copy_values(), [*map(_merge_sites, groups)]
    return Breakdown(values, log_weights, columns, cells, _find_returned_site(executions))


def _merge_sites(sites: Sequence[Column]) -> Column:
    name = format_name_range(dict.fromkeys(site.name for site in sites))
    return Column(name, sites[0].kind, shorten_source_line(sites[0].line))


def _find_returned_site(executions: Sequence[RecordedExecution]) -> str:
    def get_identity(value: object) -> int:
        return id(split_label(value)[1] if type(value) is VectorizedLabel else value)

    names = [
        {
            name
            for name, value in execution.latent_values.items()
            if get_identity(value) == get_identity(execution.value)
        }
        for execution in executions
    ]
    return min(set.intersection(*names), default="value") if names else "value"


def _group_factor_sites(executions: Sequence[RecordedExecution]) -> list[list[Column]]:
    """Return groups of factor sites in execution order: by source line above `_MAX_FACTOR_COLUMNS` sites."""
    order: list[Column] = []
    visited_sites: set[Column] = set()
    for sites in dict.fromkeys(tuple([site for site, _ in execution.factors]) for execution in executions):
        for index in reversed(range(len(sites))):
            if sites[index] not in visited_sites:
                visited_sites.add(sites[index])
                next_index = order.index(sites[index + 1]) if index + 1 < len(sites) else len(order)
                order.insert(next_index, sites[index])
    groups = defaultdict(list)
    for site in order:
        groups[site.line if len(order) > _MAX_FACTOR_COLUMNS else site].append(site)
    return [*groups.values()]


def _tabulate_deterministic_sites(
    executions: Sequence[RecordedExecution], reference: FiniteMeasure, log_totals: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the mean or the labels for each value of `reference`, whose total weight is in `log_totals`."""
    leaves: dict[str, list[_RecordedLeaf]] = defaultdict(list)
    for execution in executions:
        for site_name, value in execution.deterministic_values.items():
            for name, leaf in _flatten_value(site_name, value):
                leaves[name].append((leaf, execution))
    names = list(leaves)[:_MAX_DETERMINISTIC_COLUMNS]
    return {name: _compute_cells(leaves[name], reference, log_totals) for name in names}


def _compute_cells(
    leaves: list[_RecordedLeaf], reference: FiniteMeasure, log_totals: np.ndarray
) -> np.ndarray:
    row_count, is_number = len(log_totals), [isinstance(leaf, (*NUMBER_TYPES, Node)) for leaf, _ in leaves]
    if all(is_number):
        return _compute_or_default(np.full(row_count, np.nan), lambda: _compute_means(leaves, reference))
    groups: dict[Hashable, list[_RecordedLeaf]] = defaultdict(list)
    for leaf, execution in [] if any(is_number) else leaves:
        groups[compute_equality_key(leaf)].append((leaf, execution))
    if not 0 < len(groups) <= _MAX_LABELS:
        return np.full(row_count, _VARYING_VALUE_LABEL, object)
    labels = [group[0][0] for group in groups.values()]
    measures = [_compute_finite_measure([execution for _, execution in group]) for group in groups.values()]
    probs = np.exp(np.array(_compute_log_weights(measures, reference)) - log_totals)
    return np.fromiter((_summarize_labels(labels, row) for row in probs.T), object, row_count)


def _flatten_value(name: str, value: object) -> Iterator[tuple[str, object]]:
    """Yield a named leaf for each element of an array, or of a container with nodes."""
    template, nodes = split_varying_leaves(value)
    if not nodes and not (isinstance(template, np.ndarray) and template.dtype.kind in "biuf"):
        yield name, _convert_to_label(template)
        return
    for path, constant in iterate_leaves(template):
        leaf, leaf_name = nodes.get(path, constant), name + "".join(f"[{key!r}]" for key in path)
        if not isinstance(leaf, (jax.Array, np.ndarray)) or not leaf.shape:
            yield leaf_name, leaf if type(leaf) is Node else _convert_to_label(leaf)
        elif leaf.size > _MAX_ARRAY_SIZE:
            yield leaf_name, f"(an array of {leaf.size:,})"
        else:
            yield from ((f"{leaf_name}{list(index)}", leaf[index]) for index in np.ndindex(leaf.shape))


def _convert_to_label(value: object) -> object:
    """Return `value`, or text if it contains a distribution or a node, which requires an open graph."""
    measures = [get_measure(leaf) for _, leaf in iterate_leaves(value) if isinstance(leaf, Choice)]
    if measures:
        return (
            _VARYING_VALUE_LABEL
            if any(map(is_varying, jax.tree.leaves(measures)))
            else abbreviate_repr(value)
        )
    return _VARYING_VALUE_LABEL if any(map(is_varying, find_captured_nodes(value))) else value


def _compute_means(leaves: list[_RecordedLeaf], reference: FiniteMeasure) -> np.ndarray:
    """Return the mean of `leaves` by value. Weights are nonnegative, so signs are summed separately."""
    parts = [
        [replace(execution, prior=[*execution.prior, log_part]) for log_part in _split_number(leaf)]
        for leaf, execution in leaves
    ]
    measures = [_compute_finite_measure(executions) for executions in zip(*parts, strict=True)]
    log_total, log_positive, log_negative, log_inf, log_minus_inf = _compute_log_weights(measures, reference)
    means = np.exp(log_positive - log_total) - np.exp(log_negative - log_total)
    means += np.where(log_inf > LOG_ZERO, np.inf, 0) - np.where(log_minus_inf > LOG_ZERO, np.inf, 0)
    return np.array([float(f"{mean:.12g}") for mean in means])


def _split_number(leaf: object) -> list[LogWeight]:
    """Return the logs of 1, the positive part, the negative part, and the indicators of +inf and -inf."""
    xp, number = (jnp, to_node(leaf)) if isinstance(leaf, Node) else (np, np.asarray(leaf, float).item())
    parts = [xp.where(xp.isfinite(number) & (signed > 0), signed, 0.0) for signed in (number, -number)]
    parts += [(number == infinity) | xp.isnan(number) for infinity in (np.inf, -np.inf)]
    return [0.0, *[to_log_weight(compute_log_weight(part * 1.0)) for part in parts]]


def _summarize_labels(labels: Sequence[object], probs: np.ndarray) -> object:
    """Return the only possible label, or else a dict of the labels' probabilities."""
    order = [index for index in np.argsort(-probs, kind="stable") if probs[index] > 0]
    if len(order) <= 1:
        return labels[order[0]] if order else None
    return {str(labels[index]): float(probs[index]) for index in order}


def _compute_measure(executions: Sequence[RecordedExecution]) -> Measure:
    return QuadratureEliminator().aggregate_executions([*map(_summarize_execution, executions)], [], False)


def _compute_finite_measure(executions: Sequence[RecordedExecution]) -> FiniteMeasure:
    """Return the measure of `executions`, whose values must not depend on integration variables."""
    measure = _compute_measure(executions)
    assert isinstance(measure, FiniteMeasure)
    return measure


def _summarize_execution(execution: RecordedExecution) -> Returned:
    log_factors = execution.list_log_factors()
    # A weight can be NaN or +inf only where a later factor rejects the execution.
    constant = sum(factor for factor in log_factors if not isinstance(factor, Node))
    nodes = [_mask_invalid_factor(factor) for factor in log_factors if isinstance(factor, Node)]
    arguments = execution.value, float(constant) if constant < np.inf else LOG_ZERO, nodes, execution.axes
    if execution.latent_variables:
        return QuadratureEliminator().summarize_result(*arguments, execution.latent_variables)
    return summarize_result(*arguments)


def _mask_invalid_factor(log_factor: Node) -> LogWeight:
    is_valid = log_factor.variables or (log_factor.data is not None and (log_factor.data < np.inf).all())
    return log_factor if is_valid else to_log_weight(jnp.where(log_factor < np.inf, log_factor, LOG_ZERO))


def _compute_log_weights(measures: Sequence[FiniteMeasure], reference: FiniteMeasure) -> list[np.ndarray]:
    """Return the unnormalized log weights that each measure gives to the values of `reference`."""
    support, nodes = reference.support, []
    if not support.size:
        return [np.zeros(0) for _ in measures]
    for measure in measures:
        aligned = measure if measure.support == support else measure.reindex_like(reference)
        nodes.append(to_node(multiply_weights([aligned.compute_log_probs(), aligned.log_normalizer])))
    return [np.broadcast_to(array, support.size) for array in evaluate_tree(nodes, get_current_graph())]


def _compute_or_default[T](default: T, compute: Callable[[], T]) -> T:
    """Return `compute()`, or `default` on `ModelError`: an extra integral may diverge or exceed a limit."""
    try:
        return compute()
    except ModelError:
        return default


def compute_site_posterior(executions: Sequence[RecordedExecution], site_name: str) -> Choice | None:
    """Return the posterior of a latent site whose values are scalars or plain Python values."""
    executions = [
        replace(execution, value=execution.latent_values[site_name])
        for execution in executions
        if site_name in execution.latent_values
    ]
    values = [execution.value for execution in executions if type(execution.value) is not VectorizedLabel]
    if not executions or not all(
        is_flat_value(value) or getattr(value, "shape", None) == () for value in values
    ):
        return None
    return _compute_or_default(None, lambda: normalize_executions(executions))


def normalize_executions(executions: Sequence[RecordedExecution]) -> Choice | None:
    """Return the distribution of the values of `executions`, or None if every execution is rejected."""
    measure = _compute_measure(executions)
    return wrap_measure(measure) if to_node(measure.log_normalizer).get_concrete_value() > LOG_ZERO else None
