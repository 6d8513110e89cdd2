import math
import pickle
from collections import namedtuple
from dataclasses import dataclass
from fractions import Fraction

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from gricean.inference import Choice, Domain, ModelError, infer, require
from numpyro import handlers, sample
from numpyro.infer.util import log_density
from pytest import approx


@dataclass
class Thing:
    colour: str
    size: int


Pair = namedtuple("Pair", "colour size")


@pytest.mark.parametrize(
    "values", [[1, 2, 4, 2], np.array([1, 2, 4, 2]), jnp.array([1, 2, 4, 2]), pd.Series([1, 2, 4, 2])]
)
def test_summary_statistics_match_closed_forms(values):
    choice = Choice(values, [2, 1, 2, 3])
    assert choice.values == [1, 2, 4] and choice.probs.tolist() == approx([0.25, 0.5, 0.25])
    assert (choice.mean, choice.variance, choice.mode) == approx((2.25, 1.1875, 2))
    assert choice.entropy() == approx(1.5 * math.log(2))
    assert choice.expectation(lambda x: x**2) == approx(6.25)
    assert choice.expectation(lambda x: {1: 1, 2: 0, 4: 0}[x]) == approx(0.25)
    assert choice.expectation(lambda x: jnp.array([x, 1])).tolist() == approx([2.25, 1])
    assert dist.kl_divergence(choice, Choice([4, 2, 1, 0])) == approx(0.5 * math.log(2))
    assert dist.kl_divergence(Choice([1, 0]), choice) == np.inf


def test_tuple_or_list_is_a_scalar_query_and_array_or_column_is_a_batch():
    choice = Choice([("a", "b"), ["a", "b"], "a", "b"], [1, 2, 3, 4])
    assert (choice.prob(("a", "b")), choice.prob(["a", "b"])) == approx((0.1, 0.2))
    for many in (np.array(["a", "b", "c"]), pd.Series(["a", "b", "c"]), pd.Categorical(["a", "b", "c"])):
        assert choice.prob(many).tolist() == approx([0.3, 0.4, 0])


@pytest.mark.parametrize("make", [Thing, Pair, lambda colour, size: {"colour": colour, "size": size}])
@pytest.mark.parametrize("kind", [list, np.array])
def test_marginals_select_fields_of_each_record_type(make, kind):
    @infer
    def model():
        colour, size = sample("colour", Choice(["red", "blue"])), sample("size", Choice(kind([1, 2])))
        require((colour == "red") | (size == 2))
        return make(colour, size)

    assert model().marginal("colour").prob("red") == approx(2 / 3)
    assert model().marginal("size").mean == approx(5 / 3)
    assert model().marginal("size", "colour").prob({"colour": "blue", "size": 2}) == approx(1 / 3)
    assert model().to_xarray().sel(colour="blue").to_numpy().tolist() == approx([0, 1 / 3])
    assert list(model().to_frame()) == ["colour", "size", "probability"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [list, np.array])
def test_queries_are_correct_with_unmerged_traced_values(kind):
    @infer
    def model(scale):
        x = sample("x", Choice(kind([-1.0, 1.0, 2.0])))
        return (
            {"y": scale * x**2, "sign": "+" if x > 0 else "-"}
            if kind is list
            else {"y": scale * x**2, "sign": "+"}
        )

    def queries(scale):
        y = model(scale).marginal("y")
        return (
            y.prob(scale),
            y.mean,
            y.entropy(),
            y.mode,
            dist.kl_divergence(y, y),
            model(scale).prob({"sign": "+", "y": 12}),
        )

    expected = (2 / 3, 6, math.log(3) - 2 / 3 * math.log(2), 3, 0, 1 / 3)
    assert queries(3.0) == approx(expected) and jax.jit(queries)(3.0) == approx(expected)
    assert jax.grad(lambda scale: queries(scale)[1])(3.0) == approx(2)
    returned = jax.jit(model)(3.0).marginal("y")
    assert returned.prob(3) == approx(2 / 3) and set(returned.values) == {3, 12}
    assert jax.vmap(model)(jnp.array([1.0, 2.0])).marginal("y").mean.tolist() == approx([2, 4])
    assert jax.vmap(model)(jnp.array([1.0, 2.0])).marginal("y").mode.tolist() == approx([1, 2])


@pytest.mark.slow
def test_choice_works_in_a_numpyro_model():
    def model(said):
        p = sample("p", dist.Uniform())
        with numpyro.plate("trials", 3):
            return sample("said", Choice(["some", "all"], [p, 1 - p]), obs=said)

    density, _ = log_density(model, (np.array(["some", "all", "all"]),), {}, {"p": 0.25})
    assert density == approx(math.log(0.25 * 0.75**2))
    assert handlers.seed(handlers.condition(model, {"p": 1.0}), 0)(None).tolist() == ["some"] * 3
    draws = jax.jit(lambda key: Choice([10, 20], [1, 3]).sample(key, (4000,)))(jax.random.key(0))
    assert draws.mean() == approx(17.5, abs=0.3)
    assert Choice([10, 20]).enumerate_support().tolist() == [10, 20]


def test_choice_round_trips_through_pickle_and_jit():
    choice = Choice(["a", ("b", 1)], [1, 3])
    for copy in (pickle.loads(pickle.dumps(choice)), jax.jit(lambda x: x)(choice)):
        assert copy.values == choice.values and copy.prob(("b", 1)) == approx(0.75)


def test_counts_are_multinomial_with_exact_zeros():
    def log_prob(p, counts):
        return Choice(["a", "b", "c"], [p, 1 - p, 0]).counts().log_prob(counts)

    assert log_prob(0.25, {"b": 2, "a": 1, "c": 0, "d": 0}) == approx(math.log(3 * 0.25 * 0.75**2))
    assert jax.grad(log_prob)(0.25, np.array([1, 2, 0])) == approx(4 - 2 / 0.75)
    assert log_prob(0.25, {"c": 1}) == log_prob(0.25, {"d": 1}) == -np.inf
    with pytest.raises(ModelError, match="whole numbers"):
        log_prob(0.25, {"a": 0.5})


def test_tables_truncate_long_supports_and_escape_labels():
    text = repr(Choice(np.arange(1000), np.arange(1000)))
    assert len(text.splitlines()) == 22 and "999" in text and "of 1,000 values" in text
    html = Choice(["<b>", "$1 or $2"])._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html and "$1 or $2" not in html
    assert "'1'" in repr(Choice([1, "1"]))


def test_plot_type_depends_on_the_values():
    import matplotlib.pyplot as plt

    bars = Choice([r"$\oops$", "_b"], [1, 3]).plot()
    bars.figure.canvas.draw()
    assert [bar.get_height() for bar in bars.patches] == approx(
        [0.25, 0.75]
    ) and bars.get_ylabel() == "probability"
    line = Choice(np.linspace(1, 0, 20)).plot()
    assert line.lines[0].get_xdata().tolist() == approx(np.linspace(0, 1, 20))
    heat = Choice([{"x": 1, "y": "a"}, {"x": 2, "y": "b"}]).plot()
    assert heat.images[0].get_array().tolist() == [[0.5, 0], [0, 0.5]] and heat.get_ylabel() == "y"
    assert Choice([{"x": 1, "y": "a"}]).marginal("y").plot().get_xlabel() == "y"
    ax = plt.subplots()[1]
    batch = infer(lambda word: sample("letter", Choice(list(word)))).over({"word": ["ab", "_b"]})
    assert batch.plot(ax) is ax and [text.get_text() for text in ax.get_legend().texts] == ["ab", "_b"]
    plt.close("all")


def test_truncated_labels_keep_their_distinguishing_parts():
    import matplotlib.pyplot as plt

    cups = [
        {"kind": "cup", "on": "the table by the window of the kitchen", "size": x} for x in ("big", "tiny")
    ]
    for prior in (Choice([0, 1]), dist.Normal()):
        rows = infer(lambda cup, prior=prior: sample("x", prior)).over({"cup": cups})
        legend_labels = [x.get_text().replace("\n", " ") for x in rows.plot().get_legend().texts]
        assert legend_labels == ["{'kind': 'cup', … 'size': 'big'}", "{'kind': 'cup', … 'size': 'tiny'}"]
    plt.close("all")


def test_contours_are_labelled():
    import matplotlib.pyplot as plt

    both = infer(lambda mean: (sample("x", dist.Normal(mean)), sample("y", dist.Normal())))
    ax = both.over({"mean": [0.0, 3.0]}).plot()
    assert ax.get_title() == "Contours of density"
    assert {x.get_text() for x in ax.texts} == {f"{x / (2 * math.pi):.2g}" for x in (0.1, 0.5, 0.9)}
    plt.close("all")


def test_lapses_and_counts_merge_equal_traced_values():
    says_tall = infer(lambda threshold: sample("height", Choice(np.arange(4))) > threshold)

    def queries(threshold):
        rows = says_tall.over({"threshold": jnp.array([threshold, -1.0])}).with_lapse(0.5).prob(True)
        return (
            says_tall(threshold).with_lapse(0.5).prob(True),
            *rows,
            says_tall(threshold).counts().log_prob({True: 2, False: 1}),
        )

    assert jax.jit(queries)(2.5) == approx((0.375, 0.375, 0.75, math.log(9 / 64)))


def test_vectors_and_fractions_have_means():
    vectors = Choice(np.array([[0, 1], [2, 1]]))
    assert vectors.mean.tolist() == approx([1, 1]) and vectors.variance.tolist() == approx([1, 0])
    assert Choice([Fraction(1, 2), Fraction(1, 3)]).mean == approx(5 / 12)
    with pytest.raises(ModelError, match="no mean"):
        _ = Choice(["a"]).mean


def test_values_may_be_distributions_and_functions_of_traced_numbers():
    def f(p):
        coins = infer(lambda p: Choice([0, 1], [1, p * sample("n", Choice([1, 2]))]))(p)
        scalers = infer(lambda p: lambda x: p * x)(p)
        return coins.expectation(lambda coin: coin.prob(0)) + scalers.values[0](3)

    assert jax.jit(jax.value_and_grad(f))(1.0) == approx((5 / 12 + 3, -(1 / 4 + 2 / 9) / 2 + 3))


def test_weights_labelled_from_zero_are_not_paired_by_position():
    observations = pd.Series([1, 0, 1, 1])
    assert Choice(observations.unique(), observations.value_counts().sort_index()).prob(1) == approx(0.75)
    for weights in (observations.groupby(observations).size(), pd.Series({0: 0.25, 1: 0.75})):
        with pytest.raises(ModelError, match="labelled"):
            Choice([1, 0], weights)
    table = pd.DataFrame({"n": [1, 0], "weight": [3, 1]})
    assert Choice(table["n"].tolist(), table["weight"]).prob(1) == approx(0.75)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (frozenset(["Bob", "Cy", "Alice"]), "{'Alice', 'Bob', 'Cy'}"),
        ({10, 9, "a", 0.1 + 0.2}, "{0.3, 9, 10, 'a'}"),
        (frozenset([frozenset("ba"), frozenset()]), "{{'a', 'b'}, ∅}"),
        (("every", frozenset("ba")), "('every', {'a', 'b'})"),
    ],
)
def test_sets_are_displayed_sorted_and_without_a_type_name(value, expected):
    choice = Choice([value, "other"])
    assert str(choice).splitlines()[1].rsplit(maxsplit=1)[0] == expected
    ax = choice.plot()
    labels = [label.get_text().replace("\n", " ") for label in ax.get_xticklabels() + ax.get_yticklabels()]
    assert expected in labels
    plt.close("all")


@pytest.mark.parametrize("container", [list, Domain])
def test_a_function_is_a_valid_query_only_if_some_values_are_functions(container):
    @infer
    def pick_value(values):
        return numpyro.sample("value", Choice(values))

    words = pick_value(container(["BOB", "Bob", "Cy", "Di"]))
    for query in words.prob, words.log_prob:
        for predicate in str.isupper, lambda word: word.isupper():
            with pytest.raises(ModelError, match=r"marginal\(function\).prob\(True\)"):
                query(predicate)
    assert words.marginal(str.isupper).prob(True) == pytest.approx(0.25)
    functions = container(["a", min, max, abs])
    for choice in Choice(functions), pick_value(functions):
        assert (choice.prob(min), choice.prob(sum)) == (pytest.approx(0.25), 0)
