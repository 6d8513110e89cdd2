"""Utilities over nested results that have zeros, against analytic results."""

import math

import jax.numpy as jnp
import numpyro.distributions as dist
import pytest
from distribution_assertions import assert_distribution, assert_model_matches
from gricean.inference import Choice, infer, require, temper
from numpyro import factor, sample


@pytest.mark.slow
def test_expected_utility(pick, at_least):
    @infer
    def model(p):
        floor = pick("floor", [0, 1, 2])
        factor("utility", p * at_least(1, p).expectation(at_least(floor, p).log_prob))
        return floor

    assert_model_matches(model, lambda p: {0: (2 + p) ** -p, 1: (1 + p) ** -p, 2: 0})


def test_an_expectation_skips_values_where_the_function_fails(pick, at_least):
    @infer
    def model(p):
        floor = pick("floor", [1, 2])
        factor("utility", at_least(floor, p).expectation(math.log))
        return floor

    assert_model_matches(model, lambda p: {1: 2 ** (1 / (1 + p)), 2: 2})


def test_kl_divergence(pick, at_least):
    @infer
    def model(p):
        floor = pick("floor", [0, 1, 2])
        factor("utility", -p * dist.kl_divergence(at_least(1, p), at_least(floor, p)))
        return floor

    assert_model_matches(model, lambda p: {0: ((1 + p) / (2 + p)) ** p, 1: 1, 2: 0})


@pytest.mark.slow
def test_information_gain(pick, at_least):
    @infer
    def model(p):
        floor = pick("floor", [0, 1, 2])
        factor("gain", at_least(0, p).entropy() - at_least(floor, p).entropy())
        return floor

    assert_model_matches(
        model, lambda p: {0: p ** (p / (2 + p)) / (2 + p), 1: p ** (p / (1 + p)) / (1 + p), 2: 1}
    )


@pytest.mark.slow
def test_expected_information_gain_of_a_question(pick):
    @infer
    def updated(cut, answer, p):
        x = pick("x", [0, 1, 2], [1, p, 1])
        require((x >= cut) == answer)
        return x

    @infer
    def answers(cut, p):
        return pick("x", [0, 1, 2], [1, p, 1]) >= cut

    @infer
    def model(p):
        cut = pick("cut", [0, 1])
        prior = Choice([0, 1, 2], [1, p, 1])
        factor("gain", answers(cut, p).expectation(lambda a: dist.kl_divergence(updated(cut, a, p), prior)))
        return cut

    assert_model_matches(model, lambda p: {0: 1, 1: (2 + p) / (1 + p) ** ((1 + p) / (2 + p))})


@pytest.mark.slow
@pytest.mark.parametrize(
    "utility",
    [
        lambda listener, p: p * listener.log_prob(1),
        lambda listener, p: temper(listener.log_prob(1), p),
        lambda listener, p: listener.log_prob(1) / (1 / p),
        lambda listener, p: p * jnp.log(listener.prob(1)),
        lambda listener, p: jnp.log(listener.prob(1) ** p),
    ],
    ids=["product", "temper", "temperature", "log of prob", "power"],
)
def test_softmax_formulations_handle_zero_probabilities(pick, at_least, utility):
    @infer
    def model(p):
        floor = pick("floor", [0, 1, 2])
        factor("utility", utility(at_least(floor, p), p))
        return floor

    assert_model_matches(model, lambda p: {0: (2 + p) ** -p, 1: (1 + p) ** -p, 2: 0})


@pytest.mark.slow
def test_a_speaker_written_as_a_choice_with_logits(kind, pick, at_least):
    def speaker(state, p):
        return Choice(kind([0, 1, 2]), logits=[p * at_least(u, p).log_prob(state) for u in range(3)])

    @infer
    def model(p):
        state = pick("state", [0, 1])
        sample("heard", speaker(state, p), obs=0)
        return state

    assert_model_matches(model, lambda p: {0: 1, 1: 1 / (1 + ((2 + p) / (1 + p)) ** p)})


def test_branching_on_a_nested_results_mode_and_probability(pick, at_least):
    @infer
    def model():
        belief = at_least(pick("floor", [0, 1, 2]), 3.0)
        return belief.mode, "sure" if belief.prob(belief.mode) > 0.7 else "unsure"

    assert_distribution(model(), {(1, "unsure"): 1, (1, "sure"): 1, (2, "sure"): 1})
