"""Products of matrices and vectors.

Each product has a backward rule, because autodiff would widen the cotangent of a half-precision
product and miss the matrix units.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import op
from jprim.ops._common import Fold, Gradients, Names, along, other_axes, reduced_shape
from jprim.ops._costs import costs, each_biased_result, each_result
from jprim.ops._products import (
    check_out_sharding,
    check_precision,
    common_dtype,
    contract,
    summed_to,
)
from jprim.rules.sharding import gradient_sharding


class _Product(NamedTuple):
    """The einsum subscripts of two operands and their product. Axes of size 1 broadcast."""

    a: str
    b: str
    out: str
    rounded: bool = False

    def __call__(self, a: Array, b: Array, precision: Any, out_sharding: Any = None) -> Array:
        subscripts = f"{self.a},{self.b}->{self.out}"
        return contract(subscripts, a, b, precision, out_sharding, self.rounded)

    def gradients(self, grad: Array, a: Array, b: Array, precision: Any) -> tuple[Array, Array]:
        sizes = dict(zip(self.out, grad.shape, strict=True))
        if not dtypes.is_half(grad.dtype):
            # 8-bit floats are never promoted implicitly.
            a, b = dtypes.widened(a), dtypes.widened(b)

        def gradient(x: Array, product: _Product, left: Array, right: Array) -> Array:
            # The product itself sums along the axes that x was broadcast along.
            letters = product.out
            repeated = [i for i, size in enumerate(x.shape) if sizes.get(letters[i], size) != size]
            kept = "".join(letters[axis] for axis in other_axes(x, repeated))
            sharding = gradient_sharding(lax.squeeze(x, repeated), grad)
            summed = product._replace(out=kept)(left, right, precision, sharding)
            return lax.expand_dims(summed, repeated)

        return (
            gradient(a, self._replace(a=self.out, out=self.a), grad, b),
            gradient(b, self._replace(b=self.out, out=self.b), a, grad),
        )


def _batch_letters(count: int) -> str:
    """Subscripts for batch axes, which line up from the last as in broadcasting."""
    return "".join(chr(ord("A") + axis) for axis in reversed(range(count)))


def matrix_product(a: Array, b: Array, rounded: bool = False) -> _Product:
    rows, columns = "m" if a.ndim > 1 else "", "n" if b.ndim > 1 else ""
    return _Product(
        f"{_batch_letters(a.ndim - 2)}{rows}k",
        f"{_batch_letters(b.ndim - 2)}k{columns}",
        f"{_batch_letters(max(a.ndim, b.ndim) - 2)}{rows}{columns}",
        rounded,
    )


@costs(1, 1, times=each_biased_result)
@op(widen=False)
def linear(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    precision: lax.PrecisionLike = None,
    out_sharding: Any = None,
    transposed: bool = False,
) -> Array:
    """A dense layer: `x @ kernel + bias`.

    Half-precision operands go into the product as they are. It accumulates in float32, and is
    rounded once, after the bias. On a GPU it is rounded before the bias too, as in Flax.

    Args:
        x: An array of shape [..., in].
        kernel: [in, out].
        bias: [out].
        precision: As in `jax.lax.dot_general`.
        out_sharding: As in `jax.lax.dot_general`.
        transposed: Whether `kernel` is [out, in] instead, as PyTorch stores it. That saves a copy.

    >>> print(linear(jnp.ones(3), jnp.ones((3, 2)), jnp.array([0.0, 1.0])))
    [3. 4.]
    """
    x, kernel = jnp.asarray(x), flipped(jnp.asarray(kernel), transposed)
    dtype = jnp.result_type(x, kernel, *([] if bias is None else [bias]))
    y = matrix_product(x, kernel)(x, kernel, precision, out_sharding)
    if bias is not None:
        y = dtypes.cast(y, dtypes.compute_dtype(dtype))
        y = y + along(bias, y, [y.ndim - 1])
    return dtypes.cast(y, dtype)


def flipped(kernel: Array, transposed: bool) -> Array:
    return kernel.T if transposed else kernel


@linear.def_shape
def _linear_shape(
    x: Spec,
    kernel: Spec,
    bias: Spec | None,
    *,
    precision: Any,
    out_sharding: Any,
    transposed: bool,
) -> Spec:
    biases = checks.present(bias=bias)
    checks.numeric(x=x, kernel=kernel, **biases)
    checks.min_rank(1, "[..., in]", x=x)
    checks.flag(transposed=transposed)
    order = "[out, in]" if transposed else "[in, out]"
    checks.rank(2, order, kernel=kernel)
    features, outputs = x.shape[-1], kernel.shape[0 if transposed else 1]
    shape = (outputs, features) if transposed else (features, outputs)
    checks.shape(shape, f"must be {order}, and x has {features} features", kernel=kernel)
    checks.shape((outputs,), f"kernel has {outputs} outputs", **biases)
    check_precision(precision)
    check_out_sharding(out_sharding, (*x.shape[:-1], outputs))
    return Spec((*x.shape[:-1], outputs), dtypes.promoted_dtype(x, kernel, *biases.values()))


@linear.def_fold
def _linear_fold(mapped: Names, *_: Any, out_sharding: Any, **__: Any) -> Fold:
    return {} if mapped == {"x"} and out_sharding is None else None


@linear.def_backward(saves=("x", "kernel"))
def _linear_backward(
    grad: Array,
    x: Array,
    kernel: Array,
    bias: Spec | None,
    *,
    needs: Names,
    precision: Any,
    out_sharding: Any,
    transposed: bool,
) -> Gradients:
    # The product itself takes the transpose. On a CPU, JAX 0.10 crashes if a bfloat16 product's
    # float32 result is transposed.
    product = matrix_product(x, kernel)._replace(b="nk" if transposed else "kn")
    grad_x, grad_kernel = product.gradients(grad, x, kernel, precision)
    rows = tuple(range(x.ndim - 1))
    return {"x": grad_x, "kernel": grad_kernel, "bias": dtypes.widened(grad).sum(rows)}


@costs(0, 0)
@op(widen=False)
def matmul(
    a: ArrayLike,
    b: ArrayLike,
    *,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> Array:
    """The matrix product `a @ b`.

    Half-precision operands go into the product as they are. It accumulates in float32, and is
    rounded once.

    Args:
        a: A vector [k], or matrices [..., m, k].
        b: A vector [k], or matrices [..., k, n]. The batch axes broadcast with a's.
        precision: As in `jax.lax.dot_general`.
        preferred_element_type: The result's dtype, by default that of the promoted operands.
        out_sharding: As in `jax.lax.dot_general`.

    >>> print(matmul(jnp.array([[1, 2], [3, 4]]), jnp.array([1, 10])))
    [21 43]
    """
    a, b, dtype = _promoted(a, b, preferred_element_type)
    return dtypes.cast(matrix_product(a, b)(a, b, precision, out_sharding), dtype)


@matmul.def_shape
def _matmul_shape(
    a: Spec, b: Spec, *, precision: Any, preferred_element_type: Any, out_sharding: Any
) -> Spec:
    shape = _matrix_product_shape(a=a, b=b)
    check_precision(precision)
    check_out_sharding(out_sharding, shape)
    return Spec(shape, _product_dtype(a, b, preferred_element_type))


@matmul.def_fold
def _matmul_fold(mapped: Names, a: Spec, b: Spec, *, out_sharding: Any, **_: Any) -> Fold:
    return {} if out_sharding is None and _takes_batch_axis(mapped, a=a, b=b) else None


@matmul.def_backward
def _matmul_backward(grad: Array, a: Array, b: Array, *, precision: Any, **_: Any) -> Gradients:
    grad_a, grad_b = matrix_product(a, b).gradients(grad, a, b, precision)
    return {"a": grad_a, "b": grad_b}


@costs(3, 3, times=each_result)
@op(widen=False)
def addmm(
    bias: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
    precision: lax.PrecisionLike = None,
    out_sharding: Any = None,
) -> Array:
    """A scaled matrix product added to a scaled array: `beta * bias + alpha * (x @ y)`.

    Half-precision operands go into the product as they are. It accumulates in float32, and is
    rounded once, after the sum.

    Args:
        bias: An array that broadcasts to the product's shape.
        x: [..., m, k], or a vector, as in `matmul`.
        y: [..., k, n], or a vector.
        beta: Multiplies `bias`. At 0, even an inf or a NaN in `bias` is ignored.
        alpha: Multiplies the product. For integer operands, both factors are whole numbers.
        precision: As in `jax.lax.dot_general`.
        out_sharding: As in `jax.lax.dot_general`.

    >>> print(addmm(jnp.array([0.0, 1.0]), jnp.ones((1, 3)), jnp.ones((3, 2)), beta=10, alpha=2))
    [[ 6. 16.]]
    """
    dtype = jnp.result_type(bias, x, y)
    x, y = dtypes.cast(x, dtype), dtypes.cast(y, dtype)
    total = _times(alpha, matrix_product(x, y)(x, y, precision, out_sharding))
    if beta != 0:
        total += _times(beta, lax.broadcast_to_rank(dtypes.cast(bias, total.dtype), total.ndim))
    return dtypes.cast(total, dtype)


@addmm.def_shape
def _addmm_shape(
    bias: Spec, x: Spec, y: Spec, *, beta: float, alpha: float, precision: Any, out_sharding: Any
) -> Spec:
    checks.numeric(bias=bias)
    shape = _matrix_product_shape(x=x, y=y)
    checks.broadcasts_to(shape, "the shape of x @ y", bias=bias)
    checks.number(beta=beta, alpha=alpha)
    dtype = dtypes.promoted_dtype(bias, x, y)
    for name, factor in (("beta", beta), ("alpha", alpha)):
        if not dtypes.is_inexact(dtype) and not (abs(factor) < 2**63 and factor % 1 == 0):
            raise ValueError(
                f"{name} is {factor}, but must be a 64-bit whole number for operands of dtype "
                f"{dtype}: pass x.astype(float)."
            )
    check_precision(precision)
    check_out_sharding(out_sharding, shape)
    return Spec(shape, dtype)


@addmm.def_fold
def _addmm_fold(
    mapped: Names, bias: Spec, x: Spec, y: Spec, *, out_sharding: Any, **_: Any
) -> Fold:
    lines_up = "bias" not in mapped and _takes_batch_axis(mapped, x=x, y=y)
    return {} if out_sharding is None and lines_up else None


@addmm.def_backward(saves=("x", "y"))
def _addmm_backward(
    grad: Array,
    bias: Spec,
    x: Array,
    y: Array,
    *,
    beta: float,
    alpha: float,
    precision: Any,
    **_: Any,
) -> Gradients:
    grad_x, grad_y = matrix_product(x, y).gradients(grad, x, y, precision)
    grad_bias = summed_to(grad, bias)
    return {
        "bias": _times(beta, grad_bias) if beta != 0 else jnp.zeros_like(grad_bias),
        "x": _times(alpha, grad_x),
        "y": _times(alpha, grad_y),
    }


def _times(factor: float, x: Array) -> Array:
    if factor == 1:
        return x
    if dtypes.is_inexact(x.dtype):
        return x * float(factor)
    return x * np.int64(factor).astype(x.dtype)


@costs(0, 0)
@op(widen=False)
def vecdot(
    x1: ArrayLike,
    x2: ArrayLike,
    *,
    axis: int = -1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
) -> Array:
    """The dot products of the vectors along `axis`: `sum(conj(x1) * x2, axis)`.

    Half-precision products accumulate in float32, and are rounded once.

    Args:
        x1: An array. A complex one is conjugated.
        x2: An array of the same size along `axis`. The other axes broadcast with x1's.
        axis: The axis of each operand that its vectors lie along.
        precision: As in `jax.lax.dot_general`.
        preferred_element_type: The result's dtype, by default that of the promoted operands.

    >>> print(vecdot(jnp.array([[1, 2], [3, 4]]), jnp.array([1, 10])))
    [21 43]
    """
    x1, x2, dtype = _promoted(x1, x2, preferred_element_type)
    return dtypes.cast(_vector_product(x1, x2, axis)(x1.conj(), x2, precision), dtype)


@vecdot.def_shape
def _vecdot_shape(
    x1: Spec, x2: Spec, *, axis: int, precision: Any, preferred_element_type: Any
) -> Spec:
    checks.numeric(x1=x1, x2=x2)
    checks.min_rank(1, "vectors lie along axis", x1=x1, x2=x2)
    axis1, axis2 = checks.one_axis(x1, axis), checks.one_axis(x2, axis)
    if x1.shape[axis1] != x2.shape[axis2]:
        raise ValueError(
            f"x2 has shape {x2.shape}, but must have x1's size along axis {axis}, "
            f"which is {x1.shape[axis1]}."
        )
    check_precision(precision)
    shape = _batch_shape(x1=(x1, [axis1]), x2=(x2, [axis2]))
    return Spec(shape, _product_dtype(x1, x2, preferred_element_type))


@vecdot.def_fold
def _vecdot_fold(mapped: Names, x1: Spec, x2: Spec, *, axis: int, **_: Any) -> Fold:
    if x1.ndim == x2.ndim:
        return {"axis": axis % x1.ndim - x1.ndim}
    return {} if axis < 0 and mapped == {"x1" if x1.ndim > x2.ndim else "x2"} else None


@vecdot.def_backward
def _vecdot_backward(
    grad: Array, x1: Array, x2: Array, *, axis: int, precision: Any, **_: Any
) -> Gradients:
    grad1, grad2 = _vector_product(x1, x2, axis).gradients(grad, x1.conj(), x2, precision)
    return {"x1": grad1.conj(), "x2": grad2}


def _vector_product(x1: Array, x2: Array, axis: int) -> _Product:
    def letters(x: Array) -> str:
        batch, position = _batch_letters(x.ndim - 1), axis % x.ndim
        return f"{batch[:position]}k{batch[position:]}"

    return _Product(letters(x1), letters(x2), _batch_letters(max(x1.ndim, x2.ndim) - 1))


@costs(3, 6)
@op(static=("axisa", "axisb", "axisc", "axis"))
def cross(
    a: ArrayLike,
    b: ArrayLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> Array:
    """The cross products of three-dimensional vectors.

    Args:
        a: An array of size 3 along `axisa`.
        b: An array of size 3 along `axisb`. The other axes broadcast with a's.
        axisa: The axis that a's vectors lie along.
        axisb: The axis that b's vectors lie along.
        axisc: The axis that the result's vectors lie along.
        axis: Sets all three.

    >>> print(cross(jnp.array([1, 0, 0]), jnp.array([0, 1, 0])))
    [0 0 1]
    """
    if axis is not None:
        axisa = axisb = axisc = axis
    rank = max(jnp.ndim(a), jnp.ndim(b)) - 1
    a0, a1, a2 = (lax.broadcast_to_rank(part, rank) for part in jnp.unstack(a, axis=axisa))
    b0, b1, b2 = (lax.broadcast_to_rank(part, rank) for part in jnp.unstack(b, axis=axisb))
    return jnp.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axisc)


@cross.def_shape
def _cross_shape(a: Spec, b: Spec, axisa: int, axisb: int, axisc: int, axis: int | None) -> Spec:
    checks.numeric(a=a, b=b)
    checks.min_rank(1, "vectors lie along an axis of size 3", a=a, b=b)
    dtype = dtypes.promoted_dtype(a, b)
    if dtype == jnp.bool_:
        raise TypeError("a and b both have dtype bool, which has no minus: pass a.astype(int).")

    def resolved(x: Spec, own: int, name: str) -> int:
        return checks.one_axis(x, own, name) if axis is None else checks.one_axis(x, axis)

    axisa, axisb = resolved(a, axisa, "axisa"), resolved(b, axisb, "axisb")
    for name, x, position in (("a", a, axisa), ("b", b, axisb)):
        if x.shape[position] != 3:
            raise ValueError(
                f"{name} has shape {x.shape}, but must have size 3 along axis {position}: "
                "pass the axis that the vectors lie along."
            )
    batch = _batch_shape(a=(a, [axisa]), b=(b, [axisb]))
    axisc = resolved(Spec((*batch, 3), dtype), axisc, "axisc")
    return Spec((*batch[:axisc], 3, *batch[axisc:]), dtype)


def _matrix_product_shape(**operands: Spec) -> tuple[Any, ...]:
    checks.numeric(**operands)
    checks.min_rank(1, "a vector or matrices", **operands)
    (left, a), (right, b) = operands.items()
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    inner = -2 if columns else -1
    if b.shape[inner] != a.shape[-1]:
        raise ValueError(
            f"{right} has shape {b.shape}, but must have size {a.shape[-1]} along axis {inner}, "
            f"because {left} has shape {a.shape}."
        )
    matrices = {name: (x, [x.ndim - 2, x.ndim - 1]) for name, x in operands.items()}
    return (*_batch_shape(**matrices), *rows, *columns)


def _batch_shape(**operands: tuple[Spec, list[int]]) -> tuple[Any, ...]:
    """What the operands broadcast to, without the axes that each is paired with."""
    batches = {
        f"the batch of {name}": Spec(reduced_shape(x, axes), x.dtype)
        for name, (x, axes) in operands.items()
    }
    return checks.broadcast(axis=None, **batches)


def _takes_batch_axis(mapped: Names, **operands: Spec) -> bool:
    """Whether a new leading axis on the mapped operands leads their matrix product too."""
    (left, a), (_, b) = operands.items()
    adds_rows = mapped == {left} and b.ndim <= 2
    return adds_rows or all(operands[name].ndim >= max(a.ndim, b.ndim, 2) for name in mapped)


def _product_dtype(a: Spec, b: Spec, preferred: Any) -> Any:
    dtype = dtypes.promoted_dtype(a, b)
    if preferred is None:
        return dtype
    checks.number_dtype(preferred_element_type=preferred)
    preferred = jax.dtypes.canonicalize_dtype(preferred)
    for kind in (jnp.inexact, jnp.complexfloating):
        if jnp.issubdtype(dtype, kind) and not jnp.issubdtype(preferred, kind):
            raise TypeError(
                f"preferred_element_type is {preferred}, which cannot hold products of dtype "
                f"{dtype}: leave it out, and convert the result."
            )
    return preferred


def _promoted(a: ArrayLike, b: ArrayLike, preferred: Any) -> tuple[Array, Array, Any]:
    """The operands in a type whose products accumulate widely enough, and the result's type."""
    dtype = jnp.result_type(a, b)
    result = dtype if preferred is None else jax.dtypes.canonicalize_dtype(preferred)
    if result != dtypes.compute_dtype(dtype):
        dtype = common_dtype(dtype, result)
    return dtypes.cast(a, dtype), dtypes.cast(b, dtype), result
