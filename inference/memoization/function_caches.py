"""User functions under `functools.cache`, whose entries must not carry state between executions."""

import gc
from collections.abc import Hashable, Sequence
from itertools import islice, pairwise

from ..diagnostics.errors import ModelError
from ..distributions.equality import compute_structural_key
from ..distributions.values import ATOMIC_TYPES
from .environment import Environment
from .reachability import CachedFunction
from .snapshots import Snapshot

type _Entry = tuple[object, object]
"""A key and its cached result."""


class FunctionCache:
    """One cached function that several executions can reach."""

    def __init__(self, function: CachedFunction, environment: Environment) -> None:
        self.function, self._environment = function, environment
        reachable_state = environment.search_roots([function])
        self.may_reach_site = reachable_state.summary.may_reach_site
        self._dependency_ids = {id(snapshot.target) for snapshot in reachable_state.snapshots}
        self._is_volatile = False
        """Whether `function` reads state that executions change."""
        self._volatile_cache_count = 0
        self._inspected_miss_count = 0
        self._unfinished_count_at_clear = 0
        self._discarded_results: dict[object, set[Hashable]] = {}
        """By key, the structural keys that a mutable result had when it was discarded."""
        self._discard_depths: dict[object, int] = {}
        """The keys that running executions have discarded, with the minimum depth of those executions."""
        self._recomputed_keys: set[object] = set()

    def clear_entries(self) -> None:
        self._unfinished_count_at_clear, self._inspected_miss_count = self.count_unfinished_calls(), 0
        self.function.cache_clear()

    def discard_unsafe_entries(
        self, changed_state: Sequence[Snapshot], depth: int, is_nested_call: bool
    ) -> None:
        """Clear the cache if it reads `changed_state`, or has entries that may mutate.

        The execution at `depth` either makes a nested call, or has ended.
        """
        reads_changed_state = any(id(snapshot.target) in self._dependency_ids for snapshot in changed_state)
        if not self._is_volatile and reads_changed_state:
            # The cached function may already have returned a result from another execution.
            self._is_volatile = self._environment.is_stale = True
            self._environment.volatile_cache_count += 1
        # Such a result may have propagated to the entries of any other cache.
        if self._is_volatile or self._volatile_cache_count != self._environment.volatile_cache_count:
            self._volatile_cache_count = self._environment.volatile_cache_count
            return self.clear_entries()
        mutable_entries = self._select_mutable_entries(self._collect_new_entries())
        if mutable_entries:
            self.clear_entries()
        self._check_mutations(mutable_entries, depth, is_nested_call)

    def _collect_new_entries(self) -> list[_Entry]:
        """Return the entries that were added since the last call."""
        info = self.function.cache_info()
        new_count, self._inspected_miss_count = info.misses - self._inspected_miss_count, info.misses
        if new_count <= 0:
            return []
        referents = gc.get_referents(self.function)
        tables = [table for table in referents if type(table) is dict and table is not vars(self.function)]
        entries = [*islice(reversed(tables[-1].items()), new_count)] if tables else []
        if info.maxsize is not None:
            # A bounded cache keeps each result in a linked list, which yields it right after its key.
            results = {id(key): result for key, result in pairwise(referents)}
            entries = [(key, results[id(key)]) for key, _ in entries]
        return entries

    def _select_mutable_entries(self, entries: Sequence[_Entry]) -> list[_Entry]:
        """Return the `entries` that are not constant, if the code may mutate a part of any entry."""
        entries = [entry for entry in entries if not _is_constant(entry)]
        if not entries:
            return []
        snapshots = self._environment.search_roots(entries).snapshots
        is_restorable = all(snapshot.is_restorable for snapshot in snapshots)
        return [] if is_restorable and not self._environment.select_mutable_snapshots(snapshots) else entries

    def _check_mutations(self, entries: Sequence[_Entry], depth: int, is_nested_call: bool) -> None:
        """Raise a `ModelError` if a mutated result is discarded and computed again within one execution."""
        for key, result in [entry for entry in entries if _is_constant(entry[0])]:
            self._discarded_results.setdefault(key, set()).add(compute_structural_key(result))
            if key in self._discard_depths:
                self._recomputed_keys.add(key)
            if key in self._recomputed_keys and len(self._discarded_results[key]) > 1:
                raise ModelError(
                    f"The model changed the result of {self.function.__wrapped__.__name__}(), which is "
                    "cached, and then called another model. Change a copy, and pass it as an argument."
                )
            self._discard_depths.setdefault(key, depth)
        if not is_nested_call:
            discards = self._discard_depths.items()
            self._discard_depths = {key: outer_depth for key, outer_depth in discards if outer_depth < depth}

    def count_unfinished_calls(self) -> int:
        """Return the number of calls that have added no entry, which decreases only when one ends."""
        info = self.function.cache_info()
        return self._unfinished_count_at_clear + info.misses - info.currsize


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in ATOMIC_TYPES


class HiddenSiteCheck:
    """Raises a `ModelError` for a site inside a cached function, which later executions would skip.

    A call contains a site if it began before the site and adds its entry afterwards.
    """

    def __init__(self, caches: Sequence[FunctionCache]) -> None:
        self._caches = [cache for cache in caches if cache.may_reach_site]
        self._site_name = ""
        self._unfinished_counts: list[int] = []

    def start_execution(self) -> None:
        self._unfinished_counts = []

    def observe_site(self, site_name: str) -> None:
        """Check for a hidden site. Call at each site, and with an empty `site_name` after the execution."""
        for cache, earlier_count in zip(self._caches, self._unfinished_counts, strict=False):
            if cache.count_unfinished_calls() < earlier_count:
                cache.clear_entries()
                raise ModelError(
                    f"Site {self._site_name!r} is inside {cache.function.__wrapped__.__name__}(), whose "
                    "cache would hide it from every later execution. Remove the cache, or create it inside "
                    "the model, where each execution gets a new one."
                )
        for cache in self._caches:
            info = cache.function.cache_info()
            if info.currsize == info.maxsize:
                cache.clear_entries()  # In a full cache, a new entry would not change the size.
        self._site_name = site_name
        self._unfinished_counts = [cache.count_unfinished_calls() for cache in self._caches]
