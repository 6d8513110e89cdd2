"""A row for which the agent has zero evidence must not be treated as a response of probability 0."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, ModelError, infer, inner_posterior, optimize, per, predictions, require
from gricean.inference.fitting.density import Density
from numpyro import deterministic, factor, sample

TRIALS = pd.DataFrame(
    {"size": [1.0, 2.0, 0.0, 2.0], "said": [1, 2, 1, 1], "slider": [0.9, 0.4, 0.5, 0.6], "who": [*"aabb"]},
    index=[10, 11, 12, 13],
)


@infer
def speaker(size, alpha, slack=0):
    number = sample("number", Choice(np.array([1, 2])))
    require(number <= size + slack)
    factor("utility", alpha * number)
    return number


def speakers(trials, **columns):
    return speaker.over({"size": trials["size"], **columns}, alpha=sample("alpha", dist.Normal()))


def lapsing(trials):
    sample("said", speakers(trials).with_lapse(sample("lapse", dist.Beta(2, 2))), obs=trials["said"])


def sliding(trials):
    sample("slider", dist.Normal(speakers(trials).prob(1), 0.1), obs=trials["slider"])


def kinds(trials, slacks=(0, 0.5)):
    slack = per(trials["who"], "slack", Choice(slacks))
    sample("said", speakers(trials, slack=slack).with_lapse(0.1, [1, 2]), obs=trials["said"])


@pytest.mark.slow
@pytest.mark.parametrize("analysis", [lapsing, sliding, kinds])
def test_fitting_names_the_row(analysis):
    with pytest.raises(ModelError, match=r"Row 12: .* is impossible"):
        optimize(analysis, TRIALS)


@pytest.mark.slow
@pytest.mark.parametrize("analysis", [lapsing, sliding])
def test_predicting_names_the_row(analysis):
    with pytest.raises(ModelError, match="3 of 3 draws and the row at position 2, the model is impossible"):
        predictions(analysis, None, TRIALS, draws=3)


@pytest.mark.parametrize("lapse", [False, True])
def test_all_rows_impossible_raises(lapse):
    @infer
    def mute(size, alpha):
        word = sample("word", Choice(["a", "b"]))
        require(size < 0)
        return word

    def analysis():
        found = mute.over({"size": [1, 2]}, alpha=sample("alpha", dist.Normal()))
        sample("said", found.with_lapse(0.1) if lapse else found, obs=["a", "b"])

    for run in (optimize, lambda model: predictions(model, None, draws=2)):
        with pytest.raises(ModelError, match="is impossible"):
            run(analysis)


@pytest.mark.slow
def test_a_row_may_be_impossible_for_one_kind():
    assert optimize(kinds, TRIALS, (0, 1)).params["slack"]["b"] == 1


def test_analysis_may_handle_an_impossible_row_with_log_evidence():
    def allowing(trials):
        found = speakers(trials)
        mean = jnp.where(found.log_evidence > -jnp.inf, found.prob(1), 0.5)
        sample("slider", dist.Normal(mean, 0.1), obs=trials["slider"])

    assert optimize(allowing, TRIALS).params["alpha"] == pytest.approx(0, abs=1e-5)


def create_reading_analysis(read_log_evidence):
    def analysis(trials):
        result = speakers(trials)
        read_log_evidence(result.log_evidence)
        sample("slider", dist.Normal(result.prob(1), 0.1), obs=trials["slider"])

    return analysis


@pytest.mark.slow
@pytest.mark.parametrize("read_log_evidence", [repr, partial(deterministic, "log_evidence")])
def test_log_evidence_outside_the_likelihood_does_not_allow_an_impossible_row(read_log_evidence):
    analysis = create_reading_analysis(read_log_evidence)
    assert Density(analysis, (TRIALS,), {}).compute_terms(np.zeros(1)).energy == np.inf
    with pytest.raises(ModelError, match="row at position 2, the model is impossible"):
        predictions(analysis, None, TRIALS, draws=2)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
def test_log_evidence_in_the_likelihood_allows_only_its_own_result(transform):
    def analysis(trials, use_second_result):
        result = speakers(trials)
        mean = transform(lambda: jnp.where(result.log_evidence > -jnp.inf, result.prob(1), 0.5))()
        if use_second_result:
            mean += speaker.over({"size": trials["size"]}, alpha=1.0).prob(2)
        sample("slider", dist.Normal(mean, 0.1), obs=trials["slider"])

    assert np.isfinite(Density(analysis, (TRIALS, False), {}).compute_terms(np.zeros(1)).energy)
    assert np.isfinite(predictions(analysis, None, TRIALS, False, draws=2)["log_prob"]).all()
    assert Density(analysis, (TRIALS, True), {}).compute_terms(np.zeros(1)).energy == np.inf


@pytest.mark.slow
def test_log_evidence_in_a_factor_allows_an_impossible_row():
    def analysis(trials):
        result = speakers(trials)
        factor("outliers", jnp.logaddexp(result.log_evidence, -5.0))
        return result

    assert np.isfinite(Density(analysis, (TRIALS,), {}).compute_terms(np.zeros(1)).energy)
    assert set(inner_posterior(analysis, None, TRIALS, draws=2)["draw"]) == {0, 1}


def test_passing_a_result_through_jit_does_not_allow_an_impossible_row():
    def analysis(trials):
        mean = jax.jit(lambda result: result.prob(1))(speakers(trials))
        sample("slider", dist.Normal(mean, 0.1), obs=trials["slider"])

    assert Density(analysis, (TRIALS,), {}).compute_terms(np.zeros(1)).energy == np.inf
