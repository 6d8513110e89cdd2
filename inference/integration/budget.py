"""Counts the points that an eager integration evaluates, enforces `limits.points`, and shows progress."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..diagnostics.errors import limits, make_limit_error
from ..diagnostics.progress import create_progress_bar

if TYPE_CHECKING:
    from tqdm import tqdm

DIMENSIONALITY_ADVICE = (
    "Quadrature supports only a few interacting continuous sites. Sample the others in a plain NumPyro "
    "function, pass them to the model as arguments, and use fit()."
)
_MIN_BUDGET_FRACTION_FOR_ESTIMATE = 0.01
"""The estimate overcounts duplicate inner integrals, so it applies after this fraction of the budget."""
_PROGRESS_DELAY_SECONDS = 2.0
_PROGRESS_FORMAT = "{desc}: {n:,.0f} points"  # Adaptive refinement has no known total.


@dataclass
class PointBudget:
    """The points that one outermost integral has evaluated, including those of its inner integrals."""

    description: str
    max_points: float
    start_time: float = field(default_factory=time.monotonic)
    point_count: float = 0
    pilot_weight: float | None = None
    """In a pilot run, the number of points of the full run that each evaluated point represents."""
    estimated_points: float = 0
    progress_bar: tqdm | None = None

    def add_points(self, count: float) -> None:
        """Count `count` points, and raise a `LimitError` if the total exceeds `max_points`."""
        if self.pilot_weight is not None:
            self.estimated_points += self.pilot_weight * count
            return
        self.point_count += count
        is_confirmed = self.point_count > _MIN_BUDGET_FRACTION_FOR_ESTIMATE * self.max_points
        if max(self.point_count, self.estimated_points if is_confirmed else 0) > self.max_points:
            amount = f"about {self.estimated_points:.0e}" if self.point_count <= self.max_points else "more"
            reason = f"{self.description} takes {amount} points"
            raise make_limit_error("points", reason, DIMENSIONALITY_ADVICE)
        if time.monotonic() - self.start_time > _PROGRESS_DELAY_SECONDS:
            if self.progress_bar is None:
                self.progress_bar = create_progress_bar(self.description, bar_format=_PROGRESS_FORMAT)
            self.progress_bar.update(self.point_count - self.progress_bar.n)


active_budget: ContextVar[PointBudget | None] = ContextVar("active_budget", default=None)


@contextmanager
def open_budget(site_names: tuple[str, ...], batch_size: int) -> Iterator[PointBudget | None]:
    """Yield a budget for a batch of integrals, or None if an enclosing integral's budget is active."""
    if active_budget.get() is not None:
        yield None
        return
    description = f"Integrating over {', '.join(map(repr, site_names))}"
    budget = PointBudget(description, limits.points * max(1, batch_size / 16))
    try:
        with active_budget.set(budget):
            yield budget
    finally:
        if budget.progress_bar is not None:
            budget.progress_bar.close()
