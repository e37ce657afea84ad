"""Finds the gradient of an activation that feeds the gradient of the batch norm before it.

One kernel takes both, from the norm's input. So the norm's result need not be kept, or read.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jprim.core.call import Kernel
from jprim.graph.graph import Graph, Node, Value
from jprim.kernels.cpu import batch_norm
from jprim.kernels.cpu.layers import Activation
from jprim.lowering.choice import choose, kernel_function
from jprim.lowering.target import Placement
from jprim.passes.arranging.chains import arguments_of, plain_call

GRADIENT = "jprim.batch_norm_grad"


class Gate(NamedTuple):
    """`nodes` are the activation's gradient and the norm's. The first's cotangent is `grad`."""

    nodes: list[Node]
    grad: Value
    activation: Activation
    bias: list[Value]

    @property
    def inputs(self) -> list[Value]:
        """The operands of `kernel`, and then those that only the nodes read."""
        gate, norm = self.nodes
        return [
            self.grad,
            *norm.inputs[1:],
            *self.bias,
            *(x for x in gate.inputs if x is not self.grad),
        ]

    def kernel(self) -> Any:
        return functools.partial(
            _run, self.nodes[1].params["call"], self.activation, len(self.bias)
        )


def _run(call: Any, activation: Activation, biases: int, *inputs: Any) -> list[Any]:
    count = len(call.in_avals)
    fn = functools.partial(
        batch_norm.gradient, activation=(activation, inputs[count] if biases else None)
    )
    return kernel_function(call, Kernel(fn, "cpu", None))(*inputs[:count])


def found_in(graph: Graph, placement: Placement) -> Iterator[Gate]:
    for node in (node for node in graph.nodes if node.kind == GRADIENT and node.is_live):
        call, gated = node.params["call"], node.inputs[0]
        if gated.node is None or len(gated.live_users) > 1 or gated.dtype != np.float32:
            continue
        if (
            (found := _gate(gated.node)) is None
            or call.mapped
            or not gated.aval.sharding.mesh.empty
        ):
            continue
        grad, z, activation = found
        # The gradient's last operand is the variance that its own forward pass measured.
        norm = node.inputs[-1].node
        if norm and norm is z.node and z is norm.outputs[0] and plain_call(norm):
            given = arguments_of(norm)
            if given["step"] == "train" and choose(call, placement).kernel:
                yield Gate(
                    [gated.node, node], grad, activation, [given["bias"]] if given["bias"] else []
                )


def _gate(node: Node) -> tuple[Value, Value, Activation] | None:
    """If a node is an activation's gradient: its cotangent, the activation's operand, and which."""
    if node.kind == "jprim.silu_grad" and len(node.inputs) == 2:
        call = node.params["call"]
        is_first = not call.mapped and call.derivation.primal is call.original
        return (node.inputs[0], node.inputs[1], Activation("silu")) if is_first else None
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
