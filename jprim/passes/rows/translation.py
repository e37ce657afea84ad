"""Writes the steps of a row program for the nodes of a graph.

The leading axes of an array count its rows. In a `Place` they have size 1, so that NumPy can slice,
reshape and broadcast the addresses just as the node does the array.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jprim import _compat
from jprim.core.rewrite import rewrite_of
from jprim.graph import Graph, Node, Value, equations
from jprim.kernels.cpu import products
from jprim.kernels.cpu.row_program import Buffer, Kind, Motion, Place, Product, Step, strides_of
from jprim.ops.fused import INTEGERS, Activation, fused_linear
from jprim.passes.fusion.ops import arguments_of, has_users_kernel
from jprim.passes.raising.raised import Raised

PRODUCT = fused_linear.primitive.name
# A row may be a matrix with so many rows of its own, such as heads. Each is a loop's turn.
_MOST_GROUPS = 64
_MOST_IN_A_ROW = 2**18

_BINARY = {
    "add": Kind.ADD,
    "add_any": Kind.ADD,
    "div": Kind.DIVIDE,
    "max": Kind.MAXIMUM,
    "min": Kind.MINIMUM,
    "mul": Kind.MULTIPLY,
    "sub": Kind.SUBTRACT,
}
_ACTIVATIONS = {"logistic": Activation("sigmoid"), "tanh": Activation("tanh")}
_RESHAPES = ("convert_element_type", "copy", "reshape", "squeeze", "stop_gradient")
# These write no step.
VIEWS = frozenset({*_RESHAPES, "broadcast_in_dim", "dynamic_slice", "slice", "split"})
_OTHERS = ("concatenate", "dynamic_update_slice", "pad", "reduce_sum")
_UNARY = ("integer_pow", "neg", "one_minus_square", "rsqrt", "square")
PRIMITIVES = frozenset({*_BINARY, *_ACTIVATIONS, *VIEWS, *_OTHERS, *_UNARY})


class Untranslatable(Exception):
    pass


def require(condition: Any) -> None:
    if not condition:
        raise Untranslatable


def rows_of(product: Node) -> Any:
    return math.prod(product.inputs[0].shape[:-1])


def body_of(node: Node) -> Graph | None:
    """The equations that a node stands for, if it is no step itself."""
    rewrite = rewrite_of(node.equation)
    if isinstance(rewrite, Raised):
        require(all(x.settings.is_automatic and not has_users_kernel(x) for x in rewrite.calls))
        return rewrite.memoized("graph", lambda: Graph(rewrite.written))
    if node.kind in _compat.WRAPPERS and node.kind != "jit":
        return Graph(equations.body_of(node.equation))
    return None


def may_fit(node: Node) -> bool:
    """A quick answer, from the kinds of its equations. A gradient's may yet leave their loop."""
    if any(y.dtype != np.float32 for y in node.outputs):
        return False
    try:
        body = body_of(node)
    except Untranslatable:
        return False
    if body is None:
        return node.equation.primitive.name in (*PRIMITIVES, "dot_general", "transpose")
    return all(map(may_fit, body.live_nodes))


class Translation:
    """Whatever a node reads that no earlier one has made becomes an operand.

    Attributes:
        places: Those of the arrays that the program makes.
        homes: Where the results belong. A step writes there at once if it can.
        stacked: In a scan, the inputs and the outputs that have a slice for each step.
        in_place: For each result that updates an operand, that.
    """

    def __init__(self, rows: int, is_scan: bool = False) -> None:
        self.rows, self.is_scan = rows, is_scan
        self.steps: list[Step] = []
        self.registers: list[int] = []
        self.numbers: list[Any] = []
        self.operands: dict[Value, Buffer] = {}
        self.places: dict[Value, Place] = {}
        self.homes: dict[Value, Buffer] = {}
        self.stacked: set[Value] = set()
        self.in_place: dict[Value, Value] = {}
        # What an inlined body closes over or computes can be no operand.
        self._hidden: set[Value] = set()
        self._joined: dict[Value, tuple[Buffer, int]] = {}

    def add(self, node: Node) -> None:
        require(not node.equation.effects and all(map(_is_float32, node.outputs)))
        if body := body_of(node):
            return self._inline(node, body)
        name = node.equation.primitive.name
        require(name in PRIMITIVES or name == PRODUCT)
        if name == "dynamic_update_slice":
            return self._update(node)
        places = self._split(node) if name == "split" else [self._place_of_result(name, node)]
        self.places.update(zip(node.outputs, places, strict=True))

    def copy(self, source: Place, into: Place) -> None:
        self._step(Kind.COPY, into, source)

    def whole(self, buffer: Buffer, shape: Sequence[int], is_stacked: bool = False) -> Place:
        """An array that fills a buffer, or one slice of it."""
        addresses = _counting(self._one_row(shape))
        return Place(buffer, addresses, addresses.size, Motion(is_stacked * math.prod(shape)))

    def register(self, shape: Sequence[int]) -> Place:
        place = self.whole(Buffer("register", len(self.registers)), shape)
        self.registers.append(place.addresses.size)
        return place

    def operand(self, x: Value) -> Buffer:
        require(x not in self.places and x not in self.in_place and x not in self._hidden)
        return self.operands.setdefault(x, Buffer("operand", len(self.operands)))

    def join(self, values: Sequence[Value]) -> Value:
        """An operand that has the elements of some others, in their place."""
        ends = np.cumsum([0, *(x.aval.size for x in values)])
        joined = Value(jax.core.ShapedArray((int(ends[-1]),), np.float32))
        buffer = self.operand(joined)
        self._joined = {x: (buffer, at) for x, at in zip(values, ends, strict=False)}
        return joined

    def read(self, x: Value, shape: Sequence[int] | None = None) -> Place:
        """`x`, which has a row of its own for each row. `shape` is its own, but for axes of 1."""
        row = self._one_row(x.shape if shape is None else shape)
        require(_is_float32(x))
        if x.constant is not None:
            return self._number(x.constant, row)
        place = self.places.get(x) or self._given(
            x, self._one_row(x.shape), x.aval.size // self.rows
        )
        if _without_ones(place.addresses.shape) != _without_ones(row):
            place = self._contiguous(place, x.shape)
        return place.reshaped(*row)

    def _place_of_result(self, name: str, node: Node) -> Place:
        (y,), x, params = node.outputs, node.inputs[0], node.params
        if name in _RESHAPES:
            require(name != "reshape" or params["dimensions"] is None)
            return self.read(x, y.shape)
        if name == "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], x.shape, strict=True))
            require(len(node.inputs) == 1 and list(sizes) == sorted(sizes))
            return self._broadcast(x, y, [sizes.get(axis, 1) for axis in range(len(y.shape))])
        if name == "slice":
            require(set(params["strides"] or ()) <= {1})
            return self._slice(self.read(x), x, params["start_indices"], y)
        if name == "dynamic_slice":
            return self._window(self.operand(x), x, node.inputs[1:], y)
        if name == "concatenate":
            return self._concatenate(node)
        if name == "pad":
            return self._pad(node)
        if name == "reduce_sum":
            return self._sum(node)
        if name == PRODUCT:
            return self._product(node)
        operands = [self._broadcast(x, y, x.shape or [1] * len(y.shape)) for x in node.inputs]
        return self._elementwise(name, node, operands)

    def _elementwise(self, name: str, node: Node, operands: list[Place]) -> Place:
        (y,), x = node.outputs, operands[0]
        require(node.params.get("accuracy") is None)

        def temporary(kind: Kind, *operands: Place) -> Place:
            return self._step(kind, self.register(y.shape), *operands)

        if name in _ACTIVATIONS:
            return self._step(Kind.ACTIVATE, self._result(y), x, activation=_ACTIVATIONS[name])
        if name == "rsqrt":
            return self._step(Kind.INVERSE_ROOT, self._result(y), x)
        if name == "neg":
            operands = [x, self._number(-1, x.addresses.shape)]
        elif name == "one_minus_square":
            one = self._number(1, x.addresses.shape)
            operands = [temporary(Kind.ADD, one, x), temporary(Kind.SUBTRACT, one, x)]
        elif name in ("integer_pow", "square"):
            require(node.params.get("y", 2) in (2, 3))
            operands = [x, temporary(Kind.MULTIPLY, x, x) if node.params.get("y") == 3 else x]
        return self._step(_BINARY.get(name, Kind.MULTIPLY), self._result(y), *operands)

    def _product(self, node: Node) -> Place:
        call, given, (y,) = node.params["call"], arguments_of(node), node.outputs
        x, groups, residual = given["x"], given["group_scales"], given["residual"]
        require(not call.mapped and given["weights"] not in self.stacked)
        require(rows_of(node) == self.rows and not products.product_fits(given["precision"]))
        require(given["compute"] != "bfloat16" or self.rows <= products.FEW_ROWS)

        def vector(v: Value) -> Place:
            shared = self._shared(v, v.shape) if self.rows > 1 else self.read(v)
            require(self.rows == 1 or _is_contiguous(shared))
            return self._contiguous(shared, v.shape).reshaped(1, -1)

        affine = tuple(v and vector(v) for v in given["affine"])
        weights = self.operand(given["weights"]), groups and self.operand(groups)
        bits = INTEGERS.get(given["compute"], 0)
        product = Product(x.shape[-1], *weights, given["layout"], bits, affine)
        left = self._contiguous(self.read(x), x.shape).reshaped(1, -1)
        if residual is None:
            result = self._result(y)
            self.steps.append(
                Step(Kind.PRODUCT, result.reshaped(1, -1), left, None, given["activation"], product)
            )
            return result
        sums = self.register(y.shape)
        self.steps.append(Step(Kind.PRODUCT, sums.reshaped(1, -1), left, product=product))
        result = self._step(Kind.ADD, self._result(y), sums, self.read(residual))
        if given["activation"] != Activation():
            self._step(Kind.ACTIVATE, result, result, activation=given["activation"])
        return result

    def _sum(self, node: Node) -> Place:
        (x,), (y,) = node.inputs, node.outputs
        require(node.params["axes"] == (len(x.shape) - 1,))
        terms, totals = self._contiguous(self.read(x), x.shape), self._result(y)
        require(terms.addresses.shape[-1] == x.shape[-1])
        runs, column = terms.reshaped(-1, x.shape[-1]), totals.reshaped(-1, 1)
        require(len(runs.addresses) <= _MOST_GROUPS)
        self.steps.append(Step(Kind.SUM, column, runs))
        return totals

    def _split(self, node: Node) -> list[Place]:
        (x,), axis = node.inputs, node.params["axis"]
        whole, starts = self.read(x), np.cumsum([0, *node.params["sizes"]])
        corners = np.outer(starts, np.arange(len(x.shape)) == axis)
        return [self._slice(whole, x, at, y) for at, y in zip(corners, node.outputs, strict=False)]

    def _concatenate(self, node: Node) -> Place:
        (y,), corner = node.outputs, [0] * len(node.outputs[0].shape)
        whole, axis = self._result(y), node.params["dimension"]
        for x in node.inputs:
            self.copy(self.read(x), self._slice(whole, y, corner, x))
            corner[axis] += x.shape[axis]
        return whole

    def _pad(self, node: Node) -> Place:
        (y,), (x, fill), margins = node.outputs, node.inputs, node.params["padding_config"]
        require(all(before >= 0 and after >= 0 and not gap for before, after, gap in margins))
        whole = self._result(y)
        self.copy(self._broadcast(fill, y, [1] * len(y.shape)), whole)
        self.copy(self.read(x), self._slice(whole, y, [margin[0] for margin in margins], x))
        return whole

    def _slice(self, place: Place, whole: Value, corner: Any, part: Value) -> Place:
        row, leading = self._one_row(part.shape), self._leading(whole.shape)
        require(whole.shape[:leading] == part.shape[:leading])
        ranges: Any = (slice(start, start + size) for start, size in zip(corner, row, strict=True))
        return place.with_addresses(np.asarray(place.addresses[tuple(ranges)]))

    def _update(self, node: Node) -> None:
        (y,), (x, update, *indices) = node.outputs, node.inputs
        require(y in self.homes and len(x.live_users) == 1 and x not in self.stacked)
        # Rows go through a scan at their own pace, so no step may write where another row has.
        leading = range(self._leading(update.shape) if self.is_scan else 0)
        require(all(update.shape[axis] in (1, x.shape[axis]) for axis in leading))
        self.operand(x)
        self.copy(self.read(update), self._window(self.homes[y], x, indices, update))
        self.in_place[y] = x

    def _window(self, buffer: Buffer, whole: Value, indices: list[Value], part: Value) -> Place:
        """Where a dynamic slice lies. It may move along one axis."""
        axes = [i for i, size in enumerate(part.shape) if size != whole.shape[i]]
        require(len(axes) == 1 and _is_float32(whole) and whole not in self.stacked)
        (axis,) = axes
        index, strides = indices[axis], _strides(whole.shape)
        require(index.dtype == np.int32)

        def addresses(shape: Sequence[int]) -> Any:
            return np.tensordot(strides[: len(shape)], np.indices(shape), 1)

        starts = addresses(part.shape[: self._leading(part.shape)]).ravel()
        row_stride = int(starts[1]) if self.rows > 1 else 0
        require((starts == row_stride * np.arange(self.rows)).all())
        by = Place(self.operand(index), np.zeros(()), motion=Motion(index in self.stacked))
        motion = Motion(strides[axis], by, whole.shape[axis] - part.shape[axis])
        return Place(buffer, addresses(self._one_row(part.shape)), row_stride, motion)

    def _inline(self, node: Node, body: Graph) -> None:
        outer = dict(zip(body.inputs, node.inputs, strict=True))
        for inner in body.live_nodes:
            self._hidden |= {x for x in (*inner.inputs, *inner.outputs) if x not in outer}
            if not all(y.constant is not None for y in inner.outputs):
                self.add(dataclasses.replace(inner, inputs=[outer.get(x, x) for x in inner.inputs]))
        self._hidden |= set(body.outputs) - set(outer)
        places = [self.read(outer.get(y, y)) for y in body.outputs]
        self.places.update(zip(node.outputs, places, strict=True))

    def _broadcast(self, x: Value, y: Value, shape: Sequence[int]) -> Place:
        """`x`, with the `shape` that lines its axes up with those of `y`."""
        leading = self._leading(y.shape)
        has_rows = tuple(shape[:leading]) == y.shape[:leading]
        require(has_rows or set(shape[:leading]) == {1})
        place = self.read(x, shape) if has_rows else self._shared(x, shape)
        return place.with_addresses(np.broadcast_to(place.addresses, self._one_row(y.shape)))

    def _shared(self, x: Value, shape: Sequence[int]) -> Place:
        """`x`, which is the same for all rows."""
        require(_is_float32(x))
        if x.constant is not None:
            return self._number(x.constant, shape)
        return self._given(x, shape, 0)

    def _given(self, x: Value, shape: Sequence[int], row_stride: int) -> Place:
        buffer, start = self._joined.get(x) or (self.operand(x), 0)
        motion = Motion(x.aval.size * (x in self.stacked))
        return Place(buffer, start + _counting(shape), row_stride, motion)

    def _number(self, number: Any, shape: Sequence[int]) -> Place:
        self.numbers.append(number)
        return Place(Buffer("numbers"), np.full(shape, len(self.numbers) - 1))

    def _result(self, y: Value) -> Place:
        if y in self.homes:
            return self.whole(self.homes[y], y.shape, y in self.stacked)
        return self.register(y.shape)

    def _contiguous(self, place: Place, shape: Sequence[int]) -> Place:
        if _is_contiguous(place):
            return place
        return self._step(Kind.COPY, self.register(shape), place)

    def _step(self, kind: Kind, result: Place, *operands: Place, **options: Any) -> Place:
        """An elementwise one, with as long runs as its places allow."""
        places, size = [result, *operands], result.addresses.size
        for columns in size, _without_ones(result.addresses.shape)[-1], 1:
            matrices: Any = [x.reshaped(-1, columns) for x in places]
            if size // columns <= _MOST_GROUPS and all(strides_of(x.addresses) for x in matrices):
                self.steps.append(Step(kind, *matrices, **options))
                return result
        raise Untranslatable

    def _leading(self, shape: Sequence[int]) -> int:
        """How many axes count the rows."""
        counts = list(itertools.accumulate(shape, lambda a, b: a * b, initial=1))
        require(self.rows in counts)
        return counts.index(self.rows)

    def _one_row(self, shape: Sequence[int]) -> tuple[int, ...]:
        leading = self._leading(shape)
        require(math.prod(shape[leading:]) <= _MOST_IN_A_ROW)
        return (*[1] * leading, *shape[leading:])


def _is_float32(x: Value) -> bool:
    has_sizes = x.dtype == np.float32 and all(type(size) is int and size > 0 for size in x.shape)
    return has_sizes and x.aval.sharding.mesh.empty


def _counting(shape: Sequence[int]) -> np.ndarray[Any, Any]:
    return np.arange(math.prod(shape)).reshape(shape)


def _strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1] or [1]


def _is_contiguous(place: Place) -> bool:
    return bool((np.diff(place.addresses.ravel()) == 1).all())
