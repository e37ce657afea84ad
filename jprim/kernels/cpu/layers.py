"""What the kernels of whole layers take: weights in any type and layout, and an epilogue."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.kernels.cpu import library
from jprim.ops.fused import INTEGERS, Activation, Layout

# `ActivationKind` in epilogue.h, and `Weights::Layout` in weights.h.
_ACTIVATIONS = ("clamp", "tanh gelu", "exact gelu", "silu", "sigmoid", "tanh")
LAYOUTS = {"rows": 0, "columns": 1, "panels": 2, "words": 2}

WEIGHT_TYPES = tuple(map(np.dtype, (np.float32, jnp.bfloat16, np.float16, np.int8)))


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
    """A matrix [in, outputs]: as it is, transposed, or as panels of elements or words."""

    values: Array
    outputs: int
    layout: Layout = "rows"
    group_scales: Array | None = None


def wide(x: Array | None) -> Array:
    """`x` as the kernels take it. An absent bias is empty."""
    return jnp.zeros(0, np.float32) if x is None else dtypes.cast(x, np.float32)


def attributes(activation: Activation) -> dict[str, Any]:
    """`EpilogueOptions` in epilogue.h."""
    kind, low, high = _ACTIVATIONS.index(activation.name), activation.low, activation.high
    return {"activation": np.int32(kind), "low": np.float32(low), "high": np.float32(high)}


def call(
    name: str,
    shape: tuple[int, ...],
    x: Array,
    weights: Array | Weights,
    epilogue: Epilogue,
    *others: Array,
    **rest: Any,
) -> Array:
    """Runs a kernel whose signature starts `WithEpilogue`."""
    if isinstance(weights, Weights):
        rest["layout"] = np.int32(LAYOUTS[weights.layout])
        weights = weights.values
    return library.call(
        name,
        Spec(shape, np.float32),
        wide(x),
        weights,
        *map(wide, epilogue[:-1]),
        *others,
        epilogue=attributes(epilogue.activation),
        **{"vmap_method": "sequential", **rest},
    )


def dense(
    x: Array, weights: Weights, epilogue: Epilogue, compute: str | None = None, **rest: Any
) -> Array:
    operands = (*x.shape[:-1], weights.outputs), x, weights, epilogue
    groups = jnp.zeros(0, np.int8) if weights.group_scales is None else weights.group_scales
    return call("linear_fused", *operands, groups, bits=np.int32(INTEGERS.get(compute, 0)), **rest)
