"""Deeply nested models, against analytic results."""

from collections import Counter

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from distribution_assertions import assert_distribution, assert_model_matches
from gricean.inference import infer, require
from numpyro import factor, sample


def create_hat_game(pick):
    """Word 0 is true of states 0 and 1, and word 1 only of 1. At depth n, L(1 | 0) = 1 / (2n + 2)."""
    execution_counts = Counter()

    @infer
    def listener(word, depth, alpha):
        execution_counts[depth] += 1
        state = pick("state", [0, 1])
        if depth == 0:
            require(state >= word)
        else:
            sample("heard", speaker(state, depth, alpha), obs=word)
        return state

    @infer
    def speaker(state, depth, alpha):
        word = pick("word", [0, 1])
        factor("utility", alpha * listener(word, depth - 1, alpha).log_prob(state))
        return word

    return listener, execution_counts


@pytest.mark.slow
def test_execution_count_per_level_is_bounded(kind, pick):
    depth = 2000 if kind is list else 150
    listener, execution_counts = create_hat_game(pick)
    assert listener(0, depth, 1.0).prob(1) == pytest.approx(1 / (2 * depth + 2), rel=1e-9)
    assert max(execution_counts.values()) <= 8


@pytest.mark.slow
def test_gradient_through_many_levels(pick):
    listener, _ = create_hat_game(pick)

    def compute_expected_weights(p):
        state_one_prob = 0.5
        for _ in range(6):
            word_zero_prob = state_one_prob**p / (state_one_prob**p + 1)
            state_one_prob = word_zero_prob / (word_zero_prob + 1)
        return {0: 1 - state_one_prob, 1: state_one_prob}

    assert_model_matches(lambda p: listener(0, 6, p), compute_expected_weights)


def test_deep_recursion_passes_position_as_argument(kind, pick):
    depth = 1500 if kind is list else 120

    @infer
    def walk(position, steps):
        if steps == 0:
            return position
        moved = (position + pick("step", [0, 1], [0.999, 0.001])) % 2
        return sample("end", walk(moved, steps - 1))

    assert walk(0, depth).prob(0) == pytest.approx((1 + 0.998**depth) / 2, rel=1e-9)


def test_long_chain_of_array_sites_matches_forward_algorithm():
    transitions = jnp.array([[0.9, 0.1], [0.2, 0.8]])

    @infer
    def model():
        state = 0
        for t in range(40):
            state = sample(f"state {t}", dist.Categorical(transitions[state]))
            sample(f"seen {t}", dist.Bernoulli(0.2 + 0.6 * state), obs=1)
        return state

    forward_weights = np.linalg.matrix_power(transitions * np.array([0.2, 0.8]), 40)
    assert_distribution(model(), dict(enumerate(forward_weights[0])))
