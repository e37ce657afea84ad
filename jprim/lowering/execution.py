"""Runs a call: as part of a compiled program, or on its own."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jprim import _compat
from jprim.core.call import Call
from jprim.lowering import composite, partition
from jprim.lowering.choice import Target, choose, kernel_function


def lower(ctx: _compat.LoweringContext, *operands: Any, call: Call) -> Any:
    devices = _compat.stand_in_devices(ctx)
    target = Target(
        _compat.lowering_platforms(ctx),
        _compat.is_partitioned(ctx),
        len(devices),
        _compat.is_export(ctx),
    )
    fn = _chosen_function(call, target)
    if target.export:
        return composite.lower(ctx, call, fn, *operands)
    return _compat.lower_function(_compat.with_devices(ctx, devices), fn, *operands)


def run_eagerly(*leaves: Any, call: Call) -> list[Any]:
    """Evaluates an equation outside jit, as under `jax.disable_jit` and `jax_debug_nans`.

    The compiled function does not hold the primitive, so a re-run does not come back here.
    """
    target = Target.of_arrays(leaves)
    return call.memoized(target, lambda: jax.jit(_chosen_function(call, target)))(*leaves)


def _chosen_function(call: Call, target: Target) -> Callable[..., list[Any]]:
    """A traceable function from the call's flat operands to its flat outputs."""
    kernel, _ = choose(call, target)
    if kernel is None:
        return call.expand
    if target.partitioned:
        return functools.partial(partition.on_shards, call, kernel)
    return kernel_function(call, kernel)
