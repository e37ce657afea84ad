"""Keeps the arrays that a function closes over as they were when it was frozen.

Each shape traces the function anew, and so reads whatever its model holds by then. Such an array
is known by where it is, and the one that was there at first takes its place.
"""

import collections
import functools
import hashlib
import os
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from jprim import _compat
from jprim.core import dtypes
from jprim.core.jaxprs import Jaxpr
from jprim.graph import Value, equations
from jprim.serving.store import Store

_CANNOT_CAPTURE = (
    "freeze: fn reads {}, which changed after freeze was called, and the old values could not be "
    "captured: pass the weights as a fixed argument, as in freeze(model.apply, params)."
)
_LIBRARIES = tuple(sysconfig.get_path(name) + os.sep for name in ("purelib", "platlib", "stdlib"))
# How far the search goes. A larger NumPy array is taken for data.
_MOST_OBJECTS, _MOST_BYTES = 200_000, 2**28


class Capture:
    """The arrays that can be reached from a function.

    Args:
        add: Takes a JAX array, and its name if it is a weight, and gives its input in the store.
    """

    def __init__(self, fn: Any, store: Store, add: Callable[[Any, str | None], Value]) -> None:
        self._fn, self._store, self._add = fn, store, add
        self._jax: dict[str, tuple[Value, Any]] = {}
        # NumPy's arrays reach a jaxpr as copies, so they are known by their contents.
        self._numpy: dict[str, Hashable] = {}
        for path, x in arrays_in(fn).items():
            if isinstance(x, jax.Array):
                self._jax[path] = add(x, _as_weight(path)), weakref.ref(x)
            else:
                self._numpy[path] = _digest(x)
        self._by_contents: dict[Hashable, Value] = {}
        self._strays: set[Any] = set()
        self._current: dict[int, Value] = {}

    def value_of(self, given: Value) -> Value | None:
        """What stands for an array that the latest jaxpr, or a pass over it, closes over."""
        array = given.given
        if id(array) in self._current or not isinstance(given.aval, jax.core.ShapedArray):
            return self._current.get(id(array))
        return None if dtypes.is_key(given.dtype) else self._of_contents(_digest(array), array)

    def restored(self, jaxpr: Jaxpr) -> Jaxpr:
        """Has `value_of` give the first arrays for those of a new trace, or raises ValueError."""
        live, self._current = arrays_in(self._fn), {}
        changed = {
            path: live[path]
            for path, (_, first) in self._jax.items()
            if path in live and live[path] is not first()
        }
        for path, (value, first) in self._jax.items():
            if (x := changed.get(path, first())) is None:
                continue
            is_alike = (x.shape, x.dtype) == (value.shape, value.dtype)
            if self._current.setdefault(id(x), value) is not value or not is_alike:
                self._refuse_if_read(x, path, jaxpr)
        # A jitted function keeps what it closes over inside.
        inner = [x for equation in jaxpr.eqns for x in equations.closed_over(equation)]
        for path in (path for path, x in changed.items() if any(x is y for y in inner)):
            raise ValueError(_CANNOT_CAPTURE.format(path))
        read = [*_compat.constants(jaxpr), *inner]
        # An array that the jaxpr does not hold may be freed, and its id given to another.
        self._current = {id(x): self._current[id(x)] for x in read if id(x) in self._current}
        self._check_others(read, live, changed)

        # A single number would be folded into the program, and so has to be replaced at once.
        numbers = {id(x) for x in changed.values() if x.ndim == 0} & self._current.keys()
        constants = [
            self._store.computed([self._current[id(x)]])[0] if id(x) in numbers else x
            for x in _compat.constants(jaxpr)
        ]
        return ClosedJaxpr(_compat.opened(jaxpr), constants) if numbers else jaxpr

    def _refuse_if_read(self, array: Any, path: str, jaxpr: Jaxpr) -> None:
        if any(array is x for x in _compat.constants(jaxpr)):
            raise ValueError(_CANNOT_CAPTURE.format(path))

    def _check_others(self, constants: list[Any], live: dict[str, Any], changed: Any) -> None:
        """Refuses a constant that is new, if it may have been made of something that changed."""
        others = [x for x in constants if id(x) not in self._current and _may_be_weights(x)]
        digests = list(map(_digest, others))
        now = {path: _digest(live[path]) for path in self._numpy if others and path in live}
        rewritten = {digest: path for path, digest in now.items() if digest != self._numpy[path]}
        unread = {path: x for path, x in changed.items() if not any(x is y for y in constants)}
        # These are of JAX arrays that earlier shapes read, but that the search had not found.
        lost = {digest[0] for digest in self._strays.difference(digests)}
        for x, digest in zip(others, digests, strict=True):
            if first := self._by_contents.get(self._numpy.get(rewritten.get(digest, ""))):
                self._current[id(x)] = first
            elif digest not in self._by_contents:
                sources = [*rewritten.values(), *(p for p, y in unread.items() if y.size == x.size)]
                if sources and (digest in rewritten or digest not in now.values()):
                    raise ValueError(_CANNOT_CAPTURE.format(sources[0]))
                if isinstance(x, jax.Array) and digest[0] in lost:
                    raise ValueError(_CANNOT_CAPTURE.format(f"an array of shape {x.shape}"))
        for x, digest in zip(others, digests, strict=True):
            self._current[id(x)] = self._current.get(id(x)) or self._of_contents(digest, x)
            self._strays |= {digest} if isinstance(x, jax.Array) else set()

    def _of_contents(self, digest: Hashable, array: Any) -> Value:
        if digest not in self._by_contents:
            path = next((path for path, x in self._numpy.items() if x == digest), "")
            self._by_contents[digest] = self._add(array, _as_weight(path))
        return self._by_contents[digest]


def _as_weight(path: str) -> str | None:
    """An array inside a model or a container is a weight. One in a variable of its own is not."""
    return path if {".", "["} & set(path) else None


def _may_be_weights(x: Any) -> bool:
    """Whether `x` is an array of floats or of quantised integers."""
    is_array = isinstance(x, (jax.Array, np.ndarray))
    return is_array and (dtypes.is_inexact(x.dtype) or x.dtype in (np.int8, np.uint8))


def _digest(array: Any) -> tuple[Hashable, bytes]:
    x = np.ascontiguousarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
    return (array.shape, x.dtype), hashlib.sha256(x.view(np.uint8).data).digest()


def arrays_in(fn: Any) -> dict[str, Any]:
    """The arrays that `fn` can reach, each by an expression that says where it is."""
    arrays: dict[str, Any] = {}
    seen: dict[int, Any] = {}
    pending = collections.deque([("fn", fn)])
    while pending and len(seen) < _MOST_OBJECTS:
        path, x = pending.popleft()
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            arrays.update({} if x.is_deleted() else {_distinct(path, arrays): x})
        elif _may_be_weights(x) and isinstance(x, np.ndarray) and x.nbytes <= _MOST_BYTES:
            arrays[_distinct(path, arrays)] = x
        elif (
            not isinstance(x, (str, int, float, np.ndarray, jax.core.Tracer)) and id(x) not in seen
        ):
            seen[id(x)] = x
            pending.extend(_parts(path, x))
    return arrays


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
    is_ours = type(x).__module__.startswith("jprim.")
    if is_ours or (isinstance(x, (type, types.ModuleType)) and not _is_users(x)):
        return []
    attributes = dict(getattr(x, "__dict__", {}))
    parts = [
        (f"{path}.{name}", item) for name, item in attributes.items() if name != "__builtins__"
    ]
    if not isinstance(x, (type, types.ModuleType)) and not jax.tree_util.all_leaves([x]):
        leaves = jax.tree.leaves_with_path(x) if not attributes or hasattr(x, "__slots__") else []
        parts += [(path + jax.tree_util.keystr(key), leaf) for key, leaf in leaves]
    return [*parts, *((kind.__name__, kind) for kind in type(x).__mro__)]


def _variables_of(fn: types.FunctionType) -> Iterator[tuple[str, Any]]:
    """What a function closes over, its defaults, and if it is a user's, its globals."""
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:
            continue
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
