"""Joins a 1x1 convolution, the depthwise one that follows, and any 1x1 after that."""

import functools
from typing import Any

import jax

from jprim.core import settings
from jprim.core.call import call_of
from jprim.graph import Graph, Node
from jprim.lowering import choice
from jprim.ops.fused import ConvLayer, ConvOptions, fused_bottleneck, fused_conv
from jprim.passes.fusion.ops import ONE_CPU, arguments_of

_CONV = fused_conv.primitive.name


def fuse_bottlenecks(graph: Graph) -> Graph:
    claimed: set[Node] = set()
    for node in (x for x in graph.live_nodes if x.kind == _CONV):
        if node in claimed or not (second := _next(node)) or dict(_options(second))["groups"] == 1:
            continue
        third = _next(second)
        if third and _splice(graph, [node, second, third]):
            claimed.update([second, third])
        elif _splice(graph, [node, second]):
            claimed.add(second)
    return graph.edited()


def _options(conv: Node) -> Any:
    return arguments_of(conv)["options"]


def _next(conv: Node) -> Any:
    """The convolution that alone reads this one's result, as its input."""
    (y,) = conv.outputs
    user, *others = y.live_users
    is_next = not others and user.kind == _CONV and user.inputs[0] is y
    return user if is_next and arguments_of(conv)["residual"] is None else None


def _splice(graph: Graph, nodes: list[Node]) -> bool:
    given = list(map(arguments_of, nodes))
    options = tuple(ConvOptions(*(each[name] for name in ConvOptions._fields)) for each in given)
    layers = [ConvLayer(each["weights"], each["affine"]) for each in given]
    inputs, tree = jax.tree.flatten((given[0]["x"], layers, given[-1]["residual"]))
    (result,) = graph.add(functools.partial(_fused, tree, options), inputs, nodes[-1])
    call = call_of(result.node.equation)
    if wins := call is not None and choice.choose(call, ONE_CPU).kernel is not None:
        graph.replace(nodes[-1].outputs, [result])
    return wins


def _fused(tree: Any, options: tuple[ConvOptions, ...], *arrays: Any) -> list[Any]:
    with settings.default_semantics():
        return [fused_bottleneck(*tree.unflatten(arrays), options=options)]
