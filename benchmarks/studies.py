"""Compare models of two published studies, and plot their fits: `python -m benchmarks.studies [DIRECTORY]`.

The data are in `reference_games` under the directory `GRICEAN_DATA`. The models are simpler than the papers'.
"""

import os
import sys
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from gricean.inference import Choice, fit, infer, marginal_likelihood, per, plot_predictions, require
from jax.typing import ArrayLike


def read_trials(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(os.environ["GRICEAN_DATA"]) / "reference_games" / f"{name}.csv")


# Franke and Degen (2016), "Reasoning in reference games": comprehension.

ROLES, MESSAGES = ["target", "competitor", "distractor"], ["s1", "s2", "v1", "v2"]


@infer
def listener(message: str, scene: tuple[str, ...], depth: int) -> int:
    referent = numpyro.sample("referent", Choice(range(3)))
    require(message in scene[referent])
    if depth:
        numpyro.sample("heard", game_speaker(referent, scene, depth), obs=message)
    return referent


@infer
def game_speaker(referent: int, scene: tuple[str, ...], depth: int) -> str:
    message = numpyro.sample("message", Choice(MESSAGES))
    require(message in scene[referent])
    if depth == 2:
        numpyro.factor("utility", 20 * listener(message, scene, 0).log_prob(referent))
    return message


@infer
def choose_role(
    message: str, target: str, competitor: str, distractor: str, depth: int, choice_alpha: ArrayLike
) -> str:
    role = numpyro.sample("role", Choice(ROLES))
    belief = listener(message, (target, competitor, distractor), depth).prob(ROLES.index(role))
    numpyro.factor("utility", choice_alpha * belief)
    return role


def comprehension(trials: pd.DataFrame, depth: int | None = None) -> None:
    """All participants reason to `depth` or, if it is None, each has a latent depth."""
    rows = dict(trials[["message", *ROLES]])
    if depth is None:
        type_probs = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        rows["depth"] = per(trials["participant"], "type", Choice([0, 1, 2], type_probs))
    else:
        rows["depth"] = [depth] * len(trials)
    choices = choose_role.over(rows, choice_alpha=numpyro.sample("lambda", dist.Gamma(2, 0.5)))
    lapse = numpyro.sample("lapse", dist.Beta(1, 20))
    numpyro.sample("response", choices.with_lapse(lapse), obs=trials["response"])


def analyze_reasoning_types(output_directory: Path) -> None:
    trials = read_trials("reasoning_types")
    depths = {"mixed": None, "literal": 0, "exhaustive": 1, "gricean": 2}
    fits = {name: fit(comprehension, trials, x, warmup=500, chains=2) for name, x in depths.items()}
    evidence = {name: marginal_likelihood(comprehension, fits[name], trials, x) for name, x in depths.items()}
    print(pd.DataFrame(evidence.values(), list(evidence)))
    draws = fits["mixed"]["posterior"]
    for name in ("lambda", "shares"):
        print(name, *(f(draws[name].to_numpy(), (0, 1)).round(2) for f in (np.mean, np.std)), sep="  ")
    table = plot_predictions(comprehension, fits["mixed"], trials, by=["message", *ROLES])
    print(f"r² {table.attrs['r2']:.3f}")
    plt.savefig(output_directory / "reasoning_types.png")


# Degen, Hawkins, Graf, Kreiss and Goodman (2020), "When redundancy is useful": experiment 1.

WORDS, CONDITION = ["size", "color"], ["sufficient", "distractors", "same"]


@infer
def literal_listener(
    utterance: str, scene: tuple[tuple[str, ...], ...], semantic_values: dict[str, ArrayLike]
) -> tuple[str, ...]:
    """Each referent in `scene` is represented by the target's words that are true of it."""
    referent = numpyro.sample("referent", Choice(scene))
    word_values = [
        semantic_values[word] if word in referent else 1 - semantic_values[word]
        for word in utterance.split(" and ")
    ]
    numpyro.factor("meaning", word_values[0] * word_values[1] if len(word_values) > 1 else word_values[0])
    return referent


@infer
def speaker(
    sufficient: str,
    distractors: int,
    same: int,
    alpha: ArrayLike,
    semantic_values: dict[str, ArrayLike],
    costs: dict[str, ArrayLike],
) -> str:
    other = tuple(word for word in WORDS if word != sufficient)
    scene = (tuple(WORDS), *[other] * same, *[()] * (distractors - same))
    utterance = numpyro.sample("utterance", Choice([*WORDS, "size and color"]))
    informativity = literal_listener(utterance, scene, semantic_values).log_prob(scene[0])
    numpyro.factor("utility", alpha * informativity - sum(costs[x] for x in utterance.split(" and ")))
    return utterance


def production(trials: pd.DataFrame, graded: bool = True, varying: bool = True) -> None:
    """Meanings are graded or all-or-none, and rationality varies between pairs or not."""
    semantic_values = {x: numpyro.sample(f"fit_{x}", dist.Uniform(0.5, 1)) if graded else 1.0 for x in WORDS}
    costs = {x: numpyro.sample(f"cost_{x}", dist.Uniform(0, 5)) for x in WORDS}
    log_alpha = numpyro.sample("mu", dist.Normal(3, 1)) + np.zeros(len(trials))
    if varying:
        log_alpha += numpyro.sample("sigma", dist.HalfNormal(0.5)) * per(trials["pair"], "z", dist.Normal())
    speakers = speaker.over(
        {**trials[CONDITION], "alpha": jnp.exp(log_alpha)}, semantic_values=semantic_values, costs=costs
    )
    numpyro.sample("said", speakers, obs=trials["said"])


def analyze_redundant_adjectives(output_directory: Path) -> None:
    trials = read_trials("redundant_adjectives")
    models = {"graded": {}, "all-or-none": {"graded": False}, "one rationality": {"varying": False}}
    fits = {
        name: fit(production, trials, draws=2000, warmup=500, chains=2, **x) for name, x in models.items()
    }
    evidence = {name: marginal_likelihood(production, fits[name], trials, **x) for name, x in models.items()}
    print(pd.DataFrame(evidence.values(), list(evidence)))
    table = plot_predictions(production, fits["graded"], trials, by=CONDITION)
    print(f"r² {table.attrs['r2']:.3f}")
    plt.savefig(output_directory / "redundant_adjectives.png")


if __name__ == "__main__":
    for study in (analyze_reasoning_types, analyze_redundant_adjectives):
        study(Path(sys.argv[1] if sys.argv[1:] else "."))
