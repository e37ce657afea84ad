"""Flax linen's layers, computed by jprim."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
from jax import Array

from jprim import _flax
from jprim._flax import as_tuple, require, sizes_along

__all__ = ["interceptor"]


def interceptor(
    next_fun: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], context: Any
) -> Any:
    """Computes linen's layers with jprim's ops, when it is given to `nn.intercept_methods`.

    Variables, RNG streams and dtypes stay Flax's. `init`, and any option that jprim lacks, run
    Flax's own code. Interceptors are not part of jit's cache key, so enter this one inside the
    function that is jitted.

    >>> import flax.linen as nn, jax, jprim
    >>> model, x = nn.Dense(2), jax.numpy.ones(3)
    >>> variables = model.init(jax.random.key(0), x)
    >>> apply = nn.intercept_methods(jprim.linen.interceptor)(model.apply)
    >>> [row.op for row in jprim.explain(apply, variables, x).rows]
    ['linear']
    """
    layer, method = context.module, context.orig_method.func
    is_ours = method is _ATTENTION or method in _LAYERS
    # A subclass may have its own way to look up a parameter.
    if not is_ours or layer.is_initializing() or type(layer).param is not nn.Module.param:
        return next_fun(*args, **kwargs)
    if method is _ATTENTION:
        return _with_our_attention(layer, functools.partial(next_fun, *args, **kwargs))
    return _flax.run(_LAYERS[method], next_fun, args, kwargs, layer)


def _stored(layer: nn.Module, collection: str, name: str, shape: tuple[int, ...]) -> Array:
    """Unlike `layer.param`, this does not claim the name, so Flax's code can still run."""
    require(layer.has_variable(collection, name))
    value = nn.meta.unbox(layer.get_variable(collection, name))
    require(getattr(value, "shape", None) == shape)
    return value


def _optional(layer: Any, name: str, shape: tuple[int, ...]) -> Array | None:
    return _stored(layer, "params", name, shape) if getattr(layer, f"use_{name}") else None


def _affine(layer: Any, shape: tuple[int, ...]) -> tuple[Array | None, Array | None]:
    return _optional(layer, "scale", shape), _optional(layer, "bias", shape)


def _dense(layer: Any, inputs: Array) -> Array:
    return _project(layer, inputs, -1)


def _dense_general(layer: nn.DenseGeneral, inputs: Array) -> Array:
    require(not as_tuple(layer.batch_dims))
    return _project(layer, inputs, layer.axis)


def _project(layer: Any, inputs: Array, axis: int | Sequence[int]) -> Array:
    outputs = as_tuple(layer.features)
    kernel = _stored(layer, "params", "kernel", (*sizes_along(inputs, axis), *outputs))
    bias = _optional(layer, "bias", outputs)
    x, kernel, bias = layer.promote_dtype(inputs, kernel, bias, dtype=layer.dtype)
    return _flax.dense(layer, x, kernel, bias, axis)


def _conv(layer: Any, inputs: Array) -> Array:
    # ConvLocal has the same method.
    require(layer.shared_weights)
    (channels,) = sizes_along(inputs, -1)
    shape = (*as_tuple(layer.kernel_size), channels // layer.feature_group_count, layer.features)
    kernel = _flax.masked_kernel(layer, _stored(layer, "params", "kernel", shape))
    bias = _optional(layer, "bias", (layer.features,))
    return _flax.conv(layer, *layer.promote_dtype(inputs, kernel, bias, dtype=layer.dtype))


def _embed(layer: Any, inputs: Array) -> Array:
    return _flax.embed(
        inputs, *layer.promote_dtype(layer.embedding, dtype=layer.dtype, inexact=False)
    )


def _dropout(
    layer: nn.Dropout, inputs: Array, deterministic: bool | None = None, rng: Array | None = None
) -> Array:
    require(not nn.merge_param("deterministic", layer.deterministic, deterministic))
    return _flax.dropout(
        layer, inputs, lambda: layer.make_rng(layer.rng_collection) if rng is None else rng
    )


def _layer_norm(layer: nn.LayerNorm, x: Array, *, mask: Any = None) -> Array:
    return _flax.layer_norm(layer, x, *_affine(layer, sizes_along(x, layer.feature_axes)), mask)


def _rms_norm(layer: nn.RMSNorm, x: Array, *, mask: Any = None) -> Array:
    scale = _optional(layer, "scale", sizes_along(x, layer.feature_axes))
    return _flax.rms_norm(layer, x, scale, mask)


def _group_norm(layer: Any, x: Array, *, mask: Any = None) -> Array:
    (channels,), groups = sizes_along(x, -1), layer.num_groups
    if layer.group_size is not None:
        require(groups is None and channels % layer.group_size == 0)
        groups = channels // layer.group_size
    return _flax.group_norm(layer, x, groups, *_affine(layer, (channels,)), mask)


def _batch_norm(
    layer: Any, x: Array, use_running_average: bool | None = None, *, mask: Any = None
) -> Array:
    training = not nn.merge_param(
        "use_running_average", layer.use_running_average, use_running_average
    )
    names, shape = ("mean", "var"), sizes_along(x, layer.axis)
    running = [_stored(layer, "batch_stats", name, shape) for name in names]
    y, updated = _flax.normalize_batch(layer, x, running, *_affine(layer, shape), mask, training)
    if training:
        for name, value in zip(names, updated, strict=True):
            layer.variable("batch_stats", name).value = value
    return y


# The layer passes only the arguments that it finds in this function's signature.
@functools.wraps(nn.dot_product_attention)
def _attention_fn(*args: Any, **kwargs: Any) -> Array:
    return _flax.run(_flax.attend, nn.dot_product_attention, args, kwargs)


def _with_our_attention(layer: Any, call: Callable[[], Array]) -> Array:
    """Runs Flax's layer, with its cache and its RNG stream, around jprim's attention."""
    if layer.attention_fn is not nn.dot_product_attention:
        return call()
    # The module is frozen. It is `apply`'s own copy, so no other thread sees the change.
    object.__setattr__(layer, "attention_fn", _attention_fn)
    try:
        return call()
    finally:
        object.__setattr__(layer, "attention_fn", nn.dot_product_attention)


def _method(layer_type: Any) -> Callable[..., Any]:
    """Layers are known by their method, which covers a subclass that inherits it or calls it."""
    return layer_type.__call__.__wrapped__


_ATTENTION = _method(nn.MultiHeadDotProductAttention)
_LAYERS: dict[Callable[..., Any], Callable[..., Array]] = {
    _method(nn.Dense): _dense,
    _method(nn.DenseGeneral): _dense_general,
    _method(nn.Conv): _conv,
    _method(nn.Embed): _embed,
    _method(nn.Dropout): _dropout,
    _method(nn.LayerNorm): _layer_norm,
    _method(nn.RMSNorm): _rms_norm,
    _method(nn.GroupNorm): _group_norm,
    _method(nn.BatchNorm): _batch_norm,
}
