"""Each activation's worst error against float64, beside that of jax.nn."""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jprim
from benchmarks.suites import Rows

DTYPES = ("float16", "bfloat16", "float32")
# XLA flushes what is below 2^-126. A gate does so while x times the gate is still 2^10 above that.
NEGLIGIBLE = 2.0**-116
SMALLEST_NORMAL = 2.0**-126


@dataclasses.dataclass
class Activation:
    """One row: the two contestants, and the truth in float64 NumPy.

    Attributes:
        gate: For a function `x * gate(x)`, whose slope has a zero where two terms of that size
            cancel.
    """

    ours: Callable
    theirs: Callable
    value: Callable
    slope: Callable
    gate: Callable = np.zeros_like
    implementation: str = "decomposition"


class Error(NamedTuple):
    """The worst error in ulp among finite results, and how many are wrongly finite or not."""

    ulp: float
    failures: int

    def __str__(self):
        ulp = f"{self.ulp:.2f}" if self.ulp < 10 else f"{self.ulp:.0f}"
        ulp = ulp if self.ulp < 1e4 else f"{self.ulp:.0e}".replace("e+0", "e").replace("e+", "e")
        return f"{ulp} ({self.failures})" if self.failures else ulp


def named(name, value, slope):
    return Activation(getattr(jprim, name), getattr(jax.nn, name), value, slope)


def gated(ours, theirs, gate, gate_slope):
    def times(x, factor):
        return np.where(factor == 0, 0, x * factor)

    def slope(x):
        # Every gate is flat this far out, and its formula would overflow further on.
        return gate(x) + times(x, gate_slope(np.clip(x, -1e4, 1e4)))

    return Activation(ours, theirs, lambda x: times(x, gate(x)), slope, gate)


def sigmoid_slope(x):
    return special.expit(x) * special.expit(-x)


def hard_sigmoid(x):
    return np.clip(x + 3, 0, 6) / 6


def hard_sigmoid_slope(x):
    return (abs(x) < 3) / 6


def tanh_gelu_logit(x):
    return np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)


def tanh_gelu_gate_slope(x):
    return sigmoid_slope(tanh_gelu_logit(x)) * np.sqrt(8 / np.pi) * (1 + 3 * 0.044715 * x**2)


TANH_GELU = gated(
    jprim.gelu, jax.nn.gelu, lambda x: special.expit(tanh_gelu_logit(x)), tanh_gelu_gate_slope
)
EXACT_GELU = gated(
    functools.partial(jprim.gelu, approximate=False),
    functools.partial(jax.nn.gelu, approximate=False),
    special.ndtr,
    lambda x: np.exp(-x * x / 2) / np.sqrt(2 * np.pi),
)
SILU = gated(jprim.silu, jax.nn.silu, special.expit, sigmoid_slope)

ACTIVATIONS = {
    "relu": named("relu", lambda x: np.maximum(x, 0), lambda x: x > 0),
    "relu6": named("relu6", lambda x: np.clip(x, 0, 6), lambda x: (x > 0) & (x < 6)),
    "leaky_relu": named(
        "leaky_relu", lambda x: np.maximum(x, 0.01 * x), lambda x: np.where(x < 0, 0.01, 1)
    ),
    "elu": named("elu", lambda x: np.where(x > 0, x, np.expm1(x)), lambda x: np.exp(x.clip(max=0))),
    "sigmoid": named("sigmoid", special.expit, sigmoid_slope),
    "hard_sigmoid": named("hard_sigmoid", hard_sigmoid, hard_sigmoid_slope),
    "soft_sign": named(
        "soft_sign",
        lambda x: np.where(np.isinf(x), np.sign(x), x / (1 + abs(x))),
        lambda x: (1 + abs(x)) ** -2,
    ),
    "hard_swish": gated(jprim.hard_swish, jax.nn.hard_swish, hard_sigmoid, hard_sigmoid_slope),
    "silu": SILU,
    "swiglu, y = 0.75": Activation(
        lambda x: jprim.swiglu(x, jnp.full_like(x, 0.75)),
        lambda x: jax.nn.silu(x) * 0.75,
        lambda x: SILU.value(x) * 0.75,
        lambda x: SILU.slope(x) * 0.75,
        lambda x: SILU.gate(x) * 0.75,
    ),
    "gelu, tanh": TANH_GELU,
    "gelu, tanh, kernel": dataclasses.replace(TANH_GELU, implementation="native"),
    "gelu, exact": EXACT_GELU,
    "gelu, exact, kernel": dataclasses.replace(EXACT_GELU, implementation="native"),
}


@functools.cache
def inputs(dtype):
    """Every value of a half type. For float32, two million from all of its range."""
    if dtype != "float32":
        return np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    # A prime stride reaches every exponent without repeating the low bits.
    everywhere = np.arange(0, 2**32, 4099).astype(np.uint32).view(np.float32)
    ordinary = np.random.default_rng(0).uniform(-16, 16, 2**20).astype(np.float32)
    kinks = np.float32([-3, 3, 6])
    around_kinks = [np.nextafter(kinks, np.float32(side)) for side in (-np.inf, np.inf)]
    ends = np.float32([-np.inf, -0.0, np.inf])
    return np.concatenate([everywhere, ordinary, kinks, *around_kinks, ends])


def error_of(result, truth, scale):
    """The error of `result`, in units of its type's spacing at `truth`, or at a larger `scale`."""
    limits = jnp.finfo(result.dtype)
    result = np.asarray(result).astype(np.float64)
    _, exponent = np.frexp(np.maximum(np.maximum(abs(truth), scale), float(limits.tiny)))
    ulps = abs(result - truth) / np.ldexp(float(limits.eps), exponent - 1)
    are_finite = np.isfinite(result) & np.isfinite(truth)
    are_negligible = (abs(result) < NEGLIGIBLE) & (abs(truth) < NEGLIGIBLE)
    agree = (result == truth) | (np.isnan(result) & np.isnan(truth))
    worst = ulps.max(initial=0, where=are_finite & ~are_negligible)
    return Error(float(worst), int(np.sum(~are_finite & ~agree)))


@np.errstate(all="ignore")
def measure(activation, dtype):
    """A pair of Errors, jprim's and jax.nn's, for "value" and for "derivative"."""
    x = inputs(dtype)
    wide = x.astype(np.float64)
    # XLA reads a subnormal number as zero, which decides the side of a kink that it is on.
    wide = np.where(abs(wide) < SMALLEST_NORMAL, 0, wide)
    value, gate = activation.value(wide), activation.gate(wide)
    slope = np.where(np.isnan(wide), np.nan, activation.slope(wide))

    def errors(fn):
        def value_and_slope(x):
            y, pullback = jax.vjp(fn, x)
            return y, *pullback(jnp.ones_like(y))

        y, dx = jax.jit(value_and_slope)(x)
        return error_of(y, value, 0), error_of(dx, slope, gate)

    with jprim.implementation(activation.implementation):
        pairs = zip(errors(activation.ours), errors(activation.theirs), strict=True)
    return dict(zip(("value", "derivative"), pairs, strict=True))


def dtypes_of(activation):
    return DTYPES if activation.implementation == "decomposition" or jprim.load_kernels() else ()


def rows(options: argparse.Namespace) -> Rows:
    measured = functools.cache(lambda name, dtype: measure(ACTIVATIONS[name], dtype))

    def row(name, part):
        return {
            f"{dtype} {library}": str(error)
            for dtype in dtypes_of(ACTIVATIONS[name])
            for library, error in zip(("jprim", "jax.nn"), measured(name, dtype)[part], strict=True)
        }

    for name in ACTIVATIONS:
        for part in ("value", "derivative"):
            yield f"{name}, {part}", functools.partial(row, name, part)
