"""Elementwise powers, selections and interpolation."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import op
from jprim.ops._common import Operand, floated, floated_spec, fold_elementwise
from jprim.ops._costs import costs
from jprim.ops._pointwise import nan_or_one, of_one_rank

# Powers


@costs(1, 2)
@op
def square(x: ArrayLike) -> Array:
    """Each element times itself. Integers stay integers, and bools become int32.

    >>> print(square(jnp.array([-3, 4])))
    [ 9 16]
    """
    return jnp.square(x)


square.def_fold(fold_elementwise)


@square.def_shape
def _square_shape(x: Spec) -> Spec:
    checks.numeric(x=x)
    return Spec(x.shape, jnp.int32 if x.dtype == jnp.bool_ else x.dtype)


@costs(1, 3)
@op
def reciprocal(x: ArrayLike) -> Array:
    """One over each element; integers give floats.

    >>> print(reciprocal(jnp.array([2, -4])))
    [ 0.5  -0.25]
    """
    return _reciprocal(floated(x))


reciprocal.def_fold(fold_elementwise)


@reciprocal.def_shape
def _reciprocal_shape(x: Spec) -> Spec:
    checks.numeric(x=x)
    return floated_spec(x)


_reciprocal = jax.custom_jvp(lax.reciprocal)
# One factor at a time: their product can leave the range while the result is well inside it.
_reciprocal.defjvps(lambda tangent, output, _: -(tangent * output) * output)


# Selections


@costs(2, 2)
@op(widen=False)
def clip(x: ArrayLike, min: ArrayLike | None = None, max: ArrayLike | None = None) -> Array:
    """Limits `x` to the range from `min` to `max`.

    The operands broadcast, and their types are promoted. As in `jax.numpy`, an element that equals
    a bound shares its gradient with that bound, half each.

    Args:
        x: An array.
        min: The lower bound, or None for none.
        max: The upper bound, or None for none. It wins where it is below `min`.

    >>> print(clip(jnp.array([-2, 1, 5]), 0, 3))
    [0 1 3]
    """
    x = jnp.asarray(x)
    for bound, limited in ((min, _larger), (max, _smaller)):
        if bound is not None:
            x = limited(*of_one_rank(x, _saturated(bound, x)))
    return x


@clip.def_shape
def _clip_shape(x: Spec, min: Spec | None, max: Spec | None) -> Spec:
    operands = {"x": x, **checks.present(min=min, max=max)}
    checks.real(**operands)
    return Spec(checks.broadcast(axis=None, **operands), dtypes.promoted_dtype(*operands.values()))


def _saturated(bound: ArrayLike, x: Array) -> ArrayLike:
    """`bound` within the range of the type that it is promoted to: 300 as a uint8 would be 44."""
    types = jnp.result_type(bound), jnp.result_type(x, bound)
    if not (jax.typeof(bound).weak_type and all(jnp.issubdtype(t, jnp.integer) for t in types)):
        return bound
    own, promoted = map(jnp.iinfo, types)
    return jnp.clip(bound, max(own.min, promoted.min), min(own.max, promoted.max))


@costs(1, 1)
@op(widen=False)
def heaviside(x: ArrayLike, y: ArrayLike) -> Array:
    """The step function: 0 where `x` is negative, 1 where it is positive, and `y` where it is 0.

    The operands broadcast, and their types are promoted; integers give floats.

    >>> print(heaviside(jnp.array([-2.0, 0.0, 3.0]), 0.5))
    [0.  0.5 1. ]
    """
    return _heaviside(*of_one_rank(x, y))


@heaviside.def_shape
def _heaviside_shape(x: Spec, y: Spec) -> Spec:
    return _floats_shape(x=x, y=y)


def _floats_shape(**operands: Spec) -> Spec:
    checks.real(**operands)
    dtype = dtypes.inexact_dtype(dtypes.promoted_dtype(*operands.values()))
    return Spec(checks.broadcast(axis=None, **operands), dtype)


def _selection(
    value: Callable[[Array, Array], Array], tangent: Callable[..., Array]
) -> Callable[[Array, Array], Array]:
    """`value(x, y)`, with the derivative `tangent(x, y, dx, dy)`.

    Only the tangents are widened, so that a broadcast operand's gradient is summed in float32.
    """
    fn = jax.custom_jvp(lambda x, y: value(x, y))

    @fn.defjvp
    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        output = fn(*primals)
        wide = dtypes.compute_dtype(output.dtype)
        change = tangent(
            *(dtypes.cast(x, output.dtype) for x in primals),
            *(0 if t.dtype == jax.dtypes.float0 else dtypes.cast(t, wide) for t in tangents),
        )
        return output, dtypes.cast(change, output.dtype)

    return fn


def _larger_tangent(x: Array, y: Array, dx: Array, dy: Array) -> Array:
    # JAX multiplies by a mask instead, which turns an infinite cotangent into NaN.
    half = 0.5 * nan_or_one(dtypes.widened(jnp.maximum(x, y)))
    return jnp.where(x > y, dx, jnp.where(x < y, dy, half * dx + half * dy))


def _heaviside_tangent(x: Array, y: Array, dx: Array, dy: Array) -> Array:
    x = dtypes.widened(x)
    return jnp.where(x == 0, dy, jnp.where(jnp.isnan(x), dx * nan_or_one(x), 0))


_larger = _selection(jnp.maximum, _larger_tangent)
_smaller = _selection(jnp.minimum, lambda x, y, dx, dy: _larger_tangent(y, x, dx, dy))
_heaviside = _selection(jnp.heaviside, _heaviside_tangent)


@costs(1, 1)
@op(name="masked_fill", widen=False)
def _masked_fill(x: Operand, mask: Operand, value: Operand) -> Array:
    dtype, shape = x.dtype, jnp.broadcast_shapes(x.shape, mask.shape, value.shape)
    # What is repeated is widened first, so that its gradient is summed in float32.
    wide = dtypes.compute_dtype(dtype)
    x, value = (a if a.shape == shape else dtypes.cast(a, wide) for a in (x, value))
    x, mask, value = jnp.broadcast_arrays(x, mask, value)
    return jnp.where(mask, dtypes.cast(value, dtype), dtypes.cast(x, dtype))


@_masked_fill.def_shape
def _masked_fill_shape(x: Spec, mask: Spec, value: Spec) -> Spec:
    checks.numeric(x=x, value=value)
    checks.boolean(mask=mask)
    if not jnp.issubdtype(x.dtype, jnp.complexfloating):
        checks.real(value=value)
    return Spec(checks.broadcast(x=x, mask=mask, value=value), x.dtype)


@_masked_fill.def_front
def masked_fill(x: ArrayLike, mask: ArrayLike, value: ArrayLike) -> Array:
    """`x` with `value` wherever `mask` is True. The three broadcast together.

    Args:
        x: An array. What it holds under the mask, even NaN, reaches no result and no gradient.
        mask: A boolean array.
        value: A number or an array, which is cast to x's dtype. If that is an integer type, a
            concrete value that it cannot hold raises ValueError.

    >>> print(masked_fill(jnp.array([1.0, 2.0]), jnp.array([False, True]), -jnp.inf))
    [  1. -inf]
    """
    if _holds(x, jnp.integer) and _holds(value, jnp.integer, jnp.floating):
        value = _as_integers(value, jnp.result_type(x))
    return _masked_fill(x, mask, value)


def _holds(x: Any, *kinds: Any) -> bool:
    is_array = isinstance(x, (Array, np.ndarray, np.generic, int, float))
    return is_array and any(jnp.issubdtype(getattr(x, "dtype", type(x)), kind) for kind in kinds)


def _as_integers(value: Any, dtype: Any) -> Any:
    """Checks and casts a value on the host, before JAX narrows it to 32 bits."""
    if not checks.is_on_host(value):
        return value
    values, limits = np.asarray(value), jnp.iinfo(dtype)
    # As Python numbers, which compare exactly whatever their types.
    numbers = values.astype(object)
    with np.errstate(invalid="ignore"):
        fits = (numbers >= limits.min) & (numbers <= limits.max) & (numbers % 1 == 0)
    if not np.all(fits):
        raise ValueError(
            f"value holds {np.extract(np.logical_not(fits), values)[0]}, but x has dtype {dtype}: "
            f"pass a whole number from {limits.min} to {limits.max}, or x.astype(float)."
        )
    return value if isinstance(value, Array) else values.astype(dtype)


# Interpolation


@costs(3, 3)
@op
def lerp(x: ArrayLike, y: ArrayLike, weight: ArrayLike) -> Array:
    """Interpolates along a line: `x + weight * (y - x)`, without overflow or cancellation inside.

    The operands broadcast, and their types are promoted; integers give floats.

    Args:
        x: The result where `weight` is 0, exactly, whatever `y` holds.
        y: The result where `weight` is 1, likewise.
        weight: Outside the range from 0 to 1, it extrapolates.

    >>> print(lerp(jnp.array([0.0, 10.0]), 20.0, 0.25))
    [ 5.  12.5]
    """
    dtype = dtypes.inexact_dtype(jnp.result_type(x, y, weight))
    return _lerp(*jnp.broadcast_arrays(*(dtypes.cast(a, dtype) for a in (x, y, weight))))


@lerp.def_shape
def _lerp_shape(x: Spec, y: Spec, weight: Spec) -> Spec:
    return _floats_shape(x=x, y=y, weight=weight)


@jax.custom_jvp
def _lerp(x: Array, y: Array, weight: Array) -> Array:
    # Only the weight is compared, so that this stays linear in x and y, and can be transposed.
    between = (1 - weight) * jnp.where(weight == 1, 0, x) + weight * jnp.where(weight == 0, 0, y)
    # Outside, those two terms would cancel, so step from the nearer end.
    outside = jnp.where(weight > 1, y, x) + jnp.where(weight > 1, weight - 1, weight) * (y - x)
    return jnp.where((weight < 0) | (weight > 1), outside, between)


@functools.partial(_lerp.defjvp, symbolic_zeros=True)
def _lerp_jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[Array, Array]:
    x, y, weight = primals
    # A zero tangent is left out, because y - x may be infinite.
    pairs = zip(tangents, (1 - weight, weight, y - x), strict=True)
    terms = [tangent * slope for tangent, slope in pairs if not isinstance(tangent, SymbolicZero)]
    return _lerp(x, y, weight), functools.reduce(jnp.add, terms)
