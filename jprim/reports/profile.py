"""`profile`: where the time of a compiled function goes, by op and by line."""

import collections
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.call import Call
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.core.rewrite import Rewrite, all_equations, rewrite_of
from jprim.graph import PRODUCTS, bodies, equations
from jprim.lowering.target import Placement
from jprim.passes import tracing
from jprim.passes.raising import misses
from jprim.passes.regions import Region
from jprim.reports import cost, explain, profile_trace
from jprim.reports.profile_report import Profile, TimedRow
from jprim.serving.frozen import traced_for_a_report

# It is run for about this long, within these numbers of calls.
_SECONDS, _FEWEST_CALLS, _MOST_CALLS = 0.25, 3, 50


def profile(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Profile:
    """Times `fn(*args, **kwargs)` on the CPU, by op and by the line that called each.

    `fn` may be plain, jitted, recomposed or frozen. It is compiled once more, with a mark on each
    op, and run several times under JAX's profiler. No argument is donated.

    >>> import jprim
    >>> report = profile(jprim.softmax, jax.numpy.ones((64, 512)))
    >>> [(row.op, row.count, row.seconds > 0) for row in report.rows]
    [('softmax', 1, True)]
    """
    if not callable(fn):
        raise TypeError(f"profile: fn is {fn!r}, but must be a function.")
    leaves = jax.tree.leaves((args, kwargs))
    if any(isinstance(x, (jax.ShapeDtypeStruct, jax.core.Tracer)) for x in leaves):
        raise TypeError("profile: it runs fn, so the arguments need values: use explain instead.")
    with traced_for_a_report(fn):
        program = tracing.trace(fn, args, kwargs)
    constants = list(_compat.constants(program.jaxpr))
    placement = Placement.of_arrays([*program.inputs, *constants])
    if placement.platforms != ("cpu",):
        raise ValueError("profile: it times a CPU only: use jax.profiler on other devices.")

    rows = collections.defaultdict(list)
    for equation, count, origin in _units(program.jaxpr, 1, None):
        if row := _row(equation, count, origin, placement):
            rows[id(equation)].append(row)
    marks = {key: number for number, key in enumerate(rows)}

    def marked(equation: Equation) -> Callable[..., Any] | None:
        run = functools.partial(_under_mark, equation, marks.get(id(equation)))
        return run if _is_unit(equation) else None

    # JAX's cache knows a program by its name, but not by its marks.
    def jprim_profiled(constants: list[Any], inputs: list[Any]) -> list[Any]:
        jaxpr = ClosedJaxpr(_compat.opened(program.jaxpr), constants)
        return bodies.substituted(jaxpr, marked, *inputs)

    arrays = jax.tree.map(jaxprs.as_array, (constants, program.inputs))
    compiled = jax.jit(jprim_profiled).lower(*arrays).compile()

    def seconds_of_call() -> float:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arrays))
        return time.perf_counter() - start

    calls = min(max(round(_SECONDS / seconds_of_call()), _FEWEST_CALLS), _MOST_CALLS)
    seconds = statistics.median(seconds_of_call() for _ in range(calls))
    shares = profile_trace.shares(compiled.as_text() or "", seconds_of_call, calls)
    timed = []
    for key, uses in rows.items():
        total, each = sum(row.count for row in uses) or 1, seconds * shares.get(marks[key], 0)
        timed += [dataclasses.replace(row, seconds=each * row.count / total) for row in uses]
    return Profile(_merged(timed), seconds)


def _is_unit(equation: Equation) -> bool:
    """Whether it is timed as a whole: an op, a fused layer or loop, or a plain product."""
    is_ours = isinstance(equation.params.get("call"), (Call, Rewrite))
    return is_ours or equation.primitive.name in PRODUCTS


def _units(jaxpr: Jaxpr, count: int, origin: Equation | None) -> Iterator[tuple[Any, int, Any]]:
    """Each with how often it runs, and the equation that has its line."""
    for equation in _compat.opened(jaxpr).eqns:
        if _is_unit(equation):
            yield equation, count, origin or equation
        elif equations.holds_plain_jax(equation):
            caller = origin or (equation if equations.hides_its_lines(equation) else None)
            for body in jaxprs.inner_jaxprs(equation):
                yield from _units(body, count * cost.repetitions(equation), caller)


def _under_mark(equation: Equation, mark: int | None, *operands: Any) -> list[Any]:
    with jax.named_scope(f"{profile_trace.MARK}{'' if mark is None else mark}"):
        return jaxprs.rebind(equation, operands, equation.params)


def _row(equation: Equation, count: int, origin: Equation, placement: Placement) -> TimedRow | None:
    parts = [row for row in explain.rows_of(equation, count, placement) if row.within is None]
    rewrite = rewrite_of(equation)
    inside = all_equations(rewrite.written) if isinstance(rewrite, Region) else ()
    if any(x.primitive.name in ("scan", "while") for x in inside):
        shapes = tuple(x.aval.shape for x in equation.invars)
        reason = "it is rewritten, and so timed, as a whole"
        loop = TimedRow("loop", shapes, count, "fused", reason, 0, 0, 0)
        return dataclasses.replace(_summed(loop, parts), source=misses.source_of(origin))
    if not parts:
        return None
    first = max(parts, key=lambda row: row.flops)
    name = " + ".join(dict.fromkeys(row.op for row in parts))
    fields: Any = vars(_summed(first, parts)) | {"op": name, "count": count}
    return TimedRow(**fields, source=misses.source_of(origin))


def _summed(first: Any, rows: list[Any], *others: str) -> Any:
    names = ("flops", "bytes", "product_flops", *others)
    return dataclasses.replace(first, **{x: sum(getattr(row, x) for row in rows) for x in names})


def _merged(rows: list[TimedRow]) -> list[TimedRow]:
    groups = collections.defaultdict(list)
    for row in rows:
        groups[row.op, row.shapes, row.implementation, row.source].append(row)
    merged: list[Any] = [_summed(x[0], x, "count", "seconds") for x in groups.values()]
    return sorted(merged, key=lambda row: -row.seconds)
