"""Single ops at the sizes of large models, each beside what Flax or `jax.nn` would run."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jprim

TOKENS, IMAGES, HEADS = (8, 1024, 1024), (32, 56, 56, 128), (8, 1024, 16, 64)
VOCABULARY = 32768
KEY = jax.ShapeDtypeStruct((2,), jnp.uint32)
IDS = jax.ShapeDtypeStruct(TOKENS[:-1], jnp.int32)
PADDING = jax.ShapeDtypeStruct((8, 1, 1, 1024), bool)


class Pair(NamedTuple):
    """Two functions of the same arguments: floats of these shapes, and then the `others`."""

    ours: Callable[..., Any]
    plain: Callable[..., Any]
    shapes: list[tuple[int, ...]]
    others: tuple[Any, ...] = ()

    def programs(self, dtype: str, backward: bool) -> list[tuple[Any, ...]]:
        """Ours and the plain one, each as a function followed by its arguments."""
        floats = [jax.ShapeDtypeStruct(shape, dtype) for shape in self.shapes]
        if not backward:
            return [(fn, *floats, *self.others) for fn in self[:2]]
        grad = jax.eval_shape(self.ours, *floats, *self.others)
        return [(functools.partial(_both_ways, fn), grad, floats, self.others) for fn in self[:2]]


def _both_ways(fn: Callable[..., Any], grad: Any, floats: Any, others: Any) -> Any:
    y, pullback = jax.vjp(lambda *floats: fn(*floats, *others), *floats)
    return y, pullback(grad)


def _layer(layer: nn.Module, *names: str) -> Callable[..., Any]:
    return lambda x, *values: layer.apply({"params": dict(zip(names, values, strict=True))}, x)


def _batch_norm(x: Any, scale: Any, bias: Any) -> Any:
    zeros = jnp.zeros(scale.shape)
    return jprim.batch_norm(x, zeros, zeros, scale, bias, training=True)[0]


def _plain_batch_norm(x: Any, scale: Any, bias: Any) -> Any:
    variables = {"params": {"scale": scale, "bias": bias}}
    return nn.BatchNorm(False).apply(variables, x, mutable="batch_stats")[0]


def _plain_cross_entropy(logits: Any, labels: Any) -> Any:
    wide = logits.astype(jnp.float32)
    return optax.softmax_cross_entropy_with_integer_labels(wide, labels).mean()


def _in_jax_nn(name: str, shape: tuple[int, ...], **options: Any) -> Pair:
    ours, plain = (functools.partial(getattr(lib, name), **options) for lib in (jprim, jax.nn))
    return Pair(ours, plain, [shape])


def _doubling(method: str) -> Pair:
    shape = IMAGES[0], 2 * IMAGES[1], 2 * IMAGES[2], IMAGES[3]
    resizes = (functools.partial(x.resize, shape=shape, method=method) for x in (jprim, jax.image))
    return Pair(*resizes, [IMAGES])


def _attention(*others: Any, **options: Any) -> Pair:
    def attend(lib: Any, query: Any, key: Any, value: Any, *mask: Any) -> Any:
        return lib.dot_product_attention(query, key, value, None, *mask, **options)

    ours, plain = (functools.partial(attend, lib) for lib in (jprim, jax.nn))
    return Pair(ours, plain, [HEADS] * 3, others)


_ROW_NORM, _IMAGE_NORM = [TOKENS, TOKENS[-1:], TOKENS[-1:]], [IMAGES, IMAGES[-1:], IMAGES[-1:]]

PAIRS = {
    "linear": Pair(
        jprim.linear, _layer(nn.Dense(4096), "kernel", "bias"), [TOKENS, (1024, 4096), (4096,)]
    ),
    "matmul": Pair(jprim.matmul, jnp.matmul, [TOKENS, TOKENS]),
    "conv2d": Pair(
        functools.partial(jprim.conv2d, padding="SAME"),
        _layer(nn.Conv(128, (3, 3)), "kernel", "bias"),
        [IMAGES, (3, 3, 128, 128), (128,)],
    ),
    "layer_norm": Pair(jprim.layer_norm, _layer(nn.LayerNorm(), "scale", "bias"), _ROW_NORM),
    "rms_norm": Pair(jprim.rms_norm, _layer(nn.RMSNorm(), "scale"), _ROW_NORM[:2]),
    "group_norm": Pair(
        lambda x, *affine: jprim.group_norm(x, 32, *affine),
        _layer(nn.GroupNorm(32), "scale", "bias"),
        _IMAGE_NORM,
    ),
    "instance_norm": Pair(
        jprim.instance_norm, _layer(nn.InstanceNorm(), "scale", "bias"), _IMAGE_NORM
    ),
    "batch_norm": Pair(_batch_norm, _plain_batch_norm, _IMAGE_NORM),
    **{name: _in_jax_nn(name, TOKENS) for name in ("relu", "silu", "gelu")},
    "gelu, exact": _in_jax_nn("gelu", TOKENS, approximate=False),
    **{name: _in_jax_nn(name, TOKENS) for name in ("softmax", "log_softmax")},
    "logsumexp": _in_jax_nn("logsumexp", TOKENS, axis=-1),
    "swiglu": Pair(jprim.swiglu, lambda x, y: jax.nn.silu(x) * y, [TOKENS, TOKENS]),
    **{f"resize, {method}": _doubling(method) for method in ("nearest", "linear")},
    "cross_entropy": Pair(
        jprim.cross_entropy, _plain_cross_entropy, [(*IDS.shape, VOCABULARY)], (IDS,)
    ),
    "max_pool2d": Pair(
        lambda x: jprim.max_pool2d(x, 3, stride=2, padding="SAME"),
        lambda x: nn.max_pool(x, (3, 3), (2, 2), "SAME"),
        [IMAGES],
    ),
    "avg_pool2d": Pair(
        lambda x: jprim.avg_pool2d(x, 2), lambda x: nn.avg_pool(x, (2, 2), (2, 2)), [IMAGES]
    ),
    "dropout": Pair(
        lambda x, key: jprim.dropout(x, key, 0.1),
        lambda x, key: nn.Dropout(0.1, deterministic=False).apply({}, x, rng=key),
        [TOKENS],
        (KEY,),
    ),
    "embedding": Pair(
        lambda table, ids: jprim.embedding(ids, table),
        lambda table, ids: jnp.take(table, ids, 0),
        [(VOCABULARY, 1024)],
        (IDS,),
    ),
    "attention": _attention(),
    "attention, causal": _attention(is_causal=True),
    "attention, padded": _attention(PADDING),
}
