"""A variant of Cheryl's birthday puzzle, over 90 dates. One player knows the month and the other the day.

From memo's demo "Cheryl's birthday". Here the observer hears each statement correctly with probability
`reliability`, so that the answer is not a point mass.
"""

import numpyro
import numpyro.distributions as dist
from gricean.inference import Choice, infer, require

from ..port import Port

MONTH_LENGTHS = {"February": 29, "March": 31, "April": 30}
DATES = [(month, day) for month, length in MONTH_LENGTHS.items() for day in range(1, length + 1)]
MONTH, DAY = 0, 1
# The first statement is "I know that the other player does not know". The others are "Now I know".
SPEAKERS = [MONTH, DAY, MONTH]


@infer
def infer_belief(field, value, statement_count):
    date = numpyro.sample("date", Choice(DATES))
    require(date[field] == value)
    require(all(is_true(index, date) for index in range(statement_count)))
    return date


def knows_date(field, date, statement_count):
    return len(infer_belief(field, date[field], statement_count).values) == 1


def is_true(statement_index, date):
    if statement_index == 0:
        return not any(knows_date(DAY, other, 0) for other in infer_belief(MONTH, date[MONTH], 0).values)
    return knows_date(SPEAKERS[statement_index], date, statement_index)


@infer
def infer_birthday(reliability):
    date = numpyro.sample("date", Choice(DATES))
    is_consistent = True
    for index in range(len(SPEAKERS)):
        is_consistent = is_consistent and is_true(index, date)
        numpyro.sample(
            f"heard {index}", dist.Bernoulli(reliability if is_consistent else 1 - reliability), obs=1
        )
    return date


PORT = Port(infer_birthday, "reliability", 0.9)
