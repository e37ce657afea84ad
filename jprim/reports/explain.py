"""`explain`: which ops a function holds, what each costs, and how it will run."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from jprim import _compat
from jprim.core import dtypes, jaxprs
from jprim.core.call import Call, call_of, pick
from jprim.core.jaxprs import Aval, Equation, Jaxpr
from jprim.core.rewrite import Rewrite, all_equations, rewrite_of
from jprim.graph import PRODUCTS
from jprim.lowering import choice
from jprim.lowering.target import Placement
from jprim.ops import fused
from jprim.ops.row_program import empty, fused_rows
from jprim.passes import tracing
from jprim.passes.raising import misses
from jprim.passes.raising.raised import Raised
from jprim.reports import cost
from jprim.reports.explanation import PLAIN_JAX, Explanation, Implementation, Row
from jprim.reports.loops import loops_in
from jprim.serving.frozen import traced_for_a_report


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the ops in `fn(*args, **kwargs)`, their cost, and which get a kernel under jit.

    It also lists what a `recompose` inside `fn` nearly raised. Nothing is run, but a frozen
    function prepares its weights. Arrays among the arguments may be ShapeDtypeStructs.

    >>> import jprim
    >>> report = explain(jprim.sqrt, jax.numpy.ones((4, 8)))
    >>> [(row.op, row.shapes, row.implementation) for row in report.rows]
    [('sqrt', ((4, 8),), 'decomposition')]
    """
    if not callable(fn):
        raise TypeError(f"explain: fn is {fn!r}, but must be a function.")
    with misses.collected() as log, traced_for_a_report(fn):
        program = tracing.trace(fn, args, kwargs)
    placement = Placement.of_arrays([*program.inputs, *_compat.constants(program.jaxpr)])
    placement = placement.across(max(map(_devices_named, all_equations(program.jaxpr)), default=1))

    groups = collections.defaultdict(list)
    for row in _rows(program.jaxpr, _Context(placement)):
        groups[row.op, row.shapes, row.implementation, row.reason, row.within].append(row)
    rows, weights = list(map(_total, groups.values())), list(dict.fromkeys(log.weights))
    return Explanation(rows, log.misses, weights, list(loops_in(program.jaxpr, placement)))


class _Context(NamedTuple):
    """Where an equation lies.

    Attributes:
        count: How often it runs.
        within: The op whose decomposition it is part of.
        verdict: How the ops run, and why, if what lies around them has decided that.
    """

    placement: Placement
    count: int = 1  # type: ignore[assignment]
    within: str | None = None
    verdict: tuple[Implementation, str] | None = None


def rows_of(equation: Equation, count: int, placement: Placement) -> Iterator[Row]:
    """Those of one equation that runs `count` times."""
    return _rows_of_equation(equation, _Context(placement, count))


def _rows(jaxpr: Jaxpr, context: _Context) -> Iterator[Row]:
    for equation in _compat.opened(jaxpr).eqns:
        yield from _rows_of_equation(equation, context)


def _rows_of_equation(equation: Equation, context: _Context) -> Iterator[Row]:
    if rewrite := rewrite_of(equation):
        yield from _rows_of_rewrite(rewrite, context)
        return
    if call := call_of(equation):
        yield from _rows_of_call(equation, call, context)
    elif equation.primitive.name in PRODUCTS and context.within is None:
        is_ours = context.verdict and context.verdict[0] != "as written"
        verdict: Any = context.verdict if is_ours else ("as written", PLAIN_JAX)
        yield _row(equation, context, *verdict)
    inner = context._replace(count=context.count * cost.repetitions(equation))
    if equation.primitive.name == "shard_map":
        is_split = _is_partly_automatic(equation)
        inner = inner._replace(
            placement=context.placement._replace(partitioned=is_split, devices=0)
        )
    for body in jaxprs.inner_jaxprs(equation):
        yield from _rows(body, inner)


def _rows_of_rewrite(rewrite: Rewrite, context: _Context) -> Iterator[Row]:
    reason = rewrite.refusal(context.placement)
    # The ops in a written version that is shown each decide for themselves.
    if context.verdict is None and reason and rewrite.shown is not rewrite.written:
        context = context._replace(verdict=("as written", reason))
    is_shown = reason or context.verdict or rewrite.is_transparent
    rows = _rows(rewrite.shown if is_shown else rewrite.rewritten, context)
    if reason and isinstance(rewrite, Raised) and rewrite.op.parent:
        # The ops of a derivative would repeat their forward pass, and its written equations do not.
        return (row for row in rows if row.op != rewrite.op.lineage()[-1])
    return rows


def _rows_of_call(equation: Equation, call: Call, context: _Context) -> Iterator[Row]:
    implementation, reason = context.verdict or _verdict(call, context.placement)
    body = (call.plain or call).jaxpr
    if call.op.primitive is empty.primitive:
        return
    if whole := _whole(call):
        fusion: Any = ("fused", f"one kernel does {whole}") if implementation == "native" else None
        yield from _rows(body, context._replace(verdict=context.verdict or fusion))
    elif not fused.is_fused(call):
        yield _row(equation, context, implementation, reason)
        if implementation == "decomposition":
            yield from _rows(body, context._replace(within=context.within or call.op.name))
    elif implementation == "native":
        parts = ", ".join(fused.parts_of(call))
        yield from _rows(body, context._replace(verdict=("fused", f"one kernel does {parts}")))
    elif implementation == "form":
        yield from _rows(body, context._replace(verdict=("form", "it reads a packed table")))
    elif fused.is_in_bfloat16(call):
        yield from _rows(body, context._replace(verdict=("decomposition", reason)))
    else:
        yield from _rows(body, context)


def _whole(call: Call) -> str | None:
    """What an op does that is made of fused layers."""
    arguments: Any = call.example.convention
    if call.op.primitive is fused_rows.primitive:
        is_loop = arguments.options["program"].length > 1
        return "the whole loop" if is_loop else "several layers and the work between them"
    is_bottleneck = call.op.primitive is fused.fused_bottleneck.primitive
    return "a depthwise convolution and the 1x1 ones around it" if is_bottleneck else None


def _verdict(call: Call, placement: Placement) -> tuple[Implementation, str]:
    kernel, reason = choice.choose(call, placement)
    return "native" if kernel else "form" if choice.form_for(
        call, placement
    ) else "decomposition", reason


def _row(equation: Equation, context: _Context, implementation: Implementation, reason: str) -> Row:
    charged = 0 if context.within else context.count
    call, operands = call_of(equation), equation.invars
    size = cost.size_in_bytes(x.aval for x in (*equation.invars, *equation.outvars))
    if call:
        operands = pick(operands, (not flag for flag in call.hidden[: len(operands)]))
    products = charged * cost.product_flops(equation)
    return Row(
        op=call.op.name if call else equation.primitive.name,
        shapes=tuple(variable.aval.shape for variable in operands),
        count=context.count,
        implementation=implementation,
        reason=reason,
        flops=products + charged * cost.other_flops(equation),
        bytes=charged * (cost.bytes_moved(call) if call else size),
        product_flops=products,
        within=context.within,
        dtypes=_float_names([variable.aval for variable in operands]),
    )


def _devices_named(equation: Equation) -> int:
    """The size of any mesh or sharding that an equation names, as jit's may."""
    values = jax.tree.leaves(
        [list(v) if isinstance(v, tuple) else v for v in equation.params.values()]
    )
    meshes = (jax.sharding.Mesh, jax.sharding.AbstractMesh)
    sizes = [value.num_devices for value in values if isinstance(value, jax.sharding.Sharding)]
    return max([1, *sizes, *(value.size for value in values if isinstance(value, meshes))])


def _total(rows: list[Row]) -> Row:
    sums: dict[str, Any] = {
        name: sum(getattr(row, name) for row in rows)
        for name in ("count", "flops", "bytes", "product_flops")
    }
    names = dict.fromkeys(name for row in rows for name in row.dtypes)
    return dataclasses.replace(rows[0], dtypes=tuple(names), **sums)


def _is_partly_automatic(equation: Equation) -> bool:
    """Whether XLA may still split the body of a shard_map equation across devices."""
    mesh = equation.params["mesh"]
    manual = {*mesh.manual_axes, *_compat.newly_manual_axes(equation)}
    return any(size > 1 for name, size in mesh.shape.items() if name not in manual)


def _float_names(avals: list[Aval]) -> tuple[str, ...]:
    floats = [x for x in avals if dtypes.is_inexact(x.dtype) and not x.weak_type]
    return tuple(dict.fromkeys(str(x.dtype) for x in floats or avals))
