"""A region is some equations that are lowered together, once the target is known.

It is a chain, a gate or a recurrent scan. On one CPU it is rearranged. Anywhere else, and in an
export, it is lowered as it was written. A transformation dissolves it, and marks its loops again.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, mlir
from jax.interpreters.batching import fancy_primitive_batchers

from jprim import _compat
from jprim.core import dtypes, settings
from jprim.core.call import call_of, pick, spread
from jprim.core.jaxprs import Equation, Jaxpr, Parts
from jprim.graph import equations
from jprim.graph import graph as graphs
from jprim.graph.graph import Graph, Node, Value
from jprim.lowering import execution, naming
from jprim.lowering.target import Placement
from jprim.passes import evaluation
from jprim.passes.arranging import chains, fusion, gates, recurrences
from jprim.passes.arranging.fixed import Store, at_hand
from jprim.passes.arranging.staging import Staging
from jprim.reports import cost

# A loop's weights are packed before it if they have no more bytes than this. Larger ones do not
# stay in the cache, so a packed copy would cost memory and gain little.
_MOST_PACKED = 2**23

_REGION = Primitive(equations.REGION)
_REGION.multiple_results = True


def may_be_needed() -> bool:
    """Whether the program seems bound for one CPU. A wrong guess costs speed, and nothing else."""
    return settings.Settings.current().is_automatic and Placement.of_arrays([]).is_one_cpu


def mark(graph: Graph) -> None:
    _mark_loops(graph)
    for chain in _fused(graph, Placement(("cpu",))):
        _enclose(chain.with_copies(), chain.inputs, [chain.result])
    for gate in gates.found_in(graph, Placement(("cpu",))):
        _enclose(gate.nodes, gate.inputs, gate.nodes[-1].outputs, gate.kernel())


def _fused(graph: Graph, placement: Placement) -> list[chains.Chain]:
    found = (chain for chain in chains.found_in(graph) if not chain.is_bare)
    return [x for x in found if fusion.fits(x, placement) and fusion.wins(x, placement)]


def fused_with(equation: Equation, placement: Placement) -> dict[int, str]:
    """For the `id` of each equation in a region that shares a kernel, what it is fused with."""
    if equation.primitive is not _REGION or not placement.is_one_cpu:
        return {}
    jaxpr, partners = equation.params["jaxpr"], {}
    if equation.params["kernel"]:
        gate, norm = _compat.opened(jaxpr).eqns
        return {id(gate): "batch_norm_grad", id(norm): "its activation's gradient"}
    for chain in _fused(Graph(jaxpr), placement):
        names = {node: _name(node) for node in chain.nodes}
        for node in chain.nodes:
            others = [name for other, name in names.items() if other is not node]
            widening = [f"{chain.weights.dtype} weights"] * (
                chain.weights.dtype != chain.kernel.dtype
            )
            partners[id(node.equation)] = ", ".join(dict.fromkeys([*widening, *others]))
    return partners


def _name(node: Node) -> str:
    if call := call_of(node.equation):
        return call.op.name
    return "a clamp" if node.kind in ("custom_jvp_call", "max", "min") else node.kind


def _mark_loops(graph: Graph) -> None:
    for node in graph.nodes:
        is_recurrent = (
            node.kind == "scan" and node.is_live and recurrences.weights_of(node.equation)
        )
        if is_recurrent and all(x.aval.sharding.mesh.empty for x in (*node.inputs, *node.outputs)):
            _enclose([node], list(dict.fromkeys(node.inputs)), node.outputs)


def _enclose(
    nodes: list[Node], inputs: list[Value], outputs: list[Value], kernel: Any = None
) -> None:
    """`kernel` computes the outputs from the inputs. Without one, `staging` does."""
    # A number stays inside, where it can be seen to be a clamp's limit.
    inputs = [x for x in inputs if kernel or x.given is None or x.shape]

    def run(*operands: Any) -> list[Any]:
        evaluation.run_nodes(nodes, arrays := dict(zip(inputs, operands, strict=True)))
        return evaluation.read(outputs, arrays)

    jaxpr = jax.make_jaxpr(run)(*(x.aval for x in inputs))
    graphs.replace(
        nodes[-1], functools.partial(_REGION.bind, jaxpr=jaxpr, kernel=kernel), inputs, outputs
    )


def _loop_in(jaxpr: Jaxpr) -> Equation | None:
    return next((x for x in _compat.opened(jaxpr).eqns if x.primitive.name == "scan"), None)


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, jaxpr: Jaxpr, kernel: Any) -> Any:
    placement = execution.placement_of(ctx)
    if not placement.is_one_cpu:
        return mlir.lower_fun(jaxpr_as_fun(jaxpr))(ctx, *operands)
    return naming.lower(
        ctx, "jprim.fused", kernel or functools.partial(_staged, jaxpr, placement), *operands
    )


def _staged(jaxpr: Jaxpr, placement: Placement, *inputs: Any) -> Sequence[Any]:
    staging = Staging(Store(), placement)
    if (loop := _loop_in(jaxpr)) is None:
        return staging.arrays(jaxpr, *inputs)
    graph = Graph(jaxpr)
    (node,), arrays = graph.nodes, dict(zip(graph.inputs, inputs, strict=True))
    constants, carried, stacked = Parts.of(loop, evaluation.read(node.inputs, arrays))
    if cost.size_in_bytes(x.aval for x in recurrences.weights_of(loop)) <= _MOST_PACKED:
        constants = [staging.store.array(jax.numpy.asarray(x)) for x in constants]
    outputs = staging.scan(loop, [*constants, *carried, *stacked])
    return evaluation.read(
        graph.outputs, arrays | dict(zip(node.outputs, map(at_hand, outputs), strict=True))
    )


def _dissolved(fn: Callable[..., Sequence[Any]], *arrays: Any) -> tuple[list[Any], list[Value]]:
    """`fn(*arrays)` with its loops marked, and the results as values of its graph."""
    graph = Graph(jax.make_jaxpr(fn)(*arrays), keeps_jits=True)
    _mark_loops(graph)
    return evaluation.function_of(graph)(*arrays), graph.outputs


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: Jaxpr, **__: Any) -> Any:
    varies = [type(x) is not ad.Zero and x.dtype != jax.dtypes.float0 for x in tangents]
    is_float = [dtypes.is_inexact(aval.dtype) for aval in jaxpr.out_avals]

    def both(*arrays: Any) -> list[Any]:
        primals, tangents = arrays[: len(varies)], arrays[len(varies) :]

        def fn(*varied: Any) -> tuple[list[Any], list[Any]]:
            outputs = jaxpr_as_fun(jaxpr)(*spread(varied, varies, primals))
            return pick(outputs, is_float), outputs

        if _loop_in(jaxpr) is None:
            _, changes, outputs = jax.jvp(fn, tuple(pick(primals, varies)), tangents, has_aux=True)
        else:
            # As two loops, since JAX could not cut a region in two.
            _, linear, outputs = jax.linearize(fn, *pick(primals, varies), has_aux=True)
            changes = linear(*tangents)
        return [*outputs, *changes]

    results, values = _dissolved(both, *primals, *pick(tangents, varies))
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    pairs = zip(results[len(zeros) :], values[len(zeros) :], pick(zeros, is_float), strict=True)
    changes = [change if value.constant is None else zero for change, value, zero in pairs]
    return results[: len(zeros)], spread(changes, is_float, zeros)


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: Jaxpr, **__: Any) -> list[Any]:
    linear = list(map(ad.is_undefined_primal, operands))
    known, reached = [not x for x in linear], [type(x) is not ad.Zero for x in cotangents]

    def transposed(*arrays: Any) -> Any:
        given = spread(arrays[: sum(known)], known)
        return jax.linear_transpose(
            lambda *varied: pick(jaxpr_as_fun(jaxpr)(*spread(varied, linear, given)), reached),
            *pick(jaxpr.in_avals, linear),
        )(list(arrays[sum(known) :]))

    results, _ = _dissolved(transposed, *pick(operands, known), *pick(cotangents, reached))
    return spread(results, linear)


def _batch(
    axis: Any, operands: Sequence[Any], axes: Sequence[Any], *, jaxpr: Jaxpr, kernel: Any
) -> Any:
    if all(place is None for place in axes):
        return _REGION.bind(*operands, jaxpr=jaxpr, kernel=kernel), [None] * len(jaxpr.out_avals)
    are_mapped: list[bool] = []

    def example(*arrays: Any) -> tuple[list[Any], list[Any]]:
        outputs = jaxpr_as_fun(jaxpr)(*arrays)
        are_mapped.extend(map(_compat.is_mapped, outputs))
        return pick(outputs, are_mapped), pick(outputs, (not flag for flag in are_mapped))

    def batched(*arrays: Any) -> list[Any]:
        mapped, shared = jax.vmap(example, tuple(axes), (0, None))(*arrays)
        return spread(mapped, are_mapped, spread(shared, [not flag for flag in are_mapped]))

    return _dissolved(batched, *operands)[0], [0 if flag else None for flag in are_mapped]


_REGION.def_impl(lambda *operands, jaxpr, kernel: jaxpr_as_fun(jaxpr)(*operands))
_REGION.def_abstract_eval(lambda *_, jaxpr, kernel: jaxpr.out_avals)
mlir.register_lowering(_REGION, _lower)
ad.primitive_jvps[_REGION] = _jvp
ad.primitive_transposes[_REGION] = _transpose
fancy_primitive_batchers[_REGION] = _batch
