"""The first step of a hiker who may slip sideways, on a 5 × 5 grid with a horizon of 12 steps.

From *Modeling Agents with Probabilistic Programs*, "MDPs and Gridworld in WebPPL".
"""

import numpyro
from gricean.inference import Choice, infer

from ..port import Port
from ._common import flip, get_cell, list_moves, move

# The terminal cells are the east peak (E), the west peak (W) and a steep hill (H).
GRID = [".....", ".#...", ".#W#E", ".....", "HHHHH"]
UTILITIES = {"E": 10, "W": 1, "H": -10, ".": -0.1}
SIDEWAYS = {
    "left": ["up", "down"],
    "right": ["up", "down"],
    "up": ["left", "right"],
    "down": ["left", "right"],
}


def sample_transition(state, action):
    direction = numpyro.sample("slip", Choice(SIDEWAYS[action])) if flip(0.1) else action
    return {"location": move(GRID, state["location"], direction), "time_left": state["time_left"] - 1}


@infer
def choose_action(state, alpha):
    action = numpyro.sample("action", Choice(list_moves(GRID, state["location"])))
    numpyro.factor("utility", alpha * compute_expected_utility(state, action, alpha))
    return action


def compute_expected_utility(state, action, alpha):
    cell = get_cell(GRID, state["location"])
    if cell != "." or state["time_left"] == 1:
        return UTILITIES[cell]
    return UTILITIES[cell] + predict_future_utility(state, action, alpha).mean


@infer
def predict_future_utility(state, action, alpha):
    next_state = sample_transition(state, action)
    next_action = numpyro.sample("next action", choose_action(next_state, alpha))
    return compute_expected_utility(next_state, next_action, alpha)


PORT = Port(choose_action, "alpha", 1.0, {"state": {"location": (3, 0), "time_left": 12}})
