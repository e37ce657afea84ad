"""Which ops a pass applies to."""

import dataclasses
import difflib
from collections.abc import Iterable
from typing import Any, Self, TypeAlias

from jprim.core.call import DERIVED_SUFFIXES, REGISTRY, Call, list_ops
from jprim.define import Op

Ops: TypeAlias = str | Op[..., Any] | Iterable[str | Op[..., Any]]


@dataclasses.dataclass(frozen=True)
class Selection:
    """A name covers its op's derivatives, and `keep` wins over `only`."""

    only: frozenset[str] | None
    keep: frozenset[str]

    @classmethod
    def of(cls, only: Ops | None, keep: Ops) -> Self:
        return cls(None if only is None else _names("only", only), _names("keep", keep))

    def __call__(self, call: Call) -> bool:
        is_chosen = self.only is None or not self.only.isdisjoint(call.op.lineage())
        return is_chosen and not self.keeps(call)

    def keeps(self, call: Call) -> bool:
        return not self.keep.isdisjoint(call.op.lineage())


def _names(argument: str, ops: Any) -> frozenset[str]:
    items = [ops] if isinstance(ops, str) or not isinstance(ops, Iterable) else ops
    return frozenset(_name(argument, item) for item in items)


def _name(argument: str, item: Any) -> str:
    name = item if isinstance(item, str) else getattr(item, "name", None)
    if not isinstance(name, str):
        raise ValueError(f"{argument} holds {item!r}, but must hold jprim ops or their names.")
    if not _is_known(name):
        close = difflib.get_close_matches(name.removeprefix("jprim."), list_ops(), n=1)
        fix = f"did you mean {close[0]!r}?" if close else "see jprim.list_ops()."
        raise ValueError(f"{argument} holds {name!r}, which is not an op: {fix}")
    return name


def _is_known(name: str) -> bool:
    stem, _, suffix = name.rpartition("_")
    return name in REGISTRY or (suffix in DERIVED_SUFFIXES and _is_known(stem))
