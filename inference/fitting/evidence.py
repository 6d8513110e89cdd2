"""`marginal_likelihood`: a model's evidence by bridge sampling.

The estimator is Meng and Wong's (1996), with a normal proposal and Frühwirth-Schnatter's (2004) error, as in
R's bridgesampling (Gronau, Singmann and Wagenmakers, 2020).
"""

import json
import warnings
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from numpyro.diagnostics import effective_sample_size
from scipy.linalg import solve_triangular
from scipy.optimize import root_scalar
from scipy.special import expit
from scipy.stats import norm

from ..diagnostics.errors import ModelError
from .density import Density
from .draws import Draws, Posterior
from .formulas.coding import reuse_coding
from .reporting import FitWarning, describe_high_r_hat
from .responses import ResponseData
from .sites import Analysis

_MIN_EFFECTIVE_SIZE = 50
"""Below this effective sample size, the standard error is itself unreliable."""
_MAX_ERROR = 0.2
_MAX_DISCREPANCY = 6
"""In standard errors, the largest difference between the two estimates of `_compute_discrepancy`."""


class Evidence(NamedTuple):
    """The result of `marginal_likelihood`."""

    log_evidence: float
    """The log marginal likelihood. Its difference between models is a log Bayes factor."""
    error: float
    """The standard error of `log_evidence`, which allows for autocorrelation."""


def marginal_likelihood(
    model: Analysis, posterior: Posterior, /, *args: object, seed: int = 0, **kwargs: object
) -> Evidence:
    """Estimate the log probability of the data under a model, by bridge sampling from its fit.

    Args:
        model: The analysis. It is called with `args` and `kwargs`, which must be the same as in `fit`.
        posterior: The result of `fit`.
        seed: Determines the draws of the proposal distribution.

    Returns:
        An `Evidence`, with the estimate and its standard error.

    >>> import numpyro, numpyro.distributions as dist
    >>> def coin(heads):
    ...     numpyro.sample("heads", dist.Binomial(10, numpyro.sample("p", dist.Uniform())), obs=heads)
    >>> from gricean.inference import fit
    >>> evidence = marginal_likelihood(coin, fit(coin, 5, chains=2), 5)
    >>> print(f"{np.exp(evidence.log_evidence):.2f}")  # Each of the 11 counts is equally probable.
    0.09
    """
    draws = Draws(posterior, None)
    density = Density(reuse_coding(model, draws.dataset.attrs), args, kwargs)
    sampler = BridgeSampler(density)
    if not draws.is_fitted:
        raise ModelError("marginal_likelihood() needs the draws of a fit. Pass what fit() returned.")
    chain_lengths = draws.index["chain"].value_counts()
    order = draws.index.sort_values(["chain", "draw"]).index.to_numpy()
    order = order.reshape(len(chain_lengths) if chain_lengths.nunique() == 1 else 1, -1)
    values = {name: _get_parameter_draws(density, draws, name) for name in density.parameter_shapes}
    unconstrain_values = density.analysis.unconstrain_values
    positions = lax.map(unconstrain_values, values) if values else np.zeros((order.size, 0))
    positions = np.asarray(positions, float)
    if positions.shape[1] != density.size or not np.isfinite(positions).all():
        raise _create_mismatch_error("some draws have another shape, or are not inside their priors' support")
    result = sampler.estimate_evidence(positions[order], density.data, np.random.default_rng(seed))
    _check_stored_log_densities(draws, order[:, order.shape[1] // 2 :].ravel(), result.log_densities)
    high_r_hat = describe_high_r_hat(density, {name: value[order] for name, value in values.items()})
    reason = f"the chains disagree: {high_r_hat}" if high_r_hat else result.warning
    if reason:
        message = f"The marginal likelihood cannot be trusted, as {reason}. Fit again with more draws."
        warnings.warn(message, FitWarning, stacklevel=2)
    elif result.discrepancy > _MAX_DISCREPANCY:
        raise _create_mismatch_error("its draws do not follow this density, or have not converged")
    return result.evidence


def _create_mismatch_error(reason: str) -> ModelError:
    return ModelError(
        f"The posterior was not fitted to this model and these data: {reason}. Pass the whole fit, with the "
        "model and the arguments that fit() was given."
    )


def _get_parameter_draws(density: Density, draws: Draws, name: str) -> np.ndarray:
    parameter = draws.get_values(name, density.get_levels(name), (0,))
    if parameter is None:
        raise _create_mismatch_error(f"it has no draws of {name!r}")
    if parameter.is_new.any():
        raise _create_mismatch_error(f"it has no draws of {name!r} for some labels")
    return parameter.values


def _check_stored_log_densities(draws: Draws, rows: np.ndarray, log_densities: np.ndarray) -> None:
    """Check that `log_densities`, at these `rows` of `draws`, differ by a constant from those of the fit."""
    stored = {(chain, draw): lp for chain, draw, lp in json.loads(draws.dataset.attrs.get("last_lp", "[]"))}
    keys = draws.index.loc[rows].itertuples(index=False, name=None)
    pairs = [(stored[key], lp) for key, lp in zip(keys, log_densities, strict=True) if key in stored]
    if pairs and np.diff(pairs).std() > 1e-3 + 1e-5 * np.abs(pairs).mean():
        raise _create_mismatch_error("its density at the draws is not the one that was sampled")


class _BridgeResult(NamedTuple):
    evidence: Evidence
    log_densities: np.ndarray
    """The log densities of the second half of each chain, concatenated."""
    warning: str = ""
    discrepancy: float = 0.0


class BridgeSampler:
    """Bridge sampling for one density, compiled once for any of its data."""

    def __init__(self, density: Density) -> None:
        if improper := [name for name, site in density.sites.items() if site.is_improper]:
            raise ModelError(
                f"The prior of {improper[0]!r} is improper, masked or scaled, so the model has no marginal "
                "likelihood. Give it a proper prior, or compare the fits with az.compare."
            )

        def evaluate_point(position: jax.Array, data: ResponseData) -> tuple[jax.Array, object]:
            log_density = -density.compute_terms(position, data).energy
            return log_density, density.compute_fixed_log_probs(position, data)

        self._evaluate_points = jax.jit(lambda rows, data: lax.map(partial(evaluate_point, data=data), rows))

    def estimate_evidence(
        self, positions: np.ndarray, data: ResponseData, rng: np.random.Generator
    ) -> _BridgeResult:
        """Estimate the evidence from unconstrained draws of shape (chain, draw, coordinate)."""
        chain_count, draw_count, size = positions.shape
        # Fitting the proposal to the draws that the estimator uses would bias the estimate.
        training, held_out_draws = map(np.concatenate, np.split(positions, [draw_count // 2], axis=1))
        if size and (draw_count < 20 or np.linalg.matrix_rank(training - training.mean(0)) < size):
            raise ModelError(
                f"{chain_count} × {draw_count} draws are too few for the marginal likelihood of {size} "
                "parameters, or the chains did not move. Fit again with more draws."
            )
        log_densities, fixed_log_probs = jax.device_get(self._evaluate_points(held_out_draws, data))
        log_densities = np.asarray(log_densities, float)
        if dependent := [name for name, log_probs in fixed_log_probs.items() if np.ptp(log_probs) > 1e-6]:
            raise ModelError(
                f"The prior of the fixed site {dependent[0]!r} depends on other parameters, so fixing it "
                "conditions them. Write its value into the model instead."
            )
        # The prior of a fixed parameter is in the density, but is not part of the evidence.
        fixed_log_prior = sum(float(log_probs[0][0]) for log_probs in fixed_log_probs.values())
        if not size:
            return _BridgeResult(Evidence(float(log_densities[0]) - fixed_log_prior, 0.0), log_densities)
        if not np.isfinite(log_densities).all():
            raise _create_mismatch_error("some of its draws have probability zero under the model")
        cholesky = np.linalg.cholesky(np.atleast_2d(np.cov(training.T)))
        proposal_draws = training.mean(0) + rng.standard_normal(held_out_draws.shape) @ cholesky.T

        def compute_log_proposal(points: np.ndarray) -> np.ndarray:
            whitened = solve_triangular(cholesky, (points - training.mean(0)).T, lower=True)
            return norm.logpdf(whitened).sum(0) - np.log(np.diag(cholesky)).sum()

        posterior_log_ratios = (log_densities - compute_log_proposal(held_out_draws)).reshape(chain_count, -1)
        proposal_log_densities, _ = jax.device_get(self._evaluate_points(proposal_draws, data))
        proposal_log_ratios = proposal_log_densities - compute_log_proposal(proposal_draws)
        proposal_log_ratios[np.isnan(proposal_log_ratios)] = -np.inf
        log_ratios = posterior_log_ratios, proposal_log_ratios
        effective_sizes = _compute_effective_size(held_out_draws.reshape(chain_count, -1, size))
        log_evidence, error = _solve_bridge(*log_ratios, np.median(effective_sizes))
        discrepancy = _compute_discrepancy(*(array - log_evidence for array in log_ratios))
        warning = "" if error < _MAX_ERROR else f"its standard error is {error:.2f}, and may be more"
        if effective_sizes.min() < _MIN_EFFECTIVE_SIZE:
            warning = f"half of the draws have an effective sample size of only {effective_sizes.min():.0f}"
        evidence = Evidence(log_evidence - fixed_log_prior, error)
        return _BridgeResult(evidence, log_densities, warning, discrepancy)


def _compute_effective_size(chains: np.ndarray) -> np.ndarray:
    """Return the effective sample size, or the draw count if the estimate exceeds it, is negative or NaN."""
    with np.errstate(all="ignore"):
        return 1 / np.fmax(1 / effective_sample_size(chains), 1 / (chains.shape[0] * chains.shape[1]))


def _compute_discrepancy(posterior_log_ratios: np.ndarray, proposal_log_ratios: np.ndarray) -> float:
    """Return the distance, in standard errors, between two estimates that agree for draws of the posterior.

    Both estimate a mean under the bridge distribution, `posterior * proposal / (posterior + proposal)`: one
    from the draws, and one from the proposal. The arguments are `log(posterior / proposal)` at each.
    """
    means, variance = [], 0.0
    for log_ratios, sign in ((posterior_log_ratios, -1), (proposal_log_ratios[None], 1)):
        weights, statistic = expit(sign * log_ratios), expit(log_ratios)
        with np.errstate(all="ignore"):
            means.append((weights * statistic).sum() / weights.sum())
            residuals = weights * (statistic - means[-1]) / weights.mean()
        variance += residuals.var() / _compute_effective_size(residuals)
    return float(abs(means[0] - means[1]) / np.sqrt(variance))


def _solve_bridge(
    posterior_log_ratios: np.ndarray, proposal_log_ratios: np.ndarray, effective_size: float
) -> Evidence:
    """Solve for the evidence, given `log(density / proposal)` at the draws of each distribution."""
    log_odds = np.log(effective_size / len(proposal_log_ratios))

    def compute_weights(log_evidence: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the probability that each draw would be misclassified as one of the other distribution."""
        shift = log_odds - log_evidence
        return expit(-posterior_log_ratios - shift), expit(proposal_log_ratios + shift)

    def compute_residual(log_evidence: float) -> float:
        posterior_weights, proposal_weights = compute_weights(log_evidence)
        return effective_size * posterior_weights.mean() - proposal_weights.sum()

    lower = posterior_log_ratios.min() - 100
    upper = max(posterior_log_ratios.max(), proposal_log_ratios.max()) + 100
    if compute_residual(lower) >= 0:  # The proposal does not overlap the posterior.
        return Evidence(np.nan, np.inf)
    log_evidence = float(root_scalar(compute_residual, bracket=(lower, upper)).root)
    posterior_weights, proposal_weights = compute_weights(log_evidence)
    variance = (posterior_weights / posterior_weights.mean()).var()
    variance /= _compute_effective_size(posterior_weights)
    variance += (proposal_weights / proposal_weights.mean()).var() / len(proposal_weights)
    return Evidence(log_evidence, float(np.sqrt(variance)))
