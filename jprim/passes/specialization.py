"""Rewrites a graph for its fixed values: packs weights, and takes fixed work out of loops."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.call import pick
from jprim.core.jaxprs import Jaxpr, Parts
from jprim.graph import Graph, Node, Value, bodies, descendants, equations
from jprim.passes.fixed import SMALL, FixedValues, Scope
from jprim.passes.fusion import packing, tables
from jprim.passes.fusion.bottlenecks import fuse_bottlenecks
from jprim.passes.fusion.layers import layers_in
from jprim.passes.loops import read_ahead, recurrences
from jprim.passes.loops.obstacles import is_mapped_loop
from jprim.passes.raising.checkpoints import is_backward_checkpoint
from jprim.passes.regions import is_off_meshes
from jprim.passes.rows import programs

# A scan over layers with fixed weights is written out, if there are no more than this.
_MOST_LAYERS = 128
_LARGEST_COPY = 2**21


@dataclasses.dataclass(frozen=True)
class Specialization:
    """The pass, for a graph that lies in a branch or a loop if it `may_not_run`."""

    table: FixedValues
    storage: packing.Storage
    may_not_run: bool = False

    def run(self, graph: Graph, known: Sequence[Value | None]) -> Graph:
        """`known` has the fixed value of each input, or None."""
        graph = self._with_packed_layers(graph, known)
        if not (self.storage.has_kernels and self.table.runs_once):
            return graph
        return programs.fuse_rows(self.scope(fuse_bottlenecks(graph), known))

    def _with_packed_layers(self, graph: Graph, known: Sequence[Value | None]) -> Graph:
        while (written_out := self._write_out(self.scope(graph, known))) is not graph:
            graph = written_out
        graph = self._move_products(self.scope(_without_unused_stacks(graph), known))
        graph = packing.orient(self.scope(graph, known), self.storage)
        graph = packing.pack_layers(self.scope(graph, known), self.storage)
        graph = self._enter(self.scope(graph, known))
        # Only now is it known which tables a dense layer has packed.
        return tables.pack_tables(self.scope(graph, known), self.storage)

    def scope(self, graph: Graph, known: Sequence[Value | None]) -> Scope:
        return Scope(self.table, graph, known, self.may_not_run)

    def _write_out(self, scope: Scope) -> Graph:
        """Inlines the calls that take fixed arrays, and unrolls scans over stacked layers."""
        graph = scope.graph
        for node in filter(functools.partial(_reads_fixed, scope), graph.live_nodes):
            if self._is_call(node):
                body = equations.body_of(node.equation)
                graph.remove(node, graph.inline(body, node.inputs, node))
            elif node.kind == "scan" and _is_over_layers(scope, node):
                is_fixed = [
                    bool(scope.get(x)) for x in Parts.of(node.equation, node.inputs).stacked
                ]
                graph.splice(functools.partial(_unrolled, node, is_fixed), node.inputs, node)
        return graph.edited()

    def _is_call(self, node: Node) -> bool:
        if node.kind in ("jit", equations.REGION):
            return equations.is_plain_call(node.equation)
        # Neither a custom derivative nor a checkpoint matters once nothing is differentiated.
        is_wrapper = node.kind in _compat.WRAPPERS and not is_backward_checkpoint(node)
        return is_wrapper and self.table.runs_once

    def _move_products(self, scope: Scope) -> Graph:
        for node in scope.graph.live_nodes:
            is_plain = node.kind == "scan" and all(
                map(is_off_meshes, (*node.inputs, *node.outputs))
            )
            if is_plain and self.storage.has_kernels and _reads_fixed(scope, node):
                recurrences.move_products(scope.graph, node)
        return scope.graph.edited()

    def _enter(self, scope: Scope) -> Graph:
        """Specializes the bodies of loops and branches, and computes their fixed values outside."""
        rebuilders = {"scan": self._scan}
        if self.table.runs_once:
            rebuilders |= {"while": self._while, "cond": self._cond}
        for node in scope.graph.live_nodes:
            if node.kind in rebuilders and _reads_fixed(scope, node) and _is_ordinary(node):
                known = list(map(scope.get, node.inputs))
                run = functools.partial(rebuilders[node.kind], node, known)
                scope.graph.splice(run, node.inputs, node)
        return scope.graph.edited()

    def _scan(self, node: Node, known: list[Value | None], *operands: Any) -> list[Any]:
        given, length = Parts.of(node.equation, operands), node.params["length"]
        may_not_run = type(length) is not int or length == 0
        body = recurrences.Body.of(node.equation) if self.storage.has_kernels else None
        may_be_one = body and body.may_be_one_program
        if may_be_one and (results := self._as_one_program(node, known, given)) is not None:
            return results
        step = self._hoisted(node.params["jaxpr"], known, given.constants, may_not_run)
        given = given._replace(constants=[])
        if body and any(ahead := list(map(read_ahead.is_cut_apart, body.inputs.stacked))):
            return read_ahead.scan(node.equation, step, given, ahead)
        return bodies.scan_like(node.equation, step, given)

    def _as_one_program(
        self, scan: Node, known: list[Value | None], given: Parts
    ) -> list[Any] | None:
        inner = dataclasses.replace(self, storage=dataclasses.replace(self.storage, fuses_all=True))
        step = inner._with_packed_layers(*_opened(scan.params["jaxpr"], known, given.constants))
        return programs.whole_scan(scan.equation, step, given)

    def _while(self, node: Node, known: list[Value | None], *operands: Any) -> list[Any]:
        first = node.params["cond_nconsts"]
        second = first + node.params["body_nconsts"]
        goes_on = self._hoisted(node.params["cond_jaxpr"], known, operands[:first], False)
        step = self._hoisted(node.params["body_jaxpr"], known[first:], operands[first:second], True)
        return lax.while_loop(lambda x: goes_on(*x)[0], lambda x: step(*x), list(operands[second:]))

    def _cond(self, node: Node, known: list[Value | None], index: Any, *operands: Any) -> list[Any]:
        branches = [self._hoisted(x, known[1:], operands, True) for x in node.params["branches"]]
        return lax.switch(index, branches)

    def _hoisted(
        self, body: Jaxpr, known: list[Value | None], constants: Sequence[Any], may_not_run: bool
    ) -> Callable[..., list[Any]]:
        """Computes a body's fixed values, and returns the rest as a function of later inputs."""
        inner = dataclasses.replace(self, may_not_run=self.may_not_run or may_not_run)
        graph, known = _opened(body, known, constants)
        graph = inner.run(graph, known)
        stored = inner.scope(graph, known).stored()
        arrays = graph.part(graph.inputs[: len(constants)], stored)(*constants)
        rest = graph.part([*stored, *graph.inputs], graph.outputs, with_effects=True)
        return functools.partial(rest, *arrays, *constants)


def _opened(
    body: Jaxpr, known: list[Value | None], constants: Sequence[Any]
) -> tuple[Graph, list[Value | None]]:
    """A body's graph and its fixed inputs, which can only be among its leading `constants`."""
    graph = Graph(body, inlines=equations.is_region_or_jaxs_own_jit)
    return graph, known[: len(constants)] + [None] * (len(graph.inputs) - len(constants))


def _without_unused_stacks(graph: Graph) -> Graph:
    """XLA would drop those, but cannot drop a kernel's result."""
    for node in graph.live_nodes:
        if node.kind not in ("scan", "cond") or node.equation.effects:
            continue
        carried = Parts.of(node.equation, node.inputs).carried if node.kind == "scan" else []
        if not all(y.live_users for y in node.outputs[len(carried) :]):
            inputs, used = (
                list(dict.fromkeys(node.inputs)),
                [y for y in node.outputs if y.live_users],
            )
            pruned = jaxprs.without_dead_code(graph.part(inputs, used).jaxpr())
            graph.replace(used, graph.inline(pruned, inputs, node))
    return graph.edited()


def _reads_fixed(scope: Scope, node: Node) -> bool:
    """Whether a node with a body takes or closes over fixed arrays, and is not fixed itself."""
    if node.kind != equations.REGION and not equations.holds_plain_jax(node.equation):
        return False
    if node.outputs and scope.get(node.outputs[0]):
        return False
    return scope.has_array(node.inputs) or bool(equations.closed_over(node.equation))


def _is_ordinary(node: Node) -> bool:
    """Whether `lax`'s own function for a loop or a branch would give this one."""
    return not (is_mapped_loop(node.equation) or node.params.get("branches_platforms"))


def _is_over_layers(scope: Scope, scan: Node) -> bool:
    """Whether each step takes large fixed weights, which a loop would copy on every call."""
    length, stacked = scan.params["length"], Parts.of(scan.equation, scan.inputs).stacked
    size = sum(x.bytes for x in stacked if scope.get(x))
    if not (type(length) is int and 0 < length <= _MOST_LAYERS and size > length * SMALL):
        return False
    # Unless its updates are kept in order, XLA would copy a large cache twice.
    outputs = scan.outputs[len(Parts.of(scan.equation, scan.inputs).carried) :]
    if sum(y.bytes for y in outputs) > _LARGEST_COPY and not _compat.BARRIERS_ORDER_UPDATES:
        return False
    body = Graph(scan.params["jaxpr"], inlines=equations.is_any_call)
    is_fixed = Parts.of(scan.equation, [bool(scope.get(x)) for x in scan.inputs])
    inputs = Parts.of(scan.equation, body.inputs)
    fixed = {*pick(inputs.constants, is_fixed.constants), *pick(inputs.stacked, is_fixed.stacked)}
    varying = descendants(set(body.inputs) - fixed, body.nodes)
    weights = descendants(inputs.stacked, body.nodes) - varying
    layers = (layer.op.inputs[1].base for layer in layers_in(body))
    return not weights.isdisjoint(layers)


def _unrolled(scan: Node, is_fixed: list[bool], *operands: Any) -> list[Any]:
    length, order = scan.params["length"], -1 if scan.params["reverse"] else 1
    constants, carried, stacked = Parts.of(scan.equation, operands)
    # Unlike slices, a split can be undone, so that the stack need not be kept.
    stacks = [
        [lax.squeeze(row, [0]) for row in lax.split(x, [1] * length)] if flag else x
        for x, flag in zip(stacked, is_fixed, strict=True)
    ]
    # An output overwrites an input of its type, row by row. So a donated cache stays in place.
    free = [place for place, flag in enumerate(is_fixed) if not flag]
    homes: list[int | None] = []
    for y in scan.outputs[len(carried) :]:
        homes.append(
            next((x for x in free if x not in homes and jax.typeof(stacks[x]) == y.aval), None)
        )
    results = []
    for i in range(length)[::order]:
        layer = [x[i] for x in stacks]
        # The barriers make XLA finish reading a row before it writes it, so that it need not copy.
        for at in (x for x in homes if x is not None):
            layer[at], stacks[at] = lax.optimization_barrier((layer[at], stacks[at]))
        outputs = jaxprs.evaluate(scan.params["jaxpr"], *constants, *carried, *layer)
        carried, rows = outputs[: len(carried)], outputs[len(carried) :]
        results.append(rows)
        for home, row in zip(homes, rows, strict=True):
            if home is not None:
                carried, row, stack = lax.optimization_barrier((carried, row, stacks[home]))
                stack = lax.dynamic_update_index_in_dim(stack, row, i, 0)
                carried, stacks[home] = lax.optimization_barrier((carried, stack))
    columns = zip(homes, zip(*results[::order], strict=True), strict=True)
    return [
        *carried,
        *(jnp.stack(rows) if home is None else stacks[home] for home, rows in columns),
    ]
