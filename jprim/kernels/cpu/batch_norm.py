"""Batch norm kernels.

They take the sums over the batch, at which XLA is slow. The elementwise steps stay in `lax`, where
XLA fuses them with the activation and the residual add that follow.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim import checks, dtypes
from jprim.checks import Spec
from jprim.kernels.cpu import library, limits
from jprim.ops._common import Gradients, Names
from jprim.ops._moments import Moments, affine, inverse_std
from jprim.ops.batch_norm import (
    MEASURING,
    Normalized,
    Step,
    batch_norm,
    batch_norm_backward,
    normalized,
    running_moments,
    with_statistics,
)


def _fits(x: Spec, *_: Any, **__: Any) -> str | None:
    return "an array is empty" if x.size == 0 else limits.floats(x=x)


@batch_norm.def_kernel(fits=_fits)
def _batch_norm(
    x: Array,
    running_mean: Array,
    running_var: Array,
    scale: Array | None,
    bias: Array | None,
    pooled: Moments | None,
    *,
    step: Step,
    momentum: float,
    epsilon: float,
    channel_axis: int,
) -> Normalized:
    channel = checks.one_axis(x, channel_axis)
    x, moments = jnp.moveaxis(x, channel, -1), None
    if step in MEASURING:
        moments = Moments(*library.call("batch_norm_moments", [_per_channel(x)] * 3, _as_rows(x)))
    if step == "measure":
        return Normalized(moments=moments)
    used = moments or pooled or running_moments(running_mean, running_var)
    import os
    if os.environ.get("CTAIL"):
        factor = affine(inverse_std(used.variance, epsilon), scale, None, (0,))
        terms = jnp.stack([0 * factor if used.origin is None else used.origin, used.offset, factor, bias])
        y = library.call("batch_norm", x, _as_rows(x), terms)
    else:
        y = dtypes.cast(normalized(dtypes.widened(x), used, scale, bias, epsilon, x.ndim - 1), x.dtype)
    y = jnp.moveaxis(y, -1, channel)
    return with_statistics(y, running_mean, running_var, moments, momentum)


@batch_norm.grad.def_kernel(fits=limits.of_forward(_fits))
def _batch_norm_grad(
    grad: Normalized, x: Array, *others: Any, needs: Names, channel_axis: int, **options: Any
) -> Gradients:
    channel = checks.one_axis(x, channel_axis)
    x, grad_y = jax.tree.map(lambda array: jnp.moveaxis(array, channel, -1), (x, grad.y))

    def take_sums(moments: Moments) -> tuple[Array, Array]:
        offset = dtypes.cast(moments.offset, np.float32)
        origin = jnp.zeros_like(offset) if moments.origin is None else moments.origin
        operands = _as_rows(grad_y), _as_rows(x), origin, offset
        return library.call("batch_norm_grad", (_per_channel(x),) * 2, *operands)

    operands = jax.tree.map(dtypes.widened, (grad._replace(y=grad_y), x))
    gradients = batch_norm_backward(
        *operands, *others, needs=needs, channel_axis=-1, take_sums=take_sums, **options
    )
    return gradients | {"x": jnp.moveaxis(gradients["x"], -1, channel)}


def _as_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _per_channel(x: Array) -> Spec:
    return Spec(x.shape[-1:], np.float32)
