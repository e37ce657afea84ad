"""Chooses a narrow format for each matrix of weights, by measuring what the rounding loses."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import checks
from jprim.graph import Value, ancestors
from jprim.ops.fused import Format, Matrix, pack, unpacked
from jprim.ops.quantization import GROUP
from jprim.passes.raising import misses
from jprim.serving.store import Store, outside_traces

TYPES = {name: np.dtype(getattr(jnp, name)) for name in ("bfloat16", "float16", "int8", "int4")}
_WEIGHTS_FOR = {"int8": ("int8", "int4"), "bfloat16": ("bfloat16",)}

# The mean relative error of the weights that each type may have. On Gaussian ones int8 has 0.03,
# and int4 0.21.
_USUAL_ERRORS = {"bfloat16": 2**-7, "float16": 2**-10, "int8": 0.08, "int4": 0.35}
# A single input's or output's may be so many times that, and the finest scales' so many more.
_IN_ONE_LINE, _AT_THE_FINEST = 4, 1.75
# A thinner matrix saves nothing, and is more likely a table of constants.
_FEWEST_LINES = 8


class Precision(NamedTuple):
    """The names of the types that `freeze` was asked to store weights in, and to multiply in."""

    weights: str | None = None
    compute: str | None = None

    @classmethod
    def of(cls, weights: Any, compute: Any) -> "Precision":
        weights, compute = _name_of(weights), _name_of(compute)
        checks.one_of([None, *TYPES], weights=weights)
        checks.one_of([None, *_WEIGHTS_FOR], compute=compute)
        if compute and weights not in (None, *_WEIGHTS_FOR[compute]):
            possible = (
                f"compute={x!r} with weights={y!r}" for x in _WEIGHTS_FOR for y in _WEIGHTS_FOR[x]
            )
            raise ValueError(
                f"compute={compute!r} cannot multiply weights={weights!r}. The possible ones are "
                f"{', '.join(possible)}, and compute=None with any weights."
            )
        return cls(weights or compute, compute)


def _name_of(dtype: Any) -> Any:
    if dtype is None or isinstance(dtype, str):
        return dtype
    return np.dtype(dtype).name if isinstance(dtype, (type, np.dtype)) else repr(dtype)


@dataclasses.dataclass(frozen=True)
class StoredMatrix:
    """How a frozen function keeps the matrix of a dense layer or a table.

    Attributes:
        name: Where it is among the fixed arguments, or in the model.
        shape: Its own.
        stored: The name of the type that it is kept in.
        reason: Its scales, or why it stays wide.
    """

    name: str
    shape: tuple[int, ...]
    stored: str
    reason: str


class Narrowing:
    """A matrix's format depends on that matrix alone, and so not on the calls before.

    Args:
        names: Those of the inputs of the store's table that are weights, and not mere constants.
    """

    def __init__(self, precision: Precision, store: Store, names: dict[Value, str]) -> None:
        self.precision, self.store, self.names = precision, store, names
        self.dtype: Any = TYPES.get(precision.weights or "")
        self._measured = functools.cache(self._measure)

    def __call__(self, value: Value, matrix: Matrix, why_exact: str | None) -> Format | None:
        sources = [x for node in ancestors([value.node] if value.node else []) for x in node.inputs]
        name = " and ".join(sorted({self.names[x] for x in (value, *sources) if x in self.names}))
        if self.dtype is None or self.dtype.itemsize >= matrix.dtype.itemsize:
            why_exact = "no narrower type was asked for"
        elif not name:
            why_exact = "it is a constant that the function closes over, and no weight of a model"
        elif min(matrix.inputs, matrix.outputs) < _FEWEST_LINES:
            why_exact = f"it has under {_FEWEST_LINES} inputs or outputs"
        format, reason = (None, why_exact) if why_exact else self._measured(value, matrix)
        if log := misses.current_log.value:
            stored = np.dtype(format.dtype if format else matrix.dtype).name
            log.weights.append(StoredMatrix(name or "a constant", matrix.shape, stored, reason))
        return format

    def _measure(self, value: Value, matrix: Matrix) -> tuple[Format | None, str]:
        (array,) = self.store.computed([value])
        formats = {
            "it needs no scale": Format(self.dtype),
            "it has a scale for each output": Format(self.dtype, True),
            "it needs a scale for each input, beside each output's": Format(self.dtype, True, True),
        }
        tried = {
            "bfloat16": slice(1),
            "float16": slice(3),
        }.get(self.dtype.name, slice(1, 3))
        for reason, format in list(formats.items())[tried]:
            measure = functools.partial(_errors, array, matrix, format)
            mean, worst = map(float, outside_traces(measure))
            limit = _USUAL_ERRORS[self.dtype.name] * (_AT_THE_FINEST if format.scales_inputs else 1)
            if mean <= limit and worst <= _IN_ONE_LINE * limit:
                groups = f", and one for each {GROUP} of its weights" * (self.dtype.name == "int4")
                return format._replace(compute=self.precision.compute), reason + groups
        return (
            None,
            f"{self.dtype} would lose {min(worst, 1):.0%} of one input's or output's weights",
        )


@functools.partial(jax.jit, static_argnums=(1, 2))
def _errors(array: Array, matrix: Matrix, format: Format) -> tuple[Array, Array]:
    """The weights' mean relative error, and the largest such mean of an input or an output.

    Each weight counts alike, since the input that it multiplies may be in any units.
    """
    packed = pack(array, matrix=matrix, width=matrix.outputs, format=format)
    exact, rounded = (matrix.of(x).astype(np.float32) for x in (array, unpacked(packed, matrix)))
    errors = jnp.where(rounded == exact, 0, jnp.minimum(jnp.abs(rounded / exact - 1), 1))
    # An overflow or a NaN is never a matter of degree.
    errors = jnp.where(jnp.isfinite(rounded) | (rounded == exact), errors, np.inf)
    lines = (errors.sum(axis) / jnp.maximum((exact != 0).sum(axis), 1) for axis in (0, 1))
    worst = jnp.concatenate(list(lines)).max()
    return errors.sum() / jnp.maximum((exact != 0).sum(), 1), jnp.nan_to_num(worst, nan=np.inf)
