"""vmap: an op on a batch is still one equation."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jprim import _compat
from jprim.core import tracing
from jprim.core.arguments import Arguments
from jprim.core.call import Call, Flags, avals_of, pick
from jprim.core.jaxprs import Aval
from jprim.rules import residuals, sharding


def batch(
    axis_data: Any, leaves: Sequence[Any], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Any], list[int | None]]:
    if all(axis is None for axis in axes):
        return call.bind(*leaves), [None] * len(call.out_avals)
    pairs = zip(leaves, axes, strict=True)
    leaves = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    flags = tuple(axis is not None for axis in axes)
    avals = avals_of(leaves)
    outputs = _batched(call, flags, avals).bind(*leaves)
    are_mapped = call.memoized(("mapped", flags), lambda: _mapped_outputs(call, flags))
    if pick(avals, flags)[0].shape[0] == 0 or any(map(sharding.explicit_sharding, outputs[:1])):
        are_mapped = [True] * len(outputs)
    outputs = [y if flag else y[0] for y, flag in zip(outputs, are_mapped, strict=True)]
    return outputs, [0 if flag else None for flag in are_mapped]


def _mapped_outputs(call: Call, flags: Flags) -> list[bool]:
    """Which outputs depend on a mapped operand, so that `out_axes=None` can take the others."""
    if len(call.out_avals) == 1 or call.traced is None:
        return [True] * len(call.out_avals)
    body = _compat.opened(call.traced)
    mapped = set(map(id, pick(body.invars, flags)))
    for equation in body.eqns:
        if not mapped.isdisjoint(map(id, equation.invars)):
            mapped.update(map(id, equation.outvars))
    return [id(y) in mapped for y in body.outvars]


def _batched(call: Call, flags: Flags, avals: tuple[Aval, ...]) -> Call:
    def make() -> Call:
        if call.plain is None:
            return _folded(call, flags, avals) or tracing.trace_mapped(call, flags, avals)
        batched = residuals.saving(_batched(call.plain, flags, avals))
        # A fold rule speaks for the op's result, and its residuals may not follow.
        size = pick(avals, flags)[0].shape[0]
        if [x.shape for x in batched.out_avals] == [(size, *x.shape) for x in call.out_avals]:
            return batched
        return residuals.mapped(call, tracing.trace_mapped(call.plain, flags, avals))

    return call.memoized(("vmap", flags, avals), make)


def _folded(call: Call, flags: Flags, avals: Sequence[Aval]) -> Call | None:
    """The plain op on the larger operands, where its fold rule says that this is the same thing."""
    arguments = call.convention
    if call.op.fold is None or not isinstance(arguments, Arguments):
        return None
    mapped = frozenset(pick(arguments.leaf_names, flags))
    changes = arguments.apply(functools.partial(call.op.fold, mapped), call.specs)
    if changes is None:
        return None
    with call.settings.restored():
        return tracing.trace_body(call.op, arguments.with_options(changes), avals)
