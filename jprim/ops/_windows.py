"""The geometry of sliding windows, which convolution and pooling share, and its checks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax import Array, lax

from jprim.core import checks
from jprim.core.checks import Spec
from jprim.shapes import Shape, Size

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | str

_SPATIAL_NAMES = {1: "length", 2: "height, width", 3: "depth, height, width"}
# XLA's back ends hold window options in 32 bits.
_LARGEST = 2**31 - 1


class Layout(NamedTuple):
    """Which axis of an array is which. Its batch axes come first."""

    batch_rank: int
    channel: int
    spatial: tuple[int, ...]

    @property
    def channels_last(self) -> bool:
        return self.channel > self.spatial[0]

    @property
    def channel_from_end(self) -> int:
        """The `channel_axis` that still holds with one more batch axis."""
        return -1 if self.channels_last else -len(self.spatial) - 1


class Slide(NamedTuple):
    """How a window moves along one spatial axis."""

    axis: int
    size: Size
    # From the window's first element to its last, with the gaps that dilation leaves.
    span: Size
    stride: int
    dilation: int
    before: Size
    after: Size
    # How far `ceil_mode` lets a window reach past the padding.
    overhang: int
    positions: Size

    @property
    def reach(self) -> Size:
        """From the start of the first window to the end of the last."""
        return (self.positions - 1) * self.stride + self.span


def spatial_names(rank: int) -> str:
    return _SPATIAL_NAMES[rank]


def layout_of(x: Array | Spec, rank: int, channel_axis: int) -> Layout:
    """The layout of `x`, which has `rank` spatial axes."""
    checks.whole_number(channel_axis=channel_axis)
    names, spec = spatial_names(rank), Spec(x.shape, x.dtype)
    if channel_axis == 1:
        checks.rank(rank + 2, f"[batch, channels, {names}], as channel_axis is 1", x=spec)
    checks.min_rank(rank + 1, f"[..., {names}, channels]", x=spec)
    channel, batch_rank = checks.one_axis(x, channel_axis, "channel_axis"), x.ndim - rank - 1
    if channel not in (batch_rank, x.ndim - 1):
        raise ValueError(
            f"channel_axis is {channel_axis}, but must be -1 for [..., {names}, channels], "
            f"or {batch_rank} for [..., channels, {names}]: x has shape {x.shape}."
        )
    return Layout(batch_rank, channel, tuple(a for a in range(batch_rank, x.ndim) if a != channel))


def per_axis(rank: int, name: str, value: Any, *, or_none: bool = False) -> tuple[Any, ...]:
    """An option as one positive integer for each spatial axis."""
    entries = value if isinstance(value, tuple) else (value,) * rank
    if len(entries) != rank or not all(_is_from(1, n) or (or_none and n is None) for n in entries):
        raise ValueError(
            f"{name} is {value!r}, but must be a positive 32-bit integer, "
            f"or one for each of [{spatial_names(rank)}]."
        )
    return tuple(None if n is None else int(n) for n in entries)


def slides_of(
    x: Array | Spec,
    layout: Layout,
    window: Shape,
    described: str,
    *,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> list[Slide]:
    """How `window` moves over `x`. `described` starts the error for one that does not fit."""
    rank = len(layout.spatial)
    strides, dilations = per_axis(rank, "stride", stride), per_axis(rank, "dilation", dilation)
    slides = []
    for axis, taps, step, gap, pair in zip(
        layout.spatial, window, strides, dilations, _padding_pairs(rank, padding), strict=True
    ):
        size, span, overhang = x.shape[axis], (taps - 1) * gap + 1, 0
        # Sizes are spelled as lax spells them, or equal symbolic ones would compare unequal.
        if pair is None:
            positions = -(-size // step)
            total = jax.core.max_dim((positions - 1) * step + span - size, 0)
            before, after = total // 2, total - total // 2
        else:
            before, after = pair
            if ceil_mode:
                # Enough to round up, but not for a window to start past the data.
                overhang = max(min(step - 1, span - 1 - after), 0)
            padded = size + before + after
            positions = jax.core.max_dim((padded + overhang - span) // step + 1, 0)
            if jax.core.max_dim(padded + overhang - span + 1, 0) == 0:
                raise ValueError(
                    f"{described} and spans {span} along axis {axis}, but x of shape {x.shape} has "
                    f"only {padded} there with its padding: add padding, or use a smaller one."
                )
        slides.append(Slide(axis, size, span, step, gap, before, after, overhang, positions))
    return slides


def slides_onto(
    y: Array | Spec,
    layout: Layout,
    window: Shape,
    *,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
) -> list[Slide]:
    """How `window` moves over the input that gives the output `y`."""
    rank = len(layout.spatial)
    strides, dilations = per_axis(rank, "stride", stride), per_axis(rank, "dilation", dilation)
    extras = _output_padding(output_padding, padding, strides, dilations)
    pairs, slides = _padding_pairs(rank, padding), []
    for axis, taps, step, gap, pair, extra in zip(
        layout.spatial, window, strides, dilations, pairs, extras, strict=True
    ):
        positions, span = y.shape[axis], (taps - 1) * gap + 1
        if pair is None:
            size, total = positions * step, jax.core.max_dim(span - step, 0)
            before, after = total // 2, total - total // 2
        else:
            (before, after), reach = pair, (positions - 1) * step + span + extra
            size = 0 if positions == 0 else jax.core.max_dim(reach - before - after, 0)
            if size == 0 and positions != 0:
                raise ValueError(
                    f"padding is {padding!r}, and crops all {reach} outputs that x of shape "
                    f"{y.shape} has along axis {axis}: use less."
                )
            # Or else there would be room for another window.
            after -= extra if extra >= step else 0
        slides.append(Slide(axis, size, span, step, gap, before, after, 0, positions))
    return slides


def _output_padding(
    value: Any, padding: Any, strides: Sequence[int], dilations: Sequence[int]
) -> list[int]:
    limits = tuple(map(max, strides, dilations))
    entries = value if isinstance(value, tuple) else (value,) * len(limits)
    if len(entries) != len(limits) or not all(
        _is_from(0, n) and n < limit for n, limit in zip(entries, limits, strict=True)
    ):
        raise ValueError(
            f"output_padding is {value!r}, but must be an integer of at least 0, or one for each "
            f"of [{spatial_names(len(limits))}], below the larger of stride and dilation: {limits}."
        )
    if padding == "SAME" and any(entries):
        raise ValueError(
            f"output_padding is {value!r}, but padding 'SAME' fixes the result's size: "
            "give the padding in numbers."
        )
    return [int(n) for n in entries]


def input_shape(y: Array | Spec, slides: Sequence[Slide]) -> list[Size]:
    sizes = {slide.axis: slide.size for slide in slides}
    return [sizes.get(axis, size) for axis, size in enumerate(y.shape)]


def output_shape(x: Array | Spec, slides: Sequence[Slide]) -> list[Size]:
    positions = {slide.axis: slide.positions for slide in slides}
    return [positions.get(axis, size) for axis, size in enumerate(x.shape)]


def _is_from(least: int, value: Any) -> bool:
    return checks.is_integer(value) and least <= value <= _LARGEST


def _padding_pairs(rank: int, padding: Any) -> list[tuple[int, int] | None]:
    """(before, after) for each axis, or None where "SAME" leaves that to its size."""
    if isinstance(padding, str) and padding in ("SAME", "VALID"):
        return [None if padding == "SAME" else (0, 0)] * rank
    entries = padding if isinstance(padding, tuple) else (padding,) * rank
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]
    if len(pairs) != rank or not all(len(p) == 2 and all(_is_from(0, n) for n in p) for p in pairs):
        raise ValueError(
            f"padding is {padding!r}, but must be 'SAME', 'VALID', a 32-bit integer of at least 0, "
            f"or a list with one such integer or (before, after) pair for each of "
            f"[{spatial_names(rank)}]."
        )
    return [(int(before), int(after)) for before, after in pairs]


# Symbolic sizes


def is_symbolic(*sizes: Size) -> bool:
    return any(map(jax.export.is_symbolic_dim, sizes))


def exactly_filled(slides: Sequence[Slide]) -> list[Slide]:
    """The same windows on symbolic axes that are padded or cut to end where the last one does.

    lax differentiates a window only if its padding, and what its stride leaves over, are constants.
    """

    def filled(slide: Slide) -> Slide:
        # Without a provable first window, lax's arithmetic does not cancel.
        slide = slide._replace(positions=jax.core.max_dim(slide.positions, 1))
        return slide._replace(size=slide.reach, before=0, after=0, overhang=0)

    return [filled(slide) if is_symbolic(slide.size, slide.span) else slide for slide in slides]


def refit_input(x: Array, old: Sequence[Slide], new: Sequence[Slide], fill: Any = 0) -> Array:
    """`x`, an input of the `old` slides, as an input of the `new`."""
    margins = {
        a.axis: (a.before - b.before, b.size + b.before - a.size - a.before)
        for a, b in zip(old, new, strict=True)
    }
    return _padded(x, margins, fill)


def refit_output(y: Array, old: Sequence[Slide], new: Sequence[Slide]) -> Array:
    """`y`, an output of the `old` slides, as an output of the `new`."""
    margins = {a.axis: (0, b.positions - a.positions) for a, b in zip(old, new, strict=True)}
    return _padded(y, margins, 0)


def _padded(x: Array, margins: dict[int, tuple[Size, Size]], fill: Any) -> Array:
    if all(margin == (0, 0) for margin in margins.values()):
        return x
    config = [(*margins.get(axis, (0, 0)), 0) for axis in range(x.ndim)]
    return lax.pad(x, np.array(fill, x.dtype), config)
