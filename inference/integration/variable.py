"""Integration variables, and the marker for a prior that is normalized over one."""

from typing import NamedTuple

from ..ir.graph import get_current_graph
from ..ir.node import Node, make_aval
from ..ir.ops import Op, apply_identity
from ..ir.ties import VariableScales
from ..sum_product.log_weights import LogWeight, to_node
from .rules import IntegrationBounds, QuadratureRule

_NORMALIZED_PRIOR = Op(apply_identity, ("normalized",), is_pointwise=True)


class IntegrationVariable(NamedTuple):
    """A continuous or unbounded variable, with its domain and the rule that integrates over it."""

    node: Node
    bounds: IntegrationBounds
    rule: QuadratureRule

    @classmethod
    def from_node(cls, node: Node, bounds: IntegrationBounds, rule: QuadratureRule) -> IntegrationVariable:
        """Return a new variable, and register its scale with the current graph."""
        get_current_graph().get_state(VariableScales)[node.id] = bounds.scale
        return cls(node, bounds, rule)

    @property
    def name(self) -> str:
        return get_current_graph().display_names[self.node.id]


def mark_normalized_prior(log_prob: LogWeight, variable: Node) -> Node:
    """Mark `log_prob` as integrating to 1 over `variable`. As the only factor, it needs no quadrature."""
    graph = get_current_graph()
    return graph.apply_op(_NORMALIZED_PRIOR, [to_node(log_prob), variable], make_aval((), graph.float_dtype))


def get_normalized_variable(log_factor: LogWeight) -> Node | None:
    """Return the variable that `mark_normalized_prior` marked `log_factor` with, if any."""
    return log_factor.inputs[1] if type(log_factor) is Node and log_factor.op == _NORMALIZED_PRIOR else None
