"""Raising the backward pass of a `checkpoint` that has been differentiated already.

Its body computes only part of the forward pass again: not the products that a policy has saved, nor
a block's last. A backward pass is found from its forward one, so those products are written into
the body too. Nothing reads them there, and they cost nothing.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

from jax.interpreters import ad

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.jaxprs import Jaxpr
from jprim.graph import PRODUCTS, Graph, Node, Value, ancestors, bodies, equations
from jprim.graph.evaluation import evaluate


def restore_products(graph: Graph, attention_wins: Callable[[Jaxpr], bool]) -> Graph:
    """`attention_wins` says whether a body's attention and its gradient would run as kernels."""
    checkpoints = [x for x in graph.live_nodes if is_backward_checkpoint(x)]
    if not checkpoints:
        return graph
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
            if logits and not attention_wins(jaxpr):
                logits, jaxpr = {}, body.traced({})
        node.equation = node.equation.replace(params=node.params | {"jaxpr": jaxpr})
        for place in map(body.graph.inputs.index, logits.values()):
            # The body does not read these zeros, and JAX drops them when it lowers.
            zeros = functools.partial(_zeros, node.inputs[place].aval)
            (node.inputs[place],) = graph.add(zeros, [], node)
        graph.splice(functools.partial(_applied, node), node.inputs, node)
    return graph.edited()


def is_backward_checkpoint(node: Node) -> bool:
    return node.kind in ("checkpoint", "remat2") and bool(node.params.get("differentiated"))


def _zeros(aval: Any) -> list[Any]:
    return [ad.instantiate_zeros(ad.Zero(aval))]


def _applied(node: Node, *operands: Any) -> list[Any]:
    return jaxprs.rebind(node.equation, operands, node.params)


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
        available = computed | self.saved
        self.number = number
        self.products = {
            product: [available[number(x)] for x in product.inputs]
            for product in earlier
            if number(product.outputs[0]) not in computed
            and all(number(x) in available for x in product.inputs)
        }

    def saved_logits(self) -> dict[Node, Value]:
        """The batched products that are inputs, and from which the body computes another's."""
        batched = [
            x
            for x in self.products
            if x.kind == "dot_general" and x.params["dimension_numbers"][1][0]
        ]
        operands = (x.node for product in batched for x in self.products[product] if x.node)
        needed = {x for node in ancestors(operands) for x in node.inputs}
        saved = {product: self.saved.get(self.number(product.outputs[0])) for product in batched}
        return {product: x for product, x in saved.items() if x and x in needed}

    def traced(self, replaced: dict[Node, Value]) -> Jaxpr:
        """With each product as early as can be. Those in `replaced` stand in for inputs."""
        nodes, pending, known = [], dict(self.products), set(self.graph.inputs)
        for node in self.graph.nodes:
            for product in [x for x, operands in pending.items() if known.issuperset(operands)]:
                result = replaced.get(product) or Value(product.outputs[0].aval)
                nodes.append(Node(product.kind, product.equation, pending.pop(product), 0))
                nodes[-1].outputs = [result]
            nodes.append(node)
            known.update(node.outputs)
        graph = self.graph
        return bodies.retraced(
            self.jaxpr, lambda *inputs: evaluate(nodes, graph.inputs, graph.outputs, inputs)
        )
