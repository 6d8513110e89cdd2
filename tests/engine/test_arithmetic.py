"""Tables and arithmetic on a site's value, against analytic results."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from distribution_assertions import P, assert_model_matches
from gricean.inference import Choice, ModelError, infer, require
from numpyro import factor, sample
from quick_jit import quick_jit


@pytest.mark.parametrize("array", [np.array, jnp.array], ids=["numpy", "jax"])
@pytest.mark.parametrize(
    "look_up", [lambda t, u, w: t[u, w], lambda t, u, w: t[u][w]], ids=["[u,w]", "[u][w]"]
)
def test_tables_indexed_by_two_supports_of_the_same_size(flip, array, look_up):
    table = array([[1.0, 2.0], [3.0, 0.0]])

    @infer
    def model(p):
        u, w = flip("u", p), flip("w", 0.5)
        factor("fit", jnp.log(look_up(table, u, w)))
        return u, w

    assert_model_matches(model, lambda p: {(0, 0): 1 - p, (0, 1): 2 * (1 - p), (1, 0): 3 * p, (1, 1): 0})


def test_rows_and_columns_of_a_table_as_weights(pick, flip):
    table = np.array([[0.1, 0.9], [0.6, 0.4]])

    @infer
    def model(p):
        u = flip("u", p)
        return sample("row", dist.Categorical(table[u])) + 2 * pick("column", [0, 1], table[:, u] / 7)

    def weights(p):
        joint = (1 - p) * np.outer([1 / 7, 6 / 7], table[0]) + p * np.outer([9 / 13, 4 / 13], table[1])
        return dict(enumerate(joint.ravel()))

    assert_model_matches(model, weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    "total",
    [
        sum,
        lambda xs: jnp.stack(xs).sum(),
        lambda xs: jnp.array(xs) @ jnp.ones(2),
        lambda xs: np.sum(xs),
        lambda xs: np.array(xs).sum(),
        lambda xs: max(xs) + min(xs),
        lambda xs: xs.count(1),
        lambda xs: jnp.zeros(2).at[xs[0]].add(1).at[xs[1]].add(1)[1],
    ],
    ids=["sum", "stack", "dot", "np.sum", "np.array", "max", "count", "scatter"],
)
def test_sums_of_sampled_values(flip, total):
    @infer
    def model(p):
        return total([flip("a", p), flip("b", 0.25)])

    assert_model_matches(model, lambda p: {0: 3 * (1 - p), 1: 1 - p + 3 * p, 2: p})


def test_vectorized_value_has_scalar_shape(pick):
    @infer
    def model():
        x, y = pick("x", [1, 2, 3]), pick("y", [1, 2, 3])
        return jnp.shape(x * y), jnp.shape(x * jnp.ones(3))

    assert model().values == [((), (3,))]


def test_jax_control_flow_and_jitted_helpers(flip):
    double = jax.jit(lambda x: 2 * x)

    @infer
    def model(p):
        x = flip("x", p)
        y = jax.lax.cond(x > 0, double, lambda x: x - 1, x)
        return jax.lax.fori_loop(0, 3, lambda _, total: total + y, 0)

    assert_model_matches(model, lambda p: {-3: 1 - p, 6: p})


@pytest.mark.slow
def test_return_values_that_depend_on_a_parameter(flip):
    @infer
    def model(p):
        return p * flip("x", p)

    assert jax.value_and_grad(lambda p: model(p).mean)(P) == pytest.approx((P**2, 2 * P))


INTEGER_OPERATIONS = {
    "truths add up": lambda n: (n > 0) + (n > 1) + (n > 2),
    "truths subtract": lambda n: (n > 0) - (n > 2),
    "a truth and a constant": lambda n: True + (n > 1),
    "NumPy's truth first": lambda n: int(np.True_) + (n > 1),
    "negative powers": lambda n: 2**-n,
    "negative constant powers": lambda n: (n + 1) ** -2,
    "powers past 64 bits": lambda n: 10 ** (7 * n) // 10 ** (7 * n - n),
    "products past 64 bits": lambda n: (n * 10**10) * (n * 10**10) // 10**20,
    "large powers": lambda n: 0 + (2 ** (30 * n) > 1000),
    "shifts past 64 bits": lambda n: (1 << (30 * n)) / 1e20,
    "the standard library's mean": lambda n: statistics.mean([n, 4]) + statistics.variance([n, n, 1]),
    "rounding": lambda n: round(n * 0.05, 1) * 10,
    "remainders": lambda n: (-n) % 3 + (-n) // 2,
}


@pytest.mark.parametrize("name", INTEGER_OPERATIONS)
def test_integer_arithmetic_matches_python(name, pick):
    f, numbers = INTEGER_OPERATIONS[name], [0, 1, 2, 3]
    assert infer(lambda: f(pick("n", numbers, [1, 2, 3, 4])))().mean == pytest.approx(
        np.average([f(n) for n in numbers], weights=[1, 2, 3, 4])
    )
    rows = infer(lambda n: f(n)).over({"n": np.array(numbers)})
    assert rows.mean.tolist() == pytest.approx([f(n) for n in numbers])


def test_traced_booleans_and_powers_match_python():
    model = infer(lambda x, n: (x > 0) + (x > 1) + 2**-n)
    assert jax.jit(lambda x, n: model(x, n).mean)(2.0, 2) == model(2.0, 2).mean == 2.25


TABLE, CODES, BOOLEANS = jnp.array([0.5, 1.0, 2.0]), jnp.array([2, 0, 1]), jnp.array([True, True, False])
OUT_OF_RANGE = {
    "returned": lambda i: TABLE[i],
    "returned integer": lambda i: {"code": CODES[i]},
    "below": lambda i: TABLE[-i - 1],
    "weight": lambda i: factor("f", TABLE[i]) or 1,
    "compared": lambda i: factor("f", jnp.where(TABLE[i] > 1, 1.0, 0.0)) or 1,
    "required": lambda i: require(BOOLEANS[i]) or 1,
    "second index": lambda i: TABLE[CODES[i]],
    "row": lambda i: jnp.eye(3)[i].sum(),
    "column": lambda i: jnp.eye(3)[:, i] @ TABLE,
    "many": lambda i: TABLE[jnp.array([0, i])].sum(),
    "take": lambda i: jnp.take(CODES, i),
    "branch": lambda i: 1 if TABLE[i] > 1 else 0,
    "weights": lambda i: sample("x", Choice([0, 1], [1, TABLE[i]])),
    "options": lambda i: sample("x", Choice(jnp.array([5, CODES[i]]))),
    "observed": lambda i: sample("x", Choice(np.arange(3)), obs=CODES[i]) * 0,
    "nested": lambda i: factor("f", infer(lambda x: x)(TABLE[i]).mean) or 1,
    "made an integer": lambda i: jnp.asarray(1 / (3.0 - jnp.asarray(i))).astype(int),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_out_of_range_index_raises_unless_execution_is_rejected(name, pick):
    @infer
    def model(most):
        i = pick("i", [1, 2, 3])
        require(i <= most)
        return OUT_OF_RANGE[name](i)

    assert np.isfinite(model(2).log_evidence)
    with pytest.raises(ModelError, match=r"out of range|converted to an integer"):
        model(3)


@pytest.mark.parametrize("name", [name for name in OUT_OF_RANGE if name != "branch"])
def test_a_traced_index_out_of_range_gives_nan(name):
    evidence = quick_jit(lambda i: infer(OUT_OF_RANGE[name])(i).log_evidence)
    assert np.isfinite(evidence(1)) and np.isnan(evidence(3))


@pytest.mark.parametrize(
    "masked",
    [
        lambda i: jnp.where(i < 3, TABLE[i], 0),
        lambda i: (i < 3) * TABLE[i],
        lambda i: ((i < 3) & (TABLE[i] > 0)) * TABLE.at[i].get(mode="clip"),
        lambda i: TABLE[jnp.clip(i, 0, 2)] - 2 * (i == 3),
        lambda i: TABLE.at[i].get(mode="fill", fill_value=0),
    ],
)
def test_an_index_out_of_range_may_be_masked(masked, pick):
    assert infer(lambda: masked(pick("i", [1, 2, 3])))().mean == pytest.approx(1)
    assert quick_jit(lambda i: infer(masked)(i).mean)(3) == 0


def test_threshold_at_grid_point_agrees_eagerly_and_under_jit(pick):
    @infer
    def above(theta):
        x = pick("x", np.linspace(0, 1, 11).tolist())
        require(x > theta)
        return x

    # The grid's fourth point is 0.30000000000000004.
    assert above(0.3).mean == pytest.approx(0.65) and jax.jit(above)(0.3).mean == pytest.approx(0.65)


def test_integer_division_by_zero_follows_ieee():
    model = infer(lambda: jnp.isfinite(6 // (n := sample("n", Choice(np.arange(2))))) | jnp.isfinite(6 % n))
    assert model().prob(True) == pytest.approx(0.5)


def test_inversion_stays_logical_for_sequential_rows():
    model = infer(lambda x, tall: ("short" if ~(x > 1) else "tall", "no" if ~tall else "yes"))
    rows = model.over({"x": np.array([0.0, 2.0]), "tall": np.array([False, True])})
    assert rows.prob(("short", "no")).tolist() == [1, 0] and rows.prob(("tall", "yes")).tolist() == [0, 1]


def each_row(k):
    table = np.array([[1.0, 2.0], [3.0, 1.0]]) + k
    for row in table:
        row /= row.sum()
    return table[0, 0]


def by_a_helper(k):
    def normalise(p):
        p /= p.sum()
        return p

    normalise(weights := np.array([1.0, 2.0]) ** k)
    return weights[0]


def sorted_in_place(k):
    distances = abs(np.array([1.0, 0.0, 0.4]) - k)
    distances.sort()
    return distances[0]


def under_another_name(k):
    second = first = np.ones(2) * k
    first += 1
    return second[0]


def used_afterwards(k):
    belief, total = np.ones(2) * k, 0.0
    for likelihood in np.array([[1.0, 2.0], [3.0, 1.0]]):
        total += belief[0]
        belief *= likelihood
    return total


def under_both_names(k):
    history = [belief := np.exp(np.array([1.0, 2.0]) * k).reshape(2, 1).sum(1)]
    belief /= belief.sum()
    return belief[0] + history[0][1]


def through_a_view(k):
    table = -(np.ones((2, 2)) * k)
    column = table.T[0]
    column += 1
    return column[0] + table[0, 0]


def copied_first(k):
    table, total = np.array([[1.0, 2.0], [3.0, 1.0]]) + k, 0.0
    for rows in (table.copy(), table.copy(), table[np.arange(2)], 1 * table, 1 * table):
        rows /= rows.sum()
        total += rows[0, 0]
    return total + table[0, 0]


def on_jax_arrays(k):
    second = first = jnp.ones(2) * k
    first += 1
    return first[0] * second[0]


ALIASED_MUTATIONS = [
    each_row,
    by_a_helper,
    sorted_in_place,
    under_another_name,
    under_both_names,
    through_a_view,
]
UNALIASED_MUTATIONS = [used_afterwards, copied_first, on_jax_arrays]


@pytest.mark.parametrize("f", ALIASED_MUTATIONS + UNALIASED_MUTATIONS)
def test_in_place_mutation_is_applied_or_raises(f, pick):
    expected = [float(f(0.5)), float(f(2.0))]
    assert infer(lambda: f(pick("k", [0.5, 2.0])))().mean == pytest.approx(np.mean(expected))
    assert infer(f).over({"k": [0.5, 2.0]}).mean.tolist() == pytest.approx(expected)
    assert Choice(np.array([0.5, 2.0])).expectation(f) == pytest.approx(np.mean(expected))
    if f in UNALIASED_MUTATIONS:
        assert quick_jit(lambda k: infer(f)(k).mean)(2.0) == pytest.approx(expected[1])
    else:
        with pytest.raises(ModelError, match="in place"):
            jax.jit(lambda k: infer(f)(k).mean)(2.0)
