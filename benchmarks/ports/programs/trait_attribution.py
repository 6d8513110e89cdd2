"""Attribute a failed exam to the student or to the exam, given three students' results on five exams.

From *Probabilistic Models of Cognition*, "Conditional dependence".
"""

import functools

from gricean.inference import infer, require

from ..port import Port
from ._common import flip

RESULTS = {
    "Bill": [False, False, True, True, True],
    "Mary": [True, True, True, True, True],
    "Tim": [True, True, True, True, True],
}


@infer
def attribute_failure(fair_probability):
    @functools.cache
    def is_fair(exam):
        return flip(fair_probability)

    @functools.cache
    def does_homework(student):
        return flip(0.8)

    def passes_exam(student, exam):
        if is_fair(exam):
            return flip(0.9 if does_homework(student) else 0.4)
        return flip(0.6 if does_homework(student) else 0.2)

    for student, results in RESULTS.items():
        for exam, has_passed in enumerate(results):
            require(passes_exam(student, exam) == has_passed)
    return {"homework": does_homework("Bill"), "fair": is_fair(0)}


PORT = Port(attribute_failure, "fair_probability", 0.8)
