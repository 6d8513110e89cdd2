"""Closed subgraphs, which repeat the operations on some variables with other arguments."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from types import ModuleType
from typing import NamedTuple

import numpy as np
from jax.core import ShapedArray

from .axes import Axes, Axis, align_dims, count_positions, get_axis_sizes, merge_axes
from .graph import get_current_graph
from .indexing import BROADCAST, apply_variadic, flatten_axes, unflatten_axes
from .node import NO_VARIABLES, Node
from .ops import ALIAS, ERROR_MASKED, Array, Backend, Op
from .variables import find_ancestors

_MAX_COMPARISONS = 16
"""`find_possible_values` evaluates all combinations of at most this many comparisons."""
_NAN_MASKED = Op(*ERROR_MASKED)
"""Computes the same values as `ERROR_MASKED`, but is not identical to it, and so never raises."""


class SubgraphInstruction(NamedTuple):
    op: Op
    inputs: tuple[int, ...]
    aval: ShapedArray
    broadcast_axes: Axes
    axes: Axes


class _Instantiation(NamedTuple):
    outputs: list[Node]
    error_estimates: list[Node]


class _Instantiations(dict[Hashable, _Instantiation]):
    """The results of `Subgraph.add_to_graph`, by the subgraph and the ids of its arguments."""


@dataclass(frozen=True)
class Subgraph:
    """A hashable function that belongs to no graph, like a jaxpr.

    Its arguments are the parameters, followed by the captured inputs. Instructions refer to values by index:
    first the arguments, then the result of each instruction.

    Only the inner axes, which no output has, are named. They are flattened into an argument's first
    dimension. The subgraph broadcasts over any other axes of the arguments.
    """

    inner_axes: tuple[Axes, ...]
    """The inner axes of each argument."""
    instructions: tuple[SubgraphInstruction, ...]
    outputs: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.inner_axes, self.instructions, self.outputs))

    @cached_property
    def max_element_count(self) -> int:
        """The size of the largest intermediate array, for one position along the outer axes."""
        sizes = [count_positions(step.broadcast_axes) * prod(step.aval.shape) for step in self.instructions]
        return max([1, *sizes])

    @classmethod
    def from_outputs(cls, outputs: Sequence[Node], parameters: Sequence[Node]) -> tuple[Subgraph, list[Node]]:
        """Return the subgraph that computes `outputs` from `parameters`, and its captured inputs."""
        body, captured = _find_body(outputs, parameters)
        outer_axes = {axis for node in outputs for axis in node.axes}
        body_axes = [axis for node in body for axis in node.broadcast_axes if axis not in outer_axes]
        local_axes = {axis: Axis(level, axis.size) for level, axis in enumerate(dict.fromkeys(body_axes), 1)}

        def rename_axes(axes: Axes) -> Axes:
            return tuple([local_axes[axis] for axis in axes if axis in local_axes])

        inner_axes = (*[()] * len(parameters), *[rename_axes(node.axes) for node in captured])
        indices = {node.id: index for index, node in enumerate([*parameters, *captured])}
        instructions = []
        for node in body:
            assert node.op is not None
            inputs = tuple([indices[source.id] for source in node.inputs])
            if node.op is ALIAS or node.op is BROADCAST:
                indices[node.id] = inputs[0]
                continue
            indices[node.id] = len(inner_axes) + len(instructions)
            op = _NAN_MASKED if node.op is ERROR_MASKED else node.op
            broadcast_axes, axes = rename_axes(node.broadcast_axes), rename_axes(node.axes)
            instructions.append(SubgraphInstruction(op, inputs, node.aval, broadcast_axes, axes))
        for index, node in enumerate(captured):
            axes = tuple(axis for axis in node.axes if axis in local_axes)
            captured[index] = flatten_axes(node, axes) if axes else node
        return cls(inner_axes, tuple(instructions), tuple([indices[node.id] for node in outputs])), captured

    def add_to_graph(self, arguments: Sequence[Node]) -> list[Node]:
        """Apply the instructions to `arguments` on the current graph, and return the outputs.

        If an operation's `run` has a method `add_to_graph(inputs)`, that method creates its node.
        """
        graph = get_current_graph()
        instantiations, key = graph.get_state(_Instantiations), (self, *[node.id for node in arguments])
        if key in instantiations:
            graph.error_estimates += instantiations[key].error_estimates
            return instantiations[key].outputs
        estimate_count = len(graph.error_estimates)
        graph_axes: dict[Axis, Axis] = {}

        def rename_axes(axes: Axes) -> Axes:
            for axis in set(axes) - graph_axes.keys():
                graph_axes[axis] = graph.create_unique_axis("an inner site", axis.size)
            return tuple([graph_axes[axis] for axis in axes])

        values = [
            unflatten_axes(node, rename_axes(axes)) if axes else node
            for node, axes in zip(arguments, self.inner_axes, strict=True)
        ]
        for op, input_indices, aval, broadcast_axes, axes in self.instructions:
            inputs = [values[index] for index in input_indices]
            broadcast_axes, axes = rename_axes(broadcast_axes), rename_axes(axes)
            if op.is_variadic:
                values.append(apply_variadic(op, inputs, aval.shape))
            elif add_to_graph := getattr(op.run, "add_to_graph", None):
                values.append(add_to_graph(inputs))
            else:
                input_axes = merge_axes([node.axes for node in inputs])
                outer_axes = tuple(axis for axis in input_axes if axis not in broadcast_axes)
                broadcast_axes, axes = outer_axes + broadcast_axes, outer_axes + axes
                values.append(graph.apply_op(op, inputs, aval, broadcast_axes, axes))
        outputs = [values[index] for index in self.outputs]
        instantiations[key] = _Instantiation(outputs, graph.error_estimates[estimate_count:])
        return outputs

    def evaluate_arrays(
        self, xp: ModuleType, arguments: Sequence[Array], has_tangent: bool = False
    ) -> list[Array]:
        """Return the outputs for `arguments` that have two leading batch dimensions, which broadcast."""
        values = [
            (array.reshape(array.shape[:2] + get_axis_sizes(axes) + array.shape[3:]) if axes else array, axes)
            for array, axes in zip(arguments, self.inner_axes, strict=True)
        ]
        for step_index, instruction in enumerate(self.instructions):
            op, input_indices, aval, broadcast_axes, result_axes = instruction
            rank, ndim = 2 + len(broadcast_axes), len(aval.shape) if op.is_pointwise else 0
            inputs = [
                align_dims(array, [0, 1, *[2 + broadcast_axes.index(axis) for axis in axes]], rank, ndim)
                if broadcast_axes or ndim
                else array
                for array, axes in map(values.__getitem__, input_indices)
            ]
            batch_shape = tuple([max(array.shape[dim] for array in inputs) for dim in (0, 1)])
            if op.is_variadic:
                leading_shape = batch_shape + get_axis_sizes(broadcast_axes)
                inputs = [xp.broadcast_to(array, leading_shape + array.shape[rank:]) for array in inputs]
                # NumPy is slow to reduce a short contiguous dimension, so the stacked one stays outermost.
                inputs = [xp.moveaxis(xp.stack(inputs), 0, rank)]
            tangent_flags = tuple([has_tangent and array.dtype.kind == "f" for array in inputs])
            backend = Backend(xp, rank, tangent_flags, step_index)
            result = xp.asarray(op.run(backend, *inputs, *op.params), aval.dtype)
            shape = batch_shape + get_axis_sizes(result_axes) + aval.shape
            values.append((result if result.shape == shape else xp.broadcast_to(result, shape), result_axes))
        return [values[index][0] for index in self.outputs]

    def prune_outputs(
        self, output_count: int, get_inputs: Callable[[SubgraphInstruction], tuple[int, ...]]
    ) -> Subgraph:
        """Return the subgraph of the first `output_count` outputs, with dependencies from `get_inputs`."""
        argument_count, outputs = len(self.inner_axes), self.outputs[:output_count]
        indexed_instructions = list(enumerate(self.instructions, argument_count))
        live_indices = {*range(argument_count), *outputs}
        for index, instruction in reversed(indexed_instructions):
            if index in live_indices:
                live_indices.update(get_inputs(instruction))
        new_indices = {old_index: index for index, old_index in enumerate(sorted(live_indices))}
        instructions = [
            instruction._replace(inputs=tuple(new_indices[source] for source in get_inputs(instruction)))
            for index, instruction in indexed_instructions
            if index in live_indices
        ]
        return Subgraph(self.inner_axes, tuple(instructions), tuple(new_indices[index] for index in outputs))


def _find_body(outputs: Sequence[Node], parameters: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """Return the nodes that depend on `parameters`, and the other nodes that the subgraph captures."""
    parameter_ids = {node.id for node in parameters}
    variables = NO_VARIABLES.union(*[node.variables for node in parameters])
    body, dependent_ids = [], set(parameter_ids)
    nodes = find_ancestors(outputs, variables, lambda node: () if node.id in parameter_ids else node.inputs)
    for node in nodes:
        if node.id not in parameter_ids and any(source.id in dependent_ids for source in node.inputs):
            body.append(node)
            dependent_ids.add(node.id)
    operands = [*[source for node in body for source in node.inputs], *outputs]
    return body, list({node.id: node for node in operands if node.id not in dependent_ids}.values())


def substitute_nodes(
    outputs: Sequence[Node], originals: Sequence[Node], replacements: Sequence[Node]
) -> list[Node]:
    subgraph, captured = Subgraph.from_outputs(outputs, originals)
    return subgraph.add_to_graph([*replacements, *captured])


def find_possible_values(node: Node) -> Sequence[float] | None:
    """Return the range of a scalar that depends on variables only through a few comparisons, or else None."""
    if node.shape:
        return None
    if node.dtype == bool:
        return [False, True]
    ancestors = find_ancestors([node], node.variables, lambda node: () if node.dtype == bool else node.inputs)
    comparisons = [other for other in ancestors if other.dtype == bool]
    bit_count = sum(comparison.size for comparison in comparisons)
    reaches_variable = any(other.op is None for other in ancestors)
    has_reduced_axes = any(set(comparison.axes) - set(node.axes) for comparison in comparisons)
    if bit_count > _MAX_COMPARISONS or reaches_variable or has_reduced_axes:
        return None
    graph = get_current_graph()
    axis = graph.create_unique_axis("a comparison", 2**bit_count)
    bits = np.arange(axis.size)[:, None] >> np.arange(bit_count) & 1
    columns = np.split(bits > 0, np.cumsum([comparison.size for comparison in comparisons]), 1)
    outcomes = [
        graph.make_constant(column.reshape(-1, *comparison.shape), (axis,))
        for comparison, column in zip(comparisons, columns, strict=False)
    ]
    (values,) = substitute_nodes([node], comparisons, outcomes)
    return None if values.is_traced else np.unique(values.get_concrete_value()).tolist()
