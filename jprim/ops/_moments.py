"""What the normalizations share: statistics that are accurate whatever the mean."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.ops._common import along
from jprim.rules.sharding import explicit_sharding

# Bounds what `pool_devices` sends: 1.5 MB for 2048 channels.
_MOST_TABLE_ROWS = 64


class Moments(NamedTuple):
    """A mean and a biased variance. The mean is `origin + offset`.

    It is kept in two parts because rounding it would spoil `x - mean` far from 0. The origin is
    within rounding of the mean, and no gradient flows through it.
    """

    origin: Any
    offset: Any
    variance: Any

    @property
    def mean(self) -> Array:
        return self.origin + self.offset

    def center(self, x: Array) -> Array:
        return distance(x, self.origin) - self.offset


def measure(x: Array, axes: tuple[int, ...]) -> tuple[Array, Moments]:
    """`x - mean` and the moments of `x`, with `axes` kept.

    Sums are taken of distances, which are exact where the values are close together, however large
    they are. The first element may be an outlier, so it serves only to find a better origin.
    """
    fixed = lax.stop_gradient(x)
    first = first_along(fixed, axes)
    origin = first + distance(fixed, first).mean(axes, keepdims=True)
    distances = distance(x, origin)
    offset = distances.mean(axes, keepdims=True)
    variance = jnp.mean(distances * distances, axes, keepdims=True) - offset * offset
    return distances - offset, Moments(origin, offset, variance)


def pool(local: Moments, axis_name: Hashable) -> Moments:
    """The moments of all parts of the batch together."""
    return _merged(local, lambda x: lax.pmax(x, axis_name), lambda x: lax.pmean(x, axis_name))


def pool_devices(local: Moments, axis_name: Hashable) -> Moments:
    """`pool` in one all-reduce, not three in a row.

    Each device fills its own row of a table, and merges the rows of the summed table by itself.
    """
    devices = lax.axis_size(axis_name)
    if devices > _MOST_TABLE_ROWS:
        return pool(local, axis_name)
    is_own = (jnp.arange(devices) == lax.axis_index(axis_name))[None, :, None]
    table = Moments(*lax.psum(jnp.where(is_own, jnp.stack(local)[:, None], 0), axis_name))
    merged = _merged(table, lambda x: x.max(0, keepdims=True), lambda x: x.mean(0, keepdims=True))
    return Moments(*(part.squeeze(0) for part in merged))


def _merged(
    parts: Moments, largest: Callable[[Array], Array], mean: Callable[[Array], Array]
) -> Moments:
    """The moments of equally large parts, taken together. No step subtracts two large sums."""
    origins = lax.stop_gradient(parts.origin)
    first = largest(origins)
    origin = first + mean(origins - first)
    offsets = distance(origins, origin) + parts.offset
    offset, square = mean(offsets), mean(parts.variance + offsets * offsets)
    return Moments(origin, offset, square - offset * offset)


def inverse_std(variance: Array, epsilon: float) -> Array:
    return _rsqrt(variance + float(epsilon))


def affine(
    x: Array, scale: ArrayLike | None, bias: ArrayLike | None, axes: tuple[int, ...]
) -> Array:
    if scale is not None:
        x = x * along(scale, x, axes)
    if bias is not None:
        x = x + along(bias, x, axes)
    return x


def first_along(x: Array, axes: tuple[int, ...]) -> Array:
    """The first element along `axes`, which are kept; 0 if there is none."""
    sharding = explicit_sharding(x)
    # A slice cannot be shorter than the number of its shards.
    unsliced = [axis for axis in axes if x.shape[axis] == 0 or (sharding and sharding.spec[axis])]
    for axis in axes:
        if axis not in unsliced:
            x = lax.slice_in_dim(x, 0, 1, axis=axis)
    for axis in unsliced:
        is_first = along(jnp.arange(x.shape[axis]) == 0, x, (axis,)) != 0
        x = jnp.where(is_first, x, 0).sum(axis, keepdims=True)
    return x


@jax.custom_jvp
def distance(x: Array, origin: Array) -> Array:
    # XLA may fuse whatever made x into a plain `x - origin` and skip its rounding, so that equal
    # values come out apart. Taking the two sides of the origin separately forces the rounding.
    return (jnp.maximum(x, origin) - origin) + (jnp.minimum(x, origin) - origin)


distance.defjvps(lambda tangent, *_: tangent, None)


@jax.custom_jvp
def _rsqrt(variance: Array) -> Array:
    return lax.rsqrt(variance)


# JAX's rule forms the cube first, which underflows float32 once the values spread by 1e13.
_rsqrt.defjvps(lambda tangent, root, _: tangent * root * root * (-0.5 * root))
