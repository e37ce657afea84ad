"""Compiles a loop of small equations as one kernel, and a stencil as one pass over its grid.

Where something in a loop cannot be part of a kernel, the equations between such things become one
kernel each.
"""

import collections
import functools
import math
import weakref
from typing import Any, NamedTuple

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.graph import LAYOUTS, PRODUCTS, Graph, Node, bodies, equations
from jprim.passes import regions
from jprim.passes.loops import obstacles, one_kernel, stencils
from jprim.passes.loops.one_kernel import LARGEST

LOOPS = ("scan", "while")

_FEWEST_STEPS = 4
# A small equation's call costs what about so many elements of a large one do. A loop is rewritten
# if that makes a tenth of its time.
_ELEMENTS_IN_A_CALL, _LEAST_SHARE = 64, 0.1
# XLA would fuse fewer equations into about one kernel anyway.
_SHORTEST_RUN = 8


def enclose_small_loops(graph: Graph) -> Graph:
    if not (regions.may_be_rewritten() and one_kernel.is_available()):
        return graph
    enclosed = set()
    for node in graph.live_nodes:
        if node.kind in LOOPS and reason_to_leave(node.equation) is None:
            kind = STENCIL if stencils.is_stencil(node.equation) else SMALL
            enclosed.add(node)
            regions.enclose(graph, [node], kind)

    def holds_loop(node: Node) -> bool:
        return node not in enclosed and equations.holds(node.equation, _is_loop)

    return bodies.rewritten(graph, bodies.once(_enclosed_body), holds_loop)


def _enclosed_body(body: Jaxpr, _: Any) -> Jaxpr:
    return bodies.edited(body, enclose_small_loops)


def _is_loop(equation: Equation) -> bool:
    return equation.primitive.name in LOOPS


def reason_to_leave(loop: Equation) -> str | None:
    """Why a loop is not rewritten, if it is not."""
    steps = loop.params.get("length", _FEWEST_STEPS)
    if loop.effects:
        return "it has an effect"
    if type(steps) is not int or steps < _FEWEST_STEPS:
        return "it has too few steps"
    small, elements = _load_of(loop)
    if small * _ELEMENTS_IN_A_CALL < _LEAST_SHARE * elements and not stencils.is_stencil(loop):
        return "its time goes to large arrays"
    return None


class _Load(NamedTuple):
    """The number of small equations, and the elements of the others."""

    small: float
    elements: float


_LOADS = weakref.WeakKeyDictionary[Jaxpr, _Load]()


def _load_of(equation: Equation) -> _Load:
    name, call = equation.primitive.name, equation.params.get("call")
    inner = [call.jaxpr] if call else list(jaxprs.inner_jaxprs(equation))
    if inner and "scatter" not in name:
        return _total(map(_load_of_body, inner))
    atoms = [*equation.invars, *equation.outvars]
    if name in one_kernel.WINDOWS or "scatter" in name or name == "maybe_set":
        atoms = atoms[1:] if name in ("dynamic_slice", "gather", "slice") else atoms[1:-1]
    size = max((getattr(x.aval, "size", 0) for x in atoms), default=0)
    if type(size) is not int:
        return _Load(0, math.inf)
    if name in PRODUCTS:
        # The root of the three sizes' product is the multiply-adds, of which 8 cost one element.
        size = max(size / 4, math.sqrt(math.prod(x.aval.size for x in atoms)) / 8)
    return _Load(1, 0) if size <= LARGEST else _Load(0, size)


def _load_of_body(body: Jaxpr) -> _Load:
    if body not in _LOADS:
        _LOADS[body] = _total(map(_load_of, _compat.opened(body).eqns))
    return _LOADS[body]


def _total(loads: Any) -> _Load:
    return _Load(*map(sum, zip(_Load(0, 0), *loads, strict=True)))


def _in_kernels(graph: Graph, is_inside: bool = False) -> Graph:
    """`graph` with its small parts in line, and in kernels unless it `is_inside` one already."""
    while (opened := _opened(graph, is_inside)) is not graph:
        graph = opened
    whole = set() if is_inside else {x for x in graph.nodes if obstacles.of(x.equation) is None}
    for node in filter(lambda node: obstacles.has_bodies(node.equation), graph.live_nodes):
        inner = functools.partial(
            bodies.once(_body_in_kernels, is_inside or node in whole), constants=()
        )
        if any(inner(body) is not body for body in jaxprs.inner_jaxprs(node.equation)):
            graph.splice(
                functools.partial(bodies.with_new_bodies, node.equation, inner), node.inputs, node
            )
    graph = graph.edited()
    return graph if is_inside else _with_runs_as_kernels(graph)


def _body_in_kernels(body: Jaxpr, _: Any, is_inside: bool) -> Jaxpr:
    return bodies.edited(body, functools.partial(_in_kernels, is_inside=is_inside))


def _opened(graph: Graph, is_inside: bool) -> Graph:
    """Puts in line the replacements, and the calls that cannot be part of a kernel as a whole."""
    for node in graph.live_nodes:
        body = obstacles.replacement(node.equation)
        is_call = equations.is_plain_jit(node.equation) or node.kind.startswith("custom_")
        if body is None and is_call and node.kind in _compat.WRAPPERS and not is_inside:
            body = obstacles.of(node.equation) and equations.body_of(node.equation)
        if body is not None:
            graph.splice(functools.partial(jaxprs.evaluate, body), node.inputs, node)
    return graph.edited()


def _with_runs_as_kernels(graph: Graph) -> Graph:
    """Small nodes and others take turns. Each joins the first turn that has its inputs ready."""
    turns: dict[Node, int] = {}
    runs = collections.defaultdict(list)
    for node in graph.live_nodes:
        earlier = [turns[x.node] for x in node.inputs if x.node in turns]
        is_small = _is_small(node)
        # Each kernel makes its constants again, so that XLA can fold them.
        if (
            is_small
            and _is_free(node)
            and not earlier
            and all(x.node or x.given is not None for x in node.inputs)
        ):
            continue
        turn = max(earlier, default=0)
        turns[node] = turn + (turn % 2 == is_small)
        if is_small:
            runs[turns[node]].append(node)
    for run in filter(_is_worth_a_kernel, runs.values()):
        inside = set(run)
        read = (x for node in run for x in node.inputs if x.node not in inside)
        inputs = [x for x in dict.fromkeys(read) if x.node in turns or x in graph.inputs]
        outputs = [y for node in run for y in node.outputs if not inside.issuperset(y.live_users)]
        kernel = functools.partial(one_kernel.call, graph.part(inputs, outputs))
        graph.replace(outputs, graph.add(kernel, inputs, run[-1]))
    return graph.edited()


def _is_small(node: Node) -> bool:
    """A window of a large array stays with what makes that, which XLA may then skip or reuse."""
    arrays = [*node.outputs, *(x for x in node.inputs if x.node)]
    is_plain = obstacles.of(node.equation) is None
    return is_plain and (_has_loop(node) or all(x.aval.size <= LARGEST for x in arrays))


def _is_free(node: Node) -> bool:
    return node.kind in LAYOUTS or node.kind in ("convert_element_type", "iota")


def _has_loop(node: Node) -> bool:
    return node.kind in LOOPS or equations.holds(node.equation, _is_loop)


def _is_worth_a_kernel(run: list[Node]) -> bool:
    work = (_load_of(node.equation).small for node in run if not _is_free(node))
    return any(map(_has_loop, run)) or sum(work) >= _SHORTEST_RUN


SMALL = regions.Kind(_in_kernels, enclose_small_loops, helps_gradients=True, is_transparent=True)
STENCIL = SMALL._replace(rewrite=stencils.in_one_pass)
