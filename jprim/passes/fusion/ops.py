"""Reads the op in a node, whether the user called it or it was raised."""

from typing import Any

from jprim.core.call import Call, call_of
from jprim.graph import Graph, Node, Value
from jprim.lowering.choice import choose
from jprim.lowering.target import Placement
from jprim.passes.raising.raised import opened

ONE_CPU = Placement(("cpu",))


def op_in(graph: Graph, node: Node) -> Node | None:
    """The op whose first result is the node's, unless a user's own kernel computes that."""
    return op_of(opened(graph, node)[0]) if node.kind.startswith("jprim.") else None


def op_of(result: Value) -> Node | None:
    """Likewise, for the op whose first result is `result`."""
    call = call_of(result.node.equation) if result.node else None
    if call is None or call.mapped or not call.settings.is_automatic or has_users_kernel(call):
        return None
    return result.node if result.node and result is result.node.outputs[0] else None


def has_users_kernel(call: Call) -> bool:
    if all(kernel.is_built_in for kernel in call.op.kernels):
        return False
    kernel = choose(call, ONE_CPU).kernel
    return kernel is not None and not kernel.is_built_in


def arguments_of(op: Node) -> dict[str, Any]:
    """Those of an op, by name, with a Value for each array."""
    arguments: Any = op.params["call"].convention
    operands = zip(arguments.operand_names, arguments.tree.unflatten(op.inputs), strict=True)
    return dict(operands) | arguments.options
