"""The passes, in order. Each is a function from a graph to a graph."""

import functools
import itertools
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import jax

from jprim.graph import Graph
from jprim.passes.fusion.fuse import fuse
from jprim.passes.loops.rearrange import rearrange_loops
from jprim.passes.loops.small_loops import enclose_small_loops
from jprim.passes.raising.raise_ops import raise_ops
from jprim.passes.selection import Selection

Pass: TypeAlias = Callable[[Graph], Graph]

_runs = itertools.count()


def passes(selection: Selection, specialize: Pass | None = None) -> dict[str, Pass]:
    return {
        "raise": functools.partial(raise_ops, selection=selection),
        "fuse": fuse,
        "loops": rearrange_loops,
        **({"specialize": specialize} if specialize else {}),
        "small_loops": enclose_small_loops,
    }


def run(graph: Graph, pipeline: dict[str, Pass]) -> Graph:
    """If JPRIM_DUMP names a folder, the graph is written there at the start and after each pass."""
    folder, number = os.environ.get("JPRIM_DUMP"), next(_runs)
    for step, (name, apply) in enumerate({"trace": lambda graph: graph, **pipeline}.items()):
        # The passes use jit and scan to build programs, and not to run them.
        with jax.disable_jit(False):
            graph = apply(graph)
        if folder:
            Path(folder).mkdir(parents=True, exist_ok=True)
            Path(folder, f"{os.getpid()}-{number}-{step}-{name}.txt").write_text(
                str(graph), "utf-8"
            )
    return graph
