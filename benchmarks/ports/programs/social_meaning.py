"""Infer a speaker's persona from the variant "workin'" or "working".

From Forest's "Social meaning", after Burnett (2019).
"""

import numpyro
from gricean.inference import Choice, infer, require

from ..port import Port

PERSONAE = [
    {"name": "stern", "competent": True, "friendly": False},
    {"name": "cool", "competent": True, "friendly": True},
    {"name": "arrogant", "competent": False, "friendly": False},
    {"name": "doofus", "competent": False, "friendly": True},
]
PERSONA_PRIOR = Choice(PERSONAE, [0.3, 0.2, 0.3, 0.2])
MEANINGS = {
    "-ing": lambda persona: persona["competent"] or not persona["friendly"],
    "-in": lambda persona: persona["friendly"] or not persona["competent"],
}


@infer
def literal_listener(variant):
    persona = numpyro.sample("persona", PERSONA_PRIOR)
    require(MEANINGS[variant](persona))
    return persona


@infer
def speaker(persona, alpha):
    variant = numpyro.sample("variant", Choice(list(MEANINGS)))
    numpyro.factor("utility", alpha * literal_listener(variant).log_prob(persona))
    return variant


@infer
def pragmatic_listener(variant, alpha):
    persona = numpyro.sample("persona", PERSONA_PRIOR)
    numpyro.sample("heard", speaker(persona, alpha), obs=variant)
    return persona["name"]


PORT = Port(pragmatic_listener, "alpha", 6.0, {"variant": "-in"})
