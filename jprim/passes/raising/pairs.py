"""Raises the layers of a scan or a jitted function that has been differentiated already.

Its backward pass is a second one, which reads inner values that the first has returned. So the two
bodies are joined and raised as one graph, which is then cut in two again.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax

from jprim.core import jaxprs
from jprim.core.call import pick
from jprim.core.jaxprs import Jaxpr, Parts
from jprim.graph import LAYOUTS, Graph, Node, Value, ancestors, bodies, equations
from jprim.passes.raising import inlining

Raise: TypeAlias = Callable[[Graph], Graph]

# The names of the two calls in a joined graph.
_FIRST, _SECOND = "jprim_first_half", "jprim_second_half"
_ARITHMETIC = ("add", "mul", "neg", "sub")
# The raised halves may pass on this share of the bytes that the written ones do, and so many more.
_MOST_SHARE, _MOST_BYTES = 1.25, 2**20


def raise_pairs(graph: Graph, raise_in: Raise) -> set[Node]:
    """Splices in the pairs that gain by it, and returns their nodes."""
    raised: dict[Hashable, _Halves | None] = {}
    done = set()
    for pair in _pairs_in(graph):
        if pair.key not in raised:
            raised[pair.key] = pair.raised(raise_in)
        if halves := raised[pair.key]:
            pair.splice(graph, halves)
            done |= {pair.forward, pair.backward}
    return done


def half_of(node: Node) -> str | None:
    """Which body of a joined pair a node is from, if any."""
    name = node.callers[0].params.get("name") if node.callers else None
    return name if name in (_FIRST, _SECOND) else None


def _pairs_in(graph: Graph) -> Iterator["_Pair"]:
    calls = (x for x in graph.live_nodes if x.kind == "scan" or equations.is_plain_jit(x.equation))
    unpaired = dict.fromkeys(x for x in calls if not x.equation.effects)
    for forward in list(unpaired):
        stacks = forward.outputs[len(_parts(forward, forward.inputs).carried) :]
        readers = (user for x in stacks for user in x.users if user in unpaired)
        found = [x for x in readers if _may_undo(x, forward, stacks)]
        if found and forward in unpaired:
            backward = max(found, key=lambda node: node.position)
            del unpaired[forward], unpaired[backward]
            yield _Pair(forward, backward)


def _may_undo(backward: Node, forward: Node, stacks: list[Value]) -> bool:
    first, second = forward.params, backward.params
    if backward.kind != forward.kind or first["jaxpr"] is second["jaxpr"]:
        return False
    if forward.kind == "jit":
        return bool(first["name"] == second["name"])
    is_read = not set(stacks).isdisjoint(_parts(backward, backward.inputs).stacked)
    return is_read and first["reverse"] != second["reverse"]


def _parts(node: Node, items: Sequence[Any]) -> Parts:
    """A jitted function is like one step of a scan that carries nothing."""
    return Parts.of(node.equation, items) if node.kind == "scan" else Parts([], [], list(items))


class _Halves(NamedTuple):
    """The two bodies, raised.

    Attributes:
        first: Gives the outputs that are kept, and then further values for the second.
        second: Takes the constants of both, its carry, and the stacks of both, the saved ones last.
        saved: The places of those among the outputs of the first.
    """

    first: Callable[..., Any]
    second: Callable[..., Any]
    saved: list[int]


class _Pair:
    """Two nodes.

    Attributes:
        shared: For each operand of the second, its place among the operands and outputs of the
            first, if the first body has the same value on the same step.
        kept: The places of the outputs of the first that anything else needs.
    """

    def __init__(self, forward: Node, backward: Node) -> None:
        self.forward, self.backward = forward, backward
        values = [*forward.inputs, *forward.outputs]
        first = _parts(forward, range(len(forward.inputs)))
        second = _parts(backward, backward.inputs)
        self.carried = len(first.carried)
        stacks = range(len(forward.inputs) + self.carried, len(values))
        constants = {values[place]: place for place in first.constants}
        per_step = {values[place]: place for place in (*stacks, *first.stacked)}
        self.shared = (
            *map(constants.get, second.constants),
            *(None for _ in second.carried),
            *map(per_step.get, second.stacked),
        )
        own = pick(backward.inputs, (place is None for place in self.shared))
        self.kept = tuple(
            place
            for place, value in enumerate(forward.outputs)
            if place < self.carried or value in own or set(value.live_users) - {backward}
        )
        self.bodies = forward.params["jaxpr"], backward.params["jaxpr"]
        self.constants = [*_known_constants(forward), *_known_constants(backward)]
        self.key = *self.bodies, self.shared, self.kept, repr(self.constants)

    def _own(self, items: Sequence[Any]) -> Parts:
        """Those operands of the second that it does not share with the first."""
        own = [x if place is None else None for x, place in zip(items, self.shared, strict=True)]
        return Parts(*(list(filter(None, part)) for part in _parts(self.backward, own)))

    def raised(self, raise_in: Raise) -> _Halves | None:
        with self.forward.equation.ctx.manager:
            jaxpr = self._joined()
            joined = Graph(jaxpr, self.constants, inlining.within_budget(jaxpr))
            graph = raise_in(joined)
        if graph is joined:
            return None
        early = ancestors(node for node in graph.nodes if half_of(node) == _FIRST)
        count, kept = len(self.forward.inputs), graph.outputs[: len(self.kept)]
        first, outputs = _parts(self.forward, graph.inputs[:count]), graph.outputs[len(kept) :]
        saved = _saved(graph, early, first, outputs)
        stacks = [x for x in saved if x not in kept[self.carried :]]
        if not self._is_within_budget([*kept[self.carried :], *stacks]):
            return None

        second = self._own(graph.inputs[count:])
        inputs = [*first.constants, *second.constants, *second.carried]
        inputs += [*first.stacked, *second.stacked, *saved]
        return _Halves(
            self._callable(graph.part(graph.inputs[:count], kept + stacks)),
            self._callable(graph.part(inputs, outputs)),
            [(kept + stacks).index(x, self.carried) for x in saved],
        )

    def _callable(self, half: Graph) -> Callable[..., Any]:
        return _jitted(half, self.forward.params["name"]) if self.forward.kind == "jit" else half

    def _joined(self) -> Jaxpr:
        """One step of both, from the operands of both bodies. Each body is a jit call."""
        count = len(self.forward.inputs)
        first = _jitted(functools.partial(jaxprs.evaluate, self.bodies[0]), _FIRST)
        second = _jitted(functools.partial(jaxprs.evaluate, self.bodies[1]), _SECOND)

        def both(*arrays: Any) -> list[Any]:
            outputs = first(*arrays[:count])
            values = [*arrays[:count], *outputs]
            pairs = zip(self.shared, arrays[count:], strict=True)
            operands = (own if place is None else values[place] for place, own in pairs)
            return [*(outputs[place] for place in self.kept), *second(*operands)]

        return jax.make_jaxpr(both)(*self.bodies[0].in_avals, *self.bodies[1].in_avals)

    def _is_within_budget(self, stacks: list[Value]) -> bool:
        steps = self.forward.params.get("length", 1)
        before = sum(x.bytes for x in self.forward.outputs[self.carried :])
        after = steps * sum(x.bytes for x in stacks)
        is_symbolic = any(map(jax.export.is_symbolic_dim, (before, after)))
        return is_symbolic or bool(after <= _MOST_SHARE * before + _MOST_BYTES)

    def splice(self, graph: Graph, halves: _Halves) -> None:
        forward, backward = self.forward, self.backward
        first = _parts(forward, forward.inputs)
        results = _added(graph, forward, halves.first, first)
        graph.replace([forward.outputs[place] for place in self.kept], results[: len(self.kept)])
        second, saved = self._own(backward.inputs), [results[place] for place in halves.saved]
        operands = Parts(
            [*first.constants, *second.constants],
            second.carried,
            [*first.stacked, *second.stacked, *saved],
        )
        graph.replace(backward.outputs, _added(graph, backward, halves.second, operands))


def _jitted(fn: Callable[..., Any], name: str) -> Callable[..., Any]:
    def call(*inputs: Any) -> Any:
        return fn(*inputs)

    call.__name__ = call.__qualname__ = name
    return jax.jit(call)


def _known_constants(node: Node) -> list[Any]:
    count = len(_parts(node, node.inputs).constants)
    return [x.constant if place < count else None for place, x in enumerate(node.inputs)]


def _saved(graph: Graph, early: set[Node], inputs: Parts, outputs: list[Value]) -> list[Value]:
    """What the second half needs of the first, short of what it can cheaply compute again.

    That is what is the same on every step, views, and arithmetic on what is stacked anyway.
    """
    needed = [*outputs, *(x for node in graph.nodes if node not in early for x in node.inputs)]
    constant, free = set(inputs.constants), set(inputs.stacked)
    available = {*needed, *free}
    for node in (node for node in graph.nodes if node in early):
        others = [x for x in node.inputs if x not in constant and x.given is None]
        if not (others or _is_routine(node)):
            constant.update(node.outputs)
        elif node.kind in LAYOUTS:
            free.update(node.outputs)
        elif node.kind in _ARITHMETIC and available.issuperset(others):
            free.update(node.outputs)
            available.update(node.outputs)
    first = {*inputs.carried, *(x for node in early for x in node.outputs)}
    stops = first - constant - free
    again = ancestors((x.node for x in needed if x.node in early and x not in stops), stops)
    needed += [x for node in graph.nodes if node in again for x in node.inputs]
    return [x for x in dict.fromkeys(needed) if x in stops]


def _is_routine(node: Node) -> bool:
    """XLA merges equal work in the two halves only if that uses the same results."""
    return node.kind == "sort" or equations.is_whole_function(node.equation)


def _added(graph: Graph, like: Node, body: Callable[..., Any], operands: Parts) -> list[Value]:
    def run(*arrays: Any) -> list[Any]:
        if like.kind == "jit":
            return body(*arrays)
        given = iter(arrays)
        parts = Parts(*([next(given) for _ in part] for part in operands))
        return bodies.scan_like(like.equation, body, parts)

    return graph.add(run, [x for part in operands for x in part], like)
