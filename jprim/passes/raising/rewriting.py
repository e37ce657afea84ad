"""Choosing which matches to raise, and putting their replacements into the graph."""

import collections
import contextlib
import dataclasses
import functools
import heapq
import itertools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import InconclusiveDimensionOperation

from jprim.core import jaxprs, settings
from jprim.core.call import REGISTRY, pick
from jprim.core.jaxprs import Jaxpr
from jprim.graph import FLOATS, PRODUCTS, Graph, Node, Value, ancestors, equations, holds
from jprim.graph.graph import traced
from jprim.passes.raising import backward, matcher, memory, misses, pairs, vmapped
from jprim.passes.raising.backward import SUM, Backward
from jprim.passes.raising.layout import Mismatch, require
from jprim.passes.raising.match import Match, Placed
from jprim.passes.raising.pattern import NEAR_MISS, Pattern
from jprim.passes.raising.patterns import PATTERNS
from jprim.passes.raising.raised import Raised, calls_in, raised
from jprim.passes.raising.screening import Screen
from jprim.passes.selection import Selection

_USED_ELSEWHERE = "a value inside it is used elsewhere, or by a backward pass that was not found"
_OWN_FAULT = (
    "jprim: recompose has a fault in its pattern {}. That code runs as it was written, "
    "so results are right. Please report this."
)


class _Raising(NamedTuple):
    match: Match
    # From `ports` to `results`: the match's own result, and then the inner values that it offers.
    replacement: Jaxpr
    ports: list[Value]
    results: list[Value]
    wins_on: tuple[str, ...] | None
    copies: Sequence[vmapped.Copies] = ()
    backward: Backward | None = None


def raise_patterns(graph: Graph, selection: Selection) -> None:
    """Splices ops in for the values that they can compute."""
    plan, faults = _Plan(graph, selection), []
    # Larger ones go first, so that attention takes its softmax, and a dense layer its bias. Among
    # equals the earlier does, so that a product takes the products of its backward pass.
    queue: list[tuple[int, tuple[int, int], int, Pattern, Match, Iterator[Match]]] = []
    tickets = itertools.count()

    @contextlib.contextmanager
    def contained(pattern: Pattern) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            faults.append(f"{pattern.replace.__name__} ({type(error).__name__}: {error})")

    def enqueue(pattern: Pattern, matches: Iterator[Match]) -> None:
        for match in itertools.islice(filter(_lies_in_one_body, matches), 1):
            size = len({value.base for value in match.computed})
            position = match.result.value.base.position, -match.result.value.position
            heapq.heappush(queue, (-size, position, next(tickets), pattern, match, matches))

    results = [node.outputs[0] for node in graph.nodes if _may_end_a_match(node)]
    # A backward pass is found from its forward one. Only its products may be layers of their own.
    forward = [x for x in results if x.node and not _is_transposed(x.node)]
    screen = Screen()
    for pattern in PATTERNS:
        if not graph.kinds.isdisjoint(pattern.needs):
            example = functools.cache(pattern.traced)
            for result in forward if pattern.needs.isdisjoint(PRODUCTS) else results:
                with contained(pattern):
                    enqueue(pattern, matcher.matches(example(), result, screen))

    while queue:
        *_, pattern, match, others = heapq.heappop(queue)
        with contained(pattern):
            if match.result.value not in plan.claimed and not plan.add(pattern, match):
                enqueue(pattern, others)
    if faults:
        warnings.warn(_OWN_FAULT.format(faults[0]), RuntimeWarning, stacklevel=1)
    plan.report_misses()
    plan.apply()


def _lies_in_one_body(match: Match) -> bool:
    """An op must not move work from one loop of a pair into the other."""
    return len({pairs.half_of(x.node) for x in match.computed if x.node}) <= 1


def _is_transposed(node: Node) -> bool:
    """Whether JAX made a node by transposing, as the scopes that it names for profiles say."""
    scopes = (x.source_info.name_stack for x in (*node.callers, node.equation))
    text = "/".join(map(str, scopes))
    return "transpose(" in text and "rematted" not in text


def _may_end_a_match(node: Node) -> bool:
    if len(node.outputs) != 1:
        return False
    (value,) = node.outputs
    if value.dtype not in FLOATS or value.aval.weak_type or value.constant is not None:
        return False
    if value.source is None or equations.transparent_body(node.equation):
        return True
    # A final rounding is taken along, so that the op works on half types from end to end.
    return not holds(value.dtype, value.source.dtype)


class _Plan:
    """The matches that are raised. No two of them share a computation."""

    def __init__(self, graph: Graph, selection: Selection) -> None:
        self.graph, self.selection = graph, selection
        self.raisings: list[_Raising] = []
        self.claimed: set[Value] = set()
        # For the sums that lose terms to an op's gradient, the terms that are left.
        self.sums: dict[Value, list[Value]] = {}
        self.finder = backward.Finder(graph)
        # Each with its op's name and the reason, which is empty if it is not worth telling.
        self.refused: list[tuple[Pattern, Match, str, str]] = []
        self.owners: dict[Value, int] = {}
        self.covered: dict[Pattern, set[Value]] = collections.defaultdict(set)

    def add(self, pattern: Pattern, match: Match) -> bool:
        """Raises a match if the op fits, and nothing else needs the values inside it."""
        if not self.claimed.isdisjoint(match.computed):
            return False
        try:
            raising = _raising(pattern, match, {})
        except Mismatch as mismatch:
            self.refused.append((pattern, match, pattern.replace.__name__, str(mismatch)))
            return False
        if not self._is_selected(raising.replacement):
            return False
        found = self._backward_of(match)
        raising = raising._replace(backward=found)
        if not (found or match.result.node.is_live):
            return False
        if found and found.unsummed and _leaves_work_behind(raising):
            with contextlib.suppress(Mismatch):
                raising = _for_each_example(self.graph, pattern, match, found)
                found = raising.backward
        reasons = (
            name.removeprefix(NEAR_MISS) for name in match.inner if name.startswith(NEAR_MISS)
        )
        if reason := next(reasons, _USED_ELSEWHERE * _leaves_work_behind(raising)):
            call = calls_in(raising.replacement)[0]
            self.refused.append((pattern, match, call.original.op.name, reason))
            return False

        self.covered[pattern].update(match.computed)
        self.owners.update(dict.fromkeys(match.computed, len(self.raisings)))
        self.raisings.append(raising)
        self.claimed.update(match.computed)
        if found:
            self._claim_gradients(found)
        return True

    def _backward_of(self, match: Match) -> Backward | None:
        try:
            return next(filter(None, map(self._unclaimed, self.finder.candidates(match))), None)
        except Exception as error:
            # If JAX cannot type the gradient of these equations, the program does not hold it.
            if _is_typing_error(error):
                return None
            raise

    def _claim_gradients(self, found: Backward) -> None:
        for total, terms in found.gradients.values():
            if terms and total not in self.sums:
                self.sums[total] = backward.terms_of(total)
            for term in terms:
                self.sums[total].remove(term)
            if not terms:
                # What a gradient is a view of goes with it, unless that is the cotangent itself.
                is_passed_on = total.base is found.cotangent.base
                self.claimed.update([total] if is_passed_on else total.views())

    def _is_selected(self, replacement: Jaxpr) -> bool:
        return all(map(self.selection, calls_in(replacement)))

    def _unclaimed(self, found: Backward) -> Backward | None:
        """`found` without the gradients that another op computes, or None if that is all."""
        gradients: dict[Value, backward.Gradient] = {}
        for port, (total, terms) in found.gradients.items():
            left = collections.Counter(self.sums.get(total, terms))
            for other in gradients.values():
                left.subtract(other.terms if other.value is total else ())
            if total not in self.claimed and collections.Counter(terms) <= left:
                gradients[port] = found.gradients[port]
        return found._replace(gradients=gradients) if gradients else None

    def report_misses(self) -> None:
        """Reports each place once, unless it was raised after all."""
        for pattern, match, op, reason in self.refused:
            owners = {self.owners.get(value) for value in match.computed}
            # One larger op may have taken it, or the gradient of one.
            is_raised = len(owners) == 1 and match.result.value in self.claimed
            # Nor is much lost if an op has taken all but the last equation.
            last = match.result.value.base
            earlier = {self.owners.get(x) for x in match.computed if x.base is not last}
            is_raised |= len(earlier) == 1 and None not in earlier
            if not match.result.node.is_live:
                continue
            if reason and not is_raised and self.covered[pattern].isdisjoint(match.computed):
                self.covered[pattern].update(match.computed)
                misses.report(op, reason, match.result.node)

    def apply(self) -> None:
        budget = memory.Budget(self.graph)
        fitting = [budget.allows([*x.ports, x.results[0]]) for x in self.raisings]
        for raising, fits in zip(self.raisings, fitting, strict=True):
            if not fits:
                raising = raising._replace(wins_on=())
            at = raising.match.result.node
            with at.equation.ctx.manager:
                op, operands = _raised(self.graph, raising)
            if raising.backward is None:
                self.graph.replace(raising.results, self.graph.add(op.bind, operands, at))
            else:
                self._apply_with_gradient(raising, raising.backward, op, operands)
        for total, terms in self.sums.items():
            assert total.node
            self.graph.splice(functools.partial(backward.add, total.node), terms, total.node)

    def _apply_with_gradient(
        self, raising: _Raising, found: Backward, op: Raised, operands: list[Value]
    ) -> None:
        graph, at = self.graph, raising.match.result.node
        gradients = [found.gradients[x] for x in operands if x in found.gradients]
        with at.equation.ctx.manager:
            halves = op.linearized(tuple(x in found.gradients for x in operands))
            outputs, linear = graph.add(halves.forward.bind, operands, at), halves.linear
            known = pick([*operands, *outputs], linear.used[: -len(gradients)])
            is_linear = (False,) * len(known) + (True,) * len(gradients)
            is_reached = (True,) + (False,) * (len(linear.raised.out_avals) - 1)
            pullback = linear.raised.transposed(is_linear, is_reached)
        graph.replace(raising.results, outputs[: halves.count])
        place = next(iter(found.gradients.values())).value.node
        assert place
        results = graph.add(pullback, [found.cotangent, *known], place)
        for (total, terms), result in zip(gradients, results, strict=True):
            if terms:
                self.sums[total].append(result)
            else:
                graph.replace([total], [result])


def _raised(graph: Graph, raising: _Raising) -> tuple[Raised, list[Value]]:
    """The match's equations and its op as one, with its operands: the ports and any others."""
    match, copies = raising.match, {x.placed.value: x for x in raising.copies}
    inputs = [copies[x].use if x in copies else x for x in raising.ports]
    inside = ancestors([match.result.node], inputs, Node.inputs_that_matter)
    read = (x for node in sorted(inside, key=lambda node: node.position) for x in node.inputs)
    # Such as a scan's constant, or the branch that a select does not take.
    outer = (x for x in read if x.node not in inside and (x.given is None or x.constant is None))
    others = [x for x in dict.fromkeys(outer) if x not in inputs]
    written = graph.part([*inputs, *others], raising.results)
    operands = [*raising.ports, *others]

    def from_copies(*arrays: Any) -> list[Any]:
        given = zip(operands, arrays, strict=True)
        return written(*(copies[x].as_used(array) if x in copies else array for x, array in given))

    ops = Graph(raising.replacement)
    ops.inputs += [Value(x.aval) for x in others]
    plain = traced(from_copies, [x.aval for x in operands]) if copies else written
    return raised(plain, ops, raising.wins_on), operands


def _for_each_example(graph: Graph, pattern: Pattern, match: Match, found: Backward) -> _Raising:
    """The op with a copy of some parameters for each example, as under `vmap(grad(...))`."""
    copies = {port: vmapped.spread(graph, match, port, x) for port, x in found.unsummed.items()}
    gradients = found.gradients | {
        x.placed.value: backward.Gradient(x.gradient, []) for x in copies.values()
    }
    values = {*found.values, *(total for total, _ in gradients.values())}
    raising = _raising(pattern, match, {port: x.placed for port, x in copies.items()})
    found = found._replace(gradients=gradients, values=values)
    return raising._replace(copies=list(copies.values()), backward=found)


def _raising(pattern: Pattern, match: Match, stand_ins: dict[Value, Placed]) -> _Raising:
    """The op in the match's place, traced. Raises Mismatch unless it gives the same types."""
    equation = match.result.node.equation
    nodes = filter(None, (value.node for value in match.computed))
    require(all(equations.in_same_context(node.equation, equation) for node in nodes))
    operands = {name: stand_ins.get(x.value, x) for name, x in match.operands.items()}
    ports, results = list(dict.fromkeys(x.value for x in operands.values())), [match.result.value]

    def replace(*inputs: Any) -> list[Any]:
        arrays = {name: inputs[ports.index(x.value)] for name, x in operands.items()}
        # The tracers go into a copy, since they must not outlive their trace.
        copy = dataclasses.replace(match, operands=operands, arrays=arrays, offers={})
        result = match.like(match.result, *pattern.replace(copy))
        match.wins_on = copy.wins_on
        offered = {
            placed.value: match.like(placed, *offer)
            for name, offer in copy.offers.items()
            for placed in match.inner[name]
            if _can_be_offered(match, placed.value)
        }
        results.extend(offered)
        return [result, *offered.values()]

    try:
        with equation.ctx.manager, settings.default_semantics():
            jaxpr = jax.make_jaxpr(replace)(*(port.aval for port in ports))
    except Exception as error:
        if _is_refusal(error):
            raise Mismatch(str(error).partition(": ")[2].rstrip(".")) from None
        require(not _is_typing_error(error), "the op cannot take its shardings or symbolic sizes")
        raise
    wanted = [value.aval for value in results]
    require(list(jaxpr.out_avals) == wanted, "the op's result has another type or sharding")
    return _Raising(match, jaxprs.without_dead_code(jaxpr), ports, results, match.wins_on)


def _can_be_offered(match: Match, value: Value) -> bool:
    """Whether an inner value is wanted outside, and none of the op's operands waits for it."""
    views = (view for view in match.computed if view.base is value)
    is_wanted = not {user for view in views for user in view.live_users} <= set(match.nodes)
    return is_wanted and all(port.base.position < value.position for port in match.ports)


def _leaves_work_behind(raising: _Raising) -> bool:
    """Whether some of the match's equations would still have to run, for other users."""
    match, found = raising.match, raising.backward
    gradients = list(found.gradients.values()) if found else []
    replaced = {*raising.results, *(total for total, terms in gradients if not terms)}
    inside = {*match.computed, *(found.values if found else ())}
    removed = {(total, term) for total, terms in gradients for term in terms}

    # A view of what the op computes costs nothing.
    pending = [value for value in match.computed if replaced.isdisjoint(value.views())]
    seen = {*match.computed, *replaced}
    while pending:
        value = pending.pop()
        for user in value.live_users:
            outputs = [backward.total_of(user)] if user.kind == SUM else user.outputs
            if outputs and (outputs[0], value) in removed:
                continue
            if not outputs or not inside.issuperset(outputs):
                return True
            pending += [output for output in outputs if output not in seen]
            seen.update(outputs)
    return False


def _is_typing_error(error: Exception) -> bool:
    """Whether `error` is JAX's for shardings that do not combine, or for undecidable sizes."""
    return (
        isinstance(error, InconclusiveDimensionOperation)
        or type(error).__name__ == "ShardingTypeError"
    )


def _is_refusal(error: Exception) -> bool:
    """Whether an op's shape rule has refused an option that it lacks, such as negative padding."""
    return isinstance(error, ValueError) and str(error).partition(": ")[0] in REGISTRY
