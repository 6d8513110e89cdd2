"""A speaker with a continuous semantics mentions color where size would suffice.

From Forest's "Overinformativeness", after Degen and colleagues.
"""

import numpyro
from gricean.inference import Choice, infer

from ..port import Port

OBJECTS = [
    {"size": "big", "color": "blue"},
    {"size": "small", "color": "blue"},
    {"size": "big", "color": "red"},
]
UTTERANCES = ["big", "small", "blue", "red", "big blue", "small blue", "big red"]
SEMANTIC_VALUES = {"size": 0.8, "color": 0.99}


def compute_meaning(utterance, referent):
    value = 1.0
    for word in utterance.split():
        feature = "size" if word in ["big", "small"] else "color"
        value *= SEMANTIC_VALUES[feature] if referent[feature] == word else 1 - SEMANTIC_VALUES[feature]
    return value


@infer
def literal_listener(utterance):
    referent = numpyro.sample("referent", Choice(OBJECTS))
    numpyro.factor("meaning", compute_meaning(utterance, referent))
    return referent


@infer
def speaker(referent, alpha):
    utterance = numpyro.sample("utterance", Choice(UTTERANCES))
    numpyro.factor("utility", alpha * literal_listener(utterance).log_prob(referent))
    return utterance


PORT = Port(speaker, "alpha", 30.0, {"referent": {"size": "small", "color": "blue"}})
