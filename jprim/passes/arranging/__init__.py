"""Passes over ops, raised or written by hand. They run after raising, and before lowering.

A pass takes a graph whose ops are nodes, and puts new nodes in place of some with `graph.replace`.
"""

from collections.abc import Callable
from typing import NamedTuple

from jprim.graph.graph import Graph
from jprim.passes.arranging import chains, gates, look_ups, regions


class Pass(NamedTuple):
    # A program that has none of these primitives is not traced again for the pass.
    needs: frozenset[str]
    run: Callable[[Graph], None]
    is_wanted: Callable[[], bool] = lambda: True


PASSES = (
    Pass(frozenset({"jprim.embedding_grad"}), look_ups.merge_gradients),
    Pass(chains.LAYERS | {gates.GRADIENT, "scan"}, regions.mark, regions.may_be_needed),
)
