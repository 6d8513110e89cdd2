"""First and second derivatives of integrals are correct or raise an error."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import ModelError, infer, require
from jax import lax
from numpyro import factor, sample
from quick_jit import quick_jit
from scipy import integrate, special, stats

NORMAL = stats.norm
THRESHOLD = 0.37


def compute_mean(function):
    """Return the mean of `function(x, parameter)` for a standard normal x, as a function of the parameter."""
    return lambda parameter: infer(lambda t: function(sample("x", dist.Normal()), t))(parameter).mean


def count_exceeded(x, threshold, count):
    return lax.fori_loop(0, count, lambda i, total: total + jnp.where(x > threshold + i, 1.0, 0.0), 0.0)


def count_exceeded_in_while_loop(x, threshold):
    def add_step(state):
        return state[0] + 1, state[1] + (x > threshold + state[0])

    return lax.while_loop(lambda state: state[0] < 2, add_step, (0, 0.0))[1]


def count_exceeded_in_cond(x, threshold):
    return lax.cond(x > threshold, lambda: jnp.where(x > threshold + 1, 2.0, 1.0), lambda: 0.0)


@jax.custom_jvp
def step_with_surrogate_gradient(x):
    return jnp.where(x > 0, 1.0, 0.0)


step_with_surrogate_gradient.defjvps(lambda tangent, _, x: tangent * jnp.exp(-(x**2)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [lambda x, t: count_exceeded(x, t, 2), count_exceeded_in_while_loop, count_exceeded_in_cond],
    ids=["fori_loop", "while_loop", "cond"],
)
def test_gradient_of_threshold_inside_control_flow(function):
    expected = -NORMAL.pdf(THRESHOLD) - NORMAL.pdf(THRESHOLD + 1)
    assert quick_jit(jax.grad(compute_mean(function)))(THRESHOLD) == pytest.approx(expected, abs=1e-5)


def test_unrolled_scan_keeps_its_order_and_clamps_indices():
    def scan(x):
        def step(total, index):
            return total * x + jnp.arange(3.0)[index], jnp.stack([total, x])

        total, outputs = lax.scan(step, 1.0, np.array([0, 7, 1]), reverse=True)
        return total + outputs[0, 0] - outputs[2, 1]

    expected = integrate.fixed_quad(jax.vmap(scan), 0, 1)[0]
    assert infer(lambda: scan(sample("x", dist.Uniform())))().mean == pytest.approx(expected)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, t: count_exceeded(x, t, 5000),
        lambda x, t: step_with_surrogate_gradient(x - t),
        lambda x, t: (x + t) % 1,
    ],
    ids=["long loop", "custom_jvp", "modulo"],
)
def test_gradient_of_unlocated_step_raises(function):
    with pytest.raises(ModelError, match="steps in 'x'"):
        jax.eval_shape(jax.grad(compute_mean(function)), THRESHOLD)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, t: jax.nn.relu(x - t), NORMAL.pdf(THRESHOLD)),
        (lambda x, t: abs(x - t) + lax.clamp(t, x, 9.0), 3 * NORMAL.pdf(THRESHOLD)),
        (lambda x, t: jnp.where(x > t, x, 0), (THRESHOLD**2 - 1) * NORMAL.pdf(THRESHOLD)),
    ],
    ids=["relu", "abs and clamp", "where"],
)
def test_second_derivative_at_solved_kink(function, expected):
    assert quick_jit(jax.hessian(compute_mean(function)))(THRESHOLD) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "function",
    [lambda x, t: abs(x + jnp.sin(x) - t), lambda x, t: jnp.stack([x, t]).max()],
    ids=["abs", "reduce_max"],
)
def test_second_derivative_at_unsolved_kink_raises(function):
    with pytest.raises(ModelError, match=r"no second derivative.*'x'"):
        jax.eval_shape(jax.hessian(compute_mean(function)), THRESHOLD)


@pytest.mark.slow
def test_gradient_where_value_does_not_resolve_it():
    """At a weight of 0 the integrand is the prior, but its derivative oscillates and has a narrow peak."""

    def compute_log_evidence(weight):
        @infer
        def model():
            x = sample("x", dist.Normal())
            factor("reward", weight * (jnp.cos(3 * x) + jnp.exp(dist.Logistic(x, 1e-3).log_prob(0.4))))
            return True

        return model().log_evidence

    expected = np.exp(-4.5) + NORMAL.pdf(0.4)
    assert quick_jit(jax.grad(compute_log_evidence))(0.0) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_gradient_of_steep_sigmoid():
    gradient = quick_jit(jax.grad(compute_mean(lambda x, t: jax.nn.sigmoid(1e7 * (x - t)))))(THRESHOLD)
    assert gradient == pytest.approx(-NORMAL.pdf(THRESHOLD), abs=1e-5)


@pytest.mark.slow
def test_gradient_with_many_unsolved_kinks():
    offsets = np.linspace(-2, 2, 40)
    mean = compute_mean(lambda x, t: abs(x + x**3 - t - offsets).mean())
    roots = [np.roots([1, 0, 1, -THRESHOLD - offset]) for offset in offsets]
    expected = np.mean([2 * NORMAL.cdf(x[abs(x.imag) < 1e-9].real[0]) - 1 for x in roots])
    assert quick_jit(jax.grad(mean))(THRESHOLD) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_gradient_where_continuous_threshold_meets_unbounded_count():
    @infer
    def literal_listener(threshold, rate):
        count = sample("count", dist.Poisson(rate))
        require(count > threshold)
        return count

    @infer
    def listener(rate):
        threshold = sample("threshold", dist.Uniform(0, 4))
        factor("informative", literal_listener(threshold, rate).log_prob(5))
        return True

    def compute_expected(rate):
        return special.logsumexp(stats.poisson.logpmf(5, rate) - stats.poisson.logsf(np.arange(4), rate))

    expected = (compute_expected(3.0001) - compute_expected(2.9999)) / 0.0002
    assert quick_jit(jax.grad(lambda rate: listener(rate).log_evidence))(3.0) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "function", [lambda x, t: jnp.copysign(1.0, x - t), lambda x, t: jnp.arctan2(1e-12 * (x - t), -1) / np.pi]
)
def test_gradient_of_step_in_sign(function):
    expected = -2 * NORMAL.pdf(THRESHOLD)
    assert quick_jit(jax.grad(compute_mean(function)))(THRESHOLD) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_second_derivative_of_norm():
    mean_distance = compute_mean(lambda x, t: jnp.sqrt((x - t) ** 2))
    expected = 2 * NORMAL.pdf(THRESHOLD)
    assert quick_jit(jax.hessian(mean_distance))(THRESHOLD) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_gradient_of_threshold_on_array_of_choices():
    @infer
    def model(threshold):
        return (jnp.array([sample(site, dist.Normal()) for site in "xy"]) > threshold).all()

    gradient = quick_jit(jax.grad(lambda threshold: model(threshold).prob(True)))(THRESHOLD)
    assert gradient == pytest.approx(-2 * NORMAL.pdf(THRESHOLD) * NORMAL.sf(THRESHOLD), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("width", [0.5, 0.001])
def test_gradient_in_an_observation_whose_support_is_continuous(width):
    @infer
    def observer(seen):
        x = sample("x", dist.Normal(0, 1))
        sample("seen", dist.Uniform(x - width, x + width), obs=seen)
        return 1

    edges = np.array([0.4 + width, 0.4 - width])
    expected = np.diff(stats.norm.pdf(edges)) / np.diff(stats.norm.cdf(edges))
    assert jax.grad(lambda seen: observer(seen).log_evidence)(0.4) == pytest.approx(expected[0], abs=1e-4)
