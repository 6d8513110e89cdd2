"""Keeps the state outside a model equal for all its executions."""

import threading
from collections.abc import Callable, Sequence, Sized
from contextlib import AbstractContextManager
from typing import NamedTuple

from ..distributions.measure import Measure
from ..memoization.cache_keys import CacheKeyBuilder
from ..memoization.environment import Environment
from ..memoization.function_caches import FunctionCache
from ..memoization.snapshots import Snapshot, restore_snapshots, use_snapshots

_MAX_GENERATOR_ATTEMPTS = 4


class SavedState(NamedTuple):
    initial: list[Snapshot]
    """The environment at the start of the outermost call."""
    current: list[Snapshot]
    """The snapshots of the mutable state at the time of saving."""


class StateTracker:
    """The environment that an outermost call can reach, with the user's cached functions in it."""

    def __init__(self, call_stack: Sized, clear_results: Callable[[], None]) -> None:
        self._call_stack, self._clear_results = call_stack, clear_results
        self.environment = Environment()
        self.key_builder = CacheKeyBuilder(self.environment)
        self.function_caches: dict[int, FunctionCache] = {}

    def add_roots(self, roots: Sequence[object], transient_roots: Sequence[object]) -> None:
        """Snapshot all that `roots` can reach. Reset the tracker if the state has changed."""
        if not all(snapshot.is_unchanged() for snapshot in self.environment.snapshots):
            self.environment, self.function_caches = Environment(), {}
            self._clear_results()
        self.environment.add_roots(roots, transient_roots)
        self.key_builder = CacheKeyBuilder(self.environment)

    def capture_state(self, extra_snapshots: Sequence[Snapshot]) -> SavedState:
        current_snapshots = [snapshot.refresh_state() for snapshot in self.environment.mutable_snapshots]
        return SavedState(self.environment.snapshots, [*current_snapshots, *extra_snapshots])

    def use_saved_state(self, state: SavedState) -> AbstractContextManager[None]:
        """Return a context manager that restores `state` temporarily."""
        is_same_query = bool(self._call_stack) and self.environment.snapshots is state.initial
        return use_snapshots(state.current if is_same_query else state.initial + state.current)

    def compute_until_consistent(self, compute: Callable[[], Measure]) -> Measure:
        """Call `compute`, and call it again if the model mutated state that its code did not reveal."""
        environment, measure = self.environment, self._compute_without_random_draws(compute)
        if restore_snapshots(environment.snapshots):
            environment.invalidate_analysis()
            environment.is_stale = True
        while environment.is_stale:
            environment.is_stale = False
            self._clear_results()
            measure = compute()
        return measure

    def _compute_without_random_draws(self, compute: Callable[[], Measure]) -> Measure:
        """Call `compute`, and raise if the model draws from a global random generator."""
        attempt_count = 0
        while True:
            attempt_count += 1
            generators, measure = self.environment.snapshot_global_generators(), compute()
            changed_generators = [generator for generator in generators if not generator.is_unchanged()]
            if not changed_generators:
                return measure
            # Another thread may have drawn. The model itself would draw in every attempt.
            if attempt_count == _MAX_GENERATOR_ATTEMPTS or threading.active_count() == 1:
                changed_generators[0].restore_state()  # A generator cannot be restored, so this raises.
            self._clear_results()

    def update_function_caches(self, changed_snapshots: Sequence[Snapshot], is_nested_call: bool) -> None:
        """Discard the entries of cached functions that depend on changed state, or that may be mutated."""
        for key, function in list(self.environment.function_caches.items()):
            if key not in self.function_caches:
                self.function_caches[key] = FunctionCache(function, self.environment)
            cache = self.function_caches[key]
            cache.discard_unsafe_entries(changed_snapshots, len(self._call_stack), is_nested_call)
