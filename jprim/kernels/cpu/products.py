"""Kernels for `linear` and `matmul`, and what all users of the matrix product share."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim import shapes
from jprim.core import checks, dtypes, settings
from jprim.core.checks import Spec
from jprim.kernels.cpu import batches, crossovers, layers, library, limits
from jprim.kernels.cpu.layers import Epilogue, Weights, wide
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, Names
from jprim.ops._products import is_algorithm
from jprim.ops.linear_algebra import linear, matmul

# Up to this many rows, a product does not repay copying its weights in large blocks.
FEW_ROWS = 63
# In multiply-adds. Below these XLA wakes no second thread, and a kernel does not repay doing so.
_SMALL_LAYER, _SMALL_WITH_FEW_ROWS = 2**21, 3 * 2**20


def product_fits(precision: Any, **operands: Spec | None) -> str | None:
    """Half types fit too: they are widened first, as XLA widens them on the CPU."""
    if is_algorithm(precision or settings.jax_flag("jax_default_matmul_precision")):
        return "precision names an algorithm, and the kernel multiplies in float32"
    return limits.floats(**operands)


def _fits_in_any_width(precision: Any, **operands: Spec | None) -> str | None:
    if all(x.dtype == np.float64 for x in checks.present(**operands).values()):
        return product_fits(precision)
    return product_fits(precision, **operands)


def column_sums(terms: Array) -> Array:
    """The sum of `terms` over all axes but the last, in a fixed order."""
    if terms.dtype == np.float64:
        rows = _as_matrix(terms)
        return _multiply("linear_grad", jnp.ones((1, len(rows)), rows.dtype), rows)[0]
    rows = _as_matrix(terms)[..., None]
    return library.call("add_grad", Spec(terms.shape[-1:], np.float32), rows)


def summed_to(terms: Array, operand: Array | Spec) -> Array:
    """Sums `terms` to the shape of an operand that was broadcast to theirs.

    The order is fixed, whereas XLA's depends on the number of threads.
    """
    axes = shapes.reduce_axes(terms.shape, operand.shape)
    rows = math.prod(terms.shape[axis] for axis in axes)
    if rows != 1:
        terms = column_sums(jnp.moveaxis(terms, axes, range(len(axes))).reshape(rows, operand.size))
    return terms.reshape(operand.shape)


def dense(
    name: str, x: Array, kernel: Array, bias: Array | None, transposed: bool = False
) -> Array:
    y = _multiply(name, _as_matrix(x), kernel, bias, b_transposed=transposed)
    return y.reshape(*x.shape[:-1], y.shape[-1])


def dense_gradients(
    name: str, grad: Array, x: Array, kernel: Array, is_x_needed: bool, transposed: bool = False
) -> tuple[Array, Array]:
    grad, rows = _as_matrix(grad), _as_matrix(x)
    grad_x = _left_gradient(name, grad, kernel, transposed)
    left, right = (grad, rows) if transposed else (rows, grad)
    earlier = after(grad_x, is_x_needed)
    return grad_x.reshape(x.shape), _multiply(name, left, right, None, *earlier, a_transposed=True)


def after(grad_x: Array, is_needed: bool) -> list[Array]:
    """An operand that has a weight's gradient wait for the last product that reads the weight.

    XLA then updates the weight in place. Otherwise it would copy it on every step.
    """
    return [grad_x.ravel()[:1]] if is_needed else []


def _as_matrix(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _multiply(
    name: str,
    a: Array,
    b: Array,
    bias: Array | None = None,
    *earlier: Array,
    a_transposed: bool = False,
    b_transposed: bool = False,
) -> Array:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-1 if a_transposed else -2], b.shape[-2 if b_transposed else -1])
    is_double = a.dtype == np.float64
    operands = (a, b, jnp.zeros(0, a.dtype)) if is_double else map(wide, (a, b, bias))
    product = library.call(
        name,
        Spec(shape, np.float64 if is_double else np.float32),
        *(lax.broadcast_to_rank(x, len(shape)) for x in operands),
        *earlier,
        vmap_method="expand_dims",
        a_transposed=a_transposed,
        b_transposed=b_transposed,
    )
    if is_double and bias is not None:
        return product + lax.broadcast_to_rank(bias, product.ndim)
    return product


def _left_gradient(name: str, grad: Array, b: Array, b_transposed: bool) -> Array:
    """The gradient of `a` in `a @ b`. XLA would widen the operands of the other gradient."""
    if has_own_instructions(grad, b):
        return jnp.matmul(grad, b if b_transposed else b.mT, preferred_element_type=np.float32)
    return _multiply(name, grad, b, b_transposed=not b_transposed)


def _gradients(name: str, grad: Array, a: Array, b: Array) -> tuple[Array, Array]:
    return (
        summed_to(_left_gradient(name, grad, b, b_transposed=False), a),
        summed_to(_multiply(name, a, grad, a_transposed=True), b),
    )


def has_own_instructions(*operands: Array | Spec) -> str | None:
    """Why XLA is faster at a large product of these, if the left one is not transposed."""
    if all(x.dtype == jnp.bfloat16 for x in operands) and library.multiplies_bfloat16():
        return "XLA multiplies bfloat16 with this processor's own instructions"
    return None


def _is_large(target: Target, kernel: str, rows: int, matrix: Spec) -> str | None:
    # The kernel packs the right operand, which a few rows do not repay.
    k, n = matrix.shape[-2:]
    amounts = {"rows": rows, "multiply_adds": rows * k * n, "features": min(k, n)}
    return crossovers.reached(target, kernel, **amounts)


def _linear_fits(
    x: Spec, kernel: Spec, bias: Spec | None, *, precision: Any, **_: Any
) -> str | None:
    return _fits_in_any_width(precision, x=x, kernel=kernel, bias=bias)


def linear_wins(x: Spec, kernel: Spec, *_: Any, target: Target, **__: Any) -> str | None:
    rows = math.prod(x.shape[:-1])
    return _is_large(target, "linear", rows, kernel) or has_own_instructions(x, kernel)


def _linear_grad_wins(
    grad: Spec, x: Spec, kernel: Spec, *_: Any, target: Target, **__: Any
) -> str | None:
    rows = math.prod(x.shape[:-1])
    if rows <= FEW_ROWS and x.dtype == np.float64:
        return f"in float64, XLA is as fast up to {FEW_ROWS} rows"
    # A pass over the weights takes as long as 16 rows.
    if (rows + 16) * kernel.size < (_SMALL_LAYER if rows > FEW_ROWS else _SMALL_WITH_FEW_ROWS):
        return "in so small a layer, XLA gains more by fusing the gradient with its neighbours"
    return _is_large(target, "linear_grad", rows, kernel)


def _linear_batch(x: Spec, *_: Any, **__: Any) -> set[str] | None:
    return batches.rows(x, axis=-1)


@linear.def_kernel(fits=_linear_fits, wins=linear_wins, batch=_linear_batch)
def _linear(x: Array, kernel: Array, bias: Array | None, *, transposed: bool, **_: Any) -> Array:
    dtype = jnp.result_type(x, kernel, *([] if bias is None else [bias]))
    return dtypes.cast(dense("linear", x, kernel, bias, transposed), dtype)


def _has_few_rows(x: Spec, *others: Any, **options: Any) -> str | None:
    if math.prod(x.shape[:-1]) > FEW_ROWS:
        return f"x has over {FEW_ROWS} rows"
    return limits.floats(x=x) or _linear_fits(x, *others, **options)


def few_rows_win(
    x: Spec, kernel: Spec, *_: Any, transposed: bool, target: Target, **__: Any
) -> str | None:
    if kernel.dtype != np.float32:
        # XLA widens narrow weights first, which takes several times as long as its product.
        amount = {"weights": 4 * kernel.size}
    elif x.size == x.shape[-1]:
        # XLA has a loop of its own for a single row, which only a second thread beats.
        amount = {"weights": kernel.size // 8}
    else:
        amount = {"weights" if transposed else "weights_in_rows": kernel.size}
    is_thin = crossovers.reached(target, "linear", features=min(kernel.shape))
    return is_thin or crossovers.reached(target, "linear_few_rows", **amount)


@linear.def_kernel(fits=_has_few_rows, wins=few_rows_win, batch=_linear_batch)
def _linear_in_place(
    x: Array, kernel: Array, bias: Array | None, *, transposed: bool, **_: Any
) -> Array:
    """Reads the weights where they lie, in their own type."""
    dtype = jnp.result_type(x, kernel, *([] if bias is None else [bias]))
    weights = (
        Weights(kernel, len(kernel), "columns") if transposed else Weights(kernel, kernel.shape[1])
    )
    return dtypes.cast(layers.dense(x, weights, Epilogue(bias=bias), vmap_method=None), dtype)


@linear.grad.def_kernel(
    fits=limits.of_forward(_linear_fits), wins=_linear_grad_wins, batch=_linear_batch
)
def _linear_grad(
    grad: Array, x: Array, kernel: Array, *_: Any, needs: Names, transposed: bool, **__: Any
) -> Gradients:
    grad_x, grad_kernel = dense_gradients("linear_grad", grad, x, kernel, "x" in needs, transposed)
    return {"x": grad_x, "kernel": grad_kernel, "bias": column_sums(grad)}


def _matmul_fits(
    a: Spec, b: Spec, *, precision: Any, preferred_element_type: Any, **_: Any
) -> str | None:
    if min(a.ndim, b.ndim) < 2:
        return "an operand is a vector, and the kernel takes matrices"
    result = None if preferred_element_type is None else Spec((), preferred_element_type)
    return _fits_in_any_width(precision, a=a, b=b, preferred_element_type=result)


def _matmul_is_large(a: Spec, b: Spec, *, target: Target, **_: Any) -> str | None:
    if b.ndim > 2 and a.shape[:-2] != b.shape[:-2]:
        return "a batch axis is broadcast, and XLA folds that into its product"
    rows = a.shape[-2] if b.ndim > 2 else math.prod(a.shape[:-1])
    return _is_large(target, "matmul", rows, b)


def _matmul_wins(a: Spec, b: Spec, *, target: Target, **_: Any) -> str | None:
    return _matmul_is_large(a, b, target=target) or has_own_instructions(a, b)


def _matmul_batch(a: Spec, b: Spec, **_: Any) -> set[str] | None:
    if a.ndim < max(b.ndim, 2) or (a.ndim == b.ndim > 2 and a.shape[0] != b.shape[0]):
        return None
    return {"a", "b"} if a.ndim == b.ndim > 2 else {"a"}


@matmul.def_kernel(fits=_matmul_fits, wins=_matmul_wins, batch=_matmul_batch)
def _matmul(a: Array, b: Array, *, preferred_element_type: Any, **_: Any) -> Array:
    product = dense("matmul", a, b, None) if b.ndim == 2 else _multiply("matmul", a, b)
    return dtypes.cast(product, preferred_element_type or jnp.result_type(a, b))


@matmul.grad.def_kernel(
    fits=limits.of_forward(_matmul_fits),
    wins=limits.of_forward(_matmul_is_large),
    batch=_matmul_batch,
)
def _matmul_grad(grad: Array, a: Array, b: Array, *, needs: Names, **_: Any) -> Gradients:
    if b.ndim == 2:
        grad_a, grad_b = dense_gradients("matmul_grad", grad, a, b, "a" in needs)
    else:
        grad_a, grad_b = _gradients("matmul_grad", grad, a, b)
    return {"a": grad_a, "b": grad_b}
