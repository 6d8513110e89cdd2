"""Tables on standard output, for people and for scripts."""

import json
import math
from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    import pandas as pd


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSON = "json"


FormatOption = Annotated[
    Format,
    typer.Option("--format", case_sensitive=False, help="A table to read, or csv or json for scripts."),
]


def write_table(table: "pd.DataFrame", format: Format) -> None:
    """Print `table`. csv and json keep every digit. Except in json, spaces separate a list's items."""
    from ..referents.files.cells import escape_formula, join_list

    def format_cell(cell: object, format_number: Callable[[float], str]) -> object:
        if not isinstance(cell, list):
            return cell
        is_numeric = all(isinstance(item, float) for item in cell)
        return " ".join(map(format_number, cell)) if is_numeric else join_list(cell)

    def format_csv_cell(cell: object) -> object:
        cell = format_cell(cell, repr)
        return escape_formula(cell) if isinstance(cell, str) else cell

    if format is Format.CSV:
        cells = table.map(format_csv_cell).rename(columns=escape_formula)
        typer.echo(cells.to_csv(index=False, lineterminator="\n"), nl=False)
    elif format is Format.JSON:
        # JSON has neither NaN nor infinity.
        is_finite = table.notna() & ~table.isin([math.inf, -math.inf])
        records = table.astype(object).where(is_finite, None).to_dict("records")
        typer.echo(json.dumps(records, indent=2, ensure_ascii=False))
    else:
        format_rounded = "{:.6f}".format
        typer.echo(
            table.map(lambda cell: format_cell(cell, format_rounded)).to_string(
                index=False, float_format=format_rounded
            )
        )
