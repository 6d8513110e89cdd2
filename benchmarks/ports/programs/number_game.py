"""The number game: infer a rule or an interval over the numbers 1 to 20 from examples, by the size principle.

From the exercises of *Probabilistic Models of Cognition*, "Occam's razor".
"""

import numpyro
from gricean.inference import Choice, infer

from ..port import Port
from ._common import flip

NUMBERS = range(1, 21)
RULES = [(kind, base) for kind in ["multiples", "powers"] for base in range(1, 12)] + [
    ("parity", 0),
    ("parity", 1),
]
INTERVALS = [("interval", low, high) for low in NUMBERS for high in NUMBERS if low < high]
EXAMPLES = [3, 9]


def list_members(hypothesis):
    kind = hypothesis[0]
    if kind == "multiples":
        return [number for number in NUMBERS if number % hypothesis[1] == 0]
    if kind == "powers":
        powers = [hypothesis[1] ** exponent for exponent in range(5)]
        return [number for number in NUMBERS if number in powers]
    if kind == "parity":
        return [number for number in NUMBERS if number % 2 == hypothesis[1]]
    return list(range(hypothesis[1], hypothesis[2] + 1))


@infer
def infer_concept(rule_probability):
    hypothesis = numpyro.sample("hypothesis", Choice(RULES if flip(rule_probability) else INTERVALS))
    members = list_members(hypothesis)
    for index, example in enumerate(EXAMPLES):
        numpyro.sample(f"example {index}", Choice(members), obs=example)
    return hypothesis


PORT = Port(infer_concept, "rule_probability", 0.5)
