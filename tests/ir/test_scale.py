"""Programs and memory stay small as models grow. Speed itself is measured in benchmarks/."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from gricean.inference import Choice, infer, require
from gricean.models import comparison_class, rsa

LEXICON = np.array([[1.0, 0.0, 0.0], [1.0, 0.5, 0.0], [0.2, 1.0, 1.0]])


def compute_reference_prob(alpha, depth):
    listener = LEXICON / LEXICON.sum(1, keepdims=True)
    for _ in range(depth):
        speaker = listener**alpha / (listener**alpha).sum(0)
        listener = speaker / speaker.sum(1, keepdims=True)
    return listener[2, 1]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [list, np.array])
def test_depth_does_not_lengthen_the_program(kind):
    def p(alpha, depth):
        game = rsa.Game(
            Choice(kind([0, 1, 2])), kind([0, 1, 2]), lambda u, s: jnp.array(LEXICON)[u, s], alpha
        )
        return rsa.listener(2, game, depth).prob(1)

    shallow, deep = (str(jax.make_jaxpr(p, static_argnums=1)(0.9, depth)).count(" = ") for depth in (20, 60))
    value, gradient = jax.jit(jax.value_and_grad(p), static_argnums=1)(1.02, 60)
    assert deep == shallow and value == pytest.approx(compute_reference_prob(1.02, 60), rel=1e-9)
    assert gradient == pytest.approx(
        (compute_reference_prob(1.02 + 1e-6, 60) - compute_reference_prob(1.02 - 1e-6, 60)) / 2e-6, rel=1e-5
    )


def test_depth_does_not_lengthen_the_program_when_agents_sample_from_each_other():
    @infer
    def player(p, depth):
        mine = numpyro.sample("mine", numpyro.distributions.Bernoulli(p))
        require(depth == 0 or mine == numpyro.sample("theirs", player(p, depth - 1)))
        return mine

    def p(prior, depth):
        return player(prior, depth).prob(1)

    shallow, deep = (str(jax.make_jaxpr(p, static_argnums=1)(0.5, depth)).count(" = ") for depth in (20, 80))
    assert deep == shallow and jax.jit(p, static_argnums=1)(0.51, 80) == pytest.approx(
        1 / (1 + (49 / 51) ** 81)
    )


@pytest.mark.slow
def test_large_batch_is_evaluated_in_chunks():
    grid = np.linspace(-1, 1, 2000)

    @infer
    def model(centre):
        x = numpyro.sample("x", Choice(grid))
        numpyro.factor("near", -jnp.sqrt(1 + (x - centre) ** 2))
        return "done"

    centres = np.linspace(0, 1, 20_001)
    compiled = (
        jax.jit(jax.grad(lambda c: model.over({"centre": c}).log_evidence.sum())).lower(centres).compile()
    )
    assert compiled.memory_analysis().temp_size_in_bytes < grid.size * centres.size * 8 / 8
    for row in (1, 20_000):
        distance = np.sqrt(1 + (grid - centres[row]) ** 2)
        expected = np.average((grid - centres[row]) / distance, weights=np.exp(-distance))
        assert compiled(centres)[row] == pytest.approx(expected)


def test_direct_call_with_new_values_does_not_recompile(caplog):
    def call(alpha, mean):
        return comparison_class.pragmatic_listener(
            "tall", (mean, 0.5), alpha, grid=np.linspace(-3, 3, 150)
        ).probs

    first = call(5.0, 1.0)
    with jax.log_compiles():
        second = call(2.0, 0.5)
    assert "Compiling" not in caplog.text and not np.allclose(first, second)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.0, 3.0, 1000.0])
def test_large_sums_match_reference_values_and_gradients(alpha):
    from scipy.special import logsumexp

    grid = np.linspace(-3, 3, 45)

    def expected(alpha):
        """Log weights of the two classes, with the largest array materialized."""
        subordinate_log_prior, weights = -(((grid - 1) / 0.5) ** 2) / 2, []
        for prior in (subordinate_log_prior, -(grid**2) / 2):
            tall, short = (
                np.where(true, alpha * (prior[:, None] - logsumexp(prior[:, None], 0, b=true)), -np.inf)
                for true in (grid[:, None] >= grid, grid[:, None] <= grid)
            )
            silence = alpha * (prior - logsumexp(prior))[:, None, None]
            total = np.logaddexp(np.logaddexp(tall[:, :, None], short[:, None]), silence)
            weights.append(logsumexp(subordinate_log_prior[:, None, None] + tall[:, :, None] - total))
        return weights[1] - logsumexp(weights)

    def compute_actual(alpha):
        posterior = comparison_class.pragmatic_listener("tall", (1, 0.5), alpha, grid=grid)
        return posterior.marginal("comparison_class").log_prob("superordinate")

    value, gradient = jax.jit(jax.value_and_grad(compute_actual))(alpha)
    assert value == pytest.approx(expected(alpha), abs=1e-9)
    assert gradient == pytest.approx(
        (expected(alpha + 1e-5) - expected(alpha - 1e-5)) / 2e-5, rel=1e-4, abs=1e-8
    )


def test_equality_constraint_has_subquadratic_cost():
    positions = np.arange(600)

    @infer
    def meet(alpha):
        mine = numpyro.sample("mine", Choice(positions, logits=alpha * positions / 600))
        require(
            mine == numpyro.sample("theirs", Choice(positions[::-1] + 100, logits=-alpha * positions / 300))
        )
        return mine

    compiled = jax.jit(lambda alpha: meet(alpha).probs).lower(1.0).compile()
    weights = np.exp(positions / 600 + positions / 300) * (positions >= 100)
    np.testing.assert_allclose(compiled(1.0), weights / weights.sum())
    assert compiled.cost_analysis()["flops"] < len(positions) ** 2 / 4


@pytest.mark.slow
def test_largest_array_is_not_materialized_across_calls():
    grid = comparison_class.height_grid(30)

    def compute_log_evidences(alpha):
        posterior = [
            comparison_class.pragmatic_listener("tall", (x * alpha, 0.5), alpha, grid=grid) for x in (0, 1)
        ]
        return [x.log_evidence for x in posterior]

    compiled = jax.jit(compute_log_evidences).lower(1.0).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < len(grid) ** 3 * 8 / 2


@pytest.mark.slow
def test_large_arrays_are_not_retained_per_execution():
    grid = np.linspace(0, 1, 10_000)

    @infer
    def model():
        a, b, c = (numpyro.sample(name, Choice(range(25))) for name in "abc")
        numpyro.factor("fit", -(grid * a + b + c * c)[5])
        return a

    tracemalloc.start()
    model()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2e8
