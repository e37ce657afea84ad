"""Kernels in a program that is split across four devices."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jprim
from tests import harness
from tests.harness import assert_close, assert_close_to_scale, for_each_case
from tests.ops.test_sharding import collectives, make_mesh, outputs_and_gradients, specs_of

AXIS_TYPES = {"auto": AxisType.Auto, "explicit": AxisType.Explicit}
either_sharding = pytest.mark.parametrize("axis_type", AXIS_TYPES.values(), ids=AXIS_TYPES)

RNG = np.random.default_rng(0)
X, SCALE = RNG.normal(size=(8, 12, 64)).astype(np.float32), RNG.normal(size=64).astype(np.float32)
KEY = jax.random.key(3)


def has_batch_rule(case):
    return any(kernel.batch for kernel in case.op._definition.kernels)


def run_sharded(fn, mesh, arrays, specs, implementation="auto"):
    """The result, the kernels that ran, and the compiled program."""
    with jax.set_mesh(mesh), jprim.implementation(implementation):
        sharded = jax.device_put(tuple(arrays), tuple(specs))
        compiled = jax.jit(lambda *a: fn(*a)).lower(*sharded).compile()
        return compiled(*sharded), harness.kernels_in(compiled), compiled


def on_one_device(fn, *arrays):
    with jprim.implementation("decomposition"):
        return harness.run(fn, *arrays)[0]


def check_sample(case, sample, axis_type, dtype=np.float32):
    # Three rows a shard: a shard of one row could pass for a broadcast.
    arrays = sample.arrays(dtype, b=12)
    fn = harness.outputs_and_gradients(case, sample, harness.flat(case, sample))
    with jprim.implementation("native"):
        whole, kernels = harness.run(fn, *arrays)
    mesh, specs = make_mesh(axis_type), specs_of(sample)
    results, ran, compiled = run_sharded(fn, mesh, arrays, specs, "native")
    assert ran == kernels and harness.has_kernel(ran, case.op.name)
    assert {kind for kind, _ in collectives(compiled)} <= {"all-reduce"}
    return results, whole


@pytest.mark.slow
@either_sharding
@for_each_case(has_batch_rule)
def test_kernels_run_on_each_shard(case, axis_type):
    assert_close(*check_sample(case, case.samples[0], axis_type))


@pytest.mark.thorough
@for_each_case(has_batch_rule)
def test_every_sample_is_right_however_it_runs(case):
    """A batch rule must refuse the samples whose first axis is no batch."""
    on_kernels = 0
    for sample in filter(lambda sample: sample.fits_kernel, case.samples):
        arrays = sample.arrays(b=6, m=4, n=4, h=6)
        rows = len(arrays[0]) if np.ndim(arrays[0]) else 1
        devices = next((count for count in (4, 3, 2) if rows % count == 0), None)
        if devices is None:
            continue
        mesh = jax.sharding.Mesh(jax.devices()[:devices], ("data",))
        specs = [P("data") if np.shape(x)[:1] == arrays[0].shape[:1] else P() for x in arrays]
        fn = harness.outputs_and_gradients(case, sample, harness.flat(case, sample))
        try:
            results, kernels, _ = run_sharded(fn, mesh, arrays, specs, "native")
        except (ValueError, jax.errors.JaxRuntimeError) as error:
            assert "the kernel cannot run" in str(error)
            results, kernels, _ = run_sharded(fn, mesh, arrays, specs)
        assert_close_to_scale(results, on_one_device(fn, *arrays))
        on_kernels += harness.has_kernel(kernels, case.op.name)
    assert on_kernels, "no sample ran a kernel on shards"


def block(x, scale):
    return [jprim.gelu(jprim.layer_norm(x, scale))]


step = outputs_and_gradients(block, (0, 1))
BLOCK_KERNELS = {"layer_norm", "gelu", "layer_norm_grad", "gelu_grad"}


@pytest.fixture(scope="module")
def step_on_one_device():
    return on_one_device(step, X, SCALE)


def square_mesh(axis_type):
    return jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2)


# For x on a 2 by 2 mesh: the spec of x, that of scale, and whether the kernels run.
LAYOUTS = {
    "replicated": (P(), P(), True),
    "batch over the first mesh axis": (P("a"), P(), True),
    "batch over the second": (P("b"), P(), True),
    "batch over both, reversed": (P(("b", "a")), P(), True),
    "sequence": (P("a", "b"), P(), False),
    "features": (P("a", None, "b"), P("b"), False),
}


@pytest.mark.thorough
@either_sharding
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_sharding_is_right_and_sends_what_the_decomposition_does(
    layout, axis_type, step_on_one_device
):
    *specs, runs_kernels = LAYOUTS[layout]
    arguments = (step, square_mesh(axis_type), (X, SCALE), specs)
    results, kernels, compiled = run_sharded(*arguments)
    assert_close_to_scale(results, step_on_one_device)
    assert kernels == (BLOCK_KERNELS if runs_kernels else set())
    assert collectives(compiled) == collectives(run_sharded(*arguments, "decomposition")[2])
    # The way not taken is gone from the program.
    assert (" rsqrt(" in compiled.as_text()) != runs_kernels


@either_sharding
@pytest.mark.parametrize(
    "spec, axis, implementation",
    [
        (P("a"), None, "native"),
        (P("b"), (0, 2), "native"),
        (P(("b", "a")), None, "native"),
        (P(("a", "b")), (1, 2), "native"),
        pytest.param(P("b", "a"), None, "auto", marks=pytest.mark.thorough),
    ],
)
def test_the_dropout_mask_does_not_depend_on_the_sharding(spec, axis, implementation, axis_type):
    fn = lambda x, key: jprim.dropout(x, key, 0.3, axis=axis, return_mask=True)[1]
    x = X[:4, :6, :47]
    shape = [size if axis is None or i in axis else 1 for i, size in enumerate(x.shape)]
    mesh = square_mesh(axis_type)
    mask, kernels, compiled = run_sharded(fn, mesh, (x, KEY), (spec, P()), implementation)
    assert_close(mask, np.broadcast_to(jax.random.bernoulli(KEY, 0.7, shape), x.shape))
    assert kernels == ({"dropout"} if implementation == "native" else set())
    assert not collectives(compiled)


@either_sharding
def test_a_mapped_axis_is_a_batch(axis_type):
    def example(x, scale, key):
        return [jprim.dropout(jprim.layer_norm(x, scale), key, 0.3)]

    fn = outputs_and_gradients(jax.vmap(example, (0, None, 0)), (0, 1))
    arrays, specs = (X, SCALE, jax.random.split(KEY, 8)), (P("data"), P(), P("data"))
    results, kernels, _ = run_sharded(fn, make_mesh(axis_type), arrays, specs)
    assert_close_to_scale(results, jax.jit(fn)(*arrays))
    assert kernels >= {"dropout", "layer_norm", "layer_norm_grad"}


@either_sharding
def test_inside_scan_with_a_replicated_mask(axis_type):
    def layers(x, where):
        layer = jax.checkpoint(lambda x, _: (jprim.softmax(x, where=where) + x, None))
        return [lax.scan(layer, x, length=2)[0]]

    fn, arrays = outputs_and_gradients(layers, 0), (X, X > -1)
    results, kernels, compiled = run_sharded(fn, make_mesh(axis_type), arrays, (P("data"), P()))
    assert_close(results, on_one_device(fn, *arrays))
    assert (kernels, collectives(compiled)) == ({"softmax", "softmax_grad"}, [])


@either_sharding
@pytest.mark.parametrize("context", [contextlib.nullcontext, jax.disable_jit], ids=["jit", "eager"])
def test_without_set_mesh_and_with_devices_in_another_order(context, axis_type):
    mesh = jax.sharding.Mesh(jax.devices()[::-1], ("data",), (axis_type,))
    x = jax.device_put(X, NamedSharding(mesh, P("data")))
    with context(), jprim.implementation("native"):
        y = jprim.layer_norm(x)
    assert_close(y, on_one_device(jprim.layer_norm, X))


def test_a_batch_that_is_cut_unevenly():
    fn = lambda x: jprim.gelu(lax.with_sharding_constraint(x[:6], P("data")))[:4]
    y, *_ = run_sharded(fn, make_mesh(), [X], [P("data")])
    assert_close(y, on_one_device(jprim.gelu, X[:4]))


@either_sharding
def test_native_raises_where_more_than_the_batch_is_split(axis_type):
    with pytest.raises(Exception, match=r"gelu: .* not just into equal parts of the batch"):
        run_sharded(jprim.gelu, make_mesh(axis_type), [X], [P(None, "data")], "native")


def test_the_old_partitioner_gets_decompositions():
    with harness.jax_flags(jax_use_shardy_partitioner=jax.__version_info__ >= (0, 11)):
        y, *_ = run_sharded(jprim.gelu, make_mesh(), [X], [P("data")])
    assert_close(y, on_one_device(jprim.gelu, X))


def scaled_with_total(batch):
    """An op whose kernel is marked by a cosine."""
    op = jprim.op(lambda x, scale: (x * scale, (x * scale).sum()), name="scaled")
    op.def_kernel(lambda x, scale: (x * scale * jnp.cos(0 * x), (x * scale).sum()), batch=batch)
    return op


@either_sharding
@pytest.mark.parametrize("batch", [lambda x, scale: {"x"}, lambda x, scale: None, None])
def test_a_users_kernel_is_split_only_if_it_says_how(batch, axis_type):
    op = scaled_with_total(batch)
    results, _, compiled = run_sharded(op, make_mesh(axis_type), (X, SCALE), (P("data"), P()))
    assert_close_to_scale(results, (X * SCALE, (X * SCALE).sum(dtype=np.float64)))
    is_split = bool(batch and batch(X, SCALE))
    assert ("cosine" in compiled.as_text()) == is_split
    with jax.set_mesh(make_mesh(axis_type)):
        (row,) = jprim.explain(op, jax.device_put(X, P("data")), SCALE).rows
    assert ("no batch axis" not in row.reason) == is_split


@pytest.mark.parametrize(
    "names, error, message",
    [
        ("x", TypeError, "must return a set of operand names"),
        ({"y"}, ValueError, "batch rule is 'y'"),
        ({"x", "scale"}, ValueError, "first axes of one size"),
    ],
)
def test_a_wrong_batch_rule_raises(names, error, message):
    op = scaled_with_total(lambda x, scale: names)
    with pytest.raises(error, match=f"^scaled: .*{message}"):
        run_sharded(op, make_mesh(), (X, SCALE), (P("data"), P()))


def test_the_batch_must_stay_the_first_axis():
    op = jprim.op(lambda x: x.T, name="transposed")
    op.def_kernel(lambda x: x.T, batch=lambda x: {"x"})
    with pytest.raises(ValueError, match="an output's first axis alone"):
        run_sharded(op, make_mesh(), [X], [P("data")])


def jprim_batch_norm(x, scale, axis_name):
    return jprim.batch_norm(x, SCALE, SCALE, scale, training=True, axis_name=axis_name)[0]


def one_pass_batch_norm(x, scale, axis_name):
    """Flax's formula, whose two sums travel together."""
    sums = jnp.stack([x.mean((0, 1)), (x * x).mean((0, 1))])
    mean, square = lax.pmean(sums, axis_name) if axis_name else sums
    factor = lax.rsqrt(square - mean * mean + 1e-5) * scale
    return (x - mean[None, None]) * factor[None, None]


@pytest.mark.thorough
@pytest.mark.parametrize("how", [*AXIS_TYPES, "shard_map"])
def test_batch_norm_takes_no_more_all_reduces_than_plain_jax(how):
    def run(norm, depth, dtype=np.float32):
        axis_name = "data" if how == "shard_map" else None
        specs = P("data"), P()

        def layers(x, scale):
            for _ in range(depth):
                x = jnp.sin(norm(x, scale, axis_name))
            return [x]

        if axis_name:
            layers = jax.shard_map(layers, in_specs=specs, out_specs=[P("data")])
        mesh = make_mesh(AXIS_TYPES.get(how, AxisType.Auto))
        arrays = X.astype(dtype), SCALE.astype(dtype)
        return run_sharded(outputs_and_gradients(layers, (0, 1)), mesh, arrays, specs, "native")

    # Values are compared on one layer: a chain multiplies any float32 formula's rounding.
    with harness.jax_flags(jax_enable_x64=True):
        wanted, _, _ = run(one_pass_batch_norm, 1, np.float64)
    assert_close_to_scale(run(jprim_batch_norm, 1)[0], wanted)
    _, kernels, compiled = run(jprim_batch_norm, 3)
    _, _, plain = run(one_pass_batch_norm, 3)
    assert harness.has_kernel(kernels, "batch_norm")
    assert {kind for kind, _ in collectives(compiled)} == {"all-reduce"}
    assert len(collectives(compiled)) <= len(collectives(plain))


def test_batch_norm_sends_no_table_among_many_devices(monkeypatch):
    monkeypatch.setattr("jprim.ops._moments._MOST_TABLE_ROWS", 3)
    specs = P("data"), P()
    norm = jax.shard_map(
        lambda x, scale: jprim_batch_norm(x, scale, "data"), in_specs=specs, out_specs=P("data")
    )
    y, _, compiled = run_sharded(norm, make_mesh(), (X, SCALE), specs)
    assert_close_to_scale(y, one_pass_batch_norm(X, SCALE, None))
    assert collectives(compiled) == [("all-reduce", sums * len(SCALE)) for sums in (1, 1, 2)]
