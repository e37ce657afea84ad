"""Runs a kernel on each shard of the batch, in a program that is split across devices.

XLA cannot split a custom call, and would gather its operands.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec

from jprim.core import dtypes
from jprim.core.call import Call, Flags, Kernel, pick, spread
from jprim.core.jaxprs import Aval, Jaxpr
from jprim.lowering import batch, choice, fingerprint, naming
from jprim.lowering.batch import Shard
from jprim.lowering.target import Placement

_DEVICES = "devices"


def on_shards(call: Call, kernel: Kernel, placement: Placement, *leaves: Any) -> list[Any]:
    flags = batch.carriers(call, kernel.batch)
    assert flags
    if mesh := batch.explicit_mesh(call):
        return _as_types_say(call, kernel, flags, mesh, leaves)
    return _as_xla_decides(call, kernel, placement, flags, leaves)


def _per_shard(call: Call, kernel: Kernel, flags: Flags, shard: Shard) -> Callable[..., list[Any]]:
    """The kernel on one shard. The outputs that do not carry the batch are summed over all."""
    local = batch.on_one_shard(call, kernel.batch, shard.shards)
    is_coupled = isinstance(kernel.batch, batch.Coupled)
    summed = [not (flag or is_coupled) for flag in flags[len(call.in_avals) :]]

    def run(*leaves: Any) -> list[Any]:
        with batch.tracing_for(call, shard):
            outputs = choice.kernel_function(local, kernel)(*leaves)
        parts = pick(outputs, summed)
        totals = shard.total([dtypes.widened(part) for part in parts])
        return spread(map(dtypes.cast, totals, (part.dtype for part in parts)), summed, outputs)

    return run


def _as_types_say(
    call: Call, kernel: Kernel, flags: Flags, mesh: Any, leaves: Sequence[Any]
) -> list[Any]:
    """Under explicit sharding, the call is a shard_map."""
    axes = batch.explicit_axes(call, flags)
    assert axes is not None
    shard = Shard(math.prod(mesh.shape[name] for name in axes), axes)
    specs = [PartitionSpec(axes or None) if flag else PartitionSpec() for flag in flags]
    in_specs, out_specs = specs[: len(leaves)], specs[len(leaves) :]
    with jax.sharding.use_abstract_mesh(mesh):
        run = _per_shard(call, kernel, flags, shard)
        mapped = jax.shard_map(run, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False)
        outputs = mapped(*jax.sharding.reshard(list(leaves), in_specs))
        return jax.sharding.reshard(outputs, [aval.sharding.spec for aval in call.out_avals])


def _as_xla_decides(
    call: Call, kernel: Kernel, placement: Placement, flags: Flags, leaves: Sequence[Any]
) -> list[Any]:
    """Under automatic sharding, shardings are not known until XLA calls back while it compiles.

    That callback cannot hand the op back to XLA. So the program holds the decomposition too, and
    the callback gives a constant that says which of the two to use. XLA then deletes the other.
    Shardings propagate through the decomposition as they would without a kernel.
    """
    is_key = [dtypes.is_key(aval.dtype) for aval in call.in_avals]
    key_types = [jax.random.key_impl(key) for key in pick(leaves, is_key)]
    data = spread(map(jax.random.key_data, pick(leaves, is_key)), is_key, leaves)

    def declined(*_: Any) -> list[Any]:
        return [*(jnp.zeros(aval.shape, aval.dtype) for aval in call.out_avals), jnp.bool_(False)]

    def accepted(shard: Shard, devices: int, *operands: Any) -> list[Any]:
        data, jaxpr = operands[:-1], _traced_on(call, kernel, flags, shard, devices)
        keys = zip(pick(data, is_key), key_types, strict=True)
        leaves = spread((jax.random.wrap_key_data(x, impl=t) for x, t in keys), is_key, data)
        with call.settings.restored():
            pairs = zip(leaves, jaxpr.in_avals, strict=True)
            pieces = (_own_piece(x, aval, shard) for x, aval in pairs)
            return [*naming.run(call.op.primitive.name, jaxpr, *pieces), jnp.bool_(True)]

    def partition(_: Any, operands: Sequence[Any], results: Sequence[Any]) -> tuple[Any, ...]:
        devices = list(results[-1].sharding.devices_indices_map(()))
        mesh = jax.sharding.Mesh(devices, (_DEVICES,))
        whole, as_they_are = (
            NamedSharding(mesh, PartitionSpec()),
            tuple(x.sharding for x in operands),
        )
        shard = _common_shard(operands[:-1], results[:-1], flags)
        if not choice.runs_on_shard(call, kernel, placement, shard and shard.shards):
            return mesh, declined, [whole] * len(results), as_they_are
        assert shard
        is_cut = [*flags[len(data) :], False]
        shardings = [x.sharding if flag else whole for x, flag in zip(results, is_cut, strict=True)]
        return mesh, functools.partial(accepted, shard, len(devices)), shardings, as_they_are

    attempt: Any = custom_partitioning(declined)
    rule = _sharding_rule([x.ndim for x in (*data, *call.out_avals)], flags, len(data))
    attempt.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    *outputs, has_run = attempt(*data, _fingerprint(call, kernel, placement, flags))
    others = choice.in_lax(call, placement)(*leaves)
    return [lax.select(has_run, *pair) for pair in zip(outputs, others, strict=True)]


def _traced_on(call: Call, kernel: Kernel, flags: Flags, shard: Shard, devices: int) -> Jaxpr:
    # XLA's types are not weak, so the kernel is traced on the call's own.
    avals = batch.on_one_shard(call, kernel.batch, shard.shards).in_avals
    trace = jax.make_jaxpr(_per_shard(call, kernel, flags, shard), axis_env=[(_DEVICES, devices)])
    with call.settings.restored():
        return call.memoized((kernel, shard, devices), lambda: trace(*avals))


def _fingerprint(call: Call, kernel: Kernel, placement: Placement, flags: Flags) -> Any:
    """An operand that changes whenever what the callback would compile does.

    JAX's persistent cache knows a program by its text, which holds only the callback's address.
    """
    devices = placement.devices
    most = math.gcd(batch.batch_size(call, flags), devices)
    cuts = [
        shards
        for shards in range(1, most + 1)
        if most % shards == 0 and not choice.refusal_on_shard(call, kernel, placement, shards)
    ]
    jaxprs = [
        _traced_on(call, kernel, flags, _in_turn(shards, devices), devices) for shards in cuts
    ]
    return fingerprint.of(jaxprs, f"{call.settings.implementation} {cuts}")


def _in_turn(shards: int, devices: int) -> Shard:
    positions = tuple(device % shards for device in range(devices))
    return Shard(shards, (_DEVICES,), positions) if shards > 1 else Shard()


def _sharding_rule(ranks: Sequence[int], flags: Flags, operands: int) -> SdyShardingRule:
    """Tells XLA that the batch is one axis throughout, and nothing of the other axes."""
    mappings = [
        ArrayMapping(*("batch" if flag and a == 0 else f"axis{i}_{a}" for a in range(rank)))
        for i, (rank, flag) in enumerate(zip(ranks, flags, strict=True))
    ]
    inputs = (*mappings[:operands], ArrayMapping("fingerprint"))
    return SdyShardingRule(inputs, (*mappings[operands:], ArrayMapping()))


def _common_shard(operands: Sequence[Any], results: Sequence[Any], flags: Flags) -> Shard | None:
    """How XLA has cut the batch, if it has done so evenly and in one way, and cut nothing else."""
    shards = set(map(_shard_of, pick(results, flags[len(operands) :])))
    for x, flag in zip(operands, flags, strict=False):
        if not x.sharding.is_fully_replicated:
            shards.add(_shard_of(x) if flag else None)
    return None if len(shards) > 1 else next(iter(shards), Shard())


def _own_piece(x: Any, piece: Aval, shard: Shard) -> Any:
    """This shard's part of an operand that every device may hold whole."""
    if x.shape == piece.shape:
        return x
    return lax.dynamic_slice_in_dim(x, shard.position() * piece.shape[0], piece.shape[0])


def _shard_of(x: Any) -> Shard | None:
    if x.sharding.is_fully_replicated:
        return Shard()
    try:
        rows, *rest = x.sharding.shard_shape(x.shape)
    except ValueError:
        return None
    if tuple(rest) != x.shape[1:]:
        return None
    pieces = x.sharding.devices_indices_map(x.shape).values()
    positions = tuple(piece[0].start // rows for piece in pieces)
    return Shard(x.shape[0] // rows, (_DEVICES,), positions)
