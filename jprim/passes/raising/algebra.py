"""One form for each piece of algebra: a product or a sum is a flat multiset, and a number.

So the order of factors and terms does not matter to the matcher, nor how a root, a power or a
reciprocal is written. The program itself is never rewritten into this form.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import jax.numpy as jnp
import numpy as np

from jprim.graph import FLOATS, Node, Value

# For each input of a node, its place and its weight: a factor's exponent, or a term's sign.
Weights = Sequence[tuple[int, float]]

# The way down from the top of a multiset: which input to take at each equation.
Path: TypeAlias = tuple[int, ...]

# How many of the program's equations one multiset may span.
MOST_OPENED = 8

_EXPONENTS = {
    "mul": (1, 1),
    "div": (1, -1),
    "neg": (1,),
    "square": (2,),
    "sqrt": (0.5,),
    "rsqrt": (-0.5,),
}
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


class Number(NamedTuple):
    """A constant, and the share of it by which rounding may have moved it."""

    value: Any
    slack: float

    @classmethod
    def of(cls, constant: Any) -> Self:
        if constant.dtype not in FLOATS:
            return cls(constant, 0.0)
        # A wide constant may have been computed, with a second rounding.
        return cls(
            constant, float(jnp.finfo(constant.dtype).eps) * (1 if constant.itemsize > 2 else 0.5)
        )

    def agrees_with(self, other: "Number") -> bool:
        a, b = float(self.value), float(other.value)
        return a == b or abs(a - b) <= (self.slack + other.slack) * min(abs(a), abs(b)) < math.inf


class Item(NamedTuple):
    """A factor with its exponent, or a term with its sign."""

    value: Value
    weight: float
    path: Path = ()


class Products:
    neutral = Number(np.float64(1), 0.0)
    negative = Number(np.float64(-1), 0.0)

    def open(self, node: Node, weight: float) -> tuple[Weights, Number] | None:
        """The factors of a node that is raised to `weight`, and the number that it adds."""
        exponents: Any = _EXPONENTS.get(node.kind)
        if node.kind == "integer_pow":
            exponents = (node.params["y"],)
        elif node.kind == "pow" and node.inputs[1].constant is not None:
            exponents = (float(node.inputs[1].constant),)
        if exponents is None or 0 in exponents:
            return None
        # The root of a product is not the product of the roots, where factors are negative.
        is_reciprocal = node.kind == "div" and node.inputs[0].constant == 1
        if weight % 1 and not (is_reciprocal or exponents == (-1,)):
            return None
        sign = self.negative if node.kind == "neg" and weight % 2 else self.neutral
        return [(place, weight * exponent) for place, exponent in enumerate(exponents)], sign

    def combine(self, total: Number, number: Number, weight: float) -> Number:
        if number.value == 1:
            return total
        if total.value == 1 and weight == 1:
            return number
        with np.errstate(all="ignore"):
            value = np.float64(total.value) * np.float64(number.value) ** weight
        return Number(value, total.slack + number.slack * abs(weight))

    def left_over(self, found: Number, wanted: Number, weight: float) -> Number:
        """The number that, with this weight, makes up the difference."""
        return self.combine(self.neutral, self.combine(found, wanted, -1), 1 / weight)


class Sums:
    neutral = Number(np.float64(0), 0.0)

    def open(self, node: Node, weight: float) -> tuple[Weights, Number] | None:
        signs = _SIGNS.get(node.kind)
        return (
            None
            if signs is None
            else ([(place, weight * sign) for place, sign in enumerate(signs)], self.neutral)
        )

    def combine(self, total: Number, number: Number, weight: float) -> Number:
        if number.value == 0:
            return total
        signed = Number(number.value if weight > 0 else -number.value, number.slack)
        if total.value == 0:
            return signed
        return Number(
            np.float64(total.value) + np.float64(signed.value), total.slack + number.slack
        )

    def left_over(self, found: Number, wanted: Number, weight: float) -> Number:
        return self.combine(self.neutral, self.combine(found, wanted, -1), weight)


Algebra = Products | Sums
PRODUCTS, SUMS = Products(), Sums()
_BAGS: dict[str, Algebra] = dict.fromkeys(_SIGNS, SUMS)
_BAGS |= dict.fromkeys((*_EXPONENTS, "integer_pow", "pow"), PRODUCTS)


def algebra_of(value: Value) -> Algebra | None:
    """The kind of multiset that `value` is the top of, if any."""
    node = value.node
    kind = _BAGS.get(node.kind) if node else None
    if not (node and kind) or value.dtype not in FLOATS:
        return None
    return kind if "pow" not in node.kind or kind.open(node, 1) else None


def terms_within(total: Value) -> Iterator[Item]:
    """The terms of a sum, and those of its partial sums of the same type, however deep they lie."""
    pending, seen = [Item(total, 1)], {total.base}
    while pending:
        for term in opened_terms(pending.pop()):
            if term.value.base not in seen:
                seen.add(term.value.base)
                yield term
                pending += [term] * (term.value.base.dtype == total.base.dtype)


def opened_terms(total: Item) -> list[Item]:
    """The inputs of the last equation of a sum. Anything else has none."""
    node = total.value.base.node
    opened = SUMS.open(node, total.weight) if node and total.value.constant is None else None
    if not (node and opened):
        return []
    return [Item(node.inputs[place], sign, (*total.path, place)) for place, sign in opened[0]]
