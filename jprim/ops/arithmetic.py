"""Elementwise arithmetic."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim import shapes
from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import Op, op
from jprim.ops._common import Fold, Gradients, Names, floated, floated_spec, fold_elementwise
from jprim.ops._costs import costs

P = ParamSpec("P")


def _binary(
    result_dtype: Callable[[Spec, Spec], Any],
) -> Callable[[Callable[P, Array]], Op[P, Array]]:
    """Makes an op of two operands that are broadcast together."""

    def shape_rule(x: Spec, y: Spec, *, axis: int | None) -> Spec:
        checks.numeric(x=x, y=y)
        return Spec(checks.broadcast(x=x, y=y, axis=axis), result_dtype(x, y))

    def define(body: Callable[P, Array]) -> Op[P, Array]:
        binary = op(body)
        binary.def_shape(shape_rule)
        binary.def_fold(_fold_binary)
        return binary

    return define


def _fold_binary(mapped: Names, x: Spec, y: Spec, *, axis: int | None) -> Fold:
    x_shape, y_shape, out = shapes.align(x.shape, y.shape, axis=axis)
    for name, operand, aligned in (("x", x, x_shape), ("y", y, y_shape)):
        # The new axis lines up only on an operand that already lies along all of the others.
        if name in mapped and operand.shape != aligned:
            return None
    if len(mapped) == 2 or axis in (None, -1) or x.shape == y.shape:
        return {"axis": None}
    shared = y if "x" in mapped else x
    return {"axis": axis + 1} if axis is not None and shared.ndim < len(out) else None


def _aligned(x: ArrayLike, y: ArrayLike, axis: int | None) -> tuple[Array, Array]:
    x_shape, y_shape, _ = shapes.align(jnp.shape(x), jnp.shape(y), axis=axis)
    return jnp.reshape(x, x_shape), jnp.reshape(y, y_shape)


def _difference_dtype(x: Spec, y: Spec) -> Any:
    if x.dtype == y.dtype == jnp.bool_:
        raise TypeError("x and y both have dtype bool, which has no minus: pass x.astype(int).")
    return dtypes.promoted_dtype(x, y)


def _quotient_dtype(x: Spec, y: Spec) -> Any:
    return dtypes.inexact_dtype(dtypes.promoted_dtype(x, y))


@costs(1, 1)
@_binary(dtypes.promoted_dtype)
def add(x: ArrayLike, y: ArrayLike, *, axis: int | None = None) -> Array:
    """Adds `x` and `y`.

    Args:
        x: An array.
        y: An array. The types are promoted as in `jax.numpy`.
        axis: None or -1 broadcasts as NumPy does. Otherwise the operand of lower rank is aligned
            with the other starting at this axis, and its trailing ones may overhang.

    >>> print(add(jnp.zeros((2, 3)), jnp.array([1.0, 2.0]), axis=0))
    [[1. 1. 1.]
     [2. 2. 2.]]
    """
    return jnp.add(*_aligned(x, y, axis))


@add.def_backward(saves=())
def _add_backward(grad: Array, x: Spec, y: Spec, *, needs: Names, axis: int | None) -> Gradients:
    x_shape, y_shape, out = shapes.align(x.shape, y.shape, axis=axis)
    return {
        "x": grad.sum(shapes.reduce_axes(out, x_shape)).reshape(x.shape),
        "y": grad.sum(shapes.reduce_axes(out, y_shape)).reshape(y.shape),
    }


@costs(1, 1)
@_binary(_difference_dtype)
def subtract(x: ArrayLike, y: ArrayLike, *, axis: int | None = None) -> Array:
    """Subtracts `y` from `x`. Types, broadcasting and `axis` are as in `add`.

    >>> print(subtract(jnp.array([3, 5]), 1))
    [2 4]
    """
    return jnp.subtract(*_aligned(x, y, axis))


@costs(1, 2)
@_binary(dtypes.promoted_dtype)
def multiply(x: ArrayLike, y: ArrayLike, *, axis: int | None = None) -> Array:
    """Multiplies `x` by `y`. Types, broadcasting and `axis` are as in `add`.

    >>> print(multiply(jnp.array([3, 5]), 2))
    [ 6 10]
    """
    return jnp.multiply(*_aligned(x, y, axis))


@costs(1, 3)
@_binary(_quotient_dtype)
def divide(x: ArrayLike, y: ArrayLike, *, axis: int | None = None) -> Array:
    """Divides `x` by `y`; integers give floats. Broadcasting and `axis` are as in `add`.

    >>> print(divide(jnp.array([3, 5]), 2))
    [1.5 2.5]
    """
    return jnp.true_divide(*_aligned(x, y, axis))


@costs(1, 1, times=lambda result, xs: result.size * (len(xs) - 1))
@op(name="add_n")
def _add_n(xs: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, xs)


@_add_n.def_shape
def _add_n_shape(xs: Sequence[Spec]) -> Spec:
    if not xs:
        raise ValueError("xs is empty, but must hold at least one array.")
    terms = {f"xs[{i}]": x for i, x in enumerate(xs)}
    checks.numeric(**terms)
    checks.shape(
        xs[0].shape, f"xs[0] has shape {xs[0].shape}, and add_n does not broadcast", **terms
    )
    return Spec(xs[0].shape, dtypes.promoted_dtype(*xs))


@_add_n.def_front
def add_n(xs: Sequence[ArrayLike] | ArrayLike) -> Array:
    """Adds arrays of one shape. Half types are summed in float32 and rounded once.

    Args:
        xs: A list or tuple of arrays, whose types are promoted. A lone array is its own sum.

    >>> print(add_n([jnp.ones(2), jnp.ones(2), jnp.ones(2)]))
    [3. 3.]
    """
    terms: list[Any] = list(xs) if isinstance(xs, (list, tuple)) else [xs]
    return _add_n(terms)


def _unary(body: Callable[P, Array]) -> Op[P, Array]:
    """Makes an elementwise op that turns integers into floats."""

    def shape_rule(x: Spec) -> Spec:
        checks.numeric(x=x)
        return floated_spec(x)

    unary = op(body)
    unary.def_shape(shape_rule)
    unary.def_fold(fold_elementwise)
    return unary


@costs(1, 2)
@_unary
def sqrt(x: ArrayLike) -> Array:
    """The square root of each element; integers give floats.

    >>> print(sqrt(jnp.array([4, 9])))
    [2. 3.]
    """
    return lax.sqrt(floated(x))


@costs(1, 3)
@_unary
def rsqrt(x: ArrayLike) -> Array:
    """One over the square root of each element; integers give floats.

    >>> print(rsqrt(jnp.array([4.0, 16.0])))
    [0.5  0.25]
    """
    return lax.rsqrt(floated(x))
