"""An equation that holds two versions of some code, until the target is known."""

import abc
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

from jax.extend.core import Primitive

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.jaxprs import Aval, Equation, Jaxpr

T = TypeVar("T")


class Rewrite(abc.ABC):
    """What a pass puts in the place of some equations. It runs as written unless it wins.

    Like a `Call`, it is the parameter `call` of its equation, and compares by identity.

    Attributes:
        written: The equations that it replaced.
    """

    # Whether it only changes how its equations are compiled, so that they say what runs.
    is_transparent = False

    def __init__(self, primitive: Primitive, written: Jaxpr) -> None:
        self.primitive, self.written = primitive, written
        self._memo: dict[Hashable, Any] = {}

    @functools.cached_property
    @abc.abstractmethod
    def rewritten(self) -> Jaxpr:
        """The same function, as the pass wrote it."""

    @property
    def shown(self) -> Jaxpr:
        """The version that exports and `decompose` get."""
        return self.written

    @property
    def jaxpr(self) -> Jaxpr:
        """Its definition, as for a `Call`."""
        return self.written

    @property
    def in_avals(self) -> tuple[Aval, ...]:
        return tuple(self.written.in_avals)

    @property
    def out_avals(self) -> tuple[Aval, ...]:
        return tuple(self.written.out_avals)

    @abc.abstractmethod
    def refusal(self, placement: Any) -> str | None:
        """Why it runs as written there, or None if it runs rewritten."""

    @abc.abstractmethod
    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any: ...

    @abc.abstractmethod
    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> list[Any]: ...

    @abc.abstractmethod
    def batch(self, axis_data: Any, operands: Sequence[Any], axes: Sequence[Any]) -> Any: ...

    def hides_residuals(self) -> bool:
        """Whether it keeps values for its gradient that a checkpoint policy could choose among."""
        return True

    def __repr__(self) -> str:
        return type(self).__name__.lower()

    def bind(self, *operands: Any) -> list[Any]:
        # With this parameter, whatever walks a jaxpr finds the ops inside.
        return list(self.primitive.bind(*operands, call=self, jaxpr=self.shown))

    def expand(self, *operands: Any) -> list[Any]:
        return jaxprs.evaluate(self.written, *operands)

    def version_for(self, placement: Any) -> Jaxpr:
        if placement.export:
            return self.shown
        return self.written if self.refusal(placement) else self.rewritten

    def memoized(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo.setdefault(key, make())
        return self._memo[key]


def rewrite_of(equation: Equation) -> Rewrite | None:
    call = equation.params.get("call")
    return call if isinstance(call, Rewrite) else None


def all_equations(jaxpr: Jaxpr) -> Iterator[Equation]:
    """Those of a jaxpr and of its distinct bodies, at any depth. An op is not entered."""
    pending, seen = [jaxpr], {id(jaxpr)}
    while pending:
        for equation in _compat.opened(pending.pop()).eqns:
            yield equation
            rewrite = rewrite_of(equation)
            for body in [rewrite.shown] if rewrite else jaxprs.inner_jaxprs(equation):
                if id(body) not in seen:
                    seen.add(id(body))
                    pending.append(body)
