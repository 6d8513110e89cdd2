"""Opens a graph that is connected to the compiler, and evaluates its nodes."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import cast

import jax
import numpy as np
from jax.extend.core import set_current_trace

from ..ir.graph import Graph, is_opaque, is_recording
from ..ir.node import Node, get_axes
from ..ir.operators import install_node_operators
from ..ir.tracing import NamedAxisTrace
from ..ir.user_code import run_as_engine_code, running_code
from ..options import Options, get_tuning
from .driver import evaluate_nodes

type ContextFactory = Callable[[], AbstractContextManager[object]]

_RECORDING_LOCK = threading.RLock()
"""Held while a graph is open, because patches and snapshots change state that all threads share."""
_GRAPH_CONTEXTS: list[ContextFactory] = []

install_node_operators()


@dataclass
class ErrorPolicy:
    """The error handling of one graph, which `Graph.get_state` stores."""

    defer_errors: bool = False
    """Whether results may still be discarded, so that an invalid result must not raise immediately."""


def register_graph_context[F: ContextFactory](create_context: F) -> F:
    """Decorate a function that returns a context manager, which is then entered for every graph."""
    _GRAPH_CONTEXTS.append(create_context)
    return create_context


@contextmanager
def open_graph(options: Options | None = None, max_folded_elements: int | None = None) -> Iterator[Graph]:
    """Record all JAX operations in a new graph. `max_folded_elements` overrides the active `Tuning`."""
    max_folded_elements = max_folded_elements or get_tuning().max_folded_elements
    graph = NamedAxisTrace(evaluate_nodes, options or Options(), max_folded_elements)
    # Rejected positions may hold invalid numbers, so NumPy must not warn. Other positions are checked.
    with _RECORDING_LOCK, set_current_trace(graph), graph.exit_stack, np.errstate(all="ignore"):
        for create_context in _GRAPH_CONTEXTS:
            graph.exit_stack.enter_context(create_context())
        yield graph


def evaluate_tree[T](tree: T, graph: Graph) -> T:
    """Replace the nodes in a pytree by their values. Already evaluated nodes become NumPy arrays."""
    leaves, treedef = jax.tree.flatten(tree)
    nodes = [leaf for leaf in leaves if type(leaf) is Node and (leaf.graph is graph or leaf.graph.is_closed)]
    pending_nodes = [node for node in nodes if node.data is None and node.op]
    with set_current_trace(graph.outer_trace):
        results = graph.evaluate_nodes(pending_nodes) if pending_nodes else []
    values = {node.id: node.jax_value if node.data is None else node.data for node in nodes}
    values.update(zip([node.id for node in pending_nodes], results, strict=True))
    return treedef.unflatten([values.get(leaf.id, leaf) if type(leaf) is Node else leaf for leaf in leaves])


@run_as_engine_code
def call_in_graph[**P, R](function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `function` in the current graph. Without a graph, open one and evaluate the result."""
    if is_recording():
        return function(*args, **kwargs)
    with open_graph() as graph:
        return evaluate_tree(function(*args, **kwargs), graph)


def run_in_graph[**P](function: Callable[P, object]) -> Callable[P, jax.Array]:
    """Decorate a numeric `function` that needs a graph, so that it returns a JAX array outside a model."""

    @wraps(function)
    def call_function(*args: P.args, **kwargs: P.kwargs) -> object:
        if not is_recording():
            result = call_in_graph(function, *args, **kwargs)
            # `jnp.asarray` would compile a program for each shape.
            return result if isinstance(result, jax.Array) else jax.device_put(result, may_alias=False)
        was_user, running_code.is_user = running_code.is_user, False
        try:
            result = function(*args, **kwargs)
        finally:
            running_code.is_user = was_user
        if was_user and running_code.needs_python_numbers and _is_concrete_scalar(result):
            return np.asarray(result).item()
        # Unlike a Python float, a NumPy float divides by zero as JAX does, so `jit` gives the same result.
        return np.float64(result) if type(result) is float else result

    return cast("Callable[P, jax.Array]", call_function)


def _is_concrete_scalar(value: object) -> bool:
    return not (getattr(value, "shape", ()) or get_axes(value) or is_opaque(value))
