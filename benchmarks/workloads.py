"""The single ops that are timed, each in jprim, in plain JAX and in PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F
from jax import lax

import jprim
from jprim._demo import plain
from models import plain_ops, torch_ops

Shape: TypeAlias = tuple[int, ...]


class Shapes(NamedTuple):
    small: Shape
    medium: Shape
    large: Shape
    # Large too, with sizes that no vector's length divides.
    odd: Shape


class Workload(NamedTuple):
    """Three functions of the same arrays, which `inputs` makes from one of the `shapes`."""

    in_jprim: Callable[..., Any]
    in_jax: Callable[..., Any]
    in_torch: Callable[..., Any]
    inputs: Callable[[Shape], list[Any]]
    shapes: Shapes
    is_random: bool = False
    # An add's gradient for x is the cotangent itself. PyTorch returns that array, and inside a
    # model so does JAX; but a result of jit is a new array, so returning it costs JAX a copy.
    returns_grad_x: bool = True


def normal(*shapes: Shape) -> list[Any]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def with_vectors(count: int, axis: int = -1) -> Callable[[Shape], list[Any]]:
    """Makes x, and `count` vectors as long as one of its axes."""
    return lambda shape: normal(shape, *[(shape[axis],)] * count)


def on_channels_last(fn: Callable[..., Any]) -> Callable[..., Any]:
    """A PyTorch function of NCHW images, given views of NHWC ones: its faster layout."""
    return lambda x, *rest: fn(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


ROWS = Shapes((16, 64), (256, 384), (4096, 768), (3001, 1021))
IMAGES = Shapes((1, 8, 8, 32), (4, 16, 16, 96), (16, 56, 56, 96), (8, 57, 61, 44))
IMAGES_CHANNELS_FIRST = Shapes(*((n, c, h, w) for n, h, w, c in IMAGES))
CONVOLVED = IMAGES._replace(large=(8, 32, 32, 96), odd=(4, 29, 31, 44))
# Batch, length, heads and their size.
HEADS = Shapes((1, 16, 2, 16), (4, 128, 6, 32), (2, 1024, 8, 64), (3, 333, 5, 40))
# Rows, inputs and outputs.
PRODUCTS = Shapes((16, 64, 64), (256, 384, 384), (2048, 384, 1536), (1001, 333, 777))
# Tokens by the size of a vocabulary; for an embedding, then by features.
LOGITS = ROWS._replace(large=(512, 30000), odd=(4096, 1001))
LOOK_UPS = Shapes((16, 100, 64), (512, 2000, 128), (4096, 30000, 384), (16384, 257, 255))


def _numbers(count: int, below: int) -> Any:
    return np.random.default_rng(0).integers(0, below, count, np.int32)


def _of_rows(ours: Any, theirs: Any, in_torch: Any, vectors: int = 0) -> Workload:
    return Workload(ours, theirs, in_torch, with_vectors(vectors), ROWS)


def _pool(kind: str, window: int, stride: int, padding: int, channel_axis: int = -1) -> Workload:
    options = {"stride": stride, "padding": padding}
    counting = {"count_include_pad": True} if kind == "avg" else {}

    def per_axis(spatial: Any, other: Any) -> tuple[Any, ...]:
        return (
            (other, spatial, spatial, other)
            if channel_axis == -1
            else (other, other, spatial, spatial)
        )

    def in_jax(x: Any) -> Any:
        geometry = per_axis(window, 1), per_axis(stride, 1), per_axis((padding, padding), (0, 0))
        if kind == "max":
            return lax.reduce_window(x, -np.inf, lax.max, *geometry)
        return lax.reduce_window(x, 0.0, lax.add, *geometry) / window**2

    def in_torch(x: Any) -> Any:
        return getattr(F, f"{kind}_pool2d")(x, window, **options)

    ours = getattr(jprim, f"{kind}_pool2d")
    return Workload(
        lambda x: ours(x, window, **options, **counting, channel_axis=channel_axis),
        in_jax,
        on_channels_last(in_torch) if channel_axis == -1 else in_torch,
        normal,
        IMAGES if channel_axis == -1 else IMAGES_CHANNELS_FIRST,
    )


def _group_norm(channel_axis: int) -> Workload:
    def groups(channels: int) -> int:
        return int(np.gcd(channels, 32))

    def in_jax(x: Any, scale: Any, bias: Any) -> Any:
        count = groups(len(scale))
        if channel_axis == 1:
            y = jax.nn.standardize(x.reshape(len(x), count, -1)).reshape(x.shape)
            return y * scale[:, None, None] + bias[:, None, None]
        grouped = x.reshape(len(x), -1, count, len(scale) // count)
        return jax.nn.standardize(grouped, (1, 3)).reshape(x.shape) * scale + bias

    def in_torch(x: Any, scale: Any, bias: Any) -> Any:
        return F.group_norm(x, groups(len(scale)), scale, bias)

    return Workload(
        lambda x, s, b: jprim.group_norm(x, groups(len(s)), s, b, channel_axis=channel_axis),
        in_jax,
        on_channels_last(in_torch) if channel_axis == -1 else in_torch,
        with_vectors(2, channel_axis),
        IMAGES if channel_axis == -1 else IMAGES_CHANNELS_FIRST,
    )


def _conv(size: int, stride: int, is_depthwise: bool) -> Workload:
    def inputs(shape: Shape) -> list[Any]:
        return normal(shape, (size, size, 1 if is_depthwise else shape[-1], shape[-1]))

    def options(kernel: Any) -> dict[str, int]:
        return {
            "stride": stride,
            "padding": size // 2,
            "groups": kernel.shape[3] // kernel.shape[2],
        }

    return Workload(
        lambda x, kernel: jprim.conv2d(x, kernel, **options(kernel)),
        lambda x, kernel: plain_ops.conv2d(x, kernel, **options(kernel)),
        on_channels_last(lambda x, k: F.conv2d(x, k.permute(3, 2, 0, 1), **options(k))),
        inputs,
        CONVOLVED,
    )


def _batch_norm(ops: Any, zeros_like: Any, channel_axis: int) -> Callable[..., Any]:
    def normalize(x: Any, scale: Any, bias: Any) -> Any:
        running = zeros_like(scale), zeros_like(scale)
        return ops.batch_norm(x, *running, scale, bias, training=True, channel_axis=channel_axis)[0]

    return normalize


def _attention(is_causal: bool) -> Workload:
    functions = (
        functools.partial(ops.dot_product_attention, is_causal=is_causal)
        for ops in (jprim, plain, torch_ops)
    )
    return Workload(*functions, lambda shape: normal(shape, shape, shape), HEADS)


_ADD = _of_rows(jprim.add, jnp.add, torch.add, vectors=1)

WORKLOADS = {
    "dropout": Workload(
        lambda x, key: jprim.dropout(x, key, 0.1),
        lambda x, key: plain.dropout(x, key, 0.1),
        lambda x, key: F.dropout(x, 0.1),
        lambda shape: [*normal(shape), np.uint32([0, 0])],
        ROWS,
        is_random=True,
    ),
    "layer_norm": _of_rows(
        jprim.layer_norm,
        plain.layer_norm,
        lambda x, scale, bias: F.layer_norm(x, scale.shape, scale, bias),
        vectors=2,
    ),
    "rms_norm": _of_rows(
        jprim.rms_norm,
        plain_ops.rms_norm,
        lambda x, scale: F.rms_norm(x, scale.shape, scale, 1e-5),
        vectors=1,
    ),
    "batch_norm": Workload(
        _batch_norm(jprim, jnp.zeros_like, -1),
        _batch_norm(plain_ops, jnp.zeros_like, -1),
        on_channels_last(_batch_norm(torch_ops, torch.zeros_like, 1)),
        with_vectors(2),
        IMAGES,
    ),
    "group_norm": _group_norm(-1),
    "group_norm, channels first": _group_norm(1),
    "softmax": _of_rows(jprim.softmax, jax.nn.softmax, lambda x: F.softmax(x, -1)),
    "log_softmax": _of_rows(jprim.log_softmax, jax.nn.log_softmax, lambda x: F.log_softmax(x, -1)),
    "cross_entropy": Workload(
        jprim.cross_entropy,
        lambda logits, labels: plain.cross_entropy(logits.astype(np.float32), labels),
        F.cross_entropy,
        lambda shape: [*normal(shape), _numbers(*shape)],
        LOGITS,
    ),
    "embedding": Workload(
        jprim.embedding,
        plain.embedding,
        F.embedding,
        lambda shape: [_numbers(*shape[:2]), *normal(shape[1:])],
        LOOK_UPS,
    ),
    "gelu, tanh": _of_rows(jprim.gelu, jax.nn.gelu, lambda x: F.gelu(x, approximate="tanh")),
    "gelu, exact": _of_rows(
        lambda x: jprim.gelu(x, False), lambda x: jax.nn.gelu(x, False), F.gelu
    ),
    "swiglu": Workload(
        jprim.swiglu,
        lambda x, y: jax.nn.silu(x) * y,
        lambda x, y: F.silu(x) * y,
        lambda shape: normal(shape, shape),
        ROWS,
    ),
    "add, bias": _ADD._replace(returns_grad_x=False),
    "max_pool 3x3, stride 2": _pool("max", 3, 2, 1),
    "max_pool 2x2": _pool("max", 2, 2, 0),
    "max_pool 2x2, channels first": _pool("max", 2, 2, 0, channel_axis=1),
    "avg_pool 3x3, stride 1": _pool("avg", 3, 1, 1),
    "avg_pool 2x2": _pool("avg", 2, 2, 0),
    "avg_pool 2x2, channels first": _pool("avg", 2, 2, 0, channel_axis=1),
    **{
        f"depthwise conv {size}x{size}, stride {stride}": _conv(size, stride, is_depthwise=True)
        for size in (3, 5, 7)
        for stride in (1, 2)
    },
    "conv 3x3": _conv(3, 1, is_depthwise=False),
    "linear": Workload(
        jprim.linear,
        plain.linear,
        torch_ops.linear,
        lambda shape: normal(shape[:2], shape[1:], shape[2:]),
        PRODUCTS,
    ),
    "attention": _attention(is_causal=False),
    "attention, causal": _attention(is_causal=True),
}
