"""Encloses recurrent scans in regions, in which products are batched and weights packed."""

from typing import Any

from jprim.core.jaxprs import Equation, Jaxpr, Parts
from jprim.graph import Graph, Node, bodies, equations
from jprim.passes import regions
from jprim.passes.fixed import FixedValues
from jprim.passes.fusion.packing import Storage
from jprim.passes.loops import recurrences
from jprim.passes.specialization import Specialization

# A loop's weights are packed before it if they have no more bytes than this. Larger ones do not
# stay in the cache, so a packed copy would cost memory and gain little.
_MOST_PACKED = 2**22


def rearrange_loops(graph: Graph) -> Graph:
    if not regions.may_be_rewritten():
        return graph
    loops = {x for x in graph.live_nodes if x.kind == "scan" and _is_recurrent(x)}
    for node in loops:
        regions.enclose(graph, [node], _RECURRENCE)

    def holds_scan(node: Node) -> bool:
        return node not in loops and equations.holds(node.equation, _is_scan)

    return bodies.rewritten(graph, bodies.once(_rearranged_body), holds_scan)


def _rearranged_body(body: Jaxpr, _: Any) -> Jaxpr:
    return bodies.edited(body, rearrange_loops)


def _is_scan(equation: Equation) -> bool:
    return bool(equation.primitive.name == "scan")


def _is_product(equation: Equation) -> bool:
    return equation.primitive.name in recurrences.KINDS


def _is_recurrent(scan: Node) -> bool:
    has_products = equations.holds(scan.equation, _is_product)
    return has_products and recurrences.Body.of(scan.equation) is not None


def _rearranged(graph: Graph) -> Graph:
    """The loop's constants are its fixed values."""
    scan = graph.nodes[-1]
    body, table = recurrences.Body.of(scan.equation), FixedValues(runs_once=False)
    constants = set(Parts.of(scan.equation, scan.inputs).constants)
    known = [table.input(x.aval) if x in constants else None for x in graph.inputs]
    packs = body is not None and sum(x.bytes for x in body.weights) <= _MOST_PACKED
    return Specialization(table, Storage(packs=packs)).run(graph, known)


_RECURRENCE = regions.Kind(_rearranged, rearrange_loops, helps_gradients=True)
