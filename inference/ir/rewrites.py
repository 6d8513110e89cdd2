"""Rules that replace a primitive by a simpler node. A rule returns None if it does not apply."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from .graph import get_current_graph
from .indexing import reshape, stack_single_elements, take
from .node import Node
from .ops import ALIAS, Shape
from .primitives import BoundPrimitive, get_primitive_name


def _rewrite_slice(node: Node, starts: Sequence[Node | int], shape: Shape) -> Node | None:
    """Rewrite a slice such as `node[i, j]` as `take`, which can be batched and often only renames an axis."""
    indexed_dims = [dim for dim, size in enumerate(shape) if size == 1]
    permutation = indexed_dims + [dim for dim, size in enumerate(shape) if size == node.shape[dim] != 1]
    if len(permutation) < len(shape):
        return None
    graph = get_current_graph()
    if permutation != list(range(len(shape))):
        node = graph.lift_value(jnp.transpose(node, permutation))
    return reshape(take(node, *[graph.lift_value(starts[dim]) for dim in indexed_dims]), shape)


def _find_exponent(node: Node) -> Node | None:
    """Return `x` if `node` is `exp(x)`. It replaces `log(node)`, so that a small weight cannot underflow."""
    while node.op is ALIAS and node.inputs[0].axes == node.axes:
        node = node.inputs[0]
    return node.inputs[0] if get_primitive_name(node.op) == "exp" else None


def exceeds_float_range(node: Node) -> bool:
    """Return whether the untraced `node` is an `exp(x)` that underflows or overflows.

    Its data then cannot substitute for it, because `log(node)` still recovers `x`.
    """
    exponent = _find_exponent(node)
    if exponent is None:
        return False
    magnitudes = abs(exponent.get_concrete_value())
    return bool(((magnitudes > -np.log(jnp.finfo(node.dtype).tiny)) & (magnitudes < np.inf)).any())


def _select_constant_case(inputs: list[Node], call: BoundPrimitive) -> Node | None:
    """If one case is selected everywhere, drop the dependence on the variables of the other cases."""
    index = inputs[0].data
    if index is None or not index.size or not any(node.variables for node in inputs):
        return None
    return None if np.ptp(index.astype(int)) else inputs[1 + int(index.flat[0])]


REWRITE_RULES: dict[str, Callable[[list[Node], BoundPrimitive], Node | None]] = {
    "log": lambda args, call: _find_exponent(args[0]),
    "select_n": _select_constant_case,
    "convert_element_type": lambda args, call: args[0] if args[0].dtype == call.aval.dtype else None,
    **dict.fromkeys(
        ["concatenate", "stack"], lambda args, call: stack_single_elements(args, call.aval.shape)
    ),
    "squeeze": lambda args, call: reshape(args[0], call.aval.shape),
    "reshape": lambda args, call: None if call.params["dimensions"] else reshape(args[0], call.aval.shape),
    "dynamic_slice": lambda args, call: _rewrite_slice(args[0], args[1:], call.aval.shape),
    "slice": lambda args, call: _rewrite_slice(args[0], call.params["start_indices"], call.aval.shape),
}
