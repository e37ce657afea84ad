"""Has look-ups read a packed table: one that is narrowed, or that a dense layer shares."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jprim.core import settings
from jprim.core.call import avals_of, call_of
from jprim.core.rewrite import rewrite_of
from jprim.graph import Graph, Node, Value, holds
from jprim.graph.evaluation import as_written
from jprim.graph.graph import traced
from jprim.lowering.target import Placement
from jprim.ops.fused import Format, Matrix, pack, packed_embedding, unpacked
from jprim.passes.fixed import Scope
from jprim.passes.fusion.layers import is_plain
from jprim.passes.fusion.ops import arguments_of, has_users_kernel
from jprim.passes.fusion.packing import Storage, why_angles_are_exact
from jprim.passes.raising.raised import raised


def pack_tables(scope: Scope, storage: Storage) -> Graph:
    graph = scope.graph
    # Asking for a packed matrix enters it among the users of its fixed source.
    for node in (x for x in graph.live_nodes if x.kind == pack.primitive.name):
        scope.get(node.outputs[0])
    for node in (x for x in graph.live_nodes if x.kind == "jprim.embedding"):
        if (table := _table_of(node)) is None:
            continue
        # A table that is a widened copy is stored as its source is.
        source = table.source if table.kind == "convert_element_type" else None
        stored = source if source and holds(table.dtype, source.dtype) else table
        if not (fixed := scope.get(stored)) or not scope.table.is_made_of_inputs(fixed):
            continue
        matrix = Matrix(stored.shape, stored.dtype, stored.shape[0], is_transposed=True)
        narrow = storage.narrow(fixed, matrix, why_angles_are_exact(node.outputs[0]))
        format = narrow or Format(matrix.dtype)
        packs = (arguments_of(x) for x in fixed.users if x.kind == pack.primitive.name)
        widths = [x["width"] for x in packs if (x["matrix"], x["format"]) == (matrix, format)]
        if narrow or widths:
            options = {"matrix": matrix, "width": max(widths, default=1), "format": format}
            look_up = functools.partial(_look_up, node, node.inputs.index(table), options)
            graph.splice(look_up, [stored if x is table else x for x in node.inputs], node)
    return graph.edited()


def _ops_of(node: Node) -> Graph:
    rewrite = rewrite_of(node.equation)
    return Graph(rewrite.rewritten) if rewrite else Graph().part(node.inputs, node.outputs)


def _table_of(node: Node) -> Value | None:
    """The operand that a look-up's op takes as its table."""
    ops = _ops_of(node)
    op = next(x for x in ops.nodes if x.kind == node.kind)
    call, table = op.params["call"], op.inputs[1]
    if call.mapped or has_users_kernel(call) or arguments_of(op)["out_sharding"]:
        return None
    is_taken = table in ops.inputs and is_plain(table) and len(node.outputs) == 1
    return node.inputs[ops.inputs.index(table)] if is_taken else None


def _look_up(node: Node, place: int, options: dict[str, Any], *operands: Any) -> list[Any]:
    """As written it unpacks the whole table, which only `checkify` does."""
    matrix, dtype = options["matrix"], node.inputs[place].dtype
    packed = pack(operands[place], **options)
    leaves, tree = jax.tree.flatten((operands[:place], packed, operands[place + 1 :]))

    def evaluate(is_as_written: bool, *arrays: Any) -> Sequence[Any]:
        before, packed, after = jax.tree.unflatten(tree, arrays)
        inputs = [*before, unpacked(packed, matrix).astype(dtype), *after]

        def rebind(op: Node, operands: Sequence[Any]) -> Sequence[Any]:
            if not call_of(op.equation):
                return as_written(op, operands)
            padding_idx = arguments_of(op)["padding_idx"]
            rows = packed_embedding(operands[0], packed, matrix=matrix, padding_idx=padding_idx)
            return [rows.astype(dtype)]

        return as_written(node, inputs) if is_as_written else _ops_of(node)(*inputs, rebind=rebind)

    with settings.default_semantics():
        written, ops = (
            traced(functools.partial(evaluate, x), avals_of(leaves)) for x in (True, False)
        )
    return raised(written, ops, Placement.expected().platforms).bind(*leaves)
