"""Branches, loops and rejected executions, against analytic results."""

import math

import jax.numpy as jnp
import numpyro.distributions as dist
import pytest
from distribution_assertions import assert_distribution, assert_model_matches
from gricean.inference import Choice, infer, require
from numpyro import factor, sample


def test_a_choice_on_one_branch_only(pick, flip):
    @infer
    def model(p):
        if flip("wonky", p):
            return pick("die", [1, 2, 3])
        return 1

    assert_model_matches(model, lambda p: {1: 1 - p + p / 3, 2: p / 3, 3: p / 3})


@pytest.mark.slow
def test_one_site_name_with_a_support_for_each_branch(pick, flip):
    @infer
    def model(p):
        return pick("x", [1, 2]) if flip("low", p) else pick("x", [2, 3, 4])

    assert_model_matches(model, lambda p: {1: p / 2, 2: p / 2 + (1 - p) / 3, 3: (1 - p) / 3, 4: (1 - p) / 3})


def test_a_support_whose_size_depends_on_an_earlier_choice(pick):
    @infer
    def model(p):
        n = pick("n", [1, 3], [p, 1 - p])
        return pick("k", range(n))

    assert_model_matches(model, lambda p: {0: p + (1 - p) / 3, 1: (1 - p) / 3, 2: (1 - p) / 3})


def test_a_support_whose_values_depend_on_an_earlier_choice(flip):
    @infer
    def model(p):
        x = flip("x", p)
        return sample("y", Choice([x, x + 1])), sample("z", Choice(x * jnp.array([1, 1])))

    assert_model_matches(model, lambda p: {(0, 0): 1 - p, (1, 0): 1 - p, (1, 1): p, (2, 1): p})


def test_a_binomial_whose_count_was_chosen(pick):
    @infer
    def model(p):
        return sample("k", dist.Binomial(pick("n", [1, 2]), p))

    assert_model_matches(model, lambda p: {0: 1 - p + (1 - p) ** 2, 1: p + 2 * p * (1 - p), 2: p**2})


def test_recursive_helper_with_varying_site_count(flip):
    def failures(p, n=0):
        return n if n == 3 or flip(f"stop {n}", p) else failures(p, n + 1)

    assert_model_matches(
        infer(failures), lambda p: {0: p, 1: (1 - p) * p, 2: (1 - p) ** 2 * p, 3: (1 - p) ** 3}
    )


@pytest.mark.slow
def test_loop_length_depends_on_earlier_choice(pick, flip):
    @infer
    def model(p):
        return sum(flip(f"coin {i}", p) for i in range(pick("n", [0, 2])))

    assert_model_matches(model, lambda p: {0: 1 + (1 - p) ** 2, 1: 2 * p * (1 - p), 2: p**2})


def test_a_choice_after_an_observation(flip):
    @infer
    def model(p):
        rain = flip("rain", p)
        sample("wet", dist.Bernoulli(0.2 + 0.6 * rain), obs=1)
        return rain + flip("sprinkler", 0.5)

    assert_model_matches(model, lambda p: {0: 0.2 * (1 - p), 1: 0.2 * (1 - p) + 0.8 * p, 2: 0.8 * p})


def test_many_observations(pick):
    @infer
    def model(p):
        bias = pick("bias", [0.4, 0.6], [p, 1 - p])
        for i in range(101):
            sample(f"toss {i}", dist.Bernoulli(bias), obs=i % 2)
        return bias

    assert_model_matches(model, lambda p: {0.4: 0.6 * p, 0.6: 0.4 * (1 - p)})


def test_many_observations_do_not_underflow(pick):
    @infer
    def model():
        bias = pick("bias", [0.4, 0.6])
        for i in range(1201):
            sample(f"toss {i}", Choice(["tails", "heads"], [1 - bias, bias]), obs=["tails", "heads"][i % 2])
        return bias

    result = model()
    assert_distribution(result, {0.4: 0.6, 0.6: 0.4})
    assert result.log_evidence == pytest.approx(600 * math.log(0.24) + math.log(0.5))


def test_rejected_execution_neither_raises_nor_propagates_nan(pick):
    @infer
    def model(p):
        x = pick("x", [0, 1, 2])
        require(x > 0)
        factor("weight", jnp.log(p / x) + jnp.sqrt(x * p))
        return {1: "one", 2: "two"}[x]

    assert_model_matches(model, lambda p: {"one": math.exp(p**0.5), "two": math.exp((2 * p) ** 0.5) / 2})


def test_zero_weight_value_is_not_enumerated(pick):
    @infer
    def model(p):
        return math.log(pick("x", [0, 1, 2], [0, p, 1]))

    assert_model_matches(model, lambda p: {0.0: p, math.log(2): 1})


def test_except_clause_does_not_cancel_rejection(pick):
    @infer
    def model(p):
        x = pick("x", [0, 1, 2], [1, p, 1])
        try:
            require(x > 0)
            return ["a", "b"][x]
        except Exception:
            return "beyond"

    assert_model_matches(model, lambda p: {"a": 0, "b": p, "beyond": 1})
