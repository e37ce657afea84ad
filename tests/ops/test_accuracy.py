"""The sweep behind docs/numerics.md: no activation is less accurate than jax.nn's."""

import numpy as np
import pytest

from benchmarks import accuracy

# Half a unit for the one rounding, and a little for the float32 arithmetic before it.
HALF_TYPE_ULP = 0.51


@pytest.mark.thorough
@pytest.mark.parametrize("name", accuracy.ACTIVATIONS)
def test_never_less_accurate_than_jax_nn(name):
    activation = accuracy.ACTIVATIONS[name]
    assert "float32" in accuracy.dtypes_of(activation)
    for dtype in accuracy.dtypes_of(activation):
        for part, (ours, theirs) in accuracy.measure(activation, dtype).items():
            assert ours.failures == 0, (dtype, part)
            assert ours.ulp <= theirs.ulp, (dtype, part)
            assert dtype == "float32" or ours.ulp <= HALF_TYPE_ULP, (dtype, part)


def test_the_measure_counts_units_and_failures():
    def error(result, truth, scale=0, dtype=np.float32):
        with np.errstate(invalid="ignore"):
            return accuracy.error_of(np.array(result, dtype), np.float64(truth), scale)

    assert error([1.5 + 3 * 2**-23, 0], [1.5, 1e-37]) == (3, 0)
    assert error([2**-23], [0], scale=1) == (1, 0)
    assert error([0], [5 * 2**-24], dtype=np.float16) == (5, 0)
    assert error([np.nan, 0, np.inf, np.nan, np.inf], [0, np.nan, 1, np.nan, np.inf]) == (0, 3)
