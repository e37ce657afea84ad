"""Running `recompose` on a function, and carrying out its updates to Flax NNX objects."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jprim.core import pick, spread
from jprim.passes import walk

_LOST = "recompose: fn {}, and the change would be lost: {}."
_CHANGES_ARGUMENTS = _LOST.format("changes its arguments in place", "return the new state instead")


def call_with_state(
    evaluate: Callable[..., Sequence[Any]],
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Traces `fn`, and computes its result with `evaluate(jaxpr, *inputs)`."""

    def run(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        program = walk.trace(fn, args, kwargs)
        if program.changes_arguments:
            raise ValueError(_CHANGES_ARGUMENTS)
        return program.rebuild_result(evaluate(program.jaxpr, *program.inputs))

    # A program that has such objects has imported Flax itself.
    if "flax.nnx" in sys.modules:
        return _call_with_objects(run, fn, args, kwargs)
    return run(fn, *args, **kwargs)


def _call_with_objects(
    run: Callable[..., Any], fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    nnx, errors = sys.modules["flax.nnx"], sys.modules["flax.errors"]

    def is_object(x: Any) -> bool:
        return isinstance(x, (nnx.Pytree, nnx.Variable))

    # The function may be a model, or one of its methods.
    if is_object(getattr(fn, "__self__", None)):
        fn, args = fn.__func__, (fn.__self__, *args)
    elif is_object(fn):
        fn, args = type(fn).__call__, (fn, *args)
    leaves, structure = jax.tree.flatten((args, kwargs), is_leaf=is_object)
    flags = [is_object(leaf) for leaf in leaves]
    objects = pick(leaves, flags)
    # Unlike flattening, this keeps track of what layers share, such as weights and RNG streams.
    graphdef, state = nnx.split(objects)

    def pure(state: Any, others: list[Any]) -> tuple[Any, Any]:
        copies = nnx.merge(graphdef, state, copy=True)
        call = structure.unflatten(spread(copies, flags, others))
        before = jax.tree.leaves(call, is_leaf=is_object)
        try:
            result = fn(*call[0], **call[1])
        except errors.TraceContextError as error:
            problem = "updates a Flax NNX object that it closes over"
            raise ValueError(_LOST.format(problem, "pass it as an argument")) from error
        if not walk.are_same(before, jax.tree.leaves(call, is_leaf=is_object)):
            raise ValueError(_CHANGES_ARGUMENTS)
        new_graphdef, new_state = nnx.split(copies)
        if new_graphdef != graphdef:
            fix = "use nnx.split and nnx.merge, and return the new state"
            raise ValueError(_LOST.format("sets an attribute of a Flax NNX object", fix))
        old = dict(nnx.to_flat_state(state))
        updates = [
            (path, variable)
            for path, variable in nnx.to_flat_state(new_state)
            if not walk.are_same(jax.tree.leaves(old[path]), jax.tree.leaves(variable))
        ]
        return result, nnx.from_flat_state(updates)

    others = [None if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]
    result, updates = run(pure, state, others)
    nnx.update(objects, updates)
    return result
