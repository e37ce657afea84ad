"""vmap: an op on a batch is still one equation."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jprim.core import tracing
from jprim.core.arguments import Arguments
from jprim.core.call import Call, Flags, Mapped, avals_of, pick
from jprim.core.jaxprs import Aval


def batch(
    leaves: Sequence[Any], axes: Sequence[int | None], *, call: Call
) -> tuple[list[Any], list[int]]:
    pairs = zip(leaves, axes, strict=True)
    leaves = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in pairs]
    flags = tuple(axis is not None for axis in axes)
    avals = avals_of(leaves)
    batched = call.memoized(
        ("vmap", flags, avals), lambda: _folded(call, flags, avals) or _mapped(call, flags, avals)
    )
    outputs = batched.bind(*leaves)
    return outputs, [0] * len(outputs)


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


def _mapped(call: Call, flags: Flags, avals: Sequence[Aval]) -> Call:
    mapped = Mapped(call, flags)

    def over_batch(*leaves: Any) -> Any:
        return call.out_tree.unflatten(jax.vmap(call.expand, mapped.in_axes)(*leaves))

    return tracing.trace(call.op, over_batch, avals, call.settings, mapped=mapped)
