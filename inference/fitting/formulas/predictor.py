"""`sample_linear_predictor`: the sample sites of a mixed-effects regression."""

import json
from collections.abc import Mapping
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.transforms import AffineTransform
from numpyro.distributions.util import signed_stick_breaking_tril

from ...diagnostics.errors import ModelError, abbreviate_value
from ...distributions.columns import resolve_column_origin
from ..groups import AttachLevels
from ..levels import Levels
from .checks import check_fixed_effects
from .coding import load_coding
from .design import Design, DesignMatrix
from .priors import PriorTable
from .terms import EffectBlock, parse_formula


def sample_linear_predictor(
    formula: str, data: pd.DataFrame | Mapping[str, object], priors: Mapping[str, Distribution] | None = None
) -> jax.Array:
    """Sample the parameters of a mixed-effects regression, and return each row's value.

    For `"alpha ~ condition + (1 + condition | participant)"`, the sites are `alpha_coefficients`,
    `alpha_participant_sd`, `alpha_participant_correlations` and `alpha_participant_z`, from which
    `alpha_participant_effects` is computed. Factors have treatment coding, unless `C()` selects another.

    Args:
        formula: A formula in lme4's notation. Its left side names the result, and is not a column.
        data: A DataFrame, or a dict of columns.
        priors: Distributions by term, coefficient or site name. The defaults are Normal(0, 2.5) for the
            intercept, Normal(0, 1) for other coefficients, HalfNormal(1) for standard deviations and LKJ(2)
            for correlations.

    Returns:
        An array with an element for each row, to which a link such as `jnp.exp` may be applied.

    >>> trials = pd.DataFrame({"condition": ["easy", "hard", "easy"]})
    >>> with numpyro.handlers.substitute(data={"alpha_coefficients": jnp.array([1.0, 0.5])}):
    ...     print(sample_linear_predictor("alpha ~ condition", trials))
    [1.  1.5 1. ]
    """
    parsed, prior_table = parse_formula(formula), PriorTable(priors)
    attribute_name, coding, is_coding_missing = load_coding(parsed.name)
    is_new_data = bool(coding) or is_coding_missing
    design = Design(parsed, _convert_to_frame(data), coding, is_coding_missing)
    sampler = _PredictorSampler(design, prior_table, {attribute_name: json.dumps(coding)})
    values = jnp.zeros(len(design.first_rows))
    if parsed.terms:
        values += sampler.sample_fixed_part(design.build_matrix(parsed.terms), is_new_data)
    for columns, blocks in parsed.groups.items():
        values += sampler.sample_group_part(columns, blocks)
    prior_table.check_keys(parsed.name)
    # `over` recognizes the repeats of a gather, also after a link function.
    row_values = values[design.row_codes]
    resolve_column_origin(row_values, design.create_origin())
    return row_values


def _convert_to_frame(data: object) -> pd.DataFrame:
    if isinstance(data, Mapping):
        try:
            data = pd.DataFrame(dict(data))
        except ValueError as error:
            raise ModelError(f"The columns of data do not form a table: {error}.") from None
    if not isinstance(data, pd.DataFrame):
        raise ModelError(f"data must be a DataFrame or a dict of columns, not {abbreviate_value(data)}.")
    if not len(data):
        raise ModelError("The table of data is empty. Check the filter or the file that it came from.")
    return data


class _PredictorSampler:
    """Samples each part of a predictor, and returns its value for each distinct row of `design`."""

    def __init__(self, design: Design, priors: PriorTable, attributes: dict[str, str]) -> None:
        self.design, self.priors, self.attributes = design, priors, attributes

    def _create_levels(self, dimension_name: str, labels: list[str]) -> Levels:
        if repeated := [label for label in labels if labels.count(label) > 1]:
            raise ModelError(
                f"The formula for {self.design.name!r} has {repeated[0]!r} twice along {dimension_name!r}. "
                "Remove one. A group effect has an intercept unless it starts with 0, as in (0 + x | item)."
            )
        return Levels(dimension_name, [*labels], is_exhaustive=True)

    def _sample_site(self, name: str, prior: Distribution, levels: Levels) -> jax.Array:
        with AttachLevels(levels._replace(site=name, attributes=self.attributes)):
            values = jnp.asarray(numpyro.sample(name, prior), float)
        if values.shape != prior.shape():
            raise ModelError(
                f"Site {name!r} was given values of shape {values.shape}, but its formula and data need "
                f"{prior.shape()}. Call sample_linear_predictor() outside any mask; for other data than "
                "were fitted, give predictions() the result of fit()."
            )
        return values

    def sample_fixed_part(self, matrix: DesignMatrix, is_new_data: bool) -> jax.Array:
        name = f"{self.design.name}_coefficients"
        terms = self._create_levels(f"{self.design.name}_term", matrix.labels)
        if not is_new_data:
            check_fixed_effects(self.design.name, matrix, self.priors.find_default_coefficients(name, matrix))
        return jnp.dot(
            matrix.values, self._sample_site(name, self.priors.get_coefficient_prior(name, matrix), terms)
        )

    def sample_group_part(self, columns: tuple[str, ...], blocks: list[EffectBlock]) -> jax.Array:
        prefix = "_".join([self.design.name, *columns])
        matrices, block_sizes = [self.design.build_matrix(block.terms) for block in blocks], []
        for block, (_, labels, _) in zip(blocks, matrices, strict=True):
            block_sizes += [len(labels)] if block.is_correlated else [1] * len(labels)
        matrix = DesignMatrix(
            np.hstack([matrix.values for matrix in matrices]),
            [label for matrix in matrices for label in matrix.labels],
            [term_name for matrix in matrices for term_name in matrix.term_names],
        )
        terms = self._create_levels(f"{prefix}_term", matrix.labels)
        codes, members = self.design.factorize_group(columns)
        members = members._replace(inner_axes=(terms,))
        sd = self._sample_site(f"{prefix}_sd", self.priors.get_sd_prior(f"{prefix}_sd", matrix), terms)
        cholesky = self._sample_cholesky(prefix, matrix.labels, block_sizes) if max(block_sizes) > 1 else None
        z_prior = dist.Normal().expand((len(members.labels), len(matrix.labels))).to_event()
        z = self._sample_site(f"{prefix}_z", z_prior, members._replace(is_standardized=True))
        effects = sd * (z if cholesky is None else z @ cholesky.T)
        with AttachLevels(members):
            numpyro.deterministic(f"{prefix}_effects", effects)
        return (effects[codes] * matrix.values).sum(-1)

    def _sample_cholesky(self, prefix: str, labels: list[str], block_sizes: list[int]) -> jax.Array:
        """Return the Cholesky factor of a block-diagonal correlation matrix, with an LKJ prior on each block.

        The parameters are the partial correlations of a C-vine, which have independent beta priors
        (Lewandowski, Kurowicka and Joe, 2009). Unlike a matrix, they have no constant elements.
        """
        block_ends = np.repeat(np.cumsum(block_sizes), block_sizes)
        rows, columns = np.tril_indices(len(labels), -1)
        is_free = rows < block_ends[columns]
        rows, columns = rows[is_free], columns[is_free]
        pair_labels = [f"{labels[column]}, {labels[row]}" for row, column in zip(rows, columns, strict=True)]
        name, pairs = (
            f"{prefix}_correlations",
            Levels(f"{prefix}_term_pair", [*pair_labels], is_exhaustive=True),
        )
        concentration = self.priors.get_lkj_concentration(name, max(block_sizes))
        concentrations = concentration + (block_ends[columns] - columns - 2) / 2
        to_correlation = AffineTransform(-1.0, 2.0, constraints.unit_interval)
        prior = dist.TransformedDistribution(dist.Beta(concentrations, concentrations), to_correlation)
        # In a block of two effects, the partial correlation is the correlation.
        is_partial = max(block_sizes) > 2
        values = self._sample_site(
            f"{prefix}_partial_correlations" if is_partial else name, prior.to_event(), pairs
        )
        cholesky = cast(
            jax.Array, signed_stick_breaking_tril(jnp.zeros(len(is_free)).at[is_free].set(values))
        )
        if is_partial:
            with AttachLevels(pairs):
                numpyro.deterministic(name, (cholesky @ cholesky.T)[rows, columns])
        return cholesky
