"""Combinations of modelling features, against analytic results."""

from dataclasses import dataclass

import jax
import numpy as np
import numpyro
import pytest
from distribution_assertions import P, assert_model_matches
from gricean.inference import Choice, infer, require
from numpyro import factor, sample


@pytest.mark.slow
def test_jax_transformations_compose(pick, at_least):
    @infer
    def model(alpha):
        floor = pick("floor", [0, 1, 2])
        factor("utility", alpha * at_least(floor, 1.0).log_prob(1))
        return floor

    def compute_expected(alpha):
        return 1 / (1 + 1.5**alpha)

    def apply_transformations(f):
        return jax.jit(
            lambda a: (jax.vmap(f)(a + np.arange(3)), jax.hessian(f)(a), jax.jvp(f, (a,), (2.0,))[1])
        )

    for actual, expected in zip(
        apply_transformations(lambda a: model(a).prob(0))(P),
        apply_transformations(compute_expected)(P),
        strict=True,
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.slow
def test_combined_features_match_closed_form(kind, pick, flip):
    truth_table = np.array([[1, 1, 1], [0, 1, 1], [0, 0, 1]])

    @dataclass
    class World:
        prior: Choice
        alpha: float

    @infer
    def literal(word, world):
        state = sample("state", world.prior)
        require(truth_table[word][state])
        return {"state": state, "parity": ["even", "odd"][state % 2]}

    @infer
    def speaker(state, world):
        word = pick("word", [0, 1, 2])
        factor("utility", world.alpha * literal(word, world).marginal("state").log_prob(state) - 1000)
        return word

    @infer
    def model(p):
        wonky = flip("wonky", p)
        weights = [0, 1, pick("top", [1, 3])] if wonky else [1, 1, 1]
        world = World(Choice(kind([0, 1, 2]), weights), 1 + p)
        state = sample("state", world.prior)
        with numpyro.plate("words", 2):
            sample("heard", speaker(state, world), obs=np.array([0, 1]))
        return {"state": state} if wonky else state

    def weights(p):
        def joint(prior):
            prior = np.array(prior) / sum(prior)
            said = (truth_table * prior / (truth_table @ prior)[:, None])[:, 1:] ** (1 + p)
            return prior[1:] * said[0] * said[1] / said.sum(0) ** 2

        usual, wonky = (1 - p) * joint([1, 1, 1]), p * (joint([0, 1, 1]) + joint([0, 1, 3])) / 2
        return [(0, 0), (1, usual[0]), (2, usual[1]), ({"state": 1}, wonky[0]), ({"state": 2}, wonky[1])]

    assert_model_matches(model, weights)


def test_mutations_of_arguments_and_sampled_values_are_rolled_back():
    worlds, urn = [{"n": 0}, {"n": 10}], [1, 2, 3]

    @infer
    def model(urn):
        world = sample("world", Choice(worlds))
        urn.remove(first := sample("first", Choice(urn)))
        world["n"] += first + sample("second", Choice(urn))
        return world

    assert [world["n"] for world in model(urn).values] == [3, 4, 5, 13, 14, 15]
    assert worlds == [{"n": 0}, {"n": 10}] and urn == [1, 2, 3]


def test_models_created_inside_functions_are_memoized():
    def agent(depth):
        options = [0, 1]

        @infer
        def model():
            x = sample("x", Choice(options))
            return x if depth == 0 else x ^ sample("y", agent(depth - 1))

        return model()

    assert agent(60).prob(1) == pytest.approx(0.5)


def test_dataframes_can_be_values():
    import pandas as pd

    lexicon = pd.DataFrame([[1, 0]], index=["some"])
    assert infer(lambda: sample("x", Choice([lexicon, lexicon + 1, lexicon * 1])))().prob(
        lexicon.copy()
    ) == pytest.approx(2 / 3)


def test_a_list_of_observations_needs_no_plate():
    @infer
    def coin():
        heads = sample("heads", Choice([1, 3]))
        sample("tosses", Choice(["h", "t"], [heads, 4 - heads]), obs=["h", "h", "t"])
        return heads

    assert coin().prob(3) == pytest.approx(0.75)
