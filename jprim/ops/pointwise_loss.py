"""Losses that compare each element of a prediction with one label."""

import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import op
from jprim.ops._common import with_slope
from jprim.ops._costs import costs
from jprim.ops.loss import Reduction

_REDUCTIONS = ("mean", "sum", "none")
# bce_loss keeps its logarithms above this, as Paddle and PyTorch do.
_LOG_FLOOR = -100.0


def _loss_shape(
    labels: Spec, reduction: str, reductions: tuple[str, ...] = _REDUCTIONS, **prediction: Spec
) -> Spec:
    ((name, x),) = prediction.items()
    checks.floating(**prediction)
    checks.real(labels=labels)
    # Broadcasting would pair (n, 1) predictions with (n,) labels in every combination.
    checks.shape(x.shape, f"must have the shape of {name}, {x.shape}", labels=labels)
    checks.one_of(reductions, reduction=reduction)
    return Spec(x.shape if reduction == "none" else (), dtypes.compute_dtype(x.dtype))


def _paired(prediction: ArrayLike, labels: ArrayLike) -> tuple[Array, Array]:
    prediction = jnp.asarray(prediction)
    return prediction, dtypes.cast(labels, prediction.dtype)


def _reduced(losses: Array, reduction: str, count: ArrayLike | None = None) -> Array:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    # Dividing before the sum keeps a mean finite whenever its terms are.
    return _divided(losses, losses.size if count is None else count).sum()


def _divided(losses: Array, count: ArrayLike) -> Array:
    return losses * (1 / jnp.maximum(jnp.asarray(count, losses.dtype), 1))


@costs(7, 6)
@op
def bce_loss(
    probabilities: ArrayLike, labels: ArrayLike, *, reduction: Reduction = "none"
) -> Array:
    """The binary cross-entropy `-y * log(p) - (1 - y) * log(1 - p)`, in at least float32.

    Each logarithm is at least -100, so a probability of 0 or 1 has a finite loss and gradient.
    Where the logits are at hand, `sigmoid_cross_entropy_with_logits` is more accurate.

    Args:
        probabilities: A floating-point array. Values outside [0, 1] give NaN.
        labels: The wanted probabilities, in the same shape. Integers and bools work.
        reduction: "none" gives a loss per element, "sum" their sum, and "mean" their mean, which
            is 0 if there are none.

    >>> print(bce_loss(jnp.array([0.5, 0.0]), jnp.array([1, 1])).round())
    [  1. 100.]
    """
    rare, rare_weight, common_weight = _rarer_outcome(*_paired(probabilities, labels))
    is_floored = (rare >= 0) & (rare <= math.exp(_LOG_FLOOR))
    log_rare = jnp.where(is_floored, _LOG_FLOOR, jnp.log(jnp.where(is_floored, 1, rare)))
    return _reduced(rare_weight * -log_rare - common_weight * jnp.log1p(-rare), reduction)


@bce_loss.def_shape
def _bce_loss_shape(probabilities: Spec, labels: Spec, *, reduction: Reduction) -> Spec:
    return _loss_shape(labels, reduction, probabilities=probabilities)


@costs(7, 6)
@op
def log_loss(
    probabilities: ArrayLike,
    labels: ArrayLike,
    *,
    epsilon: float = 1e-4,
    reduction: Reduction = "none",
) -> Array:
    """The loss `-y * log(p + epsilon) - (1 - y) * log(1 - p + epsilon)`, in at least float32.

    It is `bce_loss` with `epsilon` in place of the floor, and the other arguments mean the same.
    A perfect prediction has a loss just below 0.

    >>> print(log_loss(jnp.array([0.0]), jnp.array([1]), epsilon=0.5))
    [0.6931472]
    """
    rare, rare_weight, common_weight = _rarer_outcome(*_paired(probabilities, labels))
    raised = rare + float(epsilon)
    # An outcome that is impossible and not wanted adds nothing, where 0 * -inf would add NaN.
    log_rare = jnp.log(jnp.where((raised == 0) & (rare_weight == 0), 1, raised))
    log_common = jnp.log1p(float(epsilon) - rare)
    return _reduced(rare_weight * -log_rare - common_weight * log_common, reduction)


@log_loss.def_shape
def _log_loss_shape(
    probabilities: Spec, labels: Spec, *, epsilon: float, reduction: Reduction
) -> Spec:
    checks.number(0, epsilon=epsilon)
    return _loss_shape(labels, reduction, probabilities=probabilities)


def _rarer_outcome(p: Array, labels: Array) -> tuple[Array, Array, Array]:
    """The smaller of `p` and `1 - p`, which is exact; its weight; and the other one's weight."""
    is_low = p < 0.5
    return (
        jnp.where(is_low, p, 1 - p),
        jnp.where(is_low, labels, 1 - labels),
        jnp.where(is_low, 1 - labels, labels),
    )


@costs(7, 6)
@op
def sigmoid_cross_entropy_with_logits(
    logits: ArrayLike,
    labels: ArrayLike,
    pos_weight: ArrayLike | None = None,
    *,
    normalize: bool = False,
    ignore_index: int = -100,
    reduction: Reduction = "none",
) -> Array:
    """The binary cross-entropy between `labels` and `sigmoid(logits)`, in at least float32.

    Args:
        logits: A floating-point array.
        labels: The wanted probabilities, in the same shape. Integers and bools work.
        pos_weight: Multiplies the term of the positive outcome, as in PyTorch. It broadcasts to
            `logits`.
        normalize: Whether to divide each loss by the number of labels that are not ignored.
        ignore_index: Elements with this label add nothing to the loss or the gradient.
        reduction: "none" gives a loss per element, and "sum" their sum. "mean" averages over the
            elements that are not ignored, and is 0 if there are none.

    >>> print(sigmoid_cross_entropy_with_logits(jnp.array([-1e4, 1e4]), jnp.array([1, 1])))
    [10000.     0.]
    """
    logits, labels = _paired(logits, labels)
    counted = labels != float(ignore_index)
    logits, positive, negative = (jnp.where(counted, x, 0) for x in (logits, labels, 1 - labels))
    if pos_weight is not None:
        pos_weight = lax.broadcast_to_rank(dtypes.cast(pos_weight, logits.dtype), logits.ndim)
        positive *= jnp.where(counted, pos_weight, 0)
    # Unlike abs and maximum, these selections have the right derivatives at 0.
    margin = jnp.where(logits < 0, -logits, logits)
    contradicted = jnp.where(logits < 0, positive, negative)
    penalty = contradicted * jnp.where((contradicted == 0) & (margin == jnp.inf), 0, margin)
    losses = penalty + (positive + negative) * jnp.log1p(jnp.exp(-margin))
    count = counted.sum(dtype=losses.dtype)
    return _reduced(_divided(losses, count) if normalize else losses, reduction, count)


@sigmoid_cross_entropy_with_logits.def_shape
def _sigmoid_cross_entropy_shape(
    logits: Spec,
    labels: Spec,
    pos_weight: Spec | None,
    *,
    normalize: bool,
    ignore_index: int,
    reduction: Reduction,
) -> Spec:
    result = _loss_shape(labels, reduction, logits=logits)
    weight = checks.present(pos_weight=pos_weight)
    checks.real(**weight)
    checks.broadcasts_to(logits.shape, "the shape of logits", **weight)
    checks.flag(normalize=normalize)
    checks.whole_number(np.iinfo(np.int64).min, np.iinfo(np.int64).max, ignore_index=ignore_index)
    return result


@costs(5, 6)
@op
def huber_loss(
    predictions: ArrayLike, labels: ArrayLike, *, delta: float = 1.0, reduction: Reduction = "none"
) -> Array:
    """Half the squared error up to `delta`, and a straight line beyond it, in at least float32.

    Args:
        predictions: A floating-point array.
        labels: The wanted values, in the same shape.
        delta: The error at which the line starts, and its slope.
        reduction: "none" gives a loss per element, "sum" their sum, and "mean" their mean, which
            is 0 if there are none.

    >>> print(huber_loss(jnp.array([1.0, 10.0]), jnp.zeros(2), delta=2.0))
    [ 0.5 18. ]
    """
    predictions, labels = _paired(predictions, labels)
    limit = float(delta)

    def value(error: Array) -> Array:
        size = jnp.abs(error)
        return jnp.where(size <= limit, 0.5 * size * size, limit * (size - 0.5 * limit))

    huber = with_slope(value, lambda error: jnp.clip(error, -limit, limit))
    return _reduced(huber(predictions - labels), reduction)


@huber_loss.def_shape
def _huber_loss_shape(
    predictions: Spec, labels: Spec, *, delta: float, reduction: Reduction
) -> Spec:
    checks.number(delta=delta)
    if delta <= 0:
        raise ValueError(f"delta is {delta}, but must be above 0.")
    return _loss_shape(labels, reduction, predictions=predictions)


@costs(4, 3)
@op
def kl_div(
    log_probabilities: ArrayLike,
    labels: ArrayLike,
    *,
    reduction: Reduction | Literal["batchmean"] = "mean",
    log_target: bool = False,
) -> Array:
    """The Kullback-Leibler loss `labels * (log(labels) - log_probabilities)`, in at least float32.

    Args:
        log_probabilities: A floating-point array, such as the result of `log_softmax`.
        labels: The wanted probabilities, in the same shape. An element whose label is 0 or less
            adds nothing to the loss or the gradient.
        reduction: "none" gives a loss per element, and "sum" their sum. "mean" divides the sum by
            the number of elements, and "batchmean" by the size of axis 0, which gives the mean
            divergence of the rows. Both are 0 if there are no elements.
        log_target: Whether `labels` holds logarithms too.

    >>> print(kl_div(jnp.log(jnp.array([[0.5, 0.5]])), jnp.array([[1, 0]]), reduction="batchmean"))
    0.6931472
    """
    predicted, labels = _paired(log_probabilities, labels)
    is_impossible = labels == -jnp.inf if log_target else labels <= 0
    # A certain outcome, predicted with certainty, stands in for the impossible ones.
    predicted = jnp.where(is_impossible, 0, predicted)
    labels = jnp.where(is_impossible, 0 if log_target else 1, labels)
    if log_target:
        weights, gap = jnp.exp(labels), labels - predicted
        # A weight that underflowed is still above 0, so an infinite gap stays infinite.
        weights = jnp.where((weights == 0) & (gap == jnp.inf), jnp.finfo(gap.dtype).tiny, weights)
    else:
        weights, gap = labels, jnp.log(labels) - predicted
    rows = math.prod(gap.shape[:1]) if reduction == "batchmean" else None
    return _reduced(weights * gap, reduction, rows)


@kl_div.def_shape
def _kl_div_shape(
    log_probabilities: Spec, labels: Spec, *, reduction: str, log_target: bool
) -> Spec:
    checks.flag(log_target=log_target)
    reductions = (*_REDUCTIONS, "batchmean")
    return _loss_shape(labels, reduction, reductions, log_probabilities=log_probabilities)
