"""Activation kernels."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jprim.core.checks import Spec
from jprim.kernels.cpu import batches, crossovers, library, limits
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, Names
from jprim.ops.activation import gelu, swiglu, swiglu_factors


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


def _swiglu_fits(x: Spec, y: Spec | None, **_: Any) -> str | None:
    return limits.floats(x=x, y=y)


def _swiglu_wins(x: Spec, y: Spec | None, *, target: Target, **_: Any) -> str | None:
    if y is None or y.dtype != x.dtype:
        return "the kernel would need copies of its two factors"
    return crossovers.reached(target, "swiglu", elements=x.size)


def _swiglu_grad_wins(
    grad: Spec, x: Spec, y: Spec | None, *, needs: Names, target: Target
) -> str | None:
    reason = _swiglu_wins(x, y, target=target)
    return reason or (None if len(needs) == 2 else "the kernel would store an unwanted gradient")


def _swiglu_batch(x: Spec, y: Spec | None) -> set[str] | None:
    return batches.following(x, x=x, y=y) if x.ndim > (y is None) else None


@swiglu.def_kernel(fits=_swiglu_fits, wins=_swiglu_wins, batch=_swiglu_batch)
def _swiglu(x: Array, y: Array | None) -> Array:
    x, y = swiglu_factors(x, y)
    return library.call("swiglu", x, x, y)


@swiglu.grad.def_kernel(
    fits=limits.of_forward(_swiglu_fits), wins=_swiglu_grad_wins, batch=_swiglu_batch
)
def _swiglu_grad(grad: Array, x: Array, y: Array | None, *, needs: Names) -> Gradients:
    factors = swiglu_factors(x, y)
    dx, dy = library.call("swiglu_grad", factors, grad, *factors)
    if y is None:
        return {"x": jnp.concatenate([dx, dy], -1)}
    return {"x": dx.astype(x.dtype), "y": dy.astype(y.dtype)}
