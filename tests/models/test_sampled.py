"""The sampled gallery and benchmark models, against answers that are computed without the engine."""

from importlib import import_module
from itertools import product

import numpy as np
import pytest
from gricean.inference import infer
from gricean.models.planning.conventions import Trial
from gricean.models.sampled import conventions, rational_rules, tug_of_war


@pytest.mark.slow
def test_rational_rules_matches_a_sum_over_truth_tables():
    posterior = rational_rules.learner()
    marginals = [posterior.marginal(item) for item in rational_rules.TRANSFER_ITEMS]
    # From the prior of each of the 65,536 truth tables, as benchmarks/approximate/rational_rules.py sums it.
    expected = [0.571628, 0.449257, 0.955759, 0.449257, 0.282349, 0.571628, 0.122499]
    for marginal, prob in zip(marginals, expected, strict=True):
        assert abs(marginal.prob(True) - prob) <= 3 * marginal.error < 0.03


def test_tug_of_war_matches_rejection_sampling():
    generator = np.random.default_rng(0)
    strengths = np.maximum(generator.normal(1, 1, (5, 1_000_000)), 0.01)
    first, second = (
        strengths * np.where(generator.random(strengths.shape) < 1 / 3, 0.5, 1) for _ in range(2)
    )
    is_accepted = (first[0] + first[1] > first[2] + first[3]) & (
        second[0] + second[3] > second[2] + second[4]
    )
    for index, player in [(0, "Ann"), (2, "Cy")]:
        posterior, accepted = tug_of_war.observer(player), strengths[index, is_accepted]
        assert abs(posterior.mean - accepted.mean()) / accepted.std() <= 3 * posterior.error < 0.03
        assert posterior.cdf(1.0) == pytest.approx((accepted <= 1).mean(), abs=0.012)


@pytest.mark.slow
def test_conventions_matches_a_factorized_sum():
    game = conventions.GAME._replace(alpha=1.0, memory=1.0)
    trials = [Trial("Ann", "listener", word, word + 1) for word in range(4)] + [Trial("Ann", "speaker", 5, 0)]
    hit, miss = 1 - game.noise + game.noise / 8, game.noise / 8
    # Given which words mean object 0, the words are independent. Each listener trial concerns one word.
    zero_probs = np.array([miss / (hit + 7 * miss)] * 4 + [1 / 8] * 4)
    means_zero = np.array([*product([0, 1], repeat=8)])
    literal_probs = np.where(means_zero, hit, miss)
    weights = (
        np.where(means_zero, zero_probs, 1 - zero_probs).prod(1) * literal_probs[:, 5] / literal_probs.sum(1)
    )
    utilities = np.exp(weights @ np.log(literal_probs) / weights.sum())
    result = conventions.speaker(0, "Ann", trials, game)
    assert abs(result.prob(np.arange(8)) - utilities / utilities.sum()).max() <= 3 * result.error < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["function_induction", "marbles", "infinite_mixture", "sentence_completion"])
def test_benchmark_model_matches_its_reference(name):
    problem = import_module(f"benchmarks.approximate.{name}").PROBLEM
    result = infer(problem.model, samples=4_000 if name == "function_induction" else 60_000)()
    assert (
        abs(np.array(problem.summarize(result)) - problem.compute_reference()).max()
        <= 3 * result.error
        < 0.15
    )
