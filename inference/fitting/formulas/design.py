"""Design matrices, coded by R's rules, with one row for each distinct row of the data."""

import math
from itertools import pairwise, product
from numbers import Real
from typing import NamedTuple, cast

import numpy as np
import pandas as pd

from ...diagnostics.errors import ModelError, abbreviate_value
from ...display.frames import create_label_series
from ...distributions.columnar import find_unique_rows
from ...distributions.columns import ColumnOrigin, describe_invalid_cell
from ..levels import Cell, Levels, combine_columns, factorize_labels, serialize_label
from .coding import VariableCoding
from .terms import CONTRASTS, MAX_COLUMN_COUNT, TRANSFORMS, Formula, Term, Variable


class DesignMatrix(NamedTuple):
    values: np.ndarray
    labels: list[str]
    """The name of each column, such as `condition[b]:x`."""
    term_names: list[str]
    """The term of each column, such as `condition:x`."""


class Design:
    """The columns of `data` that `formula` uses. Variables that `coding` lacks are coded and added to it.

    If `is_coding_missing`, the parameters were fitted to unknown rows, so no coding may depend on the rows.
    """

    def __init__(
        self,
        formula: Formula,
        data: pd.DataFrame,
        coding: dict[str, VariableCoding],
        is_coding_missing: bool = False,
    ) -> None:
        self.name, self.data, self.coding = formula.name, data, coding
        self.is_coding_missing = is_coding_missing
        terms = formula.terms + [
            term for blocks in formula.groups.values() for block in blocks for term in block.terms
        ]
        variables = [*dict.fromkeys(variable for term in terms for variable in term)]
        names = [variable.column for variable in variables] + [name for key in formula.groups for name in key]
        self.columns = {name: self._factorize_column(name) for name in dict.fromkeys(names)}
        codes = [np.zeros(len(data), int), *(codes for codes, _ in self.columns.values())]
        self.first_rows, self.row_codes = find_unique_rows(codes)
        self.variable_codings = {variable: self._resolve_coding(variable) for variable in variables}

    def _describe_column(self, name: str) -> str:
        return f"The column {name!r} in the formula for {self.name!r}"

    def _factorize_column(self, name: str) -> tuple[np.ndarray, Levels]:
        if (count := [*self.data.columns].count(name)) != 1:
            raise ModelError(
                f"{self._describe_column(name)} is {'duplicated in' if count else 'missing from'} the data. "
                f"The columns are {', '.join(map(repr, self.data.columns))}."
            )
        return factorize_labels(self._describe_column(name), self.data[name])

    def _resolve_coding(self, variable: Variable) -> VariableCoding:
        key = ", ".join(filter(None, variable))
        if key not in self.coding:
            self.coding[key] = self._infer_coding(variable)
        return self.coding[key]

    def _infer_coding(self, variable: Variable) -> VariableCoding:
        dtype, labels = self.data[variable.column].dtype, self.columns[variable.column][1].labels
        is_numeric = all(isinstance(label, Real) and not isinstance(label, bool) for label in labels)
        is_factor = variable.function in CONTRASTS or isinstance(dtype, pd.CategoricalDtype) or not is_numeric
        description = self._describe_column(variable.column)
        if dtype.kind in "mM" and variable.function not in CONTRASTS:
            raise ModelError(
                f"{description} has the dtype {dtype}. Convert it to numbers, as with .dt.total_seconds() "
                "for a duration, or put it in factor() for a coefficient for each value."
            )
        if variable.function in TRANSFORMS or not is_factor:
            if self.is_coding_missing and variable.function in ("center", "scale"):
                raise ModelError(
                    f"{description} is in {variable.function}(), but the draws do not store the fitted "
                    "data's mean and standard deviation. Pass the result of fit(), or transform the column "
                    "yourself with those statistics, both to fit and to predict."
                )
            values = self._read_numbers(variable)
            if variable.function == "scale" and len(labels) < 2:
                raise ModelError(f"{description} is constant, so scale() is undefined. Remove the term.")
            center = float(values.mean()) if variable.function in ("center", "scale") else 0.0
            return {
                "center": center,
                "scale": float(values.std(ddof=1)) if variable.function == "scale" else 1.0,
            }
        levels = [*map(serialize_label, labels)]
        if isinstance(dtype, pd.CategoricalDtype):
            categories = [*map(serialize_label, dtype.categories.tolist())]
            levels = categories if self.is_coding_missing else sorted(levels, key=categories.index)
        elif self.is_coding_missing:
            raise ModelError(
                f"{description} is a factor, but the draws do not store its levels. Pass the result of "
                "fit(), or make the column a pd.Categorical whose categories are the fitted data's levels. "
                "Sort them, unless the fitted column had an order of its own."
            )
        if not 2 <= len(levels) <= MAX_COLUMN_COUNT:
            raise ModelError(
                f"{description} is a factor with the levels {abbreviate_value(levels)}, but a factor needs "
                f"2 to {MAX_COLUMN_COUNT:,} levels. Check its dtype and the filter, or remove the term."
            )
        if variable.reference is not None and variable.reference not in levels:
            raise ModelError(
                f"{description} has no level {variable.reference!r}, only {abbreviate_value(levels)}."
            )
        return {"levels": sorted(levels, key=lambda level: level != variable.reference)}

    def _check_labels(self, name: str, is_valid: list[bool] | np.ndarray, reason: str) -> None:
        """Raise an error that locates the first label of the column `name` that is not valid."""
        if not np.all(is_valid):
            column, is_invalid = self.data[name], ~np.asarray(is_valid)[self.columns[name][0]]
            cell = describe_invalid_cell(column, column.to_numpy(object), is_invalid)
            raise ModelError(f"{self._describe_column(name)} has {cell}, {reason}.")

    def _read_numbers(self, variable: Variable) -> np.ndarray:
        """Return a number for each row of the data, before centering and scaling."""
        codes, levels = self.columns[variable.column]
        is_finite = [isinstance(label, Real) and math.isfinite(label) for label in levels.labels]
        self._check_labels(variable.column, is_finite, "but needs finite numbers")
        values = np.array(levels.labels, float)
        if "log" in (variable.function, variable.inner_function):
            self._check_labels(variable.column, values > 0, "but log() needs positive numbers")
            values = np.log(values)
        return values[codes]

    def _encode_variable(self, variable: Variable, uses_contrasts: bool) -> dict[str, np.ndarray]:
        """Return the variable's columns, by label."""
        coding = self.variable_codings[variable]
        if "levels" not in coding:
            values = self._read_numbers(variable)[self.first_rows]
            return {variable.name: (values - coding.get("center", 0)) / coding.get("scale", 1)}
        levels, (codes, column_levels) = coding["levels"], self.columns[variable.column]
        indices = pd.Index(levels).get_indexer(pd.Index([*map(serialize_label, column_levels.labels)]))
        reason = (
            f"which is not among the fitted levels, {abbreviate_value(levels)}. Omit those rows, or fit again"
        )
        self._check_labels(variable.column, indices >= 0, reason)
        names, matrix = (
            build_contrasts(variable.function, levels) if uses_contrasts else (levels, np.eye(len(levels)))
        )
        columns = matrix[indices[codes[self.first_rows]]].T
        return {f"{variable.name}[{name}]": column for name, column in zip(names, columns, strict=True)}

    def build_matrix(self, terms: list[Term]) -> DesignMatrix:
        """Return the columns of `terms`, which are sorted by degree.

        As in R, a factor has contrasts if an earlier term contains the rest of its term. Otherwise it has a
        column for each level, and so does the first factor of a formula without an intercept.
        """
        columns, labels, term_names, needs_intercept = [], [], [], () not in terms
        for index, term in enumerate(terms):
            encoded_variables = []
            for variable in term:
                margin = {*term} - {variable}
                uses_contrasts = not margin or any(margin <= {*earlier} for earlier in terms[:index])
                if needs_intercept and "levels" in self.variable_codings[variable]:
                    uses_contrasts = needs_intercept = False
                encoded_variables.append(self._encode_variable(variable, uses_contrasts).items())
            term_name = ":".join(variable.name for variable in term) or "Intercept"
            if len(labels) + math.prod(map(len, encoded_variables)) > MAX_COLUMN_COUNT:
                raise ModelError(
                    f"With the term {term_name!r}, the formula for {self.name!r} has more than "
                    f"{MAX_COLUMN_COUNT:,} coefficients. Check that numeric columns have a numeric dtype."
                )
            # The first variable varies fastest, as in R.
            for items in product(*reversed(encoded_variables)):
                columns.append(
                    math.prod((column for _, column in items), start=np.ones(len(self.first_rows)))
                )
                labels.append(":".join(label for label, _ in reversed(items)) or term_name)
                term_names.append(term_name)
        return DesignMatrix(np.stack(columns, axis=1), labels, term_names)

    def factorize_group(self, names: tuple[str, ...]) -> tuple[np.ndarray, Levels]:
        """Return each distinct row's index among the labels of a grouping, and those labels."""
        description = self._describe_column(":".join(names))
        column, column_names = combine_columns(description, self.data[[*names]].iloc[self.first_rows])
        codes, levels = factorize_labels(description, column)
        return codes, levels._replace(columns=column_names)

    def create_origin(self) -> ColumnOrigin:
        """Return each row's labels and the data's index, with which `over` checks the order of the rows."""
        columns = [
            [levels.labels[code] for code in codes[self.first_rows]]
            for codes, levels in self.columns.values()
        ]
        cells = columns[0] if len(columns) == 1 else [*map(Cell, zip(*columns, strict=True))] or ["Intercept"]
        name = "_".join(self.columns) or f"{self.name}_term"
        labels = cast(pd.Series, create_label_series(cells).iloc[self.row_codes])
        return ColumnOrigin(name, labels.set_axis(self.data.index).rename(name), self.row_codes)


def build_contrasts(kind: str, levels: list[str]) -> tuple[list[str], np.ndarray]:
    """Return the names of the contrasts, and R's matrix `contr.<kind>`, which has a row for each level."""
    count = len(levels)
    row, column = np.indices((count, count - 1))
    match kind:
        case "sum":
            return [f"sum {level}" for level in levels[:-1]], 1.0 * (row == column) - (row == count - 1)
        case "helmert":
            return [f"helmert {level}" for level in levels[1:]], 1.0 * row * (row == column + 1) - (
                row <= column
            )
        case "sdif":
            names = [f"{level} - {previous}" for previous, level in pairwise(levels)]
            return names, (column + 1) / count - (row <= column)
        case "poly":
            basis, triangle = np.linalg.qr(
                np.polynomial.legendre.legvander(np.linspace(-1, 1, count), count - 1)
            )
            return [f"poly {degree}" for degree in range(1, count)], (basis * np.sign(np.diag(triangle)))[
                :, 1:
            ]
    return levels[1:], 1.0 * (row == column + 1)
