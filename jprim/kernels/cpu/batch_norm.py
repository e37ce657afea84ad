"""Batch norm kernels.

They take the sums over the batch, at which XLA is slow. In training the elementwise steps stay in
`lax`, where XLA fuses them with the activation and the residual add that follow.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.kernels.cpu import batches, layers, library, limits
from jprim.kernels.cpu.normalization import parameter
from jprim.kernels.cpu.products import column_sums
from jprim.lowering.batch import Coupled, current_shard
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, Names
from jprim.ops._moments import Moments, inverse_std, pool_devices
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
from jprim.ops.fused import Activation


def _fits(x: Spec, *_: Any, **__: Any) -> str | None:
    return "an array is empty" if x.size == 0 else limits.floats(x=x)


def _wins(x: Spec, *_: Any, step: Step, target: Target, **__: Any) -> str | None:
    if step not in MEASURING:
        return "with the statistics given, XLA fuses the rest with the ops around it"
    return _grad_wins(x, target=target)


_grad_wins = limits.large_enough("batch_norm")


@Coupled
def _batch(x: Spec, *_: Any, channel_axis: int, **__: Any) -> set[str] | None:
    return batches.rows(x, axis=channel_axis)


@batch_norm.def_kernel(fits=_fits, wins=_wins, batch=_batch)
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
    x = jnp.moveaxis(x, channel, -1)
    if step not in MEASURING:
        terms = _terms(pooled or running_moments(running_mean, running_var), scale, bias, epsilon)
        y = library.call("batch_norm", x, _as_rows(x), terms)
        return Normalized(jnp.moveaxis(y, -1, channel))
    moments = Moments(*library.call("batch_norm_moments", [_per_channel(x)] * 3, _as_rows(x)))
    if (shard := current_shard()).shards > 1:
        moments = pool_devices(moments, shard.axes)
    if step == "measure":
        return Normalized(moments=moments)
    y = normalized(dtypes.widened(x), moments, scale, bias, epsilon, x.ndim - 1)
    y = jnp.moveaxis(dtypes.cast(y, x.dtype), -1, channel)
    return with_statistics(y, running_mean, running_var, moments, momentum)


@batch_norm.grad.def_kernel(
    fits=limits.of_forward(_fits), wins=limits.of_forward(_grad_wins), batch=_batch
)
def gradient(
    grad: Normalized,
    x: Array,
    *others: Any,
    needs: Names,
    channel_axis: int,
    activation: tuple[Activation, Array | None] | None = None,
    **options: Any,
) -> Gradients:
    """The gradients of a batch norm, and of the `activation` after it, if one is given.

    That comes with the norm's bias, and `grad.y` is then the cotangent of its result.
    """
    channel, shard = checks.one_axis(x, channel_axis), current_shard()
    x, grad_y = jax.tree.map(lambda array: jnp.moveaxis(array, channel, -1), (x, grad.y))
    if activation:
        terms = _terms(options["moments"], others[2], activation[1], options["epsilon"])
        outputs = x, _per_channel(x), _per_channel(x)
        grad_y, *sums = library.call(
            "batch_norm_activation_grad",
            outputs,
            grad_y,
            x,
            terms,
            epilogue=layers.attributes(activation[0]),
        )

    def take_sums(moments: Moments) -> tuple[Array, Array]:
        if activation:
            return sums[0], sums[1]
        operands = _as_rows(grad_y), _as_rows(x), *_origin_and_offset(moments)
        return shard.total(library.call("batch_norm_grad", (_per_channel(x),) * 2, *operands))

    operands = jax.tree.map(dtypes.widened, (grad._replace(y=grad_y), x))
    gradients = batch_norm_backward(
        *operands,
        *others,
        needs=needs,
        channel_axis=-1,
        take_sums=take_sums,
        shards=shard.shards,
        stored=_stored,
        **options,
    )
    return gradients | {"x": jnp.moveaxis(gradients["x"], -1, channel)}


def _stored(*terms: Array) -> tuple[Array, ...]:
    """The terms, passed through a kernel as a sum of one row.

    XLA would otherwise work them out again for each element, with last bits that depend on how it
    shares that loop among threads. On the CPU it fuses straight through an optimization barrier.
    """
    row = jnp.concatenate(terms)[None]
    return tuple(jnp.split(column_sums(row), len(terms)))


def _terms(moments: Moments, scale: Array | None, bias: Array | None, epsilon: float) -> Array:
    root = inverse_std(dtypes.cast(moments.variance, np.float32), epsilon)
    factor, shift = (
        root * parameter(scale, len(root), default=1),
        parameter(bias, len(root), default=0),
    )
    return jnp.stack([*_origin_and_offset(moments), factor, shift])


def _origin_and_offset(moments: Moments) -> tuple[Array, Array]:
    offset = dtypes.cast(moments.offset, np.float32)
    return jnp.zeros_like(offset) if moments.origin is None else moments.origin, offset


def _as_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])


def _per_channel(x: Array) -> Spec:
    return Spec(x.shape[-1:], np.float32)
