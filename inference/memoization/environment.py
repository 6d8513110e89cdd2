"""The state that one outermost call can reach, from which every execution must start.

State that the code may mutate is restored after each execution. Other state is compared once, at the end. If
that state has changed, as inside a library function, the call is repeated with all state restored.
"""

import random
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

import numpy as np

from ..diagnostics.errors import ModelError
from ..distributions.callbacks import TypeTest, register_type_test_finder
from ..distributions.introspection import get_captured_values, get_instance_attributes
from .reachability import ObjectSearch, find_objects
from .snapshots import AttributeSnapshot, Snapshot
from .summaries import UNKNOWN_WRITES, CodeSummary
from .value_snapshots import ArrayGroupSnapshot, RandomStateSnapshot

_GLOBAL_GENERATORS = [get_captured_values(draw)[-1] for draw in (random.random, np.random.random)]
_NUMERIC_PACKAGES = frozenset(["gricean", "jax", "jaxlib", "numpy", "numpyro"])
_DETERMINISTIC_PACKAGES = (sys.stdlib_module_names - {"random"}) | _NUMERIC_PACKAGES
"""Packages that draw from a global generator only through the name `random`."""


class Environment:
    def __init__(self) -> None:
        self.search = ObjectSearch()
        self.writes = self.search.write_set.operations
        self.function_caches = self.search.function_caches
        self.snapshots: list[Snapshot] = []
        self.is_stale = False
        """Whether results depend on an assumption that proved false, and must be computed again."""
        self.volatile_cache_count = 0
        """The number of `function_caches` that have proved unsafe to keep between executions."""
        self._roots: list[object] = []
        self._mutable_snapshots: list[Snapshot] = []
        self._write_set_version: int | None = None

    @property
    def summary(self) -> CodeSummary:
        return self.search.summary

    @property
    def mutable_snapshots(self) -> list[Snapshot]:
        """The subset of `snapshots` that is restored after each execution."""
        if self._write_set_version != self.search.write_set.version:
            self._write_set_version = self.search.write_set.version
            self._mutable_snapshots = self.select_mutable_snapshots(self._split_mutable_groups())
        return self._mutable_snapshots

    def _split_mutable_groups(self) -> Iterator[Snapshot]:
        """Yield `snapshots`, with a group's members in place of the group if any of them may be mutated."""
        object_ids = self.search.write_set.object_ids
        for snapshot in self.snapshots:
            if type(snapshot) is ArrayGroupSnapshot and (
                self.select_mutable_snapshots([snapshot]) or not snapshot.target.keys().isdisjoint(object_ids)
            ):
                yield from snapshot.members
            else:
                yield snapshot

    @property
    def may_use_lapses(self) -> bool:
        """Whether the code may call `with_lapse`, whose result depends on values of probability 0."""
        return self.search.summary.may_read_attribute("with_lapse")

    def add_roots(self, roots: Sequence[object], transient_roots: Sequence[object] = ()) -> None:
        """Snapshot the state reachable from `roots`. For `transient_roots`, only summarize the code."""
        search = self.search
        if not transient_roots and all(id(root) in search.initial_objects for root in roots):
            return
        self._roots += roots
        self._write_set_version = None
        # Which attributes are followed depends on the code, which the search itself finds.
        while True:
            assumptions = self._get_assumptions()
            self.snapshots = search.find_initial_snapshots(self._roots, transient_roots)
            search.keeps_cached_properties = self._may_keep_cached_properties()
            has_skipped_reads = any(map(search.summary.may_read_attribute, search.skipped_attributes))
            if assumptions == self._get_assumptions() and not has_skipped_reads:
                return

    def _get_assumptions(self) -> Hashable:
        """Return the inputs that determine a search's result, other than the attributes that are read."""
        search, summary = self.search, self.summary
        accumulated_attributes = summary.accumulated_attributes
        attribute_rules = (
            (accumulated_attributes, summary.may_copy, summary.may_format) if accumulated_attributes else None
        )
        log_rules = summary.may_accumulate, attribute_rules, search.stream_queries
        return log_rules, len(search.user_packages), search.keeps_cached_properties

    def _may_keep_cached_properties(self) -> bool:
        """Whether each `cached_property` has one value in all executions: nothing is written or sampled."""
        search = self.search
        if not search.cached_properties or self.summary.assigned_variables:
            return False
        if any(write.variable is None for write in self.summary.writes):
            return False
        if any(
            id(snapshot.target) in search.write_set.object_ids for snapshot in self._split_mutable_groups()
        ):
            return False
        return not self.search_roots(search.cached_properties).summary.may_reach_site

    def find_snapshots(self, roots: Iterable[object]) -> list[Snapshot]:
        """Return snapshots of the state in `roots` that was created during the outermost call."""
        return self.search.find_snapshots(roots)

    def select_mutable_snapshots(self, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
        return self.search.write_set.select_mutable_snapshots(snapshots)

    def add_escaped_code(self, results: Sequence[object]) -> None:
        """Add the type tests of the functions and methods in the `results` of a `@tabulate` function."""
        summary = self.summary
        reads = CodeSummary(read_attributes=summary.read_attributes, may_reflect=summary.may_reflect)
        found = self.search_roots(results, reads).summary
        self.search.add_summary(CodeSummary(label_tests=found.label_tests, type_test=found.type_test))
        self.is_stale |= self.summary != summary

    def search_roots(self, roots: Sequence[object], reads: CodeSummary | None = None) -> Environment:
        """Return the code and the state that `roots` alone can reach, also through attributes in `reads`."""
        environment = Environment()
        environment.search.summary = reads or environment.summary
        environment.search.user_packages = self.search.user_packages
        environment.search.stream_queries = self.search.stream_queries
        while True:
            summary, environment.snapshots = environment.summary, environment.find_snapshots(roots)
            if summary == environment.summary:
                return environment

    def snapshot_global_generators(self) -> list[Snapshot]:
        """Return snapshots of Python's and NumPy's global generators, if the code or a library may draw."""
        names = self.summary.read_variables | self.summary.read_attributes
        libraries = self.search.library_packages - _DETERMINISTIC_PACKAGES
        may_draw = "random" in names or self.summary.may_reflect or bool(libraries)
        return [RandomStateSnapshot(generator) for generator in _GLOBAL_GENERATORS] if may_draw else []

    def invalidate_analysis(self) -> None:
        """Restore all snapshots after each later execution, because inspection did not detect a mutation."""
        self.search.add_summary(UNKNOWN_WRITES)

    def check_result(self, value: object, shared_snapshots: Sequence[Snapshot]) -> None:
        """Raise a `ModelError` if `value` holds a mutated object that `shared_snapshots` will restore."""
        objects = find_objects([value])
        if not objects:
            return
        returned_ids = {id(snapshot.target) for snapshot in ObjectSearch().find_snapshots(objects)}
        for snapshot in [snapshot for snapshot in shared_snapshots if id(snapshot.target) in returned_ids]:
            if not snapshot.is_unchanged() or self._has_log(snapshot):
                raise ModelError(
                    f"The model changed a {type(snapshot.target).__name__} that all its executions share, "
                    "and returned it. Return a copy, as from copy.deepcopy(), or make the class a dataclass."
                )

    def _has_log(self, snapshot: Snapshot) -> bool:
        if type(snapshot) is not AttributeSnapshot:
            return False
        names = get_instance_attributes(snapshot.target).keys() & snapshot.excluded_names
        return any(use.name in names for use in self.summary.accumulated_attributes)


@register_type_test_finder
def _find_type_test(function: Callable[..., object]) -> TypeTest | None:
    return Environment().search_roots([function]).summary.type_test
