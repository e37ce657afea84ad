"""Running the nodes of a graph, in the contexts that they were written in."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from jax.extend import source_info_util

from jprim.graph.graph import Graph, Node, Value, ancestors
from jprim.passes import walk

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
        with written_at(node):
            outputs = node.run(*operands) if node.run else rebind(node, operands)
        arrays.update(zip(node.outputs, outputs, strict=True))


def read(values: Iterable[Value], arrays: dict[Value, Any]) -> list[Any]:
    return [arrays.get(value, value.given) for value in values]


@contextlib.contextmanager
def written_at(node: Node) -> Iterator[None]:
    """Gives new equations a node's context and traceback, and the scopes of all its callers."""
    scopes = source_info_util.current_name_stack()
    for equation in (*node.callers, node.equation):
        scopes += equation.source_info.name_stack
    traceback = node.equation.source_info.traceback
    with node.equation.ctx.manager, source_info_util.user_context(traceback, name_stack=scopes):
        yield


def computed(values: Sequence[Value], arrays: dict[Value, Any]) -> list[Any]:
    """`values`, from `arrays`, by running the nodes that lie between them."""
    needed = ancestors((x.node for x in values if x.node and x not in arrays), stops=arrays)
    run_nodes(sorted(needed, key=lambda node: node.position), arrays := dict(arrays))
    return read(values, arrays)
