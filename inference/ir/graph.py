"""The graph, which creates nodes with hash-consing and constant folding."""

import hashlib
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Protocol, cast

import jax
import numpy as np
from jax.core import ShapedArray, Trace, Tracer, eval_context
from jax.extend.core import find_top_trace, set_current_trace

from .._compat import get_current_trace
from ..diagnostics.errors import ModelError, format_largest_sites, limits, make_limit_error
from ..options import Options
from .axes import Axes, Axis, has_row_axis, plan_broadcast
from .node import NO_VARIABLES, Converter, Node, make_aval
from .ops import ALIAS, ERROR_MASKED, Array, Op

type Evaluator = Callable[[Sequence[Node]], Sequence[Array]]
"""Returns the values of nodes, with their axes as leading dimensions."""

_unique_levels = count(2**20)
_NUMBER_CONVERTERS = (bool, int, operator.index)
"""The conversions after which Python keeps no reference to the node, as it does after `hash`."""


class ConcretizationRequired(BaseException):
    """Python needs a single value of a node that varies with `axes`, which may include variable ids."""

    def __init__(self, axes: tuple[Axis | int, ...]) -> None:
        self.axes = axes


class ValueResolver(Protocol):
    def resolve_value[T](self, node: Node, convert: Converter[T], /) -> T:
        """Return `convert` of one value of `node`, which depends on variables."""
        ...


class AxisCompressor(Protocol):
    def compress_axes(self, node: Node, /) -> Node:
        """Return an equivalent node with one axis over its unique values, or else `node` itself."""
        ...


class Graph(Trace):
    """The operations of one outermost call. Equal operations on equal inputs are the same node.

    The graph is JAX's current trace during recording. `NamedAxisTrace` implements the `Trace` methods.
    """

    def __init__(self, evaluator: Evaluator, options: Options, max_folded_elements: int) -> None:
        super().__init__()
        self.evaluate_nodes, self.options, self.tuning = evaluator, options, options.tuning
        self.outer_trace = find_top_trace(())
        with eval_context():
            self.is_eager = self.outer_trace is find_top_trace(())
            """Whether the graph is outside every JAX transformation."""
        self.float_dtype: np.dtype = jax.dtypes.canonicalize_dtype(float)
        self.max_folded_elements = max_folded_elements
        self.folding_budget = max(self.tuning.folding_budget, 8 * max_folded_elements)
        self.nodes: dict[object, Node] = {}
        """The hash-consing table, in creation order. One node may have several keys."""
        self.inlined_calls: dict[Hashable, list[Node]] = {}
        """The results of `jit` calls, by the jaxpr and the ids of its inputs."""
        self.level = 0
        """The number of open axes."""
        self.display_names: dict[Axis | int, str] = {}
        """The names of axes and of variable ids, for messages."""
        self.compressed_axes: set[Axis] = set()
        """The open axes that the `axis_compressor` created."""
        self.row_counts: set[int] = set()
        """Batch sizes of `over`. A leading dimension of such a size is exempt from `limits.elements`."""
        self.error_estimates: list[Node] = []
        """The error of each approximate operation, in creation order."""
        self.required_axes: tuple[Axis | int, ...] = ()
        """The `axes` of each unhandled `ConcretizationRequired`, which a bare `except` may have caught."""
        self.last_concretization: tuple[Node, Converter[object]] | None = None
        """The node and the conversion for which `concretize_node` last raised."""
        self.last_queried_axes: Axes = ()
        """The axes of the last node for which JAX requested a concrete value."""
        self.error_mask_message = ""
        """The message for the latest error mask, or empty if no node has an error mask."""
        self.has_variables = self.has_lazy_stacks = self.uses_symbolic_repr = False
        self.is_closed = False
        """Whether recording has ended. Nodes can outlive the graph, for example in a returned closure."""
        self.value_resolver: ValueResolver | None = None
        self.axis_compressor: AxisCompressor | None = None
        self._states: dict[type, object] = {}
        self._lifted_arrays: list[jax.Array] = []
        """Keeps alive the arrays whose ids are keys of `nodes`."""
        self.exit_stack = ExitStack()
        """Contexts that are exited when recording ends."""
        self.exit_stack.callback(self._close)

    def _close(self) -> None:
        self.nodes, self.inlined_calls, self._states, self._lifted_arrays = {}, {}, {}, []
        self.is_closed = True

    def get_state[T](self, state_type: type[T]) -> T:
        """Return this graph's instance of `state_type`, which is created without arguments on first use."""
        state = self._states.get(state_type)
        if not isinstance(state, state_type):
            state = self._states[state_type] = state_type()
        return state

    def create_axis(self, name: str, size: int) -> Axis:
        """Open an axis at the next level. Reusing levels lets later executions share earlier nodes."""
        self.level += 1
        if self.has_variables:
            return self.create_unique_axis(name, size)
        return self._register_axis(Axis(self.level, size), name)

    def create_unique_axis(self, name: str, size: int) -> Axis:
        """Return an axis with a unique level, because a `Subgraph` would conflate axes of equal level."""
        return self._register_axis(Axis(next(_unique_levels), size), name)

    def _register_axis(self, axis: Axis, name: str) -> Axis:
        self.display_names[axis] = name
        self.compressed_axes.discard(axis)
        return axis

    def exceeds_axis_limit(self, node: Node) -> bool:
        """Return whether `node` has enough axes to try `compress_axes`. A compressed axis counts as three."""
        if node.element_count <= self.tuning.auxiliary_variable_threshold:
            return False
        compressed_count = 0 if node.dtype == bool else len(self.compressed_axes.intersection(node.axes))
        return len(node.axes) + 2 * compressed_count > 4

    def compress_axes(self, node: Node) -> Node:
        return node if self.axis_compressor is None else self.axis_compressor.compress_axes(node)

    def concretize_node[T](self, node: Node, convert: Converter[T]) -> T:
        """Implement `Node.concretize_value` for a node that has axes or is traced."""
        if node.variables:
            if self.value_resolver is None:
                raise ModelError("The value of a continuous or unbounded site was used outside its model.")
            return self.value_resolver.resolve_value(node, convert)
        if node.axes:
            axes = self._find_varying_axes(node) if convert in _NUMBER_CONVERTERS else node.axes
            if not axes:
                return convert(node.get_concrete_value().item(0))
            self.required_axes += axes
            self.last_concretization = node, convert
            raise ConcretizationRequired(axes)
        with set_current_trace(self.outer_trace):
            return convert(self.evaluate_nodes([node])[0])

    def _find_varying_axes(self, node: Node) -> Axes:
        """Return the axes along which `node` may vary. An element of a vector has those of all elements."""
        is_opaque_node = node.is_traced or node.op is ERROR_MASKED
        if is_opaque_node or node.shape or node.element_count > self.tuning.max_folded_elements:
            return node.axes
        data = node.get_concrete_value()
        return tuple(axis for dim, axis in enumerate(node.axes) if (data != data.take([0], dim)).any())

    @contextmanager
    def use_symbolic_repr(self) -> Iterator[None]:
        """Make `repr` of a node name its axes and variables, instead of concretizing it."""
        self.uses_symbolic_repr = True
        try:
            yield
        finally:
            self.uses_symbolic_repr = False

    def make_constant(self, data: object, axes: Axes = (), aval: ShapedArray | None = None) -> Node:
        """Return the node for `data`, whose leading dimensions correspond to `axes`."""
        array = np.asarray(data)
        aval = aval or make_aval(array.shape[len(axes) :], jax.dtypes.canonicalize_dtype(array.dtype))
        content_key = compute_content_key(array)
        node = self.nodes.get((aval, axes, content_key))
        if node is None:
            node = self.nodes[aval, axes, content_key] = Node(self, aval, axes)
            self._intern_node(node, (aval.dtype, has_row_axis(axes), content_key))
            node.data = array.copy() if node.duplicate_of is None else node.duplicate_of.data
        return node

    def _intern_node(self, node: Node, canonical_key: Hashable) -> None:
        """Link `node` to an equal computation on other axes, so that it is evaluated only once.

        Agents at different depths repeat computations on different axes. Without this link, a deep planner
        takes three times as long.
        """
        canonical_node = self.nodes.setdefault(canonical_key, node)
        if canonical_node is not node:
            node.duplicate_of = canonical_node

    def lift_value(self, value: object) -> Node:
        """Return a number, an array or a tracer as a node of this graph."""
        if type(value) is Node:
            if value.graph is self:
                return value.handle.get_node() if value.handle else value
            if not value.axes and not value.is_traced:
                return self.make_constant(value.get_concrete_value(), aval=value.aval)
            if value.graph.is_closed:
                return self.apply_op(ALIAS, [value], value.aval)
        if not isinstance(value, jax.Array):
            return self.make_constant(value, aval=jax.typeof(value))
        node = self.nodes.get(id(value))
        if node is None:
            node = Node(self, jax.typeof(value), ())
            node.is_traced = is_opaque(value)
            if node.is_traced or node.element_count > self.max_folded_elements:
                node.jax_value = value
            else:
                node.data = np.asarray(value)
            self._lifted_arrays.append(value)
            self.nodes[id(value)] = node
        return node

    def apply_op(
        self,
        op: Op,
        inputs: Sequence[Node],
        aval: ShapedArray,
        broadcast_axes: Axes | None = None,
        axes: Axes | None = None,
    ) -> Node:
        """Return the node for `op` of `inputs`, with the type `aval` and the axes `axes`.

        `broadcast_axes` defaults to all axes of the inputs, and `axes` defaults to `broadcast_axes`.
        """
        key = (op, aval, broadcast_axes, axes, *[source.id for source in inputs])
        node = self.nodes.get(key)
        if node is not None:
            return node
        plan = plan_broadcast(broadcast_axes, axes, *[source.axes for source in inputs])
        node = Node(self, aval, plan.result_axes, op)
        node.inputs, node.broadcast_axes = inputs, plan.broadcast_axes
        has_extended_dtype = not isinstance(aval.dtype, np.dtype)
        node.is_traced = has_extended_dtype or True in [source.is_traced for source in inputs]
        if self.has_variables and node.is_traced:
            node.variables = NO_VARIABLES.union(*[source.variables for source in inputs])
        work_size = node.work_size
        if work_size > limits.elements and not op.is_lazy:
            self._check_row_size(node)
        if op is ALIAS:
            node.duplicate_of = inputs[0].canonical_node
        else:
            canonical_ids = [source.canonical_node.id for source in inputs]
            self._intern_node(node, (op, aval, plan.signature, *canonical_ids))
        if node.duplicate_of is not None:
            node.data = node.duplicate_of.data
        elif not node.is_traced and all(source.data is not None for source in inputs):
            work_size = max([work_size, *[source.element_count for source in inputs]])
            has_budget = self.folding_budget > 0
            max_size = self.max_folded_elements if has_budget else self.tuning.max_folded_elements_over_budget
            if op.is_data_movement or work_size <= max_size:
                node.data = node.constant_fold()
                self.folding_budget -= node.element_count
        self.nodes[key] = node
        return node

    def _check_row_size(self, node: Node) -> None:
        """Raise a `LimitError` if one row of `node` exceeds `limits.elements`."""
        axes, row_size = node.broadcast_axes, node.work_size
        if has_row_axis(axes):
            row_size //= axes[0].size
        elif not axes and node.shape and node.shape[0] in self.row_counts:
            row_size //= node.shape[0]
        if row_size > limits.elements:
            sites = format_largest_sites((self.display_names.get(axis, "rows"), axis.size) for axis in axes)
            raise make_limit_error(
                "elements",
                f"One step needs {row_size:,} numbers" + (f", across the sites {sites}" if sites else ""),
                "Use coarser grids, or make each factor and return value depend on fewer sites.",
            )


get_current_graph = cast("Callable[[], Graph]", get_current_trace)
"""Returns JAX's current trace, which is a graph only if `is_recording()`."""


def is_recording() -> bool:
    return isinstance(get_current_trace(), Graph)


@contextmanager
def use_value_resolver(resolver: ValueResolver) -> Iterator[None]:
    """Let `resolver` concretize the nodes of the current graph that depend on variables."""
    graph = get_current_graph()
    previous_resolver, graph.value_resolver = graph.value_resolver, resolver
    try:
        yield
    finally:
        graph.value_resolver = previous_resolver


@contextmanager
def use_axis_compressor(compressor: AxisCompressor) -> Iterator[None]:
    """Let `compressor` replace the nodes of the current graph that accumulate many axes."""
    graph = get_current_graph()
    previous_compressor, graph.axis_compressor = graph.axis_compressor, compressor
    try:
        yield
    finally:
        graph.axis_compressor = previous_compressor


def compute_content_key(array: np.ndarray) -> Hashable:
    """Return a key that is equal for arrays with the same shape, dtype and bytes."""
    if array.size <= 64:
        return array.shape, array.dtype, array.tobytes()
    return array.shape, array.dtype, hashlib.sha256(np.ascontiguousarray(array).data).digest()


def is_opaque(value: object) -> bool:
    """Return whether only JAX can compute with `value`: it is traced, sharded, or a random key."""
    if type(value) is Node:
        return value.is_traced or (bool(value.axes) and value.graph is not get_current_graph())
    if isinstance(value, Tracer) or not isinstance(value, jax.Array):
        return isinstance(value, Tracer)
    return len(value.devices()) > 1 or not isinstance(value.dtype, np.dtype)
