"""A kernel's operands and result lie in memory, where XLA might have fused them away."""

from collections.abc import Iterable

import jax

from jprim.core.call import call_of
from jprim.graph import PRODUCTS, Graph, Node, Value

# XLA stores what these read and write. Any other equation is taken to be fused.
_UNFUSED = PRODUCTS | {
    *("cond", "scan", "while"),
    *("random_bits", "reduce_window_max", "reduce_window_sum", "sort", "top_k"),
    *("cumprod", "cumsum", "scatter-add"),
}
# An array of so many bytes is always affordable, and so is a few times one that is stored anyway.
_SMALL, _TIMES_THE_LARGEST = 2**21, 4


class Budget:
    """Tells if a graph that runs as written already needs temporaries of a given size."""

    def __init__(self, graph: Graph) -> None:
        self._outputs = {y.base for y in graph.outputs}
        unfused = filter(_is_unfused, graph.nodes)
        stored = self._largest(x for node in unfused for x in (*node.inputs, *node.outputs))
        self._most = max(_SMALL, _TIMES_THE_LARGEST * stored)

    def allows(self, values: Iterable[Value]) -> bool:
        return self._largest(values) <= self._most

    def _largest(self, values: Iterable[Value]) -> int:
        """The bytes of the largest that is neither an input of the graph nor an output."""
        arrays = (x for x in values if isinstance(x.aval, jax.core.ShapedArray))
        sizes = (x.bytes for x in arrays if x.base.node and x.base not in self._outputs)
        return max((size for size in sizes if type(size) is int), default=0)


def _is_unfused(node: Node) -> bool:
    return node.kind in _UNFUSED or call_of(node.equation) is not None
