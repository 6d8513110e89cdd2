"""Refuses the traced models whose sampled gradient would not converge to the exact one.

The gradient flows through continuous draws, with their noise fixed. That misses the probability that crosses
a discontinuity when a parameter changes.
"""

from collections.abc import Iterable, Iterator

from ..diagnostics.errors import ModelError
from ..ir.node import Node
from ..ir.primitives import STEP_PRIMITIVES, get_primitive_name
from ..ir.variables import VALIDITY_CHECK

_DISCONTINUOUS_PRIMITIVES = (*STEP_PRIMITIVES, "rem", "scan", "while", "cond")
"""Control flow may hide any other primitive."""
_SELECTING_PRIMITIVES = ("max", "min", "reduce_max", "reduce_min", "clamp")
"""Their result equals an operand with positive probability, so a test of its equality is a step."""


def iterate_traced_ancestors(outputs: Iterable[Node]) -> Iterator[Node]:
    """Yield the traced nodes that `outputs` depend on, other than through checks of their validity."""
    pending_nodes, visited_ids = list(outputs), set()
    while pending_nodes:
        node = pending_nodes.pop()
        if node.is_traced and node.id not in visited_ids and node.op is not VALIDITY_CHECK:
            visited_ids.add(node.id)
            pending_nodes += node.inputs
            yield node


def check_continuity(outputs: Iterable[Node], is_vectorized: bool = True) -> None:
    """Raise if `outputs` have a step whose location depends on both a draw and a traced number.

    If `is_vectorized`, only the nodes that have axes can depend on a draw.
    """
    for node in iterate_traced_ancestors(outputs):
        name = get_primitive_name(node.op)
        operands = [operand for operand in node.inputs if operand.is_traced and operand.dtype == float]
        if operands and (node.axes or not is_vectorized):
            has_ties = any(get_primitive_name(operand.op) in _SELECTING_PRIMITIVES for operand in operands)
            is_almost_constant = name == "is_finite" or (name in ("eq", "ne") and not has_ties)
            is_discrete = node.dtype != node.graph.float_dtype and not is_almost_constant
            if is_discrete or name in _DISCONTINUOUS_PRIMITIVES:
                raise make_gradient_error(f"applies the discontinuous operation {name!r} to")


def make_gradient_error(action: str) -> ModelError:
    return ModelError(
        f"Under jit, grad or fit, this model or query {action} a number that depends on a continuous draw, "
        "so its gradient may be wrong for any number of samples. Use only smooth jnp functions, such as "
        "jax.nn.log_sigmoid in a factor in place of a hard condition, or expectation() of a sigmoid in place "
        "of cdf(), or remove samples= to integrate."
    )
