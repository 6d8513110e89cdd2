"""Effective draws a second, beside NumPyro's NUTS and nutpie: `python -m benchmarks.effective_draws`.

All samplers get the same density, two chains and a fresh process, and times include tracing and compiling.
The rate is the minimum over the continuous parameters. All analyses but `production` need `GRICEAN_DATA`.
"""

import argparse
import os
import warnings
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean
from typing import NamedTuple

import arviz as az
import jax
import numpy as np
import numpyro
import pandas as pd
from gricean.inference import FitWarning, fit
from gricean.inference.fitting.density import Density

from . import condition_effects, production, studies
from .process import ResourceLimits, emit_measurements, run_module
from .timing import time_call

WARMUP = DRAWS = 500
CHAINS = 2

type Analysis = Callable[[pd.DataFrame], None]

ANALYSES: dict[str, tuple[Analysis, Callable[[], pd.DataFrame]]] = {
    "adjectives": (studies.production, partial(studies.read_trials, "redundant_adjectives")),
    "formula": (condition_effects.analysis, partial(studies.read_trials, "redundant_adjectives")),
    "reasoning-types": (studies.comprehension, partial(studies.read_trials, "reasoning_types")),
    "production": (production.analysis, production.simulate_trials),
}


class Chains(NamedTuple):
    """The unconstrained positions by chain and draw, or the constrained values by site."""

    draws: np.ndarray | dict[str, np.ndarray]
    step_counts: np.ndarray
    is_diverging: np.ndarray


def sample_with_gricean(analysis: Analysis, trials: pd.DataFrame, seed: int) -> Chains:
    posterior = fit(analysis, trials, draws=DRAWS, warmup=WARMUP, chains=CHAINS, seed=seed, progress=False)
    values = {name: array.to_numpy() for name, array in posterior["posterior"].data_vars.items()}
    stats = posterior["sample_stats"]
    return Chains(values, stats["n_steps"].to_numpy(), stats["diverging"].to_numpy())


def sample_with_numpyro(analysis: Analysis, trials: pd.DataFrame, seed: int) -> Chains:
    density = Density(analysis, (trials,), {})
    kernel = numpyro.infer.NUTS(potential_fn=lambda position: density.compute_terms(position).energy)
    mcmc = numpyro.infer.MCMC(
        kernel, num_warmup=WARMUP, num_samples=DRAWS, num_chains=CHAINS, progress_bar=False
    )
    starts = np.random.default_rng(seed).uniform(-2, 2, (CHAINS, density.size))
    mcmc.run(jax.random.key(seed), init_params=starts, extra_fields=["num_steps"])
    stats = mcmc.get_extra_fields()
    return Chains(np.asarray(mcmc.get_samples(group_by_chain=True)), stats["num_steps"], stats["diverging"])


def sample_with_nutpie(analysis: Analysis, trials: pd.DataFrame, seed: int) -> Chains:
    import nutpie
    from nutpie.compiled_pyfunc import from_pyfunc

    density = Density(analysis, (trials,), {})
    compiled = jax.jit(jax.value_and_grad(lambda position: -density.compute_terms(position).energy))
    compiled(np.zeros(density.size))

    def compute_log_density(position: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = compiled(position)
        return float(value), np.asarray(gradient)

    layout = [np.dtype(float)], [(density.size,)], ["z"]
    target = from_pyfunc(density.size, lambda: compute_log_density, lambda *_: lambda z: {"z": z}, *layout)
    posterior = nutpie.sample(
        target, draws=DRAWS, tune=WARMUP, chains=CHAINS, seed=seed, progress_bar=False, adaptation="low_rank"
    )
    stats = posterior["sample_stats"]
    return Chains(
        posterior["posterior"]["z"].to_numpy(), stats["n_steps"].to_numpy(), stats["diverging"].to_numpy()
    )


SAMPLERS = {"gricean": sample_with_gricean, "nutpie": sample_with_nutpie, "numpyro": sample_with_numpyro}


def measure_sampler(analysis_name: str, sampler_name: str, seed: int) -> None:
    """Run one sampler in this process, and emit its measurements."""
    warnings.simplefilter("ignore", FitWarning)
    if sampler_name == "numpyro":
        numpyro.set_host_device_count(CHAINS)
    analysis, read_trials = ANALYSES[analysis_name]
    trials = read_trials()
    chains, seconds = time_call(SAMPLERS[sampler_name], analysis, trials, seed)
    # Every sampler is scored on the same constrained values.
    density, values = Density(analysis, (trials,), {}), chains.draws
    if not isinstance(values, dict):
        values = jax.jit(jax.vmap(jax.vmap(lambda position: density.compute_terms(position).values)))(values)
    draws = np.dstack([np.reshape(values[name], (CHAINS, DRAWS, -1)) for name in density.parameter_shapes])
    emit_measurements(
        seconds=seconds,
        effective_draws=float(min(az.ess(column) for column in np.moveaxis(draws, -1, 0))),
        steps=float(np.mean(chains.step_counts)),
        divergences=int(np.sum(chains.is_diverging)),
    )


def compare_samplers(analysis_name: str, seed: int) -> float:
    """Print a row for each sampler, and return Gricean's rate divided by the best peer's."""
    rates = {}
    for sampler_name in SAMPLERS:
        arguments = "--sampler", sampler_name, "--seeds", str(seed), "--only", analysis_name
        process = run_module("benchmarks.effective_draws", *arguments, limits=ResourceLimits(timeout=900))
        if process.failure:
            print(f"| {analysis_name} | {seed} | {sampler_name} | {process.failure} | | | | |", flush=True)
            continue
        seconds, effective_draws, steps, divergences = process.measurements.values()
        rates[sampler_name] = effective_draws / seconds
        print(
            f"| {analysis_name} | {seed} | {sampler_name} | {rates[sampler_name]:.1f} "
            f"| {effective_draws:.0f} | {seconds:.1f} | {steps:.0f} | {divergences} |",
            flush=True,
        )
    return rates.pop("gricean") / max(rates.values())


def main() -> None:
    available_names = list(ANALYSES) if "GRICEAN_DATA" in os.environ else ["production"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=ANALYSES, default=available_names)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3])
    parser.add_argument("--sampler", choices=SAMPLERS, help="Run only this sampler, in this process.")
    options = parser.parse_args()
    if options.sampler:
        return measure_sampler(options.only[0], options.sampler, options.seeds[0])
    print("| Analysis | Seed | Sampler | A second | Effective draws | Seconds | Steps a draw | Divergences |")
    print("| --- " * 8 + "|")
    ratios = {
        name: geometric_mean([compare_samplers(name, seed) for seed in options.seeds])
        for name in options.only
    }
    print("\nTimes the best peer's rate, as geometric means:")
    for name, ratio in (ratios | {"all": geometric_mean(ratios.values())}).items():
        print(f"- {name}: {ratio:.2f}")


if __name__ == "__main__":
    main()
