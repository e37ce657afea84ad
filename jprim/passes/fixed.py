"""Values that are the same on each step of a loop, or in each call of a frozen function."""

from collections.abc import Callable, Hashable, Sequence

import jax

from jprim.core.jaxprs import Aval, Equation
from jprim.graph import CHEAP, PRODUCTS, Graph, Node, Value, equations, views
from jprim.ops.fused import pack

# A value of fewer bytes is stored, even if it is larger than what it is made from.
SMALL = 2**16
# The values that are stored beside the inputs may be as large as those, and so many bytes more.
_MOST_BYTES = 2**22

# These take a short time and cannot fail, so they may leave a branch or a loop that may not run.
_SAFE = CHEAP | {
    *("abs", "exp", "log", "logistic", "mean", "round", "rsqrt", "sqrt", "tanh"),
    *("reduce_max", "reduce_min", "reduce_sum", pack.primitive.name),
}
_FREE = ("broadcast_in_dim", "copy", "reshape", "squeeze", "stop_gradient")
# XLA reads these in place, so a large one is not worth a copy.
_IN_PLACE = ("dynamic_slice", "slice", "split", "transpose")


class FixedValues:
    """A graph of fixed values, in which equal computations are one node.

    Args:
        runs_once: Whether they are computed once for all calls. Otherwise only cheap ones count.
        closed_over: Gives the input that stands for an array that a program closes over.
    """

    def __init__(
        self, runs_once: bool, closed_over: Callable[[Value], Value | None] = lambda _: None
    ) -> None:
        self.graph, self.runs_once, self.closed_over = Graph(), runs_once, closed_over
        self._known: dict[Hashable, list[Value]] = {}
        # For each value, the bytes that must be stored for it: its own, or its operands'.
        self._bytes: dict[Value, int] = {}
        self._stored: set[Value] = set()
        self._stored_bytes = self.input_bytes = 0

    def reserve(self, value: Value) -> bool:
        """Whether `value` can be stored within the budget, which all programs share."""
        if value not in self._stored and value.kind != pack.primitive.name:
            if self._stored_bytes + value.bytes > self.input_bytes + _MOST_BYTES:
                return False
            self._stored.add(value)
            self._stored_bytes += value.bytes
        return True

    def input(self, aval: Aval) -> Value:
        self.graph.inputs.append(value := Value(aval))
        self._bytes[value] = value.bytes
        self.input_bytes += value.bytes
        return value

    def given(self, value: Value) -> Value | None:
        if value.constant is None:
            return self.closed_over(value)
        key = value.aval, value.constant.tobytes()
        return self._known.setdefault(key, [views.given(value.aval, value.given)])[0]

    def apply(self, node: Node, operands: list[Value]) -> list[Value]:
        if (key := (equations.identity(node.equation), *operands)) not in self._known:
            self._known[key] = outputs = self.graph.append(node.equation, operands)
            needed, size = self._needed(outputs[0]), sum(y.bytes for y in outputs)
            is_remade = needed == 0 or (node.kind in CHEAP and size > max(1.5 * needed, SMALL))
            self._bytes.update((y, needed if is_remade else y.bytes) for y in outputs)
        return self._known[key]

    def is_worth_storing(self, value: Value) -> bool:
        is_view = value.kind in _FREE or (value.kind in _IN_PLACE and value.bytes > SMALL)
        return not is_view and self.is_made_of_inputs(value)

    def is_made_of_inputs(self, value: Value) -> bool:
        """Whether it depends on an input, and is no blown-up copy of something smaller."""
        return self._bytes.get(value, 0) >= value.bytes

    def _needed(self, value: Value) -> int:
        return sum(self._bytes.get(x, 0) for x in value.node.inputs) if value.node else 0


class Scope:
    """Which values of one graph are fixed.

    Args:
        known: For each input of the graph, the fixed value that it is, or None.
        may_not_run: Whether the graph lies in a branch, or in a loop that may take no step.
    """

    def __init__(
        self, table: FixedValues, graph: Graph, known: Sequence[Value | None], may_not_run: bool
    ) -> None:
        self.table, self.graph, self.may_not_run = table, graph, may_not_run
        self._fixed = dict(zip(graph.inputs, known, strict=True))

    def get(self, value: Value) -> Value | None:
        """The fixed value that `value` is. A chain of them may be too long to recurse along."""
        pending = [value]
        while pending:
            node = (x := pending[-1]).node
            if x in self._fixed:
                pending.pop()
            elif node is None:
                self._fixed[x] = self.table.given(x)
            elif missing := [y for y in node.inputs if y not in self._fixed]:
                pending += missing
            else:
                operands = list(filter(None, map(self._fixed.get, node.inputs)))
                is_fixed = len(operands) == len(node.inputs) and self._may_move(node)
                outputs = (
                    self.table.apply(node, operands) if is_fixed else [None] * len(node.outputs)
                )
                self._fixed.update(zip(node.outputs, outputs, strict=True))
        return self._fixed[value]

    def has_array(self, values: Sequence[Value]) -> bool:
        """Whether any of `values` is a fixed array that is no mere constant."""
        return any(x.constant is None and self.get(x) and x.shape for x in values)

    def stored(self) -> list[Value]:
        """The fixed values to compute beforehand. The graph makes the others from these."""
        varying = (x for x in self.graph.live_nodes if not (x.outputs and self.get(x.outputs[0])))
        pending = [*(x for node in varying for x in node.inputs), *self.graph.outputs][::-1]
        stored, seen = [], set()
        while pending:
            if (value := pending.pop()) in seen or not (fixed := self.get(value)):
                continue
            seen.add(value)
            if value.node is None:
                stored += [value] * (value.constant is None)
            elif self.table.is_worth_storing(fixed) and self.table.reserve(fixed):
                stored.append(value)
            else:
                pending += value.node.inputs[::-1]
        return stored

    def _may_move(self, node: Node) -> bool:
        is_ordinary = all(map(_is_ordinary, node.outputs)) and node.kind != "dim_as_value"
        if node.equation.effects or not is_ordinary:
            return False
        if not self.table.runs_once:
            return node.kind in _SAFE
        if self.may_not_run:
            is_safe = node.kind in _SAFE | PRODUCTS or node.kind.startswith("jprim.")
            size = sum(y.bytes for y in node.outputs)
            return is_safe and size <= 2 * self.table.input_bytes + SMALL
        return not (_draws_anew(node.equation) or equations.holds(node.equation, _draws_anew))


def _draws_anew(equation: Equation) -> bool:
    """This one declares no effect, yet gives other numbers on every call."""
    return bool(equation.primitive.name == "rng_uniform")


def _is_ordinary(value: Value) -> bool:
    """Whether it is an array of a known size that is tied to no mesh."""
    aval = value.aval
    is_array = isinstance(aval, jax.core.ShapedArray) and aval.sharding.mesh.empty
    return is_array and type(aval.size) is int
