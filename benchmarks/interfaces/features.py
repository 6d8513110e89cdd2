"""A small model for each feature, with the same quantity in hand-written JAX."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from gricean.inference import Choice, Domain, Model, find_fixed_point, infer, require, tabulate
from jax.scipy.stats import binom, norm
from jax.typing import ArrayLike


class Example(NamedTuple):
    agent: Model
    """Maps a stimulus and `alpha` to a distribution over False and True."""
    stimuli: Sequence[object]
    compute_jax_prob: Callable[[ArrayLike], jax.Array]
    """Maps `alpha` to the probability of True for the first stimulus."""
    tolerance: float = 1e-7


def build_domain_example(size: int) -> Example:
    """A speaker describes a pair of numbers by a divisor of its sum or of its product."""
    worlds = Domain([(index // 7 + 1, index % 7 + 1) for index in range(size)])
    messages = Domain([(kind, divisor) for kind in ("sum", "product") for divisor in range(1, 9)])

    def is_true(message: tuple[str, int], world: tuple[int, int]) -> bool:
        return (sum(world) if message[0] == "sum" else world[0] * world[1]) % message[1] == 0

    meaning, is_ascending = tabulate(is_true), tabulate(lambda world: world[0] < world[1])

    @infer
    def literal_listener(message):
        world = numpyro.sample("world", Choice(worlds))
        require(meaning(message, world))
        return world

    @infer
    def speaker(world, alpha):
        message = numpyro.sample("message", Choice(messages))
        numpyro.factor("informative", alpha * literal_listener(message).log_prob(world))
        return message

    @infer
    def agent(stimulus, alpha):
        world = numpyro.sample("world", Choice(worlds))
        numpyro.sample("heard", speaker(world, alpha), obs=stimulus)
        return is_ascending(world)

    truth = np.array([[is_true(message, world) for world in worlds] for message in messages])

    def compute_jax_prob(alpha: ArrayLike) -> jax.Array:
        weights = truth * truth.sum(1, keepdims=True) ** -jnp.asarray(alpha)
        likelihood = (weights / weights.sum(0))[1]
        return likelihood @ np.array([first < second for first, second in worlds]) / likelihood.sum()

    return Example(agent, messages[1:7], compute_jax_prob)


def build_unnamed_example(size: int) -> Example:
    """A listener hears a noisy count of `size` votes, and judges whether they are a majority."""

    @infer
    def agent(stimulus, alpha):
        count = sum(numpyro.sample(None, dist.Bernoulli(logits=alpha - 1)) for _ in range(size))
        numpyro.sample(None, dist.Normal(count, 2), obs=stimulus)
        return count > size / 2

    def compute_jax_prob(alpha: ArrayLike) -> jax.Array:
        counts = np.arange(size + 1)
        weights = binom.pmf(counts, size, jax.nn.sigmoid(alpha - 1)) * norm.pdf(size / 2, counts, 2)
        return weights @ (counts > size / 2) / weights.sum()

    return Example(agent, (size / 2 + np.arange(6)).tolist(), compute_jax_prob)


def build_type_test_example(size: int) -> Example:
    """A judge divides a budget among a number of guests, which may be 0."""

    @infer
    def agent(stimulus, alpha):
        guest_count = numpyro.sample("guests", Choice(np.arange(size)))
        try:
            share = 1 / guest_count
        except ZeroDivisionError:
            share = 0
        numpyro.factor("utility", alpha * stimulus * share)
        return guest_count < 3

    def compute_jax_prob(alpha: ArrayLike) -> jax.Array:
        return jax.nn.softmax(alpha * np.append(0, 1 / np.arange(1, size)))[:3].sum()

    return Example(agent, [1, 2, 3, 4, 5, 6], compute_jax_prob)


def build_selection_example(size: int) -> Example:
    """A listener selects one row of a batch of speakers, and takes the marginal of a function."""
    grid = np.linspace(0, 1, size)
    distances = abs(grid[:, None] - grid)

    @infer
    def agent(stimulus, alpha):
        speakers = Choice(np.arange(size), logits=-alpha * distances)
        state = numpyro.sample("state", Choice(np.arange(size)))
        numpyro.sample("heard", speakers[state].marginal(lambda word: 6 * word // size), obs=stimulus)
        return state < size // 2

    def compute_jax_prob(alpha: ArrayLike) -> jax.Array:
        likelihood = jax.nn.softmax(-alpha * distances) @ (6 * np.arange(size) // size == 0)
        return likelihood[: size // 2].sum() / likelihood.sum()

    return Example(agent, list(range(6)), compute_jax_prob)


def build_fixed_point_example(size: int) -> Example:
    """A quantal response equilibrium (McKelvey and Palfrey, 1995) of a random symmetric game."""
    actions, payoffs = np.arange(size), jnp.asarray(np.random.default_rng(0).uniform(0, 1, (size, size)))

    @infer
    def player(opponent, alpha):
        action = numpyro.sample("action", Choice(actions))
        numpyro.factor("utility", alpha * opponent.expectation(lambda other: payoffs[action, other]))
        return action

    @infer
    def agent(stimulus, alpha):
        equilibrium = find_fixed_point(lambda opponent: player(opponent, alpha * stimulus), Choice(actions))
        return numpyro.sample("action", equilibrium) < size // 2

    def compute_jax_prob(alpha: ArrayLike) -> jax.Array:
        def respond(_: int, probs: jax.Array) -> jax.Array:
            return jax.nn.softmax(alpha * payoffs @ probs)

        return jax.lax.fori_loop(0, 20, respond, jnp.full(size, 1 / size))[: size // 2].sum()

    return Example(agent, [1.0, 0.9, 0.8, 0.7, 0.6, 0.5], compute_jax_prob)


def build_sampled_example(size: int, method: str) -> Example:
    """An observer sees the noisy sum of six traits, and judges the first. `size` is the sample count."""

    @infer(samples=size, method=method)
    def agent(stimulus, alpha):
        traits = [numpyro.sample(None, dist.Normal()) for _ in range(6)]
        numpyro.sample("total", dist.Normal(sum(traits), 2), obs=stimulus)
        return numpyro.sample("is_high", Choice([False, True], logits=jnp.stack([0.0, alpha * traits[0]])))

    def compute_jax_prob(alpha: ArrayLike) -> jax.Array:
        traits = jax.random.normal(jax.random.key(0), (6, size))
        return jax.nn.softmax(norm.logpdf(2.0, traits.sum(0), 2)) @ jax.nn.sigmoid(alpha * traits[0])

    return Example(agent, [2.0, -1.0], compute_jax_prob, tolerance=10 / size**0.5)


FEATURES: dict[str, tuple[Callable[[int], Example], tuple[int, int]]] = {
    "domain": (build_domain_example, (49, 4_900)),
    "unnamed": (build_unnamed_example, (5, 50)),
    "type-test": (build_type_test_example, (10, 300)),
    "selection": (build_selection_example, (12, 600)),
    "fixed-point": (build_fixed_point_example, (6, 300)),
    "importance": (lambda size: build_sampled_example(size, "importance"), (2_000, 20_000)),
    "mcmc": (lambda size: build_sampled_example(size, "mcmc"), (2_000, 8_000)),
}
"""The builder of each feature's example, with a small and a large size."""
