"""Backward blocking: blocks A and B activate a detector together, and then B activates it alone.

From *Probabilistic Models of Cognition*, "Conditional dependence".
"""

import functools

from gricean.inference import infer, require

from ..port import Port
from ._common import flip


@infer
def infer_blicket(base_rate):
    @functools.cache
    def is_blicket(block):
        return flip(base_rate)

    def activates_detector(blocks):
        if not blocks:
            return flip(0.05)
        return flip(0.9 if is_blicket(blocks[0]) else 0.05) or activates_detector(blocks[1:])

    require(activates_detector(["A", "B"]))
    require(activates_detector(["B"]))
    return is_blicket("A")


PORT = Port(infer_blicket, "base_rate", 0.4)
