"""Softmax and its kin, written so that XLA keeps a row in registers through all of its sums.

XLA starts such a kernel from a sum that is subtracted from the very array that was summed, and
then draws in the neighbouring operations.
"""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.checks import Axes
from jprim.ops._common import Gradients, floated, masked
from jprim.ops.softmax import CONFIDENT, below, log_softmax, softmax


def slopes_of_softmax(grad: Array, p: Array, axes: tuple[int, ...]) -> Array:
    return _balanced(p * (grad - jnp.sum(p * grad, axes, keepdims=True)), p > CONFIDENT, axes)


def _balanced(slopes: Array, is_confident: Array, axes: tuple[int, ...]) -> Array:
    """The slopes sum to 0. That of a confident class has cancelled, and is had from the others."""
    others = jnp.where(is_confident, 0, slopes)
    return jnp.where(is_confident, others - others.sum(axes, keepdims=True), others)


@softmax.grad.def_form(platform="gpu")
def _softmax_grad(
    grad: Array, x: Any, axis: Axes, where: Array | None, *, output: Array, **_: Any
) -> Gradients:
    grad = masked(dtypes.widened(grad), where, 0)
    return {"x": masked(slopes_of_softmax(grad, output, checks.axes(x, axis)), where, 0)}


def _log_probabilities(x: Array, axes: tuple[int, ...], where: Array | None) -> Array:
    logits = masked(dtypes.widened(x), where, -jnp.inf)
    shifted = below(logits, logits.max(axes, keepdims=True, initial=-jnp.inf))
    rough = shifted - jnp.log(jnp.exp(shifted).sum(axes, keepdims=True))
    # The sum has absorbed a confident prediction's loss, which is what the others leave of 1.
    is_confident = rough > math.log(CONFIDENT)
    others = jnp.where(is_confident, 0, jnp.exp(rough)).sum(axes, keepdims=True)
    return masked(jnp.where(is_confident, jnp.log1p(-others), rough), where, -jnp.inf)


@log_softmax.def_form(platform="gpu")
def _log_softmax(x: Array, axis: Axes, where: Array | None) -> Array:
    x = floated(x)
    return dtypes.cast(_log_probabilities(x, checks.axes(x, axis), where), x.dtype)


@log_softmax.grad.def_form(platform="gpu")
def _log_softmax_grad(
    grad: Array, x: Any, axis: Axes, where: Array | None, *, output: Array, **_: Any
) -> Gradients:
    grad, axes = masked(dtypes.widened(grad), where, 0), checks.axes(x, axis)
    if dtypes.is_half(x.dtype):
        # x is saved, not a rounded output. Sharing steps with the forward pass would store them.
        output = _log_probabilities(lax.optimization_barrier(x), axes, where)
    slopes = grad - jnp.exp(output) * grad.sum(axes, keepdims=True)
    return {"x": masked(_balanced(slopes, output > math.log(CONFIDENT), axes), where, 0)}
