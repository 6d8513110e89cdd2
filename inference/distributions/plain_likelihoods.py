"""Scores a plain number under a common distribution whose parameters are plain numbers.

Sequential executions score each of their observations anew, and a graph takes milliseconds for each.
A formula returns None for a value at or near the edge of the support, which the general rules then score.
"""

import math
from collections.abc import Callable

import numpyro.distributions as dist
from scipy.special import betaln

from ..sum_product.log_weights import LOG_ZERO, NUMBER_TYPES

_LOG_SQRT_TAU = math.log(math.tau) / 2
_MAX_MAGNITUDE = 1e100
_EDGE_TOLERANCE = 1e-9


def compute_plain_log_prob(distribution: dist.Distribution, value: object) -> float | None:
    """Return the log-probability of `value`, or None if that needs a graph."""
    if type(distribution) not in _FORMULAS:
        return None
    attributes = vars(distribution)
    if "log_prob" in attributes:
        return None  # Validation replaces `log_prob` if a parameter is invalid.
    formula, *names = _FORMULAS[type(distribution)]
    numbers = [value, *map(attributes.get, names)]
    if not all(isinstance(number, NUMBER_TYPES) and abs(number) < _MAX_MAGNITUDE for number in numbers):
        return None
    return formula(*map(float, numbers))


def _score_normal(value: float, loc: float, scale: float) -> float | None:
    if scale < 1 / _MAX_MAGNITUDE:
        return None
    deviation = (value - loc) / scale
    return -deviation * deviation / 2 - math.log(scale) - _LOG_SQRT_TAU


def _score_uniform(value: float, low: float, high: float) -> float | None:
    if low < value < high:
        return -math.log(high - low)
    is_outside = max(low - value, value - high) > _EDGE_TOLERANCE * (1 + abs(value))
    return LOG_ZERO if is_outside and low < high else None


def _score_gamma(value: float, rate: float, concentration: float = 1.0) -> float | None:
    if min(value, rate, concentration) < _EDGE_TOLERANCE:
        return None
    log_normalizer = math.lgamma(concentration) - concentration * math.log(rate)
    return (concentration - 1) * math.log(value) - rate * value - log_normalizer


def _score_beta(value: float, first: float, second: float) -> float | None:
    if min(value, 1 - value, first, second) < _EDGE_TOLERANCE:
        return None
    return (first - 1) * math.log(value) + (second - 1) * math.log1p(-value) - float(betaln(first, second))


def _score_poisson(count: float, rate: float) -> float | None:
    if not (count.is_integer() and count >= 0 and rate > 0):
        return None
    return count * math.log(rate) - rate - math.lgamma(count + 1)


def _score_binomial(count: float, total_count: float, prob: float) -> float | None:
    if not (count.is_integer() and total_count.is_integer() and 0 <= count <= total_count and 0 < prob < 1):
        return None
    failures = total_count - count
    log_permutations = math.lgamma(total_count + 1) - math.lgamma(count + 1) - math.lgamma(failures + 1)
    return log_permutations + count * math.log(prob) + failures * math.log1p(-prob)


_FORMULAS: dict[type, tuple[Callable[..., float | None], *tuple[str, ...]]] = {
    dist.Normal: (_score_normal, "loc", "scale"),
    dist.Uniform: (_score_uniform, "low", "high"),
    dist.Exponential: (_score_gamma, "rate"),
    dist.Gamma: (_score_gamma, "rate", "concentration"),
    dist.Beta: (_score_beta, "concentration1", "concentration0"),
    dist.Poisson: (_score_poisson, "rate"),
    dist.BinomialProbs: (_score_binomial, "total_count", "probs"),
}
"""Each formula, with the attributes that it takes after the value."""
