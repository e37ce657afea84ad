"""What the kernels of whole layers take: weights in any type and layout, and an epilogue."""

import math
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.kernels.cpu import library

# `ActivationKind` in epilogue.h, and `Weights::Layout` in weights.h.
_ACTIVATIONS = ("clamp", "tanh gelu", "exact gelu", "silu", "sigmoid", "tanh")
_LAYOUTS = ("rows", "columns", "panels")

WEIGHT_TYPES = tuple(map(np.dtype, (np.float32, jnp.bfloat16, np.float16, np.int8)))


class Activation(NamedTuple):
    name: str = "clamp"
    low: float = -math.inf
    high: float = math.inf

    def options(self) -> dict[str, Any]:
        """`EpilogueOptions` in epilogue.h."""
        kind = np.int32(_ACTIVATIONS.index(self.name))
        return {"activation": kind, "low": np.float32(self.low), "high": np.float32(self.high)}


class Epilogue(NamedTuple):
    """`activation((y * scale + bias) * second_scale + second_bias + residual)`.

    The scales and the biases have a value for each channel.
    """

    scale: Array | None = None
    bias: Array | None = None
    second_scale: Array | None = None
    second_bias: Array | None = None
    residual: Array | None = None
    activation: Activation = Activation()


class Weights(NamedTuple):
    """A matrix [in, outputs]: as it is, transposed, or as `packed` leaves it."""

    values: Array
    outputs: int
    layout: Literal["rows", "columns", "panels"] = "rows"


def wide(x: Array | None) -> Array:
    """`x` as the kernels take it. An absent bias is empty."""
    return jnp.zeros(0, np.float32) if x is None else dtypes.cast(x, np.float32)


def packed(matrix: Array, panel: int) -> Array:
    """A matrix [k, n] as panels [n / panel, k, panel], which a kernel reads from end to end."""
    padded = jnp.pad(matrix, [(0, 0), (0, -matrix.shape[1] % panel)])
    return padded.reshape(len(matrix), -1, panel).swapaxes(0, 1)


def unpacked(panels: Array, columns: int) -> Array:
    return panels.swapaxes(0, 1).reshape(panels.shape[1], -1)[:, :columns]


def call(
    name: str,
    shape: tuple[int, ...],
    x: Array,
    weights: Array | Weights,
    epilogue: Epilogue,
    **rest: Any,
) -> Array:
    """Runs a kernel whose signature starts `WithEpilogue`."""
    if isinstance(weights, Weights):
        rest["layout"] = np.int32(_LAYOUTS.index(weights.layout))
        weights = weights.values
    return library.call(
        name,
        Spec(shape, np.float32),
        wide(x),
        weights,
        *map(wide, epilogue[:-1]),
        epilogue=epilogue.activation.options(),
        **{"vmap_method": "sequential", **rest},
    )


def dense(x: Array, weights: Weights, epilogue: Epilogue, **rest: Any) -> Array:
    return call("linear_fused", (*x.shape[:-1], weights.outputs), x, weights, epilogue, **rest)
