"""Lets equal graphs share what is made of them, so that a repeated layer is traced once."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from jax.extend import source_info_util

from jprim.core.jaxprs import Equation
from jprim.core.settings import Settings
from jprim.graph import equations
from jprim.graph.graph import Graph
from jprim.graph.nodes import Value

T = TypeVar("T")

_MOST_EQUATIONS = 4096


def shared(maxsize: int) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Caches a function, whose arguments that are graphs compare by what they compute.

    The cache takes the graphs over. One that holds arrays is not cached, lest they be kept alive.
    """

    def decorate(fn: Callable[..., T]) -> Callable[..., T]:
        @functools.lru_cache(maxsize)
        def cached(*keys: Any) -> T:
            return fn(*(key.graph if isinstance(key, _Key) else key for key in keys))

        @functools.wraps(fn)
        def call(*arguments: Any) -> T:
            if any(isinstance(x, Graph) and _holds_arrays(x) for x in arguments):
                return fn(*arguments)
            return cached(*(_Key(x) if isinstance(x, Graph) else x for x in arguments))

        return call

    return decorate


def by_equation(fn: Callable[[Equation], T]) -> Callable[[Equation], T]:
    """Caches a function of an equation by what that computes, unless it may hold arrays."""
    results: dict[Hashable, T] = {}

    @functools.wraps(fn)
    def call(equation: Equation) -> T:
        if "callback" in equation.primitive.name or equations.closed_over(equation):
            return fn(equation)
        key = equations.identity(equation), *(x.aval for x in equation.invars), Settings.current()
        if key not in results:
            if len(results) >= _MOST_EQUATIONS:
                results.clear()
            return results.setdefault(key, fn(equation))
        return results[key]

    return call


def _holds_arrays(graph: Graph) -> bool:
    read = (*(x for node in graph.nodes for x in node.inputs), *graph.outputs)
    given = (x for x in read if x.given is not None)
    # A callback may close over anything.
    has_more = (equations.closed_over(x.equation) or "callback" in x.kind for x in graph.nodes)
    return any(x.constant is None for x in given) or any(has_more)


class _Key:
    def __init__(self, graph: Graph) -> None:
        values = [*graph.inputs, *(y for node in graph.nodes for y in node.outputs)]
        numbers = {value: number for number, value in enumerate(values)}

        def described(x: Value) -> Hashable:
            return numbers[x] if x in numbers else (x.aval, x.constant.tobytes())

        steps = ((equations.identity(x.equation), *map(described, x.inputs)) for x in graph.nodes)
        self.structure = *(x.aval for x in graph.inputs), *steps, *map(described, graph.outputs)
        self.graph = graph
        # Each use has scopes of its own, and a caller's jaxpr may hold arrays.
        unscoped = source_info_util.new_source_info().name_stack
        for node in graph.with_hidden_nodes():
            source = node.equation.source_info.replace(name_stack=unscoped)
            node.callers, node.equation = (), node.equation.replace(source_info=source)

    def __hash__(self) -> int:
        return hash(self.structure)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self.structure == other.structure
