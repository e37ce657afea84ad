"""Elementwise activations."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim import checks
from jprim.checks import Spec
from jprim.define import op
from jprim.ops._common import Gradients, Names, floated, floated_spec, fold_elementwise, with_slope

# Beyond this, both forms of gelu are exactly 0 or x, in float64 too.
_GELU_LIMIT = 40.0
# The tanh form is x * sigmoid(_LINEAR * x + _CUBIC * x**3). Unlike 1 + tanh, that does not cancel.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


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


def _sigmoid_and_slope(z: Array) -> tuple[Array, Array]:
    """Both to full relative accuracy in both tails, where `s * (1 - s)` would cancel."""
    tail = jnp.exp(jnp.where(z < 0, z, -z))
    larger = 1 / (1 + tail)
    return jnp.where(z < 0, tail * larger, larger), tail * larger * larger


def _tanh_gelu_value(x: Array) -> Array:
    x = jnp.maximum(x, -_GELU_LIMIT)
    return x * lax.logistic(x * (_LINEAR + _CUBIC * x * x))


def _tanh_gelu_slope(x: Array) -> Array:
    x = jnp.clip(x, -_GELU_LIMIT, _GELU_LIMIT)
    gate, gate_slope = _sigmoid_and_slope(x * (_LINEAR + _CUBIC * x * x))
    return gate + x * gate_slope * (_LINEAR + 3 * _CUBIC * x * x)


def _normal_cdf(x: Array) -> Array:
    return 0.5 * lax.erfc(x * -math.sqrt(0.5))


def _exact_gelu_value(x: Array) -> Array:
    return jnp.maximum(x, -_GELU_LIMIT) * _normal_cdf(x)


def _exact_gelu_slope(x: Array) -> Array:
    x = jnp.clip(x, -_GELU_LIMIT, _GELU_LIMIT)
    return _normal_cdf(x) + x * jnp.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))


_tanh_gelu = with_slope(_tanh_gelu_value, _tanh_gelu_slope)
_exact_gelu = with_slope(_exact_gelu_value, _exact_gelu_slope)
