"""`gricean comparison-class`."""

from pathlib import Path
from typing import Annotated, cast

import typer

from .output import Format, FormatOption, write_table


def run_comparison_class(
    alpha: Annotated[float, typer.Option(help="The speaker's rationality.")] = 5.0,
    bins: Annotated[float, typer.Option(help="Heights on the grid to each standard deviation.")] = 3,
    superordinate: Annotated[
        str, typer.Option(metavar="MEAN,SD", help="The heights of people in general.")
    ] = "0,1",
    category: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=MEAN,SD",
            help="A category's heights; repeat for more. By default basketball players (1,0.5), "
            "soccer players (0,0.5) and gymnasts (-1,0.5).",
        ),
    ] = None,
    grid: Annotated[
        str | None, typer.Option(metavar="HEIGHT,...", help="Your own heights, in place of --bins.")
    ] = None,
    continuous: Annotated[
        bool, typer.Option("--continuous", help="Use no grid: normal heights and uniform thresholds.")
    ] = False,
    class_prior: Annotated[float, typer.Option(help="P(superordinate) before anything is said.")] = 0.5,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save a bar chart, as .png, .svg or .pdf.")
    ] = None,
    format: FormatOption = Format.TABLE,
) -> None:
    """Infer whom a "tall" or "short" person is being compared with."""
    categories = _parse_categories(category or [])
    people = _parse_category("--superordinate", superordinate)
    heights = None if grid is None else _parse_numbers("--grid", grid)

    from .. import comparison_class as model

    table = model.predict(
        alpha,
        bins,
        people,
        categories or model.CATEGORIES,
        grid=heights,
        class_prior=class_prior,
        continuous=continuous,
    )
    if plot is not None:
        from matplotlib.figure import Figure

        figure = Figure(layout="constrained")
        model.plot(table, figure.subplots())
        figure.savefig(plot, format=plot.suffix[1:] or "png", dpi=150)
    if format is Format.TABLE:
        for name, word, _, height in table.head(2).itertuples(index=False):
            typer.echo(f'"{word}" said of {name}: expected height {height:.5f}')
        typer.echo()
    write_table(table, format)


def _parse_numbers(option: str, text: str) -> tuple[float, ...]:
    try:
        return tuple(float(part) for part in text.split(","))
    except ValueError:
        raise ValueError(
            f"{option} takes numbers with commas between them, such as 1,0.5, not {text!r}."
        ) from None


def _parse_category(option: str, text: str) -> tuple[float, float]:
    """Return a mean and a standard deviation. The model checks that there are two numbers."""
    return cast(tuple[float, float], _parse_numbers(option, text))


def _parse_categories(options: list[str]) -> dict[str, tuple[float, float]]:
    categories = {}
    for option in options:
        name, _, numbers = (part.strip() for part in option.rpartition("="))
        if not name:
            raise ValueError(f"--category takes NAME=MEAN,SD, such as jockeys=-2,0.5, not {option!r}.")
        if name in categories:
            raise ValueError(f"--category {name!r} is given twice. Give each category its own name.")
        categories[name] = _parse_category("--category", numbers)
    return categories
