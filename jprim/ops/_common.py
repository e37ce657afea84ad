"""Small pieces of maths and of rules that several op families share."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec

# Any array-like to the front that calls a body, and always an Array inside that body.
Operand: TypeAlias = Any
# The operands that a fold rule is told are mapped, or that a backward rule is told are needed.
Names: TypeAlias = frozenset[str]
Gradients: TypeAlias = dict[str, Array]
# The options that change when an op takes a vmap axis as its own, or None if it cannot.
Fold: TypeAlias = dict[str, Any] | None


def floated(x: ArrayLike) -> Array:
    """`x` as an array of floats; integers are promoted as in `jax.numpy`."""
    x = jnp.asarray(x)
    return dtypes.cast(x, dtypes.inexact_dtype(x.dtype))


def floated_spec(x: Spec) -> Spec:
    return Spec(x.shape, dtypes.inexact_dtype(x.dtype))


def other_axes(x: Array | Spec, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis not in axes)


def reduced_shape(x: Array | Spec, axes: Sequence[int], keepdims: bool = False) -> tuple[Any, ...]:
    if keepdims:
        return tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return tuple(x.shape[axis] for axis in other_axes(x, axes))


def along(values: ArrayLike, x: Array, axes: Sequence[int]) -> Array:
    """`values`, which has one axis for each of `axes`, shaped and typed to combine with `x`."""
    return lax.expand_dims(dtypes.cast(values, x.dtype), other_axes(x, axes))


def masked(x: Array, where: ArrayLike | None, fill: ArrayLike) -> Array:
    """`x` with `fill` wherever the optional mask is False."""
    return x if where is None else jnp.where(lax.broadcast_to_rank(where, x.ndim), x, fill)


def with_slope(
    value: Callable[[Array], Array], slope: Callable[[Array], Array]
) -> Callable[[Array], Array]:
    """An elementwise function whose derivative has a safer formula than autodiff would find."""
    fn = jax.custom_jvp(value)
    fn.defjvps(lambda tangent, _, x: tangent * slope(x))
    return fn


def wide_indices(indices: ArrayLike) -> Array:
    """`indices` in a type that can hold any size that they are compared with."""
    indices = jnp.asarray(indices)
    return indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices


def axes_behind_batch(x: Spec, axis: Axes) -> tuple[int, ...]:
    """`axis` of `x`, counted from the end so that it survives a new leading axis."""
    return tuple(a - x.ndim for a in checks.axes(x, axis))


def fold_elementwise(mapped: Names, *_: Any, **__: Any) -> Fold:
    """The fold rule of an op that treats each element of its one operand alone."""
    return {}


def fold_along_axis(mapped: Names, x: Spec, axis: int | None, *_: Any, **__: Any) -> Fold:
    """The fold rule of an op that works along one axis of its one operand, or else flattens it."""
    return None if axis is None or not x.ndim else {"axis": axes_behind_batch(x, axis)[0]}


def sharded_as(x: Array, axes: Any, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn`, for a function of JAX's whose derivative cannot type an explicit sharding.

    Each axis of its results is sharded as the axis of `x` that `axes` names, or else not at all.
    """
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return fn
    spec = jax.P(*(None if axis is None else sharding.spec[axis] for axis in axes))
    return jax.sharding.auto_axes(fn, out_sharding=sharding.update(spec=spec))
