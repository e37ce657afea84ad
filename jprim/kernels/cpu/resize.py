"""The kernel that resizes along one axis, or two that are neighbours."""

import math
from typing import Any

import numpy as np
from jax import Array

from jprim.core.checks import Spec
from jprim.kernels.cpu import crossovers, library, limits
from jprim.lowering.target import Target
from jprim.ops import _taps
from jprim.ops._common import Gradients, Names
from jprim.ops._taps import Taps
from jprim.ops.resize import Sizes, is_irregular, new_shape, resize_op, taps_by_axis


def _changed(shape: Sizes) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size is not None]


def _fits(image: Spec, *, shape: Sizes, **_: Any) -> str | None:
    axes = _changed(shape)
    if not axes or axes[-1] - axes[0] > 1 or is_irregular(image, shape):
        return "the kernel resizes one axis, or two neighbours, to sizes above 0"
    largest = max(max(image.shape[axis], shape[axis]) for axis in axes)
    return limits.indexable(largest) or limits.floats(image=image)


def _wins(image: Spec, *, shape: Sizes, method: str, target: Target, **_: Any) -> str | None:
    elements = max(image.size, math.prod(new_shape(image, shape)))
    channels = math.prod(image.shape[_changed(shape)[-1] + 1 :])
    return crossovers.reached(target, f"resize_{method}", elements=elements, channels=channels)


def _batch(image: Spec, *, shape: Sizes, **_: Any) -> set[str] | None:
    return {"image"} if shape and shape[0] is None else None


@resize_op.def_kernel(fits=_fits, wins=_wins, batch=_batch)
def _resize(image: Array, **options: Any) -> Array:
    return _call("resize", image, taps_by_axis(image, **options))


@resize_op.grad.def_kernel(
    fits=limits.of_forward(_fits), wins=limits.of_forward(_wins), batch=_batch
)
def _resize_grad(grad: Array, image: Spec, *, needs: Names, **options: Any) -> Gradients:
    forward = taps_by_axis(image, **options).items()
    backward = {axis: taps.transposed(image.shape[axis]) for axis, taps in forward}
    return {"image": _call("resize_grad", grad, backward)}


def _call(name: str, x: Array, by_axis: dict[int, Taps]) -> Array:
    first, last = min(by_axis), max(by_axis)
    shape = [len(by_axis[i].starts) if i in by_axis else size for i, size in enumerate(x.shape)]
    rows, columns = by_axis[first], by_axis[last] if last > first else _taps.nearest(1, 1)
    outer, channels = math.prod(x.shape[:first]), math.prod(x.shape[last + 1 :])
    x = x.reshape(outer, x.shape[first], math.prod(x.shape[first + 1 : last + 1]), channels)
    result = Spec((outer, len(rows.starts), len(columns.starts), channels), x.dtype)
    tables = (
        table
        for taps in (rows, columns)
        for table in (taps.starts.astype(np.int32), taps.weights.astype(np.float32))
    )
    return library.call(name, result, x, *tables).reshape(shape)
