"""Pooling kernels. One pair serves every rank, with the channels last."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core.checks import Spec
from jprim.define import Op
from jprim.kernels.cpu import batches, library, limits
from jprim.ops import pooling
from jprim.ops._common import Gradients, Names
from jprim.ops._windows import PerAxis, Slide, output_shape

_RANK = 3
# The place of a maximum in its window is kept in 16 bits.
_MAX_TAPS = 2**16
_MIN_MEAN_CHANNELS = 8
_MIN_MEAN_ELEMENTS = 1024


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
        self.taps = math.prod(slide.span for slide in self.slides)

    def run(self, name: str, result: Spec, *operands: Array, taps: bool = False) -> tuple[Any, ...]:
        """The result in the caller's layout, and then the `taps` if the kernel makes them."""
        last = (*np.delete(result.shape, self.channel).tolist(), result.shape[self.channel])
        outputs = [Spec(self._volumes(last), t) for t in (result.dtype, np.uint16)[: 1 + taps]]
        slides = [(1, 1, 0)] * (_RANK - len(self.slides))
        slides += [(slide.span, slide.stride, slide.before) for slide in self.slides]
        y, *rest = library.call(name, outputs, *operands, slides=np.array(slides, np.int64).ravel())
        return jnp.moveaxis(y.reshape(last), -1, self.channel), *rest

    def as_volumes(self, x: Array) -> Array:
        x = jnp.moveaxis(x, self.channel, -1)
        return x.reshape(self._volumes(x.shape))

    def maxima(self, x: Array) -> tuple[Any, ...]:
        return self.run("max_pool", self.y, self.as_volumes(x), taps=True)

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
        if _Pool(rank, x, window, **options).taps > _MAX_TAPS:
            return f"window is {window}, and the kernel takes at most {_MAX_TAPS} elements"
        return limits.floats(x=x)

    def mean_wins(x: Spec, *_: Any, channel_axis: int, **__: Any) -> str | None:
        if x.shape[channel_axis] < _MIN_MEAN_CHANNELS:
            return f"below {_MIN_MEAN_CHANNELS} channels, XLA's sums are as fast"
        return limits.at_least(_MIN_MEAN_ELEMENTS, x)

    @max_pool.def_kernel(fits=fits, batch=batches.images(rank))
    def maxima(x: Array, window: PerAxis, **options: Any) -> Array:
        return _Pool(rank, x, window, **options).maxima(x)[0]

    @max_pool.grad.def_kernel(fits=limits.of_forward(fits), batch=batches.images(rank))
    def maxima_grad(
        grad: Array, x: Array, window: PerAxis, needs: Names, **options: Any
    ) -> Gradients:
        pool = _Pool(rank, x, window, **options)
        # XLA merges this call with the forward one, where that is in the same computation.
        _, taps = pool.maxima(x)
        return {"x": pool.run("max_pool_grad", pool.x, pool.as_volumes(grad), taps)[0]}

    @avg_pool.def_kernel(fits=fits, wins=mean_wins, batch=batches.images(rank))
    def means(x: Array, window: PerAxis, **options: Any) -> Array:
        pool = _Pool(rank, x, window, **options)
        return pool.averages("avg_pool", pool.y, x)

    @avg_pool.grad.def_kernel(
        fits=limits.of_forward(fits), wins=limits.of_forward(mean_wins), batch=batches.images(rank)
    )
    def means_grad(
        grad: Array, x: Spec, window: PerAxis, needs: Names, **options: Any
    ) -> Gradients:
        pool = _Pool(rank, x, window, **options)
        return {"x": pool.averages("avg_pool_grad", pool.x, grad)}


_define_kernels(1, pooling.max_pool1d, pooling.avg_pool1d)
_define_kernels(2, pooling.max_pool2d, pooling.avg_pool2d)
_define_kernels(3, pooling.max_pool3d, pooling.avg_pool3d)
