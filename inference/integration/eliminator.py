"""The `Eliminator` that integrates over continuous sites and sums over unbounded ones."""

from collections.abc import Callable, Sequence
from typing import Any

from ..diagnostics.errors import ModelError
from ..distributions.introspection import find_captured_nodes
from ..distributions.measure import Measure
from ..distributions.values import check_no_tracer_text, copy_value, iterate_leaves, map_leaves
from ..enumeration.aggregation import (
    aggregate_executions,
    convert_to_columns,
    split_into_nodes,
    split_return_value,
)
from ..enumeration.execution import Execution
from ..enumeration.results import LatentVariable, Returned
from ..enumeration.sites import choose_branch
from ..ir.axes import Axes
from ..ir.graph import ConcretizationRequired, get_current_graph
from ..ir.indexing import flatten_axes, take
from ..ir.node import Node, has_variables
from ..ir.variables import check_equality_test, format_variable_names, is_continuous
from ..sum_product.log_weights import LogWeight, multiply_weights, to_log_weight, to_node
from .branches import InfiniteValuesError, find_count_ids, get_predicate, list_cases
from .components import OpenComponent
from .integrals import MAX_CHEAP_VARIABLES, check_integration_cost, integrate_factors
from .piecewise import PiecewiseMeasure
from .variable import IntegrationVariable


class QuadratureEliminator:
    def eliminate_variables(
        self, log_factors: Sequence[LogWeight], axes: Axes, variables: Sequence[LatentVariable]
    ) -> list[LogWeight]:
        return integrate_factors(log_factors, axes, get_integration_variables(variables))

    def resolve_value[T](self, node: Node, convert: Callable[[Any], T], execution: Execution | None) -> T:
        if execution is None:
            raise InfiniteValuesError(node)
        return convert(_branch_on_predicate(get_predicate(node, convert), execution))

    def resolve_return_value(self, value: object, execution: Execution) -> object:
        def resolve_leaf(_: object, leaf: object) -> object:
            return _branch_on_predicate(leaf, execution) if has_variables(leaf) and list_cases(leaf) else leaf

        is_symbolic = any(has_variables(leaf) for _, leaf in iterate_leaves(value))
        return map_leaves(resolve_leaf, value) if is_symbolic else value

    def summarize_result(
        self,
        value: object,
        log_weight: float,
        log_factors: Sequence[LogWeight],
        axes: Axes,
        variables: Sequence[LatentVariable],
    ) -> Returned:
        graph, variables = get_current_graph(), get_integration_variables(variables)
        # Expensive integrals are deferred to aggregation, because a later execution may exceed a limit.
        is_deferred = graph.is_eager and len(variables) > MAX_CHEAP_VARIABLES
        template, leaves = split_into_nodes(value)
        if _has_infinite_support(template, [*leaves.values()], axes, variables):
            log_factors = integrate_factors(log_factors, axes, ())
            if is_deferred:
                check_integration_cost(log_factors, (), variables)
            return Returned(copy_value(template), leaves, (), log_weight, log_factors, variables)
        split_value = split_return_value(value, axes)
        summed_axes = tuple(axis for axis in axes if axis not in split_value.axes)
        if is_deferred:
            check_integration_cost(log_factors, summed_axes, variables)
            return Returned(*split_value, log_weight, log_factors, variables, summed_axes)
        return Returned(*split_value, log_weight, integrate_factors(log_factors, summed_axes, variables))

    def aggregate_executions(
        self, results: Sequence[Returned], failure_log_weights: Sequence[LogWeight], merges_values: bool
    ) -> Measure:
        results = [*map(_complete_deferred_integral, results)]
        if not any(result.pending_variables for result in results):
            return aggregate_executions(results, failure_log_weights, merges_values)
        check_no_tracer_text([result.template for result in results])
        components = [component for result in results for component in _convert_to_components(result)]
        return PiecewiseMeasure.from_components(components, failure_log_weights)


def get_integration_variables(variables: Sequence[LatentVariable]) -> list[IntegrationVariable]:
    return [variable for variable in variables if isinstance(variable, IntegrationVariable)]


def _branch_on_predicate(node: Node, execution: Execution) -> object:
    """Add a choice point over the possible values of `node`, and return the value in this execution."""
    conditions = execution.path_conditions
    if node.id in conditions:
        return conditions[node.id]
    check_equality_test(node)
    cases = list_cases(node)
    if cases is None:
        count_ids = () if is_continuous(node) else find_count_ids(node)
        if not count_ids:
            raise InfiniteValuesError(node)
        execution.graph.required_axes += count_ids
        raise ConcretizationRequired(count_ids)
    case = cases[choose_branch(f"test {len(conditions) + 1}", len(cases), execution)]
    conditions[node.id] = case.value
    execution.add_log_factor("if", case.log_indicator)
    # Rejecting an execution with contradictory path conditions ensures that a loop terminates.
    if len(conditions) > 2 and not execution.get_next_choice_point() and execution.is_possible() is False:
        execution.reject_execution("if")
    return case.value


def _has_infinite_support(
    template: object, leaves: Sequence[Node], axes: Axes, variables: Sequence[IntegrationVariable]
) -> bool:
    """Return whether `leaves` depend on `variables`. If so, the value must not also vary along `axes`."""
    variable_ids = {variable.node.id for variable in variables}
    captured_nodes = list(find_captured_nodes(template))
    captured_variables = [node for node in captured_nodes if variable_ids & node.variables]
    if captured_variables:
        raise ModelError(
            f"The model returns a function or object that holds {format_variable_names(captured_variables)}, "
            "which has infinitely many values. Return the numbers in a dict, tuple or dataclass."
        )
    if not any(variable_ids & leaf.variables for leaf in leaves):
        return False
    nodes = [*leaves, *[bound for variable in variables for bound in variable.bounds], *captured_nodes]
    required_axes = tuple(axis for axis in axes if any(axis in node.axes for node in nodes))
    if required_axes:
        raise ConcretizationRequired(required_axes)
    return True


def _complete_deferred_integral(result: Returned) -> Returned:
    """Integrate out the pending variables, unless the return value depends on them."""
    variables = get_integration_variables(result.pending_variables)
    variable_ids = {variable.node.id for variable in variables}
    if not variables or any(variable_ids & leaf.variables for leaf in result.varying_leaves.values()):
        return result
    log_factors = integrate_factors(result.log_factors, result.pending_axes, variables)
    return result._replace(log_factors=log_factors, pending_variables=(), pending_axes=())


def _convert_to_components(result: Returned) -> list[OpenComponent]:
    log_factors = [result.log_weight, *result.log_factors]
    if not result.axes:
        variables = get_integration_variables(result.pending_variables)
        return [OpenComponent(result.template, result.varying_leaves, log_factors, variables)]
    components, log_weights = [], flatten_axes(to_node(multiply_weights(log_factors)), result.axes)
    for index, value in enumerate(convert_to_columns(result).list_values()):
        log_weight = to_log_weight(take(log_weights, get_current_graph().make_constant(index)))
        components.append(OpenComponent(*split_into_nodes(value), [log_weight], ()))
    return components
