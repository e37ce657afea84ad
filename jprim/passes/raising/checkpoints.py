"""Raising the backward pass of a `checkpoint` that has been differentiated already.

Its body computes only part of the forward pass again: not the products that a policy has saved, nor
a block's last. A backward pass is found from its forward one, so those products are written into
the body too. Nothing reads them there, and they cost nothing.
"""

from collections.abc import Callable, Hashable
from typing import Any

from jax.interpreters import ad

from jprim import _compat
from jprim.core.jaxprs import Jaxpr
from jprim.graph import equations
from jprim.graph import graph as graphs
from jprim.graph.graph import Graph, Node, Value
from jprim.passes import walk
from jprim.passes.evaluation import as_written, read, run_nodes
from jprim.reports.cost import PRODUCTS


def restore_products(graph: Graph, holds_attention: Callable[[Jaxpr], bool]) -> None:
    """`holds_attention` says whether attention can be raised in a body, with its gradient."""
    checkpoints = [x for x in graph.nodes if x.is_live and _is_backward_checkpoint(x)]
    if not checkpoints:
        return
    numbering = _Numbering()
    numbering.add(graph)
    products = [node for node in graph.nodes if node.kind in PRODUCTS]
    for node in checkpoints:
        body = _Body(node, numbering, [x for x in products if x.position < node.position])
        if not body.products:
            continue
        # Attention's op takes the queries and keys, so its saved logits have to be given up.
        logits = body.saved_logits()
        with node.equation.ctx.manager:
            jaxpr = body.traced(logits)
            if logits and not holds_attention(jaxpr):
                logits, jaxpr = {}, body.traced({})
        node.equation = node.equation.replace(params=node.params | {"jaxpr": jaxpr})
        for value in logits.values():
            _disconnect(node, body.graph.inputs.index(value))


def _is_backward_checkpoint(node: Node) -> bool:
    return node.kind in ("checkpoint", "remat2") and bool(node.params.get("differentiated"))


def _disconnect(node: Node, place: int) -> None:
    """Gives a body zeros for an operand that it does not read. JAX drops them when it lowers."""
    old = node.inputs[place]
    old.users.remove(node)
    node.inputs[place] = zeros = Value(old.aval, users=[node])
    graphs.replace(node, lambda: [ad.instantiate_zeros(ad.Zero(old.aval))], [], [zeros])


def _operation(node: Node) -> Hashable:
    """What a node does to its inputs, or None if that is not cheap to tell."""
    if node.kind == "custom_jvp_call":
        # Its rule is traced anew each time, and does not change its value.
        body = node.params["call_jaxpr"]
        return None if _compat.constants(body) else str(body)
    return None if equations.holds_plain_jax(node.equation) else node.operation


class _Numbering:
    """Gives one number to all the values that are computed alike from the same inputs."""

    def __init__(self) -> None:
        self._table: dict[Hashable, int] = {}
        self.numbers: dict[Value, int] = {}

    def __call__(self, value: Value) -> int:
        if value not in self.numbers:
            is_constant = value.constant is not None
            self._enter(value, (value.aval, repr(value.constant)) if is_constant else value)
        return self.numbers[value]

    def add(self, graph: Graph) -> None:
        for node in graph.nodes:
            if len(node.outputs) != 1 or node.equation.effects:
                continue
            (output,) = node.outputs
            if node.kind == "reduce_precision" and output.source:
                self.numbers[output] = self(output.source)
            elif output.constant is None and (operation := _operation(node)):
                self._enter(output, (operation, *map(self, node.inputs)))

    def _enter(self, value: Value, key: Hashable) -> None:
        self.numbers[value] = self._table.setdefault(key, len(self._table))


class _Body:
    """A checkpoint's body, and the earlier products that it lacks but has the operands of."""

    def __init__(self, node: Node, number: _Numbering, earlier: list[Node]) -> None:
        self.jaxpr = node.params["jaxpr"]
        self.graph = Graph(self.jaxpr)
        number.numbers.update(zip(self.graph.inputs, map(number, node.inputs), strict=True))
        number.add(self.graph)
        self.saved = {number(x): x for x in self.graph.inputs}
        computed = {number(x): x for own in self.graph.nodes[::-1] for x in own.outputs}
        at_hand = computed | self.saved
        self.number = number
        self.products = {
            product: [at_hand[number(x)] for x in product.inputs]
            for product in earlier
            if number(product.outputs[0]) not in computed
            and all(number(x) in at_hand for x in product.inputs)
        }

    def saved_logits(self) -> dict[Node, Value]:
        """The batched products that are inputs, and from which the body computes another's."""
        batched = [
            x
            for x in self.products
            if x.kind == "dot_general" and x.params["dimension_numbers"][1][0]
        ]
        operands = (x.node for product in batched for x in self.products[product] if x.node)
        needed = {x for node in graphs.ancestors(operands) for x in node.inputs}
        saved = {product: self.saved.get(self.number(product.outputs[0])) for product in batched}
        return {product: x for product, x in saved.items() if x and x in needed}

    def traced(self, replaced: dict[Node, Value]) -> Jaxpr:
        """With each product as early as can be. Those in `replaced` stand in for inputs."""

        def run(*inputs: Any) -> list[Any]:
            arrays = dict(zip(self.graph.inputs, inputs, strict=True))
            pending = dict(self.products)
            for node in self.graph.nodes:
                for product, operands in list(pending.items()):
                    if all(x in arrays for x in operands):
                        (result,) = as_written(product, read(pending.pop(product), arrays))
                        if product in replaced:
                            arrays[replaced[product]] = result
                run_nodes([node], arrays)
            return read(self.graph.outputs, arrays)

        return walk.retraced(self.jaxpr, run)
