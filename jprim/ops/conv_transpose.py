"""Transposed convolutions. Their plan is that of the convolution from their result to `x`."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import Op, op
from jprim.ops import _correlation as correlations
from jprim.ops import _windows as windows
from jprim.ops._common import Gradients, Names, Operand
from jprim.ops._correlation import Correlation, Plan
from jprim.ops._costs import costs, each_biased_result
from jprim.ops._products import check_out_sharding, check_precision
from jprim.ops._windows import Padding, PerAxis
from jprim.ops.convolution import fold
from jprim.rules.sharding import gradient_sharding
from jprim.shapes import Shape

P = ParamSpec("P")

_KERNEL_CHANNELS = ("out / groups", "in")


def _transposed_convolution(rank: int) -> Callable[[Callable[P, Array]], Op[P, Array]]:
    """Makes a transposed convolution over `rank` spatial axes."""

    def define(body: Callable[P, Array]) -> Op[P, Array]:
        member = op(body, widen=False)
        member.def_shape(functools.partial(_shape, rank))
        member.def_fold(functools.partial(fold, rank))
        member.def_backward(functools.partial(_backward, rank), saves=("x", "kernel"))
        return costs(1, 1, times=each_biased_result)(member)

    return define


def _shape(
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
    shape = result_shape(plan, x, kernel)
    outputs = shape[plan.layout.channel]
    checks.shape((outputs,), f"kernel and groups give {outputs} outputs", **biases)
    check_precision(precision, takes_algorithms=False)
    check_out_sharding(out_sharding, shape)
    return Spec(shape, dtypes.promoted_dtype(x, kernel, *biases.values()))


# Autodiff would slide the cotangent over `x` with zeros put between its elements.
def _backward(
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
    correlation = Correlation(plan_of(rank, x, kernel, **options), precision)
    return gradients(correlation, grad, x, kernel, needs)


@_transposed_convolution(rank=1)
def conv_transpose1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
    out_sharding: Any = None,
) -> Array:
    """The transpose of `conv1d`, on `x` of shape [..., length, in]. See `conv_transpose2d`.

    `kernel` is [length, out / groups, in], or [in, out / groups, length] with channels first.

    >>> x = jnp.array([[1.0], [10.0]])
    >>> print(conv_transpose1d(x, jnp.arange(1.0, 4.0).reshape(3, 1, 1), stride=2)[:, 0])
    [ 1.  2. 13. 20. 30.]
    """
    plan = plan_of(1, x, kernel, stride, padding, output_padding, dilation, groups, channel_axis)
    return convolved(Correlation(plan, precision), x, kernel, bias, out_sharding)


@_transposed_convolution(rank=2)
def conv_transpose2d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
    out_sharding: Any = None,
) -> Array:
    """The transpose of the `conv2d` with the same kernel and options, plus `bias`.

    Each pixel of `x` adds its multiple of `kernel` to the result, `stride` on from the last.
    An axis of the result has (size - 1) * stride + (taps - 1) * dilation + 1 + output_padding
    elements, less the padding. Half types are rounded as in `conv2d`.

    Args:
        x: [..., height, width, in], or [batch, in, height, width] with channels first.
        kernel: [height, width, out / groups, in], or [in, out / groups, height, width] with
            channels first, as in Paddle and PyTorch.
        bias: [out].
        stride: An int, or one for each spatial axis.
        padding: What is cropped from the result: an int, or for each spatial axis an int or
            (before, after). "VALID" is none. "SAME" gives size * stride outputs.
        output_padding: How much longer the result is at the end of each spatial axis, which chooses
            among the sizes that `conv2d` takes to that of `x`. It is less than stride or dilation.
        dilation: As in `conv2d`.
        groups: As in `conv2d`.
        channel_axis: As in `conv2d`.
        precision: As in `jax.lax.conv_general_dilated`.
        out_sharding: As in `jax.lax.conv_general_dilated`.

    >>> x, kernel = jnp.ones((8, 8, 16)), jnp.ones((3, 3, 4, 16))
    >>> conv_transpose2d(x, kernel, stride=2, padding=1, output_padding=1).shape
    (16, 16, 4)
    """
    plan = plan_of(2, x, kernel, stride, padding, output_padding, dilation, groups, channel_axis)
    return convolved(Correlation(plan, precision), x, kernel, bias, out_sharding)


@_transposed_convolution(rank=3)
def conv_transpose3d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channel_axis: int = -1,
    precision: lax.PrecisionLike = None,
    out_sharding: Any = None,
) -> Array:
    """The transpose of `conv3d`, on [..., depth, height, width, in]. See `conv_transpose2d`.

    `kernel` is [depth, height, width, out / groups, in], or [in, out / groups, depth, height,
    width] with channels first.

    >>> conv_transpose3d(jnp.ones((2, 3, 4, 5)), jnp.ones((2, 2, 2, 3, 5)), stride=2).shape
    (4, 6, 8, 3)
    """
    plan = plan_of(3, x, kernel, stride, padding, output_padding, dilation, groups, channel_axis)
    return convolved(Correlation(plan, precision), x, kernel, bias, out_sharding)


BY_RANK = {1: conv_transpose1d, 2: conv_transpose2d, 3: conv_transpose3d}


def convolved(
    correlation: Correlation, x: Operand, kernel: Operand, bias: Operand, out_sharding: Any
) -> Array:
    plan = correlation.plan
    if any(slide.positions == 0 for slide in plan.slides):
        # lax would give an empty axis the size of its padding.
        y = jnp.zeros_like(x, shape=result_shape(plan, x, kernel))
    else:
        y = correlation.transposed(x, kernel, out_sharding)
    return correlations.biased(y, plan.layout, x, kernel, bias)


def gradients(
    correlation: Correlation, grad: Array, x: Array, kernel: Array, needs: Names
) -> Gradients:
    found = {"bias": correlations.bias_gradient(grad, correlation.plan.layout)}
    if 0 in (*x.shape, *grad.shape):
        return found | {"x": jnp.zeros_like(x), "kernel": jnp.zeros_like(kernel)}
    if "x" in needs:
        found["x"] = correlation.forward(grad, kernel, gradient_sharding(x, grad))
    if "kernel" in needs:
        found["kernel"] = correlation.kernel_gradient(grad, x, kernel)
    return found


def result_shape(plan: Plan, x: Array | Spec, kernel: Array | Spec) -> Shape:
    shape = windows.input_shape(x, plan.slides)
    shape[plan.layout.channel] = kernel.shape[plan.axes.rhs_spec[1]] * plan.groups
    return tuple(shape)


def plan_of(
    rank: int,
    x: Operand,
    kernel: Operand,
    stride: PerAxis,
    padding: Padding,
    output_padding: PerAxis,
    dilation: PerAxis,
    groups: int,
    channel_axis: int,
    **_: Any,
) -> Plan:
    """Checks the shapes and the options against each other. It takes all of the op's options."""
    layout = windows.layout_of(x, rank, channel_axis)
    axes = correlations.axes_of(layout, kernel, _KERNEL_CHANNELS)
    checks.whole_number(1, groups=groups)

    if kernel.shape[axes.rhs_spec[0]] != (channels := x.shape[layout.channel]):
        order = correlations.kernel_order(layout, _KERNEL_CHANNELS)
        raise ValueError(
            f"kernel has shape {kernel.shape}, but must be {order}: "
            f"x has {channels} channels along axis {channel_axis}."
        )
    if channels % groups != 0:
        raise ValueError(f"groups is {groups}, but must divide the {channels} channels of x.")
    slides = windows.slides_onto(
        x,
        layout,
        tuple(kernel.shape[axis] for axis in axes.rhs_spec[2:]),
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        dilation=dilation,
    )
    return Plan(layout, slides, int(groups), axes)
