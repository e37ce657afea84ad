"""Finds chains: a dense layer or a convolution, with what one kernel can do before and after it.

Before it, narrow weights are widened and scaled. After it come, in this order, steps that scale
or shift each channel, a residual, and an activation. Each value on the way has no other user.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jprim.core.call import Call, call_of
from jprim.graph.graph import FLOATS, Graph, Node, Value, ancestors, holds
from jprim.kernels.cpu.layers import WEIGHT_TYPES, Activation

DENSE = frozenset({"jprim.linear", "jprim.matmul"})
CONVOLUTIONS = frozenset(f"jprim.conv{rank}d" for rank in (1, 2, 3))
LAYERS = DENSE | CONVOLUTIONS

_ACTIVATIONS = {
    "jprim.relu": Activation(low=0),
    "jprim.relu6": Activation(low=0, high=6),
    "jprim.silu": Activation("silu"),
    "jprim.sigmoid": Activation("sigmoid"),
    "logistic": Activation("sigmoid"),
    "tanh": Activation("tanh"),
}


def plain_call(node: Node) -> Call | None:
    """A node's call, if that is of an op itself, and not under vmap."""
    call = call_of(node.equation)
    return call if call and call.original is call and not node.run else None


def arguments_of(node: Node) -> dict[str, Any]:
    """Those of an op, by name, with a Value for each array."""
    arguments: Any = node.params["call"].convention
    operands = zip(arguments.operand_names, arguments.tree.unflatten(node.inputs), strict=True)
    return dict(operands) | arguments.options


@dataclasses.dataclass
class Chain:
    """A layer, and what is fused with it.

    Attributes:
        nodes: The layer, and those after it.
        weights: As stored: the kernel, or what it is a widened, scaled or transposed copy of.
        is_transposed: Whether a dense layer's `weights` lie as [out, in].
        steps: What each channel undergoes: "mul", "div", "add", "sub" or "norm", and operands.
    """

    nodes: list[Node]
    x: Value
    kernel: Value
    weights: Value
    channel: int
    is_transposed: bool = False
    steps: list[tuple[Any, ...]] = dataclasses.field(default_factory=list)
    residual: Value | None = None
    activation: Activation = dataclasses.field(default_factory=Activation)

    @property
    def layer(self) -> Node:
        return self.nodes[0]

    @property
    def result(self) -> Value:
        return self.nodes[-1].outputs[0]

    @property
    def outputs(self) -> int:
        return self.result.shape[self.channel]

    @property
    def inputs(self) -> list[Value]:
        operands = (x for step in self.steps for x in step if isinstance(x, Value))
        residual = [self.residual] if self.residual else []
        # A clamp's limits are constants, which are needed if the chain runs as its parts.
        limits = (x for node in self.nodes for x in node.inputs if x.constant is not None)
        return list(dict.fromkeys([self.x, self.weights, *operands, *residual, *limits]))

    def with_copies(self) -> list[Node]:
        """Its nodes, after those that make the kernel from the weights."""
        first = [self.kernel.node] if self.kernel.node and self.kernel is not self.weights else []
        return [*sorted(ancestors(first, self.inputs), key=lambda node: node.position), *self.nodes]

    @property
    def is_bare(self) -> bool:
        """Whether it is no more than its layer."""
        return len(self.nodes) == 1 and self.weights.dtype == self.kernel.dtype


def found_in(graph: Graph) -> Iterator[Chain]:
    claimed: set[Node] = set()
    # Of two layers whose results are added, the later takes the sum.
    for node in reversed(graph.nodes):
        if node.kind in LAYERS and node.is_live and plain_call(node) and (chain := _start(node)):
            while len(users := chain.result.live_users) == 1 and users[0] not in claimed:
                if not _takes(chain, users[0]):
                    break
                chain.nodes.append(users[0])
            claimed.update(chain.nodes)
            yield chain


def _start(layer: Node) -> Chain | None:
    arguments, (x, kernel, *bias), result = arguments_of(layer), layer.inputs, layer.outputs[0]
    arrays = x, kernel, *bias, result
    if arguments["out_sharding"] is not None or not all(map(_is_plain, arrays)):
        return None
    if layer.kind in DENSE and len(kernel.shape) != 2:
        return None
    channel = arguments.get("channel_axis", -1) % len(result.shape)
    chain = Chain([layer], x, kernel, kernel, channel, bool(arguments.get("transposed")))
    if layer.kind in DENSE:
        _look_through_copies(chain)
    chain.steps += [("add", value) for value in bias]
    return chain


def _is_plain(x: Value) -> bool:
    has_sizes = all(type(size) is int and size > 0 for size in x.shape)
    return x.dtype in FLOATS and x.dtype != np.float64 and has_sizes and x.aval.sharding.mesh.empty


def _look_through_copies(chain: Chain) -> None:
    size = chain.kernel.aval.size
    while node := chain.weights.node:
        weights, shape = chain.weights, chain.kernel.shape
        source = next((x for x in node.inputs if x.aval.size == size), None)
        if source is None or source.dtype not in WEIGHT_TYPES:
            return
        if node.kind == "transpose" and weights.shape in (shape, shape[::-1]):
            if weights.shape[not chain.is_transposed] != chain.outputs:
                return
            chain.is_transposed ^= node.params["permutation"] == (1, 0)
        elif node.kind == "convert_element_type":
            if not (weights.dtype in FLOATS and holds(weights.dtype, source.dtype)):
                return
        elif node.kind == "mul" and _is_widened(source):
            factor = node.inputs[node.inputs[0] is source]
            if chain.steps or not _has_one_for_each_output(factor, chain):
                return
            chain.steps.append(("mul", factor))
        elif node.kind != "reshape" or node.params["dimensions"] is not None:
            return
        chain.weights = source


def _is_widened(x: Value) -> bool:
    return x.kind == "convert_element_type" and x.node.inputs[0].dtype.itemsize < x.dtype.itemsize  # type: ignore[union-attr]


def _has_one_for_each_output(factor: Value, chain: Chain) -> bool:
    if factor.aval.size != chain.outputs:
        return bool(factor.aval.size == 1)
    # The outputs are the first axes of the weights, or the last.
    order = 1 if chain.is_transposed else -1
    sizes = [
        math.prod(shape[::order][:count])
        for count in range(len(factor.shape) + 1)
        for shape in (factor.shape, chain.weights.shape)
    ]
    return (chain.outputs, chain.outputs) in zip(sizes[::2], sizes[1::2], strict=True)


def _takes(chain: Chain, node: Node) -> bool:
    """Adds what a node does to the chain, if the kernel can do that next."""
    result = chain.result
    if [(y.shape, y.dtype) for y in node.outputs] != [(result.shape, result.dtype)]:
        return False
    if activation := _activated(chain.activation, node, result):
        chain.activation = activation
        return True
    if chain.activation != Activation() or chain.residual:
        return False
    if node.kind == "jprim.batch_norm" and plain_call(node) and node.inputs[0] is result:
        given = arguments_of(node)
        if given["step"] != "infer" or given["channel_axis"] % len(result.shape) != chain.channel:
            return False
        names = "running_mean", "running_var", "scale", "bias", "epsilon"
        chain.steps.append(("norm", *(given[name] for name in names)))
        return True
    if node.kind not in ("add", "sub", "mul", "div"):
        return False
    other = node.inputs[node.inputs[0] is result]
    # If the divisor were 0, a product and a bias that are divided apart could give inf - inf.
    if node.kind == "div" and chain.steps and not other.constant:
        return False
    if _is_per_channel(other, chain) and (node.kind in ("add", "mul") or node.inputs[0] is result):
        chain.steps.append((node.kind, other))
    elif node.kind == "add" and other.shape == result.shape:
        chain.residual = other
    else:
        return False
    return True


def _is_per_channel(x: Value, chain: Chain) -> bool:
    return all(size == 1 for axis, size in enumerate(x.shape) if axis != chain.channel)


def _activated(before: Activation, node: Node, x: Value) -> Activation | None:
    """The activation that is `before` and then a node's, whose operand is `x`."""
    if before.name == "clamp" and node.kind in ("max", "min"):
        limit = node.inputs[node.inputs[0] is x].constant
        if limit is None or not before.low <= float(limit) <= before.high:
            return None
        low, high = (limit, before.high) if node.kind == "max" else (before.low, limit)
        return Activation(low=float(low), high=float(high))
    if node.kind == "custom_jvp_call" and node.inputs == [x]:
        return _clamp_in(Graph(node.params["call_jaxpr"]), before)
    if before != Activation() or (call_of(node.equation) and not plain_call(node)):
        return None
    if node.kind == "jprim.gelu":
        return Activation("tanh gelu" if arguments_of(node)["approximate"] else "exact gelu")
    return _ACTIVATIONS.get(node.kind)


def _clamp_in(body: Graph, before: Activation) -> Activation | None:
    """`jax.nn` gives relu and relu6 derivatives of their own."""
    activation: Activation | None = before
    (x,) = body.inputs
    for node in body.nodes:
        if activation and not (node.outputs and node.outputs[0].constant is not None):
            if x not in node.inputs or node.kind not in ("max", "min"):
                return None
            activation, x = _activated(activation, node, x), node.outputs[0]
    return activation if body.outputs == [x] else None
