"""Puts row programs in the place of a graph's layers, or of a whole scan."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jprim.core import jaxprs, settings
from jprim.core.jaxprs import Equation, Parts
from jprim.graph import Graph, Node, Value, bodies, descendants, equations
from jprim.kernels.cpu.row_program import Buffer, Kind, assemble
from jprim.ops.row_program import RowProgram, fused_rows
from jprim.passes.fixed import SMALL, Scope
from jprim.passes.rows.translation import (
    PRODUCT,
    VIEWS,
    Translation,
    Untranslatable,
    require,
    rows_of,
)

# With more rows, the calls between layers are a small part of their time.
_MOST_ROWS = 256
# The floats that the rows may hold between steps, which are to stay in the cache.
_MOST_SCRATCH = 2**20
# A pass over an element takes as long as so many multiply-adds. XLA would make fewer passes, so
# all of them together must take a small part of the time.
_MULTIPLY_ADDS_IN_A_PASS, _MOST_SHARE = 4, 0.25
_UPDATE = "dynamic_update_slice"


def fuse_rows(scope: Scope) -> Graph:
    """Makes one program of the layers that need nothing else done between them."""
    graph, known = scope.graph, dict[Hashable, RowProgram]()
    counts = collections.Counter(rows_of(x) for x in graph.live_nodes if x.kind == PRODUCT)
    # Programs for two numbers of rows could each need the other.
    rows, count = max(counts.items(), key=lambda pair: pair[1], default=(0, 0))
    if count < 2 or type(rows) is not int or rows > _MOST_ROWS:
        return graph
    for nodes in _groups(scope, rows):
        try:
            _splice(scope, nodes, rows, known)
        except Untranslatable:
            continue
    return graph.edited()


def _groups(scope: Scope, rows: int) -> list[list[Node]]:
    """No path between two nodes of a group leaves it, and the groups need each other in order.

    A group grows forwards from its layers. In a decoder, the rotary step joins the projections in
    group 0. Attention fits none, so what reads its result starts group 1. Then each group takes in
    what leads up to it and has no other use, such as the first norm.
    """
    fits = _tester(scope, rows)
    # For each value that follows a layer, the first group that can read it.
    earliest: dict[Value, int] = {}
    group_of: dict[Node, int] = {}
    nodes = scope.graph.live_nodes
    for node in nodes:
        needed = [earliest[x] for x in node.inputs if x in earliest]
        is_made = node.kind == PRODUCT or any(x.node in group_of for x in node.inputs)
        number = max(needed, default=0)
        if is_made and not _waits(node, number, group_of) and fits(node):
            group_of[node] = number
            earliest.update(dict.fromkeys(node.outputs, number + (node.kind == _UPDATE)))
        elif needed:
            after = (group_of[x.node] + 1 for x in node.inputs if x.node in group_of)
            earliest.update(dict.fromkeys(node.outputs, max([number, *after])))

    most_bytes = max(SMALL, *(x.inputs[0].bytes for x in group_of if x.kind == PRODUCT), 0)
    for node in reversed(nodes):
        users = {group_of.get(user) for y in node.outputs for user in y.live_users}
        if node in group_of:
            # A view would only be copied.
            if node.kind in VIEWS and group_of[node] not in users:
                del group_of[node]
        elif (
            len(users) == 1
            and (user := users.pop()) is not None
            and _may_lead(node, most_bytes)
            and fits(node)
        ):
            group_of[node] = user

    groups = collections.defaultdict(list)
    for node in nodes:
        if node in group_of:
            groups[group_of[node]].append(node)
    return [x for x in groups.values() if sum(node.kind == PRODUCT for node in x) > 1]


def _waits(node: Node, number: int, group_of: dict[Node, int]) -> bool:
    """Whether a node that is no layer could only join a later group than its operands'."""
    return node.kind != PRODUCT and not any(group_of.get(x.node) == number for x in node.inputs)  # type: ignore[arg-type]


def _may_lead(node: Node, most_bytes: int) -> bool:
    """Its operands would have to lie in memory, and an array with a moving index must do so."""
    if any(type(x.aval.size) is not int or x.bytes > most_bytes for x in node.inputs):
        return False
    users = [(user, y) for y in node.outputs for user in y.live_users]
    is_indexed = any(user.kind.startswith("dynamic_") and user.inputs[0] is y for user, y in users)
    return node.kind != _UPDATE and not is_indexed


def _tester(scope: Scope, rows: int) -> Callable[[Node], bool]:
    verdicts: dict[Hashable, bool] = {}

    def fits(node: Node) -> bool:
        if not node.outputs or node.outputs[0].constant is not None or scope.get(node.outputs[0]):
            return False
        if equations.holds_plain_jax(node.equation) and node.kind != "custom_jvp_call":
            return False
        operands = [(x.aval, x.constant is None, len(x.live_users) == 1) for x in node.inputs]
        if (key := (equations.identity(node.equation), *operands)) not in verdicts:
            trial = Translation(rows)
            trial.homes = dict.fromkeys(node.outputs, Buffer("result"))
            try:
                trial.add(node)
                verdicts[key] = True
            except Untranslatable:
                verdicts[key] = False
        return verdicts[key]

    return fits


def _splice(scope: Scope, nodes: list[Node], rows: int, known: dict[Any, RowProgram]) -> None:
    graph, inside = scope.graph, set(nodes)
    outputs = [y for node in nodes for y in node.outputs if not inside.issuperset(y.live_users)]
    translation = Translation(rows)
    # A call takes time for each array, so the scales and biases become one.
    read = dict.fromkeys(x for node in nodes for x in node.inputs if x.node not in inside)
    vectors = [x for x in read if _is_vector(x) and scope.get(x)]
    joined = translation.join(vectors)
    translation.homes = {y: Buffer("result", i) for i, y in enumerate(outputs)}
    for node in nodes:
        translation.add(node)
    for y in outputs:
        _bring_home(translation, y, translation.homes[y])
    passes = sum(x.result.addresses.size for x in translation.steps if x.kind != Kind.PRODUCT)
    work = sum(x.result.addresses.size * x.product.inputs for x in translation.steps)
    require(passes * _MULTIPLY_ADDS_IN_A_PASS <= _MOST_SHARE * work)

    inputs = list(translation.operands)
    in_place = [(inputs.index(x), outputs.index(y)) for y, x in translation.in_place.items()]
    program = _program(translation, nodes, [y.aval for y in outputs], in_place)
    others, sizes = inputs[1:], [x.aval.size for x in vectors]

    def as_written(joined: Any, *others_: Any) -> list[Any]:
        parts = zip(lax.split(joined, sizes) if sizes else [], vectors, strict=True)
        arrays = (jaxprs.as_weak_as(part.reshape(x.shape), x.aval) for part, x in parts)
        return list(graph.part([*vectors, *others], outputs)(*arrays, *others_))

    def fused(*arrays: Any) -> list[Any]:
        parts = [jnp.ravel(x) for x in arrays[: len(vectors)]] or [jnp.zeros(0, np.float32)]
        return _call(known[key], lax.concatenate(parts, 0), *arrays[len(vectors) :])

    if (key := (program, *(x.aval for x in others))) not in known:
        jaxpr = jax.make_jaxpr(as_written)(joined.aval, *(x.aval for x in others))
        known[key] = dataclasses.replace(program, jaxpr=jaxpr)
    last = max((node for node in nodes if node.kind == PRODUCT), key=lambda node: node.position)
    graph.replace(outputs, graph.add(fused, [*vectors, *others], last))


def _is_vector(x: Value) -> bool:
    is_indexed = any(user.kind.startswith("dynamic_") for user in x.live_users)
    is_small = (
        type(x.aval.size) is int and 0 < x.bytes <= SMALL and max(x.shape, default=1) == x.aval.size
    )
    return x.dtype == np.float32 and x.constant is None and is_small and not is_indexed


def _bring_home(translation: Translation, y: Value, home: Buffer, is_stacked: bool = False) -> None:
    if y in translation.in_place:
        require(translation.homes[y] == home)
        return
    place = translation.read(y)
    if place.buffer != home:
        translation.copy(place, translation.whole(home, y.shape, is_stacked))


def _program(
    translation: Translation,
    nodes: Sequence[Node],
    results: Sequence[Any],
    in_place: Sequence[tuple[int, int]],
    length: int = 1,
    is_reversed: bool = False,
) -> RowProgram:
    code, width = assemble(translation.steps, translation.registers, len(translation.operands))
    require(translation.rows * width <= _MOST_SCRATCH)
    numbers, kinds = (
        np.array(translation.numbers, np.float32).tobytes(),
        tuple(x.kind for x in nodes),
    )
    sizes = translation.rows, length, is_reversed, width
    return RowProgram(code, numbers, *sizes, tuple(in_place), kinds, tuple(results))


def _call(program: RowProgram, *operands: Any) -> list[Any]:
    with settings.default_semantics():
        return fused_rows(list(operands), program=program)


def whole_scan(scan: Equation, step: Graph, given: Parts) -> list[Any] | None:
    """The results of a scan whose body is now `step`, as one program, if it can be one."""
    try:
        return _whole_scan(scan, step, given)
    except Untranslatable:
        return None


def _whole_scan(scan: Equation, step: Graph, given: Parts) -> list[Any]:
    constants, carried, stacked = Parts.of(scan, step.inputs)
    updated, stacks = step.outputs[: len(carried)], step.outputs[len(carried) :]
    varying = descendants([*carried, *stacked], step.nodes)
    nodes = [x for x in step.live_nodes if x.equation.effects or not varying.isdisjoint(x.inputs)]
    inner = (node for node in nodes if node.kind == PRODUCT)
    require((layer := next(inner, None)) and type(rows := rows_of(layer)) is int)

    # A carried value lies in its result from the start.
    translation = Translation(rows, is_scan=True)
    homes = [Buffer("result", i) for i in range(len(step.outputs))]
    translation.stacked = {*stacked, *stacks}
    translation.homes = dict(zip(stacks, homes[len(carried) :], strict=True))
    states = []
    for x, y, home in zip(carried, updated, homes, strict=False):
        translation.operand(x)
        if y.node and y.kind == _UPDATE and y.node.inputs[0] is x:
            require(len(y.live_users) == 1)
            translation.homes[y] = home
        else:
            translation.places[x] = translation.whole(home, x.shape)
            states.append((x, y, home))
    for node in nodes:
        translation.add(node)
    # XLA would compute only the slices of such a table.
    tables = (node.inputs[0] for node in nodes if node.kind == "dynamic_slice")
    require(all(x.node is None or x.bytes <= SMALL for x in tables))
    require(set(translation.in_place.values()).issubset(carried))
    for y, home in zip(stacks, homes[len(carried) :], strict=True):
        require(y in varying)
        _bring_home(translation, y, home, is_stacked=True)
    # A new state that is a view of an old one is read before any is written.
    sources = [translation.read(y) for _, y, _ in states]
    for i, (x, _, _) in enumerate(states):
        if sources[i].buffer in homes[: len(carried)]:
            translation.copy(sources[i], copy := translation.register(x.shape))
            sources[i] = copy
    for source, (x, _, _) in zip(sources, states, strict=True):
        translation.copy(source, translation.places[x])

    inputs = list(translation.operands)
    invariant = [x for x in inputs if x not in varying]
    sliced = [x for x in inputs if x in stacked]
    arrays = dict(zip([*carried, *stacked], [*given.carried, *given.stacked], strict=True))
    body = step.part([*invariant, *carried, *sliced], step.outputs)

    def as_scan(*operands: Any) -> list[Any]:
        of = dict(zip(inputs, operands, strict=True))
        parts = Parts(*([of[x] for x in part] for part in (invariant, carried, sliced)))
        return bodies.scan_like(scan, body, parts)

    avals = [jax.typeof(arrays[x]) if x in stacked else x.aval for x in inputs]
    jaxpr, in_place = jax.make_jaxpr(as_scan)(*avals), [(i, i) for i in range(len(carried))]
    options = scan.params["length"], scan.params["reverse"]
    program = _program(translation, nodes, jaxpr.out_avals, in_place, *options)
    arrays |= zip(invariant, step.part(constants, invariant)(*given.constants), strict=True)
    return _call(dataclasses.replace(program, jaxpr=jaxpr), *(arrays[x] for x in inputs))
