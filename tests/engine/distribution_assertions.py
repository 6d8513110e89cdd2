"""Assertions that compare a model's distribution with analytically derived weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quick_jit import quick_jit

P = 0.3


def list_weight_pairs(weights):
    return list(weights.items() if isinstance(weights, dict) else weights)


def normalize_weights(weights):
    weight_array = np.array([weight for _, weight in list_weight_pairs(weights)], float)
    return weight_array / weight_array.sum()


def assert_distribution(choice, weights):
    probs = [choice.prob(value) for value, _ in list_weight_pairs(weights)]
    np.testing.assert_allclose(probs, normalize_weights(weights), rtol=1e-10)


def assert_model_matches(model, weights):
    """Assert that `model(p)` equals the normalized `weights(p)`: eagerly, under jit and in its gradient."""
    assert_distribution(model(P), weights(P))
    values = [value for value, _ in list_weight_pairs(weights(P))]
    projection = np.cos(np.arange(len(values)))

    def compute_projected_probs(p):
        result = model(p)
        probs = jnp.array([result.prob(value) for value in values])
        return probs @ projection, probs

    gradient, probs = quick_jit(jax.grad(compute_projected_probs, has_aux=True))(P)
    np.testing.assert_allclose(probs, normalize_weights(weights(P)), rtol=1e-10)
    finite_difference = (
        (normalize_weights(weights(P + 1e-6)) - normalize_weights(weights(P - 1e-6))) @ projection / 2e-6
    )
    assert gradient == pytest.approx(finite_difference, abs=1e-8)
