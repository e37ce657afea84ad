"""The dropout kernel. It runs threefry itself, and never stores the random bits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim import _compat
from jprim.core import checks, dtypes, settings
from jprim.core.checks import Axes, Spec
from jprim.kernels.cpu import batches, crossovers, library, limits
from jprim.lowering.batch import current_shard
from jprim.lowering.target import Target
from jprim.ops.dropout import Dropped, Mode, Rate, apply_mask, dropout, mask_shape


def has_threefry(key: Spec) -> str | None:
    if not (_is_threefry(key.dtype) and settings.jax_flag("jax_threefry_partitionable")):
        return "the kernel draws from partitionable threefry keys only"
    return None


def can_draw(key: Spec, p: Rate) -> str | None:
    if reason := has_threefry(key):
        return reason
    if jax.eval_shape(Rate.keep_probability, p).dtype != np.float32:
        return "p is float64, and the kernel draws in float32 only"
    return None


def key_words(key: Array) -> Array:
    return jax.random.key_data(key) if dtypes.is_key(key.dtype) else key


def _dropout_fits(x: Spec, key: Spec | None, p: Rate, *, training: bool, **_: Any) -> str | None:
    if key is not None and (reason := can_draw(key, p)):
        return reason
    return limits.floats(x=x)


def _dropout_wins(x: Spec, *_: Any, training: bool, target: Target, **__: Any) -> str | None:
    if not training:
        return "inference draws no mask"
    return crossovers.reached(target, "dropout", elements=x.size)


@dropout.def_kernel(fits=_dropout_fits, wins=_dropout_wins, batch=batches.elementwise)
def _dropout(
    x: Array, key: Array | None, p: Rate, *, training: bool, mode: Mode, axis: Axes
) -> Dropped:
    factor = p.factor(np.float32, training, mode)
    if key is None:
        # Inference keeps every element, whatever the key.
        return _draw(x, jnp.zeros(2, np.uint32), jnp.float32(1), factor, jnp.int32(0))
    shape = mask_shape(x, axis)
    # A mask that all examples share is the same on every shard.
    piece = current_shard().position() * np.int32(0 in checks.axes(x, axis))
    if shape == x.shape:
        return _draw(x, key, p.keep_probability(), factor, piece)
    drawn = _draw(jnp.zeros(shape, x.dtype), key, p.keep_probability(), factor, piece)
    mask = jnp.broadcast_to(drawn.mask, x.shape)
    return Dropped(apply_mask(dtypes.widened(x), mask, p, training, mode).astype(x.dtype), mask)


def _draw(x: Array, key: Array, keep: Array, factor: Array, piece: Array) -> Dropped:
    y, mask = library.call(
        "dropout",
        (x.ravel(), Spec((x.size,), np.uint8)),
        x.ravel(),
        key_words(key),
        keep,
        factor,
        piece,
        uniform_bits=np.int32(_compat.uniform_float32_bits()),
    )
    return Dropped(y.reshape(x.shape), mask.reshape(x.shape))


def _is_threefry(key_dtype: Any) -> bool:
    if key_dtype == np.uint32:
        return bool(settings.jax_flag("jax_default_prng_impl") == "threefry2x32")
    return bool(key_dtype == jax.random.key_dtype("threefry2x32"))
