"""NumPyro's primitives, and extreme weights, against analytic results."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from distribution_assertions import P, assert_distribution, assert_model_matches
from gricean.inference import Choice, infer, require
from numpyro import factor, handlers, sample


def test_a_plate_of_observations_as_long_as_the_support(pick):
    @infer
    def model(p):
        bias = pick("bias", [0.2, 0.5, 1.0], [p, 1, 1])
        with numpyro.plate("tosses", 3):
            sample("toss", dist.Bernoulli(bias), obs=np.array([1, 0, 1]))
        return bias

    assert_model_matches(model, lambda p: {0.2: p * 0.2 * 0.8 * 0.2, 0.5: 0.125, 1.0: 0})


def test_a_plate_of_labels_observed_from_a_nested_result(pick):
    @infer
    def speaker(bias):
        return sample("word", Choice(["yes", "no"], [bias, 1 - bias]))

    @infer
    def model(p):
        bias = pick("bias", [0.2, 0.5], [p, 1])
        with numpyro.plate("answers", 2):
            sample("answer", speaker(bias), obs=np.array(["no", "no"]))
        return bias

    assert_model_matches(model, lambda p: {0.2: 0.64 * p, 0.5: 0.25})


def test_a_plate_of_latent_choices():
    @infer
    def model(p):
        with numpyro.plate("apples", 2):
            red = sample("red", dist.Bernoulli(p))
        return red.sum()

    assert_model_matches(model, lambda p: {0: (1 - p) ** 2, 1: 2 * p * (1 - p), 2: p**2})


def test_an_observation_outside_a_continuous_support(pick):
    @infer
    def model(p):
        width = pick("width", [1.0, 2.0, 4.0], [1, p, 1])
        sample("seen", dist.Uniform(0, width), obs=1.5)
        return width

    assert_model_matches(model, lambda p: {1.0: 0, 2.0: p / 2, 4.0: 1 / 4})


def test_continuous_observations_and_deterministic(pick):
    @infer
    def model(p):
        mean = numpyro.deterministic("mean", 2 * pick("x", [0, 1]))
        sample("y", dist.Normal(mean, 1), obs=jnp.array([p, 1.0]))
        return mean

    assert_model_matches(model, lambda p: {0: math.exp(-(p**2) / 2), 2: math.exp(-((p - 2) ** 2) / 2)})


def test_handlers_inside_a_model(flip):
    @infer
    def model(p):
        with handlers.scope(prefix="left"):
            x = flip("x", 0.5)
        with handlers.scope(prefix="right"), handlers.condition(data={"x": 1}):
            y = flip("x", 0.2 + 0.4 * x)
        with handlers.scale(scale=2.0):
            factor("twice", p * x)
        with handlers.mask(mask=False):
            factor("ignored", 5.0 * x)
        return x + y

    assert_model_matches(model, lambda p: {1: 0.2, 2: 0.6 * math.exp(2 * p)})


def test_outer_handlers_do_not_apply_inside_model(flip):
    @infer
    def model():
        x = flip("x", 0.5)
        factor("weight", x * math.log(3))
        return x

    with (
        handlers.trace() as trace,
        handlers.condition(data={"x": 0}),
        handlers.scale(scale=5.0),
        handlers.seed(rng_seed=0),
        numpyro.plate("outer", 4),
    ):
        answer = model()
    assert list(trace) == ["outer"]
    assert_distribution(answer, {0: 1, 1: 3})


def test_factor_of_minus_1000_in_every_execution(flip):
    @infer
    def model(p):
        x = flip("x", p)
        factor("penalty", -1000.0)
        factor("more", -1000.0 + x)
        return x

    assert model(P).log_evidence == pytest.approx(-2000 + math.log(1 - P + P * math.e), abs=1e-10)
    assert_model_matches(model, lambda p: {0: 1 - p, 1: p * math.e})


def test_probabilities_near_1e_minus_300(flip):
    @infer
    def model(p):
        a, b, c = flip("a", p * 1e-300), flip("b", 1e-300), sample("c", dist.Bernoulli(1e-300))
        require(a + b + c == 2)
        return a

    assert_model_matches(model, lambda p: {0: 1, 1: 2 * p})


@pytest.mark.parametrize(
    ("certain", "value"),
    [
        (lambda: dist.Bernoulli(0.0), 0),
        (lambda: dist.Bernoulli(1.0), 1),
        (lambda: dist.Binomial(3, 1.0), 3),
        (lambda: dist.Binomial(3, 0.0), 0),
        (lambda: dist.Categorical(np.array([0.0, 0.0, 1.0])), 2),
    ],
)
def test_numpyros_distributions_have_exact_zeros(certain, value):
    @infer
    def model():
        x = sample("x", certain())
        factor("temptation", 2000.0 * (x != value))
        return x

    assert model().prob(value) == 1
    assert all(model().log_prob(other) == -math.inf for other in range(4) if other != value)


def test_a_chosen_rate_of_0_or_1_has_exact_zeros(pick):
    @infer
    def model(p):
        rate = pick("rate", [0.0, 0.5, 1.0], [1, p, 1])
        sample("seen", dist.Binomial(3, rate), obs=3)
        return rate, sample("next", dist.Bernoulli(rate))

    assert_model_matches(
        model, lambda p: {(0.0, 0): 0, (0.5, 0): p / 16, (0.5, 1): p / 16, (1.0, 0): 0, (1.0, 1): 1}
    )


@pytest.mark.slow
def test_other_finite_distributions_of_numpyro():
    @infer
    def model(p):
        die = sample("die", dist.DiscreteUniform(1, 2))
        return 10 * die + sample("k", dist.BetaBinomial(p, 1.0, 1))

    assert_model_matches(model, lambda p: {10: 1, 11: p, 20: 1, 21: p})


@pytest.mark.slow
def test_very_small_weights_in_single_precision(single_precision):
    @infer
    def model():
        digits = [sample(f"digit {i}", Choice(range(10))) for i in range(5)]
        factor("small", -1e6 - sum(digits))
        return digits[0]

    np.testing.assert_allclose(model().probs, jax.nn.softmax(-np.arange(10.0)), rtol=1e-5)


def test_weights_that_cancel_in_compiled_single_precision(single_precision):
    @infer
    def model(alpha):
        a, b = sample("a", Choice(range(30))), sample("b", Choice(range(30)))
        factor("one way", -1e4 * a - 0.1 * b)
        factor("the other", -1e4 * (29 - a))
        factor("traced", alpha * b)
        return b

    np.testing.assert_allclose(jax.jit(model)(0.03).probs, jax.nn.softmax(-0.07 * np.arange(30)), rtol=1e-5)
