"""Kernels for small matrices, with one to each lane of a vector."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import dtypes
from jprim.core.call import Hook
from jprim.core.checks import Spec
from jprim.kernels.cpu import batches, library, limits
from jprim.ops import solvers
from jprim.ops.solvers import MOST_ROWS, SignAndLog

# Fewer matrices leave most lanes idle, and then beat LAPACK only up to so many multiply-adds.
_FEW_MATRICES, _LITTLE_WORK = 4, 512


def _fits(a: Spec, b: Spec | None = None, *_: Any, method: Any = None, **__: Any) -> str | None:
    if method == "qr":
        return 'method is "qr", and the kernel takes LU factors'
    if not 0 < a.shape[-1] <= MOST_ROWS:
        return f"a has {a.shape[-1]} rows, and the kernel takes from 1 to {MOST_ROWS}"
    if b is not None and b.dtype != a.dtype:
        return f"a is {a.dtype} and b is {b.dtype}, and the kernel takes one type"
    return limits.of_types(("float32", "float64", "bfloat16", "float16"), a=a)


def _columns_fit(columns: int) -> str | None:
    if not 0 < columns <= MOST_ROWS:
        return f"b has {columns} columns, and the kernel takes from 1 to {MOST_ROWS}"
    return None


def _solve_fits(a: Spec, b: Spec) -> str | None:
    if np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) != a.shape[:-2]:
        return "a is shared along a batch axis, and the kernel would factor each copy"
    return _columns_fit(b.shape[-1] if b.ndim > 1 else 1) or _fits(a, b)


def _triangular_fits(a: Spec, b: Spec, *_: Any, **__: Any) -> str | None:
    return _columns_fit(b.shape[-1] if b.ndim == a.ndim else 1) or _fits(a, b)


def _wins(a: Spec, b: Spec | None = None, *_: Any, **__: Any) -> str | None:
    rows = a.shape[-1]
    columns = max(rows, b.shape[-1]) if b is not None and b.ndim == a.ndim else rows
    if math.prod(a.shape[:-2]) < _FEW_MATRICES and rows * rows * columns > _LITTLE_WORK:
        return "LAPACK is as fast for so few matrices of this size"
    return None


def _determinant_wins(a: Spec, **_: Any) -> str | None:
    return "JAX has a formula for so few rows" if a.shape[-1] <= 3 else _wins(a)


def _batch(a: Spec, b: Spec | None = None, *_: Any, **__: Any) -> set[str] | None:
    return batches.following(a, a=a, b=b) if a.ndim > 2 else None


def _triangular_batch(a: Spec, *_: Any, **__: Any) -> set[str] | None:
    return {"a", "b"} if a.ndim > 2 else None


def _widening(kernel: Hook) -> Hook:
    """Half types are computed in float32."""

    @functools.wraps(kernel)
    def widened(a: Array, *args: Any, **options: Any) -> Any:
        wide = (dtypes.widened(x) if isinstance(x, Array) else x for x in (a, *args))
        return jax.tree.map(lambda y: dtypes.cast(y, a.dtype), kernel(*wide, **options))

    return widened


@solvers.lu.def_kernel(fits=_fits, wins=_wins, batch=_batch)
def _lu(a: Array) -> tuple[Array, Array, Array]:
    rows = Spec(a.shape[:-1], np.int32)
    return library.call("lu", (a, rows, rows), a)


@solvers.solve.def_kernel(fits=_solve_fits, wins=_wins, batch=_batch)
@_widening
def _solve(a: Array, b: Array) -> Array:
    columns = b if b.ndim > 1 else b[:, None]
    columns = jnp.broadcast_to(columns, (*a.shape[:-1], columns.shape[-1]))
    x = library.call("solve", columns, a, columns)
    return x if b.ndim > 1 else x[..., 0]


@solvers.solve_triangular.def_kernel(fits=_triangular_fits, wins=_wins, batch=_triangular_batch)
@_widening
def _solve_triangular(
    a: Array, b: Array, trans: int | str, lower: bool, unit_diagonal: bool, *_: Any, **__: Any
) -> Array:
    columns = b if b.ndim == a.ndim else b[..., None]
    options: Any = {"lower": bool(lower), "unit_diagonal": bool(unit_diagonal)}
    options["transposed"] = solvers.is_transposed(trans)
    return library.call("solve_triangular", columns, a, columns, **options).reshape(b.shape)


@solvers.cholesky.def_kernel(fits=_fits, wins=_wins, batch=_batch)
@_widening
def _cholesky(a: Array, *, upper: bool, symmetrize_input: bool) -> Array:
    factor = library.call("cholesky", a, a, symmetrize=bool(symmetrize_input))
    return factor.mT if upper else factor


@solvers.inv.def_kernel(fits=_fits, wins=_wins, batch=_batch)
@_widening
def _inv(a: Array) -> Array:
    return _solve(a, jnp.eye(a.shape[-1], dtype=a.dtype))


@solvers.slogdet.def_kernel(fits=_fits, wins=_determinant_wins, batch=_batch)
@_widening
def _slogdet(a: Array, *, method: str | None = None) -> SignAndLog:
    factors, pivots, _ = _lu(a)
    sign, log = jnp.ones_like(a[..., 0, 0]), jnp.zeros_like(a[..., 0, 0])
    for i in range(a.shape[-1]):
        pivot = factors[..., i, i]
        sign = jnp.where(pivot == 0, 0, jnp.where((pivot < 0) ^ (pivots[..., i] != i), -sign, sign))
        log += jnp.log(abs(pivot))
    return SignAndLog(jnp.where(sign == 0, 0, sign), jnp.where(sign == 0, -jnp.inf, log))


@solvers.det.def_kernel(fits=_fits, wins=_determinant_wins, batch=_batch)
@_widening
def _det(a: Array) -> Array:
    sign, log = _slogdet(a)
    return sign * jnp.exp(log)


limits.replace_calls(
    solvers.lu,
    solvers.solve,
    solvers.solve_triangular,
    solvers.cholesky,
    solvers.inv,
    solvers.slogdet,
    solvers.det,
)
