"""Linear systems, factors and determinants. Each op takes a batch of matrices, (..., n, n)."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import op, private_op
from jprim.ops._common import (
    Fold,
    Gradients,
    Names,
    Operand,
    floated,
    floated_spec,
    masked,
    sharded_as,
)
from jprim.ops._costs import costs

# The largest matrix that a kernel takes: `kMost` in solvers.cc.
MOST_ROWS = 16


class SignAndLog(NamedTuple):
    sign: Array
    logabsdet: Array


def _cubed(_: Any, a: Spec, *__: Any, **___: Any) -> Any:
    """A third of n cubed for each matrix: the multiply-adds of its LU factors."""
    return math.prod(a.shape[:-2]) * (a.shape[-1] ** 3 // 3)


def _substituted(x: Spec, a: Spec, *_: Any, **__: Any) -> Any:
    return x.size * a.shape[-1]


@costs(2, 4, times=lambda x, a, b: _cubed(x, a) + _substituted(x, a))
@op
def solve(a: Operand, b: Operand) -> Array:
    """The `x` with `a @ x == b`, by LU factors with partial pivoting, as in `jax.numpy.linalg`.

    A singular matrix gives infinities or NaN.

    Args:
        a: (..., n, n). Integers give floats.
        b: One vector (n,), or matrices (..., n, k) whose batch axes broadcast with those of `a`.

    >>> print(solve(jnp.array([[0.0, 2.0], [4.0, 0.0]]), jnp.array([2.0, 8.0])))
    [2. 1.]
    """
    with jax.numpy_rank_promotion("allow"):
        return _by_batch(jnp.linalg.solve, a if a.ndim >= b.ndim else b, a, b)


@costs(1, 2, times=_substituted)
@op(static=("trans", "lower", "unit_diagonal", "overwrite_b", "debug", "check_finite"))
def solve_triangular(
    a: Operand,
    b: Operand,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> Array:
    """The `x` with `a @ x == b`, reading one triangle of `a`, as in `jax.scipy.linalg`.

    Args:
        a: (..., n, n).
        b: (..., n) or (..., n, k), with the batch axes of `a`.
        trans: 1 or "T" solves with the transpose of `a`, and 2 or "C" with its conjugate transpose.
        lower: Whether the lower triangle is read, and not the upper.
        unit_diagonal: Whether the diagonal is taken to be 1.
        overwrite_b: Ignored, as in JAX. So are `debug` and `check_finite`.

    >>> print(solve_triangular(jnp.array([[2.0, 1.0], [9.0, 4.0]]), jnp.array([4.0, 8.0])))
    [1. 2.]
    """
    a, b = (dtypes.cast(x, _result_dtype(a, b)) for x in (a, b))
    substitute = functools.partial(
        lax.linalg.triangular_solve,
        left_side=True,
        lower=lower,
        transpose_a=is_transposed(trans),
        conjugate_a=trans in (2, "C"),
        unit_diagonal=unit_diagonal,
    )
    return _by_batch(substitute, a, a, b if b.ndim == a.ndim else b[..., None]).reshape(b.shape)


def is_transposed(trans: int | str) -> bool:
    return trans not in (0, "N")


@costs(1, 3, times=_cubed)
@op
def cholesky(a: Operand, *, upper: bool = False, symmetrize_input: bool = True) -> Array:
    """The lower triangular `l` with `l @ l.T == a`, as in `jax.numpy.linalg`.

    A matrix that is not positive definite gives a triangle of NaN.

    Args:
        a: (..., n, n).
        upper: Whether to return the transpose of `l`.
        symmetrize_input: Whether `a` is averaged with its transpose. Otherwise only its lower
            triangle is read.

    >>> print(cholesky(jnp.array([[4.0, 2.0], [2.0, 10.0]])))
    [[2. 0.]
     [1. 3.]]
    """
    factor = _by_batch(
        functools.partial(lax.linalg.cholesky, symmetrize_input=symmetrize_input), a, floated(a)
    )
    return factor.mT.conj() if upper else factor


@costs(6, 12, times=_cubed)
@op
def inv(a: Operand) -> Array:
    """The inverse of each matrix, as in `jax.numpy.linalg`. `solve` is faster and more accurate.

    >>> print(inv(jnp.array([[2.0, 0.0], [0.0, 4.0]])).diagonal())
    [0.5  0.25]
    """
    return _by_batch(jnp.linalg.inv, a, floated(a))


@costs(2, 6, times=_cubed)
@op
def det(a: Operand) -> Array:
    """The determinant of each matrix, as in `jax.numpy.linalg`.

    >>> print(det(jnp.array([[1.0, 3.0], [2.0, 4.0]])))
    -2.0
    """
    # Matrix by matrix, since its derivative would otherwise index across shards.
    return _by_batch(jnp.vectorize(jnp.linalg.det, signature="(n,n)->()"), a, a)


@costs(2, 6, times=_cubed)
@op
def slogdet(a: Operand, *, method: str | None = None) -> SignAndLog:
    """The sign of each determinant and the logarithm of its magnitude, as in `jax.numpy.linalg`.

    A singular matrix gives 0 and -inf.

    Args:
        a: (..., n, n).
        method: The factors that it is taken from: "lu", which None stands for, or "qr".

    >>> print(*slogdet(jnp.array([[0.0, 1.0], [1.0, 0.0]])))
    -1.0 0.0
    """
    return SignAndLog(*_by_batch(functools.partial(jnp.linalg.slogdet, method=method), a, a))


@private_op
def lu(a: Array) -> tuple[Array, Array, Array]:
    """Both factors in one matrix, the row that each was exchanged with, and the rows' order."""
    return lax.linalg.lu(a)


def _by_batch(fn: Callable[..., Any], leader: Array, *operands: Array) -> Any:
    return sharded_as(leader, range(leader.ndim - 2), fn)(*operands)


@solve.def_backward(saves=("a", "b", "output"))
def _solve_backward(grad: Array, a: Array, b: Array, *, output: Array, needs: Names) -> Gradients:
    # JAX's own derivative keeps the factors, which matters for a matrix too large for a kernel.
    is_small = type(a.shape[-1]) is int and a.shape[-1] <= MOST_ROWS
    if not is_small or a.shape[:-2] != b.shape[:-2] or jnp.iscomplexobj(grad):
        return {}
    grad_b = solve(a.mT, grad)
    return {"a": -_outer(grad_b, output, a), "b": grad_b}


@solve_triangular.def_backward(saves=("a", "b", "output"))
def _solve_triangular_backward(
    grad: Array,
    a: Array,
    b: Array,
    trans: int | str,
    lower: bool,
    unit_diagonal: bool,
    *_: Any,
    output: Array,
    **__: Any,
) -> Gradients:
    if jnp.iscomplexobj(grad):
        return {}
    grad_b = solve_triangular(a, grad, int(not is_transposed(trans)), lower, unit_diagonal)
    whole = -_outer(output, grad_b, a) if is_transposed(trans) else -_outer(grad_b, output, a)
    rows, columns = (lax.broadcasted_iota(int, a.shape[-2:], axis) for axis in (0, 1))
    is_read = (rows - columns if lower else columns - rows) >= int(unit_diagonal)
    return {"a": masked(whole, is_read, 0), "b": grad_b}


def _outer(x: Array, y: Array, a: Array) -> Array:
    """`x @ y.T` for each matrix of `a`, where x and y are both vectors or both matrices."""
    x, y = (z if z.ndim == a.ndim else z[..., None] for z in (x, y))
    return jnp.matmul(x, y.mT, precision="highest")


def _result_dtype(*operands: Any) -> Any:
    return dtypes.inexact_dtype(dtypes.promoted_dtype(*operands))


def _check_square(a: Spec) -> None:
    checks.numeric(a=a)
    checks.min_rank(2, "(..., n, n)", a=a)
    if a.shape[-1] != a.shape[-2]:
        raise ValueError(f"a has shape {a.shape}, but must be square: (..., n, n).")


def _check_rows(a: Spec, b: Spec, rows: Any) -> None:
    if rows != a.shape[-1]:
        raise ValueError(f"b has shape {b.shape}, but must have {a.shape[-1]} rows, as a has.")


@solve.def_shape
def _solve_shape(a: Spec, b: Spec) -> Spec:
    _check_square(a)
    checks.numeric(b=b)
    checks.min_rank(1, "(n,) or (..., n, k)", b=b)
    own = b.shape[-2:]
    _check_rows(a, b, own[0])
    batches = {"a's batch": Spec(a.shape[:-2], bool), "b's batch": Spec(b.shape[:-2], bool)}
    return Spec((*checks.broadcast(axis=None, **batches), *own), _result_dtype(a, b))


@solve_triangular.def_shape
def _solve_triangular_shape(
    a: Spec, b: Spec, trans: int | str, lower: bool, unit_diagonal: bool, *_: Any, **__: Any
) -> Spec:
    _check_square(a)
    checks.numeric(b=b)
    checks.one_of((0, 1, 2, "N", "T", "C"), trans=trans)
    checks.flag(lower=lower, unit_diagonal=unit_diagonal)
    batch = a.shape[:-2]
    if b.ndim not in (a.ndim - 1, a.ndim) or b.shape[: len(batch)] != batch:
        raise ValueError(
            f"b has shape {b.shape}, but must be (..., n) or (..., n, k) with a's batch, {batch}."
        )
    _check_rows(a, b, b.shape[len(batch)])
    return Spec(b.shape, _result_dtype(a, b))


@cholesky.def_shape
def _cholesky_shape(a: Spec, *, upper: bool, symmetrize_input: bool) -> Spec:
    checks.flag(upper=upper, symmetrize_input=symmetrize_input)
    return _inv_shape(a)


@inv.def_shape
def _inv_shape(a: Spec) -> Spec:
    _check_square(a)
    return floated_spec(a)


@det.def_shape
def _det_shape(a: Spec) -> Spec:
    matrices = _inv_shape(a)
    return Spec(matrices.shape[:-2], matrices.dtype)


@slogdet.def_shape
def _slogdet_shape(a: Spec, *, method: str | None) -> Any:
    checks.one_of((None, "lu", "qr"), method=method)
    sign = _det_shape(a)
    result: Any = sign, Spec(sign.shape, jax.dtypes.finfo(sign.dtype).dtype)
    return SignAndLog(*result)


def _fold_batch(mapped: Names, *_: Any, **__: Any) -> Fold:
    return {}


for _op in (cholesky, inv, det, slogdet):
    _op.def_fold(_fold_batch)


@solve.def_fold
def _solve_fold(mapped: Names, a: Spec, b: Spec) -> Fold:
    if mapped == {"a"}:
        return {} if b.ndim <= a.ndim else None
    return {} if "a" in mapped and b.ndim == a.ndim else None


@solve_triangular.def_fold
def _solve_triangular_fold(mapped: Names, *_: Any, **__: Any) -> Fold:
    return {} if mapped == {"a", "b"} else None
