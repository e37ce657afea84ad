"""Resampling along one axis: each result is a weighted sum of a few neighbours."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from jax import Array, lax

from jprim.ops._common import along, masked

# Up to this many, XLA fuses the taps into one loop without storing them.
_MOST_UNROLLED = 8
# A loop over the taps is no longer than this. Where that takes larger steps, each stores 1/64 of x.
_MOST_STEPS = 128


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
        places = (self.starts[:, None] + np.arange(self.weights.shape[1])).astype(np.int32)
        weights, count = self.weights.astype(x.dtype), places.shape[1]
        if count <= _MOST_UNROLLED:
            return _weighted_sum(x, axis, places, weights)
        # All the taps at once would be a copy of x, twice its size. A loop takes a few at a time.
        size = max(_MOST_UNROLLED, math.ceil(count / _MOST_STEPS))
        first = count % size or size

        def in_steps(table: Any) -> Any:
            return table[:, first:].reshape(len(table), -1, size).swapaxes(0, 1)

        def step(total: Array, taps: tuple[Array, Array]) -> tuple[Array, None]:
            return total + _weighted_sum(x, axis, *taps), None

        total = _weighted_sum(x, axis, places[:, :first], weights[:, :first])
        return lax.scan(step, total, (in_steps(places), in_steps(weights)))[0]


def _weighted_sum(x: Array, axis: int, places: Any, weights: Any) -> Array:
    """Sums the taps in two tables of shape [results, taps], which may be traced."""

    def weighted(places: Any, weights: Any) -> Array:
        index = (slice(None),) * axis + (places,)
        taken = x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
        is_known = isinstance(weights, np.ndarray)
        if not (is_known and np.isin(weights, (0, 1)).all()):
            taken *= along(weights, taken, range(axis, axis + weights.ndim))
        # A weight of 0 keeps out a NaN.
        is_tap = weights.reshape(weights.shape + (1,) * (x.ndim - axis - 1)) != 0
        return masked(taken, None if is_known and is_tap.all() else is_tap, 0)

    if places.shape[1] > _MOST_UNROLLED:
        return weighted(places, weights).sum(axis + 1)
    return functools.reduce(lax.add, map(weighted, places.T, weights.T))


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
