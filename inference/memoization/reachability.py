"""Finding the mutable state and the user code that a model can reach from its arguments, closure and globals.

The search follows user code and every container. It skips logs, and the internals of installed libraries.
"""

import argparse
import codecs
import gc
import io
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, MappingView, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from importlib import import_module
from itertools import compress, filterfalse, repeat
from operator import attrgetter, is_
from queue import Queue
from types import BuiltinMethodType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Protocol, cast, runtime_checkable
from weakref import WeakValueDictionary

import jax
import numpy as np
from numpyro.distributions import Distribution
from numpyro.distributions.util import lazy_property

from ..distributions.choice import Choice, get_arguments, get_measure
from ..distributions.domain import Domain
from ..distributions.equality import IdentityKey
from ..distributions.introspection import get_captured_values, get_instance_attributes
from ..distributions.labels import LabelTable, VectorizedLabel, split_label
from ..distributions.values import (
    ARRAY_TYPES,
    ATOMIC_TYPES,
    DICT_TYPES,
    is_dataclass_with_eq,
    is_flat_value,
    iterate_leaves,
)
from ..options import get_tuning
from . import inspection
from .logs import LogFinder
from .snapshots import (
    AttributeSnapshot,
    CellSnapshot,
    DictSnapshot,
    GlobalSnapshot,
    SequenceSnapshot,
    Snapshot,
)
from .summaries import UNKNOWN_WRITES, CodeSummary, PureFunction, Write, WriteSet
from .value_snapshots import ArrayGroupSnapshot, take_snapshot, take_stream_snapshot

type Contents = tuple[Sequence[Snapshot], Sequence[object]]
"""The snapshots of an object, and the objects that it refers to in ways that need no snapshot."""

_ENGINE_PACKAGE = __name__.rsplit(".", 2)[0]
_LIBRARY_PACKAGES = sys.stdlib_module_names | {
    "jax",
    "jaxlib",
    "numpy",
    "numpyro",
    "scipy",
    "pandas",
    "xarray",
}
_NAMESPACE_TYPES = (SimpleNamespace, argparse.Namespace, threading.local, Distribution, defaultdict, Queue)
_WRAPPED_ATTRIBUTES = ("__wrapped__", "func", "fget", "fset", "fdel", "dispatcher")
_RECENT_SNAPSHOTS: WeakValueDictionary[int | tuple[int, ...], Snapshot] = WeakValueDictionary()
"""Snapshots by target id, so that thousands of results share the copy that they retain for `with_lapse`."""


class CacheInfo(Protocol):
    misses: int
    maxsize: int | None
    currsize: int


@runtime_checkable
class CachedFunction(Protocol):
    """The wrapper type that `functools.cache` and `functools.lru_cache` return."""

    __wrapped__: Callable[..., object]

    def cache_info(self) -> CacheInfo: ...
    def cache_clear(self) -> None: ...


class ObjectSearch:
    """A traversal of the object graph, which summarizes the user code that it finds."""

    def __init__(self) -> None:
        self.initial_objects: dict[int, object] = {}
        """The objects that existed before the outermost call, by id. They are not searched again."""
        self.summary = CodeSummary()
        self.write_set = WriteSet()
        self.stream_queries: frozenset[str] = frozenset()
        """The stream queries of `summary`, and of any code that receives the searched objects."""
        self.function_caches: dict[int, CachedFunction] = {}
        self.cached_properties: list[object] = []
        """Each `cached_property` of an object that was found, and that object."""
        self.keeps_cached_properties = False
        self.user_packages: set[str] = set()
        """Packages that define a model, and so are user code even if they are installed."""
        self.library_packages: set[str] = set()
        self.skipped_attributes: set[str] = set()
        """The attributes that were not traversed, because no code found by then read them."""
        self.has_pure_tests = False
        """Whether `summary` omits type tests of code that only `@tabulate` functions reach."""
        self._pure_functions: list[object] = []
        self._is_initial = self._is_pure = False
        self._opaque_objects: list[object] = []
        """The initial objects whose internals were not searched."""
        self._log_finder = LogFinder()
        self._summaries: dict[object, CodeSummary] = {}

    def add_summary(self, summary: CodeSummary) -> None:
        if self._is_pure and (summary.type_test or summary.label_tests):
            self.has_pure_tests, summary = True, replace(summary, type_test=None, label_tests=frozenset())
        merged_summary = self.summary.merge_with(summary)
        if merged_summary != self.summary:
            self.summary = merged_summary
            self.write_set.add_summary(merged_summary)
            self.stream_queries |= merged_summary.stream_queries

    def find_initial_snapshots(
        self, roots: Sequence[object], transient_roots: Sequence[object]
    ) -> list[Snapshot]:
        """Return snapshots of the initial state in `roots`. `transient_roots` contribute only code."""
        self.initial_objects.clear()
        self.cached_properties, self.skipped_attributes, self._is_initial = [], set(), True
        snapshots = self.find_snapshots(roots[::-1], self.initial_objects)
        self.find_snapshots(transient_roots)
        self._is_pure = True
        while self._pure_functions:
            snapshots += self.find_snapshots([self._pure_functions.pop()], self.initial_objects)
        self._is_pure = False
        aliased_arrays = self._log_finder.find_aliased_arrays(self._opaque_objects, self.initial_objects)
        snapshots += self.find_snapshots(aliased_arrays, self.initial_objects)
        self._opaque_objects, self._is_initial = [], False
        return snapshots

    def find_snapshots(
        self, roots: Iterable[object], visited: dict[int, object] | None = None
    ) -> list[Snapshot]:
        """Return snapshots of the state in `roots`, except initial objects. `visited` collects objects."""
        visited = {} if visited is None else visited
        pending_objects, min_group_size = [*roots], get_tuning().min_grouped_references
        unique_snapshots: dict[object, Snapshot] = {}
        while pending_objects:
            value = pending_objects.pop()
            if type(value) in ATOMIC_TYPES or id(value) in visited or id(value) in self.initial_objects:
                continue
            visited[id(value)] = value
            snapshots, unsaved_references = self.get_contents(value)
            references = [*unsaved_references]
            for snapshot in map(_reuse_snapshot, snapshots) if self._is_initial else snapshots:
                key = id(snapshot.target), type(snapshot), snapshot.variable_name
                is_new = unique_snapshots.setdefault(key, snapshot) is snapshot
                if is_new and not isinstance(snapshot.target, type):
                    references += snapshot.get_references()
            if self._is_initial and len(references) >= min_group_size:
                references, group = self._group_arrays(references, visited)
                if group.target:
                    unique_snapshots[group] = _reuse_snapshot(group)
            pending_objects += [item for item in references if type(item) not in ATOMIC_TYPES]
        return [*unique_snapshots.values()]

    def _group_arrays(
        self, references: list[object], visited: dict[int, object]
    ) -> tuple[list[object], ArrayGroupSnapshot]:
        """Visit the numeric arrays in `references`. Return the objects left to visit, and one snapshot.

        A table may have 100,000 entries, so each pass is a built-in iterator.
        """
        types = [*map(type, references)]
        candidates = cast("list[np.ndarray]", [*compress(references, map(is_, types, repeat(np.ndarray)))])
        if any(dtype.kind not in "biufc" for dtype in set(map(attrgetter("dtype"), candidates))):
            return references, ArrayGroupSnapshot({})
        arrays = dict(zip(map(id, candidates), candidates, strict=True))
        for array_id in arrays.keys() & visited.keys():
            del arrays[array_id]
        visited |= arrays
        self._opaque_objects += map(attrgetter("base"), arrays.values())
        is_other = map((set(types) - ATOMIC_TYPES - {np.ndarray}).__contains__, types)
        others = [*compress(references, is_other)]
        # A read-only array can change only through its base.
        read_only_arrays = [*filterfalse(attrgetter("flags.writeable"), arrays.values())]
        others += map(attrgetter("base"), map(arrays.pop, map(id, read_only_arrays)))
        return others, ArrayGroupSnapshot(arrays)

    def get_contents(self, value: object) -> Contents:
        if type(value) is tuple or type(value) is frozenset or type(value) is Domain:
            return [], [*value]
        if type(value) is VectorizedLabel:
            return [], split_label(value)
        if type(value) is LabelTable:
            return [], [value.values]
        if type(value) is PureFunction and self._is_initial:
            self._pure_functions.append(value.function)
            return [], ()
        if type(value) is list:
            return [SequenceSnapshot(value)], ()
        if type(value) is dict:
            return [DictSnapshot(value)], ()
        if type(value) is FunctionType:
            return self._get_function_contents(value)
        if type(value) is MethodType or type(value) is BuiltinMethodType or type(value) is partial:
            self._add_library_function(value)
            return [], get_captured_values(value)
        if type(value) is ModuleType:
            if not self._is_user_module(value.__name__):
                return [], ()
            return [GlobalSnapshot(vars(value), name) for name in self._select_used_names(vars(value))], ()
        if isinstance(value, type):
            return self._get_class_contents(value)
        if isinstance(value, (jax.Array, np.generic)):
            return [], ()
        if isinstance(value, Choice):
            return [], [type(value), *self._get_choice_references(value)]
        return self._get_instance_contents(value)

    def _get_choice_references(self, choice: Choice) -> Sequence[object]:
        if get_arguments(choice):
            return [get_arguments(choice)]
        templates = [*get_measure(choice).iterate_templates()]
        # A measure returns copies of its containers, so they are searched only to exclude them as logs.
        return templates if self._is_initial and self.summary.may_accumulate else find_objects(templates)

    def _select_used_names(self, namespace: Mapping[str, object]) -> list[str]:
        """Return the names in `namespace` that the code found so far may use as attributes."""
        accumulated_names = {use.name for use in self.summary.accumulated_attributes}
        names = [
            name for name in namespace if name in accumulated_names or self.summary.may_read_attribute(name)
        ]
        self.skipped_attributes.update(namespace.keys() - names)
        return [name for name in names if not name.startswith("__")]

    def _get_class_contents(self, cls: type) -> Contents:
        if not self._is_user_module(cls.__module__):
            return [], ()
        log_names = self._find_log_attributes(vars(cls))
        # A library's base class may call any method.
        has_library_base = not all(self._is_user_module(base.__module__) for base in cls.__mro__[:-1])
        used_names = vars(cls) if has_library_base else self._select_used_names(vars(cls))
        used_members = [
            member
            for name, member in vars(cls).items()
            if name not in log_names
            and not name.startswith("__annotate")
            and (callable(member) if name.endswith("_") and name[0] == "_" else name in used_names)
        ]
        return [AttributeSnapshot(cls, log_names)], [*used_members, *cls.__bases__, type(cls)]

    def _get_instance_contents(self, value: object) -> Contents:
        cls = type(value)
        if isinstance(value, io.IOBase):
            # The state of a user's own stream is in its attributes.
            is_in_memory = isinstance(value, (io.StringIO, io.BytesIO))
            is_native = is_in_memory or not self._is_user_module(cls.__module__)
            snapshot = take_stream_snapshot(value, self.stream_queries) if is_native else None
        else:
            snapshot = take_snapshot(value)
        snapshots = [snapshot] if snapshot else []
        if isinstance(value, np.ndarray):
            self._add_opaque_object(value.base)
            snapshots += [AttributeSnapshot(value)] if isinstance(value, np.ma.MaskedArray) else []
            return snapshots, () if snapshot else [value.base]
        if isinstance(value, (MappingView, MappingProxyType, *DICT_TYPES)) and not snapshot:
            return [], gc.get_referents(value)
        references = [cls, *(value if isinstance(value, (tuple, frozenset)) else ())]
        if self._is_user_module(cls.__module__):
            return [*snapshots, self._snapshot_attributes(value, references)], references
        return self._get_library_instance_contents(value, snapshots, references)

    def _get_library_instance_contents(
        self, value: object, snapshots: list[Snapshot], references: list[object]
    ) -> Contents:
        cls, attributes = type(value), get_instance_attributes(value)
        wrapped_names = [name for name in _WRAPPED_ATTRIBUTES if hasattr(cls, name) or name in attributes]
        wrapped_objects = [getattr(value, name) for name in wrapped_names]
        if cls.__module__.startswith(_ENGINE_PACKAGE) and wrapped_objects:
            module_name = str(getattr(wrapped_objects[0], "__module__", ""))
            if inspection.is_installed(module_name):
                self.user_packages.add(module_name.partition(".")[0])
            return [*snapshots, self._snapshot_attributes(value, references)], references
        if hasattr(cls, "cache_clear") and isinstance(value, CachedFunction):
            self.function_caches[id(value)] = value
        if callable(value):
            self._add_library_function(value)
        if isinstance(value, (codecs.StreamReader, codecs.StreamReaderWriter)):
            # Reading mutates the buffers in its attributes, which hold all of its own state.
            self.add_summary(UNKNOWN_WRITES)
            return [AttributeSnapshot(value)], references
        is_container = (hasattr(cls, "__contains__") or hasattr(cls, "__setitem__")) and cls is not memoryview
        is_plain_container = is_container and not snapshots and not cls.__module__.startswith("pandas")
        is_file_wrapper = cls.__module__ == "tempfile" and "file" in attributes
        if is_plain_container or is_file_wrapper or isinstance(value, _NAMESPACE_TYPES):
            return [*snapshots, self._snapshot_attributes(value, references)], references
        self._add_opaque_object(value)
        callbacks = [item for item in attributes.values() if type(item) is FunctionType and callable(value)]
        return snapshots, [*references, *wrapped_objects, *callbacks]

    def _snapshot_attributes(self, value: object, references: list[object]) -> Snapshot:
        """Return a snapshot without logs and lazy attributes. Add cached properties to `references`."""
        cls, attributes = type(value), get_instance_attributes(value)
        excluded_names, getters = _find_lazy_attributes(cls)
        cached_names = self._select_used_names(getters) if getters else ()
        if cached_names and self._is_initial:
            self.cached_properties += [value, *[getters[name] for name in cached_names]]
        if cached_names and self._is_initial and self.keeps_cached_properties:
            excluded_names = excluded_names.union(cached_names)
            references += [attributes[name] for name in cached_names if name in attributes]
        elif cached_names:
            self.write_set.operations.add("__setattr__")
        # Generated methods, such as a namespace's `__repr__`, read attributes without naming them.
        is_formatted = self.summary.may_format and not self._is_user_module(cls.__module__)
        if not (is_dataclass_with_eq(cls) or is_formatted):
            excluded_names |= self._find_log_attributes(attributes)
        return AttributeSnapshot(value, excluded_names)

    def _find_log_attributes(self, attributes: Mapping[str, object]) -> frozenset[str]:
        if not self._is_initial:
            return frozenset()
        log_names = self._log_finder.find_log_attributes(attributes, self.summary)
        self.skipped_attributes |= log_names
        return log_names

    def _get_function_contents(self, function: FunctionType) -> Contents:
        namespace, code = function.__globals__, function.__code__
        if not self._is_user_module(str(namespace.get("__name__"))):
            self._add_library_function(function)
            return [], _get_decorator_references(function)
        # A function that the model creates is part of code that was summarized with its closure unknown.
        key = (function, self._is_pure) if self._is_initial else code
        if key not in self._summaries:
            self._summaries[key] = self._summaries[code] = inspection.summarize_function(function)
            self.add_summary(self._summaries[key])
        summary = self._summaries[key]
        global_names = summary.variable_names
        if summary.may_read_any_variable:
            global_names = [*global_names, *[name for name in namespace if not name.startswith("__")]]
        variables = [
            *map(CellSnapshot, function.__closure__ or (), code.co_freevars, strict=True),
            *[GlobalSnapshot(namespace, name) for name in global_names],
        ]
        snapshots: list[Snapshot] = [AttributeSnapshot(function)] if vars(function) else []
        for variable in variables:
            name = variable.variable_name
            if name in summary.mutated_variables and variable.saved:
                self.write_set.add_object(variable.saved[0], Write(name, "__setattr__") in summary.writes)
            is_state = name in summary.read_variables or name in summary.assigned_variables
            if is_state or not self._log_finder.is_log_variable(variable, summary, self._is_initial):
                snapshots.append(variable)
        references = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for name in {*summary.imports, *[name.partition(".")[0] or name for name in summary.imports]}:
            with suppress(ImportError, TypeError):
                references.append(import_module(name, str(namespace.get("__package__") or "")))
        return snapshots, references

    def _add_opaque_object(self, value: object) -> None:
        if self._is_initial:
            self._opaque_objects.append(value)

    def _add_library_function(self, function: object) -> None:
        key = str(getattr(function, "__name__", type(function))), self._is_pure
        if key not in self._summaries:
            self._summaries[key] = inspection.summarize_library_function(function)
            self.add_summary(self._summaries[key])

    def _is_user_module(self, name: object) -> bool:
        # The `__module__` of Cython's own types has no file, or is a descriptor.
        if not isinstance(name, str) or name.startswith("_cython_"):
            return False
        package = name.partition(".")[0]
        is_library = name.startswith(_ENGINE_PACKAGE) or package in _LIBRARY_PACKAGES
        if is_library or (package not in self.user_packages and inspection.is_installed(name)):
            self.library_packages.add(package)
            return False
        return True


def _get_decorator_references(function: FunctionType) -> list[object]:
    """Return a library decorator's captures. Its containers are opaque, except for registered functions."""
    captured_values = get_captured_values(function)
    references = [
        IdentityKey(item) if isinstance(item, (list, set, Mapping)) else item for item in captured_values
    ]
    registered_values = [value for item in captured_values if type(item) is dict for value in item.values()]
    return references + [value for value in registered_values if type(value) is FunctionType]


@lru_cache(maxsize=1024)
def _find_lazy_attributes(cls: type) -> tuple[frozenset[str], dict[str, object]]:
    """Return the names of a class's NumPyro `lazy_property`s, and its `cached_property`s by name."""
    members = [item for base in cls.__mro__ for item in vars(base).items()]
    lazy_names = frozenset(name for name, member in members if isinstance(member, lazy_property))
    return lazy_names, {name: member for name, member in members if isinstance(member, cached_property)}


def _reuse_snapshot(snapshot: Snapshot) -> Snapshot:
    """Return an earlier snapshot of the same container, if it has the same state."""
    if snapshot.variable_name or type(snapshot) is AttributeSnapshot:
        return snapshot
    key = tuple(snapshot.target) if type(snapshot) is ArrayGroupSnapshot else id(snapshot.target)
    cached_snapshot = _RECENT_SNAPSHOTS.get(key)
    if cached_snapshot is None or not cached_snapshot.is_restorable or not cached_snapshot.is_unchanged():
        cached_snapshot = _RECENT_SNAPSHOTS[key] = snapshot
    return cached_snapshot


def find_objects(values: Sequence[object]) -> list[object]:
    """Return the objects and functions in `values`, without the containers around them."""
    leaves = [leaf for _, leaf in iterate_leaves([value for value in values if not is_flat_value(value)])]
    return [leaf for leaf in leaves if type(leaf) not in ATOMIC_TYPES and not isinstance(leaf, ARRAY_TYPES)]
