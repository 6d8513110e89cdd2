"""The model of Frank, Goodman and Tenenbaum (2009): scores, exact posteriors and the sampler."""

import itertools

import numpy as np
import pandas as pd
import pytest
from conftest import reference
from gricean.inference import create_progress_bar
from gricean.models import predict_referent
from gricean.models.word_learning import FGT2009, lexicons, read_conditions, run, unambiguous_example
from numpy.testing import assert_allclose
from scipy.special import softmax
from word_learning_cases import make_matrix, make_params

REFERENCE = reference("word_learning/fgt2009")
POSTERIORS = REFERENCE["exact_posteriors"]


@pytest.fixture
def load_training(request):
    def load(name):
        if name in REFERENCE["conditions"]:
            return pd.DataFrame(REFERENCE["conditions"][name])
        return read_conditions(request.getfixturevalue("human_data") / "word_learning")[name]

    return load


@pytest.mark.slow
@pytest.mark.parametrize("case", make_params(REFERENCE["log_scores"]))
def test_lexicon_scores(case, load_training, single_precision):
    score = FGT2009(**case["params"]).log_score(load_training(case["condition"]), case["edges"])
    assert score == pytest.approx(case["expected"], rel=0, abs=1e-9)


@pytest.mark.parametrize(("depth", "rationality"), [(0, 0), (1, 2.5), (1, 900)])
def test_scores_of_many_words_and_uneven_trials(depth, rationality):
    links = np.random.default_rng(0).random((23, 4)) < [0.3, 0.5, 0.1, 0]
    trials = [(list(range(23)), [0, 1, 2]), ([3, 3, 7], [1, 3]), ([5], [2])]
    background = softmax(np.log(0.5) * links.any(axis=1))
    expected = -links.sum()
    for words, objects in trials:
        trial_links = links[:, objects]
        logits = np.where(
            trial_links, -rationality * np.log(np.maximum(trial_links.sum(axis=1, keepdims=True), 1)), -1e9
        )
        naming = np.where(trial_links.any(axis=0), softmax(logits, axis=0), background[:, None])
        word_probs = [
            0.4 * background + 0.6 * naming[:, meant].mean(axis=1) if any(meant) else background
            for meant in itertools.product([False, True], repeat=len(objects))
        ]
        expected += np.log(np.mean([probs[words].prod() for probs in word_probs]))
    learner = FGT2009(1, 0.6, rsa_depth=depth, rsa_alpha=rationality)
    score = learner.log_score(pd.DataFrame(trials, columns=["words", "objects"]), np.argwhere(links).tolist())
    assert score == pytest.approx(expected, rel=0, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("case", POSTERIORS)
def test_exact_posteriors(case, load_training, single_precision):
    posterior = FGT2009(**case["params"], progress=False).posterior(load_training(case["condition"]))
    assert_allclose(posterior.matrix, case["marginals"], rtol=1e-9)
    assert not posterior.error.to_numpy().any()
    log_prior_total = posterior.matrix.size * np.log1p(np.exp(-case["params"]["alpha"]))
    assert_allclose(posterior.log_evidence + log_prior_total, case["log_sum_exp_score"], rtol=0, atol=1e-9)


def test_the_documented_example_runs_from_training_to_prediction():
    example = REFERENCE["documented_example"]
    exact = run(FGT2009(alpha=1), unambiguous_example()).matrices["unambiguous"]
    for m, first, second in [
        (exact, "exact", "second_exact"),
        (make_matrix(example["matrix"]), "printed", "second_printed"),
    ]:
        tolerance = 1e-9 if m is exact else 5e-8
        assert_allclose(predict_referent(m, 1, [1, 2, 3]), example[first], rtol=0, atol=tolerance)
        assert_allclose(
            predict_referent(m, 1, [1, 2, 3], prior=[1, 0, 1]), example[second], rtol=0, atol=tolerance
        )


@pytest.mark.slow
@pytest.mark.parametrize("case", POSTERIORS)
def test_the_sampler_agrees_with_exact_posteriors_within_its_error(case, load_training):
    learner = FGT2009(**case["params"], method="sample", max_error=0.002, progress=False)
    estimate, error, log_evidence = learner.posterior(load_training(case["condition"]))
    assert log_evidence is None
    assert 0 < error.to_numpy().max() <= 0.002
    assert (abs(estimate - np.array(case["marginals"])) < 4 * error).all(axis=None)


@pytest.mark.parametrize("parameters", [(0.25, 0.6, 0.05), (5, 0.6, 0.05)])
def test_the_sampler_leaves_local_modes(parameters, load_training):
    repeated = pd.concat([load_training("example_unambiguous")] * 100)
    sampled = FGT2009(*parameters, method="sample", progress=False).learn(repeated)
    assert_allclose(sampled, FGT2009(*parameters).learn(repeated), atol=0.03)


def test_the_sampler_is_seeded_and_raises_if_it_exceeds_max_sweeps(load_training):
    def sample_matrix(seed, **options):
        learner = FGT2009(1, method="sample", seed=seed, progress=False, **options)
        return learner.learn(load_training("example_unambiguous"))

    assert sample_matrix(1).equals(sample_matrix(1))
    assert not sample_matrix(1).equals(sample_matrix(2))
    with pytest.raises(ValueError, match="After 40 sweeps"):
        sample_matrix(1, max_error=1e-6, max_sweeps=40)


@pytest.mark.parametrize(("method", "description"), [("exact", "Summing over"), ("sample", "Sampling")])
def test_progress_appears_only_in_a_terminal(method, description, capsys, monkeypatch, request):
    def create_undelayed_bar(*arguments, **options):
        return create_progress_bar(*arguments, **options | {"delay": 0})

    monkeypatch.setattr(lexicons, "create_progress_bar", create_undelayed_bar)
    FGT2009(1, method=method).learn(unambiguous_example())
    assert capsys.readouterr().err == ""
    request.getfixturevalue("terminal")
    FGT2009(1, method=method, progress=False).learn(unambiguous_example())
    assert capsys.readouterr().err == ""
    FGT2009(1, method=method).learn(unambiguous_example())
    assert f"{description} lexicons" in capsys.readouterr().err


@pytest.mark.slow
def test_seeds_agree_on_a_real_condition(load_training):
    first, second = (
        FGT2009(1, seed=seed, progress=False).learn(load_training("orig_4x4")) for seed in (1, 2)
    )
    assert_allclose(first, second, rtol=0, atol=0.05)


@pytest.mark.parametrize(
    ("options", "words", "objects", "message"),
    [
        ({"gamma": 2}, 2, 2, "gamma is 2"),
        ({"kappa": 0}, 2, 2, "kappa is 0"),
        ({"method": "gibbs"}, 2, 2, "method is 'gibbs'"),
        ({"method": "exact"}, 6, 6, "36 possible links.*method='sample'"),
        ({}, 5000, 10, "50000 possible links"),
        ({}, 2, 40, "40 objects are too many"),
    ],
)
def test_invalid_settings_and_oversized_input_are_refused(options, words, objects, message):
    trial = pd.DataFrame({"words": [list(range(words))], "objects": [list(range(objects))]})
    with pytest.raises(ValueError, match=message):
        FGT2009(1, **options).learn(trial)
