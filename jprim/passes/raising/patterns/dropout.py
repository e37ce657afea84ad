"""Dropout, with the mask that the program draws."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jprim.core import dtypes
from jprim.ops.dropout import Rate, dropout_op
from jprim.passes.raising.layout import Axis, Layout, merged, require
from jprim.passes.raising.match import Match
from jprim.passes.raising.pattern import SCALAR, either, key, replaces


def _example(x: Array, keys: Array, keep: Array) -> Array:
    mask = jax.vmap(lambda key: jax.random.bernoulli(key, keep, x.shape[1:]))(keys)
    return dropped(x, mask, keep)


def dropped(x: Array, mask: Array, keep: Array) -> Array:
    return either(jnp.where(mask, x / keep, 0.0), either(jnp.where(mask, x, 0.0), x * mask) / keep)


def drawn_axes(match: Match) -> Layout:
    """The layout of the random numbers that one key gives."""
    (bits, *others) = match.inner["random_bits"]
    require(not others)
    return bits.layout[len(bits.node.inputs[0].shape) :]


@replaces(_example, "random_bits", x="ea", keys=key("e"), keep=SCALAR)
def dropout(match: Match) -> tuple[Array, Layout]:
    # Under vmap, each example has a key of its own.
    examples, drawn = match.part("keys", "e"), merged(drawn_axes(match))
    require(set(merged(examples)).isdisjoint(drawn))
    own = [axis for axis in match.layout if not axis or not set(axis) <= set(merged(examples))]
    varying = [place for place, axis in enumerate(own) if set(axis) <= set(drawn)]
    if merged(own[place] for place in varying) != drawn or not _is_split(match, examples, own):
        # The order of the axes decides which element gets which number.
        shared = (f for f in merged(match.layout) if f not in (*merged(examples), *drawn))
        own, varying = [tuple(shared), drawn], [1]

    keep = match.constants.get("keep")
    if keep is None:
        keep = dtypes.cast(match.array("keep", []), jnp.result_type(float))
    rate = Rate(keep=keep if isinstance(keep, Array) else float(keep))
    axis = None if len(varying) == len(own) else tuple(varying)

    def drop(x: Array, key: Array) -> Array:
        return dropout_op(x, key, rate, training=True, mode="upscale_in_train", axis=axis).y

    mapped = functools.reduce(lambda fn, _: jax.vmap(fn), examples, drop)
    layout = [*examples, *own]
    return mapped(match.array("x", layout), match.array("keys", examples)), layout


def _is_split(match: Match, examples: Layout, own: list[Axis]) -> bool:
    """Whether each factor of the result is in just one of two layouts."""
    return len(merged([*examples, *own])) == len(match.result.factors)
