"""Every formulation's cost scales with the number of distinct states. Expected values come from NumPy."""

import sys
from collections import Counter
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, ModelError, infer, require
from gricean.inference.compiler import driver
from gricean.inference.enumeration import enumerator
from gricean.inference.ir.node import Node
from numpyro import factor, sample
from quick_jit import quick_jit

sys.path.insert(0, str(Path(__file__).parents[2]))  # The benchmarks are not installed.

from benchmarks.spellings import FAMILIES


@pytest.fixture
def counts(monkeypatch):
    """The numbers of executions, and of array elements that NumPy or XLA has computed."""
    counter = Counter()

    def count_calls(owner, name, key, measure_cost):
        function = getattr(owner, name)

        def call_function(argument):
            counter[key] += measure_cost(argument)
            return function(argument)

        monkeypatch.setattr(owner, name, call_function)

    def count_elements(nodes):
        return sum(node.work_size for node in nodes if not node.op.is_data_movement)

    count_calls(enumerator, "run_execution", "executions", lambda _: 1)
    count_calls(Node, "constant_fold", "elements", lambda node: count_elements([node]))
    count_calls(driver, "_compile_nodes", "elements", lambda x: count_elements(driver.find_pending_nodes(x)))
    return counter


SIZES = {"planner": (4, 6), "reference-game": (6, 12), "bayesian-network": (4, 8), "mazes": (4, 6)}


@pytest.mark.parametrize(
    ("family_name", "spelling"),
    [(name, spelling) for name in FAMILIES for spelling in FAMILIES[name].spellings if spelling != "memo"],
)
def test_executions_grow_no_faster_than_states(family_name, spelling, counts):
    family, executions_per_state = FAMILIES[family_name], []
    for size in SIZES[family_name]:
        counts.clear()
        assert np.asarray(family.spellings[spelling](size)()) == pytest.approx(family.compute_expected(size))
        executions_per_state.append(counts["executions"] / family.count_states(size))
    assert executions_per_state[1] < 1.2 * executions_per_state[0] < 5


@pytest.mark.parametrize(
    ("family_name", "spelling", "size", "max_elements_per_state"),
    [
        ("mazes", "sampled transition", 17, 200),
        ("mazes", "greedy agent", 9, 400),
        ("planner", "transition matrix", 17, 150),
        ("planner", "require", 17, 600),
        ("bayesian-network", "transition matrix", 60, 150),
    ],
)
def test_transitions_do_not_pair_all_states(family_name, spelling, size, max_elements_per_state, counts):
    family = FAMILIES[family_name]
    assert np.asarray(family.spellings[spelling](size)()) == pytest.approx(family.compute_expected(size))
    assert counts["executions"] <= 30 * size
    assert counts["elements"] < max_elements_per_state * family.count_states(size)


def make_sparse_weights(seed, state_count):
    """Return a matrix whose rows have from 1 to 3 nonzero weights."""
    generator, weights = np.random.default_rng(seed), np.zeros((state_count, state_count))
    for row in weights:
        row[generator.integers(state_count, size=generator.integers(1, 4))] = generator.random() + 0.1
    return weights


@pytest.mark.parametrize("uses_state", [False, True])
def test_sparse_transitions_give_means_and_gradients(uses_state, tuning):
    weights, states = make_sparse_weights(0, 70), np.arange(70)
    table, probs = jnp.asarray(weights), weights / weights.sum(1, keepdims=True)

    @infer
    def value(state, steps, discount):
        successor = sample("successor", Choice(states, table[state]))
        reward = jnp.sin(successor + state if uses_state else successor)
        return reward + (discount * value(successor, steps - 1, discount).mean if steps else 0.0)

    def compute_expected(discount):
        rewards, values = np.sin(states + uses_state * states[:, None]), np.zeros(70)
        for _ in range(3):
            values = (probs * (rewards + discount * values)).sum(1)
        return values[5]

    assert value(5, 2, 0.9).mean == pytest.approx(compute_expected(0.9), abs=1e-12)
    gradient = quick_jit(jax.grad(lambda discount: value(5, 2, discount).mean))(0.9)
    assert gradient == pytest.approx((compute_expected(0.9001) - compute_expected(0.8999)) / 2e-4)


def test_sparse_result_keeps_its_order_evidence_and_lapse_options():
    weights, states = make_sparse_weights(1, 70), np.arange(70)
    table = jnp.asarray(weights)

    @infer
    def move(state, shift):
        successor = sample("successor", Choice(states))
        factor("weight", jnp.log(table[state, successor]))
        return successor + shift * state

    def query_move(query, shift):
        return infer(lambda: query(move(sample("state", Choice(states[:9])), shift)))()

    probs = weights[:9] / weights[:9].sum(1, keepdims=True)
    assert query_move(lambda result: result.probs, 0).mean == pytest.approx(probs.mean(0))
    evidence = query_move(lambda result: jnp.exp(result.log_evidence), 100).mean
    assert evidence == pytest.approx(weights[:9].mean())
    shifted, values = query_move(lambda result: sample("value", result), 100), states + 100 * states[:9, None]
    assert shifted.prob(values) == pytest.approx(probs / 9)
    assert shifted.with_lapse(0.5).prob(values) == pytest.approx(probs / 18 + 0.5 / values.size)


def test_sparse_result_merges_values_that_vary_with_a_caller():
    weights, states = make_sparse_weights(2, 70), np.arange(70)
    table, probs = jnp.asarray(weights), weights / weights.sum(1, keepdims=True)
    is_rising = infer(lambda state: sample("successor", Choice(states, table[state])) > state)
    sorted_probs = infer(lambda: jnp.sort(is_rising(sample("state", Choice(states))).probs))().mean
    rising_probs = np.triu(probs, 1).sum(1)
    assert sorted_probs == pytest.approx(np.sort([rising_probs, 1 - rising_probs], 0).mean(1))


def test_invalid_weight_in_a_sparse_row_is_an_error():
    table = jnp.asarray(np.eye(70)).at[3, 9].set(np.nan)
    move = infer(lambda state: state + sample("successor", Choice(np.arange(70), table[state])))
    with pytest.raises(ModelError, match="NaN"):
        infer(lambda: move(sample("state", Choice(np.arange(70)))).mean)()


@pytest.mark.parametrize("uses_table", [False, True])
def test_loop_over_moves_memoizes_calls_across_move_sequences(uses_table, counts):
    """In the table, the value 99 is unreachable and raises an error."""
    rewards, cells = np.random.default_rng(0).random(12), np.arange(12)
    next_cells = (cells[:, None] * [1, 5] + [1, 2]) % 12
    table = jnp.asarray(np.vstack([next_cells, [99, 99]]))

    @infer
    def value(cell, steps):
        factor("check", 0 * jnp.asarray(rewards)[cell])
        if steps == 0:
            return jnp.asarray(rewards)[cell]
        successors = (
            [table[cell, 0], table[cell, 1]] if uses_table else [(cell + 1) % 12, (5 * cell + 2) % 12]
        )
        return sum(value(successor, steps - 1).mean for successor in successors) / 2

    expected = rewards
    for _ in range(16):
        expected = expected[next_cells].mean(1)
    assert value.over({"cell": cells[:3]}, steps=16).mean == pytest.approx(expected[:3], abs=1e-12)
    assert counts["executions"] < 16 * 12


def test_invalid_argument_that_an_outer_caller_rejects_is_no_error():
    log_weights = jnp.array([0.0, 0.0, 0.0, 0.0, np.nan, np.nan])

    @infer
    def value(cell, steps):
        if steps == 0:
            factor("weight", log_weights[cell])
            return cell
        return value(cell + 1, steps - 1).mean + value(cell + 2, steps - 1).mean

    @infer
    def total():
        cell = sample("cell", Choice(np.arange(4)))
        require(cell < 2)
        return value(cell, 1).mean

    assert total().prob(np.array([3, 5])) == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize(
    ("is_selected", "probability", "max_executions"),
    [
        (lambda coins: (coins == 1)[0], 0.3, 3),
        (lambda coins: coins[:3].any(), 1 - 0.7**3, 9),
        (lambda coins: [False, True][(1 - coins)[5]], 0.7, 3),
        (lambda coins: coins.sum() >= 0, 1, 1),
    ],
)
def test_condition_enumerates_only_the_sites_that_affect_it(is_selected, probability, max_executions, counts):
    @infer
    def label():
        return "yes" if is_selected(sample("coins", dist.Bernoulli(0.3).expand([12]))) else "no"

    assert label().prob("yes") == pytest.approx(probability, abs=1e-12)
    assert counts["executions"] <= max_executions


def test_condition_that_varies_only_for_some_values_of_another_site():
    @infer
    def label():
        first, second = sample("first", Choice([0, 1, 2])), sample("second", Choice(np.arange(3)))
        require(first + second > 0)
        return f"{first} high" if first * second > 1 else "low"

    assert label().prob(np.array(["low", "1 high", "2 high"])) == pytest.approx([5 / 8, 1 / 8, 2 / 8])
