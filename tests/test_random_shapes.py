"""On random sizes, the shape rule, the decomposition, the kernel and the reference agree."""

import jax
from hypothesis import given, settings
from hypothesis import strategies as st

import jprim
from tests import harness
from tests.cases.records import MIN_SPATIAL, SIZES, SPATIAL
from tests.harness import assert_close, for_each_case


def sizes(case, largest):
    least = dict.fromkeys(SIZES, case.min_size) | dict.fromkeys(SPATIAL, MIN_SPATIAL) | {"b": 0}
    return st.fixed_dictionaries({letter: st.integers(least[letter], largest) for letter in SIZES})


@for_each_case()
@settings(max_examples=10)
@given(data=st.data())
def test_shape_rule(case, data):
    sample = data.draw(st.sampled_from(case.samples))
    arrays = sample.arrays(**data.draw(sizes(case, 7)))
    # Tracing raises if the shape rule and the decomposition disagree.
    outputs = jax.eval_shape(harness.flat(case, sample), *arrays)
    assert [y.shape for y in outputs] == [y.shape for y in harness.expected(case, sample, arrays)]


@for_each_case(lambda case: case.kernel)
@settings(max_examples=6)
@given(data=st.data())
def test_kernel_is_the_decomposition(case, data):
    sample = data.draw(st.sampled_from([s for s in case.samples[:4] if s.fits_kernel]))
    arrays, fn = sample.arrays(**data.draw(sizes(case, 60))), harness.flat(case, sample)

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
