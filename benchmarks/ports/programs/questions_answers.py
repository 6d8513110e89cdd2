"""An answerer infers the goal of a questioner, who asks about a shop's price or its closing time.

From Forest's "Questions and Answers", section "Sensitivity to question".
"""

import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from gricean.inference import Choice, infer, require

from ..port import Port

VALUES = {"price": [4, 5, 6], "time": [8, 9]}
TOPICS = list(VALUES)


def sample_world():
    return {topic: numpyro.sample(topic, Choice(values)) for topic, values in VALUES.items()}


@infer
def interpret_reply(reply):
    world = sample_world()
    require(world[reply[0]] == reply[1])
    return world


@infer
def choose_reply(question, world, is_pragmatic, alpha):
    goal = numpyro.sample("goal", infer_goal(question, alpha)) if is_pragmatic else question
    topic = numpyro.sample("topic", Choice(TOPICS))
    reply = (topic, numpyro.sample("value", Choice(VALUES[topic])))
    numpyro.sample("truthful", interpret_reply(reply), obs=world)
    accuracy = interpret_reply(reply).expectation(lambda other: other[goal] == world[goal])
    numpyro.factor("utility", alpha * jnp.log(accuracy))
    return reply


@infer
def predict_reply(question, alpha):
    return numpyro.sample("reply", choose_reply(question, sample_world(), False, alpha))


@infer
def infer_value(goal, question, reply, alpha):
    world = sample_world()
    numpyro.sample("reply", choose_reply(question, world, False, alpha), obs=reply)
    return world[goal]


@infer
def choose_question(goal, alpha):
    question = numpyro.sample("question", Choice(TOPICS))

    def compute_information_gain(reply):
        return dist.kl_divergence(infer_value(goal, question, reply, alpha), Choice(VALUES[goal]))

    numpyro.factor("utility", alpha * predict_reply(question, alpha).expectation(compute_information_gain))
    return question


@infer
def infer_goal(question, alpha):
    goal = numpyro.sample("goal", Choice(TOPICS))
    numpyro.sample("asked", choose_question(goal, alpha), obs=question)
    return goal


PORT = Port(
    choose_reply, "alpha", 1.0, {"question": "time", "world": {"price": 4, "time": 8}, "is_pragmatic": True}
)
