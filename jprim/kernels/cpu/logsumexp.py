"""Kernels for logsumexp along the last axes."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.kernels.cpu import batches, crossovers, library, limits
from jprim.kernels.cpu.rows import Rows
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, reduced_shape
from jprim.ops.logsumexp import logsumexp


def _fits(
    a: Spec, axis: Axes, b: Any, keepdims: bool, return_sign: bool, where: Any, **_: Any
) -> str | None:
    if b is not None or where is not None or return_sign:
        return "the kernel takes no factors, mask or sign"
    return limits.last_axes(a, axis) or limits.floats(a=a)


def _wins(a: Spec, axis: Axes, *_: Any, target: Target, **__: Any) -> str | None:
    return crossovers.reached(target, "logsumexp", elements=a.size, length=Rows.of(a, axis).length)


def _batch(a: Spec, axis: Axes, *_: Any, **__: Any) -> set[str] | None:
    return batches.rows(a, axis=axis) and {"a"}


@logsumexp.def_kernel(fits=_fits, wins=_wins, batch=_batch)
def _logsumexp(a: Array, axis: Axes, b: None, keepdims: bool, *_: Any, **__: Any) -> Array:
    rows = Rows.of(a, axis)
    y = library.call("logsumexp", Spec(rows.before, jnp.float32), rows.counted(a))
    return dtypes.cast(y, a.dtype).reshape(reduced_shape(a, checks.axes(a, axis), keepdims))


@logsumexp.grad.def_kernel(
    fits=limits.of_forward(_fits), wins=limits.of_forward(_wins), batch=_batch
)
def _logsumexp_grad(grad: Array, a: Array, axis: Axes, *_: Any, **__: Any) -> Gradients:
    x = Rows.of(a, axis).counted(a)
    return {"a": library.call("logsumexp_grad", x, dtypes.widened(grad), x).reshape(a.shape)}
