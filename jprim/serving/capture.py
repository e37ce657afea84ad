"""Keeps the arrays that a function closes over as they were when it was frozen.

Each shape traces the function anew, and so reads whatever its model holds by then. Each array in
such a trace either gets an input of the store that has the old values, or is refused.
"""

import collections
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from jprim import _compat
from jprim.core import dtypes
from jprim.core.jaxprs import Jaxpr
from jprim.core.rewrite import all_equations
from jprim.graph import FLOATS, Value, equations
from jprim.serving.reachable import arrays_in
from jprim.serving.weights import Weights


class _Digest(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any
    hash: bytes

    @classmethod
    def of(cls, array: Any) -> "_Digest":
        x = np.ascontiguousarray(array, jax.dtypes.canonicalize_dtype(array.dtype))
        return cls(array.shape, x.dtype, hashlib.sha256(x.view(np.uint8).data).digest())


class Capture:
    """The arrays that a function could reach when it was frozen, each known by its path.

    A JAX array goes into the store at once. A NumPy array reaches a trace only as a copy, so it is
    known by its contents, and goes into the store when a trace first reads it.
    """

    def __init__(self, fn: Any, weights: Weights) -> None:
        self._fn, self._weights, add = fn, weights, weights.add
        self._inputs: dict[str, Value] = {}
        self._originals: dict[str, Callable[[], Any]] = {}
        self._digests: dict[str, _Digest] = {}
        for path, x in arrays_in(fn).items():
            if isinstance(x, jax.Array):
                self._inputs[path], self._originals[path] = add(x, _as_weight(path)), weakref.ref(x)
            else:
                self._digests[path] = _Digest.of(x)
        self.reachable = set(self._inputs.values())
        self._by_contents: dict[_Digest, Value] = {}
        # For each set of static arguments, the JAX arrays that were read but have no path.
        self._pathless: dict[Hashable, set[_Digest]] = collections.defaultdict(set)
        # For the latest trace: the input for the `id` of each array, and the paths of new arrays.
        self._by_id: dict[int, Value] = {}
        self._replaced: dict[int, str] = {}

    @property
    def read(self) -> set[Value]:
        """The inputs for the arrays that the latest trace closes over."""
        return set(self._by_id.values())

    def value_of(self, given: Value) -> Value | None:
        """The input for an array that the latest trace, or a pass over it, closes over."""
        if id(given.given) in self._by_id:
            return self._by_id[id(given.given)]
        is_array = isinstance(given.aval, jax.core.ShapedArray) and not dtypes.is_key(given.dtype)
        return self._of_contents(_Digest.of(given.given), given.given) if is_array else None

    def restored(self, jaxpr: Jaxpr, static_arguments: Hashable) -> Jaxpr:
        """Finds the input for each array of a new trace, or raises ValueError."""
        inner = (x for equation in jaxpr.eqns for x in equations.closed_over(equation))
        read = {id(x): x for x in (*_compat.constants(jaxpr), *inner) if _has_numbers(x)}
        live = arrays_in(self._fn)
        self._find_by_path(read, live)
        others = [x for key, x in read.items() if key not in self._by_id]
        changed = {
            path: x for path, x in live.items() if id(x) not in read and self._differs(path, x)
        }
        self._find_by_contents(others, changed, self._pathless[static_arguments])
        _check_numbers(jaxpr, changed)

        # A single number is folded into the program, so the old one has to take its place at once.
        numbers = [x for x in _compat.constants(jaxpr) if id(x) in self._replaced and not x.ndim]
        if not numbers:
            return jaxpr
        old = self._weights.store.computed([self._by_id[id(x)] for x in numbers])
        swapped = dict(zip(map(id, numbers), old, strict=True))
        constants = [swapped.get(id(x), x) for x in _compat.constants(jaxpr)]
        return ClosedJaxpr(_compat.opened(jaxpr), constants)

    def check_none_is_left(self, arrays: list[Any]) -> None:
        """Refuses a new array among those that a program holds itself, in place of an input."""
        for x in arrays:
            if id(x) in self._replaced:
                _refuse(self._replaced[id(x)])

    def _find_by_path(self, read: dict[int, Any], live: dict[str, Any]) -> None:
        originals = ((self._originals[path](), value) for path, value in self._inputs.items())
        self._by_id = {id(x): value for x, value in originals if id(x) in read}
        self._replaced = {}
        types = {(x.shape, x.dtype) for x in self._inputs.values()}
        for path, x in live.items():
            if id(x) not in read or not isinstance(x, jax.Array):
                continue
            if path not in self._inputs:
                # Beside an array of its type, this may be a later version that was appended.
                if id(x) not in self._by_id and (x.shape, x.dtype) in types:
                    _refuse(path)
            elif self._differs(path, x):
                value = self._inputs[path]
                is_alike = (x.shape, x.dtype) == (value.shape, value.dtype)
                if self._by_id.setdefault(id(x), value) is not value or not is_alike:
                    _refuse(path)
                self._replaced[id(x)] = path

    def _differs(self, path: str, x: Any) -> bool:
        if path in self._originals:
            return x is not self._originals[path]()
        return path in self._digests and _Digest.of(x) != self._digests[path]

    def _find_by_contents(
        self, arrays: list[Any], changed: dict[str, Any], pathless: set[_Digest]
    ) -> None:
        """`changed` has the arrays that are not what they were, and are not read themselves."""
        digests = {id(x): _Digest.of(x) for x in arrays if not dtypes.is_key(x.dtype)}
        rewritten = {
            _Digest.of(x): self._digests[p] for p, x in changed.items() if p in self._digests
        }
        gone = {(x.shape, x.dtype) for x in pathless.difference(digests.values())}
        for x in (x for x in arrays if id(x) in digests):
            digest = digests[id(x)]
            if rewritten.get(digest) in self._by_contents:
                digest = rewritten[digest]
            elif digest not in self._by_contents and digest not in self._digests.values():
                for path in (path for path, source in changed.items() if _may_come_from(x, source)):
                    _refuse(path)
                if isinstance(x, jax.Array) and (digest.shape, digest.dtype) in gone:
                    _refuse(f"an array of shape {x.shape}")
            self._by_id[id(x)] = self._of_contents(digest, x)
            pathless.update([digest] if isinstance(x, jax.Array) else [])

    def _of_contents(self, digest: _Digest, array: Any) -> Value:
        if digest not in self._by_contents:
            path = next((path for path, x in self._digests.items() if x == digest), "")
            self._by_contents[digest] = self._weights.add(array, _as_weight(path))
        return self._by_contents[digest]


def _check_numbers(jaxpr: Jaxpr, changed: dict[str, Any]) -> None:
    """Refuses a single float that has changed, if the trace holds its new value as a literal."""
    numbers = {p: x for p, x in changed.items() if not x.ndim and x.dtype in FLOATS}
    atoms = (x for equation in all_equations(jaxpr) for x in equation.invars) if numbers else ()
    for atom in atoms:
        for path, x in numbers.items():
            if (
                isinstance(atom, Literal)
                and np.isrealobj(atom.val)
                and np.all(np.float32(atom.val) == np.float32(x))
            ):
                _refuse(path)


def _may_come_from(x: Any, source: Any) -> bool:
    """Whether NumPy may have made `x` of all of `source`, or of some of its rows."""
    return bool(x.size == source.size or (x.ndim > 1 and x.shape[1:] == source.shape[1:]))


def _has_numbers(x: Any) -> bool:
    return isinstance(x, (jax.Array, np.ndarray))


def _as_weight(path: str) -> str | None:
    """An array inside a model or a container is a weight. One in a variable of its own is not."""
    return path if {".", "["} & set(path) else None


def _refuse(what: str) -> NoReturn:
    raise ValueError(
        f"freeze: fn reads {what}, which changed after freeze was called, and the old values could "
        "not be captured: pass the weights as a fixed argument, as in freeze(model.apply, params)."
    )
