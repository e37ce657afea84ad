"""The three products that a convolution, its transpose and their gradients are made of."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from jprim import _compat
from jprim.core import checks, dtypes
from jprim.ops import _windows as windows
from jprim.ops._common import Operand, along, other_axes
from jprim.ops._windows import Layout, Slide
from jprim.rules.sharding import explicit_sharding, gradient_sharding
from jprim.shapes import Shape, Size


class Plan(NamedTuple):
    """A convolution's geometry. `axes` is for an `x` whose batch axes are merged into one."""

    layout: Layout
    slides: list[Slide]
    groups: int
    axes: lax.ConvDimensionNumbers


class Correlation(NamedTuple):
    """The products of a convolution from `x` to `y`. Each takes two of those and the kernel.

    Attributes:
        widens: Whether a product of half types comes out as float32, or else rounded.
        zeroes_unread: Whether the kernel's gradient first clears what no window reads of `x`. A GPU
            multiplies that by 0, which lets a NaN through.
        convolve: What computes them, with the arguments of `lax.conv_general_dilated`.
    """

    plan: Plan
    precision: Any
    widens: bool = True
    zeroes_unread: bool = False
    convolve: Callable[..., Array] = lax.conv_general_dilated

    def forward(self, x: Array, kernel: Array, out_sharding: Any) -> Array:
        layout, slides, groups, axes = self.plan
        filled = windows.exactly_filled(slides)
        y = self._product(
            _merge_batch(windows.refit_input(x, slides, filled), layout),
            kernel,
            axes,
            padding=[(slide.before, slide.after) for slide in filled],
            window_strides=[slide.stride for slide in filled],
            rhs_dilation=[slide.dilation for slide in filled],
            feature_group_count=groups,
            out_sharding=_merged_sharding(out_sharding, layout),
        )
        return windows.refit_output(_split_batch(y, x, layout, out_sharding), filled, slides)

    def transposed(self, y: Array, kernel: Array, out_sharding: Any) -> Array:
        """The mirrored kernel, from outputs to inputs, slid over `y` spread out by the stride."""
        layout, slides, groups, axes = self.plan
        filled, (outputs, inputs, *taps) = windows.exactly_filled(slides), axes.rhs_spec
        if groups > 1:
            kernel = move_groups(kernel, groups, outputs, inputs)
        x = self._product(
            _merge_batch(windows.refit_output(y, slides, filled), layout),
            lax.rev(kernel, taps),
            axes._replace(rhs_spec=(inputs, outputs, *taps)),
            padding=[(s.span - 1 - s.before, s.span - 1 - past_the_end(s)) for s in filled],
            window_strides=[1] * len(taps),
            lhs_dilation=[slide.stride for slide in filled],
            rhs_dilation=[slide.dilation for slide in filled],
            feature_group_count=groups,
            out_sharding=_merged_sharding(out_sharding, layout),
        )
        return windows.refit_input(_split_batch(x, y, layout, out_sharding), filled, slides)

    def kernel_gradient(self, x: Array, y: Array, kernel: Array) -> Array:
        """`y` slid over `x`, with the batch as the channels that are summed."""
        layout, slides, groups, axes = self.plan
        for slide in slides if self.zeroes_unread else ():
            if not (is_read := read_elements(slide)).all():
                x = jnp.where(lax.expand_dims(is_read, other_axes(x, [slide.axis])), x, 0)
        filled = windows.exactly_filled(slides)
        x = _merge_batch(windows.refit_input(x, slides, filled), layout)
        y = _merge_batch(windows.refit_output(y, slides, filled), layout)
        data, weights, _ = ((second, first, *rest) for first, second, *rest in axes)
        sharding = gradient_sharding(kernel, y if explicit_sharding(y) else x)
        grouping: dict[str, Any] = {"batch_group_count": groups}
        if groups > 1 and _compat.BATCH_GROUPS_MAY_SUM_REPLICAS and _may_be_partly_replicated(x):
            # The same sums, at the price of gathering the batch.
            x = jax.sharding.reshard(x, PartitionSpec()) if explicit_sharding(x) else x
            x = move_groups(x, groups, axes.lhs_spec[1], 0)
            grouping = {"feature_group_count": groups}
        return self._product(
            x,
            y,
            lax.ConvDimensionNumbers(data, data, weights),
            padding=[(slide.before, past_the_end(slide)) for slide in filled],
            window_strides=[slide.dilation for slide in filled],
            rhs_dilation=[slide.stride for slide in filled],
            out_sharding=sharding,
            **grouping,
        )

    def _product(
        self,
        data: Array,
        weights: Array,
        axes: lax.ConvDimensionNumbers,
        *,
        padding: Sequence[tuple[Size, Size]],
        lhs_dilation: Sequence[int] | None = None,
        **options: Any,
    ) -> Array:
        """lax's convolution of promoted operands."""
        dtype = jnp.result_type(data, weights)
        # XLA does not convolve bools.
        operand_dtype = np.dtype(np.int32) if dtype == jnp.bool_ else dtype
        data, weights = dtypes.cast(data, operand_dtype), dtypes.cast(weights, operand_dtype)
        if lhs_dilation and any(windows.is_symbolic(*pair) for pair in padding):
            # A kernel of symbolic size needs padding that lax's convolution does not take.
            data = spread(data, axes, padding, lhs_dilation)
            padding, lhs_dilation = [(0, 0)] * len(padding), None
        is_widened = self.widens and dtypes.is_half(dtype)
        product = self.convolve(
            data,
            weights,
            padding=padding,
            lhs_dilation=lhs_dilation,
            dimension_numbers=axes,
            precision=self.precision,
            preferred_element_type=jnp.float32 if is_widened else None,
            **options,
        )
        return product if is_widened else dtypes.cast(product, dtype)


def spread(
    data: Array,
    axes: lax.ConvDimensionNumbers,
    padding: Sequence[tuple[Size, Size]],
    steps: Sequence[int],
) -> Array:
    """`data` with the zeros that a convolution's `padding` and `lhs_dilation` stand for."""
    config = [(0, 0, 0)] * data.ndim
    for axis, pair, step in zip(axes.lhs_spec[2:], padding, steps, strict=True):
        config[axis] = (*pair, step - 1)
    return lax.pad(data, np.zeros((), data.dtype), config)


def biased(product: Array, layout: Layout, x: Operand, kernel: Operand, bias: Operand) -> Array:
    """A product of `x` and `kernel` with its bias, in the type that the three promote to."""
    dtype = jnp.result_type(x, kernel, *([] if bias is None else [bias]))
    if bias is not None:
        if product.dtype != dtype:
            product = dtypes.cast(product, dtypes.compute_dtype(dtype))
        product = product + along(bias, product, [layout.channel])
    return dtypes.cast(product, dtype)


def bias_gradient(grad: Array, layout: Layout) -> Array:
    return dtypes.widened(grad).sum(other_axes(grad, [layout.channel]))


def axes_of(layout: Layout, kernel: Operand, channels: tuple[str, str]) -> lax.ConvDimensionNumbers:
    """Checks the kernel's rank. `channels` names its channel axes, in channels-last order."""
    rank = len(layout.spatial)
    checks.rank(rank + 2, kernel_order(layout, channels), kernel=kernel)
    if layout.channels_last:
        data, weights = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
    else:
        data = weights = tuple(range(rank + 2))
    if 0 in (kernel.shape[axis] for axis in weights[2:]):
        raise ValueError(
            f"kernel has shape {kernel.shape}, "
            f"but its [{windows.spatial_names(rank)}] must be at least 1."
        )
    return lax.ConvDimensionNumbers(data, weights, data)


def kernel_order(layout: Layout, channels: tuple[str, str]) -> str:
    taps = windows.spatial_names(len(layout.spatial))
    return f"[{', '.join((taps, *channels) if layout.channels_last else (*channels[::-1], taps))}]"


def _may_be_partly_replicated(x: Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return sum(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes) > 1


def read_elements(slide: Slide) -> np.ndarray[Any, Any]:
    """For each element along an axis, whether any window reads it."""
    starts = np.arange(slide.positions) * slide.stride - slide.before
    places = starts[:, None] + np.arange(0, slide.span, slide.dilation)
    return np.isin(np.arange(slide.size), places)


def past_the_end(slide: Slide) -> Size:
    """How far the last window ends after the data. Negative if it leaves some unread."""
    return slide.reach - slide.before - slide.size


def move_groups(x: Array, groups: int, source: int, target: int) -> Array:
    """`x` with its groups moved from `source` to lie side by side along `target`."""
    shape = list(x.shape)
    shape[source] //= groups
    split = x.reshape(*shape[:source], groups, *shape[source:])
    shape[target] *= groups
    return jnp.moveaxis(split, source, target).reshape(shape)


# lax takes exactly one batch axis.


def _merge_batch(x: Array, layout: Layout) -> Array:
    shape = (math.prod(x.shape[: layout.batch_rank]), *x.shape[layout.batch_rank :])
    return _reshaped(x, shape, _merged_sharding(explicit_sharding(x), layout))


def _split_batch(merged: Array, x: Array, layout: Layout, sharding: Any) -> Array:
    """`merged` with the batch axes of `x`, and by default its sharding."""
    shape = (*x.shape[: layout.batch_rank], *merged.shape[1:])
    return _reshaped(merged, shape, explicit_sharding(x) if sharding is None else sharding)


def _reshaped(x: Array, shape: Shape, sharding: Any) -> Array:
    return x if x.shape == shape else lax.reshape(x, shape, out_sharding=sharding)


def _merged_sharding(sharding: Any, layout: Layout) -> Any:
    if sharding is None or layout.batch_rank == 1:
        return sharding
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=_merged_sharding(sharding.spec, layout))
    entries = tuple(sharding)
    mesh_axes = tuple(jax.tree.leaves(entries[: layout.batch_rank]))
    return PartitionSpec(mesh_axes or None, *entries[layout.batch_rank :])
