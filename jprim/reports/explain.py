"""`explain`: which ops a function holds, what each costs, and how it will run."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jprim import _compat
from jprim.core import dtypes, jaxprs
from jprim.core.call import call_of, pick
from jprim.core.jaxprs import Aval, Equation, Jaxpr
from jprim.lowering.choice import choose
from jprim.lowering.target import Placement
from jprim.passes import walk
from jprim.passes.arranging import regions
from jprim.passes.raising import misses
from jprim.reports import cost
from jprim.reports.explanation import PLAIN_JAX, Explanation, Row


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the ops in `fn(*args, **kwargs)`, their cost, and which get a kernel under jit.

    It also lists what a `recompose` inside `fn` nearly raised. Nothing is run.
    Arrays among the arguments may be ShapeDtypeStructs.

    >>> import jprim
    >>> report = explain(jprim.sqrt, jax.numpy.ones((4, 8)))
    >>> [(row.op, row.shapes, row.implementation) for row in report.rows]
    [('sqrt', ((4, 8),), 'decomposition')]
    """
    if not callable(fn):
        raise TypeError(f"explain: fn is {fn!r}, but must be a function.")
    with misses.collected() as missed:
        program = walk.trace(fn, args, kwargs)
    placement = Placement.of_arrays([*program.inputs, *_compat.constants(program.jaxpr)])
    placement = placement.across(max(map(_devices_named, walk.equations(program.jaxpr)), default=1))

    groups = collections.defaultdict(list)
    for row in _rows(program.jaxpr, placement, count=1):
        groups[row.op, row.shapes, row.implementation, row.reason, row.within].append(row)
    return Explanation([_total(rows) for rows in groups.values()], missed)


def _rows(
    jaxpr: Jaxpr,
    placement: Placement,
    count: int,
    within: str | None = None,
    partners: dict[int, str] | None = None,
) -> Iterator[Row]:
    for equation in _compat.opened(jaxpr).eqns:
        if (call := call_of(equation)) and partners and id(equation) in partners:
            reason = f"it is fused with {partners[id(equation)]}"
            row = _row(equation, call.op.name, count, cost.bytes_moved(call), reason, within)
            yield dataclasses.replace(row, implementation="native")
        elif call:
            kernel, reason = choose(call, placement)
            row = _row(equation, call.op.name, count, cost.bytes_moved(call), reason, within)
            if kernel:
                yield dataclasses.replace(row, implementation="native")
            else:
                yield row
                yield from _rows(
                    (call.plain or call).jaxpr, placement, count, within or call.op.name
                )
        elif equation.primitive.name in cost.PRODUCTS and within is None:
            size = cost.size_in_bytes(v.aval for v in (*equation.invars, *equation.outvars))
            yield _row(equation, equation.primitive.name, count, size, PLAIN_JAX, within)
        inner_placement = placement
        if equation.primitive.name == "shard_map":
            inner_placement = placement._replace(
                partitioned=_is_partly_automatic(equation), devices=0
            )
        for inner in jaxprs.inner_jaxprs(equation):
            times, fused = (
                count * cost.repetitions(equation),
                regions.fused_with(equation, placement),
            )
            yield from _rows(inner, inner_placement, times, within, fused)


def _row(
    equation: Equation, op: str, count: int, size: int, reason: str, within: str | None
) -> Row:
    charged = 0 if within else count
    call, operands = call_of(equation), equation.invars
    if call:
        operands = pick(operands, (not flag for flag in call.hidden[: len(operands)]))
    products = charged * cost.product_flops(equation)
    return Row(
        op=op,
        shapes=tuple(variable.aval.shape for variable in operands),
        count=count,
        implementation="decomposition",
        reason=reason,
        flops=products + charged * cost.other_flops(equation),
        bytes=charged * size,
        product_flops=products,
        within=within,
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
