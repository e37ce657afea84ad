"""Fixed weights in the type and the layout that they are read in."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.kernels.cpu import layers
from jprim.ops.indexing import embedding
from jprim.passes.arranging.fixed import Fixed, at_hand

_LARGEST_INT8 = 127


class Matrix(NamedTuple):
    """How an array of `shape` and `dtype` is a matrix [in, outputs].

    Its axes are put in `order`. Then the outputs come last, or first if it `is_transposed`.
    """

    shape: tuple[int, ...]
    dtype: Any
    outputs: int
    is_transposed: bool = False
    order: tuple[int, ...] | None = None

    def of(self, array: Array) -> Array:
        array = array.transpose(self.order) if self.order else array
        if self.is_transposed:
            return array.reshape(self.outputs, -1).T
        return array.reshape(-1, self.outputs)

    def undone(self, matrix: Array) -> Array:
        order = self.order or range(len(self.shape))
        array = (matrix.T if self.is_transposed else matrix).reshape([self.shape[i] for i in order])
        return array.transpose(np.argsort(order).tolist()).astype(self.dtype)


class Packed(NamedTuple):
    """The matrix is `panels` times, for int8, a scale for each output."""

    matrix: Matrix
    panels: Fixed
    scale: Fixed | None

    def restored(self) -> Array:
        return _unpacked(self.matrix, self.panels.kept(), at_hand(self.scale))

    def columns(self, ids: Array, look_up: Callable[[Array, Array], Array]) -> Array:
        """`look_up(ids, table)`, for a table that is the transposed matrix."""
        panels, outputs = self.panels.kept(), self.matrix.outputs
        # The op itself says which ids give zeros or NaN.
        factor = self.scale.kept() if self.scale else jnp.ones(outputs, np.float32)
        factor = look_up(ids, factor[:, None])
        panel, place = jnp.divmod(jnp.clip(ids.astype(np.int32), 0, outputs - 1), panels.shape[-1])
        rows = (
            embedding(panel, panels[..., 0]) if panels.shape[-1] == 1 else panels[panel, :, place]
        )
        return jnp.where(factor == 0, 0, rows.astype(np.float32) * factor).astype(self.matrix.dtype)


def packed(weights: Fixed, matrix: Matrix, panel: int, dtype: Any = None) -> Packed:
    """`dtype` is used only if it is narrower than the weights' own."""
    if dtype is None or np.dtype(dtype).itemsize >= matrix.dtype.itemsize:
        dtype = matrix.dtype
    store, scale = weights.store, None
    if dtype == np.int8 != matrix.dtype:
        scale = store.recipe(("scale", matrix), functools.partial(_scale, matrix), weights)
        scale.kept()
    layout = matrix, panel, np.dtype(dtype)
    panels = store.recipe(layout, functools.partial(_packed, *layout), weights, scale)
    panels.kept()
    weights.restorable_by((result := Packed(matrix, panels, scale)).restored)
    return result


@functools.partial(jax.jit, static_argnums=0)
def _scale(matrix: Matrix, array: Array) -> Array:
    largest = jnp.abs(matrix.of(array)).max(0).astype(np.float32)
    return jnp.where(largest == 0, 1, largest / _LARGEST_INT8)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _packed(matrix: Matrix, panel: int, dtype: Any, array: Array, scale: Array | None) -> Array:
    values = matrix.of(array)
    if scale is not None:
        values = jnp.round(values.astype(np.float32) / scale[None])
    return layers.packed(values.astype(dtype), panel)


def _unpacked(matrix: Matrix, panels: Array, scale: Array | None) -> Array:
    values = layers.unpacked(panels, matrix.outputs)
    return matrix.undone(values if scale is None else values.astype(np.float32) * scale[None])
