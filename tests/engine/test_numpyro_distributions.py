"""NumPyro's distributions have the same semantics inside and outside a model."""

import inspect
import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from distribution_assertions import assert_distribution, assert_model_matches
from gricean.inference import Choice, ModelError, infer, require
from numpyro import factor, sample
from numpyro.distributions import constraints, transforms
from quick_jit import quick_jit
from scipy import stats

EYE, PAIR, HALVES = np.eye(2), np.array([0.5, 1.5]), np.array([0.25, 0.75])
DEFAULT_ARGUMENTS = {
    **dict.fromkeys(["probs", "gate", "mean", "correlation"], 0.25),
    **{"low": 0.25, "high": 3.0, "total_count": 3, "dimension": 2, "num_steps": 2, "event_shape": (2,)},
    **dict.fromkeys(["scale_tril_row", "scale_tril_column", "transition_matrix", "cov_factor"], EYE),
    **{"base_dist": lambda: dist.Normal(), "mixing_distribution": lambda: dist.Categorical(HALVES)},
}
"""Required arguments, which are otherwise 1.5. Distributions are constructed lazily."""
GAMMA, POISSON = {"base_dist": lambda: dist.Gamma(2.0)}, {"base_dist": lambda: dist.Poisson(2.0)}
WISHART = {"concentration": 3.0, "scale_matrix": EYE}
ARGUMENT_OVERRIDES = {
    "BetaBinomial": {"total_count": 3},
    "CAR": {"loc": PAIR, "adj_matrix": 1 - EYE},
    "CategoricalLogits": {"logits": PAIR},
    "CategoricalProbs": {"probs": HALVES},
    "CirculantNormal": {"loc": PAIR, "covariance_row": PAIR[::-1]},
    "Dirichlet": {"concentration": PAIR},
    "DirichletMultinomial": {"concentration": PAIR},
    "EulerMaruyama": {
        "t": PAIR,
        "sde_fn": lambda: lambda x, t: (-x, 1.0),
        "init_dist": lambda: dist.Normal(),
    },
    "ExpandedDistribution": {**GAMMA, "batch_shape": (2,)},
    "GaussianCopula": {"marginal_dist": lambda: dist.Gamma(2.0), "correlation_matrix": EYE},
    "GaussianCopulaBeta": {"correlation_matrix": EYE},
    "GaussianStateSpace": {"covariance_matrix": EYE},
    "ImproperUniform": {"support": lambda: constraints.positive, "batch_shape": ()},
    "Independent": {"base_dist": lambda: dist.Gamma(PAIR), "reinterpreted_batch_ndims": 1},
    "IntervalCensoredDistribution": {**GAMMA, "left_censored": False, "right_censored": False},
    "LowerTruncatedPowerLaw": {"alpha": -2.0},
    "LowRankMultivariateNormal": {"loc": PAIR, "cov_diag": PAIR},
    "MaskedDistribution": {**GAMMA, "mask": True},
    "MatrixNormal": {"loc": EYE},
    "MixtureGeneral": {"component_distributions": lambda: [dist.Uniform(0, 9), dist.Uniform(0, 1)]},
    "MixtureSameFamily": {"component_distribution": lambda: dist.Gamma(PAIR)},
    "MultinomialLogits": {"logits": PAIR},
    "MultinomialProbs": {"probs": HALVES},
    "MultivariateNormal": {"covariance_matrix": EYE},
    "MultivariateStudentT": {"loc": PAIR, "scale_tril": EYE},
    "OrderedLogistic": {"cutpoints": PAIR},
    "ProjectedNormal": {"concentration": PAIR},
    "SineBivariateVonMises": {"correlation": 0.25},
    "SineSkewed": {"base_dist": lambda: dist.VonMises(PAIR, 1.0).to_event(1), "skewness": PAIR / 4},
    "TransformedDistribution": {
        "base_distribution": lambda: dist.Gamma(2.0),
        "transforms": lambda: transforms.ExpTransform(),
    },
    **dict.fromkeys(["HurdleLogits", "HurdleProbs", "ZeroInflatedLogits", "ZeroInflatedProbs"], POISSON),
    **dict.fromkeys(["LeftTruncatedGamma", "RightTruncatedGamma", "TwoSidedTruncatedGamma"], GAMMA),
    **dict.fromkeys(["LeftCensoredDistribution", "RightCensoredDistribution"], GAMMA),
    **dict.fromkeys(["InverseWishart", "InverseWishartCholesky", "Wishart", "WishartCholesky"], WISHART),
}
DISTRIBUTION_NAMES = [
    name
    for name in dist.__all__
    if isinstance(kind := getattr(dist, name), type) and issubclass(kind, dist.Distribution)
    if kind not in (dist.Distribution, dist.Unit)
]


def make(name, **overrides):
    kind = getattr(dist, name)
    parameters = inspect.signature(kind).parameters.values()
    required = [x.name for x in parameters if x.default is inspect.Parameter.empty]
    arguments = (
        {x: DEFAULT_ARGUMENTS.get(x, 1.5) for x in required} | ARGUMENT_OVERRIDES.get(name, {}) | overrides
    )
    return kind(**{x: value() if callable(value) else value for x, value in arguments.items()})


def get_test_points(name, fn):
    """Return a value in the support of `fn`, and a value outside it if one exists."""
    if name == "IntervalCensoredDistribution":
        return PAIR, PAIR - 1
    if name in ("Delta", "TransformedDistribution"):
        return (0.0, 1.0) if name == "Delta" else (2.0, -1.0)
    inside = np.asarray(fn.support.feasible_like(np.zeros(fn.shape())))
    inside = inside.astype(int) if fn.support.is_discrete else inside
    return inside, inside + (1 if name.startswith("Multinomial") else -7)


@pytest.mark.slow
@pytest.mark.parametrize("name", DISTRIBUTION_NAMES)
def test_factor_and_observation_match_numpyro_log_prob(name):
    fn = make(name)
    values = get_test_points(name, fn)
    with warnings.catch_warnings(action="ignore"):
        expected = quick_jit(lambda: [make(name).log_prob(x).sum() for x in values])()
    expected = [*map(float, expected)]
    factor_model = infer(lambda x: factor("x", make(name).log_prob(x)) or 0)
    observed = infer(lambda x: (sample("x", make(name), obs=x), 0)[1])
    inside, outside = values
    assert np.isfinite(expected[0])
    assert [factor_model(inside).log_evidence, observed(inside).log_evidence] == pytest.approx(
        [expected[0]] * 2
    )

    def compute_log_evidence(model):
        """A nested model may be impossible."""
        return infer(lambda: model(outside).log_evidence)().values[0]

    if np.isnan(expected[1]):
        with pytest.raises(ModelError, match="NaN"):
            compute_log_evidence(factor_model)
    else:
        assert compute_log_evidence(factor_model) == pytest.approx(expected[1])
    # Where NumPyro's `log_prob` ignores the support, an observation outside it is still impossible.
    ignores_support = np.isnan(expected[1]) or name in ("ProjectedNormal", "SineSkewed")
    assert compute_log_evidence(observed) == pytest.approx(-np.inf if ignores_support else expected[1])


@pytest.mark.parametrize(
    ("make", "value"),
    [
        (lambda x: dist.Gamma(x), 1.0),
        (lambda x: dist.Chi2(x), 1.0),
        (lambda x: dist.Pareto(x, 1.0), 2.0),
        (lambda x: dist.Beta(x, 2.0), 0.5),
        (lambda x: dist.Bernoulli(x), 0),
        (lambda x: dist.Binomial(4 * x, 0.5), 0),
        (lambda x: dist.Poisson(x), 0),
        (lambda x: dist.TruncatedNormal(0.0, x, low=0.0), 1.0),
        (lambda x: dist.Dirichlet(jnp.array([x, 2.0])), HALVES),
    ],
)
@pytest.mark.parametrize("observe", [True, False])
def test_invalid_parameter_raises_only_in_accepted_execution(pick, make, value, observe):
    @infer
    def model(floor):
        x = pick("x", [-0.5, 0.25, 0.5])
        sample("y", make(x), obs=value) if observe else factor("y", make(x).log_prob(value))
        require(x > floor)
        return x

    assert_distribution(model(0), {x: np.exp(make(x).log_prob(value)) for x in (0.25, 0.5)})
    with pytest.raises(ModelError, match="NaN"):
        model(-1)


def test_invalid_parameter_gives_nan_in_cdf_and_traced_call():
    model = infer(lambda scale: factor("y", jnp.log(dist.Normal(0, scale).cdf(1.0))) or 0)
    with pytest.raises(ModelError, match="NaN"):
        model(-1.0)
    compute_log_evidence = jax.jit(lambda scale: model(scale).log_evidence)
    assert np.isnan(compute_log_evidence(-1.0)) and compute_log_evidence(2.0) == pytest.approx(
        stats.norm.logcdf(0.5)
    )


def test_boundary_parameters_and_unnormalized_sites_are_supported():
    @infer
    def model():
        factor("never", dist.Categorical(logits=np.array([0, -np.inf, 0])).log_prob(0))
        sample("none", dist.Poisson(0.0), obs=0)
        return sample("x", dist.Categorical(np.array([1.0, 3.0])))

    assert (model().prob(1), model().log_evidence) == pytest.approx((0.75, math.log(0.5)))


def test_varying_support_is_vectorized():
    executions = []

    @infer
    def model(p):
        executions.append(p)
        width = sample("width", Choice(np.array([-1.0, 1.0, 2.0, 4.0])))
        require(width > 0)
        factor("seen", dist.Uniform(0, width).log_prob(1.5) + dist.Exponential(width).log_prob(p))
        return width

    assert_model_matches(model, lambda p: {1.0: 0, 2.0: math.exp(-2 * p), 4.0: math.exp(-4 * p)})
    assert len(executions) == 2


def test_numpyro_validation_is_restored_after_model():
    infer(lambda: dist.Normal(0, -1).batch_shape)()
    with pytest.raises(ValueError, match="invalid scale"):
        dist.Normal(0, -1)


def test_rounding_does_not_take_a_value_out_of_the_support(pick):
    @infer
    def model():
        p = pick("p", np.linspace(0, 1, 11).tolist())
        numpyro.factor("prior", dist.Binomial(10, 0.5).log_prob(p * 10))
        return p

    np.testing.assert_allclose(model().probs, [math.comb(10, k) / 1024 for k in range(11)])


def test_rounded_probabilities_are_accepted_and_unnormalized_ones_raise():
    model = infer(lambda probs: numpyro.factor("f", dist.Categorical(jnp.array(probs)).log_prob(0)) or 1)
    assert model([0.333] * 3).log_evidence == pytest.approx(math.log(0.333))
    with pytest.raises(ModelError, match="out of range"):
        model([0.5] * 3)


def test_open_support_boundary_follows_numpyro_and_logs_once(caplog, pick):
    @infer
    def model():
        x, _ = pick("x", [0.0, 1.0]), pick("other", [0, 1])
        numpyro.factor("near", dist.Exponential(1.0).log_prob(x))
        return x

    assert model().prob(1.0) == 1 and caplog.text.count("no density at the edge") == 1
