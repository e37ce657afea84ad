"""CPU forms that try plain JAX's formula, and turn to the careful one only if the values need it.

XLA's fast CPU reductions take nothing but plain arithmetic, so a guard inside a sum costs a whole
pass over the array. A test of the sum's result costs next to nothing.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, masked
from jprim.ops._moments import Moments, measure
from jprim.ops.batch_norm import MEASURING, Step, batch_norm
from jprim.ops.forms import normalization as norms
from jprim.ops.forms.softmax import slopes_of_softmax
from jprim.ops.normalization import group_norm, instance_norm, layer_norm
from jprim.ops.reduction import euclidean_norm, p_norm
from jprim.ops.softmax import probabilities, softmax
from jprim.rules.sharding import explicit_sharding

T = TypeVar("T")

# Below this, compiling a second formula costs more than the first one saves.
LEAST_SIZE = 2**15
# The mean square over the variance, which is how much of the sums' error the variance takes on.
_MOST_CANCELLATION = 8


def _where_easy(is_easy: Array, quick: Callable[[], T], careful: Callable[[], T]) -> T:
    """An easy row gets `quick` in either branch, so its bits do not depend on the other rows.

    A branch reads its operands from memory. So XLA cannot fuse what made them into a subtraction,
    and skip a rounding there that it has made elsewhere.
    """

    def by_row() -> T:
        return jax.tree.map(functools.partial(jnp.where, is_easy), quick(), careful())

    return lax.cond(is_easy.all(), quick, by_row)


def _is_worthwhile(x: Spec, *_: Any, target: Target, **__: Any) -> str | None:
    if target.partitioned or explicit_sharding(x):
        return "the devices would have to agree on the formula"
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return f"x has dtype {x.dtype}"
    return None if x.size >= LEAST_SIZE else "x is small"


def _for_cpu(host: Any, fn: Any, fits: Any = _is_worthwhile, **options: Any) -> None:
    host.def_form(fn, platform="cpu", fits=fits, **options)


# The norms


def by_squares(x: Array, axes: tuple[int, ...]) -> Moments:
    """The moments without `axes`, from the sums of the values and of their squares."""
    wide = dtypes.widened(x)
    mean, square = wide.mean(axes), lax.square(wide).mean(axes)
    variance = square - mean * mean

    def careful() -> Moments:
        return Moments(*(part.squeeze(axes) for part in measure(dtypes.widened(x), axes)[1]))

    is_easy = (square <= _MOST_CANCELLATION * variance) & (square < jnp.inf)
    return _where_easy(is_easy, lambda: Moments(mean, jnp.zeros_like(mean), variance), careful)


def _layer_norm_grad(grad: Array, x: Array, *others: Any, axis: Axes, **options: Any) -> Gradients:
    moments = by_squares(x, checks.axes(x, axis))
    return norms.layer_norm_grad(grad, x, *others, residuals=moments, axis=axis, **options)


def _group_norm_grad(grad: Array, x: Array, *others: Any, **options: Any) -> Gradients:
    moments = norms.group_moments(by_squares, x, *others, **options)
    return norms.group_norm_grad(grad, x, *others, residuals=moments, **options)


def _grad_is_worthwhile(
    grad: Any, x: Spec, *_: Any, target: Target, return_stats: bool = False, **__: Any
) -> str | None:
    return norms.without_stats(return_stats=return_stats) or _is_worthwhile(x, target=target)


def _measures(x: Spec, *_: Any, step: Step, target: Target, **__: Any) -> str | None:
    return _is_worthwhile(x, target=target) if step in MEASURING else "it takes no statistics"


_for_cpu(layer_norm, functools.partial(norms.layer_norm_by, by_squares), residuals=True)
_for_cpu(layer_norm.grad, _layer_norm_grad, _grad_is_worthwhile)
_for_cpu(group_norm, functools.partial(norms.group_norm_by, by_squares), residuals=True)
_for_cpu(group_norm.grad, _group_norm_grad, _grad_is_worthwhile)
_for_cpu(instance_norm, functools.partial(norms.instance_norm_by, by_squares), residuals=True)
_for_cpu(
    instance_norm.grad,
    lambda grad, x, *others, **options: _group_norm_grad(grad, x, None, *others, **options),
    _grad_is_worthwhile,
)
_for_cpu(batch_norm, functools.partial(norms.batch_norm_by, by_squares), _measures)


# Softmax, and the Euclidean norm


@softmax.def_form(platform="cpu", fits=_is_worthwhile)
def _softmax(x: Array, axis: Axes, where: Array | None) -> Array:
    logits, axes = masked(dtypes.widened(x), where, -jnp.inf), checks.axes(x, axis)
    peak = logits.max(axes, keepdims=True)

    def quick() -> Array:
        exps = jnp.exp(logits - peak)
        return exps / exps.sum(axes, keepdims=True)

    p = _where_easy(peak < jnp.inf, quick, lambda: probabilities(logits, axes))
    return dtypes.cast(masked(p, where, 0), x.dtype)


@softmax.grad.def_form(platform="cpu", fits=_grad_is_worthwhile)
def _softmax_grad(
    grad: Array, x: Any, axis: Axes, where: Array | None, *, output: Array, **_: Any
) -> Gradients:
    grad, axes = masked(dtypes.widened(grad), where, 0), checks.axes(x, axis)
    rough = jnp.sum(output * grad, axes, keepdims=True)

    def quick() -> Array:
        # What the first sum has rounded away is all of a confident class's slope.
        rest = jnp.sum(output * (grad - rough), axes, keepdims=True)
        return output * (grad - rough - rest)

    slopes = _where_easy(jnp.isfinite(rough), quick, lambda: slopes_of_softmax(grad, output, axes))
    return {"x": masked(slopes, where, 0)}


def _is_euclidean(x: Spec, p: float, *_: Any, target: Target, **__: Any) -> str | None:
    return _is_worthwhile(x, target=target) if p == 2 else "p is not 2"


def _euclidean_norm(x: Array, axes: tuple[int, ...]) -> Array:
    total, limits = lax.square(x).sum(axes, keepdims=True), jnp.finfo(x.dtype)
    # The squares that underflowed are too small to count in such a total.
    is_easy = (total < jnp.inf) & (total > x.size * float(limits.tiny / limits.eps))
    return _where_easy(is_easy, lambda: jnp.sqrt(total), lambda: euclidean_norm(x, axes))


@p_norm.def_form(platform="cpu", fits=_is_euclidean)
def _p_norm(x: Array, p: float, axis: Axes, *, keepdims: bool) -> Array:
    axes = checks.axes(x, axis)
    norm = _euclidean_norm(dtypes.widened(x), axes)
    return dtypes.cast(norm if keepdims else norm.squeeze(axes), x.dtype)
