"""Turns a function and its fixed arguments into a program for each type of the later ones."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jprim.core.settings import Settings
from jprim.graph import Graph, equations
from jprim.passes import pipeline
from jprim.passes.fusion.packing import Storage
from jprim.passes.raising import inlining
from jprim.passes.selection import Selection
from jprim.passes.specialization import Specialization
from jprim.serving.function import Function


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`run` takes the constants at `places`, and then the arrays among the arguments.

    JAX's caches may outlive a frozen function, so this holds only the number of its constants.
    """

    constants: int
    places: list[int]
    run: Callable[..., Any]
    rebuild_result: Callable[[Sequence[Any]], Any]


def program_for(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
    """For arguments that are being traced. The caller holds the weights' lock."""
    weights, traced = function.weights, function.trace(args, kwargs)
    jaxpr, placement = traced.jaxpr, weights.placement
    known = [*function.inputs, *[None] * (len(jaxpr.in_avals) - len(function.inputs))]
    has_kernels = placement.is_one_cpu and Settings.current().is_automatic
    storage = Storage(has_kernels, narrow=weights.format_of)
    specialization = Specialization(weights.store.table, storage)
    specialize = functools.partial(specialization.run, known=known)
    passes = pipeline.passes(Selection.of(None, ()), specialize)
    graph = pipeline.run(Graph(jaxpr, inlines=inlining.within_budget(jaxpr)), passes)

    scope = specialization.scope(graph, known)
    stored = {x: fixed for x in scope.stored() if (fixed := scope.get(x))}
    inputs = [*stored, *graph.inputs[len(function.inputs) :]]
    run = graph.part(inputs, graph.outputs, with_effects=True)
    left = (x for node in run.nodes for x in equations.closed_over(node.equation))
    function.capture.check_none_is_left([*left, *(x.given for n in run.nodes for x in n.inputs)])
    for node in run.nodes:
        # Only their scopes matter now, and their jaxprs may hold the caller's arrays.
        source = node.equation.source_info.replace(traceback=node.origin.source_info.traceback)
        node.equation = node.equation.replace(source_info=source)
        node.callers = tuple(caller.replace(params={}) for caller in node.callers)
    return Program(*weights.prepared(list(stored.values())), run, traced.rebuild_result)
