"""Infer which restaurant an agent prefers from the first step of its walk, with a horizon of 11 steps.

From *Modeling Agents with Probabilistic Programs*, "Reasoning about agents".
"""

import numpyro
from gricean.inference import Choice, infer

from ..port import Port
from ._common import RESTAURANT_GRID, get_cell, list_moves, move

BASE_UTILITIES = {"D": 1, "S": 1, "V": 1, "N": 1, ".": -0.04}
UTILITY_TABLES = {
    "donut": {**BASE_UTILITIES, "D": 2, "S": 2},
    "vegetarian": {**BASE_UTILITIES, "V": 2},
    "noodle": {**BASE_UTILITIES, "N": 2},
}


@infer
def choose_action(state, utilities, alpha):
    action = numpyro.sample("action", Choice(list_moves(RESTAURANT_GRID, state["location"])))
    numpyro.factor("utility", alpha * compute_expected_utility(state, action, utilities, alpha))
    return action


def compute_expected_utility(state, action, utilities, alpha):
    cell = get_cell(RESTAURANT_GRID, state["location"])
    if cell != "." or state["time_left"] == 1:
        return utilities[cell]
    return utilities[cell] + predict_future_utility(state, action, utilities, alpha).mean


@infer
def predict_future_utility(state, action, utilities, alpha):
    next_state = {
        "location": move(RESTAURANT_GRID, state["location"], action),
        "time_left": state["time_left"] - 1,
    }
    next_action = numpyro.sample("next action", choose_action(next_state, utilities, alpha))
    return compute_expected_utility(next_state, next_action, utilities, alpha)


@infer
def infer_favorite(alpha):
    favorite = numpyro.sample("favorite", Choice(list(UTILITY_TABLES)))
    start = {"location": (6, 3), "time_left": 11}
    numpyro.sample("step", choose_action(start, UTILITY_TABLES[favorite], alpha), obs="left")
    return favorite


PORT = Port(infer_favorite, "alpha", 10.0)
