"""Fuses the gradient of an activation into the gradient of the batch norm before it.

One kernel takes both, from the norm's input. So the norm's result need not be kept, or read.
"""

import dataclasses
import math

import numpy as np

from jprim.core.call import call_of
from jprim.graph import Graph, Node, Value, ancestors
from jprim.lowering import choice
from jprim.ops.fused import Activation, fused_batch_norm_grad
from jprim.passes import regions
from jprim.passes.fusion.layers import ACTIVATIONS
from jprim.passes.fusion.ops import ONE_CPU, arguments_of, has_users_kernel, op_in
from jprim.passes.raising.raised import opened

GRADIENT = "jprim.batch_norm_grad"
_ACTIVATIONS = ("jprim.relu", "jprim.relu6", "jprim.silu")


def enclose(graph: Graph) -> None:
    for node in (node for node in graph.live_nodes if node.kind == GRADIENT):
        op = _gradient_in(opened(graph, node))
        if op is None or len(op.inputs[0].live_users) != 1 or op.inputs[0].dtype != np.float32:
            continue
        if (first := op.inputs[0].node) is None or not (found := _activation(graph, first)):
            continue
        grad, normalized, activation = found
        # The gradient's last operand is the variance that its own forward pass measured.
        forward = op.inputs[-1].base.node
        norm = op_in(graph, forward) if forward and normalized is forward.outputs[0] else None
        if norm and norm.kind == "jprim.batch_norm" and arguments_of(norm)["step"] == "train":
            read = [grad, normalized, *filter(None, [arguments_of(norm)["bias"]])]
            regions.enclose(graph, [first, node], regions.Kind(_Fuse(activation, len(read))), read)


@dataclasses.dataclass(frozen=True)
class _Fuse:
    """Rewrites a region whose first inputs are the cotangent, the norm's result and any bias."""

    activation: Activation
    count: int

    def __call__(self, graph: Graph) -> Graph:
        node = graph.nodes[-1]
        graph.replace(node.outputs, outputs := opened(graph, node))
        op = _gradient_in(outputs)
        assert op

        def fused(*arrays: object) -> object:
            grad, normalized, bias, *_ = *arrays[: self.count], None
            options = {"gradient": op.params["call"], "activation": self.activation}
            return fused_batch_norm_grad(grad, normalized, bias, arrays[self.count :], **options)  # type: ignore[arg-type]

        graph.splice(fused, [*graph.inputs[: self.count], *op.inputs[1:]], op)  # type: ignore[arg-type]
        return graph.edited()


def _gradient_in(outputs: list[Value]) -> Node | None:
    """The gradient op among the nodes that made `outputs`, if the built-in kernel runs it."""
    position = outputs[0].position
    inside = ancestors(
        filter(None, (x.node for x in outputs)),
        inputs_of=lambda node: [x for x in node.inputs if x.position == position],
    )
    op = next((node for node in inside if node.kind == GRADIENT), None)
    call = call_of(op.equation) if op else None
    if call is None or call.mapped or call.convention is None or has_users_kernel(call):
        return None
    return None if choice.loses_to_plain_jax(call, ONE_CPU) else op


def _activation(graph: Graph, node: Node) -> tuple[Value, Value, Activation] | None:
    """If a node is an activation's gradient: its cotangent, the activation's operand, and which."""
    name = node.kind.removesuffix("_grad")
    if name in _ACTIVATIONS and (op := op_in(graph, node)) and len(op.inputs) == 2:
        (grad, z), call = op.inputs, op.params["call"]
        # relu's gradient takes its result.
        z = z.node.inputs[0] if name == z.kind == "jprim.relu" and z.node else z
        is_first = call.derivation and call.derivation.primal is call.original
        return (grad, z, ACTIVATIONS[name]) if is_first else None
    if node.kind != "select_n" or len(node.inputs) != 3 or node.inputs[1].constant != 0:
        return None
    # jax.nn's relu passes its cotangent where z > 0, and relu6 where z < 6 too.
    passes = node.inputs[0]
    above, *below = passes.node.inputs if passes.node and passes.kind == "and" else [passes]
    if not above.node or above.kind != "gt" or (low := above.node.inputs[1].constant) is None:
        return None
    z, high = above.node.inputs[0], math.inf
    for limit in below:
        if not limit.node or limit.kind != "lt" or limit.node.inputs[0] is not z:
            return None
        if (high := limit.node.inputs[1].constant) is None or not high < math.inf:
            return None
    return node.inputs[2], z, Activation(low=float(low), high=float(high))
