"""The reference game, fitted to production and comprehension data.

    L₀(o | u) ∝ Q(o) ⟦u⟧(o)
    S₁(u | o) ∝ exp(α (log L₀(o | u) − C(u)))
    L₁(o | u) ∝ P(o) S₁(u | o)

P is each object's salience, Q is P or uniform, and a colour word costs c more than a shape word.

The data are from Qing and Franke (2015), "Variations on a Bayesian theme: Comparing Bayesian models of
referential reasoning". Textbook appendix 4.
"""

from typing import Any

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.typing import ArrayLike

from ...inference import Choice, infer
from .. import rsa

OBJECTS = ["blue_circle", "green_square", "blue_square"]
UTTERANCES = ["blue", "circle", "green", "square"]
SALIENCE = [71, 139, 30]
"""How often each object was chosen without an utterance."""
SAID = pd.DataFrame([[9, 135, 0, 0], [0, 0, 119, 25], [63, 0, 0, 81]], OBJECTS, UTTERANCES)
"""How often each utterance was used for each object."""
CHOSEN = pd.DataFrame([[65, 0, 115], [0, 117, 62]], ["blue", "square"], OBJECTS)
"""How often each object was chosen after each ambiguous utterance."""
L0_PRIORS = {"salience": SALIENCE, "uniform": [1, 1, 1]}


def meaning(utterance: str, object: str) -> bool:
    """Return whether `utterance` is true of `object`."""
    return utterance in object.split("_")


@infer
def speaker(object: str, alpha: ArrayLike, c: ArrayLike, l0_prior: str = "salience") -> object:
    """S₁: chooses an utterance for `object`. `alpha`, `c` and `l0_prior` are as for `pragmatic_listener`."""

    def cost(utterance: str) -> ArrayLike:
        return c if utterance in ("blue", "green") else 0.0

    game = rsa.Game(Choice(OBJECTS, L0_PRIORS[l0_prior]), UTTERANCES, meaning, alpha, cost)
    return numpyro.sample("utterance", rsa.speaker(object, game))


@infer
def pragmatic_listener(utterance: Any, alpha: ArrayLike, c: ArrayLike, l0_prior: str = "salience") -> object:
    """L₁: infers the object.

    Args:
        utterance: The observed utterance.
        alpha: α, the speaker's rationality.
        c: The cost of a colour word minus the cost of a shape word.
        l0_prior: Q, the prior of L₀: "salience" or "uniform".
    """
    object: Any = numpyro.sample("object", Choice(OBJECTS, SALIENCE))
    numpyro.sample("heard", speaker(object, alpha, c, l0_prior), obs=utterance)
    return object


def loglik_production(alpha: ArrayLike, c: ArrayLike, l0_prior: str = "salience") -> ArrayLike:
    """Return the log likelihood of `SAID`. `alpha`, `c` and `l0_prior` are as for `pragmatic_listener`.

    >>> print(f"{loglik_production(alpha=1, c=0):.2f}")
    -88.63
    """
    speakers = speaker.over({"object": SAID.index}, alpha=alpha, c=c, l0_prior=l0_prior)
    return speakers.counts().log_prob(SAID).sum()


def loglik_comprehension(alpha: ArrayLike, c: ArrayLike, l0_prior: str = "salience") -> ArrayLike:
    """Return the log likelihood of `CHOSEN`. `alpha`, `c` and `l0_prior` are as for `pragmatic_listener`."""
    listeners = pragmatic_listener.over({"utterance": CHOSEN.index}, alpha=alpha, c=c, l0_prior=l0_prior)
    return listeners.counts().log_prob(CHOSEN).sum()


def compute_midpoints(low: float, high: float, cells: int) -> np.ndarray:
    """Return the midpoints of `cells` equal intervals between `low` and `high`."""
    return low + (high - low) * (np.arange(cells) + 0.5) / cells


@infer
def grid_posterior(
    cells: int, l0_prior: str = "salience", c_max: float = 4.0, production: bool = True
) -> object:
    """The posterior on a `cells` × `cells` grid, for α ~ Uniform(0, 10) and c ~ Uniform(−`c_max`, `c_max`).

    The likelihood includes `CHOSEN`, and also `SAID` if `production` is true.

    `l0_prior` is as for `pragmatic_listener`.
    """
    alpha = numpyro.sample("alpha", Choice(compute_midpoints(0, 10, cells)))
    c = numpyro.sample("c", Choice(compute_midpoints(-c_max, c_max, cells)))
    if production:
        numpyro.factor("production", loglik_production(alpha, c, l0_prior))
    numpyro.factor("comprehension", loglik_comprehension(alpha, c, l0_prior))
    return {"alpha": alpha, "c": c}


def bayes_factor(cells: int = 200) -> ArrayLike:
    """Return the Bayes factor of the uniform over the salience prior for L₀, given `CHOSEN`.

    The evidence is integrated on a `cells` × `cells` grid.
    """
    uniform, salience = (
        grid_posterior(cells, prior, 0.4, production=False) for prior in ("uniform", "salience")
    )
    return np.exp(uniform.log_evidence - salience.log_evidence)


def analysis(l0_prior: str = "salience", c_max: float = 4.0) -> None:
    """The model of `grid_posterior` with continuous α and c, for `fit`. `c_max` bounds c.

    `l0_prior` is as for `pragmatic_listener`.
    """
    parameters = {
        "alpha": numpyro.sample("alpha", dist.Uniform(0, 10)),
        "c": numpyro.sample("c", dist.Uniform(-c_max, c_max)),
        "l0_prior": l0_prior,
    }
    said: Any = SAID
    chosen: Any = CHOSEN
    numpyro.sample("said", speaker.over({"object": SAID.index}, **parameters).counts(), obs=said)
    numpyro.sample(
        "chosen", pragmatic_listener.over({"utterance": CHOSEN.index}, **parameters).counts(), obs=chosen
    )
