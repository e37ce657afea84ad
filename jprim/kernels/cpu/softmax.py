"""Kernels for softmax and log_softmax."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.define import Op
from jprim.kernels.cpu import batches, library, limits, rows
from jprim.kernels.cpu.rows import Rows
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, Names
from jprim.ops.softmax import log_softmax, softmax


def _fits(x: Spec, axis: Axes, where: Spec | None, **_: Any) -> str | None:
    return (None if where is None else limits.last_axes(x, axis)) or rows.fit(x, axis=axis)


def _define_kernels(op: Op[..., Array]) -> None:
    def wins(x: Spec, axis: Axes, *_: Any, target: Target, **__: Any) -> str | None:
        return rows.win(op.name, x, axis, target)

    @op.def_kernel(fits=_fits, wins=wins, batch=batches.masked_rows)
    def forward(x: Array, axis: Axes, where: Array | None) -> Array:
        return _call(op.name, axis, where, x)

    @op.grad.def_kernel(
        fits=limits.of_forward(_fits), wins=limits.of_forward(wins), batch=batches.masked_rows
    )
    def backward(
        grad: Array, x: Any, axis: Axes, where: Array | None, *, output: Array, needs: Names
    ) -> Gradients:
        # A half-precision output was rounded, so the kernel starts again from x.
        saved = x if dtypes.is_half(x.dtype) else output
        return {"x": _call(op.grad.name, axis, where, grad, saved)}


def _call(name: str, axis: Axes, where: Array | None, *arrays: Array) -> Array:
    x, layout = arrays[-1], Rows.of(arrays[-1], axis)
    operands = *map(layout.counted, arrays), _row_mask(where, x, axis)
    return library.call(name, layout.counted(x), *operands, inner=layout.inner).reshape(x.shape)


def _row_mask(where: Array | None, x: Array, axis: Axes) -> Array:
    """The mask with whole rows, still of size 1 along the other axes that share it."""
    if where is None:
        return jnp.zeros(0, bool)
    where = lax.broadcast_to_rank(where, x.ndim)
    first_axis = x.ndim - len(checks.axes(x, axis))
    where = jnp.broadcast_to(where, where.shape[:first_axis] + x.shape[first_axis:])
    return Rows.of(where, axis).counted(where)


_define_kernels(softmax)
_define_kernels(log_softmax)
