"""NumPyro's handlers, control flow and mixtures work in an analysis, or raise a specific error."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from gricean.inference import Choice, ModelError, fit, optimize, predictions
from numpyro import handlers, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import CircularReparam, LocScaleReparam
from pytest import approx
from scipy.stats import norm

Y = np.array([4.0, 5.0, 6.0])


def maximize_likelihood(model):
    return optimize(model, use_priors=False, starts=1)


def create_posterior(**values):
    return xr.Dataset(
        {name: (("chain", "draw", "step")[: np.ndim(x) + 2], [[x]]) for name, x in values.items()}
    )


def normal(y=None):
    sample("y", dist.Normal(sample("mean", dist.Normal(0, 10)), sample("sd", dist.HalfNormal(10))), obs=y)


@pytest.mark.parametrize(
    "model",
    [
        handlers.condition(lambda: normal(Y), {"mean": 0.0}),
        handlers.substitute(lambda: normal(Y), {"mean": 0.0}),
        handlers.condition(normal, {"mean": 0.0, "y": Y}),
        lambda: handlers.condition(normal, {"mean": 0.0})(Y),
    ],
)
def test_a_fixed_parameter_is_neither_data_nor_fitted(model):
    ml_estimate = maximize_likelihood(model)
    assert ml_estimate.log_likelihood == approx(norm.logpdf(Y, 0, np.sqrt(np.mean(Y**2))).sum())
    assert ml_estimate.n_params == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gricean.inference.FitWarning")
def test_a_fixed_parameter_is_not_scored_or_predicted():
    model = handlers.condition(lambda: normal(Y), {"mean": 0.0})
    posterior = fit(model, draws=10, warmup=10, chains=1, progress=False)
    assert posterior["log_likelihood"]["y"].shape == (1, 10, 3)
    assert set(predictions(model, posterior)["site"]) == {"y"}


def test_fixed_parameter_in_a_hierarchy_is_excluded_from_the_likelihood():
    def model():
        sd = sample("sd", dist.HalfNormal(10))
        with numpyro.plate("groups", 3):
            mean = sample("mean", dist.Normal(0, sd))
        sample("y", dist.Normal(mean, sd), obs=Y)

    ml_estimate = maximize_likelihood(handlers.condition(model, {"mean": 5.0}))
    assert ml_estimate.log_likelihood == approx(norm.logpdf(Y, 5, Y.std()).sum())


@pytest.mark.parametrize(
    ("prior", "reparam"), [(dist.VonMises(0, 2), CircularReparam()), (dist.Normal(0, 2), LocScaleReparam())]
)
def test_reparameterizer_adds_no_likelihood_term(prior, reparam):
    def model():
        sample("y", dist.Normal(sample("mean", prior)), obs=Y - 4)

    assert maximize_likelihood(handlers.reparam(model, {"mean": reparam})).log_likelihood == approx(
        norm.logpdf(Y, 5).sum()
    )


def test_maximum_likelihood_estimate_of_a_hyperparameter_is_nan():
    ml_estimate = maximize_likelihood(
        lambda: sample("y", dist.Normal(sample("mean", dist.Normal(sample("top", dist.Normal())))), obs=Y)
    )
    assert ml_estimate.params == approx({"top": np.nan, "mean": 5}, nan_ok=True) and ml_estimate.n_params == 1


def test_a_param_site_is_refused():
    with pytest.raises(ModelError, match=r"numpyro\.param\('mean'\)"):
        maximize_likelihood(
            lambda: sample(
                "y", dist.Normal(numpyro.param("mean", 0.0), sample("sd", dist.HalfNormal())), obs=Y
            )
        )


@pytest.mark.parametrize("counted", [False, True])
def test_a_choice_may_be_observed_within_scan(counted):
    def model():
        choice = Choice([0, 1], logits=jnp.array([0.0, sample("alpha", dist.Normal(0, 3))]))
        ys = jnp.array([[1, 3], [1, 1]] if counted else [1, 1, 0, 1, 1, 0])
        scan(lambda _, y: (None, sample("y", choice.counts() if counted else choice, obs=y)), None, ys)

    assert maximize_likelihood(model).params["alpha"] == approx(np.log(2))


@pytest.mark.slow
def test_parameters_within_scan_are_fitted_and_replayed():
    def model():
        _, means = scan(lambda _, __: (None, sample("mean", dist.Normal(0, 5))), None, None, length=3)
        sample("y", dist.Normal(means), obs=Y)

    assert maximize_likelihood(model).params["mean"] == approx(Y)
    assert list(predictions(model, create_posterior(mean=Y))["log_prob"]) == approx([norm.logpdf(0)] * 3)


@pytest.mark.slow
def test_speakers_with_different_labels_can_be_mixed():
    def model():
        share = sample("share", dist.Uniform(0, 1))
        speakers = [Choice(["some"]), Choice(["all", "some"])]
        mixture = dist.MixtureGeneral(dist.Categorical(jnp.array([share, 1 - share])), speakers)
        with numpyro.plate("trials", 8):
            sample("said", mixture, obs=pd.Series(["some"] * 7 + ["all"]))

    assert maximize_likelihood(model).params["share"] == approx(0.75)
    assert set(predictions(model, create_posterior(share=1.0))["value"]) == {"some"}


def test_mixture_of_counts_is_aligned_by_value():
    def model():
        share = sample("share", dist.Uniform(0, 1))
        speakers = [Choice(["some", "all"], weights).counts() for weights in ([1, 0], [1, 1])]
        mixture = dist.MixtureGeneral(dist.Categorical(jnp.array([share, 1 - share])), speakers)
        sample("said", mixture, obs=pd.DataFrame({"all": [0] * 7 + [1], "some": [1] * 7 + [0]}))

    assert maximize_likelihood(model).params["share"] == approx(0.75)


@pytest.mark.slow
def test_masked_responses_are_excluded_and_raise_if_used():
    said = pd.Series(["a", None, "a", "b", "a"])

    def model(follow=False):
        p = sample("p", dist.Uniform())
        value = sample("said", Choice(["a", "b"], [p, 1 - p]), obs=said, obs_mask=said.notna().to_numpy())
        if follow:
            sample("time", dist.Normal(p * (value == 1)), obs=np.ones(5))

    ml_estimate = maximize_likelihood(model)
    assert ml_estimate.params == approx({"p": 0.75}) and not ml_estimate.deterministic
    assert list(predictions(model, create_posterior(p=0.5))["observed"].isna()) == list(said.isna())
    with pytest.raises(ModelError, match="obs_mask"):
        maximize_likelihood(lambda: model(follow=True))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Out-of-support")
def test_ratings_may_be_stored_as_floats():
    def model(ratings):
        sample("rating", dist.Categorical(sample("p", dist.Dirichlet(jnp.ones(3)))), obs=ratings)

    ml_estimate = maximize_likelihood(lambda: model(pd.Series([0.0, 1.0, 2.0, 2.0])))
    assert ml_estimate.params["p"] == approx([0.25, 0.25, 0.5], abs=1e-6)
    with pytest.raises(ModelError, match=r"1\.5 in row y.*whole numbers"):
        maximize_likelihood(lambda: model(pd.Series([0.0, 1.5], ["x", "y"])))
    with pytest.raises(ModelError, match=r"-1 in row 1"):
        maximize_likelihood(lambda: model([0, -1]))


def test_a_subclass_of_choice_is_fitted_by_its_own_log_prob():
    class Lapsing(Choice):
        def log_prob(self, value, intermediates=None):
            return jnp.log(0.5 * jnp.exp(super().log_prob(value)) + 0.25)

    def analysis(said):
        p = numpyro.sample("p", dist.Uniform(0, 1))
        numpyro.sample("said", Lapsing(["a", "b"], jnp.array([p, 1 - p])), obs=said)

    estimate = optimize(analysis, np.array(list("aaaaaabbbb")), progress=False)
    assert estimate.params["p"] == pytest.approx(0.7, abs=1e-4)


def test_condition_accepts_a_data_frame():
    def model():
        mean = sample("mean", dist.Normal(0, 10))
        with numpyro.plate("rows", len(Y)):
            sample("y", dist.Normal(mean, 1))

    conditioned = handlers.condition(model, pd.DataFrame({"y": Y}))
    assert optimize(conditioned, use_priors=False, starts=1).params["mean"] == approx(Y.mean())
