"""Every op under every transformation, on the first sample of its case record."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests import cases, harness
from tests.cases.records import MIN_SPATIAL, SIZES, SPATIAL
from tests.harness import assert_close, for_each_case


def first(case):
    sample = case.samples[0]
    return sample, harness.flat(case, sample), sample.arrays()


def directions_for(sample):
    arrays = sample.arrays(seed=1)
    return {i: np.cos(arrays[i] * 7) for i in sample.float_positions}


def of_floats(fn, arrays, positions):
    """`fn` as a function of the arrays at `positions`."""

    def partial(*values):
        given = dict(zip(positions, values, strict=True))
        return fn(*(given.get(i, x) for i, x in enumerate(arrays)))

    return partial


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
    sample, fn, arrays = first(case)
    examples = [arrays, sample.arrays(seed=1), sample.arrays(seed=2)]
    everything = tuple(range(len(arrays)))
    subsets = list(dict.fromkeys([everything, *((i,) for i in everything)]))
    positions = sample.float_positions if case.differentiable else ()

    def example(index, subset):
        return [examples[index if i in subset else 0][i] for i in everything]

    def evaluate(inputs):
        results = []
        for subset, operands in zip(subsets, inputs, strict=True):
            axes = [-1 if i in subset else None for i in everything]
            total = lambda *a, axes=axes: jax.vmap(harness.scored(case, sample), axes)(*a).sum()
            results.append(
                (jax.vmap(fn, axes)(*operands), harness.gradient(case, sample, total)(*operands))
            )
        return results

    inputs = [
        [np.stack([e[i] for e in examples], -1) if i in subset else arrays[i] for i in everything]
        for subset in subsets
    ]
    gradient = jax.jit(harness.gradient(case, sample))
    for subset, (outputs, gradients) in zip(subsets, jax.jit(evaluate)(inputs), strict=True):
        looped = [harness.expected(case, sample, example(index, subset)) for index in range(3)]
        assert_close(outputs, [np.stack(parts) for parts in zip(*looped, strict=True)])
        each = zip(*(gradient(*example(index, subset)) for index in range(3)), strict=True)
        joined = [
            np.stack(parts, -1) if i in subset else np.sum(parts, 0)
            for i, parts in zip(positions, each, strict=True)
        ]
        assert_close(gradients, joined)


@for_each_case(lambda case: case.kernel)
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
        assert harness.has_kernel(kernels, f"{case.op.name}_grad")


@pytest.mark.thorough
@for_each_case(harness.differentiable)
def test_forward_mode_and_second_derivatives(case):
    sample = case.samples[0]
    directions = directions_for(sample)
    positions, tangents = tuple(directions), tuple(harness.as_float64(directions.values()))
    with jax.enable_x64():
        arrays = sample.arrays(np.float64)
        fn = harness.flat(case, sample)
        floats = lambda ys: list(filter(harness.is_float, harness.attached(case, ys)))
        outputs = of_floats(lambda *a: floats(fn(*a)), arrays, positions)
        # Squaring makes the second derivative of a linear op depend on the op.
        loss = of_floats(lambda *a: harness.scored(case, sample)(*a) ** 2, arrays, positions)
        numbers = tuple(range(len(positions)))

        def along(gradients):
            return sum(map(jnp.vdot, gradients, tangents))

        def forward(fn):
            return lambda *x: jax.jvp(fn, x, tangents)[1]

        def reverse(fn):
            return lambda *x: along(jax.grad(fn, numbers)(*x))

        def evaluate(*x):
            orders = [forward(forward(loss)), forward(reverse(loss)), reverse(forward(loss))]
            return forward(outputs)(*x), [fn(*x) for fn in [*orders, reverse(reverse(loss))]]

        first_order, second_orders = jax.jit(evaluate)(*(arrays[i] for i in positions))

        reference = lambda *a: floats(harness.expected(case, sample, a))
        assert_close(first_order, harness.slope(reference, arrays, directions), floor=1e-6)
        squared = lambda *a: harness.expected_score(case, sample)(*a) ** 2
        once = lambda *a: harness.slope(squared, a, directions, 1e-4)
        assert_close(second_orders, [harness.slope(once, arrays, directions, 1e-4)] * 4, floor=1e-4)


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


@for_each_case()
def test_exports_with_symbolic_sizes(case):
    sample, fn, arrays = first(case)
    bounds = [f"{letter} >= {MIN_SPATIAL}" for letter in SPATIAL if letter in sample.letters]
    symbols = dict(
        zip(SIZES, jax.export.symbolic_shape(", ".join(SIZES), constraints=bounds), strict=True)
    )
    specs = [
        jax.ShapeDtypeStruct(operand.concrete_shape(symbols), x.dtype)
        for operand, x in zip(sample.operands, arrays, strict=True)
    ]

    outputs_and_gradients = harness.outputs_and_gradients(case, sample, fn)
    export = functools.partial(jax.export.export, platforms=("cpu", "cuda", "tpu"))
    exported = export(jax.jit(outputs_and_gradients))(*specs)
    assert "@jprim_" not in exported.mlir_module()
    for sizes in ({}, {"b": 2, "m": 6, "n": 9, "k": 3, "h": 8, "w": 7}):
        operands = sample.arrays(**sizes)
        outputs, gradients = exported.call(*operands)
        assert_close(outputs, harness.expected(case, sample, operands))
    assert_close(gradients, jax.jit(outputs_and_gradients)(*operands)[1])


@pytest.mark.parametrize("implementation", ["auto", "decomposition"])
@for_each_case(lambda case: case.kernel)
def test_without_jit(case, implementation):
    sample, fn, arrays = first(case)
    with jax.disable_jit(), jprim.implementation(implementation):
        assert_close(fn(*arrays), harness.expected(case, sample, arrays))
