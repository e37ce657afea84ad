"""Takes a frozen function's flags, strings and static arguments through `jax.jit`."""

import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jprim.core.call import pick, spread

_PLAIN = (bool, str, bytes, enum.Enum, np.dtype, type)
_NUMBERS = (
    jax.Array,
    jax.Ref,
    jax.ShapeDtypeStruct,
    jax.core.Tracer,
    np.ndarray,
    np.number,
    np.bool_,
    int,
    float,
    complex,
)
# The commonest types of traced leaves, which can be told at once.
TRACED: set[type] = {np.ndarray, int, float}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """A pytree, with all but its arrays in the static part, where they pick a program."""

    arrays: list[Any]
    structure: Any = dataclasses.field(metadata={"static": True})
    # Each with its type, since 1 is not True. An array has None.
    others: tuple[Any, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: Any, is_array: Callable[[Any], bool]) -> Any:
        """The tree itself, if it holds nothing but arrays."""
        leaves, structure = jax.tree.flatten(tree)
        if all(flags := list(map(is_array, leaves))):
            return tree
        others = (None if flag else (type(x), x) for x, flag in zip(leaves, flags, strict=True))
        return cls(pick(leaves, flags), structure, tuple(others))

    def tree(self, convert: Callable[[Any], Any] = lambda x: x) -> Any:
        """`convert` is applied to each leaf that is no array."""
        others = [x and convert(x[1]) for x in self.others]
        return self.structure.unflatten(spread(self.arrays, [not x for x in self.others], others))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    kind: type
    value: Any


def restored(argument: Any, convert: Callable[[Any], Any] = lambda x: x) -> Any:
    if isinstance(argument, Static):
        return argument.value
    return argument.tree(convert) if isinstance(argument, Split) else argument


class Places(NamedTuple):
    """Some parameters, by position and by name."""

    numbers: tuple[int, ...]
    names: tuple[str, ...]

    @classmethod
    def of(cls, kind: str, numbers: Any, names: Any, parameters: Sequence[str]) -> "Places":
        """Either implies the other, for those that are among the named `parameters`."""
        given = tuple(numbers) if isinstance(numbers, Iterable) else (numbers,)
        if not all(type(place) is int and place >= 0 for place in given):
            raise ValueError(f"{kind}_argnums is {numbers!r}, but must hold positions from 0.")
        named = tuple(names) if isinstance(names, Iterable) and type(names) is not str else (names,)
        if not all(isinstance(name, str) for name in named):
            raise ValueError(f"{kind}_argnames is {names!r}, but must hold names.")
        both = [(i, name) for i, name in enumerate(parameters) if i in given or name in named]
        return cls(
            tuple(dict.fromkeys([*given, *(i for i, _ in both)])),
            tuple(dict.fromkeys([*named, *(name for _, name in both)])),
        )


def positional_names(fn: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except ValueError:
        return []
    return [x.name for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)]


def are_arrays(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether all leaves are concrete, and are traced as they are."""
    return TRACED.issuperset(map(type, jax.tree.leaves((args, kwargs))))


def for_jit(name: str, argument: Any, is_static: bool) -> Any:
    """An argument as a pytree of arrays, or else a TypeError that names it."""
    if is_static:
        try:
            hash(argument)
        except TypeError as error:
            raise TypeError(f"freeze: {name} is static, but is not hashable: {error}.") from None
        return Static(type(argument), argument)
    for path, leaf in jax.tree.leaves_with_path(argument):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer):
            TRACED.add(type(leaf))
        elif not isinstance(leaf, (*_NUMBERS, *_PLAIN, np.generic)):
            raise TypeError(
                f"freeze: {name}{jax.tree_util.keystr(path)} is a {type(leaf).__name__}, which is "
                "neither an array nor a plain constant: convert it to arrays, or name it in "
                "static_argnums or static_argnames."
            )
    return Split.of(argument, lambda leaf: not isinstance(leaf, _PLAIN))
