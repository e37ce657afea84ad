"""Convolutions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jprim import _compat
from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import Op, op
from jprim.ops import _windows as windows
from jprim.ops._common import Fold, Gradients, Names, Operand, along, other_axes
from jprim.ops._costs import costs, each_biased_result
from jprim.ops._products import check_out_sharding, check_precision
from jprim.ops._windows import Layout, Padding, PerAxis, Slide
from jprim.rules.sharding import explicit_sharding, gradient_sharding
from jprim.shapes import Shape, Size

P = ParamSpec("P")


class Plan(NamedTuple):
    """A convolution's geometry. `axes` is for an `x` whose batch axes are merged into one."""

    layout: Layout
    slides: list[Slide]
    groups: int
    axes: lax.ConvDimensionNumbers


def _convolution(rank: int) -> Callable[[Callable[P, Array]], Op[P, Array]]:
    """Makes a convolution over `rank` spatial axes."""

    def define(body: Callable[P, Array]) -> Op[P, Array]:
        member = op(body, widen=False)
        member.def_shape(functools.partial(_conv_shape, rank))
        member.def_fold(functools.partial(_conv_fold, rank))
        member.def_backward(functools.partial(_conv_backward, rank), saves=("x", "kernel"))
        return costs(1, 1, times=each_biased_result)(member)

    return define


def _conv_shape(
    rank: int,
    x: Spec,
    kernel: Spec,
    bias: Spec | None,
    *,
    precision: Any,
    out_sharding: Any,
    **options: Any,
) -> Spec:
    biases = checks.present(bias=bias)
    checks.numeric(x=x, kernel=kernel, **biases)
    plan = plan_of(rank, x, kernel, **options)
    outputs = kernel.shape[plan.axes.rhs_spec[0]]
    checks.shape((outputs,), f"kernel has {outputs} outputs", **biases)
    check_precision(precision, takes_algorithms=False)
    shape = windows.output_shape(x, plan.slides)
    shape[plan.layout.channel] = outputs
    check_out_sharding(out_sharding, tuple(shape))
    return Spec(shape, dtypes.promoted_dtype(x, kernel, *biases.values()))


def _conv_fold(
    rank: int, mapped: Names, x: Spec, *_: Any, channel_axis: int, out_sharding: Any, **__: Any
) -> Fold:
    if mapped != {"x"} or out_sharding is not None:
        return None
    return {"channel_axis": windows.layout_of(x, rank, channel_axis).channel_from_end}


# Autodiff would widen the cotangent of a half-precision product, and miss the matrix units.
def _conv_backward(
    rank: int,
    grad: Array,
    x: Array,
    kernel: Array,
    bias: Spec | None,
    *,
    needs: Names,
    precision: Any,
    out_sharding: Any,
    **options: Any,
) -> Gradients:
    plan = plan_of(rank, x, kernel, **options)
    gradients = {"bias": dtypes.widened(grad).sum(other_axes(grad, [plan.layout.channel]))}
    if 0 in (*x.shape, *grad.shape):
        return gradients | {"x": jnp.zeros_like(x), "kernel": jnp.zeros_like(kernel)}
    filled = plan._replace(slides=windows.exactly_filled(plan.slides))
    grad = _merge_batch(windows.refit_output(grad, plan.slides, filled.slides), plan.layout)
    x = windows.refit_input(x, plan.slides, filled.slides)
    if "x" in needs:
        spread = _input_gradient(filled, grad, x, kernel, precision)
        gradients["x"] = windows.refit_input(spread, filled.slides, plan.slides)
    if "kernel" in needs:
        gradients["kernel"] = _kernel_gradient(filled, grad, x, kernel, precision)
    return gradients


@_convolution(rank=1)
def conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
    out_sharding: Any = None,
) -> Array:
    """Slides `kernel` along `x`, of shape [..., length, in]. The options are as in `conv2d`.

    `kernel` is [length, in / groups, out], or [out, in / groups, length] with channels first.

    >>> x = jnp.array([[1.0], [2.0], [3.0]])
    >>> print(conv1d(x, jnp.ones((2, 1, 1)), padding=[(1, 0)])[:, 0])
    [1. 3. 5.]
    """
    plan = plan_of(1, x, kernel, stride, padding, dilation, groups, channel_axis)
    return _convolved(plan, x, kernel, bias, precision, out_sharding)


@_convolution(rank=2)
def conv2d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
    out_sharding: Any = None,
) -> Array:
    """Slides `kernel` over the images `x`, without flipping it, and adds `bias`.

    Half-precision operands go into the product as they are. It accumulates in float32, and is
    rounded once, after the bias.

    Args:
        x: [..., height, width, in], or [batch, in, height, width] with channels first.
        kernel: [height, width, in / groups, out], or [out, in / groups, height, width] with
            channels first.
        bias: [out].
        stride: The step between windows: an int, or one for each spatial axis.
        padding: The zeros around `x`: an int, or for each spatial axis an int or (before, after).
            "VALID" is none. "SAME" gives ceil(size / stride) outputs, with an odd zero at the end.
        dilation: The step between the elements of a window: an int, or one for each spatial axis.
        groups: How many equal groups the channels form. An output reads only its own group.
        channel_axis: -1, or 1 for channels first, as in Paddle and PyTorch. Counted from the end,
            channels first allows any number of batch axes too.
        precision: As in `jax.lax.conv_general_dilated`.
        out_sharding: As in `jax.lax.conv_general_dilated`.

    >>> print(conv2d(jnp.ones((2, 3, 1)), jnp.ones((3, 3, 1, 1)), padding="SAME")[..., 0])
    [[4. 6. 4.]
     [4. 6. 4.]]
    """
    plan = plan_of(2, x, kernel, stride, padding, dilation, groups, channel_axis)
    return _convolved(plan, x, kernel, bias, precision, out_sharding)


@_convolution(rank=3)
def conv3d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
    out_sharding: Any = None,
) -> Array:
    """Slides `kernel` through `x`, of shape [..., depth, height, width, in], as `conv2d` does.

    `kernel` is [depth, height, width, in / groups, out], or [out, in / groups, depth, height,
    width] with channels first.

    >>> conv3d(jnp.ones((4, 6, 8, 3)), jnp.ones((2, 2, 2, 3, 5)), stride=2).shape
    (2, 3, 4, 5)
    """
    plan = plan_of(3, x, kernel, stride, padding, dilation, groups, channel_axis)
    return _convolved(plan, x, kernel, bias, precision, out_sharding)


def _convolved(
    plan: Plan, x: Operand, kernel: Operand, bias: Operand, precision: Any, out_sharding: Any
) -> Array:
    dtype = jnp.result_type(x, kernel, *([] if bias is None else [bias]))
    filled = windows.exactly_filled(plan.slides)
    y = _correlate(
        _merge_batch(windows.refit_input(x, plan.slides, filled), plan.layout),
        kernel,
        plan.axes,
        padding=[(slide.before, slide.after) for slide in filled],
        window_strides=[slide.stride for slide in filled],
        rhs_dilation=[slide.dilation for slide in filled],
        feature_group_count=plan.groups,
        precision=precision,
        out_sharding=_merged_sharding(out_sharding, plan.layout),
    )
    y = _split_batch(y, x, plan.layout, out_sharding)
    y = windows.refit_output(y, filled, plan.slides)
    if bias is not None:
        y = dtypes.cast(y, dtypes.compute_dtype(dtype))
        y = y + along(bias, y, [plan.layout.channel])
    return dtypes.cast(y, dtype)


def _input_gradient(plan: Plan, grad: Array, x: Array, kernel: Array, precision: Any) -> Array:
    """The mirrored kernel, from outputs to inputs, slid over `grad` spread out by the stride."""
    outputs, inputs, *taps = plan.axes.rhs_spec
    if plan.groups > 1:
        kernel = _move_groups(kernel, plan.groups, outputs, inputs)
    merged = _correlate(
        grad,
        lax.rev(kernel, taps),
        plan.axes._replace(rhs_spec=(inputs, outputs, *taps)),
        padding=[(s.span - 1 - s.before, s.span - 1 - _past_the_end(s)) for s in plan.slides],
        window_strides=[1] * len(taps),
        lhs_dilation=[slide.stride for slide in plan.slides],
        rhs_dilation=[slide.dilation for slide in plan.slides],
        feature_group_count=plan.groups,
        precision=precision,
        out_sharding=_merged_sharding(explicit_sharding(x), plan.layout),
    )
    return _split_batch(merged, x, plan.layout, None)


def _kernel_gradient(plan: Plan, grad: Array, x: Array, kernel: Array, precision: Any) -> Array:
    """`grad` slid over `x`, with the batch as the channels that are summed."""
    data, weights, _ = ((second, first, *rest) for first, second, *rest in plan.axes)
    sharding = gradient_sharding(kernel, grad)
    x = _merge_batch(x, plan.layout)
    grouping: dict[str, Any] = {"batch_group_count": plan.groups}
    if plan.groups > 1 and _compat.BATCH_GROUPS_MAY_SUM_REPLICAS and _may_be_partly_replicated(x):
        # The same sums, at the price of gathering the batch.
        x = jax.sharding.reshard(x, PartitionSpec()) if explicit_sharding(x) else x
        x = _move_groups(x, plan.groups, plan.axes.lhs_spec[1], 0)
        grouping = {"feature_group_count": plan.groups}
    return _correlate(
        x,
        grad,
        lax.ConvDimensionNumbers(data, data, weights),
        padding=[(slide.before, _past_the_end(slide)) for slide in plan.slides],
        window_strides=[slide.dilation for slide in plan.slides],
        rhs_dilation=[slide.stride for slide in plan.slides],
        precision=precision,
        out_sharding=sharding,
        **grouping,
    )


def _may_be_partly_replicated(x: Array) -> bool:
    mesh = jax.typeof(x).sharding.mesh
    return sum(size > 1 for name, size in mesh.shape.items() if name not in mesh.manual_axes) > 1


def _past_the_end(slide: Slide) -> Size:
    """How far the last window ends after the data. Negative if it leaves some unread."""
    return slide.reach - slide.before - slide.size


def _move_groups(x: Array, groups: int, source: int, target: int) -> Array:
    """`x` with its groups moved from `source` to lie side by side along `target`."""
    shape = list(x.shape)
    shape[source] //= groups
    split = x.reshape(*shape[:source], groups, *shape[source:])
    shape[target] *= groups
    return jnp.moveaxis(split, source, target).reshape(shape)


def _correlate(
    data: Array,
    weights: Array,
    axes: lax.ConvDimensionNumbers,
    *,
    padding: Sequence[tuple[Size, Size]],
    lhs_dilation: Sequence[int] | None = None,
    **options: Any,
) -> Array:
    """lax's convolution of promoted operands, in at least float32."""
    dtype = jnp.result_type(data, weights)
    # XLA does not convolve bools.
    operand_dtype = np.dtype(np.int32) if dtype == jnp.bool_ else dtype
    data, weights = dtypes.cast(data, operand_dtype), dtypes.cast(weights, operand_dtype)
    if lhs_dilation and any(windows.is_symbolic(*pair) for pair in padding):
        # A kernel of symbolic size needs padding that lax's convolution does not take.
        config = [(0, 0, 0)] * data.ndim
        for axis, pair, step in zip(axes.lhs_spec[2:], padding, lhs_dilation, strict=True):
            config[axis] = (*pair, step - 1)
        data = lax.pad(data, np.zeros((), operand_dtype), config)
        padding, lhs_dilation = [(0, 0)] * len(padding), None
    product = lax.conv_general_dilated(
        data,
        weights,
        padding=padding,
        lhs_dilation=lhs_dilation,
        dimension_numbers=axes,
        preferred_element_type=jnp.float32 if dtypes.is_half(dtype) else None,
        **options,
    )
    return dtypes.cast(product, dtypes.compute_dtype(dtype))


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


# Checks


def plan_of(
    rank: int,
    x: Operand,
    kernel: Operand,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    channel_axis: int,
) -> Plan:
    """Checks the shapes and the options against each other."""
    layout, names = windows.layout_of(x, rank, channel_axis), windows.spatial_names(rank)
    if layout.channels_last:
        order = f"[{names}, in / groups, out]"
        data, weights = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
    else:
        order = f"[out, in / groups, {names}]"
        data = weights = tuple(range(rank + 2))
    checks.rank(rank + 2, order, kernel=kernel)
    checks.whole_number(1, groups=groups)

    described, groups = f"kernel has shape {kernel.shape}", int(groups)
    channels, (outputs, inputs, *taps) = x.shape[layout.channel], (kernel.shape[a] for a in weights)
    if inputs * groups != channels:
        raise ValueError(
            f"{described}, but must be {order}: x has {channels} channels along axis "
            f"{channel_axis}, and groups is {groups}."
        )
    if outputs % groups != 0:
        raise ValueError(f"groups is {groups}, but must divide the {outputs} outputs of kernel.")
    if 0 in taps:
        raise ValueError(f"{described}, but its [{names}] must be at least 1.")
    slides = windows.slides_of(
        x, layout, tuple(taps), described, stride=stride, padding=padding, dilation=dilation
    )
    return Plan(layout, slides, groups, lax.ConvDimensionNumbers(data, weights, data))
