"""Chains of BlackJAX's NUTS, with a low-rank metric that is estimated from draws and their gradients.

The estimator is nutpie's (Seyboldt and others, 2026), for which a few dozen draws suffice. The warm-up is a
Python loop around BlackJAX's building blocks. `blackjax.window_adaptation_low_rank` is a single scan, which
cannot be interrupted, takes no initial metric, and ends at a point that may be outside the support.

Importing BlackJAX initializes JAX, which fixes the device count, so this module must be imported lazily.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, cast

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.adaptation.metric_estimators import fisher_score_low_rank
from blackjax.adaptation.step_size import DualAveragingAdaptationState, dual_averaging_adaptation
from blackjax.mcmc.hmc import HMCState
from blackjax.mcmc.metrics import CheckTurning, LowRankInverseMassMatrix, default_metric

from .density import Density
from .modes import ChainStart
from .programs import compute_program_key, lower_function, prepare_compilation
from .responses import ResponseData

if TYPE_CHECKING:
    from .sampling import SamplerOptions

_MAX_RANK = 64
_MAX_WINDOW_SIZE = 400
"""The maximum number of draws from which a metric is estimated."""
_STEP_SIZE_SHRINKAGE = 0.15
"""Dual averaging's gamma. At Stan's 0.05 the step size varies tenfold, and small steps dominate the cost."""
_EARLY_ACCEPT_FACTOR = 0.875
"""Scales `target_accept` while the metric is estimated, since those draws need not be accurate."""
_MAX_BLOCK_SIZE = 250
_BLOCK_SECONDS = 0.2
"""The target duration of a block of transitions. Progress and interrupts are handled between blocks."""
STAT_DTYPES = {"acceptance_rate": float, "diverging": bool, "energy": float}
STAT_DTYPES |= {"lp": float, "n_steps": int, "step_size": float}
STAT_DTYPES |= {"tree_depth": int, "reached_max_treedepth": bool}

_compute_fisher_metric = jax.jit(fisher_score_low_rank, static_argnums=2)


class Transitions(NamedTuple):
    """Consecutive NUTS transitions, along the first axis of each array."""

    position: np.ndarray
    gradient: np.ndarray
    has_nan: np.ndarray
    """Whether the trajectory ended at a NaN in the log density or its gradient."""
    stats: dict[str, np.ndarray]
    """ArviZ's `sample_stats`."""


class _ChainState(NamedTuple):
    point: HMCState
    key: jax.Array
    adaptation: DualAveragingAdaptationState


class _AdaptationParameters(NamedTuple):
    metric: LowRankInverseMassMatrix
    target_accept: float
    is_adapting: bool


class NutsKernel:
    """NUTS for one density, compiled by `executor` once for each device, for any data."""

    def __init__(self, density: Density, options: SamplerOptions, executor: Executor) -> None:
        self.devices = jax.local_devices()[: options.chains]
        self._keys = [jax.device_put(jax.random.key(0), device) for device in self.devices]
        run_block, origin = (
            jax.jit(partial(_run_block, density, options.max_tree_depth)),
            np.zeros(density.size),
        )
        # NUTS depends on the density only through this function, which is much faster to trace.
        potential = jax.value_and_grad(lambda position, data: density.compute_terms(position, data).energy)
        potential_key = compute_program_key(lower_function(potential, origin, density.data))
        self._programs = []
        for device, key in zip(self.devices, self._keys, strict=True):
            lower = partial(run_block.lower, *_create_null_transition(origin, key), density.data, 1)
            program_key = potential_key and (potential_key, device, options.max_tree_depth)
            self._programs.append(executor.submit(prepare_compilation(program_key, lower)))
        window = np.zeros((_MAX_WINDOW_SIZE, density.size))
        executor.submit(_compute_fisher_metric.lower(window, window, min(density.size, _MAX_RANK)).compile)

    def evaluate_potential(self, position: np.ndarray, data: ResponseData) -> tuple[float, np.ndarray]:
        """Return minus the log density and its gradient, or infinity if either is not finite.

        This reuses the NUTS program, since compiling another would take longer than many fits do.
        """
        state, _ = self._programs[0].result()(*_create_null_transition(position, self._keys[0]), data, 1)
        return -float(state.point.logdensity), -np.asarray(state.point.logdensity_grad, float)

    def run_chain(
        self, index: int, start: ChainStart, seed: int, options: SamplerOptions, data: ResponseData
    ) -> Iterator[Transitions]:
        """Yield the transitions of the chain with this `index` in blocks, including its warm-up."""
        run_block = self._programs[index % len(self.devices)].result()
        key = jax.device_put(jax.random.key(seed), self.devices[index % len(self.devices)])
        potential, gradient = self.evaluate_potential(start.position, data)
        point = HMCState(start.position, -potential, -gradient)
        state = _ChainState(point, key, _start_adaptation(np.log(0.5)))
        metric = _create_diagonal_metric(gradient)
        if start.approximation:
            _, eigenvectors, variances, _ = start.approximation
            metric = LowRankInverseMassMatrix._make([np.ones(len(gradient)), eigenvectors, variances])
        blocks, transition_count, block_size = [], 0, 1
        for end in [*_compute_window_ends(options.warmup), options.warmup, options.warmup + options.draws]:
            target_accept = options.target_accept * (_EARLY_ACCEPT_FACTOR if end < options.warmup else 1.0)
            tuning = _AdaptationParameters(metric, float(target_accept), bool(end <= options.warmup))
            while transition_count < end:
                start_time, size = time.perf_counter(), int(min(block_size, end - transition_count))
                state, block = run_block(state, tuning, data, size)
                blocks.append(jax.tree.map(lambda rows, size=size: np.asarray(rows)[:size].copy(), block))
                transition_count += size
                rate = size / (time.perf_counter() - start_time + 1e-6)
                block_size = np.clip(_BLOCK_SECONDS * rate, 1, min(4 * block_size, _MAX_BLOCK_SIZE))
                yield blocks[-1]
            if end < options.warmup:
                history, first = concatenate_blocks(blocks), max(end // 3, end - _MAX_WINDOW_SIZE)
                metric = _estimate_metric(history.position[first:], history.gradient[first:], metric)
                state = state._replace(adaptation=_start_adaptation(state.adaptation.log_step_size_avg))


def concatenate_blocks(blocks: Sequence[Transitions]) -> Transitions:
    return jax.tree.map(lambda *arrays: np.concatenate(arrays), *blocks)


def _run_block(
    density: Density,
    max_tree_depth: int,
    state: _ChainState,
    tuning: _AdaptationParameters,
    data: ResponseData,
    size: int,
) -> tuple[_ChainState, Transitions]:
    """Run `size` transitions. The result is padded to `_MAX_BLOCK_SIZE`, so that `size` may be traced."""
    nuts, metric = blackjax.nuts.build_kernel(), default_metric(tuning.metric)
    _, adapt_step_size, _ = dual_averaging_adaptation(tuning.target_accept, gamma=_STEP_SIZE_SHRINKAGE)

    def compute_log_density(position: np.ndarray) -> jax.Array:
        return -density.compute_terms(position, data).energy

    def run_transition(index: int, carry: tuple[_ChainState, Transitions]) -> tuple[_ChainState, Transitions]:
        (point, key, adaptation), block = carry
        key, nuts_key = jax.random.split(key)
        log_step_size = jnp.where(tuning.is_adapting, adaptation.log_step_size, adaptation.log_step_size_avg)
        step_size = jnp.exp(log_step_size)

        def check_turning(*momenta: jax.Array) -> jax.Array:
            return metric.check_turning(*momenta) | (step_size == 0)  # A null transition takes one step.

        nuts_metric = metric._replace(check_turning=cast(CheckTurning, check_turning))
        point, info = nuts(nuts_key, point, compute_log_density, step_size, nuts_metric, max_tree_depth)
        updated_adaptation = adapt_step_size(adaptation, info.acceptance_rate)
        adaptation = jax.tree.map(partial(jnp.where, tuning.is_adapting), updated_adaptation, adaptation)
        ends = info.trajectory_leftmost_state, info.trajectory_rightmost_state
        has_nan = jnp.isnan(sum(end.logdensity + jnp.sum(end.logdensity_grad) for end in ends))
        stats = {"acceptance_rate": info.acceptance_rate, "energy": info.energy, "lp": point.logdensity}
        stats |= {"diverging": info.is_divergent, "n_steps": info.num_integration_steps}
        stats |= {"step_size": step_size, "tree_depth": info.num_trajectory_expansions}
        stats |= {"reached_max_treedepth": ~(info.is_turning | info.is_divergent)}
        row = Transitions._make([point.position, point.logdensity_grad, has_nan, stats])
        block = jax.tree.map(lambda rows, value: rows.at[index].set(value), block, row)
        return _ChainState(point, key, adaptation), block

    vectors = np.zeros((_MAX_BLOCK_SIZE, density.size))
    stats = {name: np.zeros(_MAX_BLOCK_SIZE, dtype) for name, dtype in STAT_DTYPES.items()}
    empty_block = Transitions(vectors, vectors, np.zeros(_MAX_BLOCK_SIZE, bool), stats)
    return jax.lax.fori_loop(0, size, run_transition, (state, empty_block))


def _create_null_transition(
    position: np.ndarray, key: jax.Array
) -> tuple[_ChainState, _AdaptationParameters]:
    """Return the arguments of a size-0 step from log density −inf, so any finite density is accepted."""
    gradient = np.zeros(len(position))
    state = _ChainState(HMCState(position, -np.inf, gradient), key, _start_adaptation(-np.inf))
    return state, _AdaptationParameters(_create_diagonal_metric(gradient), 0.0, False)


def _start_adaptation(log_step_size: float) -> DualAveragingAdaptationState:
    """Return a state that shrinks toward the step size, not BlackJAX's 10 times it: windows are short."""
    log_step_size = np.float64(log_step_size)
    return DualAveragingAdaptationState(log_step_size, log_step_size, 1, 0.0, log_step_size)


def _compute_window_ends(warmup: int) -> list[int]:
    """Return the iterations at which the metric is updated. Later warm-up adapts only the step size."""
    last_end = max(warmup - max(0.12 * warmup, 25), 0)
    ends = np.unique((last_end / 1.4 ** np.arange(30)).astype(int))
    return ends[ends >= 10].tolist()


def _create_diagonal_metric(gradient: np.ndarray) -> LowRankInverseMassMatrix:
    scale, rank = np.maximum(abs(gradient), 1) ** -0.5, min(len(gradient), _MAX_RANK)
    return LowRankInverseMassMatrix._make([scale, np.zeros((len(gradient), rank)), np.ones(rank)])


def _estimate_metric(
    positions: np.ndarray, gradients: np.ndarray, previous: LowRankInverseMassMatrix
) -> LowRankInverseMassMatrix:
    if len(np.unique(positions[:, 0])) < 4:
        return previous
    # Rows at the mean do not affect the estimate, so padding avoids a compilation for each window size.
    padding = (0, _MAX_WINDOW_SIZE - len(positions)), (0, 0)
    padded_arrays = [np.pad(rows - rows.mean(0), padding) for rows in (positions, gradients)]
    metric = jax.device_get(_compute_fisher_metric(*padded_arrays, len(previous.lam)))
    # Where the log density is linear, its gradients carry no information about the scale.
    deviations = positions.std(0)
    metric = metric._replace(sigma=np.minimum(metric.sigma, 10 * deviations))
    return metric if deviations.all() and all(np.isfinite(array).all() for array in metric) else previous
