"""Which arrays of a call carry the batch, and what the call is on one shard of it."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import checks
from jprim.core.arguments import Arguments
from jprim.core.call import Call, Flags, Hook, pick
from jprim.core.checks import Spec
from jprim.core.jaxprs import Aval
from jprim.rules import residuals
from jprim.rules.gradients import RuleArguments


class Shard(NamedTuple):
    """The part of the batch that a kernel is traced for. By default, the whole of it.

    Attributes:
        shards: Into how many the batch is cut.
        axes: The names of the mesh axes that the devices lie along.
        positions: The shard that each device holds, if that is not its index along `axes`.
    """

    shards: int = 1
    axes: tuple[str, ...] = ()
    positions: tuple[int, ...] | None = None

    def position(self) -> Array:
        """Which shard this is, as an int32."""
        if self.shards == 1:
            return jnp.zeros((), np.int32)
        device = lax.axis_index(self.axes)
        return device if self.positions is None else jnp.array(self.positions, np.int32)[device]

    def total(self, values: Any) -> Any:
        """The sum over all shards."""
        if self.shards == 1:
            return values
        groups = None
        if self.positions is not None:
            # Devices that hold the same shard are in different sums.
            groups = np.argsort(self.positions, stable=True).reshape(self.shards, -1).T.tolist()
        return lax.psum(values, self.axes, axis_index_groups=groups)


@dataclasses.dataclass(frozen=True)
class Coupled:
    """A batch rule for a kernel that sums over the shards itself, and so gives whole results."""

    rule: Hook

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.rule(*args, **kwargs)


_WHOLE = Shard()
_shard = contextvars.ContextVar("shard", default=_WHOLE)


def current_shard() -> Shard:
    """For a kernel whose examples depend on their place in the batch, or on the other examples."""
    return _shard.get()


@contextlib.contextmanager
def tracing_for(call: Call, shard: Shard) -> Iterator[None]:
    # Under vmap the mapped axis is cut, and the kernel sees whole examples.
    token = _shard.set(_WHOLE if call.mapped else shard)
    try:
        yield
    finally:
        _shard.reset(token)


def carriers(call: Call, rule: Hook | None) -> Flags | None:
    """For each operand and output, whether its first axis is the batch. None if there is none."""
    if call.mapped:
        return (*call.mapped.flags, *[True] * len(call.out_avals))
    if rule is None:
        return None
    if call.derivation:
        flags = carriers(call.derivation.primal, rule)
        return flags and tuple(flags[source.position] for source in call.derivation.sources)
    return call.memoized(("batch", rule), lambda: _declared(call, rule))


def batch_size(call: Call, flags: Flags) -> int:
    return pick(call.avals, flags)[0].shape[0]


def explicit_mesh(call: Call) -> Any:
    """The mesh in the call's types, if it has explicit axes."""
    meshes = (aval.sharding.mesh for aval in call.avals)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def explicit_axes(call: Call, flags: Flags) -> tuple[str, ...] | None:
    """The mesh axes that the types cut the batch along. None if they cut anything else."""
    cuts = set()
    for aval, flag in zip(call.avals, flags, strict=True):
        spec, sizes = aval.sharding.spec, aval.sharding.mesh.shape
        if spec.unreduced or spec.reduced:
            return None
        for axis, part in enumerate(spec):
            if names := tuple(name for name in jax.tree.leaves(part) if sizes[name] > 1):
                if axis > 0 or not flag:
                    return None
                cuts.add(names)
    return None if len(cuts) > 1 else next(iter(cuts), ())


def on_one_shard(call: Call, rule: Hook | None, shards: int) -> Call:
    """The call with the types of one shard, for kernels and their predicates. It cannot expand."""
    flags = carriers(call, rule)
    assert flags
    avals = [
        jax.core.ShapedArray(_cut(aval, shards) if flag else aval.shape, aval.dtype, aval.weak_type)
        for aval, flag in zip(call.avals, flags, strict=True)
    ]
    convention = call.convention
    if isinstance(convention, RuleArguments):
        convention = RuleArguments(on_one_shard(convention.call, rule, shards), convention.needed)
    operands, outputs = tuple(avals[: len(call.in_avals)]), tuple(avals[len(call.in_avals) :])
    return dataclasses.replace(
        call, in_avals=operands, out_avals=outputs, convention=convention, _memo={}
    )


def _cut(aval: Aval, shards: int) -> tuple[int, ...]:
    return (aval.shape[0] // shards, *aval.shape[1:])


def _declared(call: Call, rule: Hook) -> Flags | None:
    arguments = call.convention
    assert isinstance(arguments, Arguments)
    with call.settings.restored(), checks.naming(call.op.name):
        names = arguments.apply(rule, call.specs)
        if not names:
            return None
        if not isinstance(names, (set, frozenset, list, tuple)):
            raise TypeError(
                f"a kernel's batch rule returned {names!r}, "
                "but must return a set of operand names, or None."
            )
        for name in names:
            checks.one_of(arguments.operand_names, **{"a name from a kernel's batch rule": name})
        operands = tuple(name in names for name in arguments.leaf_names)
        if not any(operands):
            return None
        return (*operands, *_outputs_with_batch(call, operands))


def _outputs_with_batch(call: Call, operands: Flags) -> list[bool]:
    """Those whose first axis grows when the batch does."""
    arguments, op = call.convention, call.op
    assert isinstance(arguments, Arguments) and op.body
    sizes = {spec.shape[:1] for spec in pick(call.specs, operands)}
    if len(sizes) > 1 or () in sizes:
        raise ValueError(
            f"a kernel's batch rule names operands of shapes "
            f"{[spec.shape for spec in pick(call.specs, operands)]}, "
            "but they must have first axes of one size."
        )
    ((size,),) = sizes
    grown = [
        Spec((size + 1, *x.shape[1:]), x.dtype, weak_type=x.weak_type) if flag else x
        for x, flag in zip(call.specs, operands, strict=True)
    ]

    def shapes_of(specs: Sequence[Spec]) -> Any:
        saved = call.plain and jax.eval_shape(lambda *xs: residuals.in_lax(call, xs), *specs)
        if op.shape_rule:
            return arguments.apply(op.shape_rule, specs), saved
        return jax.eval_shape(lambda *xs: arguments.apply(op.body, xs), *specs), saved  # type: ignore[arg-type]

    pairs = list(zip(call.out_avals, jax.tree.leaves(shapes_of(grown)), strict=True))
    flags = [old.shape != new.shape for old, new in pairs]
    for old, new in pick(pairs, flags):
        if (old.shape[0], new.shape) != (size, (size + 1, *old.shape[1:])):
            raise ValueError(
                f"a kernel's batch rule needs the batch to be an output's first axis alone, but "
                f"one more example takes an output from shape {old.shape} to {new.shape}."
            )
    return flags
