"""Running the nodes of a graph, in the contexts that they were written in."""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

from jax.extend import source_info_util

from jprim.core.jaxprs import Equation
from jprim.passes import walk
from jprim.passes.matching.graph import Graph, Node, Value

# Applies a node's own equation to its operands.
Rebind: TypeAlias = Callable[[Node, Sequence[Any]], Sequence[Any]]


def as_written(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    return walk.rebind(node.equation, operands, node.params)


def function_of(graph: Graph, rebind: Rebind = as_written) -> Callable[..., list[Any]]:
    return functools.partial(_run, graph, rebind)


def _run(graph: Graph, rebind: Rebind, *inputs: Any) -> list[Any]:
    arrays = dict(zip(graph.inputs, inputs, strict=True))
    run_nodes(graph.schedule(), arrays, rebind)
    return read(graph.outputs, arrays)


def run_nodes(nodes: Iterable[Node], arrays: dict[Value, Any], rebind: Rebind = as_written) -> None:
    """Adds the outputs of `nodes` to `arrays`."""
    for node in nodes:
        operands = read(node.inputs, arrays)
        with node.equation.ctx.manager, _written_at(*node.callers, node.equation):
            outputs = node.run(*operands) if node.run else rebind(node, operands)
        arrays.update(zip(node.outputs, outputs, strict=True))


def read(values: Iterable[Value], arrays: dict[Value, Any]) -> list[Any]:
    return [arrays.get(value, value.given) for value in values]


def _written_at(*nested: Equation) -> AbstractContextManager[Any]:
    """Gives new equations the traceback of the last of some nested ones, and the scopes of all."""
    scopes = source_info_util.current_name_stack()
    for equation in nested:
        scopes += equation.source_info.name_stack
    return source_info_util.user_context(nested[-1].source_info.traceback, name_stack=scopes)
