"""Runs a model's function for a group of particles, vectorized as far as its code allows.

An execution follows the group's first particle. At the first array site or continuous site, the particles
that have made the same choices join it along a new axis. If Python then needs a value on which they differ,
they are partitioned and run again.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, NoReturn, cast

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from ..diagnostics.errors import LimitError, ModelError, limits, make_limit_error
from ..distributions.arguments import has_listed_values
from ..distributions.choice import get_arguments, get_finite_measure
from ..distributions.columnar import ColumnarValues, flatten_node_data
from ..distributions.domain import Domain
from ..distributions.introspection import find_captured_nodes
from ..distributions.label_supports import make_label_entry
from ..distributions.likelihoods import unwrap_distribution
from ..distributions.scalars import wrap_scalar
from ..distributions.sites import convert_to_choice, is_enumerable
from ..distributions.support import Support
from ..distributions.values import (
    ATOMIC_TYPES,
    KeyPath,
    copy_value,
    is_flat_value,
    map_leaves,
    split_varying_leaves,
)
from ..enumeration.calls import ModelCall
from ..enumeration.choice_points import EnumerationMode, fits_jax_dtypes
from ..enumeration.context import InferenceContext
from ..enumeration.enumerator import Enumerator, ExecutionPolicy
from ..enumeration.execution import Execution, ExecutionRejected, Site
from ..enumeration.results import ExecutionResult, Failed, Returned
from ..ir.axes import Axes
from ..ir.graph import ConcretizationRequired
from ..ir.indexing import flatten_axes, take
from ..ir.node import Node
from ..ir.ops import ERROR_MASKED, Array
from ..sum_product.log_weights import LOG_ZERO, multiply_weights, temper, to_log_weight, to_node
from .gradients import check_continuity, make_gradient_error
from .noise import SiteSampler
from .particles import Particle, ParticleBatch, Particles, check_axes
from .proposals import Proposal, create_list_proposal, create_measure_proposal

_SCALAR_SITE_FACTOR = 40
"""A single particle may visit this many times `limits.sites`, since a loop may have a heavy tail."""
_MAX_RETAINED_NODES = 20_000


class Outcome(NamedTuple):
    """An execution's return value, and its weight apart from priors. Arrays have a row for each particle."""

    template: object
    columns: dict[KeyPath, Array]
    log_weight: float | np.ndarray
    traced_log_weight: Node | None = None


_REJECTED = Outcome(None, {}, LOG_ZERO)


class ParticleRunner:
    """The `SiteHandler` for all latent sites of one call."""

    def __init__(self, call: ModelCall, context: InferenceContext, policy: ExecutionPolicy) -> None:
        self.context, self._graph = context, context.graph
        self.enumerator = Enumerator(
            call, context, replace(policy, site_handlers=[self], allows_fallback=False)
        )
        self.has_continuous_draws = self.has_vectorized = False
        self.axes: Axes = ()
        """The particle axis of the latest execution, if it was vectorized."""
        self._mode = context.fallback.minimum_mode
        self._sequential_names: set[str] = set()
        """The sites whose values Python needs."""
        self._break_even_size = self._graph.tuning.min_vectorized_particles
        """The number of sequential executions that cost as much as a vectorized one."""
        self._max_batch_size = self._graph.tuning.max_vectorized_particles
        self._initial_node_count = len(self._graph.nodes)
        self._max_folded_elements, self._folding_budget = (
            self._graph.max_folded_elements,
            self._graph.folding_budget,
        )

    def run_particles(
        self, indices: np.ndarray, create_particle: Callable[[np.ndarray], Particle]
    ) -> Iterator[tuple[Particles, Outcome]]:
        """Yield executions that account for each of `indices`. `create_particle` receives each group."""
        graph = self._graph
        # With each group: the fraction of its sequential cost that vectorized attempts have not yet wasted.
        pending_groups = [(indices, 1.0)]
        while pending_groups:
            indices, budget = pending_groups.pop()
            min_size, node_count = self._break_even_size, len(graph.nodes)
            self._min_batch_size = min_size / budget if budget > 0 else math.inf
            self._particles: Particles = create_particle(indices)
            try:
                outcome = self._run_execution(len(indices))
            finally:
                graph.max_folded_elements = self._max_folded_elements
            if not self.axes and len(graph.nodes) > node_count:
                self._break_even_size = min(min_size, graph.tuning.min_vectorized_jax_particles)
            if self.axes or len(graph.nodes) > self._initial_node_count + _MAX_RETAINED_NODES:
                # Later particles have other values, so hash-consing would only retain memory.
                graph.inlined_calls.clear()
                graph.folding_budget = self._folding_budget
                while len(graph.nodes) > self._initial_node_count:
                    graph.nodes.popitem()
            if self._retry_groups is not None and not self.axes:
                pending_groups.append((indices, budget))
                continue
            remaining_indices = self._particles.get_remaining_indices()
            if len(remaining_indices):
                pending_groups.append((remaining_indices, budget))
            if self._retry_groups is None:
                yield self._particles, outcome
            else:
                budget = budget - min_size / self.axes[0].size if self._can_vectorize_retries else 0.0
                pending_groups += [(group, budget) for group in reversed(self._retry_groups)]

    def _run_execution(self, group_size: int) -> Outcome:
        """Run the function once. If `_retry_groups` is set afterwards, those groups must run in its place."""
        self._retry_groups: Sequence[np.ndarray] | None = None
        self._site_names_by_id: dict[int, str] = {}
        """The site that each vectorized value comes from."""
        self._continuous_names: set[str] = set()
        self.axes, self._site_count, self._graph.last_concretization = (), 0, None
        self._can_vectorize, self._can_vectorize_retries = group_size >= self._min_batch_size, True
        try:
            return _check_outcome(self._summarize_result(self.enumerator.sample_execution()))
        except (ConcretizationRequired, Exception) as error:
            if self._retry_groups is None and not self._fall_back(error):
                raise
            self.context.fallback.discard_requests()
            return _REJECTED

    def _summarize_result(self, result: ExecutionResult) -> Outcome:
        if type(result) is Failed:
            raise result.error
        if type(result) is not Returned or self._retry_groups is not None:
            return _REJECTED
        leaves, nodes = result.varying_leaves, [*map(to_node, result.log_factors)]
        if not is_flat_value(result.template):
            for node in find_captured_nodes(result.template):
                check_axes(node, ())
        if not (leaves or nodes or self.axes):
            return Outcome(result.template, {}, result.log_weight)
        if self._continuous_names and not self._graph.is_eager:
            check_continuity([*leaves.values(), *nodes])
        log_weight = multiply_weights([result.log_weight, *[node for node in nodes if not node.is_traced]])
        traced_log_weight = to_node(multiply_weights([node for node in nodes if node.is_traced]))
        return Outcome(
            result.template,
            {path: self._convert_to_rows(leaf) for path, leaf in leaves.items()},
            np.asarray(self._convert_to_rows(to_node(log_weight))),
            to_node(self._convert_to_rows(traced_log_weight)) if traced_log_weight.is_traced else None,
        )

    def _convert_to_rows(self, node: Node) -> Array:
        check_axes(node, self.axes)
        return flatten_axes(node, self.axes) if node.is_traced else flatten_node_data(node, self.axes)

    def _fall_back(self, error: BaseException) -> bool:
        """Prepare to repeat the execution in a slower way, and return whether that may avoid `error`."""
        fallback = self.context.fallback
        is_model_error = isinstance(error, ModelError) and not error.__cause__
        if not self.axes:
            if self._mode is EnumerationMode.PYTHON_SCALARS or isinstance(
                error, (ModelError, ConcretizationRequired)
            ):
                return False
            self._mode, self._retry_groups = EnumerationMode.PYTHON_SCALARS, ()
            fallback.prepare_python_scalars()
            return True
        indices = cast(ParticleBatch, self._particles).indices
        if isinstance(error, LimitError):
            self._retry_groups, self._max_batch_size = [indices], len(indices) // 4
            return self._max_batch_size > 0 and (
                "limits.elements" in str(error) or "limits.points" in str(error)
            )
        is_callers_request = isinstance(error, ConcretizationRequired) and self.axes[0] not in error.axes
        if is_model_error or (is_callers_request and not fallback.non_vectorizable_points):
            return False
        node, convert = self._graph.last_concretization or (None, None)
        names = (node is not None and self._find_source_sites(node)) or {*self._site_names_by_id.values()}
        if node is not None and names & self._continuous_names and convert in (bool, int, operator.index):
            is_concrete = node.axes == self.axes and not (
                node.is_traced or node.shape or node.op is ERROR_MASKED
            )
            self._retry_groups = (
                _partition_indices(
                    indices, node.get_concrete_value().astype(bool if convert is bool else int)
                )
                if is_concrete
                else ()
            )
            if len(self._retry_groups) > 1:
                return True
        self._sequential_names |= (names - self._continuous_names) or names
        self._retry_groups = [indices]
        return True

    def _find_source_sites(self, node: Node) -> set[str]:
        names, pending_nodes, visited_ids = set(), [node], set()
        while pending_nodes:
            node = pending_nodes.pop()
            if node.id in self._site_names_by_id:
                names.add(self._site_names_by_id[node.id])
            elif node.axes and node.id not in visited_ids:
                visited_ids.add(node.id)
                pending_nodes += node.inputs
        return names

    def _abort_execution(self, groups: Sequence[np.ndarray]) -> NoReturn:
        self._retry_groups = self._retry_groups or groups
        raise ExecutionRejected

    def _vectorize_site(self, name: str, is_finite: bool) -> bool:
        """Return whether the site's value is vectorized. Open the particle axis if that pays."""
        if self._mode is not EnumerationMode.PARALLEL or name in self._sequential_names:
            return False
        # Only a particle axis reveals to `check_continuity` which nodes depend on a draw.
        is_required = not (is_finite or self._graph.is_eager)
        if not self.axes and (self._can_vectorize or is_required):
            batch = cast(Particle, self._particles).vectorize(self._max_batch_size, is_finite)
            self._can_vectorize, size = False, len(batch.indices)
            if size >= (1 if is_required else self._min_batch_size):
                self._particles, self.axes = batch, (self._graph.create_axis("the particles", size),)
                # Batches differ in size, and XLA would compile a program for each.
                self._graph.max_folded_elements = self._graph.tuning.max_numpy_work
                self.has_vectorized = True
        return bool(self.axes)

    def supports_distribution(self, distribution: dist.Distribution) -> bool:
        """The kernel splits a batch of finite distributions, and offers its elements in turn."""
        is_batch = distribution.batch_shape or isinstance(distribution, dist.Independent)
        return not (is_batch and is_enumerable(distribution))

    def sample_site(self, site: Site, execution: Execution) -> object:
        self._site_count += 1
        if self._site_count > limits.sites * (1 if self.axes else _SCALAR_SITE_FACTOR):
            problem = f"One execution has visited {self._site_count:,} sites, the latest {site.name!r}"
            raise make_limit_error("sites", problem, "Check that its loop or recursion ends.")
        if not is_enumerable(site.distribution):
            return self._sample_continuous_site(site, execution)
        choice = convert_to_choice(site.name, site.distribution)
        arguments, support = get_arguments(choice), None
        if arguments and has_listed_values(arguments):
            values, proposal = arguments.values, create_list_proposal(arguments, self.axes)
        else:
            measure = get_finite_measure(choice)
            values = support = measure.support
            if not support.size:
                execution.reject_execution(site.name)
                raise ExecutionRejected
            proposal = create_measure_proposal(measure, self.axes)
        columns = self._find_columns(values) if self.axes or self._can_vectorize else None
        is_vectorized = columns and self._vectorize_site(site.name, is_finite=True)
        index = self._particles.select_option(site.name, proposal.table)
        if proposal.log_priors is not None or site.scale is not None:
            self._correct_weight(site, proposal, index, execution)
        if arguments and self._graph.error_mask_message:
            execution.add_error_masks(site.name, arguments.values)
        if isinstance(index, np.ndarray):
            if columns and is_vectorized:
                return self._register_source(
                    site.name, columns.select_rows(index).vectorize_values(*self.axes)
                )
            if (index != index[0]).any():
                self._abort_execution(_partition_indices(cast(ParticleBatch, self._particles).indices, index))
            index = index.item(0)
        value = values.values[index] if isinstance(values, Support) else values[index]
        if support:
            value = self._convert_scalars(value) if support.columnar_entries else copy_value(value)
        is_immutable = type(value) in ATOMIC_TYPES or (type(value) is tuple and is_flat_value(value))
        if not is_immutable and self.context.state.environment.writes:
            execution.value_snapshots += self.context.state.environment.find_snapshots([value])
        return value

    def _find_columns(self, values: object) -> ColumnarValues | None:
        """Return `values` as one entry that can be vectorized, if they are an array or a domain."""
        if type(values) is Domain and id(values) in self.context.state.environment.search.initial_objects:
            return make_label_entry(values) if self.context.allows_labels else None
        if type(values) is not Support:
            return None
        entry, *others = (self.context.allows_labels and values.vectorized_entries) or values.entries[:2]
        if type(entry) is not ColumnarValues or others:
            return None
        return entry if entry.is_concrete and fits_jax_dtypes(entry) else None

    def _correct_weight(
        self, site: Site, proposal: Proposal, index: int | np.ndarray, execution: Execution
    ) -> None:
        """Multiply the weight by the ratio of the site's scaled prior to its proposal."""
        index_node = self._graph.make_constant(index, self.axes)

        def select_option(log_probs: Node | Sequence[float] | np.ndarray) -> Node:
            if not isinstance(log_probs, Node):
                log_probs = self._graph.make_constant(log_probs, self.axes[: np.ndim(log_probs) - 1])
            return take(log_probs, index_node)

        log_proposal = select_option(proposal.table.log_probs)
        log_prior = log_proposal if proposal.log_priors is None else select_option(proposal.log_priors)
        log_prior = log_prior if site.scale is None else temper(log_prior, site.scale)
        execution.add_log_factor(site.name, to_log_weight(log_prior - log_proposal))

    def _sample_continuous_site(self, site: Site, execution: Execution) -> object:
        if site.scale is not None:
            raise ModelError(
                f"Latent site {site.name!r} is not finite, so it cannot be scaled. Use a factor."
            )
        name, distribution, self.has_continuous_draws = site.name, site.distribution, True
        is_vectorized = self._vectorize_site(name, is_finite=False)
        if not (self._graph.is_eager or (name not in self._sequential_names and not self._mode)):
            raise make_gradient_error("passes to Python code")
        if self.axes and not is_vectorized:
            self._can_vectorize_retries = False
            self._abort_execution([cast(ParticleBatch, self._particles).indices])
        self._can_vectorize = False
        value = SiteSampler(name, self.axes, self._particles.draw_noise).sample_value(
            distribution, distribution.shape()
        )
        base = unwrap_distribution(distribution)
        if isinstance(base, dist.Delta):
            log_density = jnp.broadcast_to(vars(base)["log_density"], distribution.batch_shape)
            execution.add_log_factor(name, to_log_weight(log_density))
        data = value.data if type(value) is Node else value
        if data is None or np.isnan(np.asarray(data)).any() or "invalid_mask" in vars(base):
            is_invalid = jnp.isnan(value).any() | jnp.any(vars(base).get("invalid_mask", False))
            execution.add_log_factor(name, to_log_weight(jnp.where(is_invalid, np.nan, 0.0)))
        self._continuous_names.add(name)
        if is_vectorized:
            return self._register_source(name, value)
        number, nodes = split_varying_leaves(value)
        return value if nodes else self._convert_scalars(number)

    def _register_source(self, name: str, value: object) -> object:
        self._site_names_by_id |= {node.id: name for node in find_captured_nodes(value)}
        return value

    def _convert_scalars(self, value: object) -> object:
        if self._mode is EnumerationMode.PYTHON_SCALARS:
            return copy_value(value)
        return (
            wrap_scalar(value)
            if type(value) in ATOMIC_TYPES
            else map_leaves(lambda _, leaf: wrap_scalar(leaf), value)
        )


def _check_outcome(outcome: Outcome) -> Outcome:
    """Raise for an invalid weight. The kernel checks only folded factors, and none under a transformation."""
    is_valid = outcome.log_weight < math.inf
    if is_valid is not True and not np.all(is_valid):
        raise ModelError(
            "A sample has a log weight of NaN or +inf. Look for 0 * -inf (see temper()), 0 / 0, or a "
            "distribution's parameter that is out of range."
        )
    return outcome


def _partition_indices(indices: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    order = np.argsort(labels, kind="stable")
    return np.split(indices[order], np.flatnonzero(np.diff(labels[order])) + 1)
