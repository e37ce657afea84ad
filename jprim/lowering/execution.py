"""Runs a call: as part of a compiled program, or on its own."""

from typing import Any

import jax

from jprim import _compat
from jprim.core import Call
from jprim.lowering import composite
from jprim.lowering.choice import Target, chosen_function


def lower(ctx: _compat.LoweringContext, *operands: Any, call: Call) -> Any:
    target = Target(
        _compat.lowering_platforms(ctx), _compat.is_partitioned(ctx), _compat.is_export(ctx)
    )
    fn = chosen_function(call, target)
    if target.export:
        return composite.lower(ctx, call, fn, *operands)
    return _compat.lower_function(ctx, fn, *operands)


def run_eagerly(*leaves: Any, call: Call) -> list[Any]:
    """Evaluates an equation outside jit, as under `jax.disable_jit` and `jax_debug_nans`.

    The compiled function does not hold the primitive, so a re-run does not come back here.
    """
    target = Target.of_arrays(leaves)
    return call.memoized(target, lambda: jax.jit(chosen_function(call, target)))(*leaves)
