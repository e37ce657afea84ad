"""Convolutions."""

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
from jprim.ops._common import Fold, Gradients, Names, Operand
from jprim.ops._correlation import Correlation, Plan
from jprim.ops._costs import costs, each_biased_result
from jprim.ops._products import check_out_sharding, check_precision
from jprim.ops._windows import Padding, PerAxis
from jprim.rules.sharding import explicit_sharding

P = ParamSpec("P")

_KERNEL_CHANNELS = ("in / groups", "out")


def _convolution(rank: int) -> Callable[[Callable[P, Array]], Op[P, Array]]:
    """Makes a convolution over `rank` spatial axes."""

    def define(body: Callable[P, Array]) -> Op[P, Array]:
        member = op(body, widen=False)
        member.def_shape(functools.partial(_conv_shape, rank))
        member.def_fold(functools.partial(fold, rank))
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


def fold(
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
    correlation = Correlation(plan_of(rank, x, kernel, **options), precision)
    return gradients(correlation, grad, x, kernel, needs)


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
    return convolved(Correlation(plan, precision), x, kernel, bias, out_sharding)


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
    rounded once, after the bias. On a GPU, cuDNN may round it before the bias too.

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
    return convolved(Correlation(plan, precision), x, kernel, bias, out_sharding)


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
    return convolved(Correlation(plan, precision), x, kernel, bias, out_sharding)


BY_RANK = {1: conv1d, 2: conv2d, 3: conv3d}


def convolved(
    correlation: Correlation, x: Operand, kernel: Operand, bias: Operand, out_sharding: Any
) -> Array:
    y = correlation.forward(x, kernel, out_sharding)
    return correlations.biased(y, correlation.plan.layout, x, kernel, bias)


def gradients(
    correlation: Correlation, grad: Array, x: Array, kernel: Array, needs: Names
) -> Gradients:
    found = {"bias": correlations.bias_gradient(grad, correlation.plan.layout)}
    if 0 in (*x.shape, *grad.shape):
        return found | {"x": jnp.zeros_like(x), "kernel": jnp.zeros_like(kernel)}
    if "x" in needs:
        found["x"] = correlation.transposed(grad, kernel, explicit_sharding(x))
    if "kernel" in needs:
        found["kernel"] = correlation.kernel_gradient(x, grad, kernel)
    return found


def plan_of(
    rank: int,
    x: Operand,
    kernel: Operand,
    stride: PerAxis,
    padding: Padding,
    dilation: PerAxis,
    groups: int,
    channel_axis: int,
    **_: Any,
) -> Plan:
    """Checks the shapes and the options against each other. It takes all of the op's options."""
    layout = windows.layout_of(x, rank, channel_axis)
    axes = correlations.axes_of(layout, kernel, _KERNEL_CHANNELS)
    checks.whole_number(1, groups=groups)

    described, groups = f"kernel has shape {kernel.shape}", int(groups)
    outputs, inputs, *taps = (kernel.shape[axis] for axis in axes.rhs_spec)
    if inputs * groups != (channels := x.shape[layout.channel]):
        raise ValueError(
            f"{described}, but must be {correlations.kernel_order(layout, _KERNEL_CHANNELS)}: "
            f"x has {channels} channels along axis {channel_axis}, and groups is {groups}."
        )
    if outputs % groups != 0:
        raise ValueError(f"groups is {groups}, but must divide the {outputs} outputs of kernel.")
    slides = windows.slides_of(
        x, layout, tuple(taps), described, stride=stride, padding=padding, dilation=dilation
    )
    return Plan(layout, slides, groups, axes)
