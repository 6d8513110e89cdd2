"""The types and the equality of return values, against analytic results."""

import enum
import math
import pickle
from dataclasses import dataclass

import pytest
from distribution_assertions import P, assert_model_matches
from gricean.inference import Choice, infer
from numpyro import sample


@dataclass
class Context:
    floor: int
    p: float


@pytest.mark.slow
def test_return_type_may_differ_between_executions(pick, flip):
    @infer
    def model(p):
        x = flip("x", p)
        return [x, "word", (x, "pair"), {"x": x}, [x], Context(x, 0.5)][pick("form", range(6))]

    def weights(p):
        forms = [
            lambda x: x,
            lambda x: (x, "pair"),
            lambda x: {"x": x},
            lambda x: [x],
            lambda x: Context(x, 0.5),
        ]
        return [("word", 1), *[(form(x), [1 - p, p][x]) for form in forms for x in (0, 1)]]

    assert_model_matches(model, weights)


def test_dicts_that_differ_in_key_order_are_one_value(flip):
    @infer
    def model(p):
        x = flip("x", p)
        return {"a": x, "b": 2} if flip("order", 0.5) else {"b": 2, "a": x}

    assert len(model(P).values) == 2
    assert_model_matches(model, lambda p: [({"a": 0, "b": 2}, 1 - p), ({"b": 2, "a": 1}, p)])


@pytest.mark.parametrize("values", [(-1, -2), (math.inf, -math.inf), (2**53, 2**53 + 1), (1e-300, 2e-300)])
def test_nearby_or_hash_colliding_numbers_stay_distinct(pick, values):
    @infer
    def model(p):
        return pick("x", values, [p, 1 - p])

    assert model(P).values == list(values)
    assert_model_matches(model, lambda p: dict(zip(values, [p, 1 - p], strict=True)))


@pytest.mark.slow
def test_number_differs_from_its_string_and_equal_numbers_merge(pick):
    @infer
    def model(p):
        return [1, "1", 1.0, True][pick("i", range(4), [1, p, 1, 1])]

    assert model(P).values == [1, "1"]
    assert_model_matches(model, lambda p: {1: 3, "1": p})


def test_sets_and_enums_of_sampled_values(pick, flip):
    class Side(enum.Enum):
        TAILS = 0
        HEADS = 1

    @infer
    def model(p):
        return {Side(flip("first", p)), Side(flip("second", p))}

    assert_model_matches(
        model, lambda p: [({Side.TAILS}, (1 - p) ** 2), (set(Side), 2 * p * (1 - p)), ({Side.HEADS}, p**2)]
    )


def test_a_distribution_as_a_return_value(pick):
    @infer
    def belief():
        return Choice(["rain", "sun"], [1, pick("odds", [1, 3])])

    assert belief().expectation(lambda weather: weather.prob("sun")) == pytest.approx((1 / 2 + 3 / 4) / 2)


@pytest.mark.slow
def test_float_matches_its_grid_point(pick):
    @infer
    def inner(p):
        return pick("x", [0.1 + 0.2, 0.05 * 3], [p, 1 - p])

    @infer
    def model(p):
        guess = pick("guess", [0.3, 0.15, 0.2])
        sample("seen", inner(p), obs=guess)
        return guess

    assert_model_matches(model, lambda p: {0.3: p, 0.15: 1 - p, 0.2: 0})


@pytest.mark.parametrize("nested", [False, True])
def test_returned_distributions_support_repr_and_pickle(pick, nested):
    inner = infer(lambda n: sample("x", Choice([0, 1], [1, n])))
    result = infer(lambda: (inner if nested else lambda n: Choice([0, 1], [1, n]))(pick("n", [1, 3])))()
    belief = result.values[1]
    assert "0.75" in repr(result) and belief.to_frame()["probability"].tolist() == pytest.approx([0.25, 0.75])
    assert pickle.loads(pickle.dumps(belief)).prob(1) == pytest.approx(0.75)
