"""Dataflow in a traced analysis: each output's dependencies, and the results that need nonzero evidence."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, Var, get_opaque_trace_state
from numpyro.primitives import Messenger

from ..diagnostics.errors import ModelError
from ..distributions.choice import bind_log_evidence


def find_dependencies[Key](jaxpr: Jaxpr, sources: Iterable[tuple[Key, object]]) -> list[set[Key]]:
    """Return, for each output of `jaxpr`, the keys of the variables in `sources` that it is computed from.

    Every output of an equation, such as a nested `jit`, is taken to depend on all of its inputs.
    """
    dependencies = {variable: {key} for key, variable in sources if isinstance(variable, Var)}

    def collect_keys(atoms: Iterable[object]) -> set[Key]:
        return {key for atom in atoms if isinstance(atom, Var) for key in dependencies.get(atom, ())}

    for equation in jaxpr.eqns:
        keys = collect_keys(equation.invars)
        for variable in equation.outvars if keys else ():
            dependencies[variable] = keys.union(dependencies.get(variable, ()))
    return [collect_keys([atom]) for atom in jaxpr.outvars]


class _TagLogEvidence(Messenger):
    """Binds the `log_evidence` of each traced result to a jaxpr variable that only user code can refer to."""

    def __init__(self) -> None:
        super().__init__()
        self.trace_state = get_opaque_trace_state()
        self.log_evidences: list[jax.Array] = []

    def process_message(self, msg: dict[str, Any]) -> None:
        # A tracer of a `scan` or `jit` within the analysis must not escape that transformation.
        if msg["type"] == "unchecked" and get_opaque_trace_state() == self.trace_state:
            with suppress(ModelError):  # MCMC has no estimate of the evidence, and raises if it is 0.
                self.log_evidences.append(checkpoint_name(msg["value"].log_evidence, "log_evidence"))
                bind_log_evidence(msg["value"], self.log_evidences[-1])


def find_possible_rows[T](run_analysis: Callable[[], tuple[T, object]]) -> tuple[T, list[jax.Array]]:
    """Trace `run_analysis`, and find the rows in which each `@infer` result has nonzero evidence.

    A lapse or a slider would give an impossible row a finite likelihood, so the caller must reject it. A
    result is exempt if its `log_evidence` flows into the likelihood, as the analysis then handles the case.

    Args:
        run_analysis: Returns a pytree of outputs, and a pytree of the terms of the likelihood.

    Returns:
        The outputs, and a mask of the possible rows for each result that is not exempt.
    """

    # Inlining keeps the equations visible to `find_dependencies` in the enclosing trace.
    @partial(jax.jit, inline=jax.Inline.JAX_EARLY)
    def run_tagged_analysis() -> tuple[list[jax.Array], list[jax.Array], T]:
        handler = _TagLogEvidence()
        with handler:
            outputs, log_probs = run_analysis()
        return handler.log_evidences, jax.tree.leaves(log_probs), outputs

    jaxpr = run_tagged_analysis.trace().jaxpr.jaxpr
    log_evidences, log_probs, outputs = run_tagged_analysis()
    result_count = len(log_evidences)
    dependencies = find_dependencies(jaxpr, enumerate(jaxpr.outvars[:result_count]))
    exempt = {index for keys in dependencies[result_count:][: len(log_probs)] for index in keys}
    return outputs, [value != -jnp.inf for index, value in enumerate(log_evidences) if index not in exempt]
