"""Ops that rearrange elements without changing them."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.define import op
from jprim.ops._common import Fold, Names, reduced_shape
from jprim.ops._costs import costs
from jprim.rules.sharding import explicit_sharding


@costs(0, 0)
@op(widen=False)
def flatten(x: ArrayLike, *, start_axis: int = 0, stop_axis: int = -1) -> Array:
    """Merges a run of axes into one.

    Args:
        x: An array. A 0-d one gives a vector of one element.
        start_axis: The first axis to merge.
        stop_axis: The last axis to merge, itself included.

    >>> flatten(jnp.ones((2, 3, 4)), start_axis=1).shape
    (2, 12)
    """
    x = jnp.asarray(x)
    run = _merged_axes(x, start_axis, stop_axis)
    if sharding := explicit_sharding(x):
        parts = list(sharding.spec)
        parts[run] = [tuple(jax.tree.leaves(parts[run])) or None]
        sharding = sharding.update(spec=PartitionSpec(*parts))
    return lax.reshape(x, _merged_shape(x, run), out_sharding=sharding)


@flatten.def_shape
def _flatten_shape(x: Spec, *, start_axis: int, stop_axis: int) -> Spec:
    checks.numeric(x=x)
    return Spec(_merged_shape(x, _merged_axes(x, start_axis, stop_axis)), x.dtype)


@flatten.def_fold
def _flatten_fold(mapped: Names, x: Spec, *, start_axis: int, stop_axis: int) -> Fold:
    run = _merged_axes(x, start_axis, stop_axis)
    return {"start_axis": run.start + 1, "stop_axis": run.stop} if x.ndim else None


def _merged_axes(x: Array | Spec, start_axis: int, stop_axis: int) -> slice:
    checks.whole_number(start_axis=start_axis, stop_axis=stop_axis)
    (start,) = checks.axes(x, start_axis, "start_axis") or (0,)
    (stop,) = checks.axes(x, stop_axis, "stop_axis") or (0,)
    if stop < start:
        raise ValueError(
            f"stop_axis is {stop_axis}, which comes before start_axis, {start_axis}, "
            f"in shape {x.shape}: swap them."
        )
    return slice(start, stop + 1)


def _merged_shape(x: Array | Spec, run: slice) -> tuple[Any, ...]:
    return (*x.shape[: run.start], math.prod(x.shape[run]), *x.shape[run.stop :])


@costs(0, 0)
@op(static="axis", widen=False)
def squeeze(x: ArrayLike, axis: Axes = None) -> Array:
    """Removes axes of size 1.

    Args:
        x: An array.
        axis: The axis or axes to remove, which must have size 1. None is all that do.

    >>> squeeze(jnp.ones((1, 3, 1)), -1).shape
    (1, 3)
    """
    x = jnp.asarray(x)
    return lax.squeeze(x, _squeezed_axes(x, axis))


@squeeze.def_shape
def _squeeze_shape(x: Spec, axis: Axes) -> Spec:
    checks.numeric(x=x)
    return Spec(reduced_shape(x, _squeezed_axes(x, axis)), x.dtype)


@squeeze.def_fold
def _squeeze_fold(mapped: Names, x: Spec, axis: Axes) -> Fold:
    return {"axis": tuple(a + 1 for a in _squeezed_axes(x, axis))}


def _squeezed_axes(x: Array | Spec, axis: Axes) -> tuple[int, ...]:
    axes = checks.axes(x, axis)
    if axis is None:
        symbols = filter(jax.export.is_symbolic_dim, x.shape)
        if any(jax.core.max_dim(size, 2) != size for size in symbols):
            raise ValueError(
                f"axis is None, but a symbolic size in x's shape, {x.shape}, may be 1: "
                "name the axes to remove."
            )
        return tuple(a for a in axes if x.shape[a] == 1)
    if any(x.shape[a] != 1 for a in axes):
        raise ValueError(f"axis is {axis}, but x has shape {x.shape}: name only axes of size 1.")
    return axes


@costs(0, 0)
@op(static="axis", widen=False)
def unsqueeze(x: ArrayLike, axis: int | Sequence[int]) -> Array:
    """Inserts axes of size 1.

    Args:
        x: An array.
        axis: Where the new axis goes; -1 is the end. Several are inserted one after another, as in
            Paddle. That agrees with `jnp.expand_dims` if they ascend and none is negative.

    >>> unsqueeze(jnp.ones((2, 3)), (0, -1)).shape
    (1, 2, 3, 1)
    """
    x = jnp.asarray(x)
    return lax.expand_dims(x, _inserted_axes(x, axis))


@unsqueeze.def_shape
def _unsqueeze_shape(x: Spec, axis: int | Sequence[int]) -> Spec:
    checks.numeric(x=x)
    shape = x.shape
    for place in _inserted_axes(x, axis):
        shape = inserted(shape, place, 1)
    return Spec(shape, x.dtype)


@unsqueeze.def_fold
def _unsqueeze_fold(mapped: Names, x: Spec, axis: int | Sequence[int]) -> Fold:
    return {"axis": tuple(a + 1 for a in _inserted_axes(x, axis))}


def _inserted_axes(x: Array | Spec, axis: Any) -> tuple[int, ...]:
    """Where the new axes are in the result, in ascending order."""
    is_new = (False,) * x.ndim
    for a in axis if isinstance(axis, (tuple, range)) else (axis,):
        is_new = inserted(is_new, new_axis(len(is_new), a), True)
    return tuple(place for place, flag in enumerate(is_new) if flag)


@costs(0, 0)
@op(static="axis", widen=False)
def stack(
    arrays: Sequence[ArrayLike] | ArrayLike, axis: int = 0, *, dtype: DTypeLike | None = None
) -> Array:
    """Joins arrays of one shape along a new axis.

    Args:
        arrays: A list or tuple of arrays, or one array that holds them along its first axis.
        axis: Where the new axis is in the result.
        dtype: The result's type. By default the types are promoted as in `jax.numpy`.

    >>> print(stack([jnp.array([1, 2]), jnp.array([3, 4])], 1))
    [[1 3]
     [2 4]]
    """
    if dtype is not None:
        arrays = jax.tree.map(lambda x: dtypes.cast(x, requested_dtype(dtype)), arrays)
    if isinstance(arrays, Sequence):
        return jnp.stack(_sharded_alike(arrays), int(axis))
    return jnp.moveaxis(arrays, 0, int(axis))


@stack.def_shape
def _stack_shape(arrays: Any, axis: int, *, dtype: DTypeLike | None) -> Spec:
    if isinstance(arrays, (list, tuple)):
        if not arrays:
            raise ValueError("arrays is empty, but must hold at least one array.")
        pieces = {f"arrays[{i}]": x for i, x in enumerate(arrays)}
        checks.numeric(**pieces)
        count, shape = len(arrays), arrays[0].shape
        checks.shape(shape, f"arrays[0] has shape {shape}: give them all one shape", **pieces)
    else:
        checks.numeric(arrays=arrays)
        checks.min_rank(1, "its first axis counts the arrays", arrays=arrays)
        count, shape = arrays.shape[0], arrays.shape[1:]
    shape = inserted(shape, new_axis(len(shape), axis), count)
    if dtype is None:
        return Spec(shape, dtypes.promoted_dtype(*jax.tree.leaves(arrays)))
    return Spec(shape, requested_dtype(dtype))


def _sharded_alike(arrays: Sequence[Any]) -> Sequence[Any]:
    """`arrays`, each split across devices as the first that is split."""
    for sharding in filter(None, map(explicit_sharding, arrays)):
        if any(sharding.spec):
            return [jax.sharding.reshard(x, sharding) for x in arrays]
    return arrays


@costs(0, 0)
@op(widen=False)
def unstack(x: ArrayLike, *, axis: int = 0) -> tuple[Array, ...]:
    """Splits `x` into its slices along `axis`, each without that axis.

    >>> print(*unstack(jnp.array([[1, 2], [3, 4]]), axis=1))
    [1 3] [2 4]
    """
    axis = checks.one_axis(x, axis)
    if (sharding := explicit_sharding(x)) and sharding.spec[axis]:
        parts = (None if a == axis else part for a, part in enumerate(sharding.spec))
        x = jax.sharding.reshard(x, sharding.update(spec=PartitionSpec(*parts)))
    return tuple(jnp.unstack(x, axis=axis)) if jnp.shape(x)[axis] else ()


@unstack.def_shape
def _unstack_shape(x: Spec, *, axis: int) -> tuple[Spec, ...]:
    checks.numeric(x=x)
    checks.min_rank(1, "one axis is split", x=x)
    split = checks.one_axis(x, axis)
    if jax.export.is_symbolic_dim(x.shape[split]):
        raise ValueError(
            f"x has the symbolic size {x.shape[split]} along axis {axis}, but that is the number "
            "of results: give this axis a fixed size."
        )
    return (Spec(reduced_shape(x, [split]), x.dtype),) * x.shape[split]


@unstack.def_fold
def _unstack_fold(mapped: Names, x: Spec, *, axis: int) -> Fold:
    return {"axis": checks.one_axis(x, axis) + 1}


def new_axis(rank: int, axis: int) -> int:
    """`axis` as the non-negative place of an axis that is added to `rank` others."""
    checks.whole_number(-rank - 1, rank, axis=axis)
    return int(axis) % (rank + 1)


def inserted(items: tuple[Any, ...], place: int, item: Any) -> tuple[Any, ...]:
    return (*items[:place], item, *items[place:])


def requested_dtype(dtype: Any) -> np.dtype[Any]:
    """A `dtype` option, which may be bool too, as the type that JAX stores."""
    if dtype not in (bool, "bool", np.bool_, jnp.bool_):
        checks.number_dtype(dtype=dtype)
    return jax.dtypes.canonicalize_dtype(dtype)
