"""The `Measure` of a distribution with infinitely many values: a weighted sum of components."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn, cast

import jax
import jax.numpy as jnp
import numpy as np

from ..compiler.evaluation import ErrorPolicy, run_in_graph
from ..diagnostics.errors import ModelError
from ..distributions.deduplication import deduplicate_entries
from ..distributions.expectations import check_numeric_value
from ..distributions.finite_measure import ErrorEstimate, FiniteMeasure
from ..distributions.measure import Measure, raise_missing_support
from ..distributions.table import RowMetadata, broadcast_value_shapes, check_plate_shape, stack_log_weights
from ..distributions.values import split_varying_leaves
from ..ir.graph import get_current_graph
from ..ir.indexing import concatenate, flatten_axes, reshape, take
from ..ir.node import Node
from ..options import Options
from ..sum_product.log_weights import (
    LogWeight,
    invert_weight,
    multiply_weights,
    sum_weights,
    to_log_indicator,
    to_log_weight,
    to_node,
)
from ..sum_product.reductions import sum_segments
from .components import ClosedComponent, OpenComponent
from .densities import compute_log_density, flatten_query
from .quadrature import get_precision_hint
from .sampling import decode_numeric_draws, decode_structured_draws, sample_components
from .summaries import compute_cdf, compute_icdf, compute_mean, compute_variance


@dataclass(eq=False)
class PiecewiseMeasure:
    """An implementation of `Measure`, which documents the members. Each query is an integral."""

    component_groups: list[list[ClosedComponent]]
    """The components of each group of rows."""
    log_normalizer: LogWeight
    tolerance: float
    row_locations: np.ndarray = field(default_factory=lambda: np.zeros(2, int))
    """For each row, along the last dimension: the index of its group, and its index within that group."""
    rows: RowMetadata | None = None
    compute_full_support: Callable[[], PiecewiseMeasure] | None = None
    error_estimate: ErrorEstimate | None = None

    @classmethod
    def from_components(
        cls, components: Sequence[OpenComponent], failures: Sequence[LogWeight] = ()
    ) -> PiecewiseMeasure:
        """Return the normalized sum of `components`. The log weights `failures` add to the normalizer."""
        log_masses = [component.compute_log_mass() for component in components]
        log_total = sum_weights([*log_masses, *failures])
        close_component = partial(ClosedComponent.from_open, log_scale=invert_weight(log_total))
        group = [*map(close_component, components, log_masses, strict=True)]
        return cls([group], log_total, get_current_graph().options.tolerance)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.row_locations.shape[:-1]

    @property
    def components(self) -> list[ClosedComponent]:
        return [component for group in self.component_groups for component in group]

    @property
    def is_numeric(self) -> bool:
        return all(
            () in component.leaf_specs or isinstance(component.template, (int, float))
            for component in self.components
        )

    @property
    def is_continuous(self) -> bool:
        specs = (spec for component in self.components for spec in component.leaf_specs.values())
        return any(spec.is_continuous for spec in specs)

    def iterate_templates(self) -> Iterator[object]:
        return (component.template for component in self.components)

    def to_finite(self) -> NoReturn:
        sites = [site for component in self.components for site in component.structure.sites]
        names = dict.fromkeys(repr(site.name) for site in sites)
        raise ModelError(
            f"This needs a list of all the values, but they depend on {', '.join(names)} and are "
            "infinitely many. Use log_prob(), cdf(), mean, expectation() or to_frame(), or take the "
            "marginal() of a finite field."
        )

    # The full support of a finite measure is piecewise if a rejected execution returns a continuous value.
    support = property(to_finite)

    def log_prob(self, value: object) -> LogWeight:
        query = flatten_query(self.components, value)
        return to_log_weight(self.map_rows(partial(compute_log_density, query), *query.numbers.values()))

    def expectation(self, function: Callable[[object], object] | None) -> Node:
        return self.map_rows(partial(compute_mean, function or check_numeric_value))

    def variance(self) -> Node:
        return self.map_rows(compute_variance)

    def entropy(self) -> Node:
        def compute_row_entropy(components: list[ClosedComponent]) -> Node:
            row = PiecewiseMeasure([components], 0.0, self.tolerance)
            return compute_mean(lambda value: -row.log_prob(value), components)

        return self.map_rows(compute_row_entropy)

    def cdf(self, bound: Node) -> Node:
        probs = self.map_rows(compute_cdf, bound)
        return to_node(jnp.where(probs > 1, 1.0, probs))

    def icdf(self, level: Node) -> Node:
        return self.map_rows(compute_icdf, level)

    def sample(self, key: jax.Array, sample_shape: tuple[int, ...]) -> object:
        components, row_count = self.components, math.prod(self.batch_shape)
        width = max(sum(spec.aval.size for spec in component.leaf_specs.values()) for component in components)
        site_count = max(len(component.structure.sites) for component in components)
        uniform_shape = (row_count, 1 + site_count, math.prod(sample_shape))
        uniforms = jax.random.uniform(key, uniform_shape, minval=np.finfo(np.float32).tiny)

        def sample_row(row_components: list[ClosedComponent], row: Node) -> Node:
            return sample_components(
                row_components, take(get_current_graph().lift_value(uniforms), row), width
            )

        draws = run_in_graph(self.map_rows)(sample_row, np.arange(row_count).reshape(self.batch_shape))
        draws = jnp.moveaxis(draws, -2, 0).reshape(*sample_shape, *self.batch_shape, 1 + width)
        group_offsets = np.cumsum([0, *map(len, self.component_groups)])
        indices = draws[..., 0].astype(int) + group_offsets[self.row_locations[..., 0]]
        decode_draws = decode_numeric_draws if self.is_numeric else decode_structured_draws
        return decode_draws(components, indices, draws[..., 1:])

    def pushforward(self, transform: Callable[[object], object]) -> Measure:
        groups = [
            [component.pushforward(transform) for component in group] for group in self.component_groups
        ]
        measure = replace(cast(PiecewiseMeasure, self), component_groups=groups)
        if not any(component.leaf_specs for component in measure.components):
            measure = measure._sum_by_template()
        compute_full = self.compute_full_support
        if compute_full:
            measure = replace(measure, compute_full_support=lambda: compute_full().pushforward(transform))
        return measure

    def _sum_by_template(self) -> FiniteMeasure:
        """Return the equivalent finite measure. The components must have no symbolic leaves."""
        support, _ = deduplicate_entries([*self.iterate_templates()])

        def compute_row_log_probs(components: list[ClosedComponent]) -> Node:
            indices = np.array([support.find_index(component.template) for component in components])
            log_probs = stack_log_weights([component.log_prob for component in components])
            return sum_segments(log_probs, indices, support.size)

        log_probs = self.map_rows(compute_row_log_probs)
        return FiniteMeasure(support, log_probs, 0.0, self.log_normalizer, rows=self.rows)

    def expand(self, batch_shape: tuple[int, ...]) -> PiecewiseMeasure:
        if batch_shape == self.batch_shape:
            return self
        check_plate_shape(self.batch_shape, batch_shape)
        row_locations = np.broadcast_to(self.row_locations, (*batch_shape, 2))
        log_normalizer = jnp.broadcast_to(self.log_normalizer, batch_shape)
        return replace(self, row_locations=row_locations, log_normalizer=log_normalizer)

    def select_rows(self, indices: np.ndarray | jax.Array) -> PiecewiseMeasure:
        locations = self.row_locations.reshape(-1, 2)[np.asarray(indices)]
        if locations.ndim > 1:
            return replace(self, row_locations=locations)
        row = get_current_graph().make_constant(locations[1])
        group = [component.select_row(row) for component in self.component_groups[locations[0]]]
        return replace(self, component_groups=[group], row_locations=np.zeros(2, int))

    def map_rows(self, function: Callable[..., LogWeight], *arguments: object) -> Node:
        """Return `function(components, *scalars)` for the rows, broadcast with `arguments`."""
        graph = get_current_graph()
        defer_errors = graph.get_state(ErrorPolicy).defer_errors
        if not defer_errors:
            graph.options = Options(self.tolerance)
        if np.shape(self.log_normalizer) != self.batch_shape:
            raise ModelError(
                "A distribution with infinitely many values cannot come out of vmap or scan. Query it inside "
                "the function, or make the batch with over()."
            )
        nodes = [*map(graph.lift_value, arguments)]
        shape = broadcast_value_shapes(self.batch_shape, [node.shape for node in nodes])
        if shape:
            result = self._map_groups(function, nodes, shape)
        else:
            result = to_node(function(self.component_groups[0], *nodes))
        if not defer_errors and _has_nan(result) and not any(map(_has_nan, nodes)):
            raise ModelError(
                "The answer is NaN. Look for a function that is undefined on part of the range or, in "
                "a density, for an exact value that has weight, as 0 has in Poisson × Normal."
                + get_precision_hint()
            )
        if self.error_estimate is None or self.error_estimate.min_log_prob is None:
            return result
        # A row whose truncation did not converge has a log normalizer of NaN.
        is_invalid = jnp.expand_dims(jnp.isnan(self.log_normalizer), range(len(shape) - result.ndim, 0))
        return to_node(jnp.where(is_invalid, np.nan, result))

    def _map_groups(
        self, function: Callable[..., LogWeight], arguments: list[Node], shape: tuple[int, ...]
    ) -> Node:
        """Call `function` once for each group, with its rows on a named axis."""
        graph, size = get_current_graph(), math.prod(shape)
        locations = np.broadcast_to(self.row_locations, (*shape, 2)).reshape(-1, 2)
        inverse_indices = np.arange(size)
        if not any(node.shape for node in arguments):
            locations, inverse_indices = np.unique(locations, axis=0, return_inverse=True)
        vectors = [
            reshape(graph.lift_value(jnp.broadcast_to(node, shape)), (size,)) if node.shape else node
            for node in arguments
        ]
        group_indices, row_indices = locations.T
        order, results = np.argsort(group_indices, kind="stable"), []
        for indices in np.split(order, np.flatnonzero(np.diff(group_indices[order])) + 1):
            axes = (graph.create_unique_axis("the rows", len(indices)),)
            rows = graph.make_constant(row_indices[indices], axes)
            group = self.component_groups[group_indices[indices[0]]]
            components = [component.select_row(rows) for component in group]
            scalars = [
                take(node, graph.make_constant(indices, axes)) if node.shape else node for node in vectors
            ]
            results.append(flatten_axes(to_node(function(components, *scalars)), axes))
        joined = concatenate(results) if results[0].ndim == 1 else graph.lift_value(jnp.concatenate(results))
        return take(joined, graph.make_constant(np.argsort(order)[inverse_indices.ravel()].reshape(shape)))


def _has_nan(node: Node) -> bool:
    return not node.is_traced and bool(np.isnan(node.get_concrete_value()).any())


def select_measure_by_row(
    candidates: Sequence[Measure], selector: Node, log_normalizer: Node
) -> PiecewiseMeasure:
    """Return the batch whose row i is row i of `candidates[selector[i]]`. `selector` may be traced."""
    measures = [measure for measure in candidates if isinstance(measure, PiecewiseMeasure)]
    if len(measures) < len(candidates):
        raise ModelError("The result must be continuous for all of a parameter's labels, or for none.")
    graph, locations = get_current_graph(), np.stack([measure.row_locations for measure in measures], 1)
    # Rows form a new group if they share a group in each candidate.
    group_indices = np.unique(locations[..., 0], axis=0, return_inverse=True)[1].ravel()
    groups, row_indices = [], np.zeros(len(locations), int)
    for group_index in range(group_indices.max() + 1):
        rows = np.flatnonzero(group_indices == group_index)
        row_indices[rows], selected = np.arange(len(rows)), jnp.broadcast_to(selector, len(locations))[rows]
        groups.append([])
        for index, measure in enumerate(measures):
            old_groups, old_rows = locations[rows, index].T
            log_mask = to_log_indicator(selected == index)
            for component in measure.component_groups[old_groups[0]]:
                operands = component.select_row(graph.make_constant(old_rows)).operands
                operands[:2] = [to_node(multiply_weights([operand, log_mask])) for operand in operands[:2]]
                is_batched = (True, True, *component.is_batched[2:])
                groups[-1].append(ClosedComponent(operands, component.structure, is_batched))
    return replace(
        measures[0],
        component_groups=groups,
        row_locations=np.stack([group_indices, row_indices], -1),
        log_normalizer=log_normalizer,
        compute_full_support=None,
    )


def convert_to_components(measure: Measure) -> list[ClosedComponent]:
    """Return the components of an unbatched measure. A finite measure has one for each value."""
    if isinstance(measure, PiecewiseMeasure):
        return measure.component_groups[0]
    finite, graph, components = measure.to_finite(), get_current_graph(), []
    for index, value in enumerate(finite.support.values):
        template, leaves = split_varying_leaves(value)
        nodes = {path: graph.lift_value(leaf) for path, leaf in leaves.items()}
        component = OpenComponent(template, nodes, [finite.get_log_weight(index)], [])
        log_mass = component.compute_log_mass()
        components.append(ClosedComponent.from_open(component, log_mass, finite.log_scale))
    return components


_DYNAMIC_FIELDS = ("component_groups", "log_normalizer", "error_estimate")


def _flatten_measure(measure: PiecewiseMeasure) -> tuple[list[object], PiecewiseMeasure]:
    """Return the dynamic fields, and a copy of `measure` without them, which compares by identity."""
    compute_full = measure.compute_full_support and raise_missing_support
    static = replace(measure, compute_full_support=compute_full, **dict.fromkeys(_DYNAMIC_FIELDS))
    return [getattr(measure, name) for name in _DYNAMIC_FIELDS], static


def _unflatten_measure(static: PiecewiseMeasure, children: Sequence[object]) -> PiecewiseMeasure:
    return replace(static, **dict(zip(_DYNAMIC_FIELDS, children, strict=True)))


jax.tree_util.register_pytree_node(PiecewiseMeasure, _flatten_measure, _unflatten_measure)
