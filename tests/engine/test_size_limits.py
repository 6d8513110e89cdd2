"""Oversized models raise `LimitError` after few executions, and log files get no progress bar."""

import itertools
import time

import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, LimitError, infer, limits
from numpyro import sample
from scipy.stats import poisson

OPERATORS = {
    "list": lambda name: sample(name, Choice(["atom", "or", "and"], [8, 1, 1])),
    "array": lambda name: ["atom", "or", "and"][sample(name, dist.Categorical(np.array([0.8, 0.1, 0.1])))],
    "coin": lambda name: "atom" if sample(name, dist.Bernoulli(0.2)) == 0 else "or",
}


@pytest.mark.parametrize("name", OPERATORS)
def test_grammar_above_paths_limit_raises_early(name):
    executions, sample_operator = [], OPERATORS[name]

    def sample_formula(address, depth):
        operator = sample_operator(f"operator {address}") if depth else "atom"
        if operator == "atom":
            return sample(f"atom {address}", Choice(list("abc")))
        return operator, sample_formula(address + "l", depth - 1), sample_formula(address + "r", depth - 1)

    speaker = infer(lambda: executions.append(1) or sample_formula("", 4))
    with pytest.raises(LimitError, match=r"about .* executions"):
        infer(lambda: sample("heard", speaker(), obs="a"))()
    assert len(executions) < 10_000


def test_nested_grammar_raises_before_inner_levels_finish():
    executions = []

    @infer
    def formula(depth):
        executions.append(1)
        operator = sample("operator", Choice(["atom", "or", "and"])) if depth else "atom"
        if operator == "atom":
            return sample("atom", Choice(list("abc")))
        return operator, sample("left", formula(depth - 1)), sample("right", formula(depth - 1))

    with pytest.raises(LimitError, match="paths"):
        formula(4)
    assert len(executions) < 10_000


@pytest.mark.slow
def test_unbounded_sentences_over_many_words_raise_early():
    executions = []

    @infer
    def sentence():
        executions.append(1)
        words = []
        while sample(f"go on {len(words)}", Choice([False, True], [3, 7])):
            words.append(sample(f"word {len(words)}", Choice(list("abcdefghijkl"))))
        return "".join(words)

    with pytest.raises(LimitError):
        sentence()
    assert len(executions) < 60_000


def test_concretizing_large_array_raises_immediately(monkeypatch):
    monkeypatch.setattr(limits, "paths", 1000)
    with pytest.raises(LimitError, match=r"'n' \(2,001 values"):
        infer(lambda: 1 if sample("n", dist.Binomial(2000, 0.5)) % 2 else 0)()


def test_unbalanced_tree_within_paths_limit_succeeds(monkeypatch):
    @infer
    def model():
        first = sample("first", Choice(range(100)))
        return sample("a", Choice(range(110))) + sample("b", Choice(range(110))) > 0 if first == 0 else False

    monkeypatch.setattr(limits, "paths", 100_000)
    assert model().prob(True) == pytest.approx((1 - 110**-2) / 100)


def test_a_log_file_gets_no_progress_bar(capsys, monkeypatch):
    clock = itertools.count(time.monotonic(), 10.0)
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    infer(lambda: sample("x", Choice(range(20))) + sample("y", Choice(range(20))))()
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("function", [lambda n: n**3, lambda n: n * n * n, lambda n: n * 10**7 * 10**7])
def test_arithmetic_on_an_unbounded_count_does_not_overflow(function):
    counts = np.arange(2.98e6, 3.02e6)
    expected = poisson.pmf(counts, 3e6) @ function(counts)
    assert infer(lambda: function(sample("n", dist.Poisson(3e6))))().mean == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_the_remainder_of_a_large_power_is_exact():
    expected = sum(poisson.pmf(n, 40) * (3**n % 5) for n in range(200))
    assert infer(lambda: 3 ** sample("n", dist.Poisson(40.0)) % 5)().mean == pytest.approx(expected, abs=1e-4)
