import re
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from gricean.inference import (
    Choice,
    FitWarning,
    ModelError,
    encode_labels,
    fit,
    infer,
    inner_posterior,
    optimize,
    per,
    predictions,
    require,
)
from gricean.inference.fitting.density import Density
from gricean.inference.fitting.reporting import compute_r_hat
from numpyro import sample
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide
from pytest import approx

with warnings.catch_warnings(action="ignore"):
    import arviz as az


@infer
def chooser(word, p):
    """Picks the first letter with probability p, and never the third."""
    position = sample("position", Choice([0, 1, 2], [p, 1 - p, 1]))
    require(position < 2)
    return word[position]


# Participant 7 picks the first letter 30 times in 40, and participant 3 does so 10 times.
TRIALS = pd.DataFrame(
    {
        "participant": [7] * 40 + [3] * 40,
        "word": ["abc"] * 40 + ["bde"] * 40,
        "response": ["a"] * 30 + ["b"] * 10 + ["b"] * 10 + ["d"] * 30,
    },
    index=range(100, 180),
)


def analysis(trials):
    with numpyro.plate("trials", len(trials)):
        p = per(trials["participant"], "p", dist.Beta(2, 2))
        choosers = chooser.over({"word": trials["word"], "p": p})
        sample("response", choosers, obs=trials["response"])
    return choosers


def pooled(trials):
    with numpyro.handlers.scope(prefix="all"):
        p = sample("p", dist.Beta(2, 2))
    sample("response", chooser.over(trials[["word"]], p=p), obs=list(trials["response"]))


def run_short_fit(model, *args, **options):
    return fit(model, *args, **{"draws": 500, "warmup": 200, "chains": 2, "progress": False} | options)


@pytest.fixture(scope="module")
def posterior():
    return run_short_fit(analysis, TRIALS)


@pytest.mark.slow
def test_labelled_posterior_matches_the_conjugate_posterior(posterior):
    p = posterior["posterior"]["p"]
    assert p.dims == ("chain", "draw", "participant") and p.shape == (2, 500, 2)
    assert p.mean(("chain", "draw")).sel(participant=[7, 3]).to_numpy() == approx(
        [32 / 44, 12 / 44], abs=0.01
    )
    terms = posterior["log_likelihood"]["response"]
    np.testing.assert_allclose(terms.sel(trial=100), np.log(p.sel(participant=7)))
    assert terms.shape == (2, 500, 80)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_arviz_summarizes_compares_plots_and_saves_fits(posterior, tmp_path):
    other = run_short_fit(pooled, TRIALS)
    assert list(az.summary(posterior).index) == ["p[3]", "p[7]"]
    assert list(az.compare({"pooled": other, "each": posterior}).index) == ["each", "pooled"]
    az.plot_trace(posterior)
    plt.close("all")
    for data, name in [(posterior, "p"), (other, "all.p")]:
        data.to_netcdf(tmp_path / f"{name}.nc")
        saved = az.from_netcdf(tmp_path / f"{name}.nc")
        np.testing.assert_array_equal(saved["posterior"][name], data["posterior"][name])
        assert saved["observed_data"]["response"].to_numpy().tolist() == list(TRIALS["response"])


@pytest.mark.slow
def test_loo_handles_trials_that_no_parameter_affects():
    def model():
        p = sample("p", dist.Beta(2, 2))
        sample("y", chooser.over({"word": ["abc", "aac"] * 10}, p=p), obs=["b", "a"] * 10)

    assert az.loo(run_short_fit(model), pointwise=True).pareto_k.max() < 0.7


@pytest.mark.slow
def test_leave_out_groups_log_likelihood_by_participant(posterior):
    grouped = run_short_fit(analysis, TRIALS, leave_out=TRIALS["participant"])["log_likelihood"]["response"]
    by_trial = posterior["log_likelihood"]["response"]
    np.testing.assert_allclose(grouped.sel(participant=7), by_trial.isel(trial=slice(40)).sum("trial"))


@pytest.mark.slow
def test_predictions_are_labels_and_match_participants_by_label(posterior):
    held_out = pd.DataFrame(
        {"participant": [7, 99], "word": ["xyz", "abc"], "response": ["x", "b"]}, ["old", "new"]
    )
    table = predictions(analysis, posterior, held_out, draws=None)
    assert list(table) == ["chain", "draw", "site", "row", "value", "observed", "log_prob"]
    hits = (table["value"] == table["observed"]).groupby(table["row"]).mean()
    assert hits.to_dict() == approx({"old": 32 / 44, "new": 0.5}, abs=0.05)
    assert np.exp(table.query("row == 'old'")["log_prob"]).mean() == approx(32 / 44, abs=0.01)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("saved/0.1.0-*.nc")), ids=lambda path: path.stem
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fit_saved_by_an_earlier_release_loads_and_predicts(path):
    saved = az.from_netcdf(path)
    p = saved["posterior"]["p"].sel(participant=7).to_numpy()
    assert p.shape == saved["sample_stats"]["diverging"].shape == (2, 10)
    assert saved["observed_data"]["response"].to_numpy().tolist() == list(TRIALS["response"])
    np.testing.assert_allclose(saved["log_likelihood"]["response"].sel(trial=100), np.log(p))
    table = predictions(analysis, saved, TRIALS, draws=None)
    np.testing.assert_allclose(table.query("row == 100")["log_prob"], np.log(p).ravel())


@pytest.mark.slow
def test_a_reparameterised_site_keeps_its_labels():
    def model(trials):
        with numpyro.handlers.reparam(config={"a": numpyro.infer.reparam.LocScaleReparam(0)}):
            a = per(trials["participant"], "a", dist.Normal(0, 3))
        sample(
            "response", chooser.over({"word": trials["word"], "p": jax.nn.sigmoid(a)}), obs=trials["response"]
        )

    data = run_short_fit(model, TRIALS)
    assert data["posterior"]["a"].sel(participant=7).mean() > 0.8
    table = predictions(model, data, TRIALS.iloc[:1])
    assert np.exp(table["log_prob"]).mean() == approx(0.75, abs=0.03)


@pytest.mark.slow
def test_responses_may_be_arrays():
    @infer
    def pair(p):
        with numpyro.plate("coins", 2):
            return sample("heads", dist.Bernoulli(p))

    def model(tosses):
        sample("tosses", pair(sample("p", dist.Uniform())), obs=tosses)

    assert optimize(model, np.array([[0, 1], [1, 1], [1, 1]]), starts=1).params["p"] == approx(5 / 6)


def test_the_inner_posterior_has_a_table_for_each_draw(posterior):
    table = inner_posterior(analysis, posterior, TRIALS.iloc[[0, -1]], draws=5)
    assert list(table) == ["chain", "draw", "row", "participant", "word", "value", "probability"]
    assert len(table) == 5 * 4
    last = table.query("value == 'a'").iloc[-1]
    assert last["probability"] == approx(
        posterior["posterior"]["p"].sel(chain=1, draw=499, participant=7).item()
    )


@pytest.mark.slow
def test_counts_are_observed_and_predicted():
    def model(counts):
        p = sample("p", dist.Beta(2, 2))
        sample("counts", chooser.over({"word": counts.index}, p=p).counts(), obs=counts)

    counts = pd.DataFrame({"c": [0, 0], "b": [10, 20], "a": [30, 0], "d": [0, 0]}, ["abc", "bde"])
    data = run_short_fit(model, counts)
    assert data["posterior"]["p"].mean().item() == approx(52 / 64, abs=0.01)
    totals = (
        predictions(model, data, counts, draws=3)
        .groupby(["chain", "draw", "row"])[["count", "observed"]]
        .sum()
    )
    assert totals.to_numpy().tolist() == [[40, 40], [20, 20]] * (len(totals) // 2)
    with pytest.raises(ModelError, match=r"count of 2 in row bde for 'c'.*lapse"):
        run_short_fit(model, counts.assign(c=[0, 2]))
    with pytest.raises(ModelError, match=r"count for 'd' in row abc.*lapse"):
        run_short_fit(model, counts.assign(d=[2, 0]))


@pytest.mark.slow
def test_optimize_finds_map_and_maximum_likelihood_estimates():
    mode, ml_estimate = optimize(analysis, TRIALS), optimize(analysis, TRIALS, use_priors=False)
    assert mode.method == "maximum a posteriori" and mode.params["p"].to_dict() == approx(
        {3: 11 / 42, 7: 31 / 42}
    )
    assert ml_estimate.method == "maximum likelihood" and ml_estimate.params["p"].to_dict() == approx(
        {3: 0.25, 7: 0.75}
    )
    assert (
        ml_estimate.log_likelihood == approx(60 * np.log(0.75) + 20 * np.log(0.25))
        and ml_estimate.n_params == 2
    )


@pytest.mark.slow
def test_numpyro_mcmc_svi_and_predictive_run_the_same_model():
    key, model = jax.random.key(0), encode_labels(analysis)
    mcmc = MCMC(NUTS(model), num_warmup=100, num_samples=300, progress_bar=False)
    mcmc.run(key, TRIALS)
    assert mcmc.get_samples()["p"].mean(0).tolist() == approx([12 / 44, 32 / 44], abs=0.02)
    assert az.from_numpyro(mcmc, log_likelihood=True)["log_likelihood"]["response"].shape == (1, 300, 80)
    guide = autoguide.AutoDelta(model)
    result = SVI(model, guide, numpyro.optim.Adam(0.05), Trace_ELBO()).run(
        key, 300, trials=TRIALS, progress_bar=False
    )
    assert guide.median(result.params)["p"].tolist() == approx([11 / 42, 31 / 42], abs=0.01)
    unobserved = encode_labels(lambda: sample("x", chooser("abc", sample("p", dist.Uniform()))))
    assert Predictive(unobserved, {"p": np.array([1.0, 0.0])})(key)["x"].tolist() == [0, 1]


def replace_cell(column, value):
    trials = TRIALS.copy()
    trials.loc[105, column] = value
    return trials


@pytest.mark.parametrize(
    ("trials", "message"),
    [
        (TRIALS.iloc[:0], "empty"),
        (TRIALS.drop(columns="response"), "missing: response. The columns are 'participant', 'word'"),
        (replace_cell("response", None), "'response' has a missing value, .* in row 105"),
        (replace_cell("participant", np.nan), "missing value, nan in row 105"),
        (replace_cell("response", "A "), "'A ' in row 105.*Did you mean 'a'"),
        (
            replace_cell("response", "d"),
            "'d' in row 105, which the model rules out or does not offer.*with_lapse",
        ),
        (replace_cell("response", "c"), "'c' in row 105, which the model rules out.*with_lapse"),
    ],
)
@pytest.mark.parametrize("method", [run_short_fit, optimize])
def test_invalid_data_raises_before_sampling(method, trials, message):
    with pytest.raises(ModelError, match=message):
        method(analysis, trials)


@pytest.mark.slow
def test_zero_probability_response_is_reported_with_its_row():
    def model(said):
        sample("said", Choice(np.array([1, 2, 3]), [sample("w", dist.HalfNormal()), 1, 0]), obs=said)

    with pytest.raises(ModelError, match=r"3 in row 2, which the model rules out.*with_lapse"):
        run_short_fit(model, [1, 2, 3])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gricean.inference.FitWarning")
def test_fit_warns_about_r_hat_and_divergences(terminal):
    def two_modes():
        sample("y", dist.Normal(sample("x", dist.Normal()) ** 2, 0.01), obs=1.0)

    def wall():
        x = sample("x", dist.Normal())
        numpyro.factor("wall", -1e6 * (x > 0.5))

    with pytest.warns(FitWarning, match="disagree") as warning_records:
        posterior = run_short_fit(two_modes, chains=6, draws=50, progress=True)
    assert f"R-hat is {float(az.summary(posterior)['r_hat'].iloc[0]):.2f} for x," in str(
        warning_records[-1].message
    )
    assert re.search("compiling.*sampling: 100%", terminal.readouterr().err, re.DOTALL)
    with pytest.warns(FitWarning, match="diverged"):
        run_short_fit(wall, chains=1)


@pytest.mark.slow
@pytest.mark.parametrize("draw_count", [40, 41, 400])
def test_r_hat_of_one_chain_compares_its_halves(draw_count):
    half = draw_count // 2
    draws = np.random.default_rng(0).normal(size=draw_count) + (np.arange(draw_count) >= half)
    ranks = pd.Series(np.r_[draws[:half], draws[-half:]]).rank().to_numpy()
    scores = jax.scipy.special.ndtri((ranks - 3 / 8) / (2 * half + 1 / 4))
    expected = numpyro.diagnostics.gelman_rubin(np.reshape(scores, (2, half)))
    assert expected > 1.05 and compute_r_hat(draws[None, :, None]) == approx([expected], abs=0.005)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("chain_count", [1, 2])
@pytest.mark.parametrize("draw_count", [1, 2, 3, 4, 5, 20])
def test_r_hat_is_nan_for_constant_or_too_few_draws(chain_count, draw_count):
    indices = np.arange(chain_count * draw_count).reshape(chain_count, draw_count)
    constant, binary, drifting = compute_r_hat(np.stack([0 * indices, indices % 2, indices], -1))
    assert np.isnan(constant)
    if draw_count < 4:
        assert np.isnan([binary, drifting]).all()
    else:
        assert binary < 1.05 < drifting


def test_r_hat_matches_arviz():
    x = np.random.default_rng(0).normal(size=(2, 41, 4))
    x[0] = x[0] * [1, 1, 5, 1] + [0, 1, 0, 1]
    x[..., 3] = x[..., 3].round()
    draws = xr.Dataset({"x": (("chain", "draw", "item"), x)})
    assert compute_r_hat(x) == approx(az.rhat(draws)["x"].to_numpy(), abs=1e-12)
    summary = az.summary(draws.isel(draw=slice(40)), round_to="none")
    assert compute_r_hat(x[:, :40]) == approx(summary["r_hat"].to_numpy(float), abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("progress", [True, False])
def test_optimize_reports_compilation_before_running_the_model(progress, terminal):
    stderr_chunks = []

    def coin():
        stderr_chunks.append(terminal.readouterr().err)
        sample("heads", dist.Bernoulli(sample("p", dist.Beta(2, 2))), obs=1)

    optimize(coin, starts=1, progress=progress)
    stderr_text = "".join(stderr_chunks) + terminal.readouterr().err
    assert "compiling" in stderr_chunks[0] and "optimizing" in stderr_text if progress else not stderr_text


@pytest.mark.slow
def test_chains_leave_a_mode_of_negligible_mass():
    def model():
        x = sample("x", dist.Normal(1, 0.1))
        sample("y", dist.Normal(x**2, 0.01), obs=1.0)

    assert run_short_fit(model, chains=4)["posterior"]["x"].min() > 0.9


@pytest.mark.slow
def test_chains_and_rows_are_sharded_across_two_devices():
    code = """
import re, jax, numpy as np, numpyro, numpyro.distributions as dist
from gricean.inference import Choice, fit, infer
numpyro.set_host_device_count(2)

@infer
def coin(bias):
    side = numpyro.sample("side", Choice(["heads", "tails"]))
    numpyro.factor("bias", bias * (side == "heads"))
    return side

mesh = jax.sharding.Mesh(np.array(jax.devices()), "rows")
bias = np.linspace(-1, 1, 64)
with jax.set_mesh(mesh):
    compiled = jax.jit(lambda bias: coin.over({"bias": bias}).prob("heads")).lower(bias).compile()
probs = compiled(bias)
assert [shard.data.shape for shard in probs.addressable_shards] == [(32,), (32,)], probs.sharding
assert re.search(r"f64.32\\b\\S* exponential", compiled.as_text())
np.testing.assert_allclose(probs, 1 / (1 + np.exp(-bias)), atol=1e-6)

def model():
    p = numpyro.sample("p", dist.Uniform())
    numpyro.sample("y", Choice(["heads", "tails"], [p, 1 - p]), obs=["heads"] * 8)

p = fit(model, draws=400, warmup=200, progress=False)["posterior"]["p"]
assert p.shape == (4, 400) and abs(p.mean() - 0.9) < 0.02 and len(set(p[:, 0].to_numpy())) == 4
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("make", "responses"),
    [
        (lambda p: chooser.over({"word": ["abc", "abc", "dbb"]}, p=p), ["a", "c", "b"]),
        (lambda p: chooser("abc", p), ["c", "a", "b"]),
        (lambda p: Choice([3, 1, 2], [p, 0, 1]), np.array([1, 2, 3])),
        (lambda p: Choice([True], [p]), np.array([True, False, True])),
    ],
)
@pytest.mark.parametrize("rates", [1.0, np.array([0.5, 1, 2])])
def test_lapse_log_likelihood_matches_choice_log_prob(make, responses, rates):
    def model():
        p = sample("p", dist.Uniform())
        sample("y", make(p).with_lapse(0.4 * p * rates), obs=responses)

    actual = Density(model, (), {}).compute_terms(np.zeros(1)).log_likelihood["y"]
    np.testing.assert_allclose(actual, make(0.5).with_lapse(0.2 * rates).log_prob(np.array(responses)))


@pytest.mark.slow
def test_no_progress_bar_is_written_to_a_log_file(capsys):
    run_short_fit(pooled, TRIALS, progress=True)
    optimize(pooled, TRIALS, starts=1)
    assert not capsys.readouterr().err
