"""The day on which a naive hyperbolic discounter does a task, for eight discount rates and ten days.

From *Modeling Agents with Probabilistic Programs*, "Time inconsistency II".
"""

import numpyro
from gricean.inference import Choice, infer

from ..port import Port

DEADLINE = 10
REWARD, WAIT_COST, WORK_COST = 4.5, -0.1, -1


def list_actions(state):
    return ["relax"] if state["done"] else ["wait", "work"]


def is_terminal(state):
    return state["done"] or state["day"] == DEADLINE


def apply_action(state, action):
    return {"day": state["day"] + 1, "done": action == "work"}


def get_utility(state, action):
    if state["done"]:
        return REWARD + WAIT_COST * (state["day"] - 1)
    return WORK_COST if action == "work" else 0


@infer
def choose_action(state, delay, discount, alpha):
    action = numpyro.sample("action", Choice(list_actions(state)))
    numpyro.factor("utility", alpha * compute_expected_utility(state, action, delay, discount, alpha))
    return action


def compute_expected_utility(state, action, delay, discount, alpha):
    utility = get_utility(state, action) / (1 + discount * delay)
    if is_terminal(state):
        return utility
    return utility + predict_future_utility(state, action, delay, discount, alpha).mean


@infer
def predict_future_utility(state, action, delay, discount, alpha):
    next_state = apply_action(state, action)
    next_action = numpyro.sample("next action", choose_action(next_state, delay + 1, discount, alpha))
    return compute_expected_utility(next_state, next_action, delay + 1, discount, alpha)


@infer
def predict_final_state(alpha):
    discount = numpyro.sample("discount", Choice(range(8)))
    state = {"day": 0, "done": False}
    while not is_terminal(state):
        state = apply_action(
            state, numpyro.sample(f"day {state['day']}", choose_action(state, 0, discount, alpha))
        )
    return {"discount": discount, **state}


PORT = Port(predict_final_state, "alpha", 10.0)
