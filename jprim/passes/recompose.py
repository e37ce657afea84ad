"""`recompose`: raises plain JAX into ops."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jprim import _compat
from jprim.core import checks
from jprim.core.jaxprs import Jaxpr
from jprim.core.settings import Settings
from jprim.graph import equations
from jprim.graph.graph import Graph, Node
from jprim.ops.attention import attention_op
from jprim.passes import arranging, evaluation, state, walk
from jprim.passes.raising import checkpoints, misses
from jprim.passes.raising import pairs as loops
from jprim.passes.raising.rewriting import raise_patterns
from jprim.passes.selection import Ops, Selection
from jprim.reports.cost import PRODUCTS

P = ParamSpec("P")
R = TypeVar("R")


def recompose(fn: Callable[P, R], *, only: Ops | None = None, keep: Ops = ()) -> Callable[P, R]:
    """Returns `fn` with the layers that it spells out in plain JAX raised into ops.

    It finds convolutions, pooling, dense layers, embedding look-ups, dropout, attention,
    activations, softmaxes, losses, resizing, and layer, RMS, batch and group norm, inside jit,
    scan, remat and the like too. Where `fn` takes a gradient, their backward passes are raised with
    them. Results change only by rounding, and whatever differs from an op in any other way stays as
    it is.

    Only the arrays among the arguments are traced, on every call: put `jax.jit` around the result.
    Flax NNX objects among the arguments are updated as `fn` updates them.

    Args:
        fn: A function that JAX can trace.
        only: The ops to raise, by name or by op; by default all.
        keep: Ops whose patterns stay plain JAX. This wins over `only`.

    >>> jaxpr = jax.make_jaxpr(recompose(jax.nn.gelu))(jax.numpy.ones(2))
    >>> [eqn.primitive.name for eqn in jaxpr.eqns]
    ['jprim.gelu']
    """
    with checks.naming("recompose"):
        if not callable(fn):
            raise TypeError(f"fn is {fn!r}, but must be a function.")
        recomposition = _Recomposition(Selection.of(only, keep))

    @functools.wraps(fn, updated=())
    def recomposed(*args: P.args, **kwargs: P.kwargs) -> R:
        return state.call_with_state(recomposition.evaluate, fn, args, kwargs)

    return recomposed


class _Recomposition:
    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        # A jit finds its compiled code only if it is given the same body again.
        self._bodies: weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Jaxpr | None]]
        self._bodies = weakref.WeakKeyDictionary()

    def evaluate(self, jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
        if any(isinstance(x, jax.core.Tracer) for x in _compat.constants(jaxpr)):
            # A graph has cycles, so a tracer in it would outlive its trace.
            jaxpr, inputs = _taking_constants(jaxpr), (*_compat.constants(jaxpr), *inputs)
        # A pattern may span several jit calls, but nothing else may be there to compile them.
        is_traced = any(isinstance(x, jax.core.Tracer) for x in inputs)
        graph = Graph(jaxpr, keeps_jits=not is_traced or len(_compat.opened(jaxpr).eqns) == 1)
        return list(
            map(walk.as_array, (self._improved(graph) or evaluation.function_of(graph))(*inputs))
        )

    def _improved(self, graph: Graph) -> Callable[..., list[Any]] | None:
        """Raises and arranges a graph. Returns a function that runs it, unless nothing changes."""
        is_raised = self._raise(graph)
        has_bodies = any(equations.holds_plain_jax(node.equation) for node in graph.nodes)
        run = evaluation.function_of(graph, self._rebind) if is_raised or has_bodies else None
        for step in [x for x in arranging.PASSES if x.needs & graph.kinds and x.is_wanted()]:
            # Tracing makes an equation of each op, for the pass to see.
            jaxpr = jax.make_jaxpr(run or evaluation.function_of(graph))(
                *(x.aval for x in graph.inputs)
            )
            graph = Graph(jaxpr, keeps_jits=True)
            step.run(graph)
            run = evaluation.function_of(graph)
        return run

    def _raise(self, graph: Graph) -> bool:
        checkpoints.restore_products(graph, self._holds_attention)
        is_raised = raise_patterns(graph, self.selection)
        loops.raise_with_backward_passes(graph, self._raise, self._rebind)
        return is_raised

    def _holds_attention(self, jaxpr: Jaxpr) -> bool:
        graph = Graph(jaxpr)
        # This is only a trial, whose misses are not the user's.
        with misses.current_log(None):
            raise_patterns(graph, self.selection)
        return attention_op.grad.primitive.name in graph.kinds

    def _body(self, constants: Sequence[Any], jaxpr: Jaxpr) -> Jaxpr:
        versions, key = self._bodies.setdefault(jaxpr, {}), (Settings.current(), repr(constants))
        if key not in versions or misses.current_log.value:
            graph = Graph(jaxpr, constants)
            # A checkpoint's restored products are dead, and `explain` must not count them.
            prunes = any(node.kind in PRODUCTS and not node.is_live for node in graph.nodes)
            run = self._improved(graph) or (evaluation.function_of(graph) if prunes else None)
            versions[key] = run and walk.retraced(jaxpr, run, prunes)
        return versions[key] or jaxpr

    def _rebind(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        if not equations.holds_plain_jax(node.equation):
            return evaluation.as_written(node, operands)
        # Differentiation moves the constants of a scan's body out among its operands.
        # A jit is not told them, or it would be compiled anew for each Python number.
        fixed = [] if node.kind == "jit" else node.inputs[: _compat.fixed_operands(node.equation)]
        body = functools.partial(self._body, [value.constant for value in fixed])
        return walk.with_new_bodies(node.equation, operands, body, self.evaluate)


def _taking_constants(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, with its constants as its first inputs."""
    body = _compat.opened(jaxpr)
    count = len(body.constvars)

    def run(*arrays: Any) -> list[Any]:
        return jaxpr_as_fun(ClosedJaxpr(body, arrays[:count]))(*arrays[count:])

    return jax.make_jaxpr(run)(*(x.aval for x in (*body.constvars, *body.invars)))
