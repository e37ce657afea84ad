"""Traces a function on the arrays among its arguments, and leaves all else as it is."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jprim.core.call import pick, spread
from jprim.core.jaxprs import Jaxpr

_ARRAY_TYPES = (jax.Array, jax.core.Tracer, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Program(NamedTuple):
    """A function's jaxpr on given arguments. Only arrays are traced; all else stays as it is."""

    jaxpr: Jaxpr
    inputs: list[Any]
    rebuild_result: Callable[[Sequence[Any]], Any]
    # The function ran on a copy of its arguments, so the caller has not seen such a change.
    changes_arguments: bool


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_input: Callable[[Any], bool] | None = None,
) -> Program:
    inputs, rebuild_arguments = split_arrays((args, kwargs), is_input or is_traced)
    found: dict[str, Any] = {}

    def flat_fn(*tracers: Any) -> list[Any]:
        args, kwargs = rebuild_arguments(tracers)
        have_changed = watch(*args, *kwargs.values())
        outputs, found["rebuild_result"] = split_arrays(fn(*args, **kwargs))
        found["changes_arguments"] = have_changed()
        return outputs

    return Program(jax.make_jaxpr(flat_fn)(*inputs), inputs, **found)


def is_array(x: Any) -> bool:
    return isinstance(x, _ARRAY_TYPES)


def is_traced(x: Any) -> bool:
    """Whether `x` is an array, but no single concrete integer, which may be an axis or a size."""
    if isinstance(x, (jax.core.Tracer, jax.ShapeDtypeStruct)):
        return True
    is_integer = is_array(x) and x.ndim == 0 and getattr(x.dtype, "kind", "f") in "biu"
    return is_array(x) and not (is_integer or isinstance(x, np.generic))


def watch(*trees: Any, is_leaf: Callable[[Any], bool] | None = None) -> Callable[[], bool]:
    """A function that says whether any of `trees` has since been changed in place."""

    def has_changed(tree: Any, first: list[Any], second: list[Any]) -> bool:
        try:
            now = jax.tree.leaves(tree, is_leaf)
        except Exception:
            # It has been used up, as Equinox's State is by an update, and holds nothing to lose.
            return False
        # A leaf that flattening computes is new each time.
        stored = [a is b for a, b in zip(first, second, strict=True)]
        return len(now) != len(first) or not are_same(pick(now, stored), pick(first, stored))

    before = [(x, jax.tree.leaves(x, is_leaf), jax.tree.leaves(x, is_leaf)) for x in trees]
    return lambda: any(itertools.starmap(has_changed, before))


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def split_arrays(
    tree: Any, is_chosen: Callable[[Any], bool] = is_array
) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays in a pytree, and a function that rebuilds it around others."""
    leaves, structure = jax.tree.flatten(tree)
    flags = list(map(is_chosen, leaves))
    others = [None if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]
    return pick(leaves, flags), lambda arrays: jax.tree.unflatten(
        structure, spread(arrays, flags, others)
    )
