"""A pragmatic listener whose literal listener parses sentences with a categorial grammar, in random order.

From Forest's "CCG scope ambiguity", without its scope variable and its heuristic factors.
"""

import numpyro
from gricean.inference import Choice, infer, require

from ..port import Port
from ._common import flip

# A category is a string, or the categories of the argument on the right and of the result.
PREDICATE = "S/NP"
QUANTIFIER = (PREDICATE, (PREDICATE, "S"))
LEXICON = {
    "blond": (PREDICATE, lambda world: lambda person: person["blond"]),
    "nice": (PREDICATE, lambda world: lambda person: person["nice"]),
    "not": ((PREDICATE, PREDICATE), lambda world: lambda p: lambda person: not p(person)),
    "all": (QUANTIFIER, lambda world: lambda p: lambda q: all(q(x) for x in world if p(x))),
    "none": (QUANTIFIER, lambda world: lambda p: lambda q: not any(q(x) for x in world if p(x))),
    "null": ("S", lambda world: True),
}
UTTERANCES = [
    "all of the blond people are nice",
    "none of the blond people are nice",
    "all of the blond people are not nice",
    "none of the blond people are not nice",
    "null",
]


def sample_world():
    return [{"blond": flip(0.5), "nice": flip(0.5)} for _ in range(2)]


def combine_constituents(constituents):
    if len(constituents) == 1:
        return constituents[0][1]
    candidates = [i for i in range(len(constituents) - 1) if constituents[i][0][0] == constituents[i + 1][0]]
    index = numpyro.sample(None, Choice(candidates))
    (category, function), (_, argument) = constituents[index : index + 2]
    combined = (category[1], lambda world: function(world)(argument(world)))
    return combine_constituents([*constituents[:index], combined, *constituents[index + 2 :]])


@infer
def literal_listener(utterance):
    meaning = combine_constituents([LEXICON[word] for word in utterance.split() if word in LEXICON])
    world = sample_world()
    require(meaning(world))
    return world


@infer
def speaker(world, alpha):
    utterance = numpyro.sample("utterance", Choice(UTTERANCES))
    numpyro.factor("utility", alpha * literal_listener(utterance).log_prob(world))
    return utterance


@infer
def pragmatic_listener(utterance, alpha):
    world = sample_world()
    numpyro.sample("heard", speaker(world, alpha), obs=utterance)
    return world


PORT = Port(pragmatic_listener, "alpha", 1.0, {"utterance": "all of the blond people are not nice"})
