"""Reductions."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jprim import checks, dtypes
from jprim.checks import Axes, Spec
from jprim.define import op
from jprim.ops._common import Operand, reduced_shape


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
    checks.boolean(**checks.present(where=where))
    checks.broadcasts_to(x.shape, "x's shape", **checks.present(where=where))
    checks.flag(keepdims=keepdims)
    return Spec(reduced_shape(x, checks.axes(x, axis), keepdims), _mean_dtype(x, dtype))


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
