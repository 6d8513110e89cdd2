"""The measurements of one tool on one case, and the comparison of the tools' answers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from .process import ProcessResult
from .workload import JAX

RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 1e-8, 1e-11


@dataclass
class Result:
    """A field is None if it was not measured."""

    answer: ArrayLike | None = None
    gradient: float | None = None
    first_seconds: float | None = None
    direct_seconds: float | None = None
    recompile_count: int | None = None
    compile_seconds: float | None = None
    jit_seconds: float | None = None
    gradient_seconds: float | None = None
    process_seconds: float | None = None
    import_seconds: float | None = None
    memory_bytes: float | None = None
    skip_reason: str | None = None
    failure: str | None = None
    """Why the process did not finish. Measurements emitted before the failure are kept."""

    @classmethod
    def from_process(cls, process: ProcessResult) -> Self:
        """Collect the measurements of `process`, whose names must be fields of this class."""
        return replace(cls(failure=process.failure), **process.measurements)


type ResultsByTool = Mapping[str, Result]


def find_disagreements(results: ResultsByTool) -> list[str]:
    """Compare each tool with hand-written JAX or, if that has no value, with the first tool that has one."""
    messages = []
    for quantity in ("answer", "gradient"):
        values = {tool: getattr(result, quantity) for tool, result in results.items()}
        values = {tool: np.asarray(value, float) for tool, value in values.items() if value is not None}
        reference_tool = JAX if JAX in values else next(iter(values), "")
        for tool, value in values.items():
            expected = values[reference_tool]
            if not np.isfinite(value).all():
                messages.append(f"{tool}'s {quantity} is not finite")
            elif value.shape != expected.shape:
                messages.append(
                    f"{tool}'s {quantity} has shape {value.shape}, {reference_tool}'s {expected.shape}"
                )
            elif not np.allclose(value, expected, rtol=RELATIVE_TOLERANCE, atol=ABSOLUTE_TOLERANCE):
                difference = np.abs(value - expected).max()
                messages.append(f"{tool}'s {quantity} differs from {reference_tool}'s by {difference:.1e}")
    return messages
