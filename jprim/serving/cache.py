"""Keeps a frozen function's programs on disk, so that a later process skips the passes and XLA.

An entry has `run` compiled, and `prepare` as a stored program. It holds no weights.
"""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jprim.graph import Graph, Value, ancestors, views
from jprim.passes.fixed import Scope
from jprim.serving import executables
from jprim.serving.compiler import Program, program_for
from jprim.serving.function import Function
from jprim.serving.saved import reader
from jprim.serving.saved.values import Unsavable
from jprim.serving.saved.writer import Writer
from jprim.serving.weights import Weights

# A shorter program is soon compiled, and its calls would show the cost of looking it up.
_FEWEST_STEPS = 64


def executable_for(
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    donated: Sequence[bool],
) -> Program | None:
    """A program whose `run` is compiled, or None if this one cannot be kept.

    Args:
        donated: For each array among the arguments, which are being traced, whether it is.
    """
    weights, avals = function.weights, list(map(jax.typeof, jax.tree.leaves((args, kwargs))))
    is_plain = all(isinstance(x, jax.core.ShapedArray) and x.sharding.mesh.empty for x in avals)
    if not (is_plain and executables.device() and weights.store.are_uncommitted):
        return None
    try:
        text, sources, steps, rebuild_result = function.identity(args, kwargs)
    except Unsavable:
        return None
    if steps < _FEWEST_STEPS or executables.has_users_kernels():
        return None
    first = {x: place for place, x in reversed(list(enumerate(sources)))}
    described = [(first[x], str(x.aval), x.aval.weak_type, x in weights.names) for x in sources]
    inputs = [(str(x), x.weak_type) for x in avals]
    path = executables.path_for(text + repr((described, inputs, donated, weights.precision)))
    sources = list(dict.fromkeys(sources))

    found = executables.read(path)
    if found and (values := _entered(weights, sources, *found[1])) is not None:
        return Program(*weights.prepared(values), found[0], rebuild_result)
    program = program_for(function, args, kwargs)
    read = [weights.values[program.constants][place] for place in program.places]
    places = [len(read) + place for place, flag in enumerate(donated) if flag]
    run = executables.compiled(program.run, [*(x.aval for x in read), *avals], places)
    if any(x.device_set != {executables.device()} for x in run.output_shardings):
        return None
    with contextlib.suppress(Unsavable):
        executables.write(path, run, _notes(weights, sources, read))
    return Program(program.constants, program.places, run, rebuild_result)


def _notes(weights: Weights, sources: list[Value], read: list[Value]) -> tuple[Any, ...]:
    """The arguments of `_entered`. `prepare` gives the constants, and the matrices to measure."""
    outputs = [*read, *(value for value, _ in weights.formats)]
    needed = (x for node in ancestors(x.node for x in outputs if x.node) for x in node.inputs)
    inputs = dict.fromkeys(x for x in (*outputs, *needed) if x.node is None and x.given is None)
    # These are constants that the passes made.
    others = list(inputs.keys() - set(sources))
    arrays: list[Any] = []

    def number(given: Value) -> int:
        arrays.append(given.given)
        return len(arrays) - 1

    prepare = Writer(number).graph(weights.store.table.graph.part([*sources, *others], outputs))
    held = [weights.store.computed(others), arrays]
    if not all(isinstance(x.dtype, np.dtype) for x in jax.tree.leaves(held)):
        raise Unsavable("it closes over a random key")
    formats = [(matrix, format) for (_, matrix), format in weights.formats.items()]
    return prepare, *jax.tree.map(np.array, held), formats


def _entered(
    weights: Weights,
    sources: list[Value],
    prepare: Any,
    others: list[Any],
    arrays: list[Any],
    formats: list[Any],
) -> list[Value] | None:
    """The constants as values of the store, or None if a matrix now needs another format."""
    known = [*sources, *(weights.closed_over(views.given(jax.typeof(x), x)) for x in others)]
    evaluate = functools.partial(reader.evaluate, prepare, arrays, {})
    graph = Graph(jax.make_jaxpr(evaluate)(*(x.aval for x in known if x)))
    scope = Scope(weights.store.table, graph, known, may_not_run=False)
    values = list(filter(None, map(scope.get, graph.outputs)))
    if len(values) != len(graph.outputs):
        return None
    count = len(values) - len(formats)
    pairs = zip(values[count:], formats, strict=True)
    are_alike = all(weights.format_of(x, matrix, None) == format for x, (matrix, format) in pairs)
    return values[:count] if are_alike else None
