"""A quick test that rules out most pairs of an example's value and a program's.

It ignores what holes are filled with, and how often a factor occurs. So its answers do not depend
on the state of the search, and each is worked out only once.
"""

from typing import Any

from jprim.core import dtypes
from jprim.graph import FLOATS, Node, Value
from jprim.passes.raising import layout as layouts
from jprim.passes.raising import misses
from jprim.passes.raising.algebra import (
    MOST_OPENED,
    PRODUCTS,
    SUMS,
    Algebra,
    algebra_of,
    terms_within,
)
from jprim.passes.raising.pattern import CHOICE, NEAR_MISS, PLUS_TERMS

COMMUTATIVE = frozenset({"and", "dot_general", "eq", "max", "or"})

# Parameters that the axes account for, or that a replacement passes on.
_FREE_PARAMS = frozenset(
    {"axes", "dimension", "dimension_numbers", "new_dtype", "out_sharding", "precision"}
    | {"preferred_element_type", "shape", "sharding", "weak_type"}
)


class Screen:
    """Serves one program, and any number of examples."""

    def __init__(self) -> None:
        # Only `explain` has a use for them, and every parameter's Adam update looks like one.
        self._skips_near_misses = misses.current_log.value is None
        self._answers: dict[tuple[Algebra | None, Value, Value], bool] = {}
        self._items: dict[tuple[Algebra, Value], list[Value]] = {}
        self._counts: dict[tuple[Algebra, Value, int], int] = {}

    def may_be(self, wanted: Value, found: Value, within: Algebra | None = None) -> bool:
        """False only if `found` cannot be `wanted`, or have it in a multiset of this kind."""
        key = within, wanted.base, found.base
        if (answer := self._answers.get(key)) is None:
            answer = self._answers[key] = self._decide(*key)
        return answer

    def most_items(self, algebra: Algebra, top: Value, depth: int = MOST_OPENED) -> int:
        """How many items a multiset can be opened into."""
        top = top.base
        if (key := (algebra, top, depth)) not in self._counts:
            node = top.node if depth and top.constant is None else None
            opened = node and algebra.open(node, 1)
            parts = [node.inputs[place] for place, _ in opened[0]] if node and opened else []
            self._counts[key] = sum(self.most_items(algebra, x, depth - 1) for x in parts) or 1
        return self._counts[key]

    def _decide(self, within: Algebra | None, wanted: Value, found: Value) -> bool:
        node = wanted.node
        if node is None or wanted.constant is not None:
            return True
        if node.kind == CHOICE.name:
            if self._skips_near_misses and (node.params["name"] or "").startswith(NEAR_MISS):
                return False
            return any(self.may_be(x, found, within) for x in node.inputs)
        algebra = algebra_of(wanted)
        if algebra and within in (None, algebra):
            opened = algebra.open(node, 1)
            assert opened
            parts = (node.inputs[place] for place, _ in opened[0])
            return self._has_the_makings(algebra, node, found) and all(
                self.may_be(part, found, algebra) for part in parts
            )
        if within:
            # A term's sign may lie inside a product.
            inner = PRODUCTS if within is SUMS else None
            return any(self.may_be(wanted, x, inner) for x in self._items_of(within, found))
        if node.kind == PLUS_TERMS.name:
            terms = (x.value for x in terms_within(found))
            return any(self.may_be(node.inputs[0], term, PRODUCTS) for term in terms)
        if not computes_alike(wanted, found):
            return False
        assert found.node
        inputs = found.node.inputs
        orders = (inputs, inputs[::-1]) if node.kind in {*COMMUTATIVE, "mean"} else (inputs,)
        return any(all(map(self.may_be, node.inputs, order)) for order in orders)

    def _has_the_makings(self, algebra: Algebra, wanted: Node, found: Value) -> bool:
        """A hole takes anything, but its root needs a root, and a sum of two needs a sum."""
        if wanted.kind in ("rsqrt", "sqrt"):
            return any(x.kind in ("pow", "rsqrt", "sqrt") for x in self._items_of(algebra, found))
        # A number in an example has no axes, and may be left out.
        is_true_sum = algebra is SUMS and sum(bool(x.base.shape) for x in wanted.inputs) == 2
        return not is_true_sum or self.most_items(SUMS, found) >= 2

    def _items_of(self, algebra: Algebra, top: Value) -> list[Value]:
        """All that could be an item of the multiset."""
        if (algebra, top) not in self._items:
            items, level = {top: None}, [top]
            for _ in range(MOST_OPENED):
                opened = (x.node for x in level if x.constant is None)
                nodes = (node for node in opened if node and algebra.open(node, 1))
                level = [*{x.base: None for node in nodes for x in node.inputs}]
                items.update(dict.fromkeys(level))
            self._items[algebra, top] = list(items)
        return self._items[algebra, top]


def same_kind_of_type(wanted: Any, found: Any) -> bool:
    if wanted in FLOATS:
        return found in FLOATS
    return bool(wanted == found or (dtypes.is_key(wanted) and dtypes.is_key(found)))


def computes_alike(wanted: Value, found: Value) -> bool:
    assert wanted.node
    if found.node is None or found.node.kind != wanted.node.kind or found.constant is not None:
        return False
    if len(found.node.inputs) != len(wanted.node.inputs):
        return False
    return same_kind_of_type(wanted.dtype, found.dtype) and (
        found.kind in (*layouts.OPAQUE, "pick")
        or all(
            name in _FREE_PARAMS or found.node.params.get(name) == value
            for name, value in wanted.node.params.items()
        )
    )
