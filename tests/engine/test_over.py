import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pandas as pd
import pytest
from gricean.inference import Choice, ModelError, infer, per, require
from gricean.inference.options import Tuning, use_tuning
from numpyro import factor, sample
from pytest import approx

SMALL_CONTEXT = [{"colour": "red", "shape": "dot"}, {"colour": "red", "shape": "box"}]
LARGE_CONTEXT = [*SMALL_CONTEXT, {"colour": "blue", "shape": "box"}]


@infer
def listener(word, context):
    thing = sample("thing", Choice(context))
    require(word in thing.values())
    return thing["colour"] + " " + thing["shape"]


@infer
def speaker(target, context, alpha):
    word = sample("word", Choice(sorted({word for thing in context for word in thing.values()})))
    factor("utility", alpha * listener(word, context).log_prob(target))
    return word


TRIALS = pd.DataFrame(
    {
        "target": ["red dot", "blue box", "red dot", "red dot", "red box"],
        "context": [
            SMALL_CONTEXT,
            LARGE_CONTEXT,
            [dict(thing) for thing in SMALL_CONTEXT],
            LARGE_CONTEXT,
            SMALL_CONTEXT,
        ],
        "alpha": [1.0, 2.0, 3.0, 1.0, 0.5],
    },
    index=[11, 12, 13, 14, 15],
)


def test_each_row_matches_direct_call(tuning):
    direct_results = [speaker(**row) for row in TRIALS.to_dict("records")]
    labels = {name: TRIALS[name] for name in ("target", "context")}
    traced = jax.jit(lambda alpha: speaker.over(labels | {"alpha": alpha}))(TRIALS["alpha"].to_numpy())
    for batch in (speaker.over(TRIALS), traced):
        assert batch.batch_shape == (5,) and sorted(batch.values) == ["blue", "box", "dot", "red"]
        np.testing.assert_allclose(
            batch.probs, [[row.prob(word) for word in batch.values] for row in direct_results]
        )
        np.testing.assert_allclose(batch.log_evidence, [row.log_evidence for row in direct_results])
        np.testing.assert_allclose(batch.entropy(), [row.entropy() for row in direct_results])
        np.testing.assert_allclose(batch.expectation(len), [row.expectation(len) for row in direct_results])
        assert batch.mode.tolist() == [row.mode for row in direct_results]
        said = ["red", "blue", "blue", "dot", "box"]
        for column in (said, np.array(said), pd.Series(said)):
            np.testing.assert_allclose(
                batch.prob(column), [row.prob(x) for row, x in zip(direct_results, said, strict=True)]
            )


@pytest.fixture
def no_barriers():
    """Disable optimization barriers, which add equations for medium arrays and distort equation counts."""
    with use_tuning(Tuning(max_barrier_elements=0)):
        yield


def test_execution_count_and_jaxpr_do_not_grow_with_repeated_rows(no_barriers):
    executions = []

    @infer
    def model(word, alpha):
        executions.append(word)
        x = sample("x", Choice(np.arange(len(word))))
        factor("f", alpha * x)
        return x

    def count_equations(repeats):
        executions.clear()
        program = jax.make_jaxpr(
            lambda alpha: model.over({"word": ["ab", "abc"] * repeats, "alpha": alpha}).probs
        )
        return str(program(jnp.ones(2 * repeats))).count(" = ")

    assert count_equations(5) == count_equations(500) and executions == ["ab", "abc"]


def test_the_program_does_not_grow_with_the_number_of_contexts(no_barriers):
    def count_equations(count):
        contexts = [
            [{"colour": "red", "shape": f"shape {j}"} for j in range(i, i + 2 + i % 3)] for i in range(count)
        ]
        rows = {"context": contexts, "target": [f"red shape {i}" for i in range(count)]}
        return str(jax.make_jaxpr(lambda alpha: speaker.over(rows, alpha=alpha).prob("red"))(1.0)).count(
            " = "
        )

    assert count_equations(60) <= count_equations(12)


def test_numeric_columns_may_be_used_as_python_values():
    @infer
    def model(sides, shift, weight):
        return sample("face", Choice(range(sides), [weight] + [1] * (sides - 1))) + shift

    rows = {"sides": [2, 3, 2], "shift": [0, 10, 10]}
    weights = np.array([1.0, 2.0, 3.0])
    for batch in (
        model.over(rows | {"weight": weights}),
        jax.jit(lambda w: model.over(rows | {"weight": w}))(weights),
    ):
        assert batch.values == [0, 1, 10, 11, 12]
        assert batch.mean.tolist() == approx([0.5, 10.75, 10.25])


def test_lapse_covers_options_of_each_row_including_rejected_ones():
    rows = {"word": ["dot", "dot"], "context": [SMALL_CONTEXT, LARGE_CONTEXT]}

    def compute_lapse_probs(rate):
        batch = listener.over(rows).with_lapse(rate)
        return jnp.stack([batch.prob(thing) for thing in ("red dot", "red box", "blue box")], 1)

    for actual in (compute_lapse_probs(0.3), jax.jit(compute_lapse_probs)(0.3)):
        np.testing.assert_allclose(actual, [[0.85, 0.15, 0], [0.8, 0.1, 0.1]])
    np.testing.assert_allclose(compute_lapse_probs(np.array([0, 1])), [[1, 0, 0], [1 / 3] * 3])
    assert listener("dot", LARGE_CONTEXT).with_lapse(0.3).prob("blue box") == approx(0.1)
    assert infer(lambda: sample("x", listener("dot", LARGE_CONTEXT)))().with_lapse(0.3).prob(
        "red box"
    ) == approx(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.2, np.linspace(0, 1, 6)])
def test_deduplicated_rows_match_separate_rows(rate):
    row_indices = [3, 0, 3, 1, 0, 3]
    said = np.array(["red", "box", "dot", "blue", "blue", "box"])

    def run_queries(alpha, column):
        rows = {name: TRIALS[name].iloc[row_indices] for name in ("target", "context")} | {
            "alpha": column(alpha)
        }
        batch = speaker.over(rows)
        batch_with_lapse = batch.with_lapse(rate)
        return (
            batch.prob(said),
            batch.log_evidence,
            batch.entropy(),
            batch_with_lapse.prob(said),
            batch_with_lapse.expectation(len),
        )

    def sample_row_parameters(alpha):
        with numpyro.handlers.substitute(data={"alpha": alpha}):
            return per(row_indices, "alpha", numpyro.distributions.HalfNormal())

    alpha, parameter_indices = jnp.array([1.0, 2.0, 3.0]), np.array([2, 0, 2, 1, 0, 2])
    expected = jax.jit(lambda alpha: run_queries(alpha, lambda alpha: alpha[parameter_indices]))(alpha)
    np.testing.assert_allclose(
        jax.jit(lambda alpha: run_queries(alpha, sample_row_parameters))(alpha), expected
    )
    np.testing.assert_allclose(run_queries(alpha, sample_row_parameters), expected)


def test_marginals_and_frames_keep_the_rows():
    @infer
    def model(context):
        return sample("thing", Choice(context))

    colours = model.over({"context": [SMALL_CONTEXT, LARGE_CONTEXT]}).marginal("colour")
    assert colours.to_frame().to_dict("list") == {
        "context": [SMALL_CONTEXT, LARGE_CONTEXT, LARGE_CONTEXT],
        "value": ["red", "red", "blue"],
        "probability": approx([1, 2 / 3, 1 / 3]),
    }
    assert colours.with_lapse(1).prob("red").tolist() == approx([1, 0.5])
    assert speaker.over(TRIALS).to_xarray().dims == ("row", "value")


def test_over_works_inside_plate_and_model():
    said = pd.Series(["dot", "blue", "red", "dot", "box"])

    @infer
    def which():
        alpha = sample("alpha", Choice(np.array([1.0, 2.0])))
        with numpyro.plate("trials", 5):
            sample("said", speaker.over(TRIALS[["target", "context"]], alpha=alpha), obs=said)
        return alpha

    one, two = (speaker.over(TRIALS[["target", "context"]], alpha=a).prob(said).prod() for a in (1.0, 2.0))
    assert which().prob(1) == approx(one / (one + two))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (TRIALS.rename(columns={"target": "Target"}), "no argument 'Target'.*Did you mean 'target'"),
        (TRIALS.drop(columns="alpha"), "missing 'alpha'"),
        (TRIALS.iloc[:0], "empty"),
        (TRIALS.assign(alpha=[1, 1, np.nan, 1, 1]), "'alpha' has a missing value, nan in row 13"),
        (
            TRIALS.assign(target=["red dot", None, "red dot", "red dot", "red dot"]),
            "'target' has a missing.*row 12",
        ),
        (TRIALS.assign(target="blue box"), "Row 11: .* is impossible"),
        ({"target": ["red dot"], "context": [SMALL_CONTEXT, SMALL_CONTEXT], "alpha": [1]}, "equally long"),
        ({"target": "red dot", "context": [SMALL_CONTEXT], "alpha": [1]}, "not a list or column"),
        (TRIALS["target"], "DataFrame or a dict"),
    ],
)
def test_invalid_rows_are_named_in_error(rows, message):
    with pytest.raises(ModelError, match=message):
        speaker.over(rows)


def test_booleans_and_listed_integers_have_python_types():
    @infer
    def model(a, b, n, options):
        return a + b, a is True, isinstance(n, int), 10**n, len(options)

    rows = {"a": np.array([True]), "b": np.array([True]), "n": [30], "options": [jnp.arange(3)]}
    assert model.over(rows).values == [(2, True, True, 10**30, 3)]


def test_a_numeric_column_may_set_a_rows_options():
    model = infer(lambda n: sample("k", numpyro.distributions.Binomial(n, 0.5)))
    assert model.over({"n": np.array([1, 3])}).with_lapse(0.4).probs[0].tolist() == approx([0.5, 0.5, 0, 0])


def test_true_and_false_are_always_both_options_and_others_can_be_given():
    @infer
    def tall(height):
        return height + sample("noise", Choice(np.array([-1, 1]))) > 0

    @infer
    def length():
        n = 0
        while sample(f"more {n}", Choice([True, False])):
            require((n := n + 1) < 2)
        return n

    assert tall.over({"height": [0.0, 5.0]}).with_lapse(0.2).prob(False).tolist() == approx([0.5, 0.1])
    assert length().with_lapse(0.5, options=[1, 2]).prob(np.arange(3)).tolist() == approx(
        [1 / 3, 1 / 6 + 1 / 4, 1 / 4]
    )


def test_single_precision_keeps_a_column_of_tiny_weights(single_precision):
    model = infer(lambda w: sample("x", Choice(["a", "b"], [w, 1e-60])))
    assert model.over({"w": [1e-60, 3e-60]}).prob("a").tolist() == approx([0.5, 0.75])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "float32", "Int8", "UInt8", "Float32"])
@pytest.mark.parametrize("categorical", [False, True])
def test_numeric_columns_are_promoted_to_64_bits(dtype, categorical):
    model = infer(lambda n: sample("x", Choice(["a", "b"], [n * 100 / 7, (n - 20) ** 2])))
    column, n = pd.Series([3, 19], dtype=dtype), np.array([3, 19])
    actual = model.over({"n": column.astype("category") if categorical else column}).prob("a")
    np.testing.assert_allclose(actual, n * 100 / 7 / (n * 100 / 7 + (n - 20) ** 2), rtol=1e-12)


def test_traced_columns_are_promoted_to_64_bits():
    model = infer(lambda n: sample("x", Choice(["a", "b"], [n * 100, 100])))
    actual = jax.jit(lambda n: model.over({"n": n}).prob("a"))(np.array([3, 19], np.int8))
    assert actual.tolist() == approx([3 / 4, 19 / 20])


def test_annotations_are_not_evaluated():
    @infer
    def die(sides: Undefined) -> Undefined:  # noqa: F821
        return sample("face", Choice(range(sides)))

    assert die.over({"sides": [2, 4]}).prob(1).tolist() == [0.5, 0.25]
    assert "die(sides=2)" in str(die.explain(2))
    assert jax.jit(lambda: die(2).mean)() == 0.5
