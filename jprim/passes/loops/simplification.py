"""Readies a small loop to be one kernel. XLA cannot do these things across a kernel's edge.

Calls and small routines are put in line, and what no step changes is computed before the loop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jprim import _compat
from jprim.core import jaxprs, settings
from jprim.core.call import call_of
from jprim.core.jaxprs import Equation, Jaxpr, Parts
from jprim.core.rewrite import rewrite_of
from jprim.graph import LAYOUTS, Graph, Node, Value, bodies, descendants, equations, foreign
from jprim.graph.sharing import by_equation
from jprim.lowering import choice
from jprim.lowering.target import Placement
from jprim.passes.derivatives import Function
from jprim.passes.loops import inline_forms, obstacles
from jprim.passes.loops.one_kernel import LARGEST
from jprim.passes.raising.singles import Single

LOOPS = ("scan", "while")
_CPU = Placement(("cpu",))


def simplified(jaxpr: Jaxpr) -> Graph:
    pruned = jaxprs.without_dead_code(_simplified(jaxpr).jaxpr())
    return Graph(pruned, inlines=lambda _: False)


def _simplified(jaxpr: Jaxpr) -> Graph:
    graph = Graph(jaxpr, inlines=_is_mere_call)
    while (opened := _opened(graph)) is not graph:
        graph = opened
    for node in graph.live_nodes:
        if node.kind in LOOPS and not obstacles.is_mapped_loop(node.equation):
            graph.splice(functools.partial(_hoisted_loop, node.equation), node.inputs, node)
        elif obstacles.has_bodies(node.equation) and not is_inline_form(node.equation):
            rebuilt = functools.partial(bodies.with_new_bodies, node.equation, _simplified_body)
            graph.splice(rebuilt, node.inputs, node)
    return graph.edited()


def _simplified_body(body: Jaxpr) -> Jaxpr:
    return bodies.retraced(body, _simplified(body))


def is_inline_form(equation: Equation) -> bool:
    """Whether it calls a function of this package, which are traced and lowered only once."""
    return equations.is_from(equation, __package__)


def _is_mere_call(equation: Equation) -> bool:
    """Nothing will be differentiated any more, so a custom derivative does not matter."""
    name = equation.primitive.name
    if name == "jit":
        return equations.is_plain_jit(equation) and not is_inline_form(equation)
    return name in _compat.WRAPPERS and name not in ("remat2", "checkpoint")


def _opened(graph: Graph) -> Graph:
    for node in graph.live_nodes:
        is_call = _is_mere_call(node.equation)
        body = equations.body_of(node.equation) if is_call else _replacement_of(node.equation)
        if body is not None:
            graph.remove(node, graph.inline(body, node.inputs, node))
    return graph.edited()


def _replacement_of(equation: Equation) -> Jaxpr | None:
    """What an equation becomes on one CPU, inside a small loop. None if it stays as it is."""
    is_replaced = equation.primitive.name in (*inline_forms.FORMS, "custom_linear_solve")
    if is_replaced or "call" in equation.params or foreign.implementation(equation):
        return _replacement(equation)
    return None


@by_equation
def _replacement(equation: Equation) -> Jaxpr | None:
    rewrite, call = rewrite_of(equation), call_of(equation)
    # A kernel beats XLA's own call, but inline code has no call at all.
    if isinstance(rewrite, Single) and _is_inline(rewrite.written):
        return rewrite.written
    if call and call.op.replaces_a_call and call.settings.is_automatic and _is_inline(call.jaxpr):
        return call.jaxpr
    if rewrite:
        return rewrite.written if rewrite.is_transparent else rewrite.version_for(_CPU)
    avals = [x.aval for x in equation.invars]
    if not all(type(size) is int for aval in avals for size in getattr(aval, "shape", [None])):
        return None
    with equation.ctx.manager, settings.default_semantics(), jax.disable_jit(False):
        fn = _function(equation)
        if fn is None:
            return None
        types = [y.aval for y in equation.outvars]
        jaxpr = jax.make_jaxpr(lambda *xs: list(map(jaxprs.as_weak_as, fn(*xs), types)))(*avals)
    return jaxprs.without_dead_code(jaxpr)


def _is_inline(jaxpr: Jaxpr) -> bool:
    return not any(obstacles.of(node.equation) for node in _simplified(jaxpr).live_nodes)


def _function(equation: Equation) -> Function | None:
    if call := call_of(equation):
        return None if choice.choose(call, _CPU).kernel else choice.in_lax(call, _CPU)
    if form := inline_forms.FORMS.get(equation.primitive.name):
        return form(equation)
    if equation.primitive.name == "custom_linear_solve":
        return functools.partial(_solve, equation)
    return foreign.implementation(equation)


def _solve(equation: Equation, *operands: jax.Array) -> list[jax.Array]:
    """Of the four bodies of a `custom_linear_solve`, only the third runs. Each has its operands."""
    counts = equation.params["const_lengths"]
    own = operands[sum(counts[:2]) : sum(counts[:3])]
    return jaxprs.evaluate(equation.params["jaxprs"].solve, *own, *operands[sum(counts) :])


def _hoisted_loop(loop: Equation, *operands: Any) -> list[Any]:
    if loop.primitive.name == "scan":
        given = Parts.of(loop, operands)
        step = _hoisted(loop.params["jaxpr"], given.constants)
        return bodies.scan_like(loop, step, given._replace(constants=[]))
    first = loop.params["cond_nconsts"]
    second = first + loop.params["body_nconsts"]
    goes_on = _hoisted(loop.params["cond_jaxpr"], operands[:first])
    step = _hoisted(loop.params["body_jaxpr"], operands[first:second])
    carried = list(map(jaxprs.as_array, operands[second:]))
    return lax.while_loop(lambda x: goes_on(*x)[0], lambda x: step(*x), carried)


def _hoisted(body: Jaxpr, constants: Sequence[Any]) -> Callable[..., list[Any]]:
    """Computes what depends on the `constants` alone, and returns a function of the rest."""
    graph = _simplified(body)
    fixed, nodes = graph.inputs[: len(constants)], graph.live_nodes
    staying = (y for node in nodes if not _may_move(node) for y in node.outputs)
    varying = descendants([*graph.inputs[len(constants) :], *staying], nodes)
    # XLA folds numbers by itself.
    unfolded = (y for node in nodes if obstacles.of(node.equation) for y in node.outputs)
    movable = descendants([*fixed, *unfolded], nodes) - varying
    read = (x for node in nodes if not varying.isdisjoint(node.outputs) for x in node.inputs)
    sources = (_without_layouts(x) for x in (*read, *graph.outputs) if x in movable)
    moved = [x for x in dict.fromkeys(sources) if x.node]
    if not moved:
        return functools.partial(graph, *constants)
    arrays = graph.part(fixed, moved)(*constants)
    return functools.partial(
        graph.part([*moved, *graph.inputs], graph.outputs), *arrays, *constants
    )


def _may_move(node: Node) -> bool:
    """Whether it is cheap and cannot fail, since the loop may take no step."""
    is_plain = not obstacles.has_bodies(node.equation) or is_inline_form(node.equation)
    is_jaxs = "callback" not in node.kind and node.kind != "ffi_call" and "call" not in node.params
    sizes = (getattr(y.aval, "size", 0) for y in (*node.inputs, *node.outputs))
    return is_plain and is_jaxs and max(sizes, default=0) <= LARGEST


def _without_layouts(x: Value) -> Value:
    while x.node and x.kind in LAYOUTS:
        x = x.node.inputs[0]
    return x
