"""Matrix products."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim import checks, dtypes
from jprim.checks import Spec
from jprim.define import op
from jprim.ops._common import Fold, Gradients, Names, along
from jprim.rules.sharding import explicit_sharding


@op(widen=False)
def linear(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    precision: lax.PrecisionLike = None,
    out_sharding: Any = None,
) -> Array:
    """A dense layer: `x @ kernel + bias`.

    Half-precision operands go into the product as they are. It accumulates in float32, and is
    rounded once, after the bias.

    Args:
        x: An array of shape [..., in].
        kernel: [in, out]. PyTorch stores the transpose.
        bias: [out].
        precision: As in `jax.lax.dot_general`.
        out_sharding: As in `jax.lax.dot_general`.

    >>> print(linear(jnp.ones(3), jnp.ones((3, 2)), jnp.array([0.0, 1.0])))
    [3. 4.]
    """
    x, kernel = jnp.asarray(x), jnp.asarray(kernel)
    dtype = jnp.result_type(x, kernel, *([] if bias is None else [bias]))
    y = _contract(x, [x.ndim - 1], kernel, [0], precision, out_sharding)
    if bias is not None:
        y = dtypes.cast(y, dtypes.compute_dtype(dtype))
        y = y + along(bias, y, [y.ndim - 1])
    return dtypes.cast(y, dtype)


@linear.def_shape
def _linear_shape(
    x: Spec, kernel: Spec, bias: Spec | None, *, precision: Any, out_sharding: Any
) -> Spec:
    biases = checks.present(bias=bias)
    checks.numeric(x=x, kernel=kernel, **biases)
    checks.min_rank(1, "[..., in]", x=x)
    checks.rank(2, "[in, out]", kernel=kernel)
    features, outputs = x.shape[-1], kernel.shape[1]
    checks.shape(
        (features, outputs), f"must be [in, out], and x has {features} features", kernel=kernel
    )
    checks.shape((outputs,), f"kernel has {outputs} outputs", **biases)
    return Spec((*x.shape[:-1], outputs), dtypes.promoted_dtype(x, kernel, *biases.values()))


@linear.def_fold
def _linear_fold(mapped: Names, *_: Any, precision: Any, out_sharding: Any) -> Fold:
    return {} if mapped == {"x"} and out_sharding is None else None


# Autodiff would widen the cotangent of a half-precision product, and miss the matrix units.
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
) -> Gradients:
    rows = tuple(range(x.ndim - 1))
    return {
        "x": _contract(grad, [x.ndim - 1], kernel, [1], precision, explicit_sharding(x)),
        "kernel": _contract(x, rows, grad, rows, precision, explicit_sharding(kernel)),
        "bias": dtypes.widened(grad).sum(rows),
    }


def _contract(
    a: Array,
    a_axes: Sequence[int],
    b: Array,
    b_axes: Sequence[int],
    precision: Any,
    out_sharding: Any,
) -> Array:
    """The product of `a` and `b`, summed over pairs of axes, in at least float32."""
    dtype = jnp.result_type(a, b)
    return lax.dot_general(
        dtypes.cast(a, dtype),
        dtypes.cast(b, dtype),
        ((a_axes, b_axes), ((), ())),
        precision,
        preferred_element_type=jnp.float32 if dtypes.is_half(dtype) else None,
        out_sharding=out_sharding,
    )
