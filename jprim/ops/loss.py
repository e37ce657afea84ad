"""Losses."""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import op
from jprim.ops._common import Gradients, Names, Operand, other_axes, reduced_shape, wide_indices
from jprim.ops._costs import costs
from jprim.ops.softmax import CONFIDENT, log_probabilities, peak_and_log_total

Reduction: TypeAlias = Literal["mean", "sum", "none"]


@costs(4, 3)
@op(name="cross_entropy")
def _cross_entropy(
    logits: Operand,
    labels: Operand,
    *,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction,
) -> Array:
    axis = checks.one_axis(logits, axis)
    targets, counted, weights = _targets(
        logits, labels, axis, ignore_index, label_smoothing, reduction
    )
    logits = jnp.where(counted, logits, 0)
    log_p = _log_probabilities(logits, labels, axis)
    # A class that is not wanted adds nothing, where 0 times an infinity would add NaN.
    log_p = jnp.where((targets == 0) & ((log_p == -jnp.inf) | (logits == jnp.inf)), 0, log_p)
    losses = jnp.sum(targets * -log_p, axis) * weights.squeeze(axis)
    return losses if reduction == "none" else losses.sum()


@_cross_entropy.def_shape
def _cross_entropy_shape(
    logits: Spec,
    labels: Spec,
    *,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction,
) -> Spec:
    checks.floating(logits=logits)
    checks.min_rank(1, "one axis holds the classes", logits=logits)
    checks.real(labels=labels)
    rows = reduced_shape(logits, [checks.one_axis(logits, axis)])
    if dtypes.is_inexact(labels.dtype):
        because = f"soft labels need the shape of logits, {logits.shape}: use integers for classes"
        checks.shape(logits.shape, because, labels=labels)
    else:
        checks.integer(labels=labels)
        because = (
            f"logits of shape {logits.shape} need integer labels of shape {rows}, or float labels"
        )
        checks.shape(rows, because, labels=labels)
    widest = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
    checks.whole_number(widest.min, widest.max, ignore_index=ignore_index)
    checks.number(0, 1, label_smoothing=label_smoothing)
    checks.one_of(("mean", "sum", "none"), reduction=reduction)
    return Spec(rows if reduction == "none" else (), dtypes.compute_dtype(logits.dtype))


@_cross_entropy.def_residuals
def _cross_entropy_residuals(logits: Array, labels: Array, *, axis: int, **_: Any) -> Any:
    peak, log_total = peak_and_log_total(logits, checks.one_axis(logits, axis))
    return peak, jnp.where(peak == jnp.inf, 0, log_total)


@_cross_entropy.def_backward
def _cross_entropy_backward(
    grad: Array,
    logits: Array,
    labels: Array,
    *,
    needs: Names,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction,
) -> Gradients:
    axis = checks.one_axis(logits, axis)
    targets, counted, weights = _targets(
        logits, labels, axis, ignore_index, label_smoothing, reduction
    )
    log_p = _log_probabilities(jnp.where(counted, logits, 0), labels, axis)
    total = targets.sum(axis, keepdims=True) if dtypes.is_inexact(labels.dtype) else 1
    # Near 1, a probability has lost the digits that its logarithm keeps.
    near_one = jnp.expm1(log_p) * total + (total - targets)
    slopes = jnp.where(log_p > math.log(CONFIDENT), near_one, jnp.exp(log_p) * total - targets)
    weights *= lax.expand_dims(grad, [axis]) if reduction == "none" else grad
    return {"logits": jnp.where(counted, slopes * weights, 0)}


def _log_probabilities(logits: Array, labels: Array, axis: int) -> Array:
    """For class numbers, a finite logit is impossible beside +inf, as in `x - logsumexp(x)`."""
    log_p = log_probabilities(logits, (axis,))
    if dtypes.is_inexact(labels.dtype):
        return log_p
    peak = logits.max(axis, keepdims=True, initial=-jnp.inf)
    return jnp.where((peak == jnp.inf) & (logits < jnp.inf), -jnp.inf, log_p)


def _targets(
    logits: Array,
    labels: Array,
    axis: int,
    ignore_index: int,
    smoothing: float,
    reduction: Reduction,
) -> tuple[Array, Array, Array]:
    """The wanted distribution; and for each row, whether it counts and its weight in the result."""
    classes, dtype = logits.shape[axis], logits.dtype
    if dtypes.is_inexact(labels.dtype):
        targets = dtypes.cast(labels, dtype)
        counted = jnp.ones(reduced_shape(logits, [axis], keepdims=True), bool)
        weights = _shares(counted, counted.sum(), dtype, reduction)
    else:
        labels = lax.expand_dims(wide_indices(labels), [axis])
        class_numbers = jnp.arange(classes, dtype=labels.dtype)
        is_label = labels == lax.expand_dims(class_numbers, other_axes(logits, [axis]))
        targets = is_label.astype(dtype)
        counted, weights = row_weights(labels, classes, dtype, ignore_index, reduction)
    if smoothing:
        targets = targets * (1 - float(smoothing)) + float(smoothing) / jnp.asarray(classes, dtype)
    return targets, counted, weights


def row_weights(
    labels: Array,
    classes: int,
    dtype: Any,
    ignore_index: int,
    reduction: Reduction,
    total: Callable[[Array], Array] = lambda count: count,
) -> tuple[Array, Array]:
    """Whether each class number counts, and its row's weight in the result: NaN for a bad one.

    Where `labels` is one shard of a batch, `total` sums a count over all shards.
    """
    labels = wide_indices(labels)
    is_valid = (labels >= 0) & (labels < classes)
    limits = jnp.iinfo(labels.dtype)
    can_match = limits.min <= ignore_index <= limits.max
    counted = labels != int(ignore_index) if can_match else jnp.ones_like(is_valid)
    shares = _shares(counted, total(counted.sum()), dtype, reduction)
    return counted, jnp.where(counted & ~is_valid, jnp.nan, shares)


def _shares(counted: Array, count: Array, dtype: Any, reduction: Reduction) -> Array:
    # Dividing before the sum keeps a mean finite whenever its terms are.
    rows = jnp.maximum(count, 1) if reduction == "mean" else 1
    return jnp.where(counted, 1 / jnp.asarray(rows, dtype), 0)


@_cross_entropy.def_front
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int = -1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Array:
    """The cross-entropy between `labels` and `softmax(logits)`, in at least float32.

    A bad label on the host raises IndexError. Traced, or on an accelerator, it makes its row's loss
    and gradient NaN.

    Args:
        logits: A floating-point array with the classes along `axis`.
        labels: Class numbers, in the shape of `logits` without `axis`; or floating-point
            probabilities, in the shape of `logits`.
        axis: The axis of the classes.
        ignore_index: Rows with this class number add nothing to the loss or the gradient.
        label_smoothing: The share of each label that is spread evenly over all classes.
        reduction: "none" gives a loss per row, and "sum" their sum. "mean" averages over the rows
            that are not ignored, and is 0 if there are none.

    >>> print(cross_entropy(jnp.zeros((2, 2)), jnp.array([0, -100])))
    0.6931472
    """
    if checks.rank_of(logits):
        checks.whole_number(ignore_index=ignore_index)
        classes = jnp.shape(logits)[checks.one_axis(logits, axis)]
        checks.host_indices(classes, "classes", ignored=ignore_index, labels=labels)
    options: dict[str, Any] = {"label_smoothing": label_smoothing, "reduction": reduction}
    return _cross_entropy(logits, labels, axis=axis, ignore_index=ignore_index, **options)
