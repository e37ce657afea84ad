"""Elementwise activations. At a kink, each has the slope that `jax.nn` gives it."""

import math
from collections.abc import Callable
from typing import ParamSpec, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import Op, op
from jprim.ops._common import (
    Fold,
    Gradients,
    Names,
    floated,
    floated_spec,
    fold_elementwise,
    with_slope,
)
from jprim.ops._costs import costs
from jprim.ops._pointwise import nan_or_one, of_one_rank

P = ParamSpec("P")
_Elementwise: TypeAlias = Callable[[Array], Array]

# Beyond this, the gates of silu and gelu are exactly 0 or 1, in float64 too.
_GATE_LIMIT = 1000.0
# Beyond this, soft_sign is exactly -1 or 1, in float64 too.
_SOFT_SIGN_LIMIT = 2.0**60
# The tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x**3). Unlike 1 + tanh, that does not cancel.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _activation(*, widen: bool = True) -> Callable[[Callable[P, Array]], Op[P, Array]]:
    """Makes an op of one real operand that turns integers into floats."""

    def shape_rule(x: Spec) -> Spec:
        checks.real(x=x)
        return floated_spec(x)

    def define(body: Callable[P, Array]) -> Op[P, Array]:
        activation = op(body, widen=widen)
        activation.def_shape(shape_rule)
        activation.def_fold(fold_elementwise)
        return activation

    return define


# Rectifiers


@costs(1, 1)
@op(widen=False)
def relu(x: ArrayLike) -> Array:
    """The larger of `x` and 0, in x's dtype. The slope at 0 is 0.

    >>> print(relu(jnp.array([-1.0, 0.5, 7.0])))
    [0.  0.5 7. ]
    """
    return _relu(jnp.asarray(x))


relu.def_fold(fold_elementwise)


@relu.def_shape
def _relu_shape(x: Spec) -> Spec:
    checks.real(x=x)
    return x


# The next layer keeps the output anyway, so this frees x.
@relu.def_backward(saves="output")
def _relu_backward(grad: Array, x: Spec, *, output: Array, needs: Names) -> Gradients:
    return {"x": _through_relu(grad, output)}


@costs(2, 2)
@_activation(widen=False)
def relu6(x: ArrayLike) -> Array:
    """`x` limited to the range from 0 to 6. The slope at both ends is 0.

    >>> print(relu6(jnp.array([-1.0, 0.5, 7.0])))
    [0.  0.5 6. ]
    """
    return _clamped(_with_nan_slope(floated(x)), 0, 6)


@costs(2, 2)
@op
def leaky_relu(x: ArrayLike, negative_slope: ArrayLike = 0.01) -> Array:
    """`x` where it is at least 0, and `negative_slope * x` elsewhere.

    Args:
        x: An array. Integers give floats.
        negative_slope: A number, or an array that broadcasts with `x` and can be learned.

    >>> print(leaky_relu(jnp.array([-2.0, 3.0]), 0.25))
    [-0.5  3. ]
    """
    x, slope = _with_parameter(x, negative_slope)
    x = _with_nan_slope(x)
    # An infinity must not meet a zero: a slope of 0, or the cotangent of the side not taken.
    is_unscaled = (x >= 0) | ((x == -jnp.inf) & (slope == 0))
    return jnp.where(x >= 0, x, slope * jnp.where(is_unscaled, 0, x))


@leaky_relu.def_shape
def _leaky_relu_shape(x: Spec, negative_slope: Spec) -> Spec:
    return _shape_with_parameter(x, negative_slope=negative_slope)


@costs(3, 3)
@op
def elu(x: ArrayLike, alpha: ArrayLike = 1.0) -> Array:
    """The exponential linear unit: `x` where it is positive, and `alpha * expm1(x)` elsewhere.

    Args:
        x: An array. Integers give floats.
        alpha: A number, or an array that broadcasts with `x` and can be learned.

    >>> print(elu(jnp.array([-jnp.inf, 0.0, 3.0]), 2.0))
    [-2.  0.  3.]
    """
    x, alpha = _with_parameter(x, alpha)
    return jnp.where(x > 0, x, alpha * _expm1(jnp.where(x > 0, 0, x)))


@elu.def_shape
def _elu_shape(x: Spec, alpha: Spec) -> Spec:
    return _shape_with_parameter(x, alpha=alpha)


def _with_parameter(x: ArrayLike, parameter: ArrayLike) -> list[Array]:
    x = floated(x)
    return of_one_rank(x, dtypes.cast(parameter, x.dtype))


def _shape_with_parameter(x: Spec, **parameter: Spec) -> Spec:
    checks.real(x=x, **parameter)
    return Spec(checks.broadcast(axis=None, x=x, **parameter), dtypes.inexact_dtype(x.dtype))


def _clamped(x: Array, low: float, high: float) -> Array:
    """Unlike `jnp.clip`, this is flat at the bounds too, and stops even an infinite cotangent."""
    return jnp.where(x >= high, high, _at_least(x, low))


def _at_least(x: Array, low: float) -> Array:
    return jnp.where(x <= low, low, x)


def _through_relu(tangent: Array, output: Array) -> Array:
    return jnp.where(output == 0, 0, tangent * nan_or_one(output))


_relu = jax.custom_jvp(lambda x: lax.max(x, lax.full_like(x, 0, shape=())))
_relu.defjvps(lambda tangent, output, _: _through_relu(tangent, output))
_with_nan_slope = with_slope(lambda x: x, nan_or_one)
# JAX's slope is expm1(x) + 1, which cancels in the tail.
_expm1 = with_slope(lax.expm1, lax.exp)


# Squashing functions


@costs(4, 3)
@_activation()
def sigmoid(x: ArrayLike) -> Array:
    """The logistic function, `1 / (1 + exp(-x))`.

    >>> print(sigmoid(jnp.array([-jnp.inf, 0.0, jnp.inf])))
    [0.  0.5 1. ]
    """
    return _sigmoid(floated(x))


@costs(4, 3)
@_activation()
def hard_sigmoid(x: ArrayLike) -> Array:
    """`relu6(x + 3) / 6`, a sigmoid of straight lines. The slope at -3 and 3 is 0.

    >>> print(hard_sigmoid(jnp.array([-4.0, 0.0, 4.0])))
    [0.  0.5 1. ]
    """
    return _hard_sigmoid(_with_nan_slope(floated(x)))


@costs(3, 3)
@_activation()
def soft_sign(x: ArrayLike) -> Array:
    """`x / (1 + abs(x))`.

    >>> print(soft_sign(jnp.array([-jnp.inf, 1.0, 3.0])))
    [-1.    0.5   0.75]
    """
    return _soft_sign(floated(x))


def _sigmoid_of(
    logit: _Elementwise, logit_slope: _Elementwise
) -> tuple[_Elementwise, _Elementwise]:
    """`sigmoid(logit(x))` and its slope, for a logit that has the sign of `x`.

    Both come from the smaller of the sigmoid and its complement, so neither tail cancels, and XLA
    has only that one array to keep between them.
    """
    tail = jax.custom_jvp(lambda x: lax.logistic(-abs(logit(x))))

    def slope(x: Array) -> Array:
        smaller = tail(x)
        return smaller * (1 - smaller) * logit_slope(x)

    def value(x: Array) -> Array:
        smaller = tail(x)
        return jnp.where(x < 0, smaller, 1 - smaller)

    tail.defjvps(lambda tangent, _, x: tangent * jnp.where(x < 0, slope(x), -slope(x)))
    return value, slope


def _hard_sigmoid(x: Array) -> Array:
    return (_clamped(x, -3, 3) + 3) / 6


def _soft_sign_value(x: Array) -> Array:
    x = _clamped(x, -_SOFT_SIGN_LIMIT, _SOFT_SIGN_LIMIT)
    return x / (1 + abs(x))


_sigmoid_gate, _sigmoid_slope = _sigmoid_of(lambda x: x, jnp.ones_like)
_sigmoid = with_slope(lax.logistic, _sigmoid_slope)
_soft_sign = with_slope(_soft_sign_value, lambda x: lax.square(1 / (1 + abs(x))))


# Gated units: x times a gate that rises from 0 to 1


@costs(5, 6)
@_activation()
def silu(x: ArrayLike) -> Array:
    """The sigmoid linear unit, also called swish: `x * sigmoid(x)`.

    >>> print(silu(jnp.array([-jnp.inf, 0.0, 20.0])))
    [-0.  0. 20.]
    """
    return _silu(floated(x))


@costs(5, 6)
@_activation()
def hard_swish(x: ArrayLike) -> Array:
    """`x * hard_sigmoid(x)`. The slope is 0 at -3, and 1 at 3.

    >>> print(hard_swish(jnp.array([-jnp.inf, 0.0, 4.0])))
    [-0.  0.  4.]
    """
    return _hard_swish(floated(x))


@costs(8, 14)
@op(static="approximate")
def gelu(x: ArrayLike, approximate: bool = True) -> Array:
    """The Gaussian error linear unit: `x` times the normal distribution function of `x`.

    Args:
        x: An array. Integers give floats.
        approximate: Whether to use the tanh form, as `jax.nn` does by default. PyTorch and Paddle
            default to the exact form.

    >>> print(gelu(jnp.array([-jnp.inf, 0.0, 10.0])))
    [-0.  0. 10.]
    """
    return (_tanh_gelu if approximate else _exact_gelu)(floated(x))


gelu.def_fold(fold_elementwise)


@gelu.def_shape
def _gelu_shape(x: Spec, approximate: bool) -> Spec:
    checks.real(x=x)
    checks.flag(approximate=approximate)
    return floated_spec(x)


@gelu.def_backward
def _gelu_backward(grad: Array, x: Array, approximate: bool, *, needs: Names) -> Gradients:
    return {"x": grad * (_tanh_gelu_slope if approximate else _exact_gelu_slope)(x)}


@costs(6, 9)
@op
def swiglu(x: ArrayLike, y: ArrayLike | None = None) -> Array:
    """`silu(x) * y`, the gated unit of Llama's feed-forward layers.

    Args:
        x: An array. Integers give floats.
        y: An array of x's shape; the types are promoted. Without it, the last axis of `x` is
            halved: the first half goes through silu, and the second is `y`.

    >>> print(swiglu(jnp.array([0.0, 20.0, 5.0, 2.0])))
    [ 0. 40.]
    """
    x, y = swiglu_factors(x, y)
    return _silu(x) * y


@swiglu.def_shape
def _swiglu_shape(x: Spec, y: Spec | None) -> Spec:
    checks.real(x=x, **checks.present(y=y))
    if y is not None:
        checks.shape(x.shape, f"x has shape {x.shape}, and swiglu does not broadcast", y=y)
        return Spec(x.shape, dtypes.inexact_dtype(dtypes.promoted_dtype(x, y)))
    checks.min_rank(1, "without y, its last axis is halved", x=x)
    *others, size = x.shape
    if size % 2 != 0:
        fix = "write it as 2 * a symbol" if jax.export.is_symbolic_dim(size) else "pass y"
        raise ValueError(
            f"x has shape {x.shape}, but its last size must be even to be halved: {fix}."
        )
    return Spec((*others, size // 2), dtypes.inexact_dtype(x.dtype))


@swiglu.def_fold
def _swiglu_fold(mapped: Names, x: Spec, y: Spec | None) -> Fold:
    return {} if y is None or len(mapped) == 2 else None


@swiglu.def_backward
def _swiglu_backward(grad: Array, x: Array, y: Array | None, *, needs: Names) -> Gradients:
    gated, linear = swiglu_factors(x, y)
    # Autodiff would start with grad * y, which can overflow where the slope is tiny.
    dx, dy = grad * _silu_slope(gated) * linear, grad * _silu(gated)
    return {"x": jnp.concatenate([dx, dy], -1)} if y is None else {"x": dx, "y": dy}


def swiglu_factors(x: ArrayLike, y: ArrayLike | None) -> tuple[Array, Array]:
    if y is None:
        x, y = jnp.split(x, 2, -1)
    dtype = dtypes.inexact_dtype(jnp.result_type(x, y))
    return dtypes.cast(x, dtype), dtypes.cast(y, dtype)


def _gated(gate: _Elementwise, slope: _Elementwise) -> _Elementwise:
    """`x * gate(x)`, in which -inf does not meet the gate's zero."""
    return with_slope(lambda x: _at_least(x, -_GATE_LIMIT) * gate(x), slope)


def _gated_slope(gate: _Elementwise, gate_slope: _Elementwise) -> _Elementwise:
    return lambda x: gate(x) + _within_gate(x) * gate_slope(x)


def _within_gate(x: Array) -> Array:
    return _clamped(x, -_GATE_LIMIT, _GATE_LIMIT)


def _normal_cdf(x: Array) -> Array:
    return 0.5 * lax.erfc(x * -math.sqrt(0.5))


def _normal_density(x: Array) -> Array:
    return lax.exp(-0.5 * lax.square(_within_gate(x))) / math.sqrt(2 * math.pi)


_tanh_gate, _tanh_gate_slope = _sigmoid_of(
    lambda x: x * (_LINEAR + _CUBIC * x * x),
    lambda x: _LINEAR + 3 * _CUBIC * lax.square(_within_gate(x)),
)
_silu_slope = _gated_slope(_sigmoid_gate, _sigmoid_slope)
_tanh_gelu_slope = _gated_slope(_tanh_gate, _tanh_gate_slope)
_exact_gelu_slope = _gated_slope(_normal_cdf, _normal_density)
# For positive x, lax.logistic is an ulp closer than the gate that the slope uses.
_silu = _gated(lax.logistic, _silu_slope)
_tanh_gelu = _gated(_tanh_gate, _tanh_gelu_slope)
_exact_gelu = _gated(_normal_cdf, _exact_gelu_slope)
_hard_swish = with_slope(
    lambda x: _at_least(x, -3) * _hard_sigmoid(x),
    lambda x: jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, (x + 1.5) / 3)),
)
