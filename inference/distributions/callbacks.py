"""Calls a user's function on array elements, so that its type tests evaluate as in plain Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import NamedTuple

from .._compat import forbid_bool_inversion
from ..ir.user_code import running_code
from .scalars import wrap_scalar
from .values import map_leaves


class TypeTest(NamedTuple):
    """A test in user code whose result may differ between a Python number and a vectorized number."""

    needs_python_values: bool
    """If false, the test has the same result for the scalars of `wrap_scalar` as for Python numbers."""
    location: str


type TypeTestFinder = Callable[[Callable[..., object]], TypeTest | None]

_MODEL_FINDER: ContextVar[TypeTestFinder] = ContextVar("type_test_finder")
_default_finder: TypeTestFinder | None = None


def register_type_test_finder(finder: TypeTestFinder) -> TypeTestFinder:
    """Install the code inspection that `find_type_test` uses outside a model."""
    global _default_finder
    _default_finder = finder
    return finder


def find_type_test(function: Callable[..., object]) -> TypeTest | None:
    finder = _MODEL_FINDER.get(_default_finder)
    return finder(function) if finder else TypeTest(needs_python_values=True, location="")


@contextmanager
def enter_model(get_type_test: Callable[[], TypeTest | None]) -> Iterator[None]:
    """Use the running model's type test for queries: it covers each function that the model can pass."""
    type_test, previous = get_type_test(), running_code.needs_python_numbers
    running_code.needs_python_numbers = bool(type_test and type_test.needs_python_values)
    try:
        with _MODEL_FINDER.set(lambda _: get_type_test()):
            yield
    finally:
        running_code.needs_python_numbers = previous


def call_on_scalars[R](function: Callable[[object], R], type_test: TypeTest | None, value: object) -> R:
    """Return `function(value)`, with the numbers in `value` wrapped by `wrap_scalar` if possible."""
    if not (type_test and type_test.needs_python_values):
        # A library may accept only Python numbers. A genuine error is raised again by the call below.
        with suppress(Exception):
            return function(map_leaves(lambda _, leaf: wrap_scalar(leaf), value))
    with forbid_bool_inversion():
        return function(value)
