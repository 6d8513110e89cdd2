"""An array site's value in plain Python, against analytic results."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from distribution_assertions import assert_distribution, assert_model_matches
from gricean.inference import Choice, infer
from numpyro import sample

PYTHON_OPERATIONS = {
    "math.log": math.log,
    "in list": lambda x: x in [1, 5],
    "in set": lambda x: x in {1, 5},
    "dict key": lambda x: {1: "one", 2: "two"}[x],
    "tuple key": lambda x: {(1, "a"): "one", (2, "a"): "two"}[x, "a"],
    "dict.get": lambda x: {1: "one"}.get(x, "other"),
    "list index": lambda x: ["none", "one", "two"][x],
    "slice": lambda x: "abc"[:x],
    "repeat": lambda x: "ha" * x,
    "repeat list": lambda x: tuple([0] * x),
    "float": lambda x: float(x) / 4,
    "round": lambda x: round(x / 3),
    "comb": lambda x: math.comb(4, x),
    "sorted": lambda x: tuple(sorted([x, 1.5])),
    "and": lambda x: x > 1 and "big",
    "chained": lambda x: 0 < x < 2,
    "np.exp2": lambda x: np.exp2(x),
    "np.where": lambda x: np.where(x > 1, 5, 7) + 0,
    "labels": lambda x: np.array(["none", "one", "two"])[x],
    "arange": lambda x: int(jnp.arange(x).sum()),
    "key of result": lambda x: tuple({x: "seen"}),
    "bit_length": lambda x: x.bit_length(),
}


@pytest.mark.slow
@pytest.mark.parametrize("use", PYTHON_OPERATIONS)
def test_an_array_sites_value_in_plain_python(use):
    f = PYTHON_OPERATIONS[use]

    @infer
    def model(p):
        return f(sample("x", Choice(np.array([1, 2]), [p, 1 - p])))

    assert_model_matches(model, lambda p: {f(1): p, f(2): 1 - p})


def test_inverted_comparison_keeps_jax_semantics_after_branch():
    @infer
    def model():
        x = sample("x", dist.Bernoulli(0.25))
        return "heads" if x else "tails", ~(x > 0)

    assert_distribution(model(), {("heads", False): 1, ("tails", True): 3})


def test_nested_model_concretizes_site_of_caller(pick):
    @infer
    def inner(n, p):
        return sample("word", Choice({1: ["one"], 2: ["one", "two"]}[n], [p, 1][:n]))

    @infer
    def middle(n, p):
        return sample("word", inner(n + 1, p))

    @infer
    def model(p):
        return sample("word", middle(pick("n", [0, 1]), p))

    assert_model_matches(model, lambda p: {"one": 1 + p / (1 + p), "two": 1 / (1 + p)})
