"""Narrow peaks, windows and modes that are located from the integrand's operands, against dense grids."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, ModelError, infer, require
from jax import lax
from jax.scipy import special as jax_special
from numpyro import factor, sample
from quick_jit import quick_jit
from scipy import integrate, special, stats

CENTRE = 37.3


def compute_log_evidence(log_likelihood, unit=1.0):
    @infer
    def model():
        factor("likelihood", log_likelihood(sample("x", dist.Uniform(0, 100 * unit)) / unit))
        return True

    return model().log_evidence


def integrate_on_grid(log_likelihood):
    """Return the log evidence by the midpoint rule, with a finer grid around `CENTRE`."""
    edges = np.unique(np.r_[np.linspace(0, 100, 100_001), CENTRE + np.linspace(-0.5, 0.5, 400_001)])
    log_weights = jax.jit(jax.vmap(log_likelihood))((edges[1:] + edges[:-1]) / 2)
    return special.logsumexp(log_weights, b=np.diff(edges) / 100)


def add_floor(bump):
    return lambda x: jnp.log(0.01 + bump(x - CENTRE))


BUMPS = {
    "laplace": add_floor(lambda d: jnp.exp(-200 * abs(d))),
    "quartic": add_floor(lambda d: jnp.exp(-((50 * d) ** 4))),
    "unsolvable": add_floor(lambda d: jnp.exp(-1e3 * d * jnp.tanh(d))),
    "lorentzian": add_floor(lambda d: 1e-5 / (1e-7 + d * d)),
    "logistic window": add_floor(lambda d: jax.nn.sigmoid(300 * d) * jax.nn.sigmoid(300 * (0.05 - d))),
    "probit window": add_floor(lambda d: jax_special.ndtr(300 * d) - jax_special.ndtr(300 * d - 9)),
    "tanh window": add_floor(lambda d: jnp.tanh(300 * d) - jnp.tanh(300 * d - 9)),
    "tent": add_floor(lambda d: jax.nn.relu(1 - 50 * abs(d))),
    "many tents": add_floor(lambda d: jax.nn.relu(1 - 500 * abs(d - np.linspace(0, 0.4, 30))).sum()),
    "parabola": add_floor(lambda d: jnp.clip(d * (0.05 - d) * 1e3, 0, 1)),
    "power": add_floor(lambda d: 0.5 ** (200 * abs(d))),
    "softmax": add_floor(lambda d: jax.nn.softmax(300 * (d * np.arange(3) - np.array([0, 0, 0.05])))[1]),
    "window in cond": add_floor(lambda d: lax.cond(abs(d) < 0.02, lambda: 1.0, lambda: 0.0)),
    "bumps in scan": add_floor(
        lambda d: lax.scan(lambda total, c: (total + jnp.exp(-300 * abs(d - c)), c), 0.0, np.array([0, 0.2]))[
            0
        ]
    ),
    "logaddexp": lambda x: jnp.logaddexp(-5.0, dist.Laplace(x, 0.005).log_prob(CENTRE)),
    "maximum": lambda x: jnp.maximum(-5.0, dist.Logistic(x, 0.005).log_prob(CENTRE)),
    "logsumexp": lambda x: jax.nn.logsumexp(jnp.stack([-5.0, dist.Gumbel(x, 0.01).log_prob(CENTRE)])),
    "many data": lambda x: jnp.logaddexp(-5.0, (-0.5 * (x - np.full(5000, CENTRE)) ** 2).sum()),
    "log scale": lambda x: jnp.logaddexp(-5.0, dist.LogNormal(jnp.log(x), 3e-4).log_prob(CENTRE)),
}


@pytest.mark.parametrize("name", BUMPS)
def test_peak_above_floor_is_found(name):
    assert compute_log_evidence(BUMPS[name]) == pytest.approx(integrate_on_grid(BUMPS[name]), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tent", "logaddexp", "logistic window"])
def test_peak_above_floor_is_found_under_jit_in_any_unit(name):
    compiled = quick_jit(lambda unit: compute_log_evidence(BUMPS[name], unit))
    expected = integrate_on_grid(BUMPS[name])
    assert [compiled(unit) for unit in (1e-9, 1.0, 1e9)] == pytest.approx([expected] * 3, abs=1e-5)


def add_log_floor(family, center=CENTRE, combine=jnp.logaddexp):
    return lambda x, scale: combine(-5.0, family(x, scale).log_prob(center))


def compute_peak_evidence(prior, log_likelihood, scale):
    @infer
    def model():
        factor("likelihood", log_likelihood(sample("x", prior), scale))
        return True

    return jnp.exp(model().log_evidence)


FLOOR, UNIFORM = np.exp(-5), dist.Uniform(0, 100)
PEAKS = {
    "normal": (UNIFORM, add_log_floor(dist.Normal), FLOOR + 0.01),
    "at bound": (UNIFORM, add_log_floor(dist.Normal, 0.0), FLOOR + 0.005),
    "laplace": (UNIFORM, add_log_floor(dist.Laplace), FLOOR + 0.01),
    "logistic": (UNIFORM, add_log_floor(dist.Logistic), FLOOR + 0.01),
    "student": (UNIFORM, add_log_floor(partial(dist.StudentT, 3.0)), FLOOR + 0.01),
    "maximum": (UNIFORM, add_log_floor(dist.Laplace, combine=jnp.maximum), FLOOR + 0.01),
    "unsolvable": (UNIFORM, add_log_floor(lambda x, s: dist.Normal(x**3 + x, s), 10.0), FLOOR + 0.01 / 13),
    "no floor": (UNIFORM, lambda x, scale: dist.Laplace(x, scale).log_prob(CENTRE), 0.01),
    "gamma prior": (dist.Gamma(2.0), add_log_floor(dist.Normal, 0.3), FLOOR + stats.gamma.pdf(0.3, 2)),
    "beta prior": (dist.Beta(2.0, 2.0), add_log_floor(dist.Normal, 0.5), FLOOR + 1.5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PEAKS)
def test_peak_of_any_scale_is_correct_or_raises(name):
    prior, log_likelihood, expected = PEAKS[name]
    for scale in [1e-8, 1e-9, 1e-10, 1e-11, 1e-12, 1e-13, 1e-14, 1e-16, 1e-20, 1e-200]:
        try:
            assert compute_peak_evidence(prior, log_likelihood, scale) == pytest.approx(expected, rel=2e-5)
        except ModelError as error:
            assert scale < 1e-9 and "tolerance" in str(error)


@pytest.mark.slow
def test_peak_of_any_scale_is_correct_or_nan_under_jit():
    prior, log_likelihood, expected = PEAKS["normal"]
    compiled = quick_jit(partial(compute_peak_evidence, prior, log_likelihood))
    assert [compiled(1e-3), compiled(1e-8)] == pytest.approx([expected] * 2, rel=2e-5)
    for scale in [1e-9, 1e-10, 1e-12, 1e-14, 1e-20, 1e-200]:
        evidence = compiled(scale)
        assert np.isnan(evidence) or evidence == pytest.approx(expected, rel=2e-5)


def test_window_of_few_floats_raises():
    with pytest.raises(ModelError, match="tolerance"):
        compute_log_evidence(lambda x: jnp.where(abs(x - CENTRE) < 1e-13, 30.0, 0.0))


@pytest.mark.parametrize("slope", [1e9, 1e15, 1e30])
def test_steep_sigmoid_is_integrated_as_step(slope):
    log_evidence = compute_log_evidence(add_floor(lambda offset: jax.nn.sigmoid(slope * offset)))
    assert log_evidence == pytest.approx(np.log(1.01 - CENTRE / 100), abs=1e-5)


def test_mixture_scale_may_approach_zero():
    @infer
    def model():
        scale, x = sample("scale", dist.Uniform()), sample("x", UNIFORM)
        factor("likelihood", add_log_floor(dist.Normal)(x, scale))
        return True

    assert model().log_evidence == pytest.approx(np.log(FLOOR + 0.01), abs=1e-5)


def test_peak_is_found_at_any_position():
    @infer
    def model(centre):
        x = sample("x", dist.Normal())
        factor("likelihood", jnp.logaddexp(0.0, dist.Logistic(x, 1e-5).log_prob(centre)))
        return True

    centres = np.random.default_rng(0).uniform(-3, 3, 300)
    expected = np.log1p(stats.norm.pdf(centres))
    assert model.over({"centre": centres}).log_evidence == pytest.approx(expected, abs=1e-5)


def test_listener_finds_number_word_above_lapse():
    @infer
    def speaker(value):
        word = sample("word", Choice(np.arange(101)))
        factor("accuracy", -20 * abs(value - word))
        return word

    @infer
    def listener(word):
        value = sample("value", dist.Uniform(0, 100))
        sample("heard", speaker(value).with_lapse(0.05), obs=word)
        return value

    assert listener(62).mean == pytest.approx((50 * 5 / 101 + 0.95 * 62) / (5 / 101 + 0.95), abs=1e-4)


STAGES = {
    "normal prior": lambda value: sample("percept", dist.Normal(value, 0.05)),
    "additive noise": lambda value: value + sample("noise", dist.Laplace(0, 0.05)),
    "uniform prior": lambda value: sample("percept", dist.Uniform(value - 0.05, value + 0.05)),
}


@pytest.mark.parametrize("name", STAGES)
def test_peak_is_found_through_inner_integrals(name):
    @infer
    def observer():
        value = sample("value", dist.Uniform(0, 100))
        components = [dist.Normal(STAGES[name](value), 0.05), dist.Uniform(0, 100)]
        mixing = dist.Categorical(jnp.array([0.5, 0.5]))
        sample("report", dist.MixtureGeneral(mixing, components, support=dist.constraints.real), obs=37.0)
        return value

    assert observer().mean == pytest.approx(43.5, abs=1e-4)


def test_window_is_found_through_inner_integral():
    @infer
    def observer():
        value = sample("value", dist.Uniform(0, 100))
        factor("report", jnp.log(0.001 + (abs(sample("percept", dist.Normal(value, 0.02)) - 37) < 0.05)))
        return value

    assert observer().mean == pytest.approx(43.5, abs=1e-4)


WINDOWS = {
    "modulo": (lambda x: x % 10 < 1, 0.1),
    "narrow modulo": (lambda x: abs(x % 10 - 3) < 0.01, 0.002),
    "floor": (lambda x: x / 10 - jnp.floor(x / 10) > 0.99, 0.01),
    "round": (lambda x: abs(x - 5 * jnp.round(x / 5)) < 0.05, 0.02),
    "floor division": (lambda x: x // 1 % 10 == 3, 0.1),
    "hundred windows": (lambda x: x % 1 < 0.1, 0.1),
    "sine": (lambda x: jnp.sin(np.pi * x / 5) > 0.99999, np.arccos(0.99999) / np.pi),
    "polynomial": (lambda x: x * (80 - x) > 1600 - 1e-4, 2e-4),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_every_window_is_found(name):
    is_inside, expected = WINDOWS[name]
    result = infer(lambda: is_inside(sample("x", dist.Uniform(0, 100))))()
    assert result.log_prob(True) == pytest.approx(np.log(expected), abs=1e-5)


@pytest.mark.slow
def test_periodic_windows_are_found_under_jit():
    model = infer(lambda width: sample("x", dist.Uniform(0, 100)) % 10 < width)
    assert quick_jit(lambda width: model(width).prob(True))(0.5) == pytest.approx(0.05, abs=1e-5)


def test_periodic_peaks_are_found_on_unbounded_range():
    @infer
    def model():
        factor("phase", jnp.log(0.01 + jnp.exp(1e4 * (jnp.cos(sample("x", dist.Normal(0, 10))) - 1))))
        return True

    assert model().log_evidence == pytest.approx(np.log(0.01 + special.i0e(1e4)), abs=1e-5)


@pytest.mark.parametrize(("location", "count"), [(20.0, 10), (-35.0, 40), (300.0, 2000)])
def test_mode_far_in_prior_tail_is_found(location, count):
    @infer
    def learner():
        mean = sample("mean", dist.Normal(0, 1))
        sample("data", dist.StudentT(4, mean, 0.1), obs=np.full(count, location))
        return mean

    grid = np.linspace(-0.1 * location, 1.1 * location, 1_000_001)
    log_weights = stats.norm.logpdf(grid) + count * stats.t.logpdf(location, 4, grid, 0.1)
    assert learner().mean == pytest.approx(special.softmax(log_weights) @ grid, abs=1e-5)


def test_far_mode_of_count_is_found():
    @infer
    def learner():
        count = sample("count", dist.Geometric(0.1))
        sample("data", dist.Cauchy(count, 0.5), obs=np.full(30, 3000.0))
        return count

    counts = np.arange(5000)
    log_weights = counts * np.log(0.9) + 30 * stats.cauchy.logpdf(3000, counts, 0.5)
    assert learner().mean == pytest.approx(special.softmax(log_weights) @ counts, abs=1e-5)


def test_rounded_value_far_in_tail_keeps_its_probability():
    result = infer(lambda: sample("x", dist.Normal(170, 10)) // 10)()
    assert result.log_prob(25) == pytest.approx(np.log(stats.norm.sf(8) - stats.norm.sf(9)), abs=1e-5)


SPECIAL_FUNCTIONS = {
    "ndtr": (jax_special.ndtr, special.ndtr),
    "log_ndtr": (jax_special.log_ndtr, special.log_ndtr),
    "ndtri": (lambda x: jax_special.ndtri(x / 4), lambda x: special.ndtri(x / 4)),
    "betaln": (lambda x: jax_special.betaln(x, 2.0), lambda x: special.betaln(x, 2)),
    "gamma": (jax_special.gamma, special.gamma),
    "sinc": (jnp.sinc, np.sinc),
    "hypot": (lambda x: jnp.hypot(x, 1.0), lambda x: np.hypot(x, 1)),
}


@pytest.mark.parametrize("name", SPECIAL_FUNCTIONS)
def test_special_function_of_continuous_choice(name):
    function, reference = SPECIAL_FUNCTIONS[name]
    mean = infer(lambda: function(sample("x", dist.Uniform(0.5, 3))))().mean
    assert mean == pytest.approx(integrate.quad(reference, 0.5, 3)[0] / 2.5, abs=1e-6)


def test_user_function_with_name_of_special_function_is_not_replaced():
    @jax.jit
    def ndtr(x):
        return 2 * x

    assert infer(lambda: ndtr(sample("x", dist.Uniform())))().mean == pytest.approx(1)


LIKELIHOODS = {
    "probit": (lambda x: dist.Bernoulli(dist.Normal().cdf(x)).log_prob(1), stats.norm.cdf),
    "ordinal": (
        lambda x: jnp.log(dist.Normal(x, 1).cdf(1.0) - dist.Normal(x, 1).cdf(0.0)),
        lambda x: stats.norm.cdf(1 - x) - stats.norm.cdf(-x),
    ),
    "truncated": (
        lambda x: dist.TruncatedNormal(x, 1.0, low=0.0, high=2.0).log_prob(0.5),
        lambda x: stats.truncnorm.pdf(0.5, -x, 2 - x, x),
    ),
    "left-truncated": (
        lambda x: dist.TruncatedNormal(x, 1.0, low=0.0).log_prob(0.5),
        lambda x: stats.truncnorm.pdf(0.5, -x, np.inf, x),
    ),
    "beta-binomial": (
        lambda x: dist.BetaBinomial(jnp.exp(x), 2.0, 10).log_prob(3),
        lambda x: stats.betabinom.pmf(3, 10, np.exp(x), 2),
    ),
}


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_likelihood_with_special_function(name):
    log_likelihood, reference = LIKELIHOODS[name]

    @infer
    def learner():
        factor("data", log_likelihood(sample("x", dist.Normal())))
        return True

    expected = integrate.quad(lambda x: stats.norm.pdf(x) * reference(x), -8, 8)[0]
    assert learner().log_evidence == pytest.approx(np.log(expected), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1.0, 0.1])
def test_traced_threshold_far_from_zero(scale):
    @infer
    def model(deadline):
        require(sample("arrival", dist.Normal(1.7e9, scale)) > deadline)
        return True

    value, slope = quick_jit(jax.value_and_grad(lambda x: jnp.exp(model(x).log_evidence)))(1.7e9 + scale)
    assert value == pytest.approx(stats.norm.sf(1), abs=1e-5)
    assert slope * scale == pytest.approx(-stats.norm.pdf(1), abs=1e-5)


TARGET, RADIUS = np.array([3.3, 7.1]), 0.03
CORRELATION = np.array([[1, 0.8], [0.8, 1]])
SMALL_REGIONS = {
    "disc": (lambda x, y: (x - 3.3) ** 2 + (y - 7.1) ** 2 < RADIUS**2, np.pi),
    "rotated disc": (lambda x, y: (x + y - 8.3) ** 2 + (y - x - 1) ** 2 < RADIUS**2, np.pi / 2),
    "norm": (lambda x, y: jnp.linalg.norm(jnp.array([x, y]) - TARGET) < RADIUS, np.pi),
    "dot product": (lambda x, y: (d := jnp.array([x, y]) - TARGET) @ d < RADIUS**2, np.pi),
    "polynomial": (lambda x, y: x * x - 6.6 * x + y * y - 14.2 * y + TARGET @ TARGET < RADIUS**2, np.pi),
    "diamond": (lambda x, y: abs(x - 3.3) + abs(y - 7.1) < RADIUS, 2),
    "box": (lambda x, y: (abs(jnp.array([x, y]) - TARGET) < RADIUS).all(), 4),
    "lens": (lambda x, y: (y > x + (x - 3.3) ** 2 / RADIUS) & (y < x + RADIUS), 4 / 3),
}


@pytest.mark.parametrize("name", SMALL_REGIONS)
def test_small_region_of_two_choices(name):
    contains, unit_area = SMALL_REGIONS[name]
    result = infer(lambda: contains(*[sample(site, dist.Uniform(0, 10)) for site in "xy"]))()
    assert result.prob(True) == pytest.approx(unit_area * RADIUS**2 / 100, rel=1e-5)


def test_small_ball_of_three_choices():
    @infer
    def model():
        x, y, z = (sample(site, dist.Uniform(0, 10)) for site in "xyz")
        return (x - 3.3) ** 2 + (y - 7.1) ** 2 + (z - 2) ** 2 < 0.1**2

    assert model().prob(True) == pytest.approx(4 / 3 * np.pi * 1e-6, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "log_density",
    [
        lambda point: -1e3 * jnp.linalg.norm(point - TARGET) + np.log(1e6 / (2 * np.pi)),
        lambda point: dist.MultivariateNormal(TARGET, 1e-6 * CORRELATION).log_prob(point),
        lambda point: np.log(6e5 / np.pi) - 1e6 * (point - TARGET) @ CORRELATION @ (point - TARGET),
    ],
    ids=["exponential similarity", "correlated normal", "quadratic form"],
)
def test_peak_of_two_choices_above_a_floor(log_density):
    @infer
    def model():
        point = jnp.array([sample(site, dist.Uniform(0, 10)) for site in "xy"])
        factor("likelihood", jnp.logaddexp(log_density(point), np.log(0.01)))
        return True

    assert model().log_evidence == pytest.approx(np.log(0.02), abs=1e-5)
