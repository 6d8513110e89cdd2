"""The compiler batches equal operations, so that XLA has few kernels to compile."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gricean.inference import Choice, infer
from numpyro import factor, sample
from quick_jit import quick_jit
from scipy.special import softmax


def count_operations(function, name):
    return len(re.findall(rf"stablehlo\.{name}\b", jax.jit(function).lower(1.0).as_text()))


def test_equal_operations_at_different_depths_are_batched():
    @infer
    def model(alpha):
        depth, score = sample("depth", Choice([1, 2, 3])), alpha
        for _ in range(depth):
            score = jnp.cos(score)
        factor("score", jnp.sin(score))
        return depth

    assert count_operations(lambda alpha: model(alpha).probs, "sine") == 1
    scores = np.sin([np.cos(0.3), np.cos(np.cos(0.3)), np.cos(np.cos(np.cos(0.3)))])
    np.testing.assert_allclose(quick_jit(lambda alpha: model(alpha).probs)(0.3), softmax(scores))


def test_gathers_do_not_grow_with_the_count_of_traced_values():
    def compute_means(alpha, value_count):
        @infer
        def compute_payoff(state):
            return alpha * ((state + 2) * sample("outcome", Choice(list(range(value_count)))) % 23)

        return infer(lambda: compute_payoff(sample("state", Choice([0, 1, 2]))).mean)().mean

    few, many = (count_operations(lambda alpha, n=n: compute_means(alpha, n), "gather") for n in (4, 16))
    assert many <= few
    expected = np.mean(np.arange(2, 5)[:, None] * np.arange(16) % 23)
    assert quick_jit(jax.value_and_grad(compute_means), static_argnums=1)(2.0, 16) == pytest.approx(
        (2 * expected, expected)
    )


def test_stacked_scalars_and_keys_keep_their_order():
    def compute_score(alpha, keys):
        noise = jax.vmap(jax.random.uniform)(jnp.stack([keys[1], keys[0], keys[1]]))
        return (
            jnp.concatenate([jnp.stack([alpha])[None], jnp.ones((1, 1)), alpha[None, None] ** 2], 1) @ noise
        )

    arguments = jnp.array(0.5), jax.random.split(jax.random.key(0))
    model = infer(lambda alpha, keys: compute_score(alpha, keys)[0])
    actual = quick_jit(lambda *inputs: model(*inputs).mean)(*arguments)
    assert actual == pytest.approx(quick_jit(compute_score)(*arguments)[0])
