"""Finds a dense layer or a convolution, with what one kernel can do before and after it.

Before it, narrow weights are widened and scaled. After it comes its epilogue, in this order: scales
and shifts of each channel, a residual, and an activation. No value on the way has another user.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jprim.graph import FLOATS, LAYOUTS, Graph, Node, Value, holds
from jprim.kernels.cpu.layers import WEIGHT_TYPES, wide
from jprim.ops._moments import inverse_std
from jprim.ops.convolution import plan_of
from jprim.ops.fused import Activation, Affine, Matrix
from jprim.passes.fusion.ops import arguments_of, op_in, op_of
from jprim.passes.raising.raised import opened

DENSE = frozenset({"jprim.linear", "jprim.matmul"})
LAYERS = DENSE | {f"jprim.conv{rank}d" for rank in (1, 2, 3)}

ACTIVATIONS = {
    "jprim.relu": Activation(low=0),
    "jprim.relu6": Activation(low=0, high=6),
    "jprim.silu": Activation("silu"),
    "jprim.sigmoid": Activation("sigmoid"),
    "logistic": Activation("sigmoid"),
    "tanh": Activation("tanh"),
}
_SCALES, _BIASES = Affine._fields[::2], Affine._fields[1::2]
# The places in the epilogue that each kind of step may take, and what it makes of its operand.
_STEPS: dict[str, tuple[tuple[str, ...], Callable[[Any], Any]]] = {
    "add": (_BIASES, jnp.positive),
    "sub": (_BIASES, jnp.negative),
    "mul": (_SCALES, jnp.positive),
    "div": (_SCALES, jnp.reciprocal),
}


class Vector(NamedTuple):
    """A scale or a bias for each channel: `fn` of the `inputs`, each as a float32 vector."""

    fn: Callable[..., Any]
    inputs: list[Value]


@dataclasses.dataclass
class Layer:
    """A dense layer or a convolution, and what is fused with it.

    Attributes:
        nodes: The graph's nodes that it takes the place of, in order.
        op: The layer's own op.
        rearranged: If a raised op's result is laid out anew, that. It then has no epilogue.
        weights: As stored: the kernel, or what that is a widened, scaled or transposed copy of.
        is_transposed: Whether a dense layer's `weights` lie as [outputs, inputs].
        affine: Its scales and biases, by their places in the epilogue.
    """

    nodes: list[Node]
    op: Node
    rearranged: Value | None
    weights: Value
    channel: int
    is_transposed: bool = False
    affine: dict[str, Vector] = dataclasses.field(default_factory=dict)
    residual: Value | None = None
    activation: Activation = dataclasses.field(default_factory=Activation)

    @property
    def x(self) -> Value:
        return self.op.inputs[0]

    @property
    def kernel(self) -> Value:
        return self.op.inputs[1]

    @property
    def result(self) -> Value:
        return (self.op if self.rearranged else self.nodes[-1]).outputs[0]

    @property
    def outputs(self) -> int:
        return self.result.shape[self.channel]

    @property
    def is_dense(self) -> bool:
        return self.op.kind in DENSE

    @property
    def is_bare(self) -> bool:
        """Whether it is no more than its op."""
        return self.nodes[-1].kind in LAYERS and self.weights.dtype == self.kernel.dtype

    @functools.cached_property
    def options(self) -> dict[str, Any]:
        arguments, settings = arguments_of(self.op), self.op.params["call"].settings
        names = () if self.is_dense else ("stride", "padding", "dilation", "groups", "channel_axis")
        precision = arguments["precision"] or settings.flag("jax_default_matmul_precision")
        return {name: arguments[name] for name in names} | {"precision": precision}

    @property
    def matrix(self) -> Matrix | None:
        """None for a depthwise or a grouped convolution."""
        matrix = Matrix(self.weights.shape, self.weights.dtype, self.outputs, self.is_transposed)
        if self.is_dense:
            return matrix
        plan = plan_of(len(matrix.shape) - 2, *self.op.params["call"].specs[:2], **self.options)
        outputs, inputs, *taps = plan.axes.rhs_spec
        return matrix._replace(order=(*taps, inputs, outputs)) if plan.groups == 1 else None

    def vectors(self, arrays: dict[Value, Any], first_scale: Any = None) -> Affine:
        """`first_scale` is that of narrow weights."""
        rows = {
            place: fn(*(wide(jnp.ravel(arrays[x])) for x in inputs))
            for place, (fn, inputs) in self.affine.items()
        }
        if first_scale is not None:
            rows["scale"] = first_scale * rows.get("scale", 1)
        return Affine(**{place: jnp.broadcast_to(x, self.outputs) for place, x in rows.items()})

    def replace(self, graph: Graph, result: Value) -> None:
        """Has `result` take the place of its own."""
        graph.replace([self.result], [result])
        if self.rearranged:
            graph.replace(self.nodes[-1].outputs, [self.rearranged])

    def next_place(self, places: tuple[str, ...]) -> str | None:
        """The first of `places` that comes after all those in use."""
        last = max(map(Affine._fields.index, self.affine), default=-1)
        return next((name for name in places if Affine._fields.index(name) > last), None)


def layers_in(graph: Graph) -> Iterator[Layer]:
    claimed: set[Node] = set()
    # Of two layers whose results are added, the later takes the sum.
    for node in reversed(graph.live_nodes):
        if node.kind in LAYERS and (layer := _start(graph, node)):
            while len(users := layer.result.live_users) == 1 and users[0] not in claimed:
                if not _takes(graph, layer, users[0]):
                    break
                layer.nodes.append(users[0])
            claimed.update(layer.nodes)
            yield layer


def _start(graph: Graph, node: Node) -> Layer | None:
    output, *others = opened(graph, node)
    first = next(x for x in output.views() if x.kind not in LAYOUTS or not x.source)
    if others or (op := op_of(first)) is None or op.kind not in LAYERS:
        return None
    arguments, (_, kernel, *bias), (result,) = arguments_of(op), op.inputs, op.outputs
    if arguments["out_sharding"] is not None or not all(map(is_plain, (*op.inputs, result))):
        return None
    if op.kind in DENSE and len(kernel.shape) != 2:
        return None
    channel = arguments.get("channel_axis", -1) % len(result.shape)
    layer = Layer([node], op, None if first is output else output, kernel, channel)
    layer.is_transposed = bool(arguments.get("transposed"))
    if layer.is_dense:
        _look_through_copies(layer)
    layer.affine |= {"bias": Vector(jnp.positive, bias)} if bias else {}
    return layer


def is_plain(x: Value) -> bool:
    has_sizes = all(type(size) is int and size > 0 for size in x.shape)
    return x.dtype in FLOATS and x.dtype != np.float64 and has_sizes and x.aval.sharding.mesh.empty


def _look_through_copies(layer: Layer) -> None:
    size = layer.kernel.aval.size
    while node := layer.weights.node:
        weights, shape = layer.weights, layer.kernel.shape
        source = next((x for x in node.inputs if x.aval.size == size), None)
        if source is None or source.dtype not in WEIGHT_TYPES:
            return
        if node.kind == "transpose" and weights.shape in (shape, shape[::-1]):
            if weights.shape[not layer.is_transposed] != layer.outputs:
                return
            layer.is_transposed ^= node.params["permutation"] == (1, 0)
        elif node.kind == "convert_element_type":
            if not (weights.dtype in FLOATS and holds(weights.dtype, source.dtype)):
                return
        elif node.kind == "mul" and _is_widened(source):
            factor = node.inputs[node.inputs[0] is source]
            if layer.affine or not _has_one_for_each_output(factor, layer):
                return
            layer.affine["scale"] = Vector(jnp.positive, [factor])
        elif node.kind != "reshape" or node.params["dimensions"] is not None:
            return
        layer.weights = source
        # A raised op's own copies are no nodes of the graph.
        layer.nodes[:0] = [node] * node.is_live


def _is_widened(x: Value) -> bool:
    return bool(x.node and x.kind == "convert_element_type" and x.node.inputs[0].bytes < x.bytes)


def _has_one_for_each_output(factor: Value, layer: Layer) -> bool:
    if factor.aval.size != layer.outputs:
        return bool(factor.aval.size == 1)
    # The outputs are the first axes of the weights, or the last.
    order = 1 if layer.is_transposed else -1
    sizes = [
        math.prod(shape[::order][:count])
        for count in range(len(factor.shape) + 1)
        for shape in (factor.shape, layer.weights.shape)
    ]
    return (layer.outputs, layer.outputs) in zip(sizes[::2], sizes[1::2], strict=True)


def _takes(graph: Graph, layer: Layer, node: Node) -> bool:
    """Adds what a node does to the epilogue, if the kernel can do that next."""
    result = layer.result
    if [(y.shape, y.dtype) for y in node.outputs] != [(result.shape, result.dtype)]:
        return False
    op = op_in(graph, node) if node.kind.startswith("jprim.") else node
    if op is None or result not in op.inputs:
        return False
    if activation := _activated(layer.activation, op, result):
        layer.activation = activation
        return True
    if layer.activation != Activation() or layer.residual:
        return False
    if op.kind == "jprim.batch_norm":
        return _takes_norm(layer, arguments_of(op))
    if op.kind not in _STEPS or (op.kind in ("sub", "div") and op.inputs[0] is not result):
        return False
    other, (places, fn) = op.inputs[op.inputs[0] is result], _STEPS[op.kind]
    is_per_channel = all(n == 1 for axis, n in enumerate(other.shape) if axis != layer.channel)
    if is_per_channel and (place := layer.next_place(places)):
        layer.affine[place] = Vector(fn, [other])
    elif op.kind == "add" and other.shape == result.shape:
        layer.residual = other
    else:
        return False
    return True


def _takes_norm(layer: Layer, given: dict[str, Any]) -> bool:
    is_along_channels = given["channel_axis"] % len(layer.result.shape) == layer.channel
    if given["step"] != "infer" or given["x"] is not layer.result or not is_along_channels:
        return False
    if not layer.next_place(("second_scale",)):
        return False

    bias = layer.affine.get("bias", Vector(lambda: 0, []))
    means = [given["running_mean"], *bias.inputs]
    layer.affine["bias"] = Vector(lambda mean, *others: bias.fn(*others) - mean, means)
    layer.affine["second_scale"] = Vector(
        lambda variance, scale=1: inverse_std(variance, given["epsilon"]) * scale,
        list(filter(None, [given["running_var"], given["scale"]])),
    )
    if given["bias"]:
        layer.affine["second_bias"] = Vector(jnp.positive, [given["bias"]])
    return True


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
    if before != Activation():
        return None
    if node.kind == "jprim.gelu":
        return Activation("tanh gelu" if arguments_of(node)["approximate"] else "exact gelu")
    return ACTIVATIONS.get(node.kind)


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
