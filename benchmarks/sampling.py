"""The cost of gradients, recovery and evidence: `python -m benchmarks.sampling [NAME ...]`."""

import os
import subprocess
import sys
import timeit
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from gricean.inference import FitWarning, fit, marginal_likelihood, per, recover
from gricean.inference.fitting.density import Density
from gricean.models import warm_for_winter
from gricean.models.textbook import reference_game_bda
from jax.scipy.special import logsumexp
from jax.typing import ArrayLike

from . import production
from .fits import describe_convergence, time_function

SEED = int(os.environ.get("SEED", 0))

type Energy = Callable[[ArrayLike], jax.Array]


def time_gradient_milliseconds(energy: Energy, z: np.ndarray) -> float:
    gradient = jax.jit(jax.value_and_grad(energy))
    return 1e3 * np.median(timeit.repeat(lambda: jax.block_until_ready(gradient(z)), number=1, repeat=300))


def build_jax_log_likelihood(trials: pd.DataFrame) -> Callable[[dict[str, jax.Array]], jax.Array]:
    """The log-likelihood of `production.analysis`, in padded arrays."""
    scenes = list({id(x): x for x in trials["context"]}.values())
    scene_indices = {id(x): i for i, x in enumerate(scenes)}
    words = [*map(production.list_descriptions, scenes)]
    shape = len(scenes), max(map(len, words)), max(map(len, scenes))
    counts, present, lengths = np.zeros((*shape, 2, 3)), np.zeros(shape, bool), np.zeros(shape[:2])
    for i, scene in enumerate(scenes):
        present[i, :, : len(scene)] = True
        for j, utterance in enumerate(words[i]):
            lengths[i, j] = len(utterance.split())
            for k, referent in enumerate(scene):
                for f, (feature, options) in enumerate(production.FEATURES.items()):
                    for word in {*utterance.split()} & {*options}:
                        counts[i, j, k, int(referent[feature] != word), f] = 1
    scene = np.array([scene_indices[id(x)] for x in trials["context"]])
    participant_indices = trials["participant"].to_numpy() - 1
    utterance_indices = np.array([words[i].index(x) for i, x in zip(scene, trials["utterance"], strict=True)])
    is_option = lengths[scene] > 0

    def log_likelihood(x: dict[str, jax.Array]) -> jax.Array:
        reliability = jnp.array([x[name] for name in production.FEATURES])
        logits = jnp.tensordot(counts, jnp.log(jnp.array([reliability, 1 - reliability])))
        utility = logits[..., 0] - logsumexp(logits, -1, where=present) - x["cost"] * lengths
        alpha = x["alpha"][participant_indices]
        log_prob = alpha * utility[scene, utterance_indices] - logsumexp(
            alpha[:, None] * utility[scene], -1, where=is_option
        )
        return jnp.log((1 - x["lapse"]) * jnp.exp(log_prob) + x["lapse"] / is_option.sum(1)).sum()

    return log_likelihood


def measure_gradient() -> None:
    density = Density(production.analysis, (trials := production.simulate_trials(),), {})
    z = np.random.default_rng(0).uniform(-1, 1, density.size)
    jax_log_likelihood = build_jax_log_likelihood(trials)
    energies = [
        lambda z: density.compute_terms(z).log_likelihood["utterance"].sum(),
        lambda z: jax_log_likelihood(density.compute_terms(z).values),
    ]
    np.testing.assert_allclose(*[jax.jit(energy)(z) for energy in energies])
    gricean_milliseconds, jax_milliseconds = (time_gradient_milliseconds(energy, z) for energy in energies)
    print(
        f"gradient: {gricean_milliseconds:.2f} ms, {gricean_milliseconds / jax_milliseconds:.2f} "
        "times hand-written JAX"
    )


def measure_arithmetic() -> None:
    def build_energy(transform: Callable[[jax.Array], jax.Array]) -> Energy:
        def model() -> None:
            alpha = transform(per(trials["participant"], "alpha", dist.LogNormal()))
            speakers = reference_game_bda.speaker.over({"object": trials["object"], "alpha": alpha}, c=0.5)
            numpyro.sample("said", speakers, obs=["blue"] * len(trials))

        density = Density(model, (), {})
        return lambda z: density.compute_terms(z).energy

    trials = pd.DataFrame({"participant": np.arange(20_000) % 50, "object": "blue_square"})
    baseline_milliseconds, transformed_milliseconds = (
        time_gradient_milliseconds(build_energy(f), np.zeros(50)) for f in (lambda w: w, lambda w: w * 1.0)
    )
    print(
        f"arithmetic: a gradient takes {transformed_milliseconds / baseline_milliseconds:.2f} "
        f"times as long after w * 1.0 ({baseline_milliseconds:.2f} ms)"
    )


def fit_warm_for_winter() -> None:
    counts = pd.read_csv(Path(__file__).parents[1] / "data" / "warm_for_winter_counts.csv")
    options = {"draws": 300, "warmup": 100, "chains": 2, "seed": SEED, "progress": False}
    posterior, seconds = time_function(fit, warm_for_winter.analysis, counts, **options)
    steps = float(posterior["sample_stats"]["n_steps"].mean())
    print(f"warm: {seconds:.0f} s; {describe_convergence(posterior)}, {steps:.1f} steps a draw")


def measure_recovery() -> None:
    model, options = (
        reference_game_bda.analysis,
        {"draws": 500, "warmup": 300, "chains": 2, "progress": False},
    )
    fit(model, **options)
    posterior, fit_seconds = time_function(fit, model, **options)
    evidence_seconds = time_function(marginal_likelihood, model, posterior)[1]
    _, recovery_seconds = time_function(recover, model, runs=100, **options)
    print(
        f"recovery: 100 runs take {recovery_seconds:.1f} s, or {recovery_seconds / fit_seconds:.1f} "
        f"fits of {fit_seconds:.1f} s"
    )
    print(f"evidence: the marginal likelihood takes {evidence_seconds / fit_seconds:.2f} of the fit's time")


BENCHMARKS: dict[str, Callable[[], None]] = {
    "gradient": measure_gradient,
    "arithmetic": measure_arithmetic,
    "recovery": measure_recovery,
    "warm": fit_warm_for_winter,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", FitWarning)
    names = [name for name in BENCHMARKS if name.startswith(tuple(sys.argv[1:]) or "")]
    if not names:
        sys.exit(f"Choose from {', '.join(BENCHMARKS)}, or a prefix.")
    if len(names) == 1:
        BENCHMARKS[names[0]]()
    for name in names if len(names) > 1 else ():
        subprocess.run([sys.executable, "-m", "benchmarks.sampling", name], check=True)
