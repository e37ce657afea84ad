"""Running sums and products, and sums by segment."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.call import Hook
from jprim.core.checks import Spec
from jprim.define import op, private_op
from jprim.ops._common import Gradients, Operand, fold_along_axis
from jprim.ops._costs import costs


@costs(1, 1)
@op(static=("axis", "dtype", "out"), widen=False)
def cumsum(a: Operand, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The sum of each element with those before it, as in `jax.numpy`.

    Args:
        a: An array. Half types are added up in float32 or wider.
        axis: None runs along the flattened array.
        dtype: What `a` is cast to first. By default that is its own type, or int for bool.
        out: Must be None, as in JAX.

    >>> print(cumsum(jnp.array([1, 2, 3])))
    [1 3 6]
    """
    return _running(lax.cumsum, lax.add, a, axis, result_dtype(a, dtype))


@costs(1, 3)
@op(static=("axis", "dtype", "out"), widen=False)
def cumprod(a: Operand, axis: int | None = None, dtype: Any = None, out: None = None) -> Array:
    """The product of each element with those before it. The arguments are those of `cumsum`.

    >>> print(cumprod(jnp.array([2, 3, 4])))
    [ 2  6 24]
    """
    return _running(lax.cumprod, lax.mul, a, axis, result_dtype(a, dtype))


@costs(4, 6)
@op(static=("axis", "dtype"), widen=False)
def logcumsumexp(x: Operand, axis: int | None = None, dtype: Any = None) -> Array:
    """`log(cumsum(exp(x)))` without overflow, as in Paddle. Integers give floats.

    The arguments are those of `cumsum`.

    >>> print(logcumsumexp(jnp.array([-jnp.inf, 1000.0, 900.0])))
    [ -inf 1000. 1000.]
    """
    return _running(
        lax.cumlogsumexp, jnp.logaddexp, x, axis, dtypes.inexact_dtype(result_dtype(x, dtype))
    )


def _running(scan: Hook, combine: Hook, x: Array, axis: int | None, dtype: Any) -> Array:
    x = dtypes.widened(dtypes.cast(x.ravel() if axis is None or not x.ndim else x, dtype))
    axis = (axis or 0) % x.ndim
    if scan is lax.cumsum or not jax.export.is_symbolic_dim(x.shape[axis]):
        return dtypes.cast(scan(x, axis), dtype)
    # JAX differentiates the others only along a known length.
    rows = jnp.moveaxis(x, axis, 0)
    first = jnp.full(rows.shape[1:], 1 if scan is lax.cumprod else -jnp.inf, x.dtype)
    _, totals = lax.scan(lambda total, row: (combine(total, row),) * 2, first, rows)
    return dtypes.cast(jnp.moveaxis(totals, 0, axis), dtype)


@cumsum.def_backward(saves=())
def _cumsum_backward(grad: Array, a: Spec, axis: int | None, *_: Any, **__: Any) -> Gradients:
    axis = axis if a.ndim else None
    return {"a": jnp.flip(cumsum(jnp.flip(grad, axis), axis), axis).reshape(a.shape)}


def result_dtype(x: Any, dtype: Any) -> Any:
    default = int if x.dtype == bool else x.dtype
    return jax.dtypes.canonicalize_dtype(default if dtype is None else dtype)


@private_op
def add_by_segment(totals: Array, ids: Array, values: Array, *, axis: int) -> Array:
    """Adds each row or column of `values`, which runs along `axis`, into a row of `totals`.

    `ids` is like `values`, or one vector for all. A value whose id is out of range is dropped.
    """

    def add(row: Array, ids: Array, values: Array) -> Array:
        return row.at[ids].add(values, mode="drop", wrap_negative_indices=False)

    return jax.vmap(add, (0, 1 - axis if ids.ndim == 2 else None, 1 - axis))(totals, ids, values)


def _running_shape(x: Spec, axis: int | None, dtype: Any) -> Spec:
    if dtype is not None:
        checks.number_dtype(dtype=dtype)
    if axis is not None:
        checks.whole_number(axis=axis)
        checks.axes(x, axis)
    is_flat = axis is None or not x.ndim
    return Spec((math.prod(x.shape),) if is_flat else x.shape, result_dtype(x, dtype))


def _cumulative_shape(a: Spec, axis: int | None, dtype: Any, out: None) -> Spec:
    checks.numeric(a=a)
    checks.one_of([None], out=out)
    return _running_shape(a, axis, dtype)


cumsum.def_shape(_cumulative_shape)
cumprod.def_shape(_cumulative_shape)


@logcumsumexp.def_shape
def _logcumsumexp_shape(x: Spec, axis: int | None, dtype: Any) -> Spec:
    checks.real(x=x)
    result = _running_shape(x, axis, dtype)
    return Spec(result.shape, dtypes.inexact_dtype(result.dtype))


for _op in (cumsum, cumprod, logcumsumexp):
    _op.def_fold(fold_along_axis)
