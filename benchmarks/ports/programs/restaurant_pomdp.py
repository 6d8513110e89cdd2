"""The first step of an agent who observes whether a restaurant is open only from an adjacent cell.

From *Modeling Agents with Probabilistic Programs*, chapter 3c, "Gridworld with observations".
"""

import numpyro
from gricean.inference import Choice, infer, require

from ..port import Port
from ._common import RESTAURANT_GRID, get_cell, list_moves, move

UTILITIES = {"D": 5, "S": 5, "V": 1, "N": 1, ".": -0.1}
START = {"location": (6, 3), "time_left": 11}
PRIOR_BELIEF = Choice([{**START, "closed": "S"}, {**START, "closed": "N"}], [0.8, 0.2])


def apply_action(state, action):
    destination = move(RESTAURANT_GRID, state["location"], action)
    is_closed = get_cell(RESTAURANT_GRID, destination) == state["closed"]
    return {
        **state,
        "location": state["location"] if is_closed else destination,
        "time_left": state["time_left"] - 1,
    }


def get_observation(state):
    location = state["location"]
    neighbors = [
        get_cell(RESTAURANT_GRID, move(RESTAURANT_GRID, location, x))
        for x in list_moves(RESTAURANT_GRID, location)
    ]
    return {"location": location, "closed": [cell for cell in neighbors if cell == state["closed"]]}


@infer
def update_belief(belief, action, observation):
    next_state = apply_action(numpyro.sample("state", belief), action)
    require(get_observation(next_state) == observation)
    return next_state


@infer
def choose_action(belief, alpha):
    action = numpyro.sample("action", Choice(list_moves(RESTAURANT_GRID, belief.values[0]["location"])))
    numpyro.factor("utility", alpha * predict_utility(belief, action, alpha).mean)
    return action


@infer
def predict_utility(belief, action, alpha):
    state = numpyro.sample("state", belief)
    cell = get_cell(RESTAURANT_GRID, state["location"])
    if cell != "." or state["time_left"] == 1:
        return UTILITIES[cell]
    next_belief = update_belief(belief, action, get_observation(apply_action(state, action)))
    next_action = numpyro.sample("next action", choose_action(next_belief, alpha))
    return UTILITIES[cell] + predict_utility(next_belief, next_action, alpha).mean


PORT = Port(choose_action, "alpha", 10.0, {"belief": PRIOR_BELIEF})
