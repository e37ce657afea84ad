"""Layers as other libraries write them, and the ops that each must be raised into."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from tests.optional import nnx

KEY = jax.random.key(3)
ROWS, IMAGES, HEADS = (2, 5, 8), (2, 6, 5, 8), (2, 5, 4, 8)
IDS = np.array([[0, 6, -1], [-7, 3, 3]], np.int32)
# One query attends to nothing.
MASK = (np.random.default_rng(0).random((2, 1, 5, 5)) < 0.6) & (np.arange(5) != 3)[:, None]


class Layer(NamedTuple):
    """`build(dtype)` gives a function, and the shapes of its arguments."""

    ops: list[str]
    build: Callable[[Any], tuple[Callable[..., Any], Any]]


def plain(ops, fn, *shapes):
    return Layer(ops.split(), lambda dtype: (fn, [jax.ShapeDtypeStruct(s, dtype) for s in shapes]))


def _input(shape, dtype):
    return shape if isinstance(shape, np.ndarray) else jax.ShapeDtypeStruct(shape, dtype)


def linen(ops, make, shape, **call):
    def build(dtype):
        module, x = make(dtype=dtype), _input(shape, dtype)
        variables = jax.eval_shape(lambda x: module.init(KEY, x, **call), x)

        def apply(variables, x):
            return module.apply(variables, x, **call, rngs=KEY, mutable=["batch_stats"])

        return apply, [variables, x]

    return Layer(ops.split(), build)


def in_nnx(ops, make, shape, **call):
    def build(dtype):
        graphdef, params, stats, streams = nnx.split(
            nnx.eval_shape(lambda: make(dtype=dtype, rngs=nnx.Rngs(0))),
            nnx.Param,
            nnx.BatchStat,
            nnx.RngState,
        )
        streams = jax.tree.map(lambda x: jnp.uint32(0) if x.dtype == np.uint32 else KEY, streams)

        def apply(params, stats, x):
            module = nnx.merge(graphdef, params, stats, streams, copy=True)
            return module(x, **call), nnx.state(module, nnx.BatchStat)

        return apply, [params, stats, _input(shape, dtype)]

    return Layer(ops.split(), build)


def equinox(ops, make, shape, call=lambda module, x: jax.vmap(module)(x)):
    def build(dtype):
        module = eqx.filter_eval_shape(make, dtype=dtype, key=KEY)
        arrays, static = eqx.partition(module, lambda x: isinstance(x, jax.ShapeDtypeStruct))
        return lambda arrays, x: call(eqx.combine(arrays, static), x), [
            arrays,
            _input(shape, dtype),
        ]

    return Layer(ops.split(), build)


def equinox_batch_norm(mode, inference):
    def build(dtype):
        module, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(
            6, "batch", mode=mode, inference=inference, dtype=dtype
        )

        def apply(module, state, x):
            return jax.vmap(module, (0, None), (0, None), axis_name="batch")(x, state)

        arrays, static = eqx.partition((module, state), eqx.is_inexact_array)
        shapes = [jax.eval_shape(lambda: arrays), jax.ShapeDtypeStruct(IMAGES, dtype)]
        return lambda arrays, x: apply(*eqx.combine(arrays, static), x), shapes

    return Layer(["batch_norm"], build)


def given(cls, *args, drop="", **options):
    """A layer's constructor, which ignores those of dtype, key and rngs that it does not take."""
    return lambda **rest: cls(*args, **options, **{k: v for k, v in rest.items() if k not in drop})


def from_nnx(name, *args, **options):
    return lambda **rest: given(getattr(nnx, name), *args, **options)(**rest)


def attention(**options):
    return lambda q, k, v, bias=None: jax.nn.dot_product_attention(q, k, v, bias, **options)


def with_keys(module, x):
    return jax.vmap(lambda x, key: module(x, key=key))(x, jax.random.split(KEY, len(x)))


MHA = "linear linear linear dot_product_attention linear"
TRAINING = {"dropout_rate": 0.25, "deterministic": False}

JAX_NN = {
    "gelu": plain("gelu", jax.nn.gelu, ROWS),
    "exact gelu": plain("gelu", lambda x: jax.nn.gelu(x, approximate=False), ROWS),
    "silu": plain("silu", jax.nn.silu, ROWS),
    "softmax": plain("softmax", jax.nn.softmax, ROWS),
    "softmax of columns": plain("softmax", lambda x: jax.nn.softmax(x, (0, 1)), ROWS),
    "mapped softmax": plain("softmax", jax.vmap(jax.nn.softmax, 2), ROWS),
    "masked softmax": plain("softmax", lambda x: jax.nn.softmax(x, where=MASK[0, 0, 0]), (3, 5)),
    "log_softmax": plain("log_softmax", jax.nn.log_softmax, ROWS),
    "standardize": plain("layer_norm", jax.nn.standardize, ROWS),
    "indexing": plain("embedding", lambda table: table[IDS + 1], (7, 4)),
    "attention": plain("dot_product_attention", attention(), HEADS, HEADS, HEADS),
    "causal attention": plain(
        "dot_product_attention", attention(is_causal=True, scale=0.3), HEADS, HEADS, HEADS
    ),
    "grouped, masked attention": plain(
        "dot_product_attention",
        attention(mask=MASK, is_causal=True),
        *(HEADS, (2, 5, 2, 8), (2, 5, 2, 8)),
    ),
    "biased attention": plain(
        "dot_product_attention", attention(mask=MASK), HEADS, HEADS, HEADS, (1, 4, 5, 5)
    ),
    "local attention": plain(
        "dot_product_attention", attention(local_window_size=(1, 0)), HEADS, HEADS, HEADS
    ),
    "one query": plain("dot_product_attention", attention(), (1, 1, 4, 8), *[(1, 5, 1, 8)] * 2),
}

LINEN = {
    "Dense": linen("linear", given(nn.Dense, 4), ROWS),
    "Dense of one output": linen("linear", given(nn.Dense, 1), (1, 8)),
    "DenseGeneral": linen("linear", given(nn.DenseGeneral, (2, 3), (-2, -1)), IMAGES),
    "Conv": linen("conv2d", given(nn.Conv, 4, (3, 2), (2, 1)), IMAGES),
    "pointwise Conv": linen("conv2d", given(nn.Conv, 4, (1, 1), use_bias=False), IMAGES),
    "depthwise Conv": linen("conv2d", given(nn.Conv, 8, (3, 3), 2, feature_group_count=8), IMAGES),
    "causal Conv": linen(
        "conv1d", given(nn.Conv, 4, 2, padding="CAUSAL", kernel_dilation=2), IMAGES
    ),
    "Embed": linen("embedding", given(nn.Embed, 7, 4), IDS),
    "Dropout": linen("dropout", given(nn.Dropout, 0.1, deterministic=False, drop="dtype"), ROWS),
    "shared Dropout": linen("dropout", given(nn.Dropout, 0.3, (1,), False, drop="dtype"), ROWS),
    "LayerNorm": linen("layer_norm", nn.LayerNorm, ROWS),
    "promoting LayerNorm": linen("layer_norm", given(nn.LayerNorm, drop="dtype"), ROWS),
    "two-pass LayerNorm": linen(
        "layer_norm", given(nn.LayerNorm, use_fast_variance=False, use_scale=False), ROWS
    ),
    "RMSNorm": linen("rms_norm", nn.RMSNorm, ROWS),
    "BatchNorm": linen("batch_norm", given(nn.BatchNorm, False, momentum=0.5), IMAGES),
    "BatchNorm of one channel": linen("batch_norm", given(nn.BatchNorm, False), (4, 3, 1)),
    "inference BatchNorm": linen("batch_norm", given(nn.BatchNorm, True), IMAGES),
    "GroupNorm": linen("group_norm", given(nn.GroupNorm, 2), IMAGES),
    "GroupNorm of one group": linen("group_norm", given(nn.GroupNorm, 1), IMAGES),
    "bare GroupNorm": linen(
        "group_norm", given(nn.GroupNorm, 4, use_bias=False, use_scale=False), IMAGES
    ),
    "InstanceNorm": linen("group_norm", nn.InstanceNorm, IMAGES),
    "max_pool": plain("max_pool2d", lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"), IMAGES),
    "avg_pool": plain("avg_pool2d", lambda x: nn.avg_pool(x, (2, 3), padding="SAME"), IMAGES),
    "avg_pool without padding": plain(
        "avg_pool1d", lambda x: nn.avg_pool(x, (3,), (2,), "SAME", False), ROWS
    ),
    "MultiHeadAttention": linen(MHA, given(nn.MultiHeadAttention, 2), ROWS),
    "training MultiHeadAttention": linen(
        MHA, given(nn.MultiHeadAttention, 2, **TRAINING), ROWS, mask=MASK.astype(np.float32)
    ),
    "unshared MultiHeadAttention": linen(
        MHA, given(nn.MultiHeadAttention, 2, broadcast_dropout=False, **TRAINING), ROWS
    ),
}

NNX = {
    "Linear": in_nnx("linear", from_nnx("Linear", 8, 4), ROWS),
    "Conv": in_nnx("conv2d", from_nnx("Conv", 8, 4, (3, 3), feature_group_count=2), IMAGES),
    "Embed": in_nnx("embedding", from_nnx("Embed", 7, 4), IDS),
    "Dropout": in_nnx("dropout", from_nnx("Dropout", 0.4, drop="dtype"), ROWS),
    "LayerNorm": in_nnx("layer_norm", from_nnx("LayerNorm", 8), ROWS),
    "RMSNorm": in_nnx("rms_norm", from_nnx("RMSNorm", 8), ROWS),
    "BatchNorm": in_nnx("batch_norm", from_nnx("BatchNorm", 8, momentum=0.5), IMAGES),
    "inference BatchNorm": in_nnx(
        "batch_norm", from_nnx("BatchNorm", 8, use_running_average=True), IMAGES
    ),
    "GroupNorm": in_nnx("group_norm", from_nnx("GroupNorm", 8, 4), IMAGES),
    "MultiHeadAttention": in_nnx(
        MHA, from_nnx("MultiHeadAttention", 2, 8, decode=False), ROWS, mask=MASK
    ),
    "training MultiHeadAttention": in_nnx(
        MHA,
        from_nnx("MultiHeadAttention", 4, 8, num_kv_heads=2, decode=False, **TRAINING),
        ROWS,
        mask=MASK,
    ),
}

EQUINOX = {
    "Linear": equinox("linear", given(eqx.nn.Linear, 8, 4), (3, 8)),
    "unmapped Linear": equinox("linear", given(eqx.nn.Linear, 8, 4), (8,), lambda f, x: f(x)),
    "MLP": equinox("linear gelu linear", given(eqx.nn.MLP, 8, 4, 6, 1, jax.nn.gelu), (3, 8)),
    "Conv2d": equinox("conv2d", given(eqx.nn.Conv2d, 6, 4, 3, 2, 1, groups=2), IMAGES),
    "Embedding": equinox("embedding", given(eqx.nn.Embedding, 7, 4), IDS.ravel() + 1),
    "Dropout": equinox("dropout", given(eqx.nn.Dropout, 0.1, drop="dtype key"), ROWS, with_keys),
    "LayerNorm": equinox("layer_norm", given(eqx.nn.LayerNorm, (5, 8), drop="key"), ROWS),
    "RMSNorm": equinox("rms_norm", given(eqx.nn.RMSNorm, 8, drop="key"), (3, 8)),
    "GroupNorm": equinox("group_norm", given(eqx.nn.GroupNorm, 3, 6, drop="key"), IMAGES),
    "BatchNorm": equinox_batch_norm("batch", inference=False),
    "inference BatchNorm": equinox_batch_norm("ema", inference=True),
    "MaxPool2d": equinox("max_pool2d", given(eqx.nn.MaxPool2d, 2, 2, drop="dtype key"), IMAGES),
    "AvgPool2d": equinox("avg_pool2d", given(eqx.nn.AvgPool2d, 3, 1, 1, drop="dtype key"), IMAGES),
    "MultiheadAttention": equinox(
        MHA, given(eqx.nn.MultiheadAttention, 2, 8), ROWS, lambda f, x: jax.vmap(f)(x, x, x)
    ),
}

LAYERS = {
    f"{library} {name}": layer
    for library, layers in {"jax": JAX_NN, "linen": LINEN, "nnx": NNX, "equinox": EQUINOX}.items()
    for name, layer in layers.items()
}
