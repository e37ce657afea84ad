"""Softmax and its logarithm."""

import functools
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import jax
import jax.numpy as jnp
from jax import Array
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
from jprim.ops._costs import costs

P = ParamSpec("P")

# At most one probability of a row is above this, and only there can `1 - p` cancel.
CONFIDENT = 0.6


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


@costs(5, 4)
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
    return masked(probabilities(x, checks.axes(x, axis)), where, 0)


@softmax.def_backward(saves=("where", "output"))
def _softmax_backward(
    grad: Array, x: Spec, axis: Axes, where: Array | None, *, output: Array, needs: Names
) -> Gradients:
    deviations = _from_mean(masked(grad, where, 0), output, checks.axes(x, axis))
    return {"x": masked(output * deviations, where, 0)}


@costs(4, 3)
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
    grad, axes = masked(grad, where, 0), checks.axes(x, axis)
    slopes = grad - jnp.exp(output) * grad.sum(axes, keepdims=True)
    # The slopes sum to 0. That of a confident class has cancelled, and is had from the others.
    is_confident = output > math.log(CONFIDENT)
    others = jnp.where(is_confident, 0, slopes).sum(axes, keepdims=True)
    return {"x": masked(jnp.where(is_confident, -others, slopes), where, 0)}


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def probabilities(logits: Array, axes: tuple[int, ...]) -> Array:
    exps = jnp.exp(below(logits, _peak(logits, axes)))
    return exps / exps.sum(axes, keepdims=True)


@probabilities.defjvp
def _probabilities_jvp(axes: tuple[int, ...], primals: Any, tangents: Any) -> tuple[Array, Array]:
    p = probabilities(*primals, axes)
    return p, p * _from_mean(tangents[0], p, axes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def log_probabilities(logits: Array, axes: tuple[int, ...]) -> Array:
    shifted = below(logits, _peak(logits, axes))
    return shifted - _log_total(shifted, axes)


@log_probabilities.defjvp
def _log_probabilities_jvp(
    axes: tuple[int, ...], primals: Any, tangents: Any
) -> tuple[Array, Array]:
    log_p = log_probabilities(*primals, axes)
    return log_p, _from_mean(tangents[0], jnp.exp(log_p), axes)


def peak_and_log_total(logits: Array, axis: int) -> tuple[Array, Array]:
    """Two numbers for each row, from which its softmax is `exp(logits - peak - log_total)`."""
    peak = _peak(logits, (axis,))
    return peak.squeeze(axis), _log_total(below(logits, peak), (axis,)).squeeze(axis)


def _from_mean(values: Array, p: Array, axes: tuple[int, ...]) -> Array:
    """`values - sum(p * values)`, from an origin at which a confident class keeps its digits."""
    is_confident = p > CONFIDENT
    origin = jnp.where(is_confident, values, 0).sum(axes, keepdims=True)
    distances = jnp.where(is_confident, 0, values - origin)
    return distances - jnp.sum(p * distances, axes, keepdims=True)


def _log_total(shifted: Array, axes: tuple[int, ...]) -> Array:
    """`log(sum(exp(shifted)))` for rows whose maximum is 0.

    The maximum's 1 is kept out of the sum, where it would absorb a confident prediction's loss.
    """
    is_peak = shifted == 0
    others = jnp.where(is_peak, 0, jnp.exp(shifted)).sum(axes, keepdims=True)
    return jnp.log1p(others + (is_peak.astype(shifted.dtype).sum(axes, keepdims=True) - 1))


def _peak(x: Array, axes: tuple[int, ...]) -> Array:
    return x.max(axes, keepdims=True, initial=-jnp.inf)


def below(x: Array, peak: Array) -> Array:
    # XLA may fuse whatever made x into the subtraction and skip its rounding. At 1e11 that leaves
    # x thousands above its own maximum. The minimum forces the rounding.
    return jnp.minimum(x, peak) - peak
