"""Every op compiles for an H100, and the plan of a program is read correctly."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jprim
from benchmarks.h100.comparison import DTYPES
from benchmarks.h100.compiler import compiled, mesh
from benchmarks.h100.plan import launches_of, plan
from tests import harness
from tests.ops import cases

MB = 2**20
X = jax.ShapeDtypeStruct((512, 512), jnp.float32)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_and_its_gradient_compile(dtype):
    samples = [(case, case.samples[0]) for case in cases.ALL.values()]

    def evaluate(inputs):
        return [
            harness.outputs_and_gradients(case, sample, harness.flat(case, sample))(*arrays)
            for (case, sample), arrays in zip(samples, inputs, strict=True)
        ]

    program = compiled(evaluate, [sample.arrays(jnp.dtype(dtype)) for _, sample in samples])
    assert len(launches_of(program)) >= len(samples)
    assert not harness.kernels_in(program)


def test_a_loop_counts_each_trip_and_only_the_slices_that_it_reads():
    def traffic(trips):
        stack = jax.ShapeDtypeStruct((trips, *X.shape), X.dtype)
        return plan(lambda *a: lax.scan(lambda x, y: (jnp.sin(x + y), None), *a), X, stack).traffic

    assert traffic(12) - traffic(2) == pytest.approx(10 * 3 * MB, rel=0.001)


def test_a_sum_over_devices_is_one_round():
    split = X.update(sharding=jax.NamedSharding(mesh(data=8), jax.P("data")))
    assert plan(lambda x: x.sum(0), split)[-2:] == (1, 2 * 512 * 4)


@pytest.mark.parametrize("shape", [(64, 28, 28, 32), (512, 32)])
def test_batch_norm_of_a_sharded_batch_takes_one_round(shape):
    split = jax.NamedSharding(mesh(data=8), jax.P("data"))
    norm = lambda x: jprim.batch_norm(x, *jnp.ones((2, 32)), training=True)
    assert plan(norm, jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=split)).rounds == 1


def test_residuals_that_no_form_reads_are_not_computed_in_a_scan():
    def loss(x):
        step = lambda x, _: (jprim.layer_norm(x, return_stats=True)[0], None)
        return jnp.sin(lax.scan(step, x, length=7)[0]).sum()

    text = compiled(jax.grad(loss), X).as_text()
    assert "f32[7,512,512]" in text and "f32[7,512]" not in text


@pytest.mark.parametrize(
    "op, dtype, shapes",
    [
        (jprim.matmul, jnp.float16, [(3,), (3,)]),
        (jprim.matmul, jnp.float16, [(16, 1, 64), (16, 64, 128)]),
        (jprim.linear, jnp.float16, [(1, 256), (256, 256)]),
        (jprim.linear, jnp.float16, [(256, 256), (256, 1)]),
        (jprim.dot_product_attention, jnp.bfloat16, [(2, n, 4, 64) for n in (1, 128, 128)]),
    ],
)
def test_the_terms_of_a_product_with_a_vector_are_not_rounded(op, dtype, shapes):
    operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]
    text = compiled(op, *operands).as_text()
    assert set(re.findall(r"= (\w+)\[\S* multiply\(", text)) == {"f32"}
