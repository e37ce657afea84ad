"""Options, types and containers as JSON. Reading builds only the types that are listed here."""

import collections
import enum
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import lax

from jprim.ops.dropout import Rate
from jprim.ops.fused import Format, Matrix
from jprim.serving.saved.sizes import Sizes, value_of

Json: TypeAlias = Any

_ENUMS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (lax.Precision, lax.DotAlgorithmPreset, lax.GatherScatterMode, lax.RoundingMethod)
}
_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        lax.ConvDimensionNumbers,
        lax.GatherDimensionNumbers,
        lax.ScatterDimensionNumbers,
        Format,
        Matrix,
    )
}
_DTYPE = re.compile(r"bool|(u?int|b?float|complex)\d+(_e\w+)?")


class Unsavable(ValueError):
    """Something that the format cannot hold."""


def dtype_named(name: str) -> np.dtype[Any]:
    if not _DTYPE.fullmatch(name):
        raise ValueError(f"{name!r} is no type of array.")
    return np.dtype(name)


def encoded(value: Any) -> Json:
    kind = type(value).__name__
    if isinstance(value, enum.Enum):
        if _ENUMS.get(kind) is type(value):
            return {"enum": kind, "name": value.name}
    elif isinstance(value, (np.generic, np.ndarray)) and not value.ndim:
        return encoded(value.item())
    elif value is None or isinstance(value, (bool, int, str)):
        return value
    elif isinstance(value, float):
        return {"float": repr(float(value))}
    elif jax.export.is_symbolic_dim(value):
        return {"size": str(value)}
    elif isinstance(value, (np.dtype, type)):
        if _DTYPE.fullmatch(name := np.dtype(value).name):
            return {"dtype": name}
    elif _RECORDS.get(kind) is type(value):
        return {"record": kind, "fields": {k: encoded(x) for k, x in value._asdict().items()}}
    elif type(value) in (tuple, list):
        return list(map(encoded, value))
    raise Unsavable(f"it is {value!r:.80}, a {kind}")


def decoded(value: Json, sizes: Sizes) -> Any:
    match value:
        case None | bool() | int() | str():
            return value
        case list():
            return tuple(decoded(item, sizes) for item in value)
        case {"float": str(text)}:
            return float(text)
        case {"size": str(text)}:
            return value_of(text, sizes)
        case {"dtype": str(name)}:
            return dtype_named(name)
        case {"enum": str(kind), "name": str(name)} if kind in _ENUMS:
            return _ENUMS[kind][name]
        case {"record": str(kind), "fields": dict(fields)} if kind in _RECORDS:
            return _RECORDS[kind](**{k: decoded(x, sizes) for k, x in fields.items()})
    raise ValueError(f"{value!r:.80} is no value that this version of jprim knows.")


class Slot:
    """Stands in a tree for the array with this number."""

    def __init__(self, number: int) -> None:
        self.number = number


def encoded_tree(tree: Any, name: str, has_named_tuples: bool = False) -> Json:
    """`tree` has a `Slot` for each array. `name` says where it is, for errors."""

    def inner(item: Any, key: Any) -> Json:
        return encoded_tree(item, f"{name}[{key!r}]", has_named_tuples)

    if type(tree) is Rate:
        return {"rate": [inner(item, place) for place, item in enumerate(tree)]}
    if isinstance(tree, Slot):
        return {"array": tree.number}
    if type(tree) is dict:
        return {"dict": [[encoded(key), inner(item, key)] for key, item in tree.items()]}
    is_named = has_named_tuples and _is_named_tuple(tree)
    if is_named or type(tree) in (tuple, list):
        items = [inner(item, place) for place, item in enumerate(tree)]
        if is_named:
            return {"named": type(tree).__name__, "fields": list(tree._fields), "items": items}
        return {type(tree).__name__: items}
    try:
        return {"value": encoded(tree)}
    except Unsavable:
        raise Unsavable(
            f"{name} is a {type(tree).__name__}, which could not be loaded without its code: "
            "use a dict, a list, a tuple or a named tuple of arrays."
        ) from None


def _is_named_tuple(x: Any) -> bool:
    return isinstance(x, tuple) and hasattr(x, "_fields")


def _named_tuples_in(tree: Any) -> Iterator[Any]:
    for x in filter(_is_named_tuple, jax.tree.leaves(tree, is_leaf=_is_named_tuple)):
        yield x
        yield from _named_tuples_in(list(x))


# With a new class for each trace, a result that is fed back would be traced again at each call.
_named_tuple: Any = functools.lru_cache(1024)(collections.namedtuple)


def tree_builder(tree: Json, sizes: Sizes, given: Any = ()) -> Callable[[Sequence[Any]], Any]:
    """A function that puts arrays into a stored tree. It uses the named tuples of `given`."""
    classes = {(type(x).__name__, x._fields): type(x) for x in _named_tuples_in(given)}

    def decode(tree: Json) -> Any:
        match tree:
            case {"array": int(number)}:
                return Slot(number)
            case {"dict": list(pairs)}:
                return {decoded(key, sizes): decode(item) for key, item in pairs}
            case {"named": str(kind), "fields": list(fields), "items": list(items)}:
                key = kind, tuple(fields)
                return (classes.get(key) or _named_tuple(*key))(*map(decode, items))
            case {"rate": list(items)}:
                return Rate(*map(decode, items))
            case {"tuple": list(items)}:
                return tuple(map(decode, items))
            case {"list": list(items)}:
                return list(map(decode, items))
        return decoded(tree["value"], sizes)

    structure: Any
    leaves, structure = jax.tree.flatten(decode(tree))
    return lambda arrays: structure.unflatten(
        [arrays[x.number] if type(x) is Slot else x for x in leaves]
    )
