"""Deferred errors for operations that would raise in Python, such as `table[i]` with `i` out of range.

JAX returns an arbitrary value instead. That is not yet an error, because the value may be masked or belong to
a rejected execution. The result therefore gets an error mask, which propagates with the value. A float
evaluates to NaN where its mask is true, and concretizing a masked node raises the error.
"""

from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.lax import GatherScatterMode

from ..diagnostics.source_locations import get_current_line
from .graph import Graph
from .node import Node
from .numpy_rules import POINTWISE_PRIMITIVES
from .ops import ERROR_MASKED
from .primitives import LAYOUT_PRIMITIVES, Params
from .variables import mark_validity_check

_INDEX_MESSAGE = (
    "An index is out of range. Count from 0, limit it with jnp.clip, or mask the result with jnp.where"
)
_CONVERSION_MESSAGE = "A float that is infinite, NaN or too large is converted to an integer"


def get_error_mask(value: object) -> Node | None:
    return value.inputs[1] if type(value) is Node and value.op is ERROR_MASKED else None


def attach_error_mask(
    graph: Graph, result: Node, primitive: Primitive, inputs: list[Node], params: Params
) -> Node:
    """Return the `result` of `primitive`, masked where it raises an error or propagates one from `inputs`."""
    masks = []
    if primitive.name in _ERROR_CHECKS_BY_PRIMITIVE:
        find_errors, message = _ERROR_CHECKS_BY_PRIMITIVE[primitive.name]
        new_mask = find_errors([node.unmasked for node in inputs], params, result)
        if new_mask is not None:
            masks.append(new_mask)
            graph.error_mask_message = f"{message}:\n    {get_current_line()}"
    if graph.error_mask_message and any(node.op is ERROR_MASKED for node in inputs):
        masks.append(_propagate_masks(primitive, inputs, params))
    if not masks or not isinstance(result.dtype, np.dtype):
        return result
    mask = graph.lift_value(jnp.broadcast_to(reduce(jnp.logical_or, masks), result.shape))
    if not mask.is_traced and not mask.get_concrete_value().any():
        return result
    return graph.apply_op(ERROR_MASKED, [result, mark_validity_check(mask)], result.aval)


def _find_conversion_errors(inputs: list[Node], params: Params, result: Node) -> jax.Array | None:
    if not (jnp.issubdtype(inputs[0].dtype, jnp.floating) and jnp.issubdtype(result.dtype, jnp.integer)):
        return None
    bounds = np.iinfo(result.dtype)
    return _find_out_of_range(inputs[0], bounds.min - 0.999, bounds.max * (1 - 1e-15) + 0.999)


def _find_slice_errors(inputs: list[Node], params: Params, result: Node) -> jax.Array | None:
    dims = zip(inputs[1:], inputs[0].shape, result.shape, strict=True)
    masks = [_find_out_of_range(index, 0, size - 1) for index, size, slice_size in dims if slice_size == 1]
    masks = [mask for mask in masks if mask is not None]
    return reduce(jnp.logical_or, masks) if masks else None


def _find_gather_errors(inputs: list[Node], params: Params, result: Node) -> jax.Array | None:
    dims, mode, fill_value = params["dimension_numbers"], params["mode"], params["fill_value"]
    # Explicit clipping or filling is valid. By default, `jnp.take` fills with NaN or an extreme integer.
    is_default_fill = fill_value is None or fill_value != fill_value or abs(fill_value) >= 2**31 - 1
    if mode is GatherScatterMode.CLIP or (mode is GatherScatterMode.FILL_OR_DROP and not is_default_fill):
        return None
    max_indices = [inputs[0].shape[dim] - params["slice_sizes"][dim] for dim in dims.start_index_map]
    mask = _find_out_of_range(inputs[1], 0, np.array(max_indices))
    return None if mask is None else jnp.expand_dims(mask.any(-1), dims.offset_dims)


_ERROR_CHECKS_BY_PRIMITIVE = {
    "convert_element_type": (_find_conversion_errors, _CONVERSION_MESSAGE),
    "dynamic_slice": (_find_slice_errors, _INDEX_MESSAGE),
    "gather": (_find_gather_errors, _INDEX_MESSAGE),
}


def _find_out_of_range(node: Node, lower: float, upper: float | np.ndarray) -> jax.Array | None:
    """Return where `node` is outside `[lower, upper]`, or None if it is concrete and entirely inside."""
    data = None if node.is_traced else node.get_concrete_value()
    if data is not None and ((data >= lower) & (data <= upper)).all():
        return None
    return ~((node >= lower) & (node <= upper))


def _propagate_masks(primitive: Primitive, inputs: list[Node], params: Params) -> jax.Array:
    name, values = primitive.name, [node.unmasked for node in inputs]
    masks = [node.inputs[1] if node.op is ERROR_MASKED else jnp.zeros(node.shape, bool) for node in inputs]
    if name == "select_n":
        return masks[0] | lax.select_n(values[0], *masks[1:])
    if name in ("mul", "and") or (name == "or" and values[0].dtype == bool):
        # A valid absorbing element (0, or True for `or`) determines the result on its own.
        is_absorbing = [~mask & (value == (name == "or")) for value, mask in zip(values, masks, strict=True)]
        return (masks[0] | masks[1]) & ~(is_absorbing[0] | is_absorbing[1])
    if name in POINTWISE_PRIMITIVES:
        return reduce(jnp.logical_or, masks)
    if name in LAYOUT_PRIMITIVES or name in ("concatenate", "stack"):
        return primitive.bind(*masks, **primitive.get_bind_params(params))
    if name == "dynamic_slice":
        sliced_mask = lax.dynamic_slice(masks[0], values[1:], params["slice_sizes"])
        return reduce(jnp.logical_or, masks[1:], sliced_mask)
    if name.startswith("reduce_") and "axes" in params:
        return masks[0].any(params["axes"])
    return reduce(jnp.logical_or, [mask.any() for mask in masks])
