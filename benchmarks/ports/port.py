"""A port is one query of a published model, written in both Gricean and WebPPL."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gricean.inference import Choice, Model
from jax.typing import ArrayLike


@dataclass(frozen=True)
class Port:
    model: Model
    parameter_name: str
    """The numeric argument that `over`, `jit` and the gradient vary, and that WebPPL's `answer` receives."""
    parameter_value: float
    other_arguments: Mapping[str, object] = field(default_factory=dict)

    def call_model(self, parameter_value: ArrayLike) -> Choice:
        return self.model(**self.other_arguments, **{self.parameter_name: parameter_value})

    def call_model_over(self, parameter_values: Sequence[float]) -> Choice:
        return self.model.over({self.parameter_name: parameter_values}, **self.other_arguments)

    def compute_answer(self) -> list[tuple[object, float]]:
        """Return each value of the model's distribution, with its probability."""
        distribution = self.call_model(self.parameter_value)
        return list(zip(distribution.values, distribution.probs.tolist(), strict=True))
