"""Random threshold games, against SciPy's quadrature."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, infer, require, temper
from numpyro import factor, sample
from quick_jit import quick_jit
from scipy import integrate, stats

TOLERANCE = 1e-5
PRIORS = [
    (lambda a, b: dist.Normal(a, b), lambda a, b: stats.norm(a, b)),
    (lambda a, b: dist.Laplace(a, b), lambda a, b: stats.laplace(a, b)),
    (lambda a, b: dist.Gamma(a, b), lambda a, b: stats.gamma(a, scale=1 / b)),
    (lambda a, b: dist.Beta(a, b + 0.5), lambda a, b: stats.beta(a, b + 0.5)),
    (lambda a, b: dist.LogNormal(a - 1, b / 2), lambda a, b: stats.lognorm(b / 2, scale=np.exp(a - 1))),
    (lambda a, b: dist.Uniform(-a, b + 1), lambda a, b: stats.uniform(-a, a + b + 1)),
]
# Whether a word is true of x, given a threshold and a width, and the interval in which it is.
MEANINGS = [
    (lambda x, t, w: x > t + w / 9, lambda t, w: (t + w / 9, np.inf)),
    (lambda x, t, w: not 2 * x - w / 9 > 2 * t, lambda t, w: (-np.inf, t + w / 18)),
    (lambda x, t, w: abs(x - t) < w, lambda t, w: (t - w, t + w)),
    (lambda x, t, w: jnp.where(t - w < x, x < t, False), lambda t, w: (t - w, t)),
]


class Game:
    def __init__(self, seed):
        rng = np.random.default_rng(seed)
        self.prior, self.reference_prior = PRIORS[seed % len(PRIORS)]
        self.meaning, self.interval = MEANINGS[rng.integers(len(MEANINGS))]
        self.params = rng.uniform([0.4, 0.4, 0.05, 0.5], [2, 2, 0.5, 4])
        self.low, self.high = self.reference_prior(*self.params[:2]).ppf(rng.uniform([0.1, 0.6], [0.4, 0.8]))
        self.cost = rng.uniform(0, 3)

    def listener(self, params):
        a, b, width, alpha = params

        @infer
        def literal(word, theta):
            x = sample("x", self.prior(a, b))
            require(word == "silence" or self.meaning(x, theta, width))
            return x

        @infer
        def speaker(x, theta):
            word = sample("word", Choice(["vague", "silence"]))
            factor("utility", temper(literal(word, theta).log_prob(x), alpha) - self.cost * (word == "vague"))
            return word

        @infer
        def listener():
            x, theta = sample("x", self.prior(a, b)), sample("theta", dist.Uniform(self.low, self.high))
            sample("heard", speaker(x, theta), obs="vague")
            return {"x": x, "theta": theta}

        return listener()

    def compute_expected(self, params):
        """Return the log evidence and the threshold's mean and sd. The prior cancels in the speaker."""
        a, b, width, alpha = params
        prior = self.reference_prior(a, b)

        def weights(theta):
            mass = np.diff(prior.cdf(self.interval(theta, width)))[0]
            return mass / (1 + np.exp(self.cost) * mass**alpha) * theta ** np.arange(3)

        total, first, second = integrate.quad_vec(weights, self.low, self.high, epsrel=1e-11)[0]
        mean = first / total
        return np.array([np.log(total / (self.high - self.low)), mean, (second / total - mean**2) ** 0.5])


@pytest.mark.parametrize("seed", range(24))
def test_values_are_within_the_tolerance_and_near_the_estimated_error(seed):
    game = Game(seed)
    result, (log_evidence, mean, sd) = game.listener(game.params), game.compute_expected(game.params)
    assert abs(result.log_evidence - log_evidence) <= result.error + 1e-10 <= TOLERANCE
    assert abs(result.marginal("theta").mean - mean) <= TOLERANCE * sd


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_gradients_match_finite_differences(seed):
    game, step = Game(seed), 1e-4
    perturbed_log_evidences = [
        [game.compute_expected(game.params + sign * step * unit)[0] for sign in (1, -1)] for unit in np.eye(4)
    ]
    gradient = quick_jit(jax.grad(lambda params: game.listener(params).log_evidence))(game.params)
    assert np.array(gradient) == pytest.approx(
        np.subtract(*np.transpose(perturbed_log_evidences)) / (2 * step), abs=TOLERANCE, rel=TOLERANCE
    )
