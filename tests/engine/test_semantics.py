"""The ten rules of docs/reference/semantics.md, in order."""

import math
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, ModelError, infer, require, temper
from numpyro import factor, handlers, sample
from pytest import approx

parametrize_kind = pytest.mark.parametrize("kind", [list, np.array])


def test_1_lists_give_python_values_and_arrays_give_vectorized_scalars():
    seen = []

    @infer
    def model():
        label, number = sample("label", Choice(["a", "b"])), sample("number", Choice(np.arange(50)))
        seen.append((label, number))
        return number % 2

    assert model().prob(1) == approx(0.5)
    assert [(type(label), isinstance(x, jax.Array), x.shape) for label, x in seen] == [(str, True, ())] * 2


def test_1_concretized_site_is_enumerated_sequentially():
    @infer
    def model():
        if sample("wonky", dist.Bernoulli(0.25)):
            n = sample("n", Choice(np.array([1, 2])))
            return f"{n} {['no', 'yes'][n > 1]} {sum(range(n))}"
        return "plain"

    assert dict(zip(model().values, model().probs.tolist(), strict=True)) == approx(
        {"plain": 0.75, "1 no 0": 0.125, "2 yes 1": 0.125}
    )


def test_1_sequential_enumeration_keeps_operator_semantics():
    @infer
    def model():
        x = sample("x", Choice(np.arange(3)))
        name = "abc"[x]
        require(~(x > 0))
        return name

    assert model().prob("a") == 1


def test_1_bare_except_cannot_suppress_concretization():
    @infer
    def model():
        x = sample("x", Choice(np.arange(2)))
        try:
            return {0: "found"}[x]
        except:  # noqa: E722
            return "missing"

    assert model().prob("found") == approx(0.5)


@parametrize_kind
def test_2_rejected_execution_neither_raises_nor_propagates_nan(kind):
    @infer
    def model(a):
        x = sample("x", Choice(kind([0.0, 1.0, 4.0])))
        require(x > 0)
        factor("f", jnp.log(a / x) + jnp.sqrt(a * x))
        return 1 / x

    def compute_probability(a):
        return model(a).prob(1.0)

    expected = 1 / (1 + math.e / 4)
    assert compute_probability(1.0) == approx(expected) and np.isfinite(model(1.0).values).all()
    assert jax.grad(compute_probability)(1.0) == approx(-expected * (1 - expected) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "g", [lambda z: z**z, lambda z: jax.scipy.special.xlogy(z, z), jnp.sqrt, lambda z: 1 / z]
)
def test_2_holds_in_every_mode_of_differentiation(g):
    def f(p):
        @infer
        def model():
            x = sample("x", Choice(np.arange(3)))
            require(x > 0)
            factor("f", g(p * x))
            return x

        return model().prob(2)

    def compute_expected(p):
        return jax.nn.sigmoid(g(2 * p) - g(p))

    for derivative in (jax.jacfwd, lambda f: jax.grad(jax.grad(f)), jax.hessian):
        assert jax.jit(derivative(f))(0.7) == approx(derivative(compute_expected)(0.7))


def test_2_holds_when_rejection_depends_on_traced_value():
    @infer
    def model(w):
        return 1 / sample("x", Choice([0, 2], jnp.array([w, 1.0])))

    p = jax.jit(lambda w: model(w).prob(0.5))
    assert p(0.0) == 1 and np.isnan(p(1.0))
    with pytest.raises(ZeroDivisionError):
        model(1.0)


@pytest.mark.parametrize(
    ("fn", "value"),
    [
        (dist.Bernoulli(0.0), 1),
        (dist.Bernoulli(1.0), 0),
        (dist.Binomial(3, 1.0), 2),
        (dist.Categorical(np.array([0.0, 1.0])), 0),
    ],
)
def test_3_zeros_are_exact(fn, value):
    @infer
    def observed():
        x = sample("x", Choice([False, True]))
        if x:
            sample("y", fn, obs=value)
        return x

    assert infer(lambda: sample("x", fn))().log_prob(value) == -np.inf
    assert observed().log_prob(True) == -np.inf


@pytest.mark.slow
@parametrize_kind
def test_3_alpha_times_infinite_log_prob_has_correct_gradient(kind):
    inner = Choice(kind([0, 1, 2]), [0, 1, 3])

    @infer
    def model(alpha):
        x = sample("x", Choice(kind([0, 1, 2])))
        factor("f", alpha * inner.log_prob(x))
        return x

    def f(alpha):
        return model(alpha).log_prob(1)

    assert jax.grad(f)(1.0) == approx(-0.75 * math.log(3))
    for second_derivative in (jax.hessian(f), jax.grad(jax.grad(f))):
        assert second_derivative(1.0) == approx(-3 / 16 * math.log(3) ** 2)
    assert jax.grad(lambda alpha: temper(jnp.array([-2.0, -jnp.inf]), alpha)[0])(0.0) == -2


@parametrize_kind
def test_4_impossible_model_raises_only_in_direct_call(kind):
    @infer
    def above(bound):
        x = sample("x", Choice(kind([1, 2])))
        require(x > bound)
        return x

    @infer
    def outer():
        assert above(2).log_evidence == above(2).log_prob(1) == -np.inf
        bound = sample("bound", Choice(kind([1, 2])))
        sample("x", above(bound))
        return bound

    with pytest.raises(ModelError, match=r"above\(bound=2\) is impossible"):
        above(2)
    with pytest.raises(ModelError, match=r"Row 1: above\(bound=2\) is impossible"):
        above.over({"bound": [0, 2]})
    assert outer().prob(1) == 1
    traced = jax.jit(above)(2)
    assert traced.log_evidence == traced.log_prob(1) == -np.inf


@pytest.mark.parametrize("values", [[0, 1], np.arange(2), np.arange(200_000)], ids=["list", "array", "large"])
def test_5_nan_weight_in_accepted_execution_raises(values):
    @infer
    def model(alpha):
        x = sample("x", Choice(values))
        factor("utility", alpha * jnp.log(x))
        return x > 0

    with pytest.raises(ModelError, match=r"(?s)'utility'.*temper.*expectation"):
        model(0.0)
    assert np.isnan(jax.jit(lambda alpha: model(alpha).prob(True))(0.0))


@parametrize_kind
def test_6_floats_match_only_their_grid_point(kind):
    grid = Choice(kind([-1.1e-16, 0.15000000000000002, 0.3, 0.1 + 0.2]), [1, 2, 3, 4])
    found = [grid.prob(x) for x in (0, 0.15, 0.3, 0.1 + 0.2, 0.15 + 1e-9, 7, "0")]
    assert found == approx([0.1, 0.2, 0.7, 0.7, 0, 0, 0])
    assert jax.jit(grid.prob)(jnp.array([0, 0.15, 0.3, 0.2])).tolist() == approx([0.1, 0.2, 0.7, 0])
    assert Choice([1e-300, 2e-300]).prob(1.4e-300) == 0


def test_6_values_are_compared_by_equality():
    choice = Choice([{"a": [1], "b": 0.1 + 0.2}, {"b": 0.1 + 0.2, "a": [1.0]}, -1, -2, (1,), [1], "1", {1}])
    assert len(choice.values) == 7
    assert choice.prob({"b": 0.3, "a": [True]}) == approx(2 / 8)
    assert [choice.prob(x) for x in (-1, (1,), [1], frozenset([1]), 1)] == approx([1 / 8] * 4 + [0])


@parametrize_kind
def test_7_nested_calls_are_memoized_within_one_outermost_call(kind):
    executions, settings = [], {"bias": 1}

    @infer
    def agent(depth):
        executions.append(depth)
        if depth == 0:
            return sample("x", Choice(kind([0, 1]), [1, settings["bias"]]))
        agent(depth - 1)
        return sample("x", agent(depth - 1))

    assert agent(40).prob(1) == approx(0.5) and len(executions) <= 2 * 41
    settings["bias"] = 3
    assert agent(40).prob(1) == approx(0.75)


def test_7_memoization_detects_mutated_argument():
    pick = infer(lambda options: sample("x", Choice(options)))

    @infer
    def model():
        options = [1]
        first = pick(options).prob(1)
        options.append(2)
        return first, pick(options).prob(1)

    assert model().values == [(1, 0.5)]


def test_7_memoization_detects_mutated_instance_or_closure():
    lexicon = {"weights": [1, 1]}

    class Agent:
        def __init__(self):
            self.options = [0]

        @infer
        def pick(self):
            return sample("x", Choice(self.options))

    @infer
    def model():
        agent, weighted = Agent(), infer(lambda: sample("x", Choice([0, 1], lexicon["weights"])))
        before = agent.pick().prob(0), weighted().prob(0)
        agent.options.append(1)
        lexicon["weights"][1] = 3
        return *before, agent.pick().prob(0), weighted().prob(0)

    assert model().values[0] == approx((1, 0.5, 0.5, 0.25))


def test_8_models_are_isolated_from_outer_handlers():
    @infer
    def inner():
        x = sample("x", Choice([0, 1]))
        factor("f", math.log(3) * x)
        return numpyro.deterministic("d", x)

    with (
        handlers.trace() as trace,
        handlers.condition(data={"x": 0, "s/x": 0}),
        handlers.scope(prefix="s"),
        handlers.scale(scale=5.0),
        handlers.mask(mask=False),
        numpyro.plate("rows", 4),
    ):
        result = inner()
    assert result.batch_shape == () and result.prob(1) == approx(0.75)
    assert [site["type"] for site in trace.values()] == ["plate"]


@pytest.mark.slow
@parametrize_kind
def test_9_models_compose_with_jax_transformations(kind):
    @infer
    def model(a):
        x = sample("x", Choice(kind([0, 1])))
        factor("f", a * x)
        return x

    def compute_probability(a):
        return model(a).prob(1)

    inputs = np.array([0.0, 1.0, 2.0])
    s = 1 / (1 + np.exp(-inputs))
    np.testing.assert_allclose(jax.jit(jax.vmap(compute_probability))(inputs), s)
    np.testing.assert_allclose(jax.vmap(jax.grad(compute_probability))(inputs), s * (1 - s))
    np.testing.assert_allclose(jax.jvp(jax.vmap(compute_probability), [inputs], [np.ones(3)])[1], s * (1 - s))
    np.testing.assert_allclose(
        jax.vmap(jax.hessian(compute_probability))(inputs), s * (1 - s) * (1 - 2 * s), atol=1e-12
    )
    batch = jax.vmap(model)(inputs)
    assert batch.batch_shape == (3,)
    np.testing.assert_allclose(batch.prob(1), s)


def test_9_jit_keeps_the_values_of_a_direct_call():
    @infer
    def model(alpha):
        x = sample("x", Choice([0, 1, 2]))
        factor("f", alpha * (Choice([1, 2]).log_prob(x) - x))
        return x

    np.testing.assert_allclose(jax.jit(lambda alpha: model(alpha).probs)(2.0), model(2.0).probs)


@pytest.mark.slow
def test_10_importing_changes_only_precision_and_starts_no_backend():
    code = """
import jax, numpyro
before = jax.config.values | {"jax_enable_x64": True}
import gricean.inference, gricean.models.comparison_class
assert all(jax.config.values[name] == value for name, value in before.items())
numpyro.set_host_device_count(3)
assert jax.device_count() == 3
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("imports", "variable", "bits"),
    [("gricean.models", None, 64), ("jax, gricean.models", None, 64), ("gricean.inference", "0", 32)],
)
def test_10_precision_is_double_unless_configured(imports, variable, bits):
    code = f"import {imports}, jax.numpy as jnp; assert jnp.ones(1).dtype == 'float{bits}'"
    environment = {name: x for name, x in os.environ.items() if name != "JAX_ENABLE_X64"}
    overrides = {"JAX_ENABLE_X64": variable} if variable else {}
    assert subprocess.run([sys.executable, "-c", code], env=environment | overrides).returncode == 0


@pytest.mark.slow
def test_arviz_may_be_imported_first():
    code = "import arviz, gricean.models.textbook.hyperbole as model; model.pragmatic_listener(50)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@parametrize_kind
def test_10_single_precision_handles_tiny_weights(kind, single_precision):
    @infer
    def model(a):
        x = sample("x", Choice(kind([0, 1]), [1e-300, 3e-300]))
        factor("tiny", -1000.0)
        factor("f", a * x)
        return x

    for p in (model(0.0).prob(1), jax.jit(model)(0.0).prob(1)):
        assert p.dtype == np.float32 and p == approx(0.75, abs=1e-5)
