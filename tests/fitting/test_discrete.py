"""Discrete parameters are marginalized exactly, or raise `ModelError`."""

import itertools
import warnings

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import (
    Choice,
    ModelError,
    fit,
    infer,
    inner_posterior,
    marginal_likelihood,
    optimize,
    per,
    predictions,
    require,
)
from numpyro import handlers, sample
from pytest import approx
from scipy.stats import norm

with warnings.catch_warnings(action="ignore"):
    import arviz as az

RATES = {"guesser": 0.5, "reasoner": 0.9}
HITS = {"ann": 10, "bo": 5, "cy": 8, "dee": 9}
TRIALS = pd.DataFrame(
    [(who, i % 2, "hit" if i < hits else "miss") for i in range(10) for who, hits in HITS.items()],
    columns=["who", "block", "response"],
)
LIKELIHOODS = np.array([[p**hits * (1 - p) ** (10 - hits) for p in RATES.values()] for hits in HITS.values()])
SHARES = (np.arange(2000) + 0.5) / 2000
JOINT = np.c_[1 - SHARES, SHARES][:, None] * LIKELIHOODS
"""For each share of reasoners, participant and type."""
WEIGHTS = JOINT.sum(-1).prod(-1)


@infer
def player(type, tired=0):
    p = RATES[type] - 0.2 * tired
    return sample("response", Choice(["hit", "miss"], [p, 1 - p]))


def types(column, share=None):
    share = sample("share", dist.Uniform()) if share is None else share
    return per(column, "type", Choice(list(RATES), [1 - share, share]))


def analysis(trials, share=None):
    players = player.over({"type": types(trials["who"], share)})
    numpyro.deterministic("mean", players.prob("hit").mean())
    sample("response", players, obs=trials["response"])
    return players


def run_short_fit(model, *args, **options):
    return fit(model, *args, **{"draws": 1000, "warmup": 200, "chains": 2, "progress": False} | options)


@pytest.fixture(scope="module")
def posterior():
    return run_short_fit(analysis, TRIALS)


@pytest.mark.slow
def test_discrete_draws_are_labelled_and_log_likelihood_is_per_participant(posterior):
    share, kinds = posterior["posterior"]["share"], posterior["posterior"]["type"]
    assert share.mean().item() == approx(np.average(SHARES, weights=WEIGHTS), abs=0.025)
    expected = np.average(JOINT[..., 1] / JOINT.sum(-1), 0, WEIGHTS)
    assert (kinds == "reasoner").mean(("chain", "draw")).sel(who=list(HITS)).values == approx(
        expected, abs=0.04
    )
    np.testing.assert_allclose(posterior["posterior"]["mean"], 0.5 + 0.4 * (kinds == "reasoner").mean("who"))
    terms = posterior["log_likelihood"]["response"].sel(who="cy")
    np.testing.assert_allclose(np.exp(terms), (1 - share) * LIKELIHOODS[2, 0] + share * LIKELIHOODS[2, 1])


@pytest.mark.slow
def test_evidence_marginalizes_types_and_requires_the_fitted_data(posterior):
    result = marginal_likelihood(analysis, posterior, TRIALS)
    assert abs(result.log_evidence - np.log(WEIGHTS.mean())) < 3 * result.error < 0.03
    with pytest.raises(ModelError, match="not fitted to this model and these data"):
        marginal_likelihood(analysis, posterior["posterior"], TRIALS[:20])


@pytest.mark.filterwarnings("ignore:::arviz", "ignore:::arviz_stats")
def test_arviz_summary_and_loo_by_participant(posterior):
    assert sorted(az.summary(posterior).index) == ["mean", "share"]
    exact = np.log(WEIGHTS.sum() / (WEIGHTS[:, None] / JOINT.sum(-1)).sum(0))
    loo = az.loo(posterior, pointwise=True)
    assert loo.elpd_i.to_numpy() == approx(exact, abs=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_predictions_follow_each_participants_type_after_saving(posterior, tmp_path):
    posterior.to_netcdf(tmp_path / "fit.nc")
    new = pd.DataFrame({"who": ["cy", "eve"], "response": "hit"})
    table = predictions(analysis, az.from_netcdf(tmp_path / "fit.nc"), new, draws=None)
    expected_probs = [RATES[x] for x in posterior["posterior"]["type"].sel(who="cy").values.ravel()]
    np.testing.assert_allclose(np.exp(table.query("row == 0")["log_prob"]), expected_probs)
    new_participant_prob = 0.5 + 0.4 * posterior["posterior"]["share"].mean().item()
    assert np.exp(table.query("row == 1")["log_prob"]).mean() == approx(new_participant_prob, abs=0.02)
    inner = inner_posterior(analysis, posterior, new, draws=None).query("who == 'cy' and value == 'hit'")
    np.testing.assert_allclose(inner["probability"], expected_probs)


@pytest.mark.slow
def test_optimize_marginalizes_types_across_two_tables():
    first, second = TRIALS.query("who != 'dee' and block == 0"), TRIALS.query("who == 'dee' or block == 1")

    def model():
        sample("first", player.over({"type": types(first["who"])}), obs=first["response"])
        sample("second", player.over({"type": per(second["who"], "type")}), obs=second["response"])

    estimate = optimize(model, use_priors=False, starts=1)
    assert estimate.params["share"] == approx(SHARES[WEIGHTS.argmax()], abs=1e-3) and estimate.n_params == 1
    assert estimate.log_likelihood == approx(np.log(WEIGHTS.max()))
    assert list(estimate.params["type"]) == ["reasoner", "guesser", "reasoner", "reasoner"]


def test_two_parameters_for_each_participant_and_a_continuous_response():
    ratings = np.random.default_rng(0).uniform(0.3, 1, len(TRIALS))

    def model():
        rows = {"type": types(TRIALS["who"], 0.4), "tired": per(TRIALS["who"], "tired", dist.Bernoulli(0.3))}
        sample("rating", dist.Normal(player.over(rows).prob("hit"), 0.2), obs=ratings)

    each = [
        share * prior * norm.pdf(ratings, rate - 0.2 * tired, 0.2).reshape(10, 4).prod(0)
        for (rate, share), (tired, prior) in itertools.product([(0.5, 0.6), (0.9, 0.4)], [(0, 0.7), (1, 0.3)])
    ]
    assert optimize(model).log_likelihood == approx(np.log(sum(each)).sum())


def test_types_may_have_different_supports_with_a_lapse():
    @infer
    def picker(type, options):
        pick = sample("pick", Choice(options))
        require(type == "guesser" or pick == min(options))
        return pick

    def model():
        rows = {"type": types(["x", "x", "y"], 0.5), "options": [["a", "b"], ["c", "d", "b"], ["a", "b"]]}
        sample("pick", picker.over(rows).with_lapse(0.3), obs=["a", "d", "b"])

    assert np.exp(optimize(model).log_likelihood) == approx((1 / 6 + 0.85 * 0.1) / 2 * (0.5 + 0.15) / 2)


def branching(responses):
    kind = sample("kind", Choice(["fair", "biased"], [1, 3]))
    p = sample("p", dist.Uniform())
    options = ["hit", "miss"] if kind == "fair" else ["miss", "hit"]
    sample("response", Choice(options, [1, 1] if kind == "fair" else [1 - p, p]), obs=responses)


@pytest.mark.slow
def test_finite_site_is_marginalized_over_its_branches():
    responses = ["hit"] * 5 + ["miss"]
    posterior = run_short_fit(branching, responses, draws=2000)
    fair, biased = 0.25 / 2**6, 0.75 / 42
    kinds, p = (posterior["posterior"][name].values.ravel() for name in ("kind", "p"))
    assert np.mean(kinds == "fair") == approx(fair / (fair + biased), abs=0.04)
    result = marginal_likelihood(branching, posterior, responses)
    assert abs(result.log_evidence - np.log(fair + biased)) < 3 * result.error < 0.03
    table = predictions(branching, posterior, ["hit"], draws=None)
    np.testing.assert_allclose(np.exp(table["log_prob"]), np.where(kinds == "fair", 0.5, p))
    assert set(table["observed"]) == {"hit"}
    estimate = optimize(branching, responses, starts=1)
    assert estimate.params == {"p": approx(5 / 6), "kind": "biased"}
    assert estimate.log_likelihood == approx(np.log(fair + 0.75 * 5**5 / 6**6))
    fixed = optimize(handlers.condition(branching, {"kind": "fair"}), responses, starts=1)
    assert fixed.log_likelihood == approx(6 * np.log(0.5))


@pytest.mark.slow
def test_a_model_with_only_discrete_parameters_is_drawn_exactly():
    kinds = (posterior := run_short_fit(analysis, TRIALS, 0.5))["posterior"]["type"]
    assert marginal_likelihood(analysis, posterior, TRIALS, 0.5) == approx(
        (np.log(LIKELIHOODS.mean(1)).sum(), 0)
    )
    expected = LIKELIHOODS[:, 1] / LIKELIHOODS.sum(1)
    assert (kinds == "reasoner").mean(("chain", "draw")).values == approx(expected, abs=0.03)


@pytest.mark.slow
def test_conditioned_types_are_excluded_from_the_likelihood():
    kinds = ["reasoner", "guesser", "guesser", "reasoner"]
    estimate = optimize(handlers.condition(analysis, {"type": kinds}), TRIALS, starts=1)
    assert estimate.log_likelihood == approx(np.log(LIKELIHOODS[range(4), [1, 0, 0, 1]]).sum())


def crossed():
    rows = {"type": types(TRIALS["who"]), "tired": per(TRIALS["block"], "tired", dist.Bernoulli(0.5))}
    sample("response", player.over(rows), obs=TRIALS["response"])


def with_hits(use):
    return lambda: use(player.over({"type": types(TRIALS["who"])}).prob("hit"))


def one_branch_has_more():
    if sample("more", dist.Bernoulli(0.5)):
        sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (crossed, "crossed"),
        (with_hits(lambda p: numpyro.factor("all", jnp.log(p).sum())), "do not each depend on one label"),
        (
            with_hits(lambda p: sample("y", dist.Normal(p - p.mean()), obs=np.ones(40))),
            "site 'y' do not each",
        ),
        (with_hits(lambda p: sample("y", dist.Normal(p[::-1]), obs=np.ones(40))), "site 'y' do not each"),
        (with_hits(lambda p: sample("x", dist.Normal(p))), "the prior of 'x' depends"),
        (lambda: types(TRIALS["who"]) == "guesser", "only be a column of over"),
        (lambda: player.over({"tired": [0]}, type=types(["ann"])), "only be a column of over"),
        (one_branch_has_more, "site 'x' is missing, new .* when 'more' is 1"),
        (lambda: sample("x", dist.Uniform(0, sample("top", Choice([1, 2])))), "site 'x' .* range"),
        (lambda: sample("n", dist.Poisson(3.0)), "discrete and not observed"),
    ],
)
def test_unsupported_marginalization_raises(model, message):
    with pytest.raises(ModelError, match=message):
        optimize(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gricean.inference.FitWarning")
def test_a_site_without_types_keeps_a_term_for_each_row():
    def model():
        analysis(TRIALS, 0.5)
        sample("time", dist.Normal(sample("speed", dist.Normal())), obs=np.array([1.0, 2.0]))

    result = run_short_fit(model, draws=5, warmup=0, chains=1)
    terms = result["log_likelihood"]["observations"]
    assert list(terms["group"].values) == ["time 0", "time 1", *(f"who {x}" for x in HITS)]
    np.testing.assert_allclose(terms[0, 0, 2:], np.log(LIKELIHOODS.mean(1)))
    np.testing.assert_allclose(terms.sel(group="time 1"), norm.logpdf(2, result["posterior"]["speed"]))


def test_leave_out_cannot_split_a_participant():
    with pytest.raises(ModelError, match="splits rows that share"):
        fit(analysis, TRIALS, leave_out=TRIALS["block"])
