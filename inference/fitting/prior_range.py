"""The location and scale of each parameter's prior, in unconstrained coordinates.

Both are computed from the log density and its gradient. This supports priors without a sampler, and compiles
in a twentieth of the time of a gamma sampler.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.primitives import Messenger
from scipy.special import logit

from .modes import Objective, minimize_lbfgs
from .programs import compile_function

_LOGISTIC_SCALE = 1.6
"""The result of `_find_scale` for the standard logistic distribution, an unconstrained uniform prior."""


class PriorRange(NamedTuple):
    """Approximate marginal priors, with an element for each unconstrained coordinate."""

    location: np.ndarray
    scale: np.ndarray
    is_real: np.ndarray
    """Whether the coordinate is the parameter itself, and not its log or logit."""
    width: dict[str, float]
    """For each parameter, the largest change in its own units between one scale below and above the mode."""

    def compute_quantiles(self, probabilities: np.ndarray | float) -> np.ndarray:
        """Return the quantiles of a logistic approximation, at `probabilities`."""
        return self.location + self.scale * logit(probabilities) / _LOGISTIC_SCALE

    def compute_wide_quantiles(self, probabilities: np.ndarray) -> np.ndarray:
        """Return quantiles that are evenly spaced in the log of the distance, far into the prior's tails."""
        radius = np.where(self.is_real, np.maximum(1e6, 100 * self.scale), 12)
        return self.location + np.sinh((2 * probabilities - 1) * np.arcsinh(radius))


class _AllPriorsCollected(BaseException):
    """Stops a model after its last parameter, so that its @infer models are not traced again."""


class _PriorCollector(Messenger):
    def __init__(self, names: Collection[str]) -> None:
        super().__init__()
        self.names = names
        self.priors: dict[str, Distribution] = {}

    def postprocess_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and msg["name"] in self.names:
            self.priors[msg["name"]] = msg["fn"]
            if len(self.priors) == len(self.names):
                raise _AllPriorsCollected


def estimate_prior_range(
    run_model: Callable[[dict[str, jax.Array]], object], indices: Mapping[str, np.ndarray]
) -> PriorRange:
    """Return the range of every prior, including the spread that earlier parameters add to it.

    Args:
        run_model: Runs the model at unconstrained parameter values.
        indices: Each parameter's indices in the unconstrained vector, in the order of sampling.
    """
    if not indices:
        return PriorRange(np.zeros(0), np.zeros(0), np.zeros(0, bool), {})
    size = sum(index.size for index in indices.values())
    location, scale, is_real = np.zeros(size), np.zeros(size), np.zeros(size, bool)

    def trace_priors(position: jax.Array) -> dict[str, tuple[tuple[jax.Array, jax.Array], jax.Array]]:
        params = {name: position[index] for name, index in indices.items()}
        collector = _PriorCollector(indices)
        with suppress(_AllPriorsCollected), collector:
            run_model(params)
        for name, prior in collector.priors.items():
            is_real[indices[name]] = _has_real_support(prior)
        return {
            name: jax.value_and_grad(partial(_compute_energy, prior), has_aux=True)(params[name])
            for name, prior in collector.priors.items()
        }

    evaluate_priors = compile_function(trace_priors, location)

    def locate_prior(name: str, position: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mode and scale of one prior, given the earlier parameters in `position`."""

        def compute_energy(unconstrained: np.ndarray) -> tuple[float, np.ndarray]:
            position[indices[name].ravel()] = unconstrained
            (energy, _), gradient = evaluate_priors(position)[name]
            return float(energy), np.asarray(gradient, float).ravel()

        mode = minimize_lbfgs(compute_energy, np.zeros(indices[name].size), gtol=0, ftol=1e-12, maxfun=200).x
        conditional_scale = _find_scale(compute_energy, mode)
        is_proper = np.isfinite(conditional_scale)
        return np.where(is_proper, mode, 0), np.where(is_proper, conditional_scale, 1)

    for name, index in indices.items():
        if index.size:
            mode, _ = locate_prior(name, location.copy())
            shifted_mode, shifted_scale = locate_prior(name, location + scale)
            location[index.ravel()] = mode
            scale[index.ravel()] = np.hypot(shifted_scale, shifted_mode - mode)
    lower, upper = (jax.device_get(evaluate_priors(location + sign * scale)) for sign in (-1, 1))
    width = {name: float(abs(upper[name][0][1] - lower[name][0][1]).max(initial=0)) for name in indices}
    return PriorRange(location, scale, is_real, width)


def _has_real_support(prior: Distribution) -> bool:
    support = prior.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return isinstance(support, type(constraints.real))


def _compute_energy(prior: Distribution, unconstrained: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return minus the log density at `unconstrained`, and the constrained value."""
    transform = biject_to(prior.support)
    value = transform(unconstrained)
    log_jacobian = jnp.sum(transform.log_abs_det_jacobian(unconstrained, value))
    return -jnp.sum(prior.log_prob(value)) - log_jacobian, value


def _find_scale(compute_energy: Objective, mode: np.ndarray) -> np.ndarray:
    """Return the distance at which distance times slope is 1: a normal's standard deviation, or NaN."""
    scale = np.full(len(mode), np.nan)
    for distance in 2.0 ** np.arange(-20, 50):
        with np.errstate(all="ignore"):
            product = distance * (compute_energy(mode + distance)[1] - compute_energy(mode - distance)[1]) / 2
            is_new = np.isnan(scale) & (product >= 1)
            scale[is_new] = distance / np.sqrt(np.minimum(product[is_new], 4))
        if not np.isnan(scale).any():
            break
    return scale
