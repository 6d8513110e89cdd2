"""Tessler and Goodman (2022), "Warm (for Winter): Inferring Comparison Classes in Communication".

    L₀(x | u, c) ∝ P(x | c) Σ_θ ⟦u⟧_θ(x)
    S₁(u | x, c) ∝ L₀(x | u, c)^α₁
    L₁(c | u)    ∝ P(c) Σ_x P(x | subordinate) S₁(u | x, c)
    S_e(u)       ∝ exp(−α₂ KL(P(· | subordinate) ‖ L₀(· | u, superordinate))),  against silence

Participants inferred an adjective's comparison class (L₁), or endorsed it for a category (S_e). Each
item has a mean, a standard deviation and a level of its own. NUTS does not mix over those hundreds of
parameters, so `item` sums them out on a grid, and only the shared ones are sampled.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from jax.typing import ArrayLike

from ..inference import Choice, infer, inner_posterior
from . import rsa

ADJECTIVES = ["positive", "negative"]
SUPERORDINATE = (0.0, 1.0)
VARIANTS = ["flat", "frequency", "basic-level", "both"]
ITEM = ["item_set", "noun"]
FLOOR = 2.0**-52
"""The authors add this to every density, which makes a very narrow prior between two degrees uniform."""


@dataclass(frozen=True)
class Scale:
    """The grid of degrees, and the `offset` of each threshold from its degree."""

    degrees: np.ndarray = field(default_factory=lambda: np.round(np.arange(-9, 9) / 3, 1))
    offset: float = 1 / 6
    noise: float = 0.0
    """The probability that a truth value is flipped."""

    def prior(self, category: tuple[ArrayLike, ArrayLike]) -> Choice:
        """Return P(x | c) on `degrees` for `category`, a (mean, sd) pair."""
        return Choice(self.degrees, jnp.exp(dist.Normal(*category).log_prob(self.degrees)) + FLOOR)  # pyright: ignore

    def meaning(self, utterance: str, degree: ArrayLike) -> ArrayLike:
        """Return the probability, over thresholds, that `utterance` is true of `degree`."""
        is_true = {
            "positive": degree > self.degrees - self.offset,
            "negative": degree < self.degrees + self.offset,
            "silence": True,
        }[utterance]
        return jnp.where(is_true, 1 - self.noise, self.noise).mean()

    def game(self, comparison_class: tuple[ArrayLike, ArrayLike], alpha: ArrayLike = 1.0) -> rsa.Game:
        """Return the RSA game for `comparison_class`, a (mean, sd) pair, with the rationality `alpha`."""
        return rsa.Game(self.prior(comparison_class), [*ADJECTIVES, "silence"], self.meaning, alpha)


SCALE = Scale()


@infer
def pragmatic_listener(
    utterance: str,
    category: tuple[ArrayLike, ArrayLike],
    alpha: ArrayLike,
    phi: ArrayLike = 0.5,
    scale: Scale = SCALE,
) -> object:
    """L₁: infers the comparison class.

    Args:
        utterance: "positive", "negative" or "silence".
        category: The mean and standard deviation of the subordinate category.
        alpha: α₁, the speaker's rationality.
        phi: The prior probability of the subordinate class.
        scale: The degrees and the thresholds.

    >>> print(f"{pragmatic_listener('positive', (1, 0.5), alpha=1.45).prob('subordinate'):.4f}")
    0.4105
    """
    classes = {"subordinate": category, "superordinate": SUPERORDINATE}
    c: Any = numpyro.sample("comparison_class", Choice(list(classes), [phi, 1 - phi]))
    degree = numpyro.sample("degree", scale.prior(category))
    numpyro.sample("heard", rsa.speaker(degree, scale.game(classes[c], alpha)), obs=utterance)  # pyright: ignore
    return c


@infer
def endorser(
    adjective: str, category: tuple[ArrayLike, ArrayLike], alpha: Any, scale: Scale = SCALE
) -> object:
    """S_e: chooses between `adjective` and silence, knowing only `category`. `alpha` is α₂.

    `scale` is as for `pragmatic_listener`.
    """
    utterance = numpyro.sample("utterance", Choice([adjective, "silence"]))
    listener = rsa.literal_listener(utterance, scale.game(SUPERORDINATE))
    numpyro.factor("utility", -alpha * dist.kl_divergence(scale.prior(category), listener))
    return utterance


@infer
def literal_alternative(
    utterance: str, category: tuple[ArrayLike, ArrayLike], phi: ArrayLike = 0.5, scale: Scale = SCALE
) -> object:
    """Infers the comparison class from `utterance` without a speaker, and predicts the reverse of the data.

    `category`, `phi` and `scale` are as for `pragmatic_listener`.
    """
    classes = {"subordinate": category, "superordinate": SUPERORDINATE}
    c: Any = numpyro.sample("comparison_class", Choice(list(classes), [phi, 1 - phi]))
    degree = numpyro.sample("degree", scale.prior(classes[c]))
    numpyro.factor("meaning", jnp.log(scale.meaning(utterance, degree)))
    return c


@dataclass(frozen=True)
class Shared:
    """The parameters that all items share."""

    alpha_inference: ArrayLike
    alpha_endorsement: ArrayLike
    intercepts: Sequence[ArrayLike] | ArrayLike
    """The log odds of the subordinate class, for a category below the basic level and for one at it."""
    slope: ArrayLike
    """The effect on those odds of the category's frequency, relative to its superordinate's."""

    def agents(self, adjective: str, latent: Any, log_frequency: ArrayLike) -> tuple[Choice, Choice]:
        """Return the listener and the endorser for `adjective`.

        `latent` has the item's `mean`, `sd` and `basic`, and `log_frequency` is its log relative frequency.
        """
        category = latent["mean"], latent["sd"]
        phi = jax.nn.sigmoid(jnp.asarray(self.intercepts)[latent["basic"]] + self.slope * log_frequency)
        return (
            pragmatic_listener(adjective, category, self.alpha_inference, phi),
            endorser(adjective, category, self.alpha_endorsement),
        )


@infer
def item(
    answers: Sequence[Sequence[int]] | np.ndarray,
    log_frequency: ArrayLike,
    shared: Shared,
    cells: tuple[int, int] = (40, 20),
) -> object:
    """Infers an item's latent `mean`, `sd` and `basic`.

    Args:
        answers: The counts of (subordinate, superordinate, yes, no) for each adjective.
        log_frequency: The log of the category's frequency, relative to its superordinate's.
        shared: The parameters that all items share.
        cells: The numbers of grid points for `mean` and `sd`.
    """
    latent = {
        "mean": numpyro.sample("mean", Choice(6 * (np.arange(cells[0]) + 0.5) / cells[0] - 3)),
        "sd": numpyro.sample("sd", Choice(3 * (np.arange(cells[1]) + 0.5) / cells[1])),
        "basic": numpyro.sample("basic", dist.Bernoulli(0.5)),
    }
    for adjective, (subordinate_count, superordinate_count, yes, no) in zip(ADJECTIVES, answers, strict=True):
        listener, speaker = shared.agents(adjective, latent, log_frequency)
        inferred: Any = {"subordinate": subordinate_count, "superordinate": superordinate_count}
        endorsed: Any = {adjective: yes, "silence": no}
        numpyro.sample(f"inferred {adjective}", listener.counts(), obs=inferred)
        numpyro.sample(f"endorsed {adjective}", speaker.counts(), obs=endorsed)
    return latent


def sample_shared_parameters(variant: str) -> Shared:
    """Sample the shared parameters from their priors under `variant`, one of `VARIANTS`."""
    if variant not in VARIANTS:
        raise ValueError(f"variant must be one of {', '.join(VARIANTS)}, not {variant!r}.")
    alphas = [numpyro.sample(f"alpha_{task}", dist.Uniform(0, 20)) for task in ("inference", "endorsement")]
    intercepts, slope = np.zeros(2), 0.0
    if variant in ("basic-level", "both"):
        # Equivalent to sorting two draws from Normal(0, 2), but without label switching between chains.
        middle: Any = numpyro.sample("middle", dist.Normal(0, 2**0.5))
        gap = numpyro.sample("gap", dist.HalfNormal(8**0.5))
        intercepts = numpyro.deterministic("intercepts", middle + gap * np.array([-0.5, 0.5]))
    if variant in ("frequency", "both"):
        slope = numpyro.sample("slope", dist.Uniform(-3, 3))
    return Shared(alphas[0], alphas[1], intercepts, slope)


def analysis(counts: pd.DataFrame, variant: str = "both") -> None:
    """The paper's analysis, for `fit`. Each item is one term of the likelihood.

    Args:
        counts: A table from `count_trials`.
        variant: The predictors of the comparison class's prior, one of `VARIANTS`.
    """
    numpyro.factor(
        "items", item.over(_get_item_columns(counts), shared=sample_shared_parameters(variant)).log_evidence
    )


@infer
def predicted_answers(
    adjective: str, answers: Sequence[Sequence[int]] | np.ndarray, log_frequency: ArrayLike, shared: Shared
) -> object:
    """The posterior predictive distribution of both tasks' answers for `adjective`.

    `answers`, `log_frequency` and `shared` are as for `item`.
    """
    latent = numpyro.sample("latent", item(answers, log_frequency, shared))
    listener, speaker = shared.agents(adjective, latent, log_frequency)
    return {
        "inference": numpyro.sample("class", listener) == "subordinate",
        "endorsement": numpyro.sample("said", speaker) == adjective,
    }


def compare_with_people(
    posterior: Any, counts: pd.DataFrame, variant: str = "both", draws: int = 50
) -> pd.DataFrame:
    """Return the observed (`people`) and predicted (`model`) rates of "subordinate" and "yes" answers.

    Args:
        posterior: The result of fitting `analysis`.
        counts: A table from `count_trials`.
        variant: The variant that was fitted.
        draws: The number of posterior draws to average over.

    Returns:
        A row for each item, adjective and task.
    """

    def predict_answers() -> Choice:
        rows = {name: np.repeat(column, 2, 0) for name, column in _get_item_columns(counts).items()}
        return predicted_answers.over(
            {"adjective": ADJECTIVES * (len(counts) // 2), **rows}, shared=sample_shared_parameters(variant)
        )

    answers = inner_posterior(predict_answers, posterior, draws=draws)
    # Each draw has four rows for each row of counts, one for each pair of answers.
    row_indices = np.arange(len(answers)) // 4 % len(counts)
    counts, tasks = _sort_counts(counts), []
    for task, yes, no in [("inference", "subordinate", "superordinate"), ("endorsement", "yes", "no")]:
        model = np.bincount(row_indices, answers["probability"] * answers[task]) / (
            len(answers) // 4 // len(counts)
        )
        people = counts[yes] / (counts[yes] + counts[no])
        tasks.append(
            counts[[*ITEM, "expectation", "adjective"]].assign(task=task, people=people, model=model)
        )
    return pd.concat(tasks, ignore_index=True)


def count_trials(inference: pd.DataFrame, endorsement: pd.DataFrame) -> pd.DataFrame:
    """Return the counts for each item and adjective.

    Args:
        inference: The authors' table of comparison class inference trials.
        endorsement: The authors' table of adjective endorsement trials.
    """
    column_names = {
        "stim_id": "item_set",
        "subordinate_sg": "noun",
        "NP_sg": "noun",
        "adj_polarity": "adjective",
    }
    inference_groups, endorsement_groups = (
        trials.rename(columns=column_names).groupby([*ITEM, "adjective"], dropna=False)
        for trials in (
            inference.assign(ratio=inference["subordinate_freq"] / inference["superordinate_freq"]),
            endorsement,
        )
    )
    columns = {
        "expectation": inference_groups["np_expectations"].first(),
        "log_frequency": np.log(inference_groups["ratio"].first()),
        "subordinate": inference_groups["specific"].sum(),
        "superordinate": inference_groups.size() - inference_groups["specific"].sum(),
        "yes": endorsement_groups["val"].sum(),
        "no": endorsement_groups.size() - endorsement_groups["val"].sum(),
    }
    if inference["specific"].isna().to_numpy().any() or endorsement["val"].isna().to_numpy().any():
        raise ValueError("Column 'specific' or 'val' has missing values. Drop those trials with dropna().")
    return _sort_counts(pd.DataFrame(columns).reset_index())


def _sort_counts(counts: pd.DataFrame) -> pd.DataFrame:
    counts = counts.sort_values([*ITEM, "adjective"], ascending=[True, True, False], ignore_index=True)
    for name, rows in counts.groupby(ITEM, dropna=False):
        if list(rows["adjective"]) != ADJECTIVES:
            raise ValueError(
                f"Item {name} needs one row for each of {ADJECTIVES}, not {list(rows['adjective'])}."
            )
    return counts


def _get_item_columns(counts: pd.DataFrame) -> dict[str, np.ndarray]:
    counts = _sort_counts(counts)
    answers = counts[["subordinate", "superordinate", "yes", "no"]].to_numpy().reshape(-1, 2, 4)
    return {"answers": answers, "log_frequency": counts["log_frequency"].to_numpy()[::2]}
