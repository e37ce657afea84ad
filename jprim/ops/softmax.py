"""Softmax and its logarithm."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks
from jprim.core.checks import Axes, Spec
from jprim.define import Op, op
from jprim.ops._common import (
    Fold,
    Gradients,
    Names,
    axes_behind_batch,
    floated,
    floated_spec,
    masked,
)

P = ParamSpec("P")


def _softmax_family(body: Callable[P, Array]) -> Op[P, Array]:
    member = op(body, static="axis")
    member.def_shape(_softmax_shape)
    member.def_fold(_softmax_fold)
    return member


def _softmax_shape(x: Spec, axis: Axes, where: Spec | None) -> Spec:
    checks.real(x=x)
    checks.axes(x, axis)
    checks.boolean(**checks.present(where=where))
    checks.broadcasts_to(x.shape, "x's shape", **checks.present(where=where))
    return floated_spec(x)


def _softmax_fold(mapped: Names, x: Spec, axis: Axes, where: Spec | None) -> Fold:
    mask_lines_up = where is None or "where" not in mapped or where.ndim == x.ndim
    return {"axis": axes_behind_batch(x, axis)} if "x" in mapped and mask_lines_up else None


@_softmax_family
def softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """Scales `exp(x)` to sum to 1 along `axis`.

    Args:
        x: An array. Integers give floats. A row that is all -inf gives NaN.
        axis: The axis or axes of a row.
        where: A boolean mask that broadcasts to `x`. False elements are left out and give 0, even
            where that is a whole row.

    >>> print(softmax(jnp.array([3.0, 3.0, 9.0]), where=jnp.array([True, True, False])))
    [0.5 0.5 0. ]
    """
    x = masked(floated(x), where, -jnp.inf)
    axes = checks.axes(x, axis)
    exps = jnp.exp(_minus_max(x, axes))
    return masked(exps / exps.sum(axes, keepdims=True), where, 0)


@softmax.def_backward(saves=("where", "output"))
def _softmax_backward(
    grad: Array, x: Spec, axis: Axes, where: Array | None, *, output: Array, needs: Names
) -> Gradients:
    grad = masked(grad, where, 0)
    expected = jnp.sum(grad * output, checks.axes(x, axis), keepdims=True)
    return {"x": masked(output * (grad - expected), where, 0)}


@_softmax_family
def log_softmax(x: ArrayLike, axis: Axes = -1, where: ArrayLike | None = None) -> Array:
    """The logarithm of `softmax`, without its underflow.

    Args:
        x: An array. Integers give floats. A row that is all -inf gives NaN.
        axis: The axis or axes of a row.
        where: A boolean mask that broadcasts to `x`. False elements are left out and give -inf.

    >>> print(log_softmax(jnp.array([3.0, -97.0, -jnp.inf])))
    [   0. -100.  -inf]
    """
    x = masked(floated(x), where, -jnp.inf)
    return masked(log_probabilities(x, checks.axes(x, axis)), where, -jnp.inf)


@log_softmax.def_backward(saves=("where", "output"))
def _log_softmax_backward(
    grad: Array, x: Spec, axis: Axes, where: Array | None, *, output: Array, needs: Names
) -> Gradients:
    grad = masked(grad, where, 0)
    total = grad.sum(checks.axes(x, axis), keepdims=True)
    return {"x": masked(grad - jnp.exp(output) * total, where, 0)}


def log_probabilities(logits: Array, axes: tuple[int, ...]) -> Array:
    shifted = _minus_max(logits, axes)
    return shifted - _log_total(shifted, axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _log_total(shifted: Array, axes: tuple[int, ...]) -> Array:
    """`log(sum(exp(shifted)))` for rows whose maximum is 0.

    The maximum's 1 is kept out of the sum, where it would absorb a confident prediction's loss.
    """
    is_peak = shifted == 0
    others = jnp.where(is_peak, 0, jnp.exp(shifted)).sum(axes, keepdims=True)
    return jnp.log1p(others + (is_peak.astype(shifted.dtype).sum(axes, keepdims=True) - 1))


@_log_total.defjvp
def _log_total_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    (shifted,), (tangent,) = primals, tangents
    total = _log_total(shifted, axes)
    return total, jnp.sum(jnp.exp(shifted - total) * tangent, axes, keepdims=True)


def _minus_max(x: Array, axes: tuple[int, ...]) -> Array:
    return _below(x, lax.stop_gradient(x).max(axes, keepdims=True, initial=-jnp.inf))


@jax.custom_jvp
def _below(x: Array, peak: Array) -> Array:
    # XLA may fuse whatever made x into the subtraction and skip its rounding. At 1e11 that leaves
    # x thousands above its own maximum. The minimum forces the rounding.
    return jnp.minimum(x, peak) - peak


_below.defjvps(lambda tangent, *_: tangent, None)
