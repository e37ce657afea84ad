"""How each loop of a program is compiled."""

import dataclasses
from collections.abc import Iterator

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.core.rewrite import rewrite_of
from jprim.graph import equations
from jprim.lowering.target import Placement
from jprim.passes.loops import obstacles, small_loops
from jprim.passes.raising import misses
from jprim.passes.regions import Region


@dataclasses.dataclass(frozen=True)
class Loop:
    """A `scan` or a `while_loop`.

    Attributes:
        kind: "scan" or "while".
        source: Its file and line.
        is_one_kernel: Whether jprim has it compiled as one function, or as part of one.
        reason: Why not.
        obstacle: The file and line of the first equation that prevents it, if one does.
    """

    kind: str
    source: str
    is_one_kernel: bool
    reason: str = ""
    obstacle: str | None = None

    def __str__(self) -> str:
        verdict = "one kernel" if self.is_one_kernel else f"not one kernel: {self.reason}"
        return (
            f"{self.kind} at {self.source}: {verdict}{f' ({self.obstacle})' * bool(self.obstacle)}"
        )


def loops_in(jaxpr: Jaxpr, placement: Placement, region: Region | None = None) -> Iterator[Loop]:
    """`region` is the one around `jaxpr`, if it has been rewritten by the pass for small loops."""
    for equation in _compat.opened(jaxpr).eqns:
        rewrite = rewrite_of(equation)
        if isinstance(rewrite, Region):
            is_small = rewrite.kind.is_transparent and rewrite.refusal(placement) is None
            yield from loops_in(rewrite.written, placement, rewrite if is_small else region)
        elif rewrite is None and not equations.is_jaxs_own_jit(equation):
            if equation.primitive.name in small_loops.LOOPS:
                yield _loop(equation, placement, region)
            for body in jaxprs.inner_jaxprs(equation):
                yield from loops_in(body, placement, region)


def _loop(equation: Equation, placement: Placement, region: Region | None) -> Loop:
    loop = Loop(equation.primitive.name, misses.source_of(equation), False)
    if not placement.is_one_cpu:
        return dataclasses.replace(loop, reason="the program is not for one CPU")
    if region and region.kind is small_loops.STENCIL:
        return dataclasses.replace(loop, reason="it is a stencil, with one pass over each grid")
    if found := obstacles.of(equation):
        source = misses.source_of(found.equation)
        return dataclasses.replace(loop, reason=found.reason, obstacle=source)
    if region:
        return dataclasses.replace(loop, is_one_kernel=True)
    reason = small_loops.reason_to_leave(equation) or "it is plain JAX, and left to XLA"
    return dataclasses.replace(loop, reason=reason)
