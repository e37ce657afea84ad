"""Pooling kernels. One pair serves every rank, with the channels last."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core.checks import Spec
from jprim.define import Op
from jprim.kernels.cpu import batches, crossovers, library, limits
from jprim.lowering.target import Target
from jprim.ops import pooling
from jprim.ops._common import Gradients, Names
from jprim.ops._windows import PerAxis, Slide, output_shape

_RANK = 3


class _Pool:
    """One call. The kernels see its arrays as [images, depth, height, width, channels]."""

    def __init__(
        self,
        rank: int,
        x: Array | Spec,
        window: PerAxis,
        count_include_pad: bool = False,
        **options: Any,
    ) -> None:
        self.slides: Sequence[Slide] = pooling.pool_slides(rank, x, window, **options)
        self.count_include_pad = count_include_pad
        self.x, self.y = Spec(x.shape, x.dtype), Spec(output_shape(x, self.slides), x.dtype)
        self.channel = options["channel_axis"] % x.ndim

    def run(self, name: str, result: Spec, *operands: Array, taps: bool = False) -> tuple[Any, ...]:
        """The result, and then the `taps` if the kernel makes them, in the caller's layout."""
        last = (*np.delete(result.shape, self.channel).tolist(), result.shape[self.channel])
        outputs = [Spec(self._volumes(last), t) for t in (result.dtype, np.uint16)[: 1 + taps]]
        slides = [(1, 1, 0)] * (_RANK - len(self.slides))
        slides += [(slide.span, slide.stride, slide.before) for slide in self.slides]
        ys = library.call(name, outputs, *operands, slides=np.array(slides, np.int64).ravel())
        return tuple(jnp.moveaxis(y.reshape(last), -1, self.channel) for y in ys)

    def as_volumes(self, x: Array) -> Array:
        x = jnp.moveaxis(x, self.channel, -1)
        return x.reshape(self._volumes(x.shape))

    def averages(self, name: str, result: Spec, source: Array) -> Array:
        spatial = {slide.axis: slide.positions for slide in self.slides}
        ones = jnp.ones([spatial.get(axis, 1) for axis in range(result.ndim)], np.float32)
        shares = pooling.over_counts(ones, self.slides, self.count_include_pad)
        return self.run(name, result, self.as_volumes(source), shares.ravel())[0]

    def _volumes(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        rank = len(self.slides)
        return (math.prod(shape[: -rank - 1]), *[1] * (_RANK - rank), *shape[-rank - 1 :])


def _define_kernels(rank: int, max_pool: Op[..., Array], avg_pool: Op[..., Array]) -> None:
    def fits(x: Spec, window: PerAxis, needs: Names = frozenset(), **options: Any) -> str | None:
        if pooling.taps_of(_Pool(rank, x, window, **options).slides) > pooling.MAX_TAPS:
            return f"window is {window}, and the kernel takes at most {pooling.MAX_TAPS} elements"
        return limits.floats(x=x)

    def mean_wins(x: Spec, *_: Any, channel_axis: int, target: Target, **__: Any) -> str | None:
        channels = x.shape[channel_axis]
        return crossovers.reached(target, "avg_pool", elements=x.size, channels=channels)

    max_wins, batch = limits.large_enough("max_pool"), batches.images(rank)

    @max_pool.def_kernel(fits=fits, wins=max_wins, batch=batch, residuals=True)
    def maxima(x: Array, window: PerAxis, **options: Any) -> tuple[Any, ...]:
        pool = _Pool(rank, x, window, **options)
        return pool.run("max_pool", pool.y, pool.as_volumes(x), taps=True)

    @max_pool.grad.def_kernel(
        fits=limits.of_forward(fits), wins=limits.of_forward(max_wins), batch=batch, residuals=True
    )
    def maxima_grad(
        grad: Array, x: Array, window: PerAxis, needs: Names, residuals: Array, **options: Any
    ) -> Gradients:
        pool = _Pool(rank, x, window, **options)
        return {"x": pool.run("max_pool_grad", pool.x, *map(pool.as_volumes, (grad, residuals)))[0]}

    @avg_pool.def_kernel(fits=fits, wins=mean_wins, batch=batch)
    def means(x: Array, window: PerAxis, **options: Any) -> Array:
        pool = _Pool(rank, x, window, **options)
        return pool.averages("avg_pool", pool.y, x)

    @avg_pool.grad.def_kernel(
        fits=limits.of_forward(fits), wins=limits.of_forward(mean_wins), batch=batch
    )
    def means_grad(
        grad: Array, x: Spec, window: PerAxis, needs: Names, **options: Any
    ) -> Gradients:
        pool = _Pool(rank, x, window, **options)
        return {"x": pool.averages("avg_pool_grad", pool.x, grad)}


_define_kernels(1, pooling.max_pool1d, pooling.avg_pool1d)
_define_kernels(2, pooling.max_pool2d, pooling.avg_pool2d)
_define_kernels(3, pooling.max_pool3d, pooling.avg_pool3d)
