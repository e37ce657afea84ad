"""Every op's values, gradients, types and errors, against its case record."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse

import jprim
from tests import harness
from tests.harness import assert_close, for_each_case
from tests.ops import cases


def thorough(*dtypes):
    return [pytest.param(dtype, marks=pytest.mark.thorough) for dtype in dtypes]


def test_every_built_in_op_has_a_case():
    registry = jprim.core.call.REGISTRY
    built_in = {
        name for name in jprim.list_ops() if registry[name].__module__.startswith("jprim.ops")
    }
    assert built_in == set(cases.ALL)
    assert all(getattr(jprim, name) is registry[name] for name in built_in)


def inner_error(case, dtype, results):
    """What an op's roundings of intermediate values can add, at the scale of its results."""
    scale = max((np.abs(x).max(initial=1) for x in results if case.inner_roundings), default=0)
    return case.inner_roundings * float(jnp.finfo(dtype).eps) / 2 * scale * (dtype.itemsize < 4)


def check_samples(case, samples, dtype):
    """Checks values and gradients, all in one program. Returns the kernels that ran."""

    def evaluate(inputs):
        return [
            (
                harness.flat(case, sample)(*arrays),
                harness.gradient(case, sample)(*arrays),
            )
            for sample, arrays in zip(samples, inputs, strict=True)
        ]

    inputs = [sample.arrays(dtype) for sample in samples]
    results, kernels = harness.run(evaluate, inputs)
    for sample, arrays, (outputs, gradients) in zip(samples, inputs, results, strict=True):
        wanted = harness.expected(case, sample, arrays)
        assert_close(outputs, wanted, floor=inner_error(case, dtype, wanted))
        types = case.result_dtypes(dtype) if case.result_dtypes else [dtype] * len(outputs)
        assert [output.dtype for output in outputs] == list(types[: len(outputs)])

        positions = sample.float_positions if case.differentiable else ()
        numerical = harness.numerical_gradients(
            harness.expected_score(case, sample), arrays, positions
        )
        assert_close(gradients, numerical, floor=max(1e-6, inner_error(case, dtype, numerical)))
        chex.assert_trees_all_equal_shapes_and_dtypes(
            list(gradients), [arrays[i] for i in positions]
        )
    return kernels


@pytest.mark.parametrize("dtype", ["float32", *thorough("bfloat16", "float16", "float64")])
@for_each_case()
def test_decomposition(case, dtype):
    with (
        jprim.implementation("decomposition"),
        jax.enable_x64(dtype == "float64"),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        assert not check_samples(case, case.samples, jnp.dtype(dtype))


@pytest.mark.parametrize(
    "dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow), *thorough("float16")]
)
@for_each_case(lambda case: case.kernel)
def test_kernel(case, dtype):
    with jprim.implementation("native"):
        fitting = [sample for sample in case.samples if sample.fits_kernel]
        kernels = check_samples(case, fitting, jnp.dtype(dtype))
    assert harness.has_kernel(kernels, case.op.name)
    assert harness.has_kernel(kernels, f"{case.op.name}_grad") == case.gradient_kernel


@pytest.mark.slow
@for_each_case(lambda case: case.float64_kernel)
def test_kernel_in_float64(case):
    with jprim.implementation("native"), jax.enable_x64():
        fitting = [sample for sample in case.samples if sample.fits_kernel]
        assert harness.has_kernel(check_samples(case, fitting, np.dtype("float64")), case.op.name)


@for_each_case(lambda case: case.kernel)
def test_native_raises_where_the_kernel_does_not_fit(case):
    misfits = [(sample, np.float32) for sample in case.samples if not sample.fits_kernel]
    other_type = np.complex64 if case.float64_kernel else np.float64
    # These refuse complex numbers outright.
    if case.op in (jprim.argmax, jprim.argmin, jprim.median, jprim.quantile, jprim.top_k):
        other_type = jnp.float8_e4m3fn
    for sample, dtype in [*misfits, (case.samples[0], other_type)]:
        with (
            jax.enable_x64(dtype == np.float64),
            jprim.implementation("native"),
            pytest.raises(ValueError, match=f"^{case.op.name}: .*the kernel cannot run: "),
        ):
            sample.bind(case.op)(*sample.arrays(dtype))


@for_each_case()
def test_bad_arguments_raise(case):
    assert case.rejected
    for rejected in case.rejected:
        with pytest.raises(rejected.error, match=rejected.message) as caught:
            rejected.sample.bind(case.op)(*rejected.sample.arrays())
        assert str(caught.value).startswith(f"{case.op.name}: ")


@for_each_case()
def test_sparse_operands_raise(case):
    sample = case.samples[0]
    arrays = sample.arrays()
    position = (*sample.float_positions, 0)[0]
    arrays[position] = sparse.BCOO((jnp.zeros(0), jnp.zeros((0, 2), int)), shape=(2, 2))
    with pytest.raises(TypeError, match=f"^{case.op.name}: .* is a sparse BCOO"):
        sample.bind(case.op)(*arrays)
