"""Kernels for cross_entropy with class numbers. Neither stores a softmax."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.kernels.cpu import library, limits
from jprim.kernels.cpu.products import summed_to
from jprim.lowering.batch import current_shard
from jprim.ops._common import Gradients, Names
from jprim.ops.loss import Reduction, cross_entropy, row_weights


def _fits(logits: Spec, labels: Spec, *, axis: int, **_: Any) -> str | None:
    if dtypes.is_inexact(labels.dtype):
        return "labels are probabilities, and the kernel takes class numbers"
    return (
        limits.last_axes(logits, axis)
        or limits.indexable(logits.shape[-1])
        or limits.floats(logits=logits)
    )


_wins = limits.large_enough("cross_entropy")


def _batch(logits: Spec, labels: Spec, *, axis: int, **_: Any) -> set[str] | None:
    return {"logits", "labels"} if axis % logits.ndim else None


@cross_entropy.def_kernel(fits=_fits, wins=_wins, batch=_batch, residuals=True)
def _cross_entropy(
    logits: Array,
    labels: Array,
    *,
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction,
) -> tuple[Array, tuple[Array, Array]]:
    counted, weights = _row_weights(logits, labels, ignore_index, reduction)
    losses, peak, log_total = library.call(
        "cross_entropy",
        [Spec(labels.shape, np.float32)] * 3,
        logits,
        _classes(labels, counted, weights),
        smoothing=np.float32(label_smoothing),
    )
    losses *= weights
    loss = losses if reduction == "none" else summed_to(losses, Spec((), losses.dtype))
    return loss, (peak, log_total)


@cross_entropy.grad.def_kernel(
    fits=limits.of_forward(_fits), wins=limits.of_forward(_wins), batch=_batch, residuals=True
)
def _cross_entropy_grad(
    grad: Array,
    logits: Array,
    labels: Array,
    *,
    needs: Names,
    residuals: tuple[Array, Array],
    axis: int,
    ignore_index: int,
    label_smoothing: float,
    reduction: Reduction,
) -> Gradients:
    counted, weights = _row_weights(logits, labels, ignore_index, reduction)
    classes = _classes(labels, counted, weights)
    operands = jnp.where(counted, weights * grad, 0), logits, classes, *residuals
    smoothing = np.float32(label_smoothing)
    return {"logits": library.call("cross_entropy_grad", logits, *operands, smoothing=smoothing)}


def _row_weights(
    logits: Array, labels: Array, ignore_index: int, reduction: Reduction
) -> tuple[Array, Array]:
    total = current_shard().total
    return row_weights(labels, logits.shape[-1], np.float32, ignore_index, reduction, total)


def _classes(labels: Array, counted: Array, weights: Array) -> Array:
    """The labels in 32 bits, with -1 for those that are ignored or bad."""
    return jnp.where(counted & ~jnp.isnan(weights), labels.astype(np.int32), -1)
