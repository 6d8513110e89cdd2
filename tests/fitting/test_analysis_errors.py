"""Common mistakes in an analysis raise `ModelError` instead of returning a result."""

import arviz as az
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import (
    Choice,
    ModelError,
    fit,
    infer,
    optimize,
    per,
    plot_predictions,
    predictions,
    recover,
)
from matplotlib.figure import Figure
from numpyro import factor, sample

TRIALS = pd.DataFrame({"who": [*"abc"] * 4, "far": [4, 0, 1, 0] * 3, "said": [*"xyyxxxyxyyxy"]})
TRIALS["group"] = TRIALS["who"] == "a"


@infer
def speaker(far, alpha):
    word = sample("word", Choice(["x", "y"]))
    factor("utility", alpha * far * (word == "x"))
    return word


def observe(trials, alpha):
    sample("said", speaker.over({"far": trials["far"], "alpha": alpha}), obs=trials["said"])


def analysis(trials):
    observe(trials, per(trials["who"], "alpha", dist.Normal()))


def renumbering(trials):
    analysis(trials.sort_values("far").reset_index(drop=True))


def nested(trials):
    observe(trials, per(trials["who"], "alpha", dist.Normal(per(trials["group"], "mean", dist.Normal()))))


def misordered(trials):
    other = per(trials.sort_values("far")["group"], "mean", dist.Normal())
    observe(trials, per(trials["who"], "alpha", dist.Normal()) + other)


def masked(trials):
    speakers = speaker.over(trials[["far"]], alpha=sample("alpha", dist.Normal()))
    sample("said", speakers.mask(trials["said"].notna().to_numpy()), obs=trials["said"])


def test_stringified_tuples_and_lists_raise():
    def observing():
        p = sample("p", dist.Uniform())
        sample("state", Choice([("a",), ("a", "b")], [p, 1 - p]), obs=["('a', 'b')"])

    for slip in (lambda: optimize(observing), lambda: Choice("['a', 'b']")):
        with pytest.raises(ModelError, match="literal_eval"):
            slip()


def either(trials):
    observe(trials, np.full(len(trials), sample("alpha", Choice([0.5, 2.0], [99, 1]))))


def plot_by_condition(model, trials):
    return plot_predictions(model, {"alpha": 1.0}, trials, by="far", draws=5, ax=Figure().subplots())


@pytest.mark.parametrize(
    ("slip", "says"),
    [
        (lambda: optimize(nested, TRIALS), "'alpha' has a value for each row"),
        (lambda: optimize(misordered, TRIALS), "'group' given to per"),
        (
            lambda: optimize(lambda t: observe(t, per(t["who"], "a", dist.Normal()) * t["far"]), TRIALS),
            "to_numpy",
        ),
        (lambda: optimize(either, TRIALS, use_priors=False), "'alpha' is summed out"),
        (lambda: plot_by_condition(renumbering, TRIALS), "another order"),
        (
            lambda: plot_by_condition(lambda t: analysis(t[1:].reset_index(drop=True)), TRIALS),
            "another order",
        ),
        (lambda: recover(analysis, TRIALS, fit_with=renumbering, runs=1), "other rows"),
        (lambda: recover(masked, TRIALS.assign(said=None), runs=1), "masked"),
        (lambda: predictions(analysis, {"alpha": {"A": 1, "b": 2, "c": 3}}, TRIALS), "'A'"),
        (
            lambda: predictions(lambda: sample("s", dist.Dirichlet(np.ones(2))), {"s": {"b": 0.9, "a": 0.1}}),
            "as a list",
        ),
    ],
)
def test_invalid_analysis_raises_a_specific_message(slip, says):
    with pytest.raises(ModelError, match=says):
        slip()


def test_conditions_are_aligned_with_rows_that_the_model_sorts():
    table = plot_by_condition(lambda trials: analysis(trials.sort_values("far")), TRIALS).set_index("far")
    shares = (TRIALS["said"] == "x").groupby(TRIALS["far"]).mean()
    assert table["people"].to_dict() == pytest.approx(shares.to_dict())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:::arviz", "ignore:::arviz_stats")
def test_fit_with_only_categorical_parameters():
    def kinds(trials):
        kind = per(trials["who"], "kind", Choice(["literal", "pragmatic"]))
        by_kind = infer(lambda far, kind: sample("word", speaker(far, 3.0 * (kind == "pragmatic"))))
        sample("said", by_kind.over({"far": trials["far"], "kind": kind}), obs=trials["said"])

    posterior = fit(kinds, TRIALS, draws=100, chains=2, progress=False)
    assert set(posterior["posterior"]["kind"].sel(who="c").values.ravel()) == {"literal"}
    assert len(predictions(kinds, posterior, TRIALS, draws=3)) == 3 * len(TRIALS)
    assert az.loo(posterior).n_data_points == 3


def test_a_prior_for_each_row_is_refused_in_a_short_table_too():
    def shifted(trials):
        means = 1 + per(trials["group"], "mean", dist.Normal())
        observe(trials, per(trials["who"], "alpha", dist.Normal(means)))

    with pytest.raises(ModelError, match="a value for each row"):
        optimize(shifted, TRIALS.head(4))
