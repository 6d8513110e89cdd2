"""`batch[index]`, `marginal(function)`, `plot_marginals`, and comparisons of a `Choice` with a value."""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, ModelError, infer, require
from numpyro import factor, sample

TRIALS = pd.DataFrame({"words": [("b", "aa"), ("ccc", "b", "dddd"), ("b", "aa")]}, index=[7, 5, 9])
WEIGHTS = np.array([[1.0, 3.0], [2.0, 0.0], [1.0, 1.0]])


@infer
def speaker(words, alpha=1.0):
    word = sample("word", Choice(words))
    require(word != "dddd")
    factor("length", alpha * jnp.log(len(word)))
    return word


def get_probabilities(choice):
    return {value: float(prob) for value, prob in zip(choice.values, choice.probs, strict=True) if prob}


@pytest.mark.parametrize("row", [0, 1, -1, True, np.int32(2)])
def test_row_equals_the_direct_call(row):
    actual, expected = speaker.over(TRIALS)[row], speaker(TRIALS["words"].iloc[int(row)])
    assert (actual.batch_shape, actual.values) == ((), expected.values)
    assert actual.probs == pytest.approx(expected.probs)
    assert actual.log_evidence == pytest.approx(expected.log_evidence)
    assert get_probabilities(actual.with_lapse(0.3)) == pytest.approx(
        get_probabilities(expected.with_lapse(0.3))
    )


@pytest.mark.parametrize(
    "index", [slice(1, None), slice(None, None, -1), [2, 1], np.array([True, False, True])]
)
def test_rows_keep_their_labels_and_options(index):
    actual, expected = speaker.over(TRIALS)[index], speaker.over(TRIALS.iloc[index])
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())
    pd.testing.assert_frame_equal(actual.with_lapse(0.3).to_frame(), expected.with_lapse(0.3).to_frame())


def test_mask_is_paired_by_label():
    selection = speaker.over(TRIALS)[pd.Series([True, False, False], index=[5, 7, 9])]
    assert selection.prob("ccc") == pytest.approx([0.75])


def test_index_of_a_batch_with_two_dimensions():
    batch = Choice(["a", "b"], np.stack([WEIGHTS, WEIGHTS[::-1]]))
    for index in [1, (1, 2), (slice(None), 0), (..., slice(2))]:
        np.testing.assert_allclose(batch[index].prob("a"), batch.prob("a")[index])


@pytest.mark.slow
def test_site_selects_a_row(pick):
    @infer
    def model(alpha, rate):
        row = pick("row", [0, 1, 2, 3], [1, 2, 1, 4])
        require(row < 3)
        choice = speaker.over(TRIALS, alpha=alpha)[row]
        return sample("word", choice.with_lapse(rate) if rate else choice)

    assert model(1.0, 0).prob("b") == pytest.approx((1 / 3 + 1 / 4) / 2)
    assert model(1.0, 1.0).prob("b") == pytest.approx((1 / 2 + 1 / 3) / 2)
    expected_gradient = -(np.log(2) * 2 / 9 + np.log(3) * 3 / 16) / 2
    assert jax.grad(lambda alpha: model(alpha, 0).prob("b"))(1.0) == pytest.approx(expected_gradient)


def test_vectorized_index_takes_one_execution():
    batch, executions = Choice(np.arange(2), WEIGHTS), []

    @infer
    def model():
        executions.append(1)
        return sample("value", batch[sample("row", Choice(np.arange(3)))])

    assert model().prob(0) == pytest.approx(1.75 / 3)
    assert len(executions) == 1


def test_index_out_of_range_is_an_error_or_nan(pick):
    batch = Choice(["a", "b"], WEIGHTS)
    with pytest.raises(IndexError):
        batch[3]
    with pytest.raises((ModelError, IndexError), match="out of"):
        infer(lambda: sample("value", batch[pick("row", [0, 3])]))()
    probs = jax.vmap(lambda row: batch[row].prob("a"))(jnp.array([0, -1, 3]))
    np.testing.assert_allclose(probs, [0.25, 0.5, np.nan])


def test_rows_of_a_continuous_batch():
    batch = infer(lambda mean: sample("x", dist.Normal(mean, 1))).over({"mean": [1.0, 2.0, 5.0]})
    assert batch[1].mean == pytest.approx(2, abs=1e-5)
    assert batch[::2].mean == pytest.approx([1, 5], abs=1e-5)
    assert batch[2].error.shape == ()
    assert batch[0].marginal(lambda x: x > 1).prob(True) == pytest.approx(0.5, abs=1e-5)


def test_choice_is_not_a_sequence():
    batch = Choice(["a", "b"], WEIGHTS)
    for use_sequence in [list, len, lambda choice: "a" in choice]:
        with pytest.raises(TypeError):
            use_sequence(batch)
    for choice, index in [(batch[0], 0), (batch, "a")]:
        with pytest.raises(ModelError, match="has no row"):
            choice[index]


@pytest.mark.slow
def test_marginal_of_a_function_adds_the_weights_of_equal_results(pick):
    @infer
    def model(weight):
        count = pick("count", [0, 1, 2, 3], [1, 1, weight, 1])
        require(count > 0)
        return count

    marginal = model(2.0).marginal(lambda count: ["odd", "even", "odd"][range(1, 4).index(count)])
    assert get_probabilities(marginal) == pytest.approx({"odd": 0.5, "even": 0.5})
    assert marginal.log_evidence == pytest.approx(np.log(4 / 5))
    assert model(2.0).marginal(lambda count: count // 2).with_lapse(1.0).prob(0) == pytest.approx(0.5)
    gradient = jax.grad(lambda weight: model(weight).marginal(lambda count: count % 2).prob(0))(2.0)
    assert gradient == pytest.approx(2 / 16)
    with pytest.raises(KeyError):
        model(2.0).marginal({1: "one"}.__getitem__)
    with pytest.raises(ModelError, match="returned None"):
        model(2.0).marginal({1: "one"}.get)


def test_marginal_of_a_function_keeps_the_rows():
    marginal = speaker.over(TRIALS).marginal(lambda word: len(word) > 1)
    assert marginal.prob(True) == pytest.approx([2 / 3, 3 / 4, 2 / 3])
    assert marginal.to_frame()["row"].unique().tolist() == [7, 5, 9]


def test_function_of_a_marginal_may_use_a_site(pick):
    @infer
    def model():
        threshold = pick("threshold", [1, 2])
        sample("long", speaker(("b", "aa", "ccc")).marginal(lambda word: len(word) > threshold), obs=True)
        return threshold

    assert model().prob(1) == pytest.approx(5 / 8)


def test_function_that_is_a_field_selects_that_field():
    assert Choice([{len: "a", max: "b"}]).marginal(len).values == ["a"]


def test_plot_marginals_has_a_panel_for_each_field():
    choice = Choice([{"$a$": "x", "b": "y"}, {"$a$": "z", "b": "y"}], [1, 3])
    panels = choice.plot_marginals().axes
    assert [panel.get_xlabel() for panel in panels] == [r"\$a\$", "b"]
    heights = [bar.get_height() for panel in panels for bar in panel.patches]
    assert heights == pytest.approx([0.25, 0.75, 1])
    assert len(Choice(["a"]).plot_marginals().axes) == 1
    plt.close("all")
    with pytest.raises(ModelError, match="30 fields"):
        Choice([tuple(range(30))]).plot_marginals()


def test_plot_marginals_has_a_panel_for_each_shared_element_of_continuous_samples():
    @infer(samples=1000)
    def model():
        count = sample("count", Choice([1, 2]))
        probs = sample("probs", dist.Dirichlet(np.array([10.0, 20.0, 70.0])))
        return {"words": ["a"] * count, "probs": probs, "xs": [5 * probs[0], probs[1]][:count]}

    with pytest.raises(ModelError, match="plot_marginals"):
        model().plot()
    words, *panels = model().plot_marginals().axes
    plt.close("all")
    assert len(words.patches) == 2
    assert [panel.get_xlabel() for panel in panels] == ["probs[0]", "probs[1]", "probs[2]", "xs[0]"]
    means = [np.average(panel.lines[0].get_xdata(), weights=panel.lines[0].get_ydata()) for panel in panels]
    assert means == pytest.approx([0.1, 0.2, 0.7, 0.5], rel=0.05)


@pytest.mark.slow
def test_plot_of_fields_without_a_joint_density_recommends_plot_marginals():
    @infer
    def coin():
        is_fair = sample("is_fair", Choice([True, False]))
        return {"is_fair": is_fair, "weight": 0.5 if is_fair else sample("weight", dist.Uniform(0, 1))}

    with pytest.raises(ModelError, match=r"no joint density.*plot_marginals"):
        coin().plot()


@pytest.mark.parametrize(
    "compare", [lambda a, b: a != b, lambda a, b: b == a, lambda a, b: a in [b], lambda a, b: a]
)
def test_choice_in_place_of_its_value_is_an_error(pick, compare):
    @infer
    def model():
        value = pick("value", [0, 1])
        require(compare(Choice([0, 1]), value))
        return value

    with pytest.raises(ModelError, match=r"numpyro\.sample"):
        model()


def test_choices_compare_by_identity():
    first, second = Choice([0]), Choice([0])
    assert first != second and [None, second, first].index(first) == 2
    assert {first: 1, second: 2}[first] == 1
