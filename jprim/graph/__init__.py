"""The graph that all passes edit, with its evaluator and its printer."""

from jprim.graph.graph import Graph
from jprim.graph.nodes import Node, Value, ancestors, descendants
from jprim.graph.views import CHEAP, FLOATS, LAYOUTS, PRODUCTS, holds, rounded

__all__ = [
    "CHEAP",
    "FLOATS",
    "LAYOUTS",
    "PRODUCTS",
    "Graph",
    "Node",
    "Value",
    "ancestors",
    "descendants",
    "holds",
    "rounded",
]
