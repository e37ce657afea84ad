"""Activations, softmax, its logarithm and logsumexp."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jprim.ops import activation
from jprim.ops import logsumexp as logsumexps
from jprim.ops import softmax as softmaxes
from jprim.passes.raising.layout import Layout, require
from jprim.passes.raising.match import Match
from jprim.passes.raising.pattern import CONSTANT, either, parameter, replaces


def _tanh_gelu(x: Array) -> Array:
    root = math.sqrt(2 / math.pi)
    inner = either(root * (x + 0.044715 * x**3), root * x * (1 + 0.044715 * x**2))
    return 0.5 * x * (1 + lax.tanh(inner))


def _exact_gelu(x: Array) -> Array:
    return 0.5 * x * either(lax.erfc(-x / math.sqrt(2)), 1 + lax.erf(x / math.sqrt(2)))


@replaces(_tanh_gelu, "tanh", x="a")
def tanh_gelu(match: Match) -> tuple[Array, Layout]:
    return activation.gelu(match.array("x", match.layout)), match.layout


@replaces(_exact_gelu, "erf erfc", x="a")
def exact_gelu(match: Match) -> tuple[Array, Layout]:
    return activation.gelu(match.array("x", match.layout), approximate=False), match.layout


def _sigmoid(x: Array) -> Array:
    return either(lax.logistic(x), 1 / (1 + lax.exp(-x)))


@replaces(lambda x: x * _sigmoid(x), "logistic exp", x="a")
def silu(match: Match) -> tuple[Array, Layout]:
    return activation.silu(match.array("x", match.layout)), match.layout


@replaces(lambda x, y: x * _sigmoid(x) * y, "logistic exp", x="a", y=parameter("a"))
def swiglu(match: Match) -> tuple[Array, Layout]:
    require(match.operands["y"].value.constant is None)
    x, y = match.array("x", match.layout), match.whole("y", match.layout)
    return activation.swiglu(x, y), match.layout


@replaces(lambda x, slope: x * lax.logistic(slope * x), "logistic", x="a", slope=CONSTANT)
def steeper_silu(match: Match) -> tuple[Array, Layout]:
    """CLIP's "quick gelu" has a slope of 1.702."""
    slope = float(match.constants["slope"])
    require(1 < slope < 4)
    x = match.array("x", match.layout)
    # `slope * x` may overflow where the result, which is x itself by then, does not.
    is_large = x > jnp.finfo(x.dtype).max / 4
    return jnp.where(is_large, x, activation.silu(slope * x) / slope), match.layout


def _peak(x: Array) -> Array:
    # Shifting a row changes nothing, so the gradient is the same with and without the peak's.
    peak = x.max(-1, keepdims=True)
    return either(lax.stop_gradient(peak), peak)


def unmasked_logsumexp(x: Array) -> Array:
    peak = _peak(x)
    by_hand = lax.log(lax.exp(x - peak).sum(-1)) + peak.squeeze(-1)
    return either(jax.nn.logsumexp(x, -1), by_hand)


def _logsumexp(x: Array, where: Array) -> Array:
    return either(unmasked_logsumexp(x), jax.nn.logsumexp(x, -1, where=where))


def unmasked_softmax(x: Array) -> Array:
    exps = lax.exp(x - _peak(x))
    return exps / exps.sum(-1, keepdims=True)


def _softmax(x: Array, where: Array) -> Array:
    return either(unmasked_softmax(x), jax.nn.softmax(x, where=where))


def unmasked_log_softmax(x: Array) -> Array:
    shifted = x - _peak(x)
    by_hand = shifted - lax.log(lax.exp(shifted).sum(-1, keepdims=True))
    return either(by_hand, x - unmasked_logsumexp(x)[:, None])


def _log_softmax(x: Array, where: Array) -> Array:
    return either(unmasked_log_softmax(x), jax.nn.log_softmax(x, where=where))


def _along_rows(op: Callable[..., Array], match: Match) -> tuple[Array, Layout]:
    x, where = match.array("x", match.layout), match.compact("where", match.layout)
    return op(x, match.axes("r"), where), match.layout


@replaces(_softmax, "exp", x="br", where=parameter("br", bool))
def softmax(match: Match) -> tuple[Array, Layout]:
    return _along_rows(softmaxes.softmax, match)


@replaces(_log_softmax, "log", x="br", where=parameter("br", bool))
def log_softmax(match: Match) -> tuple[Array, Layout]:
    # XLA fuses it into what reads it, and shares its exponentials with the gradient. The kernels
    # would store the result and take them twice.
    if match.result.value.dtype == jnp.float32:
        match.wins_on = ()
    return _along_rows(softmaxes.log_softmax, match)


@replaces(_logsumexp, "log", x="br", where=parameter("br", bool))
def logsumexp(match: Match) -> tuple[Array, Layout]:
    layout, summed = match.operands["x"].layout, match.part("x", "r")
    require(summed and all(axis in layout for axis in summed))
    axes, where = tuple(map(layout.index, summed)), match.compact("where", layout)
    y = logsumexps.logsumexp(match.array("x"), axes, where=where)
    assert isinstance(y, Array)
    return y, [axis for axis in layout if axis not in summed]
