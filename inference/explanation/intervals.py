"""Bins the values of continuous sites and unbounded counts, so that a table can list them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TypeGuard

import jax.numpy as jnp
import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator

from ..distributions.marginals import get_fields
from ..distributions.support import is_float
from ..distributions.values import KeyPath, iterate_leaves, map_leaves
from ..integration.eliminator import get_integration_variables
from ..ir.graph import get_current_graph
from ..ir.indexing import make_axis_index
from ..ir.node import Node, has_variables
from ..sum_product.log_weights import to_log_indicator
from .breakdown_builder import normalize_executions
from .factor_recorder import RecordedExecution

_OMITTED_LEAF = object()
_MAX_BINNED_LEAVES = 2


@dataclass(eq=False)
class _Bins:
    edges: np.ndarray
    bounds: tuple[float, float]
    is_integer: bool

    def get_interval(self, index: int) -> pd.Interval | float:
        low, high = np.clip(self.edges[index : index + 2], *self.bounds).tolist()
        if not self.is_integer:
            return pd.Interval(low, high)
        low, high = (int(edge) if np.isfinite(edge) else edge for edge in (low + 1, high))
        return low if low == high else pd.Interval(min(low, high), high, "both")


@dataclass(frozen=True)
class _BinnedValue:
    bins: _Bins
    index: Node | int


def bin_executions(
    executions_by_agent: Sequence[Sequence[RecordedExecution]],
) -> list[list[RecordedExecution]]:
    """Replace each leaf that depends on variables by a choice among intervals, which all agents share.

    If a value has more than two such leaves, only the first is kept.
    """
    executions_by_agent = [[*map(_unpack_arrays, executions)] for executions in executions_by_agent]
    leaves_by_agent = [*map(_group_by_leaf, executions_by_agent)]
    paths = [*dict.fromkeys(chain(*leaves_by_agent))]
    paths = paths if len(paths) <= _MAX_BINNED_LEAVES else paths[:1]
    bin_count, bins = 12 - 2 * len(paths), {}
    for path in paths:
        bins[path] = _choose_bins([leaves[path] for leaves in leaves_by_agent if path in leaves], bin_count)
    return [[_apply_bins(execution, bins) for execution in executions] for executions in executions_by_agent]


def convert_to_intervals(value: object) -> object:
    """Return `value` with pandas intervals for its binned leaves, as a dict of fields for a container."""
    if type(value) is _BinnedValue:
        return value.bins.get_interval(int(value.index))
    if not _contains_bins(value):
        return value
    return dict(_iterate_fields(value, "value", is_record=type(value) not in (tuple, list)))


def _contains_bins(value: object) -> bool:
    return any(type(leaf) is _Bins or leaf is _OMITTED_LEAF for _, leaf in iterate_leaves(value))


def _iterate_fields(value: object, name: Hashable, is_record: bool) -> Iterator[tuple[Hashable, object]]:
    if type(value) is _BinnedValue or not _contains_bins(value):
        yield name, convert_to_intervals(value)
        return
    for field, child in get_fields(value).items():
        yield from _iterate_fields(child, field if is_record else f"{name}[{field!r}]", False)


def needs_bins(execution: RecordedExecution) -> bool:
    return bool(execution.latent_variables) or execution.has_continuous_draws


def _is_continuous(leaf: object, execution: RecordedExecution) -> TypeGuard[Node]:
    is_draw = execution.has_continuous_draws and (
        leaf.dtype.kind == "f" if type(leaf) is Node else is_float(leaf)
    )
    return is_draw or has_variables(leaf)


def _unpack_arrays(execution: RecordedExecution) -> RecordedExecution:
    def unpack_leaf(_: KeyPath, leaf: object) -> object:
        return tuple(leaf.ravel()) if _is_continuous(leaf, execution) and np.ndim(leaf) else leaf

    if not needs_bins(execution):
        return execution
    return replace(execution, value=map_leaves(unpack_leaf, execution.value))


def _find_symbolic_leaves(execution: RecordedExecution) -> dict[KeyPath, Node]:
    return {path: leaf for path, leaf in iterate_leaves(execution.value) if _is_continuous(leaf, execution)}


def _group_by_leaf(executions: Sequence[RecordedExecution]) -> dict[KeyPath, list[RecordedExecution]]:
    """Return, for each leaf with variables, the executions with that leaf as their value."""
    groups = defaultdict(list)
    for execution in executions:
        for path, leaf in _find_symbolic_leaves(execution).items():
            groups[path].append(replace(execution, value=leaf))
    return groups


def _compute_central_range(executions: Sequence[RecordedExecution]) -> list[float]:
    """Return the extreme quantiles of the posterior or, if all executions are rejected, of the prior."""
    priors = [replace(execution, factors=[]) for execution in executions]
    for candidates in (executions, priors):
        choice = normalize_executions(candidates)
        if choice is not None:
            return np.asarray(choice.icdf(np.array([0.01, 0.99]))).tolist()
    return []


def _get_support_bounds(execution: RecordedExecution) -> list[float]:
    """Return the constant bounds of a value that is itself an integration variable."""
    defaults = [-np.inf, np.inf]
    for variable in get_integration_variables(execution.latent_variables):
        if variable.node is execution.value:
            pairs = zip(variable.bounds[:2], defaults, strict=True)
            return [default if bound.is_traced or bound.axes else float(bound) for bound, default in pairs]
    return defaults


def _choose_bins(executions_by_agent: Sequence[Sequence[RecordedExecution]], bin_count: int) -> _Bins:
    quantiles = [*chain(*map(_compute_central_range, executions_by_agent))]
    executions = [*chain(*executions_by_agent)]
    is_integer = all(jnp.result_type(execution.value).kind != "f" for execution in executions)
    bounds = np.array([*map(_get_support_bounds, executions)])
    max_bins = 2 * bin_count if is_integer else bin_count
    locator = MaxNLocator(max_bins, steps=[1, 2, 2.5, 5, 10], integer=is_integer)
    ticks = locator.tick_values(min(quantiles, default=0.0) - is_integer, max(quantiles, default=0.0))
    edges = np.array([-np.inf, *[float(f"{tick:.12g}") + 0.0 for tick in ticks], np.inf])
    return _Bins(edges, (bounds.min() - is_integer, bounds.max()), is_integer)


def _apply_bins(execution: RecordedExecution, bins: dict[KeyPath, _Bins]) -> RecordedExecution:
    if not needs_bins(execution):
        return execution
    graph, axes, prior = get_current_graph(), execution.axes, list(execution.prior)
    replacements: dict[KeyPath, object] = {}
    for path, leaf in _find_symbolic_leaves(execution).items():
        if path not in bins:
            replacements[path] = _OMITTED_LEAF
            continue
        edges = bins[path].edges
        if not has_variables(leaf):
            index = (leaf > edges[1:-1]).sum()
            replacements[path] = _BinnedValue(bins[path], index if type(index) is Node else int(index))
            continue
        axis = graph.create_unique_axis("an interval", len(edges) - 1)
        low, high = (graph.make_constant(side, (axis,)) for side in (edges[:-1], edges[1:]))
        axes += (axis,)
        prior += [to_log_indicator(leaf > low), to_log_indicator(leaf <= high)]
        replacements[path] = _BinnedValue(bins[path], make_axis_index(axis))
    return replace(execution, value=map_leaves(replacements.get, execution.value), prior=prior, axes=axes)
