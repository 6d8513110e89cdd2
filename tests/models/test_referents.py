"""compute_referent_probs, predict_referent and predict_referents."""

import subprocess
import sys
from contextlib import nullcontext

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
import xarray as xr
from conftest import reference
from gricean.inference import Choice, ModelError
from gricean.models import compute_referent_probs, predict_referent, predict_referents, rsa
from gricean.models import word_learning as wl
from gricean.models.referents import NovelLabelWarning
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density
from word_learning_cases import convert_arguments, make_matrix, make_params

REFERENCE = reference("word_learning/predict_referent")
VALID = [case for case in REFERENCE["cases"] if case["status"] != "invalid"]
INVALID = [case for case in REFERENCE["cases"] if case["status"] == "invalid"]
GRADED = make_matrix(REFERENCE["matrices"]["graded"])
CHAIN = np.array([[1.0, 1.0, 0.0], [0.0, 1.0, 1.0], [0.0, 0.0, 1.0]])


def get_arguments(case):
    return convert_arguments(REFERENCE["matrices"][case["matrix"]], case["word"], case["objects"])


@pytest.mark.slow
@pytest.mark.parametrize("case", make_params(VALID))
def test_reference_answers_need_no_x64(case, single_precision):
    near_miss = case["note"] in ("labels are case sensitive", "no labels, label given")
    with pytest.warns(NovelLabelWarning) if near_miss else nullcontext():
        probs = predict_referent(*get_arguments(case), **case["args"])
    assert_allclose(probs, case["expected"], rtol=1e-9, atol=1e-300)


@pytest.mark.parametrize("case", make_params(INVALID))
def test_invalid_input_is_refused_by_name(case):
    causes = {
        "prior": "prior",
        "depth": "depth",
        "exponent": "d is",
        "rationality": "rsa_alpha",
        "missing entry": "m has",
        "candidates": "objects",
        "column": "objects",
    }
    argument = next((name for cause, name in causes.items() if cause in case["note"]), "word")
    with pytest.raises(ValueError, match=f"^{argument}"):
        predict_referent(*get_arguments(case), **case["args"])


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_array_function_follows_the_equations(depth):
    m, prior = np.array([[0.5, 0.7, 0.1], [0.2, 0.6, 0.0], [0.0, 0.3, 1.0]]), np.array([1.0, 2.0, 3.0])
    expected = prior * m**0.8
    for _ in range(depth):
        speaker = (expected / expected.sum(axis=1, keepdims=True)) ** 1.5
        expected = prior * speaker / speaker.sum(axis=0)
    probs = compute_referent_probs(m, prior, d=0.8, alpha=1.5, depth=depth)
    assert_allclose(probs, expected / expected.sum(axis=1, keepdims=True), rtol=1e-12)


@pytest.mark.slow
def test_array_function_gives_the_prior_for_a_word_that_fits_nothing():
    assert_allclose(
        compute_referent_probs(np.array([[0, -1], [1, 0]]), np.array([1, 3])), [[0.25, 0.75], [1, 0]]
    )


@pytest.mark.slow
def test_array_function_supports_jit_vmap_and_grad():
    def compute_toy_prob(alpha):
        return compute_referent_probs(np.array([[1, 0], [1, 1]]), alpha=alpha, depth=1)[1, 1]

    alphas = np.array([0.0, 1.0, 3.0])
    probs, derivatives = jax.jit(jax.vmap(jax.value_and_grad(compute_toy_prob)))(alphas)
    assert_allclose(probs, 1 - 1 / (2 + 2**alphas))
    assert_allclose(derivatives, np.log(2) * 2**alphas / (2 + 2**alphas) ** 2)


SYNONYMS = np.array([[1.0, 1.0, 0.0], [1.0, 1.0, 0.0], [0.0, 1.0, 1.0], [0.0, 0.0, 1.0]])


def predict_with_rsa(alpha):
    game = rsa.Game(Choice([0, 1, 2], [1, 2, 3]), range(4), lambda word, state: SYNONYMS[word, state], alpha)
    return rsa.listener(0, game).prob(np.arange(3))


def predict_pragmatically(alpha, d=None):
    return predict_referent(SYNONYMS, 0, [0, 1, 2], [1, 2, 3], pragmatic=True, rsa_alpha=alpha, d=d)


@pytest.mark.parametrize(
    "predict",
    [
        predict_with_rsa,
        predict_pragmatically,
        lambda alpha: predict_pragmatically(alpha / 1000, d=1000),
        lambda alpha: wl.rsa_listener(SYNONYMS, [1, 2, 3], alpha)[0],
        lambda alpha: compute_referent_probs(SYNONYMS, np.array([1, 2, 3]), alpha=alpha, depth=1)[0],
        lambda d: predict_referent([[3, 3, 1]], 0, [0, 1, 2], [1, 2, 3], d=d),
    ],
    ids=["rsa", "rsa_alpha", "product", "table", "array", "d"],
)
def test_extreme_exponent_gives_the_limit_or_an_error(predict):
    # In the limit, objects 0 and 1 tie, so their prior decides. Large log weights would absorb that prior.
    assert_allclose(predict(rsa.MAX_ALPHA), [1 / 3, 2 / 3, 0], rtol=1e-6)
    for exponent in (2 * rsa.MAX_ALPHA, 1e20):
        with pytest.raises((ValueError, ModelError), match=r"1e\+09"):
            predict(exponent)


def test_extreme_traced_exponents_give_nan():
    predict = jax.jit(predict_pragmatically)
    assert np.isnan(predict(1e20, 1.0)[:2]).all() and np.isnan(predict(1e6, 1e6)[:2]).all()


@pytest.mark.parametrize("labels", [[3, 1], ["3", "1"], [3.0, 1.0]])
@pytest.mark.parametrize("one", [1, "1", 1.0, np.int64(1)])
@pytest.mark.parametrize("wrap", [lambda m: m, xr.DataArray])
def test_numbers_are_labels_in_a_labelled_matrix(labels, one, wrap):
    m = wrap(pd.DataFrame([[9, 9], [1, 3]], index=labels, columns=labels))
    assert_allclose(predict_referent(m, one, [one, 3, 0]), [0.75, 0.25, 0])


def test_an_axis_without_coordinates_is_indexed_by_position():
    m = xr.DataArray([[1, 3]], dims=["word", "object"], coords={"word": ["dax"]})
    assert_allclose(predict_referent(m, "dax", [1, 0]), [0.75, 0.25])


def test_an_integer_against_text_labels_shows_how_to_pick_by_position():
    with pytest.raises(ValueError, match=r"word 0 is a number.*m\.index\[i\]"):
        predict_referent(GRADED, 0, ["cup", "dog"])


@pytest.mark.parametrize("typo", ["Cup", " cup", "c up"])
def test_a_near_miss_is_novel_and_names_the_label(typo):
    with pytest.warns(NovelLabelWarning, match="Did you mean 'cup'") as caught:
        assert_allclose(predict_referent(GRADED, "dax", [typo, "dog"]), [0, 1])
    assert caught[0].filename == __file__


def test_a_labelled_prior_in_another_order_is_refused():
    prior = pd.Series({"dog": 8, "cup": 1})
    assert_allclose(predict_referent(GRADED, "dax", ["dog", "cup"], prior), [0.5, 0.5])
    with pytest.raises(ValueError, match="prior is read in order"):
        predict_referent(GRADED, "dax", ["cup", "dog"], prior)


@pytest.mark.slow
def test_trials_with_the_same_candidates_share_one_speaker():
    m = np.ones((100, 100))
    compute_table = jax.jit(
        lambda m: predict_referents(m, range(100), [range(100)] * 100, pragmatic=True).probs
    )
    assert compute_table.lower(m).compile().memory_analysis().temp_size_in_bytes < 20 * m.nbytes


def test_relabelling_a_matrix_takes_effect():
    m = pd.DataFrame([[1, 3]], index=["dax"], columns=["cup", "dog"])
    assert_allclose(predict_referent(m, "dax", ["cup", "dog"]), [0.25, 0.75])
    m.columns = ["dog", "cup"]
    assert_allclose(predict_referent(m, "dax", ["cup", "dog"]), [0.75, 0.25])


def test_extreme_entries_and_close_thresholds_need_no_x64(single_precision):
    close = [[0.3, np.nextafter(0.3, 0)]]
    assert predict_referent(close, 0, [0, 1], threshold=0.3).tolist() == [1, 0]
    assert_allclose(predict_referent([[1e-310, 3e-310]], 0, [0, 1]), [0.25, 0.75], rtol=1e-9)
    traced = jax.jit(lambda d: predict_referent([[1e-200, 3e-200]], 0, [0, 1], d=d))(2.0)
    assert_allclose(traced, [0.1, 0.9], rtol=1e-6)
    assert not jax.config.jax_enable_x64


@pytest.mark.slow
@pytest.mark.parametrize("pragmatic", [False, True])
def test_a_traced_value_that_would_be_refused_gives_nan(pragmatic):
    valid = {"m": CHAIN, "word": 0, "objects": np.arange(2), "prior": np.ones(2), "d": 1.0, "threshold": 0.5}
    invalid = {"m": CHAIN + np.inf, "word": -1, "objects": np.array([0, -1]), "prior": np.array([1.0, -1])}
    invalid |= {"d": -1.0, "threshold": np.nan} | ({"rsa_alpha": -1.0} if pragmatic else {})
    predict = jax.jit(lambda **arguments: predict_referent(**arguments, pragmatic=pragmatic))
    assert_allclose(predict(**valid), predict_referent(**valid, pragmatic=pragmatic))
    for name, value in invalid.items():
        assert np.isnan(predict(**valid | {name: value})).all(), name


def test_concrete_arguments_work_inside_jit():
    assert_allclose(jax.jit(lambda x: x * predict_referent(CHAIN, 0, [0, 1]))(2.0), [1, 1])


@pytest.mark.parametrize("pragmatic", [False, True])
def test_jit_and_vmap_over_positions(pragmatic):
    words, objects = np.array([0, 1, 7]), np.array([[0, 1, 2], [2, 9, 1], [1, 0, 2]])
    batched = jax.jit(jax.vmap(lambda m, w, o: predict_referent(m, w, o, pragmatic=pragmatic), (None, 0, 0)))
    expected = [
        predict_referent(CHAIN, w, o, pragmatic=pragmatic) for w, o in zip(words, objects, strict=True)
    ]
    assert_allclose(batched(CHAIN, words, objects), expected, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("pragmatic", [False, True])
def test_gradients_are_finite_at_zeros_and_match_differences_elsewhere(pragmatic):
    def compute_first_prob(m, prior, alpha, d, word=0):
        return predict_referent(m, word, [0, 1, 2, 5], prior, pragmatic, rsa_alpha=alpha, depth=2, d=d)[0]

    point = [np.array([[0.5, 0.7, 0], [0.2, 0.6, 0], [0, 0, 1.0]]), np.array([1.0, 2, 0, 1]), 1.5, 0.8]
    gradient = jax.jit(jax.grad(compute_first_prob, argnums=range(4)))
    for i, derivative in enumerate(gradient(*point, 0)):
        step = 1e-6 * np.asarray(point[i]) ** 2
        up, down = (compute_first_prob(*point[:i], point[i] + s, *point[i + 1 :]) for s in (step, -step))
        assert_allclose(np.sum(derivative * step), (up - down) / 2, rtol=1e-5, atol=1e-15)
    for word, alpha, d in [(0, 0.0, 0.0), (2, 1.5, 0.8), (9, 1.5, 0.8)]:
        assert all(np.isfinite(derivative).all() for derivative in gradient(*point[:2], alpha, d, word))


@pytest.mark.slow
@pytest.mark.parametrize("pragmatic", [False, True])
def test_a_table_of_ragged_trials_equals_single_calls(pragmatic):
    random = np.random.default_rng(0)
    m = random.random((300, 6)) * (random.random((300, 6)) < 0.7)
    words = random.integers(0, 305, 400).tolist()
    objects = [random.permutation(7)[: random.integers(2, 4)].tolist() for _ in words]
    priors = [None if i % 2 else [2, 0, 1][: len(row)] for i, row in enumerate(objects)]
    objects[:150], priors[:150] = [[0, 1, 2]] * 150, [None] * 150
    choices = predict_referents(m, words, objects, priors, pragmatic, d=2)
    expected = np.zeros((400, 7))
    for row, word, candidates, prior in zip(expected, words, objects, priors, strict=True):
        row[candidates] = predict_referent(m, word, candidates, prior, pragmatic, d=2)
    assert_allclose(choices.probs, expected[:, list(choices.values)], rtol=1e-9)


@pytest.mark.slow
def test_a_table_of_trials_is_a_differentiable_likelihood():
    m = pd.DataFrame([[3, 1, 0], [1, 1, 2]], index=["1", "2"], columns=["1", "2", "3"])
    trials = pd.DataFrame({"word": [1, 2], "candidates": ["2 1 3", "3 1"], "chosen": [1, 3]})

    def model(d):
        numpyro.sample("chosen", predict_referents(m, trials.word, trials.candidates, d=d), obs=trials.chosen)

    value, derivative = jax.jit(jax.value_and_grad(lambda d: log_density(model, (d,), {}, {})[0]))(1.0)
    assert_allclose(value, np.log(3 / 4 * 2 / 3))
    assert_allclose(derivative, np.log(3) / 4 + np.log(2) / 3)


@pytest.mark.parametrize(
    "priors", [lambda p: [p, 1], lambda p: [[p, 1], [p, 1]], lambda p: jnp.array([[p, 1], [p, 1]])]
)
def test_a_table_takes_a_traced_matrix_and_priors(priors):
    def compute_first_prob(m, p):
        labelled = xr.DataArray(m, coords={"word": ["dax", "wug"], "object": ["cup", "dog"]})
        return predict_referents(labelled, ["dax", "wug"], ["cup dog"] * 2, priors(p)).prob("cup")

    assert_allclose(jax.jit(compute_first_prob)(np.array([[1.0, 1.0], [1.0, 3.0]]), 3.0), [0.75, 0.5])


def test_a_repeated_candidate_has_the_sum_of_its_probabilities():
    assert_allclose(predict_referents([[1, 2]], [0], [[0, 1, 0]]).prob(0), [0.5])


@pytest.mark.parametrize(
    ("words", "objects", "prior", "message"),
    [
        ([], [], None, "no trials"),
        (["dax", "wug"], ["cup", "dog"], None, "a list of candidates for each trial"),
        (["dax"], ["cup dog", "cup dog"], None, "words has 1 entries and objects has 2"),
        (["dax", "wug"], ["cup dog", None], None, "objects is empty in trial 1"),
        (["dax", np.nan], ["cup dog", "cup dog"], None, "trial 1.*words entry is missing"),
        (["dax", "wug"], [["cup"], ["cup", 2]], None, "trial 1.*objects entry 2 is a number"),
        (["dax", "wug"], ["cup dog", "cup dog key"], [1, 1], "trials differ in size"),
        (["dax", "wug"], ["cup dog", "cup dog"], [[1, 1], [1]], "prior of trial 1.*1 weights for 2"),
        (["dax", "wug"], ["cup dog", "cup dog"], [[1, 1], [0, 0]], "prior of trial 1.*not all 0"),
    ],
)
def test_an_invalid_table_error_names_the_trial(words, objects, prior, message):
    with pytest.raises(ValueError, match=message):
        predict_referents(GRADED, words, objects, prior)


def test_the_models_package_imports_neither_jax_nor_pandas():
    code = "import sys, gricean.models.command; print({'jax', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


LABELLED_MATRIX = pd.DataFrame([[3, 1], [1, 4]], index=["dax", "wug"], columns=["cup", "dog"])
LABELLED_TRIALS = pd.DataFrame(
    {"word": ["dax", "wug"], "candidates": ["cup dog", "dog cup"], "chosen": ["cup", "dog"]}, index=[5, 6]
)


def test_responses_pair_with_trials_by_index():
    choices = predict_referents(LABELLED_MATRIX, LABELLED_TRIALS["word"], LABELLED_TRIALS["candidates"])
    assert choices.prob(LABELLED_TRIALS["chosen"][::-1]).tolist() == pytest.approx([0.75, 0.8])


@pytest.mark.parametrize(
    ("words", "prior", "message"),
    [
        (LABELLED_TRIALS["word"][::-1], None, "words has the index"),
        (LABELLED_TRIALS["word"], pd.Series({6: "1 2", 5: "2 1"}), "but prior has"),
        (LABELLED_TRIALS["word"], pd.Series({"cup": 1, "dog": 2}), "prior is read in order"),
    ],
)
def test_trial_columns_in_different_orders_are_refused(words, prior, message):
    with pytest.raises(ValueError, match=message):
        predict_referents(LABELLED_MATRIX, words, LABELLED_TRIALS["candidates"], prior)
