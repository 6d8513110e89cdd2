"""A latent site has the distribution of its own sampler, or raises an error."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from distribution_assertions import assert_distribution, assert_model_matches
from gricean.inference import Choice, LimitError, ModelError, infer, require
from numpyro import sample
from numpyro.distributions import constraints, transforms
from pytest import approx
from quick_jit import quick_jit
from scipy import stats
from test_numpyro_distributions import DISTRIBUTION_NAMES, HALVES, PAIR, make

SAMPLE_COUNT = 4000
UNSUPPORTED_NAMES = {
    *("CAR", "CirculantNormal", "EulerMaruyama", "GaussianCopula", "GaussianCopulaBeta"),
    *("GaussianRandomWalk", "GaussianStateSpace", "IntervalCensoredDistribution", "InverseWishart"),
    *("InverseWishartCholesky", "LKJ", "LKJCholesky", "LowRankMultivariateNormal", "MatrixNormal"),
    *("MultivariateNormal", "MultivariateStudentT", "ProjectedNormal", "SineBivariateVonMises"),
    *("SineSkewed", "Wishart", "WishartCholesky", "ZeroSumNormal"),
}
"""Densities over vectors and matrices. A class that NumPyro adds is compared with its sampler."""
ARGUMENTS = {
    "DiscreteUniform": {"low": -1, "high": 3},
    "ImproperUniform": {"support": lambda: constraints.unit_interval, "event_shape": ()},
}


def assert_matches_sampler(make_distribution, sampler=None):
    """Compare the cdf of the first element at and below three sample quantiles, to four standard errors."""
    draw = quick_jit(lambda key: (sampler or make_distribution)().sample(key, (SAMPLE_COUNT,)))
    draws = np.asarray(draw(jax.random.key(0)), float).reshape(SAMPLE_COUNT, -1)[:, 0]
    quantiles = np.quantile(draws, [0.1, 0.5, 0.9], method="lower")
    points = np.concatenate([quantiles - 1e-6, quantiles + 1e-6])
    result = infer(lambda: jnp.ravel(sample("x", make_distribution()))[0])()
    expected = (draws <= points[:, None]).mean(1)
    np.testing.assert_allclose(result.cdf(points), expected, atol=2 / math.sqrt(SAMPLE_COUNT))
    assert result.log_evidence == approx(0, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTRIBUTION_NAMES)
def test_numpyro_distribution_matches_its_sampler_or_raises(name):
    if name in UNSUPPORTED_NAMES:
        with pytest.raises(ModelError, match="cannot be integrated"):
            infer(lambda: sample("x", make(name)))()
    elif name == "TruncatedPolyaGamma":
        with pytest.raises(ModelError, match="NaN"):  # NumPyro's `log_prob` is NaN near 0.
            infer(lambda: sample("x", make(name)))().cdf(0.2)
    else:
        sampler = dist.Uniform if name == "ImproperUniform" else None
        assert_matches_sampler(lambda: make(name, **ARGUMENTS.get(name, {})), sampler)


def create_mixture(*components):
    return dist.MixtureGeneral(dist.Categorical(HALVES), components, support=constraints.real)


def transform(base, *steps):
    return dist.TransformedDistribution(base, [*steps])


EXP, SHIFT = transforms.ExpTransform(), transforms.AffineTransform(1.0, -2.0)
COMPOUNDS = {
    "hurdle over reals": lambda: dist.HurdleDistribution(dist.Normal(1, 1), gate_logits=0.5),
    "hurdle without 0": lambda: dist.HurdleDistribution(dist.DiscreteUniform(2, 4), gate=0.3),
    "hurdle of mixture": lambda: dist.HurdleDistribution(
        dist.MixtureSameFamily(dist.Categorical(HALVES), dist.Poisson(PAIR)), gate=0.1
    ),
    "batched hurdle": lambda: dist.HurdleLogNormal(HALVES[::-1], 0.0, 0.5),
    "zero-inflated without 0": lambda: dist.ZeroInflatedDistribution(dist.DiscreteUniform(2, 4), gate=0.3),
    "zero-inflated choice": lambda: dist.ZeroInflatedDistribution(Choice([3, 7]), gate=0.3),
    "censored": lambda: dist.RightCensoredDistribution(dist.Normal(), True),
    "folded count": lambda: dist.FoldedDistribution(dist.DiscreteUniform(-2, 1)),
    "folded interval": lambda: dist.FoldedDistribution(dist.Uniform(-1, 2)),
    "folded transform": lambda: dist.FoldedDistribution(transform(dist.Normal(), SHIFT)),
    "absolute value": lambda: transform(dist.Normal(1, 1), transforms.AbsTransform()),
    "shifted log-normal": lambda: transform(dist.Normal(), EXP, SHIFT),
    "composed transform": lambda: transform(dist.Normal(), transforms.ComposeTransform([EXP, SHIFT])),
    "transformed count": lambda: transform(dist.Poisson(2.0), SHIFT),
    "transformed batch": lambda: transform(dist.Binomial(2, HALVES), SHIFT, EXP),
    "transformed delta": lambda: transform(dist.Delta(1.0), EXP),
    "transformed hurdle": lambda: transform(dist.HurdleLogNormal(0.4, 0.0, 1.0), SHIFT),
    "spike and slab": lambda: create_mixture(dist.Delta(0.0), dist.Normal()),
    "transformed spike and slab": lambda: transform(create_mixture(dist.Delta(0.0), dist.Normal()), EXP),
    "count or real": lambda: create_mixture(dist.Normal(), dist.Bernoulli(0.5)),
    "mixture of deltas": lambda: dist.MixtureSameFamily(dist.Categorical(HALVES), dist.Delta(PAIR)),
    "mixture of vectors": lambda: dist.MixtureSameFamily(
        dist.Categorical(HALVES), dist.Bernoulli(np.array([[0.1, 0.5], [0.9, 0.2]])).to_event(1)
    ),
    "expanded mixture": lambda: create_mixture(dist.Bernoulli(np.array([0.2])), dist.Delta(PAIR)).expand(
        [2, 2]
    ),
    "expanded delta": lambda: dist.Delta(PAIR, event_dim=1).expand([2]),
    "mask of ones": lambda: dist.Bernoulli(HALVES).mask(np.ones(2, bool)),
    "unequal totals": lambda: dist.Multinomial(np.array([1, 3]), HALVES, total_count_max=3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPOUNDS)
def test_compound_distribution_matches_its_sampler(name):
    assert_matches_sampler(COMPOUNDS[name])


def test_hurdle_has_exact_probabilities_and_gradient():
    model = infer(lambda gate: sample("x", dist.HurdleLogNormal(gate, 0.0, 0.5)) > 0)
    assert quick_jit(jax.value_and_grad(lambda gate: model(gate).prob(True)))(0.6) == approx((0.4, -1))


def test_batched_delta_keeps_its_value_and_log_density(pick):
    @infer
    def model(p):
        x = pick("x", [0.0, 1.0])
        return sample("y", dist.Delta(x + jnp.arange(2.0), log_density=p * x)).sum()

    assert_model_matches(model, lambda p: {1.0: 1, 3.0: math.exp(2 * p)})


@pytest.mark.slow
def test_multinomial_with_a_latent_total_count(pick):
    @infer
    def model(p):
        total = pick("total", [1, 2])
        return sample("counts", dist.Multinomial(jnp.array([total, 2]), jnp.array([p, 1 - p])))[0, 0]

    assert_model_matches(model, lambda p: {0: 1 - p + (1 - p) ** 2, 1: p + 2 * p * (1 - p), 2: p**2})


@pytest.mark.parametrize(
    ("make_distribution", "value", "expected"),
    [
        (COMPOUNDS["hurdle without 0"], 0, 0.3),
        (COMPOUNDS["hurdle without 0"], 3, 0.7 / 3),
        (COMPOUNDS["zero-inflated without 0"], 0, 0.3),
        (COMPOUNDS["folded count"], 0, 0.25),
        (COMPOUNDS["folded count"], 1, 0.5),
        (COMPOUNDS["transformed count"], -3.0, stats.poisson(2).pmf(2)),
        (lambda: transform(dist.Binomial(4, 0.5), transforms.AffineTransform(0, 0.1)), 0.3, 0.25),
        (lambda: transform(dist.Bernoulli(0.3), EXP), math.e, 0.3),
        (lambda: dist.HurdleLogNormal(0.6, 0.0, 0.5), 0.0, 0.6),
        (COMPOUNDS["count or real"], 0.5, 0.25 * stats.norm.pdf(0.5)),
        (
            lambda: dist.Mixture(dist.Categorical(HALVES), [dist.Binomial(n, 0.5) for n in (1, 3)]),
            3,
            0.75 / 8,
        ),
        (
            lambda: dist.Mixture(dist.Categorical(HALVES), [dist.Uniform(0, 1), dist.Uniform(0, 9)]),
            5.0,
            0.75 / 9,
        ),
    ],
)
def test_observation_has_the_mass_that_the_sampler_gives_it(make_distribution, value, expected):
    model = infer(lambda value: sample("x", make_distribution(), obs=value))
    assert model(value).log_evidence == approx(math.log(expected))


class LapsingBernoulli(dist.BernoulliProbs):
    def log_prob(self, value):
        return jnp.log(0.8 * jnp.where(value == 1, self.probs, 1 - self.probs) + 0.1)


class LapsingCategorical(dist.CategoricalProbs):
    def log_prob(self, value):
        return jnp.log(0.8 * jnp.asarray(self.probs)[value] + 0.1)


class LapsingChoice(Choice):
    def __init__(self, p):
        super().__init__([0, 1], [1 - p, p])
        self.rate = 0.2

    def log_prob(self, value):
        return jnp.log((1 - self.rate) * self.prob(value) + self.rate / 2)


LAPSE_DISTRIBUTIONS = [LapsingBernoulli, lambda p: LapsingCategorical(jnp.array([1 - p, p])), LapsingChoice]


@pytest.mark.parametrize("make_distribution", LAPSE_DISTRIBUTIONS)
def test_overridden_log_prob_scores_observations(pick, make_distribution):
    @infer
    def model(p):
        rate = pick("rate", [0.0, 1.0], [p, 1])
        with numpyro.plate("trials", 2):
            sample("y", make_distribution(rate), obs=np.array([1, 1]))
        return rate

    assert_model_matches(model, lambda p: {0.0: 0.01 * p, 1.0: 0.81})


@pytest.mark.parametrize("make_distribution", LAPSE_DISTRIBUTIONS)
def test_overridden_log_prob_scores_latent_values(make_distribution):
    assert_model_matches(
        infer(lambda p: sample("x", make_distribution(p))), lambda p: {0: 0.9 - 0.8 * p, 1: 0.1 + 0.8 * p}
    )
    in_plate = infer(lambda: sample("x", make_distribution(0.0).expand([2])).sum())
    assert_distribution(in_plate(), {0: 0.81, 1: 0.18, 2: 0.01})


def test_overridden_log_prob_may_exceed_the_inherited_support():
    class UniformWithOutliers(dist.Uniform):
        def log_prob(self, value):
            return jnp.log(
                0.9 * jnp.exp(super().log_prob(value)) + 0.1 * jnp.exp(dist.Normal().log_prob(value))
            )

    observed = infer(lambda: sample("x", UniformWithOutliers(), obs=2.0))()
    assert observed.log_evidence == approx(math.log(0.1 * stats.norm.pdf(2)))
    with pytest.raises(ModelError, match=r"total probability of 0\.934"):
        infer(lambda: sample("x", UniformWithOutliers()))()


class Rademacher(dist.Distribution):
    has_enumerate_support = True

    def __init__(self, support, scale=1):
        self._support, self.scale = support, scale
        super().__init__()

    def enumerate_support(self, expand=True):
        return self.scale * jnp.array([-1, 1])

    def log_prob(self, value):
        return jnp.full(jnp.shape(value), -np.log(2))


@pytest.mark.parametrize("support", [constraints.integer_interval(-2, 2), constraints.real, None])
def test_custom_enumerate_support_gives_the_values(pick, support):
    model = infer(lambda: sample("x", Rademacher(support, pick("scale", [1, 2])).expand([2])).sum())
    assert_distribution(model(), {-4: 1, -2: 1, 0: 4, 2: 1, 4: 1, 1: 0})


class ScaledExponential(dist.Distribution):
    """An exponential density with total `mass`. The rest would be a point mass at 0."""

    support = constraints.positive

    def __init__(self, rate, mass):
        self.rate, self.mass = rate, mass
        super().__init__()

    def log_prob(self, value):
        return jnp.log(self.mass * self.rate) - self.rate * value


@pytest.mark.slow
def test_custom_density_is_accepted_where_it_is_normalized(pick):
    @infer
    def model(rate, least_mass):
        mass = pick("mass", [0.5, 1.0])
        x = sample("x", ScaledExponential(rate, mass)) if least_mass < 1 else 0
        require(mass >= least_mass)
        return x

    with pytest.raises(ModelError, match=r"total probability of 0\.5|must integrate to 1"):
        model(2.0, 0.0)
    get_mean = jax.value_and_grad(lambda rate, mass: infer(sample)("x", ScaledExponential(rate, mass)).mean)
    get_mean = quick_jit(get_mean)
    assert get_mean(2.0, 1.0) == approx((0.5, -0.25), rel=1e-5)
    assert np.isnan(get_mean(2.0, 0.5)[0])


def test_custom_density_may_depend_on_a_continuous_site():
    model = infer(lambda mass: sample("x", ScaledExponential(sample("rate", dist.Uniform(1, 2)), mass)))
    assert model(1.0).mean == approx(math.log(2), rel=1e-5)
    with pytest.raises(ModelError):
        model(0.5)


class ClippedNormal(dist.Normal):
    def sample(self, key, sample_shape=()):
        return jnp.maximum(super().sample(key, sample_shape), 0)


class FirstChoice(Choice):
    def sample(self, key, sample_shape=()):
        return self.values[0]


class TemperedPoisson(dist.Poisson):
    def log_prob(self, value):
        return 2 * super().log_prob(value)


class PositiveNormal(dist.Normal):
    support = constraints.positive


@pytest.mark.parametrize(
    ("make_distribution", "message"),
    [
        (ClippedNormal, "overrides sample"),
        (lambda: transform(ClippedNormal(), EXP).expand([2]), "overrides sample"),
        (lambda: FirstChoice(["a", "b"]), "overrides sample"),
        (PositiveNormal, "total probability of 0.5"),
        (lambda: TemperedPoisson(1.0), "total probability"),
        (lambda: create_mixture(ScaledExponential(1.0, 0.5), dist.Normal()), "total probability of 0.5"),
        (lambda: dist.Bernoulli(0.3).mask(False), "cannot be masked"),
        (lambda: Choice(["a", "b"]).mask(np.array([True, False])), "cannot be masked"),
        (lambda: dist.Normal().mask(False).expand([2]), "cannot be masked"),
    ],
)
def test_conflict_between_sampler_and_log_prob_raises(make_distribution, message):
    with pytest.raises(ModelError, match=message):
        infer(lambda: sample("x", make_distribution()))()


def test_subclass_without_overrides_keeps_exact_zeros():
    class Certain(dist.BernoulliProbs):
        def __init__(self):
            super().__init__(1.0)

    assert infer(lambda: sample("x", Certain()))().log_prob(0) == -math.inf


@pytest.mark.parametrize(
    "make_distribution",
    [
        lambda: dist.Binomial(10**9, 0.5),
        lambda: dist.DiscreteUniform(0, 10**9),
        lambda: dist.BetaBinomial(1.0, 1.0, 10**9),
        lambda: dist.Binomial(10**6, 0.5).expand([1000]),
        lambda: dist.Multinomial(10**9, np.full(1000, 0.001)),
        lambda: dist.Multinomial(2, np.full(1000, 0.001)),
        lambda: dist.DirichletMultinomial(PAIR, 10**9),
    ],
)
def test_oversized_support_raises_before_allocation(make_distribution):
    with pytest.raises(LimitError, match=r"Site 'x' has .* values"):
        infer(lambda: sample("x", make_distribution()))()


@pytest.mark.parametrize("is_general", [False, True])
def test_an_observed_mixture_of_transformed_counts_has_no_jacobian(is_general):
    def create_slider(p):
        return dist.TransformedDistribution(dist.Binomial(10, p), dist.transforms.AffineTransform(0, 0.1))

    mixing_distribution, halves = dist.Categorical(np.array([0.5, 0.5])), np.array([0.5, 0.5])
    components = [create_slider(0.5), create_slider(0.5)] if is_general else create_slider(halves)
    model = infer(lambda: sample("x", dist.Mixture(mixing_distribution, components), obs=0.3))
    assert np.exp(model().log_evidence) == pytest.approx(120 / 1024)
