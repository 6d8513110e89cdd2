"""One agent's values, and the effect of each of its sites on them."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import softmax

from ..diagnostics.errors import ModelError
from ..display.frames import create_value_frame
from ..distributions.columns import factorize_cells


class Column(NamedTuple):
    """A column of the table: the prior, a site, or the probability."""

    name: str
    kind: str
    line: str = ""


_PRIOR, _PROBABILITY = Column("prior", "prior"), Column("probability", "probability")


@dataclass(eq=False)
class Breakdown:
    values: list[object] = field(default_factory=list)
    log_weights: np.ndarray = field(default_factory=lambda: np.zeros((1, 0)))
    """A row with each value's weight under the prior, then a cumulative row after each of `factors`."""
    factors: list[Column] = field(default_factory=list)
    """The factor columns, including observations and `require`."""
    deterministic_values: dict[str, np.ndarray] = field(default_factory=dict)
    value_name: str = "value"
    """The axis label of values that have no fields."""

    @cached_property
    def fields(self) -> pd.DataFrame:
        return create_value_frame(self.values)

    @cached_property
    def columns(self) -> dict[Column, np.ndarray]:
        """The cells of each column. A repeated name, as of a second `require`, has a numeric suffix."""
        with np.errstate(all="ignore"):
            log_prior, log_posterior = self.log_weights[[0, -1]]
            # Executions that returned no value retain their prior mass, so `prior` may sum to less than 1.
            prior = np.exp(log_prior - max(np.logaddexp.reduce(log_prior), 0))
            probs = np.nan_to_num(softmax(log_posterior)) if log_posterior.size else log_posterior
            increments = np.round(np.diff(self.log_weights, axis=0), 12) + 0.0
        site_columns = [*zip(self.factors, increments, strict=True)]
        for name, cells in self.deterministic_values.items():
            site_columns.append((Column(name, "deterministic"), cells))
        columns, used_names = {_PRIOR: prior}, [_PRIOR.name, _PROBABILITY.name, *self.fields]
        for column, cells in site_columns:
            used_names.append(column.name)
            count = used_names.count(column.name)
            columns[column._replace(name=f"{column.name} ({count})") if count > 1 else column] = cells
        return columns | {_PROBABILITY: probs}

    @property
    def prior(self) -> np.ndarray:
        return self.columns[_PRIOR]

    @property
    def probs(self) -> np.ndarray:
        return self.columns[_PROBABILITY]

    def to_frame(self) -> pd.DataFrame:
        fields = self.fields.rename(columns={"prior": "value_prior", "probability": "value_probability"})
        numbers = pd.DataFrame({column.name: cells for column, cells in self.columns.items()})
        return pd.concat([fields, numbers], axis=1)

    def compute_marginal(self, name: Hashable) -> Breakdown:
        if name not in self.fields:
            raise ModelError(f"{name!r} is not a field. The fields are {', '.join(map(repr, self.fields))}.")
        codes, values = factorize_cells(self.fields[name])
        log_totals = np.full((len(values), len(self.log_weights)), -np.inf)
        np.logaddexp.at(log_totals, codes, self.log_weights.T)
        return Breakdown([{name: value} for value in values], log_totals.T, self.factors)

    def select_rows(self, rows: np.ndarray) -> Breakdown:
        cells = {name: cells[rows] for name, cells in self.deterministic_values.items()}
        values = [self.values[row] for row in rows]
        return Breakdown(values, self.log_weights[:, rows], self.factors, cells, self.value_name)
