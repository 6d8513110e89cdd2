"""Detects code that relies on mutating an array, as `row /= row.sum()` does in NumPy.

Combining a NumPy array with a node gives a node, and nodes are immutable. That is harmless unless the code
later reads the old array through an alias or a view. Each such array is therefore a copy of its node with its
own handle, which an in-place operation invalidates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..diagnostics.errors import ModelError
from .node import Node
from .user_code import is_user_code

type Method = Callable[..., object]

_VIEW_METHODS = {"__getitem__", "T", "reshape", "ravel", "squeeze", "transpose", "swapaxes"}
ARRAY_METHODS = [
    *"__neg__ __abs__ __invert__ __rtruediv__ __matmul__ __rmatmul__ __and__ __or__ astype clip copy".split(),  # noqa: SIM905
    *"cumprod cumsum dot flatten max mean min prod ravel repeat reshape round squeeze std sum".split(),  # noqa: SIM905
    *["swapaxes", "take", "transpose", "var"],
]
"""The methods of `np.ndarray` that return a NumPy array."""


@dataclass(eq=False, slots=True)
class ArrayHandle:
    """The identity of one array that would be a NumPy array under sequential enumeration."""

    node: Node
    base: ArrayHandle | None
    """The handle of the array that this array is a view of, if any."""
    replacement: Node | None = None
    """The result of an in-place operation on this array or on one of its views."""
    is_overwritten: bool = False

    def get_node(self) -> Node:
        """Return the node. If NumPy would have mutated the array, fall back to concrete values or raise."""
        replacement, handle = self.replacement, self.base
        while handle and replacement is None:
            replacement, handle = handle.replacement if handle.is_overwritten else None, handle.base
        if replacement is None:
            return self.node
        if not replacement.is_traced:
            replacement.concretize_value(np.asarray)
        raise ModelError(
            "An array that depends on a traced number cannot be changed in place. Use the new array, as in "
            "`table = table / table.sum(1, keepdims=True)`, and have helpers return theirs."
        )


def attach_array_handle[T](value: T, base: ArrayHandle | None = None) -> T | Node:
    """Return a copy of `value` with a new handle if it is an array that has axes or is traced."""
    if type(value) is not Node or not value.aval.shape or not (value.axes or value.is_traced):
        return value
    copy = Node.__new__(Node)
    for name in ("aval", *Node.__slots__):
        setattr(copy, name, getattr(value, name))
    copy.handle = ArrayHandle(_remove_handle(value), base)
    return copy


def _remove_handle[T](value: T) -> T | Node:
    return value.handle.get_node() if type(value) is Node and value.handle else value


def call_as_numpy(method: Method, *operands: object, base: ArrayHandle | None = None) -> object:
    """Return `method(*operands)`, with a handle unless one of the operands represents a JAX array."""
    result = method(*map(_remove_handle, operands))
    has_jax_operand = any(type(value) is Node and value.aval.shape and not value.handle for value in operands)
    return result if has_jax_operand or not is_user_code() else attach_array_handle(result, base)


def propagate_handles(name: str, method: Method) -> Method:
    """Wrap the method `name` of `Node`, so that its result has a handle if NumPy would have computed it."""

    def call_method(self: Node, *args: object, **kwargs: object) -> object:
        if not self.handle and (name == "__getitem__" or np.ndarray not in map(type, args)):
            return method(self, *args, **kwargs)
        indices = args[0] if args and type(args[0]) is tuple else args
        is_copying_index = name == "__getitem__" and any(map(_is_advanced_index, indices))
        is_view = name in _VIEW_METHODS and not is_copying_index
        return call_as_numpy(partial(method, **kwargs), self, *args, base=self.handle if is_view else None)

    return call_method


def _is_advanced_index(index: object) -> bool:
    return isinstance(index, list) or bool(getattr(index, "shape", ()))


def invalidate_operand(operation: Method) -> Method:
    """Wrap an operation that NumPy performs in place, so that it invalidates its first operand."""

    def overwrite_array(self: Node, *args: object, **kwargs: object) -> object:
        if self.handle is None:
            return operation(self, *args, **kwargs)
        result = operation(*map(_remove_handle, (self, *args)), **kwargs)
        handle, self.handle.is_overwritten = self.handle, True
        while handle and type(result) is Node:
            handle.replacement, handle = _remove_handle(result), handle.base
        return attach_array_handle(result)

    return overwrite_array
