"""`fit`: NUTS, with a thread for each chain."""

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from threadpoolctl import ThreadpoolController

from ..diagnostics.errors import ModelError
from .density import Density, SiteArrays
from .discontinuities import find_discontinuities
from .initial_points import find_initial_points
from .interrupts import InterruptGuard
from .modes import MAX_SIZE_FOR_MODE, ChainStart, find_chain_starts
from .prior_draws import PriorSampler
from .programs import compile_function
from .reporting import (
    MAX_R_HAT,
    FitWarning,
    check_counts,
    create_fitting_bar,
    create_nan_error,
    describe_high_r_hat,
    restart_bar,
)
from .responses import ResponseData
from .results import PointwiseLayout, add_prior_groups, build_data_tree, create_pointwise_layout
from .sites import Analysis

_MAX_BLOCK_SIZE, _MAX_BLOCK_ELEMENTS = 64, 2**14
"""Small draws are evaluated in blocks, since a call costs more than a draw."""
_TREE_DEPTH_LIMIT = 30
"""A deeper tree would overflow a 32-bit step count."""
_OPTIONAL_PARTS = (
    "the groups log_likelihood and log_prior, and any deterministic sites and discrete parameters",
    "the convergence checks",
    "the group prior",
)
"""What `fit` computes after sampling, in order. An interrupt omits the parts that are not complete."""


def fit(
    model: Analysis,
    /,
    *args: object,
    draws: int = 1000,
    warmup: int = 1000,
    chains: int = 4,
    seed: int = 0,
    leave_out: object = None,
    target_accept: float = 0.8,
    max_tree_depth: int = 10,
    progress: bool = True,
    **kwargs: object,
) -> xr.DataTree:
    """Sample the posterior of a NumPyro model with NUTS.

    Warm-up learns a low-rank mass matrix from draws and gradients. With up to 12 parameters, each chain
    starts near the mode that it finds. A keyboard interrupt after warm-up returns the draws made so far, with
    a `FitWarning` that names anything that is missing.

    Args:
        model: The analysis, which is called with `args` and `kwargs`.
        draws: The number of draws to keep from each chain.
        warmup: The number of adaptation steps before the kept draws.
        chains: The number of chains, which run in parallel.
        seed: Determines the initial points and the draws.
        leave_out: A column or columns. The log-likelihood has a term for each label, not for each trial.
        target_accept: The acceptance rate to which the step size is adapted.
        max_tree_depth: The maximum number of times that a NUTS trajectory doubles its length.
        progress: Whether to show a progress bar in a terminal or notebook.

    Returns:
        ArviZ data, with draws from the posterior and from the prior.

    >>> import numpyro, numpyro.distributions as dist
    >>> def coin(heads):
    ...     numpyro.sample("heads", dist.Binomial(10, numpyro.sample("p", dist.Uniform())), obs=heads)
    >>> print(f"{fit(coin, 5, chains=2).posterior['p'].mean():.1f}")
    0.5
    """
    options = SamplerOptions(draws, warmup, chains, target_accept, max_tree_depth)
    with create_fitting_bar(chains * (warmup + draws), progress) as bar:
        density = Density(model, args, kwargs)
        layout, prior_sampler = create_pointwise_layout(density, leave_out), PriorSampler(density)
        sampler = Sampler(density, options)
        restart_bar(bar, "sampling")
        samples = sampler.sample_chains(np.random.default_rng(seed), density.data, bar.update)

    rng, shape = np.random.default_rng(seed), samples.stats["diverging"].shape
    evaluation, prior_draws, messages = None, {}, []
    guard, missing_parts = InterruptGuard(), [*_OPTIONAL_PARTS]
    with guard:
        evaluation = _evaluate_samples(sampler, samples, layout, rng)
        del missing_parts[0]
        messages.extend(_diagnose_samples(sampler, samples, evaluation.values))
        del missing_parts[0]
        prior_draws = prior_sampler.sample_values(rng, shape)
        del missing_parts[0]
    if evaluation is None and not density.size:
        raise KeyboardInterrupt("The fit was interrupted before its discrete parameters were drawn.")

    def build_result() -> xr.DataTree:
        values, log_prior, log_likelihood = evaluation or (_constrain_samples(density, samples), {}, None)
        data_tree = build_data_tree(density, values, samples.stats, layout, log_likelihood)
        add_prior_groups(data_tree, density, prior_draws, log_prior)
        return data_tree

    data_tree = guard.run_to_completion(build_result)
    if samples.is_interrupted or missing_parts:
        counts = f"{shape[0]} of {chains} chains, with {shape[1]} of {draws} draws each"
        omissions = f" Missing: {'; '.join(missing_parts)}." if missing_parts else ""
        messages.insert(0, f"Interrupted. The fit has {counts}.{omissions}")
    for message in messages:
        warnings.warn(message, FitWarning, stacklevel=2)
    return data_tree


class _Evaluation(NamedTuple):
    """The first two axes of each array are the chain and the draw."""

    values: dict[str, np.ndarray]
    log_prior: dict[str, np.ndarray]
    log_likelihood: np.ndarray


def _evaluate_samples(
    sampler: Sampler, samples: Samples, layout: PointwiseLayout, rng: np.random.Generator
) -> _Evaluation:
    def evaluate_block(positions: np.ndarray, seeds: np.ndarray) -> _Evaluation:
        block = sampler.evaluate_draws(positions, seeds, sampler.density.data)
        block = jax.tree.map(lambda rows: np.array(np.asarray(rows)[: len(seeds)]), block)
        terms = block.conditional_log_likelihood
        rows = [layout.flatten_terms({site: terms[site][i] for site in terms}) for i in range(len(seeds))]
        return _Evaluation(block.values, block.log_prior_by_site, np.array(rows))

    shape = samples.positions.shape[:2]
    positions, seeds = np.concatenate(samples.positions), rng.integers(2**31, size=math.prod(shape))
    starts = range(sampler.block_size, len(seeds), sampler.block_size)
    blocks = map(evaluate_block, np.split(positions, starts), np.split(seeds, starts), strict=True)
    return jax.tree.map(lambda *arrays: np.concatenate(arrays).reshape(shape + arrays[0].shape[1:]), *blocks)


def _constrain_samples(density: Density, samples: Samples) -> dict[str, np.ndarray]:
    """Return the draws of only the continuous parameters, for which JAX need not compute the likelihood."""

    def constrain_position(position: jax.Array) -> SiteArrays:
        values = density.compute_terms(position, density.data).values
        return {name: values[name] for name in density.parameter_shapes}

    values = jax.jit(partial(jax.lax.map, constrain_position))(np.concatenate(samples.positions))
    shape = samples.positions.shape[:2]
    return {name: np.array(rows).reshape(shape + rows.shape[1:]) for name, rows in values.items()}


@dataclass(frozen=True)
class SamplerOptions:
    draws: int
    warmup: int
    chains: int
    target_accept: float
    max_tree_depth: int = 10

    def __post_init__(self) -> None:
        check_counts(draws=self.draws, chains=self.chains, max_tree_depth=self.max_tree_depth)
        if self.max_tree_depth > _TREE_DEPTH_LIMIT:
            raise ModelError(
                f"max_tree_depth must be at most {_TREE_DEPTH_LIMIT}, not {self.max_tree_depth}."
            )
        check_counts(0, warmup=self.warmup)


class Samples(NamedTuple):
    """The draws after warm-up. The first two axes of each array are the chain and the draw."""

    positions: np.ndarray
    stats: dict[str, np.ndarray]
    warning: str
    """The warning of `find_initial_points`, or an empty string."""
    is_interrupted: bool = False


class _Draw(NamedTuple):
    log_likelihood: SiteArrays
    values: SiteArrays
    """The site values, with the discrete draw on which `conditional_log_likelihood` is conditioned."""
    conditional_log_likelihood: SiteArrays
    log_prior_by_site: SiteArrays


class Sampler:
    """Parallel chains for one density, compiled once for any of its data.

    The chains are threads, since NumPyro's parallel chains need a host device each, configured before JAX
    starts, and can leak memory without bound.
    """

    def __init__(self, density: Density, options: SamplerOptions) -> None:
        from .chains import NutsKernel

        @jax.jit
        def evaluate_draw(position: jax.Array, seed: jax.Array, data: ResponseData) -> _Draw:
            marginal = density.compute_terms(position, data)
            conditional = density.sample_discrete_posterior(position, jax.random.key(seed), data)
            return _Draw(
                marginal.log_likelihood,
                conditional.values,
                conditional.log_likelihood,
                conditional.log_prior_by_site,
            )

        def evaluate_block(positions: jax.Array, seeds: jax.Array, count: int, data: ResponseData) -> _Draw:
            def store_draw(index: int, block: _Draw) -> _Draw:
                draw = evaluate_draw(positions[index], seeds[index], data)
                return jax.tree.map(lambda rows, value: rows.at[index].set(value), block, draw)

            empty_block = jax.tree.map(lambda leaf: jnp.zeros((len(seeds), *leaf.shape), leaf.dtype), shapes)
            return jax.lax.fori_loop(0, count, store_draw, empty_block)

        self.density, self.options = density, options
        # XLA compiles one program while Python traces the next.
        with ThreadPoolExecutor() as executor:
            self.kernel = NutsKernel(density, options, executor) if density.size else None
            shapes = evaluate_draw.eval_shape(np.zeros(density.size), np.zeros((), int), density.data)
            element_count = sum(leaf.size for leaf in jax.tree.leaves(shapes))
            self.block_size = int(np.clip(_MAX_BLOCK_ELEMENTS // (element_count + 1), 1, _MAX_BLOCK_SIZE))
            self._evaluate_block = compile_function(evaluate_block, *self._create_block(), 1, density.data)
            self.prior_scale = density.prior_range.scale

    def _create_block(self) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros((self.block_size, self.density.size)), np.zeros(self.block_size, int)

    def evaluate_draws(self, positions: np.ndarray, seeds: np.ndarray, data: ResponseData) -> _Draw:
        """Evaluate at most `block_size` positions. The first axis of each result is padded to that size."""
        (padded_positions, padded_seeds), count = self._create_block(), len(seeds)
        padded_positions[:count], padded_seeds[:count] = positions, seeds
        return self._evaluate_block(padded_positions, padded_seeds, count, data)

    def compute_log_likelihood(self, position: np.ndarray, data: ResponseData) -> dict[str, np.ndarray]:
        terms = self.evaluate_draws(position[None], np.zeros(1, int), data).log_likelihood
        return {site: np.asarray(rows)[0] for site, rows in terms.items()}

    def evaluate_potential(self, position: np.ndarray, data: ResponseData) -> tuple[float, np.ndarray]:
        if self.kernel is None:
            return float(self.density.compute_terms(position, data).energy), position
        return self.kernel.evaluate_potential(position, data)

    def sample_chains(
        self, rng: np.random.Generator, data: ResponseData, on_progress: Callable[[int], object] | None = None
    ) -> Samples:
        from .chains import STAT_DTYPES, Transitions, concatenate_blocks

        density, options, kernel = self.density, self.options, self.kernel
        potential = partial(self.evaluate_potential, data=data)
        log_likelihood = partial(self.compute_log_likelihood, data=data)
        point_count, overdispersed = max(options.chains, 4), density.size <= MAX_SIZE_FOR_MODE
        points, warning = find_initial_points(
            density, potential, log_likelihood, point_count, rng, overdispersed=overdispersed, data=data
        )
        if kernel is None:  # All parameters are discrete, and are drawn exactly.
            shape = options.chains, options.draws
            return Samples(np.zeros((*shape, 0)), {"diverging": np.zeros(shape, bool)}, warning)
        seeds, is_cancelled = rng.integers(2**31, size=options.chains).tolist(), threading.Event()

        blocks_by_chain: list[list[Transitions]] = [[] for _ in seeds]

        def collect_chain(index: int, start: ChainStart) -> None:
            blocks = kernel.run_chain(index, start, seeds[index], options, data)
            while not is_cancelled.is_set() and (block := next(blocks, None)):
                blocks_by_chain[index].append(block)
                if on_progress:
                    on_progress(len(block.position))

        thread_count, guard = max(os.cpu_count() or 1, len(kernel.devices)), InterruptGuard()
        with guard, limit_blas_threads(), ThreadPoolExecutor(thread_count) as executor:
            try:
                starts = find_chain_starts(potential, points, options.chains, self.prior_scale, rng)
                list(executor.map(collect_chain, range(options.chains), starts))
            finally:
                is_cancelled.set()

        def stack_chains() -> Transitions | None:
            chains = [concatenate_blocks([*blocks]) for blocks in blocks_by_chain if blocks]
            lengths = [len(chain.position) - options.warmup for chain in chains]
            if max(lengths, default=0) <= 0:
                return None
            draw_count = select_common_length(lengths)
            chains = [
                jax.tree.map(lambda rows: rows[options.warmup :][:draw_count], chain)
                for chain, length in zip(chains, lengths, strict=True)
                if length >= draw_count
            ]
            return jax.tree.map(lambda *arrays: np.stack(arrays), *chains)

        transitions = guard.run_to_completion(stack_chains)
        if transitions is None:
            raise KeyboardInterrupt("Sampling was interrupted during warm-up, so there are no draws.")
        positions, _, has_nan, stats = transitions
        if density.is_inexact and has_nan.any():
            raise create_nan_error(f"{has_nan.sum()} of {has_nan.size} draws", density, positions[has_nan][0])
        stats = {name: stats[name].astype(dtype) for name, dtype in STAT_DTYPES.items()}
        return Samples(positions.astype(float), stats, warning, guard.is_interrupted)

    def diagnose_chains(self, samples: Samples) -> Iterator[str]:
        """Yield the messages that `fit` and `recover` share."""
        if samples.warning:
            yield samples.warning
        is_truncated = samples.stats.get("reached_max_treedepth", np.False_)
        if is_truncated.any():
            yield (
                f"{is_truncated.sum()} of {is_truncated.size} draws reached max_tree_depth="
                f"{self.options.max_tree_depth}, so the chains may mix slowly. Try more warmup, tighter "
                "priors or a larger max_tree_depth."
            )


def select_common_length(lengths: list[int]) -> int:
    """Return the chain length that keeps the most draws if shorter chains are dropped, as in PyMC."""
    return max(sorted(lengths), key=lambda length: length * sum(other >= length for other in lengths))


def _diagnose_samples(sampler: Sampler, samples: Samples, values: dict[str, np.ndarray]) -> Iterator[str]:
    """Yield the message of each `FitWarning`."""
    density, diverging = sampler.density, samples.stats["diverging"]
    yield from sampler.diagnose_chains(samples)
    log_likelihood = partial(sampler.compute_log_likelihood, data=density.data)
    report = find_discontinuities(density, log_likelihood, samples.positions[0, -1], bool(diverging.any()))
    if report.parameters:
        yield (
            f"The likelihood jumps as {', '.join(map(repr, report.parameters))} changes, as at a hard "
            "threshold, and the gradients that NUTS uses do not reflect that. Smooth the threshold with a "
            "sigmoid, enumerate it on a grid in an @infer model, or use optimize()."
        )
    if diverging.any():
        yield (
            f"{diverging.sum()} of {diverging.size} draws diverged, so the posterior may be biased. "
            "Try target_accept=0.95, tighter priors or, in a hierarchy, a non-centered parameterization."
        )
    if high_r_hat := describe_high_r_hat(density, values):
        yield (
            f"The chains disagree: {high_r_hat}, and should be at most {MAX_R_HAT}. "
            "Inspect az.plot_trace, and try more warmup and draws or tighter priors."
        )


_get_threadpool_controller = cache(ThreadpoolController)


class _BlasLimit:
    """BLAS has one thread limit for the process, so the last of any overlapping fits restores it."""

    lock = threading.Lock()
    reference_count = 0
    exit_stack = ExitStack()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. While chains use all cores, threads slow small matrices tenfold."""
    with _BlasLimit.lock:
        if not _BlasLimit.reference_count:
            _BlasLimit.exit_stack.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        _BlasLimit.reference_count += 1
    try:
        yield
    finally:
        with _BlasLimit.lock:
            _BlasLimit.reference_count -= 1
            if not _BlasLimit.reference_count:
                _BlasLimit.exit_stack.close()
