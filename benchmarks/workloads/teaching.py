"""Teaching an interval by two examples, in plain lists: the learner's belief that each point is inside it.

After Shafto, Goodman and Griffiths (2014), "A rational account of pedagogical reasoning".
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from gricean.inference import Choice, infer, require

from ..minimal_enumerator import create_minimal_builder
from ..workload import GRICEAN, JAX, MEMO, MINIMAL, Case, Query, Workload
from ._peers import compile_memo_models, exponentiate_utility, normalize

EXAMPLES = (2, 4)


def list_intervals(point_count: int) -> list[tuple[int, int]]:
    return [(low, high) for low in range(point_count) for high in range(low, point_count)]


def is_inside(point, interval):
    return (interval[0] <= point) & (point <= interval[1])


@infer
def literal_learner(examples, point_count):
    interval = numpyro.sample("interval", Choice(list_intervals(point_count)))
    require(all(is_inside(point, interval) for point in examples))
    return interval


@infer
def teacher(interval, point_count, alpha):
    examples = tuple(numpyro.sample(name, Choice(range(point_count))) for name in ("first", "second"))
    numpyro.factor("helpful", alpha * literal_learner(examples, point_count).log_prob(interval))
    return examples


@infer
def learner(examples, point_count, alpha):
    interval = numpyro.sample("interval", Choice(list_intervals(point_count)))
    numpyro.sample("shown", teacher(interval, point_count, alpha), obs=examples)
    return interval


def build_gricean(point_count: int) -> Query:
    return lambda alpha: learner(EXAMPLES, point_count, alpha).expectation(
        lambda x: is_inside(np.arange(point_count), x)
    )


def compute_tables(point_count: int) -> tuple[np.ndarray, np.ndarray]:
    """For the peers: whether each interval has each point, and log L₀, shaped (interval, first, second)."""
    contains = np.array(
        [is_inside(np.arange(point_count), interval) for interval in list_intervals(point_count)]
    )
    contains_both = contains[:, :, None] & contains[:, None, :]
    return 1.0 * contains, np.where(contains_both, -np.log(contains_both.sum(0)), -np.inf)


MEMO_MODEL = """
@memo
def learner[x: X](alpha):
    pupil: knows(x)
    pupil: thinks[
        teacher: given(i in I, wpp=1),
        teacher: chooses(a in X, b in X, wpp=teacher_weight(i, a, b, alpha)),
    ]
    pupil: observes_that[is_observed(teacher.a, teacher.b)]
    return pupil[E[member(teacher.i, x)]]
"""


def build_memo(point_count: int) -> Query:
    """The literal learner is precomputed."""
    contains, literal = map(jnp.asarray, compute_tables(point_count))
    return compile_memo_models(
        MEMO_MODEL,
        I=jnp.arange(len(contains)),
        X=jnp.arange(point_count),
        teacher_weight=jax.jit(lambda i, a, b, alpha: exponentiate_utility(literal[i, a, b], alpha)),
        is_observed=jax.jit(lambda a, b: (a == EXAMPLES[0]) & (b == EXAMPLES[1])),
        member=jax.jit(lambda i, x: contains[i, x]),
    )["learner"]


def build_jax(point_count: int) -> Query:
    contains, literal = compute_tables(point_count)
    return jax.jit(
        lambda alpha: (
            normalize(normalize(exponentiate_utility(literal, alpha), (1, 2))[:, *EXAMPLES]) @ contains
        )
    )


WORKLOAD = Workload(
    cases=[
        Case("6 points", {"point_count": 6}, small=True, webppl=True),
        Case("20 points", {"point_count": 20}, webppl=True),
    ],
    builders={
        GRICEAN: build_gricean,
        MINIMAL: create_minimal_builder(__name__),
        MEMO: build_memo,
        JAX: build_jax,
    },
    alpha=2.0,
    webppl_file="teaching.wppl",
    build_webppl_inputs=lambda point_count: {
        "count": point_count,
        "intervals": list_intervals(point_count),
        "examples": EXAMPLES,
    },
)
