"""A workload is one query, implemented in several tools and run at several sizes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from jax.typing import ArrayLike

GRICEAN, MINIMAL, MEMO, JAX, WEBPPL = TOOLS = ("gricean", "minimal", "memo", "jax", "webppl")

type Query = Callable[..., ArrayLike]
"""Maps alpha and the workload's data to an array, whose layout is the same for every tool."""


@dataclass(frozen=True)
class Case:
    """One size or variant of a workload."""

    name: str
    parameters: Mapping[str, object]
    small: bool = False
    webppl: bool = False
    """Whether to run the WebPPL program on this case."""


@dataclass(frozen=True)
class Workload:
    """Each callable field takes a case's `parameters` as keyword arguments."""

    cases: Sequence[Case]
    builders: Mapping[str, Callable[..., Query]]
    """For each Python tool, the function that builds its query."""
    alpha: float
    build_data: Callable[..., tuple[ArrayLike, ...]] = lambda **parameters: ()
    """Returns arrays to pass after alpha on every call, so that no compiler can constant-fold them."""
    webppl_file: str | None = None
    """The file in `workloads/` that defines `answer(alpha)`."""
    build_webppl_inputs: Callable[..., Mapping[str, object]] = dict
    """Returns the value of that program's variable `inputs`."""
    unsupported_tools: Mapping[str, str] = field(default_factory=dict)
    """For each tool that cannot express the model, the reason."""
    is_sequential: bool = False
    """Whether the agents plan or learn over time steps. Such workloads have separate targets."""

    def list_tools(self, case: Case) -> list[str]:
        return [*self.builders, *self.unsupported_tools, *[WEBPPL] * case.webppl]
