"""Private ops for dense layers and the work between them, in which rows stay apart."""

import dataclasses

from jax import Array, lax

from jprim.core import jaxprs
from jprim.core.jaxprs import Jaxpr
from jprim.define import private_op


@dataclasses.dataclass(frozen=True)
class RowProgram:
    """Some equations, and the same as the steps that row_program.cc runs.

    Attributes:
        code: The steps.
        numbers: The float32 constants that they read.
        length: How often they are run: the length of a scan, or 1.
        scratch_width: The floats that a row needs between the steps.
        in_place: Pairs of an operand and the result that starts out as it.
        kinds: The names of the equations.
    """

    code: bytes = dataclasses.field(repr=False)
    numbers: bytes = dataclasses.field(repr=False)
    rows: int
    length: int
    is_reversed: bool
    scratch_width: int
    in_place: tuple[tuple[int, int], ...]
    kinds: tuple[str, ...] = dataclasses.field(repr=False)
    results: tuple[jaxprs.Aval, ...] = dataclasses.field(repr=False)
    jaxpr: Jaxpr = dataclasses.field(default=None, compare=False, repr=False)


@private_op
def fused_rows(operands: list[Array], *, program: RowProgram) -> list[Array]:
    return jaxprs.evaluate(program.jaxpr, *operands)


@private_op
def empty(after: list[Array], *, types: tuple[jaxprs.Aval, ...]) -> list[Array]:
    """Arrays for a loop to fill. XLA would zero one, and then copy it for each of the others."""
    return [lax.empty(x.shape, x.dtype) for x in types]
