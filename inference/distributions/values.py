"""A model's values as trees of tuples, lists, dicts and dataclasses, with numbers and labels as leaves."""

import builtins
import copy
import dataclasses
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from operator import is_
from typing import TYPE_CHECKING, TypeGuard

import jax
import numpy as np

from ..ir.graph import is_opaque
from ..ir.in_place import attach_array_handle
from ..ir.node import Node, make_tracer_format_error
from .labels import LabelTable, VectorizedLabel, split_label

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

type KeyPath = tuple[Hashable, ...]
"""The keys, indices and field names that lead from the root of a value to a leaf."""

ATOMIC_TYPES = frozenset([str, int, float, bool, bytes, type(None)])
ARRAY_TYPES = (jax.Array, np.ndarray)
DICT_TYPES: tuple[type[dict[Hashable, object]], ...] = (dict, getattr(builtins, "frozendict", dict))
"""`frozendict` exists from Python 3.15."""

_ARRAY_AND_SCALAR_TYPES = (*ARRAY_TYPES, np.generic)
_TRACER_TEXT_PATTERN = re.compile(r"Tracer[<(]|Traced<")


class FrozenList[T](tuple[T, ...]):
    """The base class of `Domain`: a tuple that, like a list, may be a batch of values."""

    __slots__ = ()


LIST_TYPES = (list, FrozenList)


def is_dataclass_with_eq(cls: type) -> TypeGuard[type[DataclassInstance]]:
    parameters = getattr(cls, "__dataclass_params__", None)
    return parameters is not None and parameters.eq


def get_children(value: object) -> Iterable[tuple[Hashable, object]] | None:
    """Return the keys and children of a container, or None for a leaf."""
    if type(value) is VectorizedLabel:
        return None
    if isinstance(value, (tuple, list)):
        return enumerate(value)
    if isinstance(value, DICT_TYPES):
        return value.items()
    cls = type(value)
    if is_dataclass_with_eq(cls):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(cls)]
    return None


def is_flat_value(value: object) -> bool:
    """Return whether `value` is atomic, or a tuple, list or dict of atomic values. This is the fast path."""
    if type(value) in ATOMIC_TYPES:
        return True
    if type(value) is tuple or type(value) is list:
        return ATOMIC_TYPES.issuperset(map(type, value))
    return type(value) is dict and ATOMIC_TYPES.issuperset(map(type, value.values()))


def iterate_leaves(value: object, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    children = None if type(value) in ATOMIC_TYPES else get_children(value)
    if children is None:
        yield key_path, value
    else:
        for key, child in children:
            yield from iterate_leaves(child, (*key_path, key))


def map_leaves(
    function: Callable[[KeyPath, object], object], value: object, key_path: KeyPath = ()
) -> object:
    """Return a copy of the containers of `value`, with `function(key_path, leaf)` in place of each leaf."""
    children = None if type(value) in ATOMIC_TYPES else get_children(value)
    if children is None:
        return function(key_path, value)
    mapped_children = {key: map_leaves(function, child, (*key_path, key)) for key, child in children}
    if isinstance(value, (tuple, list)):
        return getattr(type(value), "_make", type(value))(mapped_children.values())
    if isinstance(value, DICT_TYPES) and not isinstance(value, dict):
        return type(value)(mapped_children)
    result = copy.copy(value)
    set_child: Callable[..., None] = dict.__setitem__ if isinstance(value, dict) else object.__setattr__
    for key, child in mapped_children.items():
        set_child(result, key, child)
    return result


def copy_value(value: object) -> object:
    """Return a copy that a model may mutate without changing the distribution that stores `value`."""
    if is_flat_value(value):
        return value.copy() if type(value) is list or type(value) is dict else value
    if type(value) is tuple or type(value) is list:
        return type(value)(map(copy_value, value))
    if type(value) is dict:
        return {key: item if type(item) in ATOMIC_TYPES else copy_value(item) for key, item in value.items()}
    return value if issubclass(type(value), np.generic) else map_leaves(_copy_leaf, value)


def _copy_leaf(_: KeyPath, leaf: object) -> object:
    if type(leaf) is LabelTable:
        values = tuple([copy_value(split_varying_leaves(value)[0]) for value in leaf.values])
        return leaf if all(map(is_, values, leaf.values, strict=True)) else LabelTable(values)
    return leaf.copy() if type(leaf) is set or type(leaf) is np.ndarray else attach_array_handle(leaf)


def is_varying(leaf: object) -> TypeGuard[jax.Array]:
    """Return whether `leaf` has no single concrete value: it is traced, or vectorized over a named axis."""
    return isinstance(leaf, jax.Array) and (is_opaque(leaf) or bool(getattr(leaf, "axes", ())))


def split_varying_leaves(value: object) -> tuple[object, dict[KeyPath, jax.Array]]:
    """Return the template and the varying leaves of `value`.

    The template is `value` with None for each varying array, and Python or NumPy data for other arrays. For a
    vectorized label, the template has its table, and the leaf is its index.
    """
    leaves: dict[KeyPath, jax.Array] = {}
    if is_flat_value(value):
        return value, leaves
    if not any(
        type(leaf) is VectorizedLabel or isinstance(leaf, _ARRAY_AND_SCALAR_TYPES)
        for _, leaf in iterate_leaves(value)
    ):
        return value, leaves

    def extract_leaf(key_path: KeyPath, leaf: object) -> object:
        if type(leaf) is VectorizedLabel:
            table, leaves[key_path] = split_label(leaf)
            return table
        if is_varying(leaf):
            leaves[key_path] = leaf
            return None
        if isinstance(leaf, _ARRAY_AND_SCALAR_TYPES):
            array = leaf.get_concrete_value() if type(leaf) is Node else np.asarray(leaf)
            return array if array.ndim else array.item()
        return leaf

    return map_leaves(extract_leaf, value), leaves


def substitute_leaves(template: object, leaves: Mapping[KeyPath, object]) -> object:
    """Invert `split_varying_leaves`."""

    def substitute_leaf(key_path: KeyPath, leaf: object) -> object:
        return leaf.decode_index(leaves[key_path]) if type(leaf) is LabelTable else leaves.get(key_path, leaf)

    return substitute_leaf((), template) if () in leaves else map_leaves(substitute_leaf, template)


def check_no_tracer_text(value: object) -> None:
    """Raise an error if a label in `value`, such as f"{x}", was formatted from a tracer."""
    for _, leaf in iterate_leaves(value):
        if issubclass(type(leaf), str) and _TRACER_TEXT_PATTERN.search(str(leaf)):
            raise make_tracer_format_error()
