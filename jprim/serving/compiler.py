"""Turns a function and its fixed arguments into a program for each type of the later ones."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.arguments import unwrapped
from jprim.core.call import pick, spread
from jprim.core.settings import Settings
from jprim.graph import Graph, Value
from jprim.lowering.target import Placement
from jprim.passes import pipeline, state, tracing
from jprim.passes.fusion.packing import Storage
from jprim.passes.mutation import LostChange
from jprim.passes.raising import inlining
from jprim.passes.selection import Selection
from jprim.passes.specialization import Specialization
from jprim.serving import arguments
from jprim.serving.capture import Capture
from jprim.serving.narrowing import Narrowing
from jprim.serving.store import Store

_CHANGES_STATE = (
    "freeze: fn changes its state, which a frozen function cannot keep: put the model in "
    "evaluation mode, or pass what changes as a later argument and return its new value."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Constants:
    """What `prepare` gave. Programs that read the same arrays share one, and so its number."""

    arrays: list[Any]
    number: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Program:
    """`run` takes the constants at `places`, and then the arrays among the arguments.

    JAX's caches may outlive a frozen function, so this holds only the number of its constants.
    """

    constants: int
    places: list[int]
    run: Graph
    rebuild_result: Callable[[Sequence[Any]], Any]


class Compiler:
    def __init__(self, fn: Callable[..., Any], fixed: Mapping[str, Any], narrow: Any) -> None:
        """`fixed` has the first arguments by name, and `narrow` is the weights' type or None."""
        self._fn, self._lock = fn, threading.RLock()
        self._store = Store(lambda given: self._capture.value_of(given), spills=narrow is not None)
        self._names: dict[Value, str] = {}
        self._narrowing = Narrowing(narrow, self._store, self._names)
        self._numbers: dict[tuple[Value, ...], int] = {}
        self.constants: list[Constants] = []

        paths = (jax.tree.leaves_with_path(x) for x in fixed.values())
        names = [
            name + jax.tree_util.keystr(key)
            for name, x in zip(fixed, paths, strict=True)
            for key, _ in x
        ]
        leaves, self._structure = jax.tree.flatten(tuple(fixed.values()))
        leaves = list(map(_concrete, leaves))
        self._is_array = list(map(tracing.is_traced, leaves))
        # A model may hold the arrays that are passed with it, and a tied weight is there twice.
        self._added: dict[int, Value] | None = {}
        pairs = pick(zip(leaves, names, strict=True), self._is_array)
        self._inputs = [self._add(x, name) for x, name in pairs]
        self._others = [
            None if f else _copied(x) for x, f in zip(leaves, self._is_array, strict=True)
        ]
        self._capture = Capture(fn, self._store, self._add)
        self._added = None
        self._placement = Placement.of_arrays(self._store.weights)

    def _add(self, array: Any, name: str | None) -> Value:
        added = {} if self._added is None else self._added
        if id(array) not in added:
            added[id(array)] = self._store.add(array)
        if name:
            self._names.setdefault(added[id(array)], name)
        return added[id(array)]

    def program(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Program:
        """The program for arguments that are being traced, as `arguments.for_jit` left them."""
        with self._lock:
            traced = self._trace(args, kwargs)
            if any(isinstance(x, jax.core.Tracer) for x in _compat.constants(traced.jaxpr)):
                raise TypeError("freeze: fn closes over a traced value: pass that as an argument.")
            jaxpr = self._capture.restored(traced.jaxpr)
            known = [*self._inputs, *[None] * (len(jaxpr.in_avals) - len(self._inputs))]
            has_kernels = self._placement.is_one_cpu and Settings.current().is_automatic
            storage = Storage(has_kernels, narrow=self._narrowing)
            specialization = Specialization(self._store.table, storage)
            passes = pipeline.passes(Selection.of(None, ()))
            passes["specialize"] = functools.partial(specialization.run, known=known)
            graph = pipeline.run(Graph(jaxpr, inlines=inlining.within_budget(jaxpr)), passes)

            scope = specialization.scope(graph, known)
            stored = {x: fixed for x in scope.stored() if (fixed := scope.get(x))}
            constants, places = self._prepared(list(stored.values()))
            inputs = [*stored, *graph.inputs[len(self._inputs) :]]
            run = graph.part(inputs, graph.outputs, with_effects=True)
            return Program(constants, places, run, traced.rebuild_result)

    def _prepared(self, values: list[Value]) -> tuple[int, list[int]]:
        """The number of the constants that hold `values`, and the place of each among them."""
        places = {x: place for place, x in enumerate(sorted(set(values), key=id))}
        if (key := tuple(places)) not in self._numbers:
            self.constants.append(Constants(self._store.keep(key), len(self.constants)))
            self._numbers[key] = self.constants[-1].number
        return self._numbers[key], [places[x] for x in values]

    def _trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tracing.Program:
        """Traces `fn` with its Python flags and numbers in the first form that it can take.

        A NumPy bool negates as an array does, and can be tested as a Python one can. A Python
        number can be a size or an axis, but lacks an array's methods.
        """
        splits = (x for x in (*args, *kwargs.values()) if isinstance(x, arguments.Split))
        plain = [*self._others, *(x[1] for split in splits for x in split.others if x)]
        forms = [_with_numpy_bool, *[_as_it_is] * any(type(x) is bool for x in plain)]
        forms += [_as_array] * any(type(x) in (int, float) for x in plain)
        errors = []
        for form in forms:
            try:
                return self._trace_with(form, args, kwargs)
            except LostChange as error:
                raise ValueError(_CHANGES_STATE) from error
            except Exception as error:
                errors.append(error)
        raise errors[forms.index(_as_it_is) if _as_it_is in forms else 0]

    def _trace_with(self, form: Callable[[Any], Any], args: Any, kwargs: Any) -> tracing.Program:
        def whole(arrays: list[Any], args: Any, kwargs: Any) -> Any:
            leaves = spread(arrays, self._is_array, list(map(form, self._others)))
            fixed = jax.tree.unflatten(self._structure, leaves)
            args = [arguments.restored(x, form) for x in args]
            kwargs = {name: arguments.restored(x, form) for name, x in kwargs.items()}
            objects = jax.tree.leaves((args, kwargs), is_leaf=state.is_nnx_object)
            have_changed = tracing.watch(*fixed, *filter(state.is_nnx_object, objects))
            result = state.call_with_state(jaxprs.evaluate, self._fn, (*fixed, *args), kwargs)
            if have_changed():
                raise LostChange("it changes its fixed arguments")
            return result

        return tracing.trace(whole, ([x.aval for x in self._inputs], args, kwargs), {}, _is_traced)


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.ShapedArray) or tracing.is_array(leaf)


def _concrete(leaf: Any) -> Any:
    if isinstance(leaf := unwrapped(leaf), (jax.core.Tracer, jax.ShapeDtypeStruct)):
        raise TypeError(
            "a fixed argument is traced, but must have its values: call freeze outside jit, grad "
            "and vmap, or use jprim.recompose inside them."
        )
    return leaf


def _copied(leaf: Any) -> Any:
    """A single integer stays a constant of the trace, as in `recompose`."""
    return np.array(leaf)[()] if isinstance(leaf, (jax.Array, np.ndarray)) else leaf


def _as_it_is(leaf: Any) -> Any:
    return leaf


def _with_numpy_bool(leaf: Any) -> Any:
    return np.bool_(leaf) if type(leaf) is bool else leaf


def _as_array(leaf: Any) -> Any:
    # XLA would fold a constant, and it dies on a remainder by a constant 0.
    is_number = type(leaf) in (int, float)
    return jax.lax.optimization_barrier(leaf) if is_number else _with_numpy_bool(leaf)
