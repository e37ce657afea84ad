"""How each loop of a program is compiled."""

import dataclasses
from collections.abc import Iterator

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.core.rewrite import all_equations, rewrite_of
from jprim.graph import equations
from jprim.lowering.target import Placement
from jprim.ops.row_program import fused_rows
from jprim.passes.loops import obstacles, small_loops
from jprim.passes.loops.simplification import LOOPS, is_inline_form, simplified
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


def loops_in(jaxpr: Jaxpr, placement: Placement, verdict: Loop | None = None) -> Iterator[Loop]:
    """`verdict` is that on the outermost loops, if the pass for small loops has rewritten them."""
    for equation in _compat.opened(jaxpr).eqns:
        rewrite = rewrite_of(equation)
        is_in_kernel = verdict is not None and verdict.is_one_kernel
        if _is_whole_loop(equation):
            yield Loop("scan", misses.source_of(equation), True)
        elif isinstance(rewrite, Region):
            own = None if is_in_kernel else _verdict(rewrite, placement)
            body = rewrite.rewritten if own and own.obstacle else rewrite.written
            yield from loops_in(body, placement, own or verdict)
        elif not (rewrite or equations.is_from(equation, "jax") or is_inline_form(equation)):
            if (kind := equation.primitive.name) in LOOPS:
                found = verdict or _as_written(equation, placement)
                yield dataclasses.replace(found, kind=kind, source=misses.source_of(equation))
            for body in jaxprs.inner_jaxprs(equation):
                yield from loops_in(body, placement, verdict if is_in_kernel else None)


def _is_whole_loop(equation: Equation) -> bool:
    if equation.primitive is not fused_rows.primitive:
        return False
    return bool(equation.params["call"].example.convention.options["program"].length > 1)


def _verdict(region: Region, placement: Placement) -> Loop | None:
    if region.refusal(placement):
        return None
    if not region.is_transparent:
        is_one_kernel = any(map(_is_whole_loop, all_equations(region.rewritten)))
        return Loop("", "", True) if is_one_kernel else None
    if region.kind is small_loops.STENCIL:
        return Loop("", "", False, "it is a stencil, with one pass over each grid")
    with region.settings.restored():
        return _prevented(small_loops.obstacle_in(simplified(region.written))) or Loop("", "", True)


def _as_written(loop: Equation, placement: Placement) -> Loop:
    if not placement.is_one_cpu:
        return Loop("", "", False, "the program is not for one CPU")
    reason = small_loops.reason_to_leave(loop)
    found = _prevented(obstacles.of(loop)) if reason else None
    return found or Loop("", "", False, reason or "it is plain JAX, and left to XLA")


def _prevented(obstacle: obstacles.Obstacle | None) -> Loop | None:
    return obstacle and Loop("", "", False, obstacle.reason, misses.source_of(obstacle.equation))
