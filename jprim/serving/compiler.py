"""Turns a function and its fixed arguments into a program for each type of the later ones."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jprim import _compat
from jprim.core import dtypes, jaxprs
from jprim.core.arguments import unwrapped
from jprim.core.call import pick, spread
from jprim.core.jaxprs import Jaxpr
from jprim.core.settings import Settings
from jprim.graph import Graph, Value, equations
from jprim.lowering.target import Placement
from jprim.passes import pipeline, state, tracing
from jprim.passes.fusion.packing import Storage
from jprim.passes.mutation import LostChange
from jprim.passes.raising import inlining
from jprim.passes.selection import Selection
from jprim.passes.specialization import Specialization
from jprim.serving import arguments, flags
from jprim.serving.capture import Capture
from jprim.serving.narrowing import Narrowing, Precision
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
    def __init__(
        self, fn: Callable[..., Any], fixed: Mapping[str, Any], precision: Precision
    ) -> None:
        """`fixed` has the first arguments by name."""
        self._fn, self._lock = fn, threading.RLock()
        self._store = Store(
            lambda given: self._capture.value_of(given), spills=precision.weights is not None
        )
        self._names: dict[Value, str] = {}
        self._narrowing = Narrowing(precision, self._store, self._names)
        self._numbers: dict[tuple[Value, ...], int] = {}
        self.constants: list[Constants] = []

        names = [
            name + jax.tree_util.keystr(path)
            for name, tree in fixed.items()
            for path, _ in jax.tree.leaves_with_path(tree)
        ]
        leaves, self._structure = jax.tree.flatten(tuple(fixed.values()))
        leaves = list(map(_concrete, leaves))
        # A single integer may be a size or an axis, but not if it is the state of a model.
        in_models = set(map(id, jax.tree.leaves(_nnx_objects_in(fixed))))
        self._is_array = [
            tracing.is_traced(x) or (tracing.is_array(x) and id(x) in in_models) for x in leaves
        ]
        # A model may hold the arrays that are passed with it, and a tied weight is there twice.
        self._added: dict[int, Value] | None = {}
        pairs = pick(zip(leaves, names, strict=True), self._is_array)
        self._inputs = [self._add(x, name) for x, name in pairs]
        others = pick(leaves, (not flag for flag in self._is_array))
        self._others = list(map(_copied, others))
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
            traced = flags.first_that_traces(functools.partial(self._trace, args, kwargs))
            if any(isinstance(x, jax.core.Tracer) for x in _compat.constants(traced.jaxpr)):
                raise TypeError("freeze: fn closes over a traced value: pass that as an argument.")
            jaxpr = self._capture.restored(traced.jaxpr, jax.tree.structure((args, kwargs)))
            known = [*self._inputs, *[None] * (len(jaxpr.in_avals) - len(self._inputs))]
            has_kernels = self._placement.is_one_cpu and Settings.current().is_automatic
            storage = Storage(has_kernels, narrow=self._narrowing)
            specialization = Specialization(self._store.table, storage)
            specialize = functools.partial(specialization.run, known=known)
            passes = pipeline.passes(Selection.of(None, ()), specialize)
            graph = pipeline.run(Graph(jaxpr, inlines=inlining.within_budget(jaxpr)), passes)

            scope = specialization.scope(graph, known)
            stored = {x: fixed for x in scope.stored() if (fixed := scope.get(x))}
            inputs = [*stored, *graph.inputs[len(self._inputs) :]]
            run = graph.part(inputs, graph.outputs, with_effects=True)
            left = (x for node in run.nodes for x in equations.closed_over(node.equation))
            self._capture.check_none_is_left(
                [*left, *(x.given for n in run.nodes for x in n.inputs)]
            )
            for node in run.nodes:
                # Only their scopes matter now, and their jaxprs may hold the caller's arrays.
                source = node.equation.source_info.replace(
                    traceback=node.origin.source_info.traceback
                )
                node.equation = node.equation.replace(source_info=source)
                node.callers = tuple(caller.replace(params={}) for caller in node.callers)
            return Program(*self._prepared(list(stored.values())), run, traced.rebuild_result)

    def _prepared(self, values: list[Value]) -> tuple[int, list[int]]:
        """The number of the constants that hold `values`, and the place of each among them."""
        places = {x: place for place, x in enumerate(sorted(set(values), key=id))}
        if (key := tuple(places)) not in self._numbers:
            self.constants.append(Constants(self._store.keep(key), len(self.constants)))
            self._numbers[key] = self.constants[-1].number
        return self._numbers[key], [places[x] for x in values]

    def _trace(self, args: Any, kwargs: Any, form: Callable[[Any], Any]) -> tracing.Program:
        """Traces `fn`, with each of its Python flags and numbers in a `form`."""
        updates: list[Any] = []

        def whole(arrays: list[Any], args: Any, kwargs: Any) -> Any:
            others = spread(map(form, self._others), [not flag for flag in self._is_array])
            fixed = jax.tree.unflatten(self._structure, spread(arrays, self._is_array, others))
            args = [arguments.restored(x, form) for x in args]
            kwargs = {name: arguments.restored(x, form) for name, x in kwargs.items()}
            watched = (*fixed, *_nnx_objects_in((args, kwargs)))
            before, have_changed = jax.tree.leaves(watched), tracing.watch(*watched)
            try:
                result = state.call_with_state(jaxprs.evaluate, self._fn, (*fixed, *args), kwargs)
            except LostChange as error:
                raise ValueError(_CHANGES_STATE) from error
            pairs = _updates(before, jax.tree.leaves(watched)) if have_changed() else []
            updates.extend([None] * len(pairs))
            return jax.tree.map(_as_result, result), pairs

        avals = [x.aval for x in self._inputs]
        traced = tracing.trace(whole, (avals, args, kwargs), {}, _is_traced)
        rebuild = traced.rebuild_result
        return traced._replace(
            jaxpr=_without_updates(traced.jaxpr, len(updates)) if updates else traced.jaxpr,
            rebuild_result=lambda outputs: rebuild([*outputs, *updates])[0],
        )


def _updates(before: list[Any], after: list[Any]) -> list[Any]:
    """The old and then the new value of each leaf that was assigned."""
    changed = [
        x for pair in zip(before, after, strict=False) if pair[0] is not pair[1] for x in pair
    ]
    if len(before) != len(after) or not all(map(tracing.is_array, changed)):
        raise ValueError(_CHANGES_STATE)
    return changed


def _without_updates(jaxpr: Jaxpr, count: int) -> Jaxpr:
    """Drops the last outputs, which are `_updates`, or raises if one of them matters.

    Flax's transformations assign each variable its own value, and a cell that starts from zeros
    counts a random key that it does not use.
    """
    graph = Graph(jaxpr, inlines=equations.is_any_call)
    results = graph.part(graph.inputs, graph.outputs[:-count], with_effects=True)
    read = pick(graph.inputs, (bool(x.users) for x in results.inputs))
    updates = graph.outputs[-count:]
    for old, new in zip(updates[::2], updates[1::2], strict=True):
        if old is not new and (dtypes.is_inexact(old.dtype) or old in read):
            raise ValueError(_CHANGES_STATE)
    return jax.make_jaxpr(lambda *x: jaxprs.evaluate(jaxpr, *x)[:-count])(*jaxpr.in_avals)


def _nnx_objects_in(tree: Any) -> list[Any]:
    return list(filter(state.is_nnx_object, jax.tree.leaves(tree, is_leaf=state.is_nnx_object)))


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, jax.core.ShapedArray) or tracing.is_array(leaf)


def _as_result(leaf: Any) -> Any:
    return jaxprs.as_array(leaf) if isinstance(leaf, (int, float, complex)) else leaf


def _concrete(leaf: Any) -> Any:
    leaf = leaf[...] if isinstance(leaf, jax.Ref) else unwrapped(leaf)
    if isinstance(leaf, (jax.core.Tracer, jax.ShapeDtypeStruct)):
        raise TypeError(
            "a fixed argument is traced, but must have its values: call freeze outside jit, grad "
            "and vmap, or use jprim.recompose inside them."
        )
    return leaf


def _copied(leaf: Any) -> Any:
    return np.array(leaf)[()] if isinstance(leaf, (jax.Array, np.ndarray)) else leaf
