"""Finds an integrand's steps, kinks and narrow peaks from the operations that compute it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, filterfalse
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.typing import ArrayLike

from ..ir.axes import merge_axes
from ..ir.graph import get_current_graph
from ..ir.indexing import TAKE, reshape
from ..ir.node import Node
from ..ir.primitives import COMPARISON_PRIMITIVES, STEP_PRIMITIVES, get_primitive_name, get_primitive_params
from ..ir.solving import Root
from ..ir.tracing import inline_custom_call
from ..ir.variables import find_ancestors, find_continuous_ids, is_continuous
from ..sum_product.log_weights import to_node
from . import graph_queries
from .graph_queries import get_operation_name, get_value_inputs, solve_equation
from .operands import PERIODIC_OPERATIONS, Operand, find_exported_operands, find_operands
from .problem import DiscontinuityStatus, QuadratureProblem, get_problem
from .resolution import REPEATING_FEATURES, Feature, OperandKind
from .root_finding import find_zero_crossings
from .rules import SummationRule
from .variable import IntegrationVariable

_MAX_OPTIONAL_BREAKPOINTS = 24
_MAX_KINKS = 2**12
_NARROW_PEAK_WIDTH = 1 / 20
"""A peak is narrow if its width is below this fraction of the prior's scale."""
_SIGN_PRIMITIVES = {"sign", "atan2", "bitcast_convert_type"}
"""Primitives with a step where operand 0 changes sign. `signbit` and `copysign` use the bitcast."""
_PREDICATE_PRIMITIVES = {*COMPARISON_PRIMITIVES, *_SIGN_PRIMITIVES}
_DISCONTINUOUS_PRIMITIVES = {
    *_PREDICATE_PRIMITIVES,
    *STEP_PRIMITIVES,
    "rem",
    "argmax",
    "argmin",
    "convert_element_type",
}


@dataclass
class IntegrandAnalysis:
    breakpoints: list[Node] = field(default_factory=list)
    """Arrays with every solvable step, every narrow peak in a mixture, and some kinks."""
    operands: dict[tuple[int, OperandKind], Operand] = field(default_factory=dict)
    """The operands to monitor for features that are not among `breakpoints`, by node id and kind."""
    recurrent_ids: set[int] = field(default_factory=set)
    """The ids of the nodes that have unlocated steps or are periodic."""
    monitored_ids: set[int] = field(default_factory=set)
    """The ids of the nodes that have a monitored operand."""
    errors: list[Node] = field(default_factory=list)
    """Error estimates, which are 1 if a peak above a floor is too narrow for floats."""
    status: DiscontinuityStatus = DiscontinuityStatus.LOCATED


class _Extremum(NamedTuple):
    """A binary maximum or minimum, with the roots at which its operands are equal."""

    node: Node
    left: Node
    right: Node
    roots: list[Root]


class IntegrandAnalyzer:
    """Visits each operation between a variable and an integrand's outputs."""

    def __init__(self, outputs: Sequence[Node], variable: IntegrationVariable) -> None:
        self.outputs, self.variable, self.analysis = outputs, variable, IntegrandAnalysis()
        self.is_sum = isinstance(variable.rule, SummationRule)
        self.nodes = self._find_ancestors(outputs)
        self.node_ids = _collect_ids(self.nodes)
        if self.is_sum:
            self.continuous_ids = _collect_ids(node for node in self.nodes if node.dtype != bool)
        else:
            self.continuous_ids = find_continuous_ids(self.nodes, variable.node.variables)
        self.mixture_ids = _collect_ids(self._find_ancestors(filter(_may_be_mixture_component, self.nodes)))
        recorded_nodes = graph_queries.find_value_ancestors(outputs, variable.node)
        self.inlined_ids = self.node_ids - _collect_ids(recorded_nodes)
        differentiated_nodes = find_ancestors(outputs, variable.node.variables, _get_differentiated_inputs)
        self.differentiated_ids = _collect_ids(differentiated_nodes)
        self.periodic_ids: set[int] = set()
        self.required_roots: list[Root] = []
        self.optional_roots: list[Root] = []
        """Breakpoints that reduce the run time, but are not required for accuracy."""
        self.parametric_kinks: list[Root] = []
        self.extrema: list[_Extremum] = []
        self.step_counters: dict[int, Node] = {}
        """For the id of each node that rounds, an integer that changes at its steps."""

    def analyze_integrand(self) -> IntegrandAnalysis:
        for node in self.nodes:
            if get_operation_name(node) in PERIODIC_OPERATIONS or _has_input_in(node, self.periodic_ids):
                self.periodic_ids.add(node.id)
            if node.op is not None:
                self._visit_node(node)
        breakpoints, capacity = self._collect_breakpoints(self.required_roots), _MAX_OPTIONAL_BREAKPOINTS
        for node_id, array in self._collect_breakpoints(self.optional_roots).items():
            if node_id not in breakpoints and array.size <= capacity:
                breakpoints[node_id], capacity = array, capacity - array.size
        self.analysis.breakpoints = [*breakpoints.values()]

        def are_located(roots: list[Root]) -> bool:
            are_solved = all(map(self._is_solved, roots))
            return are_solved and self._collect_breakpoints(roots).keys() <= breakpoints.keys()

        for node, left, right, roots in self.extrema:
            if not are_located(roots):
                self._monitor_operand(node, left - right, Feature.ZERO)
                self._monitor_operand(node, left - right, Feature.RAMP)
        if not are_located(self.parametric_kinks):
            self._report_status(DiscontinuityStatus.UNLOCATED_KINKS)
        if graph_queries.may_cancel_in_comparison(self.outputs, self.variable.node):
            self._report_status(DiscontinuityStatus.SEARCHED_STEPS)
        return self.analysis

    def _visit_node(self, node: Node) -> None:
        name, problem, variable = get_primitive_name(node.op), get_problem(node.op), self.variable.node
        is_smooth = _has_input_in(node, self.continuous_ids)
        is_integer_equality = name in ("eq", "ne") and (self.is_sum or not is_smooth)
        is_comparison = name in COMPARISON_PRIMITIVES or is_integer_equality
        if problem:
            self._visit_integral(node, problem, is_smooth)
        elif not is_smooth:
            if is_comparison and self.step_counters:
                self.required_roots += solve_equation(variable, *node.inputs)
        elif is_comparison:
            self._visit_comparison(node, *node.inputs)
        elif name in _SIGN_PRIMITIVES:
            self._visit_comparison(node, node.inputs[0])
        elif name in ("sqrt", "pow") and graph_queries.may_be_norm(node, variable):
            self._visit_kink(node, node.inputs[0])
        elif name in ("abs", "max", "min"):
            self._visit_kink(node, *node.inputs)
        elif name == "clamp":
            for bound in node.inputs[::2]:
                self._visit_kink(node, node.inputs[1], bound)
        elif graph_queries.is_integer_power(node):
            if node.id in self.mixture_ids:
                self.required_roots += self._find_narrow_peaks(node.inputs[0])
            elif node.element_count <= _MAX_KINKS:
                self.optional_roots += self._find_narrow_peaks(node.inputs[0])
        elif self.is_sum:
            if _may_oscillate(node):
                self._monitor_steps(node, node, Feature.LOOKUP)
        elif name in graph_queries.CONTROL_FLOW:
            self._visit_control_flow(node)
        elif name == "rem":
            self._visit_remainder(node)
        elif node.id not in self.continuous_ids and name not in ("eq", "ne", "is_finite"):
            if name not in graph_queries.CUSTOM_CALLS:
                self._monitor_steps(node, node)
                self._report_status(DiscontinuityStatus.UNLOCATED_STEPS, node)
        elif name in graph_queries.ORDER_STATISTICS and node.id in self.differentiated_ids:
            self._report_status(DiscontinuityStatus.UNLOCATED_KINKS, node)
        if is_smooth:
            if node.id in self.mixture_ids and not self.is_sum and graph_queries.is_square(node):
                self._check_square(node)
            for operand in find_operands(node, variable):
                self._monitor_operand(node, operand.node, operand.kind.feature)

    def _visit_comparison(self, node: Node, left: Node, right: Node | None = None) -> None:
        roots = solve_equation(self.variable.node, left, right)
        self.required_roots += roots
        for root in filterfalse(self._is_solved, roots):
            self._monitor_steps(node, root.node > root.value, Feature.LOOKUP if self.is_sum else Feature.STEP)
            self._report_status(DiscontinuityStatus.SEARCHED_STEPS, node)
            if not self.is_sum:
                difference = to_node(root.node - root.value)
                self._monitor_operand(node, difference, Feature.ZERO)
                crossings = find_zero_crossings(difference, self.variable)
                self.required_roots.append(Root(self.variable.node, crossings, None))
        if node.id in self.inlined_ids:
            # A custom rule may already supply the step's derivative, which would then count twice.
            self._report_status(DiscontinuityStatus.UNLOCATED_STEPS, node)

    def _visit_kink(self, node: Node, left: Node, right: Node | None = None) -> None:
        roots = solve_equation(self.variable.node, left, right)
        is_parametric = node.id in self.differentiated_ids and self._may_have_tangent(node)
        is_required = is_parametric and node.element_count <= _MAX_KINKS
        (self.required_roots if is_required else self.optional_roots).extend(roots)
        if is_parametric:
            self.parametric_kinks += roots
        if right is not None:
            self.extrema.append(_Extremum(node, left, right, roots))
            if len(roots) > 1 and not self.is_sum:  # The roots may enclose a peak above a floor.
                self._check_slopes(roots)

    def _visit_remainder(self, node: Node) -> None:
        # Floor division only subtracts the remainder and rounds, and the rounding has the same steps.
        dependent_nodes = [dependent for dependent in self.nodes if _has_input_in(dependent, {node.id})]
        primitive_names = {
            get_primitive_name(dependent.op)
            for dependent in dependent_nodes
            if dependent.id in self.continuous_ids
        }
        has_rounding = any(get_primitive_name(other.op) == "round" for other in self.nodes)
        if not has_rounding or primitive_names - {"sub"}:
            self._monitor_steps(node, jnp.trunc(node.inputs[0] / node.inputs[1]))
            self._report_status(DiscontinuityStatus.UNLOCATED_STEPS, node)

    def _visit_control_flow(self, node: Node) -> None:
        """Report the steps and kinks that `node` may contain, as control flow that was not unrolled."""
        names = graph_queries.find_float_primitives(jaxprs_in_params(get_primitive_params(node.op)))
        if node.id not in self.continuous_ids:
            self._monitor_steps(node, node)
        if names & _DISCONTINUOUS_PRIMITIVES:
            self._report_status(DiscontinuityStatus.UNLOCATED_STEPS, node)
        elif names & graph_queries.KINK_PRIMITIVES:
            self._report_status(DiscontinuityStatus.UNLOCATED_KINKS, node)

    def _visit_integral(self, node: Node, problem: QuadratureProblem, is_smooth: bool) -> None:
        """Handle an inner integral, which has a kink where two of its bounds and breakpoints cross."""
        variable, inputs = self.variable.node, problem.split_inputs(node.inputs)
        for operand in find_exported_operands(inputs.exported_operands):
            if variable.id in operand.node.variables:
                self._monitor_operand(node, operand.node, *operand.kind)
            else:
                self.analysis.operands[operand.node.id, operand.kind] = operand
        if not is_smooth:
            return
        edges = [inputs.bounds.low, inputs.bounds.high, *inputs.breakpoints]
        varying_edges = {edge.id: edge for edge in edges if variable.id in edge.variables}
        pairs = [pair for pair in combinations(edges, 2) if _collect_ids(pair) & varying_edges.keys()]
        crossings: list[Root] = []
        for left, right in pairs[:_MAX_OPTIONAL_BREAKPOINTS]:
            column = reshape(left, left.shape + (1,) * right.ndim) if left.shape else left
            crossings += solve_equation(variable, column, right)
        self.optional_roots += crossings
        ancestors = self._find_ancestors(inputs.breakpoints)
        solver_nodes = [ancestor for ancestor in ancestors if ancestor.id not in self.node_ids]
        domain_limits = [root for source in solver_nodes for root in _find_domain_limits(source, variable)]
        self.required_roots += domain_limits
        # There is a narrow window where two breakpoints cross almost tangentially, or near a double root.
        for root in filterfalse(self._is_solved, [*crossings, *domain_limits]):
            if root.node.dtype.kind == "f":
                self._monitor_operand(node, root.node - root.value, Feature.ZERO)
        if self._may_have_tangent(node):
            self.parametric_kinks += crossings
            has_array_edge = any(edge.size > 1 for edge in varying_edges.values())
            if has_array_edge or len(pairs) > _MAX_OPTIONAL_BREAKPOINTS:
                self._report_status(DiscontinuityStatus.UNLOCATED_KINKS)
        if not self.is_sum and isinstance(problem.rule, SummationRule):
            for edge in varying_edges.values():
                if is_continuous(edge, variable.variables):
                    self._monitor_steps(node, jnp.floor(edge))
                    self._report_status(DiscontinuityStatus.UNLOCATED_STEPS, edge)
        elif varying_edges and problem.may_miss_breakpoints:
            self._report_status(DiscontinuityStatus.SEARCHED_STEPS)

    def _monitor_operand(
        self, node: Node, value: ArrayLike, feature: Feature, is_periodic: bool = False
    ) -> None:
        is_recurrent = feature in REPEATING_FEATURES
        is_periodic = is_periodic or _has_input_in(node, self.periodic_ids)
        operand = Operand(to_node(value), OperandKind(feature, is_periodic and not is_recurrent))
        self.analysis.operands[operand.node.id, operand.kind] = operand
        self.analysis.monitored_ids.add(node.id)
        if is_recurrent or is_periodic:
            self.analysis.recurrent_ids.add(node.id)
        if operand.kind.is_periodic:
            # The operand is discontinuous at its ancestors' steps, so a feature may adjoin a single step.
            for ancestor in self._find_ancestors([operand.node]):
                if ancestor.id in self.step_counters:
                    self._monitor_operand(ancestor, self.step_counters[ancestor.id] + 1, Feature.STEP)

    def _monitor_steps(self, node: Node, counter: ArrayLike, feature: Feature = Feature.STEP) -> None:
        self._monitor_operand(node, counter, feature)
        if get_primitive_name(node.op) not in (*_PREDICATE_PRIMITIVES, "eq", "ne"):
            self.step_counters[node.id] = to_node(counter)

    def _report_status(self, status: DiscontinuityStatus, source: Node | None = None) -> None:
        """Record `status`, unless no parameter can move the discontinuity in `source`."""
        if self.is_sum:
            return
        if source is None or graph_queries.depends_on_parameter(source, self.variable.node):
            self.analysis.status = max(self.analysis.status, status)

    def _may_have_tangent(self, node: Node) -> bool:
        is_differentiable = not (self.is_sum or get_current_graph().is_eager)
        return is_differentiable and graph_queries.depends_on_parameter(node, self.variable.node)

    def _is_solved(self, root: Root) -> bool:
        return root.node is self.variable.node

    def _find_ancestors(self, outputs: Iterable[Node]) -> list[Node]:
        return find_ancestors(outputs, self.variable.node.variables, _get_inputs_with_inlined_calls)

    def _find_narrow_peaks(self, base: Node) -> Iterator[Root]:
        """Yield the zeros of `base` at which a Gaussian in `base` would be a narrow peak.

        In an integral over several variables, operand monitoring alone fails to detect some such peaks.
        """
        for _, value, compute_derivative in solve_equation(self.variable.node, base):
            if compute_derivative:
                is_narrow = abs(compute_derivative()) * self.variable.bounds.scale * _NARROW_PEAK_WIDTH > 1
                yield Root(self.variable.node, jnp.where(is_narrow, value, np.nan), None)

    def _check_square(self, square: Node) -> None:
        """Record an error if a peak in `square` is too narrow for operand monitoring to detect."""
        base = square.inputs[0]
        roots = solve_equation(self.variable.node, base)
        self._check_slopes(roots)
        if not all(root.compute_derivative for root in roots):
            self._record_error(jnp.isinf(square) & jnp.isfinite(base))

    def _check_slopes(self, roots: Sequence[Root]) -> None:
        """Record an error if a solved expression changes by more than 1 between adjacent floats."""
        low, high, _, scale = self.variable.bounds
        eps = float(np.finfo(get_current_graph().float_dtype).eps)
        for _, value, compute_derivative in roots:
            if compute_derivative:
                is_too_steep = abs(compute_derivative()) * scale * eps > 1
                self._record_error(is_too_steep & (low <= value) & (value <= high))

    def _record_error(self, is_unresolvable: ArrayLike) -> None:
        self.analysis.errors.append(to_node(jnp.where(jnp.any(is_unresolvable), 1.0, 0.0)))

    def _collect_breakpoints(self, roots: Sequence[Root]) -> dict[int, Node]:
        """Return the solved roots that may be within the bounds, by id, with their inner axes flattened."""
        bounds, outer_axes = self.variable.bounds, merge_axes([output.axes for output in self.outputs])
        low = -np.inf if bounds.low.data is None else bounds.low.data.min()
        high = np.inf if bounds.high.data is None else bounds.high.data.max()
        return {
            node.id: graph_queries.flatten_inner_axes(node, outer_axes)
            for node in [to_node(root.value) for root in roots if self._is_solved(root)]
            if node.data is None or ((node.data > low) & (node.data < high)).any()
        }


def _collect_ids(nodes: Iterable[Node]) -> set[int]:
    return {node.id for node in nodes}


def _has_input_in(node: Node, ids: set[int]) -> bool:
    return any(source.id in ids for source in node.inputs)


def _get_inputs_with_inlined_calls(node: Node) -> Sequence[Node]:
    is_custom_call = get_primitive_name(node.op) in graph_queries.CUSTOM_CALLS
    return [*node.inputs, inline_custom_call(node)] if is_custom_call else get_value_inputs(node)


def _get_differentiated_inputs(node: Node) -> Sequence[Node]:
    return () if get_primitive_name(node.op) == "stop_gradient" else _get_inputs_with_inlined_calls(node)


def _may_be_mixture_component(node: Node) -> bool:
    """Return whether `node` may be part of a sum of weights, which would mask a narrow peak's tails."""
    return graph_queries.is_log_sum(node) or get_primitive_name(node.op) in ("exp", "logistic")


def _may_oscillate(node: Node) -> bool:
    """Return whether `node` may vary arbitrarily between two integers at which its values are similar."""
    name, divisor = get_primitive_name(node.op), node.inputs[-1].data
    if node.dtype == bool or (name == "rem" and divisor is not None and (divisor == 1).all()):
        return False
    return node.op is TAKE or name in ("rem", "and", "xor", "sin", "cos", "tan", "gather")


def _find_domain_limits(node: Node, variable: Node) -> list[Root]:
    """Return the roots at the domain boundary of `node`, an operation that solves for an inner breakpoint.

    A division by a slope of 0, as in `jnp.array([x, y]) > t`, indicates a step in `variable` only.
    """
    name = get_primitive_name(node.op)
    if name not in ("ge", "pow", "log", "log1p", "div"):
        return []
    argument, divisor = node.inputs[0], node.inputs[-1]
    if name == "div":
        may_be_zero = bool(divisor.shape or divisor.axes) if divisor.data is None else not divisor.data.all()
        if not may_be_zero:
            return []
    if variable.id not in argument.variables or get_primitive_name(argument.op) == "pow":
        return []
    return solve_equation(variable, argument, to_node(-1.0) if name == "log1p" else None)
