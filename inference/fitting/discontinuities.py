"""Detecting discontinuities in a likelihood, as at a hard threshold, and derivative-free optimization."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.optimize import differential_evolution, minimize

from ..diagnostics.errors import ModelError
from .density import Density
from .initial_points import LogLikelihood
from .modes import Objective, minimize_lbfgs, replace_coordinates

_MIN_JUMP = 1e-3
"""The smallest step in a log probability that counts as a discontinuity."""
_MAX_SIZE_FOR_JOINT_SEARCH = 12
_MAX_ROUNDS = 20
_LOG_ZERO = -1e9

type _Segment = tuple[np.ndarray, np.ndarray]


class DiscontinuityReport(NamedTuple):
    parameters: list[str]
    """The parameters in which the likelihood is discontinuous."""
    flat_indices: list[int]
    """The coordinates that affect the likelihood, although it is locally constant in them."""


def find_discontinuities(
    density: Density, log_likelihood: LogLikelihood, position: np.ndarray, include_boundary: bool
) -> DiscontinuityReport:
    """Return the discontinuities found by probing the likelihood near `position` and across the priors.

    With `include_boundary`, the boundary of the likelihood's support counts as a discontinuity.
    """

    def evaluate_terms(point: np.ndarray) -> np.ndarray:
        terms = np.concatenate([np.zeros(1, np.float32), *map(np.ravel, log_likelihood(point).values())])
        return np.where(np.isfinite(terms), terms, _LOG_ZERO if include_boundary else np.nan)

    def has_change(start: np.ndarray, end: np.ndarray) -> bool:
        start_terms = evaluate_terms(start)
        return _compute_excess(evaluate_terms(end) - start_terms, start_terms) > 0

    indices_by_name = {name: indices.ravel() for name, indices in density.indices.items()}
    offset = np.random.default_rng(0).uniform(0.5, 1, density.size)
    segments = [(position - offset, position + 0.9 * offset), (-2 * offset, 1.9 * offset)]
    # A threshold has zero gradient, and its discontinuities may be anywhere in the prior's support.
    offset_terms, flat_indices = evaluate_terms(offset), []
    neighbors = (replace_coordinates(offset, index, value + 1e-3) for index, value in enumerate(offset))
    is_flat = np.array([abs(evaluate_terms(point) - offset_terms).max() < 1e-9 for point in neighbors], bool)
    for name in density.likelihood_parameters:
        indices = indices_by_name[name][is_flat[indices_by_name[name]]]
        if not len(indices):
            continue
        quantiles = np.quantile(density.prior_draws[:, indices], np.linspace(0, 1, 9), 0)
        # At `position`, a lapse rate near 1 may mask every other parameter.
        for base in (position, np.median(density.prior_draws, 0)):
            points = [replace_coordinates(base, indices, values) for values in quantiles]
            if changing_segments := [segment for segment in pairwise(points) if has_change(*segment)]:
                segments += changing_segments
                flat_indices += indices.tolist()
                break
    names = set()
    for start, end in filter(None, (_bracket_jump(evaluate_terms, *segment) for segment in segments)):
        for name, indices in indices_by_name.items():
            if has_change(start, replace_coordinates(start, indices, end[indices])):
                names.add(name)
    return DiscontinuityReport([name for name in indices_by_name if name in names], flat_indices)


def _compute_excess(change: np.ndarray, terms: np.ndarray) -> float:
    """Return by how much the largest `change` exceeds `_MIN_JUMP` plus the rounding error of `terms`."""
    return np.nanmax(abs(change) - 1e3 * np.finfo(terms.dtype).eps * abs(terms)) - _MIN_JUMP


def _bracket_jump(
    evaluate_terms: Callable[[np.ndarray], np.ndarray], start: np.ndarray, end: np.ndarray
) -> _Segment | None:
    """Return a segment with a jump, or None. Under bisection, only a jump's second difference persists."""
    left, middle, right = evaluate_terms(start), evaluate_terms((start + end) / 2), evaluate_terms(end)
    for _ in range(14 if left.dtype == np.float32 else 30):
        left_middle = evaluate_terms((3 * start + end) / 4)
        right_middle = evaluate_terms((start + 3 * end) / 4)
        left_excess = _compute_excess(left - 2 * left_middle + middle, left_middle)
        right_excess = _compute_excess(middle - 2 * right_middle + right, right_middle)
        if max(left_excess, right_excess) <= 0:
            return None
        if left_excess > right_excess:
            end, middle, right = (start + end) / 2, left_middle, middle
        else:
            start, left, middle = (start + end) / 2, middle, right_middle
    return start, end


def minimize_nonsmooth_loss(
    density: Density, objective: Objective, start: np.ndarray, report: DiscontinuityReport
) -> np.ndarray:
    """Return the minimizer of `objective`, given the L-BFGS result `start`. The random seed is fixed."""
    jump_indices = [int(index) for name in report.parameters for index in density.indices[name].ravel()]
    scanned_indices = sorted({*jump_indices, *report.flat_indices})
    smooth_indices = np.setdiff1d(np.arange(density.size), jump_indices)
    is_small = density.size <= _MAX_SIZE_FOR_JOINT_SEARCH

    def compute_loss(position: np.ndarray) -> float:
        loss = objective(position)[0]
        return loss if np.isfinite(loss) else 1e100

    def minimize_smooth(position: np.ndarray) -> np.ndarray:
        def evaluate_smooth_loss(values: np.ndarray) -> tuple[float, np.ndarray]:
            loss, gradient = objective(replace_coordinates(position, smooth_indices, values))
            return loss, gradient[smooth_indices]

        result = minimize_lbfgs(evaluate_smooth_loss, position[smooth_indices], ftol=1e-13, gtol=1e-8)
        return replace_coordinates(position, smooth_indices, result.x)

    def refine_position(position: np.ndarray) -> np.ndarray:
        for _ in range(_MAX_ROUNDS):
            previous_loss = compute_loss(position)
            for index in scanned_indices:
                position = _scan_coordinate(compute_loss, position, index, density.prior_draws[:, index])
            if len(smooth_indices):
                position = min(position, minimize_smooth(position), key=compute_loss)
            if is_small:
                tolerances = {"xatol": 1e-10, "fatol": 1e-10}
                position = minimize(compute_loss, position, method="Nelder-Mead", options=tolerances).x
            if previous_loss - compute_loss(position) < 1e-7 * (1 + abs(previous_loss)):
                return position
        raise ModelError(
            f"The optimizer was still improving after {_MAX_ROUNDS} rounds, so it has no optimum to report. "
            "Check that the data identify the parameters, or give them tighter priors."
        )

    if not scanned_indices:
        return refine_position(start)
    draws = density.prior_draws
    global_start = np.median(draws, 0)
    if is_small:
        bounds, population = np.c_[draws.min(0) - 1, draws.max(0) + 1], draws[: 64 + 16 * density.size]
        options = {"init": population, "seed": 0, "tol": 1e-6, "maxiter": 200, "polish": False}
        global_start = differential_evolution(compute_loss, bounds, **options).x
    global_best, local_best = refine_position(global_start), refine_position(start)
    # Prefer `global_best` in a tie, since it does not depend on the user's seed.
    return local_best if compute_loss(local_best) < compute_loss(global_best) - 1e-6 else global_best


def _scan_coordinate(
    compute_loss: Callable[[np.ndarray], float], position: np.ndarray, index: int, candidates: np.ndarray
) -> np.ndarray:
    """Return `position` minimized in coordinate `index`, over `candidates` and then over finer grids."""

    def evaluate_values(values: np.ndarray) -> dict[float, float]:
        return {value: compute_loss(replace_coordinates(position, index, value)) for value in values}

    loss_by_value = evaluate_values(np.r_[position[index], candidates])
    for _ in range(4):
        grid, losses = np.transpose(sorted(loss_by_value.items()))
        # An interval with equal losses at both ends is probably constant.
        intervals = np.flatnonzero(losses[:-1] != losses[1:])
        for left in intervals[np.argsort(np.minimum(losses[intervals], losses[intervals + 1]))[:16]]:
            loss_by_value |= evaluate_values(np.linspace(grid[left], grid[left + 1], 9)[1:-1])
    return replace_coordinates(position, index, min(loss_by_value, key=loss_by_value.__getitem__))
