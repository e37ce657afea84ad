"""A place where a pattern matched, as its replacement sees it."""

import dataclasses
import functools
from typing import Any, NamedTuple

from jax import Array

from jprim.core import dtypes
from jprim.graph import FLOATS, Node, Value, ancestors, holds
from jprim.passes.raising.layout import Axis, Factor, Layout, arranged, merged, require


class Placed(NamedTuple):
    value: Value
    layout: Layout

    @property
    def node(self) -> Node:
        assert self.value.node
        return self.value.node

    @property
    def factors(self) -> Axis:
        return merged(self.layout)


@dataclasses.dataclass
class Match:
    """Equations that compute what a pattern's example does.

    Attributes:
        operands: What fills the holes for arrays. A hole in an unused spelling is left out.
        constants: Likewise, for numbers.
        terms: The operands that a `plus_terms` matched, by name, each with its sign.
        inner: The matched values, by the name that the example gives them, and by primitive.
        letters: The example's axis that each factor is part of.
        input_layouts: How each matched equation takes its inputs.
        arrays: The operands' arrays, while the replacement is traced.
        offers: Meanwhile, the named inner values that the replacement computes too.
        wins_on: The platforms on which the op beats these equations, if a replacement knows better
            than the kernels do.
    """

    result: Placed
    operands: dict[str, Placed]
    constants: dict[str, Any]
    terms: dict[str, float]
    inner: dict[str, list[Placed]]
    letters: dict[Factor, str]
    input_layouts: dict[Node, list[Layout]]
    arrays: dict[str, Array] = dataclasses.field(default_factory=dict)
    offers: dict[str, tuple[Array, Layout]] = dataclasses.field(default_factory=dict)
    wins_on: tuple[str, ...] | None = None

    @functools.cached_property
    def ports(self) -> list[Value]:
        """The values that the equations read, each once."""
        return list(dict.fromkeys(operand.value for operand in self.operands.values()))

    @functools.cached_property
    def nodes(self) -> list[Node]:
        found = ancestors([self.result.node], self.ports, Node.inputs_that_matter)
        return sorted(found, key=lambda node: node.position)

    @functools.cached_property
    def computed(self) -> list[Value]:
        """What the equations work out from the operands, other than views of them."""
        dependent = set(self.ports)
        for node in self.nodes:
            if not dependent.isdisjoint(node.inputs):
                dependent.update(node.outputs)
        bases = {port.base for port in self.ports}
        outputs = (value for node in self.nodes for value in node.outputs)
        return [value for value in outputs if value in dependent and value.base not in bases]

    @property
    def layout(self) -> Layout:
        return self.result.layout

    def axes(self, letter: str) -> tuple[int, ...]:
        """The result's axes that make up one of the example's."""
        letters = [{self.letters[factor] for factor in axis} for axis in self.layout]
        require(all(len(found) == 1 for found in letters if letter in found))
        return tuple(axis for axis, found in enumerate(letters) if letter in found)

    def part(self, name: str, letter: str) -> Layout:
        """What an operand has of one of the example's axes."""
        axes = self.operands[name].layout
        parts = (tuple(f for f in axis if self.letters[f] == letter) for axis in axes)
        return [axis for axis in parts if axis]

    def array(self, name: str, layout: Layout | None = None) -> Any:
        """An operand in `layout`, in at least the result's precision. None if there is none."""
        if name not in self.operands:
            return None
        value, own_layout = self.operands[name]
        array, dtype = self.arrays[name], self.result.value.dtype
        if value.dtype in FLOATS and not holds(value.dtype, dtype):
            array = dtypes.cast(array, dtype if holds(dtype, value.dtype) else "float32")
        return array if layout is None else arranged(array, own_layout, layout)

    def as_input(self, name: str, node: Node, place: int = 0) -> Any:
        """An operand, laid out as `node` takes it."""
        return self.array(name, self.input_layouts[node][place])

    def whole(self, name: str, layout: Layout) -> Any:
        """Like `array`, for an operand that must vary along all of `layout`."""
        if name in self.operands:
            require(len(self.operands[name].factors) == len(merged(layout)))
        return self.array(name, layout)

    def compact(self, name: str, layout: Layout) -> Any:
        """Like `array`, but with size 1 along the axes that the operand does not vary along."""
        factors = set(self.operands[name].factors if name in self.operands else ())
        return self.array(name, [() if factors.isdisjoint(axis) else axis for axis in layout])

    def offer(self, name: str, array: Array, layout: Layout) -> None:
        """Provides a named inner value, which the rest of the program may then use."""
        self.offers[name] = array, layout

    @staticmethod
    def like(placed: Placed, array: Array, layout: Layout) -> Array:
        return dtypes.cast(arranged(array, layout, placed.layout), placed.value.dtype)
