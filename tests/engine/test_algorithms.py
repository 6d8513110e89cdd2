"""Algorithms and observers plug into the kernel through its protocols."""

import math

import numpy as np
import pytest
from gricean.inference import Choice, LimitError, Model, ModelError, infer, require
from gricean.inference.enumeration.enumerator import Enumerator, ExecutionPolicy
from gricean.inference.enumeration.observers import Observer, ObserverGroup
from gricean.inference.enumeration.results import Rejected, Returned
from numpyro import factor, sample
from numpyro.distributions import Poisson


class LastOption:
    """Runs the single execution that selects the last option of every site."""

    def infer_measure(self, call, context):
        policy = ExecutionPolicy(select_option=lambda point, execution: len(point.options) - 1)
        return context.aggregate_executions([Enumerator(call, context, policy).sample_execution()])


class RecordedEnumeration(Observer):
    def __init__(self, record_event):
        self.record_event = record_event

    def infer_measure(self, call, context):
        return Enumerator(call, context, ExecutionPolicy(observers=ObserverGroup([self]))).compute_measure()

    def on_site(self, site, value, execution):
        self.record_event(site.name)

    def on_fallback(self, points, request, call):
        self.record_event(f"fallback at {points[0].name}")

    def on_execution_end(self, result, enumerator):
        self.record_event(type(result))


def roll_die(sides):
    face = sample("face", Choice(range(1, sides + 1)))
    factor("bonus", math.log(face))
    return face


def test_an_algorithm_determines_the_result():
    result = Model(roll_die, algorithm=LastOption())(4)
    assert result.values == [4] and result.log_evidence == pytest.approx(0)


def test_each_model_keeps_its_own_algorithm_and_cache_entries():
    exact, last = infer(roll_die), Model(roll_die, algorithm=LastOption())
    total = infer(lambda: sample("first", exact(2)) + sample("second", last(2)))()
    assert dict(zip(total.values, total.probs.tolist(), strict=True)) == pytest.approx({3: 1 / 3, 4: 2 / 3})
    outer = Model(lambda: float(exact(2).mean), algorithm=LastOption())
    assert outer().values == [pytest.approx(5 / 3)]


def test_a_sampled_execution_keeps_its_array_sites_vectorized():
    def add_dice():
        return sample("offset", Choice([0, 10])) + sample("face", Choice(np.arange(3), [1, 1, 2]))

    result = Model(add_dice, algorithm=LastOption())()
    assert result.values == [10, 11, 12] and result.probs.tolist() == pytest.approx([0.25, 0.25, 0.5])


def test_observer_receives_sites_fallbacks_and_results(capsys):
    def choose_odd():
        number = sample("number", Choice(np.arange(2)))
        require([False, True][number])
        return number

    assert Model(choose_odd, algorithm=RecordedEnumeration(print))().values == [1]
    expected = ["number", "fallback at number", "number", Rejected, "number", Returned]
    assert capsys.readouterr().out.splitlines() == [str(event) for event in expected]


def test_enumeration_without_depth_bound_raises_on_unbounded_recursion():
    def count_failures(count=0):
        return count if sample(f"stop {count}", Choice([False, True])) else count_failures(count + 1)

    with pytest.raises(LimitError, match=r"count_failures\(\) are unbounded"):
        Model(count_failures, algorithm=RecordedEnumeration(id))()


def test_an_error_in_a_termination_probe_changes_no_enumeration_mode():
    def count_heads():
        first = sample("first", Choice([0, 1]))
        # The probe of an execution with 32 sites takes scalars, which have no `aval`.
        require(sample("face", Choice(np.arange(3))).aval.ndim == 0)
        for index in range(26):
            sample(f"constant {index}", Choice([0]))
        return first + sum(sample(f"coin {index}", Choice([0, 1])) for index in range(5))

    assert infer(count_heads)().prob(3) == pytest.approx(20 / 64)


def test_truncated_count_needs_explicit_lapse_options():
    @infer
    def count_items():
        return min(len(range(sample("count", Poisson(0.1)))), 1)

    with pytest.raises(ModelError, match="options="):
        count_items().with_lapse(0.1)
    assert count_items().with_lapse(0.1, options=[0, 1]).prob(0) == pytest.approx(0.9 * np.exp(-0.1) + 0.05)


def test_an_algorithm_keeps_its_state_between_executions():
    events = []
    Model(roll_die, algorithm=RecordedEnumeration(events.append))(2)
    assert events == ["face", Returned, "face", Returned]
