"""The logarithm of a sum of exponentials."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.define import op
from jprim.ops._common import Fold, Gradients, Names, axes_behind_batch, masked, reduced_shape
from jprim.ops._costs import costs


@costs(4, 4)
@op(static=("axis", "keepdims", "return_sign"))
def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
    where: ArrayLike | None = None,
) -> Array | tuple[Array, Array]:
    """`log(sum(b * exp(a)))` without overflow, as in `jax.nn`. Of nothing, it is -inf.

    Args:
        a: An array. Integers give floats.
        axis: The axes to reduce. None is all of them, and `()` is none.
        b: Factors that broadcast to `a`. Where one is 0, the element is left out.
        keepdims: Whether the reduced axes stay, with size 1.
        return_sign: Whether to return the logarithm of the sum's magnitude, and its sign. Otherwise
            a negative sum gives NaN.
        where: A boolean mask that broadcasts to `a`. Only True elements count.

    >>> print(logsumexp(jnp.array([1000.0, -jnp.inf, 900.0])))
    1000.0
    """
    a = dtypes.cast(a, _result_dtype(a, b))
    axes = checks.axes(a, axis)
    terms, shift = _terms(a, axes, b, where)
    total = terms.sum(axes, keepdims=True)
    results = jnp.log(abs(total) if return_sign else total) + shift, jnp.sign(total)
    value, sign = (x if keepdims else x.squeeze(axes) for x in results)
    return (value, sign) if return_sign else value


def _terms(
    a: Array, axes: tuple[int, ...], b: ArrayLike | None, where: ArrayLike | None
) -> tuple[Array, Array]:
    """`b * exp(a - shift)`, and the shift of each row."""
    a = masked(a, where, -jnp.inf)
    if b is not None:
        b = masked(jnp.broadcast_to(dtypes.cast(b, a.dtype), a.shape), where, 0)
        a = jnp.where(b == 0, -jnp.inf, a)
    peak = lax.stop_gradient(a).max(axes, keepdims=True, initial=-jnp.inf)
    shift = jnp.where(jnp.isfinite(peak), peak, 0)
    exps = jnp.exp(_rounded(a, peak) - shift)
    return exps if b is None else b * exps, shift


# The minimum changes no value. It forces a rounding, as in softmax's `below`.
_rounded = jax.custom_jvp(jnp.minimum)
_rounded.defjvps(lambda tangent, *_: tangent, None)


def _result_dtype(a: ArrayLike | Spec, b: ArrayLike | Spec | None) -> jnp.dtype:
    return dtypes.inexact_dtype(dtypes.promoted_dtype(*(x for x in (a, b) if x is not None)))


@logsumexp.def_backward
def _logsumexp_backward(
    grad: Array,
    a: Array,
    axis: Axes,
    b: Array | None,
    keepdims: bool,
    return_sign: bool,
    where: Array | None,
    *,
    needs: Names,
) -> Gradients:
    if b is not None or return_sign:
        return {}
    # `exp(a - result)` would lose the digits that rounding took from a large result.
    axes = checks.axes(a, axis)
    terms, _ = _terms(a, axes, None, where)
    grad = grad if keepdims else lax.expand_dims(grad, axes)
    return {"a": masked(terms * (grad / terms.sum(axes, keepdims=True)), where, 0)}


@logsumexp.def_shape
def _logsumexp_shape(
    a: Spec, axis: Axes, b: Spec | None, keepdims: bool, return_sign: bool, where: Spec | None
) -> Spec | tuple[Spec, Spec]:
    checks.real(a=a, **checks.present(b=b))
    checks.flag(keepdims=keepdims, return_sign=return_sign)
    checks.boolean(**checks.present(where=where))
    checks.broadcasts_to(a.shape, "a's shape", **checks.present(b=b, where=where))
    result = Spec(reduced_shape(a, checks.axes(a, axis), keepdims), _result_dtype(a, b))
    return (result, result) if return_sign else result


@logsumexp.def_fold
def _logsumexp_fold(mapped: Names, a: Spec, axis: Axes, *_: object, **__: object) -> Fold:
    return {"axis": axes_behind_batch(a, axis)} if mapped == {"a"} else None
