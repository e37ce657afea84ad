"""LU and Cholesky factors and substitution for one small matrix, with no call of LAPACK.

Selects stand where a product with 0 would do, since that would spread an infinity.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# The steps for more rows stay a loop. Written out they are a little faster, but slow to compile.
_MOST_WRITTEN_OUT = 4


@jax.jit
def lu(a: Array) -> tuple[Array, Array, Array]:
    """As `lax.linalg.lu`. The first largest element is the pivot, and one of 0 divides nothing."""
    rows, columns, places = _iota(a, 0), _iota(a, 1), lax.iota(np.int32, len(a))

    def step(k: Any, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pivots, order = state
        best = lax.argmax(jnp.where(places >= k, abs(_at(a, k, 1)[:, 0]), -1), 0, np.int32)
        row = _at(a, best)
        a = jnp.where(rows == k, row, jnp.where(rows == best, _at(a, k), a))
        order = jnp.where(
            places == k, _at(order, best), jnp.where(places == best, _at(order, k), order)
        )
        factors = _at(a, k, 1) / jnp.where(_at(row, k, 1) == 0, 1, _at(row, k, 1))
        below = jnp.where(columns > k, a - factors * row, jnp.where(columns == k, factors, a))
        return jnp.where(rows > k, below, a), jnp.where(places == k, best, pivots), order

    return _steps(len(a), len(a) - 1, step, (a, places, places))


@jax.jit
def cholesky(a: Array) -> Array:
    """The lower factor, from the lower triangle. All is NaN if there is none."""
    rows, columns = _iota(a, 0), _iota(a, 1)

    def step(k: Any, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, has_failed = state
        pivot = _at(_at(a, k), k, 1)
        column = jnp.where(rows[:, :1] == k, jnp.sqrt(pivot), _at(a, k, 1) / jnp.sqrt(pivot))
        rest = jnp.where(columns == k, column, a - column * column.T)
        return jnp.where((rows >= k) & (columns >= k), rest, a), has_failed | (pivot <= 0)

    factor, has_failed = _steps(len(a), len(a), step, (a, jnp.zeros((1, 1), bool)))
    return jnp.where(has_failed, np.nan, factor)


@functools.partial(jax.jit, static_argnums=(2, 3))
def substitute(a: Array, b: Array, lower: bool, unit_diagonal: bool) -> Array:
    """The `x` with `a @ x == b`, for a triangular `a`."""
    count = len(a)
    if count <= _MOST_WRITTEN_OUT:
        x: dict[int, Array] = {}
        for k in range(count)[:: 1 if lower else -1]:
            rest = functools.reduce(lax.sub, (_element(a, k, j) * x[j] for j in x), _at(b, k))
            x[k] = rest if unit_diagonal else rest / _element(a, k, k)
        return lax.concatenate([x[k] for k in range(count)], 0)

    def step(done: Any, b: Array) -> Array:
        k, rows = done if lower else count - 1 - done, _iota(b, 0)
        row = _at(b, k) if unit_diagonal else _at(b, k) / _element(a, k, k)
        is_later = rows > k if lower else rows < k
        return jnp.where(rows == k, row, jnp.where(is_later, b - _at(a, k, 1) * row, b))

    return _steps(count, count - unit_diagonal, step, b)


def _steps(rows: int, count: int, step: Callable[[Any, Any], Any], state: Any) -> Any:
    if rows > _MOST_WRITTEN_OUT:
        return lax.fori_loop(np.int32(0), np.int32(count), step, state)
    for k in range(count):
        state = step(k, state)
    return state


def _iota(x: Array, axis: int) -> Array:
    return lax.broadcasted_iota(np.int32, x.shape, axis)


def _at(x: Array, index: Any, axis: int = 0) -> Array:
    if isinstance(index, int):
        return lax.index_in_dim(x, index, axis)
    return lax.dynamic_index_in_dim(x, index, axis, allow_negative_indices=False)


def _element(a: Array, row: Any, column: Any) -> Array:
    return _at(_at(a, row), column, 1)
