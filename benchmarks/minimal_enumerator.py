"""The least work that replaying a Python function through NumPyro's primitives can do: a lower bound on time.

It supports only finite sites over lists, float weights and memoization by hashable arguments, and has no
validation. `import_with_minimal_enumerator` runs the unmodified source of a Gricean model on it.
"""

import importlib.util
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import numpy as np
import numpyro
from numpyro.distributions import Distribution
from numpyro.primitives import Message, Messenger, apply_stack


class ExecutionRejected(BaseException):
    """The current execution has probability 0."""


class Choice(Distribution):
    def __init__(self, values: Sequence[Hashable], weights: Sequence[float] | None = None) -> None:
        self.values, self.weights = values, weights

    def list_options(self) -> list[tuple[Hashable, float]]:
        weights = self.weights or [1.0] * len(self.values)
        total = sum(weights)
        return [
            (x, math.log(weight / total)) for x, weight in zip(self.values, weights, strict=True) if weight
        ]

    def log_prob(self, value: Hashable) -> float:
        return dict(self.list_options()).get(value, -math.inf)

    def expectation(self, function: Callable[..., float]) -> float:
        return sum(function(value) * math.exp(log_prob) for value, log_prob in self.list_options())

    @property
    def mean(self) -> float:
        return self.expectation(float)

    @cached_property
    def cache_key(self) -> Hashable:
        """Rounded, so that equal beliefs that were computed in different orders share a cache entry."""
        return tuple((value, round(log_prob, 11)) for value, log_prob in self.list_options())

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Choice) and self.cache_key == other.cache_key


class Posterior(Choice):
    def __init__(self, weights: Mapping[Hashable, float]) -> None:
        total = sum(weights.values())
        self.log_probs = {value: math.log(weight / total) for value, weight in weights.items() if weight}

    def list_options(self) -> list[tuple[Hashable, float]]:
        return list(self.log_probs.items())

    def log_prob(self, value: Hashable) -> float:
        return self.log_probs.get(value, -math.inf)

    def prob(self, value: Hashable | np.ndarray) -> np.ndarray:
        return np.exp(
            [self.log_prob(x) for x in value] if isinstance(value, np.ndarray) else self.log_prob(value)
        )

    def expectation(self, function: Callable[..., float]) -> float:
        return sum(function(value) * math.exp(log_prob) for value, log_prob in self.log_probs.items())


class PosteriorBatch(list[Posterior]):
    def prob(self, value: Hashable) -> np.ndarray:
        return np.array([posterior.prob(value) for posterior in self])


class Enumerator(Messenger):
    def __init__(self) -> None:
        self.choice_points: list[list] = []

    def process_message(self, message: Message) -> None:
        message["stop"] = True
        if message["type"] == "factor":
            log_weight = message["value"]
        elif message["value"] is not None:
            log_weight = message["fn"].log_prob(message["value"])
        else:
            if self.site_index == len(self.choice_points):
                self.choice_points.append([message["fn"].list_options(), 0])
            options, option_index = self.choice_points[self.site_index]
            message["value"], log_weight = options[option_index]
            self.site_index += 1
        require(log_weight != -math.inf)
        self.log_weight += log_weight

    def enumerate_executions(
        self, function: Callable[..., Hashable], arguments: Sequence[object]
    ) -> Posterior:
        weights: dict[Hashable, float] = {}
        stack = self.choice_points
        with self:
            while True:
                self.site_index, self.log_weight = 0, 0.0
                try:
                    value = function(*arguments)
                    weights[value] = weights.get(value, 0.0) + math.exp(self.log_weight)
                except ExecutionRejected:
                    pass
                while stack and stack[-1][1] == len(stack[-1][0]) - 1:
                    stack.pop()
                if not stack:
                    break
                stack[-1][1] += 1
        return Posterior(weights)


_caches: list[dict[Hashable, Posterior]] = []


def infer(function: Callable[..., Hashable]) -> Callable[..., Posterior]:
    cache: dict[Hashable, Posterior] = {}
    _caches.append(cache)

    def call_model(*arguments: object) -> Posterior:
        key = tuple(
            tuple(x.items()) if type(x) is dict else tuple(x) if type(x) is list else x for x in arguments
        )
        if key not in cache:
            cache[key] = Enumerator().enumerate_executions(function, arguments)
        return cache[key]

    def call_on_rows(columns: Mapping[str, Sequence[object]], **constants: object) -> PosteriorBatch:
        """The keys of `columns`, followed by those of `constants`, must be in the order of the parameters."""
        return PosteriorBatch(
            call_model(*row, *constants.values()) for row in zip(*columns.values(), strict=True)
        )

    vars(call_model)["over"] = call_on_rows
    return call_model


def factor(name: str, log_weight: float) -> None:
    """Replaces `numpyro.factor`, which allocates a JAX array on each call."""
    apply_stack({"type": "factor", "name": name, "value": log_weight})


def require(condition: object) -> None:
    if not condition:
        raise ExecutionRejected


def import_with_minimal_enumerator(module_name: str) -> ModuleType:
    """Execute a separate copy of a module, with this module's primitives in place of Gricean's."""
    spec = importlib.util.find_spec(module_name)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    with patch.multiple("gricean.inference", Choice=Choice, infer=infer, require=require):
        spec.loader.exec_module(module)
    vars(module).update(
        numpyro=SimpleNamespace(sample=numpyro.sample, factor=factor),
        dist=SimpleNamespace(Bernoulli=lambda probability: Choice([0, 1], [1 - probability, probability])),
    )
    return module


def create_minimal_builder(
    workload_module: str, **model_modules: str
) -> Callable[..., Callable[..., object]]:
    """Return the `build_gricean` of `workload_module`, running on the minimal enumerator.

    Args:
        workload_module: The name of the workload's module.
        **model_modules: For each of its global variables that holds a module of models, that module's name.
    """

    def build_query(**parameters: object) -> Callable[..., object]:
        module = import_with_minimal_enumerator(workload_module)
        vars(module).update({name: import_with_minimal_enumerator(x) for name, x in model_modules.items()})
        query = module.build_gricean(**parameters)

        def run_query(alpha: float) -> object:
            for cache in _caches:  # As in Gricean, results are memoized within one query only.
                cache.clear()
            return query(alpha)

        return run_query

    return build_query
