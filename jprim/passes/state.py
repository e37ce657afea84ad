"""Running `recompose` on a function, which may update Flax NNX objects or Keras variables."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jprim.core.call import pick, spread
from jprim.passes import mutation, tracing
from jprim.passes.mutation import LostChange

_KERAS_LOOPS = ("fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch")
_KERAS_FIX = "use jprim.keras.convert(model), or recompose model.stateless_call"


@dataclasses.dataclass
class _Given:
    """Stands in a result for an object that is among the arguments, or is part of one."""

    index: int


class _New(NamedTuple):
    """Stands in a result for any other object."""

    graphdef: Any
    state: Any


def call_with_state(
    evaluate: Callable[..., Sequence[Any]],
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Traces `fn`, and computes its result with `evaluate(jaxpr, *inputs)`."""

    def run(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        program = tracing.trace(fn, args, kwargs)
        return program.rebuild_result(evaluate(program.jaxpr, *program.inputs))

    # A program that has such objects has imported their library itself.
    guarded: Callable[..., Any] = run
    if hasattr(sys.modules.get("keras"), "StatelessScope"):
        _check_is_no_keras_loop(fn)
        guarded = _guarded_against_keras(run)
    objects = _Objects() if "flax.nnx" in sys.modules else None
    # The function may be a model, or one of its methods.
    if is_nnx_object(getattr(fn, "__self__", None)):
        fn, args = fn.__func__, (fn.__self__, *args)  # type: ignore[attr-defined]
    elif is_nnx_object(fn):
        fn, args = type(fn).__call__, (fn, *args)
    changes = mutation.Changes(fn, is_nnx_object)
    if objects:
        result, contents = objects.call(guarded, changes.record, args, kwargs)
    else:
        result, contents = guarded(changes.record, *args, **kwargs)
    changes.repeat(contents, args, kwargs)
    return result


def is_nnx_object(x: Any) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(x, (nnx.Pytree, nnx.Variable))


def _guarded_against_keras(run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, which raises before a Keras layer can keep a tracer in one of its variables."""
    keras = sys.modules["keras"]
    with keras.StatelessScope(initialize_variables=False) as probe:
        if probe.original_scope is not None:
            # This is part of a stateless call, whose scope has the variables' values.
            return run

    def guarded(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with keras.StatelessScope(collect_losses=True) as scope:
            result = run(fn, *args, **kwargs)
        if scope.state_mapping:
            raise LostChange("updates a Keras variable", _KERAS_FIX)
        return result

    return guarded


def _check_is_no_keras_loop(fn: Callable[..., Any]) -> None:
    is_method = isinstance(getattr(fn, "__self__", None), sys.modules["keras"].Model)
    if is_method and fn.__name__ in _KERAS_LOOPS:
        raise ValueError(f"recompose: {fn.__name__} runs a loop over its data: {_KERAS_FIX}.")


class _Objects:
    """Takes NNX objects across a trace. Flattening them would untie shared weights and streams."""

    def __init__(self) -> None:
        self.nnx, self.errors = sys.modules["flax.nnx"], sys.modules["flax.errors"]

    def call(
        self, run: Callable[..., Any], fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_nnx_object)
        flags = [is_nnx_object(leaf) for leaf in leaves]
        objects = pick(leaves, flags)
        graphdef, state = self.nnx.split(objects)

        def pure(state: Any, others: list[Any]) -> tuple[Any, Any]:
            copies = self.nnx.merge(graphdef, state, copy=True)
            result = self._apply(fn, *jax.tree.unflatten(structure, spread(copies, flags, others)))
            return self._packed(result, copies), self._updates(graphdef, state, copies)

        others = [None if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]
        result, updates = run(pure, state, others)
        self.nnx.update(objects, updates)
        return self._unpacked(result, objects)

    def _apply(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        try:
            return fn(*args, **kwargs)
        except self.errors.TraceContextError as error:
            problem = "updates a Flax NNX object that it closes over"
            raise LostChange(problem, "pass it as an argument") from error

    def _updates(self, graphdef: Any, state: Any, objects: list[Any]) -> Any:
        """The variables of `objects` that differ from what they were made of."""
        new_graphdef, new_state = self.nnx.split(objects)
        if new_graphdef != graphdef:
            fix = "use nnx.split and nnx.merge, and return the new state"
            raise LostChange("sets an attribute of a Flax NNX object", fix)
        old = dict(self.nnx.to_flat_state(state))
        return self.nnx.from_flat_state(
            (path, variable)
            for path, variable in self.nnx.to_flat_state(new_state)
            if not tracing.are_same(jax.tree.leaves(old[path]), jax.tree.leaves(variable))
        )

    def _parts(self, objects: list[Any]) -> list[Any]:
        return [part for _, part in self.nnx.iter_graph(objects) if is_nnx_object(part)]

    def _packed(self, result: Any, objects: list[Any]) -> Any:
        given = {id(part): _Given(index) for index, part in enumerate(self._parts(objects))}

        def packed(x: Any) -> Any:
            if id(x) in given:
                return given[id(x)]
            return _New(*self.nnx.split(x)) if isinstance(x, self.nnx.Pytree) else x

        return jax.tree.map(packed, result, is_leaf=is_nnx_object)

    def _unpacked(self, result: Any, objects: list[Any]) -> Any:
        parts = self._parts(objects)

        def unpacked(x: Any) -> Any:
            if isinstance(x, _Given):
                return parts[x.index]
            return self.nnx.merge(*x) if isinstance(x, _New) else x

        return jax.tree.map(unpacked, result, is_leaf=lambda x: isinstance(x, _New))
