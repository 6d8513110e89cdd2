"""Choose one of eleven yes-no questions about the sum of two dice, by its expected information gain.

From memo's demo "Expected information gain", with a softmax choice of the question.
"""

import numpyro
from gricean.inference import Choice, infer, require

from ..port import Port

QUESTIONS = {
    "seven": lambda total: total == 7,
    "twelve": lambda total: total == 12,
    "above 10": lambda total: total > 10,
    "above 8": lambda total: total > 8,
    "above 6": lambda total: total > 6,
    "above 5": lambda total: total > 5,
    "multiple of 2": lambda total: total % 2 == 0,
    "multiple of 3": lambda total: total % 3 == 0,
    "multiple of 4": lambda total: total % 4 == 0,
    "multiple of 5": lambda total: total % 5 == 0,
    "prime": lambda total: total in [2, 3, 5, 7, 11],
}


@infer
def roll_dice():
    return [numpyro.sample(color, Choice([1, 2, 3, 4, 5, 6])) for color in ["red", "blue"]]


@infer
def infer_dice(question, reply):
    dice = numpyro.sample("dice", roll_dice())
    require(QUESTIONS[question](sum(dice)) == reply)
    return dice


@infer
def predict_gain(question):
    reply = QUESTIONS[question](sum(numpyro.sample("dice", roll_dice())))
    return roll_dice().entropy() - infer_dice(question, reply).entropy()


@infer
def choose_question(alpha):
    question = numpyro.sample("question", Choice(list(QUESTIONS)))
    numpyro.factor("gain", alpha * predict_gain(question).mean)
    return question


PORT = Port(choose_question, "alpha", 5.0)
