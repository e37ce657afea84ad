"""A raised op keeps the equations that it replaced, and runs as those unless a kernel wins."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jprim.core import dtypes, jaxprs
from jprim.core.call import Call, Definition, Flags, avals_of, call_of, pick
from jprim.core.jaxprs import Aval, Jaxpr
from jprim.core.rewrite import Rewrite, all_equations, rewrite_of
from jprim.graph import CHEAP, Graph, Node, Value, descendants
from jprim.graph.graph import Keyed
from jprim.lowering import choice
from jprim.lowering.target import Placement
from jprim.passes import derivatives
from jprim.passes.derivatives import Function


class Raised(Rewrite):
    """The user's equations, and the same as ops. Its equation has the primitive of the op.

    Its derivatives and vmaps are raised too, each derived from both versions.

    Attributes:
        pinned: If the kernels do not decide what runs, the platforms on which the ops do. The two
            halves of a derivative are pinned if one version saves what the other does not.
    """

    def __init__(
        self, op: Definition, written: Jaxpr, ops: Jaxpr, pinned: tuple[str, ...] | None = None
    ) -> None:
        super().__init__(op.primitive, written)
        self.op, self._ops, self.pinned = op, ops, pinned
        self.calls = calls_in(ops)

    @functools.cached_property
    def rewritten(self) -> Jaxpr:
        return self._ops

    @property
    def shown(self) -> Jaxpr:
        return self._ops

    def __repr__(self) -> str:
        return "raised" + "".join(map(repr, self.calls[-1:]))

    def bind(self, *operands: Any) -> list[Any]:
        return list(self.primitive.bind(*operands, call=self))

    def refusal(self, placement: Placement) -> str | None:
        if self.pinned == placement.platforms:
            return None
        reasons = [choice.loses_to_plain_jax(call, placement) for call in self.calls]
        if self.pinned is None and None in reasons:
            return None
        return next(filter(None, reasons), "the other half of its derivative runs as written")

    def hides_residuals(self) -> bool:
        floats = tuple(dtypes.is_inexact(aval.dtype) for aval in self.in_avals)
        return bool(self.refusal(Placement.expected()) and _Halves(self.written, floats).saved)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
        return derivatives.jvp_rule(self, primals, tangents, self.linearized)

    def transpose(self, cotangents: Sequence[Any], *operands: Any) -> list[Any]:
        return derivatives.transpose_rule(cotangents, operands, self.transposed)

    def batch(self, axis_data: Any, operands: Sequence[Any], axes: Sequence[Any]) -> Any:
        if all(axis is None for axis in axes):
            return self.bind(*operands), [None] * len(self.out_avals)
        key = tuple(axes), avals_of(operands)
        fn, places = self.memoized(("vmap", *key), lambda: self._mapped(*key, axis_data.size))
        return fn(*operands), places

    def linearized(self, perturbed: Flags) -> "Linearized":
        """What the forward half saves depends on where the program seems bound."""
        wins = self.refusal(placement := Placement.expected()) is None
        winners = placement.platforms if wins else ()
        return self.memoized((perturbed, winners), lambda: self._linearized(perturbed, winners))

    def transposed(self, linear: Flags, reached: Flags) -> "_Pruned":
        def make() -> _Pruned:
            parent = self.op.parent
            is_jvp = parent and self.op is parent.derived("jvp")
            op = parent.derived("grad") if parent and is_jvp else self.op.derived("transpose")
            known = pick(self.in_avals, (not flag for flag in linear))
            avals = [*(aval.to_ct_aval() for aval in pick(self.out_avals, reached)), *known]
            written, ops = (
                derivatives.transposed(x, linear, reached) for x in (self.written, self._ops)
            )
            return _Pruned.of(op, written, ops, avals, self.pinned)

        return self.memoized(("transpose", linear, reached), make)

    def _linearized(self, perturbed: Flags, winners: tuple[str, ...]) -> "Linearized":
        plain, ops = _Halves(self.written, perturbed), _Halves(self._ops, perturbed)
        # If the ops are expected to run, the written version has to compute its own values again.
        plain_saved = [] if winners else plain.saved
        forward = self

        def written_forward(*inputs: Any) -> list[Any]:
            outputs, saved = plain.forward(plain_saved, inputs)
            others = ops.forward(ops.saved, inputs)[1] if winners else _zeros(ops.saved)
            return [*outputs, *others, *saved]

        def ops_forward(*inputs: Any) -> list[Any]:
            outputs, saved = ops.forward(ops.saved, inputs)
            return [*outputs, *saved, *_zeros(plain_saved)]

        if ops.saved or plain_saved:
            versions = (_traced(fn, self.in_avals) for fn in (written_forward, ops_forward))
            forward = Raised(self.op, next(versions), next(versions), winners)
        linear = _Pruned.of(
            self.op.derived("jvp"),
            plain.linear([*(Value(x.aval) for x in ops.saved), *plain_saved]),
            ops.linear([*ops.saved, *(Value(x.aval) for x in plain_saved)]),
            [*self.in_avals, *forward.out_avals, *(x.aval for x in ops.tangents)],
            winners if ops.saved else self.pinned,
            kept=len(ops.tangents),
        )
        return Linearized(forward, linear, len(self.out_avals))

    def _mapped(self, axes: Sequence[Any], avals: Sequence[Aval], size: Any) -> Any:
        written, wanted = derivatives.mapped(self.written, axes, avals)
        if size == 0:
            return functools.partial(jaxprs.evaluate, written), wanted
        ops, found = derivatives.mapped(self._ops, axes, avals)
        # Zeros that stand in for the other version's saved values follow those.
        are_zeros = (x.constant is not None for x in Graph(written).outputs)
        places = [b if flag else a for a, b, flag in zip(wanted, found, are_zeros, strict=True)]

        def placed(jaxpr: Jaxpr, own: list[Any]) -> Jaxpr:
            def fn(*inputs: Any) -> list[Any]:
                outputs = jaxprs.evaluate(jaxpr, *inputs)
                return [_moved(*x, size) for x in zip(outputs, own, places, strict=True)]

            return jaxpr if own == places else _traced(fn, avals)

        raised = Raised(self.op, placed(written, wanted), placed(ops, found), self.pinned)
        return raised.bind, places


@dataclasses.dataclass(frozen=True)
class _Pruned:
    """A raised equation that takes only the `used` arguments, since a scan stores them all."""

    raised: Raised
    used: Flags

    def __call__(self, *arguments: Any) -> list[Any]:
        return self.raised.bind(*pick(arguments, self.used))

    @classmethod
    def of(
        cls,
        op: Definition,
        written: Function,
        ops: Function,
        avals: Sequence[Aval],
        pinned: tuple[str, ...] | None,
        kept: int = 0,
    ) -> "_Pruned":
        """The last `kept` arguments stay in any case."""
        versions = [jax.make_jaxpr(lambda *x, fn=fn: fn(*x))(*avals) for fn in (written, ops)]
        flags = (jaxprs.without_unused_inputs(x)[1] for x in versions)
        used = tuple(map(any, zip(*flags, strict=True)))
        used = used[: len(used) - kept] + (True,) * kept
        first, second = (jaxprs.without_unused_inputs(x, used)[0] for x in versions)
        return cls(Raised(op, first, second, pinned), used)


@dataclasses.dataclass(frozen=True)
class Linearized:
    """The halves of a derivative. `forward` gives `count` outputs, and then what it saves."""

    forward: Raised
    linear: _Pruned
    count: int

    def __call__(self, *arrays: Any) -> list[Any]:
        primals = arrays[: len(self.forward.in_avals)]
        outputs = self.forward.bind(*primals)
        return [*outputs[: self.count], *self.linear(*primals, *outputs, *arrays[len(primals) :])]


class _Halves:
    """One version, linearized.

    Attributes:
        saved: What the linear half reads, beside the inputs and outputs. It makes views and cheap
            functions of the inputs again, which a scan would otherwise store for each step.
    """

    def __init__(self, jaxpr: Jaxpr, perturbed: Flags) -> None:
        tangents = [aval.to_tangent_aval() for aval in pick(jaxpr.in_avals, perturbed)]
        both = derivatives.differentiated(jaxpr, perturbed, in_halves=True)
        self.graph = graph = Graph(jax.make_jaxpr(both)(*jaxpr.in_avals, *tangents))
        self.inputs, self.tangents = graph.inputs[: len(perturbed)], graph.inputs[len(perturbed) :]
        self.outputs = graph.outputs[: len(jaxpr.out_avals)]
        self.changes = graph.outputs[len(jaxpr.out_avals) :]

        varying = descendants(self.tangents, graph.nodes)
        costly = descendants(
            (y for x in graph.nodes if x.kind not in _FREE for y in x.outputs), graph.nodes
        )
        linear = (node for node in graph.live_nodes if node.outputs[0] in varying)
        read = [x for node in linear for x in node.inputs if x not in varying]
        saved = (x for x in map(self._viewed, read) if x in costly and x not in self.outputs)
        self.saved = list(dict.fromkeys(saved))

    def _viewed(self, value: Value) -> Value:
        while value not in self.outputs and value.node and value.kind in _VIEWS:
            value = value.node.inputs[0]
        return value

    def forward(self, saved: list[Value], inputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = self.graph.part(self.inputs, [*self.outputs, *saved])(*inputs)
        return results[: len(self.outputs)], results[len(self.outputs) :]

    def linear(self, saved: list[Value]) -> Graph:
        return self.graph.part([*self.inputs, *self.outputs, *saved, *self.tangents], self.changes)


_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
_FREE = CHEAP | {"random_clone", "random_unwrap", "random_wrap"}


def raised(written: Graph, ops: Graph, pinned: tuple[str, ...] | None) -> Raised:
    """Equal layers share one, so that each is differentiated and lowered once."""
    return _shared(Keyed(written), Keyed(ops), pinned)


@functools.lru_cache(maxsize=2048)
def _shared(written: Keyed, ops: Keyed, pinned: tuple[str, ...] | None) -> Raised:
    jaxpr = ops.graph.jaxpr()
    return Raised(calls_in(jaxpr)[-1].op, written.graph.jaxpr(), jaxpr, pinned)


def calls_in(jaxpr: Jaxpr) -> list[Call]:
    return list(filter(None, map(call_of, all_equations(jaxpr))))


def opened(graph: Graph, node: Node) -> list[Value]:
    """A node's outputs as its ops compute them. They become part of the graph if they are used."""
    rewrite = rewrite_of(node.equation)
    if isinstance(rewrite, Raised) and rewrite.pinned != ():
        return graph.inline(rewrite.rewritten, node.inputs, node)
    return node.outputs


def _traced(fn: Function, avals: Sequence[Aval]) -> Jaxpr:
    return jaxprs.without_dead_code(jax.make_jaxpr(fn)(*avals))


def _zeros(values: list[Value]) -> list[Any]:
    return [ad.instantiate_zeros(ad.Zero(x.aval)) for x in values]


def _moved(x: Any, source: int | None, destination: int | None, size: Any) -> Any:
    """`x`, with its mapped axis elsewhere. Where it is to have none, all its examples are equal."""
    if source is None and destination is not None:
        x, source = jax.lax.broadcast(x, [size]), 0
    if source is None:
        return x
    if destination is None:
        return jax.lax.index_in_dim(x, 0, source, keepdims=False)
    return jnp.moveaxis(x, source, destination)
