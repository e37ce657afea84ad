"""Kernels for softmax and log_softmax."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.define import Op
from jprim.kernels.cpu import batches, library, limits
from jprim.ops._common import Gradients, Names
from jprim.ops.softmax import log_softmax, softmax


def _fits(x: Spec, axis: Axes, *_: Any, **__: Any) -> str | None:
    return limits.last_axes(x, axis) or limits.floats(x=x)


def _define_kernels(op: Op[..., Array]) -> None:
    wins = limits.large_enough(op.name)

    @op.def_kernel(fits=_fits, wins=wins, batch=batches.masked_rows)
    def forward(x: Array, axis: Axes, where: Array | None) -> Array:
        rows = _as_rows(x, axis)
        return library.call(op.name, rows, rows, _row_mask(where, x, axis)).reshape(x.shape)

    @op.grad.def_kernel(
        fits=limits.of_forward(_fits), wins=limits.of_forward(wins), batch=batches.masked_rows
    )
    def backward(
        grad: Array, x: Any, axis: Axes, where: Array | None, *, output: Array, needs: Names
    ) -> Gradients:
        # A half-precision output was rounded, so the kernel starts again from x.
        saved = x if dtypes.is_half(x.dtype) else output
        rows, mask = _as_rows(saved, axis), _row_mask(where, saved, axis)
        grad_x = library.call(op.grad.name, rows, _as_rows(grad, axis), rows, mask)
        return {"x": grad_x.reshape(x.shape)}


def _as_rows(x: Array, axis: Axes) -> Array:
    """`x` with its last axes, those of `axis`, merged into one."""
    first_axis = x.ndim - len(checks.axes(x, axis))
    return x.reshape(*x.shape[:first_axis], math.prod(x.shape[first_axis:]))


def _row_mask(where: Array | None, x: Array, axis: Axes) -> Array:
    """The mask with whole rows, still of size 1 along the other axes that share it."""
    if where is None:
        return jnp.zeros(0, bool)
    where = lax.broadcast_to_rank(where, x.ndim)
    first_axis = x.ndim - len(checks.axes(x, axis))
    return _as_rows(jnp.broadcast_to(where, where.shape[:first_axis] + x.shape[first_axis:]), axis)


_define_kernels(softmax)
_define_kernels(log_softmax)
