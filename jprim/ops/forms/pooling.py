"""Max pools that save each window's winner, so that the gradient is one loop and no scatter."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.define import Op
from jprim.ops._common import Gradients, Names, other_axes
from jprim.ops._windows import PerAxis, Slide
from jprim.ops.pooling import max_pool1d, max_pool2d, max_pool3d, pool_slides, taps_of
from jprim.rules.sharding import explicit_sharding

# The program holds a slice for each tap.
_MOST_TAPS = 27


def _misfit(x: Spec, slides: Sequence[Slide]) -> str | None:
    if x.dtype not in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64):
        return f"x has dtype {x.dtype}"
    if x.size == 0 or any(slide.positions == 0 for slide in slides):
        return "an array is empty"
    return f"the window has over {_MOST_TAPS} taps" if taps_of(slides) > _MOST_TAPS else None


def _taps(slides: Sequence[Slide]) -> Iterator[list[tuple[Slide, int]]]:
    """For each place in a window, in row-major order, where it lies in x in the first window."""
    for places in itertools.product(*(range(slide.span) for slide in slides)):
        yield [(slide, place - slide.before) for slide, place in zip(slides, places, strict=True)]


def _margins(slide: Slide, start: int) -> tuple[int, int]:
    """How much of x lies before and after a tap's elements. A negative margin is padding."""
    return start, slide.size - start - (slide.positions - 1) * slide.stride - 1


def _elements(x: Array, tap: list[tuple[Slide, int]]) -> tuple[Array, Array]:
    """A tap's element of each window, and whether that is x's own and not padding."""
    padding, strides, is_real = [(0, 0, 0)] * x.ndim, [1] * x.ndim, jnp.ones((1,) * x.ndim, bool)
    for slide, start in tap:
        before, after = _margins(slide, start)
        padding[slide.axis], strides[slide.axis] = (-before, -after, 0), slide.stride
        if min(before, after) < 0:
            places = start + slide.stride * lax.iota(jnp.int32, slide.positions)
            is_inside = (places >= 0) & (places < slide.size)
            is_real &= lax.expand_dims(is_inside, other_axes(x, [slide.axis]))
    padded = lax.pad(x, np.array(-np.inf, x.dtype), padding)
    return lax.slice(padded, (0,) * x.ndim, padded.shape, strides), is_real


def _maxima_and_winners(slides: Sequence[Slide], x: Array) -> tuple[Array, Array]:
    taps = [_elements(x, tap) for tap in _taps(slides)]
    y = functools.reduce(lax.max, (elements for elements, _ in taps))
    winners = jnp.zeros(y.shape, jnp.uint16)
    for number, (elements, is_real) in reversed(list(enumerate(taps))):
        wins = is_real & ((elements == y) | jnp.isnan(elements))
        winners = jnp.where(wins, np.uint16(number), winners)
    return y, winners


def _to_winners(slides: Sequence[Slide], grad: Array, winners: Array) -> Array:
    def share(number: int, tap: list[tuple[Slide, int]]) -> Array:
        padding = [(0, 0, 0)] * grad.ndim
        for slide, start in tap:
            padding[slide.axis] = (*_margins(slide, start), slide.stride - 1)
        won = jnp.where(winners == number, grad, 0)
        return dtypes.widened(lax.pad(won, np.zeros((), won.dtype), padding))

    return functools.reduce(lax.add, itertools.starmap(share, enumerate(_taps(slides))))


def _sharded_like(x: Array, fn: Callable[..., Any], *arrays: Array) -> Any:
    """`fn(*arrays)`, whose slices need not divide evenly among the shards that x's type names."""
    if sharding := explicit_sharding(x):
        fn = jax.sharding.auto_axes(fn, axes=sharding.mesh.explicit_axes, out_sharding=sharding)
    return fn(*arrays)


def _define(pool: Op[..., Array], rank: int) -> None:
    def fits(x: Spec, window: PerAxis, **options: Any) -> str | None:
        return _misfit(x, pool_slides(rank, x, window, **options))

    def grad_fits(grad: Spec, x: Spec, window: PerAxis, needs: Names, **options: Any) -> str | None:
        return fits(x, window, **options)

    @pool.def_form(platform="gpu", fits=fits, residuals=True)
    def by_taps(x: Array, window: PerAxis, **options: Any) -> tuple[Array, Array]:
        slides = pool_slides(rank, x, window, **options)
        return _sharded_like(x, functools.partial(_maxima_and_winners, slides), x)

    @pool.grad.def_form(platform="gpu", fits=grad_fits, residuals=True)
    def by_winners(
        grad: Array, x: Array, window: PerAxis, needs: Names, residuals: Array, **options: Any
    ) -> Gradients:
        slides = pool_slides(rank, x, window, **options)
        return {"x": _sharded_like(x, functools.partial(_to_winners, slides), grad, residuals)}


_define(max_pool1d, 1)
_define(max_pool2d, 2)
_define(max_pool3d, 3)
