"""The first step of a sophisticated hyperbolic discounter, whose short route passes a tempting donut shop.

From *Modeling Agents with Probabilistic Programs*, "Time inconsistency II".
"""

import numpyro
from gricean.inference import Choice, infer

from ..port import Port
from ._common import RESTAURANT_GRID, get_cell, list_moves, move

# Each restaurant has an immediate and a delayed utility.
UTILITIES = {"D": [10, -10], "S": [10, -10], "V": [-10, 20], "N": [0, 0]}
TIME_COST = -0.01


@infer
def choose_action(state, alpha):
    action = numpyro.sample("action", Choice(list_moves(RESTAURANT_GRID, state["location"])))
    numpyro.factor("utility", alpha * compute_expected_utility(state, action, 0, alpha))
    return action


def compute_expected_utility(state, action, delay, alpha):
    cell = get_cell(RESTAURANT_GRID, state["location"])
    if cell in UTILITIES:
        return UTILITIES[cell][0] / (1 + delay) + UTILITIES[cell][1] / (2 + delay)
    if state["time_left"] == 1:
        return TIME_COST / (1 + delay)
    return TIME_COST / (1 + delay) + predict_future_utility(state, action, delay, alpha).mean


@infer
def predict_future_utility(state, action, delay, alpha):
    next_state = {
        "location": move(RESTAURANT_GRID, state["location"], action),
        "time_left": state["time_left"] - 1,
    }
    next_action = numpyro.sample("next action", choose_action(next_state, alpha))
    return compute_expected_utility(next_state, next_action, delay + 1, alpha)


PORT = Port(choose_action, "alpha", 10.0, {"state": {"location": (6, 3), "time_left": 11}})
