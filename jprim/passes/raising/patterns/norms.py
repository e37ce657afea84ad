"""Layer, RMS, batch and group norm."""

import functools
import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jprim.core import dtypes
from jprim.graph import Value
from jprim.ops import batch_norm as batch_norms
from jprim.ops import normalization
from jprim.passes.raising.layout import Axis, Layout, Mismatch, merged, require, size_of
from jprim.passes.raising.match import Match
from jprim.passes.raising.pattern import CONSTANT, either, named, near_miss, parameter, replaces
from jprim.passes.raising.vmapped import Replace, each_member

# With its elements further apart, the kernel reads a row no faster than XLA's loops do.
_LONGEST_STRIDE = 4096
# A group norm's kernel does some work for each channel of each example, which fewer do not repay.
_FEWEST_POSITIONS = 32


def _in_ensembles_too(replace: Replace) -> Replace:
    """Also takes parameters that differ along the first axis, as those of an ensemble do."""

    @functools.wraps(replace)
    def alone_or_mapped(match: Match) -> tuple[Array, Layout]:
        try:
            return replace(match)
        except Mismatch:
            varied = set(merged(x.factors for name, x in match.operands.items() if name != "x"))
            require(0 < len(varied) < len(match.result.factors))
            first = match.result.factors[0]
            require(first in varied and match.letters[first] in "kc")
            return each_member(match, first, replace)

    return alone_or_mapped


def _normalized(
    x: Array, mean: Array, variance: Array, scale: Array, bias: Array, epsilon: Array
) -> Array:
    factor = _factor(variance, scale, epsilon)
    y = either((x - mean) * factor, x * factor - mean * factor)
    return either(y + bias, y)


def _factor(variance: Array, scale: Array, epsilon: Array) -> Array:
    outside = near_miss("epsilon is added after the root", lax.sqrt(variance) + epsilon)
    inverse = either(lax.rsqrt(variance + epsilon), 1 / outside)
    return either(inverse * scale, inverse)


def _mean(x: Array) -> Array:
    # Under vmap, the mean of each example is followed by that of the batch.
    in_two_steps = x.mean(2, keepdims=True).mean(1, keepdims=True)
    return either(x.mean((1, 2), keepdims=True), in_two_steps)


def _standardization(x: Array, scale: Array, bias: Array, epsilon: Array, share: Array) -> Array:
    mean = named("batch mean", _mean(x))
    squares = (x - mean) ** 2
    unbiased = near_miss(
        "the variance is not divided by the count", squares.sum((1, 2), keepdims=True) * share
    )
    variance = either(_mean(x**2) - mean**2, _mean(squares), unbiased)
    variance = named("batch variance", either(lax.max(0.0, variance), variance))
    return _normalized(x, mean, variance, scale, bias, epsilon)


_AFFINE = {"scale": parameter("krs"), "bias": parameter("krs"), "epsilon": CONSTANT}


@replaces(_standardization, "pow rsqrt sqrt", x="krs", share=CONSTANT, **_AFFINE)
@_in_ensembles_too
def layer_norm(match: Match) -> tuple[Array, Layout]:
    """Layer, batch and group norm differ only in the axes that they keep and that they scale."""
    kept = {factor for factor, letter in match.letters.items() if letter == "k"}
    parameters = [match.operands[x].factors for x in ("scale", "bias") if x in match.operands]
    affine = merged(parameters)
    axes = dict(enumerate(match.layout))
    scaled = {place for place, axis in axes.items() if not set(axis).isdisjoint(affine)}
    outer = {place for place, axis in axes.items() if not kept.isdisjoint(axis)}
    inner = {place for place, axis in axes.items() if not kept.issuperset(axis)}

    if outer.isdisjoint(inner):
        is_along_rows = len(axes) - 1 in inner and max(outer, default=-1) < min(inner)
        # One factor for each row, with no bias, is a mask after a layer norm.
        require(not (is_along_rows and scaled and scaled == outer and "bias" not in match.operands))
        if len(outer) <= 1 and (scaled == outer if scaled else not is_along_rows):
            return _training_batch_norm(match, outer)
        if scaled <= inner and (len(scaled) != 1 or scaled == inner):
            return _layer_norm(match, sorted(inner))
    # The channels may still be split into their groups.
    channel, *others = sorted(scaled | (outer & inner))
    require(others in ([], [channel + 1]))
    channels = merged(match.layout[channel : channel + 1 + len(others)])
    if others:
        # Each parameter covers those channels. One that is as large as x, or the same along each
        # group, is a residual or a gate after a layer norm.
        require(all(set(factors) == set(affine) for factors in parameters))
        require(len(affine) < len(match.result.factors) and not kept.issuperset(affine))
    layout = [*match.layout[:channel], channels, *match.layout[channel + 1 + len(others) :]]
    batch = [axis - len(others) * (axis > channel) for axis in sorted(outer - {channel, *others})]
    return _group_norm(match, layout, channel, batch)


def _epsilon(match: Match) -> float:
    epsilon = match.constants["epsilon"]
    # The shortest decimal that rounds to it, which is what the program says.
    return float(epsilon if dtypes.is_half(epsilon.dtype) else str(epsilon))


def _affine(match: Match, layout: Layout) -> list[Array | None]:
    return [match.array(name, layout) for name in ("scale", "bias")]


def _layer_norm(match: Match, axes: list[int]) -> tuple[Array, Layout]:
    affine = _affine(match, [match.layout[axis] for axis in axes])
    x = match.array("x", match.layout)
    stride = math.prod(x.shape[axes[-1] + 1 :]) if axes else 1
    if x.dtype == jnp.float32 and type(stride) is int and stride > _LONGEST_STRIDE:
        match.wins_on = ()
    y = normalization.layer_norm(x, *affine, axis=_from_end(x, axes), epsilon=_epsilon(match))
    return y, match.layout


def _from_end(x: Array, axes: list[int]) -> int | tuple[int, ...]:
    counted = tuple(axis - x.ndim for axis in axes)
    return counted[0] if len(counted) == 1 else counted


def _group_norm(
    match: Match, given: Layout, channel: int, batch: list[int]
) -> tuple[Array, Layout]:
    channels = given[channel]
    groups = tuple(factor for factor in channels if match.letters[factor] == "k")
    require(channels[: len(groups)] == groups)
    order = [*batch, *(axis for axis in range(len(given)) if axis not in batch)]
    layout = [given[axis] for axis in order]
    x = match.array("x", layout)
    positions = math.prod(size_of(given[axis]) for axis in order[len(batch) :] if axis != channel)
    if x.dtype == jnp.float32 and type(positions) is int and positions < _FEWEST_POSITIONS:
        match.wins_on = ()
    y = normalization.group_norm(
        x,
        size_of(groups),
        *_affine(match, [channels]),
        epsilon=_epsilon(match),
        channel_axis=order.index(channel) - len(order),
        batch_dims=len(batch),
    )
    return y, layout


def _with_channels(match: Match, axes: set[int]) -> tuple[Layout, int, Axis]:
    """The result's layout, with a last axis of size 1 if there is only one channel."""
    require(len(axes) <= 1)
    layout = match.layout if axes or match.layout[-1:] == [()] else [*match.layout, ()]
    channel = min(axes, default=len(layout) - 1) - len(layout)
    return layout, channel, layout[channel]


def _training_batch_norm(match: Match, axes: set[int]) -> tuple[Array, Layout]:
    layout, channel, channels = _with_channels(match, axes)
    x = match.array("x", layout)
    if channel == -x.ndim < -1:
        # The kernels would transpose all of x, and XLA sums each channel in one run.
        match.wins_on = ()
    # The program keeps its running statistics itself.
    zeros = jnp.zeros(size_of(channels), dtypes.compute_dtype(x.dtype))
    options: Any = {"momentum": 0.0, "epsilon": _epsilon(match), "channel_axis": channel}
    y, _, _, batch = batch_norms.in_training(
        x, zeros, zeros, *_affine(match, [channels]), axis_name=None, **options
    )
    match.offer("batch mean", batch.mean, [channels])
    match.offer("batch variance", batch.variance, [channels])
    return y, layout


_PER_CHANNEL = dict.fromkeys(("mean", "variance", "scale", "bias"), parameter("c"))


@replaces(_normalized, "pow rsqrt sqrt", x="bc", epsilon=CONSTANT, **_PER_CHANNEL)
@_in_ensembles_too
def batch_norm(match: Match) -> tuple[Array, Layout]:
    x = match.operands["x"].value
    # Otherwise this is what is left of some other norm.
    require(all(_has_state(match.operands[name].value, x) for name in ("mean", "variance")))
    layout, channel, channels = _with_channels(match, set(match.axes("c")))
    y, _, _ = batch_norms.batch_norm(
        match.array("x", layout),
        match.whole("mean", [channels]),
        match.whole("variance", [channels]),
        *_affine(match, [channels]),
        epsilon=_epsilon(match),
        channel_axis=channel,
    )
    return y, layout


def _has_state(statistic: Value, x: Value) -> bool:
    """Whether `statistic` is more than a function of `x`."""
    pending, seen = [statistic], {x.base}
    while pending:
        value = pending.pop().base
        if value in seen or (value.constant is not None and value is not statistic.base):
            continue
        if value.node is None or value.position < x.base.position or value.constant is not None:
            return True
        seen.add(value)
        pending += value.node.inputs
    return False


def _rms_norm(x: Array, scale: Array, epsilon: Array) -> Array:
    return x * _factor((x**2).mean(1, keepdims=True), scale, epsilon)


@replaces(_rms_norm, "pow rsqrt sqrt", x="kr", scale=parameter("kr"), epsilon=CONSTANT)
@_in_ensembles_too
def rms_norm(match: Match) -> tuple[Array, Layout]:
    axes, x = list(match.axes("r")), match.array("x", match.layout)
    scale = match.array("scale", [match.layout[axis] for axis in axes])
    if axes[-1:] != [x.ndim - 1]:
        # XLA's own loops are as fast across rows, and can be fused with what is around them.
        match.wins_on = ()
    y = normalization.rms_norm(x, scale, axis=_from_end(x, axes), epsilon=_epsilon(match))
    return y, match.layout
