"""Kernels for a layer with its epilogue, and for a batch norm's gradient with its activation's."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import Array

from jprim.core import dtypes
from jprim.core.call import Call, Kernel
from jprim.core.checks import Spec
from jprim.kernels.cpu import batch_norm, convolution, layers, library, products
from jprim.kernels.cpu.layers import Epilogue, Weights
from jprim.lowering.choice import kernel_function
from jprim.lowering.target import Target
from jprim.ops._correlation import Plan
from jprim.ops._windows import output_shape
from jprim.ops.convolution import plan_of
from jprim.ops.fused import (
    Activation,
    Affine,
    ConvLayer,
    ConvOptions,
    Layout,
    Matrix,
    fused_batch_norm_grad,
    fused_bottleneck,
    fused_conv,
    fused_linear,
)

# With fewer outputs, most of a panel would be padding.
_NARROW = 8
# With fewer inputs or outputs, the start and end of a tile of unpacked weights outweigh its sums.
_WIDE = 64
# From so many weights, or so many multiply-adds, packed weights beat XLA.
_MANY_WEIGHTS, _MUCH_WORK = 3 * 2**15, 2**18
# The floats of the expanded lines that one window of a bottleneck sees.
_MOST_IN_A_BAND = 2**17


def _fits(*_: Any, precision: Any, **__: Any) -> str | None:
    return products.product_fits(precision)


def _linear_wins(
    x: Spec, weights: Spec, *_: Any, layout: Layout, outputs: int, target: Target, **options: Any
) -> str | None:
    rows, kernel = math.prod(x.shape[:-1]), Spec((x.shape[-1], outputs), weights.dtype)
    factor = kernel if options["compute"] == "bfloat16" else x
    if rows > products.FEW_ROWS and (reason := products.has_own_instructions(factor, kernel)):
        return reason
    is_narrow = layout == "panels" and weights.dtype.itemsize < np.dtype(options["dtype"]).itemsize
    if is_narrow or layout == "words" or options["compute"]:
        # Anything else would widen all of the weights on every call.
        return None
    if layout == "panels":
        if outputs < _NARROW:
            return f"it has under {_NARROW} outputs"
        # Large weights are packed for any rows, so that one copy of them serves all shapes.
        is_large = kernel.size >= _MANY_WEIGHTS or rows * kernel.size >= _MUCH_WORK
        return None if is_large else "XLA is as fast at so small a product"
    if rows <= products.FEW_ROWS:
        return products.few_rows_win(x, kernel, transposed=layout == "columns", target=target)
    # A product that is only as fast as XLA's still saves a pass over its result.
    is_wide = min(kernel.shape) >= _WIDE
    return None if is_wide else products.linear_wins(x, kernel, target=target)


def _batch(rank: int, x: Spec, residual: Spec | None) -> set[str] | None:
    return {"x", *["residual"] * (residual is not None)} if x.ndim > rank else None


@fused_linear.def_kernel(
    fits=_fits,
    wins=_linear_wins,
    batch=lambda x, _, __, residual, *___, **____: _batch(1, x, residual),
)
def _linear(
    x: Array,
    weights: Array,
    affine: Affine,
    residual: Array | None,
    group_scales: Array | None,
    *,
    layout: Layout,
    outputs: int,
    activation: Activation,
    precision: Any,
    dtype: Any,
    compute: str | None,
) -> Array:
    epilogue = Epilogue(*affine, residual, activation)
    stored = Weights(weights, outputs, layout, group_scales)
    return dtypes.cast(layers.dense(x, stored, epilogue, compute), dtype)


def _kernel_of(weights: Any, packed_from: Matrix | None) -> Any:
    return weights if packed_from is None else Spec(packed_from.shape, packed_from.dtype)


def _plan(x: Any, kernel: Any, options: Any) -> Plan:
    return plan_of(kernel.ndim - 2, x, kernel, **dict(options))


def _shaped(x: Any, kernel: Any, options: Any) -> convolution.Convolution:
    """The convolution, with only the shape of its kernel."""
    plan = _plan(x, kernel, options)
    taps = jax.eval_shape(functools.partial(convolution.as_taps, plan=plan), kernel)
    return convolution.Convolution(taps, plan, dict(options)["precision"])


def _conv_fits(
    x: Spec, weights: Spec, *_: Any, packed_from: Matrix | None, options: Any, **__: Any
) -> str | None:
    conv = _shaped(x, _kernel_of(weights, packed_from), options)
    if conv.plan.groups > 1 and not conv.is_depthwise:
        return "it is grouped, and the kernel takes dense and depthwise convolutions"
    return _fits(precision=conv.precision)


def _conv_wins(
    x: Spec, weights: Spec, *_: Any, packed_from: Any, options: Any, target: Target, **__: Any
) -> str | None:
    kernel = _kernel_of(weights, packed_from)
    plan = _plan(x, kernel, options)
    if packed_from and packed_from.outputs < _NARROW:
        return f"it has under {_NARROW} outputs"
    return convolution.forward_wins(x, kernel, plan, target)


def _conv_batch(
    x: Spec, weights: Spec, _: Any, residual: Spec | None, *, packed_from: Any, **__: Any
) -> set[str] | None:
    return _batch(_kernel_of(weights, packed_from).ndim - 1, x, residual)


@fused_conv.def_kernel(fits=_conv_fits, wins=_conv_wins, batch=_conv_batch)
def _conv(
    x: Array,
    weights: Array,
    affine: Affine,
    residual: Array | None,
    *,
    packed_from: Matrix | None,
    options: Any,
    activation: Activation,
    dtype: Any,
) -> Array:
    conv, panels = _shaped(x, _kernel_of(weights, packed_from), options), None
    if packed_from:
        panels = Weights(weights, packed_from.outputs, "panels")
    else:
        conv = convolution.Convolution.of(weights, conv.plan, conv.precision)
    residual = None if residual is None else convolution.as_images(residual, conv.plan)
    epilogue = Epilogue(*affine, residual, activation)
    y = conv.fused(convolution.as_images(x, conv.plan), epilogue, panels)
    shape = output_shape(x, conv.plan.slides)
    return dtypes.cast(convolution.from_images(y, shape, conv.plan), dtype)


def _convolutions(
    x: Any, layers: list[ConvLayer], options: tuple[ConvOptions, ...]
) -> list[convolution.Convolution]:
    found = []
    for layer, each in zip(layers, options, strict=True):
        kernel = _kernel_of(layer.weights, each.packed_from)
        found.append(conv := _shaped(x, kernel, each.options))
        shape = list(output_shape(x, conv.plan.slides))
        shape[conv.plan.layout.channel] = conv.kernel.shape[-1]
        x = Spec(tuple(shape), each.dtype)
    return found


def _bottleneck_fits(
    x: Spec, stages: list[ConvLayer], residual: Spec | None, *, options: tuple[ConvOptions, ...]
) -> str | None:
    first, middle, *last = convs = _convolutions(x, stages, options)
    types = [*(each.dtype for each in options), *(stage.weights.dtype for stage in stages)]
    if any(dtype != np.float32 for dtype in types) or len({y.plan.layout for y in convs}) > 1:
        return "its layers differ in layout, or are not float32"
    if not all(y.is_pointwise for y in (first, *last)) or not all(
        y.packed_from for y in options[::2]
    ):
        return "the first and the last layer must be 1x1, with packed weights"
    across = middle.plan.slides[-1]
    # `RunConvolver` in depthwise.h.
    is_usual = (middle.kernel.shape[2], across.stride) in {(3, 1), (3, 2), (5, 1), (5, 2), (7, 1)}
    is_plain = middle.is_depthwise and middle.kernel.shape[-1] == middle.plan.groups
    is_flat = len(middle.plan.slides) <= 2 and across.dilation == 1 and across.positions >= 4
    if not (is_usual and is_plain and is_flat) or (residual is not None and not last):
        return "the middle layer must be depthwise, with a usual window and no residual"
    if across.size * middle.plan.groups * middle.plan.slides[0].span > _MOST_IN_A_BAND:
        return "the lines of one window would not stay in the cache"
    return _fits(precision=first.precision)


@fused_bottleneck.def_kernel(fits=_bottleneck_fits)
def _bottleneck(
    x: Array, stages: list[ConvLayer], residual: Array | None, *, options: tuple[ConvOptions, ...]
) -> Array:
    convs = _convolutions(x, stages, options)
    plan = convs[1].plan
    middle = convolution.Convolution.of(stages[1].weights, plan)
    first, second, third, *_ = *stages, ConvLayer(layers.wide(None), Affine())
    weights = first.weights, middle.kernel, third.weights
    operands = (
        y
        for w, stage in zip(weights, (first, second, third), strict=True)
        for y in (w, *stage.affine)
    )
    activations = *(each.activation for each in options), Activation()
    images = convolution.as_images(x, plan)
    y = library.call(
        "conv_bottleneck",
        Spec((*middle.shape(images)[:-1], convs[-1].kernel.shape[-1]), np.float32),
        images,
        *map(layers.wide, operands),
        layers.wide(None) if residual is None else convolution.as_images(residual, plan),
        vmap_method="sequential",
        steps=middle.steps(),
        first=layers.attributes(activations[0]),
        second=layers.attributes(activations[1]),
        third=layers.attributes(activations[2]),
    )
    return convolution.from_images(y, output_shape(x, plan.slides), plan)


@fused_batch_norm_grad.def_kernel(fits=lambda *_, **__: library.unavailable())
def _batch_norm_grad(
    grad: Array,
    normalized: Array,
    bias: Array | None,
    others: list[Array],
    *,
    gradient: Call,
    activation: Activation,
) -> list[Array]:
    """Computes `normalized` again from the norm's input, so that it need not be kept."""
    fn = functools.partial(batch_norm.gradient, activation=(activation, bias))
    return kernel_function(gradient, Kernel(fn, "cpu", None))(grad, *others)
