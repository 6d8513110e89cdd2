"""Keys by value, widened calls, NumPy rules and traced supports agree with sequential enumeration."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from gricean.inference import Choice, infer, require
from numpyro import factor, sample
from quick_jit import quick_jit

LOG_WEIGHTS = [-800.0, -900.0, 800.0]


def test_calls_with_underflowed_arguments_are_distinct():
    @infer
    def apply_weight(weight):
        factor("weight", jnp.log(weight))
        return True

    @infer
    def list_log_evidences():
        return tuple(apply_weight(jnp.exp(log_weight)).log_evidence for log_weight in LOG_WEIGHTS)

    assert list_log_evidences().values == [tuple(LOG_WEIGHTS)]


@pytest.mark.parametrize("offsets", [[0.0], np.array([0.0, 2.0])], ids=["one axis", "two axes"])
def test_deduplicated_arguments_keep_their_exponents(offsets):
    @infer
    def compute_log(weight, depth):
        if depth == 0:
            return jnp.log(weight)
        log_weight = jnp.array(LOG_WEIGHTS)[sample("index", Choice(np.arange(6))) % 3]
        return compute_log(jnp.exp(log_weight + sample("offset", Choice(offsets))), depth - 1).mean

    assert compute_log(1.0, 2).mean == pytest.approx(np.mean(LOG_WEIGHTS) + np.mean(offsets))


def test_categorical_keeps_an_underflowed_probability():
    @infer
    def choose_index():
        index = sample("index", Choice(np.arange(2)))
        factor("penalty", -800.0 * index)
        return index

    @infer
    def condition_on_rare_index():
        sample("observed", dist.Categorical(choose_index().probs), obs=1)
        require(sample("latent", dist.Categorical(choose_index().probs)) == 1)
        return True

    assert condition_on_rare_index().log_evidence == pytest.approx(-1600)


def test_scatter_applies_its_function():
    @infer
    def square_one_element():
        index = sample("index", Choice(np.arange(3)))
        return jnp.array([1.0, 2.0, 3.0]).at[index].apply(jnp.square).sum()

    assert square_one_element().values == [6, 8, 12]


@infer
def add_noise(state, label="number"):
    total = state + sample("noise", Choice(np.arange(2)))
    return total if label == "number" else 2 * total


def compute_lapse_probs(state):
    """Return the probabilities of 0 to 3 under `add_noise(state).with_lapse(0.2, options=[0, 1])`."""
    return np.array([0.4 * (value - state in (0, 1)) + 0.1 * (value < 2) for value in range(4)])


@pytest.mark.parametrize("states", [[0, 1, 2], np.arange(3)], ids=["list", "array"])
def test_listed_lapse_keeps_values_that_vary_with_a_caller(states):
    @infer
    def respond():
        return sample("response", add_noise(sample("state", Choice(states))).with_lapse(0.2, options=[0, 1]))

    expected = np.mean([*map(compute_lapse_probs, range(3))], 0)
    assert respond().prob(np.arange(4)).tolist() == pytest.approx(expected)


def test_listed_lapse_keeps_traced_values():
    def compute_probs(state, rate):
        return add_noise(state).with_lapse(rate, options=[0, 1]).prob(np.arange(4))

    assert quick_jit(compute_probs)(1, 0.2).tolist() == pytest.approx(compute_lapse_probs(1))
    assert quick_jit(jax.grad(lambda state, rate: compute_probs(state, rate)[2], 1))(1, 0.2) == pytest.approx(
        -0.5
    )


def test_listed_lapse_keeps_the_traced_values_of_each_row():
    def compute_probs(state):
        batch = add_noise.over({"label": ["number", "double", "number"]}, state=state)
        return batch.with_lapse(np.array([0.2, 0.2, 0.0]), options=[0, 1]).prob(np.arange(5)[:, None]).T

    expected = [[0.1, 0.5, 0.4, 0, 0], [0.1, 0.1, 0.4, 0, 0.4], [0, 0.5, 0.5, 0, 0]]
    assert np.asarray(quick_jit(compute_probs)(1)) == pytest.approx(np.array(expected))


@pytest.mark.parametrize("moves", [[0, 1], np.arange(2)], ids=["list", "array"])
def test_lapse_omits_states_that_only_a_widened_call_reaches(moves):
    next_states = jnp.array([[1, 2], [2, 1], [1, 2], [0, 3]])  # States 1 and 2 lead only to each other.

    @infer
    def walk(state, step_count):
        if step_count == 0:
            return state
        return sample("end", walk(next_states[state, sample("move", Choice(moves))], step_count - 1))

    assert walk(1, 9).with_lapse(0.5).prob(np.arange(4)).tolist() == pytest.approx([0, 0.5, 0.5, 0])
    batch = walk.over({"state": [1, 2]}, step_count=9)
    assert batch.with_lapse(0.5).prob(1).tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("step_count", [3, 9])
def test_lapse_omits_states_that_only_another_row_reaches(step_count):
    @infer
    def walk(state, step_count):
        if step_count == 0:
            return state
        next_state = state // 2 * 2 + (state + sample("move", Choice(np.arange(2)))) % 2
        return sample("end", walk(next_state, step_count - 1))

    batch = walk.over({"state": np.array([0, 1, 2, 3])}, step_count=step_count).with_lapse(0.5)
    assert batch.prob(0).tolist() == pytest.approx([0.5, 0.5, 0, 0])
