"""`frozen.save`: the traced function before any pass, with each weight in its narrowest form."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jprim.core import settings
from jprim.graph import Value, ancestors
from jprim.ops.fused import pack
from jprim.passes.fusion.ops import arguments_of
from jprim.serving import compiler
from jprim.serving.arguments import Places
from jprim.serving.function import Function
from jprim.serving.saved import container, reader, signature, sizes
from jprim.serving.saved.narrow import Narrow
from jprim.serving.saved.values import Json, Slot, Unsavable, encoded_tree
from jprim.serving.weights import Weights


class Calling(NamedTuple):
    """The later parameters' names, and which of them are static and donated."""

    names: list[str]
    static: Places
    donated: Places


def save(path: Path, function: Function, calling: Calling, args: Any, kwargs: Any) -> None:
    if path.is_dir() or not path.parent.is_dir():
        code = errno.EISDIR if path.is_dir() else errno.ENOENT
        raise OSError(code, os.strerror(code), str(path))
    weights, tensors = function.weights, list[Any]()
    takes, (program, arrays, _, traced) = _while_tracing(
        lambda *given: (signature.written(calling.names, *given), function.written(*given)),
        args,
        kwargs,
    )
    result = traced.rebuild_result([Slot(place) for place in range(len(traced.jaxpr.out_avals))])
    gives = encoded_tree(result, "the result", has_named_tuples=True)
    narrow = {}
    if (example := signature.example(takes)) is not None:
        _check_traces(program, arrays, traced.jaxpr, example)
        if weights.precision.weights:
            concrete = jax.tree.map(lambda x: _at_sizes(x, example), (args, kwargs))
            made = _while_tracing(lambda *given: compiler.program_for(function, *given), *concrete)
            narrow = _narrow_only(weights, weights.values[made.constants])

    def add(tensor: Any) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    def stored(value: Value) -> Json:
        entry = {"name": weights.names.get(value), "weak": bool(value.aval.weak_type)}
        if held := weights.store.narrow.get(value) or narrow.get(value):
            return entry | {"narrow": held.written(add)}
        return entry | {"tensor": add(*weights.store.computed([value]))}

    numbers = {x: number for number, x in enumerate(dict.fromkeys([*function.inputs, *arrays]))}
    document = {
        "weights": list(map(stored, numbers)),
        "parameters": function.parameters,
        "fixed": {name: numbers[x] for name, x in function.arrays.items()},
        "others": function.described(),
        "inputs": [numbers[x] for x in function.inputs],
        "arrays": [numbers[x] for x in arrays],
        "program": program,
        "signature": takes,
        "result": gives,
        "static": calling.static,
        "donated": calling.donated,
        "precision": weights.precision._asdict(),
        "x64": bool(settings.jax_flag("jax_enable_x64")),
    }
    container.write(path.resolve(), document, tensors)


def _while_tracing(fn: Callable[[Any, Any], Any], args: Any, kwargs: Any) -> Any:
    results = []
    jax.eval_shape(lambda *given: results.append(fn(*given)), args, kwargs)
    return results[0]


def _at_sizes(x: Any, example: sizes.Sizes) -> Any:
    if not isinstance(x, (jax.ShapeDtypeStruct, jax.core.ShapedArray)):
        return x
    shape = [size if type(size) is int else sizes.value_of(str(size), example) for size in x.shape]
    return jax.ShapeDtypeStruct(shape, x.dtype, weak_type=x.weak_type)


def _check_traces(program: Json, arrays: list[Value], jaxpr: Any, example: sizes.Sizes) -> None:
    """Reads the program back, so that no fault waits for the machine that loads it."""
    try:
        reader.check(program, len(arrays))
        outputs = jax.eval_shape(
            lambda closed_over, inputs: reader.evaluate(program, closed_over, example, *inputs),
            [_at_sizes(x.aval, example) for x in arrays],
            [_at_sizes(x, example) for x in jaxpr.in_avals],
        )
    except (TypeError, ValueError, KeyError) as error:
        raise Unsavable(f"the function could not be loaded again: {error!r:.300}") from error
    wanted = (_at_sizes(x, example) for x in jaxpr.out_avals)
    if [(x.shape, x.dtype) for x in outputs] != [(x.shape, x.dtype) for x in wanted]:
        raise Unsavable("the function would give other types once it was loaded.")


def _narrow_only(weights: Weights, constants: list[Value]) -> dict[Value, Narrow]:
    """The weights that these constants need in one narrow format, and in no other way."""
    nodes, found = ancestors(x.node for x in constants if x.node), {}
    for value in weights.names.keys() - set(constants):
        users = list(nodes.intersection(value.users))
        if not users or any(node.kind != pack.primitive.name for node in users):
            continue
        (matrix, format), *others = {(x["matrix"], x["format"]) for x in map(arguments_of, users)}
        if not others and format.dtype != matrix.dtype:
            packed = users[0].params["call"].result_in(weights.store.computed(users[0].outputs))
            found[value] = Narrow(packed, matrix, format)
    return found
