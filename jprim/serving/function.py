"""A function with its fixed arguments, which is traced for each type of the later ones."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jprim import _compat
from jprim.core import dtypes, jaxprs
from jprim.core.arguments import unwrapped
from jprim.core.call import pick, spread
from jprim.core.jaxprs import Jaxpr
from jprim.graph import Graph, Value, equations
from jprim.passes import state, tracing
from jprim.passes.mutation import LostChange
from jprim.serving import arguments, flags
from jprim.serving.capture import Capture
from jprim.serving.saved import reader, statics
from jprim.serving.saved.values import Json
from jprim.serving.saved.writer import Writer
from jprim.serving.weights import Weights

_CHANGES_STATE = (
    "freeze: fn changes its state, which a frozen function cannot keep: put the model in "
    "evaluation mode, or pass what changes as a later argument and return its new value."
)


class Written(NamedTuple):
    """A trace as a stored program, which closes over the `arrays`."""

    program: Json
    arrays: list[Value]
    writer: Writer
    traced: tracing.Program


class Identity(NamedTuple):
    """What tells a trace from all others, in any process, whatever the weights' values.

    Attributes:
        sources: The store's inputs that it may read.
        steps: How many equations it has.
    """

    text: str
    sources: list[Value]
    steps: int
    rebuild_result: Callable[[Sequence[Any]], Any]


class Function:
    """A function whose first arguments are in the store of its `weights`.

    Attributes:
        inputs: The store's input for each fixed array. These are the first inputs of a trace.
        parameters: The names of the fixed arguments.
        arrays: Each fixed array's input, by the name of its leaf.
        others: The other fixed leaves, by name.
    """

    def __init__(self, fn: Any, fixed: Mapping[str, Any], weights: Weights) -> None:
        """`fixed` has the first arguments by name."""
        self._fn, self.weights, self.parameters = fn, weights, list(fixed)
        self._structure: Any = jax.tree.structure(tuple(fixed.values()))
        named = self._leaves(tuple(fixed.values()))
        # A single integer may be a size or an axis, but not if it is the state of a model.
        in_models = set(map(id, jax.tree.leaves(_nnx_objects_in(fixed))))
        self._is_array = [
            tracing.is_traced(x) or (tracing.is_array(x) and id(x) in in_models)
            for x in named.values()
        ]
        # A model may hold the arrays that are passed with it, and a tied weight is there twice.
        with weights.sharing_inputs():
            pairs = pick(named.items(), self._is_array)
            self.arrays = {name: weights.add(x, name) for name, x in pairs}
            self.capture = Capture(fn, weights)
        self.inputs = list(self.arrays.values())
        self.others = {name: _copied(x) for name, x in named.items() if name not in self.arrays}
        weights.closed_over = self.capture.value_of
        # The fixed arrays that `fn` also reads through its closure, which `update` cannot change.
        self._closed_over: set[Value] = set()
        self._is_traced = False

    def trace(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tracing.Program:
        """For arguments that are being traced, as `arguments.for_jit` left them."""
        traced = flags.first_that_traces(functools.partial(self._trace, args, kwargs))
        if any(isinstance(x, jax.core.Tracer) for x in _compat.constants(traced.jaxpr)):
            raise TypeError("freeze: fn closes over a traced value: pass that as an argument.")
        jaxpr = self.capture.restored(traced.jaxpr, jax.tree.structure((args, kwargs)))
        self._closed_over |= self.capture.read.intersection(self.inputs)
        self._is_traced = True
        if self.weights.are_updated:
            self._check_none_is_closed_over()
        return traced._replace(jaxpr=jaxpr)

    def written(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Written:
        numbers: dict[Value, int] = {}

        def number(given: Value) -> int:
            value = self.capture.value_of(given) or self.weights.add(given.given, None)
            return numbers.setdefault(value, len(numbers))

        traced, writer = self.trace(args, kwargs), Writer(number)
        program = writer.program(traced.jaxpr)
        self.capture.check_none_is_left(writer.numbers)
        return Written(program, list(numbers), writer, traced)

    def identity(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Identity:
        program, arrays, writer, traced = self.written(args, kwargs)
        text = json.dumps(program) + repr(writer.left_out) + self._contents(arrays)
        steps = reader.steps_in(program)
        return Identity(text, [*self.inputs, *arrays], steps, traced.rebuild_result)

    def _contents(self, closed_over: list[Value]) -> str:
        """A pass may read the values of an array that a program closes over, such as a mask."""
        digest = hashlib.sha256()
        for x in self.weights.store.computed(closed_over):
            data = jax.random.key_data(x) if dtypes.is_key(x.dtype) else x
            digest.update(np.ravel(np.asarray(data)).view(np.uint8).data)
        return digest.hexdigest()

    def described(self) -> dict[str, Json]:
        """What is no array in the fixed arguments, for a loaded function's `update` to compare."""
        described = dict(self.others)
        for name, structure in zip(self.parameters, self._structure.children(), strict=True):
            described |= statics.fields_of(name, structure)
        return {name: statics.described(x) for name, x in described.items()}

    def matched(self, fixed: Sequence[Any]) -> dict[Value, Any]:
        """Each input's array among new fixed arguments. Raises unless they are like the old."""
        if len(fixed) != len(self.parameters):
            names = ", ".join("the model" if x == "self" else x for x in self.parameters)
            raise TypeError(
                f"it takes the {len(self.parameters)} fixed arguments of freeze ({names}), but was "
                f"given {len(fixed)}."
            )
        named, old = self._leaves(fixed), self.arrays.keys() | self.others.keys()
        if missing := old - named.keys():
            raise ValueError(f"{min(missing)} is missing.")
        if extra := named.keys() - old:
            raise ValueError(f"{min(extra)} is not among the weights that were frozen.")
        self._check_constants(fixed, named)
        self._check_none_is_closed_over()
        arrays: dict[Value, Any] = {}
        for name, value in self.arrays.items():
            x = named[name]
            came = jax.typeof(x).str_short() if tracing.is_array(x) else f"{x!r:.80}"
            if not tracing.is_array(x) or (x.shape, jax.typeof(x).dtype) != (
                value.shape,
                value.dtype,
            ):
                raise ValueError(f"{name} is {came}, but must be {value.aval.str_short()}.")
            if not _are_equal(arrays.setdefault(value, x), x):
                raise ValueError(
                    f"{name} and {self.weights.names[value]} differ, but were one array when they "
                    "were frozen: freeze the new weights instead."
                )
        return arrays

    def _check_constants(self, fixed: Sequence[Any], named: Mapping[str, Any]) -> None:
        for name, old in self.others.items():
            if not _are_equal(named[name], old):
                raise ValueError(
                    f"{name} is {named[name]!r:.80}, but was compiled in as {old!r:.80}: "
                    "freeze the new weights instead."
                )
        for name, x, old in zip(self.parameters, fixed, self._structure.children(), strict=True):
            if jax.tree.structure(x) != old:
                raise ValueError(
                    f"{name} has the same leaves, but in other containers or with other static "
                    f"fields, of which a function must be the same object: it is "
                    f"{jax.tree.structure(x)!s:.200}, and was {old!s:.200}."
                )

    def _check_none_is_closed_over(self) -> None:
        for value in self._closed_over:
            raise ValueError(
                f"fn also closes over the array that was given as {self.weights.names[value]}, so "
                "update cannot replace it: give freeze a copy."
            )
        for value in () if self._is_traced else self.capture.reachable.intersection(self.inputs):
            raise ValueError(
                f"fn also holds the array that was given as {self.weights.names[value]}: call or "
                "compile it once before an update, so that it is known whether fn reads that."
            )

    def _leaves(self, fixed: Sequence[Any]) -> dict[str, Any]:
        leaves: dict[str, Any] = {}
        for parameter, tree in zip(self.parameters, fixed, strict=True):
            for path, x in jax.tree.leaves_with_path(tree):
                name = parameter + jax.tree_util.keystr(path)
                while name in leaves:
                    name += "'"
                leaves[name] = _concrete(x)
        return leaves

    def _trace(self, args: Any, kwargs: Any, form: Callable[[Any], Any]) -> tracing.Program:
        """Traces `fn`, with each of its Python flags and numbers in a `form`."""
        updates: list[Any] = []

        def whole(arrays: list[Any], args: Any, kwargs: Any) -> Any:
            others = spread(map(form, self.others.values()), [not flag for flag in self._is_array])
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

        avals = [x.aval for x in self.inputs]
        traced = tracing.trace(whole, (avals, args, kwargs), {}, _is_traced)
        rebuild = traced.rebuild_result
        return traced._replace(
            jaxpr=_without_updates(traced.jaxpr, len(updates)) if updates else traced.jaxpr,
            rebuild_result=lambda outputs: rebuild([*outputs, *updates])[0],
        )


def _are_equal(first: Any, second: Any) -> bool:
    if first is second:
        return True
    if tracing.is_array(first) and tracing.is_array(second):
        return bool(first.shape == second.shape and (first == second).all())
    return type(first) is type(second) and bool(first == second)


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
