"""Raising the layers of a scan that has been differentiated already.

Its backward pass is a second scan, which reads inner values that the first has stacked. So the two
bodies are joined and raised as one graph, which is then cut in two again.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import jaxpr_as_fun

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.jaxprs import Parts
from jprim.graph import graph as graphs
from jprim.graph.graph import Graph, Node, Value
from jprim.passes.evaluation import Rebind, read, run_nodes


def raise_with_backward_passes(
    graph: Graph, raise_in: Callable[[Graph], Any], rebind: Rebind
) -> None:
    scans = [x for x in graph.nodes if x.kind == "scan" and x.is_live and not x.equation.effects]
    unpaired = set(scans)
    for backward in scans:
        for value in Parts.of(backward.equation, backward.inputs).stacked:
            forward = value.node
            if forward in unpaired and backward in unpaired and _undoes(backward, forward, value):
                unpaired -= {forward, backward}
                _Pair(forward, backward).raise_together(raise_in, rebind)


def _undoes(backward: Node, forward: Node, value: Value) -> bool:
    is_stacked = value in forward.outputs[_compat.scan_counts(forward.equation)[1] :]
    return is_stacked and backward.params["reverse"] != forward.params["reverse"]


class _Pair:
    def __init__(self, forward: Node, backward: Node) -> None:
        self.forward, self.backward = forward, backward
        first, second = (Parts.of(scan.equation, scan.inputs) for scan in (forward, backward))
        self.carried = len(first.carried)
        per_step = {*first.stacked, *forward.outputs[self.carried :]}
        # For each operand of the second body: is it a value that the first has on the same step?
        self.is_shared = [
            *(value in first.constants for value in second.constants),
            *(False for _ in second.carried),
            *(value in per_step for value in second.stacked),
        ]
        own = {x for x, flag in zip(backward.inputs, self.is_shared, strict=True) if not flag}
        self.kept = [
            place
            for place, value in enumerate(forward.outputs)
            if place < self.carried or value in own or set(value.live_users) - {backward}
        ]

    def raise_together(self, raise_in: Callable[[Graph], Any], rebind: Rebind) -> None:
        joined = self._joined()
        raise_in(joined)
        halves = _Halves(self._traced(joined, rebind), self.forward, self.backward, len(self.kept))
        saved, kept = Value(None), [self.forward.outputs[place] for place in self.kept]
        graphs.replace(self.forward, halves.run_forward, self.forward.inputs, [saved, *kept])
        pairs = zip(self.backward.inputs, self.is_shared, strict=True)
        # The second body does not read its shared operands, so anything can stand in for them.
        operands = [Value(None) if flag else value for value, flag in pairs]
        graphs.replace(
            self.backward, halves.run_backward, [saved, *operands], self.backward.outputs
        )

    def _joined(self) -> Graph:
        """One step of both scans, from the operands of both bodies. Each body is a jit call."""
        forward, backward = self.forward, self.backward
        bodies = [scan.params["jaxpr"] for scan in (forward, backward)]
        count, fixed = (
            len(forward.inputs),
            len(Parts.of(backward.equation, backward.inputs).constants),
        )

        def both(*arrays: Any) -> list[Any]:
            outputs = jax.jit(jaxpr_as_fun(bodies[0]))(*arrays[:count])
            values, first = (
                Parts.of(forward.equation, forward.inputs),
                Parts.of(forward.equation, arrays[:count]),
            )
            constants = dict(zip(values.constants, first.constants, strict=True))
            per_step = dict(
                zip(
                    [*values.stacked, *forward.outputs[self.carried :]],
                    [*first.stacked, *outputs[self.carried :]],
                    strict=True,
                )
            )
            operands = [
                (constants if place < fixed else per_step)[value]
                if self.is_shared[place]
                else array
                for place, (value, array) in enumerate(
                    zip(backward.inputs, arrays[count:], strict=True)
                )
            ]
            return [
                *(outputs[place] for place in self.kept),
                *jax.jit(jaxpr_as_fun(bodies[1]))(*operands),
            ]

        known = [
            value.constant if place < _compat.scan_counts(scan.equation)[0] else None
            for scan in (forward, backward)
            for place, value in enumerate(scan.inputs)
        ]
        with forward.equation.ctx.manager:
            jaxpr = jax.make_jaxpr(both)(*bodies[0].in_avals, *bodies[1].in_avals)
        self._first_call = _compat.opened(jaxpr).eqns[0]
        return Graph(jaxpr, known)

    def _traced(self, joined: Graph, rebind: Rebind) -> Graph:
        """With ops as equations. The last output is only a mark, made between the two halves."""
        nodes = joined.schedule()
        early = graphs.ancestors(
            x for x in nodes if (*x.callers, x.equation)[0] is self._first_call
        )

        def run(*inputs: Any) -> list[Any]:
            arrays = dict(zip(joined.inputs, inputs, strict=True))
            run_nodes((node for node in nodes if node in early), arrays, rebind)
            mark = lax.iota(np.int32, 2)
            run_nodes((node for node in nodes if node not in early), arrays, rebind)
            return [*read(joined.outputs, arrays), mark]

        with self.forward.equation.ctx.manager:
            jaxpr = jax.make_jaxpr(run)(*(value.aval for value in joined.inputs))
        return Graph(jaxprs.without_dead_code(jaxpr), keeps_jits=True)


class _Halves:
    """The two scans again. The first stacks what the second reads, unless it has that already."""

    def __init__(self, graph: Graph, forward: Node, backward: Node, kept: int) -> None:
        self.forward, self.backward = forward, backward
        *outputs, mark = graph.outputs
        self.first_inputs = Parts.of(forward.equation, graph.inputs[: len(forward.inputs)])
        self.second_inputs = Parts.of(backward.equation, graph.inputs[len(forward.inputs) :])
        self.first_outputs, self.second_outputs = outputs[:kept], outputs[kept:]
        self.first_nodes, later = graph.nodes[: mark.position], graph.nodes[mark.position + 1 :]

        # What is the same on every step is computed again, and so is a view of what is stacked.
        # So is arithmetic on what is stacked anyway, such as a sigmoid's slope.
        needed = [*self.second_outputs, *(x for node in later for x in node.inputs)]
        constant, free = set(self.first_inputs.constants), set(self.first_inputs.stacked)
        at_hand = {*needed, *free}
        for node in self.first_nodes:
            if all(x in constant or x.given is not None for x in node.inputs):
                constant.update(node.outputs)
            elif node.kind in ("broadcast_in_dim", "reshape", "squeeze", "transpose"):
                free.update(node.outputs)
            elif node.kind in ("add", "mul", "neg", "sub") and all(
                x in at_hand or x in constant or x.given is not None for x in node.inputs
            ):
                free.update(node.outputs)
                at_hand.update(node.outputs)
        first = {
            *self.first_inputs.carried,
            *(x for node in self.first_nodes for x in node.outputs),
        }
        stops = first - constant - free
        again = graphs.ancestors(
            (x.node for x in needed if x in first and x not in stops and x.node), stops
        )
        self.second_nodes = [*(node for node in self.first_nodes if node in again), *later]
        needed += [x for node in self.second_nodes for x in node.inputs]
        self.saved = [x for x in dict.fromkeys(needed) if x in stops]

    def run_forward(self, *operands: Any) -> list[Any]:
        inputs, given = self.first_inputs, Parts.of(self.forward.equation, operands)
        count = len(inputs.carried)
        wanted = list(dict.fromkeys([*self.first_outputs[count:], *self.saved]))
        known = dict(zip(inputs.constants, given.constants, strict=True))
        stacked = dict(zip(inputs.stacked, given.stacked, strict=True))
        carried, results = _scan(
            self.forward,
            self.first_nodes,
            known,
            inputs.carried,
            given.carried,
            stacked,
            [*self.first_outputs[:count], *wanted],
        )
        stacked |= zip(wanted, results, strict=True)
        outputs = read(self.first_outputs[count:], stacked)
        return [
            (known, {x: stacked[x] for x in (*inputs.stacked, *self.saved)}),
            *carried,
            *outputs,
        ]

    def run_backward(self, saved: Any, *operands: Any) -> list[Any]:
        inputs, given = self.second_inputs, Parts.of(self.backward.equation, operands)
        known = saved[0] | dict(zip(inputs.constants, given.constants, strict=True))
        stacked = saved[1] | dict(zip(inputs.stacked, given.stacked, strict=True))
        carried, results = _scan(
            self.backward,
            self.second_nodes,
            known,
            inputs.carried,
            given.carried,
            stacked,
            self.second_outputs,
        )
        return [*carried, *results]


def _scan(
    like: Node,
    nodes: list[Node],
    constants: dict[Value, Any],
    carried: list[Value],
    initial: list[Any],
    stacked: dict[Value, Any],
    outputs: list[Value],
) -> tuple[list[Any], list[Any]]:
    def step(carry: list[Any], slices: list[Any]) -> tuple[list[Any], list[Any]]:
        arrays = constants | dict(zip([*carried, *stacked], [*carry, *slices], strict=True))
        run_nodes(nodes, arrays)
        results = read(outputs, arrays)
        return results[: len(carried)], results[len(carried) :]

    options = {name: like.params[name] for name in ("length", "reverse", "unroll")}
    return lax.scan(step, initial, list(stacked.values()), **options)
