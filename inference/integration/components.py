"""The components of a piecewise measure: values of one structure, whose leaves depend on variables.

An open component consists of nodes on a graph. A closed component is independent of any graph.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, zip_longest
from typing import NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from ..distributions.columnar import ColumnarValues
from ..distributions.values import KeyPath, copy_value, substitute_leaves
from ..ir.axes import has_row_axis
from ..ir.graph import get_current_graph
from ..ir.indexing import concatenate_rows, take
from ..ir.node import Node
from ..ir.ops import Array
from ..ir.subgraph import Subgraph, substitute_nodes
from ..ir.variables import create_variable, is_continuous
from ..sum_product.log_weights import LogWeight, multiply_weights, split_factors, to_log_weight, to_node
from .integrals import integrate_factors
from .rules import BOUND_COUNT, IntegrationBounds, QuadratureRule
from .variable import IntegrationVariable


class OpenComponent(NamedTuple):
    template: object
    leaves: dict[KeyPath, Node]
    """The leaves of the value that `template` lacks."""
    log_factors: Sequence[LogWeight]
    integration_variables: Sequence[IntegrationVariable]

    @property
    def value(self) -> object:
        return substitute_leaves(copy_value(self.template), self.leaves)

    @property
    def variable_ids(self) -> frozenset[int]:
        return frozenset(variable.node.id for variable in self.integration_variables)

    def compute_log_mass(self) -> LogWeight:
        return multiply_weights(integrate_factors(self.log_factors, (), self.integration_variables))

    def add_log_factors(self, *log_factors: LogWeight) -> OpenComponent:
        return self._replace(log_factors=[*self.log_factors, *log_factors])

    def list_nodes(self) -> list[Node]:
        """Return the leaves, then the bounds of each variable, then the log factors."""
        bounds = [bound for variable in self.integration_variables for bound in variable.bounds]
        return [*self.leaves.values(), *bounds, *map(to_node, self.log_factors)]

    def substitute_variable(self, variable: IntegrationVariable, value: ArrayLike) -> OpenComponent:
        graph = get_current_graph()
        other_variables = [other for other in self.integration_variables if other is not variable]
        replacement = graph.lift_value(graph.lift_value(value).astype(variable.node.dtype))
        old_nodes = self._replace(integration_variables=other_variables).list_nodes()
        nodes = substitute_nodes(old_nodes, [variable.node], [replacement])
        leaves = dict(zip(self.leaves, nodes, strict=False))
        variables = [(other.node, other.rule) for other in other_variables]
        return _assemble_component(self.template, leaves, variables, nodes[len(leaves) :])


def _assemble_component(
    template: object,
    leaves: dict[KeyPath, Node],
    variables: Iterable[tuple[Node, QuadratureRule]],
    bounds_and_factors: Iterable[Node],
) -> OpenComponent:
    """Invert `OpenComponent.list_nodes`."""
    nodes = iter(bounds_and_factors)
    integration_variables = [
        IntegrationVariable.from_node(node, IntegrationBounds(*islice(nodes, BOUND_COUNT)), rule)
        for node, rule in variables
    ]
    log_factors = [factor for node in nodes for factor in split_factors(to_log_weight(node))]
    return OpenComponent(template, leaves, log_factors, integration_variables)


class LeafSpec(NamedTuple):
    output_index: int
    is_continuous: bool
    aval: ShapedArray


class SiteSpec(NamedTuple):
    name: str
    rule: QuadratureRule


@dataclass(frozen=True, eq=False)
class ComponentStructure:
    """The static part of a closed component."""

    entry: ColumnarValues
    """A support entry of size 1, whose columns are indices into `outputs`. A marginal has only a subset."""
    outputs: tuple[LeafSpec, ...]
    sites: tuple[SiteSpec, ...]
    subgraph: Subgraph
    """Computes `OpenComponent.list_nodes()` from a variable for each site, and the component's inputs."""

    @cached_property
    def leaf_specs(self) -> dict[KeyPath, LeafSpec]:
        return {path: self.outputs[column.item()] for path, column in self.entry.columns.items()}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ClosedComponent:
    operands: list[Node]
    """The component's log probability, the measure's log scale, and then the inputs of the subgraph."""
    structure: ComponentStructure = field(metadata={"static": True})
    is_batched: tuple[bool, ...] = field(default=(), metadata={"static": True})
    """Whether each operand has rows along its first dimension. Empty if no operand has rows."""

    @classmethod
    def from_open(
        cls, component: OpenComponent, log_mass: LogWeight, log_scale: LogWeight
    ) -> ClosedComponent:
        variables = component.integration_variables
        subgraph, inputs = Subgraph.from_outputs(
            component.list_nodes(), [variable.node for variable in variables]
        )
        outputs = tuple(
            LeafSpec(index, is_continuous(leaf, component.variable_ids), leaf.aval)
            for index, leaf in enumerate(component.leaves.values())
        )
        columns: dict[KeyPath, Array] = {
            path: np.array([index]) for index, path in enumerate(component.leaves)
        }
        sites = tuple(SiteSpec(variable.name, variable.rule) for variable in variables)
        entry = ColumnarValues(component.template, columns, 1)
        structure = ComponentStructure(entry, outputs, sites, subgraph)
        return cls([to_node(multiply_weights([log_mass, log_scale])), to_node(log_scale), *inputs], structure)

    @property
    def leaf_specs(self) -> dict[KeyPath, LeafSpec]:
        return self.structure.leaf_specs

    @property
    def template(self) -> object:
        return self.structure.entry.template

    @property
    def log_prob(self) -> LogWeight:
        return to_log_weight(self.operands[0])

    def instantiate_component(
        self, create: Callable[[str, DTypeLike], object] = create_variable
    ) -> OpenComponent:
        """Return the normalized open component. `create` returns each site's variable, or a value."""
        graph, structure = get_current_graph(), self.structure
        variables = [(graph.lift_value(create(name, rule.dtype)), rule) for name, rule in structure.sites]
        _, log_scale, *inputs = self.operands
        nodes = structure.subgraph.add_to_graph(
            [*[node for node, _ in variables], *map(graph.lift_value, inputs)]
        )
        leaves = {path: nodes[spec.output_index] for path, spec in self.leaf_specs.items()}
        component = _assemble_component(self.template, leaves, variables, nodes[len(structure.outputs) :])
        free_variables = [variable for variable in component.integration_variables if variable.node.variables]
        component = component.add_log_factors(to_log_weight(log_scale))
        return component._replace(integration_variables=free_variables)

    def join_rows(self) -> ClosedComponent:
        """Move the row axis of `over` to a first dimension."""
        is_batched = tuple(has_row_axis(operand.axes) for operand in self.operands)
        pairs = zip(self.operands, is_batched, strict=True)
        operands = [concatenate_rows([operand]) if has_rows else operand for operand, has_rows in pairs]
        return ClosedComponent(operands, self.structure, is_batched)

    def select_row(self, index: Node) -> ClosedComponent:
        graph, pairs = get_current_graph(), zip_longest(self.operands, self.is_batched)
        operands = [
            take(graph.lift_value(operand), index) if has_rows else operand for operand, has_rows in pairs
        ]
        return ClosedComponent(operands, self.structure)

    def pushforward(self, transform: Callable[[ColumnarValues], object]) -> ClosedComponent:
        return replace(self, structure=replace(self.structure, entry=transform(self.structure.entry)))
