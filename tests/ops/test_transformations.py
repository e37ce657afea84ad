"""Every op under every transformation, on the first sample of its case record."""

import chex
import jax
import numpy as np
import pytest
from jax import lax

import jprim
from tests import harness
from tests.harness import assert_close, for_each_case
from tests.ops import cases
from tests.ops.cases.records import MIN_SPATIAL, SIZES, SPATIAL


def first(case):
    sample = case.samples[0]
    return sample, harness.flat(case, sample), sample.arrays()


def of_floats(fn, arrays, positions):
    """`fn` as a function of the arrays at `positions`."""

    def partial(*values):
        given = dict(zip(positions, values, strict=True))
        return fn(*(given.get(i, x) for i, x in enumerate(arrays)))

    return partial


@pytest.mark.thorough
class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_every_op(self):
        for case in cases.ALL.values():
            sample, fn, arrays = first(case)
            assert_close(self.variant(fn)(*arrays), harness.expected(case, sample, arrays))


@for_each_case()
def test_is_one_equation_and_its_gradient_another(case):
    sample, fn, arrays = first(case)
    name = case.op.name
    assert harness.primitives_in(jax.make_jaxpr(fn)(*arrays)) == [f"jprim.{name}"]
    whole = [name]
    if case.differentiable:
        fn, whole = harness.gradient(case, sample), [name, f"{name}_grad"]
    assert harness.ops_in(fn, *arrays) == whole
    assert harness.ops_in(jax.vmap(fn), *(np.stack([x, x]) for x in arrays)) == whole
    assert harness.ops_in(jprim.decompose(fn), *arrays) == []


@for_each_case()
def test_new_values_do_not_retrace(case):
    sample, fn, arrays = first(case)
    chex.clear_trace_counter()
    jitted = jax.jit(chex.assert_max_traces(fn, n=1))
    jitted(*arrays)
    others = sample.arrays(seed=1)
    assert_close(jitted(*others), harness.expected(case, sample, others))
    calls = [jax.make_jaxpr(lambda *a: fn(*a))(*a).eqns[0].params for a in (arrays, others)]
    assert calls[0] == calls[1]


@pytest.mark.thorough
@for_each_case()
def test_vmap_over_any_operand(case):
    sample, _, arrays = first(case)
    harness.check_op(case, sample, arrays, "vmap")


@pytest.mark.thorough
@for_each_case(lambda case: case.kernel and case.differentiable)
def test_kernels_keep_running_under_vmap(case):
    sample, _, arrays = first(case)
    both = jax.value_and_grad(harness.scored(case, sample), sample.float_positions)
    axes = [0] + [None] * (len(arrays) - 1)
    per_example = jax.vmap(jax.vmap(both, axes), axes)
    summed = jax.value_and_grad(
        lambda *a: jax.vmap(jax.vmap(harness.scored(case, sample), axes), axes)(*a).sum(),
        sample.float_positions,
    )
    x = np.stack([sample.arrays(seed=seed)[0] for seed in range(6)]).reshape(2, 3, *arrays[0].shape)
    for fn in (per_example, summed):
        with jprim.implementation("native"):
            native, kernels = harness.run(fn, x, *arrays[1:])
        with jprim.implementation("decomposition"):
            assert_close(native, harness.run(fn, x, *arrays[1:])[0])
        assert harness.has_kernel(kernels, case.op.name)
        assert harness.has_kernel(kernels, f"{case.op.name}_grad") == case.gradient_kernel


@pytest.mark.thorough
@for_each_case(harness.differentiable)
def test_derivatives_of_both_modes_and_orders(case):
    sample, _, arrays = first(case)
    harness.check_op(case, sample, arrays, "gradients", "higher_order", rtol=1e-6)


@for_each_case(lambda case: case.linear_in)
def test_linear_transpose(case):
    sample, fn, arrays = first(case)
    linear = of_floats(fn, arrays, case.linear_in)
    inputs = [arrays[i] for i in case.linear_in]
    cotangents = [harness.weights_like(y).astype(y.dtype) for y in jax.eval_shape(linear, *inputs)]
    transposed = jax.linear_transpose(linear, *inputs)(cotangents)
    numerical = harness.numerical_gradients(
        harness.expected_score(case, sample), arrays, case.linear_in
    )
    assert_close(transposed, numerical)


@pytest.mark.thorough
@for_each_case(harness.differentiable)
def test_gradient_through_checkpoint_scan_and_cond(case):
    sample, _, arrays = first(case)
    loss = jax.checkpoint(harness.scored(case, sample))

    def looped(*operands):
        def step(total, is_on):
            return total + lax.cond(is_on, loss, lambda *_: 0.0, *operands), None

        return lax.scan(step, 0.0, np.array([True, False, True]))[0] / 2

    positions = sample.float_positions
    numerical = harness.numerical_gradients(harness.expected_score(case, sample), arrays, positions)
    assert_close(jax.jit(jax.grad(looped, positions))(*arrays), numerical)


@pytest.mark.thorough
@for_each_case()
def test_exports_with_symbolic_sizes(case):
    sample, _, arrays = first(case)
    bounds = [f"{letter} >= {MIN_SPATIAL}" for letter in SPATIAL if letter in sample.letters]
    symbols = dict(
        zip(SIZES, jax.export.symbolic_shape(", ".join(SIZES), constraints=bounds), strict=True)
    )
    shapes = [operand.concrete_shape(symbols) for operand in sample.operands]
    harness.check_op(case, sample, arrays, "export", symbolic_shapes=shapes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "implementation", ["auto", pytest.param("decomposition", marks=pytest.mark.thorough)]
)
@for_each_case(lambda case: case.kernel)
def test_without_jit(case, implementation):
    sample, fn, arrays = first(case)
    with jax.disable_jit(), jprim.implementation(implementation):
        assert_close(fn(*arrays), harness.expected(case, sample, arrays))
