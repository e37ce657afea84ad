"""Resampling along one axis: each result is a weighted sum of a few neighbours."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jprim.ops._common import along, masked

# Up to this many, XLA fuses the taps into one loop without storing them.
_MOST_UNROLLED = 8


class Taps(NamedTuple):
    """Result `i` is the sum of `weights[i, k] * x[starts[i] + k]` over the nonzero weights."""

    starts: np.ndarray[Any, Any]
    weights: np.ndarray[Any, Any]

    def transposed(self, size: int) -> "Taps":
        """The taps of the gradient, where `x` has `size` elements."""
        results, places = np.nonzero(self.weights)
        sources, starts = self.starts[results] + places, np.full(size, len(self.starts))
        np.minimum.at(starts, sources, results)
        count = (results - starts[sources]).max() + 1
        starts = np.minimum(starts, len(self.starts) - count)
        weights = np.zeros((size, count))
        weights[sources, results - starts[sources]] = self.weights[results, places]
        return Taps(starts, weights)

    def apply(self, x: Array, axis: int) -> Array:
        def weighted(places: Any, weights: Any) -> Array:
            index = (slice(None),) * axis + (places.astype(np.int32),)
            taken = x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
            axes = range(axis, axis + weights.ndim)
            if not np.isin(weights, (0, 1)).all():
                taken *= along(weights.astype(x.dtype), taken, axes)
            # A weight of 0 keeps out a NaN.
            is_tap = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1)) != 0
            return masked(taken, None if is_tap.all() else is_tap, 0)

        places = self.starts[:, None] + np.arange(self.weights.shape[1])
        if places.shape[1] > _MOST_UNROLLED:
            return weighted(places, self.weights).sum(axis + 1)
        return functools.reduce(lax.add, map(weighted, places.T, self.weights.T))


def nearest(old: int, new: int) -> Taps:
    """The element in which the centre of each result lies."""
    return Taps((2 * np.arange(new) + 1) * old // (2 * new), np.ones((new, 1)))


def linear(old: int, new: int, antialias: bool) -> Taps:
    """A triangle around the centre of each result, which antialiasing widens to its size."""
    centres = ((2 * np.arange(new) + 1) * old - new) / (2 * new)
    reach = max(old / new, 1) if antialias else 1
    count = min(math.ceil(2 * reach), old)
    starts = np.clip(np.floor(centres - reach).astype(int) + 1, 0, old - count)
    distances = abs(starts[:, None] + np.arange(count) - centres[:, None])
    weights = np.maximum(1 - distances / reach, 0)
    return Taps(starts, weights / weights.sum(1, keepdims=True))
