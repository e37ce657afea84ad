"""Gives layers their fixed weights in the type and the layout that their kernels read."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias

from jax import lax

from jprim.core import settings
from jprim.graph import CHEAP, Graph, Value
from jprim.kernels.cpu import library
from jprim.ops.fused import Format, Matrix, pack, unpacked
from jprim.ops.linear_algebra import linear
from jprim.passes.fixed import Scope
from jprim.passes.fusion import fuse
from jprim.passes.fusion.layers import Layer, layers_in
from jprim.passes.fusion.ops import arguments_of

# Takes a fixed value, its shape as a matrix, and any reason why its user needs it exact.
Narrow: TypeAlias = Callable[[Value, Matrix, str | None], Format | None]

# How many cheap steps after a layer a sine is looked for.
_MOST_STEPS = 8


@dataclasses.dataclass(frozen=True)
class Storage:
    """How fixed weights are kept.

    Attributes:
        has_kernels: Whether the program is for one CPU, with the choice of kernels left to jprim.
        packs: Whether they may be copied into the kernels' layout.
        fuses_all: Whether a layer gets its fused op even where it would not gain by itself.
        narrow: Chooses a narrow format for a matrix.
    """

    has_kernels: bool = True
    packs: bool = True
    fuses_all: bool = False
    narrow: Narrow = dataclasses.field(default=lambda *_: None)


def orient(scope: Scope, storage: Storage) -> Graph:
    """Swaps the operands of a product without a bias, if the one taken for x is the fixed one."""
    graph = scope.graph
    for layer in layers_in(graph):
        op, x = layer.op, layer.x
        if op.kind != "jprim.linear" or [len(x.shape) for x in op.inputs] != [2, 2]:
            continue
        if (
            not scope.get(layer.kernel)
            and (fixed := scope.get(x))
            and scope.table.is_made_of_inputs(fixed)
        ):
            matrix = Matrix(x.shape, x.dtype, x.shape[0], is_transposed=True)
            node = next(node for node in layer.nodes if node.kind == op.kind)
            narrow = storage.narrow(fixed, matrix, _why_exact(node.outputs[0], op))
            if narrow or (storage.has_kernels and storage.packs and fuse.is_large(op.equation)):
                graph.replace(node.outputs, [layer.rearranged or op.outputs[0]])
                graph.splice(functools.partial(_swapped, arguments_of(op)), op.inputs, op)
    return graph.edited()


def _swapped(arguments: dict[str, Any], x: Any, kernel: Any) -> list[Any]:
    precision = arguments["precision"]
    precision = precision[::-1] if type(precision) is tuple else precision
    rows = kernel if arguments["transposed"] else kernel.T
    with settings.default_semantics():
        return [linear(rows, x, precision=precision, transposed=True).T]


def pack_layers(scope: Scope, storage: Storage) -> Graph:
    """Fuses each layer, with its weights packed if they are fixed."""
    graph = scope.graph
    for layer in layers_in(graph):
        fixed = scope.get(layer.weights)
        is_fixed = fixed and storage.packs and scope.table.is_made_of_inputs(fixed)
        if fixed and is_fixed and _pack(graph, layer, fixed, storage):
            continue
        may_gain = not layer.is_bare and fuse.is_large(layer.op.equation)
        if storage.has_kernels and (may_gain or storage.fuses_all):
            fuse.splice(graph, layer, is_forced=storage.fuses_all)
    return graph.edited()


def _pack(graph: Graph, layer: Layer, fixed: Value, storage: Storage) -> bool:
    if (matrix := layer.matrix) is None:
        return False
    why_exact = _why_exact(layer.nodes[-1].outputs[0], layer.op)
    narrow = storage.narrow(fixed, matrix, why_exact) if layer.is_dense else None
    # Without kernels, these widths leave the elements in their order.
    width = 1 if matrix.is_transposed else matrix.outputs
    in_bfloat16 = narrow is not None and narrow.compute == "bfloat16"
    if in_bfloat16 and (library.multiplies_bfloat16() or not storage.has_kernels):
        # XLA multiplies them, as one matrix.
        width = matrix.outputs
    elif storage.has_kernels and library.instruction_set():
        width = library.panel()
    format = narrow or Format(matrix.dtype)
    packed = functools.partial(pack, matrix=matrix, width=width, format=format)
    if narrow:
        # Whatever its size, the layer is better off with the kernel than with a widened copy.
        if not ((storage.has_kernels or in_bfloat16) and fuse.splice(graph, layer, packed, narrow)):
            _read_through(graph, layer, lambda weights: unpacked(packed(weights), matrix))
        return True
    is_wanted = storage.has_kernels and (storage.fuses_all or fuse.is_large(layer.op.equation))
    return is_wanted and fuse.splice(graph, layer, packed, is_forced=storage.fuses_all)


def _read_through(graph: Graph, layer: Layer, fn: Callable[[Any], Any]) -> None:
    """Has a layer's op, and nothing else, read `fn` of its weights."""
    scales = layer.affine["scale"].inputs if "scale" in layer.affine else []
    others = [layer.x, *layer.op.inputs[2:], *scales]
    node = next(node for node in layer.nodes if node.kind == layer.op.kind)
    op = graph.part([layer.weights, *others], [layer.rearranged or layer.op.outputs[0]])
    graph.splice(lambda weights, *rest: op(fn(weights), *rest), [layer.weights, *others], node)


def _why_exact(result: Value, op: Any) -> str | None:
    default = op.params["call"].settings.flag("jax_default_matmul_precision")
    precision = arguments_of(op)["precision"] or default
    levels = precision if type(precision) is tuple else (precision,)
    if any(level in ("highest", "float32", lax.Precision.HIGHEST) for level in levels):
        return "its product asks for the highest precision"
    return why_angles_are_exact(result)


def why_angles_are_exact(result: Value) -> str | None:
    values = [result]
    for _ in range(_MOST_STEPS):
        users = {user for x in values for user in x.live_users}
        if any(user.kind in ("cos", "sin") for user in users):
            return "it gives angles, whose sines would show the rounding"
        values = [y for user in users if user.kind in CHEAP for y in user.outputs]
    return None
