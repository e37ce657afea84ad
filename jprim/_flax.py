"""Flax's layers as ops: what `jprim.linen` and `jprim.nnx` share.

Both APIs give a layer's options the same names, so a `layer` here is a module of either. Whatever
these functions cannot compute as Flax does, they decline before any state has changed.
"""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.core import dtypes
from jprim.ops import attention, batch_norm, convolution, indexing, linear_algebra, normalization
from jprim.ops.dropout import dropout as dropout_op
from jprim.rules.sharding import explicit_sharding

_CONVOLUTIONS = {1: convolution.conv1d, 2: convolution.conv2d, 3: convolution.conv3d}
_REJECTIONS = (TypeError, ValueError, IndexError)

_signature = functools.cache(inspect.signature)


class Declined(Exception):
    """This call is left to Flax's own code."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def run(
    ours: Callable[..., Array],
    flax: Callable[..., Array],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *layer: Any,
) -> Array:
    """Calls `ours`, with `layer` first. Calls `flax` if that declines, or lacks an argument."""
    if _accepts(ours, (*layer, *args), kwargs):
        try:
            return ours(*layer, *args, **kwargs)
        except Declined:
            pass
    return flax(*args, **kwargs)


def _accepts(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        _signature(fn).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _call(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `op`. What it rejects goes to Flax, which computes it or has its own error."""
    try:
        return op(*args, **kwargs)
    except _REJECTIONS:
        try:
            jax.eval_shape(lambda: op(*args, **kwargs))
        except _REJECTIONS:
            raise Declined from None
        # The arguments are sound, so this is about how the op runs: implementation("native").
        raise


def as_tuple(value: int | Iterable[int]) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Iterable) else (value,)


def axes_of(x: Array, axes: int | Iterable[int]) -> tuple[int, ...]:
    """`axes` counted from the front, and sorted."""
    require(all(-x.ndim <= axis < x.ndim for axis in as_tuple(axes)))
    return tuple(sorted({axis % x.ndim for axis in as_tuple(axes)}))


def sizes_along(x: Array, axes: int | Iterable[int]) -> tuple[int, ...]:
    return tuple(x.shape[axis] for axis in axes_of(x, axes))


def _require_default_product(layer: Any, hook: str) -> None:
    require(getattr(layer, hook) in (None, getattr(lax, hook)))
    require(getattr(layer, f"{hook}_cls", None) is None)
    require(getattr(layer, "preferred_element_type", None) is None)


def dense(
    layer: Any,
    x: Array,
    kernel: Array,
    bias: Array | None,
    axis: int | Iterable[int] = -1,
    out_sharding: Any = None,
) -> Array:
    """A dense layer, whose kernel may have several input and output axes."""
    _require_default_product(layer, "dot_general")
    axes = axes_of(x, axis)
    kept = x.ndim - len(axes)
    require(axes == tuple(range(kept, x.ndim)))
    product = functools.partial(_call, linear_algebra.linear, precision=layer.precision)
    if len(axes) == 1 and kernel.ndim == 2:
        return product(x, kernel, bias, out_sharding=out_sharding)

    inputs, outputs = kernel.shape[: len(axes)], kernel.shape[len(axes) :]
    require(x.shape[kept:] == inputs)
    # A sharding that is part of a type does not always survive the merging of axes.
    require(out_sharding is None and not explicit_sharding(x) and not explicit_sharding(kernel))
    y = product(
        x.reshape(*x.shape[:kept], math.prod(inputs)),
        kernel.reshape(math.prod(inputs), math.prod(outputs)),
        None if bias is None else bias.ravel(),
    )
    return y.reshape(*x.shape[:kept], *outputs)


def masked_kernel(layer: Any, kernel: Array) -> Array:
    if layer.mask is None:
        return kernel
    require(layer.mask.shape == kernel.shape)
    return kernel * layer.mask


def conv(
    layer: Any, x: Array, kernel: Array, bias: Array | None, out_sharding: Any = None
) -> Array:
    _require_default_product(layer, "conv_general_dilated")
    rank = kernel.ndim - 2
    stride, dilation, input_dilation = (
        1 if option is None else option
        for option in (layer.strides, layer.kernel_dilation, layer.input_dilation)
    )
    require(rank in _CONVOLUTIONS and set(as_tuple(input_dilation)) == {1})
    # Flax's sharding is for the result with its batch axes merged into one.
    require(out_sharding is None or x.ndim == kernel.ndim)
    padding = layer.padding
    if rank == 1 and isinstance(padding, str) and padding == "CAUSAL":
        padding = [(as_tuple(dilation)[0] * (kernel.shape[0] - 1), 0)]
    return _call(
        _CONVOLUTIONS[rank],
        x,
        kernel,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=layer.feature_group_count,
        precision=layer.precision,
        out_sharding=out_sharding,
    )


def embed(ids: Array, table: Array, out_sharding: Any = None) -> Array:
    # Flax gives a table's only row to every id.
    require(jnp.issubdtype(ids.dtype, jnp.integer) and len(table) != 1)
    require(dtypes.is_inexact(table.dtype))
    if jnp.issubdtype(ids.dtype, jnp.signedinteger):
        ids = jnp.asarray(ids, jnp.int32 if ids.dtype.itemsize < 4 else None)
        ids = jnp.where(ids < 0, ids + len(table), ids)
    return _call(indexing.embedding, ids, table, out_sharding=out_sharding)


def dropout(layer: Any, x: Array, draw_key: Callable[[], Array]) -> Array:
    """Dropout in training."""
    require(isinstance(layer.rate, numbers.Real) and 0 < float(layer.rate) < 1)
    require(jnp.issubdtype(x.dtype, jnp.floating))
    shared = axes_of(x, layer.broadcast_dims)
    axis = tuple(a for a in range(x.ndim) if a not in shared) if shared else None
    if not dtypes.is_half(x.dtype):
        return dropout_op(x, draw_key(), layer.rate, axis=axis)
    # Flax rounds the divisor to x's type, which moves every result the same way.
    kept = dropout_op(x, draw_key(), layer.rate, axis=axis, mode="downscale_in_infer")
    return kept / (1.0 - layer.rate)


def _norm_types(layer: Any, x: Array, *parameters: Array | None) -> tuple[Array, Any]:
    """`x`, widened where Flax's result is wider, and the dtype of that result."""
    require(getattr(layer, "force_float32_reductions", True))
    require(layer.axis_index_groups is None)
    x, dtype = jnp.asarray(x), layer.dtype
    if dtype is None:
        dtype = jnp.result_type(x, *(p for p in parameters if p is not None))
    require(jnp.issubdtype(dtype, jnp.floating))
    return dtypes.cast(x, jnp.promote_types(x.dtype, dtype)), dtype


def layer_norm(layer: Any, x: Array, scale: Array | None, bias: Array | None, mask: Any) -> Array:
    return _row_norm(normalization.layer_norm, layer, x, (scale, bias), mask)


def rms_norm(layer: Any, x: Array, scale: Array | None, mask: Any) -> Array:
    return _row_norm(normalization.rms_norm, layer, x, (scale,), mask)


def _row_norm(
    op: Callable[..., Array], layer: Any, x: Array, parameters: Sequence[Array | None], mask: Any
) -> Array:
    axes, shape = axes_of(x, layer.reduction_axes), sizes_along(x, layer.reduction_axes)
    require(mask is None and layer.axis_name is None and axes == axes_of(x, layer.feature_axes))
    # NNX keeps its parameters flat.
    require(all(p is None or p.size == math.prod(shape) for p in parameters))
    parameters = [None if p is None else p.reshape(shape) for p in parameters]
    x, dtype = _norm_types(layer, x, *parameters)
    return _call(op, x, *parameters, axis=axes, epsilon=layer.epsilon).astype(dtype)


def group_norm(
    layer: Any, x: Array, groups: int, scale: Array | None, bias: Array | None, mask: Any
) -> Array:
    require(mask is None and layer.axis_name is None)
    if layer.reduction_axes is not None:
        require(axes_of(x, layer.reduction_axes) == tuple(range(1, x.ndim)))
    x, dtype = _norm_types(layer, x, scale, bias)
    y = _call(normalization.group_norm, x, groups, scale, bias, epsilon=layer.epsilon)
    return y.astype(dtype)


def normalize_batch(
    layer: Any,
    x: Array,
    running: Sequence[Array],
    scale: Array | None,
    bias: Array | None,
    mask: Any,
    training: bool,
) -> tuple[Array, list[Array]]:
    """Batch norm's result, and the new running mean and variance, with their gradients."""
    axes = axes_of(x, layer.axis)
    require(mask is None and len(axes) == 1 and x.size != 0)
    statistics_dtype = jnp.result_type(x if layer.dtype is None else layer.dtype, jnp.float32)
    x, dtype = _norm_types(layer, x, scale, bias)
    running = [old.astype(jnp.promote_types(old.dtype, statistics_dtype)) for old in running]
    options = {"momentum": layer.momentum, "epsilon": layer.epsilon, "channel_axis": axes[0]}
    if not training:
        y, *_ = _call(batch_norm.batch_norm, x, *running, scale, bias, **options)
        return y.astype(dtype), running
    y, _, _, batch = _call(
        batch_norm.in_training, x, *running, scale, bias, axis_name=layer.axis_name, **options
    )
    return y.astype(dtype), [
        layer.momentum * old + (1 - layer.momentum) * new.astype(old.dtype)
        for old, new in zip(running, (batch.mean, batch.variance), strict=True)
    ]


def attend(
    query: Array,
    key: Array,
    value: Array,
    *,
    mask: Any = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    is_causal: bool = False,
    force_fp32_for_softmax: bool = False,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> Array:
    """The `attention_fn` of either API. A `module` asks for the weights, which the op never has."""
    require(module is None and not qk_attn_weights_einsum and not attn_weights_value_einsum)
    require(0 <= dropout_rate < 1 and (mask is None or jnp.ndim(mask) <= query.ndim))
    dtype = jnp.result_type(query, key, value) if dtype is None else dtype
    rate = 0.0 if deterministic else dropout_rate
    # Flax's own fill, from which a GPU knows that it may store these logits as Flax does.
    has_bfloat16_logits = jnp.dtype(dtype) == jnp.bfloat16 and not force_fp32_for_softmax
    y = _call(
        attention.dot_product_attention,
        *(x.astype(dtype) for x in (query, key, value)),
        mask=None if mask is None else jnp.asarray(mask, bool),
        is_causal=bool(is_causal),
        dropout_rate=rate,
        dropout_key=dropout_rng,
        broadcast_dropout=bool(broadcast_dropout and rate),
        precision=precision,
        mask_value=float(jnp.finfo(dtype).min) if has_bfloat16_logits else None,
    )
    return dtypes.widened(y) if force_fp32_for_softmax else y
