"""Forward mode and transposition.

The jvp of `op` is `op` and a linear equation `op_jvp`, whose transpose is `op_grad`. Those are ops
with decompositions too, so the same two rules give every higher derivative.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jprim.core import dtypes, tracing
from jprim.core.arguments import Arguments
from jprim.core.call import Call, Derivation, Flags, avals_of, pick, spread
from jprim.core.jaxprs import Aval
from jprim.rules import gradients, residuals


def jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, call: Call
) -> tuple[list[Any], list[Any]]:
    perturbed = tuple(
        dtypes.is_inexact(aval.dtype) and type(tangent) is not ad.Zero
        for aval, tangent in zip(call.in_avals, tangents, strict=True)
    )
    count = len(call.out_avals)
    is_differentiated = any(perturbed) and any(gradients.differentiable_outputs(call))
    call = residuals.saving(call) if is_differentiated else call
    outputs = call.bind(*primals)
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in avals_of(outputs)]
    if not is_differentiated:
        return outputs, zeros

    # Drawing the same numbers again is intended here, and must not count as reusing the key.
    operands = [jax.random.clone(x) if dtypes.is_key(jax.typeof(x).dtype) else x for x in primals]
    leaves = [*operands, *pick(outputs, gradients.saved_outputs(call)), *pick(tangents, perturbed)]
    avals = avals_of(leaves)
    linear = call.memoized(("jvp", perturbed, avals), lambda: _linearized(call, perturbed, avals))
    changes = spread(linear.bind(*leaves), gradients.differentiable_outputs(call), zeros)
    return outputs[:count], changes[:count]


def _linearized(call: Call, perturbed: Flags, avals: tuple[Aval, ...]) -> Call:
    """`op_jvp(operands, saved outputs, tangents)`. Traced late: reverse mode never runs it."""
    differentiable = gradients.differentiable_outputs(call)

    def decomposition(*leaves: Any) -> list[Any]:
        operands, tangents = leaves[: len(perturbed)], leaves[-sum(perturbed) :]
        fn = gradients.restricted(call, operands, perturbed, differentiable)
        return jax.jvp(fn, pick(operands, perturbed), list(tangents))[1]

    sources = (
        *call.operand_sources((True,) * len(perturbed)),
        *call.output_sources(gradients.saved_outputs(call)),
        *call.operand_sources(perturbed, differential=True),
        *call.output_sources(differentiable, differential=True),
    )
    op = call.op.derived("jvp")
    links: dict[str, Any] = {"perturbed": perturbed, "derivation": Derivation(call, sources)}
    if jax.sharding.get_abstract_mesh().manual_axes:
        # The body of a shard_map cannot be traced once its mesh is left.
        return tracing.trace(op, decomposition, avals, call.settings, **links)
    out_avals = [aval.to_tangent_aval() for aval in pick(call.out_avals, differentiable)]
    out_tree = jax.tree.structure([0] * len(out_avals))
    return Call(op, decomposition, avals, tuple(out_avals), out_tree, call.settings, **links)


def transpose(cotangents: Sequence[Any], *leaves: Any, call: Call) -> list[Any]:
    cotangents = [None if type(ct) is ad.Zero else ct for ct in cotangents]
    linear = tuple(map(ad.is_undefined_primal, leaves))
    if all(ct is None for ct in cotangents):
        return [None] * len(leaves)
    if call.derivation is None or call.perturbed is None:
        return _transpose_decomposition(call, leaves, linear, cotangents)

    primal, perturbed = call.derivation.primal, call.perturbed
    first_tangent = len(leaves) - sum(perturbed)
    needed = tuple(map(bool, spread(linear[first_tangent:], perturbed)))
    results = gradients.of(
        primal,
        needed,
        operands=leaves[: len(perturbed)],
        outputs=leaves[len(perturbed) : first_tangent],
        cotangents=spread(cotangents, gradients.differentiable_outputs(primal)),
    )
    return [None] * first_tangent + pick(results, perturbed)


def _transpose_decomposition(
    call: Call, leaves: Sequence[Any], linear: Flags, cotangents: Sequence[Any]
) -> list[Any]:
    """Binds `op_transpose(other operands, cotangents)`, for an op that is applied to tangents."""
    known = tuple(not flag for flag in linear)
    reached = tuple(ct is not None for ct in cotangents)

    def decomposition(*inputs: Any) -> Any:
        fn = gradients.restricted(call, spread(inputs[: sum(known)], known), linear, reached)
        if _is_declared_linear(call, linear):
            # A linear function has the same derivative everywhere.
            origin = map(gradients.zeros_for, pick(call.in_avals, linear))
            return jax.vjp(fn, *origin)[1](list(inputs[sum(known) :]))
        return jax.linear_transpose(fn, *pick(call.in_avals, linear))(list(inputs[sum(known) :]))

    def trace_transposed() -> Call:
        sources = (
            *call.operand_sources(known),
            *call.output_sources(reached, differential=True),
            *call.operand_sources(linear, differential=True),
        )
        op, derivation = call.op.derived("transpose"), Derivation(call, sources)
        return tracing.trace(op, decomposition, avals, call.settings, derivation=derivation)

    inputs = [*pick(leaves, known), *pick(cotangents, reached)]
    avals = avals_of(inputs)
    transposed = call.memoized(("transpose", linear, reached, avals), trace_transposed)
    return spread(transposed.bind(*inputs), linear)


def _is_declared_linear(call: Call, linear: Flags) -> bool:
    arguments = call.example.convention
    names = pick(arguments.leaf_names, linear) if isinstance(arguments, Arguments) else [""]
    return set(names) <= set(call.op.linear)
