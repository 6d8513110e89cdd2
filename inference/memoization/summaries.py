"""Overapproximations of the reads, writes and type tests of user code, and of the objects that it mutates."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

from ..distributions.callbacks import TypeTest
from ..distributions.values import ATOMIC_TYPES
from .snapshots import Snapshot

ANY_METHOD = "*"
STREAM_QUERIES = frozenset(["seek", "tell", "truncate", "getvalue", "getbuffer"])
"""The methods through which code can observe the data that it has appended to a stream."""
_SITE_FUNCTIONS = frozenset(["sample", "factor", "require"])


class Write(NamedTuple):
    """A call of `method` that may mutate the value of `variable` or, if that is None, any object."""

    variable: str | None
    method: str


class Accumulation(NamedTuple):
    """A use that only appends to, adds to or prints a name, or with `has_subscript` one of its items."""

    name: str
    has_subscript: bool


class PureFunction(NamedTuple):
    """A `@tabulate` function. It receives only plain values, so its type tests do not affect the model."""

    function: Callable[..., object]


@dataclass(frozen=True)
class CodeSummary:
    """The names that some code uses, by kind of use. A variable is a global or belongs to a closure."""

    read_variables: frozenset[str] = frozenset()
    read_attributes: frozenset[str] = frozenset()
    accumulated_variables: frozenset[Accumulation] = frozenset()
    accumulated_attributes: frozenset[Accumulation] = frozenset()
    assigned_variables: frozenset[str] = frozenset()
    augmented_variables: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()
    writes: frozenset[Write] = frozenset()
    may_reflect: bool = False
    """Whether the code may read an attribute without naming it."""
    may_read_any_variable: bool = False
    may_copy: bool = False
    """Whether the code may read all attributes of an object at once, as `deepcopy` and `str.format` can."""
    may_format: bool = False
    """Whether the code may convert an object to a string, other than to print it."""
    may_test_identity: bool = False
    label_tests: frozenset[str] = frozenset()
    """The locations of tests, such as `type(x)` and `x is y`, that a vectorized label cannot intercept."""
    type_test: TypeTest | None = None

    def merge_with(self, other: CodeSummary) -> CodeSummary:
        """Return the summary of both pieces of code, with the more restrictive type test."""
        tests = [test for test in (self.type_test, other.type_test) if test]
        type_test = max(tests, key=lambda test: test.needs_python_values, default=None)
        first, second = vars(self), vars(other)
        unions = [first[name] | second[name] for name in self.__match_args__[:-1]]
        return CodeSummary(*[*unions, type_test])

    def may_read_attribute(self, name: str) -> bool:
        return self.may_reflect or name in self.read_attributes

    @cached_property
    def variable_names(self) -> list[str]:
        accumulated_names = [use.name for use in self.accumulated_variables]
        return sorted(self.read_variables.union(self.assigned_variables, accumulated_names))

    @cached_property
    def mutated_variables(self) -> frozenset[str]:
        return frozenset(write.variable for write in self.writes if write.variable)

    @property
    def stream_queries(self) -> frozenset[str]:
        return STREAM_QUERIES if self.may_read_any_variable else STREAM_QUERIES & self.read_attributes

    @property
    def may_accumulate(self) -> bool:
        return bool(self.accumulated_variables or self.accumulated_attributes)

    @property
    def may_reach_site(self) -> bool:
        return self.may_reflect or not _SITE_FUNCTIONS.isdisjoint(self.read_variables | self.read_attributes)


UNKNOWN_WRITES = CodeSummary(writes=frozenset([Write(None, ANY_METHOD)]))
"""The summary of code that may mutate any object."""


class WriteSet:
    """The objects that the code found so far may mutate."""

    def __init__(self) -> None:
        self.operations: set[str] = set()
        """The methods that may be called on any object, and `=name` for each assigned variable."""
        self.object_ids: set[int] = set()
        """The objects that code mutates through a variable of their own."""
        self.version = 0
        """Incremented when new code adds an operation."""

    def add_summary(self, summary: CodeSummary) -> None:
        # A variable that is assigned may later refer to any object.
        unknown_receivers = {None, *summary.assigned_variables}
        operations = {write.method for write in summary.writes if write.variable in unknown_receivers}
        operations.update(f"={name}" for name in summary.assigned_variables | summary.augmented_variables)
        self.version += not operations <= self.operations
        self.operations |= operations

    def add_object(self, value: object, sets_attribute: bool) -> None:
        """Record a write to `value`. If it may share storage, as a view does, any container may change."""
        if sets_attribute and isinstance(value, ModuleType):  # Its variables have snapshots of their own.
            self.operations.add("__setattr__")
        if id(value) in self.object_ids:
            return
        self.object_ids.add(id(value))
        if isinstance(value, dict):  # `table[key] += 1` mutates an item that is an array or a list.
            self.object_ids.update(id(item) for item in value.values() if type(item) not in ATOMIC_TYPES)
        elif hasattr(type(value), "__setitem__") and not isinstance(value, (list, deque)):
            self.operations.add("__setitem__")

    def select_mutable_snapshots(self, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
        operations, object_ids = self.operations, self.object_ids
        return [
            snapshot
            for snapshot in snapshots
            if ANY_METHOD in operations
            or id(snapshot.target) in object_ids
            or snapshot.may_be_mutated(operations)
        ]
