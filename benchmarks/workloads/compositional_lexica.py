"""Compositional lexical uncertainty, with sets as denotations: the listener's worlds for nine messages.

After Potts, Lassiter, Levy and Frank (2016), "Embedded implicatures as pragmatic inferences under
compositional lexical uncertainty". A world lists how many of two shots each player hit. A lexicon refines
both meanings of "some" to any nonempty subset of their denotations.
"""

from itertools import combinations, combinations_with_replacement, product

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, Domain, infer, require, tabulate

from ..workload import GRICEAN, JAX, Case, Query, Workload
from ._peers import exponentiate_utility, normalize

SHOTS, NULL_COST = (0, 1), 5.0
MESSAGES = Domain([*product(["every", "one", "no"], ["every", "no", "some"]), "null"])
SIZE_TESTS = {
    "every": lambda size, total: size == total,
    "no": lambda size, total: size == 0,
    "one": lambda size, total: size == 1,
    "some": lambda size, total: size > 0,
}


def list_subsets(items):
    return [frozenset(subset) for size in range(len(items) + 1) for subset in combinations(items, size)]


def create_domains(player_count: int):
    """Return the worlds and the lexica."""
    base_lexicon = {
        (quantifier, noun): frozenset(
            subset for subset in list_subsets(items) if test(len(subset), len(items))
        )
        for quantifier, test in SIZE_TESTS.items()
        for noun, items in (("player", range(player_count)), ("shot", SHOTS))
    }
    lexica = [
        base_lexicon | {("some", "player"): players, ("some", "shot"): shots}
        for players in list_subsets(base_lexicon["some", "player"])[1:]
        for shots in list_subsets(base_lexicon["some", "shot"])[1:]
    ]
    return Domain(combinations_with_replacement(range(3), player_count)), Domain(lexica)


@tabulate
def is_true(message, world, lexicon):
    if message == "null":
        return True
    subject, object_ = message
    players = range(len(world))
    scope = frozenset(
        player for player in players if frozenset(SHOTS[: world[player]]) in lexicon[object_, "shot"]
    )
    return scope in lexicon[subject, "player"]


def build_gricean(player_count: int) -> Query:
    worlds, lexica = create_domains(player_count)

    @tabulate
    def is_usable(lexicon):
        return all(any(is_true(message, world, lexicon) for world in worlds) for message in MESSAGES)

    @infer
    def literal_listener(message, lexicon):
        world = numpyro.sample("world", Choice(worlds))
        require(is_true(message, world, lexicon))
        return world

    @infer
    def speaker(world, lexicon, alpha):
        message = numpyro.sample("message", Choice(MESSAGES))
        utility = literal_listener(message, lexicon).log_prob(world) - NULL_COST * (message == "null")
        numpyro.factor("utility", alpha * utility)
        return message

    @infer
    def listener(message, alpha):
        lexicon = numpyro.sample("lexicon", Choice(lexica))
        require(is_usable(lexicon))
        world = numpyro.sample("world", Choice(worlds))
        numpyro.sample("heard", speaker(world, lexicon, alpha), obs=message)
        return world

    return lambda alpha: listener.over({"message": MESSAGES[:-1]}, alpha=alpha).probs


def build_jax(player_count: int) -> Query:
    """The truth table and the literal listener are computed beforehand."""
    worlds, lexica = create_domains(player_count)
    truth = np.array([[[is_true(m, w, lexicon) for w in worlds] for m in MESSAGES] for lexicon in lexica])
    truth = truth[truth.any(2).all(1)]
    costs = np.array([[NULL_COST * (message == "null")] for message in MESSAGES])
    utilities = jnp.where(truth, -np.log(truth.sum(2, keepdims=True)) - costs, -np.inf)
    return jax.jit(lambda alpha: normalize(normalize(exponentiate_utility(utilities, alpha), 1).sum(0)[:-1]))


WORKLOAD = Workload(
    cases=[Case("49 lexica", {"player_count": 2}, small=True), Case("889 lexica", {"player_count": 3})],
    builders={GRICEAN: build_gricean, JAX: build_jax},
    alpha=1.0,
)
