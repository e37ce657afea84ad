"""On random sizes, the shape rule, the decomposition, the kernel and the reference agree."""

import random

import pytest

import jprim
from tests import harness
from tests.harness import assert_close, for_each_case
from tests.ops.cases.records import MIN_SPATIAL, SIZES, SPATIAL


def random_calls(case, samples, count, largest):
    """Seeded samples with their arrays."""
    rng = random.Random(case.op.name)
    least = dict.fromkeys(SIZES, case.min_size) | dict.fromkeys(SPATIAL, MIN_SPATIAL) | {"b": 0}
    for sample in rng.choices(samples, k=count):
        sizes = {
            letter: rng.randint(least[letter], min(largest, case.max_size)) for letter in SIZES
        }
        yield sample, sample.arrays(**sizes)


@for_each_case()
def test_shape_rule(case):
    for sample, arrays in random_calls(case, case.samples, count=10, largest=7):
        harness.check_op(case, sample, arrays, "shape")


@pytest.mark.thorough
@pytest.mark.parametrize("number", range(5))
@for_each_case(lambda case: case.kernel)
def test_kernel_is_the_decomposition(case, number):
    samples = [sample for sample in case.samples[:4] if sample.fits_kernel]
    sample, arrays = list(random_calls(case, samples, count=5, largest=60))[number]
    with jprim.implementation("native"):
        outputs, kernels = harness.run(harness.flat(case, sample), *arrays)
    assert harness.has_kernel(kernels, case.op.name) or outputs[0].size == 0
    assert_close(outputs, harness.expected(case, sample, arrays))
    harness.check_op(case, sample, arrays, "kernel")
