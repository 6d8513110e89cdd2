"""Each observation inside a model counts once, and for its own row."""

import math

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from distribution_assertions import assert_distribution, assert_model_matches
from gricean.inference import Choice, ModelError, infer
from gricean.inference.enumeration.execution import Site
from gricean.inference.enumeration.queries import describe_unknown_observation
from numpyro import sample

TRIALS = pd.DataFrame({"p": [0.8, 0.1, 0.4], "said": ["yes", "no", "no"], "score": [1.0, 0.0, 0.0]})


@infer
def speaker(p, care=1.0):
    return sample("word", Choice(["yes", "no"], [p * care, 1 - p * care]))


def compute_evidence(make, obs):
    return math.exp(infer(lambda: (sample("data", make(), obs=obs), 0)[1])().log_evidence)


def test_a_frame_of_one_column_is_that_column():
    assert compute_evidence(lambda: speaker.over(TRIALS[["p"]]), TRIALS[["said"]]) == pytest.approx(
        0.8 * 0.9 * 0.6
    )


@pytest.mark.parametrize(
    ("make", "obs"),
    [
        (lambda: speaker.over(TRIALS[["p"]]), TRIALS[["said"]].to_numpy()),
        (lambda: speaker.over(TRIALS[["p"]]), ["yes"]),
        (lambda: dist.Bernoulli(TRIALS.p.to_numpy()), TRIALS[["score"]]),
        (lambda: dist.Normal(TRIALS[["p"]].to_numpy()), TRIALS.score),
        (lambda: dist.Normal().expand([3]).mask(np.ones(3, bool)), TRIALS[["score"]]),
    ],
)
def test_observations_are_never_broadcast_to_more_terms(make, obs):
    with pytest.raises(ModelError, match="one value for each row"):
        compute_evidence(make, obs)


def test_mismatched_row_labels_raise():
    batch = speaker.over(TRIALS.sort_values("p")[["p"]])
    for use in (batch.log_prob, lambda said: compute_evidence(lambda: batch, said)):
        with pytest.raises(ModelError, match="has the labels"):
            use(TRIALS.said)
    with pytest.raises(ModelError, match="has the labels"):
        batch.with_lapse(TRIALS.p)
    assert batch.prob(TRIALS.sort_values("p").said).tolist() == pytest.approx([0.9, 0.6, 0.8])


@pytest.mark.parametrize("dtype", [float, object, "Float64"])
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Choice([1, 2], [1, 3]), 3 / 16),
        (lambda: dist.Categorical(np.array([0.5, 0.2, 0.3])), 0.06),
        (lambda: dist.OrderedLogistic(0.0, np.log([1, 3])), 1 / 16),
        (lambda: dist.Binomial(2, 0.5), 1 / 8),
    ],
)
def test_ratings_stored_as_floats(make, expected, dtype):
    assert compute_evidence(make, pd.Series([1.0, 2.0], dtype=dtype)) == pytest.approx(expected)


@pytest.mark.parametrize(("yes", "no"), [("yes", "no"), (1, 0)])
def test_obs_mask_imputes_missing_values(pick, yes, no):
    said = pd.Series([yes, None, no])

    @infer
    def model(p):
        bias = pick("bias", [0.2, 0.5], [p, 1])
        with numpyro.plate("trials", 3):
            words = sample("said", Choice([yes, no], [bias, 1 - bias]), obs=said, obs_mask=said.notna())
        return words[0], words[1]

    assert_model_matches(model, lambda p: {(yes, yes): 0.032 * p + 0.125, (yes, no): 0.128 * p + 0.125})
    assert model(1.0).log_evidence == pytest.approx(math.log((0.16 + 0.25) / 2))


def test_obs_mask_for_one_label():
    model = infer(lambda seen: sample("said", speaker(0.25), obs="yes", obs_mask=seen))
    assert_distribution(model(True), {"yes": 1})
    assert_distribution(model(False), {"yes": 1, "no": 3})


def describe_observation(distribution, value):
    return describe_unknown_observation([Site("said", distribution, observed_value=value)])


@pytest.mark.parametrize("obs", ["Yse", ["no", "Yse"], np.array(["Yse"]), pd.Series(["no", "Yse"])])
def test_misspelled_observation_message_lists_values(obs):
    expected = "The observed 'Yse' is not among the values, ['yes', 'no']. Did you mean 'yes'?"
    assert describe_observation(speaker(0.5).mask(np.array(True)), obs) == expected
    assert describe_observation(speaker(0.5), "no") == describe_observation(dist.Normal(), 1.0) == ""


@pytest.mark.parametrize("values", [["Bob went", "BOB went"], ["BOB went", "Bob went"]])
@pytest.mark.parametrize(("obs", "expected"), [("Bob Went", "Bob went"), ("BOB wnt", "BOB went")])
def test_suggestion_distinguishes_values_that_differ_in_case(values, obs, expected):
    assert describe_observation(Choice(values), obs).endswith(f"Did you mean {expected!r}?")


@pytest.mark.parametrize("value", [frozenset({"Bob"}), 12, True])
def test_suggestion_for_the_text_of_a_value_names_its_type(value):
    expected = f"Did you mean {value!r}? Its type is {type(value).__name__}, not str."
    assert describe_observation(Choice([value]), str(value)).endswith(expected)
