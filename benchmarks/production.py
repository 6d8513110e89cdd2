"""A hierarchical production model with graded meanings, after Degen et al. (2020), and simulated data."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from gricean.inference import Choice, infer, per
from jax.typing import ArrayLike

FEATURES = {
    "size": ["big", "small"],
    "colour": ["red", "blue", "green", "yellow", "black", "white"],
    "kind": ["pin", "cup", "hat", "fan", "box", "key"],
}
TRUE_RELIABILITY = {"size": 0.8, "colour": 0.95, "kind": 0.99}


def list_descriptions(context: list[dict[str, str]]) -> list[str]:
    """List the descriptions of each referent in `context`: its kind, with or without its size and colour."""
    forms = ["{kind}", "{size} {kind}", "{colour} {kind}", "{size} {colour} {kind}"]
    return list(dict.fromkeys(form.format(**referent) for referent in context for form in forms))


@infer
def literal_listener(
    utterance: str, context: list[dict[str, str]], reliability: dict[str, ArrayLike]
) -> object:
    referent = numpyro.sample("referent", Choice(context))
    for word in utterance.split():
        feature = next(name for name, words in FEATURES.items() if word in words)
        semantic_value = reliability[feature] if referent[feature] == word else 1 - reliability[feature]
        numpyro.factor(word, jnp.log(semantic_value))
    return referent


@infer
def speaker(
    context: list[dict[str, str]], alpha: ArrayLike, cost: ArrayLike, reliability: dict[str, ArrayLike]
) -> str:
    """Describe the first referent in `context`."""
    utterance = numpyro.sample("utterance", Choice(list_descriptions(context)))
    informativity = literal_listener(utterance, context, reliability).log_prob(context[0])
    numpyro.factor("utility", alpha * (informativity - cost * len(utterance.split())))
    return utterance


def analysis(trials: pd.DataFrame) -> None:
    reliability = {name: numpyro.sample(name, dist.Uniform(0.5, 1)) for name in FEATURES}
    cost = numpyro.sample("cost", dist.Normal(0, 1))
    lapse = numpyro.sample("lapse", dist.Beta(1, 9))
    location = numpyro.sample("location", dist.Normal(1, 1))
    scale = numpyro.sample("scale", dist.HalfNormal(1))
    alpha = per(trials["participant"], "alpha", dist.LogNormal(location, scale))
    speakers = speaker.over(
        {"context": trials["context"], "alpha": alpha}, cost=cost, reliability=reliability
    )
    numpyro.sample("utterance", speakers.with_lapse(lapse), obs=trials["utterance"])


def simulate_trials(
    trial_count: int = 10_000, participant_count: int = 100, context_count: int = 200
) -> pd.DataFrame:
    rng, scenes = np.random.default_rng(0), []
    while len(scenes) < context_count:
        kinds = rng.choice(FEATURES["kind"], 2).tolist()
        referents = [
            {
                "size": str(rng.choice(FEATURES["size"])),
                "colour": str(rng.choice(FEATURES["colour"])),
                "kind": kinds[i % 2],
            }
            for i in range(rng.integers(2, 7))
        ]
        if referents not in scenes and all(referents.count(referent) == 1 for referent in referents):
            scenes.append(referents)
    trials = pd.DataFrame({"participant": 1 + np.arange(trial_count) % participant_count})
    trials["context"] = [scenes[i] for i in rng.integers(context_count, size=trial_count)]
    alpha = rng.lognormal(1.3, 0.3, participant_count)[trials["participant"] - 1]
    speakers = speaker.over(
        {"context": trials["context"], "alpha": alpha}, cost=0.1, reliability=TRUE_RELIABILITY
    )
    return trials.assign(utterance=speakers.with_lapse(0.05).sample(jax.random.key(0)))
