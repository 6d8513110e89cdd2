"""The models of `gricean.models.pragmatics` against brute-force sums that share no code with them."""

import itertools
import math
from collections import Counter
from dataclasses import replace

import jax
import numpy as np
import pytest
from gricean.inference import Choice, Domain
from gricean.models import rsa
from gricean.models.pragmatics import embedded_implicatures, grammar, incremental, rate_distortion


def normalize(weights, axis):
    return weights / weights.sum(axis, keepdims=True)


def compute_implicature_listener(messages, is_neo_gricean, alpha, null_cost):
    """Return L(w | m), with a row for each message. A set of individuals is a bit mask."""
    hit_masks = [[0b00, 0b01, 0b11][count] for count in range(3)]
    worlds = list(itertools.combinations_with_replacement(hit_masks, 3))

    def list_refinements(masks):
        if is_neo_gricean:
            return [masks, [mask for mask in masks if mask.bit_count() == 1]]
        selectors = itertools.product([False, True], repeat=len(masks))
        return [list(itertools.compress(masks, selector)) for selector in selectors if any(selector)]

    def is_true(message, world, some_players, some_shots):
        if not message:
            return True
        subject, direct_object = (phrase.split()[0] for phrase in message)
        shots = {"all": [0b11], "none": [0], "some": some_shots}[direct_object]
        players = {"every": [0b111], "exactly": [1, 2, 4], "no": [0], "some": some_players}[subject]
        return sum(2**player for player in range(3) if world[player] in shots) in players

    lexica = itertools.product(list_refinements(range(1, 8)), list_refinements(range(1, 4)))
    truth = np.array([[[is_true(m, w, *lexicon) for w in worlds] for m in messages] for lexicon in lexica])
    truth = truth[truth.any(2).all(1)]
    costs = np.array([[0 if message else null_cost] for message in messages])
    return normalize(normalize((normalize(truth, 2) * np.exp(-costs)) ** alpha, 1).sum(0), 1)


@pytest.mark.parametrize(
    ("is_neo_gricean", "has_some_player"), [(False, False), (True, False), (False, True)]
)
def test_embedded_implicatures(is_neo_gricean, has_some_player):
    model = embedded_implicatures
    messages = Domain([*model.MESSAGES, *[("some player", "some of his shots")] * has_some_player])
    refine = model.list_neo_gricean_refinements if is_neo_gricean else model.list_all_refinements
    lexica = model.create_lexica(refine, messages)
    listeners = model.pragmatic_listener.over(
        {"message": list(messages)}, lexica=lexica, messages=messages, alpha=1.5, null_cost=3.0
    )
    actual = np.transpose([listeners.prob(world) for world in model.WORLDS])
    np.testing.assert_allclose(actual, compute_implicature_listener(messages, is_neo_gricean, 1.5, 3.0))


def test_incremental_agents_give_the_numbers_of_figure_1():
    assert incremental.word_speaker((), "red dress").prob("red") == pytest.approx(4 / 7)
    assert incremental.word_speaker(("red",), "red dress").prob("dress") == pytest.approx(2 / 3)
    assert incremental.word_speaker(("red",), "blue dress").prob("dress") == pytest.approx(1 / 2)
    assert incremental.word_listener((), "red").prob("red hat") == pytest.approx(7 / 11)
    speaker = incremental.utterance_speaker("red dress")
    actual = [speaker.prob(utterance) for utterance in ("dress", "red dress", "red object")]
    assert actual == pytest.approx([3 / 7, 8 / 21, 4 / 21])


def test_incremental_speaker_on_a_random_language():
    generator, referents, alpha, costs = np.random.default_rng(0), list("xyz"), 1.7, {"a": 0.4}
    sentences = [words for length in (1, 2, 3) for words in itertools.product("ab", repeat=length)]
    extensions = {" ".join(words): generator.choice(referents, 2).tolist() for words in sentences}
    game = replace(incremental.Game.from_extensions(referents, extensions), alpha=alpha, costs=costs)

    def compute_score(prefix):
        completions = [
            extension for text, extension in extensions.items() if f"{text} .".startswith(" ".join(prefix))
        ]
        counts = {referent: sum(referent in extension for extension in completions) for referent in referents}
        return (
            counts["x"]
            and (counts["x"] / sum(counts.values()) * math.exp(-costs.get(prefix[-1], 0))) ** alpha
        )

    speaker = incremental.utterance_speaker("x", game)
    for words in sentences:
        expected = 1.0
        for index, word in enumerate((*words, ".")):
            scores = {other: compute_score((*words[:index], other)) for other in "ab."}
            expected *= scores[word] and scores[word] / sum(scores.values())
        assert speaker.prob(" ".join(words)) == pytest.approx(expected)
        assert np.exp(incremental.score_utterance(" ".join(words), "x", game)) == pytest.approx(expected)
    assert incremental.score_utterance("a c b", "x", game) == -np.inf


@pytest.mark.parametrize("length", [10, 40])
def test_scoring_an_utterance_is_linear_in_its_length(length):
    """The language has 2 ** `length` utterances."""
    calls = []

    def compute_meaning(context, referent):
        calls.append(1)
        return 0.75 if context[-1] == referent else 0.25

    game = incremental.Game(
        ["a", "b"],
        lambda context: ["a", "b"] if len(context) < length else [incremental.STOP],
        compute_meaning,
    )
    assert incremental.score_utterance("a " * length, "a", game) == pytest.approx(length * math.log(0.75))
    assert len(calls) == 4 * length + 2


LEXICON = np.array([[1, 0.9, 0.1], [0.1, 1, 0.8], [0.1, 0.2, 1]])
PRIOR, COSTS = np.array([0.5, 0.3, 0.2]), np.array([0.0, 0.05, 0.1])


def create_game(alpha, costs=COSTS):
    return rsa.Game(Choice(range(3), PRIOR), range(3), lambda u, m: LEXICON[u, m], alpha, lambda u: costs[u])


def iterate_rate_distortion(alpha, costs=COSTS):
    """Return P(m) S(u | m) at depth 1,000, with a row for each utterance."""
    joint = normalize(LEXICON * PRIOR, 1) / 3
    for _ in range(1000):
        frequencies = joint.sum(1, keepdims=True)
        listeners = np.divide(joint, frequencies, out=np.zeros((3, 3)), where=frequencies > 0)
        joint = PRIOR * normalize(frequencies * (listeners * np.exp(-costs)[:, None]) ** alpha, 0)
    return joint


@pytest.mark.parametrize("alpha", [0.5, 1.2, 3.0])
def test_rate_distortion_limit(alpha):
    usage = rate_distortion.find_limit_usage(create_game(alpha))
    actual = [[usage.prob({"utterance": u, "meaning": m}) for m in range(3)] for u in range(3)]
    np.testing.assert_allclose(actual, iterate_rate_distortion(alpha), atol=1e-6)


@pytest.mark.slow
def test_rate_distortion_gradient_where_the_limit_depends_on_the_start():
    """For α < 1 and no costs, every joint distribution with independent variables is a fixed point."""

    def compute_frequency(alpha):
        return rate_distortion.find_limit_usage(create_game(alpha, np.zeros(3))).marginal("utterance").prob(0)

    upper, lower = (iterate_rate_distortion(0.5 + step, np.zeros(3))[0].sum() for step in (1e-5, -1e-5))
    assert jax.grad(compute_frequency)(0.5) == pytest.approx((upper - lower) / 2e-5, abs=1e-6)


def list_formulae(depth):
    """Return each formula as Python source, with its probability."""
    if depth == 0:
        return [(atom, 1 / 3) for atom in "abc"]
    operands = list_formulae(depth - 1)
    formulae = [(atom, 0.55 / 3) for atom in "abc"] + [(f"(not {x})", 0.15 * p) for x, p in operands]
    pairs = itertools.product(operands, ["and", "or"], operands)
    return formulae + [(f"({x} {operator} {y})", 0.15 * p * q) for (x, p), operator, (y, q) in pairs]


def test_merged_listener_equals_one_who_reasons_about_formulae():
    sources, prior = zip(*list_formulae(2), strict=True)
    assignments = [{atom: atom in world for atom in "abc"} for world in grammar.WORLDS]
    codes = [compile(source, "formula", "eval") for source in sources]
    truth = np.array([[eval(code, {}, assignment) for assignment in assignments] for code in codes])
    scores = np.array(prior)[:, None] * (truth / np.maximum(truth.sum(1, keepdims=True), 1)) ** 2
    expected = normalize(normalize(scores, 0)[sources.index("(a or (not b))")], 0)
    listener = grammar.pragmatic_listener(("or", "a", ("not", "b")), depth=2, alpha=2.0)
    assert [listener.prob(world) for world in grammar.WORLDS] == pytest.approx(expected)


@pytest.mark.slow
def test_prior_at_depth_5_equals_a_sum_over_truth_tables():
    masks = [sum(2**index for index, world in enumerate(grammar.WORLDS) if atom in world) for atom in "abc"]
    tables = np.arange(256)
    expected = atoms = np.isin(tables, masks) / 3
    for _ in range(5):
        pairs = np.outer(expected, expected).ravel()
        results = [
            np.bincount(f.outer(tables, tables).ravel(), pairs) for f in (np.bitwise_and, np.bitwise_or)
        ]
        expected = 0.55 * atoms + 0.15 * (expected[::-1] + sum(results))
    prior, actual = grammar.proposition_prior(5), Counter()
    for proposition, probability in zip(prior.values, prior.probs.tolist(), strict=True):
        actual[sum(2 ** grammar.WORLDS.index(world) for world in proposition)] += probability
    assert [actual[table] for table in range(256)] == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.slow
def test_models_with_domains_stay_vectorized():
    message = ("no player", "some of his shots")
    explanations = [
        embedded_implicatures.pragmatic_listener.explain(message),
        grammar.pragmatic_listener.explain("a", depth=2),
    ]
    assert [explanation.costs["paths"].sum() for explanation in explanations] == [3, 12]
