"""The posterior over the binary states of a hidden Markov model, given three observations.

From *The Design and Implementation of Probabilistic Programming Languages*, "Early, incremental evidence".
"""

from gricean.inference import infer, require

from ..port import Port
from ._common import flip

OBSERVATIONS = [False, False, False]


@infer
def infer_states(persistence):
    states, observations = [True], []
    for _ in OBSERVATIONS:
        state = flip(persistence) if states[-1] else flip(1 - persistence)
        states.append(state)
        observations.append(flip(0.9) if state else flip(0.1))
    require(observations == OBSERVATIONS)
    return states


PORT = Port(infer_states, "persistence", 0.7)
