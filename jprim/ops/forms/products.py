"""Half-precision products whose results reach memory, and other devices, as half precision.

A GPU sums them in float32 whatever the result's type.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.ops._common import Gradients, along
from jprim.ops._products import is_algorithm
from jprim.ops.linear_algebra import flipped, linear, matmul, matrix_product


def _one_half_type(*operands: Spec | None, precision: Any, **_: Any) -> str | None:
    dtype, *others = {x.dtype for x in operands if x is not None}
    if others or dtype not in (jnp.bfloat16, jnp.float16):
        return "the operands do not have one 16-bit float type"
    return "an algorithm sets the result's type" if is_algorithm(precision) else None


@linear.def_form(platform="gpu", fits=_one_half_type)
def _rounded_linear(
    x: Array,
    kernel: Array,
    bias: Array | None,
    *,
    precision: Any,
    out_sharding: Any,
    transposed: bool,
) -> Array:
    kernel = flipped(kernel, transposed)
    y = matrix_product(x, kernel, rounded=True)(x, kernel, precision, out_sharding)
    return y if bias is None else y + along(bias, y, [y.ndim - 1])


@linear.grad.def_form(platform="gpu", fits=_one_half_type)
def _rounded_linear_grad(
    grad: Array,
    x: Array,
    kernel: Array,
    bias: Spec | None,
    *,
    precision: Any,
    transposed: bool,
    **_: Any,
) -> Gradients:
    kernel = flipped(kernel, transposed)
    product = matrix_product(x, kernel, rounded=True)
    grad_x, grad_kernel = product.gradients(grad, x, kernel, precision)
    # Without the signs, XLA would undo the rounding of `grad`, and store it as float32 too.
    grad_bias = -dtypes.widened(-grad).sum(tuple(range(x.ndim - 1)))
    return {"x": grad_x, "kernel": flipped(grad_kernel, transposed), "bias": grad_bias}


def _keeps_half_type(
    a: Spec, b: Spec, *, preferred_element_type: Any, **options: Any
) -> str | None:
    result = a if preferred_element_type is None else Spec((), preferred_element_type)
    return _one_half_type(a, b, result, **options)


@matmul.def_form(platform="gpu", fits=_keeps_half_type)
def _rounded_matmul(a: Array, b: Array, *, precision: Any, out_sharding: Any, **_: Any) -> Array:
    return matrix_product(a, b, rounded=True)(a, b, precision, out_sharding)


@matmul.grad.def_form(platform="gpu", fits=_one_half_type)
def _rounded_matmul_grad(grad: Array, a: Array, b: Array, *, precision: Any, **_: Any) -> Gradients:
    grad_a, grad_b = matrix_product(a, b, rounded=True).gradients(grad, a, b, precision)
    return {"a": grad_a, "b": grad_b}
