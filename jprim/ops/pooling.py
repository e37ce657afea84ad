"""Pooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jprim import _compat
from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import Op, op
from jprim.ops import _windows as windows
from jprim.ops._common import Fold, Gradients, Names, Operand, along, floated
from jprim.ops._costs import costs
from jprim.ops._windows import Padding, PerAxis, Slide
from jprim.rules.sharding import explicit_sharding
from jprim.shapes import Size

P = ParamSpec("P")

# The place of a maximum in its window is saved in 16 bits.
MAX_TAPS = 2**16


def _max_pool(rank: int) -> Callable[[Callable[P, Array]], Op[P, Array]]:
    """Makes a max pool over `rank` spatial axes."""

    def shape_rule(x: Spec, window: PerAxis, **options: Any) -> Spec:
        checks.real(x=x)
        return Spec(windows.output_shape(x, pool_slides(rank, x, window, **options)), x.dtype)

    def backward(grad: Array, x: Array, window: PerAxis, needs: Names, **options: Any) -> Gradients:
        slides = pool_slides(rank, x, window, **options)
        return {"x": jax.vjp(lambda x: _window_maxima(x, slides), x)[1](grad)[0]}

    def residuals(x: Array, window: PerAxis, **options: Any) -> Array | None:
        slides = pool_slides(rank, x, window, **options)
        return _winning_taps(x, slides) if taps_of(slides) <= MAX_TAPS else None

    def define(body: Callable[P, Array]) -> Op[P, Array]:
        pool = op(body, static="window", widen=False)
        pool.def_shape(shape_rule)
        pool.def_fold(functools.partial(_pool_fold, rank))
        pool.def_backward(backward)
        pool.def_residuals(residuals)
        return costs(1, 1, times=functools.partial(_each_tap, rank))(pool)

    return define


def _avg_pool(rank: int) -> Callable[[Callable[P, Array]], Op[P, Array]]:
    """Makes an average pool over `rank` spatial axes."""

    def shape_rule(x: Spec, window: PerAxis, *, count_include_pad: bool, **options: Any) -> Spec:
        checks.numeric(x=x)
        checks.flag(count_include_pad=count_include_pad)
        slides = pool_slides(rank, x, window, **options)
        return Spec(windows.output_shape(x, slides), dtypes.inexact_dtype(x.dtype))

    def backward(
        grad: Array, x: Spec, window: PerAxis, needs: Names, count_include_pad: bool, **options: Any
    ) -> Gradients:
        slides = pool_slides(rank, x, window, **options)
        # The mean is linear, so its derivative at zero serves for any x.
        zeros = lax.full_like(grad, 0, shape=x.shape, sharding=explicit_sharding(grad))
        _, pullback = jax.vjp(lambda x: _window_means(x, slides, count_include_pad), zeros)
        return {"x": pullback(grad)[0]}

    def define(body: Callable[P, Array]) -> Op[P, Array]:
        pool = op(body, static="window")
        pool.def_backward(backward, saves=())
        pool.def_shape(shape_rule)
        pool.def_fold(functools.partial(_pool_fold, rank))
        return costs(1, 1, times=functools.partial(_each_tap, rank))(pool)

    return define


def _pool_fold(rank: int, mapped: Names, x: Spec, *_: Any, channel_axis: int, **__: Any) -> Fold:
    return {"channel_axis": windows.layout_of(x, rank, channel_axis).channel_from_end}


def _each_tap(rank: int, result: Spec, x: Spec, window: PerAxis, **_: Any) -> Any:
    return result.size * math.prod(windows.per_axis(rank, "window", window))


@_max_pool(rank=1)
def max_pool1d(
    x: ArrayLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
) -> Array:
    """The maximum of each window of `x`, of shape [..., length, channels], as in `max_pool2d`.

    >>> print(max_pool1d(jnp.array([[1], [5], [3]]), 2, ceil_mode=True)[:, 0])
    [5 3]
    """
    slides = pool_slides(1, x, window, stride, padding, ceil_mode, channel_axis)
    return _window_maxima(x, slides)


@_max_pool(rank=2)
def max_pool2d(
    x: ArrayLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
) -> Array:
    """The maximum of each window of the images `x`. Of equal maxima, the first gets the gradient.

    Args:
        x: [..., height, width, channels], or [batch, channels, height, width] with channels first.
        window: The window's size: an int, or one for each spatial axis.
        stride: The step between windows, likewise. None is `window`.
        padding: As in `conv2d`, and less than `window`. It is never the maximum.
        ceil_mode: Whether a last window that reaches past the padding is kept, as long as it starts
            before the end of `x`. It makes no difference to "SAME".
        channel_axis: As in `conv2d`.

    >>> print(max_pool2d(jnp.arange(8).reshape(2, 4, 1), 2)[..., 0])
    [[5 7]]
    """
    slides = pool_slides(2, x, window, stride, padding, ceil_mode, channel_axis)
    return _window_maxima(x, slides)


@_max_pool(rank=3)
def max_pool3d(
    x: ArrayLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
) -> Array:
    """The maximum of each window of `x`, of shape [..., depth, height, width, channels].

    The options are as in `max_pool2d`.

    >>> print(max_pool3d(jnp.arange(8).reshape(2, 2, 2, 1), 2))
    [[[[7]]]]
    """
    slides = pool_slides(3, x, window, stride, padding, ceil_mode, channel_axis)
    return _window_maxima(x, slides)


@_avg_pool(rank=1)
def avg_pool1d(
    x: ArrayLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
    count_include_pad: bool = False,
) -> Array:
    """The mean of each window of `x`, of shape [..., length, channels], as in `avg_pool2d`.

    >>> print(avg_pool1d(jnp.array([[2], [4], [8]]), 2, padding=1)[:, 0])
    [2. 6.]
    """
    slides = pool_slides(1, x, window, stride, padding, ceil_mode, channel_axis)
    return _window_means(floated(x), slides, count_include_pad)


@_avg_pool(rank=2)
def avg_pool2d(
    x: ArrayLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
    count_include_pad: bool = False,
) -> Array:
    """The mean of each window of the images `x`.

    Args:
        x: [..., height, width, channels], or [batch, channels, height, width] with channels first.
            Integers give floats.
        window: The window's size: an int, or one for each spatial axis.
        stride: The step between windows, likewise. None is `window`.
        padding: As in `conv2d`, and less than `window`.
        ceil_mode: As in `max_pool2d`. What lies past the padding is never counted.
        channel_axis: As in `conv2d`.
        count_include_pad: Whether the padding counts as zeros, as it does by default in PyTorch.

    >>> print(avg_pool2d(jnp.arange(8).reshape(2, 4, 1), 2)[..., 0])
    [[2.5 4.5]]
    """
    slides = pool_slides(2, x, window, stride, padding, ceil_mode, channel_axis)
    return _window_means(floated(x), slides, count_include_pad)


@_avg_pool(rank=3)
def avg_pool3d(
    x: ArrayLike,
    window: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    channel_axis: int = -1,
    count_include_pad: bool = False,
) -> Array:
    """The mean of each window of `x`, of shape [..., depth, height, width, channels].

    The options are as in `avg_pool2d`.

    >>> print(avg_pool3d(jnp.arange(8).reshape(2, 2, 2, 1), 2))
    [[[[3.5]]]]
    """
    slides = pool_slides(3, x, window, stride, padding, ceil_mode, channel_axis)
    return _window_means(floated(x), slides, count_include_pad)


def pool_slides(
    rank: int,
    x: Operand,
    window: PerAxis,
    stride: PerAxis | None,
    padding: Padding,
    ceil_mode: bool,
    channel_axis: int,
) -> list[Slide]:
    """Checks the shape and the options against each other."""
    checks.flag(ceil_mode=ceil_mode)
    slides = windows.slides_of(
        x,
        windows.layout_of(x, rank, channel_axis),
        windows.per_axis(rank, "window", window),
        f"window is {window}",
        stride=window if stride is None else stride,
        padding=padding,
        ceil_mode=ceil_mode,
    )
    if padding != "SAME" and any(max(s.before, s.after) >= s.span for s in slides):
        raise ValueError(
            f"padding is {padding}, but must be less than window, {window}, "
            "so that no window lies wholly in it."
        )
    return slides


def taps_of(slides: Sequence[Slide]) -> int:
    return math.prod(slide.span for slide in slides)


def _window_maxima(x: Operand, slides: Sequence[Slide]) -> Array:
    @jax.custom_jvp
    def maxima(x: Array) -> Array:
        y = _reduce_windows(x, slides, lax.max, _lowest(x.dtype))
        if not (_compat.MAXIMUM_MAY_SKIP_NAN and dtypes.is_inexact(x.dtype)):
            return y
        has_nan = _reduce_windows(jnp.isnan(x), slides, lax.max, False)
        return jnp.where(has_nan, np.array(np.nan, x.dtype), y)

    # In float32, since one element can win many windows, whose gradients are then summed.
    maxima.defjvps(
        lambda tangent, _, x: dtypes.cast(_at_maxima(dtypes.widened(tangent), x, slides), x.dtype)
    )
    return maxima(x)


def _at_maxima(values: Array, x: Array, slides: Sequence[Slide]) -> Array:
    """For each window, the one of `values` that lies where `x` has its first maximum."""
    x = dtypes.cast(lax.stop_gradient(x), values.dtype)
    # One step toward 0 keeps the order, and leaves -inf to the padding and inf to NaN.
    ranks = jnp.where(jnp.isnan(x), jnp.inf, lax.nextafter(x, jnp.zeros_like(x)))
    return jax.jvp(lambda r: _reduce_windows(r, slides, lax.max, -np.inf), [ranks], [values])[1]


def _winning_taps(x: Array, slides: Sequence[Slide]) -> Array:
    """Where in its window each maximum is, counted in row-major order."""
    # A coordinate's remainder by the span tells it apart within any window.
    codes = jnp.zeros_like(x, dtypes.compute_dtype(x.dtype))
    for slide in slides:
        codes = codes * slide.span + along(jnp.arange(slide.size) % slide.span, codes, [slide.axis])
    found = _at_maxima(codes, x, slides).astype(jnp.int32)
    taps, unit = jnp.zeros_like(found), 1
    for slide in reversed(slides):
        starts = along(
            jnp.arange(slide.positions) * slide.stride - slide.before, found, [slide.axis]
        )
        taps += (found // unit - starts) % slide.span * unit
        unit *= slide.span
    return taps.astype(jnp.uint16)


def _lowest(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.floating):
        has_infinity = np.isinf(np.array(-np.inf).astype(dtype))
        return -np.inf if has_infinity else jnp.finfo(dtype).min
    return False if dtype == jnp.bool_ else jnp.iinfo(dtype).min


def _window_means(x: Array, slides: Sequence[Slide], count_include_pad: bool) -> Array:
    return over_counts(_reduce_windows(x, slides, lax.add, 0), slides, count_include_pad)


def over_counts(sums: Array, slides: Sequence[Slide], count_include_pad: bool) -> Array:
    """Each window's sum over the number of elements that it averages."""
    return _divided(sums, {slide.axis: _counted(slide, count_include_pad) for slide in slides})


def _counted(slide: Slide, count_include_pad: bool) -> Any:
    """How many elements each window averages along one axis, or one number for all."""
    if slide.overhang == 0 and (count_include_pad or slide.before == slide.after == 0):
        return slide.span
    first, end = slide.before, slide.before + slide.size
    if count_include_pad:
        first, end = 0, end + slide.after
    starts = jnp.arange(slide.positions) * slide.stride
    return jnp.minimum(starts + slide.span, end) - jnp.maximum(starts, first)


def _divided(sums: Array, lengths: dict[int, Any]) -> Array:
    """`sums` over the sizes of their windows, whose `lengths` along each axis are given."""

    def factor(axis: int, length: Any) -> Array:
        length = jnp.asarray(length)
        return along(length, sums, [axis] * length.ndim)

    return sums / math.prod(factor(axis, length) for axis, length in lengths.items())


def _reduce_windows(
    x: Array, slides: Sequence[Slide], combine: Callable[[Any, Any], Array], identity: Any
) -> Array:
    filled = windows.exactly_filled(slides)
    spans, strides, padding = [1] * x.ndim, [1] * x.ndim, [(0, 0)] * x.ndim
    for slide in filled:
        spans[slide.axis], strides[slide.axis] = slide.span, slide.stride
        padding[slide.axis] = (slide.before, slide.after + slide.overhang)
    x = windows.refit_input(x, slides, filled, identity)
    y = lax.reduce_window(x, np.array(identity, x.dtype), combine, spans, strides, padding)
    return windows.refit_output(y, filled, slides)


@costs(1, 1)
@op(static="output_size")
def adaptive_avg_pool2d(
    x: ArrayLike, output_size: int | Sequence[int | None], *, channel_axis: int = -1
) -> Array:
    """Averages the images `x` down, or repeats them up, to a given height and width.

    Along an axis of `size` elements, output `i` of `n` is the mean of those from
    `floor(i * size / n)` up to `ceil((i + 1) * size / n)`.

    Args:
        x: [..., height, width, channels], or [batch, channels, height, width] with channels first.
            Integers give floats.
        output_size: An int, or one for each spatial axis. None leaves an axis as it is.
        channel_axis: As in `conv2d`.

    >>> print(adaptive_avg_pool2d(jnp.arange(6).reshape(2, 3, 1), (1, 2))[..., 0])
    [[2. 3.]]
    """
    x = floated(x)
    counts, lengths = _bin_counts(x, output_size, channel_axis), {}
    # Last axis first, so that a split moves none that is still to come.
    for axis in reversed(counts):
        x, lengths[axis] = _binned(x, axis, counts[axis])
    return _divided(x.sum([axis + 1 + splits for splits, axis in enumerate(counts)]), lengths)


@adaptive_avg_pool2d.def_shape
def _adaptive_avg_pool2d_shape(x: Spec, output_size: Any, *, channel_axis: int) -> Spec:
    checks.numeric(x=x)
    counts = _bin_counts(x, output_size, channel_axis)
    shape = [counts.get(axis, size) for axis, size in enumerate(x.shape)]
    return Spec(shape, dtypes.inexact_dtype(x.dtype))


adaptive_avg_pool2d.def_fold(functools.partial(_pool_fold, 2))


def _bin_counts(x: Array | Spec, output_size: Any, channel_axis: int) -> dict[int, int]:
    """The new size of each axis that is pooled."""
    spatial = windows.layout_of(x, 2, channel_axis).spatial
    counts = windows.per_axis(2, "output_size", output_size, or_none=True)
    return {axis: n for axis, n in zip(spatial, counts, strict=True) if n is not None}


def _binned(x: Array, axis: int, count: int) -> tuple[Array, Any]:
    """`x` with `axis` split into `count` bins by their elements, and the lengths of the bins.

    Short bins are filled with zeros. A product with a matrix of weights would spread one NaN or
    infinity to every bin, and differences of a running sum would cancel.
    """
    size: Size = x.shape[axis]
    if size % count == 0:
        return x.reshape(*x.shape[:axis], count, size // count, *x.shape[axis + 1 :]), size // count

    # NumPy has 64 bits for the product of two sizes, whatever JAX is set to.
    xp: Any = jnp if windows.is_symbolic(size) else np
    edges = xp.arange(count + 1) * size
    starts, ends = edges[:-1] // count, -(-edges[1:] // count)
    longest = size // count + 2 if windows.is_symbolic(size) else (ends - starts).max()
    indices = starts[:, None] + xp.arange(longest)[None]
    indices = xp.where(indices < ends[:, None], indices, size)
    if sharding := explicit_sharding(x):
        spec = tuple(sharding.spec)
        sharding = sharding.update(spec=PartitionSpec(*spec[:axis], None, None, *spec[axis + 1 :]))
    selected = x.at[(slice(None),) * axis + (indices,)]
    return selected.get(mode="fill", fill_value=0, out_sharding=sharding), ends - starts
