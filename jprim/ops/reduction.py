"""Reductions."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.define import op
from jprim.ops._common import Operand, floated, masked, reduced_shape
from jprim.ops._costs import costs


def _checked_shape(
    x: Spec, axis: Axes, keepdims: bool, where: Spec | None = None
) -> tuple[Any, ...]:
    checks.boolean(**checks.present(where=where))
    checks.broadcasts_to(x.shape, "x's shape", **checks.present(where=where))
    checks.flag(keepdims=keepdims)
    return reduced_shape(x, checks.axes(x, axis), keepdims)


@costs(1, 1)
@op(name="mean")
def _mean(x: Operand, where: Operand | None, *, axis: Axes, dtype: Any, keepdims: bool) -> Array:
    result = _mean_dtype(x, dtype)
    where = None if where is None else jnp.broadcast_to(where, x.shape)
    wide = jnp.mean(
        x, checks.axes(x, axis), dtypes.compute_dtype(result), keepdims=keepdims, where=where
    )
    return dtypes.cast(wide, result)


@_mean.def_shape
def _mean_shape(x: Spec, where: Spec | None, *, axis: Axes, dtype: Any, keepdims: bool) -> Spec:
    checks.numeric(x=x)
    return Spec(_checked_shape(x, axis, keepdims, where), _mean_dtype(x, dtype))


def _mean_dtype(x: Array | Spec, dtype: Any) -> Any:
    if dtype is None:
        return dtypes.inexact_dtype(x.dtype)
    checks.number_dtype(dtype=dtype)
    return jax.dtypes.canonicalize_dtype(dtype)


@_mean.def_front
def mean(
    x: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: ArrayLike | None = None,
) -> Array:
    """The mean of `x`, as in `jax.numpy`. The mean of nothing is NaN.

    Args:
        x: An array. Integers give floats, and half types are summed in float32.
        axis: The axes to reduce. None is all of them, and `()` is none.
        dtype: The type of the result.
        keepdims: Whether the reduced axes stay, with size 1.
        where: A boolean mask that broadcasts to `x`. Only True elements count.

    >>> print(mean(jnp.array([[1, 2], [3, 8]]), axis=1))
    [1.5 5.5]
    """
    return _mean(x, where, axis=axis, dtype=dtype, keepdims=keepdims)


@costs(1, 1)
@op(name="any", widen=False)
def _any(x: Operand, where: Operand | None, *, axis: Axes, keepdims: bool) -> Array:
    is_set = masked(jnp.asarray(x).astype(bool), where, False)
    return is_set.any(checks.axes(x, axis), keepdims=keepdims)


@_any.def_shape
def _any_shape(x: Spec, where: Spec | None, *, axis: Axes, keepdims: bool) -> Spec:
    checks.numeric(x=x)
    return Spec(_checked_shape(x, axis, keepdims, where), np.bool_)


@_any.def_front
def any(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike | None = None
) -> Array:
    """Whether any element of `x` is not zero, as in `jax.numpy`. Of nothing, it is False.

    Args:
        x: An array. NaN is not zero.
        axis: The axes to reduce. None is all of them, and `()` is none.
        keepdims: Whether the reduced axes stay, with size 1.
        where: A boolean mask that broadcasts to `x`. Only True elements count.

    >>> print(any(jnp.array([[0, 2], [0, 0]]), axis=1))
    [ True False]
    """
    return _any(x, where, axis=axis, keepdims=keepdims)


@costs(1, 1)
@op(widen=False)
def equal_all(x: ArrayLike, y: ArrayLike) -> Array:
    """Whether `x` and `y` have the same shape and the same elements, as a 0-d array.

    Nothing is broadcast, and NaN is not equal to itself. Dtypes are promoted as in `jax.numpy`.

    >>> print(equal_all(jnp.ones(2), jnp.ones(2)), equal_all(jnp.ones(2), jnp.ones(1)))
    True False
    """
    x, y = jnp.asarray(x), jnp.asarray(y)
    if x.shape == y.shape and {x.dtype.kind, y.dtype.kind} == {"i", "u"}:
        # Promotion can wrap a large unsigned value onto a negative one.
        return jnp.all((x == y) & ((x < 0) == (y < 0)))
    return jnp.array_equal(x, y)


@equal_all.def_shape
def _equal_all_shape(x: Spec, y: Spec) -> Spec:
    checks.numeric(x=x, y=y)
    if x.ndim == y.ndim and x.shape != y.shape:
        gaps = (a - b for a, b in zip(x.shape, y.shape, strict=True) if a != b)
        if all(map(jax.export.is_symbolic_dim, gaps)):
            raise ValueError(
                f"x has shape {x.shape} and y has shape {y.shape}, whose symbolic sizes may or may "
                "not match: use one symbol for sizes that are equal."
            )
    return Spec((), np.bool_)


@costs(2, 2)
@op(static="axis")
def squared_l2_norm(x: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The sum of the squares of `x`.

    Args:
        x: A real array. Integers give floats, and half types are summed in float32.
        axis: The axes to reduce. None is all of them, and `()` is none.
        keepdims: Whether the reduced axes stay, with size 1.

    >>> print(squared_l2_norm(jnp.array([3.0, -4.0])))
    25.0
    """
    x = floated(x)
    return jnp.sum(x * x, checks.axes(x, axis), keepdims=keepdims)


@squared_l2_norm.def_shape
def _vector_norm_shape(x: Spec, axis: Axes, *, keepdims: bool) -> Spec:
    checks.real(x=x)
    return Spec(_checked_shape(x, axis, keepdims), dtypes.inexact_dtype(x.dtype))


@costs(3, 3)
@op(static=("p", "axis"))
def p_norm(x: ArrayLike, p: float = 2.0, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """The vector norm `sum(abs(x) ** p) ** (1 / p)`, without overflow or underflow on the way.

    The gradient is 0 at an element that is 0. For an infinite `p`, ties share it equally.

    Args:
        x: A real array. Integers give floats, and half types are summed in float32.
        p: Any number. 0 counts the elements that are not zero. `inf` gives the largest magnitude,
            and `-inf` the smallest.
        axis: The axes that make up one vector. None is all of them. Two axes are not a matrix.
        keepdims: Whether the reduced axes stay, with size 1.

    >>> print(p_norm(jnp.array([5e19, 12e19])))
    1.3e+20
    """
    x = floated(x)
    axes = checks.axes(x, axis)
    norm = _p_norm(x, float(p), axes)
    return norm if keepdims else norm.squeeze(axes)


@p_norm.def_shape
def _p_norm_shape(x: Spec, p: float, axis: Axes, *, keepdims: bool) -> Spec:
    checks.number(p=p)
    return _vector_norm_shape(x, axis, keepdims=keepdims)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _p_norm(x: Array, p: float, axes: tuple[int, ...]) -> Array:
    return _norm_and_slopes(x, p, axes)[0]


@_p_norm.defjvp
def _p_norm_jvp(
    p: float, axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    _, slopes = _norm_and_slopes(x, p, axes)
    return _p_norm(x, p, axes), jnp.sum(tangent * slopes, axes, keepdims=True)


def euclidean_norm(x: Array, axes: tuple[int, ...]) -> Array:
    return _p_norm(x, 2.0, axes)


def _norm_and_slopes(x: Array, p: float, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """The norm with `axes` kept, and its derivative with respect to each element."""
    total = functools.partial(jnp.sum, axis=axes, keepdims=True)
    size, sign = jnp.abs(x), jnp.sign(x)
    if p == 0:
        return total(jnp.abs(sign)), jnp.zeros_like(x)
    if p == 1:
        return total(size), sign
    # The magnitude whose term is the largest.
    extreme, initial = (jnp.max, 0.0) if p > 0 else (jnp.min, math.inf)
    peak = extreme(lax.stop_gradient(size), axes, keepdims=True, initial=initial)
    if math.isinf(p):
        ties = (size == peak).astype(x.dtype)
        return peak, sign * ties / total(ties)
    return _euclidean_norm(x, peak, axes) if p == 2 else _power_norm(x, peak, p, axes)


def _euclidean_norm(x: Array, peak: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    # Scaling by a power of two rounds nothing, and brings the squares of any row into range.
    limits = jnp.finfo(x.dtype)
    large = 2.0 ** (limits.maxexp * 5 // 16)
    factor = jnp.where(
        peak > large, large**-2, jnp.where(peak < 1 / large, large**2, jnp.ones_like(peak))
    )
    scaled = jnp.clip(x, limits.min, limits.max) * factor
    root = jnp.sqrt(jnp.where(peak == 0, 1, jnp.sum(scaled * scaled, axes, keepdims=True)))
    return jnp.where((peak == 0) | (peak == jnp.inf), peak, root / factor), scaled / root


def _power_norm(x: Array, peak: Array, p: float, axes: tuple[int, ...]) -> tuple[Array, Array]:
    size, is_zero = jnp.abs(x), x == 0
    if 0 < p < 1:
        # These powers lie nearer to 1 than x does, so they are in range as they are.
        unit, divisor = jnp.ones_like(peak), jnp.ones_like(x)
    else:
        # This equals the peak. XLA would divide by the peak itself through a rounded reciprocal.
        unit, divisor = peak, (jnp.maximum if p > 0 else jnp.minimum)(lax.stop_gradient(size), peak)
    is_indefinite = is_zero | ((size == jnp.inf) & (divisor == jnp.inf))
    ratio = jnp.where(is_indefinite, 1, size) / jnp.where(is_indefinite, 1, divisor)
    total = jnp.where(is_zero, 0 if p > 0 else jnp.inf, ratio**p).sum(axes, keepdims=True)
    slopes = jnp.sign(x) * ratio ** (p - 1) * jnp.where(total == 0, 1, total) ** (1 / p - 1)
    return unit * total ** (1 / p), jnp.where(is_zero, 0, slopes)
