"""The arguments that a saved function takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jprim import _compat
from jprim.passes import tracing
from jprim.serving import arguments
from jprim.serving.saved import sizes, statics
from jprim.serving.saved.values import Json, Unsavable, decoded, encoded


def _leaves(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Each leaf by its argument's name and its path. The arrays are in the order of a jaxpr's."""
    named = {names[i] if i < len(names) else f"argument {i}": x for i, x in enumerate(args)}
    if twice := named.keys() & kwargs.keys():
        raise TypeError(f"load: {min(twice)} is given both by position and by name.")
    leaves: dict[str, Any] = {}
    for name, argument in (*named.items(), *sorted(kwargs.items())):
        is_whole = isinstance(argument, arguments.Static) or argument is None
        tree = arguments.restored(argument)
        found = [((), tree)] if is_whole else jax.tree.leaves_with_path(tree)
        leaves |= {name + jax.tree_util.keystr(path): leaf for path, leaf in found}
        leaves |= {} if is_whole else statics.fields_of(name, jax.tree.structure(tree))
    return leaves


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, (jax.core.Tracer, jax.Array, jax.ShapeDtypeStruct))


def written(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Json:
    """`args` and `kwargs` are being traced."""
    arrays, constants, constraints = {}, {}, set[str]()
    for name, leaf in _leaves(names, args, kwargs).items():
        if _is_array(leaf):
            aval = jax.typeof(leaf)
            shape = [size if type(size) is int else str(size) for size in aval.shape]
            arrays[name] = {"dtype": str(aval.dtype), "shape": shape, "weak": aval.weak_type}
            constraints.update(*map(_compat.constraints_on, aval.shape))
            continue
        try:
            constants[name] = encoded(leaf)
        except Unsavable as error:
            raise Unsavable(
                f"the static argument {name} could not be loaded, since {error}: "
                "make it a fixed argument."
            ) from None
    shapes = [size for array in arrays.values() for size in array["shape"]]
    known = sizes.solved([(size, 1) for size in shapes]).keys()
    if unknown := {name for size in shapes for name in sizes.variables_in(size)} - known:
        raise Unsavable(f"the size {min(unknown)} cannot be told from the arguments' shapes.")
    binding = sorted(x for x in constraints if sizes.variables_in(x) <= known)
    return {"names": list(names), "arrays": arrays, "constants": constants, "constraints": binding}


def check(signature: Json) -> None:
    """Raises unless `bound` can read it."""
    arrays = signature["arrays"].values()
    shapes = [size for array in arrays for size in array["shape"]]
    found = dict.fromkeys(sizes.solved([(size, 1) for size in shapes]), 1)
    for text in (*shapes, *signature["constraints"]):
        sizes.value_of(text, found)
    for value in signature["constants"].values():
        decoded(value, {})
    lists = signature["names"], signature["constraints"], *(array["shape"] for array in arrays)
    texts = *signature["names"], *signature["constraints"], *(array["dtype"] for array in arrays)
    if {*map(type, lists)} - {list} or {*map(type, texts)} - {str}:
        raise ValueError("its signature is malformed")


def bound(
    signature: Json, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[list[int], sizes.Sizes]:
    """Where each stored input is among the given arrays, and the sizes. Raises unless they fit."""
    given = _leaves(signature["names"], args, kwargs)
    arrays, constants = signature["arrays"], signature["constants"]
    if missing := [name for name in (*arrays, *constants) if name not in given]:
        wanted = _described(arrays[missing[0]]) if missing[0] in arrays else None
        wanted = wanted or repr(decoded(constants[missing[0]], {}))
        raise TypeError(f"load: {missing[0]} is missing, and must be {wanted}.")
    if extra := [name for name in given if name not in arrays and name not in constants]:
        saved = ", ".join([*arrays, *constants]) or "no arguments"
        raise TypeError(f"load: {extra[0]} is given, but the function was saved with {saved}.")
    for name, value in constants.items():
        if _is_array(given[name]) or not _is_stored_as(given[name], value):
            came = _came(given[name])
            raise ValueError(f"load: {name} is {came}, but was saved as {decoded(value, {})!r}.")

    def refuse(name: str, detail: str = "") -> ValueError:
        came, wanted = _came(given[name]), _described(arrays[name])
        return ValueError(f"load: {name} is {came}, but must be {wanted}{detail}.")

    pairs: list[Any] = []
    for name, array in arrays.items():
        x = given[name]
        if not _is_array(x) or (str(x.dtype), x.ndim) != (array["dtype"], len(array["shape"])):
            raise refuse(name)
        pairs += zip(array["shape"], x.shape, strict=True)
    found = sizes.solved(pairs)
    constraints = [*(f"{name} >= 1" for name in found), *signature["constraints"]]
    for name, array in arrays.items():
        used = sorted(set[str]().union(*map(sizes.variables_in, array["shape"])))
        for text in constraints:
            if not sizes.variables_in(text).isdisjoint(used) and not sizes.value_of(text, found):
                raise refuse(name, f", with {text}")
        if tuple(sizes.value_of(size, found) for size in array["shape"]) != given[name].shape:
            raise refuse(name, "".join(f", with {x} = {found[x]}" for x in used))
    order = [name for name, leaf in given.items() if _is_array(leaf)]
    return [order.index(name) for name in arrays], found


def example(signature: Json) -> sizes.Sizes | None:
    """Some sizes that fit."""
    shapes = (size for array in signature["arrays"].values() for size in array["shape"])
    names = set[str]().union(*map(sizes.variables_in, shapes))
    return sizes.example(names, signature["constraints"])


def _is_stored_as(leaf: Any, stored: Json) -> bool:
    try:
        return repr(encoded(leaf)) == repr(stored)
    except Unsavable:
        return False


def _described(array: Json) -> str:
    return f"{array['dtype']}[{', '.join(map(str, array['shape']))}]"


def _came(leaf: Any) -> str:
    if tracing.is_array(leaf):
        return _described({"dtype": leaf.dtype, "shape": leaf.shape})
    return f"{leaf!r:.80}"
