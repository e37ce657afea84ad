"""Writes a traced program as JSON: the user's own equations, and jprim's ops by name."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jprim import _compat
from jprim.core import dtypes, settings
from jprim.core.call import REGISTRY, Call, call_of
from jprim.core.jaxprs import Jaxpr
from jprim.core.rewrite import rewrite_of
from jprim.graph import Graph, Node, Value, equations
from jprim.ops.fused import pack
from jprim.passes.raising import misses, singles
from jprim.serving.saved import exports
from jprim.serving.saved.primitives import FUNCTIONS, IDENTITIES, STEPS
from jprim.serving.saved.values import Json, Slot, Unsavable, encoded, encoded_tree

# The flags that change what an op computes.
_PARTITIONABLE = "jax_threefry_partitionable"
FLAGS = ("jax_default_matmul_precision", "jax_default_prng_impl", _PARTITIONABLE)

_PLACING = ("out_sharding", "sharding")


def op_named(name: str) -> Any:
    """A built-in op, or None. A user's would not be there to load."""
    op = pack if name == pack.name else REGISTRY.get(name)
    return op if op is not None and op.__module__.startswith("jprim.ops.") else None


class Writer:
    """Writes one program.

    Args:
        array_number: Gives the number under which a closed-over array is stored.

    Attributes:
        numbers: The single numbers that it has written into the program.
        left_out: What it has left out, since that changes only how and where the program runs.
    """

    def __init__(self, array_number: Callable[[Value], int]) -> None:
        self._array_number = array_number
        self.numbers: list[Any] = []
        self.left_out: list[Any] = []

    def program(self, jaxpr: Jaxpr) -> Json:
        return self.graph(Graph(jaxpr, inlines=self._inlines))

    def graph(self, graph: Graph) -> Json:
        nodes = graph.live_nodes
        values = [*graph.inputs, *(y for node in nodes for y in node.outputs)]
        places = {value: place for place, value in enumerate(values)}

        def atoms(values: list[Value]) -> Json:
            return [places[x] if x in places else self._given(x) for x in values]

        steps = [self._step(x) | {"in": atoms(x.inputs), "out": len(x.outputs)} for x in nodes]
        return {"inputs": len(graph.inputs), "steps": steps, "outputs": atoms(graph.outputs)}

    def _inlines(self, equation: Any) -> bool:
        if equation.primitive.name == "jit" and not equations.is_plain_jit(equation):
            self.left_out.append({k: x for k, x in equation.params.items() if k != "jaxpr"})
        return equations.is_any_call(equation)

    def _given(self, value: Value) -> Json:
        if value.shape or dtypes.is_key(value.dtype):
            return {"array": self._array_number(value)}
        self.numbers.append(value.given)
        data = np.asarray(value.given).astype(value.dtype).tobytes().hex()
        return {"dtype": value.dtype.name, "bytes": data, "weak": bool(value.aval.weak_type)}

    def _step(self, node: Node) -> Json:
        try:
            is_plain = all(isinstance(x.aval, jax.core.ShapedArray) for x in node.inputs)
            if "callback" in node.kind or not is_plain:
                raise Unsavable("it calls back into Python, or takes a reference")
            if node.equation.effects and not equations.holds_plain_jax(node.equation):
                raise Unsavable("it has effects")
            step = self._with_bodies(node) or self._primitive(node)
            return step or {"step": "export", "bytes": exports.written(node)}
        except Unsavable as error:
            if isinstance(error, _Named):
                raise
            where = misses.source_of(node.origin)
            raise _Named(f"{node.kind}, at {where}, could not be loaded: {error}.") from error

    def _with_bodies(self, node: Node) -> Json:
        params, kind = node.params, node.equation.primitive.name
        options: dict[str, Any] = {}
        if call := call_of(node.equation):
            self.left_out.append(call.settings)
            if step := _op(call):
                return step
            kind, bodies = "call", [call.jaxpr]
        elif rewrite := rewrite_of(node.equation):
            kind, bodies = "call", [rewrite.written]
        elif kind == "jit":
            if params["name"] in FUNCTIONS and singles.is_call_of(node, FUNCTIONS[params["name"]]):
                return {"step": f"linalg.{params['name']}", "options": {}}
            kind, bodies = "call", [params["jaxpr"]]
        elif kind == "scan":
            constants, carried = _compat.scan_counts(node.equation)
            options = {name: params[name] for name in ("length", "reverse", "unroll")}
            options |= {"constants": constants, "carried": carried}
            bodies = [params["jaxpr"]]
        elif kind == "while" and not params["cond_jaxpr"].out_avals[0].shape:
            options = {name: params[name] for name in ("cond_nconsts", "body_nconsts")}
            bodies = [params["cond_jaxpr"], params["body_jaxpr"]]
        elif kind == "cond" and not params.get("branches_platforms"):
            bodies = list(params["branches"])
        elif kind == "cond":
            # Any platform but those that are named takes the branch that has None.
            options = {"platforms": params["branches_platforms"]}
            kind, bodies = "by_platform", list(params["branches"])
        else:
            return None
        return {"step": kind, "options": _all(options), "bodies": list(map(self.program, bodies))}

    def _primitive(self, node: Node) -> Json:
        name, params = node.equation.primitive.name.replace("-", "_"), dict(node.params)
        if name == "platform_index":
            return {"step": "dim_as_value", "options": {"dim": 0}}
        if name in IDENTITIES:
            self.left_out.append(params)
            return {"step": "identity", "options": {}}
        if name not in STEPS:
            return None
        if name.startswith("scatter") and (name != "scatter" or params["update_jaxpr"] is None):
            del params["update_jaxpr"], params["update_consts"]
        if "impl" in params:
            params["impl"] = params["impl"].name
        wanted = STEPS[name].parameters
        others = (x for key, x in params.items() if key not in (*wanted, *_PLACING))
        if any(x is not None for x in others) or not params.keys() >= set(wanted):
            return None
        with contextlib.suppress(Unsavable):
            step = {"step": name, "options": _all({key: params[key] for key in wanted})}
            if name.startswith("random_"):
                with node.equation.ctx.manager:
                    step["flags"] = {_PARTITIONABLE: settings.jax_flag(_PARTITIONABLE)}
            return step
        return None


class _Named(Unsavable):
    """It already says which equation, inside any loops, is the cause."""


def _op(call: Call) -> Json:
    """The step for a built-in op or a vmap of one, or None if only its body can be stored."""
    axes, example = [], call
    while example.mapped:
        axes.append(example.mapped.in_axes)
        example = example.mapped.example
    op = op_named(call.op.name)
    if op is None or op._definition is not call.op or example.plain:
        return None
    arguments: Any = example.convention
    operands = arguments.tree.unflatten([Slot(place) for place in range(len(call.in_avals))])
    with contextlib.suppress(Unsavable):
        return {
            "step": "op",
            "name": call.op.name,
            "operands": encoded_tree(dict(zip(arguments.operand_names, operands, strict=True)), ""),
            "options": _all(arguments.options),
            "mapped": encoded(axes),
            "flags": _all({name: call.settings.flag(name) for name in FLAGS}),
        }
    return None


def _all(options: Any) -> Json:
    return {name: encoded(value) for name, value in options.items()}
