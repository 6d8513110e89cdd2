"""The scalars that an array site returns under sequential enumeration.

They compute and print as Python's numbers do, so a list site gives the same answers and labels. Only `~` on a
boolean and division by zero follow JAX. They subclass NumPy's scalars; `isinstance` also matches Python's.
"""

import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from .values import ATOMIC_TYPES

_ARITHMETIC_OPERATORS = "add sub mul truediv floordiv mod pow lshift rshift and or xor"


class _Int(np.int64):  # pyright: ignore[reportGeneralTypeIssues]
    __slots__ = ()
    __class__ = property(lambda self: int)  # pyright: ignore

    def __new__(cls, value: float) -> np.number:
        # `statistics` casts a mean to the type of its data, and avoids truncation only for Python's `int`.
        return super().__new__(cls, int(value)) if value == int(value) else _Float(value)  # pyright: ignore


class _Float(np.float64):  # pyright: ignore[reportGeneralTypeIssues]
    __slots__ = ()


class _ArrayValue(np.ndarray):
    """One value of a site whose values are arrays. Its elements and reductions are wrapped scalars."""

    def __getitem__(self, index: Any) -> Any:
        return wrap_scalar(np.asarray(self)[index])

    def __array_wrap__(self, array: np.ndarray, *_: object, **__: object) -> object:  # pyright: ignore
        return np.asarray(array) if array.ndim else wrap_scalar(array.item())

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class _Bool(_ArrayValue):
    """An array without dimensions, since neither Python's `bool` nor NumPy's can be subclassed."""

    __class__ = property(lambda self: bool)  # pyright: ignore

    def __index__(self) -> int:  # pyright: ignore[reportIncompatibleMethodOverride]
        return int(self.item())


SCALAR_TYPES = ATOMIC_TYPES | {_Int, _Float, _Bool}
"""The exact types of immutable site values that have no parts."""
_NUMPY_SCALAR_TYPES = (np.number, np.bool_, _Bool)


def wrap_scalar(value: object) -> object:
    """Return `value` as an array site returns it. An integer that overflows 64 bits remains an `int`."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is bool:
        return _BOOL_SCALARS[value]
    if type(value) is int:
        return _wrap_integer(value)
    if type(value) is np.ndarray:
        value = value.view(_ArrayValue)
        value.flags.writeable = False  # Code that writes to it is rerun, with a copy for each execution.
    return _Float(value) if type(value) is float else value


@lru_cache(maxsize=4096)
def _wrap_integer(value: int) -> object:
    return _Int(value) if -(2**63) <= value < 2**63 else value


def _create_binary_method(function: Callable[..., object], is_reflected: bool) -> Callable[..., object]:
    def apply_operator(self: np.number | _Bool, other: object) -> object:
        if isinstance(other, _NUMPY_SCALAR_TYPES):
            other, is_number = other.item(), True
        else:
            is_number = isinstance(other, (int, float))
        operands = (other, self.item()) if is_reflected else (self.item(), other)
        if not is_number:
            return function(*operands)
        try:
            result = function(*operands)
            if type(result) is not complex or type(other) is complex:
                return wrap_scalar(result)
        except ZeroDivisionError, OverflowError:
            pass
        # NumPy, like JAX, returns inf or NaN where Python raises or returns a complex number.
        return wrap_scalar(function(*np.array(operands, np.float64)))

    return apply_operator


def _install_python_methods(*classes: type) -> None:
    """Set the operator methods directly on `classes`, because a mixin would not override NumPy's methods."""
    methods: dict[str, Callable[..., object]] = {
        "repr": lambda self: repr(self.item()),
        "str": lambda self: repr(self.item()),
        "format": lambda self, spec: format(self.item(), spec),
        "hash": lambda self: hash(self.item()),
        "reduce_ex": lambda self, protocol: (wrap_scalar, (self.item(),)),
        "round": lambda self, digits=None: wrap_scalar(round(self.item(), digits)),
        "neg": lambda self: wrap_scalar(-self.item()),
        "pos": lambda self: wrap_scalar(+self.item()),
        "abs": lambda self: wrap_scalar(abs(self.item())),
        "invert": lambda self: wrap_scalar(not self if type(self) is _Bool else ~self.item()),
        "divmod": lambda self, other: (self // other, self % other),
        "rdivmod": lambda self, other: (other // self, other % self),
    }
    for name in ["eq", "ne", "lt", "le", "gt", "ge"]:
        methods[name] = _create_binary_method(getattr(operator, name), is_reflected=False)
    for name in _ARITHMETIC_OPERATORS.split():
        function = getattr(operator, f"__{name}__")
        # A `_Bool` is an array, which `+=` would otherwise mutate.
        methods[name] = methods[f"i{name}"] = _create_binary_method(function, is_reflected=False)
        methods[f"r{name}"] = _create_binary_method(function, is_reflected=True)
    for cls in classes:
        for name, method in methods.items():
            setattr(cls, f"__{name}__", method)


_install_python_methods(_Int, _Float, _Bool)
_BOOL_SCALARS = [np.broadcast_to(value, ()).view(_Bool) for value in (False, True)]
