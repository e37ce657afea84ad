"""On random sizes, the shape rule, the decomposition, the kernel and the reference agree."""

import random

import jax
import pytest

import jprim
from tests import harness
from tests.cases.records import MIN_SPATIAL, SIZES, SPATIAL
from tests.harness import assert_close, for_each_case


def random_calls(case, samples, count, largest):
    """Seeded samples with their arrays."""
    rng = random.Random(case.op.name)
    least = dict.fromkeys(SIZES, case.min_size) | dict.fromkeys(SPATIAL, MIN_SPATIAL) | {"b": 0}
    for sample in rng.choices(samples, k=count):
        sizes = {letter: rng.randint(least[letter], largest) for letter in SIZES}
        yield sample, sample.arrays(**sizes)


@for_each_case()
def test_shape_rule(case):
    for sample, arrays in random_calls(case, case.samples, count=10, largest=7):
        # Tracing raises if the shape rule and the decomposition disagree.
        outputs = jax.eval_shape(harness.flat(case, sample), *arrays)
        wanted = harness.expected(case, sample, arrays)
        assert [y.shape for y in outputs] == [y.shape for y in wanted]


@pytest.mark.parametrize("number", range(5))
@for_each_case(lambda case: case.kernel)
def test_kernel_is_the_decomposition(case, number):
    samples = [sample for sample in case.samples[:4] if sample.fits_kernel]
    sample, arrays = list(random_calls(case, samples, count=5, largest=60))[number]
    fn = harness.flat(case, sample)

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
