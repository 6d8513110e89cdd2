"""The operators and array methods of `Node`. They need the graph, so they are installed at runtime."""

import operator
from collections.abc import Iterator
from functools import partial
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

from .gradients import JaxFunction
from .graph import Graph, get_current_graph, is_recording
from .in_place import (
    ARRAY_METHODS,
    Method,
    attach_array_handle,
    call_as_numpy,
    invalidate_operand,
    propagate_handles,
)
from .indexing import take
from .lazy_stacks import is_element_stack, is_lazy_stack, select_elements
from .node import Node
from .ops import ERROR_MASKED
from .tracing import inline_function
from .user_code import is_user_code
from .variables import record_equality_test

_SCALAR_TYPES = (int, float, np.number, np.bool_)
_UFUNC_OPERATORS = {np.add: "add", np.subtract: "sub", np.multiply: "mul", np.power: "pow", np.mod: "mod"}
_UFUNC_OPERATORS |= {np.floor_divide: "floordiv", np.left_shift: "lshift"}
_INTEGER_OPERATORS = tuple(_UFUNC_OPERATORS.values())
_JNP_NAMES = {"sub": "subtract", "mul": "multiply", "floordiv": "floor_divide", "lshift": "left_shift"}
_MAX_COUNT = 2.0**40
"""The assumed bound on the magnitude of a traced integer."""


def _make_operator(name: str, is_reflected: bool) -> Method:
    """Return a binary operator that skips JAX's dispatch for previously recorded operands.

    Most executions repeat earlier operations, so the cache reduces the tracing time by a third.
    """
    method_name = f"__r{name}__" if is_reflected else f"__{name}__"
    tracer_method = getattr(Tracer, method_name)

    def apply_operator(self: Node, other: ArrayLike) -> object:
        other_type, graph = type(other), self.graph
        if graph.is_closed and not is_recording():
            return getattr(self.concretize_value(jnp.asarray), method_name)(other)
        if self.handle or other_type is np.ndarray or (type(other) is Node and other.handle):
            return call_as_numpy(tracer_method if other_type is np.ndarray else apply_operator, self, other)
        is_cacheable = type(other) is Node or isinstance(other, _SCALAR_TYPES)
        if graph is not get_current_graph() or not is_cacheable:
            return tracer_method(self, other)
        key: tuple[object, ...] = method_name, self.id, other_type, other.id if type(other) is Node else other
        result = graph.nodes.get(key)
        if result is None:
            result = compute_result(self, other)
            if type(result) is not Node:
                return result
            graph.nodes[key] = result
        return graph.compress_axes(result) if graph.exceeds_axis_limit(result) and is_user_code() else result

    def compute_result(self: Node, other: ArrayLike) -> jax.Array | int:
        left, right = (other, self) if is_reflected else (self, other)
        if name == "mod" and _is_widened(left):
            # The widened float lacks the low-order digits of the integer.
            return getattr(operator, name)(left.concretize_value(int), right)
        is_other_float = type(other) is float or (type(other) is Node and other.dtype.kind == "f")
        if name in _INTEGER_OPERATORS and self.dtype.kind != "f" and not is_other_float:
            return _apply_integer_operator(name, left, right)
        # JAX specializes `pow` on the value of the exponent, so its jaxpr cannot be cached by type.
        result = tracer_method(self, other) if name == "pow" else inline_function(tracer_method, self, other)
        if name in ("eq", "ne"):
            record_equality_test(result, (left, right))
        return result

    return apply_operator


class _MagnitudeBounds(dict[int, float]):
    """Bounds on the results of integer arithmetic on variables, by node id."""


def _apply_integer_operator(name: str, left: ArrayLike, right: ArrayLike) -> jax.Array | int:
    """Apply `operator.<name>`. Scalars follow Python, not JAX, in `2 ** -n`, `True + True` and overflow."""
    function = getattr(jnp, _JNP_NAMES.get(name, name))
    for operand in (left, right):
        if (jnp.ndim(operand) and name != "pow") or jnp.result_type(operand).kind not in "bi":
            return function(left, right)
    first, second = map(get_current_graph().lift_value, (left, right))
    if name in ("add", "sub") and first.dtype == second.dtype == bool:
        return function(first.astype(int), second)
    if name == "pow" and (second.is_traced or (second.unmasked.get_concrete_value() < 0).any()):
        result = function(first.astype(float), second)
        return _widen_on_overflow(name, first, second, result) if second.variables else result
    if name in ("floordiv", "mod"):
        has_zero_divisor = not second.is_traced and not second.unmasked.get_concrete_value().all()
        return function(first.astype(float) if has_zero_divisor else first, second)
    result = function(left, right) if name == "pow" else inline_function(function, first, second)
    if result.variables and result.dtype.kind == "i":
        return _widen_on_overflow(name, first, second, result)
    if result.shape or result.is_traced or result.dtype != jax.dtypes.canonicalize_dtype(int):
        return result
    if _compute_result_bound(name, first, second) > np.iinfo(result.dtype).max:
        return getattr(operator, name)(int(first), int(second))
    return result


def _widen_on_overflow(name: str, left: Node, right: Node, result: Node) -> Node:
    """Return `result`, which depends on an unbounded count, as a float if it may overflow as an integer."""
    graph, bound = get_current_graph(), _compute_result_bound(name, left, right)
    if bound > np.iinfo(np.int64).max:
        function = getattr(operator, name)
        result = graph.lift_value(
            left * 2.0**right if name == "lshift" else function(left.astype(float), right)
        )
    graph.get_state(_MagnitudeBounds)[result.id] = bound
    return result


def _is_widened(value: object) -> TypeGuard[Node]:
    """Return whether `value` is a float that replaces an integer that may overflow."""
    return (
        type(value) is Node
        and value.dtype.kind == "f"
        and value.id in value.graph.get_state(_MagnitudeBounds)
    )


def _compute_result_bound(name: str, left: Node, right: Node) -> float:
    first, second = np.float64(_get_magnitude_bound(left)), np.float64(_get_magnitude_bound(right))
    bounds = {"mul": first * second, "pow": first**second, "lshift": first * 2**second}
    return bounds.get(name, first + second)


def _get_magnitude_bound(node: Node) -> float:
    if not node.is_traced:
        return abs(node.unmasked.get_concrete_value().astype(float)).max()
    return 1.0 if node.dtype == bool else node.graph.get_state(_MagnitudeBounds).get(node.id, _MAX_COUNT)


def wrap_getitem(default_getitem: JaxFunction) -> JaxFunction:
    """Return a `__getitem__` that bypasses JAX's indexing for concrete scalar indices that are in range.

    The bypass saves a third of a planner's time. If an index was read from the same table, the result is
    compressed, so that the state of a repeated transition keeps one axis.
    """

    def get_item(self: jax.Array, key: object) -> jax.Array:
        graph, items = get_current_graph(), key if type(key) is tuple else (key,)
        if not isinstance(graph, Graph) or not 0 < len(items) <= self.ndim:
            return default_getitem(self, key)
        if not all(_is_in_range(item, size, graph) for item, size in zip(items, self.shape, strict=False)):
            return default_getitem(self, key)
        table, indices = graph.lift_value(self), [*map(graph.lift_value, items)]
        if is_element_stack(table) and not any(index.axes for index in indices):
            return select_elements(table, tuple(map(int, indices)))
        if table.op is ERROR_MASKED or is_lazy_stack(table):
            return default_getitem(self, key)
        result = take(table, *indices)
        lookup_keys = [(table.id, index.id) for index in indices if index.axes]
        is_feedback = len(result.axes) > 1 and not graph.nodes.keys().isdisjoint(lookup_keys)
        if (is_feedback or graph.exceeds_axis_limit(result)) and is_user_code():
            result = graph.compress_axes(result)
        return graph.nodes.setdefault((table.id, result.id), result)

    return get_item


def _is_in_range(index: object, size: int, graph: Graph) -> bool:
    if type(index) is not Node:
        return (type(index) is int or isinstance(index, np.integer)) and 0 <= int(index) < size
    is_scalar_integer = not index.shape and index.dtype.kind == "i"
    if not is_scalar_integer or index.graph is not graph or index.op is ERROR_MASKED or index.is_traced:
        return False
    data = index.get_concrete_value()
    return data.min() >= 0 and data.max() < size


def _iterate_rows(self: Node) -> Iterator[object]:
    if self.handle:
        return iter([attach_array_handle(row, self.handle) for row in self.handle.get_node()])
    if is_element_stack(self):
        return iter([self[index] for index in range(len(self))])
    return Tracer.__iter__(self)


def _dispatch_ufunc(self: Node, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
    return call_as_numpy(partial(_apply_ufunc, ufunc, method, **options), *inputs)


def _apply_ufunc(ufunc: np.ufunc, method: str, /, *inputs: object, **options: object) -> object:
    is_plain_call = method == "__call__" and not options
    if is_plain_call and ufunc in _UFUNC_OPERATORS:
        prefix, node, other = ("", *inputs) if type(inputs[0]) is Node else ("r", *inputs[::-1])
        other = other if isinstance(other, (Node, *_SCALAR_TYPES)) else jnp.asarray(other)
        return getattr(node, f"__{prefix}{_UFUNC_OPERATORS[ufunc]}__")(other)
    if is_plain_call and hasattr(jnp, ufunc.__name__):
        return getattr(jnp, ufunc.__name__)(*map(jnp.asarray, inputs))
    arguments = [np.asarray(value) if type(value) is Node else value for value in inputs]
    return getattr(ufunc, method)(*arguments, **options)


def _round_node(self: Node, ndigits: int | None = None) -> object:
    if ndigits and not self.is_traced:
        # JAX would round 10 × 0.15, which is a tie. Python uses the exact value, which is slightly less.
        return self.concretize_value(lambda value: round(value, ndigits))
    return Tracer.__round__(self, ndigits)


def install_node_operators() -> None:
    members: dict[str, object] = {
        "__array_ufunc__": _dispatch_ufunc,
        "__getitem__": propagate_handles("__getitem__", wrap_getitem(Tracer.__getitem__)),
        "__iter__": _iterate_rows,
        "__round__": _round_node,
        "T": property(propagate_handles("T", Tracer.transpose)),
        "sort": invalidate_operand(jnp.sort),
    }
    for name in ARRAY_METHODS:
        members[name] = propagate_handles(name, getattr(Tracer, name))
    for name in [*_INTEGER_OPERATORS, "truediv", "gt", "ge", "lt", "le", "eq", "ne"]:
        members[f"__{name}__"] = _make_operator(name, is_reflected=False)
    for name in _INTEGER_OPERATORS:
        members[f"__r{name}__"] = _make_operator(name, is_reflected=True)
    for name in [*_INTEGER_OPERATORS, "truediv", "and", "or"]:
        members[f"__i{name}__"] = invalidate_operand(getattr(operator, f"__{name}__"))
    for name, member in members.items():
        setattr(Node, name, member)
