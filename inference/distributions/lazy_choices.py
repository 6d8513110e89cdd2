"""Maps the nodes of a finite result, as when a memoized result is reused on other axes."""

from collections.abc import Callable

from ..ir.node import Node
from ..sum_product.log_weights import LogWeight
from .choice import Choice, compute_cached_mean, create_lazy_choice, get_finite_measure, refine_choice
from .measure import Measure


def map_choice_nodes(
    choice: Choice,
    transform: Callable[[Node], Node],
    compute_full_support: Callable[[], Measure] | None = None,
) -> Choice:
    """Return the finite `choice` with each node replaced by `transform(node)`, which is applied lazily.

    If `compute_full_support` is given, it replaces that of the measure.
    """

    def map_measure() -> Measure:
        measure = get_finite_measure(choice).map_nodes(transform)
        if compute_full := compute_full_support:
            measure.compute_full_support = lambda: compute_full().to_finite()
        return measure

    def compute_mean() -> LogWeight:
        mean = compute_cached_mean(refine_choice(choice))
        return transform(mean) if type(mean) is Node else mean

    return create_lazy_choice(map_measure, compute_mean)
