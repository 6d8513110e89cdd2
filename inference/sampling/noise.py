"""Computes the value of a continuous or unbounded site from standard normal noise."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.core import eval_context
from scipy import special

from ..diagnostics.errors import ModelError
from ..distributions.choice import Choice
from ..distributions.normalization import unwrap_latent
from ..distributions.overrides import find_overrides
from ..ir.axes import Axes
from ..ir.graph import get_current_graph, is_opaque
from ..ir.node import Node
from ..ir.ops import Array, Shape
from .gradients import iterate_traced_ancestors
from .particles import check_axes

_TINY, _MAX_PROB = np.finfo(float).tiny, 1 - np.finfo(float).epsneg


class _TracedParameterError(Exception):
    """A NumPy function would need the value of a traced parameter."""


class SiteSampler:
    """Samples one site. Values have the particle axis in `axes`, or else belong to a single particle."""

    def __init__(self, name: str, axes: Axes, draw_noise: Callable[[str, Shape], float | np.ndarray]) -> None:
        self._name, self._axes, self._draw_noise = name, axes, partial(draw_noise, name)

    def sample_value(self, distribution: dist.Distribution, shape: Shape) -> Array:
        base = distribution if type(distribution) in _SAMPLERS else unwrap_latent(self._name, distribution)
        overrides = find_overrides(type(base))
        if isinstance(base, dist.ImproperUniform) or ("log_prob" in overrides and "sample" not in overrides):
            raise ModelError(
                f"{type(base).__name__} at site {self._name!r} has no sampler that matches its log_prob. "
                "Sample from a proper distribution, and put any extra weight in numpyro.factor."
            )
        with suppress(_TracedParameterError):
            if type(base) in _SAMPLERS:
                return _SAMPLERS[type(base)](base, partial(self._transform_noise, shape))
        batch_shape = shape[: len(shape) - base.event_dim]
        if isinstance(base, dist.TransformedDistribution) and not overrides:
            value = self.sample_value(base.base_dist, batch_shape + base.base_dist.event_shape)
            for transform in base.transforms:
                value = cast(Array, transform(value))
            return value
        if not (overrides or isinstance(base, Choice) or base.is_discrete or base.event_shape):
            with suppress(NotImplementedError, ImportError):
                base.icdf(0.5)  # The noise must be drawn only once.
                return cast(Array, base.icdf(self._transform_noise(shape, self._convert_to_quantile_level)))
        return self._call_sampler(base.expand(batch_shape))

    def _transform_noise(
        self, shape: Shape, function: Callable[..., np.ndarray], *parameters: object
    ) -> Array:
        """Return the NumPy `function` of new noise of `shape` and of the concrete `parameters`."""
        arrays = []
        for parameter in parameters:
            check_axes(parameter, self._axes)
            if is_opaque(parameter):
                raise _TracedParameterError
            is_node = type(parameter) is Node
            arrays.append(parameter.align_data(self._axes, len(shape)) if is_node else np.asarray(parameter))
        data = function(self._draw_noise(shape), *arrays)
        return get_current_graph().make_constant(data, self._axes) if self._axes else data

    def _convert_to_quantile_level(self, noise: np.ndarray) -> np.ndarray:
        if np.any(special.ndtr(noise) > 1 - 1e-14):
            raise ModelError(
                f"The posterior of site {self._name!r} is beyond the quantile 1 - 1e-14 of its prior, where "
                "it cannot be resolved. Widen the prior."
            )
        return special.ndtr(noise)

    def _call_sampler(self, distribution: dist.Distribution) -> Array:
        """Call the distribution's own sampler, with the bits of the noise as its key."""
        graph, noise = get_current_graph(), np.asarray(self._draw_noise(()))
        key_data = graph.make_constant(noise[..., None].view(np.uint32), self._axes)
        key = graph.lift_value(jax.random.wrap_key_data(key_data, impl="threefry2x32"))
        value = graph.lift_value(distribution.sample(key))
        check_axes(value, self._axes)
        if not any(node.op is None for node in iterate_traced_ancestors([value])):
            with eval_context():
                data = np.asarray(graph.evaluate_nodes([value])[0])
            return graph.make_constant(data, value.axes)
        if not distribution.has_rsample:
            raise ModelError(
                f"{type(distribution).__name__} at site {self._name!r} has a traced parameter, but its "
                "samples have no derivative. Sample from a distribution with fixed parameters, and add the "
                "difference of the log_probs with numpyro.factor."
            )
        return value


def _compute_log_gamma(noise: np.ndarray, concentration: np.ndarray) -> np.ndarray:
    """Return the log of a quantile of the standard gamma distribution, accurately in both tails."""
    noise, concentration = np.broadcast_arrays(noise, concentration)
    is_extreme, quantile = noise > 4, np.asarray(special.gammaincinv(concentration, special.ndtr(noise)))
    quantile[is_extreme] = special.gammainccinv(concentration[is_extreme], special.ndtr(-noise[is_extreme]))
    log_small_quantile = (special.log_ndtr(noise) + special.gammaln(concentration + 1)) / concentration
    return np.where(quantile < 1e-20, log_small_quantile, np.log(quantile))


def _compute_gamma(noise: np.ndarray, concentration: np.ndarray) -> np.ndarray:
    return np.maximum(np.exp(_compute_log_gamma(noise, concentration)), _TINY)


def _compute_dirichlet(noise: np.ndarray, concentration: np.ndarray) -> np.ndarray:
    return special.softmax(_compute_log_gamma(noise, concentration), -1).clip(_TINY, _MAX_PROB)


def _compute_beta(noise: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return special.betaincinv(first, second, special.ndtr(noise)).clip(_TINY, _MAX_PROB)


def _compute_student(noise: np.ndarray, degrees: np.ndarray) -> np.ndarray:
    return np.copysign(special.stdtrit(degrees, special.ndtr(-abs(noise))), noise)


def _compute_exponential(noise: np.ndarray) -> np.ndarray:
    return -special.log_ndtr(-noise)


def _compute_geometric(noise: np.ndarray, prob: np.ndarray) -> np.ndarray:
    return np.floor(_compute_exponential(noise) / -np.log1p(-prob)).astype(int)


def _compute_poisson(noise: np.ndarray, rate: np.ndarray) -> np.ndarray:
    """Return the least count whose upper tail is at most that of `noise`, starting from its approximation."""
    tail, count = special.ndtr(-noise), np.maximum(np.floor(rate + np.sqrt(rate) * noise), 0)
    while True:
        step = 1 * (special.pdtrc(count, rate) > tail) - 1 * (special.pdtrc(count - 1, rate) <= tail)
        if not np.any(step):
            return count.astype(int)
        count = count + step


_SAMPLERS: dict[type, Callable[[Any, Callable[..., Array]], Array]] = {
    dist.Normal: lambda normal, draw: normal.loc + normal.scale * draw(np.positive),
    dist.HalfNormal: lambda normal, draw: normal.scale * draw(np.abs),
    dist.MultivariateNormal: lambda normal, draw: (
        normal.loc + jnp.matvec(normal.scale_tril, draw(np.positive))
    ),
    dist.StudentT: lambda student, draw: student.loc + student.scale * draw(_compute_student, student.df),
    dist.Uniform: lambda uniform, draw: uniform.low + (uniform.high - uniform.low) * draw(special.ndtr),
    dist.Exponential: lambda exponential, draw: draw(_compute_exponential) / exponential.rate,
    dist.Gamma: lambda gamma, draw: draw(_compute_gamma, gamma.concentration) / gamma.rate,
    dist.Beta: lambda beta, draw: draw(_compute_beta, beta.concentration1, beta.concentration0),
    dist.Dirichlet: lambda dirichlet, draw: draw(_compute_dirichlet, dirichlet.concentration),
    dist.GeometricProbs: lambda geometric, draw: draw(_compute_geometric, geometric.probs),
    dist.Poisson: lambda poisson, draw: draw(_compute_poisson, poisson.rate),
}
"""These need no compilation, and a small change of the noise gives a small change of the value."""
