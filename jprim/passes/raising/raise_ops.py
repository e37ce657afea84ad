"""Raises a graph, and the bodies of its nodes."""

import functools
from typing import Any

from jprim.core.jaxprs import Jaxpr
from jprim.core.rewrite import rewrite_of
from jprim.graph import PRODUCTS, Graph, bodies
from jprim.lowering.target import Placement
from jprim.ops.attention import attention_op
from jprim.passes.raising import checkpoints, inlining, misses, pairs
from jprim.passes.raising.rewriting import raise_patterns
from jprim.passes.raising.singles import raise_singles
from jprim.passes.selection import Selection

_ATTENTION_GRADIENT = attention_op.grad.primitive.name


def raise_ops(graph: Graph, selection: Selection) -> Graph:
    graph = checkpoints.restore_products(graph, functools.partial(_attention_wins, selection))
    raise_patterns(graph, selection)
    graph = raise_singles(graph.edited(), selection)
    paired = pairs.raise_pairs(graph, functools.partial(raise_ops, selection=selection))
    in_body = bodies.once(_raised_body, selection, misses.current_log.value)
    return bodies.rewritten(graph, in_body, lambda node: node not in paired)


def _raised_body(body: Jaxpr, constants: tuple[Any, ...], selection: Selection, _: Any) -> Jaxpr:
    graph = Graph(body, constants, inlining.within_budget(body))
    raised = raise_ops(graph, selection)
    # A checkpoint's restored products are dead, and `explain` must not count them.
    has_dead_products = any(node.kind in PRODUCTS and not node.is_live for node in graph.nodes)
    return body if raised is graph and not has_dead_products else bodies.retraced(body, raised)


def _attention_wins(selection: Selection, body: Jaxpr) -> bool:
    graph = Graph(body)
    # This is only a trial, whose misses are not the user's.
    with misses.current_log(None):
        raise_patterns(graph, selection)
    nodes = graph.edited().nodes
    gradients = (rewrite_of(x.equation) for x in nodes if x.kind == _ATTENTION_GRADIENT)
    return any(x and x.refusal(Placement.expected()) is None for x in gradients)
