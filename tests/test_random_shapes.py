"""On random sizes, the shape rule, the decomposition, the kernel and the reference agree."""

import jax
from hypothesis import given, settings
from hypothesis import strategies as st

import jprim
from tests import harness
from tests.cases.records import SIZES
from tests.harness import assert_close, for_each_case


def sizes(largest):
    return st.fixed_dictionaries(dict.fromkeys(SIZES, st.integers(0, largest)))


@for_each_case()
@settings(max_examples=15)
@given(data=st.data(), sizes=sizes(7))
def test_shape_rule(case, data, sizes):
    sample = data.draw(st.sampled_from(case.samples))
    arrays = sample.arrays(**sizes)
    # Tracing raises if the shape rule and the decomposition disagree.
    outputs = jax.eval_shape(harness.flat(case, sample), *arrays)
    assert [y.shape for y in outputs] == [y.shape for y in harness.expected(case, sample, arrays)]


@for_each_case(lambda case: case.kernel)
@settings(max_examples=6)
@given(data=st.data(), sizes=sizes(40))
def test_kernel_is_the_decomposition(case, data, sizes):
    sample = data.draw(st.sampled_from([s for s in case.samples[:4] if s.fits_kernel]))
    arrays, fn = sample.arrays(**sizes), harness.flat(case, sample)

    def both_ways(*operands):
        results = []
        for implementation in ("native", "decomposition"):
            with jprim.implementation(implementation):
                gradients = jax.grad(harness.scored(case, sample), sample.float_positions)(
                    *operands
                )
                results.append((fn(*operands), gradients))
        return results

    (native, decomposed), kernels = harness.run(both_ways, *arrays)
    assert harness.has_kernel(kernels, case.op.name) or native[0][0].size == 0
    assert_close(native[0], harness.expected(case, sample, arrays))
    harness.assert_close_to_scale(native, decomposed)
