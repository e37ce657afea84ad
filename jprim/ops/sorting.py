"""Sorting and selection. Ties, NaN and the zeros go where JAX puts them."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.define import op, private_op
from jprim.ops._common import Fold, Names, axes_behind_batch, fold_along_axis, reduced_shape
from jprim.ops._costs import costs

METHODS = ("linear", "lower", "higher", "midpoint", "nearest")


@costs(1, 1)
@op(static=("axis",), widen=False)
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
) -> Array:
    """`a` in rising order along an axis, as in `jax.numpy`. NaN comes last, and -0 equals 0.

    Args:
        a: An array.
        axis: None sorts the flattened array.
        kind: Must be None, as in JAX. So must `order`.
        stable: Whether equal elements keep their order.
        descending: Whether the result is reversed.

    >>> print(sort(jnp.array([2.0, jnp.nan, -1.0])))
    [-1.  2. nan]
    """
    return jnp.sort(a, axis, stable=stable, descending=descending)


@costs(1, 0)
@op(static=("axis",), widen=False)
def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
    dtype: Any = None,
) -> Array:
    """The positions that would sort `a`, as in `jax.numpy`. The arguments are those of `sort`.

    A stable sort keeps ties in their order when it is descending too. `dtype` is the result's.

    >>> print(argsort(jnp.array([5, 9, 5]), descending=True))
    [1 0 2]
    """
    return jnp.argsort(a, axis, stable=stable, descending=descending, dtype=dtype)


@private_op
def sort_by_keys(keys: list[Array], others: list[Array], *, axis: int) -> list[Array]:
    """All the arrays, in the stable order of the first key, then the second, and so on."""
    return list(lax.sort([*keys, *others], axis, num_keys=len(keys)))


@costs(1, 1)
@op(static=("k",), widen=False)
def top_k(operand: ArrayLike, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest elements along an axis and their positions, as in `jax.lax`.

    The largest comes first, and among equals the earliest. Here -0 is below 0, and a NaN is beyond
    the infinity of its sign.

    >>> print(*top_k(jnp.array([3, 7, 1, 7]), 3))
    [7 7 3] [1 3 0]
    """
    values, positions = lax.top_k(operand, k, axis=axis)
    return values, positions


def total_order(x: Array) -> Array:
    """Integers that are in the order of `x`, where -0 is below 0 and a NaN goes by its sign."""
    if not dtypes.is_inexact(x.dtype):
        return x
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


@costs(1, 1)
@op(static=("axis", "out", "overwrite_input", "keepdims"), widen=False)
def median(
    a: ArrayLike,
    axis: Axes = None,
    out: None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Array:
    """The middle element, or the mean of the middle two, as in `jax.numpy`. Any NaN gives NaN.

    Args:
        a: An array. Integers give floats.
        axis: The axes to reduce. None is all of them.
        out: Must be None, as in JAX, and `overwrite_input` False.
        keepdims: Whether the reduced axes stay, with size 1.

    >>> print(median(jnp.array([9, 1, 4, 2])))
    3.0
    """
    return jnp.median(a, _for_jax(a, axis), keepdims=keepdims)


@costs(1, 1)
@op(static=("axis", "out", "overwrite_input", "method", "keepdims"), widen=False)
def quantile(
    a: ArrayLike,
    q: ArrayLike,
    axis: Axes = None,
    out: None = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: None = None,
) -> Array:
    """The value that a share `q` of the elements lie below, as in `jax.numpy`.

    Args:
        a: An array. Integers give floats, and any NaN gives NaN.
        q: A float from 0 to 1, or a vector of them, whose axis comes first in the result.
        axis: As for `median`, like `out`, `overwrite_input` and `keepdims`.
        method: What a quantile between two elements is: "linear", "lower", "higher", "midpoint"
            or "nearest".
        weights: Must be None: `jax.numpy.quantile` takes them.

    >>> print(quantile(jnp.array([0, 10, 20]), jnp.array([0.25, 1.0])))
    [ 5. 20.]
    """
    return jnp.quantile(a, q, _for_jax(a, axis), method=method, keepdims=keepdims)


def _for_jax(a: Any, axis: Axes) -> int | tuple[int, ...] | None:
    axes = checks.axes(a, axis)
    return None if len(axes) == a.ndim else axes[0] if len(axes) == 1 else axes


@costs(1, 0)
@op(static=("axis", "out", "keepdims"), widen=False)
def argmax(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """The position of the first NaN, or else of the first largest element, as in `jax.numpy`.

    Args:
        a: An array.
        axis: None searches the flattened array.
        out: Must be None, as in JAX.
        keepdims: Whether the axis stays, with size 1.

    >>> print(argmax(jnp.array([[1, 8, 8], [3, 2, 0]]), 1))
    [1 0]
    """
    return jnp.argmax(a, axis, keepdims=keepdims)


@costs(1, 0)
@op(static=("axis", "out", "keepdims"), widen=False)
def argmin(
    a: ArrayLike, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """The position of the first NaN, or else of the first least element. See `argmax`.

    >>> print(argmin(jnp.array([4, 1, 1])))
    1
    """
    return jnp.argmin(a, axis, keepdims=keepdims)


def _check_sort(a: Spec, axis: int | None, kind: Any, order: Any, **flags: bool) -> tuple[Any, ...]:
    """Returns the result's shape."""
    checks.numeric(a=a)
    checks.one_of([None], kind=kind, order=order)
    checks.flag(**flags)
    if axis is None:
        return (math.prod(a.shape),)
    checks.min_rank(1, "it needs an axis to be sorted along", a=a)
    checks.one_axis(a, axis)
    return a.shape


@sort.def_shape
def _sort_shape(a: Spec, axis: int | None, **options: Any) -> Spec:
    return Spec(_check_sort(a, axis, **options), a.dtype)


@argsort.def_shape
def _argsort_shape(a: Spec, axis: int | None, *, dtype: Any, **options: Any) -> Spec:
    dtype = int if dtype is None else dtype
    checks.number_dtype(dtype=dtype)
    return Spec(_check_sort(a, axis, **options), jax.dtypes.canonicalize_dtype(dtype))


@top_k.def_shape
def _top_k_shape(operand: Spec, k: int, *, axis: int) -> tuple[Spec, Spec]:
    checks.real(operand=operand)
    checks.min_rank(1, "it needs an axis to be searched along", operand=operand)
    axis = checks.one_axis(operand, axis)
    size = operand.shape[axis]
    checks.whole_number(0, math.inf if jax.export.is_symbolic_dim(size) else size, k=k)
    shape = (*operand.shape[:axis], k, *operand.shape[axis + 1 :])
    return Spec(shape, operand.dtype), Spec(shape, np.int32)


def _check_not_empty(a: Spec, axes: tuple[int, ...]) -> None:
    if any(a.shape[axis] == 0 for axis in axes):
        raise ValueError(f"a has shape {a.shape}, so there is no element to pick along {axes}.")


@median.def_shape
def _median_shape(a: Spec, axis: Axes, out: None, overwrite_input: bool, keepdims: bool) -> Spec:
    checks.real(a=a)
    checks.one_of([None], out=out)
    checks.one_of([False], overwrite_input=overwrite_input)
    checks.flag(keepdims=keepdims)
    _check_not_empty(a, axes := checks.axes(a, axis))
    return Spec(reduced_shape(a, axes, keepdims), dtypes.inexact_dtype(a.dtype))


@quantile.def_shape
def _quantile_shape(
    a: Spec,
    q: Spec,
    axis: Axes,
    out: None,
    overwrite_input: bool,
    method: str,
    keepdims: bool,
    *,
    weights: None,
) -> Spec:
    checks.floating(q=q)
    checks.one_of(METHODS, method=method)
    checks.one_of([None], weights=weights)
    if q.ndim > 1:
        raise ValueError(f"q has shape {q.shape}, but must be a number or a vector.")
    one = _median_shape(a, axis, out, overwrite_input, keepdims)
    return Spec((*q.shape, *one.shape), one.dtype)


def _position_shape(a: Spec, axis: int | None, out: None, keepdims: bool | None) -> Spec:
    checks.real(a=a)
    checks.one_of([None], out=out)
    checks.one_of([None, False, True], keepdims=keepdims)
    if axis is not None:
        checks.min_rank(1, "it needs an axis to be searched along", a=a)
        checks.one_axis(a, axis)
    _check_not_empty(a, axes := checks.axes(a, axis))
    return Spec(reduced_shape(a, axes, bool(keepdims)), jax.dtypes.canonicalize_dtype(int))


argmax.def_shape(_position_shape)
argmin.def_shape(_position_shape)

for _op in (sort, argsort, argmax, argmin):
    _op.def_fold(fold_along_axis)


@top_k.def_fold
def _top_k_fold(mapped: Names, operand: Spec, k: int, *, axis: int) -> Fold:
    return fold_along_axis(mapped, operand, axis)


@median.def_fold
def _median_fold(mapped: Names, a: Spec, axis: Axes, *_: Any, **__: Any) -> Fold:
    return {"axis": axes_behind_batch(a, axis)} if a.ndim else None


@quantile.def_fold
def _quantile_fold(mapped: Names, a: Spec, q: Spec, axis: Axes, *_: Any, **__: Any) -> Fold:
    return _median_fold(mapped, a, axis) if mapped == {"a"} and not q.ndim else None
