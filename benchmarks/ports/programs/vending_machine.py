"""Infer the goal of an agent who presses the unreliable button of a vending machine.

From *Probabilistic Models of Cognition*, "Social cognition".
"""

import numpyro
from gricean.inference import Choice, infer, require

from ..port import Port


def dispense_food(button, reliability):
    bagel_probability = reliability if button == "a" else 0.5
    return numpyro.sample("food", Choice(["bagel", "cookie"], [bagel_probability, 1 - bagel_probability]))


@infer
def choose_button(goal, reliability):
    button = numpyro.sample("button", Choice(["a", "b"]))
    require(dispense_food(button, reliability) == goal)
    return button


@infer
def infer_goal(reliability):
    goal = numpyro.sample("goal", Choice(["bagel", "cookie"]))
    numpyro.sample("pressed", choose_button(goal, reliability), obs="b")
    return goal


PORT = Port(infer_goal, "reliability", 0.9)
