"""Finding a match's backward pass, in a program that has been differentiated already.

No pattern describes one. The match's own equations are differentiated again, and the program is
searched for exactly the equations that come out.
"""

import collections
import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from jprim.graph import FLOATS, Graph, Node, Value, equations
from jprim.graph.evaluation import evaluate
from jprim.passes.raising.match import Match

# Autodiff adds up the gradients of a value's uses with this, and nothing else uses it.
SUM = "add_any"


class Gradient(NamedTuple):
    """An operand's gradient. It is `value` itself, or else some `terms` of that sum."""

    value: Value
    terms: list[Value]


class Backward(NamedTuple):
    cotangent: Value
    gradients: dict[Value, Gradient]
    # The values on the way from the match and the cotangent to the gradients.
    values: set[Value]
    # For a port whose gradient the program sums along other axes: the terms of that sum.
    unsummed: dict[Value, Value]


def terms_of(value: Value) -> list[Value]:
    """The terms of a sum, through the partial sums that nothing else reads."""
    terms, pending = [], [value]
    while pending:
        term = pending.pop()
        if term.node and term.kind == SUM and (term is value or len(term.live_users) == 1):
            pending += term.node.inputs[::-1]
        else:
            terms.append(term)
    return terms


def total_of(node: Node) -> Value:
    """The whole sum that an addition is part of."""
    while len(users := node.outputs[0].live_users) == 1 and users[0].kind == SUM:
        node = users[0]
    return node.outputs[0]


class Finder:
    """Finds backward passes, and differentiates the equations of a repeated layer only once."""

    def __init__(self, program: Graph) -> None:
        self._program = program
        self._differentiated: dict[Hashable, Graph] = {}

    def candidates(self, match: Match) -> Iterator[Backward]:
        """The passes through `match`, with the most gradients first."""
        # The backward pass of an average reads nothing from the forward one.
        is_average = "reduce_window_sum" in match.inner
        if not (is_average or _is_read_later(match)):
            return
        key = _structure(match)
        if key not in self._differentiated:
            self._differentiated[key] = _differentiated(match)
        search = _Search(match, self._differentiated[key])
        guesses = search.operands_among(self._program) if is_average else search.beside_forward()
        partial, tried = [], set()
        for guess in guesses:
            if guess and guess not in tried and _same_type(guess.aval, search.cotangent.aval):
                tried.add(guess)
                found = search.starting_from(guess)
                if len(found.gradients) == len(search.gradients):
                    yield found
                else:
                    partial.append(found)
        yield from sorted(partial, key=lambda found: -len(found.gradients))


def _is_read_later(match: Match) -> bool:
    """A backward pass reads something that the forward pass had."""
    # A custom derivative computes what it will read by itself, and so before the match ends.
    if any(equations.transparent_body(node.equation) for node in match.nodes):
        return True
    result = match.result.value
    values = [*match.ports, *(value for node in match.nodes[:-1] for value in node.outputs)]
    return len(result.live_users) > 1 or any(
        user.position > result.position for value in values for user in value.live_users
    )


def _structure(match: Match) -> Hashable:
    values = [*match.ports, *(value for node in match.nodes for value in node.outputs)]
    numbers = {value: number for number, value in enumerate(values)}

    def described(value: Value) -> Hashable:
        if value in numbers:
            return numbers[value]
        return value.aval, repr(value.constant)

    equations = [(node.operation, *map(described, node.inputs)) for node in match.nodes]
    return *(port.aval for port in match.ports), *equations


def _differentiated(match: Match) -> Graph:
    """From the cotangent and the ports to the ports' gradients, and each node's output."""
    floats = [port for port in match.ports if port.dtype in FLOATS]
    # What else is read has no array at hand: a constant input, or a branch that is not taken.
    read = (value for node in match.nodes for value in node.inputs if value not in match.ports)
    inside = set(match.nodes)
    fixed = list(dict.fromkeys(x for x in read if x.node not in inside and x.given is None))
    inputs = [*match.ports, *fixed]

    def forward(values: dict[Value, Any]) -> tuple[Any, list[Any]]:
        wanted = [match.result.value, *(node.outputs[0] for node in match.nodes)]
        result, *outputs = evaluate(match.nodes, list(values), wanted, list(values.values()))
        return result, outputs

    def both(cotangent: Any, *arrays: Any) -> list[Any]:
        ports = dict(zip(inputs, arrays, strict=True))
        _, pullback, outputs = jax.vjp(
            lambda *varied: forward(ports | dict(zip(floats, varied, strict=True))),
            *(ports[port] for port in floats),
            has_aux=True,
        )
        return [*pullback(cotangent), *outputs]

    cotangent = match.result.value.aval.to_ct_aval()
    with match.result.node.equation.ctx.manager:
        jaxpr = jax.make_jaxpr(both)(cotangent, *(value.aval for value in inputs))
    return Graph(jaxpr, [None] * (1 + len(match.ports)) + [value.constant for value in fixed])


class _Search:
    """Looks up the values of a differentiated match in the program, from the inputs onward."""

    def __init__(self, match: Match, expected: Graph) -> None:
        self.match = match
        self.cotangent, *ports = expected.inputs[: 1 + len(match.ports)]
        floats = [port for port in match.ports if port.dtype in FLOATS]
        self.gradients = dict(zip(floats, expected.outputs, strict=False))
        forward = [*ports, *expected.outputs[len(floats) :]]
        originals = [*match.ports, *(node.outputs[0] for node in match.nodes)]
        # The program may compute one value several times.
        self.known: dict[Value, list[Value]] = collections.defaultdict(list)
        for value, original in zip(forward, originals, strict=True):
            self.known[value] += _repeats_of(original)

        self.linear: list[Node] = []
        self.dependent = {self.cotangent}
        for node in expected.nodes:
            if not self.dependent.isdisjoint(node.inputs):
                self.linear.append(node)
                self.dependent.update(node.outputs)
            elif node.outputs[0] not in self.known:
                self._look_up(node, self.known)

    def beside_forward(self) -> Iterator[Value | None]:
        """What the program combines with the forward values, as the cotangent is expected to be."""
        anchors = [(n, x) for n in self.linear for v in n.inputs for x in self.known.get(v, ())]
        # A shared weight also leads to the backward passes of its other uses, so it goes last.
        for node, anchor in sorted(anchors, key=lambda pair: len(pair[1].users)):
            place = self._linear_place(node)
            for user in anchor.live_users:
                if _is_twin(user, node):
                    yield self._traced_back(node.inputs[place], user.inputs[place])

    def operands_among(self, program: Graph) -> Iterator[Value]:
        """What goes into any equation of the kind that is expected to read the cotangent."""
        first = self.linear[0]
        for node in program.nodes:
            if node.is_live and node.kind == first.kind:
                yield node.inputs[self._linear_place(first)]

    def _linear_place(self, node: Node) -> int:
        return next(i for i, value in enumerate(node.inputs) if value in self.dependent)

    def _traced_back(self, expected: Value, found: Value) -> Value | None:
        while expected.node:
            if found.node is None or found.kind != expected.kind:
                return None
            place = self._linear_place(expected.node)
            expected, found = expected.node.inputs[place], found.node.inputs[place]
        return found

    def starting_from(self, cotangent: Value) -> Backward:
        known = collections.defaultdict(list, self.known)
        known[self.cotangent] = [cotangent]
        for node in self.linear:
            self._look_up(node, known)

        gradients, unsummed = {}, {}
        for port, expected in self.gradients.items():
            if expected.kind == SUM:
                options = self._sums_with(terms_of(expected), known)
            elif expected in self.dependent and expected is not self.cotangent:
                options = (Gradient(x, []) for x in known[expected] if x.live_users)
            else:
                continue
            for gradient in itertools.islice(options, 1):
                if gradient.value.position > self.match.result.value.position:
                    gradients[port] = gradient
            while expected.node and (expected.kind == "reduce_sum" or expected.source):
                expected = expected.source or expected.node.inputs[0]
            if port not in gradients and expected.kind == "mul" and known[expected]:
                unsummed[port] = known[expected][0]
        return Backward(cotangent, gradients, set().union(*known.values()), unsummed)

    def _look_up(self, node: Node, known: dict[Value, list[Value]]) -> None:
        if node.kind == SUM:
            sums = self._sums_with(terms_of(node.outputs[0]), known)
            whole = (total for total, terms in sums if len(terms) == len(terms_of(total)))
            known[node.outputs[0]] = list(whole)
            return
        anchors = (known.get(x, []) for x in node.inputs if x.constant is None)
        rarest = min(anchors, key=lambda found: sum(len(x.users) for x in found), default=[])
        twins = [
            user
            for user in dict.fromkeys(user for found in rarest for user in found.users)
            if _is_twin(user, node)
            and all(_is(x, y, known) for x, y in zip(node.inputs, user.inputs, strict=True))
        ]
        for place, output in enumerate(node.outputs):
            known[output] = [twin.outputs[place] for twin in twins]

    @staticmethod
    def _sums_with(terms: Sequence[Value], known: dict[Value, list[Value]]) -> Iterator[Gradient]:
        """The program's sums that have all of `terms`, in whatever order and company."""
        users = (user for first in known.get(terms[0], ()) for user in first.live_users)
        for total in dict.fromkeys(total_of(user) for user in users if user.kind == SUM):
            left, taken = terms_of(total), []
            for term in terms:
                if found := next((x for x in left if x in known.get(term, ())), None):
                    left.remove(found)
                    taken.append(found)
            if len(taken) == len(terms):
                yield Gradient(total, taken)


def _repeats_of(value: Value) -> list[Value]:
    """`value`, and its equals: vmap broadcasts an unmapped operand anew for each use."""
    if value.node is None or value.kind != "broadcast_in_dim" or value.source is None:
        return [value]
    return [user.outputs[0] for user in value.source.users if _is_twin(user, value.node)] or [value]


def _is_twin(a: Node, b: Node) -> bool:
    return a.kind == b.kind and len(a.inputs) == len(b.inputs) and a.operation == b.operation


def _same_type(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and a.dtype == b.dtype)


def _is(expected: Value, found: Value, known: dict[Value, list[Value]]) -> bool:
    if expected.constant is None or found.constant is None:
        return found in known.get(expected, ())
    return _same_type(expected.aval, found.aval) and expected.constant == found.constant


def add(addition: Node, *terms: Any) -> list[Any]:
    """The sum of `terms`, by the primitive of a node that is a `SUM`."""
    return [functools.reduce(addition.equation.primitive.bind, terms)]
