"""Convolutions as cuDNN takes them.

XLA gives cuDNN one type for operands and result, so a float32 result would widen the operands.
Products of half types still accumulate in float32 there. It takes no integers.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.ops import conv_transpose, convolution
from jprim.ops._common import Gradients, Names
from jprim.ops._correlation import Correlation, bias_gradient, read_elements, spread


def _is_half(x: Spec, kernel: Spec, bias: Spec | None, **_: Any) -> str | None:
    dtype = dtypes.promoted_dtype(x, kernel, *checks.present(bias=bias).values())
    return None if dtypes.is_half(dtype) else f"the result is {dtype}, and not a half type"


def _grad_is_half(grad: Spec, *args: Any, **_: Any) -> str | None:
    return _is_half(*args)


def _is_exact(
    x: Spec, kernel: Spec, bias: Spec | None, *, out_sharding: Any, **_: Any
) -> str | None:
    if dtypes.is_inexact(dtypes.promoted_dtype(x, kernel)):
        return "the product is not of integers"
    return None if out_sharding is None else "out_sharding is set"


def _tap_by_tap(
    data: Array,
    weights: Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None,
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    **_: Any,
) -> Array:
    """`lax.conv_general_dilated`, as a sum of one matrix product for each tap."""
    data_axes, weight_axes, result_axes = dimension_numbers
    data = spread(data, dimension_numbers, padding, lhs_dilation or [1] * len(padding))
    data, weights = data.transpose(data_axes), weights.transpose(weight_axes)
    (outputs, inputs, *taps), groups = weights.shape, feature_group_count
    data = data.reshape(len(data), groups, inputs, *data.shape[2:])
    weights = weights.reshape(groups, outputs // groups, inputs, *taps)

    def term(tap: tuple[int, ...]) -> Array:
        slides = zip(tap, taps, data.shape[3:], rhs_dilation, window_strides, strict=True)
        read = [
            slice(i * dilation, max(size - (count - 1 - i) * dilation, 0), stride)
            for i, count, size, dilation, stride in slides
        ]
        return jnp.einsum("bgi...,goi->bgo...", data[..., *read], weights[..., *tap])

    y = functools.reduce(jnp.add, map(term, np.ndindex(*taps)))
    return y.reshape(len(y), outputs, *y.shape[3:]).transpose(np.argsort(result_axes))


def _define_forms(family: Any, rank: int) -> None:
    op = family.BY_RANK[rank]

    def rounding(x: Array, kernel: Array, options: dict[str, Any]) -> Correlation:
        plan = family.plan_of(rank, x, kernel, **options)
        return Correlation(plan, options["precision"], widens=False, zeroes_unread=True)

    @op.def_form(platform="gpu", fits=_is_half)
    def in_half_precision(x: Array, kernel: Array, bias: Array | None, **options: Any) -> Array:
        correlation = rounding(x, kernel, options)
        return family.convolved(correlation, x, kernel, bias, options["out_sharding"])

    @op.def_form(platform="gpu", fits=_is_exact)
    def of_integers(x: Array, kernel: Array, bias: Array | None, **options: Any) -> Array:
        correlation = rounding(x, kernel, options)._replace(convolve=_tap_by_tap)
        return family.convolved(correlation, x, kernel, bias, None)

    def skips_elements(grad: Spec, x: Spec, kernel: Spec, *_: Any, **options: Any) -> str | None:
        slides = family.plan_of(rank, x, kernel, **options).slides
        return "every element is read" if all(read_elements(s).all() for s in slides) else None

    @op.grad.def_form(platform="gpu", fits=skips_elements)
    def gradients_without_unread_elements(
        grad: Array, x: Array, kernel: Array, bias: Spec | None, *, needs: Names, **options: Any
    ) -> Gradients:
        correlation = rounding(x, kernel, options)._replace(widens=True)
        return family.gradients(correlation, grad, x, kernel, needs)

    @op.grad.def_form(platform="gpu", fits=_grad_is_half)
    def gradients_in_half_precision(
        grad: Array, x: Array, kernel: Array, bias: Spec | None, *, needs: Names, **options: Any
    ) -> Gradients:
        correlation = rounding(x, kernel, options)
        # Without a step between them, XLA cancels the rounding of `grad` against its widening for
        # this sum, and then stores it in both types.
        bias_grad = -bias_gradient(-grad, correlation.plan.layout)
        return family.gradients(correlation, grad, x, kernel, needs) | {"bias": bias_grad}


for _rank in (1, 2, 3):
    _define_forms(convolution, _rank)
    _define_forms(conv_transpose, _rank)
