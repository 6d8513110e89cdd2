"""Logs and counters: objects that code only appends or adds to, and whose changes are therefore kept."""

import gc
import io
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Mapping
from types import FrameType, FunctionType, ModuleType

import numpy as np

from ..distributions.values import ATOMIC_TYPES
from .snapshots import CellSnapshot, GlobalSnapshot
from .summaries import CodeSummary

_CONTAINER_TYPES = {list, set, deque, dict, Counter, defaultdict, np.ndarray}
_LOG_TYPES = {*ATOMIC_TYPES, *_CONTAINER_TYPES, np.float64, itertools.count}
_STREAM_TYPES = {io.StringIO, io.BytesIO, io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO}


class LogFinder:
    """Recognizes logs among the objects that existed before the outermost call."""

    def __init__(self) -> None:
        self._variables: set[tuple[int, str | None]] = set()
        self._arrays: dict[int, np.ndarray] = {}

    def find_log_attributes(self, attributes: Mapping[str, object], summary: CodeSummary) -> frozenset[str]:
        """Return the names of the `attributes` that the code of `summary` only appends or adds to."""
        if summary.may_copy:
            return frozenset()
        uses = [use for use in summary.accumulated_attributes if use.name in attributes]
        state_names = {
            name
            for name, has_subscript in uses
            if summary.may_read_attribute(name) or not self._accept_log(attributes[name], has_subscript)
        }
        return frozenset(use.name for use in uses) - state_names

    def is_log_variable(
        self, variable: CellSnapshot | GlobalSnapshot, summary: CodeSummary, is_initial: bool
    ) -> bool:
        """Whether `variable`, which the code of `summary` does not read, holds a log."""
        key = id(variable.target), variable.variable_name
        uses = [use for use in summary.accumulated_variables if use.name == variable.variable_name]
        if not (uses and variable.saved) or summary.may_read_any_variable:
            return False
        # The locals of a running model are never logs, since their own function may read them.
        if is_initial and self._accept_log(variable.saved[0], any(use.has_subscript for use in uses)):
            self._variables.add(key)
        return key in self._variables

    def _accept_log(self, value: object, has_subscript: bool) -> bool:
        """Whether adding to `value`, or to its items, runs no user code and has no other side effect."""
        if type(value) in _STREAM_TYPES and isinstance(value, io.IOBase):
            return not value.closed and value.writable()
        if isinstance(value, defaultdict) and value.default_factory not in _LOG_TYPES:
            return False
        targets = [value]
        if has_subscript and isinstance(value, (dict, list, deque)):
            targets += value.values() if isinstance(value, dict) else value
        if not _LOG_TYPES.issuperset(map(type, targets)):
            return False
        arrays = {id(target): target for target in targets if type(target) is np.ndarray}
        if any(array.base is not None for array in arrays.values()):
            return False
        self._arrays |= arrays
        return True

    def find_aliased_arrays(self, roots: Iterable[object], searched_ids: Container[int]) -> list[np.ndarray]:
        """Return the log arrays that code can read through `roots`: views, and objects of libraries."""
        pending_objects = [*roots] if self._arrays else []
        visited_objects: dict[int, object] = {}
        while pending_objects:
            value = pending_objects.pop()
            if id(value) in visited_objects or isinstance(value, (type, ModuleType, FunctionType, FrameType)):
                continue
            visited_objects[id(value)] = value
            # The garbage collector does not report the base of a view.
            is_array = isinstance(value, (np.ndarray, np.flatiter))
            referents = [value.base] if is_array else gc.get_referents(value)
            pending_objects += [referent for referent in referents if id(referent) not in searched_ids]
        return [array for array_id, array in self._arrays.items() if array_id in visited_objects]
