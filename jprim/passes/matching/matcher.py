"""The one matcher. It pairs an example's equations with a program's, and then compares their axes.

Views are skipped on both sides, so neither layout nor float type has to agree.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jprim.core import dtypes
from jprim.passes.matching import layout as layouts
from jprim.passes.matching.graph import FLOATS, Node, Value, holds, rounded
from jprim.passes.matching.layout import Axis, Factor, Layout, Mismatch, merged, require
from jprim.passes.matching.pattern import CHOICE, Example, Hole
from jprim.passes.matching.site import Placed, Site

_COMMUTATIVE = frozenset({"add", "and", "dot_general", "max", "mul", "or"})
# Parameters that the axes account for, or that a replacement passes on.
_FREE_PARAMS = frozenset(
    {"axes", "dimension", "dimension_numbers", "new_dtype", "out_sharding", "precision"}
    | {"preferred_element_type", "shape", "sharding", "weak_type"}
)


def sites(example: Example, result: Value) -> Iterator[Site]:
    """Each way in which `result` is computed as the example's is, the fullest first."""
    pairing = _Pairing(example)
    for _ in pairing.pair(example.result, result):
        try:
            yield _Survey(pairing).site(result)
        except Mismatch:
            continue


class _Pairing:
    """A backtracking search. Each generator yields with its bindings made, and then undoes them."""

    def __init__(self, example: Example) -> None:
        self.example = example
        self.choices: dict[Node, Value] = {}
        # For two paired values, the order of the program's inputs that fits the example's.
        self.orders: dict[tuple[Value, Value], Sequence[int]] = {}
        self.uses: dict[Value, list[Value]] = {hole: [] for hole in example.holes}

    def pair(self, wanted: Value, found: Value) -> Iterator[None]:
        wanted = wanted.base
        if wanted.constant is not None:
            if _is_rounding_of(found, wanted):
                yield
        elif wanted.node is None:
            uses = self.uses[wanted]
            if _fills(self.example.holes[wanted][1], wanted, found, uses):
                uses.append(found)
                yield
                uses.pop()
        elif wanted.node.kind == CHOICE.name:
            yield from self._choose(wanted.node, found)
        elif (wanted, found.base) in self.orders:
            yield
        elif _computes_alike(wanted, found.base):
            yield from self._pair_inputs(wanted, found.base)

    def _choose(self, choice: Node, found: Value) -> Iterator[None]:
        if choice in self.choices:
            yield from self.pair(self.choices[choice], found)
            return
        for spelling in choice.inputs:
            self.choices[choice] = spelling
            yield from self.pair(spelling, found)
        del self.choices[choice]

    def _pair_inputs(self, wanted: Value, found: Value) -> Iterator[None]:
        assert wanted.node and found.node
        # A mean's divisor is known to be the right count.
        order = range(1 if wanted.kind == "mean" else len(wanted.node.inputs))
        for places in (order, order[::-1]) if wanted.kind in _COMMUTATIVE else (order,):
            self.orders[wanted, found] = places
            yield from self._pair_all(wanted.node.inputs, [found.node.inputs[i] for i in places])
        del self.orders[wanted, found]

    def _pair_all(self, wanted: Sequence[Value], found: Sequence[Value]) -> Iterator[None]:
        if not found:
            yield
            return
        for _ in self.pair(wanted[0], found[0]):
            yield from self._pair_all(wanted[1:], found[1:])


def _is_rounding_of(found: Value, exact: Value) -> bool:
    return found.constant is not None and found.constant == rounded(exact.constant, found.dtype)


def _same_kind_of_type(wanted: Any, found: Any) -> bool:
    if wanted in FLOATS:
        return found in FLOATS
    return bool(wanted == found or (dtypes.is_key(wanted) and dtypes.is_key(found)))


def _fills(hole: Hole, wanted: Value, found: Value, earlier: Sequence[Value]) -> bool:
    if not (hole.dtype is int or _same_kind_of_type(wanted.dtype, found.dtype)):
        return False
    if found.constant is not None and hole.takes in ("constant", "scalar"):
        return all(_is_rounding_of(found, x) or _is_rounding_of(x, found) for x in earlier)
    if hole.takes == "constant" or (found.constant is not None and not found.shape):
        return False
    return not earlier or earlier[0].base is found.base


def _computes_alike(wanted: Value, found: Value) -> bool:
    assert wanted.node
    if found.node is None or found.node.kind != wanted.node.kind or found.constant is not None:
        return False
    if len(found.node.inputs) != len(wanted.node.inputs):
        return False
    return _same_kind_of_type(wanted.dtype, found.dtype) and (
        found.kind in (*layouts.OPAQUE, "pick")
        or all(
            name in _FREE_PARAMS or found.node.params.get(name) == value
            for name, value in wanted.node.params.items()
        )
    )


class _Survey:
    """Checks that paired equations index and round alike, and finds where the operands are."""

    def __init__(self, pairing: _Pairing) -> None:
        self.pairing, self.example = pairing, pairing.example
        self.ports: dict[Value, Value] = {}
        self.layouts: dict[Value, Layout] = {}
        self.inner: dict[str, list[Placed]] = collections.defaultdict(list)
        self.passed: set[Value] = set()
        # For the example's reductions and counts: the factors in the program's.
        self.marks: dict[Node, Axis] = {}
        self.input_layouts: dict[Node, list[Layout]] = {}
        self.all_layouts: list[Layout] = []

    def site(self, result: Value) -> Site:
        self.dtype, constants = result.dtype, {}
        for hole, uses in self.pairing.uses.items():
            name, kind = self.example.holes[hole]
            if uses and kind.takes in ("constant", "scalar") and uses[0].constant is not None:
                constants[name] = max(uses, key=lambda use: use.dtype.itemsize).constant
            elif uses:
                self.ports[hole] = _port(kind, uses, result.dtype)

        layout = layouts.new_layout(result.shape)
        self._visit(self.example.result, result, layout, self.dtype)
        require(self.passed.isdisjoint(self.ports.values()))
        for factors in map(merged, self.all_layouts):
            require(len(set(factors)) == len(factors))
        operands = {
            self.example.holes[hole][0]: Placed(port, layouts.settled(self.layouts[hole]))
            for hole, port in self.ports.items()
        }
        inner = {
            name: list({x: Placed(x, layouts.settled(at)) for x, at in placed}.values())
            for name, placed in self.inner.items()
        }
        placed = Placed(result, layouts.settled(layout))
        return Site(
            placed, operands, constants, inner, self._letters(merged(layout)), self.input_layouts
        )

    def _visit(self, wanted: Value, found: Value, layout: Layout, least: Any) -> None:
        """`least` is the narrowest type that `found` may have been rounded to."""
        wanted, names = wanted.base, []
        while wanted.node and wanted.node.kind == CHOICE.name:
            names.append(wanted.node.params["name"])
            wanted = self.pairing.choices[wanted.node].base
        if wanted.constant is not None or (wanted.node is None and wanted not in self.ports):
            return

        stop = self.ports.get(wanted, found.base)
        while found is not stop:
            assert found.source
            self._pass(found, least)
            found, layout = found.source, layouts.of_source(found, layout)
        self.all_layouts.append(layout)
        for name in filter(None, (*names, wanted.kind)):
            self.inner[name].append(Placed(found, layout))
        if wanted.node is None:
            for old, new in zip(self.layouts.setdefault(wanted, layout), layout, strict=True):
                layouts.unify(old, new)
            return

        assert found.node
        self._pass(found, least)
        inputs, marked = layouts.of_inputs(found.node, layout)
        self.all_layouts += inputs
        self.input_layouts[found.node] = inputs
        if marked is not None:
            layouts.unify(self.marks.setdefault(wanted.node, marked), marked)
        if found.dtype not in FLOATS and found.kind != "is_finite":
            # Any rounding before a comparison may change its outcome.
            least = jnp.result_type(float)
        for value, place in zip(
            wanted.node.inputs, self.pairing.orders[wanted, found], strict=False
        ):
            self._visit(value, found.node.inputs[place], inputs[place], least)

    def _pass(self, value: Value, least: Any) -> None:
        # An op would skip a rounding that shows in the result.
        require(value.dtype not in FLOATS or holds(value.dtype, least))
        self.passed.add(value)

    def _letters(self, in_result: Axis) -> dict[Factor, str]:
        """For each factor, the example's axis that is used in the same way.

        It is kept or reduced by the same equations, and every operand that has the factor has it.
        """
        places: list[tuple[set[Factor], set[int]]] = [
            (set(in_result), set(self.example.result.shape)),
            *((set(merged([axis])), _marked_sizes(node)) for node, axis in self.marks.items()),
        ]
        operands = [(set(merged(at)), set(hole.shape)) for hole, at in self.layouts.items()]
        is_opaque = not layouts.OPAQUE.isdisjoint(self.inner)
        letters = {}
        for factor in () if is_opaque else dict.fromkeys(merged(map(merged, self.all_layouts))):
            fitting = [
                size
                for size in self.example.letters
                if all((factor in found) == (size in wanted) for found, wanted in places)
                and all(size in wanted for found, wanted in operands if factor in found)
            ]
            require(fitting)
            best = min(fitting, key=lambda size: sum(size in wanted for _, wanted in operands))
            letters[factor] = self.example.letters[best]
        return letters


def _marked_sizes(node: Node) -> set[int]:
    _, marked = layouts.of_inputs(node, layouts.new_layout(node.outputs[0].shape))
    return {factor.size for factor in marked or ()}


def _port(hole: Hole, uses: Sequence[Value], dtype: np.dtype[Any]) -> Value:
    """The view of an operand that the op takes: the nearest that all of its uses share.

    It is one from further back if that saves a broadcast, or a widening that the result undoes.
    """
    others = [set(use.views()) for use in uses[1:]]
    shared = [view for view in uses[0].views() if all(view in chain for chain in others)]
    port = shared[0]
    for view, source in itertools.pairwise(shared):
        assert view.node
        if view.dtype != source.dtype and not holds(view.dtype, source.dtype):
            break
        is_repeated = hole.takes != "array" and view.aval.size != source.aval.size
        is_widened = view.dtype != source.dtype == dtype
        if (port.node and port.node.is_hidden) or is_repeated or is_widened:
            port = source
    require(not (port.node and port.node.is_hidden))
    return port
