"""Inner integrals of a step function times a shared smooth factor, against closed forms from SciPy."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, ModelError, infer, require, temper
from gricean.inference.integration import budget, cumulative
from gricean.inference.options import Tuning, use_tuning
from gricean.models import comparison_class
from numpyro import factor, sample
from quick_jit import quick_jit
from scipy import integrate, special, stats

TOLERANCE = 1e-5
PRIORS = {
    "normal": (lambda: dist.Normal(1, 0.5), stats.norm(1, 0.5)),
    "laplace": (lambda: dist.Laplace(1, 2), stats.laplace(1, 2)),
    "exponential": (lambda: dist.Exponential(2), stats.expon(scale=0.5)),
    "gamma": (lambda: dist.Gamma(0.5, 2), stats.gamma(0.5, scale=0.5)),
    "beta": (lambda: dist.Beta(0.7, 2), stats.beta(0.7, 2)),
    "student": (lambda: dist.StudentT(3, 1, 2), stats.t(3, 1, 2)),
}


@pytest.fixture
def tabulated_masks(monkeypatch):
    """Tabulate every batch, and collect a mask for each of the integrals that a table evaluated."""

    def integrate_with_tables(*arguments, original=cumulative.integrate_with_tables):
        results = original(*arguments)
        masks.setdefault(arguments[0].site_names[0], []).extend(~np.isnan(results[:, 0]))
        return results

    masks = {}
    monkeypatch.setattr(cumulative, "integrate_with_tables", integrate_with_tables)
    with use_tuning(Tuning(min_tabulated_integrals=1)):
        yield masks


def integrate_reference(function, low, high, points=None):
    return integrate.quad_vec(function, low, high, epsabs=0, epsrel=1e-9, points=points)[0]


def make_listener(make_prior, make_threshold_prior, log_weight):
    """Return a model in which the threshold belongs to the caller, so that x is the inner variable."""

    @infer
    def inner(theta):
        x = sample("x", make_prior())
        factor("weight", log_weight(x, theta))
        return x

    @infer
    def outer():
        theta = sample("theta", make_threshold_prior())
        factor("evidence", inner(theta).log_evidence)
        return inner(theta).mean

    return outer


@pytest.mark.parametrize("prior_name", PRIORS)
def test_window_mass_and_mean_match_scipy(prior_name, tabulated_masks):
    make_prior, reference = PRIORS[prior_name]
    rng = np.random.default_rng(len(prior_name))
    low, high = reference.ppf(rng.uniform([0.05, 0.6], [0.4, 0.9]))
    width = rng.uniform(0.1, 0.9) * (reference.ppf(0.99) - high)

    def log_weight(x, theta):
        return jnp.where(x > theta, jnp.where(x < theta + width, 0.0, -theta), -jnp.inf)

    def compute_weight(x):
        """Integrate over the threshold first, which the model does last."""
        window_start, end = np.clip([x - width, x], low, high)
        return reference.pdf(x) * (end - window_start + np.exp(-low) - np.exp(-window_start))

    kinks = [low + width, high, high + width]
    total, moment = integrate_reference(
        lambda x: compute_weight(x) * np.array([1, x]), low, reference.support()[1], kinks
    )
    result = make_listener(make_prior, lambda: dist.Uniform(low, high), log_weight)()
    assert result.log_evidence == pytest.approx(np.log(total / (high - low)), abs=TOLERANCE)
    assert result.mean == pytest.approx(moment / total, abs=TOLERANCE * reference.std())
    assert np.mean(tabulated_masks["x"]) > 0.9


@pytest.mark.parametrize(
    ("low", "high", "width", "is_tabulated"),
    [(-9, -8, 1, True), (8, 9, 1, True), (45, 46, 1, False), (-1, 1, 1e-9, False)],
)
def test_relative_accuracy_in_tails_and_narrow_windows(low, high, width, is_tabulated, tabulated_masks):
    def compute_log_mass(theta):
        if width < 1:
            return stats.norm.logpdf(theta) + np.log(width)
        near, far = sorted([abs(theta), abs(theta + width)])
        return stats.norm.logsf(near) + np.log1p(-np.exp(stats.norm.logsf(far) - stats.norm.logsf(near)))

    def log_weight(x, theta):
        return jnp.log((x > theta) & (x < theta + width))

    log_scale = compute_log_mass(low)
    total = integrate_reference(lambda theta: np.exp(compute_log_mass(theta) - log_scale), low, high)
    result = make_listener(lambda: dist.Normal(0, 1), lambda: dist.Uniform(low, high), log_weight)()
    assert result.log_evidence == pytest.approx(log_scale + np.log(total / (high - low)), abs=TOLERANCE)
    assert np.mean(tabulated_masks["x"]) == is_tabulated


@pytest.mark.parametrize("scale", [1e-2, 1e-6])
def test_narrow_peak_in_smooth_factor_is_integrated(scale, tabulated_masks):
    def log_weight(x, theta):
        return jnp.logaddexp(0.0, dist.Normal(0.37, scale).log_prob(x)) + jnp.log(x > theta)

    result = make_listener(lambda: dist.Uniform(0, 1), lambda: dist.Uniform(0, 1), log_weight)()
    assert result.log_evidence == pytest.approx(np.log(0.5 + 0.37), abs=TOLERANCE)
    assert any(tabulated_masks["x"])


def make_speaker(make_prior, words, compute_utility):
    @infer
    def literal_listener(word, theta):
        state = sample("state", make_prior())
        require((word == 0) | (state > theta))
        return state

    @infer
    def speaker(x, theta):
        word = sample("word", Choice(words))
        factor("utility", compute_utility(literal_listener(word, theta).log_prob(x), word))
        return word

    return speaker


UTILITIES = {
    "temper": lambda log_prob, word: temper(log_prob - 0.5 * word, 2.0),
    "product": lambda log_prob, word: 2 * log_prob - word,
    "quotient": lambda log_prob, word: (log_prob - word / 2) / 0.5,
}


@pytest.mark.parametrize(("utility_name", "lapse_rate"), [("temper", 0), ("product", 0.1), ("quotient", 0)])
def test_literal_density_cancels_in_speaker(utility_name, lapse_rate, kind, tabulated_masks):
    speaker = make_speaker(lambda: dist.Normal(1, 2), kind([0, 1]), UTILITIES[utility_name])

    def log_weight(x, theta):
        return (speaker(x, theta).with_lapse(lapse_rate) if lapse_rate else speaker(x, theta)).log_prob(1)

    def compute_moments(theta):
        probability = (1 - lapse_rate) * special.expit(-1 - 2 * stats.norm(1, 2).logsf(theta))
        return probability * np.array([stats.norm.sf(theta), stats.norm.pdf(theta)]) + [lapse_rate / 2, 0]

    total, moment = integrate_reference(compute_moments, -2, 2)
    result = make_listener(lambda: dist.Normal(0, 1), lambda: dist.Uniform(-2, 2), log_weight)()
    assert result.log_evidence == pytest.approx(np.log(total / 4), abs=TOLERANCE)
    assert result.mean == pytest.approx(moment / total, abs=TOLERANCE)
    assert np.mean(tabulated_masks["x"]) > 0.9


def test_density_with_unequal_coefficients_does_not_cancel(kind, tabulated_masks):
    speaker = make_speaker(
        lambda: dist.Normal(0, 1), kind([0, 1]), lambda log_prob, word: (1 + word) * log_prob
    )

    def compute_density(x, theta):
        density = np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
        return density * density / (density + special.ndtr(-theta) ** 2)

    def log_weight(x, theta):
        return speaker(x, theta).log_prob(1)

    total = integrate.dblquad(compute_density, -1, 1, lambda theta: theta, 12)[0]
    result = make_listener(lambda: dist.Normal(0, 1), lambda: dist.Uniform(-1, 1), log_weight)()
    assert result.log_evidence == pytest.approx(np.log(total / 2), abs=TOLERANCE)
    assert "x" not in tabulated_masks


@pytest.mark.parametrize("mean", [0.0, 8.0])
def test_density_does_not_cancel_where_it_is_zero(mean, tabulated_masks):
    def log_weight(x, theta):
        log_density = jnp.where(x > 0, -x * x, -jnp.inf)
        return jnp.where(x > 0, log_density - log_density, 1.0) + jnp.log(x < theta)

    prior = stats.norm(mean)
    total = np.e * prior.cdf(0) + integrate_reference(lambda theta: prior.cdf(theta) - prior.cdf(0), 0.5, 1.5)
    result = make_listener(lambda: dist.Normal(mean, 1), lambda: dist.Uniform(0.5, 1.5), log_weight)()
    assert result.log_evidence == pytest.approx(np.log(total), abs=TOLERANCE)


def test_nan_in_cancelled_term_is_reported(tabulated_masks):
    def log_weight(x, theta):
        return jnp.log(x) - jnp.log(x) + jnp.log(x > theta)

    with pytest.raises(ModelError, match="NaN"):
        make_listener(lambda: dist.Normal(0, 1), lambda: dist.Uniform(-1, 1), log_weight)()


def test_unsolved_steps_are_not_tabulated(tabulated_masks):
    def log_weight(x, theta):
        return jnp.log(jnp.floor(x + theta) == 1)

    result = make_listener(lambda: dist.Uniform(0, 4), lambda: dist.Uniform(0, 0.5), log_weight)()
    assert result.log_evidence == pytest.approx(np.log(1 / 4), abs=TOLERANCE)
    assert "x" not in tabulated_masks


@pytest.mark.slow
def test_factorized_result_can_be_compiled(tabulated_masks):
    @infer
    def above(theta):
        x = sample("x", dist.Normal(0, 1))
        require(x > theta)
        return x

    @infer
    def threshold():
        theta = sample("theta", dist.Uniform(-1, 1))
        factor("evidence", above(theta).log_evidence)
        return theta

    posterior = threshold()
    assert all(tabulated_masks["x"])
    # The mass of sf(theta) over (-1, 1) is 1.
    assert quick_jit(posterior.log_prob)(0.3) == pytest.approx(stats.norm.logsf(0.3), abs=TOLERANCE)


@pytest.mark.slow
def test_comparison_class_conditions_match_reference_with_few_points(monkeypatch):
    def add_points(self, count, original=budget.PointBudget.add_points):
        point_counts.append(count if self.pilot_weight is None else 0)
        original(self, count)

    def compute_moments(subordinate, comparison):
        """Integrate over heights in closed form, and over both thresholds by Gauss–Legendre quadrature."""
        abscissas, weights = np.polynomial.legendre.leggauss(200)
        tall, moments = 3 * abscissas[:, None], 0
        for end in (-3, 3):
            short = tall + (end - tall) * (abscissas + 1) / 2
            tall_odds, short_odds = comparison.sf(tall) ** -5.0, comparison.cdf(short) ** -5.0
            bounds = np.stack(np.broadcast_arrays(tall, np.maximum(tall, short)))
            masses = subordinate.sf(bounds)
            tails = np.stack(
                [masses, subordinate.mean() * masses + subordinate.var() * subordinate.pdf(bounds)]
            )
            both_true = (tails[:, 0] - tails[:, 1]) * tall_odds / (1 + tall_odds + short_odds)
            moments += (
                (abs(end - tall) * (both_true + tails[:, 1] * tall_odds / (1 + tall_odds)))
                @ weights
                @ weights
            )
        return moments

    point_counts = []
    monkeypatch.setattr(budget.PointBudget, "add_points", add_points)
    table = comparison_class.predict(continuous=True).query("utterance == 'tall'")
    for row, category in zip(table.itertuples(), comparison_class.CATEGORIES.values(), strict=True):
        subordinate = stats.norm(*category)
        moments = np.array([compute_moments(subordinate, other) for other in (subordinate, stats.norm())])
        assert row.p_superordinate == pytest.approx(moments[1, 0] / moments[:, 0].sum(), abs=TOLERANCE)
        assert row.expected_height == pytest.approx(
            moments[:, 1].sum() / moments[:, 0].sum(), abs=TOLERANCE / 2
        )
    assert sum(point_counts) < 5e6
