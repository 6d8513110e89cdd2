"""Continuous and unbounded choices, against closed forms and SciPy."""

import itertools
import math
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, LimitError, ModelError, infer, require
from gricean.inference.integration import budget
from numpyro import factor, sample
from quick_jit import quick_jit
from scipy import integrate, stats

NORMAL = stats.norm


def approx_absolute(expected, tolerance=1e-5):
    return pytest.approx(expected, abs=tolerance, rel=0)


def infer_prior(fn):
    return infer(lambda: sample("x", fn))()


@infer
def above(theta, mean=0.0):
    height = sample("height", dist.Normal(mean, 1))
    require(height > theta)
    return height


@infer
def literal_listener(utterance, theta):
    height = sample("height", dist.Normal(0, 1))
    require(utterance == "silence" or height > theta)
    return height


@infer
def speaker(height, theta):
    utterance = sample("utterance", Choice(["tall", "silence"]))
    factor("informative", 5 * literal_listener(utterance, theta).log_prob(height))
    return utterance


@infer
def pragmatic_listener(utterance):
    height = sample("height", dist.Normal(0, 1))
    theta = sample("theta", dist.Uniform(-3, 3))
    sample("heard", speaker(height, theta), obs=utterance)
    return {"height": height, "theta": theta}


def compute_tall_probability(theta):
    return 1 / (1 + NORMAL.sf(theta) ** 5)


PRIORS = {
    "beta with an infinite edge": (lambda: dist.Beta(0.5, 40), stats.beta(0.5, 40)),
    "beta too near 1 for floats": (lambda: dist.Beta(1, 0.05), stats.beta(1, 0.05)),
    "gamma": (lambda: dist.Gamma(0.2, 3), stats.gamma(0.2, scale=1 / 3)),
    "log-normal": (lambda: dist.LogNormal(2, 1.5), stats.lognorm(1.5, scale=math.exp(2))),
    "student": (lambda: dist.StudentT(5, 3, 2), stats.t(5, 3, 2)),
    "exponential": (lambda: dist.Exponential(30.0), stats.expon(scale=1 / 30)),
    "laplace": (lambda: dist.Laplace(1e6, 2), stats.laplace(1e6, 2)),
    "gompertz": (lambda: dist.Gompertz(1.0, 2.0), stats.gompertz(1, scale=0.5)),
    "pareto": (lambda: dist.Pareto(1.0, 4.0), stats.pareto(4)),
    "truncated": (lambda: dist.TruncatedNormal(0, 1, low=-1.0, high=2.0), stats.truncnorm(-1, 2)),
    "moved": (
        lambda: dist.TransformedDistribution(dist.Beta(0.5, 0.5), dist.transforms.AffineTransform(2, 3)),
        stats.beta(0.5, 0.5, 2, 3),
    ),
    "poisson": (lambda: dist.Poisson(1e4), stats.poisson(1e4)),
    "geometric": (lambda: dist.Geometric(0.01), stats.geom(0.01, -1)),
    "negative binomial": (lambda: dist.GammaPoisson(2.0, 0.1), stats.nbinom(2, 0.1 / 1.1)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PRIORS)
def test_unconditioned_prior_matches_scipy(name):
    make_prior, truth = PRIORS[name]
    result, x = infer_prior(make_prior()), truth.ppf(0.3)
    assert result.log_evidence == approx_absolute(0)
    assert (result.mean - truth.mean()) / truth.std() == approx_absolute(0)
    assert result.variance / truth.var() == approx_absolute(1, 2e-5)
    assert result.cdf(x) == approx_absolute(truth.cdf(x))
    assert truth.cdf(result.icdf(0.3)) == approx_absolute(truth.cdf(x))
    assert result.log_prob(x) == approx_absolute(
        truth.logpmf(x) if hasattr(truth.dist, "pmf") else truth.logpdf(x)
    )


def test_mixture_keeps_distant_narrow_component():
    parts = dist.Normal(np.array([0.0, 1000]), np.array([1, 0.01]))
    result = infer_prior(dist.MixtureSameFamily(dist.Categorical(np.array([0.3, 0.7])), parts))
    assert result.mean == approx_absolute(700, 1e-3)
    assert result.log_prob(1000.0) == approx_absolute(np.log(0.7 * NORMAL.pdf(0, 0, 0.01)))


def test_a_dirichlet_is_updated_by_counts():
    @infer
    def learner():
        shares = sample("shares", dist.Dirichlet(np.array([0.5, 1, 2])))
        sample("seen", dist.Categorical(shares), obs=np.array([0, 0, 1]))
        return sample("next", dist.Categorical(shares))

    assert learner().probs == approx_absolute(np.array([2.5, 2, 2]) / 6.5)


def test_a_multinomial_is_exact():
    result = infer_prior(dist.Multinomial(4, np.array([0.2, 0.3, 0.5])))
    assert result.prob(np.array([1, 1, 2])) == approx_absolute(
        stats.multinomial(4, [0.2, 0.3, 0.5]).pmf([1, 1, 2]), 1e-12
    )
    assert len(result.values) == 15 and result.error == 0


def test_a_thinned_count_is_poisson():
    result = infer(lambda: sample("seen", dist.Binomial(sample("all", dist.Poisson(20.0)), 0.3)))()
    assert result.log_prob(np.array([2, 40])) == approx_absolute(stats.poisson(6).logpmf([2, 40]))


COMPARISONS = {
    "number": (lambda x, y, n: x > 1, NORMAL.sf(1)),
    "if": (lambda x, y, n: True if x > 1 else False, NORMAL.sf(1)),  # noqa: SIM210
    "not": (lambda x, y, n: not x > 1, NORMAL.cdf(1)),
    "chain": (lambda x, y, n: 0.5 < x < 0.5001, NORMAL.cdf(0.5001) - NORMAL.cdf(0.5)),
    "where": (lambda x, y, n: jnp.where(x > 1, y, -y) > 0.5, NORMAL.sf(0.5)),
    "another choice": (lambda x, y, n: 2 * x + 1 > y, NORMAL.cdf(1 / 5**0.5)),
    "abs": (lambda x, y, n: abs(x - y - 1) < 1e-3, NORMAL.cdf(1.001 / 2**0.5) - NORMAL.cdf(0.999 / 2**0.5)),
    "count": (lambda x, y, n: x > n, sum(stats.poisson(1).pmf(k) * NORMAL.sf(k) for k in range(30))),
    "max": (lambda x, y, n: max(x, y) > 1, 1 - NORMAL.cdf(1) ** 2),
    "both sides": (lambda x, y, n: x * x > x + 2, NORMAL.sf(2) + NORMAL.cdf(-1)),
}


@pytest.mark.parametrize("name", COMPARISONS)
def test_comparison_probability_matches_closed_form(name):
    predicate, truth = COMPARISONS[name]

    def outcome():
        return predicate(
            sample("x", dist.Normal()), sample("y", dist.Normal()), sample("n", dist.Poisson(1.0))
        )

    assert infer(outcome)().prob(True) == approx_absolute(truth)
    assert infer(lambda: require(outcome()) or "held")().log_evidence == approx_absolute(np.log(truth))


def test_comparison_in_doubly_nested_model():
    result = pragmatic_listener("tall")
    evidence = integrate.quad(lambda t: compute_tall_probability(t) * NORMAL.sf(t) / 6, -3, 3)[0]
    height = integrate.quad(lambda t: compute_tall_probability(t) * NORMAL.pdf(t) / 6, -3, 3)[0] / evidence
    assert result.log_evidence == approx_absolute(np.log(evidence))
    assert result.marginal("height").mean == approx_absolute(height)
    joint = NORMAL.pdf(1.5) * compute_tall_probability(1) / 6 / evidence
    assert result.log_prob({"height": 1.5, "theta": 1.0}) == approx_absolute(np.log(joint))
    marginal = NORMAL.pdf(1.5) * integrate.quad(compute_tall_probability, -3, 1.5)[0] / 6 / evidence
    assert result.marginal("height").log_prob(1.5) == approx_absolute(np.log(marginal))
    assert 0 < result.error < 1e-5


@pytest.mark.parametrize("earlier", [False, True])
def test_a_result_is_a_prior_for_another_model(earlier):
    precomputed_prior = above(1.0)

    @infer
    def below():
        height = sample("height", precomputed_prior if earlier else above(1.0))
        require(height < 2)
        return height

    assert below().mean == approx_absolute(stats.truncnorm(1, 2).mean())
    assert below().log_evidence == approx_absolute(np.log((NORMAL.cdf(2) - NORMAL.cdf(1)) / NORMAL.sf(1)))


@pytest.mark.parametrize("lapse", [0, 0.5])
def test_a_posterior_far_narrower_than_its_prior(lapse):
    @infer
    def measured():
        x = sample("x", dist.Normal(0, 100))
        factor("seen", jnp.logaddexp(dist.Normal(x, 0.003).log_prob(37.1), np.log(lapse * 1e-3 + 1e-300)))
        return x

    peak = NORMAL.pdf(37.1, 0, 100)
    assert measured().log_evidence == approx_absolute(np.log(peak + lapse * 1e-3))
    assert measured().cdf(37.103) == approx_absolute(
        (peak * NORMAL.cdf(1) + lapse * 1e-3 * NORMAL.cdf(0.37103)) / (peak + lapse * 1e-3)
    )


def test_many_observations_make_a_narrow_posterior():
    data = np.random.default_rng(0).normal(3, 1, 2000)

    @infer
    def measured():
        x = sample("x", dist.Normal(0, 100))
        sample("data", dist.Normal(x, 1), obs=data)
        return x

    precision = len(data) + 1e-4
    assert (measured().mean - data.sum() / precision) * precision**0.5 == approx_absolute(0)


def test_far_tail_has_accurate_evidence_and_mean():
    assert above(9.0).log_evidence == approx_absolute(NORMAL.logsf(9))
    assert above(9.0).mean == approx_absolute(stats.truncnorm(9, np.inf).mean(), 1e-6)


@pytest.mark.parametrize(
    "pick", [lambda k, a, b: a if k else b, jnp.where, lambda k, a, b: k * a + (1 - k) * b]
)
def test_a_branch_between_two_priors(pick):
    @infer
    def either():
        return pick(
            sample("k", dist.Bernoulli(0.3)), sample("a", dist.Normal()), sample("b", dist.Gamma(2.0, 1.0))
        )

    assert either().log_prob(1.0) == approx_absolute(
        np.log(0.3 * NORMAL.pdf(1) + 0.7 * stats.gamma(2).pdf(1))
    )
    assert either().mean == approx_absolute(1.4)


@pytest.mark.parametrize(
    ("f", "truth"),
    [
        (lambda x, y: 3 - 2 * x, NORMAL(3, 2)),
        (lambda x, y: x + y, NORMAL(0, 2**0.5)),
        (lambda x, y: jnp.exp(x), stats.lognorm(1)),
        (lambda x, y: x**2, stats.chi2(1)),
        (lambda x, y: abs(x), stats.halfnorm()),
        (lambda x, y: x / y, stats.cauchy()),
    ],
)
def test_densities_of_computed_values(f, truth):
    result = infer(lambda: f(sample("x", dist.Normal()), sample("y", dist.Normal())))()
    points = np.array([-1, 0.3, 2.5])
    assert result.log_prob(points) == approx_absolute(truth.logpdf(points))
    assert result.cdf(points) == approx_absolute(truth.cdf(points))


def test_a_value_with_few_outcomes_is_finite():
    rating = infer(lambda: (sample("x", dist.Normal()) > jnp.array([-1, 0, 1.0])).sum())()
    assert rating.values == [0, 1, 2, 3]
    assert rating.probs == approx_absolute(np.diff(NORMAL.cdf([-np.inf, -1, 0, 1, np.inf])))


def test_loop_on_continuous_condition_terminates():
    @infer
    def steps():
        x, count = sample("x", dist.Uniform(0, 4.5)), 0
        while x > 1:
            x, count = x - 1, count + 1
        return count

    assert steps().probs == approx_absolute(np.array([2, 2, 2, 2, 1]) / 9)


def test_exception_propagates_only_from_reachable_branch():
    @infer
    def lookup(high):
        return {"low": 1}["high" if sample("x", dist.Uniform(0, high)) > 1 else "low"]

    assert lookup(1.0).prob(1) == approx_absolute(1)
    with pytest.raises(KeyError):
        lookup(2.0)


@pytest.mark.slow
@pytest.mark.parametrize("theta", [0.0, 1.3])
def test_gradients_in_a_threshold_and_a_prior(theta):
    gradient = jax.grad(lambda t, m: jnp.exp(above(t, m).log_evidence), (0, 1))(theta, 0.0)
    assert np.array(gradient) == approx_absolute(np.array([-1, 1]) * NORMAL.pdf(theta))


@pytest.mark.slow
def test_gradients_at_equal_thresholds():
    @infer
    def score(a, b):
        x = sample("x", dist.Normal())
        factor("score", jnp.log(1 + (x > a) + 2 * (x > b)))
        return "scored"

    gradient = jax.grad(lambda a, b: jnp.exp(score(a, b).log_evidence), (0, 1))(0.0, 0.0)
    assert np.array(gradient) == approx_absolute(-NORMAL.pdf(0) * np.array([1, 2]))


@pytest.mark.slow
def test_gradient_of_density_that_is_infinite_at_boundary():
    assert quick_jit(jax.grad(lambda a: infer_prior(dist.Beta(a, 2.0)).mean))(0.5) == approx_absolute(
        2 / 2.5**2
    )


def test_gradient_across_unlocated_discontinuities_raises():
    model = infer(lambda scale: jnp.floor(scale * sample("x", dist.Uniform())))
    assert model(4.5).mean == approx_absolute(8 / 4.5)
    with pytest.raises(ModelError, match="steps in 'x'"):
        jax.grad(lambda scale: model(scale).mean)(4.5)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_over_returns_mean_density_and_error_per_row(wrap):
    def compute_summaries(thetas):
        result = literal_listener.over({"utterance": ["tall", "silence", "tall"], "theta": thetas})
        return result.mean, result.log_prob(np.array([1.0, 1, 3])), result.error

    means, densities, errors = wrap(compute_summaries)(np.array([0.0, 1, 2]))
    assert means == approx_absolute([NORMAL.pdf(0) / 0.5, 0, NORMAL.pdf(2) / NORMAL.sf(2)])
    assert densities == approx_absolute(NORMAL.logpdf([1, 1, 3]) - NORMAL.logsf([0, -np.inf, 2]))
    assert errors.shape == (3,) and (errors[::2] > 0).all() and (errors < 1e-5).all()


@pytest.mark.slow
def test_result_round_trips_through_jit_and_pickle():
    result = jax.jit(above)(1.0)
    assert pickle.loads(pickle.dumps(result)).mean == approx_absolute(NORMAL.pdf(1) / NORMAL.sf(1))


@pytest.mark.slow
def test_draws_follow_the_distribution():
    key = jax.random.key(0)
    assert (
        stats.kstest(np.array(above(1.0).sample(key, (5000,))), stats.truncnorm(1, np.inf).cdf).pvalue > 0.01
    )
    draws = pragmatic_listener("tall").sample(key, (500,))
    assert all(x["height"] > x["theta"] for x in draws)
    assert (
        stats.kstest([x["theta"] for x in draws], pragmatic_listener("tall").marginal("theta").cdf).pvalue
        > 0.01
    )
    counts = infer_prior(dist.Poisson(3.0)).sample(key, (5000,))
    assert counts.dtype.kind == "i" and np.mean(counts == 2) == approx_absolute(stats.poisson(3).pmf(2), 0.02)


def test_expectations_may_branch_and_have_a_shape():
    result = infer_prior(dist.Normal())
    assert result.expectation(lambda x: max(x, 0)) == approx_absolute(NORMAL.pdf(0))
    assert result.expectation(lambda x: x > np.array([0, 1])) == approx_absolute(NORMAL.sf([0, 1]))
    assert result.entropy() == approx_absolute(NORMAL.entropy())
    assert dist.kl_divergence(result, infer_prior(dist.Normal(1, 1))) == approx_absolute(0.5)


def test_finite_choices_have_quantiles_and_no_error():
    die = Choice([3, 1, 2, 0.1 + 0.2], [1, 1, 0, 2])
    assert die.cdf([0, 0.3, 2]) == approx_absolute([0, 0.5, 0.75], 1e-12)
    assert die.icdf([0, 0.5, 0.76, 1]) == approx_absolute([0.3, 0.3, 3, 3], 1e-12)
    assert die.error == 0


def test_outermost_tolerance_applies_to_nested_models():
    result = infer(tolerance=1e-9)(lambda: sample("height", above(1.0)))()
    assert result.error < 1e-9
    assert result.mean == approx_absolute(NORMAL.pdf(1) / NORMAL.sf(1), 1e-9)


@pytest.mark.slow
def test_error_above_tolerance_raises_or_gives_nan():
    with pytest.raises(ModelError, match=r"'x'.*tolerance"):
        _ = infer_prior(dist.Cauchy()).mean
    model = infer(lambda df: sample("x", dist.StudentT(df)))
    means = jax.jit(lambda dfs: model.over({"df": dfs}).mean)(np.array([1.0, 5.0]))
    assert np.isnan(means[0]) and means[1] == approx_absolute(0)


def test_invalid_parameters_are_distinct_from_zero_evidence():
    model = infer(lambda scale: sample("x", dist.Pareto(scale, 2.0)))
    assert np.isnan(jax.jit(lambda scale: model(scale).log_evidence)(-1.0))
    with pytest.raises(ModelError, match="out of range"):
        model(-1.0)


@pytest.mark.parametrize(
    ("ask", "says"),
    [
        (lambda: above(0.0).prob(1.0), "log_prob.*cdf"),
        (lambda: above(0.0).values, "'height'.*infinitely many"),
        (lambda: infer(lambda: max(sample("x", dist.Normal()), 0))().log_prob(1.0), "unit"),
        (lambda: infer(lambda: jnp.maximum(sample("x", dist.Normal()), 0))().log_prob(1.0), "density"),
        (lambda: infer(lambda: jnp.sin(sample("x", dist.Normal())))().log_prob(0.5), "density"),
        (lambda: infer(lambda: Choice([1.0, 2.0]).log_prob(sample("x", dist.Normal())))(), "'x'.*looked up"),
        (lambda: infer(lambda: sample("x", dist.Normal()) == 1)(), "'x'.*=="),
        (lambda: infer(lambda: math.exp(sample("x", dist.Normal())))(), "'x'.*jnp"),
        (lambda: infer(tolerance=0), "tolerance"),
    ],
)
def test_unsupported_queries_raise_model_error(ask, says):
    with pytest.raises(ModelError, match=says):
        ask()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory works only there.")
def test_ten_dimensional_integral_raises_under_memory_limit():
    program = """
import numpyro, numpyro.distributions as dist
from gricean.inference import infer, require
@infer
def ball():
    xs = [numpyro.sample(f"x{i}", dist.Normal()) for i in range(10)]
    require(sum(x * x for x in xs) < 3)
    return xs[0]
ball()
"""
    capped = f"import resource; resource.setrlimit(resource.RLIMIT_DATA, (2**32, 2**32))\n{program}"
    stderr = subprocess.run([sys.executable, "-c", capped], capture_output=True, text=True, timeout=60).stderr
    assert "LimitError" in stderr and "'x0', 'x1'" in stderr and "fit()" in stderr


@pytest.mark.parametrize("maximum", [jnp.maximum, max])
def test_five_dimensional_integral_raises_early(maximum):
    @infer
    def tug_of_war():
        a, b, c, d, e = (maximum(sample(player, dist.Normal(1, 1)), 0.01) for player in "abcde")
        require(a + b > c + d)
        require(a + d > c + e)
        return a

    with pytest.raises(LimitError, match=r"'c'.* takes about \de\+\d+ points"):
        tug_of_war()


def test_four_dimensional_integral_within_point_limit_succeeds():
    @infer
    def chain():
        for x, y in itertools.pairwise([sample(f"x{i}", dist.Uniform()) for i in range(4)]):
            require(x < y)
        return True

    assert chain().log_evidence == approx_absolute(-np.log(24))


def test_long_integration_shows_progress_only_in_terminal(request, capsys, monkeypatch):
    monkeypatch.setattr(budget, "_PROGRESS_DELAY_SECONDS", 0)
    above(0.1)
    assert not capsys.readouterr().err
    terminal = request.getfixturevalue("terminal")
    above(0.2)
    assert "Integrating over 'height'" in terminal.readouterr().err


def failures(p=0.5, n=0):
    return n if sample(f"stop {n}", dist.Bernoulli(p)) else failures(p, n + 1)


def test_recursion_that_terminates_with_probability_one():
    result = infer(failures)()
    assert 0 < result.error < 1e-5
    assert (result.mean, result.variance) == (approx_absolute(1), approx_absolute(2))
    assert result.log_prob(60) == approx_absolute(-61 * np.log(2))


@pytest.mark.parametrize("source", ["helper", "nested", "earlier", "count"])
def test_truncation_error_accounts_for_all_factors(source):
    prior, earlier = infer(failures), infer(failures)()

    @infer
    def posterior():
        if source == "count":
            n = len("a" * sample("n", dist.Geometric(0.5)))
        else:
            n = failures() if source == "helper" else sample("n", prior() if source == "nested" else earlier)
        sample("seen", dist.Normal(n, 1), obs=60.0)
        return n

    assert posterior().prob(59) == approx_absolute(NORMAL.pdf(59, 60 - np.log(2)))


def test_truncated_value_has_positive_probability_in_caller():
    @infer
    def which():
        p = sample("p", Choice([0.5, 0.51]))
        sample("seen", infer(failures)(p), obs=50)
        return p

    assert which().prob(0.5) == approx_absolute(1 / (1 + 1.02 * 0.98**50))


def test_growing_factor_increases_depth_bound():
    @infer
    def tilted():
        n = failures()
        factor("longer is better", 0.4 * n)
        return n

    assert tilted().log_evidence == approx_absolute(np.log(0.5 / (1 - 0.5 * np.exp(0.4))))


@pytest.mark.slow
def test_traced_recursion_is_correct_or_nan():
    first = jax.jit(lambda p: infer(failures)(p).prob(0))
    assert first(0.5) == approx_absolute(0.5)
    assert np.isnan(first(0.01))


@pytest.mark.slow
def test_nonterminating_executions_raise_limit_error():
    @infer
    def forever():
        for step in range(10**9):
            sample(f"step {step}", Choice([0, 1]))

    with pytest.raises(LimitError, match="step"):
        forever()


def test_a_long_finite_model_stays_exact():
    def capped(n=0):
        return n if n == 200 or numpyro.sample(f"stop {n}", Choice([True, False])) else capped(n + 1)

    result = infer(capped)()
    assert result.error == 0 and len(result.values) == 201


@pytest.mark.parametrize("rounding", [jnp.round, lambda x: (x + 0.5) // 1, lambda x: (x + 0.5).astype(int)])
def test_rounded_values_keep_their_probability(rounding):
    result, values = infer(lambda: rounding(sample("x", dist.Normal(170, 10))))(), np.array([150, 165, 171])
    assert result.log_prob(values) == approx_absolute(
        np.log(NORMAL.cdf(values + 0.5, 170, 10) - NORMAL.cdf(values - 0.5, 170, 10))
    )


def test_conditioning_on_rounded_value():
    @infer
    def grain():
        x, size = sample("x", dist.Uniform(0, 100)), sample("size", Choice([1, 5, 10]))
        require(jnp.round(x / size) * size == 40)
        return size

    assert grain().probs == approx_absolute(np.array([1, 5, 10]) / 16)
    assert infer(lambda: jnp.round(sample("x", dist.Normal())))().log_prob(9) == approx_absolute(
        np.log(NORMAL.sf(8.5) - NORMAL.sf(9.5))
    )


def test_narrow_table_bin_is_integrated():
    table = jnp.zeros(200).at[123].set(1)
    assert infer(lambda: table[(200 * sample("x", dist.Uniform())).astype(int)])().mean == approx_absolute(
        1 / 200, 1e-6
    )


@pytest.mark.parametrize(("rate", "period"), [(1000.0, 2), (5000.0, 10), (300.0, 100)])
def test_divisibility_of_large_counts(rate, period):
    result = infer(lambda: sample("n", dist.Poisson(rate)) % period == 0)()
    assert result.prob(True) == approx_absolute(stats.poisson(rate).pmf(np.arange(0, 8000, period)).sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    "window", [lambda e, low: low < e < low + 0.02, lambda e, low: abs(e - low - 0.01) < 0.01]
)
def test_a_window_on_a_nested_mean(window):
    @infer
    def observer(seen):
        state = sample("state", dist.Normal())
        sample("seen", dist.Normal(state, 0.5), obs=seen)
        return state

    rating = infer(lambda low: window(observer(sample("seen", dist.Normal(0.3, 0.5))).mean, low))
    for low in (0.6, 0.9, -0.5):
        assert rating(low).prob(True) == approx_absolute(np.diff(NORMAL.cdf([low, low + 0.02], 0.24, 0.4))[0])


@pytest.mark.slow
def test_the_gradient_in_a_comparison_that_cannot_be_solved():
    model = infer(lambda a: (x := sample("x", dist.Normal())) * x > a * x + 2)
    gradient = quick_jit(jax.grad(lambda a: model(a).prob(True)))(1.0)
    assert gradient == approx_absolute(NORMAL.pdf(-1) / 3 - 2 * NORMAL.pdf(2) / 3)


@pytest.mark.slow
def test_gradient_at_zero_coefficient_is_correct_or_nan():
    @infer
    def detected(weight, other=None):
        noise, signal = sample("noise", dist.Normal()), sample("signal", dist.Normal(1, 1))
        return (noise if other is None else other * noise) + weight * signal > 0.5

    assert quick_jit(jax.grad(lambda weight: detected(weight).prob(True)))(0.0) == approx_absolute(
        NORMAL.pdf(0.5)
    )
    both = quick_jit(jax.grad(lambda weight, other: detected(weight, other).prob(True)))
    assert np.isnan(both(0.0, 1.0)) or both(0.0, 1.0) == approx_absolute(NORMAL.pdf(0.5))
    assert both(0.5, 1.0) == approx_absolute(NORMAL.pdf(0) / 1.25**0.5)
    for weight, other in [(1e-3, 1.0), (1.0, 1e-3)]:
        sd = np.hypot(weight, other)
        assert both(weight, other) == approx_absolute(
            NORMAL.pdf((weight - 0.5) / sd) * (other**2 + weight / 2) / sd**3
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "cost",
    [
        lambda xp, x, a: abs(x[..., None] - a * np.linspace(-1, 2, 30)).mean(-1),
        lambda xp, x, a: abs(x + xp.sin(x) - a) + xp.stack([x - a, 2 * a - x]).max(0),
    ],
    ids=["many", "unsolved"],
)
def test_gradients_where_a_parameter_moves_kinks(cost):
    @infer
    def model(a):
        factor("cost", -3 * cost(jnp, sample("x", dist.Normal()), a))
        return True

    x = np.linspace(-5, 5, 100_001)
    low, high = (np.log(NORMAL.pdf(x) @ np.exp(-3 * cost(np, x, a))) for a in (0.299, 0.301))
    assert quick_jit(jax.grad(lambda a: model(a).log_evidence))(0.3) == approx_absolute((high - low) / 0.002)


@pytest.mark.slow
def test_traced_thresholds_in_any_unit():
    @infer
    def model(first, second, unit):
        x = sample("x", dist.Normal(0, unit))
        factor("steps", 1.0 * (x > first) + 2.0 * (x > second))
        return True

    total = NORMAL.cdf(1) + np.exp(3) * NORMAL.sf(1)
    compute_value_and_gradient = quick_jit(jax.value_and_grad(lambda *x: model(*x).log_evidence, (0, 1)))
    for unit in (1e-12, 1e8):
        value, (first, second) = compute_value_and_gradient(unit, unit, unit)
        assert value == approx_absolute(np.log(total))
        assert (first + second) * unit == approx_absolute((1 - np.exp(3)) * NORMAL.pdf(1) / total)
        assert first < 0 and second < 0
    rare = infer(lambda least: jnp.exp(sample("x", dist.Normal(-25, 1))) > least)
    assert quick_jit(lambda least: rare(least).prob(True))(np.exp(-24)) == approx_absolute(NORMAL.sf(1))


def test_frames_find_narrow_modes_in_each_row():
    model = infer(lambda gap: sample("x", dist.Normal(gap * sample("k", Choice(np.arange(3))), 0.01)))
    for _, row in model.over({"gap": [10.0, 33.0]}).to_frame().groupby("gap"):
        assert np.trapezoid(row["density"], row["value"]) == approx_absolute(1, 0.01)
        assert row["density"].max() == approx_absolute(NORMAL.pdf(0, 0, 0.01) / 3, 0.01)


def test_frames_find_light_narrow_mode_in_each_row():
    @infer
    def model(centre):
        is_rare = sample("is_rare", Choice([False, True], [0.995, 0.005]))
        return sample("x", dist.Normal(centre, 1e-4) if is_rare else dist.Normal())

    for centre, row in model.over({"centre": [0.3, 40.0]}).to_frame().groupby("centre"):
        assert row["density"].max() == approx_absolute(
            0.005 * NORMAL.pdf(0, 0, 1e-4) + 0.995 * NORMAL.pdf(centre), 1
        )


@pytest.mark.slow
def test_frames_find_every_mode_among_many_branches():
    frame = infer(lambda: sample("x", dist.Normal(sample("k", Choice(np.arange(70))), 1e-3)))().to_frame()
    peaks = frame.groupby(frame["value"].round())["density"].max().loc[0:69]
    assert peaks.to_numpy() == approx_absolute(np.full(70, NORMAL.pdf(0, 0, 1e-3) / 70), 0.3)


@pytest.mark.parametrize("switch", [dist.Bernoulli(0.3), dist.Poisson(1.0)], ids=["coin", "count"])
def test_point_mass_from_multiplication_has_no_density(switch):
    result = infer(lambda: sample("on", switch) * sample("x", dist.Normal()))()
    with pytest.raises(ModelError, match="density"):
        result.log_prob(0.5)


def test_dirichlet_density_matches_scipy():
    result, shares = infer_prior(dist.Dirichlet(np.array([2.0, 3, 4]))), np.array([0.2, 0.3, 0.5])
    assert result.log_prob(shares) == approx_absolute(stats.dirichlet([2, 3, 4]).logpdf(shares))
    assert result.log_prob(0.9 * shares) == -np.inf


@pytest.mark.slow
def test_data_frames_plots_and_repr():
    modes = infer(
        lambda: sample("price", Choice([50.0, 500.0, 5000.0])) + sample("x", dist.Normal())
    )().to_frame()
    assert np.trapezoid(modes["density"], modes["value"]) == approx_absolute(1, 0.05)
    counts = infer(lambda: jnp.round(sample("x", dist.Normal())))().to_frame().set_index("value")
    assert counts.loc[1, "probability"] == approx_absolute(NORMAL.cdf(1.5) - NORMAL.cdf(0.5))
    rows = literal_listener.over({"utterance": ["tall", "silence"]}, theta=1.0)
    assert list(rows.to_frame()) == ["utterance", "value", "density"]
    assert [line.get_ydata().max() for line in rows.plot().lines] == approx_absolute(
        [NORMAL.pdf(1) / NORMAL.sf(1), NORMAL.pdf(0)], 0.02
    )
    heard = pragmatic_listener("tall")
    ax = heard.plot()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("height", "theta") and ax.collections
    assert repr(heard).splitlines()[1].split()[:3] == ["height", "0.43712", "0.93335"]
    assert "–" in repr(infer_prior(dist.Cauchy()))
    assert list(infer(lambda: max(sample("x", dist.Normal()), 0))().to_frame()) == ["value", "cdf"]
    plt.close("all")


def test_plotted_cdf_includes_jump_outside_range_of_density():
    model = infer(lambda gate: sample("x", dist.HurdleGamma(gate, 30.0, 3.0)))
    gates = [0.3, 0.6]
    for line, gate in zip(model.over({"gate": gates}).plot().lines, gates, strict=True):
        assert np.interp([-0.01, 0.0, 0.01], *line.get_data()) == approx_absolute([0, gate, gate])
    plt.close("all")


@pytest.mark.slow
def test_single_precision(single_precision):
    result = above(1.0)
    assert infer_prior(dist.Poisson(3.0)).icdf([0.5, 0.95]).tolist() == [3, 6]
    assert result.mean.dtype == np.float32 and result.mean == approx_absolute(NORMAL.pdf(1) / NORMAL.sf(1))
    assert jax.jit(lambda theta: above(theta).log_prob(2.0))(1.0) == approx_absolute(
        NORMAL.logpdf(2) - NORMAL.logsf(1)
    )
    assert infer(lambda: sample("n", dist.Poisson(3.0)) > 1)().prob(True) == approx_absolute(
        stats.poisson(3).sf(1)
    )


@pytest.mark.slow
def test_frame_of_counts_is_complete_or_raises():
    assert infer_prior(dist.Geometric(0.001)).to_frame()["probability"].sum() == approx_absolute(1)
    with pytest.raises(ModelError, match="too many to list"):
        infer(lambda rate: sample("n", dist.Poisson(rate))).over({"rate": [1.0, 2e5]}).to_frame()


@pytest.mark.parametrize("as_site", [False, True])
def test_every_narrow_peak_of_a_mixture_is_found(as_site):
    centres = np.linspace(-2, 2, 30) + 0.013

    @infer
    def heard():
        x = sample("x", dist.Normal())
        if as_site:
            peak = dist.Normal(sample("centre", Choice(centres)), 1e-4).log_prob(x)
            factor("near", jnp.logaddexp(0, peak + np.log(30)))
        else:
            factor("near", jnp.log1p(jnp.exp(dist.Normal(centres, 1e-4).log_prob(x)).sum()))
        return "heard"

    assert heard().log_evidence == approx_absolute(np.log1p(NORMAL.pdf(centres).sum()))


CLAMPS = {
    "jnp.maximum": lambda x: jnp.maximum(x, 0.01),
    "max": lambda x: max(x, 0.01),
    "if": lambda x: x if x > 0.01 else 0.01,
}


@pytest.mark.slow
@pytest.mark.parametrize("branches_on_coins", [False, True])
@pytest.mark.parametrize("clamp", CLAMPS)
def test_five_dimensional_integral_raises_in_any_execution_order(clamp, branches_on_coins, monkeypatch):
    @infer
    def tug_of_war():
        strength = {player: CLAMPS[clamp](sample(player, dist.Normal(1, 1))) for player in "abcde"}

        def sample_force(player, match):
            is_lazy = sample(f"{player} {match}", dist.Bernoulli(1 / 3))
            effort = (0.5 if is_lazy else 1) if branches_on_coins else jnp.where(is_lazy, 0.5, 1)
            return strength[player] * effort

        require(sample_force("a", 1) + sample_force("b", 1) > sample_force("c", 1) + sample_force("d", 1))
        require(sample_force("a", 2) + sample_force("d", 2) > sample_force("c", 2) + sample_force("e", 2))
        return strength["a"]

    def add_points(self, count, original=budget.PointBudget.add_points):
        evaluated_counts.append(count if self.pilot_weight is None else 0)
        original(self, count)

    evaluated_counts = []
    monkeypatch.setattr(budget.PointBudget, "add_points", add_points)
    with pytest.raises(LimitError, match=r"limits\.points"):
        tug_of_war()
    assert sum(evaluated_counts) < 3e6
