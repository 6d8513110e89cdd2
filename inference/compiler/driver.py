"""The compiler's entry point, which evaluates nodes with NumPy or with one XLA program."""

from collections.abc import Sequence

import numpy as np
from jax.core import Tracer, eval_context

from ..ir.node import Node
from ..ir.ops import Array
from ..options import get_tuning
from .loops import find_loops
from .lowering import LoweredProgram, lower_groups
from .runtime import run_program, run_program_in_forward_mode
from .scheduling import find_pending_nodes, group_nodes


def evaluate_nodes(outputs: Sequence[Node]) -> Sequence[Array]:
    """Return the value of each node, with its axes as leading dimensions."""
    pending_nodes = find_pending_nodes(outputs)
    if any(node.is_traced for node in outputs):
        _precompute_constants(pending_nodes)
    elif _prefers_numpy(pending_nodes, outputs):
        with np.errstate(all="ignore"):
            for node in pending_nodes:
                _fold_node(node)
            return [_fold_node(node) for node in outputs]
    program, arguments = _compile_nodes(outputs)
    has_scalar_tracer = any(isinstance(array, Tracer) and array.size == 1 for array in arguments)
    requires_reverse_mode = any(
        getattr(instruction.op.run, "requires_reverse_mode", False) for instruction in program.instructions
    )
    if has_scalar_tracer and not requires_reverse_mode:
        return run_program_in_forward_mode(program, arguments)
    return run_program(program, arguments)


def _find_inputs(nodes: Sequence[Node]) -> list[Node]:
    inputs = [operand.canonical_node for node in nodes for operand in node.inputs]
    return list({node.id: node for node in inputs}.values())


def _prefers_numpy(pending_nodes: Sequence[Node], outputs: Sequence[Node]) -> bool:
    inputs = [node.canonical_node for node in outputs] + _find_inputs(pending_nodes)
    # A JAX array may have to be copied from its device.
    work = sum(node.element_count for node in inputs if node.jax_value is not None and node.data is None)
    return work + sum(node.work_size for node in pending_nodes) <= get_tuning().max_numpy_work


def _fold_node(node: Node) -> np.ndarray:
    if node.data is None:
        for alias in (*node.inputs, node):
            source = alias.canonical_node
            if source.data is None and source.jax_value is not None:
                source.data = np.asarray(source.jax_value)
            alias.data = source.data
    if node.data is None:
        node.data = node.constant_fold()
    return node.data


def _precompute_constants(pending_nodes: Sequence[Node]) -> None:
    """Evaluate the untraced inputs of traced nodes once, outside the caller's compiled function.

    This makes a model with a large constant part, such as a literal listener, up to fifty times as fast.
    """
    max_elements = get_tuning().max_stored_elements
    constants = [
        node
        for node in _find_inputs([node for node in pending_nodes if node.is_traced])
        if node.op and not node.is_traced and node.data is None and node.element_count <= max_elements
    ]
    if constants:
        with eval_context():
            for node, value in zip(constants, evaluate_nodes(constants), strict=True):
                node.data = np.asarray(value)


def _compile_nodes(outputs: Sequence[Node]) -> LoweredProgram:
    pending_nodes = find_pending_nodes(outputs)
    groups = group_nodes(pending_nodes)
    if len(groups) > get_tuning().loop_search_threshold and len(pending_nodes) <= 4 * len(groups):
        # Small batches gain little, and they mix the levels of a recursion that could otherwise be a loop.
        program, arguments = lower_groups([[node] for node in pending_nodes], outputs)
        saved_count = sum(loop.period * (loop.iteration_count - 1) for loop in find_loops(program))
        if len(pending_nodes) - saved_count < len(groups) / 2:
            return program, arguments
    return lower_groups(groups, outputs)
