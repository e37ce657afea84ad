"""Sorting and selection. Ties, NaN and the zeros go where JAX puts them."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.define import op, private_op
from jprim.lowering.target import Target
from jprim.ops._common import (
    Fold,
    Gradients,
    Names,
    Operand,
    axes_behind_batch,
    fold_along_axis,
    other_axes,
    reduced_shape,
    sharded_as,
)
from jprim.ops._costs import costs

METHODS = ("linear", "lower", "higher", "midpoint", "nearest")


@costs(1, 1)
@op(static=("axis",), widen=False)
def sort(
    a: Operand,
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
    ordered = functools.partial(jnp.sort, axis=axis, stable=stable, descending=descending)
    return sharded_as(a, _but(a, axis), ordered)(a)


@costs(1, 0)
@op(static=("axis",), widen=False)
def argsort(
    a: Operand,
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
def top_k(operand: Operand, k: int, *, axis: int = -1) -> tuple[Array, Array]:
    """The `k` largest elements along an axis and their positions, as in `jax.lax`.

    The largest comes first, and among equals the earliest. Here -0 is below 0, and a NaN is beyond
    the infinity of its sign.

    >>> print(*top_k(jnp.array([3, 7, 1, 7]), 3))
    [7 7 3] [1 3 0]
    """
    largest = functools.partial(lax.top_k, k=k, axis=axis)
    values, positions = sharded_as(operand, _but(operand, axis), largest)(operand)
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
    a: Operand,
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
    return _quantile(a, jnp.asarray(0.5), axis, "midpoint", keepdims)


@costs(1, 1)
@op(static=("axis", "out", "overwrite_input", "method", "keepdims"), widen=False)
def quantile(
    a: Operand,
    q: Operand,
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
    return _quantile(a, dtypes.widened(q), axis, method, keepdims)


def _quantile(a: Array, q: Array, axis: Axes, method: str, keepdims: bool) -> Array:
    axes = checks.axes(a, axis)

    def along_rows(a: Array, q: Array) -> Array:
        result = jnp.quantile(as_rows(dtypes.widened(a), axes), q, -1, method=method)
        result = dtypes.cast(result, dtypes.inexact_dtype(a.dtype))
        return result.reshape((*q.shape, *reduced_shape(a, axes, keepdims)))

    kept = [None if x in axes else x for x in range(a.ndim) if keepdims or x not in axes]
    return sharded_as(a, [*[None] * q.ndim, *kept], along_rows)(a, q)


def as_rows(a: Array, axes: tuple[int, ...]) -> Array:
    """`a`, with these axes as its last one."""
    length = math.prod(a.shape[axis] for axis in axes)
    return a.transpose((*other_axes(a, axes), *axes)).reshape((*reduced_shape(a, axes), length))


def _but(a: Array, axis: int | None) -> list[int | None]:
    """The axes of `a`, with None for the one that is sorted."""
    return [None] if axis is None else [None if x == axis % a.ndim else x for x in range(a.ndim)]


@costs(1, 0)
@op(static=("axis", "out", "keepdims"), widen=False)
def argmax(
    a: Operand, axis: int | None = None, out: None = None, keepdims: bool | None = None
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
    a: Operand, axis: int | None = None, out: None = None, keepdims: bool | None = None
) -> Array:
    """The position of the first NaN, or else of the first least element. See `argmax`.

    >>> print(argmin(jnp.array([4, 1, 1])))
    1
    """
    return jnp.argmin(a, axis, keepdims=keepdims)


@sort.def_backward
def _sort_backward(
    grad: Array, a: Array, axis: int | None, *, descending: bool, **_: Any
) -> Gradients:
    positions = argsort(a, axis)
    positions = jnp.flip(positions, axis) if descending else positions
    return {"a": _put_back(grad, positions, grad, axis or 0).reshape(a.shape)}


@top_k.def_backward(saves=("operand", "output"))
def _top_k_backward(
    grad: Any, operand: Array, k: int, *, axis: int, output: Any, **_: Any
) -> Gradients:
    return {"operand": _put_back(grad[0], output[1], operand, axis)}


def _put_back(values: Array, positions: Array, like: Array, axis: int) -> Array:
    """Zeros `like` an array, with the values at their positions along an axis."""

    def put(values: Array, positions: Array) -> Array:
        def row(values: Array, positions: Array) -> Array:
            zeros = jnp.zeros(like.shape[axis], values.dtype)
            return zeros.at[positions].add(values, unique_indices=True, mode="promise_in_bounds")

        rows = jnp.vectorize(row, signature="(k),(k)->(n)")
        return jnp.moveaxis(
            rows(*(jnp.moveaxis(x, axis, -1) for x in (values, positions))), -1, axis
        )

    return sharded_as(values, _but(values, axis), put)(values, positions)


def _top_k_is_split(operand: Spec, k: int, *, axis: int, target: Target) -> str | None:
    return None if target.partitioned else "XLA's own is faster on one device"


@top_k.def_form(fits=_top_k_is_split)
def _top_k_by_sorting(operand: Array, k: int, *, axis: int) -> tuple[Array, Array]:
    """XLA gathers all shards for its own top k, but not for a sort."""
    axis %= operand.ndim
    sharding = jax.typeof(operand).sharding
    places = lax.broadcasted_iota(
        np.int32, operand.shape, axis, out_sharding=sharding if any(sharding.spec) else None
    )
    _, *ordered = lax.sort((~total_order(operand), operand, places), axis)
    values, positions = (lax.slice_in_dim(x, 0, k, axis=axis) for x in ordered)
    return values, positions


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
