"""The precision that ops compute in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def is_half(dtype: Any) -> bool:
    """Whether `dtype` is a float narrower than float32."""
    return bool(jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4)


def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def is_key(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jax.dtypes.prng_key))


def compute_dtype(dtype: Any) -> np.dtype[Any]:
    """The type that arithmetic on `dtype` is done in."""
    return np.dtype(np.float32) if is_half(dtype) else dtype


def inexact_dtype(dtype: Any) -> np.dtype[Any]:
    """The type that `jax.numpy` gives the square root of a `dtype`."""
    if is_inexact(dtype):
        return dtype
    return jax.dtypes.canonicalize_dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def promoted_dtype(*operands: Any) -> np.dtype[Any]:
    """The type that `jax.numpy` promotes arrays or ShapeDtypeStructs to, weak types included."""
    # `result_type` reads weakness from Python scalars, but not from a ShapeDtypeStruct.
    return jnp.result_type(
        *(np.zeros((), x.dtype).item() if x.weak_type else x.dtype for x in operands)
    )


def widened(x: Array) -> Array:
    return cast(x, np.float32) if is_half(jax.typeof(x).dtype) else x


def cast(x: Any, dtype: Any) -> Array:
    """`x` as `dtype`, untouched (and so still weakly typed) if it is that already."""
    if jax.typeof(x).dtype == dtype:
        return x
    if jnp.iscomplexobj(x) and not jnp.issubdtype(dtype, jnp.complexfloating):
        x = lax.real(x)
    return lax.convert_element_type(x, dtype)
