"""Normalization kernels. They are at least level with XLA at every size."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim import checks, shapes
from jprim.checks import Axes, Spec
from jprim.kernels.cpu import batches, library, limits
from jprim.ops._common import Gradients, Names
from jprim.ops.normalization import layer_norm


def _fits(x: Spec, *_: Any, axis: Axes, **__: Any) -> str | None:
    return limits.last_axes(x, axis) or limits.floats(x=x)


@layer_norm.def_kernel(fits=_fits, batch=batches.rows)
def _layer_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    *,
    axis: Axes,
    epsilon: float,
    return_stats: bool,
) -> Any:
    first_axis = x.ndim - len(checks.axes(x, axis))
    rows = x.reshape(shapes.flatten_2d(x.shape, first_axis))
    statistic = Spec(rows.shape[:1], np.float32)
    y, *stats = library.call(
        "layer_norm",
        (rows, statistic, statistic),
        rows,
        _parameter(scale, rows, default=1),
        _parameter(bias, rows, default=0),
        epsilon=np.float32(epsilon),
    )
    y = y.reshape(x.shape)
    return (y, *(s.reshape(x.shape[:first_axis]) for s in stats)) if return_stats else y


@layer_norm.grad.def_kernel(fits=limits.of_forward(_fits), batch=batches.rows)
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
    absent = jnp.zeros(0, np.float32)
    grad, grad_mean, grad_variance = grad if return_stats else (grad, absent, absent)
    first_axis = x.ndim - len(checks.axes(x, axis))
    rows = x.reshape(shapes.flatten_2d(x.shape, first_axis))
    scale = _parameter(scale, rows, default=1)
    grad_x, grad_scale, grad_bias = library.call(
        "layer_norm_grad",
        (rows, scale, scale),
        grad.reshape(rows.shape),
        grad_mean.ravel(),
        grad_variance.ravel(),
        rows,
        scale,
        epsilon=np.float32(epsilon),
    )
    return {
        "x": grad_x.reshape(x.shape),
        "scale": grad_scale.reshape(x.shape[first_axis:]),
        "bias": grad_bias.reshape(x.shape[first_axis:]),
    }


def _parameter(values: Array | None, rows: Array, default: float) -> Array:
    if values is None:
        return jnp.full(rows.shape[1], default, np.float32)
    return values.astype(np.float32).ravel()
