"""Inferring an arithmetic expression f from f(1) = 4, and predicting f(2).

After the example of function induction in Goodman and Tenenbaum's *Probabilistic Models of Cognition*.
"""

import numpy as np
from gricean.inference import Choice, require
from numpyro import sample

from .problem import Problem

OPERATOR_PROB = 0.4
OUTPUTS = range(4, 9)
RULES = Choice(["+", "*", "x", 1, 2, 3, 4], [OPERATOR_PROB / 2] * 2 + [0.3] + [(0.7 - OPERATOR_PROB) / 4] * 4)


def sample_outputs() -> tuple[int, int]:
    """Return the values of a random expression at x = 1 and x = 2."""
    rule = sample(None, RULES)
    if rule == "+" or rule == "*":
        (first, second), (third, fourth) = sample_outputs(), sample_outputs()
        return (first + third, second + fourth) if rule == "+" else (first * third, second * fourth)
    return (1, 2) if rule == "x" else (rule, rule)


def predict_output() -> int:
    first, second = sample_outputs()
    require(first == 4)
    return second


def compute_reference() -> np.ndarray:
    """Iterate the grammar on pairs of outputs. No operation decreases a value, so 9 means over 8."""
    leaves, values = np.zeros((10, 10)), np.arange(10)
    leaves[1, 2], leaves[values[1:5], values[1:5]] = 0.3, (0.7 - OPERATOR_PROB) / 4
    probs = leaves
    for _ in range(200):
        pairs, probs = np.multiply.outer(probs, probs) * OPERATOR_PROB / 2, leaves.copy()
        for operation in (np.add, np.multiply):
            table = np.minimum(operation.outer(values, values), 9)
            np.add.at(probs, (table[:, None, :, None], table[None, :, None, :]), pairs)
    return probs[4, OUTPUTS] / probs[4].sum()


PROBLEM = Problem(
    predict_output,
    lambda result: [*map(result.prob, OUTPUTS)],
    compute_reference,
    target_error=0.003,
    webppl_methods=["enumerate", "rejection", "MCMC"],
    inputs={"rules": RULES.values, "probs": RULES.probs, "outputs": [*OUTPUTS]},
)
