"""Every op on four devices, with its "b" axis split."""

import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jprim
from tests import harness
from tests.harness import assert_close, for_each_case


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((4,), ("data",), (axis_type,))


def specs_of(sample):
    return [P(*("data" if size == "b" else None for size in x.shape)) for x in sample.operands]


def collectives(compiled):
    """The kind of each collective in a program, and how many elements it gives."""
    pattern = r"= (.*?) (all-[a-z-]+|collective-[a-z-]+|reduce-scatter)\("
    size = lambda shape: math.prod(map(int, re.findall(r"\d+", shape)))
    return [
        (kind, sum(map(size, re.findall(r"\[([\d,]*)\]", types))))
        for types, kind in re.findall(pattern, compiled.as_text())
    ]


def outputs_and_gradients(fn, positions):
    def evaluate(*arrays):
        def energy(*operands):
            return sum(jnp.sum(jnp.sin(y)) for y in fn(*operands) if harness.is_float(y))

        return fn(*arrays), jax.grad(energy, positions)(*arrays)

    return evaluate


@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@for_each_case()
def test_sharded_batch(case, axis_type):
    sample = case.samples[0]
    arrays = sample.arrays()
    evaluate = harness.outputs_and_gradients(case, sample, harness.flat(case, sample))
    _, single = jax.jit(evaluate)(*arrays)
    with jax.set_mesh(make_mesh(axis_type)):
        sharded = jax.device_put(arrays, specs_of(sample))
        compiled = jax.jit(evaluate).lower(*sharded).compile()
        outputs, gradients = compiled(*sharded)
    assert_close(outputs, harness.expected(case, sample, arrays))
    assert_close(gradients, single)

    # Plain JAX too must sum what the shards share: a loss, a statistic, a weight's gradient.
    shared = sum(x.size for x in (*outputs, *gradients) if x.sharding.is_fully_replicated)
    sent = collectives(compiled)
    assert {kind for kind, _ in sent} <= {"all-reduce"}
    assert bool(sent) == bool(shared)
    assert all(size < arrays[0].size or size <= 4 * shared for _, size in sent)


@pytest.mark.thorough
@for_each_case()
def test_shard_map(case):
    sample = case.samples[0]
    arrays, specs, fn = sample.arrays(b=8), specs_of(sample), harness.flat(case, sample)
    stacked = lambda *shards: [y[None] for y in fn(*shards)]
    mapped = jax.shard_map(stacked, mesh=make_mesh(), in_specs=tuple(specs), out_specs=P("data"))

    def looped(*operands):
        pieces = [
            jnp.split(x, 4, spec.index("data")) if "data" in spec else [x] * 4
            for x, spec in zip(operands, specs, strict=True)
        ]
        return jax.vmap(fn)(*map(jnp.stack, pieces))

    with jprim.implementation("native"):
        results, kernels = harness.run(harness.outputs_and_gradients(case, sample, mapped), *arrays)
    assert_close(results, jax.jit(harness.outputs_and_gradients(case, sample, looped))(*arrays))
    if case.kernel:
        assert harness.has_kernel(kernels, case.op.name)


def test_explicit_sharding_is_part_of_the_result_type():
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        x = jax.device_put(np.ones((4, 8), np.float32), P("data"))
        assert jax.typeof(jprim.layer_norm(x)).sharding.spec == P("data", None)


def test_reduced_axis_may_be_sharded():
    x = np.random.default_rng(0).normal(300, 1, (3, 8)).astype(np.float32)
    labels = np.array([0, 7, 3])

    def fn(x):
        return [jprim.layer_norm(x), jprim.softmax(x), jprim.cross_entropy(x, labels)]

    evaluate = jax.jit(outputs_and_gradients(fn, 0))
    single = evaluate(x)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        assert_close(evaluate(jax.device_put(x, P(None, "data"))), single)


def test_out_sharding_settles_a_sharded_contraction():
    rng = np.random.default_rng(0)
    x, kernel = (
        rng.normal(size=(4, 8)).astype(np.float32),
        rng.normal(size=(8, 4)).astype(np.float32),
    )
    ids = np.array([7, 0, 2, 2])

    def fn(x, kernel, sharding):
        return [
            jprim.linear(x, kernel, out_sharding=sharding),
            jprim.embedding(ids, kernel, out_sharding=sharding),
        ]

    single = outputs_and_gradients(lambda *a: fn(*a, None), (0, 1))(x, kernel)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        sharded = jax.device_put((x, kernel), (P(None, "data"), P("data")))
        results = jax.jit(outputs_and_gradients(lambda *a: fn(*a, P("data")), (0, 1)))(*sharded)
    assert_close(results, single)
    assert all(y.sharding.spec[0] == "data" for y in results[0])


def test_shard_map_rejects_a_varying_result_declared_replicated():
    mapped = jax.shard_map(jprim.gelu, mesh=make_mesh(), in_specs=P("data"), out_specs=P())
    with pytest.raises(ValueError, match="replicat"):
        jax.jit(mapped)(np.ones(8, np.float32))


def test_explain_follows_the_sharding():
    mesh = make_mesh()
    x = jax.device_put(np.ones((64, 256), np.float32), NamedSharding(mesh, P("data")))
    (row,) = jprim.explain(jprim.layer_norm, x).rows
    assert (row.implementation, harness.run(jprim.layer_norm, x)[1]) == ("native", {"layer_norm"})
    assert "provided that XLA splits nothing but the batch" in row.reason

    mapped = jax.shard_map(jprim.layer_norm, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    (row,) = jprim.explain(mapped, x).rows
    assert (row.implementation, harness.run(mapped, x)[1]) == ("native", {"layer_norm"})


def test_pmap_runs_the_kernel():
    x = np.random.default_rng(0).normal(size=(4, 3, 64)).astype(np.float32)
    with jprim.implementation("native"):
        assert "jprim_softmax" in jax.pmap(jprim.softmax).lower(x).as_text()
        assert_close(jax.pmap(jprim.softmax)(x), np.exp(x) / np.exp(x).sum(-1, keepdims=True))


def test_a_weight_that_was_never_placed_on_the_mesh():
    x, kernel = np.ones((4, 3), np.float32), np.ones((3, 2), np.float32)
    gradient = jax.jit(jax.grad(lambda kernel, x: jprim.linear(x, kernel).sum()))
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        assert_close(gradient(kernel, jax.device_put(x, P("data"))), 4 * kernel)
