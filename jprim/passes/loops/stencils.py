"""Has a step of shifted slices, rolls and updates in place take one pass over each grid.

XLA stores each roll, and copies a grid that it both reads and updates. But far from its edges such
a step is one formula on plain slices. So that core is computed by itself, and the thin margins by
themselves, into a spare grid that the loop carries. The two grids then change places.
"""

import functools
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import jaxprs
from jprim.core.jaxprs import Equation, Jaxpr, Parts
from jprim.graph import FLOATS, Graph, Node, Value, evaluation
from jprim.kernels.cpu import cores
from jprim.passes.loops import boxes
from jprim.passes.loops.boxes import Box
from jprim.passes.loops.obstacles import is_mapped_loop

Shift: TypeAlias = tuple[int, ...]

# A smaller grid gains less than its margins cost.
_FEWEST_ELEMENTS, _LEAST_CORE = 2**13, 0.75
# An update in place has one thread. XLA gives a pass over a larger grid the root of their number.
_MOST_ELEMENTS, _FEW_CORES = 2**17, 4
_MOST_SPARE_BYTES = 2**23

# Any other function is costly enough to be computed once, and on all threads.
_POINTWISE = frozenset(
    {
        *("abs", "add", "add_any", "div", "integer_pow", "max", "min", "mul", "neg", "square"),
        *("and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "select_n", "sign", "sub", "xor"),
        *("convert_element_type", "copy", "stop_gradient"),
    }
)
_UPDATES = {"dynamic_update_slice": None, "scatter": None, "scatter-add": lax.add}

_STEPS = weakref.WeakKeyDictionary[Jaxpr, bool]()


def is_stencil(loop: Equation) -> bool:
    body = _body_of(loop)
    if body not in _STEPS:
        grids = _Step(Graph(body)).grids if _carries_a_grid(loop) else []
        is_small = all(x.aval.size <= _MOST_ELEMENTS for x in grids)
        fits = sum(x.bytes for x in grids) <= _MOST_SPARE_BYTES
        _STEPS[body] = bool(grids) and fits and (is_small or cores.usable() <= _FEW_CORES)
    return _STEPS[body]


def _body_of(loop: Equation) -> Jaxpr:
    return loop.params["jaxpr" if loop.primitive.name == "scan" else "body_jaxpr"]


def _carries_a_grid(loop: Equation) -> bool:
    return not is_mapped_loop(loop) and any(map(_is_grid, map(Value, _body_of(loop).out_avals)))


def _is_grid(x: Value) -> bool:
    is_static = all(type(size) is int for size in getattr(x.aval, "shape", [None]))
    return is_static and isinstance(x.dtype, np.dtype) and x.aval.size >= _FEWEST_ELEMENTS


def in_one_pass(graph: Graph) -> Graph:
    loop = graph.nodes[-1]
    if loop.kind in ("scan", "while") and is_stencil(loop.equation):
        step, run = _Step(Graph(_body_of(loop.equation))), _scan if loop.kind == "scan" else _while
        graph.splice(functools.partial(run, loop.equation, step), loop.inputs, loop)
    return graph.edited()


def _scan(scan: Equation, step: "_Step", *operands: Any) -> list[Any]:
    given = Parts.of(scan, operands)
    count = len(given.carried)
    # Where a grid is carried, the one that it replaces is the next step's spare.
    homes = {_updated(y): place for place, y in enumerate(step.graph.outputs[:count])}

    def body(state: Any, slices: list[Any]) -> Any:
        carried, spares = state
        outputs, grids = step(spares, *given.constants, *carried, *slices)
        pairs = zip(step.grids, grids, strict=True)
        spares = [carried[homes[x]] if x in homes else grid for x, grid in pairs]
        return (outputs[:count], list(map(_strong, spares))), outputs[count:]

    # After two steps each grid is back in its place, so XLA need not copy it there.
    unroll = 2 if scan.params["unroll"] == 1 else scan.params["unroll"]
    options = scan.params["length"], scan.params["reverse"], unroll
    (carried, _), stacked = lax.scan(body, (given.carried, step.spares()), given.stacked, *options)
    return [*carried, *stacked]


def _while(loop: Equation, step: "_Step", *operands: Any) -> list[Any]:
    first = loop.params["cond_nconsts"]
    second = first + loop.params["body_nconsts"]

    def goes_on(state: Any) -> Array:
        return jaxprs.evaluate(loop.params["cond_jaxpr"], *operands[:first], *state[0])[0]

    def body(state: Any) -> Any:
        return step(state[1], *operands[first:second], *state[0])

    return lax.while_loop(goes_on, body, (list(operands[second:]), step.spares()))[0]


def _strong(x: Array) -> Array:
    return lax.convert_element_type(x, x.dtype)


def _updated(x: Value) -> Value:
    """The array that `x` is, but for small updates such as a boundary's."""
    while x.node and x.kind in _UPDATES and _reads(x) is None:
        x = x.node.inputs[0]
    return x


def _reads(y: Value) -> list[tuple[Value, Shift]] | None:
    """The arrays that an element of `y` comes from, with its index in each minus its own.

    None unless `y` is a formula of those, or is pieced together from them.
    """
    node, same = y.node, (0,) * len(y.shape)
    if node is None or not isinstance(y.dtype, np.dtype):
        return None
    inputs, params = node.inputs, node.params
    if node.kind in _POINTWISE:
        return [(x, same) for x in inputs if x.shape == y.shape]
    if node.kind == "broadcast_in_dim":
        return []
    if node.kind == "slice" and set(params["strides"] or ()) <= {1}:
        return [(inputs[0], tuple(params["start_indices"]))]
    if node.kind == "split":
        start = sum(params["sizes"][: node.outputs.index(y)])
        return [(inputs[0], boxes.along(same, params["axis"], int(start)))]
    if node.kind == "concatenate":
        axis = params["dimension"]
        starts = np.cumsum([0, *(x.shape[axis] for x in inputs)]).tolist()
        return [(x, boxes.along(same, axis, -n)) for x, n in zip(inputs, starts, strict=False)]
    if node.kind == "pad" and not any(inner for *_, inner in params["padding_config"]):
        return [(inputs[0], tuple(-int(low) for low, *_ in params["padding_config"]))]
    if node.kind in _UPDATES and (start := _start_of_large_update(node)):
        return [(inputs[0], same), (_update(node), boxes.negated(start))]
    return None


def _is_cut(node: Node) -> bool:
    """Whether it takes a window of its operand, of any size."""
    return node.kind in ("slice", "split") and _reads(node.outputs[0]) is not None


def _update(node: Node) -> Value:
    return node.inputs[1 if node.kind == "dynamic_update_slice" else 2]


def _start_of_large_update(node: Node) -> Shift | None:
    """Where an update goes, if that is known, and it covers most of the operand."""
    operand, update = node.inputs[0], _update(node)
    if (
        len(update.shape) != len(operand.shape)
        or update.aval.size < _LEAST_CORE * operand.aval.size
    ):
        return None
    if node.kind == "dynamic_update_slice":
        start = dict(enumerate(x.constant for x in node.inputs[2:]))
    else:
        numbers = node.params["dimension_numbers"]
        has_function = node.kind == "scatter" and node.params["update_jaxpr"] is not None
        is_sum = node.kind == "scatter" or operand.dtype in FLOATS
        if len(numbers.update_window_dims) < len(operand.shape) or has_function or not is_sum:
            return None
        start = dict(
            zip(numbers.scatter_dims_to_operand_dims, _numbers(node.inputs[1]), strict=True)
        )
    if any(index is None for index in start.values()):
        return None
    shift = tuple(int(start.get(axis, 0)) for axis in range(len(operand.shape)))
    window = boxes.moved(boxes.whole(update.shape), shift)
    return shift if boxes.overlap(window, boxes.whole(operand.shape)) == window else None


def _numbers(vector: Value) -> list[Any]:
    """Its elements, with None for each that is not known."""
    if vector.node and vector.kind in ("concatenate", "stack"):
        return [number for part in vector.node.inputs for number in _numbers(part)]
    if isinstance(vector.given, np.ndarray):
        return list(vector.given.ravel())
    return [vector.constant] * vector.aval.size


class _Step:
    """A loop's body.

    Attributes:
        stored: The values that are computed whole. All others are computed where they are read.
        grids: Those of the stored values that are computed as a core and margins.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.cores = graph, {}
        values = [y for node in graph.live_nodes for y in node.outputs]
        self.reads = {y: reads for y in values if _is_grid(y) and (reads := _reads(y)) is not None}
        self.stored = self._stored(values)
        for y in values:
            self.cores[y] = self._core(y)
        self.grids = [y for y in values if y in self.stored and self._has_margins(y)]

    def _stored(self, values: list[Value]) -> set[Value]:
        """Those that other nodes take whole, and those that would be computed more than once."""
        stored: set[Value] = set()
        readings: dict[Value, set[tuple[Value, Shift]]] = {y: set() for y in values}
        is_pieced = set()
        for y in values:
            if any(any(shift) or x in is_pieced for x, shift in self.reads.get(y, ())):
                is_pieced.add(y)
        for y in reversed(values):
            is_taken = any(not self._reads_part(user, y) for user in y.live_users)
            shifts = {shift for _, shift in readings[y]}
            is_repeated = len(shifts) > 1 or (len(readings[y]) > 1 and y in is_pieced)
            computes = y.kind in _POINTWISE or y.kind in _UPDATES
            if y not in self.reads or is_taken or (is_repeated and computes):
                stored.add(y)
                readings[y] = {(y, (0,) * len(y.shape))}
            for x, shift in self.reads.get(y, ()):
                if x in readings:
                    readings[x] |= {(grid, boxes.added(own, shift)) for grid, own in readings[y]}
        return stored

    def _reads_part(self, user: Node, x: Value) -> bool:
        """Whether a node can do with windows of `x`."""
        return _is_cut(user) or any(
            x is read for y in user.outputs for read, _ in self.reads.get(y, ())
        )

    def _core(self, y: Value) -> Box:
        """The part of `y` in which every element has one formula."""
        core, reads = boxes.whole(y.shape), self.reads.get(y, [])
        if y.kind == "concatenate" and reads:
            reads = [max(reads, key=lambda read: read[0].aval.size)]
        for x, shift in reads:
            own = boxes.whole(x.shape) if x in self.stored or not x.node else self.cores[x]
            core = boxes.overlap(core, boxes.moved(own, boxes.negated(shift)))
        return core

    def _has_margins(self, y: Value) -> bool:
        size = math.prod(boxes.shape(self.cores[y]))
        return y in self.reads and bool(_LEAST_CORE * y.aval.size <= size < y.aval.size)

    def spares(self) -> list[Array]:
        return [jnp.zeros(x.shape, x.dtype) for x in self.grids]

    def __call__(self, spares: Sequence[Array], *inputs: Any) -> tuple[list[Any], list[Array]]:
        """The outputs, and the new contents of the spares."""
        arrays = dict(zip(self.graph.inputs, inputs, strict=True))
        grids = dict(zip(self.grids, spares, strict=True))

        @functools.cache
        def window(y: Value, box: Box) -> Array:
            return self._window(arrays, window, y, box)

        for node in self.graph.live_nodes:
            with evaluation.written_at(node):
                if not (_is_cut(node) or any(y in self.reads for y in node.outputs)):
                    operands = [arrays.get(x, x.given) for x in node.inputs]
                    arrays.update(
                        zip(node.outputs, evaluation.as_written(node, operands), strict=True)
                    )
                    continue
                for y in filter(self.stored.__contains__, node.outputs):
                    for box in _pieces(y.shape, self.cores[y]) if y in grids else ():
                        grids[y] = boxes.written(grids[y], window(y, box), box)
                    array = grids[y] if y in grids else window(y, boxes.whole(y.shape))
                    arrays[y] = jaxprs.as_weak_as(array, y.aval)
        return [arrays.get(y, y.given) for y in self.graph.outputs], list(grids.values())

    def _window(self, arrays: dict[Value, Any], window: Any, y: Value, box: Box) -> Array:
        """`y[box]`, computed from no more than that needs."""
        if y in arrays or y.node is None:
            return boxes.cut(arrays.get(y, y.given), box)
        node, shape = y.node, boxes.shape(box)
        if node.kind in _POINTWISE:
            operands = [window(x, boxes.unbroadcast(box, x.shape)) for x in node.inputs]
            return evaluation.as_written(node, operands)[0]
        if node.kind == "broadcast_in_dim":
            x, axes = node.inputs[0], node.params["broadcast_dimensions"]
            own = boxes.unbroadcast(tuple(box[axis] for axis in axes), x.shape)
            return lax.broadcast_in_dim(window(x, own), shape, axes)

        # What each input has of the box, and where in the box that lies.
        parts = []
        for x, shift in _reads(y) or ():
            own = boxes.overlap(boxes.moved(box, shift), boxes.whole(x.shape))
            corner = boxes.added(shift, boxes.corner(box))
            parts.append((x, own, boxes.moved(own, boxes.negated(corner))))
        parts = [part for part in parts if all(boxes.shape(part[1]))]
        if node.kind == "pad":
            fill = window(node.inputs[1], ())
            if not parts:
                return lax.broadcast(fill, shape)
            ((x, own, place),) = parts
            widths = [(a, size - b, 0) for (a, b), size in zip(place, shape, strict=True)]
            return lax.pad(window(x, own), fill, widths)
        if node.kind in _UPDATES and len(parts) == 2:
            (old, _, _), (update, own, place) = parts
            new, before = window(update, own), window(old, box)
            if combine := _UPDATES[node.kind]:
                new = combine(boxes.cut(before, place), new)
            return new if new.shape == shape else boxes.written(before, new, place)
        pieces = [window(x, own) for x, own, _ in parts]
        return lax.concatenate(pieces, node.params.get("dimension", 0))


def _pieces(shape: Sequence[int], core: Box) -> Iterator[Box]:
    """The core, and the margins before and after it along each axis."""
    yield core
    whole = boxes.whole(shape)
    for axis, (start, stop) in enumerate(core):
        for margin in (0, start), (stop, shape[axis]):
            if margin[0] < margin[1]:
                yield (*core[:axis], margin, *whole[axis + 1 :])
