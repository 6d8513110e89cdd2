"""Importance sampling that enumerates the probable executions exactly.

The interval from 0 to `samples` is divided among the options of each site in proportion to their priors, as
in arithmetic coding. A particle is a position in it, and takes the options whose intervals contain it. An
execution whose interval has a length (`mass`) of at least 1 counts once, with its exact weight. Once the
mass is below 1, or at a continuous site, each particle continues with independent draws. The positions come
from independent stratified replicates. Sentinel particles fill their gaps, to find every exact execution.
"""

import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import partial
from typing import cast

import numpy as np
from scipy.special import ndtri

from ..diagnostics.errors import ModelError
from ..enumeration.execution import ExecutionRejected
from ..ir.node import Node
from ..ir.ops import Shape
from ..sum_product.log_weights import LOG_ZERO, to_node
from ..sum_product.reductions import sum_last_dimension
from .draws import NO_REPLICATE, REPLICATE_COUNT, Draws, SampleSet, WeightedOutcome
from .particles import OptionTable, compute_uniform_rows, compute_uniforms
from .runner import ParticleRunner

_MIN_EXACT_MASS = 1 - 1e-9
_MIN_EFFECTIVE_SIZE = 20
_MIN_UNIFORM, _MAX_UNIFORM = 2.0**-53, 1 - 2.0**-53
_ERROR_HINT = 'Increase samples, soften the conditions, or use method="mcmc".'


class Population:
    """The particles of one call, in the order of their positions."""

    def __init__(self, sample_count: int, seed: int) -> None:
        generator, self.sample_count = np.random.default_rng(seed), sample_count
        replicates = np.arange(sample_count) % REPLICATE_COUNT
        starts = np.arange(sample_count) - replicates
        points = starts + generator.random(sample_count) * np.minimum(sample_count - starts, REPLICATE_COUNT)
        order = np.argsort(points, kind="stable")
        edges = np.r_[0, points[order], sample_count]
        # Each gap is divided into equal parts that are shorter than `_MIN_EXACT_MASS`.
        part_counts = (np.diff(edges) / _MIN_EXACT_MASS).astype(int) + 1
        edge_indices = np.r_[0, part_counts.cumsum()]
        self.positions = np.interp(np.arange(1, edge_indices[-1]), edge_indices, edges)
        self.replicates = np.full(len(self.positions), NO_REPLICATE)
        """`NO_REPLICATE` marks a sentinel."""
        self.replicates[edge_indices[1:-1] - 1] = replicates[order]
        self.keys = generator.integers(0, 2**64, len(self.positions), np.uint64)
        self.is_exhaustive = True
        self.sampled_interval = 0.0, 0.0
        """The latest interval that was found to have no exact execution, and so to need no sentinel."""

    def iterate_outcomes(self, runner: ParticleRunner) -> Iterator[WeightedOutcome]:
        """Yield each execution, with the particles' share of the prior in its `log_weight`."""
        progress, is_outermost = runner.context.progress, not runner.context.call_stack
        for particles, outcome in runner.run_particles(np.arange(len(self.keys)), partial(_Particle, self)):
            particles = cast("_Particle | _ParticleBatch", particles)
            counts, replicates = particles.compute_counts()
            log_weight = outcome.log_weight + np.log(counts / self.sample_count)
            yield WeightedOutcome(outcome, log_weight, counts, replicates)
            if is_outermost:
                progress.call_fraction = particles.position / self.sample_count


class _Particle:
    def __init__(self, population: Population, group: np.ndarray) -> None:
        self.population, self.group, self.index = population, group, group.item(0)
        self.position, self.key = population.positions.item(self.index), population.keys.item(self.index)
        self.replicate = population.replicates.item(self.index)
        self.start, self.mass, self.counter = 0.0, float(population.sample_count), 0

    def _get_offset(self) -> float:
        return min(max((self.position - self.start) / self.mass, _MIN_UNIFORM), _MAX_UNIFORM)

    def _start_sampling(self) -> None:
        self.population.sampled_interval, self.mass = (self.start, self.start + self.mass), 0.0
        if self.replicate == NO_REPLICATE:
            raise ExecutionRejected

    def select_option(self, name: str, table: OptionTable) -> int:
        self.counter += 1
        if self.mass < _MIN_EXACT_MASS:
            return bisect_right(table.cumulative_probs, compute_uniforms(self.key, self.counter))
        index = bisect_right(table.cumulative_probs, self._get_offset())
        if self.mass * table.min_prob < _MIN_EXACT_MASS:
            self.population.is_exhaustive = False
        mass = self.mass * math.exp(table.log_probs[index])
        if mass >= _MIN_EXACT_MASS or self.mass * table.max_prob >= _MIN_EXACT_MASS:
            self.start += self.mass * table.cumulative_probs[index - 1] if index else 0.0
            self.mass = mass
        if mass < _MIN_EXACT_MASS:
            self._start_sampling()
        return index

    def draw_noise(self, name: str, shape: Shape) -> float | np.ndarray:
        counter, self.counter = self.counter + 1, self.counter + math.prod(shape)
        uniforms = (
            compute_uniform_rows(self.key, counter, shape)
            if shape
            else np.array(compute_uniforms(self.key, counter))
        )
        if self.mass >= _MIN_EXACT_MASS:
            uniforms.flat[:1], self.population.is_exhaustive = self._get_offset(), False
            self._start_sampling()
        return ndtri(uniforms)

    def count_equivalent_particles(self) -> int:
        """Return the number of the group's particles that are bound to make the same choices so far."""
        if self.mass < _MIN_EXACT_MASS:
            return 1
        return max(
            int(self.group.searchsorted(self.population.positions.searchsorted(self.start + self.mass))), 1
        )

    def get_remaining_indices(self) -> np.ndarray:
        population, group, count = self.population, self.group, self.count_equivalent_particles()
        start, stop = population.sampled_interval
        while count < len(group) and population.replicates[group[count]] == NO_REPLICATE:
            if not start < population.positions[group[count]] < stop:
                break
            count += 1
        return group[count:]

    def vectorize(self, max_count: int, is_finite_site: bool) -> _ParticleBatch:
        indices = self.group[: min(self.count_equivalent_particles(), max_count)]
        is_needed = is_finite_site | (self.population.replicates[indices] != NO_REPLICATE)
        return _ParticleBatch(self, indices[is_needed], self.group[len(indices) :])

    def compute_counts(self) -> tuple[float, int]:
        """Return the number of samples that the execution represents, and its replicate."""
        if self.mass < _MIN_EXACT_MASS:
            return float(self.replicate != NO_REPLICATE), self.replicate
        is_first = not self.index or self.population.positions.item(self.index - 1) < self.start
        return self.mass * is_first, NO_REPLICATE


class _ParticleBatch:
    """The vectorized equivalent of `_Particle`."""

    def __init__(self, first: _Particle, indices: np.ndarray, remaining_indices: np.ndarray) -> None:
        self.population, self.indices, self._remaining_indices = first.population, indices, remaining_indices
        self.positions, self.keys = self.population.positions[indices], self.population.keys[indices]
        self.starts, self.masses = np.full(len(indices), first.start), np.full(len(indices), first.mass)
        self.counter, self.position = first.counter, first.position

    def _draw_uniforms(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        """Return the next uniform numbers, and the rows whose intervals are still exact."""
        counter, self.counter = self.counter + 1, self.counter + math.prod(shape)
        uniforms, rows = (
            compute_uniform_rows(self.keys, counter, shape),
            np.flatnonzero(self.masses >= _MIN_EXACT_MASS),
        )
        offsets = (self.positions[rows] - self.starts[rows]) / self.masses[rows]
        uniforms.reshape(len(uniforms), -1)[rows, :1] = offsets.clip(_MIN_UNIFORM, _MAX_UNIFORM)[:, None]
        return uniforms, rows

    def select_option(self, name: str, table: OptionTable) -> np.ndarray:
        (uniforms, rows), cumulative_probs = self._draw_uniforms(()), np.asarray(table.cumulative_probs)
        if cumulative_probs.ndim == 1:
            indices, table_rows = cumulative_probs.searchsorted(uniforms, "right"), ()
        else:
            indices, table_rows = (cumulative_probs <= uniforms[:, None]).sum(-1), (rows,)
        masses, options = self.masses[rows], indices[rows]
        if (masses * np.asarray(table.min_prob)[table_rows] < _MIN_EXACT_MASS).any():
            self.population.is_exhaustive = False
        self.starts[rows] += masses * cumulative_probs[*table_rows, options - 1] * (options > 0)
        self.masses[rows] *= np.exp(np.asarray(table.log_probs)[*table_rows, options])
        return indices

    def draw_noise(self, name: str, shape: Shape) -> np.ndarray:
        uniforms, _ = self._draw_uniforms(shape)
        self.masses[:], self.population.is_exhaustive = 0.0, False
        return ndtri(uniforms)

    def get_remaining_indices(self) -> np.ndarray:
        return self._remaining_indices

    def compute_counts(self) -> tuple[np.ndarray, np.ndarray]:
        is_exact, replicates = self.masses >= _MIN_EXACT_MASS, self.population.replicates[self.indices]
        is_first = (self.indices == 0) | (self.population.positions[self.indices - 1] < self.starts)
        counts = np.where(is_exact, self.masses * is_first, replicates != NO_REPLICATE)
        return counts, np.where(is_exact, NO_REPLICATE, replicates)


def sample_by_importance(runner: ParticleRunner, sample_count: int, seed: int) -> SampleSet:
    population, items, has_conditions = Population(sample_count, seed), [], False
    for item in population.iterate_outcomes(runner):
        if not has_conditions:
            is_weighted = np.any((item.outcome.log_weight != 0) & (item.sample_count > 0))
            has_conditions = is_weighted or item.outcome.traced_log_weight is not None
        if np.count_nonzero(item.log_weight > LOG_ZERO):
            items.append(item)
    if not items:
        if population.is_exhaustive:
            return SampleSet(None, None)
        raise ModelError(
            f"None of the {sample_count:,} samples satisfies the model's conditions. {_ERROR_HINT}"
        )
    draws = Draws.from_outcomes(items, runner.has_continuous_draws or runner.has_vectorized)
    if population.is_exhaustive:
        return SampleSet(draws, None)
    if not has_conditions:
        draws.log_weights = draws.log_weights - np.log(draws.counts.sum() / sample_count)
        return SampleSet(draws, float(sample_count), runner.has_continuous_draws)
    size = _compute_effective_size(draws)
    message = (
        f"The weights of the {sample_count:,} samples are degenerate: they are worth fewer than "
        f"{_MIN_EFFECTIVE_SIZE} independent draws, because the prior rarely reaches the posterior. "
        f"{_ERROR_HINT}"
    )
    return SampleSet(draws, size, runner.has_continuous_draws, True, size >= _MIN_EFFECTIVE_SIZE, message)


def _compute_effective_size(draws: Draws) -> float | Node:
    """Return Kish's effective sample size, with each exact execution split into its `counts` samples."""
    log_weights = draws.log_weights
    if isinstance(log_weights, Node):
        log_square_sum = sum_last_dimension(to_node(2 * log_weights - np.log(draws.counts)))
        return to_node(np.exp(2 * sum_last_dimension(log_weights) - log_square_sum))
    weights = np.exp(log_weights - log_weights.max())
    return float(weights.sum() ** 2 / (weights**2 / draws.counts).sum())
