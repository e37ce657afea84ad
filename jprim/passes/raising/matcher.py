"""The one matcher. Once an example's equations are paired with a program's, it compares axes."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jprim.graph import FLOATS, Node, Value, holds
from jprim.passes.raising import layout as layouts
from jprim.passes.raising.algebra import Path
from jprim.passes.raising.layout import Axis, Factor, Layout, Mismatch, merged, require
from jprim.passes.raising.match import Match, Placed
from jprim.passes.raising.pairing import Pairing
from jprim.passes.raising.pattern import CHOICE, Example, Hole
from jprim.passes.raising.screening import Screen


def matches(example: Example, result: Value, screen: Screen) -> Iterator[Match]:
    """Each way in which `result` is computed as the example's is, the fullest first."""
    if not screen.may_be(example.result, result):
        return
    pairing = Pairing(example, screen)
    for _ in pairing.pair(example.result, result):
        try:
            yield _Survey(pairing).match(result)
        except Mismatch:
            continue


class _Survey:
    """Checks that paired equations index and round alike, and finds where the operands are."""

    def __init__(self, pairing: Pairing) -> None:
        self.pairing, self.example = pairing, pairing.example
        self.ports: dict[Value, Value] = {}
        self.layouts: dict[Value, Layout] = {}
        self.inner: dict[str, list[Placed]] = collections.defaultdict(list)
        self.passed: set[Value] = set()
        # For the example's reductions and counts: the factors in the program's.
        self.marks: dict[Node, Axis] = {}
        self.input_layouts: dict[Node, list[Layout]] = {}
        self.all_layouts: list[Layout] = []

    def match(self, result: Value) -> Match:
        self.dtype, constants = result.dtype, {}
        for hole, uses in self.pairing.uses.items():
            name, kind = self.pairing.holes[hole]
            if numbers := self.pairing.numbers[hole]:
                constants[name] = min(numbers, key=lambda number: number.slack).value
            elif uses:
                self.ports[hole] = _port(kind, uses, result.dtype)

        layout = layouts.new_layout(result.shape)
        self._visit(self.example.result, result, layout, self.dtype)
        require(self.passed and self.passed.isdisjoint(self.ports.values()))
        for factors in map(merged, self.all_layouts):
            require(len(set(factors)) == len(factors))
        operands = {
            self.pairing.holes[hole][0]: Placed(port, layouts.settled(self.layouts[hole]))
            for hole, port in self.ports.items()
        }
        inner = {
            name: list({x: Placed(x, layouts.settled(at)) for x, at in placed}.values())
            for name, placed in self.inner.items()
        }
        terms = {
            self.pairing.holes[hole][0]: sign
            for paired in self.pairing.terms.values()
            for hole, sign in paired.signs.items()
        }
        placed, letters = Placed(result, layouts.settled(layout)), self._letters(merged(layout))
        return Match(placed, operands, constants, terms, inner, letters, self.input_layouts)

    def _visit(self, wanted: Value, found: Value, layout: Layout, least: Any) -> None:
        """`least` is the narrowest type that `found` may have been rounded to."""
        wanted, names = wanted.base, []
        while (
            wanted.node
            and wanted.kind == CHOICE.name
            and (wanted, found) not in self.pairing.multisets
        ):
            names.append(wanted.node.params["name"])
            wanted = self.pairing.choices[wanted.node].base
        if wanted.constant is not None or (wanted.node is None and wanted not in self.ports):
            return

        terms, top = self.pairing.terms.get(wanted), Placed(found, layout)
        multiset = terms.multiset if terms else self.pairing.multisets.get((wanted, found))
        # A multiset that is just one of its items may be a hole's view.
        if multiset is None or () not in multiset:
            stop = self.ports.get(wanted, found.base) if multiset is None else found.base
            top = self._behind_views(found, layout, stop, least)
        found, layout = top
        for name in filter(None, (*names, None if multiset is not None else wanted.kind)):
            self.inner[name].append(top)
        if multiset is not None:
            self._visit_multiset(multiset, (), found, layout, least)
            return
        if wanted.node is None:
            for old, new in zip(self.layouts.setdefault(wanted, layout), layout, strict=True):
                layouts.unify(old, new)
            return

        assert found.node
        inputs, marked = self._enter(found, layout, least)
        if marked is not None:
            layouts.unify(self.marks.setdefault(wanted.node, marked), marked)
        if found.dtype not in FLOATS and found.kind != "is_finite":
            # Any rounding before a comparison may change its outcome.
            least = jnp.result_type(float)
        for value, place in zip(
            wanted.node.inputs, self.pairing.orders[wanted, found], strict=False
        ):
            self._visit(value, found.node.inputs[place], inputs[place], least)

    def _visit_multiset(
        self, multiset: dict[Path, Value], path: Path, found: Value, layout: Layout, least: Any
    ) -> None:
        if path in multiset:
            self._visit(multiset[path], found, layout, least)
        elif found.constant is None:
            found, layout = self._behind_views(found, layout, found.base, least)
            assert found.node
            inputs, _ = self._enter(found, layout, least)
            for place, value in enumerate(found.node.inputs):
                self._visit_multiset(multiset, (*path, place), value, inputs[place], least)

    def _behind_views(self, found: Value, layout: Layout, stop: Value, least: Any) -> Placed:
        while found is not stop:
            assert found.source
            self._pass(found, least)
            found, layout = found.source, layouts.of_source(found, layout)
        self.all_layouts.append(layout)
        return Placed(found, layout)

    def _enter(self, found: Value, layout: Layout, least: Any) -> tuple[list[Layout], Axis | None]:
        assert found.node
        self._pass(found, least)
        inputs, marked = layouts.of_inputs(found.node, layout)
        self.all_layouts += inputs
        self.input_layouts[found.node] = inputs
        return inputs, marked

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
    return _before_repeating(port) if hole.may_be_repeated and len(uses) == 1 else port


def _before_repeating(port: Value) -> Value:
    """What a view is a repeated copy of, unless something else reads it, as a backward pass."""
    chain = port.views()
    first = next(
        (place for place, view in enumerate(chain) if view.kind not in ("squeeze", "transpose")), 0
    )
    if [view.kind for view in chain[first : first + 2]] != ["reshape", "broadcast_in_dim"]:
        return port
    passed, source = chain[: first + 2], chain[first + 1].source
    return source if source and all(len(view.live_users) == 1 for view in passed) else port
