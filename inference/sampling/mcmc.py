"""Metropolis-Hastings over executions (Wingate, Stuhlmüller and Goodman, 2011), in independent chains.

A state holds the option index of each finite site, and the standard normal noise of each other site. A step
changes one site, reuses the others by name, and draws any new ones from their priors. Correlated continuous
sites also move together, by the difference of two states from the warm-up (ter Braak and Vrugt, 2008). The
candidates of all chains run as one group of particles.
"""

import math
import random
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice, starmap
from typing import NamedTuple, cast

import numpy as np
from scipy.special import ndtri

from ..diagnostics.errors import ModelError
from ..distributions.equality import compute_equality_key
from ..distributions.values import iterate_leaves
from ..ir.node import Node
from ..ir.ops import Shape
from ..sum_product.log_weights import LOG_ZERO
from .draws import REPLICATE_COUNT, Draws, SampleSet, WeightedOutcome
from .importance import sample_by_importance
from .particles import OptionTable, compute_uniform_rows, compute_uniforms
from .runner import Outcome, ParticleRunner

type _Address = tuple[str, int | Shape]
"""A site's name, and its option count or noise shape. A value is reused only if both are equal."""

_MAX_GIBBS_OPTIONS = 8
_REGENERATION_RATE = 0.1
"""The fraction of steps that draw a site and all later ones anew, which connects all states."""
_MAX_JOINT_RATE = 0.5
"""The fraction of steps that move all continuous sites together, in a model that has no other sites."""
_JOINT_MOVE = "<joint move>"
_TARGET_ACCEPTANCE = 0.35
_INITIAL_BATCH_SIZE = 128
_MIN_EFFECTIVE_SIZE = 100
_MIN_MONITORED_PROB = 0.05
"""A chain that stays at one value gives it more than this. Rarer values have too few visits to compare."""


class _SiteValue(NamedTuple):
    value: int | float | np.ndarray
    log_probs: Sequence[float] | np.ndarray = ()
    """The prior of each option of a finite site."""


class _State:
    """A candidate, which its execution completes."""

    outcome: Outcome

    def __init__(self, reused_sites: Mapping[_Address, _SiteValue], key: int) -> None:
        self.reused_sites, self._key, self.log_weight = reused_sites, key, LOG_ZERO
        self.clear_sites()

    def clear_sites(self) -> None:
        self.sites: dict[_Address, _SiteValue] = {}
        self.is_possible, self._counter = True, 0

    def select_option(self, name: str, table: OptionTable) -> int:
        address, self._counter = (name, len(table.log_probs)), self._counter + 1
        reused_site = self.reused_sites.get(address)
        index = cast(int, reused_site.value) if reused_site else None
        if index is None or table.log_probs[index] == LOG_ZERO:
            # The model need not support an impossible option, so a vectorized execution takes another.
            self.is_possible &= index is None
            index = bisect_right(table.cumulative_probs, compute_uniforms(self._key, self._counter))
        self.sites[address] = _SiteValue(index, table.log_probs)
        return index

    def draw_noise(self, name: str, shape: Shape) -> float | np.ndarray:
        counter, self._counter = self._counter + 1, self._counter + math.prod(shape)
        site = self.reused_sites.get((name, shape)) or _SiteValue(
            ndtri(compute_uniform_rows(self._key, counter, shape))
        )
        self.sites[name, shape] = site
        return site.value

    def compute_log_score(self, addresses: Mapping[_Address, _SiteValue]) -> float:
        """Return the log weight, with the priors of the finite sites among `addresses`."""
        finite_sites = [
            site for address, site in self.sites.items() if len(site.log_probs) and address in addresses
        ]
        return self.log_weight + sum(site.log_probs[cast(int, site.value)] for site in finite_sites)


class _Candidates:
    """The `Particle` of a group of states, and after `vectorize` their `ParticleBatch`."""

    def __init__(
        self, states: Sequence[_State], group: np.ndarray, indices: np.ndarray | None = None
    ) -> None:
        self._all_states, self._group, self._is_batch = states, group, indices is not None
        self.indices = group[:1] if indices is None else indices
        self.states = [states[index] for index in self.indices.tolist()]
        self._history: list[tuple[str, OptionTable, int] | None] = []
        if indices is None:
            self.states[0].clear_sites()

    def select_option(self, name: str, table: OptionTable) -> int | np.ndarray:
        if not self._is_batch:
            index = self.states[0].select_option(name, table)
            self._history.append((name, table, index))
            return index
        tables = [table] * len(self.states)
        if np.ndim(table.min_prob):
            tables = starmap(OptionTable, zip(*cast("tuple[np.ndarray, ...]", table), strict=True))
        return np.array(
            [state.select_option(name, row) for state, row in zip(self.states, tables, strict=True)]
        )

    def draw_noise(self, name: str, shape: Shape) -> float | np.ndarray:
        noises = [state.draw_noise(name, shape) for state in self.states]
        self._history.append(None)
        return np.array(noises) if self._is_batch else noises[0]

    def vectorize(self, max_count: int, is_finite_site: bool) -> _Candidates:
        def replay_history(state: _State) -> bool:
            state.clear_sites()
            return all(step and state.select_option(*step[:2]) == step[2] for step in self._history)

        others = [
            index for index in self._group[1:max_count].tolist() if replay_history(self._all_states[index])
        ]
        return _Candidates(self._all_states, self._group, np.array([self._group[0], *others]))

    def get_remaining_indices(self) -> np.ndarray:
        return np.setdiff1d(self._group, self.indices) if self._is_batch else self._group[1:]


def _run_candidates(runner: ParticleRunner, states: Sequence[_State]) -> None:
    for particles, outcome in runner.run_particles(np.arange(len(states)), partial(_Candidates, states)):
        if outcome.traced_log_weight is not None or Node in map(type, outcome.columns.values()):
            raise ModelError(
                'method="mcmc" needs concrete weights and values, so the model cannot depend on a number '
                'that is traced by jit, grad or fit, or integrated by a caller. Use method="importance".'
            )
        for row, state in enumerate(cast(_Candidates, particles).states):
            log_weight = outcome.log_weight
            log_weight = log_weight.item(row) if isinstance(log_weight, np.ndarray) else log_weight
            state.log_weight = log_weight if state.is_possible else LOG_ZERO
            columns = {path: column[row : row + 1] for path, column in outcome.columns.items()}
            state.outcome = Outcome(outcome.template, columns, state.log_weight)


class _Adaptation:
    """The parameters of the proposals. All chains share them, and they are constant after the warm-up."""

    def __init__(self) -> None:
        self.log_scales: dict[str, float] = defaultdict(float)
        self.site_counts: set[int] = set()
        self.joint_rate = 0.0
        self._noise_history: list[dict[_Address, _SiteValue]] = []

    def record_states(self, states: Sequence[_State]) -> None:
        noises = [
            {address: site for address, site in state.sites.items() if not len(site.log_probs)}
            for state in states
        ]
        self._noise_history += noises
        self.site_counts |= {len(state.sites) for state in states}
        joint_count = sum(len(sites) for sites in noises if len(sites) > 1)
        self.joint_rate = _MAX_JOINT_RATE * joint_count / max(sum(len(state.sites) for state in states), 1)

    def sample_difference(self, generator: random.Random) -> dict[_Address, float | np.ndarray]:
        """Return the difference in noise between two states from the later half of the history."""
        history = self._noise_history
        first, second = (history[generator.randrange(len(history) // 2, len(history))] for _ in range(2))
        return {
            address: site.value - second[address].value
            for address, site in first.items()
            if address in second
        }


class _Transition:
    """One transition of one chain: a joint move, or a change at `position`, or else at a random site."""

    def __init__(
        self, state: _State, position: int | None, generator: random.Random, adaptation: _Adaptation
    ) -> None:
        self._is_random_scan = position is None
        self._state, self._generator, self._log_scales = state, generator, adaptation.log_scales
        self._is_gibbs, self._adapted_name, self._log_prior_ratio = False, None, 0.0
        position = generator.randrange(len(state.sites) or 1) if position is None else position
        if adaptation.joint_rate and generator.random() < adaptation.joint_rate:
            proposals = self._propose_joint_move(adaptation.sample_difference(generator))
        else:
            proposals = self._propose_sites(position) if position < len(state.sites) else []
        self.candidates = [_State(sites, generator.getrandbits(64)) for sites in proposals]

    def _propose_joint_move(
        self, difference: Mapping[_Address, float | np.ndarray]
    ) -> list[dict[_Address, _SiteValue]]:
        sites, self._adapted_name = dict(self._state.sites), _JOINT_MOVE
        addresses = [address for address in sites if address in difference]
        scale = math.exp(self._log_scales[_JOINT_MOVE] + 0.5 * self._generator.gauss())
        for address in addresses:
            noise = sites[address].value
            new_noise = noise + scale / math.sqrt(len(addresses)) * difference[address]
            self._log_prior_ratio += float(np.sum(noise**2 - new_noise**2)) / 2
            sites[address] = _SiteValue(new_noise)
        return [sites] if addresses else []

    def _propose_sites(self, position: int) -> list[dict[_Address, _SiteValue]]:
        """Return the sites that each candidate reuses."""
        sites, generator = self._state.sites, self._generator
        if generator.random() < _REGENERATION_RATE:
            return [dict(islice(sites.items(), position))]
        address, (value, log_probs) = next(islice(sites.items(), position, None))
        if not len(log_probs):
            self._adapted_name = address[0]
            return [sites | {address: _SiteValue(self._propose_noise(value, self._log_scales[address[0]]))}]
        options = np.flatnonzero(np.asarray(log_probs) > LOG_ZERO).tolist()
        if len(options) <= _MAX_GIBBS_OPTIONS:
            self._is_gibbs = True
            return [sites | {address: _SiteValue(option)} for option in options if option != value]
        if generator.random() < 0.5:
            return [{other: site for other, site in sites.items() if other != address}]
        offset = generator.choice([-1, 1]) * int(len(options) ** generator.random())
        return [
            sites | {address: _SiteValue(options[(options.index(cast(int, value)) + offset) % len(options)])}
        ]

    def _propose_noise(self, noise: float | np.ndarray, log_scale: float) -> float | np.ndarray:
        generator = self._generator
        scale = min(math.exp(log_scale + 0.5 * generator.gauss()), 1.0)
        if np.ndim(noise):
            # A Crank-Nicolson step preserves the prior, and so it need not shrink as the array grows.
            step = np.random.default_rng(generator.getrandbits(64)).normal(size=np.shape(noise))
            return math.sqrt(1 - scale**2) * noise + scale * step
        if scale == 1:
            return generator.gauss()  # The prior rejects most random-walk steps of its own width.
        new_noise = noise + scale * generator.gauss()
        self._log_prior_ratio = float(noise**2 - new_noise**2) / 2
        return new_noise

    def select_state(self, adapts: bool) -> _State:
        """Return the chain's next state, after the candidates have run."""
        state, generator = self._state, self._generator
        if not self.candidates:
            return state
        candidate = generator.choice(self.candidates)
        if self._is_gibbs and (
            candidate.log_weight == LOG_ZERO or candidate.sites.keys() == state.sites.keys()
        ):
            # The states that have the same sites all reach this exact conditional with equal probability.
            states = [
                other for other in (state, *self.candidates) if other.sites.keys() == state.sites.keys()
            ]
            log_scores = [
                other.compute_log_score(state.sites) if other.log_weight > LOG_ZERO else LOG_ZERO
                for other in states
            ]
            return generator.choices(states, [math.exp(score - max(log_scores)) for score in log_scores])[0]
        reused_sites = {
            address: site for address, site in candidate.reused_sites.items() if address in candidate.sites
        }
        log_ratio = LOG_ZERO
        # A joint move that adds or removes a site cannot be undone by the opposite difference.
        is_reversible = self._adapted_name != _JOINT_MOVE or candidate.sites.keys() == state.sites.keys()
        if candidate.log_weight > LOG_ZERO and is_reversible:
            log_ratio = candidate.compute_log_score(reused_sites) - state.compute_log_score(reused_sites)
            log_ratio += self._log_prior_ratio + self._is_random_scan * math.log(
                len(state.sites) / len(candidate.sites)
            )
        acceptance = math.exp(min(log_ratio, 0.0))
        if adapts and self._adapted_name:
            log_scale = self._log_scales[self._adapted_name] + 0.2 * (acceptance - _TARGET_ACCEPTANCE)
            self._log_scales[self._adapted_name] = min(log_scale, 1.5)
        return candidate if generator.random() < acceptance else state


def sample_by_mcmc(runner: ParticleRunner, sample_count: int, seed: int) -> SampleSet:
    generator, states, attempt_count = random.Random(seed), [], 0
    while len(states) < REPLICATE_COUNT:
        candidates = [_State({}, generator.getrandbits(64)) for _ in range(_INITIAL_BATCH_SIZE)]
        _run_candidates(runner, candidates)
        if not attempt_count and not any(state.log_weight for state in candidates):
            return sample_by_importance(runner, sample_count, seed)  # The prior needs no chain.
        states += [state for state in candidates if state.log_weight > LOG_ZERO]
        attempt_count += len(candidates)
        if attempt_count > max(4 * sample_count, 10_000):
            raise ModelError(
                f"Only {len(states)} of {attempt_count:,} draws from the prior satisfy the conditions, but "
                f"each of the {REPLICATE_COUNT} chains must start at one. Increase samples, or replace a "
                "hard condition by a factor that gives partial credit."
            )
    states, adaptation = states[:REPLICATE_COUNT], _Adaptation()
    half_length = math.ceil(sample_count / (2 * REPLICATE_COUNT))
    visits: list[tuple[_State, int]] = []
    for step_index in range(-2 * half_length, 2 * half_length):  # The negative steps are the warm-up.
        if step_index < 0:
            adaptation.record_states(states)
        site_counts = adaptation.site_counts
        # A systematic scan mixes twice as fast, but would waste steps if the number of sites varied.
        position = step_index % max(*site_counts, 1) if len(site_counts) == 1 else None
        steps = [_Transition(state, position, generator, adaptation) for state in states]
        candidates = [candidate for step in steps for candidate in step.candidates]
        if candidates:
            _run_candidates(runner, candidates)
        states = [step.select_state(adapts=step_index < 0) for step in steps]
        if step_index >= 0:
            first_index = REPLICATE_COUNT * (step_index // half_length)
            visits += [(state, index) for index, state in enumerate(states, first_index)]
        if not runner.context.call_stack:
            runner.context.progress.call_fraction = 0.5 + step_index / (4 * half_length)
    return _summarize_visits(visits, runner)


def _summarize_visits(visits: Sequence[tuple[_State, int]], runner: ParticleRunner) -> SampleSet:
    """Merge the repeated states in each half of a chain, and compare those halves."""
    items = [
        WeightedOutcome(state.outcome, math.log(count / len(visits)), count, index)
        for (state, index), count in Counter(visits).items()
    ]
    counts, half_indices = np.array([item[2:] for item in items]).T
    statistics: dict[Hashable, dict[int, float]] = defaultdict(dict)
    for row, item in enumerate(items):
        for key, number in _iterate_statistics(item.outcome):
            statistics[key][row] = number
    size = float(len(visits))
    for numbers_by_row in statistics.values():
        if counts[[*numbers_by_row]].sum() >= _MIN_MONITORED_PROB * len(visits):
            numbers = np.zeros(len(items))
            numbers[[*numbers_by_row]] = [*numbers_by_row.values()]
            size = min(size, _estimate_effective_size(numbers, counts, half_indices))
    # The factor of 2 allows for the error of `size`.
    suggested_count = 1000 * math.ceil(2 * len(visits) * _MIN_EFFECTIVE_SIZE / max(size, 1) / 1000)
    message = (
        f"The {REPLICATE_COUNT} chains disagree or are too short: their {len(visits):,} samples are worth "
        f"only {size:.0f} independent draws, and {_MIN_EFFECTIVE_SIZE} are needed. Try "
        f'samples={suggested_count:_} or more, or method="importance". If that does not help, soften the '
        "conditions and observations, so that one site can change at a time."
    )
    draws = Draws.from_outcomes(items, runner.has_continuous_draws or runner.has_vectorized)
    return SampleSet(draws, size, runner.has_continuous_draws, False, size >= _MIN_EFFECTIVE_SIZE, message)


def _iterate_statistics(outcome: Outcome) -> Iterator[tuple[Hashable, float]]:
    """Yield the log weight, each number in the value, and an indicator for each of its leaves."""
    yield None, float(outcome.log_weight)
    for path, leaf in iterate_leaves(outcome.template):
        leaf = outcome.columns.get(path, leaf)
        for index, cell in enumerate(leaf.ravel().tolist() if isinstance(leaf, np.ndarray) else [leaf]):
            yield (path, index, compute_equality_key(cell)), 1.0
            if isinstance(cell, (int, float)):
                yield (path, index), cell


def _estimate_effective_size(numbers: np.ndarray, counts: np.ndarray, half_indices: np.ndarray) -> float:
    """Return the variance of `numbers` over that of their mean, which the half chains estimate."""
    if np.allclose(numbers, numbers[0], 1e-9, 0):
        return math.inf
    deviations = numbers - np.average(numbers, weights=counts)
    means = np.bincount(half_indices, deviations * counts) / np.bincount(half_indices, counts)
    return float(len(means) * np.average(deviations**2, weights=counts) / means.var(ddof=1))
