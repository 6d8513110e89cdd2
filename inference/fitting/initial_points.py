"""Initial points for `optimize`, `fit` and `recover`: within the priors' range, and off any plateau.

Far from the data, a lapse or an outlier component makes the likelihood constant. Its gradient is then zero,
so all starts would converge to the prior's mode. Parameters with such a plateau are scanned.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from ..ir.ops import Array
from .density import Density
from .modes import Objective, replace_coordinates
from .responses import ResponseData

type LogLikelihood = Callable[[np.ndarray], Mapping[str, Array]]
"""The terms of the log-likelihood at an unconstrained point, by site."""

_MAX_ATTEMPTS = 100
_DECILES = np.linspace(0.1, 0.9, 9)
_PLATEAU_TOLERANCE = 1e-6
"""A term is on a plateau if it changes by less than this between two deciles of a prior."""
_VAGUE_WIDTH = 20
_VAGUE_PLATEAU_TOLERANCE = 0.1
"""The tolerance for priors wider than `_VAGUE_WIDTH`, where a broad outlier density has a small slope."""
_MIN_VARIATION = 1e-3
"""A term that differs from its plateau by this much has a gradient that an optimizer can follow."""
_MAX_CANDIDATES = 32
_MAX_LOG_RATIO = 20
"""A scanned value can be an initial value if its log-likelihood is within this distance of the maximum."""
_LOG_ZERO = -1e12


class _Profile(NamedTuple):
    """The total log-likelihood at some values of one coordinate."""

    values: np.ndarray
    totals: np.ndarray

    def sample_value(self, rng: np.random.Generator, overdispersed: bool) -> float:
        maximum = self.totals.max()
        # The scan is too coarse to rank optima of similar height, so `overdispersed` widens the margin.
        margin = (maximum - self.totals[self.totals > _LOG_ZERO].min(initial=maximum)) / 2
        return rng.choice(self.values[self.totals >= maximum - max(_MAX_LOG_RATIO, overdispersed * margin)])


def find_initial_points(
    density: Density,
    objective: Objective,
    log_likelihood: LogLikelihood,
    count: int,
    rng: np.random.Generator,
    *,
    overdispersed: bool,
    data: ResponseData | None = None,
) -> tuple[list[np.ndarray], str]:
    """Return `count` unconstrained points at which `objective` and its gradient are finite, and a warning.

    The warning names any parameters in which the likelihood was constant throughout the scan, or is empty.
    With `overdispersed`, every second point may lie anywhere in the prior, regardless of its objective.
    `data` are the simulated responses that `objective` and `log_likelihood` use, if any.
    """
    # Antithetic pairs start on both sides of every prior's mode, and so in both modes of a sign symmetry.
    noise = rng.uniform(-2, 2, (count, density.size))
    noise[1::2] = -noise[:-1:2]
    points = [
        _draw_point(density, objective, noise[index], rng, overdispersed and index % 2 == 1, data)
        for index in range(count)
    ]
    scanner = _PlateauScanner(density, log_likelihood)
    best_point = min(points, key=lambda position: objective(position)[0]).copy()
    names = [name for name in density.likelihood_parameters if scanner.has_plateau(best_point, name)]
    if not names:
        return points, ""
    indices = np.concatenate([density.indices[name].ravel() for name in names])
    profiles = scanner.scan_profiles(best_point, indices, rng)
    # The points differ wherever the likelihood allows, so that R-hat can still detect multimodality.
    candidates = [best_point, *(point.copy() for point in points[1:])]
    for candidate in candidates[1:]:
        for index, profile in profiles.items():
            candidate[index] = profile.sample_value(rng, overdispersed)
    for index, candidate in enumerate(candidates):
        if _evaluate_finite_terms(objective, candidate) < np.inf:
            points[index] = candidate
    unresolved_names = [name for name in names if profiles.keys().isdisjoint(density.indices[name].ravel())]
    constant_names = [name for name in unresolved_names if scanner.is_constant(points, name)]
    warning = (
        f"The likelihood is the same at every value of {', '.join(map(repr, constant_names))} that was "
        "tried. Either the data carry no information about it, or a lapse hides a very narrow optimum. "
        "Remove the parameter, or give it a prior on the scale of the data."
    )
    return points, warning if constant_names else ""


def _evaluate_finite_terms(objective: Objective, position: np.ndarray) -> float:
    """Return the objective's value, or infinity if it or its gradient is not finite."""
    value, gradient = objective(position)
    return value if np.isfinite(value) and np.isfinite(gradient).all() else np.inf


def _draw_point(
    density: Density,
    objective: Objective,
    noise: np.ndarray,
    rng: np.random.Generator,
    prefer_prior: bool,
    data: ResponseData | None,
) -> np.ndarray:
    """Return the candidate with the lowest `objective`: from the prior, near its mode, or near 0.

    The last two allow for a vague prior. With `prefer_prior`, return the first if its `objective` is finite.
    """
    location, scale = density.prior_range.location, density.prior_range.scale
    near_mode = location
    for _ in range(_MAX_ATTEMPTS):
        near_mode = location + np.minimum(scale, 1) * noise
        candidates = [location + scale * noise, near_mode, noise]
        values = [_evaluate_finite_terms(objective, position) for position in candidates]
        if min(values) < np.inf:
            return candidates[0 if prefer_prior and values[0] < np.inf else np.argmin(values)]
        noise = rng.uniform(-2, 2, density.size)
    raise density.diagnose_nonfinite(near_mode, data or density.data)


def _has_variation(terms: np.ndarray, tolerance: float) -> np.ndarray:
    """Return whether each term's range along the first axis exceeds `tolerance` and rounding error."""
    return np.ptp(terms, 0) > tolerance + 100 * np.finfo(terms.dtype).eps * abs(terms[0])


class _PlateauScanner:
    def __init__(self, density: Density, log_likelihood: LogLikelihood) -> None:
        self.density, self.log_likelihood = density, log_likelihood

    def evaluate_terms(
        self, position: np.ndarray, indices: np.ndarray | int, values: np.ndarray | float
    ) -> np.ndarray:
        """Return all terms at `position`, with the coordinates at `indices` set to `values`."""
        terms = self.log_likelihood(replace_coordinates(position, indices, values))
        return np.concatenate([np.asarray(site_terms).ravel() for site_terms in terms.values()] or [[0.0]])

    def evaluate_grid(self, position: np.ndarray, indices: np.ndarray | int, grid: np.ndarray) -> np.ndarray:
        return _replace_nonfinite_values(
            np.array([self.evaluate_terms(position, indices, row) for row in grid])
        )

    def evaluate_deciles(self, position: np.ndarray, name: str) -> np.ndarray:
        """Return the terms at each decile of one parameter's prior, as rows."""
        indices = self.density.indices[name].ravel()
        deciles = self.density.prior_range.compute_quantiles(_DECILES[:, None])[:, indices]
        return self.evaluate_grid(position, indices, deciles)

    def has_plateau(self, position: np.ndarray, name: str) -> bool:
        """Return whether half of the terms that a parameter affects are equal at two adjacent deciles."""
        terms = self.evaluate_deciles(position, name)
        is_vague = self.is_vague(name)
        tolerance = _VAGUE_PLATEAU_TOLERANCE if is_vague else _PLATEAU_TOLERANCE
        is_variable = _has_variation(np.array([terms[:-1], terms[1:]]), tolerance)
        is_affected = is_variable.any(0)
        is_flat = is_affected & ~is_variable
        if not is_vague:
            # A term that saturates at its maximum, as for a large rationality, has no higher optimum.
            is_flat &= terms[:-1] < terms.max(0) - _MIN_VARIATION
        is_possible = (terms[:-1] > _LOG_ZERO).all(1)
        return bool((is_possible & (2 * is_flat.sum(1) >= is_affected.sum())).any())

    def is_constant(self, positions: list[np.ndarray], name: str) -> bool:
        profiles = (self.evaluate_deciles(position, name) for position in positions)
        return not any(_has_variation(terms, _MIN_VARIATION).any() for terms in profiles)

    def is_vague(self, name: str) -> bool:
        return self.density.prior_range.width[name] > _VAGUE_WIDTH

    def scan_profiles(
        self, position: np.ndarray, indices: np.ndarray, rng: np.random.Generator
    ) -> dict[int, _Profile]:
        """Maximize over `position[indices]` in place. Return the profiles that are not constant, by index."""
        profiles = {}
        deciles = self.density.prior_range.compute_quantiles(_DECILES[:, None])
        while len(indices):
            position[indices], maximizers, has_varied = self._scan_all_coordinates(position, indices, rng)
            for column, index in enumerate(indices.tolist()):
                # NaN propagates to the terms that depend on a coordinate, except through a comparison.
                is_dependent = np.isnan(self.evaluate_terms(position, index, np.nan))
                candidates = maximizers[has_varied & (is_dependent | ~is_dependent.any()), column]
                candidates = np.unique(rng.permutation(candidates)[:_MAX_CANDIDATES])
                values = np.array([position[index], *deciles[:, index], *candidates])
                terms = self.evaluate_grid(position, index, values)
                if _has_variation(terms, _MIN_VARIATION).any():
                    profiles[index] = _Profile(values, terms.sum(1))
                    position[index] = values[terms.sum(1).argmax()]
            # The variation of some coordinates may have ended the scan before it resolved the others.
            unresolved_indices = np.setdiff1d(indices, list(profiles))
            if len(unresolved_indices) == len(indices):
                break
            indices = unresolved_indices
        return profiles

    def _scan_all_coordinates(
        self, position: np.ndarray, indices: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Scan the coordinates at `indices` along a Sobol sequence.

        Returns:
            The values that maximize the sum, those that maximize each term, and whether each term varied.
        """
        prior, best_values = self.density.prior_range, position[indices]
        start_terms = _replace_nonfinite_values(self.evaluate_terms(position, indices, best_values))
        max_terms, best_total = start_terms.copy(), start_terms.sum()
        has_varied = np.zeros(len(start_terms), bool)
        maximizers = np.tile(best_values, (len(start_terms), 1))
        # The cost of a point grows with the number of terms, and with any integral in them.
        cost = len(start_terms) * (1024 if self.density.is_inexact else 1)
        has_vague_prior = any(map(self.is_vague, self.density.likelihood_parameters))
        min_count = np.clip(2**15 // cost, 128, 2048) if has_vague_prior else 128
        max_count = np.clip(2**23 // cost, 512, 2**14)
        sequence = qmc.Sobol(min(len(indices), qmc.Sobol.MAXDIM), rng=rng)
        probabilities, count = np.full(len(position), 0.5), 0
        while count < max_count:
            for sobol_point in sequence.random(32):
                probabilities[indices] = np.resize(sobol_point, len(indices)).clip(1e-9)
                for compute_quantiles in (prior.compute_quantiles, prior.compute_wide_quantiles):
                    values = compute_quantiles(probabilities)[indices]
                    terms = self.evaluate_terms(position, indices, values)
                    if not np.isfinite(terms).all():
                        continue
                    has_varied |= _has_variation(np.array([start_terms, terms]), _MIN_VARIATION)
                    is_higher = terms > max_terms
                    max_terms[is_higher], maximizers[is_higher] = terms[is_higher], values
                    if terms.sum() > best_total + _MIN_VARIATION:
                        best_values, best_total = values, terms.sum()
            count += 32
            if 2 * has_varied.sum() >= len(start_terms):
                # Scanning a multiple of `count` points detects other optima of the same width.
                max_count = min(max_count, max((4 if has_varied.all() else 16) * count, min_count))
        return best_values, maximizers, has_varied


def _replace_nonfinite_values(terms: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(terms), terms, _LOG_ZERO)
