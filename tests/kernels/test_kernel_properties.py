"""Every kernel against its decomposition, on the random calls of kernel_properties/."""

import functools
import itertools

import pytest

from jprim.kernels.cpu import library
from tests.kernels.kernel_properties import runner

DRAWS = [range(6), range(6, 12)]
results = functools.cache(runner.results)


@pytest.mark.thorough
@pytest.mark.parametrize("numbers", DRAWS, ids=str)
def test_kernels_agree_with_decompositions(numbers, subtests):
    _, decomposed = results("decomposition", numbers)
    for isa in library.runnable():
        loaded, native = results("native", numbers, JPRIM_CPU_ISA=isa)
        assert loaded == isa
        for name in runner.PROPERTIES:
            with subtests.test(f"{name} on {isa}"):
                runner.assert_agree(name, native[name], decomposed[name])

    # XLA sizes its pool from NPROC.
    widest = next(iter(library.runnable()))
    _, together = results("native", numbers, JPRIM_CPU_ISA=widest)
    _, alone = results("native", numbers, JPRIM_CPU_ISA=widest, NPROC="1")
    for name in runner.PROPERTIES:
        for one, many in zip(alone[name], together[name], strict=True):
            with subtests.test(f"{name} on one thread"):
                runner.assert_same_bits(one.arrays, many.arrays, one.call)


@pytest.mark.slow
@pytest.mark.parametrize(
    "only, draws, extensions",
    [("integers", range(24), ("0", "1")), ("row program|recurrence|bottleneck", range(5), ("1",))],
    ids=["integers", "several layers"],
)
def test_the_kernels_of_serving_on_each_instruction_set(only, draws, extensions):
    _, decomposed = runner.results("decomposition", draws, only=only)
    for isa, setting in itertools.product(library.runnable(), extensions):
        environment = {"JPRIM_CPU_ISA": isa, "JPRIM_CPU_EXTENSIONS": setting}
        _, native = runner.results("native", draws, only=only, **environment)
        for name in decomposed:
            runner.assert_agree(name, native[name], decomposed[name])
