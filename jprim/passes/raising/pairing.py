"""Pairing an example's equations with a program's, whatever their axes.

Views are skipped on both sides, so neither layout nor float type has to agree.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jprim.graph import FLOATS, Node, Value
from jprim.passes.raising.algebra import (
    MOST_OPENED,
    PRODUCTS,
    SUMS,
    Algebra,
    Item,
    Number,
    Path,
    algebra_of,
    opened_terms,
    terms_within,
)
from jprim.passes.raising.pattern import CHOICE, PLUS_TERMS, SCALAR, Example, Hole
from jprim.passes.raising.screening import COMMUTATIVE, Screen, same_kind_of_type


class _Terms(NamedTuple):
    """A sum that is paired with a `plus_terms`: its top, and the hole for each term."""

    total: Value
    multiset: dict[Path, Value]
    signs: dict[Value, float]


class Pairing:
    """A backtracking search. Each generator yields with its bindings made, and then undoes them.

    Attributes:
        choices: The spelling that is taken at each choice.
        orders: For two paired values, the order of the program's inputs that fits the example's.
        multisets: For two paired sums or products, the example's item for each of the program's.
        holes: The example's, and one more for each term that a `plus_terms` has met.
        terms: The program's sum that each `plus_terms` is.
        uses: The program's values that fill each hole.
        numbers: Likewise, for constants.
    """

    def __init__(self, example: Example, screen: Screen) -> None:
        self.example, self.screen = example, screen
        self.choices: dict[Node, Value] = {}
        self.orders: dict[tuple[Value, Value], Sequence[int]] = {}
        self.multisets: dict[tuple[Value, Value], dict[Path, Value]] = {}
        self._signs: dict[tuple[Value, Value], float] = {}
        self.holes = dict(example.holes)
        self.terms: dict[Value, _Terms] = {}
        self.uses: dict[Value, list[Value]] = {hole: [] for hole in example.holes}
        self.numbers: dict[Value, list[Number]] = {hole: [] for hole in example.holes}

    def pair(self, wanted: Value, found: Value, sign: float = 1) -> Iterator[None]:
        """The ways in which `found` is `sign * wanted`."""
        wanted = wanted.base
        if not self.screen.may_be(wanted, found, None if sign == 1 else PRODUCTS):
            return
        if sign != 1:
            # Anything is a product of one factor, which can take the sign.
            yield from self._pair_multisets(PRODUCTS, wanted, found, sign)
        elif wanted.node and wanted.kind == CHOICE.name:
            for spelling in self._spellings(wanted.node):
                yield from self.pair(spelling, found)
        elif wanted.kind == PLUS_TERMS.name:
            yield from self._pair_terms(wanted, found)
        elif (algebra := algebra_of(wanted)) and wanted.constant is None:
            yield from self._pair_multisets(algebra, wanted, found, sign)
        elif wanted.constant is not None:
            if found.constant is not None and Number.of(found.constant).agrees_with(
                Number.of(wanted.constant)
            ):
                yield
        elif wanted.node is None:
            yield from self._fill(wanted, found)
        elif (wanted, found.base) in self.orders:
            yield
        else:
            yield from self._pair_inputs(wanted, found.base)

    def _spellings(self, choice: Node) -> Iterator[Value]:
        if choice in self.choices:
            yield self.choices[choice]
            return
        for spelling in choice.inputs:
            self.choices[choice] = spelling
            yield spelling
        del self.choices[choice]

    def _hole(self, value: Value) -> Hole | None:
        return self.holes[value][1] if value in self.holes else None

    def _fill(self, wanted: Value, found: Value) -> Iterator[None]:
        hole, uses = self.holes[wanted][1], self.uses[wanted]
        if not (hole.dtype is int or same_kind_of_type(wanted.dtype, found.dtype)):
            return
        if found.constant is not None and hole.takes in ("constant", "scalar"):
            yield from self._fill_with_number(wanted, Number.of(found.constant))
        elif hole.takes == "constant" or self.numbers[wanted]:
            return
        elif (found.constant is None or found.shape) and (not uses or uses[0].base is found.base):
            uses.append(found)
            yield
            uses.pop()

    def _fill_with_number(self, wanted: Value, number: Number) -> Iterator[None]:
        numbers = self.numbers[wanted]
        if not self.uses[wanted] and all(map(number.agrees_with, numbers)):
            numbers.append(number)
            yield
            numbers.pop()

    def _pair_inputs(self, wanted: Value, found: Value) -> Iterator[None]:
        assert wanted.node and found.node
        order: Sequence[int] = range(len(wanted.node.inputs))
        if wanted.kind == "mean":
            # Its other input is known to be the right count.
            order = [int(found.node.inputs[0].constant is not None)]
        for places in (order, order[::-1]) if wanted.kind in COMMUTATIVE else (order,):
            self.orders[wanted, found] = places
            yield from self._pair_all(wanted.node.inputs, [found.node.inputs[i] for i in places])
        del self.orders[wanted, found]

    def _pair_all(self, wanted: Sequence[Value], found: Sequence[Value]) -> Iterator[None]:
        if not found:
            yield
            return
        for _ in self.pair(wanted[0], found[0]):
            yield from self._pair_all(wanted[1:], found[1:])

    def _pair_terms(self, wanted: Value, found: Value) -> Iterator[None]:
        """Looks for the first term anywhere in a sum. All that is added on the way fills holes."""
        assert wanted.node
        if wanted in self.terms:
            if self.terms[wanted].total is found.base:
                yield
            return
        first, term = (x.base for x in wanted.node.inputs)
        name, hole = self.holes[term]
        for item in terms_within(found):
            for _ in self.pair(first, item.value, item.weight):
                others = {Value(term.aval): other for other in _beside(found, item.path)}
                multiset = {item.path: first} | {other.path: x for x, other in others.items()}
                signs = {x: other.weight for x, other in others.items()}
                self.terms[wanted] = _Terms(found.base, multiset, signs)
                for number, (x, other) in enumerate(others.items()):
                    self.holes[x] = f"{name} {number}", hole
                    self.uses[x], self.numbers[x] = [other.value], []
                if others:
                    yield
                for x in others:
                    del self.holes[x], self.uses[x], self.numbers[x]
                del self.terms[wanted]

    def _pair_multisets(
        self, algebra: Algebra, wanted: Value, found: Value, sign: float
    ) -> Iterator[None]:
        if (wanted, found) in self.multisets:
            if self._signs[wanted, found] == sign:
                yield
            return
        self._signs[wanted, found] = sign
        start = algebra.neutral if sign == 1 else Number(-algebra.neutral.value, 0.0)
        for items, number in self._flattened(algebra, wanted, start, found):
            # One hole for a number takes whatever is left over.
            free = next(
                (
                    x
                    for x in items
                    if (hole := self._hole(x)) and hole.takes in ("constant", "scalar")
                ),
                None,
            )
            may_be_traced = free is not None and self._hole(free) == SCALAR
            for taker in (free, None) if may_be_traced else (free,):
                paired = self.multisets[wanted, found] = dict[Path, Value]()
                needed = {x: weight for x, weight in items.items() if x is not taker}
                multiset = _Multiset(self, algebra, needed, paired, opens_first=taker is not None)
                for total in multiset.share_out([Item(found, 1)], algebra.neutral, MOST_OPENED):
                    if taker is not None:
                        yield from self._fill_with_number(
                            taker, algebra.left_over(total, number, items[taker])
                        )
                    elif total.agrees_with(number):
                        yield
                del self.multisets[wanted, found]

    def _flattened(
        self, algebra: Algebra, wanted: Value, start: Number, found: Value
    ) -> Iterator[tuple[dict[Value, float], Number]]:
        """The example's multiset, once for each way to take its choices that `found` may fit."""

        def ways(
            pending: list[Item], items: dict[Value, float], number: Number
        ) -> Iterator[tuple[dict[Value, float], Number]]:
            if not pending:
                yield items, number
                return
            (value, weight, _), *rest = pending
            value = value.base
            node = value.node
            if value.constant is not None:
                number = algebra.combine(number, Number.of(value.constant), weight)
                yield from ways(rest, items, number)
            elif node and node.kind == CHOICE.name and node.params["name"] is None:
                for spelling in self._spellings(node):
                    if self.screen.may_be(spelling, found, algebra):
                        yield from ways([Item(spelling, weight), *rest], items, number)
            elif node and algebra_of(value) is algebra and (opened := algebra.open(node, weight)):
                parts = [Item(node.inputs[place], share) for place, share in opened[0]]
                yield from ways([*parts, *rest], items, algebra.combine(number, opened[1], 1))
            else:
                yield from ways(rest, items | {value: items.get(value, 0) + weight}, number)

        return ways([Item(wanted, 1)], {}, start)


def _beside(total: Value, path: Path) -> Iterator[Item]:
    """The other terms of a sum, on the way down to the one at `path`."""
    item = Item(total, 1)
    for place in path:
        terms = opened_terms(item)
        item = terms.pop(place)
        yield from terms


class _Multiset(NamedTuple):
    """Shares out the program's factors or terms among the example's, which `needed` counts down."""

    pairing: Pairing
    algebra: Algebra
    needed: dict[Value, float]
    paired: dict[Path, Value]
    # Whether to take in as many numbers as there are.
    opens_first: bool

    def share_out(self, pending: list[Item], total: Number, budget: int) -> Iterator[Number]:
        """Yields the number in the program's multiset, whenever all of its items are paired."""
        if not pending:
            if not any(self.needed.values()):
                yield total
            return
        if not self._may_work_out(pending):
            return
        item, *rest = pending
        if item.value.constant is not None:
            number = Number.of(item.value.constant)
            yield from self.share_out(
                rest, self.algebra.combine(total, number, item.weight), budget
            )
            if not item.value.shape:
                return
        ways = self._whole, self._opened
        for way in ways[::-1] if self.opens_first else ways:
            yield from way(item, rest, total, budget)

    def _may_work_out(self, pending: list[Item]) -> bool:
        """Whether the items that are left are enough, and hold each one that is needed."""
        screen, algebra = self.pairing.screen, self.algebra
        needed = [x for x, left in self.needed.items() if left]
        return len(needed) <= sum(screen.most_items(algebra, x.value) for x in pending) and all(
            any(screen.may_be(wanted, x.value, algebra) for x in pending) for wanted in needed
        )

    def _whole(self, item: Item, rest: list[Item], total: Number, budget: int) -> Iterator[Number]:
        for wanted, left in list(self.needed.items()):
            # A term's sign may lie inside its product.
            sign = -1 if self.algebra is SUMS and left * item.weight < 0 else 1
            share = sign * item.weight
            if not left or not 0 < share / left <= 1 or (share % 1 == 0) != (left % 1 == 0):
                continue
            self.needed[wanted], self.paired[item.path] = left - share, wanted
            for _ in self.pairing.pair(wanted, item.value, sign):
                yield from self.share_out(rest, total, budget)
            self.needed[wanted] = left
            del self.paired[item.path]

    def _opened(self, item: Item, rest: list[Item], total: Number, budget: int) -> Iterator[Number]:
        value = item.value.base
        is_open = budget and value.dtype in FLOATS and value.constant is None
        if is_open and value.node and (opened := self.algebra.open(value.node, item.weight)):
            parts = [
                Item(value.node.inputs[place], share, (*item.path, place))
                for place, share in opened[0]
            ]
            yield from self.share_out(
                [*parts, *rest], self.algebra.combine(total, opened[1], 1), budget - 1
            )
