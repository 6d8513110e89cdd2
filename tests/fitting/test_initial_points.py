"""Optima that lie far from 0, or where a lapse makes the surrounding likelihood flat."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, FitWarning, ModelError, fit, infer, optimize, per, recover
from gricean.inference.fitting.density import Density
from numpyro import factor, sample
from pytest import approx

OFFSETS = np.array([-1, 0, 1, 0, 0] * 4)
IMPROPER = dist.ImproperUniform(dist.constraints.real, (), ())


@infer
def guesser(mean):
    guess = sample("guess", Choice(np.arange(0, 1001, 10)))
    factor("accuracy", dist.Normal(mean, 10).log_prob(guess))
    return guess


def observe_guesses(prior, guesses):
    sample("guesses", guesser(sample("mean", prior)).with_lapse(0.05), obs=guesses)


def compute_log_prob_with_outliers(distribution, values):
    return jnp.logaddexp(distribution.log_prob(values), -12.0)


def observe_with_outliers(prior, scale, values):
    factor("values", compute_log_prob_with_outliers(dist.Normal(sample("mean", prior), scale), values))


def test_prior_range_has_the_location_and_scale_of_each_prior():
    def model():
        mean = sample("mean", dist.Normal(np.array([1e6, -3]), np.array([1e4, 0.01])))
        sample("child", dist.Normal(mean[0], 1))
        sample("rate", dist.LogNormal(9, 0.2))
        sample("heavy", dist.Cauchy(-500, 32))
        sample("flat", dist.ImproperUniform(dist.constraints.positive, (), ()))

    prior = Density(model, (), {}).prior_range
    assert prior.location == approx([1e6, -3, 1e6, 9, -500, 0], rel=1e-3)
    assert prior.scale == approx([1e4, 0.01, 1e4, 0.2, 32, 1], rel=0.3)
    assert prior.is_real.tolist() == [True, True, True, False, True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prior", "use_priors"),
    [
        (dist.Normal(0, 1000), True),
        (dist.Uniform(0, 1000), True),
        (dist.LogNormal(0, 5), False),
        (dist.Normal(0, 1), False),
        (IMPROPER, True),
    ],
)
def test_optimize_escapes_a_lapse_plateau(prior, use_priors):
    estimate = optimize(observe_guesses, prior, 830 + 10 * OFFSETS, use_priors=use_priors)
    assert estimate.params["mean"] == approx(830, abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_optimize_prefers_a_narrow_cluster_to_its_outliers(seed):
    values = np.r_[-1234.5 + 0.1 * OFFSETS, 0, 1, 300, 700]
    estimate = optimize(observe_with_outliers, dist.Normal(0, 1000), 0.1, values, seed=seed, starts=1)
    assert estimate.params["mean"] == approx(-1234.5, abs=1e-3)


@pytest.mark.slow
def test_optimize_finds_an_optimum_that_needs_two_coordinates():
    def model():
        center = sample("center", dist.Uniform(0, 1000).expand([2]))
        points = np.array([120, 870]) + 5 * OFFSETS[:, None]
        factor("points", compute_log_prob_with_outliers(dist.Normal(center, 5).to_event(1), points))

    assert optimize(model).params["center"] == approx([120, 870], abs=1e-3)


@pytest.mark.slow
def test_optimize_finds_a_peak_above_a_sloping_outlier_component():
    def model():
        mean = sample("mean", dist.Normal(0, 1000))
        components = dist.Normal(mean, jnp.array([1.0, 3000.0]))
        sample(
            "y",
            dist.MixtureSameFamily(dist.Categorical(jnp.array([0.95, 0.05])), components),
            obs=777.0 + OFFSETS,
        )

    assert optimize(model).params["mean"] == approx(777, abs=1e-3)


@pytest.mark.slow
def test_optimize_finds_the_optimum_of_counts_with_a_lapse_at_the_priors_mode():
    def model():
        guessers = guesser(sample("mean", dist.Gamma(0.001, 0.001))).with_lapse(0.05)
        sample("counts", guessers.counts(), obs={0: 1, 490: 4, 500: 12, 510: 4})

    assert optimize(model, use_priors=False).params["mean"] == approx(500, abs=1e-3)


@pytest.mark.slow
def test_fit_finds_each_participants_optimum():
    means = np.linspace(100, 900, 17)
    trials = pd.DataFrame({"who": np.repeat(range(17), 20), "guess": (means[:, None] + 10 * OFFSETS).ravel()})

    def model():
        guessers = guesser.over({"mean": per(trials["who"], "mean", dist.Normal(0, 1000))})
        sample("guesses", guessers.with_lapse(0.05), obs=trials["guess"])

    posterior = fit(model, draws=200, warmup=150, chains=2)["posterior"]
    assert posterior["mean"].mean(["chain", "draw"]).to_numpy() == approx(means, abs=1)


@pytest.mark.slow
@pytest.mark.parametrize("prior", [dist.Normal(0, 1000), dist.Uniform(0, 1000), IMPROPER])
def test_fit_escapes_a_lapse_plateau(prior):
    mean = fit(observe_guesses, prior, 830 + 10 * OFFSETS, draws=400, warmup=150)["posterior"]["mean"]
    assert [mean.mean(), mean.std()] == approx([830, 10 / np.sqrt(20)], abs=0.4)


@pytest.mark.slow
def test_chains_disagree_between_equal_optima_on_a_lapse_plateau():
    values = np.r_[-700 + OFFSETS, 700 + OFFSETS]
    with pytest.warns(FitWarning, match="disagree"):
        fit(observe_with_outliers, dist.Normal(0, 1000), 1.0, values, draws=100, warmup=100, chains=8)


@pytest.mark.slow
def test_recover_escapes_a_lapse_plateau():
    design = dist.Normal(0, 1000), [None] * 30
    runs = recover(observe_guesses, *design, params={"mean": 640}, runs=4, draws=300, warmup=100)
    assert runs["estimate"].tolist() == approx([640] * 4, abs=7)


@pytest.mark.slow
def test_an_optimum_too_narrow_to_find_is_reported():
    arguments = observe_with_outliers, dist.Normal(0, 1000), 1e-7, np.full(20, 654.321)
    with pytest.warns(FitWarning, match="same at every value of 'mean'"):
        optimize(*arguments)
    with pytest.raises(ModelError, match="same at every value of 'mean'"):
        optimize(*arguments, use_priors=False)


@pytest.mark.slow
def test_two_chains_start_in_both_modes_of_a_sign_symmetry():
    def model():
        sample("y", dist.Normal(sample("x", dist.Normal()) ** 2, 0.01), obs=1.0)

    with pytest.warns(FitWarning, match="disagree"):
        fit(model, draws=50, warmup=100, chains=2)


def observe_heads(prior, heads):
    sample("heads", dist.Binomial(10, sample("p", prior)), obs=heads)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [0, 10])
def test_optimize_warns_if_the_density_diverges_at_a_bound(heads):
    with pytest.warns(FitWarning, match=r"no mode.*'p'"):
        optimize(observe_heads, dist.Beta(0.5, 0.5), heads)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_hierarchy_without_a_mode_is_reported():
    def model():
        means = per(["a", "b", "c"], "mean", dist.Normal(0, sample("spread", dist.HalfNormal())))
        sample("y", dist.Normal(means), obs=np.array([-0.5, 0.1, 0.5]))

    # Rounding decides whether the search reaches the bound or its iteration limit first.
    with pytest.raises((FitWarning, ModelError), match=r"no mode.*'spread'|no optimum"):
        optimize(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("prior", "heads", "expected"), [(dist.Beta(0.5, 0.5), 3, 2.5 / 9), (dist.Beta(1, 9), 0, 0.0)]
)
def test_a_finite_mode_has_no_warning(prior, heads, expected):
    assert optimize(observe_heads, prior, heads).params["p"] == approx(expected, abs=1e-6)
