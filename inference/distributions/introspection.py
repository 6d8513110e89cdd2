"""Reads the references held by functions and objects, which unlike containers cannot be reconstructed."""

from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)

from ..ir.node import Node
from .labels import LabelTable, VectorizedLabel, split_label
from .values import ARRAY_TYPES, ATOMIC_TYPES, get_children

_EMPTY_CELL = CellType()
_OPAQUE_TYPES = (type, ModuleType, LabelTable)


def find_captured_nodes(root: object) -> Iterator[Node]:
    """Yield the nodes that are reachable from `root` through containers, closures and attributes."""
    visited_ids, stack = set(), [root]
    while stack:
        value = stack.pop()
        value = split_label(value)[1] if type(value) is VectorizedLabel else value
        if type(value) in ATOMIC_TYPES or id(value) in visited_ids or isinstance(value, _OPAQUE_TYPES):
            continue
        visited_ids.add(id(value))
        if type(value) is Node:
            yield value
        elif isinstance(value, (FunctionType, MethodType, partial)):
            stack += get_captured_values(value)
        elif not isinstance(value, ARRAY_TYPES):
            stack += [child for _, child in get_children(value) or ()]
            stack += get_instance_attributes(value).values()


def get_captured_values(
    function: FunctionType | MethodType | BuiltinMethodType | partial[object],
) -> list[object]:
    """Return the objects that `function` references, excluding its code and globals."""
    if isinstance(function, partial):
        return [function.func, *function.args, *function.keywords, *function.keywords.values()]
    if not isinstance(function, FunctionType):
        return [getattr(function, "__func__", function.__name__), function.__self__]
    closure = [value for cell in function.__closure__ or () for value in get_cell_contents(cell)]
    return [*closure, *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def get_cell_contents(cell: CellType) -> tuple[object, ...]:
    return () if cell == _EMPTY_CELL else (cell.cell_contents,)


def get_instance_attributes(instance: object) -> Mapping[str, object]:
    """Return the contents of the `__dict__` and the slots of `instance`."""
    names = _find_slot_names(type(instance))
    slots = {name: getattr(instance, name) for name in names if hasattr(instance, name)}
    return {**getattr(instance, "__dict__", {}), **slots} if slots else getattr(instance, "__dict__", slots)


@lru_cache(maxsize=1024)
def _find_slot_names(cls: type) -> list[str]:
    bases = [base for base in cls.__mro__ if "__slots__" in vars(base) or base in (defaultdict, deque)]
    return [
        name
        for base in bases
        for name, member in vars(base).items()
        if isinstance(member, (MemberDescriptorType, GetSetDescriptorType)) and not name.endswith("__")
    ]
