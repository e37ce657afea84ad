"""Applies a pass inside the nodes that have bodies, such as jit, scan and cond."""

import copy
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
from jax import lax

from jprim import _compat
from jprim.core import jaxprs, settings
from jprim.core.jaxprs import Equation, Jaxpr, Parts
from jprim.core.rewrite import all_equations
from jprim.core.settings import Settings
from jprim.graph import equations
from jprim.graph.graph import Graph
from jprim.graph.nodes import Node

# Given a body and the constants among its first inputs, the body to run instead, or the same.
BodyPass: TypeAlias = Callable[[Jaxpr, tuple[Any, ...]], Jaxpr]
# Given an equation, a function of its operands to put in its place, or None to keep it.
Substitute: TypeAlias = Callable[[Equation], Callable[..., Sequence[Any]] | None]

_RESULTS = weakref.WeakKeyDictionary[Jaxpr, dict[Hashable, Jaxpr]]()


def rewritten(graph: Graph, body_pass: BodyPass, wanted: Callable[[Node], bool]) -> Graph:
    """`graph`, with the bodies of the `wanted` nodes put through a pass."""
    for node in graph.live_nodes:
        if not (equations.holds_plain_jax(node.equation) and wanted(node)):
            continue
        # Differentiation moves the constants of a scan's body out among its operands.
        # A jit is not told them, or it would be compiled anew for each Python number.
        count = 0 if node.kind == "jit" else _compat.fixed_operands(node.equation)
        constants = tuple(x.constant for x in node.inputs[:count])

        def new(body: Jaxpr, constants: Any = constants) -> Jaxpr:
            return body_pass(body, constants)

        with node.equation.ctx.manager:
            is_changed = _is_traced_late(node.equation) or any(
                new(body) is not body for body in jaxprs.inner_jaxprs(node.equation)
            )
        if is_changed:
            graph.splice(functools.partial(with_new_bodies, node.equation, new), node.inputs, node)
    return graph.edited()


def substituted(jaxpr: Jaxpr, substitute: Substitute, *inputs: Any) -> list[Any]:
    """Evaluates `jaxpr` with some equations replaced, at any depth."""

    def new(body: Jaxpr) -> Jaxpr:
        is_affected = any(map(substitute, all_equations(body)))
        fn = functools.partial(substituted, body, substitute)
        return retraced(body, fn) if is_affected else body

    def rebind(node: Node, operands: Sequence[Any]) -> Any:
        inside = functools.partial(with_new_bodies, node.equation, new)
        return (substitute(node.equation) or inside)(*operands)

    return Graph(jaxpr, inlines=lambda _: False)(*inputs, rebind=rebind)


def once(body_pass: Callable[..., Jaxpr], *options: Hashable) -> BodyPass:
    """`body_pass(body, constants, *options)`, which runs only once for each body.

    That keeps a pass linear in the distinct equations, and lets a jit find its compiled code again.
    """

    def remembered(body: Jaxpr, constants: tuple[Any, ...]) -> Jaxpr:
        context = Settings.current(), settings.jax_flag("jax_default_device")
        results, key = _RESULTS.setdefault(body, {}), (body_pass, repr(constants), options, context)
        if key not in results:
            result = body_pass(body, constants, *options)
            # A value must not hold its own weak key.
            results[key] = None if result is body else result
        return results[key] or body

    return remembered


def _is_traced_late(equation: Equation) -> bool:
    # The body of a shard_map can be traced only inside its own mesh.
    return equation.primitive.name == "shard_map"


def with_new_bodies(equation: Equation, new: Callable[[Jaxpr], Jaxpr], *operands: Any) -> Any:
    """Applies an equation, with `new(body)` for each of its bodies."""

    def evaluate(body: Jaxpr, *inputs: Any) -> list[Any]:
        return jaxprs.evaluate(new(body), *inputs)

    def changed(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(changed, param))
        if isinstance(param, tuple) and any(map(_compat.is_jaxpr, param)):
            return type(param)(*map(changed, param))
        if isinstance(param, jax.stages.Traced):
            return _traced_again(param, evaluate)
        return new(param) if _compat.is_jaxpr(param) else param

    if _is_traced_late(equation):
        (body,) = jaxprs.inner_jaxprs(equation)
        return _shard_map_like(equation, functools.partial(evaluate, body))(*operands)
    params = {name: changed(value) for name, value in equation.params.items()}
    if (hijax := params.get("_prim")) and any(jaxprs.inner_jaxprs(equation)):
        params["_prim"] = primitive = copy.copy(hijax)
        primitive.params = {name: changed(value) for name, value in hijax.params.items()}
        vars(primitive).update(primitive.params)
    return jaxprs.rebind(equation, operands, params)


def edited(body: Jaxpr, graph_pass: Callable[[Graph], Graph]) -> Jaxpr:
    """`body` after a pass, or itself if that changes nothing."""
    graph = Graph(body, inlines=equations.is_jaxs_own_jit)
    return body if (result := graph_pass(graph)) is graph else retraced(body, result)


def retraced(body: Jaxpr, fn: Callable[..., Any]) -> Jaxpr:
    """`fn` as a jaxpr that can take the place of an equation's `body`."""
    avals = [variable.aval for variable in _compat.opened(body).invars]
    closed = jax.make_jaxpr(lambda *inputs: fn(*inputs))(*avals)
    if _compat.constants(closed) and not _compat.constants(body):
        # Some primitives, such as remat, cannot hold constants. An inner jit can.
        closed = jax.make_jaxpr(jax.jit(lambda *inputs: fn(*inputs)))(*avals)
    return _compat.in_same_form(body, closed)


def scan_like(scan: Equation, step: Callable[..., Sequence[Any]], given: Parts) -> list[Any]:
    """A scan with the options of another. `step` takes and gives what the body of one does."""

    def body(carried: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = list(step(*given.constants, *carried, *slices))
        return outputs[: len(carried)], outputs[len(carried) :]

    options = {name: scan.params[name] for name in ("reverse", "unroll")}
    # `lax.scan` takes a symbolic length only from its inputs.
    length = None if given.stacked else scan.params["length"]
    carried, stacked = lax.scan(body, given.carried, given.stacked, length, **options)
    return [*carried, *stacked]


def _traced_again(traced: Any, evaluate: Callable[..., Sequence[Any]]) -> Any:
    """The function that a hijax primitive holds, run by `evaluate`."""

    def fn(*args: Any) -> Any:
        jaxpr, result = jax.make_jaxpr(traced, return_shape=True)(*args)
        return jax.tree.unflatten(
            jax.tree.structure(result), evaluate(jaxpr, *jax.tree.leaves(args))
        )

    return jax.jit(fn).trace(*traced.in_avals[0])


def _shard_map_like(equation: Equation, body: Callable[..., Any]) -> Callable[..., Any]:
    """`body` under the mesh and specs of a shard_map equation."""
    params = equation.params
    return jax.shard_map(
        lambda *shards: tuple(body(*shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=_compat.newly_manual_axes(equation),
        check_vma=params["check_vma"],
    )
