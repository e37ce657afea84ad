"""`explain`: which ops a function holds, what each costs, and how it will run."""

import collections
import dataclasses
import html
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.call import call_of, pick
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.lowering.choice import choose
from jprim.lowering.target import Placement
from jprim.passes import cost, walk


@dataclasses.dataclass(frozen=True)
class Row:
    """The uses of one op that have the same operand shapes and run the same way.

    Attributes:
        op: The bare name, or that of a product in plain JAX: "dot_general", "conv_general_dilated".
        shapes: The shape of each array that the op takes.
        count: How often it runs, with the lengths of enclosing scans multiplied in.
        implementation: "native" or "decomposition".
        reason: Why it runs that way.
        flops: An estimate of the arithmetic in all `count` runs.
        bytes: The size of the operands and outputs of all `count` runs.
        product_flops: The part of `flops` that is in matrix products and convolutions.
        within: The op whose decomposition holds this one, if any. That op's row has the cost.
    """

    op: str
    shapes: tuple[tuple[int, ...], ...]
    count: int
    implementation: Literal["native", "decomposition"]
    reason: str
    flops: int
    bytes: int
    product_flops: int
    within: str | None = None


_COLUMNS = ("op", "shapes", "count", "flops", "bytes", "implementation", "reason")
_RIGHT_ALIGNED = ("count", "flops", "bytes")


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` found. It prints as a table, and shows as HTML in a notebook."""

    rows: list[Row]

    @property
    def flops(self) -> int:
        return sum(row.flops for row in self.rows)

    @property
    def product_flops(self) -> int:
        return sum(row.product_flops for row in self.rows)

    @property
    def bytes(self) -> int:
        return sum(row.bytes for row in self.rows)

    def __repr__(self) -> str:
        if not self.rows:
            return "no jprim ops"
        table = [_COLUMNS, *map(_cells, self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        pads = [str.rjust if name in _RIGHT_ALIGNED else str.ljust for name in _COLUMNS]
        return "\n".join(
            "  ".join(
                pad(cell, width) for pad, cell, width in zip(pads, line, widths, strict=True)
            ).rstrip()
            for line in table
        )

    def _repr_html_(self) -> str:
        def line(tag: str, cells: tuple[str, ...]) -> str:
            return (
                "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells) + "</tr>"
            )

        body = "".join(line("td", _cells(row)) for row in self.rows)
        return f"<table><thead>{line('th', _COLUMNS)}</thead><tbody>{body}</tbody></table>"


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists the ops in `fn(*args, **kwargs)`, their cost, and which get a kernel under jit.

    Nothing is run. Arrays among the arguments may be ShapeDtypeStructs.

    >>> import jprim
    >>> report = explain(jprim.sqrt, jax.numpy.ones((4, 8)))
    >>> [(row.op, row.shapes, row.implementation) for row in report.rows]
    [('sqrt', ((4, 8),), 'decomposition')]
    """
    if not callable(fn):
        raise TypeError(f"explain: fn is {fn!r}, but must be a function.")
    program = walk.trace(fn, args, kwargs)
    placement = Placement.of_arrays([*program.inputs, *_compat.constants(program.jaxpr)])
    placement = placement.across(max(map(_devices_named, walk.equations(program.jaxpr)), default=1))

    groups = collections.defaultdict(list)
    for row in _rows(program.jaxpr, placement, count=1):
        groups[row.op, row.shapes, row.implementation, row.reason, row.within].append(row)
    return Explanation([_total(rows) for rows in groups.values()])


def _rows(
    jaxpr: Jaxpr, placement: Placement, count: int, within: str | None = None
) -> Iterator[Row]:
    for equation in _compat.opened(jaxpr).eqns:
        if call := call_of(equation):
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
            yield _row(equation, equation.primitive.name, count, size, "it is plain JAX", within)
        inner_placement = placement
        if equation.primitive.name == "shard_map":
            inner_placement = placement._replace(
                partitioned=_is_partly_automatic(equation), devices=0
            )
        for inner in jaxprs.inner_jaxprs(equation):
            yield from _rows(inner, inner_placement, count * cost.repetitions(equation), within)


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
    return dataclasses.replace(rows[0], **sums)


def _cells(row: Row) -> tuple[str, ...]:
    shapes = " ".join("x".join(map(str, shape)) or "()" for shape in row.shapes)
    amounts = ("", "") if row.within else (_abbreviated(row.flops), _abbreviated(row.bytes))
    name = f"{row.within} > {row.op}" if row.within else row.op
    return (name, shapes, str(row.count), *amounts, row.implementation, row.reason)


def _abbreviated(amount: Any) -> str:
    if not jax.export.is_symbolic_dim(amount):
        for unit, letter in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
            if amount >= unit:
                return f"{amount / unit:.1f}{letter}"
    return str(amount)


def _is_partly_automatic(equation: Equation) -> bool:
    """Whether XLA may still split the body of a shard_map equation across devices."""
    mesh = equation.params["mesh"]
    manual = {*mesh.manual_axes, *_compat.newly_manual_axes(equation)}
    return any(size > 1 for name, size in mesh.shape.items() if name not in manual)
