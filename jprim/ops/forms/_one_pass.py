"""Means and variances from about one read of the values, accurate whatever the mean and order."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import dtypes
from jprim.ops._moments import Moments, distance, first_along
from jprim.rules.sharding import explicit_sharding

# The mean of any 1/16 of the values is within 4 standard deviations of the mean of all.
_SAMPLED_SHARE = 16
_LEAST_SAMPLE = 32
# Sums that keep eight GPUs busy, and the fewest values that are worth a sum of their own.
_BUSY_THREADS = 2**18
_LEAST_BLOCK = 128


def by_sums(x: Array, axes: tuple[int, ...]) -> Moments:
    """The moments without `axes`, from two plain sums of the distances from a sample's mean."""
    sample = dtypes.widened(_sample(x, axes))
    first = first_along(sample, axes)
    origin = first + _minus(sample, first).mean(axes, keepdims=True)
    # XLA would store distances that both sums share, so each has its own.
    x = dtypes.widened(x)
    offset = mean(_minus(x, origin), axes)
    square = mean(lax.square(jnp.where(x != origin, origin - x, 0)), axes)
    return Moments(*_nearest(origin.squeeze(axes), offset), square - offset * offset)


def mean(x: Array, axes: tuple[int, ...]) -> Array:
    """`x.mean(axes)`, in blocks if there are few results: XLA fuses nothing into such a sum."""
    count = math.prod(x.shape[axis] for axis in axes)
    # XLA cuts a sum over the whole batch into blocks by itself.
    if not axes or x.size == 0 or {0, x.ndim - 1} & set(axes) or explicit_sharding(x):
        return x.mean(axes)
    wanted, first = min(_BUSY_THREADS * count // x.size, count // _LEAST_BLOCK), axes[0]
    blocks = max((n for n in range(1, wanted + 1) if x.shape[first] % n == 0), default=1)
    split = x.reshape(*x.shape[:first], blocks, -1, *x.shape[first + 1 :])
    return split.mean([axis + 1 for axis in axes]).mean(first)


def _minus(x: Array, origin: Array) -> Array:
    # Equal values give 0 even where XLA fuses a product into the subtraction, and skips a rounding.
    return jnp.where(x == origin, 0, x - origin)


def _sample(x: Array, axes: tuple[int, ...]) -> Array:
    sharding, count = explicit_sharding(x), math.prod(x.shape[axis] for axis in axes)
    whole = [axis for axis in axes if not (sharding and sharding.spec[axis])]
    if not whole or count <= _LEAST_SAMPLE:
        return x
    axis = max(whole, key=x.shape.__getitem__)
    share = max(1 / _SAMPLED_SHARE, _LEAST_SAMPLE / count)
    return lax.slice_in_dim(x, 0, math.ceil(share * x.shape[axis]), axis=axis)


def by_merging(x: Array, axes: tuple[int, ...]) -> Moments:
    """The moments without `axes`, from one reduction.

    On a GPU, XLA fuses it with what makes `x` only if it runs along the last axis.
    """
    x = dtypes.widened(x)
    return merged(Moments(x, jnp.zeros_like(x), jnp.zeros_like(x)), axes)


def merged(parts: Moments, axes: tuple[int, ...]) -> Moments:
    """The moments of the equally large parts along `axes`, in one round of collectives."""
    each = _Part(jnp.ones_like(parts.origin), *parts, jnp.zeros_like(parts.origin))
    nothing = _Part(*[np.zeros((), parts.origin.dtype)] * len(each))
    whole = lax.reduce(each, nothing, _merge, axes)
    count = math.prod(parts.origin.shape[axis] for axis in axes)
    return Moments(whole.origin, whole.offset, whole.squares / count)


class _Part(NamedTuple):
    """Values with the mean `origin + offset`, and squared distances of `squares + rest`."""

    size: Any
    origin: Any
    offset: Any
    squares: Any
    rest: Any


def _merge(a: _Part, b: _Part) -> _Part:
    """Chan's formula. The larger part's mean moves least, so no outlier costs digits."""
    is_a = a.size >= b.size
    base = _Part(*(lax.select(is_a, *pair) for pair in zip(a, b, strict=True)))
    other = _Part(*(lax.select(is_a, *pair) for pair in zip(b, a, strict=True)))
    size = a.size + b.size
    gap = distance(other.origin, base.origin) + (other.offset - base.offset)
    step = gap * (other.size / jnp.maximum(size, 1))
    added = other.squares + step * gap * base.size + (a.rest + b.rest)
    return _Part(size, *_nearest(base.origin, base.offset + step), *_nearest(base.squares, added))


def _nearest(origin: Array, offset: Array) -> tuple[Array, Array]:
    """The same sum, as the nearest float and the rest."""
    nearest = origin + offset
    return nearest, offset - (nearest - origin)
