"""Turns a body into a Call.

The body is traced when the op is called, not when it is lowered. So it sees the caller's
contexts, and its faults are reported where the call is written.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from jprim import _compat
from jprim.core import checks, dtypes, jaxprs
from jprim.core.arguments import Arguments
from jprim.core.call import Call, Definition, Flags, Mapped, spec_of
from jprim.core.checks import Spec
from jprim.core.jaxprs import Aval, Jaxpr
from jprim.core.settings import Settings


def trace_body(op: Definition, arguments: Arguments, avals: Sequence[Aval]) -> Call:
    """Checks the arguments with the shape rule, and traces the body on them."""

    def body(*leaves: Any) -> Any:
        assert op.body is not None
        return arguments.apply(op.body, leaves)

    def body_in_float32(*leaves: Any) -> Any:
        wide, tree = jax.tree.flatten(body(*map(dtypes.widened, leaves)))
        narrow = jax.tree.leaves(declared if op.shape_rule else jax.eval_shape(body, *avals))
        return jax.tree.unflatten(tree, [*map(_rounded, wide, narrow), *wide[len(narrow) :]])

    with checks.naming(op.name):
        declared = op.shape_rule and arguments.apply(op.shape_rule, [spec_of(a) for a in avals])
        widens = op.widen and any(dtypes.is_half(aval.dtype) for aval in avals)
        fn = body_in_float32 if widens else body
        call = trace(op, fn, avals, Settings.current(), convention=arguments)
        if op.shape_rule:
            check_outputs(declared, call.result_in(call.out_avals), "the shape rule")
    return call


def trace(
    op: Definition, fn: Callable[..., Any], avals: Sequence[Aval], settings: Settings, **links: Any
) -> Call:
    """A call of `op` that decomposes as `fn`, a function from flat operands to any pytree."""
    with settings.restored():
        try:
            jaxpr, outputs = jax.make_jaxpr(fn, return_shape=True)(*avals)
        except NameError as error:
            if "unbound axis name" not in str(error):
                raise
            raise TypeError(_HAS_EFFECTS.format("a collective")) from error
    _check_self_contained(jaxpr)
    jaxpr = jaxprs.without_dead_code(jaxpr)
    return call_of_jaxpr(op, jaxpr, settings, jax.tree.structure(outputs), **links)


def call_of_jaxpr(
    op: Definition, jaxpr: Jaxpr, settings: Settings, out_tree: Any = None, **links: Any
) -> Call:
    in_avals, out_avals = tuple(jaxpr.in_avals), tuple(jaxpr.out_avals)
    if out_tree is None:
        out_tree = jax.tree.structure([0] * len(out_avals))
    return Call(op, jaxpr_as_fun(jaxpr), in_avals, out_avals, out_tree, settings, jaxpr, **links)


def trace_mapped(call: Call, flags: Flags, avals: Sequence[Aval]) -> Call:
    """`call` under vmap, with the `flags` operands mapped along their first axis."""
    mapped = Mapped(call, flags)
    over_batch = jax.vmap(call.expand, mapped.in_axes)
    traced = trace(call.op, over_batch, avals, call.settings, mapped=mapped)
    return dataclasses.replace(traced, out_tree=call.out_tree)


def check_outputs(outputs: Any, expected: Any, source: str) -> None:
    """Raises unless `outputs` have the shapes and dtypes that the decomposition gives."""
    if _types(outputs) != _types(expected):
        raise ValueError(
            f"{source} gives {_described(outputs)}, but the decomposition gives "
            f"{_described(expected)}: make them agree."
        )


def _types(outputs: Any) -> list[Any]:
    return [(getattr(x, "shape", x), getattr(x, "dtype", None)) for x in jax.tree.leaves(outputs)]


def _described(outputs: Any) -> Any:
    return jax.tree.map(
        lambda x: f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else x, outputs
    )


def _rounded(wide: Any, narrow: Spec) -> Any:
    is_float = dtypes.is_inexact(jax.typeof(wide).dtype)
    return dtypes.cast(wide, narrow.dtype) if is_float and dtypes.is_half(narrow.dtype) else wide


_HAS_EFFECTS = (
    "the body has {}, but must be a pure function of its operands: move it outside the op."
)


def _check_self_contained(jaxpr: Jaxpr) -> None:
    """Transformations see only an equation's operands, so nothing else may reach the body."""
    if any(isinstance(constant, jax.core.Tracer) for constant in _compat.constants(jaxpr)):
        raise TypeError("the body closes over a traced value: pass that value as an operand.")
    if jaxpr.effects:
        names = ", ".join(sorted({type(effect).__name__ for effect in jaxpr.effects}))
        raise TypeError(_HAS_EFFECTS.format(f"an effect or a collective ({names})"))
