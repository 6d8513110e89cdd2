"""Hashable keys for three equivalence relations on values.

- Equality keys match if the values are equal, as 1 and 1.0 are. They are used to merge and look up values.
- Fingerprints match only if no code can distinguish the values. They index memoized calls and programs.
- Structural keys match if the same code may have built both values, with new objects each time.
"""

import dataclasses
from collections import deque
from collections.abc import Collection, Hashable, Mapping
from decimal import Decimal
from fractions import Fraction
from functools import partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, cast

import numpy as np

from ..ir.graph import compute_content_key
from ..ir.node import Node
from .introspection import get_instance_attributes
from .values import ATOMIC_TYPES, DICT_TYPES, get_children, is_dataclass_with_eq, is_flat_value

if TYPE_CHECKING:
    import pandas as pd

_CONTAINER_TYPES = (tuple, list, *DICT_TYPES, set, frozenset, deque, np.ndarray)
_IMMUTABLE_TYPES = (int, float, complex, str, range, np.number, np.bool_, Fraction, Decimal)
_LIST_TAG, _DICT_TAG, _DATACLASS_TAG, _ARRAY_TAG = (object() for _ in range(4))


def compute_equality_key(value: object) -> Hashable:
    if type(value) in ATOMIC_TYPES:
        return value
    if isinstance(value, tuple):
        return value if is_flat_value(value) else tuple(map(compute_equality_key, value))
    if isinstance(value, list):
        return (_LIST_TAG, *map(compute_equality_key, value))
    if isinstance(value, Mapping):
        if is_flat_value(value):
            return _DICT_TAG, frozenset(value.items())
        return _DICT_TAG, frozenset(zip(value, map(compute_equality_key, value.values()), strict=True))
    if isinstance(value, set):
        return frozenset(value)
    if isinstance(value, np.ndarray):
        return (_ARRAY_TAG, value.shape, *map(compute_equality_key, value.ravel().tolist()))
    if hasattr(value, "iloc"):
        data = cast("pd.Series | pd.DataFrame", value)
        return (type(data), *map(tuple, data.axes), compute_equality_key(data.to_numpy()))
    try:
        hash(value)
    except TypeError:
        cls = type(value)
        if not is_dataclass_with_eq(cls):
            return _UnhashableKey(value)
        compared_values = [getattr(value, field.name) for field in dataclasses.fields(cls) if field.compare]
        return (_DATACLASS_TAG, cls, *map(compute_equality_key, compared_values))
    return value


@dataclasses.dataclass
class _UnhashableKey:
    value: object

    def __hash__(self) -> int:
        return 0


def compute_fingerprint(value: object) -> Hashable:
    return Fingerprinter().compute_key(value)


class Fingerprinter:
    """Compares containers and dataclasses by their current contents, and other objects by identity."""

    def __init__(self) -> None:
        self.ancestor_ids: list[int] = []
        """The IDs of the containers that are being traversed, to detect reference cycles."""

    def compute_key(self, value: object) -> Hashable:
        cls = type(value)
        if cls in ATOMIC_TYPES:
            return value if cls is str else (cls, value)
        if type(value) is Node:
            return cls, value.id
        if isinstance(value, _CONTAINER_TYPES) or is_dataclass_with_eq(cls):
            return self.compute_container_key(value)
        # An instance of a subclass of `str` or `int` may have attributes that `==` ignores.
        if isinstance(value, _IMMUTABLE_TYPES) and (cls is Fraction or not get_instance_attributes(value)):
            return cls, value
        return self.compute_reference_key(value)

    def compute_reference_key(self, value: object) -> Hashable:
        return IdentityKey(value)

    def compute_container_key(self, value: object) -> Hashable:
        if id(value) in self.ancestor_ids:
            return IdentityKey, self.ancestor_ids.index(id(value))
        self.ancestor_ids.append(id(value))
        if isinstance(value, DICT_TYPES):
            items_key = self.compute_items_key([*value, *value.values()])
        elif isinstance(value, np.ndarray) and value.dtype == object:
            items_key = value.shape, self.compute_items_key(value.ravel().tolist())
        elif isinstance(value, np.ndarray):
            items_key = compute_content_key(value)
        else:
            items_key = self.compute_items_key(value if isinstance(value, _CONTAINER_TYPES) else ())
        has_attributes = type(value) not in _CONTAINER_TYPES or type(value) is deque
        attributes = get_instance_attributes(value) if has_attributes else None
        attributes_key = self.compute_items_key([*attributes, *attributes.values()]) if attributes else None
        self.ancestor_ids.pop()
        return type(value), items_key, attributes_key

    def compute_items_key(self, items: Collection[object]) -> Hashable:
        types = tuple(map(type, items))
        if ATOMIC_TYPES.issuperset(types):
            return types, tuple(items)
        # `types` identifies the items that stand for themselves.
        return types, tuple(
            [item if type(item) in ATOMIC_TYPES else self.compute_key(item) for item in items]
        )


class IdentityKey:
    """Compares `target` by identity, and keeps it alive so that its `id` is not reused."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return type(other) is IdentityKey and self.target is other.target


def compute_structural_key(value: object, max_depth: int = 6) -> Hashable:
    if type(value) in ATOMIC_TYPES or isinstance(value, _IMMUTABLE_TYPES):
        return value if value == value else None  # NaN would not match itself.
    if type(value) is tuple and is_flat_value(value):
        return value
    if isinstance(value, np.ndarray):
        is_numeric = value.dtype != object
        return compute_content_key(value) if is_numeric else compute_structural_key(value.tolist(), max_depth)
    if isinstance(value, (set, frozenset)):
        return frozenset(compute_structural_key(item, max_depth) for item in value)
    if isinstance(value, (FunctionType, MethodType, partial)):
        return getattr(value, "__code__", None)
    children = get_children(value) if max_depth else None
    child_keys = [(key, compute_structural_key(child, max_depth - 1)) for key, child in children or ()]
    return type(value).__name__, *child_keys
