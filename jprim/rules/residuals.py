"""Values that an op saves for the kernels and forms of its gradient.

Under differentiation they are further outputs of the op's equation, and further operands of its
gradient's. The backward rule does not read them, so they are dead code wherever it runs.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jprim.core import checks, dtypes, tracing
from jprim.core.call import Call


def saving(call: Call) -> Call:
    """`call` with its residuals as further outputs, or itself if it has none."""
    if call.plain or call.op.residuals is None or not _may_be_read(call):
        return call
    return call.memoized("saving", lambda: _traced(call))


def mapped(example: Call, plain: Call) -> Call:
    """`plain`, which is a vmap, with the residuals that `example` saves."""
    assert plain.mapped
    traced = tracing.trace_mapped(example, plain.mapped.flags, plain.in_avals)
    return dataclasses.replace(traced, plain=plain, residual_tree=example.residual_tree)


def in_lax(call: Call, leaves: Sequence[Any]) -> Any:
    """The residuals of an unmapped call, by their definition."""
    assert call.convention and call.op.residuals
    leaves = [lax.stop_gradient(x) if dtypes.is_inexact(jax.typeof(x).dtype) else x for x in leaves]
    if call.op.widen:
        leaves = list(map(dtypes.widened, leaves))
    return call.convention.apply(call.op.residuals, leaves)


def _may_be_read(call: Call) -> bool:
    gradient = call.op.derived("grad")
    sizes = (size for aval in call.avals for size in aval.shape)
    is_wanted = any(reader.residuals for reader in (*gradient.kernels, *gradient.forms))
    return is_wanted and not any(map(jax.export.is_symbolic_dim, sizes))


def _traced(call: Call) -> Call:
    if call.mapped:
        example = saving(call.mapped.example)
        return mapped(example, call) if example.plain else call

    def both(*leaves: Any) -> tuple[list[Any], Any]:
        return call.expand(*leaves), in_lax(call, leaves)

    with checks.naming(call.op.name):
        traced = tracing.trace(call.op, both, call.in_avals, call.settings)
    _, tree = traced.out_tree.children()
    if tree.num_leaves == 0:
        return call
    return dataclasses.replace(
        traced, out_tree=call.out_tree, convention=call.convention, plain=call, residual_tree=tree
    )
