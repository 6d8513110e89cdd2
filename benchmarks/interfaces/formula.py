"""One logistic mixed-effects regression, from a formula and by hand."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from gricean.inference import sample_linear_predictor

SIZES = 600, 30_000
PRIORS = {"Intercept": dist.Normal(), "load": dist.Normal()}


def simulate_trials(row_count: int) -> pd.DataFrame:
    rng, indices = np.random.default_rng(0), np.arange(row_count)
    trials = pd.DataFrame({"person": indices // 60, "item": indices % 20, "load": rng.normal(size=row_count)})
    logits = (
        trials["load"] + rng.normal(size=row_count)[trials["person"]] + rng.normal(size=20)[trials["item"]]
    )
    return trials.assign(is_correct=rng.logistic(size=row_count) < logits)


def analyze_with_formula(trials: pd.DataFrame) -> None:
    logits = sample_linear_predictor("skill ~ load + (1 | person) + (1 | item)", trials, PRIORS)
    numpyro.sample("is_correct", dist.Bernoulli(logits=logits), obs=trials["is_correct"])


def analyze_by_hand(trials: pd.DataFrame) -> None:
    intercept, slope = numpyro.sample("coefficients", dist.Normal().expand([2]))
    logits = intercept + slope * trials["load"].to_numpy()
    for group in ("person", "item"):
        scale = numpyro.sample(f"{group}_sd", dist.HalfNormal())
        effects = numpyro.sample(group, dist.Normal().expand([trials[group].nunique()]))
        logits += jnp.take(scale * effects, trials[group].to_numpy())
    numpyro.sample("is_correct", dist.Bernoulli(logits=logits), obs=trials["is_correct"].to_numpy())
