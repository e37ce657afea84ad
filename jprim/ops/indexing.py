"""Look-ups by index. No index wraps, clamps or reaches out of bounds."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jprim.core import checks, dtypes
from jprim.core.call import Cost
from jprim.core.checks import Spec
from jprim.define import op
from jprim.ops._common import Fold, Gradients, Names, Operand, masked, wide_indices
from jprim.ops._costs import costs
from jprim.ops._products import check_out_sharding
from jprim.ops.layout import inserted, new_axis, requested_dtype
from jprim.rules.sharding import explicit_sharding


@op(name="embedding", widen=False)
def _embedding(
    ids: Operand, table: Operand, *, padding_idx: int | None, out_sharding: Any
) -> Array:
    return _look_up(ids, table, padding_idx, out_sharding)


def _look_up(ids: Array, table: Array, padding_idx: int | None, out_sharding: Any) -> Array:
    rows = _take_slices(table, ids, 0, out_sharding)
    if padding_idx is None:
        return rows
    padding = int(padding_idx) + (table.shape[0] if padding_idx < 0 else 0)
    return masked(rows, (wide_indices(ids) != padding)[..., None], jnp.zeros((), table.dtype))


@_embedding.def_shape
def _embedding_shape(ids: Spec, table: Spec, *, padding_idx: int | None, out_sharding: Any) -> Spec:
    checks.integer(ids=ids)
    checks.numeric(table=table)
    checks.rank(2, "[rows, features]", table=table)
    if padding_idx is not None:
        checks.position(table.shape[0], padding_idx=padding_idx)
    shape = (*ids.shape, table.shape[1])
    check_out_sharding(out_sharding, shape)
    return Spec(shape, table.dtype)


@_embedding.def_cost
def _look_up_cost(result: Spec, ids: Spec, *_: Any, **__: Any) -> Cost:
    """Of a table, only what is looked up is read."""
    return Cost(
        0, result.size, ids.size * ids.dtype.itemsize + 2 * result.size * result.dtype.itemsize
    )


@_embedding.def_fold
def _embedding_fold(
    mapped: Names, ids: Spec, table: Spec, *, padding_idx: int | None, out_sharding: Any
) -> Fold:
    return {} if mapped == {"ids"} and out_sharding is None else None


# Only the table's type is read, which holds its sharding.
@_embedding.def_backward
def embedding_backward(
    grad: Array,
    ids: Array,
    table: Array,
    *,
    needs: Names,
    padding_idx: int | None,
    out_sharding: Any,
) -> Gradients:
    _, pullback = jax.vjp(lambda table: _look_up(ids, table, padding_idx, out_sharding), table)
    return {"table": pullback(grad)[0]}


@_embedding.def_front
def embedding(
    ids: ArrayLike, table: ArrayLike, *, padding_idx: int | None = None, out_sharding: Any = None
) -> Array:
    """Looks up a row of `table` for each id.

    Ids never wrap or clamp. A bad one on the host raises IndexError. Traced, or on an accelerator,
    it gives NaN (the dtype's minimum for an integer table) and adds nothing to the gradient.

    Args:
        ids: Integers from 0 to below the number of rows.
        table: [rows, features]. The gradient of a half-precision table is summed in float32.
        padding_idx: A row that reads as zeros and gets no gradient. -1 is the last row.
        out_sharding: The result's sharding. By default it follows `ids` and the table's features.

    >>> print(embedding(jnp.array([2, 0]), jnp.arange(6.0).reshape(3, 2)))
    [[4. 5.]
     [0. 1.]]
    """
    if checks.rank_of(table) == 2:
        checks.host_indices(jnp.shape(table)[0], "rows in table", ids=ids)
    return _embedding(ids, table, padding_idx=padding_idx, out_sharding=out_sharding)


@op(name="index_select", widen=False)
def _index_select(x: Operand, index: Operand, *, axis: int) -> Array:
    return _take_slices(x, index, checks.one_axis(x, axis))


@_index_select.def_shape
def _index_select_shape(x: Spec, index: Spec, *, axis: int) -> Spec:
    checks.numeric(x=x)
    checks.min_rank(1, "one axis is indexed", x=x)
    checks.integer(index=index)
    return Spec(_slices_shape(x, index, checks.one_axis(x, axis)), x.dtype)


_index_select.def_cost(lambda result, x, index, **_: _look_up_cost(result, index))


@_index_select.def_fold
def _index_select_fold(mapped: Names, x: Spec, index: Spec, *, axis: int) -> Fold:
    axis = checks.one_axis(x, axis)
    if mapped == {"x"}:
        return {"axis": axis + 1}
    return {} if mapped == {"index"} and axis == 0 else None


@_index_select.def_front
def index_select(x: ArrayLike, index: ArrayLike, *, axis: int = 0) -> Array:
    """Picks a slice of `x` along `axis` for each index.

    A bad index, which a negative one is, raises or gives NaN as in `embedding`.

    Args:
        x: An array. The gradients of a repeated index are summed in at least float32.
        index: Integers of any shape, whose axes take the place of `axis` in the result.
        axis: The axis of `x` that is indexed.

    >>> print(index_select(jnp.arange(6).reshape(2, 3), jnp.array([2, 0]), axis=1))
    [[2 0]
     [5 3]]
    """
    if checks.rank_of(x):
        size = jnp.shape(x)[checks.one_axis(x, axis)]
        checks.host_indices(size, f"slices of x along axis {axis}", index=index)
    return _index_select(x, index, axis=axis)


@op(name="index_sample", widen=False)
def _index_sample(x: Operand, index: Operand) -> Array:
    sharding = None
    if some_sharding := explicit_sharding(index) or explicit_sharding(x):
        own_parts = _parts(index)
        row_parts = (*_unless_taken(_parts(x)[:-1], own_parts), None)
        parts = (own or other for own, other in zip(own_parts, row_parts, strict=True))
        sharding = some_sharding.update(spec=PartitionSpec(*parts))
    gather = functools.partial(_gather_elements, sharding=sharding)
    return _take(gather, x, _gatherable(index, x.shape[-1]))


@_index_sample.def_shape
def _index_sample_shape(x: Spec, index: Spec) -> Spec:
    checks.numeric(x=x)
    checks.integer(index=index)
    checks.min_rank(1, "the last axis is a row", x=x, index=index)
    because = f"x has shape {x.shape}: all of their sizes but the last must match"
    checks.shape((*x.shape[:-1], index.shape[-1]), because, index=index)
    return Spec(index.shape, x.dtype)


@_index_sample.def_fold
def _index_sample_fold(mapped: Names, x: Spec, index: Spec) -> Fold:
    return {} if mapped == {"x", "index"} else None


_index_sample.def_cost(lambda result, x, index: _look_up_cost(result, index))


@_index_sample.def_front
def index_sample(x: ArrayLike, index: ArrayLike) -> Array:
    """Picks elements from each row of `x`, by that row's own indices.

    A bad index, which a negative one is, raises or gives NaN as in `embedding`.

    Args:
        x: [..., columns]. The gradients of a repeated index are summed in at least float32.
        index: [..., picks], integers. The result has this shape.

    >>> print(index_sample(jnp.arange(6).reshape(2, 3), jnp.array([[2, 2], [0, 1]])))
    [[2 2]
     [3 4]]
    """
    if checks.rank_of(x):
        checks.host_indices(jnp.shape(x)[-1], "elements in a row of x", index=index)
    return _index_sample(x, index)


@costs(1, 1)
@op(name="one_hot", widen=False)
def _one_hot(x: Operand, *, num_classes: Any, dtype: Any, axis: int, strict: bool) -> Array:
    axis, dtype = new_axis(x.ndim, axis), requested_dtype(dtype)
    x = lax.expand_dims(wide_indices(x), [axis])
    classes = lax.broadcasted_iota(x.dtype, inserted((1,) * (x.ndim - 1), axis, num_classes), axis)
    one, rest = jnp.ones((), dtype), jnp.zeros((), dtype)
    if strict:
        rest = jnp.where(_in_range(x, num_classes), rest, jnp.asarray(_missing_value(dtype), dtype))
    return jnp.where(x == classes, one, rest)


@_one_hot.def_shape
def _one_hot_shape(x: Spec, *, num_classes: Any, dtype: Any, axis: int, strict: bool) -> Spec:
    checks.integer(x=x)
    return Spec(inserted(x.shape, new_axis(x.ndim, axis), num_classes), requested_dtype(dtype))


@_one_hot.def_fold
def _one_hot_fold(mapped: Names, x: Spec, *, axis: int, **_: Any) -> Fold:
    return {"axis": new_axis(x.ndim, axis) + 1}


@_one_hot.def_front
def one_hot(
    x: ArrayLike,
    num_classes: int,
    *,
    dtype: DTypeLike | None = None,
    axis: int = -1,
    strict: bool = True,
) -> Array:
    """Turns each class number into a vector that is 1 at that place and 0 elsewhere.

    Args:
        x: Integers from 0 to below `num_classes`.
        num_classes: The length of each vector. It may be a symbolic size.
        dtype: The result's type, by default JAX's default float.
        axis: Where the vectors' axis is in the result.
        strict: Whether a number outside the classes is a fault. On the host it raises IndexError.
            Traced, or on an accelerator, its vector is NaN (the minimum of an integer `dtype`).
            With False its vector is zeros, as in `jax.nn.one_hot`.

    >>> print(one_hot(jnp.array([2, -1]), 3, strict=False))
    [[0. 0. 1.]
     [0. 0. 0.]]
    """
    checks.flag(strict=strict)
    largest = np.iinfo(np.int32).max
    if checks.rank_of(num_classes) == 0 and not isinstance(num_classes, jax.core.Tracer):
        checks.integer(num_classes=Spec((), jax.typeof(num_classes).dtype))
        num_classes = np.asarray(num_classes).item()
    if not jax.export.is_symbolic_dim(num_classes):
        checks.whole_number(0, largest, num_classes=num_classes)
        num_classes = int(num_classes)
    if strict:
        checks.host_indices(num_classes, "classes", x=x)
    elif type(x) is int:
        x = x if 0 <= x <= largest else -1
    elif isinstance(x, (np.ndarray, np.generic)) and x.dtype.kind in "iu" and x.itemsize > 4:
        # JAX would narrow 2**32 + 1 to class 1.
        x = np.where((x >= 0) & (x <= largest), x.astype(np.int64), -1)
    dtype = float if dtype is None else dtype
    return _one_hot(x, num_classes=num_classes, dtype=dtype, axis=axis, strict=strict)


def _take_slices(x: Array, indices: Array, axis: int, sharding: Any = None) -> Array:
    if sharding is None and (sharding := explicit_sharding(indices) or explicit_sharding(x)):
        parts = _unless_taken(_parts(x), _parts(indices))
        spec = PartitionSpec(*parts[:axis], *_parts(indices), *parts[axis + 1 :])
        sharding = sharding.update(spec=spec)
    gather = functools.partial(_gather_slices, axis=axis, sharding=sharding)
    return _take(gather, x, _gatherable(indices, x.shape[axis]))


def _slices_shape(x: Array | Spec, indices: Array | Spec, axis: int) -> tuple[Any, ...]:
    return (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])


def _gather_slices(x: Array, indices: Array, fill: Any, *, axis: int, sharding: Any) -> Array:
    if x.shape[axis] == 0:
        return jnp.full(_slices_shape(x, indices, axis), fill, x.dtype)
    return x.at[(*[slice(None)] * axis, indices)].get(
        mode="fill", fill_value=fill, wrap_negative_indices=False, out_sharding=sharding
    )


def _gather_elements(x: Array, indices: Array, fill: Any, *, sharding: Any) -> Array:
    if x.size == 0:
        return jnp.full(indices.shape, fill, x.dtype)
    *rows, last = range(x.ndim)
    numbers = lax.GatherDimensionNumbers((), (last,), (last,), tuple(rows), tuple(rows))

    def gather(x: Array, indices: Array) -> Array:
        return lax.gather(x, indices, numbers, (1,) * x.ndim, mode="fill", fill_value=fill)

    if sharding is not None:
        axes = sharding.mesh.explicit_axes
        gather = jax.sharding.auto_axes(gather, axes=axes, out_sharding=sharding)
    return gather(x, indices[..., None])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _take(gather: Callable[[Array, Array, Any], Array], x: Array, indices: Array) -> Array:
    """`gather(x, indices, fill)`, where a bad index reads as missing and has no gradient."""
    return gather(x, indices, _missing_value(x.dtype))


@_take.defjvp
def _take_jvp(gather: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, indices = primals
    # This gather's transpose adds up the gradients of repeated indices, and must do so in float32.
    wide = gather(dtypes.widened(tangents[0]), indices, 0)
    return _take(gather, x, indices), dtypes.cast(wide, x.dtype)


def _in_range(indices: Array, size: Any) -> Array:
    return (indices >= 0) & (indices < jnp.asarray(size, indices.dtype))


def _gatherable(indices: Array, size: Any) -> Array:
    indices = wide_indices(indices)
    if indices.dtype.itemsize > 4:
        # A gather may narrow its indices before it checks them.
        return jnp.where(_in_range(indices, size), indices.astype(jnp.int64), -1)
    return indices


def _parts(x: Array) -> tuple[Any, ...]:
    """For each axis of `x`, the mesh axes that split it."""
    return tuple(jax.typeof(x).sharding.spec)


def _unless_taken(parts: tuple[Any, ...], taken: tuple[Any, ...]) -> tuple[Any, ...]:
    # A mesh axis can split only one array axis.
    names = set(jax.tree.leaves(taken))
    return tuple(None if names & set(jax.tree.leaves(part)) else part for part in parts)


def _missing_value(dtype: Any) -> Any:
    if dtypes.is_inexact(dtype):
        return jnp.nan
    return False if dtype == jnp.bool_ else jnp.iinfo(dtype).min
