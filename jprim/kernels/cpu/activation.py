"""Activation kernels."""

from typing import Any

from jax import Array

from jprim.core.checks import Spec
from jprim.kernels.cpu import batches, crossovers, library, limits
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, Names
from jprim.ops.activation import gelu


def _fits(x: Spec, *_: Any, **__: Any) -> str | None:
    return limits.floats(x=x)


def _wins(x: Spec, approximate: bool, *, target: Target, **_: Any) -> str | None:
    return crossovers.reached(target, "gelu" if approximate else "gelu_exact", elements=x.size)


@gelu.def_kernel(fits=_fits, wins=_wins, batch=batches.elementwise)
def _gelu(x: Array, approximate: bool) -> Array:
    return library.call("gelu" if approximate else "gelu_exact", x, x)


@gelu.grad.def_kernel(
    fits=limits.of_forward(_fits), wins=limits.of_forward(_wins), batch=batches.elementwise
)
def _gelu_grad(grad: Array, x: Array, approximate: bool, *, needs: Names) -> Gradients:
    return {"x": library.call("gelu_grad" if approximate else "gelu_exact_grad", x, grad, x)}
