"""Probes a long enumeration, to detect early that it is unbounded or will exceed `limits.paths`.

The product of the option counts along a random execution is an unbiased estimate of the number of executions
(Knuth, 1975), but it mostly misses the deep subtrees of a grammar. So a population of executions is resampled
at each depth in proportion to their option counts, as in sequential Monte Carlo, which keeps it unbiased.
"""

import random
import statistics
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise
from weakref import WeakKeyDictionary

import numpy as np

from ..diagnostics.errors import limits
from ..distributions.finite_measure import FiniteMeasure
from ..distributions.measure import Measure
from ..ir.graph import ConcretizationRequired
from .calls import ModelCall, ModelCode
from .choice_points import ChoicePoint, EnumerationMode
from .counters import ExecutionCounter
from .enumerator import Enumerator, OptionSelector, UnboundedRecursionError
from .execution import Execution
from .observers import Observer
from .results import ExecutionResult

_ESTIMATE_SCHEDULE = frozenset(2_000 * 4**exponent + 1 for exponent in range(20))
"""The execution counts of one call at which its total is estimated."""
_POPULATION_SIZE = 64
_EXECUTIONS_PER_PARTICLE = 250
_MAX_PROBES = 1_000
_ESTIMATE_MARGIN = 50
"""An estimate that differs from `limits.paths` by more than this factor needs no replicates."""
_MIN_PROBED_DEPTH = 32
_MAX_PERIOD = 8


class SizeEstimator(Observer):
    def __init__(self, call_stack: Sequence[Enumerator], counter: ExecutionCounter) -> None:
        self._call_stack, self._counter = call_stack, counter
        self._execution_counts: dict[ModelCall, int] = {}
        """The number of executions that each running call has finished."""
        self._probed_depths: WeakKeyDictionary[Enumerator, int] = WeakKeyDictionary()
        self._finished_counts: dict[ModelCode, set[int]] = defaultdict(set)
        """The execution counts of each model's finished calls in which few return values were equal."""

    def on_execution_start(self, enumerator: Enumerator) -> None:
        depth = len(enumerator.choice_points)
        if depth >= _MIN_PROBED_DEPTH and depth >= 2 * self._probed_depths.get(enumerator, 0):
            self._probed_depths[enumerator] = depth
            _check_termination(enumerator)

    def on_execution_end(self, result: ExecutionResult, enumerator: Enumerator) -> None:
        is_scheduled = enumerator.execution_count in _ESTIMATE_SCHEDULE
        if is_scheduled and enumerator.choice_points and not enumerator.policy.select_option:
            self._check_execution_count(enumerator)
        self._execution_counts[enumerator.call] = enumerator.execution_count

    def on_call_end(self, call: ModelCall, measure: Measure | None) -> None:
        count = self._execution_counts.pop(call, 0)
        if count > 2 and isinstance(measure, FiniteMeasure) and 2 * measure.support.size >= count:
            self._finished_counts[call.code].add(count)

    def _check_execution_count(self, enumerator: Enumerator) -> None:
        is_recursive = any(caller.code == enumerator.code for caller in self._call_stack[:-1])
        if not (is_recursive or enumerator.policy.max_depth):
            # A small population rules out most models at a fraction of the time that they have taken.
            population_size = min(enumerator.execution_count // _EXECUTIONS_PER_PARTICLE, _POPULATION_SIZE)
            if (
                _ESTIMATE_MARGIN * _estimate_size(enumerator, random.Random(3), population_size)
                < limits.paths
            ):
                return
        estimate = _estimate_size(enumerator, random.Random(0))
        if estimate <= _ESTIMATE_MARGIN * limits.paths:
            # One rare and very large subtree cannot inflate the median.
            replicates = [_estimate_size(enumerator, random.Random(seed)) for seed in (1, 2)]
            estimate = statistics.median([estimate, *replicates])
        for notify in enumerator.observers.on_size_estimate:
            notify(estimate, enumerator)
        if is_recursive:
            estimate = _extrapolate_to_caller(estimate, self._finished_counts[enumerator.code])
        self._counter.check_limit(estimate)


def _estimate_size(
    enumerator: Enumerator, generator: random.Random, population_size: int = _POPULATION_SIZE
) -> float:
    def extend_particle(prefix: Sequence[ChoicePoint]) -> list[ChoicePoint]:
        def select_option(point: ChoicePoint, execution: Execution) -> int:
            is_replayed = execution.depth < len(prefix)
            index = prefix[execution.depth].option_index if is_replayed else generator.getrandbits(62)
            return index % len(point.options)

        return enumerator.run_probe(replace(enumerator.policy, select_option=select_option))

    particles, probe_count = [extend_particle([]) for _ in range(population_size)], 0
    depth, node_count, leaf_count = 0, 1.0, 0.0
    while 0 < node_count < 1e200 and probe_count < _MAX_PROBES:
        counts = [len(points[depth].options) if depth < len(points) else 0 for points in particles]
        option_counts = np.array(counts)
        leaf_count += node_count * np.mean(option_counts == 0)
        node_count *= option_counts.mean()
        if node_count:
            offsets = (np.arange(len(particles)) + generator.random()) * option_counts.mean()
            parents = np.searchsorted(option_counts.cumsum(), offsets, side="right").tolist()
            # The first copy of a particle keeps its continuation, and each further copy draws its own.
            particles = [
                extend_particle(particles[parent][:depth]) if parent == previous else particles[parent]
                for previous, parent in pairwise([-1, *parents])
            ]
            probe_count += len(parents) - len(set(parents))
        depth += 1
    return float(leaf_count + node_count)


def _extrapolate_to_caller(estimate: float, finished_counts: Collection[int]) -> float:
    """Return the count for the next level of a recursion if that is far above the limit, or else `estimate`.

    A grammar whose formulae do not merge grows faster with each level, and its innermost levels finish first.
    """
    counts = [*sorted(finished_counts)[-2:], estimate]
    ratios = [later / earlier for earlier, later in pairwise(counts)]
    if len(ratios) < 2 or not 2 < ratios[0] < ratios[1]:
        return estimate
    extrapolated = estimate * ratios[1]
    return extrapolated if extrapolated > _ESTIMATE_MARGIN * limits.paths else estimate


def _check_termination(enumerator: Enumerator) -> None:
    """Raise `UnboundedRecursionError` if repeating the latest execution's pattern of choices never ends."""
    points = enumerator.choice_points
    if enumerator.policy.max_depth or sum(len(point.options) > 1 for point in points) <= len(points) // 8:
        return
    select_option = _find_periodic_continuation([point.option_index for point in points])
    if select_option is None:
        return
    # An error that only sequential values cause must not demote the sites of the enumeration.
    policy = replace(enumerator.policy, minimum_mode=EnumerationMode.NUMPY_SCALARS, allows_fallback=False)
    try:
        enumerator.run_probe(replace(policy, select_option=select_option))
    except UnboundedRecursionError:
        raise
    except ConcretizationRequired, Exception:
        enumerator.context.fallback.discard_requests()


def _find_periodic_continuation(option_indices: Sequence[int]) -> OptionSelector | None:
    prefix = option_indices[:-_MAX_PERIOD]
    tail = prefix[-2 * _MAX_PERIOD :]
    period = next((period for period in range(1, _MAX_PERIOD + 1) if tail[period:] == tail[:-period]), None)
    if period is None:
        return None
    cycle_start = len(prefix) - period

    def select_option(point: ChoicePoint, execution: Execution) -> int:
        index = min(execution.depth, cycle_start + (execution.depth - cycle_start) % period)
        return prefix[index] % len(point.options)

    return select_option
