"""Kernels for layer_norm and rms_norm."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import checks
from jprim.core.call import Hook
from jprim.core.checks import Axes, Spec
from jprim.kernels.cpu import batches, library, limits, rows
from jprim.kernels.cpu.rows import Rows
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, Names
from jprim.ops.normalization import layer_norm, rms_norm, shrink_for


def _wins(kernel: str) -> Hook:
    def wins(x: Spec, *_: Any, axis: Axes, target: Target, **__: Any) -> str | None:
        return rows.win(kernel, x, axis, target)

    return wins


_layer_norm_wins = _wins("layer_norm")
_rms_norm_wins = _wins("rms_norm")


@layer_norm.def_kernel(fits=rows.fit, wins=_layer_norm_wins, batch=batches.rows)
def _layer_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    axis: Axes,
    epsilon: float,
    return_stats: bool,
) -> Any:
    y, *stats = _normalize("layer_norm", x, scale, bias, axis, epsilon)
    return (y, *stats) if return_stats else y


@layer_norm.grad.def_kernel(
    fits=limits.of_forward(rows.fit), wins=limits.of_forward(_layer_norm_wins), batch=batches.rows
)
def _layer_norm_grad(
    grad: Any,
    x: Array,
    scale: Array | None,
    bias: Spec | None,
    *,
    needs: Names,
    axis: Axes,
    epsilon: float,
    return_stats: bool,
) -> Gradients:
    grads = grad if return_stats else (grad,)
    return _gradients("layer_norm_grad", grads, x, scale, axis, epsilon)


@rms_norm.def_kernel(fits=rows.fit, wins=_rms_norm_wins, batch=batches.rows)
def _rms_norm(x: Array, scale: Array | None, *, axis: Axes, epsilon: float) -> Array:
    return _normalize("rms_norm", x, scale, None, axis, epsilon, shrink_for(np.float32, epsilon))[0]


@rms_norm.grad.def_kernel(
    fits=limits.of_forward(rows.fit), wins=limits.of_forward(_rms_norm_wins), batch=batches.rows
)
def _rms_norm_grad(
    grad: Array, x: Array, scale: Array | None, *, needs: Names, axis: Axes, epsilon: float
) -> Gradients:
    shrink = shrink_for(np.float32, epsilon)
    gradients = _gradients("rms_norm_grad", (grad,), x, scale, axis, epsilon, shrink)
    return {name: gradients[name] for name in needs}


def _normalize(
    name: str,
    x: Array,
    scale: Array | None,
    bias: Array | None,
    axis: Axes,
    epsilon: float,
    shrink: float = 1,
) -> tuple[Array, ...]:
    """y, the mean and the variance."""
    layout = Rows.of(x, axis)
    statistic = Spec((*layout.before, *layout.after), np.float32)
    return library.call(
        name,
        (x, statistic, statistic),
        x.reshape(math.prod((*layout.before, *layout.after)), layout.length),
        parameter(scale, layout.length, default=1),
        parameter(bias, layout.length, default=0),
        epsilon=np.float32(epsilon),
        shrink=np.float32(shrink),
        inner=layout.inner,
    )


def _gradients(
    name: str,
    grads: Sequence[Array],
    x: Array,
    scale: Array | None,
    axis: Axes,
    epsilon: float,
    shrink: float = 1,
) -> Gradients:
    """`grads` has the gradient of y, and may go on with those of the mean and the variance."""
    grad, *grad_stats = grads
    layout = Rows.of(x, axis)
    row = Spec([x.shape[a] for a in checks.axes(x, axis)], np.float32)
    results = library.call(
        name,
        (x, row, row),
        grad,
        *(grad_stats or [jnp.zeros(0, np.float32)] * 2),
        x.reshape(math.prod((*layout.before, *layout.after)), layout.length),
        parameter(scale, layout.length, default=1),
        epsilon=np.float32(epsilon),
        shrink=np.float32(shrink),
        inner=layout.inner,
    )
    return dict(zip(("x", "scale", "bias"), results, strict=True))


def parameter(values: Array | None, size: int, default: float) -> Array:
    """A scale or a bias as the kernels take it: present, flat and float32."""
    if values is None:
        return jnp.full(size, default, np.float32)
    return values.astype(np.float32).ravel()
