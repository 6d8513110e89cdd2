"""Nested calls and their arguments, against analytic results."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from distribution_assertions import assert_distribution, assert_model_matches
from gricean.inference import Choice, infer, require
from numpyro import factor, sample


def test_sampling_twice_from_a_nested_result(flip):
    @infer
    def coin(p):
        return flip("coin", p)

    @infer
    def model(p):
        return sample("first", coin(p)) + sample("second", coin(p))

    assert_model_matches(model, lambda p: {0: (1 - p) ** 2, 1: 2 * p * (1 - p), 2: p**2})


def test_a_nested_result_is_normalised_for_each_argument(pick):
    @infer
    def at_least(floor, p):
        x = pick("x", [0, 1, 2], [1, p, 1])
        require(x >= floor)
        return {"x": x, "top": x == 2}

    @infer
    def model(p):
        drawn = sample("drawn", at_least(pick("floor", [0, 1]), p))
        return drawn["x"] + drawn["top"]

    assert_model_matches(
        model, lambda p: {0: 1 / (2 + p), 1: p / (2 + p) + p / (1 + p), 3: 1 / (2 + p) + 1 / (1 + p)}
    )


def test_impossible_nested_model_rejects_execution(pick):
    @infer
    def above(floor, p):
        x = pick("x", [1, 2], [p, 1])
        require(x > floor)
        return x

    @infer
    def model(p):
        floor = pick("floor", [0, 1, 2])
        sample("seen", above(floor, p), obs=2)
        return floor

    assert_model_matches(model, lambda p: {0: 1 / (1 + p), 1: 1, 2: 0})


def test_nested_evidence_as_a_weight(pick):
    @infer
    def above(floor, p):
        require(pick("x", [1, 2], [p, 1]) > floor)
        return True

    @infer
    def model(p):
        floor = pick("floor", [0, 1, 2])
        factor("evidence", above(floor, p).log_evidence)
        return floor

    assert_model_matches(model, lambda p: {0: 1 + p, 1: 1, 2: 0})


def test_sampled_prior_as_argument(kind):
    @infer
    def listener(prior):
        state = sample("state", prior)
        require(state > 0)
        return state

    @infer
    def model(p):
        priors = [Choice(kind([0, 1, 2])), Choice(kind([0, 1, 2]), [1, p, 1 - p])]
        return sample("state", listener(sample("prior", Choice(priors))))

    assert_model_matches(model, lambda p: {1: 0.5 + p, 2: 1.5 - p})


def test_sampled_lexicon_as_argument(pick):
    @infer
    def listener(word, lexicon):
        state = pick("state", [1, 2, 3])
        require(state in lexicon[word])
        return state

    @infer
    def model(p):
        lexicon = sample("lexicon", Choice([{"some": {1, 2}}, {"some": {1, 2, 3}}], [p, 1 - p]))
        sample("understood", listener("some", lexicon), obs=1)
        return lexicon

    assert_model_matches(model, lambda p: [({"some": {1, 2}}, p / 2), ({"some": {1, 2, 3}}, (1 - p) / 3)])


def test_a_lexicon_chosen_from_an_array_of_matrices(kind, pick):
    lexicons = np.array([[[1, 0], [1, 1]], [[1, 1], [0, 1]]])

    @infer
    def listener(word, lexicon):
        state = pick("state", [0, 1])
        require(lexicon[word, state] == 1)
        return state

    @infer
    def model(p):
        return sample("state", listener(0, sample("lexicon", Choice(kind(lexicons), [p, 1 - p]))))

    assert_model_matches(model, lambda p: {0: p + (1 - p) / 2, 1: (1 - p) / 2})


def test_sampled_function_as_argument(pick):
    @infer
    def answer(question, p):
        return question(pick("state", [1, 2], [p, 1 - p]))

    @infer
    def model(p):
        question = sample("question", Choice([lambda s: s, lambda s: s * s]))
        return sample("answer", answer(question, p))

    assert_model_matches(model, lambda p: {1: 2 * p, 2: 1 - p, 4: 1 - p})


@pytest.mark.slow
def test_closures_over_different_choices_are_different_arguments(pick):
    @infer
    def listener(meaning):
        state = pick("state", [1, 2])
        require(meaning(state))
        return state

    @infer
    def model(p):
        threshold = pick("threshold", [0, 1], [p, 1 - p])
        return sample("state", listener(lambda state: state > threshold))

    assert_model_matches(model, lambda p: {1: p / 2, 2: 1 - p / 2})


@dataclass
class Context:
    floor: int
    p: float


class Pair(NamedTuple):
    floor: int
    p: float


class PlainObject:
    def __init__(self, floor, p):
        self.floor, self.p = floor, p


ARGUMENTS = {
    "list": (lambda floor, p: [floor, p], lambda a: a),
    "dict": (
        lambda floor, p: {"floor": floor, "more": {"p": [p]}},
        lambda a: (a["floor"], a["more"]["p"][0]),
    ),
    "dataclass": (Context, lambda a: (a.floor, a.p)),
    "named tuple": (Pair, lambda a: (a.floor, a.p)),
    "object": (PlainObject, lambda a: (a.floor, a.p)),
    "float": (lambda floor, p: floor + p, lambda a: (a // 1, a % 1)),
    "array": (lambda floor, p: jnp.array([floor, p]), lambda a: (a[0], a[1])),
    "partial": (lambda floor, p: functools.partial(Pair, floor, p=p), lambda a: a()),
}


@pytest.mark.slow
@pytest.mark.parametrize("argument", ARGUMENTS)
def test_arguments_of_any_type(pick, argument):
    pack, unpack = ARGUMENTS[argument]

    @infer
    def inner(argument):
        floor, p = unpack(argument)
        x = pick("x", [0, 1], [p, 1 - p])
        require(x >= floor)
        return x

    @infer
    def model(p):
        return sample("x", inner(pack(pick("floor", [0, 1]), p)))

    assert_model_matches(model, lambda p: {0: p, 1: 2 - p})


def test_argument_mutated_between_two_calls(pick):
    @infer
    def inner(options):
        return pick("x", options)

    @infer
    def model():
        options = [1]
        first = sample("first", inner(options))
        options.append(2)
        return first + sample("second", inner(options))

    assert_distribution(model(), {2: 1, 3: 1})


def test_mutating_sampled_list_does_not_affect_other_executions(pick):
    @infer
    def start():
        return ["start"]

    @infer
    def model():
        history = sample("history", start())
        history.append(pick("step", [1, 2]))
        return history

    assert_distribution(model(), [(["start", 1], 1), (["start", 2], 1)])


def test_equal_arguments_of_different_types_are_different_calls():
    @infer
    def name_of(x):
        return repr(x)

    @infer
    def model():
        return tuple(sample(f"name {i}", name_of(x)) for i, x in enumerate([1, 1.0, True, -1, -2]))

    assert model().values == [("1", "1.0", "True", "-1", "-2")]
