"""`recompose`: raises plain JAX into ops."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import ClosedJaxpr

from jprim import _compat
from jprim.core import checks, jaxprs
from jprim.core.jaxprs import Jaxpr
from jprim.graph import Graph, equations
from jprim.passes import pipeline, state
from jprim.passes.raising import inlining
from jprim.passes.selection import Ops, Selection

P = ParamSpec("P")
R = TypeVar("R")


def recompose(fn: Callable[P, R], *, only: Ops | None = None, keep: Ops = ()) -> Callable[P, R]:
    """Returns `fn` with the layers that it spells out in plain JAX raised into ops.

    It finds convolutions, pooling, dense layers, embedding look-ups, dropout, attention,
    activations, softmaxes, losses, resizing, and layer, RMS, batch and group norm, inside jit,
    scan, remat and the like too. Where `fn` takes a gradient, their backward passes are raised with
    them. Results change only by rounding. Wherever no kernel wins, as on a GPU, the compiled
    program holds the equations as they were written.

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
        evaluate = functools.partial(_evaluate, Selection.of(only, keep))

    @functools.wraps(fn, updated=())
    def recomposed(*args: P.args, **kwargs: P.kwargs) -> R:
        return state.call_with_state(evaluate, fn, args, kwargs)

    return recomposed


def _evaluate(selection: Selection, jaxpr: Jaxpr, *inputs: Any) -> list[Any]:
    if any(isinstance(x, jax.core.Tracer) for x in _compat.constants(jaxpr)):
        # A graph has cycles, so a tracer in it would outlive its trace.
        jaxpr, inputs = _taking_constants(jaxpr), (*_compat.constants(jaxpr), *inputs)
    # A pattern may span several jit calls, but nothing else may be there to compile them.
    is_traced = _compat.is_staging() and any(isinstance(x, jax.core.Tracer) for x in inputs)
    keeps_jits = not is_traced or len(_compat.opened(jaxpr).eqns) == 1
    inlines = equations.is_region_or_jaxs_own_jit if keeps_jits else inlining.within_budget(jaxpr)
    graph = Graph(jaxpr, inlines=inlines)
    result = pipeline.run(graph, pipeline.passes(selection))
    outputs = jaxprs.evaluate(jaxpr, *inputs) if result is graph else result(*inputs)
    return list(map(jaxprs.as_array, outputs))


def _taking_constants(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr`, with its constants as its first inputs."""
    body = _compat.opened(jaxpr)
    count = len(body.constvars)

    def run(*arrays: Any) -> list[Any]:
        return jaxprs.evaluate(ClosedJaxpr(body, arrays[:count]), *arrays[count:])

    return jax.make_jaxpr(run)(*(x.aval for x in (*body.constvars, *body.invars)))
