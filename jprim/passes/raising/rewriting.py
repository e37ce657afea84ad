"""Choosing which sites to raise, and putting their replacements into the graph."""

import collections
import contextlib
import dataclasses
import functools
import heapq
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import InconclusiveDimensionOperation, jaxpr_as_fun

from jprim.core import jaxprs, settings
from jprim.core.call import REGISTRY, call_of
from jprim.core.jaxprs import Jaxpr
from jprim.graph import equations
from jprim.graph import graph as graphs
from jprim.graph.graph import FLOATS, Graph, Node, Value, holds
from jprim.passes import walk
from jprim.passes.raising import backward, matcher, members, misses
from jprim.passes.raising.backward import SUM, Backward
from jprim.passes.raising.layout import Mismatch, require
from jprim.passes.raising.pattern import NEAR_MISS, Pattern
from jprim.passes.raising.patterns import PATTERNS
from jprim.passes.raising.screening import Screen
from jprim.passes.raising.site import Placed, Site
from jprim.passes.selection import Selection

_USED_ELSEWHERE = "a value inside it is used elsewhere, or by a backward pass that was not found"
_OWN_FAULT = (
    "jprim: recompose has a fault in its pattern {}. That code runs as it was written, "
    "so results are right. Please report this."
)


class _Raising(NamedTuple):
    site: Site
    # From `ports` to `results`: the site's own result, and then the inner values that it offers.
    replacement: Jaxpr
    ports: list[Value]
    results: list[Value]
    backward: Backward | None = None


def raise_patterns(graph: Graph, selection: Selection) -> bool:
    """Gives the values that ops can compute new nodes, and says whether there were any."""
    plan, faults = _Plan(graph, selection), []
    # Larger sites go first, so that attention takes its softmax, and a dense layer its bias. Among
    # equals the earlier does, so that a product takes the products of its backward pass.
    queue: list[tuple[int, tuple[int, int], int, Pattern, Site, Iterator[Site]]] = []
    tickets = itertools.count()

    @contextlib.contextmanager
    def contained(pattern: Pattern) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            faults.append(f"{pattern.replace.__name__} ({type(error).__name__}: {error})")

    def enqueue(pattern: Pattern, sites: Iterator[Site]) -> None:
        for site in itertools.islice(sites, 1):
            size = len({value.base for value in site.computed})
            position = site.result.value.base.position, -site.result.value.position
            heapq.heappush(queue, (-size, position, next(tickets), pattern, site, sites))

    results = [node.outputs[0] for node in graph.nodes if _may_end_a_site(node)]
    screen = Screen()
    for pattern in PATTERNS:
        if not graph.kinds.isdisjoint(pattern.needs):
            example = functools.cache(pattern.traced)
            for result in results:
                with contained(pattern):
                    enqueue(pattern, matcher.sites(example(), result, screen))

    while queue:
        *_, pattern, site, others = heapq.heappop(queue)
        with contained(pattern):
            if site.result.value not in plan.claimed and not plan.add(pattern, site):
                enqueue(pattern, others)
    if faults:
        warnings.warn(_OWN_FAULT.format(faults[0]), RuntimeWarning, stacklevel=1)
    plan.report_misses()
    plan.apply()
    for raising in plan.raisings:
        calls = filter(None, map(call_of, walk.equations(raising.replacement)))
        suffixes = ("", "_grad") if raising.backward else ("",)
        graph.kinds.update(call.op.primitive.name + end for call in calls for end in suffixes)
    return bool(plan.raisings)


def _may_end_a_site(node: Node) -> bool:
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
    """The sites that are raised. No two of them share a computation."""

    def __init__(self, graph: Graph, selection: Selection) -> None:
        self.selection = selection
        self.raisings: list[_Raising] = []
        self.claimed: set[Value] = set()
        # For the sums that lose terms to an op's gradient, the terms that are left.
        self.sums: dict[Value, list[Value]] = {}
        self.finder = backward.Finder(graph)
        # Each with its op's name and the reason, which is empty if it is not worth telling.
        self.refused: list[tuple[Pattern, Site, str, str]] = []
        self.owners: dict[Value, int] = {}
        self.covered: dict[Pattern, set[Value]] = collections.defaultdict(set)

    def add(self, pattern: Pattern, site: Site) -> bool:
        """Raises a site if the op fits, and nothing else needs the values inside it."""
        if not self.claimed.isdisjoint(site.computed):
            return False
        try:
            raising = _raising(pattern, site, {})
        except Mismatch as mismatch:
            self.refused.append((pattern, site, pattern.replace.__name__, str(mismatch)))
            return False
        if not self._is_selected(raising.replacement):
            return False
        found = next(filter(None, map(self._unclaimed, self.finder.candidates(site))), None)
        raising = raising._replace(backward=found)
        if not (found or site.result.node.is_live):
            return False
        if found and found.unsummed and _leaves_work_behind(raising):
            with contextlib.suppress(Mismatch):
                raising = _for_each_example(pattern, site, found)
                found = raising.backward
        reasons = (
            name.removeprefix(NEAR_MISS) for name in site.inner if name.startswith(NEAR_MISS)
        )
        if reason := next(reasons, _USED_ELSEWHERE * _leaves_work_behind(raising)):
            call = next(filter(None, map(call_of, walk.equations(raising.replacement))))
            self.refused.append((pattern, site, call.original.op.name, reason))
            return False

        self.covered[pattern].update(site.computed)
        self.owners.update(dict.fromkeys(site.computed, len(self.raisings)))
        self.raisings.append(raising)
        self.claimed.update(site.computed)
        if found:
            self._claim_gradients(found)
        return True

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
        return all(map(self.selection, filter(None, map(call_of, walk.equations(replacement)))))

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
        for pattern, site, op, reason in self.refused:
            owners = {self.owners.get(value) for value in site.computed}
            # One larger op may have taken it, or the gradient of one.
            is_raised = len(owners) == 1 and site.result.value in self.claimed
            # Nor is much lost if an op has taken all but the last equation.
            last = site.result.value.base
            earlier = {self.owners.get(x) for x in site.computed if x.base is not last}
            is_raised |= len(earlier) == 1 and None not in earlier
            if not site.result.node.is_live:
                continue
            if reason and not is_raised and self.covered[pattern].isdisjoint(site.computed):
                self.covered[pattern].update(site.computed)
                misses.report(op, reason, site.result.node)

    def apply(self) -> None:
        for raising in self.raisings:
            site, found = raising.site, raising.backward
            fn = jaxpr_as_fun(raising.replacement)
            if found is None:
                graphs.replace(site.result.node, fn, raising.ports, raising.results)
                continue
            pullback, varied = Value(None), [raising.ports.index(port) for port in found.gradients]
            forward = functools.partial(_with_pullback, fn, varied)
            graphs.replace(site.result.node, forward, raising.ports, [*raising.results, pullback])
            outputs = [Value(x.aval) if terms else x for x, terms in found.gradients.values()]
            place = next(iter(found.gradients.values())).value.node
            graphs.replace(place, lambda back, x: back(x), [pullback, found.cotangent], outputs)
            for (total, terms), output in zip(found.gradients.values(), outputs, strict=True):
                if terms:
                    self.sums[total].append(output)
        for total, terms in self.sums.items():
            assert total.node
            graphs.replace(total.node, functools.partial(backward.add, total.node), terms, [total])


def _for_each_example(pattern: Pattern, site: Site, found: Backward) -> _Raising:
    """The op with a copy of some parameters for each example, as under `vmap(grad(...))`."""
    copies, gradients = {}, dict(found.gradients)
    for port, terms in found.unsummed.items():
        copies[port], total = members.spread(site, port, terms)
        gradients[copies[port].value] = backward.Gradient(total, [])
    values = {*found.values, *(total for total, _ in gradients.values())}
    found = found._replace(gradients=gradients, values=values)
    return _raising(pattern, site, copies)._replace(backward=found)


def _raising(pattern: Pattern, site: Site, stand_ins: dict[Value, Placed]) -> _Raising:
    """The op in the site's place, traced. Raises Mismatch unless it gives the same types."""
    equation = site.result.node.equation
    nodes = filter(None, (value.node for value in site.computed))
    require(all(equations.in_same_context(node.equation, equation) for node in nodes))
    operands = {name: stand_ins.get(x.value, x) for name, x in site.operands.items()}
    ports, results = list(dict.fromkeys(x.value for x in operands.values())), [site.result.value]

    def replace(*inputs: Any) -> list[Any]:
        arrays = {name: inputs[ports.index(x.value)] for name, x in operands.items()}
        # The tracers go into a copy, since they must not outlive their trace.
        traced = dataclasses.replace(site, operands=operands, arrays=arrays, offers={})
        result = site.like(site.result, *pattern.replace(traced))
        offered = {
            placed.value: site.like(placed, *offer)
            for name, offer in traced.offers.items()
            for placed in site.inner[name]
            if _can_be_offered(site, placed.value)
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
    return _Raising(site, jaxprs.without_dead_code(jaxpr), ports, results)


def _can_be_offered(site: Site, value: Value) -> bool:
    """Whether an inner value is wanted outside, and none of the op's operands waits for it."""
    views = (view for view in site.computed if view.base is value)
    is_wanted = not {user for view in views for user in view.live_users} <= set(site.nodes)
    return is_wanted and all(port.base.position < value.position for port in site.ports)


def _leaves_work_behind(raising: _Raising) -> bool:
    """Whether some of the site's equations would still have to run, for the sake of other users."""
    site, found = raising.site, raising.backward
    gradients = list(found.gradients.values()) if found else []
    replaced = {*raising.results, *(total for total, terms in gradients if not terms)}
    inside = {*site.computed, *(found.values if found else ())}
    removed = {(total, term) for total, terms in gradients for term in terms}

    # A view of what the op computes costs nothing.
    pending = [value for value in site.computed if replaced.isdisjoint(value.views())]
    seen = {*site.computed, *replaced}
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


def _with_pullback(fn: Callable[..., Any], varied: Sequence[int], *arrays: Any) -> list[Any]:
    def of_varied(*values: Any) -> tuple[Any, list[Any]]:
        changed = dict(zip(varied, values, strict=True))
        result, *offered = fn(*(changed.get(place, x) for place, x in enumerate(arrays)))
        return result, offered

    result, pullback, offered = jax.vjp(of_varied, *(arrays[i] for i in varied), has_aux=True)
    return [result, *offered, pullback]


def _is_typing_error(error: Exception) -> bool:
    """Whether `error` is JAX's for shardings that do not combine, or for undecidable sizes."""
    return (
        isinstance(error, InconclusiveDimensionOperation)
        or type(error).__name__ == "ShardingTypeError"
    )


def _is_refusal(error: Exception) -> bool:
    """Whether an op's shape rule has refused an option that it lacks, such as negative padding."""
    return isinstance(error, ValueError) and str(error).partition(": ")[0] in REGISTRY
