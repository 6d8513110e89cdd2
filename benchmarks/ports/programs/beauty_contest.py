"""Guess two thirds of the average guess, from 0 to 100, at level 5 of recursive reasoning.

From memo's demo "Guess 2/3 of average", after Nagel (1995).
"""

import numpyro
from gricean.inference import Choice, infer

from ..port import Port


@infer
def choose_guess(level, beta):
    average = choose_guess(level - 1, beta).mean if level > 0 else 50
    guess = numpyro.sample("guess", Choice(range(101)))
    numpyro.factor("closeness", -beta * abs(guess - 2 / 3 * average))
    return guess


PORT = Port(choose_guess, "beta", 0.2, {"level": 5})
