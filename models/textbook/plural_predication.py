"""Are "the boxes heavy" each, or together?

    L₀(s | u, θ, c)    ∝ ⟦u⟧_{θ,c}(s)
    S₁(u | s, θ, c, k) ∝ exp(α (−KL(B(· | s, k) ‖ L₀(· | u, θ, c)) − C(u)))
    L₁(c, s | u, k)    ∝ P(c) Σ_θ P(θ) S₁(u | s, θ, c, k)

A state s is the weights of three boxes, θ holds a distributive and a collective threshold, c is the reading,
and k is whether the speaker knows each weight or only the total.

Scontras and Goodman (2017), "Resolving uncertainty in plural predication". Textbook chapter 6.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.typing import ArrayLike

from ...inference import Choice, infer, require

WEIGHTS = np.array([2, 3, 4])
COST = {"null": 0.0, "heavy": 1.0, "each-heavy": 2.0, "together-heavy": 2.0}


def erf(x: Any) -> jax.Array:
    """Return erf(`x`) by Abramowitz and Stegun's approximation 7.1.26, which the textbook uses."""
    t = 1 / (1 + 0.3275911 * abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return jnp.where(x < 0, -1, 1) * (1 - series * jnp.exp(-(x**2)))


def meaning(
    utterance: str, state: Any, theta_d: ArrayLike, theta_c: ArrayLike, collective: bool, sigma: ArrayLike
) -> ArrayLike:
    """Return ⟦u⟧(s) for `utterance` and `state`. Noise of standard deviation `sigma` makes "together" graded.

    `theta_d` and `theta_c` are the distributive and collective thresholds, and `collective` is the reading.
    """
    if utterance == "null":
        return True
    if utterance == "together-heavy" or (utterance == "heavy" and collective):
        return 1 - (1 + erf((theta_c - sum(state)) / (sigma * math.sqrt(2)))) / 2
    return jnp.all(jnp.array(state) > theta_d)


def sample_state(weights: Sequence[float] | np.ndarray) -> tuple[Any, ...]:
    """Sample the weights of three boxes, each uniformly from `weights`."""
    return tuple(numpyro.sample(f"box {i}", Choice(weights)) for i in (1, 2, 3))


@infer
def collective_threshold(weights: Sequence[float] | np.ndarray = WEIGHTS) -> object:
    """The prior over the collective threshold: 1 less than the sum of three draws from `weights`."""
    return sum(sample_state(weights)) - 1


@infer
def belief(state: Sequence[Any], knows: bool, weights: Sequence[float] | np.ndarray = WEIGHTS) -> object:
    """B: the speaker's distribution over states, if the true state is `state`.

    `knows` and `weights` are as for `pragmatic_listener`.
    """
    if knows:
        return tuple(state)
    believed_state = sample_state(weights)
    require(sum(believed_state) == sum(state))
    return believed_state


@infer
def literal_listener(
    utterance: str,
    theta_d: ArrayLike,
    theta_c: ArrayLike,
    collective: bool,
    sigma: ArrayLike = 1.0,
    weights: Sequence[float] | np.ndarray = WEIGHTS,
) -> object:
    """L₀: infers the state from `utterance`, given `theta_d`, `theta_c` and the reading `collective`.

    `sigma` and `weights` are as for `pragmatic_listener`.
    """
    state = sample_state(weights)
    numpyro.factor("meaning", jnp.log(meaning(utterance, state, theta_d, theta_c, collective, sigma)))
    return state


@infer
def speaker(
    state: Sequence[Any],
    theta_d: ArrayLike,
    theta_c: ArrayLike,
    collective: bool,
    knows: bool,
    alpha: ArrayLike = 10.0,
    sigma: ArrayLike = 1.0,
    weights: Sequence[float] | np.ndarray = WEIGHTS,
) -> object:
    """S₁: chooses an utterance for `state`, given `theta_d`, `theta_c` and the reading `collective`.

    `knows`, `alpha`, `sigma` and `weights` are as for `pragmatic_listener`.
    """
    utterance: Any = numpyro.sample("utterance", Choice(list(COST)))
    listener = literal_listener(utterance, theta_d, theta_c, collective, sigma, weights)
    divergence: Any = dist.kl_divergence(belief(state, knows, weights), listener)
    numpyro.factor("utility", alpha * (-divergence - COST[utterance]))
    return utterance


@infer
def pragmatic_listener(
    utterance: Any,
    knows: bool,
    alpha: ArrayLike = 10.0,
    sigma: ArrayLike = 1.0,
    p_collective: ArrayLike = 0.8,
    weights: Sequence[float] | np.ndarray = WEIGHTS,
) -> object:
    """L₁: infers `collective` and `state`. More noise makes the collective reading less probable.

    Args:
        utterance: The observed utterance.
        knows: k, whether the speaker knows each weight or only the total.
        alpha: α, the speaker's rationality.
        sigma: The standard deviation of the noise in the perceived total.
        p_collective: The prior probability of the collective reading.
        weights: The possible weights of a box.

    >>> for sigma in [0.01, 3]:
    ...     print(f"{pragmatic_listener('heavy', True, sigma=sigma).marginal('collective').prob(True):.2f}")
    0.49
    0.03
    """
    state = sample_state(weights)
    theta_d = numpyro.sample("theta_d", Choice(np.asarray(weights) - 1))
    theta_c = numpyro.sample("theta_c", collective_threshold(weights))
    collective: Any = numpyro.sample("collective", Choice([True, False], [p_collective, 1 - p_collective]))
    utterance_distribution = speaker(state, theta_d, theta_c, collective, knows, alpha, sigma, weights)
    numpyro.sample("heard", utterance_distribution, obs=utterance)
    return {"collective": collective, "state": state}
