"""Cross-entropy of class numbers: one maximum and one sum over the logits, on any platform."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.ops._common import Gradients, other_axes, wide_indices
from jprim.ops.loss import Reduction, cross_entropy, row_weights
from jprim.ops.softmax import below
from jprim.rules.sharding import explicit_sharding


def _fits(logits: Spec, labels: Spec, *, label_smoothing: float, **_: Any) -> str | None:
    if dtypes.is_inexact(labels.dtype) or label_smoothing:
        return "every class has a share of the label"
    return "logits is empty" if logits.size == 0 else None


def _is_label(logits: Array, labels: Array, axis: int) -> Array:
    classes = jnp.arange(logits.shape[axis], dtype=labels.dtype)
    is_label = labels == lax.expand_dims(classes, other_axes(logits, [axis]))
    sharding = explicit_sharding(logits)
    return jax.sharding.reshard(is_label, sharding) if sharding else is_label


def _at_label(logits: Array, labels: Array, axis: int) -> Array:
    if explicit_sharding(logits) or explicit_sharding(labels):
        return jnp.where(_is_label(logits, labels, axis), logits, 0).sum(axis, keepdims=True)
    return jnp.take_along_axis(logits, labels, axis, mode="clip")


def _terms(logits: Array, labels: Array, peak: Array, axis: int) -> tuple[Array, Array]:
    """The exponentials of the other classes, and the label's logit, both less the peak.

    The label's term stays out of the sum, where its 1 would absorb a confident prediction's loss.
    """
    wide, labels = dtypes.widened(logits), jnp.clip(labels, 0, logits.shape[axis] - 1)
    others = jnp.where(_is_label(wide, labels, axis), 0, jnp.exp(below(wide, peak)))
    return others, below(dtypes.widened(_at_label(logits, labels, axis)), peak)


@cross_entropy.def_form(fits=_fits, residuals=True)
def _cross_entropy(
    logits: Array, labels: Array, *, axis: int, ignore_index: int, reduction: Reduction, **_: Any
) -> tuple[Array, tuple[Array, Array]]:
    wide, axis = dtypes.widened(logits), checks.one_axis(logits, axis)
    labels = lax.expand_dims(wide_indices(labels), [axis])
    counted, weights = row_weights(labels, wide.shape[axis], wide.dtype, ignore_index, reduction)
    peak = wide.max(axis, keepdims=True)
    terms, own = _terms(logits, labels, peak, axis)
    log_total = jnp.log1p(terms.sum(axis, keepdims=True) + jnp.expm1(own))
    # Beside +inf, every finite logit is impossible.
    log_total = jnp.where(peak == jnp.inf, 0, log_total)
    losses = jnp.where(counted, (log_total - own) * weights, 0).squeeze(axis)
    saved = peak.squeeze(axis), log_total.squeeze(axis)
    return losses if reduction == "none" else losses.sum(), saved


def _slopes(logits: Array, labels: Array, peak: Array, log_total: Array, axis: int) -> Array:
    shifted = below(dtypes.widened(logits), peak)
    p = jnp.exp(shifted - log_total)
    # Near 1, a probability has lost the digits that its logarithm keeps.
    at_label = jnp.where(shifted == 0, jnp.expm1(-log_total), p - 1)
    return jnp.where(_is_label(shifted, labels, axis), at_label, p)


def _slopes_of_terms(
    logits: Array, labels: Array, peak: Array, log_total: Array, axis: int
) -> Array:
    """A CPU has stored the forward pass's terms, and reads one faster than it computes it."""
    terms, own = _terms(logits, labels, peak, axis)
    is_label = _is_label(terms, labels, axis)
    return jnp.where(is_label, jnp.expm1(own - log_total), terms * jnp.exp(-log_total))


def _cross_entropy_grad(
    slopes: Callable[..., Array],
    grad: Array,
    logits: Array,
    labels: Array,
    *,
    residuals: tuple[Array, Array],
    axis: int,
    ignore_index: int,
    reduction: Reduction,
    **_: Any,
) -> Gradients:
    wide, axis = dtypes.widened(logits), checks.one_axis(logits, axis)
    labels, peak, log_total = (lax.expand_dims(x, [axis]) for x in (labels, *residuals))
    labels = wide_indices(labels)
    counted, weights = row_weights(labels, wide.shape[axis], wide.dtype, ignore_index, reduction)
    weights *= lax.expand_dims(grad, [axis]) if reduction == "none" else grad
    weighted = slopes(logits, labels, peak, log_total, axis) * weights
    return {"logits": jnp.where(counted, weighted, 0)}


for _platform, _formula in ((None, _slopes), ("cpu", _slopes_of_terms)):
    cross_entropy.grad.def_form(
        functools.partial(_cross_entropy_grad, _formula),
        platform=_platform,
        fits=lambda grad, *args, **options: _fits(*args, **options),
        residuals=True,
    )
