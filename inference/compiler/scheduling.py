"""Groups the nodes of a graph into batches, each of which becomes one instruction.

A model with many labels or contexts repeats a few operations thousands of times, and XLA takes milliseconds
to compile each. So equal, independent operations run together, along a leading batch dimension. The rows
of `over` share that dimension, so that nodes with different row counts can be batched.
"""

from collections.abc import Hashable, Sequence
from heapq import heappop, heappush
from math import prod

from ..ir.axes import drop_row_axis, get_axis_sizes, has_row_axis
from ..ir.node import Node
from ..ir.ops import Shape
from ..options import get_tuning


def count_rows(node: Node) -> int:
    """Return the number of batch items that `node` occupies."""
    return node.axes[0].size if has_row_axis(node.axes) else 1


def get_item_shape(node: Node) -> Shape:
    return get_axis_sizes(drop_row_axis(node.axes)) + node.aval.shape


def get_axis_positions(operand: Node, consumer: Node) -> tuple[int, ...]:
    return tuple(map(drop_row_axis(consumer.broadcast_axes).index, drop_row_axis(operand.axes)))


def find_pending_nodes(outputs: Sequence[Node]) -> list[Node]:
    """Return the unevaluated canonical nodes that `outputs` depend on, in topological order."""
    pending_nodes: dict[int, Node] = {}
    stack = list(outputs)
    while stack:
        node = stack.pop().canonical_node
        if node.op and node.data is None and node.id not in pending_nodes:
            pending_nodes[node.id] = node
            stack.extend(node.inputs)
    return [pending_nodes[node_id] for node_id in sorted(pending_nodes)]


def group_nodes(pending_nodes: Sequence[Node]) -> list[list[Node]]:
    """Partition `pending_nodes` into batches, in topological order.

    The node with the longest chain of consumers runs next, with all ready nodes of its signature. Other nodes
    wait, so their batches grow (compare Neubig, Goldberg and Dyer, 2017, "On-the-fly operation batching").
    """
    consumers: dict[int, list[Node]] = {node.id: [] for node in pending_nodes}
    heights: dict[int, int] = {}
    missing_counts = dict.fromkeys(consumers, 0)
    for node in reversed(pending_nodes):
        heights[node.id] = 1 + max([heights[consumer.id] for consumer in consumers[node.id]], default=0)
        for input_id in {operand.canonical_node.id for operand in node.inputs} & consumers.keys():
            consumers[input_id].append(node)
            missing_counts[node.id] += 1
    ready_nodes: dict[Hashable, dict[int, Node]] = {}
    queue: list[tuple[int, int, Hashable]] = []
    groups: list[list[Node]] = []

    def mark_ready(node: Node) -> None:
        signature = _compute_signature(node)
        ready_nodes.setdefault(signature, {})[node.id] = node
        heappush(queue, (-heights[node.id], node.id, signature))

    for node in pending_nodes:
        if not missing_counts[node.id]:
            mark_ready(node)
    while queue:
        _, node_id, signature = heappop(queue)
        if node_id not in ready_nodes.get(signature, ()):
            continue  # It ran in the batch of a higher node.
        group = [node for _, node in sorted(ready_nodes.pop(signature).items())]
        groups += _split_group(group)
        for consumer in [consumer for node in group for consumer in consumers[node.id]]:
            missing_counts[consumer.id] -= 1
            if not missing_counts[consumer.id]:
                mark_ready(consumer)
    return groups


def _compute_signature(node: Node) -> Hashable:
    """Return a key that is equal for nodes that can share an instruction."""
    inputs, arity_class = node.inputs, 0
    if node.op and node.op.is_variadic:
        # Input lists of similar length are padded to the longest, which at most quadruples the work.
        inputs, arity_class = inputs[:1], (len(inputs).bit_length() + 1) // 2
    input_types = [
        (get_item_shape(operand), operand.aval.dtype, get_axis_positions(operand, node)) for operand in inputs
    ]
    return node.op, arity_class, get_item_shape(node), node.aval.dtype, *input_types


def _split_group(group: list[Node]) -> list[list[Node]]:
    """Split a group if batching it would copy large inputs."""
    tuning, first = get_tuning(), group[0]
    largest_size = max(node.element_count for node in (first, *first.inputs))
    if len(group) <= tuning.max_unbatched_nodes and largest_size > tuning.max_copied_elements:
        return [[node] for node in group]
    if first.op and first.op.is_variadic:
        return [group]
    row_count = sum(map(count_rows, group))
    for input_index, operand in enumerate(first.inputs):
        # An input far larger than the result is a lookup table, which must not be copied for each row.
        item_size = prod(get_item_shape(operand))
        is_table = item_size > 8 * prod(get_item_shape(first))
        if not is_table or item_size * row_count <= tuning.max_copied_elements:
            continue
        nodes_by_table: dict[int, list[Node]] = {}
        for node in group:
            nodes_by_table.setdefault(node.inputs[input_index].canonical_node.id, []).append(node)
        table_count = sum(count_rows(nodes[0].inputs[input_index]) for nodes in nodes_by_table.values())
        if 1 < len(nodes_by_table) <= tuning.max_unbatched_nodes and row_count > table_count:
            return [subgroup for nodes in nodes_by_table.values() for subgroup in _split_group(nodes)]
    return [group]
