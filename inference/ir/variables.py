"""Variables, which are nodes without data, and queries about the nodes that depend on them."""

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from jax.dtypes import canonicalize_dtype
from jax.typing import DTypeLike

from ..diagnostics.errors import ModelError
from ..diagnostics.source_locations import get_current_line
from .graph import get_current_graph
from .node import Node, has_variables, make_aval
from .ops import Op, apply_identity
from .primitives import STEP_PRIMITIVES, get_primitive_name

VALIDITY_CHECK = Op(apply_identity, ("validity_check",), is_pointwise=True)


def create_variable(name: str, dtype: DTypeLike) -> Node:
    graph = get_current_graph()
    variable = Node(graph, make_aval((), canonicalize_dtype(dtype)), ())
    variable.is_traced, variable.variables = True, frozenset([variable.id])
    graph.has_variables, graph.display_names[variable.id] = True, name
    return variable


def mark_validity_check[T](mask: T) -> T | Node:
    """Mark `mask` as a validity check, whose comparisons are not discontinuities of the model."""
    if type(mask) is Node and mask.is_traced:
        return get_current_graph().apply_op(VALIDITY_CHECK, [mask], mask.aval)
    return mask


def find_ancestors(
    outputs: Iterable[Node],
    variables: frozenset[int],
    get_inputs: Callable[[Node], Sequence[Node]] = attrgetter("inputs"),
) -> list[Node]:
    """Return the nodes on the paths from `variables` to `outputs`, in topological order."""
    ancestors: dict[int, Node] = {}
    pending_nodes = list(outputs)
    while pending_nodes:
        node = pending_nodes.pop()
        if node.id not in ancestors and not variables.isdisjoint(node.variables):
            ancestors[node.id] = node
            pending_nodes += get_inputs(node)
    return [ancestors[node_id] for node_id in sorted(ancestors)]


def find_continuous_ids(ancestors: Sequence[Node], variables: frozenset[int]) -> set[int]:
    """Return the ids of the `ancestors` that are not piecewise constant in the continuous `variables`."""
    continuous_ids: set[int] = set()
    for node in ancestors:
        is_dependent = node.id in variables or any(source.id in continuous_ids for source in node.inputs)
        if is_dependent and node.dtype.kind == "f" and get_primitive_name(node.op) not in STEP_PRIMITIVES:
            continuous_ids.add(node.id)
    return continuous_ids


def is_continuous(value: object, variables: frozenset[int] | None = None) -> bool:
    """Return whether `value` varies continuously with one of `variables`, by default any variable."""
    if not has_variables(value):
        return False
    variables = value.variables if variables is None else variables
    return value.id in find_continuous_ids(find_ancestors([value], variables), variables)


def format_variable_names(values: Iterable[object]) -> str:
    variable_ids = {variable_id for node in filter(has_variables, values) for variable_id in node.variables}
    names = [get_current_graph().display_names[variable_id] for variable_id in sorted(variable_ids)]
    return ", ".join(map(repr, dict.fromkeys(names)))


class _EqualityTest(NamedTuple):
    operands: tuple[object, object]
    source_line: str


class _EqualityTests(dict[int, _EqualityTest]):
    """The `==` and `!=` comparisons of a graph, by the id of their result."""


def record_equality_test(result: object, operands: tuple[object, object]) -> None:
    """Defer the error to `check_equality_test`: libraries harmlessly use `== 0` to select a special case."""
    if has_variables(result):
        result.graph.get_state(_EqualityTests)[result.id] = _EqualityTest(operands, get_current_line())


def check_equality_test(condition: object) -> None:
    """Raise a `ModelError` if `condition` is the result of `==` or `!=` on a continuous value."""
    test = condition.graph.get_state(_EqualityTests).get(condition.id) if has_variables(condition) else None
    if test is None:
        return
    try:
        check_not_continuous(test.operands, "tested with == or !=")
    except ModelError as error:
        error.line = test.source_line
        raise


def check_not_continuous(values: Iterable[object], usage: str) -> None:
    """Raise a `ModelError` if one of `values` is continuous. `usage` completes "A number was ..."."""
    continuous_values = [*filter(is_continuous, values)]
    if continuous_values:
        raise ModelError(
            f"A number that varies continuously with {format_variable_names(continuous_values)} was {usage}, "
            "but each of its values has probability 0. Compare it with < or >, or observe it with noise, as "
            "in sample('seen', Normal(x, 0.1), obs=seen)."
        )
