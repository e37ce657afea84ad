"""Convolutions as cuDNN takes them.

XLA gives cuDNN one type for operands and result, so a float32 result would widen the operands.
Products of half types still accumulate in float32 there.
"""

from typing import Any

from jax import Array

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.ops import conv_transpose, convolution
from jprim.ops._common import Gradients, Names
from jprim.ops._correlation import Correlation, bias_gradient


def _is_half(x: Spec, kernel: Spec, bias: Spec | None, **_: Any) -> str | None:
    dtype = dtypes.promoted_dtype(x, kernel, *checks.present(bias=bias).values())
    return None if dtypes.is_half(dtype) else f"the result is {dtype}, and not a half type"


def _grad_is_half(grad: Spec, *args: Any, **_: Any) -> str | None:
    return _is_half(*args)


def _define_forms(family: Any, rank: int) -> None:
    op = family.BY_RANK[rank]

    def rounding(x: Array, kernel: Array, options: dict[str, Any]) -> Correlation:
        plan = family.plan_of(rank, x, kernel, **options)
        return Correlation(plan, options["precision"], widens=False)

    @op.def_form(platform="gpu", fits=_is_half)
    def in_half_precision(x: Array, kernel: Array, bias: Array | None, **options: Any) -> Array:
        correlation = rounding(x, kernel, options)
        return family.convolved(correlation, x, kernel, bias, options["out_sharding"])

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
