"""Passes over ops, raised or written by hand. They run after raising, and before lowering.

A pass takes a graph whose ops are nodes, and puts new nodes in place of some with `graph.replace`.
"""

from collections.abc import Callable
from typing import NamedTuple

from jprim.passes.arranging import look_ups
from jprim.passes.matching.graph import Graph


class Pass(NamedTuple):
    # A program that lacks this primitive is not traced again for the pass.
    needs: str
    run: Callable[[Graph], None]


PASSES = (Pass("jprim.embedding_grad", look_ups.merge_gradients),)
