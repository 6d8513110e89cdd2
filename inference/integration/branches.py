"""The cases that arise when Python needs the value of a node that depends on integration variables."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..diagnostics.errors import ModelError
from ..ir.graph import get_current_graph, use_value_resolver
from ..ir.node import Node
from ..ir.subgraph import find_possible_values
from ..ir.variables import check_not_continuous, find_ancestors, format_variable_names
from ..sum_product.log_weights import LogWeight, to_log_indicator

_MAX_CONDITIONS = 32


class InfiniteValuesError(ModelError, TypeError):
    """Also a `TypeError`, which libraries catch when they test whether an argument is a plain number."""

    def __init__(self, node: Node) -> None:
        super().__init__(
            f"Python needs the value of a number that depends on {format_variable_names([node])}, but it "
            "has infinitely many. Use jnp functions for those of math and NumPy, compare it with < or >, "
            "and make no key, index or label of it. For a NumPy array, write `x = x + y` in place of "
            "`x += y`."
        )


class Case(NamedTuple):
    value: object
    log_indicator: LogWeight
    """0 where the node has `value`, and -inf elsewhere."""


def is_close(actual: jax.Array, expected: jax.Array | float) -> jax.Array:
    """Compare floats up to rounding error, because NumPy and XLA may compute them differently."""
    if "f" not in (jnp.result_type(actual).kind, jnp.result_type(expected).kind):
        return actual == expected
    epsilon = np.finfo(get_current_graph().float_dtype).eps
    return (actual == expected) | (abs(actual - expected) <= 16 * epsilon * abs(expected))


def get_predicate(node: Node, convert: Callable[[Any], object]) -> Node:
    """Return the node whose value determines `convert` of the value of `node`."""
    if convert is not bool or node.dtype == bool:
        return node
    check_not_continuous([node], "taken as true or false, which tests whether it is 0")
    return get_current_graph().lift_value(node != 0)


def list_cases(node: Node) -> list[Case] | None:
    """Return a case for each possible value of `node`, or None if there are too many."""
    values = find_possible_values(node)
    if values is None:
        return None
    conditions = [~node, node] if node.dtype == bool else [is_close(node, value) for value in values]
    return [Case(value, to_log_indicator(mask)) for value, mask in zip(values, conditions, strict=True)]


def find_count_ids(node: Node) -> tuple[int, ...]:
    """Return the ids of the integer variables that `node` depends on."""
    ancestors = find_ancestors([node], node.variables, lambda ancestor: ancestor.inputs)
    return tuple(ancestor.id for ancestor in ancestors if ancestor.op is None and ancestor.dtype.kind != "f")


class _BranchResolver:
    """Selects the first case of each new predicate, and queues the other cases."""

    def __init__(self) -> None:
        self.pending_branches: list[dict[int, Case]] = [{}]
        self.conditions: dict[int, Case] = {}

    def resolve_value[T](self, node: Node, convert: Callable[[Any], T], /) -> T:
        predicate = get_predicate(node, convert)
        if predicate.id not in self.conditions:
            cases = list_cases(predicate)
            if cases is None or len(self.conditions) > _MAX_CONDITIONS:
                raise InfiniteValuesError(predicate)
            self.pending_branches += [self.conditions | {predicate.id: case} for case in cases[1:]]
            self.conditions[predicate.id] = cases[0]
        return convert(self.conditions[predicate.id].value)


def enumerate_branches[T](function: Callable[[], T]) -> Iterator[tuple[T, list[LogWeight]]]:
    """Yield the result of each branch through `function`, with the log indicators of its conditions."""
    resolver = _BranchResolver()
    while resolver.pending_branches:
        resolver.conditions = resolver.pending_branches.pop()
        with use_value_resolver(resolver):
            result = function()
        yield result, [case.log_indicator for case in resolver.conditions.values()]
