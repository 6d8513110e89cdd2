"""The exception types, the limits that turn an infeasible computation into an error, and shared messages."""

import reprlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import jax


class ModelError(ValueError):
    """A `ValueError` for an invalid model or invalid data. Its text ends with the model calls in progress.

    Args:
        message: A description of the error and of its correction.
        line: The responsible source line, if it is not the line that raises the error.
    """

    def __init__(self, message: str, line: str = "") -> None:
        super().__init__(message)
        self.line = line
        self.model_traceback: list[str] = []

    def __str__(self) -> str:
        return "\n".join([self.args[0], *self.model_traceback])


class LimitError(ModelError):
    """A `ModelError` for a model that exceeds one of the `limits`. The message names the limit."""


PROGRAMMING_ERRORS = (ModelError, TypeError, NameError, AttributeError, ImportError, jax.errors.JAXIndexError)
"""Exceptions that indicate a bug in the model even on an execution of probability 0."""

abbreviate_value = reprlib.Repr(maxstring=60, maxother=60).repr


def suggest_literal_eval(value: object) -> str:
    """Return advice if `value` is the text of a tuple, list or dict, and otherwise an empty string."""
    if not (isinstance(value, str) and value[:1] + value[-1:] in ("()", "[]", "{}")):
        return ""
    return "That is text. Read such a column with pd.read_csv(..., converters={column: ast.literal_eval})."


type LimitName = Literal["paths", "calls", "choices", "sites", "depth", "elements", "integrals", "points"]

SAMPLING_ADVICE = "A model that is too large can be approximated with @infer(samples=10_000)."
_MAX_LISTED_SITES = 4


@dataclass(slots=True)
class Limits:
    """Sizes above which a model raises `LimitError`. Assign to change one: `limits.paths = 50_000_000`."""

    paths: int = 5_000_000
    """Executions that are enumerated sequentially, in one outermost call."""
    calls: int = 300_000
    """Nested calls with distinct arguments, in one outermost call."""
    choices: int = 1_000
    """Sequentially enumerated sites in one execution of one model."""
    sites: int = 25_000
    """Latent sites of any kind in one execution of one model."""
    depth: int = 25_000
    """Nested model calls in progress."""
    elements: int = 100_000_000
    """Elements of one array."""
    integrals: int = 4
    """Nesting depth of integrals and unbounded sums."""
    points: int = 100_000_000
    """Integrand evaluations of one integral, including the integrals nested in it."""


limits = Limits()


def make_limit_error(name: LimitName, problem: str, advice: str) -> LimitError:
    """Return the error for exceeding `limits.<name>`. `problem` is a clause, and `advice` whole sentences."""
    return LimitError(
        f"{problem}, past the limit of {getattr(limits, name):,}. {advice} {SAMPLING_ADVICE} "
        f"To continue anyway, increase gricean.inference.limits.{name}."
    )


def format_largest_sites(site_sizes: Iterable[tuple[str, int]]) -> str:
    sorted_sites = sorted(site_sizes, key=lambda site: -site[1])
    text = ", ".join(f"{name!r} ({size:,} values)" for name, size in sorted_sites[:_MAX_LISTED_SITES])
    omitted_count = len(sorted_sites) - _MAX_LISTED_SITES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
