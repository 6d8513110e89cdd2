"""Local minimization, and the start of each chain near a mode.

With thousands of trials a posterior is narrow, and NUTS spends most of its time locating it. For a few
parameters an optimizer does so in dozens of gradients. Each chain descends from its own random point, so
R-hat can still detect multimodality.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, minimize

type Objective = Callable[[np.ndarray], tuple[float, np.ndarray]]
"""Returns a function's value and gradient, as SciPy's optimizers expect."""

MAX_SIZE_FOR_MODE = 12
"""The maximum number of coordinates for which starting at a mode saves time."""
_MAX_LOG_MASS_RATIO = 12
"""A chain starts at the best mode if its own mode's log mass is lower by more than this margin."""


class LaplaceApproximation(NamedTuple):
    """A normal distribution at a mode, with its covariance as an eigendecomposition."""

    mode: np.ndarray
    eigenvectors: np.ndarray
    variances: np.ndarray
    log_mass: float

    def transform_noise(self, noise: np.ndarray) -> np.ndarray:
        """Return standard normal `noise` transformed to this distribution."""
        return self.mode + self.eigenvectors @ (np.sqrt(self.variances) * (noise @ self.eigenvectors))


class ChainStart(NamedTuple):
    position: np.ndarray
    approximation: LaplaceApproximation | None = None


def replace_coordinates(
    position: np.ndarray, indices: np.ndarray | int, values: np.ndarray | float
) -> np.ndarray:
    position = position.copy()
    position[indices] = values
    return position


def minimize_lbfgs(objective: Objective, start: np.ndarray, **options: float) -> OptimizeResult:
    start_value = objective(start)[0]

    def evaluate_finite_loss(position: np.ndarray) -> tuple[float, np.ndarray]:
        # The line search backtracks from a high value, but aborts at an infinite one.
        value, gradient = objective(position)
        is_finite = np.isfinite(value) and np.isfinite(gradient).all()
        return (value, gradient) if is_finite else (start_value + abs(start_value) + 1, np.zeros_like(start))

    result = minimize(evaluate_finite_loss, start, jac=True, method="L-BFGS-B", options=options)
    # After an abnormal termination, SciPy's `fun` and `jac` may belong to another point than `x`.
    result.fun, result.jac = objective(result.x)
    return result


def find_chain_starts(
    potential: Objective,
    points: list[np.ndarray],
    chain_count: int,
    prior_scale: np.ndarray,
    rng: np.random.Generator,
) -> list[ChainStart]:
    """Return a start for each of the first `chain_count` `points`. All `points` are used to find modes."""
    if len(prior_scale) > MAX_SIZE_FOR_MODE:
        # A few iterations move a point out of the far tails. More would converge into a funnel's neck.
        return [ChainStart(minimize_lbfgs(potential, point, maxfun=15).x) for point in points[:chain_count]]
    minima = [minimize_lbfgs(potential, point, maxfun=150) for point in points]
    approximations = [_fit_laplace(potential, minimum) for minimum in minima]
    best_mode = max(filter(None, approximations), key=lambda candidate: candidate.log_mass, default=None)
    starts = [ChainStart(point) for point in points[:chain_count]]
    for index, approximation in enumerate(approximations[:chain_count]):
        # The mass of a mode that is not normal is bounded by assuming the whole width of the prior.
        max_log_mass = np.log(10 * prior_scale).sum() - minima[index].fun
        log_mass = approximation.log_mass if approximation else max_log_mass
        if best_mode and log_mass < best_mode.log_mass - _MAX_LOG_MASS_RATIO:
            approximation = best_mode
        if approximation:
            position = approximation.transform_noise(rng.uniform(-1.5, 1.5, len(prior_scale)))
            if np.isfinite(potential(position)[0]):
                starts[index] = ChainStart(position, approximation)
    return starts


def _fit_laplace(potential: Objective, minimum: OptimizeResult) -> LaplaceApproximation | None:
    """Return the approximation at `minimum`, or None if the density there is far from normal."""
    mode, steps = minimum.x, 1e-3 * np.eye(len(minimum.x))
    hessian = np.array([potential(mode + step)[1] - potential(mode - step)[1] for step in steps]) / 2e-3
    if not np.isfinite(hessian).all():
        return None
    precisions, eigenvectors = np.linalg.eigh((hessian + hessian.T) / 2)
    if precisions[0] <= 0:
        return None
    # At one standard deviation, a normal's potential increases by 0.5, unlike that of a funnel.
    axes = (eigenvectors / np.sqrt(precisions)).T
    if not all(0.1 < potential(mode + axis)[0] - minimum.fun < 2.5 for axis in [*axes, *-axes]):
        return None
    log_mass = -minimum.fun - np.log(precisions).sum() / 2
    return LaplaceApproximation(mode, eigenvectors, 1 / precisions, log_mass)
