"""Resizing images."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jprim.core import checks, dtypes
from jprim.core.checks import Spec
from jprim.define import op
from jprim.ops import _taps
from jprim.ops._common import Fold, Gradients, Names, Operand, floated, floated_spec
from jprim.ops._costs import costs
from jprim.ops._taps import Taps

# The new size of each axis, or None where it stays.
Sizes: TypeAlias = tuple[Any, ...]

_METHODS = {"nearest": "nearest"} | dict.fromkeys(
    ("linear", "bilinear", "trilinear", "triangle"), "linear"
)


@costs(4, 4)
@op(name="resize", widen=False)
def _resize(image: Operand, *, shape: Sizes, method: str, antialias: bool) -> Array:
    image = jnp.asarray(image) if method == "nearest" else floated(image)
    x = image if method == "nearest" else dtypes.widened(image)
    if _is_irregular(image, shape):
        x = jax.image.resize(x, _new_shape(image, shape), method, antialias)
    else:
        for axis, taps in _taps_by_axis(image, shape, method, antialias).items():
            x = taps.apply(x, axis)
    return dtypes.cast(x, image.dtype)


@_resize.def_backward(saves=())
def _resize_backward(
    grad: Array, image: Spec, *, shape: Sizes, method: str, antialias: bool, needs: Names
) -> Gradients:
    grad = dtypes.widened(grad)
    if _is_irregular(image, shape):
        transposed = jax.linear_transpose(
            lambda x: jax.image.resize(x, grad.shape, method, antialias),
            Spec(image.shape, grad.dtype),
        )
        return {"image": transposed(grad)[0]}
    # Autodiff would scatter, which is slower than a second resampling.
    for axis, taps in reversed(_taps_by_axis(image, shape, method, antialias).items()):
        grad = taps.transposed(image.shape[axis]).apply(grad, axis)
    return {"image": grad}


def _new_shape(image: Array | Spec, shape: Sizes) -> Sizes:
    return tuple(old if new is None else new for old, new in zip(image.shape, shape, strict=True))


def _is_irregular(image: Array | Spec, shape: Sizes) -> bool:
    """Whether a size that changes is symbolic or 0, so that there is no table of taps."""
    pairs = (pair for pair in zip(image.shape, shape, strict=True) if pair[1] is not None)
    return any(jax.export.is_symbolic_dim(size) or size == 0 for pair in pairs for size in pair)


def _taps_by_axis(
    image: Array | Spec, shape: Sizes, method: str, antialias: bool
) -> dict[int, Taps]:
    """The axes that shrink most come first, which leaves less work for the others."""
    changed = [axis for axis, size in enumerate(shape) if size is not None]
    return {
        axis: _taps.nearest(image.shape[axis], shape[axis])
        if method == "nearest"
        else _taps.linear(image.shape[axis], shape[axis], antialias)
        for axis in sorted(changed, key=lambda axis: shape[axis] / image.shape[axis])
    }


@_resize.def_shape
def _resize_shape(image: Spec, *, shape: Sizes, method: str, antialias: bool) -> Spec:
    checks.real(image=image)
    checks.flag(antialias=antialias)
    checks.one_of(_METHODS, method=method)
    if not isinstance(shape, tuple) or len(shape) != image.ndim:
        raise ValueError(
            f"shape is {shape!r}, but must have a size for each axis of the image, whose shape is "
            f"{image.shape}."
        )
    for axis, (old, new) in enumerate(zip(image.shape, shape, strict=True)):
        if new is not None and not jax.export.is_symbolic_dim(new):
            checks.whole_number(0, **{f"shape[{axis}]": new})
        if new is not None and old == 0:
            raise ValueError(f"shape[{axis}] is {new}, but the image is empty along that axis.")
    dtype = image.dtype if method == "nearest" else floated_spec(image).dtype
    return Spec(_new_shape(image, shape), dtype)


@_resize.def_fold
def _resize_fold(mapped: Names, image: Spec, *, shape: Sizes, **_: Any) -> Fold:
    return {"shape": (None, *shape)}


@_resize.def_front
def resize(
    image: ArrayLike,
    shape: Sequence[int | None],
    method: str | jax.image.ResizeMethod,
    antialias: bool = True,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
) -> Array:
    """`image` resampled to `shape`, as in `jax.image`. A NaN reaches only the results near it.

    Args:
        image: An array. Linear resizing turns integers into floats.
        shape: The new size of every axis. None keeps an axis as it is.
        method: "nearest", or "linear", which is also called "bilinear", "trilinear" and "triangle".
        antialias: Whether linear shrinking averages all the elements that a result covers.
        precision: Has no effect, since there is no matrix product.

    >>> print(resize(jnp.array([0.0, 4.0]), [4], "linear"))
    [0. 1. 3. 4.]
    """
    if isinstance(method, jax.image.ResizeMethod):
        method = method.name.lower()
    sizes: Any = tuple(shape) if isinstance(shape, Sequence) else shape
    old_sizes = getattr(image, "shape", ())
    if isinstance(sizes, tuple) and len(sizes) == len(old_sizes):
        # An axis that is kept may then be a shard of a batch, or have a symbolic size.
        sizes = tuple(
            None if new == old else new for old, new in zip(old_sizes, sizes, strict=True)
        )
    known = _METHODS.get(method, method) if isinstance(method, str) else method
    return _resize(image, shape=sizes, method=known, antialias=antialias)
