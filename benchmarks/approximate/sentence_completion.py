"""Predicting a sentence's length from its first words, under a recursive probabilistic grammar."""

from functools import cache

import numpy as np
from gricean.inference import Choice, require
from numpyro import sample

from .problem import Problem

GRAMMAR = {
    "S": {"NP VP": 0.9, "NP VP and S": 0.1},
    "NP": {"the N": 0.5, "the A N": 0.25, "the N PP": 0.15, "Kim": 0.1},
    "VP": {"V": 0.3, "V NP": 0.45, "V PP": 0.1, "V NP PP": 0.15},
    "PP": {"with NP": 0.6, "near NP": 0.4},
    "N": {"chef": 0.4, "soup": 0.3, "spoon": 0.3},
    "A": {"old": 0.5, "good": 0.5},
    "V": {"stirs": 0.5, "sees": 0.5},
}
PREFIX = ["the", "chef", "stirs", "the", "soup"]
LENGTHS = [5, 7, 8, 9]
RULES = {symbol: Choice([*rules], [*rules.values()]) for symbol, rules in GRAMMAR.items()}


def predict_length() -> int:
    """Expand the leftmost symbol first, so that a wrong word ends the execution at once."""
    symbols, length = ["S"], 0
    while symbols:
        symbol = symbols.pop(0)
        if symbol in RULES:
            symbols[:0] = sample(None, RULES[symbol]).split()
        else:
            require(length >= len(PREFIX) or symbol == PREFIX[length])
            length += 1
    require(length >= len(PREFIX))
    return length


def compute_reference() -> np.ndarray:
    """Sum over leftmost derivations, which are finitely many for a prefix or for a length."""

    @cache
    def compute_prob(symbols: tuple[str, ...], position: int, length: int | None) -> float:
        if length is None and position == len(PREFIX):
            return 1.0
        if not symbols or (length and position + len(symbols) > length):
            return float(not symbols and position == length)
        first, rest = symbols[0], symbols[1:]
        if first in GRAMMAR:
            rules = GRAMMAR[first].items()
            return sum(prob * compute_prob((*rule.split(), *rest), position, length) for rule, prob in rules)
        is_match = position >= len(PREFIX) or first == PREFIX[position]
        return compute_prob(rest, position + 1, length) if is_match else 0.0

    return np.array([compute_prob(("S",), 0, length) for length in LENGTHS]) / compute_prob(("S",), 0, None)


PROBLEM = Problem(
    predict_length,
    lambda result: [*map(result.prob, LENGTHS)],
    compute_reference,
    target_error=0.01,
    webppl_methods=["enumerate", "rejection", "MCMC"],
    inputs={"grammar": GRAMMAR, "prefix": PREFIX, "lengths": LENGTHS},
)
