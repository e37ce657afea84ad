"""Runs a call: as part of a compiled program, or on its own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import mlir

from jprim.core import jaxprs
from jprim.core.call import Call, Kernel
from jprim.core.rewrite import Rewrite
from jprim.lowering import composite, naming, partition
from jprim.lowering.choice import choose, in_lax, kernel_function
from jprim.lowering.target import Placement


def placement_of(ctx: mlir.LoweringRuleContext) -> Placement:
    devices = len(_stand_in_devices(ctx))
    return Placement(_lowering_platforms(ctx), _is_partitioned(ctx), devices, _is_export(ctx))


def lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call | Rewrite, **_: Any) -> Any:
    placement = placement_of(ctx)
    if isinstance(call, Rewrite):
        return mlir.lower_fun(_version(call, placement))(ctx, *operands)
    kernel = choose(call, placement).kernel
    if placement.export and not call.op.is_private:
        return composite.lower(ctx, call, *operands)
    ctx, fn = _with_devices(ctx, _stand_in_devices(ctx)), _function(call, kernel, placement)
    if kernel is None:
        return mlir.lower_fun(fn)(ctx, *operands)
    return naming.lower(ctx, call.op.primitive.name, fn, *operands)


def run_eagerly(*leaves: Any, call: Call | Rewrite, **_: Any) -> list[Any]:
    """Evaluates an equation outside jit, as under `jax.disable_jit` and `jax_debug_nans`.

    The compiled function does not hold the primitive, so a re-run does not come back here.
    """
    placement = Placement.of_arrays(leaves)

    def compiled() -> Callable[..., list[Any]]:
        if isinstance(call, Rewrite):
            return jax.jit(_version(call, placement))
        return jax.jit(_function(call, choose(call, placement).kernel, placement))

    return call.memoized(placement, compiled)(*leaves)


def _version(rewrite: Rewrite, placement: Placement) -> Callable[..., list[Any]]:
    return functools.partial(jaxprs.evaluate, rewrite.version_for(placement))


def _function(call: Call, kernel: Kernel | None, placement: Placement) -> Callable[..., list[Any]]:
    """A traceable function from the call's flat operands to its flat outputs."""
    if kernel is None:
        return in_lax(call, placement)
    if placement.partitioned:
        return functools.partial(partition.on_shards, call, kernel, placement)
    return kernel_function(call, kernel)


def _lowering_platforms(ctx: mlir.LoweringRuleContext) -> tuple[str, ...]:
    return tuple(ctx.platforms or ctx.module_context.platforms)


def _is_export(ctx: mlir.LoweringRuleContext) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def _is_partitioned(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether XLA may split the op being lowered across devices."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(
            size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes
        )
    return getattr(axes, "num_devices", 2) > 1


def _stand_in_devices(ctx: mlir.LoweringRuleContext) -> tuple[Any, ...]:
    """As many devices as XLA splits the whole program over, if it does and there are so many.

    `custom_partitioning` needs some to describe shardings with, and only their order counts. JAX
    gives the real ones to a lowering only if it has seen that primitive in the jaxpr.
    """
    count = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if count > 1:
        with contextlib.suppress(RuntimeError):
            devices = jax.devices(_lowering_platforms(ctx)[0])
            return tuple(devices[:count]) if len(devices) >= count else ()
    return ()


def _with_devices(
    ctx: mlir.LoweringRuleContext, devices: tuple[Any, ...]
) -> mlir.LoweringRuleContext:
    axes: Any = ctx.module_context.axis_context
    if not devices or axes.device_assignment is not None:
        return ctx
    axes = dataclasses.replace(axes, device_assignment=devices)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))
