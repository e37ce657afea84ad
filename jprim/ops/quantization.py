"""Weights of 4 and 8 bits in 32-bit words, and the rounding of a layer's input to integers.

A word holds neighbouring inputs of one output. decoding.h reads this layout.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Inputs are padded to whole groups. With 4 bits, each group of an output has a scale.
GROUP = 32
# A longer row is rounded in pieces.
_PIECE = 2048
_LARGEST_INPUT = {"int8": 127, "int16": 8191}
# Beyond so many times its row's mean size, an input is an outlier.
_LIMIT_IN_MEANS = 10
# A group's largest weight is tried at each of these integers, beyond the lowest too.
_EXTREMES = (-7.0, -7.5, -8.0, -8.5, -9.0)


def in_four_bits(values: Array) -> tuple[Array, Array, Array]:
    """A matrix as integers from -8 to 7, an int8 for each group, and a float for each output."""
    groups = _padded(values).reshape(-1, GROUP, values.shape[1])
    high, low = groups.max(1, keepdims=True), groups.min(1, keepdims=True)
    extreme = jnp.where(high > -low, high, low)
    largest = abs(extreme).max(0, keepdims=True)
    unit = jnp.where(largest == 0, 1, largest) / (127 * -max(_EXTREMES))

    def rounded(scale: Array) -> Array:
        return jnp.clip(jnp.round(groups / (scale * unit)), -8, 7)

    def tried(integer: Array) -> tuple[Array, Array]:
        scale = jnp.round(extreme / (integer * unit))
        scale = jnp.where(scale == 0, 1, scale)
        return scale, jnp.square(rounded(scale) * scale - groups / unit).sum(1, keepdims=True)

    scales, errors = lax.map(tried, np.array(_EXTREMES, np.float32))
    best = jnp.take_along_axis(scales, errors.argmin(0, keepdims=True), 0)[0]
    return rounded(best).reshape(-1, values.shape[1]), best[:, 0].astype(np.int8), unit.ravel()


def as_words(integers: Array, bits: int) -> Array:
    """[inputs, outputs] as [words, outputs]."""
    parts = _padded(integers).astype(np.int32).reshape(-1, 32 // bits, integers.shape[1])
    return ((parts & 2**bits - 1) << _first_bits(bits)[:, None]).sum(1, np.int32)


def from_words(words: Array, group_scales: Array | None, inputs: int) -> Array:
    """[..., words] as float32 [..., inputs]. Weights of 4 bits have `group_scales`."""
    bits = 8 if group_scales is None else 4
    shifts = lax.broadcast_to_rank(32 - bits - _first_bits(bits), words.ndim + 1)
    values = ((words[..., None] << shifts) >> 32 - bits).astype(np.float32)
    if group_scales is not None:
        values = values.reshape(*group_scales.shape, GROUP) * group_scales[..., None].astype(
            np.float32
        )
    return values.reshape(*words.shape[:-1], -1)[..., :inputs]


def rounded_rows(x: Array, dtype: Any) -> Array:
    """`x`, with each row rounded: to 14 bits of its largest element, or to 8 but for outliers."""

    def rounded(x: Array) -> Array:
        limit = abs(x).max(-1, keepdims=True)
        limit = jnp.where(jnp.isinf(limit), np.nan, limit)
        if dtype == "int8":
            bound = limit
            # The second turn leaves out what the outliers themselves added to the mean.
            for _ in range(2):
                mean = jnp.minimum(abs(x), bound).mean(-1, keepdims=True)
                bound = jnp.minimum(bound, _LIMIT_IN_MEANS * mean)
            limit = jnp.where(abs(x) > bound, 0, abs(x)).max(-1, keepdims=True) + 0 * limit
        step = limit / _LARGEST_INPUT[dtype]
        return jnp.where(abs(x) > limit, x, jnp.round(x / jnp.where(step == 0, 1, step)) * step)

    pieces = jnp.split(x, list(range(_PIECE, x.shape[-1], _PIECE)), -1)
    return jnp.concatenate(list(map(rounded, pieces)), -1)


def _first_bits(bits: int) -> Array:
    """Neighbours lie in a word's two halves, so that one shift gives a pair of 16 bits."""
    places = jnp.arange(32 // bits, dtype=np.int32)
    return 16 * (places % 2) + bits * (places // 2)


def _padded(matrix: Array) -> Array:
    return jnp.pad(matrix, [(0, -len(matrix) % GROUP), (0, 0)])
