"""The kernel of a row program, and the assembler of the code that row_program.h describes."""

import enum
from typing import Any, Literal, NamedTuple

import numpy as np
from jax import Array

from jprim.kernels.cpu import layers, library
from jprim.ops.fused import Activation, Layout
from jprim.ops.row_program import RowProgram, empty, fused_rows

_SCRATCH, _ABSENT = -1, -2
# The floats in a cache line.
_LINE = 16


class Kind(enum.IntEnum):
    COPY = 0
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    INVERSE_ROOT = enum.auto()
    SUM = enum.auto()
    ACTIVATE = enum.auto()
    PRODUCT = enum.auto()


class Buffer(NamedTuple):
    kind: Literal["operand", "numbers", "result", "register"]
    number: int = 0


class Motion(NamedTuple):
    """How a place moves: with the time, or else with an index that may itself do so."""

    stride: int = 0
    by: "Place | None" = None
    last: int = 0


class Place(NamedTuple):
    """Where an array lies. `addresses` are those of its first row, and the others follow evenly."""

    buffer: Buffer
    addresses: np.ndarray[Any, Any]
    row_stride: int = 0
    motion: Motion = Motion()

    def with_addresses(self, addresses: np.ndarray[Any, Any]) -> "Place":
        return self._replace(addresses=addresses)

    def reshaped(self, *shape: int) -> "Place":
        return self._replace(addresses=self.addresses.reshape(shape))


class Product(NamedTuple):
    inputs: int = 0
    weights: Buffer | None = None
    group_scales: Buffer | None = None
    layout: Layout = "panels"
    bits: int = 0
    affine: tuple[Place | None, ...] = (None,) * 4


class Step(NamedTuple):
    """Each place has its addresses as [groups, columns]."""

    kind: Kind
    result: Place
    left: Place
    right: Place | None = None
    activation: Activation = Activation()
    product: Product = Product()

    @property
    def places(self) -> list[Place | None]:
        return [self.result, self.left, self.right, *self.product.affine]


def strides_of(addresses: np.ndarray[Any, Any]) -> tuple[int, int] | None:
    """Those of a matrix of addresses, if they are even and a vector can be loaded from them."""
    first, (groups, columns) = addresses[0, 0], addresses.shape
    down = int(addresses[1, 0] - first) if groups > 1 else 0
    across = int(addresses[0, 1] - first) if columns > 1 else 1
    even = first + down * np.arange(groups)[:, None] + across * np.arange(columns)
    return (down, across) if down >= 0 and across in (0, 1) and (addresses == even).all() else None


def assemble(steps: list[Step], registers: list[int], operands: int) -> tuple[bytes, int]:
    """The code, and the floats of scratch for each row. `registers` has the size of each."""
    offsets, width = _allocate(steps, registers)
    first = {"operand": 0, "numbers": operands, "result": operands + 1}

    def number(buffer: Buffer | None) -> int:
        if buffer is None or buffer.kind == "register":
            return _ABSENT if buffer is None else _SCRATCH
        return first[buffer.kind] + buffer.number

    def place(x: Place | None) -> list[int]:
        if x is None:
            return [_ABSENT, 0, 0, 0, 0, 0, _ABSENT, 0, 0]
        strides, (stride, by, last) = strides_of(x.addresses), x.motion
        assert strides
        offset = x.addresses[0, 0] + offsets.get(x.buffer, 0)
        index = (number(by.buffer), by.motion.stride) if by else (_ABSENT, 0)
        return [number(x.buffer), offset, x.row_stride, *strides, stride, *index, last]

    code = []
    for step in steps:
        (kind, low, high), product = layers.attributes(step.activation).values(), step.product
        shape = (step.left if step.kind == Kind.SUM else step.result).addresses.shape
        code += [step.kind, *shape, *place(step.result), *place(step.left), *place(step.right)]
        code += [kind, low.view(np.uint32), high.view(np.uint32), product.inputs]
        code += [number(product.weights), layers.LAYOUTS[product.layout]]
        code += [number(product.group_scales), product.bits]
        code += [word for x in product.affine for word in place(x)]
    return np.array(code, np.int64).tobytes(), width


def _allocate(steps: list[Step], registers: list[int]) -> tuple[dict[Buffer, int], int]:
    """Gives each register the first gap that is free from its first use to its last."""
    uses = [[x.buffer for x in s.places if x and x.buffer.kind == "register"] for s in steps]
    last = {register: i for i, used in enumerate(uses) for register in used}
    offsets: dict[Buffer, int] = {}
    ends: dict[Buffer, int] = {}
    for i, used in enumerate(uses):
        for register in (x for x in used if x not in offsets):
            size, start = -(-registers[register.number] // _LINE) * _LINE, 0
            for taken, end in sorted((offsets[x], ends[x]) for x in offsets if last[x] >= i):
                start = start if start + size <= taken else max(start, end)
            offsets[register], ends[register] = start, start + size
    # Rows do not start a power of two apart, where they would evict each other.
    return offsets, max(ends.values(), default=0) | _LINE


@fused_rows.def_kernel(fits=lambda *_, **__: library.unavailable())
def _rows(operands: list[Array], *, program: RowProgram) -> list[Array]:
    return library.call(
        "linear_rows",
        list(program.results),
        *operands,
        np.frombuffer(program.numbers, np.float32),
        vmap_method="sequential",
        in_place=dict(program.in_place),
        code=np.frombuffer(program.code, np.int64),
        rows=np.int64(program.rows),
        length=np.int64(program.length),
        is_reversed=program.is_reversed,
        scratch_width=np.int64(program.scratch_width),
    )


@empty.def_kernel(fits=lambda *_, **__: library.unavailable())
def _empty(after: list[Array], *, types: tuple[Any, ...]) -> list[Array]:
    return library.call("empty", list(types), *after, vmap_method="expand_dims")
