"""The optimized contractions of compiled programs, against reference implementations in log space."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gricean.inference import Choice, infer, require, temper
from gricean.inference.options import Tuning, use_tuning
from gricean.inference.sum_product import contractions
from gricean.models import rsa
from jax.scipy.special import logsumexp
from numpyro import factor, sample

N = 12
ITEMS = np.arange(N)
NUMPY_CONTRACTIONS = Tuning(max_folded_elements=N**2)
FINITE_LOG_ZERO = -1e300
"""Replaces −inf in the reference implementations, whose gradients would otherwise be NaN."""


def create_log_weights(seed, spread, zeros, count=3):
    rng = np.random.default_rng(seed)
    return np.where(rng.random((count, N, N)) < zeros, -np.inf, spread * rng.normal(size=(count, N, N)))


def scale_log_weights(table, alpha):
    return jnp.where(np.isinf(table), FINITE_LOG_ZERO, alpha * np.where(np.isinf(table), 0, table))


def product(x, alpha):
    """log Σⱼ exp(α x₀[i, j] + α x₁[j, k]), as the evidence and the table of a model over i and k."""

    @infer
    def model():
        i, j, k = (sample(name, Choice(ITEMS)) for name in "ijk")
        factor("first", temper(jnp.asarray(x[0])[i, j], alpha))
        factor("second", temper(jnp.asarray(x[1])[j, k], alpha))
        return i, k

    return model().logits


def compute_reference_product(x, alpha):
    joint = logsumexp(scale_log_weights(x[0], alpha)[:, :, None] + scale_log_weights(x[1], alpha), 1).ravel()
    return joint - logsumexp(joint)


def quotient(x, alpha):
    """A speaker whose two words each have a latent of their own, so that her normaliser is a + b."""

    @infer
    def speaker(state, latents):
        word = sample("word", Choice([0, 1]))
        factor("utility", temper(jnp.asarray(x[word])[state, latents[word]], alpha))
        return word

    @infer
    def listener():
        state, *latents = (sample(name, Choice(ITEMS)) for name in ("state", "a", "b"))
        return state, sample("word", speaker(state, latents))

    heard = listener()
    return jnp.array([[heard.log_prob((state, word)) for state in range(N)] for word in (0, 1)]).ravel()


def compute_reference_quotient(x, alpha):
    a, b = scale_log_weights(x[0], alpha)[:, :, None], scale_log_weights(x[1], alpha)[:, None, :]
    has_no_word = (a < FINITE_LOG_ZERO / 2) & (b < FINITE_LOG_ZERO / 2)
    total = jnp.where(has_no_word, 0, jnp.logaddexp(jnp.where(has_no_word, 0, a), b))
    joint = jnp.concatenate([logsumexp(a - total, (1, 2)), logsumexp(b - total, (1, 2))])
    return joint - logsumexp(joint)


def walk(x, alpha):
    """The evidence of a noisy walk, in which the move can be eliminated independently of `alpha`."""

    @infer
    def step(place, left):
        move = sample("move", Choice(np.arange(4)))
        after = sample("after", Choice(ITEMS))
        factor("chance", jnp.asarray(x[:4])[move, place, after])
        factor("reward", temper(jnp.asarray(x[4, 0])[after], alpha))
        if left:
            factor("future", step(after, left - 1).log_evidence)
        return move

    return step.over({"place": ITEMS}, left=6).log_evidence


def compute_reference_walk(x, alpha):
    state_values = jnp.zeros(N)
    for _ in range(7):
        state_values = logsumexp(
            scale_log_weights(x[:4], 1) + scale_log_weights(x[4, 0], alpha) + state_values, (0, 2)
        ) - np.log(4 * N)
    return state_values


PAIRS = {
    "product": (product, compute_reference_product),
    "quotient": (quotient, compute_reference_quotient),
    "walk": (walk, compute_reference_walk),
}


def assert_log_weights_close(computed, expected, rtol=1e-9):
    np.testing.assert_allclose(
        computed, np.where(expected < FINITE_LOG_ZERO / 2, -np.inf, expected), rtol, rtol
    )


def make_scalar_objective(f):
    """Return a scalar function that depends on every finite output of `f`."""
    return lambda *args: (
        jnp.where((y := f(*args)) > FINITE_LOG_ZERO / 2, y, 0) * np.cos(np.arange(y.size))
    ).sum()


@pytest.mark.slow
@pytest.mark.parametrize("zeros", [0.0, 0.7])
@pytest.mark.parametrize("name", PAIRS)
def test_sums_are_exact_for_any_dynamic_range(name, zeros):
    x = create_log_weights(1, 1.0, zeros, 5)
    computed, expected = (lambda alpha, f=f: f(x, alpha) for f in PAIRS[name])

    def compile_with_derivatives(f):
        return jax.jit(
            lambda alpha: (
                f(alpha),
                jax.grad(make_scalar_objective(f))(alpha),
                jax.hessian(make_scalar_objective(f))(alpha),
            )
        )

    evaluate_engine, evaluate_reference = (
        compile_with_derivatives(computed),
        compile_with_derivatives(expected),
    )
    for alpha in [0.0, 0.5, -3.0, 20.0, 60.0, 100.0, 150.0, 300.0, 1e4]:
        for a, b in zip(evaluate_engine(alpha), evaluate_reference(alpha), strict=True):
            assert_log_weights_close(a, b, 1e-7)
    alphas = np.array([1.0, 1e3])
    assert_log_weights_close(jax.jit(jax.vmap(computed))(alphas), jax.vmap(expected)(alphas))
    assert np.isnan(evaluate_engine(np.nan)[0]).any()


@pytest.mark.slow
@pytest.mark.parametrize("zeros", [0.0, 0.7])
@pytest.mark.parametrize("name", ["product", "quotient"])
def test_numpy_repeats_a_large_sum_in_log_space_only_if_weights_are_far_apart(name, zeros, monkeypatch):
    compute_logsumexp, fallback_alphas = contractions.compute_logsumexp, set()

    def record_fallback(*arguments):
        fallback_alphas.add(alpha)
        return compute_logsumexp(*arguments)

    monkeypatch.setattr(contractions, "compute_logsumexp", record_fallback)
    log_weights, (compute_actual, compute_expected) = create_log_weights(1, 1.0, zeros), PAIRS[name]
    compute_expected = jax.jit(partial(compute_expected, log_weights))
    for alpha in [0.0, -3.0, 20.0, 100.0, 150.0, 1e4]:
        with use_tuning(NUMPY_CONTRACTIONS):
            actual = compute_actual(log_weights, alpha)
        assert_log_weights_close(actual, compute_expected(alpha))
    assert 1e4 in fallback_alphas
    assert fallback_alphas.isdisjoint([0.0, -3.0, 20.0])


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_reverse_mode_gradients_match_the_reference(name, tuning):
    x, mix = create_log_weights(2, 1.0, 0.5, 5), np.array([0.5, 0.2, 0.3])

    def compile_gradient(f):
        # The mean is taken inside a model, so that all three numbers are its program's inputs.
        @infer
        def outer(theta):
            factor("inner", make_scalar_objective(f)(x, theta @ mix))
            return True

        return jax.jit(jax.grad(lambda theta: outer(theta).log_evidence))

    evaluate_engine, evaluate_reference = (
        compile_gradient(PAIRS[name][0]),
        jax.jit(jax.grad(lambda t: make_scalar_objective(PAIRS[name][1])(x, t @ mix))),
    )
    for size in [1.0, 80.0, 1e3]:
        assert_log_weights_close(
            evaluate_engine(np.full(3, size)), evaluate_reference(np.full(3, size)), 1e-7
        )


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_moderate_weights_and_zeros_need_no_log_space_fallback(name, monkeypatch):
    original_logsumexp, calls = contractions.compute_logsumexp, []
    monkeypatch.setattr(
        contractions,
        "compute_logsumexp",
        lambda *args, **kwargs: calls.append(1) or original_logsumexp(*args, **kwargs) * np.nan,
    )
    jax.clear_caches()
    x = create_log_weights(3, 1.0, 0.7, 5)
    computed = jax.jit(lambda alpha: PAIRS[name][0](x, alpha))(5.0)
    jax.clear_caches()
    assert calls
    assert_log_weights_close(computed, PAIRS[name][1](x, 5.0))


@pytest.mark.slow
@pytest.mark.parametrize("name", PAIRS)
def test_sums_in_single_precision(name, request):
    x, alphas = create_log_weights(4, 1.0, 0.5, 5), [1.0, 5.0, 10.0, 20.0, 100.0]
    expected = [np.asarray(PAIRS[name][1](x, alpha)) for alpha in alphas]
    request.getfixturevalue("single_precision")
    computed = jax.jit(lambda alpha: PAIRS[name][0](x, alpha))
    for alpha, expected_value in zip(alphas, expected, strict=True):
        assert_log_weights_close(computed(alpha), expected_value, 1e-5 * alpha)


@pytest.mark.slow
def test_stacked_logsumexp_is_robust_to_rounding_of_its_maximum():
    x = np.random.default_rng(0).normal(size=(3, 40)) * 10

    @infer
    def model(alpha):
        i, word = sample("i", Choice(np.arange(40))), sample("word", Choice([0, 1, 2]))
        factor("utility", alpha * jnp.asarray(x[word])[i])
        return i

    expected = logsumexp(1.7 * x, 0) - logsumexp(1.7 * x)
    assert_log_weights_close(jax.jit(lambda alpha: model(alpha).logits)(1.7), expected)


@pytest.mark.slow
def test_deep_recursion_gradient_is_finite_when_log_weights_overflow():
    def listener(alpha):
        game = rsa.Game(
            Choice(np.arange(2)), np.arange(2), lambda u, s: jnp.array([[1, 0.5], [0.5, 1]])[u, s], alpha
        )
        return rsa.listener(0, game, 200).prob(0)

    assert jax.jit(jax.value_and_grad(listener))(50.0) == (1.0, 0.0)


def test_custom_vjp_function_is_differentiable():
    @jax.custom_vjp
    def double(x):
        return 2 * x

    double.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * g,))

    def twice(x):
        return jax.lax.fori_loop(0, 1, lambda _, y: double(y), x)

    @infer
    def coin(alpha, f):
        heads = sample("heads", Choice([0, 1]))
        factor("bias", f(alpha) * heads)
        return heads

    for f in (double, twice):
        assert jax.jit(jax.grad(lambda alpha, f=f: coin(alpha, f).prob(1)))(0.0) == pytest.approx(0.5)


def test_means_of_marginals_of_rows_with_different_values():
    @infer
    def dice(most, alpha):
        a, b = (sample(name, Choice([1, 2, 3])) for name in "ab")
        require(a + b <= most)
        factor("high", alpha * a)
        return {"a": a, "b": b, "sum": a + b}

    def means(alpha):
        rows = dice.over({"most": [2, 3, 6, 3]}, alpha=alpha)
        lapsed = rows.marginal("a").with_lapse(1.0, [1, 2, 3])
        pair = rows.marginal("a", "b").marginal("b")
        return rows.marginal("sum").mean, pair.expectation(lambda b: 6 / b), lapsed.mean

    # With weights 2ᵃ, a sum of at most 3 has (1, 1), (1, 2) and (2, 1) in the ratio 1 : 1 : 2.
    expected = [[2, 11 / 4, 17 / 7 + 2, 11 / 4], [6, 21 / 4, 11 / 3, 21 / 4], [2, 2, 2, 2]]
    np.testing.assert_allclose(means(np.log(2)), expected)
    np.testing.assert_allclose(jax.jit(means)(np.log(2)), expected)


def test_large_intermediate_derivative_does_not_overflow(single_precision):
    @infer
    def coin(p):
        return sample("heads", Choice([0, 1], [1 - p, p]))

    assert jax.jit(jax.grad(lambda p: coin(p).prob(1)))(1e-33) == pytest.approx(1, 1e-4)
