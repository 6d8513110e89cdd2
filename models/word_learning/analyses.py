"""NumPyro models that fit word learners to people, for `optimize` and `fit`."""

from collections.abc import Hashable, Mapping
from typing import cast

import jax
import numpyro
import numpyro.distributions as dist
import pandas as pd

from ..referents import predict_referents
from ..referents.columns import split_cells, to_list
from ..referents.labels import format_label, is_missing
from ..referents.matrix import MatrixLike
from .learners import BayesianDecay
from .scoring import Conditions, run


def decay_analysis(conditions: Conditions) -> None:
    """Fit `BayesianDecay` to accuracies, within the parameter bounds of XSLmodels.

    `optimize(decay_analysis, conditions, use_priors=False)` minimises the `sse`.

    Args:
        conditions: As for `run`.
    """
    learner = BayesianDecay(
        _sample_parameter("alpha", dist.Uniform(0.1, 0.9)),
        _sample_parameter("delta", dist.Uniform(0.5, 2)),
        _sample_parameter("ch_dec", dist.Uniform(0.5, 2)),
    )
    sse = run(learner, conditions).sse
    numpyro.deterministic("sse", sse)
    numpyro.factor("error", -sse)


def choice_analysis[Name: Hashable](
    trials: pd.DataFrame, matrices: Mapping[Name, MatrixLike], pragmatic: bool = False
) -> None:
    """Fit the exponent `d` and a lapse rate to single choices.

    Args:
        trials: A row for each choice, with the columns `condition`, `word`, `candidates` and `chosen`.
        matrices: The association matrix of each condition.
        pragmatic: As for `predict_referent`.
    """
    _check_choices(trials)
    d = _sample_parameter("d", dist.LogNormal(0, 1))
    lapse = _sample_parameter("lapse", dist.Uniform(0, 1))
    for condition, rows in trials.groupby("condition", dropna=False):
        if condition not in matrices:
            raise ValueError(f"Row {rows.index[0]} has the condition {condition!r}, which has no matrix.")
        m = matrices[cast(Name, condition)]
        choices = predict_referents(m, rows["word"], rows["candidates"], pragmatic=pragmatic, d=d)
        chosen = cast(jax.Array, rows["chosen"])
        numpyro.sample(f"chosen in {condition}", choices.with_lapse(lapse), obs=chosen)


def _sample_parameter(name: str, prior: dist.Distribution) -> jax.Array:
    return cast(jax.Array, numpyro.sample(name, prior))


def _check_choices(trials: pd.DataFrame) -> None:
    """Raise ValueError for the first row whose `chosen` is present but not among its `candidates`."""
    rows = zip(trials.index, to_list(trials["chosen"]), split_cells(trials["candidates"]), strict=True)
    for row, chosen, candidates in rows:
        if (
            is_missing(chosen)
            or chosen in candidates
            or format_label(chosen) in map(format_label, candidates)
        ):
            continue
        raise ValueError(
            f"Row {row} has chosen={chosen!r}, which is not among its candidates {list(candidates)}. "
            "Give the candidate's label, not its index, or drop the row."
        )
