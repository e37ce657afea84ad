"""Max and average pooling."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jprim.graph import rounded
from jprim.ops import pooling
from jprim.passes.raising.layout import Layout, require
from jprim.passes.raising.match import Match, Placed
from jprim.passes.raising.pattern import CONSTANT, either, named, replaces

_MAX_POOLS = {1: pooling.max_pool1d, 2: pooling.max_pool2d, 3: pooling.max_pool3d}
_AVERAGE_POOLS = {1: pooling.avg_pool1d, 2: pooling.avg_pool2d, 3: pooling.avg_pool3d}


def _windows(pooled: Placed) -> dict[int, tuple[Any, ...]]:
    """The size, stride and padding along each axis that is pooled."""
    params = pooled.node.params
    require({*params["base_dilation"], *params["window_dilation"]} <= {1}, "the window is dilated")
    slides = zip(
        *(params[x] for x in ("window_dimensions", "window_strides", "padding")), strict=True
    )
    return {axis: slide for axis, slide in enumerate(slides) if slide != (1, 1, (0, 0))}


def _pool(
    match: Match, pooled: Placed, ops: dict[int, Any], **options: Any
) -> tuple[Array, Layout]:
    windows, x, layout = _windows(pooled), match.as_input("x", pooled.node), pooled.layout
    require(windows)
    is_channels_first = x.ndim - 1 in windows
    space = range(min(windows), x.ndim if is_channels_first else x.ndim - 1)
    require(len(space) in ops and not (is_channels_first and space[0] == 0))
    window, stride, padding = zip(
        *(windows.get(axis, (1, 1, (0, 0))) for axis in space), strict=True
    )
    options["channel_axis"] = -len(space) - 1 if is_channels_first else -1
    return ops[len(space)](x, window, stride=stride, padding=padding, **options), layout


def _maxima(x: Array) -> Array:
    return lax.reduce_window(x, -jnp.inf, lax.max, (2,), (1,), "SAME")


@replaces(_maxima, "reduce_window_max", x="a")
def max_pool(match: Match) -> tuple[Array, Layout]:
    return _pool(match, match.inner["reduce_window_max"][0], _MAX_POOLS)


def _averages(x: Array, count: Array) -> Array:
    def sums(x: Array) -> Array:
        return lax.reduce_window(x, 0.0, lax.add, (2,), (1,), "SAME")

    return named("sums", sums(x)) / either(count, named("counts", sums(jnp.ones_like(x))))


@replaces(_averages, "reduce_window_sum", x="a", count=CONSTANT)
def avg_pool(match: Match) -> tuple[Array, Layout]:
    (sums,) = match.inner["sums"]
    if "count" in match.constants:
        count = match.constants["count"]
        require(count == rounded(math.prod(sums.node.params["window_dimensions"]), count.dtype))
    else:
        require(_geometry(match.inner["counts"][0]) == _geometry(sums))
    return _pool(match, sums, _AVERAGE_POOLS, count_include_pad="count" in match.constants)


def _geometry(pooled: Placed) -> list[Any]:
    shape = pooled.node.inputs[0].shape
    return [(pooled.layout[axis], shape[axis], slide) for axis, slide in _windows(pooled).items()]
