"""Kernels for sorting and selection. Those that sort work along the last axis."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.kernels.cpu import batches, library, limits
from jprim.ops import sorting
from jprim.ops._common import floated, reduced_shape

ORDERED = (
    *("float32", "float64", "bfloat16", "float16"),
    *("int16", "int32", "int64", "uint16", "uint32", "uint64"),
)
# Sorting is faster than selecting where more than one element in so many is wanted.
_FEW_OF_MANY = 32
# But it takes more calls, which an array of fewer elements does not repay.
_SMALL = 2**9
# XLA's own loop over an axis is as fast below so many elements, or so many columns beside it.
_SHORTEST_ROW, _FEWEST_COLUMNS = 64, 8
# Likewise for its sorts.
_SHORTEST_SORT = 5


def _fits(a: Spec, *_: Any, **__: Any) -> str | None:
    if not 0 < a.size < 2**31:
        return f"the array has {a.size} elements, and the kernel takes from 1 to 2^31"
    return limits.of_types(ORDERED, a=a)


def _keys_fit(*keys: Spec) -> str | None:
    specs = (Spec(key.shape, _key_dtype(key.dtype)) for key in keys)
    return next(filter(None, map(_fits, specs)), None)


def _key_dtype(dtype: Any) -> Any:
    return np.int16 if dtype in ("bool", "int8", "uint8") else dtype


def _batch(a: Spec, axis: Axes, *_: Any, **__: Any) -> set[str] | None:
    return batches.rows(a, axis=axis) and {"a"}


def _long_enough(length: int) -> str | None:
    return "XLA is as fast on rows as short" if length < _SHORTEST_SORT else None


def _wins(a: Spec, axis: Axes, *_: Any, **__: Any) -> str | None:
    return _long_enough(math.prod(a.shape[axis] for axis in checks.axes(a, axis)))


def _as_rows(a: Array, axis: int | None) -> Array:
    return a.ravel() if axis is None else jnp.moveaxis(a, axis, -1)


def _from_rows(rows: Array, axis: int | None) -> Array:
    return jnp.moveaxis(rows, -1, axis or 0)


def _order(*keys: Array) -> Array:
    wide = (dtypes.cast(key, _key_dtype(key.dtype)) for key in keys)
    return library.call("argsort", Spec(keys[0].shape, np.int32), *wide)


def _reordered(x: Array, order: Array) -> Array:
    if str(x.dtype) in ORDERED:
        return library.call("reorder", x, x, order)
    return jnp.take_along_axis(x, order, -1, mode="promise_in_bounds")


@sorting.sort.def_kernel(fits=_fits, wins=_wins, batch=_batch)
def _sort(a: Array, axis: int | None, *, descending: bool, **_: Any) -> Array:
    rows = library.call("sort", rows := _as_rows(a, axis), rows)
    return _from_rows(rows[..., ::-1] if descending else rows, axis)


@sorting.argsort.def_kernel(fits=lambda a, *_, **__: _keys_fit(a), wins=_wins, batch=_batch)
def _argsort(a: Array, axis: int | None, *, descending: bool, dtype: Any, **_: Any) -> Array:
    rows = _as_rows(a, axis)
    # Reversed twice, ties keep their order.
    order = rows.shape[-1] - 1 - _order(rows[..., ::-1])[..., ::-1] if descending else _order(rows)
    return _from_rows(order, axis).astype(jax.dtypes.canonicalize_dtype(dtype or int))


@sorting.sort_by_keys.def_kernel(
    fits=lambda keys, *_, **__: _keys_fit(*keys), wins=lambda keys, _, axis: _wins(keys[0], axis)
)
def _sort_by_keys(keys: list[Array], others: list[Array], *, axis: int) -> list[Array]:
    order = _order(*(_as_rows(key, axis) for key in keys))
    return [_from_rows(_reordered(_as_rows(x, axis), order), axis) for x in (*keys, *others)]


def _top_k_fits(operand: Spec, k: int, **_: Any) -> str | None:
    return _fits(operand) if k else "k is 0"


def _top_k_wins(operand: Spec, k: int, *, axis: int) -> str | None:
    # XLA has a routine of its own for float32, and sorts any other type.
    if operand.dtype == np.float32 and operand.shape[axis] < _SHORTEST_ROW // 2:
        return "XLA is as fast on rows as short"
    return _wins(operand, axis)


def _top_k_batch(operand: Spec, k: int, *, axis: int) -> set[str] | None:
    return batches.rows(operand, axis=axis) and {"operand"}


@sorting.top_k.def_kernel(fits=_top_k_fits, wins=_top_k_wins, batch=_top_k_batch)
def _top_k(operand: Array, k: int, *, axis: int) -> tuple[Array, Array]:
    rows = _as_rows(operand, axis)
    if k * _FEW_OF_MANY <= rows.shape[-1] or rows.size < _SMALL:
        shape = (*rows.shape[:-1], k)
        found = library.call("top_k", (Spec(shape, rows.dtype), Spec(shape, np.int32)), rows)
    else:
        order = _order(~sorting.total_order(rows))
        found = _reordered(rows, order)[..., :k], order[..., :k]
    return _from_rows(found[0], axis), _from_rows(found[1], axis)


def _select_fits(a: Spec, *_: Any, **__: Any) -> str | None:
    return _fits(Spec(a.shape, dtypes.inexact_dtype(a.dtype)))


def _quantile_fits(a: Spec, q: Spec, *_: Any, **__: Any) -> str | None:
    return _select_fits(a) if q.size else "q is empty"


@sorting.median.def_kernel(fits=_select_fits, wins=_wins, batch=_batch)
def _median(a: Array, axis: Axes, out: None, overwrite_input: bool, keepdims: bool) -> Array:
    return _quantile(a, jnp.asarray(0.5), axis, out, overwrite_input, "midpoint", keepdims)


@sorting.quantile.def_kernel(fits=_quantile_fits, wins=lambda a, q, axis, *_, **__: _wins(a, axis))
def _quantile(
    a: Array,
    q: Array,
    axis: Axes,
    out: None,
    overwrite_input: bool,
    method: str,
    keepdims: bool,
    **_: Any,
) -> Array:
    a, q, axes = floated(a), dtypes.widened(jnp.asarray(q)), checks.axes(a, axis)
    length = math.prod(a.shape[axis] for axis in axes)
    rows = sorting.as_rows(a, axes).reshape(-1, length)
    # In q's type, and so with the roundings that JAX has.
    place = q.reshape(-1, 1) * (lax.convert_element_type(length, q.dtype) - 1)
    below, above = jnp.floor(place), jnp.ceil(place)
    ranks = jnp.concatenate([below, above], 1).astype(np.int32).ravel()
    found = library.call("select", Spec((len(rows), len(ranks)), a.dtype), rows, ranks)
    found = dtypes.widened(found.T)
    low, high, weight = found[::2], found[1::2], place - below
    between = {
        "linear": lambda: low.astype(q.dtype) * (1 - weight) + high.astype(q.dtype) * weight,
        "lower": lambda: low,
        "higher": lambda: high,
        "midpoint": lambda: (low + high) * 0.5,
        "nearest": lambda: jnp.where(weight <= 0.5, low, high),
    }[method]()
    return between.astype(a.dtype).reshape((*q.shape, *reduced_shape(a, axes, keepdims)))


def around(a: Array | Spec, axis: int | None) -> tuple[int, int, int]:
    """The number of elements before an axis, along it, and after it."""
    if axis is None or not a.ndim:
        return 1, a.size, 1
    axis %= a.ndim
    return math.prod(a.shape[:axis]), a.shape[axis], math.prod(a.shape[axis + 1 :])


def _extreme_wins(a: Spec, axis: int | None, *_: Any, **__: Any) -> str | None:
    length, columns = around(a, axis)[1:]
    if (length < _SHORTEST_ROW) if columns == 1 else (columns < _FEWEST_COLUMNS):
        return "XLA is as fast on rows as short, or columns as few"
    return None


def _extreme(is_least: bool, a: Array, axis: int | None, out: None, keepdims: bool) -> Array:
    shape = around(a, axis)
    found = Spec(shape[::2], np.int32)
    positions = library.call("arg_extreme", found, a.reshape(shape), is_least=is_least)
    return positions.astype(int).reshape(reduced_shape(a, checks.axes(a, axis), bool(keepdims)))


for _op, _is_least in (sorting.argmax, False), (sorting.argmin, True):
    _kernel = functools.wraps(_extreme)(functools.partial(_extreme, _is_least))
    _op.def_kernel(_kernel, fits=_fits, wins=_extreme_wins, batch=_batch)

limits.replace_calls(
    sorting.sort,
    sorting.argsort,
    sorting.sort_by_keys,
    sorting.top_k,
    sorting.median,
    sorting.quantile,
)
