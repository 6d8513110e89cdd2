"""Effects on rationality in Degen et al. (2020): `python -m benchmarks.condition_effects`."""

import arviz as az
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from gricean.inference import fit, sample_linear_predictor

from .studies import CONDITION, WORDS, read_trials, speaker


def analysis(trials):
    formula = "alpha ~ sufficient + center(distractors) + (1 + sufficient | pair)"
    alpha = jnp.exp(sample_linear_predictor(formula, trials, {"Intercept": dist.Normal(3, 1)}))
    values = {word: numpyro.sample(f"fit_{word}", dist.Uniform(0.5, 1)) for word in WORDS}
    costs = {word: numpyro.sample(f"cost_{word}", dist.Uniform(0, 5)) for word in WORDS}
    speakers = speaker.over({**trials[CONDITION], "alpha": alpha}, semantic_values=values, costs=costs)
    numpyro.sample("said", speakers, obs=trials["said"])


if __name__ == "__main__":
    posterior = fit(analysis, read_trials("redundant_adjectives"), warmup=500, chains=2, target_accept=0.9)
    names = ["alpha_coefficients", "alpha_pair_sd", "alpha_pair_correlations"]
    print(az.summary(posterior, var_names=names).to_string())
    print(az.psense_summary(posterior, var_names=names, prior_var_names=names).to_string())
    figure = az.plot_prior_posterior(posterior, var_names="alpha_coefficients")
    figure.savefig("condition_effects.png", bbox_inches="tight")
