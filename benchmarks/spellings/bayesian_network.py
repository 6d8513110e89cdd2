"""A dynamic Bayesian network: the last position of a random walk on a ring, given a noisy sensor.

The size is the number of steps, and the ring has five times as many positions. The readings are simulated.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from gricean.inference import Choice, infer, require
from numpy.typing import ArrayLike
from numpyro import sample

from .family import Family

type Query = Callable[[], ArrayLike]

OFFSETS, MOVE_PROBS = np.array([-1, 0, 2]), np.array([0.2, 0.3, 0.5])


class Network(NamedTuple):
    positions: np.ndarray
    next_positions: np.ndarray
    transitions: np.ndarray
    sensor_probs: np.ndarray
    readings: list[int]


def build_network(step_count: int) -> Network:
    generator, positions = np.random.default_rng(0), np.arange(5 * step_count)
    next_positions = (positions[:, None] + OFFSETS) % len(positions)
    transitions = MOVE_PROBS @ np.eye(len(positions))[next_positions]
    sensor_probs, readings = (
        generator.uniform(0.1, 0.9, len(positions)),
        generator.integers(2, size=step_count),
    )
    return Network(positions, next_positions, transitions, sensor_probs, readings.tolist())


def compute_expected(step_count: int) -> np.ndarray:
    network = build_network(step_count)
    belief = np.ones(len(network.positions))
    for reading in network.readings:
        belief = (
            belief @ network.transitions * (network.sensor_probs if reading else 1 - network.sensor_probs)
        )
    return belief / belief.sum()


def build_with_lists(step_count: int) -> Query:
    network = build_network(step_count)
    sensor_probs = network.sensor_probs.tolist()

    @infer
    def belief(step):
        if step == 0:
            return sample("start", Choice(range(len(sensor_probs))))
        position = sample("previous", belief(step - 1))
        position = (position + sample("offset", Choice(OFFSETS.tolist(), MOVE_PROBS))) % len(sensor_probs)
        sample("reading", dist.Bernoulli(sensor_probs[position]), obs=network.readings[step - 1])
        return position

    return lambda: belief(step_count).prob(network.positions)


def build_with_transition_matrix(step_count: int) -> Query:
    network = build_network(step_count)
    transitions, sensor_probs = jnp.asarray(network.transitions), jnp.asarray(network.sensor_probs)

    @infer
    def belief():
        position = sample("start", Choice(network.positions))
        for step, reading in enumerate(network.readings):
            position = sample(f"position {step}", dist.Categorical(transitions[position]))
            sample(f"reading {step}", dist.Bernoulli(sensor_probs[position]), obs=reading)
        return position

    return lambda: belief().prob(network.positions)


def build_with_lookup(step_count: int) -> Query:
    network = build_network(step_count)
    next_positions, sensor_probs = jnp.asarray(network.next_positions), jnp.asarray(network.sensor_probs)

    @infer
    def belief():
        position = sample("start", Choice(network.positions))
        for step, reading in enumerate(network.readings):
            position = next_positions[position, sample(f"move {step}", dist.Categorical(MOVE_PROBS))]
            sample(f"reading {step}", dist.Bernoulli(sensor_probs[position]), obs=reading)
        return position

    return lambda: belief().prob(network.positions)


def build_with_arithmetic(step_count: int) -> Query:
    network = build_network(step_count)
    sensor_probs = jnp.asarray(network.sensor_probs)

    @infer
    def belief():
        position = sample("start", Choice(network.positions))
        for step, reading in enumerate(network.readings):
            position = (position + sample(f"offset {step}", Choice(OFFSETS, MOVE_PROBS))) % len(sensor_probs)
            require(sample(f"reading {step}", dist.Bernoulli(sensor_probs[position])) == reading)
        return position

    return lambda: belief().prob(network.positions)


def build_with_vector_site(step_count: int) -> Query:
    network = build_network(step_count)
    next_positions, sensor_probs = jnp.asarray(network.next_positions), jnp.asarray(network.sensor_probs)

    @infer
    def belief():
        position = sample("start", Choice(network.positions))
        moves = sample("moves", dist.Categorical(MOVE_PROBS).expand([step_count]))
        for step, reading in enumerate(network.readings):
            position = next_positions[position, moves[step]]
            sample(f"reading {step}", dist.Bernoulli(sensor_probs[position]), obs=reading)
        return position

    return lambda: belief().prob(network.positions)


FAMILY = Family(
    {
        "lists": build_with_lists,
        "transition matrix": build_with_transition_matrix,
        "lookup": build_with_lookup,
        "arithmetic": build_with_arithmetic,
        "vector site": build_with_vector_site,
    },
    sizes=(30, 90),
    count_states=lambda step_count: 5 * step_count**2,
    compute_expected=compute_expected,
)
