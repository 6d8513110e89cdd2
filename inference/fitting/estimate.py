"""`optimize`: the best point estimate from several starts."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal, cast

import jax
import numpy as np
import pandas as pd
from scipy.optimize import OptimizeResult

from ..diagnostics.errors import ModelError
from ..display.frames import create_label_series
from .density import Density, DensityTerms, SiteArrays, sum_terms
from .discontinuities import find_discontinuities, minimize_nonsmooth_loss
from .initial_points import find_initial_points
from .levels import Cell, Levels
from .modes import minimize_lbfgs
from .reporting import FitWarning, check_counts, create_fitting_bar, create_nan_error, restart_bar
from .sites import Analysis

_MIN_COORDINATE_AT_BOUND = 20
"""Beyond this log or logit, a constrained parameter may be at its bound."""
_COORDINATE_NEAR_BOUND = 15
"""At this log or logit, a prior with a finite density is within 1% of its value at the bound."""


@dataclass(frozen=True)
class Estimate:
    """The result of `optimize`.

    Attributes:
        method: Which objective was maximized.
        params: Each parameter's value; for one from `per` or a formula, a Series or DataFrame by label.
            Discrete parameters are summed out of the likelihood, and have their most probable values here.
        deterministic: Each deterministic site's value.
        log_likelihood: The total log-likelihood at `params`.
        n_params: The number of fitted continuous coordinates.
        agreeing_starts: The number of starts that converged to this optimum. If 1, increase `starts`.
    """

    method: Literal["maximum a posteriori", "maximum likelihood"]
    params: dict[str, Any]
    deterministic: dict[str, Any]
    log_likelihood: float
    n_params: int
    agreeing_starts: int

    @property
    def aic(self) -> float:
        """Akaike's information criterion."""
        return 2 * (self.n_params - self.log_likelihood)


def optimize(
    model: Analysis,
    /,
    *args: object,
    use_priors: bool = True,
    starts: int = 8,
    seed: int = 0,
    progress: bool = True,
    **kwargs: object,
) -> Estimate:
    """Find the mode of a NumPyro model's posterior, by L-BFGS from random points within the priors.

    A plateau of the likelihood, as under a lapse, is scanned first. If the likelihood is discontinuous, as at
    a hard threshold, the search continues without gradients.

    Args:
        model: The analysis, which is called with `args` and `kwargs`.
        use_priors: If false, maximize the likelihood. The priors then set only bounds and initial points. A
            parameter that only enters other priors is then NaN, and does not count in `n_params`.
        starts: The number of initial points.
        seed: Determines the initial points.
        progress: Whether to show a progress bar in a terminal or notebook.

    Returns:
        An `Estimate`, with the parameters and the log-likelihood at the best optimum.

    >>> import numpyro, numpyro.distributions as dist
    >>> def coin(heads):
    ...     numpyro.sample("heads", dist.Binomial(10, numpyro.sample("p", dist.Beta(2, 2))), obs=heads)
    >>> best = optimize(coin, 7, use_priors=False)
    >>> print(f"{best.method}: {best.params['p']:.3f}")
    maximum likelihood: 0.700
    """
    check_counts(starts=starts)
    with create_fitting_bar(starts, progress, leave=False) as bar:
        density = Density(model, args, kwargs)
        loss, rng = _Loss(density, use_priors), np.random.default_rng(seed)
        points, warning = find_initial_points(
            density, loss.evaluate_objective, loss.compute_log_likelihood, starts, rng, overdispersed=True
        )
        if warning and not use_priors:
            raise ModelError(warning)
        if warning:
            warnings.warn(warning, FitWarning, stacklevel=2)
        restart_bar(bar, "optimizing")
        minima = []
        for point in points if density.size else ():
            minima.append(minimize_lbfgs(loss.evaluate_objective, point, ftol=1e-13, gtol=1e-8))
            bar.update()
        position = _refine_best_minimum(loss, minima) if minima else points[0]
        unbounded = _find_unbounded_parameters(loss, position) if use_priors else []
        if unbounded:
            message = (
                f"The posterior has no mode: its density diverges at a bound of {unbounded}, so the estimate "
                "is at that bound for any data. Causes are a Gamma or Beta prior with a concentration below "
                "1, and a fitted scale of other priors. Change that prior, fix the scale, or use fit()."
            )
            warnings.warn(message, FitWarning, stacklevel=2)
        if names := [name for name in density.indices if density.sites[name].is_standardized]:
            message = (
                f"optimize() maximizes over the group effects {names}, which lme4 would integrate out. The "
                "mode overfits them, and overestimates their standard deviations. Use fit() for these."
            )
            warnings.warn(message, FitWarning, stacklevel=2)
        return _build_estimate(loss, position, minima)


class _Loss:
    """Minus the log posterior, without Jacobians, or minus the log-likelihood."""

    def __init__(self, density: Density, use_priors: bool) -> None:
        if not use_priors and len(density.branches) > 1:
            raise ModelError(
                f"{next(iter(density.branches[0]))!r} is summed out with its prior, so use_priors=False "
                "cannot give the maximum likelihood. Fix each value in turn with numpyro.handlers.condition."
            )

        def compute_loss(position: jax.Array) -> tuple[jax.Array, DensityTerms]:
            terms = density.compute_terms(position)
            return -sum_terms(terms.log_likelihood) - (terms.log_prior if use_priors else 0.0), terms

        self.density, self.use_priors = density, use_priors
        self.evaluate_terms = jax.jit(jax.value_and_grad(compute_loss, has_aux=True))
        self.nan_positions: list[np.ndarray] = []
        """The positions at which the error of a sum or integral exceeded its tolerance."""

    def evaluate_objective(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        (loss, _), gradient = self.evaluate_terms(position)
        if self.density.is_inexact and np.isnan(loss):
            self.nan_positions.append(position.copy())
        return float(loss), np.asarray(gradient, float)

    def compute_log_likelihood(self, position: np.ndarray) -> SiteArrays:
        (_, terms), _ = self.evaluate_terms(position)
        return terms.log_likelihood


def _refine_best_minimum(loss: _Loss, minima: list[OptimizeResult]) -> np.ndarray:
    best = min(minima, key=lambda minimum: np.nan_to_num(minimum.fun, nan=np.inf))
    # L-BFGS may report success at a point where the gradient is still large.
    has_converged = best.status != 1 and abs(best.jac).max() < 1e-3 * np.sqrt(1 + abs(best.fun))
    position = best.x
    report = find_discontinuities(loss.density, loss.compute_log_likelihood, position, not has_converged)
    if report.parameters or report.flat_indices or not has_converged:
        position = minimize_nonsmooth_loss(loss.density, loss.evaluate_objective, position, report)
    if any(not has_converged or abs(point - position).max() < 1 for point in loss.nan_positions):
        raise create_nan_error("The search", loss.density, position)
    return position


def _find_unbounded_parameters(loss: _Loss, position: np.ndarray) -> list[str]:
    """Return the parameters that are at a bound in `position`, with a log prior that diverges there."""
    density, objective, names = loss.density, loss.evaluate_objective, []
    for name, indices in density.indices.items():
        direction = np.zeros_like(position)
        direction[indices] = np.sign(position[indices]) * (abs(position[indices]) > _MIN_COORDINATE_AT_BOUND)
        if not direction.any() or objective(position)[0] + 1e-6 < objective(position + direction)[0] < np.inf:
            continue
        bound_terms = density.compute_terms(position)
        near_terms = density.compute_terms(np.where(direction, direction * _COORDINATE_NEAR_BOUND, position))
        is_same_value = np.allclose(bound_terms.values[name], near_terms.values[name], rtol=0, atol=1e-3)
        if is_same_value and bound_terms.log_prior > near_terms.log_prior + 0.01:
            names.append(name)
    return names


def _build_estimate(loss: _Loss, position: np.ndarray, minima: list[OptimizeResult]) -> Estimate:
    density, modal_values = loss.density, {}
    if density.discrete:
        compute_modes = jax.jit(lambda point: density.sample_discrete_posterior(point).values)
        modal_values = jax.device_get(compute_modes(position))
    # Without its priors, the upper levels of a hierarchy are not identified.
    fitted_names = density.indices if loss.use_priors else density.likelihood_parameters
    position = position.copy()
    for name in density.indices.keys() - fitted_names:
        position[density.indices[name]] = np.nan
    (min_loss, terms), _ = jax.device_get(loss.evaluate_terms(position))
    values = modal_values | terms.values
    for name in modal_values.keys() & terms.values.keys():
        values[name] = np.where(np.isnan(values[name]), values[name], modal_values[name])
    values = {
        name: _attach_labels(density.decode_value(name, values[name]), density.get_levels(name))
        for name in density.result_sites
    }
    agreeing_count = sum(bool(np.isclose(minimum.fun, min_loss, rtol=1e-6, atol=1e-4)) for minimum in minima)
    return Estimate(
        method="maximum a posteriori" if loss.use_priors else "maximum likelihood",
        params={name: values.pop(name) for name in [*density.indices, *density.discrete]},
        deterministic=values,
        log_likelihood=float(sum_terms(terms.log_likelihood)),
        n_params=sum(density.indices[name].size for name in fitted_names),
        agreeing_starts=max(agreeing_count, 1),
    )


def _attach_labels(value: np.ndarray, levels: Levels | None) -> object:
    if not levels or value.ndim != 1 + len(levels.inner_axes):
        return value if value.ndim else value.item()
    index, *columns = map(_create_index, (levels, *levels.inner_axes))
    labelled = pd.DataFrame(value, index, columns[0]) if columns else pd.Series(value, index)
    # `predictions` reads a formula's coding from these attributes.
    labelled.attrs.update((levels.attributes or {}).items())
    return labelled


def _create_index(levels: Levels) -> pd.Index:
    if levels.columns:
        return pd.MultiIndex.from_tuples(cast(list[Cell], levels.labels), names=levels.columns)
    return pd.Index(create_label_series(levels.labels), name=levels.name, tupleize_cols=False)
