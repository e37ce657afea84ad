"""Declaring a pattern: an example in plain JAX, and a function that calls the op instead."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
from jax import Array
from jax.extend.core import Primitive

from jprim import _compat
from jprim.core import settings
from jprim.graph import Graph, Value

CHOICE = Primitive("choice")
CHOICE.def_abstract_eval(lambda first, *others, name: first)

PLUS_TERMS = Primitive("plus_terms")
PLUS_TERMS.def_abstract_eval(lambda first, term: first)

NEAR_MISS = "near miss: "

# Each axis of an example has a size of its own, so that a size tells which axis is meant.
_SIZES = (3, 5, 7, 11, 13, 17, 19)


def either(*spellings: Any) -> Array:
    """Matches any one of `spellings`, which are tried in order."""
    return CHOICE.bind(*spellings, name=None)


def named(name: str, value: Array) -> Array:
    """Matches `value`, and lets the replacement refer to it."""
    return CHOICE.bind(value, name=name)


def plus_terms(first: Array, term: Array) -> Array:
    """Matches `first` with one or more terms added or subtracted, in any order.

    `term` is a hole that has no other use. `Match.terms` lists the operands that fill it.
    """
    return PLUS_TERMS.bind(first, term)


def near_miss(reason: str, value: Array) -> Array:
    """Matches a spelling that the op does not compute, so that `explain` can say why."""
    return named(NEAR_MISS + reason, value)


class Hole(NamedTuple):
    """An argument of an example, which matches whatever the program has in its place.

    Attributes:
        axes: A letter for each axis. One stands for any number of the program's axes.
        dtype: `float` stands for any float, and `int` for any integer.
        takes: An "array" is taken as the pattern reads it, and a "parameter" from before any
            broadcast. A "constant" is a number that is known while tracing, and a "scalar" may be
            either that or traced.
        may_be_repeated: Whether the op can take the array from before a `jnp.repeat`.
    """

    axes: str = ""
    dtype: Any = float
    takes: Literal["array", "parameter", "constant", "scalar"] = "array"
    may_be_repeated: bool = False


def parameter(axes: str, dtype: Any = float) -> Hole:
    return Hole(axes, dtype, "parameter")


def key(axes: str) -> Hole:
    return Hole(axes, jax.dtypes.prng_key, "parameter")


CONSTANT = Hole(takes="constant")
SCALAR = Hole(takes="scalar")


class Example(NamedTuple):
    """A traced example."""

    result: Value
    holes: dict[Value, tuple[str, Hole]]
    # The letter of the axis that has each size.
    letters: dict[int, str]


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """Plain JAX that an op can stand in for.

    Attributes:
        example: Takes the holes by name.
        replace: Takes a `Match`, and computes its result with the op, or raises `Mismatch`.
        needs: Primitives of which every spelling has one. Other programs skip the pattern.
    """

    example: Callable[..., Array]
    holes: dict[str, Hole]
    replace: Callable[..., Any]
    needs: frozenset[str]

    def traced(self) -> Example:
        return _traced(self, settings.jax_flag("jax_enable_x64"), _compat.uniform_float32_bits())


def replaces(
    example: Callable[..., Array], needs: str, /, **holes: str | Hole
) -> Callable[[Callable[..., Any]], Pattern]:
    """Makes a pattern of `example` and the decorated function. A string is an array's axes."""
    by_name = {name: Hole(hole) if isinstance(hole, str) else hole for name, hole in holes.items()}
    return lambda replace: Pattern(example, by_name, replace, frozenset(needs.split()))


@functools.cache
def _traced(pattern: Pattern, *flags_that_change_the_trace: Any) -> Example:
    letters = dict.fromkeys("".join(hole.axes for hole in pattern.holes.values()))
    sizes = dict(zip(letters, _SIZES, strict=False))
    dtypes = {jax.dtypes.prng_key: jax.random.key_dtype("threefry2x32")}
    specs = [
        jax.ShapeDtypeStruct(
            [sizes[letter] for letter in hole.axes],
            dtypes.get(hole.dtype) or jax.dtypes.canonicalize_dtype(hole.dtype),
        )
        for hole in pattern.holes.values()
    ]

    def example(*arrays: Array) -> Array:
        return pattern.example(**dict(zip(pattern.holes, arrays, strict=True)))

    with settings.default_semantics():
        graph = Graph(jax.make_jaxpr(example)(*specs))
    holes = dict(zip(graph.inputs, pattern.holes.items(), strict=True))
    return Example(graph.outputs[0], holes, {size: letter for letter, size in sizes.items()})
