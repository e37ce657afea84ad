"""Compiles a loop of small equations as one kernel, and a stencil as one pass over its grid."""

import functools
import math
import weakref
from typing import Any, NamedTuple

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.graph import PRODUCTS, Graph, Node, bodies, equations
from jprim.passes import regions
from jprim.passes.loops import inline_forms, obstacles, one_kernel, stencils
from jprim.passes.loops.one_kernel import LARGEST
from jprim.passes.loops.simplification import LOOPS, simplified

_FEWEST_STEPS = 4
# A small equation's call costs what about so many elements of a large one do. A loop is rewritten
# if that makes a tenth of its time.
_ELEMENTS_IN_A_CALL, _LEAST_SHARE = 64, 0.1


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


def obstacle_in(graph: Graph) -> obstacles.Obstacle | None:
    """What keeps the loop of a simplified graph from being one kernel."""
    loops = (node for node in graph.live_nodes if node.kind in LOOPS)
    return next(filter(None, (obstacles.of(loop.equation) for loop in loops)), None)


def _as_one_kernel(graph: Graph) -> Graph:
    simple = simplified(graph.jaxpr())
    if obstacle_in(simple):
        return bodies.rewritten(graph, bodies.once(_in_parts), lambda node: True)
    for loop in (node for node in simple.live_nodes if node.kind in LOOPS):
        # Numbers stay inside, where XLA can fold them.
        inputs = [x for x in dict.fromkeys(loop.inputs) if x.constant is None or x in simple.inputs]
        kernel = functools.partial(one_kernel.call, simple.part(inputs, loop.outputs))
        simple.splice(kernel, inputs, loop)
    return simple.edited()


def _in_parts(body: Jaxpr, _: Any) -> Jaxpr:
    """For a loop that cannot be one kernel: its inner loops may be, and some forms win anyway."""

    def edit(graph: Graph) -> Graph:
        for node in graph.live_nodes:
            if form := inline_forms.winning_anywhere(node.equation):
                graph.splice(form, node.inputs, node)
        graph = bodies.rewritten(
            graph.edited(), bodies.once(_in_parts), lambda node: node.kind not in LOOPS
        )
        return enclose_small_loops(graph)

    return bodies.edited(body, edit)


SMALL = regions.Kind(_as_one_kernel, enclose_small_loops, helps_gradients=True, is_transparent=True)
STENCIL = SMALL._replace(rewrite=stencils.in_one_pass)
