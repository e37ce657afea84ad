"""Cross-entropy with class numbers."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.ops import loss
from jprim.passes.raising.layout import Layout, merged, require
from jprim.passes.raising.match import Match
from jprim.passes.raising.pattern import Hole, replaces
from jprim.passes.raising.patterns.activations import unmasked_log_softmax, unmasked_logsumexp


def _picked(x: Array, labels: Array) -> Array:
    one_of_each_row = lax.GatherDimensionNumbers((), (1,), (1,), (0,), (0,))
    return lax.gather(x, labels[:, None], one_of_each_row, (1, 1), mode="fill")


def _cross_entropy(x: Array, labels: Array) -> Array:
    return unmasked_logsumexp(x) - _picked(x, labels)


def _log_likelihood(x: Array, labels: Array) -> Array:
    return _picked(unmasked_log_softmax(x), labels)


@replaces(_cross_entropy, "pick", x="bc", labels=Hole("b", int))
def cross_entropy(match: Match) -> tuple[Array, Layout]:
    losses, is_valid, logits, rows = _losses(match)
    # Without its label's logit, a row still has the gradient of its logsumexp.
    first = jnp.take_along_axis(logits, jnp.zeros_like(is_valid, jnp.int32)[..., None], -1)[..., 0]
    return losses + jnp.where(is_valid, 0, first + jnp.nan), rows


@replaces(_log_likelihood, "pick", x="bc", labels=Hole("b", int))
def log_likelihood(match: Match) -> tuple[Array, Layout]:
    losses, is_valid, _, rows = _losses(match, of_log_softmax=True)
    return jnp.where(is_valid, -losses, jnp.nan), rows


def _one_hot_log_likelihood(x: Array, labels: Array) -> Array:
    return jnp.sum(jax.nn.one_hot(labels, x.shape[1]) * unmasked_log_softmax(x), -1)


@replaces(_one_hot_log_likelihood, "iota", x="bc", labels=Hole("b", int, "parameter"))
def one_hot_log_likelihood(match: Match) -> tuple[Array, Layout]:
    require(len(merged(match.part("x", "c"))) == 1)
    losses, is_valid, _, rows = _losses(match, of_log_softmax=True)
    return jnp.where(is_valid, -losses, 0), rows


def _losses(match: Match, of_log_softmax: bool = False) -> tuple[Array, Array, Array, Layout]:
    """The loss of each row, taken for class 0 where its label is not valid."""
    for pick in match.inner.get("pick", ()):
        mode, fill = pick.node.params["mode"], pick.node.params["fill_value"]
        require(mode == lax.GatherScatterMode.FILL_OR_DROP and (fill is None or fill != fill))
    # Along another axis the op has no kernel, and the softmax alone is raised.
    classes = merged(match.part("x", "c"))
    require(match.operands["x"].factors[-len(classes) :] == classes)
    rows = match.part("x", "b")
    logits, labels = match.whole("x", [*rows, classes]), match.array("labels", rows)
    require(jnp.issubdtype(labels.dtype, jnp.integer))
    # Where the program wraps negative labels, it has done so by now.
    is_valid = (labels >= 0) & (labels <= min(logits.shape[-1] - 1, jnp.iinfo(labels.dtype).max))
    labels = jnp.where(is_valid, labels, 0)
    losses = loss.cross_entropy(logits, labels, reduction="none")
    if of_log_softmax:
        # It gives NaN for a row with +inf: one whose loss is not finite though its label's logit
        # is too high to overflow it.
        own = jnp.take_along_axis(logits, labels[..., None], -1)[..., 0].astype(losses.dtype)
        limits = jnp.finfo(losses.dtype)
        has_infinity = ~jnp.isfinite(losses) & (own > limits.min * limits.eps / 4)
        losses *= jnp.where(has_infinity, jnp.nan, 1)
    return losses, is_valid, logits, rows
