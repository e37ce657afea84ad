"""Dropout."""

from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Axes, Spec
from jprim.define import op
from jprim.ops._common import Gradients, Names, Operand, floated, other_axes, reduced_shape
from jprim.ops._costs import costs
from jprim.rules.sharding import explicit_sharding

Mode: TypeAlias = Literal["upscale_in_train", "downscale_in_infer"]


class Dropped(NamedTuple):
    y: Any
    mask: Any


class Rate(NamedTuple):
    """The drop rate, as `p` if it is on a device, or as `1 - p` if the host has worked that out.

    The host subtracts in double precision, as Flax and Equinox do. Rounding `p` first would now
    and then give another mask. Either way the rate is an operand, so a schedule does not recompile.
    """

    drop: Any = None
    keep: Any = None

    def keep_probability(self) -> Array:
        """`1 - p`, or NaN for a `p` outside [0, 1]."""
        if self.drop is None:
            return jnp.asarray(self.keep)
        p = dtypes.widened(floated(self.drop))
        return jnp.where((p >= 0) & (p <= 1), 1 - p, jnp.nan)

    def factor(self, dtype: Any, training: bool, mode: Mode) -> Array:
        """What kept values are multiplied by."""
        keep = dtypes.cast(self.keep_probability(), dtype)
        if training and mode == "upscale_in_train":
            return 1 / jnp.where(keep == 0, 1, keep)
        if not training and mode == "downscale_in_infer":
            return keep
        return jnp.where(jnp.isnan(keep), keep, 1)


@costs(2, 2, times=lambda result, x, *_, training, **__: x.size * training)
@op(name="dropout")
def dropout_op(
    x: Operand, key: Operand | None, p: Rate, *, training: bool, mode: Mode, axis: Axes
) -> Dropped:
    if training:
        assert key is not None
        shape, sharding = mask_shape(x, axis), _mask_sharding(x, axis)
        keep = jax.random.bernoulli(key, p.keep_probability(), shape, out_sharding=sharding)
        mask = jnp.ones_like(x, jnp.uint8) * keep.astype(jnp.uint8)
    else:
        mask = jnp.ones_like(x, jnp.uint8)
    return Dropped(apply_mask(x, mask, p, training, mode), mask)


@dropout_op.def_shape
def _dropout_shape(
    x: Spec, key: Spec | None, p: Rate, *, training: bool, mode: Mode, axis: Axes
) -> Dropped:
    checks.floating(x=x)
    rate = p.keep if p.drop is None else p.drop
    checks.real(p=rate)
    checks.rank(0, "one rate serves all of x", p=rate)
    checks.one_of(("upscale_in_train", "downscale_in_infer"), mode=mode)
    checks.axes(x, axis)
    if training:
        checks.random_key(key=key)
    return Dropped(x, Spec(x.shape, np.uint8))


@dropout_op.def_backward(saves=("p", "mask"))
def _dropout_backward(
    grad: Dropped,
    x: Spec,
    key: Spec | None,
    p: Rate,
    *,
    mask: Array,
    needs: Names,
    training: bool,
    mode: Mode,
    axis: Axes,
) -> Gradients:
    return {"x": apply_mask(grad.y, mask, p, training, mode)}


def mask_shape(x: Array | Spec, axis: Axes) -> tuple[Any, ...]:
    return reduced_shape(x, other_axes(x, checks.axes(x, axis)), keepdims=True)


def apply_mask(x: Array, mask: Array, p: Rate, training: bool, mode: Mode) -> Array:
    # Selecting, unlike multiplying by the mask, turns a dropped inf or NaN into 0.
    kept = jnp.where(mask != 0, x, 0) if training else x
    return kept * p.factor(x.dtype, training, mode)


def _mask_sharding(x: Array, axis: Axes) -> jax.NamedSharding | None:
    if (sharding := explicit_sharding(x)) is None:
        return None
    varying = checks.axes(x, axis)
    spec = (part if a in varying else None for a, part in enumerate(sharding.spec))
    return sharding.update(spec=PartitionSpec(*spec))


@dropout_op.def_front
def dropout(
    x: ArrayLike,
    key: ArrayLike | None = None,
    p: ArrayLike = 0.5,
    *,
    training: bool = True,
    mode: Mode = "upscale_in_train",
    axis: Axes = None,
    return_mask: bool = False,
) -> Array | Any:
    """Sets each element of `x` to 0 with probability `p`.

    The keep mask is `jax.random.bernoulli(key, 1 - p, shape)` bit for bit, so this drops what Flax
    and Equinox drop.

    Args:
        x: A floating-point array.
        key: A typed or raw PRNG key. It is not needed in inference, or for a `p` of 0.
        p: The probability of dropping. It may be traced, and then gives NaN outside [0, 1].
        training: False drops nothing.
        mode: "upscale_in_train" divides kept values by `1 - p` in training. "downscale_in_infer"
            leaves them alone, and multiplies by `1 - p` in inference.
        axis: The axes along which the mask varies. It is shared along the others.
        return_mask: Whether to return the mask too.

    Returns:
        `y`, or `(y, mask)`. The mask is uint8 in x's shape, and 1 where an element was kept.

    >>> print(dropout(jnp.ones(6), jax.random.key(0), 0.5))
    [0. 0. 2. 2. 0. 2.]
    """
    checks.flag(training=training, return_mask=return_mask)
    rate = rate_of(p)
    if key is None and checks.is_on_host(p) and np.ndim(p) == 0 and p == 0:
        training = False
    dropped = dropout_op(
        x, key if training else None, rate, training=training, mode=mode, axis=axis
    )
    return tuple(dropped) if return_mask else dropped.y


def rate_of(p: Any) -> Rate:
    if not checks.is_on_host(p) or np.ndim(p) != 0:
        return Rate(drop=p)
    checks.number(0, 1, p=np.asarray(p).item())
    if isinstance(p, jax.Array):
        return Rate(drop=p)
    if isinstance(p, (np.ndarray, np.generic)) and dtypes.is_half(p.dtype):
        p = p.astype(np.float32)
    return Rate(keep=1.0 - p)
