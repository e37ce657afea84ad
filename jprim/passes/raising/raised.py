"""A raised op keeps the equations that it replaced, and runs as those unless a kernel wins."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jprim.core import dtypes, jaxprs
from jprim.core.call import Call, Definition, Flags, avals_of, call_of, pick
from jprim.core.jaxprs import Aval, Jaxpr
from jprim.core.rewrite import Rewrite, all_equations, rewrite_of
from jprim.graph import CHEAP, Graph, Node, Value, descendants
from jprim.graph.sharing import shared
from jprim.lowering import choice
from jprim.lowering.target import Placement
from jprim.passes import derivatives
from jprim.passes.derivatives import Function


class Raised(Rewrite):
    """The user's equations, and the same as ops. Its equation has the primitive of the op.

    Its derivatives and vmaps are raised too, each derived from both versions.

    Attributes:
        pinned: None if the kernels decide what runs. Otherwise the platforms on which the ops run,
            which may be none. That changes only the speed: both versions give every output.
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
        is_forced = self.calls[-1].settings.implementation == "native"
        if self.pinned == placement.platforms:
            return None
        reasons = [choice.loses_to_plain_jax(call, placement) for call in self.calls]
        if None in reasons and (self.pinned is None or is_forced):
            return None
        return next(filter(None, reasons), "its kernel would not beat these equations")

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
            both = [derivatives.transposed(x, linear, reached) for x in (self.written, self._ops)]
            return _Pruned.of(op, both, avals, self.pinned)

        return self.memoized(("transpose", linear, reached), make)

    def _linearized(self, perturbed: Flags, winners: tuple[str, ...]) -> "Linearized":
        """The forward half saves what the ops need if they are to run on some `winners`.

        Otherwise it saves what the written equations need. The other version's linear half has to
        compute its own values again, so both halves are pinned to the one that saves.
        """
        plain, ops = _Halves(self.written, perturbed), _Halves(self._ops, perturbed)
        saver = ops if winners else plain
        forward, pinned = self, self.pinned

        def saving(version: _Halves, *inputs: Any) -> list[Any]:
            if version is saver:
                return version.forward([*version.outputs, *saver.saved])(*inputs)
            return [
                *version.forward(version.outputs)(*inputs),
                *saver.forward(saver.saved)(*inputs),
            ]

        if saver.saved:
            first, second = (
                _traced(functools.partial(saving, x), self.in_avals) for x in (plain, ops)
            )
            forward, pinned = Raised(self.op, first, second, winners), winners
        unread = [Value(x.aval) for x in saver.saved]
        halves = [x.linear(saver.saved if x is saver else unread) for x in (plain, ops)]
        avals = [*self.in_avals, *forward.out_avals, *(x.aval for x in ops.tangents)]
        linear = _Pruned.of(self.op.derived("jvp"), halves, avals, pinned, kept=len(ops.tangents))
        return Linearized(forward, linear, len(self.out_avals))

    def _mapped(self, axes: Sequence[Any], avals: Sequence[Aval], size: Any) -> Any:
        written, places = derivatives.mapped(self.written, axes, avals)
        if size == 0:
            return functools.partial(jaxprs.evaluate, written), places
        ops, own = derivatives.mapped(self._ops, axes, avals)

        def placed_alike(*inputs: Any) -> list[Any]:
            outputs = jaxprs.evaluate(ops, *inputs)
            return [_moved(*x, size) for x in zip(outputs, own, places, strict=True)]

        placed = ops if own == places else _traced(placed_alike, avals)
        return Raised(self.op, written, placed, self.pinned).bind, places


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
        functions: Sequence[Function],
        avals: Sequence[Aval],
        pinned: tuple[str, ...] | None,
        kept: int = 0,
    ) -> "_Pruned":
        """`functions` are the two versions. The last `kept` arguments stay in any case."""
        versions = [jax.make_jaxpr(lambda *x, fn=fn: fn(*x))(*avals) for fn in functions]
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

    def forward(self, wanted: list[Value]) -> Graph:
        return self.graph.part(self.inputs, wanted)

    def linear(self, saved: list[Value]) -> Graph:
        return self.graph.part([*self.inputs, *self.outputs, *saved, *self.tangents], self.changes)


_VIEWS = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
_FREE = CHEAP | {"random_clone", "random_unwrap", "random_wrap"}


@shared(maxsize=2048)
def raised(written: Graph, ops: Graph, pinned: tuple[str, ...] | None) -> Raised:
    jaxpr = ops.jaxpr()
    return Raised(calls_in(jaxpr)[-1].op, written.jaxpr(), jaxpr, pinned)


def calls_in(jaxpr: Jaxpr) -> list[Call]:
    return list(filter(None, map(call_of, all_equations(jaxpr))))


def opened(graph: Graph, node: Node) -> list[Value]:
    """A node's outputs as its ops compute them. They become part of the graph if they are used."""
    rewrite = rewrite_of(node.equation)
    if isinstance(rewrite, Raised):
        return graph.inline(rewrite.rewritten, node.inputs, node)
    return node.outputs


def _traced(fn: Function, avals: Sequence[Aval]) -> Jaxpr:
    return jaxprs.without_dead_code(jax.make_jaxpr(fn)(*avals))


def _moved(x: Any, source: int | None, destination: int | None, size: Any) -> Any:
    """`x`, with its mapped axis elsewhere. Where it is to have none, all its examples are equal."""
    if source is None and destination is not None:
        x, source = jax.lax.broadcast(x, [size]), 0
    if source is None:
        return x
    if destination is None:
        return jax.lax.index_in_dim(x, 0, source, keepdims=False)
    return jnp.moveaxis(x, source, destination)
