"""Values that do not change, from one step of a loop or one call of a frozen function to the next.

Each is a recipe. It is computed when it is first used, and then where its store was made: before
the loop, or at once and for all calls.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core as jex


@dataclasses.dataclass(eq=False, repr=False)
class Fixed:
    """`fn(*operands)`, or without a function one of the arrays that all others come from.

    Attributes:
        size: The bytes that must be kept for it.
        is_cheap: Whether it is computed again at each use, to keep less, as a broadcast is.
        inverse: Gives the one operand back, from this value.
        value: What is kept.
        restore: Gives the value back, from what was made of it.
    """

    store: "Store"
    fn: Callable[..., Any] | None
    operands: Sequence["Fixed | None"] = ()
    size: int = 0
    is_cheap: bool = False
    inverse: Callable[[Any], Any] | None = None
    value: Any = None
    restore: Callable[[], Any] | None = None
    is_used: bool = False

    def kept(self) -> Any:
        with jex.set_current_trace(self.store.trace):
            known = _computed(
                self, {}, lambda x: x.fn is None or x.value is not None, Fixed._stored
            )
        self.value, self.is_used = known, True
        return self.value

    def _stored(self) -> Any:
        return self.restore() if self.value is None and self.restore else self.value

    def restorable_by(self, restore: Callable[[], Any]) -> None:
        self.restore = self.restore or restore
        if inverse := self.inverse:
            assert self.operands[0]
            self.operands[0].restorable_by(lambda: inverse(restore()))


class Store:
    """Makes each recipe once, so that equal ones share their value."""

    def __init__(self) -> None:
        with jex.take_current_trace() as trace:
            self.trace = trace
        self._recipes: dict[Hashable, Fixed] = {}
        self._rows: dict[Fixed, list[Fixed]] = {}

    def array(self, value: Any) -> Fixed:
        return Fixed(self, None, size=value.size * value.dtype.itemsize, value=value)

    def recipe(self, name: Hashable, fn: Callable[..., Any], *operands: Any, **rest: Any) -> Fixed:
        """`name` must tell `fn` from any other function."""
        return self._recipes.setdefault((name, *operands), Fixed(self, fn, operands, **rest))

    def rows(self, stack: Fixed, count: int) -> list[Fixed]:
        if stack not in self._rows:
            self._rows[stack] = [
                Fixed(self, functools.partial(_row, i), [stack], stack.size // count)
                for i in range(count)
            ]
        return self._rows[stack]

    def release(self, arrays: Sequence[Fixed]) -> None:
        """Lets go of those that no program reads, and that can be had again if one comes to."""
        for stack, rows in reversed(self._rows.items()):
            if all(row.restore for row in rows):
                stack.restorable_by(functools.partial(_stacked, rows))
        for x in arrays:
            if x.restore and not x.is_used:
                x.value = None


def _row(i: int, stack: Any) -> Any:
    return jax.lax.dynamic_index_in_dim(stack, i, keepdims=False)


def _stacked(rows: Sequence[Fixed]) -> Any:
    return jnp.stack([row.restore() for row in rows if row.restore])


def at_hand(x: Any, known: dict[Fixed, Any] | None = None) -> Any:
    """An array for the current trace. `known` has the cheap ones that are in it already."""
    if not isinstance(x, Fixed):
        return x
    return _computed(x, {} if known is None else known, lambda x: not x.is_cheap, Fixed.kept)


def _computed(
    wanted: Fixed,
    known: dict[Fixed, Any],
    is_source: Callable[[Fixed], bool],
    read: Callable[[Fixed], Any],
) -> Any:
    """Follows the recipes from their sources. A chain of them may be too long to recurse along."""
    pending = [wanted]
    while pending:
        if (x := pending[-1]) in known:
            pending.pop()
        elif is_source(x):
            known[x] = read(x)
        elif missing := [y for y in x.operands if y and y not in known]:
            pending += missing
        else:
            assert x.fn
            known[x] = x.fn(*(y and known[y] for y in x.operands))
    return known[wanted]


def applied(name: Hashable, fn: Callable[..., Any], *operands: Any) -> Any:
    """`fn(*operands)`, which is fixed if they all are."""
    present = [x for x in operands if x is not None]
    if all(isinstance(x, Fixed) for x in present):
        return present[0].store.recipe(name, fn, *operands)
    return fn(*map(at_hand, operands))
