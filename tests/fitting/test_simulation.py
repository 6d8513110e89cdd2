"""Simulating data, recovering parameters and models from them, and checking fits."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import (
    Choice,
    FitWarning,
    ModelError,
    add_predictions,
    fit,
    infer,
    per,
    plot_predictions,
    plot_recovery,
    predictions,
    recover,
)
from gricean.inference.fitting import recovery
from numpyro import sample
from pytest import approx
from scipy import stats
from scipy.special import betaln

with warnings.catch_warnings(action="ignore"):
    import arviz as az

DESIGN = pd.DataFrame({"who": ["ann", "bo"] * 30, "said": None}, range(100, 160))
TRIALS = DESIGN.assign(said=["yes", "yes", "yes", "no", "yes", "no"] * 10)
SHORT_FIT_OPTIONS = {"draws": 300, "warmup": 100, "progress": False}


@infer
def agent(p, order=1):
    return sample("word", Choice(["yes", "no"][::order], [p, 1 - p][::order]))


def each(trials):
    sample("said", agent.over({"p": per(trials["who"], "p", dist.Beta(2, 2))}), obs=trials["said"])


def pooled(trials):
    sample("said", agent(sample("shared", dist.Beta(2, 2)), order=-1), obs=trials["said"])


def compute_yes_proportions(table):
    return (table["value"] == "yes").groupby(table["row"].map(DESIGN["who"])).mean().to_dict()


@pytest.mark.slow
def test_a_design_is_simulated_from_known_values_or_the_prior():
    table = predictions(each, {"p": {"bo": 0.1, "ann": 0.8}}, DESIGN)
    assert list(table) == ["chain", "draw", "site", "row", "value"] and len(table) == 200 * 60
    assert compute_yes_proportions(table) == approx({"ann": 0.8, "bo": 0.1}, abs=0.02)
    assert compute_yes_proportions(predictions(each, {"p": {"bo": 1}}, DESIGN)) == approx(
        {"ann": 0.5, "bo": 1}, abs=0.05
    )
    totals = (
        (predictions(pooled, None, DESIGN, draws=2000)["value"] == "yes").to_numpy().reshape(-1, 60).sum(1)
    )
    assert (totals.mean(), totals.var()) == approx(stats.betabinom(60, 2, 2).stats(), rel=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"q": 0.5}, "'q', but the model samples no such"),
        ({"p": [0.1] * 3}, "shape"),
        ({"p": {"cy": 1}}, "cy"),
        ({"p": 1.5}, "'said' has no valid probabilities in 200 of 200 draws"),
    ],
)
def test_invalid_known_values_raise(values, message):
    with pytest.raises(ModelError, match=message):
        predictions(each, values, DESIGN)


def test_a_design_cannot_be_fitted():
    with pytest.raises(ModelError, match="missing value"):
        fit(each, DESIGN)


@pytest.fixture(scope="module")
def recovered():
    return recover(each, DESIGN, runs=20, fit_with={"each": each, "pooled": pooled}, **SHORT_FIT_OPTIONS)


@pytest.mark.slow
def test_recovery_finds_the_conjugate_posterior_and_evidence_of_both_models(recovered):
    matching_rows = recovered.query("analysis == 'each'")
    assert (
        list(matching_rows["label"]) == ["ann", "bo"] * 20
        and matching_rows["truth"].corr(matching_rows["estimate"]) > 0.85
    )
    assert (matching_rows["lower"] < matching_rows["truth"]).mean() > 0.9 and (
        matching_rows["truth"] < matching_rows["upper"]
    ).mean() > 0.9
    # `predictions` with the same seed simulates the same data.
    said = predictions(each, None, DESIGN, draws=20)["value"].to_numpy().reshape(20, 30, 2)
    yes, other = (said == "yes").sum(1), recovered.query("analysis == 'pooled'")
    assert matching_rows["estimate"].to_numpy() == approx((yes.ravel() + 2) / 34, abs=0.02)
    assert other["estimate"].to_numpy() == approx((yes.sum(1) + 2) / 64, abs=0.02)
    assert other["truth"].isna().all()
    evidence = (betaln(yes + 2, 32 - yes) - betaln(2, 2)).sum(1)
    assert matching_rows["log_evidence"].to_numpy()[::2] == approx(evidence, abs=0.05)
    assert [ax.get_title().split("\n")[0] for ax in plot_recovery(recovered).axes] == ["each: p"]
    plt.close("all")


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_results(recovered):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with (
        warnings.catch_warnings(action="ignore"),
        distributed.LocalCluster(**options) as cluster,
        distributed.Client(cluster) as client,
    ):
        table = recover(each, DESIGN, runs=4, executor=client.get_executor(), **SHORT_FIT_OPTIONS)
    expected = recovered.query("analysis == 'each' and run < 4").reset_index(drop=True)
    pd.testing.assert_frame_equal(table, expected[table.columns], check_exact=True)


@pytest.mark.slow
def test_completed_runs_are_kept_after_a_failure_and_an_interrupt_without_retracing(monkeypatch):
    def model():
        traced.append(1)
        first = sample("first", dist.Normal(sample("mean", dist.Normal(0, 100)), 10), obs=0.0)
        counts = Choice(["a", "b"], logits=jnp.array([sample("slope", dist.Normal()), 0])).counts()
        sample("second", dist.Normal(first + sample("gap", dist.Normal(0, 5)), 0.01), obs=0.0)
        sample("counts", counts, obs={"a": 10_000, "b": 0})

    def fit_run_with_failures(self, run, data, fit=recovery._Fitter.fit_run):
        trace_counts.append(len(traced))
        if run in (1, 3):
            raise ValueError("no luck") if run == 1 else KeyboardInterrupt
        return fit(self, run, data)

    traced, trace_counts = [], []
    monkeypatch.setattr(recovery._Fitter, "fit_run", fit_run_with_failures)
    with pytest.warns(FitWarning) as warning_records:
        table = recover(model, runs=9, params={"gap": 2}, **SHORT_FIT_OPTIONS)
    assert [str(x.message)[:11] for x in warning_records] == ["Interrupted", "1 of 3 fits"] and len(
        set(trace_counts)
    ) == 1
    assert table.dropna(subset="error")[["run", "error"]].to_numpy().tolist() == [[1, "ValueError: no luck"]]
    close = table.query("parameter in ('gap', 'slope')")
    assert list(close["run"]) == [0, 0, 2, 2] and list(close["estimate"]) == approx(
        list(close["truth"]), abs=0.1
    )
    assert list(table.query("parameter == 'gap'")["truth"]) == [2, 2]


@pytest.mark.slow
def test_types_are_recovered_as_labels():
    @infer
    def typed(type):
        return sample("word", agent({"keen": 0.95, "wary": 0.05}[type]))

    def model(trials):
        types = per(trials["who"], "type", Choice(["keen", "wary"]))
        sample("said", typed.over({"type": types}), obs=trials["said"])

    with ThreadPoolExecutor(2) as threads:
        table = recover(model, DESIGN, runs=4, executor=threads, **SHORT_FIT_OPTIONS)
    assert set(table["truth"]) == {"keen", "wary"} and list(table["estimate"]) == list(table["truth"])


@pytest.mark.slow
def test_recover_raises_for_models_that_cannot_be_simulated():
    def with_factor(trials):
        each(trials)
        numpyro.factor("extra", sample("x", dist.Normal()))

    def reversed_rows(trials):
        each(trials[::-1])

    for model, other, message in [
        (with_factor, each, "factor 'extra' cannot be sampled"),
        (each, with_factor, "'extra' is either simulated or fitted"),
        (each, reversed_rows, "other rows"),
    ]:
        with pytest.raises(ModelError, match=message):
            recover(model, DESIGN, fit_with=other)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::arviz", "ignore::DeprecationWarning")
def test_arviz_plots_and_saves_labelled_predictions(tmp_path):
    posterior = add_predictions(each, fit(each, TRIALS, chains=2, **SHORT_FIT_OPTIONS), TRIALS)
    posterior.to_netcdf(tmp_path / "fit.nc")
    saved = az.from_netcdf(tmp_path / "fit.nc")
    said, labels = saved["posterior_predictive"]["said"], saved["observed_data"]["said"].attrs["labels"]
    assert [labels[i] for i in saved["observed_data"]["said"].values] == list(TRIALS["said"])
    assert (said.sel(trial=[100, 102]) == list(labels).index("yes")).mean().item() == approx(
        32 / 34, abs=0.03
    )
    az.plot_ppc_pava(saved)
    plt.close("all")


@pytest.mark.slow
def test_plot_predictions_compares_model_and_data_by_condition():
    table = plot_predictions(each, {"p": [0.9, 0.4]}, TRIALS, by="who", draws=2000)
    assert table[["who", "value", "n"]].to_numpy().tolist() == [["ann", "yes", 30], ["bo", "yes", 30]]
    assert list(table["people"]) == approx([1, 1 / 3]) and list(table["model"]) == approx(
        [0.9, 0.4], abs=0.01
    )
    bo = table.iloc[1]
    assert (bo.people_lower, bo.people_upper) == approx(
        stats.binomtest(10, 30).proportion_ci(method="wilson")
    )
    assert (bo.model_lower, bo.model_upper) == approx(
        np.divide(stats.binom.interval(0.95, 30, 0.4), 30), abs=0.04
    )
    assert plt.gca().get_title() == "r² = 1.000"
    assert [x.get_text() for x in plt.gca().get_legend().texts] == ["who:", "ann", "bo"]
    assert plt.gca().get_ylabel() == "people (proportion of “yes”)"
    plt.close("all")


@pytest.mark.slow
def test_few_points_have_distinct_markers_and_escaped_labels():
    counts = pd.DataFrame({r"$\oops$": [6, 1], "_b": [3, 1], "c": [1, 8]}, [r"$\x$", "y"])
    plot_predictions(lambda: sample("said", Choice(list(counts)).counts(), obs=counts), {}, draws=5)
    plt.gcf().canvas.draw()
    legend_labels = [x.get_text().replace(r"\$", "$") for x in plt.gca().get_legend().texts]
    assert legend_labels == ["response:", *counts, "row:", *counts.index]
    assert len({(x.get_color(), x.get_marker()) for x in plt.gca().lines[:-1]}) == 6
    plt.close("all")


def test_recovery_names_the_worst_r_hat():
    def create_result(run, r_hat):
        summary = pd.DataFrame({"parameter": ["p"], "label": "bo", "estimate": 0.5, "r_hat": r_hat})
        return recovery._FitResult(run, "", summary)

    with pytest.warns(FitWarning, match=r"in 2 of 3 fits, and reaches 1.30 for p\[bo\] in run 1"):
        recovery._build_table([*map(create_result, range(3), [1.1, 1.3, 1.0], strict=True)], {})


@pytest.mark.slow
def test_plot_predictions_supports_counts_and_continuous_responses():
    counts, y = (
        pd.DataFrame({"a": [6, 1], "b": [3, 1], "c": [1, 8]}, ["x", "y"]),
        np.array([1.0, 2, 4, 8, 9, 7]),
    )

    def model():
        sample("counts", Choice(["a", "b", "c"], np.array([[6, 2, 2], [1, 3, 6]])).counts(), obs=counts)
        sample("y", dist.Normal(sample("mean", dist.Normal()), 0.01), obs=y)

    table = plot_predictions(model, {}, site="counts", draws=2000)
    assert list(table["row"] + table["value"]) == ["xa", "xb", "xc", "ya", "yb", "yc"]
    expected = np.corrcoef([6, 2, 2, 1, 3, 6], counts.to_numpy().ravel())[0, 1] ** 2
    assert table.attrs["r2"] == approx(expected, abs=0.02)
    first = plot_predictions(model, {"mean": 3}, site="y", by=list("pppqqq")).iloc[0]
    assert (first.people_lower, first.people_upper) == approx(
        stats.ttest_1samp(y[:3], 0).confidence_interval()
    )
    assert first.model == approx(3, abs=0.01)
    with pytest.raises(ModelError, match="site="):
        plot_predictions(model, {})
    plt.close("all")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distribution", "responses"),
    [(Choice(["a", "b"]), ["a", "b", "a", "a"]), (dist.Bernoulli(0.5), np.array([1, 0, 1, 1]))],
)
def test_ungrouped_trials_have_no_error_bars_and_the_title_suggests_by(distribution, responses):
    for by, is_grouped in (None, False), (list("ppqq"), True):
        plot_predictions(lambda: sample("said", distribution, obs=responses), {}, by=by, draws=5)
        assert bool(plt.gca().collections) == is_grouped
        assert ("by=" not in plt.gca().get_title()) == is_grouped
    plt.close("all")
