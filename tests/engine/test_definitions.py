"""Models defined in consoles, closures and classes, against analytic results."""

import code
import itertools

import numpy as np
import pytest
from distribution_assertions import assert_distribution, assert_model_matches
from gricean.inference import Choice, infer, require
from numpyro import sample


@pytest.mark.slow
@pytest.mark.parametrize("values", ["[0, 1]", "np.array([0, 1])"])
def test_interactive_model_reads_current_globals(values):
    namespace = {"infer": infer, "sample": sample, "Choice": Choice, "np": np}
    console = code.InteractiveConsole(namespace)
    for line in ["@infer", "def model(p):", f"    return sample('x', Choice({values}, [p, WEIGHT]))", ""]:
        console.push(line)
    console.push("WEIGHT = 1")
    assert_model_matches(namespace["model"], lambda p: {0: p, 1: 1})
    console.push("WEIGHT = 5")
    assert_model_matches(namespace["model"], lambda p: {0: p, 1: 5})


def test_direct_call_reads_array_mutated_in_place(pick):
    weights = np.array([1.0, 1.0])
    model = infer(lambda: pick("x", [0, 1], weights))
    before = model()
    weights[1] = 3
    assert_distribution(model(), {0: 1, 1: 3})
    assert_distribution(before, {0: 1, 1: 1})


def test_a_model_defined_inside_another_closes_over_its_choice(pick):
    @infer
    def model(p):
        floor = pick("floor", [0, 1])

        @infer
        def inner():
            x = pick("x", [0, 1], [p, 1 - p])
            require(x >= floor)
            return x

        return sample("x", inner())

    assert_model_matches(model, lambda p: {0: p, 1: 2 - p})


def test_methods_of_two_agents(flip):
    class Agent:
        def __init__(self, bias):
            self.bias = bias

        @infer
        def guess(self):
            return flip("guess", self.bias)

        @infer
        def agrees_with(self, other):
            return sample("mine", self.guess()) == sample("theirs", other.guess())

    assert_model_matches(
        lambda p: Agent(p).agrees_with(Agent(0.25)), lambda p: {True: 3 - 2 * p, False: 1 + 2 * p}
    )


def test_nonlocal_assignment_by_helper_is_visible():
    current = 0

    def remember(x):
        nonlocal current
        current = x

    @infer
    def model():
        remember(sample("a", Choice([1, 2])))
        return current

    assert model().values == [1, 2]


def test_log_and_print_record_every_execution(capsys):
    log, words = [], ["cat", "tap", "pit", "tic"]

    @infer
    def logging():
        a, b = sample("a", Choice(words)), sample("b", Choice(words))
        log.append((a, b))
        return a

    @infer
    def printing():
        a, b = sample("a", Choice(words)), sample("b", Choice(words))
        print(a, b)
        return a

    logging(), printing()
    assert log == [*itertools.product(words, words)]
    assert capsys.readouterr().out.splitlines() == [" ".join(pair) for pair in log]
