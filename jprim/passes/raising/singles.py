"""Raises single equations: primitives such as `cholesky`, and calls of JAX's own functions.

These need no pattern. Their derivatives and vmaps are JAX's, in which they are found again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax

from jprim.core import jaxprs, settings
from jprim.core.call import Definition
from jprim.core.jaxprs import Jaxpr
from jprim.graph import Graph, Node, bodies, equations, foreign
from jprim.graph.graph import traced
from jprim.graph.sharing import shared
from jprim.lowering.target import Placement
from jprim.passes import regions
from jprim.passes.derivatives import Function
from jprim.passes.raising import memory
from jprim.passes.raising.raised import Raised, calls_in
from jprim.passes.selection import Selection

# Gives a function of a node's inputs that computes its outputs with an op, or None if none can.
Rule: TypeAlias = Callable[[Node], Function | None]

# By the name of a primitive, or of one of `equations.WHOLE_FUNCTIONS`.
RULES: dict[str, Rule] = {}


def raises(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def is_call_of(node: Node, fn: Callable[..., Any]) -> bool:
    """Whether a node is just `fn(*inputs)`, and not, say, a derivative that has kept its name."""
    try:
        (*_, call) = jax.make_jaxpr(fn)(*(x.aval for x in node.inputs)).eqns
    except (TypeError, ValueError):
        return False
    ours, theirs = (equations.body_of(x) for x in (call, node.equation))
    return ours is theirs or str(ours) == str(theirs)


class Single(regions.FoundAgain, Raised):
    def __init__(self, op: Definition, written: Jaxpr, ops: Jaxpr, selection: Selection) -> None:
        super().__init__(op, written, ops)
        self.selection = selection

    def found_again(self, graph: Graph) -> Graph:
        return _everywhere(graph, self.selection)

    def hides_residuals(self) -> bool:
        return True


def raise_singles(graph: Graph, selection: Selection) -> Graph:
    budget = functools.cache(lambda: memory.Budget(graph))
    for node in graph.live_nodes:
        if foreign.is_lineax_solve(node.equation) and regions.may_be_rewritten():
            regions.enclose(graph, [node], _lineax(selection))
        elif (rule := RULES.get(_name(node))) and _is_plain(node):
            with node.equation.ctx.manager, settings.default_semantics():
                single = _raised(graph, node, rule, selection)
            if single and _is_wanted(single, node, budget()):
                graph.splice(single.bind, _operands(node), node)
    return graph.edited()


def _is_wanted(single: Single, node: Node, budget: memory.Budget) -> bool:
    """A private op is of use only for its kernel. A kernel must not store what XLA would fuse."""
    wins = single.refusal(Placement.expected()) is None
    fits = single.op.replaces_a_call or budget.allows([*node.inputs, *node.outputs])
    return fits if wins else not single.op.is_private


def _name(node: Node) -> str:
    return node.params["name"] if equations.is_whole_function(node.equation) else node.kind


def _is_plain(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    is_static = all(type(size) is int for x in values for size in x.shape)
    return is_static and all(map(regions.is_off_meshes, values))


def _operands(node: Node) -> list[Any]:
    return list(dict.fromkeys(node.inputs))


def _raised(graph: Graph, node: Node, rule: Rule, selection: Selection) -> Single | None:
    if (replacement := rule(node)) is None:
        return None
    operands = _operands(node)

    def with_op(*arrays: Any) -> list[Any]:
        results: Sequence[Any] = replacement(*(arrays[operands.index(x)] for x in node.inputs))
        return list(map(jaxprs.as_weak_as, results, (y.aval for y in node.outputs)))

    ops = traced(with_op, [x.aval for x in operands])
    single = _single(graph.part(operands, node.outputs), ops, selection)
    return single if all(map(selection, single.calls)) else None


@shared(maxsize=256)
def _single(written: Graph, ops: Graph, selection: Selection) -> Single:
    jaxpr = ops.jaxpr()
    return Single(calls_in(jaxpr)[-1].op, written.jaxpr(), jaxpr, selection)


def _everywhere(graph: Graph, selection: Selection) -> Graph:
    graph = raise_singles(graph, selection)
    return bodies.rewritten(graph, bodies.once(_in_body, selection), lambda node: True)


def _in_body(body: Jaxpr, _: Any, selection: Selection) -> Jaxpr:
    return bodies.edited(body, functools.partial(_everywhere, selection=selection))


@functools.cache
def _lineax(selection: Selection) -> regions.Kind:
    """Lineax hides a solver's steps in a primitive of its own, which has their derivatives."""

    def opened(graph: Graph) -> Graph:
        node = graph.nodes[-1]
        if steps := foreign.implementation(node.equation):
            graph.splice(steps, node.inputs, node)
        return _everywhere(graph.edited(), selection)

    return regions.Kind(opened, functools.partial(_everywhere, selection=selection), True)
