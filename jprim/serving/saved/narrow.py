"""A narrow matrix in a file: its format, and its arrays as one panel, which suits no processor.

Its values are never rounded again. The passes ask for them packed, and get them in new panels.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jprim.ops.fused import Format, Matrix, Packed, pack, unpacked
from jprim.serving.saved.values import Json, decoded, encoded


@dataclasses.dataclass(frozen=True, eq=False)
class Narrow:
    """A weight that is known only as `pack` left it, at any width."""

    packed: Packed
    matrix: Matrix
    format: Format

    def widened(self) -> Any:
        return _unpacked(self.packed, self.matrix)

    def at_width(self, width: int) -> Self:
        def in_panels(x: Any) -> Any:
            if x.ndim != 3 or x.shape[-1] == width:
                return x
            columns = np.asarray(x).swapaxes(0, 1).reshape(x.shape[1], -1)[:, : self.matrix.outputs]
            padded = np.pad(columns, [(0, 0), (0, -self.matrix.outputs % width)])
            return np.ascontiguousarray(padded.reshape(len(padded), -1, width).swapaxes(0, 1))

        return dataclasses.replace(
            self, packed=jax.device_put(jax.tree.map(in_panels, self.packed))
        )

    def written(self, add: Callable[[Any], int]) -> Json:
        """`add` stores a tensor, and gives its number."""
        arrays = self.at_width(self.matrix.outputs).packed._asdict()
        tensors = {name: add(x) for name, x in arrays.items() if x is not None}
        return {"matrix": encoded(self.matrix), "format": encoded(self.format), "tensors": tensors}

    @classmethod
    def read(cls, entry: Json, tensors: Sequence[Any]) -> Self:
        matrix, format = decoded(entry["matrix"], {}), decoded(entry["format"], {})
        packed = Packed(**{name: tensors[number] for name, number in entry["tensors"].items()})
        if _types(packed) != _expected_types(matrix, format):
            raise ValueError("a narrow matrix does not have the arrays of its format")
        return cls(packed, matrix, format)


@functools.partial(jax.jit, static_argnums=1)
def _unpacked(packed: Packed, matrix: Matrix) -> Any:
    return unpacked(packed, matrix)


@functools.lru_cache(256)
def _expected_types(matrix: Matrix, format: Format) -> list[Any]:
    portable = functools.partial(pack, matrix=matrix, width=matrix.outputs, format=format)
    return _types(jax.eval_shape(portable, jax.ShapeDtypeStruct(matrix.shape, matrix.dtype)))


def _types(packed: Packed) -> list[Any]:
    return [None if x is None else (x.shape, x.dtype) for x in packed]
