"""Finds the arrays that a function can reach through its closure and its globals."""

import collections
import contextlib
import functools
import os
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jprim.core import dtypes

_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib", "stdlib"))
# How far the search goes. A larger NumPy array is taken for data.
_MOST_OBJECTS, _MOST_BYTES = 200_000, 2**28


def arrays_in(fn: Any) -> dict[str, Any]:
    """The arrays that `fn` can reach, each by an expression that says where it is."""
    arrays: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    pending = collections.deque([("fn", fn)])
    while pending and len(seen) < _MOST_OBJECTS:
        path, x = pending.popleft()
        if isinstance(x, (jax.Array, jax.core.Tracer, np.ndarray)):
            arrays.update({_distinct(path, arrays): x} if _may_be_weights(x) else {})
        elif not isinstance(x, (str, int, float)) and id(x) not in seen:
            seen[id(x)] = x
            pending.extend(_parts(path, x))
    return arrays


def _may_be_weights(x: Any) -> bool:
    if isinstance(x, np.ndarray):
        return (dtypes.is_inexact(x.dtype) or x.dtype.kind in "biu") and x.nbytes <= _MOST_BYTES
    return not (isinstance(x, jax.core.Tracer) or x.is_deleted())


def _distinct(path: str, taken: dict[str, Any]) -> str:
    """Two functions may have a variable of one name."""
    while path in taken:
        path += "'"
    return path


def _parts(path: str, x: Any) -> Iterable[tuple[str, Any]]:
    keras = sys.modules.get("keras")
    if keras and isinstance(x, keras.Variable):
        return [(f"{path}.value", x._value)]
    if keras and isinstance(x, keras.Layer):
        return [(f"{path}.variables[{i}]", v) for i, v in enumerate(x.variables)]
    if isinstance(x, types.FunctionType):
        return _variables_of(x)
    if isinstance(x, types.MethodType):
        return [(f"{path}.__self__", x.__self__), (path, x.__func__)]
    if isinstance(x, functools.partial):
        return [(path, x.func), (f"{path}.args", x.args), (f"{path}.keywords", x.keywords)]
    if isinstance(x, (dict, list, tuple)):
        items = x.items() if isinstance(x, dict) else enumerate(x)
        return [(f"{path}[{key!r}]", item) for key, item in list(items)]
    # The metaclass of Cython's functions has a descriptor there.
    is_ours = str(type(x).__module__).startswith("jprim.")
    if is_ours or (isinstance(x, (type, types.ModuleType)) and not _is_users(x)):
        return []
    attributes = dict(getattr(x, "__dict__", {}))
    for kind in type(x).__mro__:
        for name, slot in vars(kind).items():
            if isinstance(slot, types.MemberDescriptorType) and "__slots__" in vars(kind):
                # A slot may be empty.
                with contextlib.suppress(AttributeError):
                    attributes[name] = slot.__get__(x)
    attributes.pop("__builtins__", None)
    parts = [(f"{path}.{name}", item) for name, item in attributes.items()]
    return [*parts, *((kind.__name__, kind) for kind in type(x).__mro__)]


def _variables_of(fn: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function closes over, its defaults, and if it is a user's, its globals."""
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        # A variable may have no value yet.
        with contextlib.suppress(ValueError):
            yield name, cell.cell_contents
    yield from ((f"{fn.__name__}'s default {i}", x) for i, x in enumerate(fn.__defaults__ or ()))
    yield from (fn.__kwdefaults__ or {}).items()
    codes = [] if fn.__code__.co_filename.startswith(_LIBRARIES) else [fn.__code__]
    for code in codes:
        codes += [x for x in code.co_consts if isinstance(x, types.CodeType)]
        yield from (
            (name, fn.__globals__[name]) for name in code.co_names if name in fn.__globals__
        )


def _is_users(x: Any) -> bool:
    """Whether a class or a module is the user's own, and not a library's."""
    module = x if isinstance(x, types.ModuleType) else sys.modules.get(x.__module__)
    name, file = getattr(module, "__name__", ""), getattr(module, "__file__", None)
    is_library = not file or file.startswith(_LIBRARIES) or name.partition(".")[0] == "jprim"
    return name == "__main__" or not is_library
