"""Describes what is no array in a pytree, so that it can be compared without its classes' code."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jprim.serving.saved.values import Json, Unsavable, encoded


def described(leaf: Any) -> Json:
    """Of a function or another object, only a name."""
    try:
        return encoded(np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf)
    except Unsavable:
        return {"object": _name_of(leaf)}


def fields_of(name: str, structure: Any) -> dict[str, tuple[str, ...]]:
    """The static fields of a tree's own classes as one more leaf, if there are any."""
    texts = tuple(_texts_of_nodes(structure))
    return {f"the static part of {name}": texts} if texts else {}


def _texts_of_nodes(structure: Any) -> Iterator[str]:
    kind, fields = structure.node_data() or (dict, None)
    # The keys of a mapping are in its leaves' names.
    if fields is not None and not issubclass(kind, (Mapping, tuple)):
        yield from _texts(fields)
    for child in structure.children():
        yield from _texts_of_nodes(child)


def _texts(x: Any) -> Iterator[str]:
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        x = [getattr(x, field.name, None) for field in dataclasses.fields(x)]
    if isinstance(x, (set, frozenset)):
        yield from sorted(text for item in x for text in _texts(item))
    elif isinstance(x, (tuple, list, Mapping)):
        for item in x.items() if isinstance(x, Mapping) else x:
            yield from _texts(item)
    else:
        is_plain = isinstance(x, (int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype))
        yield str(x) if is_plain or x is None else _name_of(x)


def _name_of(x: Any) -> str:
    return str(getattr(x, "__name__", type(x).__name__))
