"""The rotary embedding of attention's queries and keys."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import op
from jprim.ops._common import Fold, Names, Operand
from jprim.ops._costs import costs


@costs(3, 3)
@op(name="rope")
def _rope(x: Operand, positions: Operand, *, base: float, interleaved: bool) -> Array:
    pairs = x.shape[-1] // 2
    frequencies = float(base) ** -(np.arange(pairs) / max(pairs, 1))
    positions = lax.broadcast_to_rank(positions, x.ndim - 2)[..., None, None]
    angles = _angles(positions, frequencies.reshape(*[1] * (x.ndim - 1), pairs), x.dtype)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    axis, layout = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    first, second = jnp.unstack(x.reshape(*x.shape[:-1], *layout), axis=axis)
    rotated = first * cos - second * sin, second * cos + first * sin
    return jnp.stack(rotated, axis).reshape(x.shape)


@_rope.def_shape
def _rope_shape(x: Spec, positions: Spec, *, base: float, interleaved: bool) -> Spec:
    checks.floating(x=x)
    checks.min_rank(3, "[..., length, heads, dim]", x=x)
    if jax.export.is_symbolic_dim(x.shape[-1]) or x.shape[-1] % 2:
        raise ValueError(
            f"x has shape {x.shape}, but its last size must be a fixed, even number: "
            "features are rotated in pairs."
        )
    checks.real(positions=positions)
    if positions.dtype == jnp.bool_:
        raise TypeError("positions has dtype bool, but must be numbers: pass jnp.arange(length).")
    checks.broadcasts_to(x.shape[:-2], "x's [..., length]", positions=positions)
    checks.number(base=base)
    if not 0 < base < math.inf:
        raise ValueError(f"base is {base}, but must be positive and finite.")
    checks.flag(interleaved=interleaved)
    return x


@_rope.def_fold
def _rope_fold(mapped: Names, x: Spec, positions: Spec, **_: Any) -> Fold:
    positions_line_up = "positions" not in mapped or positions.ndim == x.ndim - 2
    return {} if "x" in mapped and positions_line_up else None


@_rope.def_front
def rope(
    x: ArrayLike, positions: ArrayLike, *, base: float = 10000.0, interleaved: bool = False
) -> Array:
    """Rotary position embedding: turns pair `i` of features by `position * base ** (-2 * i / dim)`.

    The angles keep float32's accuracy at every 32-bit position, whatever x's dtype.

    Args:
        x: Queries or keys, of shape [..., length, heads, dim], with an even `dim`.
        positions: Integers or floats that broadcast to [..., length].
        base: Sets the longest wavelength. Hugging Face's models call it `rope_theta`.
        interleaved: Whether a pair is features `2 * i` and `2 * i + 1`, as in GPT-J, rather than
            `i` and `i + dim / 2`, as in Hugging Face's Llama.

    >>> print(rope(jnp.array([[[1.0, 0.0]]]), jnp.array([1])))
    [[[0.5403023  0.84147096]]]
    """
    if isinstance(positions, (np.ndarray, np.integer, int)):
        _check_not_narrowed(np.asarray(positions))
    return _rope(x, positions, base=base, interleaved=interleaved)


def _check_not_narrowed(positions: np.ndarray[Any, Any]) -> None:
    if positions.dtype.kind in "iu":
        dtype = jax.dtypes.canonicalize_dtype(positions.dtype)
        if (wrapped := positions[positions.astype(dtype) != positions]).size:
            raise ValueError(
                f"positions holds {wrapped[0]}, but must fit in {dtype}: turn on jax_enable_x64."
            )


def _angles(positions: Array, frequencies: np.ndarray[Any, Any], dtype: Any) -> Array:
    """`positions * frequencies`, give or take whole turns.

    A float32 product is off by 0.03 radians at position a million. Counted in units of 2^-32 of a
    turn, the bulk of it is an exact integer product, whose overflow drops the whole turns.
    """
    if dtype == jnp.float64:
        return dtypes.cast(positions, dtype) * frequencies
    unit = 2 * math.pi / 2**32
    leftover, units = np.modf(frequencies / unit)
    whole = positions.astype(int) if dtypes.is_inexact(positions.dtype) else positions
    wrapped = whole.astype(jnp.int32) * (units % 2**32).astype(np.uint32).view(np.int32)
    angles = wrapped.astype(dtype) * unit + whole.astype(dtype) * (leftover * unit).astype(dtype)
    if dtypes.is_inexact(positions.dtype):
        fraction = positions - whole.astype(positions.dtype)
        angles += dtypes.cast(fraction, dtype) * frequencies.astype(dtype)
    return angles
