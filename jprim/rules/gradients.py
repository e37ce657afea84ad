"""Reverse mode: binds `op_grad`, from the op's backward rule or else from its body."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jprim.core import checks, dtypes, jaxprs, tracing
from jprim.core.arguments import Arguments
from jprim.core.call import Call, Derivation, Flags, Hook, avals_of, pick, spread
from jprim.core.jaxprs import Aval
from jprim.rules import sharding


def of(
    call: Call,
    needed: Flags,
    operands: Sequence[Any],
    outputs: Sequence[Any],
    cotangents: Sequence[Any],
) -> list[Any]:
    """The gradient of each `needed` operand, and None for the others.

    Args:
        call: What to differentiate.
        needed: Which operands get a gradient.
        operands: All of the call's operands.
        outputs: Its `saved_outputs`.
        cotangents: One per output, None where nothing depends on it.
    """
    results: list[Any] = [None] * len(needed)
    if call.op.backward:
        results = _by_rule(call, needed, operands, outputs, cotangents)
    remaining = tuple(flag and result is None for flag, result in zip(needed, results, strict=True))
    if any(remaining):
        results = spread(_from_body(call, remaining, operands, cotangents), remaining, results)
    return results


def differentiable_outputs(call: Call) -> Flags:
    pairs = zip(call.out_avals, _hidden_outputs(call), strict=True)
    return tuple(dtypes.is_inexact(aval.dtype) and not is_hidden for aval, is_hidden in pairs)


def saved_outputs(call: Call) -> Flags:
    """Which outputs the gradient takes: those that the backward rule names, and the residuals."""
    hidden = _hidden_outputs(call)
    if call.op.backward is None or _recomputes_outputs(call):
        return hidden
    return tuple(map(operator.or_, _named_output_flags(call), hidden))


def _hidden_outputs(call: Call) -> Flags:
    return call.hidden[len(call.in_avals) :]


def restricted(
    call: Call, operands: Sequence[Any], free: Flags, kept: Flags
) -> Callable[..., list[Any]]:
    """The decomposition as a function from its `free` operands to its `kept` outputs."""
    plain = call.plain or call
    kept = kept[: len(plain.out_avals)]
    return lambda *values: pick(plain.expand(*spread(values, free, operands)), kept)


def _from_body(
    call: Call, needed: Flags, operands: Sequence[Any], cotangents: Sequence[Any]
) -> list[Any]:
    reached = tuple(ct is not None for ct in cotangents)

    def vjp(*leaves: Any) -> Any:
        cts, primals = leaves[: sum(reached)], leaves[sum(reached) :]
        _, pullback = jax.vjp(restricted(call, primals, needed, reached), *pick(primals, needed))
        return pullback(list(cts))

    def trace_without_unused_operands() -> tuple[Call, list[bool]]:
        # What the equation takes is what a scan stores for every step.
        with call.settings.restored():
            jaxpr, used = jaxprs.without_unused_inputs(jax.make_jaxpr(vjp)(*avals))
        inputs = [
            *call.output_sources(reached, differential=True),
            *call.operand_sources((True,) * len(needed)),
        ]
        sources = (*pick(inputs, used), *call.operand_sources(needed, differential=True))
        op, derivation = call.op.derived("grad"), Derivation(call, sources)
        return tracing.call_of_jaxpr(op, jaxpr, call.settings, derivation=derivation), used

    leaves = [*pick(cotangents, reached), *operands]
    avals = avals_of(leaves)
    grad, used = call.memoized(("vjp", needed, reached, avals), trace_without_unused_operands)
    return grad.bind(*pick(leaves, used))


def _by_rule(
    call: Call,
    needed: Flags,
    operands: Sequence[Any],
    outputs: Sequence[Any],
    cotangents: Sequence[Any],
) -> list[Any]:
    """Like `of`, but None also for the operands that the rule leaves out."""
    if call.mapped:
        example, flags = call.mapped
        per_example = functools.partial(_by_rule, example, needed)
        batches = jax.vmap(per_example, (list(call.mapped.in_axes), 0, 0))(
            list(operands), outputs, cotangents
        )
        return [
            batch if flag or batch is None else sharding.sharded_like(batch.sum(0), aval)
            for batch, flag, aval in zip(batches, flags, call.in_avals, strict=True)
        ]

    convention = RuleArguments(call, needed)
    pairs = pick(zip(cotangents, call.out_avals, strict=True), differentiable_outputs(call))
    grads = [zeros_for(aval) if ct is None else ct for ct, aval in pairs]
    leaves = [*grads, *pick(operands, convention.saved), *outputs]
    avals = avals_of(leaves)

    def trace_rule() -> Call:
        op = call.op.derived("grad")
        with checks.naming(op.name):
            traced = tracing.trace(
                op, convention.evaluate_rule, avals, call.settings, convention=convention
            )
        given = tuple(aval is not None for aval in traced.out_tree.unflatten(traced.out_avals))
        sources = (
            *call.output_sources(differentiable_outputs(call), differential=True),
            *call.operand_sources(convention.saved),
            *call.output_sources(saved_outputs(call)),
            *call.operand_sources(given, differential=True),
        )
        return dataclasses.replace(traced, derivation=Derivation(call, sources))

    grad = call.memoized(("backward", needed, avals), trace_rule)
    return grad.out_tree.unflatten(grad.bind(*leaves))


class RuleArguments:
    """Calls a backward rule, or its kernel, on (cotangents, saved operands, saved outputs)."""

    def __init__(self, call: Call, needed: Flags) -> None:
        assert call.op.backward and isinstance(call.convention, Arguments)
        self.call, self.needed = call, needed
        self.rule, saves = call.op.backward
        self.arguments = call.convention
        names = self.arguments.leaf_names
        self.needs = frozenset(pick(names, needed))
        self.saved = tuple(name in saves or _recomputes_outputs(call) for name in names)

    def __str__(self) -> str:
        return f"{self.arguments}, needs={sorted(self.needs)}"

    def evaluate_rule(self, *leaves: Any) -> list[Any]:
        if self.call.op.widen:
            leaves = tuple(map(dtypes.widened, leaves))
        return self.collect(self.apply(self.rule, leaves))

    def apply(self, hook: Hook, leaves: Sequence[Any]) -> Any:
        call, rest = self.call, iter(leaves)
        grad = call.result_in(spread(rest, differentiable_outputs(call)))
        operands = spread(rest, self.saved, call.specs)
        if _recomputes_outputs(call):
            outputs = self._unrounded_outputs(operands)
        else:
            outputs = spread(rest, _named_output_flags(call))
        named = jax.tree.map(outputs.__getitem__, _named_outputs(call))
        return self.arguments.apply(
            functools.partial(hook, grad, needs=self.needs, **named), operands
        )

    def _unrounded_outputs(self, operands: Sequence[Any]) -> list[Any]:
        """The body's outputs in float32, or their types for a kernel's predicate."""

        def compute(*leaves: Any) -> list[Any]:
            assert self.call.op.body
            widened = tuple(map(dtypes.widened, leaves))
            return jax.tree.leaves(self.arguments.apply(self.call.op.body, widened))

        are_types = any(isinstance(operand, checks.Spec) for operand in operands)
        return jax.eval_shape(compute, *operands) if are_types else compute(*operands)

    def collect(self, result: Any) -> list[Any]:
        names = self.arguments.operand_names
        if not isinstance(result, Mapping) or not all(key in names for key in result):
            given = (
                f"the keys {list(result)}" if isinstance(result, Mapping) else type(result).__name__
            )
            raise TypeError(
                f"the backward rule must return a dict from operand names {names} to gradients, "
                f"but returned {given}."
            )
        leaves: list[Any] = []
        for name, tree in zip(names, self.arguments.tree.children(), strict=True):
            is_given = name in self.needs and result.get(name) is not None
            leaves += tree.flatten_up_to(result[name]) if is_given else [None] * tree.num_leaves
        operands = zip(self.arguments.leaf_names, self.call.in_avals, self.needed, strict=True)
        return [
            _as_gradient_of(name, aval, leaf) if flag and leaf is not None else None
            for leaf, (name, aval, flag) in zip(leaves, operands, strict=True)
        ]


def _as_gradient_of(name: str, operand: Aval, gradient: Any) -> Any:
    shape = jax.typeof(gradient).shape
    if shape != operand.shape:
        raise ValueError(
            f"the gradient of {name} has shape {shape}, but {name} has shape {operand.shape}."
        )
    return sharding.sharded_like(dtypes.cast(gradient, operand.dtype), operand)


def _named_outputs(call: Call) -> dict[str, Any]:
    """The outputs that `saves` names, as pytrees of their positions."""
    example = call.example
    assert call.op.backward and isinstance(example.convention, Arguments)
    output = example.result_in(range(len(call.out_avals)))
    fields = output._asdict() if hasattr(output, "_asdict") else output
    known = {**(fields if isinstance(fields, Mapping) else {}), "output": output}
    wanted = [
        name
        for name in call.op.backward.saves
        if name not in example.convention.signature.parameters
    ]
    with checks.naming(call.op.name):
        for name in wanted:
            checks.one_of([*example.convention.operand_names, *known], **{"a name in saves": name})
    return {name: known[name] for name in wanted}


def _named_output_flags(call: Call) -> Flags:
    named = jax.tree.leaves(_named_outputs(call))
    return tuple(position in named for position in range(len(call.out_avals)))


def _recomputes_outputs(call: Call) -> bool:
    """Whether a saved output was rounded to a half type, which would round the gradient twice."""
    named = pick(call.out_avals, _named_output_flags(call))
    return call.op.widen and any(dtypes.is_half(aval.dtype) for aval in named)


def zeros_for(aval: Aval) -> jax.Array:
    """A cotangent of zeros for `aval`, with its sharding and varying axes."""
    return ad.instantiate_zeros(ad.Zero(aval.to_ct_aval()))
