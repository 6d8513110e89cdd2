"""`over` sorts unique rows by group, and computes a list's traced weights as one array."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, infer, per, require, temper
from gricean.inference.fitting.density import Density
from jax.scipy.special import logsumexp
from numpyro import factor, sample
from quick_jit import quick_jit
from scipy.special import softmax

OPTION_COUNTS = [3, 1, 4, 3, 2, 4]
FEATURES = np.array([0.5, -1.0, 2.0, 1.5, 0.25, -0.75])
PRIORS = np.array([1.0, 4.0, 2.0, 4.0])
UTILITIES = {
    "shared parameter": lambda option, alpha, cost, feature: alpha * jnp.sin(cost * (option + 1)) - cost,
    "row feature": lambda option, alpha, cost, feature: alpha * jnp.cos(feature * (option + 1)),
    "zero probability": lambda option, alpha, cost, feature: temper(
        jnp.where(cost * option == cost, -jnp.inf, cost * option), alpha
    ),
    "equal weights": lambda option, alpha, cost, feature: alpha * cost,
    "different operations": lambda option, alpha, cost, feature: alpha * cost if option else alpha + feature,
    "constant option": lambda option, alpha, cost, feature: alpha * cost * option if option else 0.5,
}


@pytest.mark.slow
@pytest.mark.parametrize("compute_utility", UTILITIES.values(), ids=UTILITIES)
def test_traced_rows_with_different_option_counts_match_a_softmax_and_its_gradient(compute_utility):
    @infer
    def model(option_count, alpha, cost, feature):
        option = sample("option", Choice(range(option_count), PRIORS[:option_count]))
        factor("utility", compute_utility(option, alpha, cost, feature))
        return option

    def compute_actual(alpha, cost):
        batch = model.over({"option_count": OPTION_COUNTS, "alpha": alpha, "feature": FEATURES}, cost=cost)
        return batch.probs, batch.log_evidence

    def compute_expected(alpha, cost):
        utilities = [compute_utility(option, alpha, cost, FEATURES) + 0 * alpha for option in range(4)]
        priors = PRIORS * (np.arange(4) < np.array(OPTION_COUNTS)[:, None])
        log_priors = jnp.log(priors / priors.sum(1, keepdims=True))
        log_weights = jnp.stack(utilities, 1) + log_priors
        return jax.nn.softmax(log_weights), logsumexp(log_weights, 1)

    def differentiate_outputs(function):
        def compute_score(*parameters):
            probs, log_evidence = function(*parameters)
            return FEATURES @ (probs @ PRIORS + log_evidence), (probs, log_evidence)

        return quick_jit(jax.grad(compute_score, (0, 1), has_aux=True))(np.linspace(0, 2.5, 6), 0.7)

    actual, expected = (jax.tree.leaves(differentiate_outputs(f)) for f in (compute_actual, compute_expected))
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_array, expected_array, atol=1e-12, equal_nan=False)


def test_the_gradient_has_no_index_for_each_option_of_each_row():
    @infer
    def model(option_count, alpha, cost):
        option = sample("option", Choice(range(option_count), np.arange(1, option_count + 1)))
        factor("utility", alpha * jnp.sin(cost * option) - cost * option)
        return option

    def compute_score(alpha, cost):
        return model.over({"option_count": [4, 5, 6] * 50, "alpha": alpha}, cost=cost).log_prob(1).sum()

    text = jax.jit(jax.grad(compute_score, (0, 1))).lower(np.ones(150), 0.7).as_text()
    assert max(map(int, re.findall(r"tensor<(\d+)x1xi\d+>", text))) == 150


SIGNS = np.array([1.0, -1.0, 1.0, -1.0, 1.0])
SCALES = np.array([0.5, 1.0, 2.0, 1.0, 0.5])


def test_a_lapse_aligns_rows_that_rejected_executions_group_differently():
    @infer
    def model(sign, scale):
        option = sample("option", Choice([0, 1, 2]))
        require(option < 2)
        factor("utility", sign * scale * option)
        return 3 if option == 2 and sign < 0 else option

    batch = model.over({"sign": SIGNS, "scale": SCALES}).with_lapse(0.3)
    probs = 0.7 * softmax(np.outer(SIGNS * SCALES, [0, 1]), 1) + 0.1
    expected = np.column_stack([probs, 0.1 * (SIGNS > 0), 0.1 * (SIGNS < 0)])
    np.testing.assert_allclose(np.column_stack([batch.prob(value) for value in range(4)]), expected)


def test_a_discrete_parameter_aligns_rows_that_its_values_group_differently():
    @infer
    def model(sign, scale, strategy):
        option = sample("option", Choice([0, 1]))
        factor("utility", scale * option * (3 if strategy == "sign" and sign < 0 else 1))
        return option

    def analysis():
        strategy = per(list("abcde"), "strategy", Choice(["plain", "sign"]))
        batch = model.over({"sign": SIGNS, "scale": SCALES, "strategy": strategy})
        sample("unused", dist.Normal())
        sample("option", batch, obs=np.ones(5, int))

    terms = Density(analysis, (), {}).compute_terms(np.zeros(1))
    probs = 1 / (1 + np.exp(-SCALES * np.array([np.ones(5), np.where(SIGNS < 0, 3, 1)])))
    np.testing.assert_allclose(terms.log_likelihood["option"], np.log(probs.mean(0)))
