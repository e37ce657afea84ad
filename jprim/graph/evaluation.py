"""Runs the nodes of a graph, in the contexts that they were written in."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend import source_info_util

from jprim.core import jaxprs
from jprim.graph.nodes import Node, Value

# Computes a node's outputs from its operands.
Rebind: TypeAlias = Callable[[Node, Sequence[Any]], Sequence[Any]]


def as_written(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    return jaxprs.rebind(node.equation, operands, node.params)


def evaluate(
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    arguments: Sequence[Any],
    rebind: Rebind = as_written,
) -> list[Any]:
    arrays = dict(zip(inputs, arguments, strict=True))
    last_readers = {x: node for node in nodes for x in node.inputs} | dict.fromkeys(outputs)
    for node in nodes:
        operands = [arrays.get(x, x.given) for x in node.inputs]
        with written_at(node):
            arrays.update(zip(node.outputs, rebind(node, operands), strict=True))
        # Outside jit these are real arrays.
        for x in node.inputs:
            if last_readers[x] is node:
                arrays.pop(x, None)
    return [arrays.get(x, x.given) for x in outputs]


@contextlib.contextmanager
def written_at(node: Node) -> Iterator[None]:
    """Gives new equations a node's context and traceback, and the scopes of all its callers."""
    scopes = source_info_util.current_name_stack()
    for equation in (*node.callers, node.equation):
        scopes += equation.source_info.name_stack
    traceback = node.origin.source_info.traceback
    with node.equation.ctx.manager, source_info_util.user_context(traceback, name_stack=scopes):
        yield
