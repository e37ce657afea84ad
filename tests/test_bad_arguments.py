"""Random wrong shapes, dtypes and options: each call works, or jprim itself says what is wrong."""

import inspect
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jprim
from tests import harness
from tests.harness import for_each_case

PACKAGE = Path(jprim.__file__).parent
ODD_VALUES = [None, True, -7, -1, 0, 1, 2, 9, 0.5, -0.5, np.nan, "wrong", (), (0, 0), (1, 2), [[1]]]
DTYPES = [bool, np.uint8, np.int32, np.uint32, jnp.bfloat16, np.float32, np.complex64]

shapes = st.lists(st.integers(0, 5), max_size=5).map(tuple)


def replacements(value):
    """Values to try in place of an argument."""
    odd = st.sampled_from(ODD_VALUES)
    if not isinstance(value, np.ndarray):
        return odd | odd | shapes.map(np.zeros)
    reshaped = shapes | st.sampled_from([value.shape[1:], value.shape[::-1], (*value.shape, 1)])
    return st.one_of(
        reshaped.map(lambda shape: np.zeros(shape, value.dtype)),
        st.sampled_from(DTYPES).map(lambda dtype: np.zeros(value.shape, dtype)),
        st.sampled_from([*ODD_VALUES, jax.random.key(0)]),
    )


@pytest.mark.thorough
@for_each_case()
@settings(max_examples=60)
@given(data=st.data())
def test_errors_come_from_jprims_own_checks(case, data):
    sample = data.draw(st.sampled_from(case.samples))
    call = sample.bind(inspect.signature(case.op).bind)(*sample.arrays())
    call.apply_defaults()
    name = data.draw(st.sampled_from(list(call.arguments)))
    call.arguments[name] = data.draw(replacements(call.arguments[name]))
    try:
        with harness.jax_flags(jax_traceback_filtering="off"):
            jax.jit(lambda: case.op(*call.args, **call.kwargs)).lower()
    except (TypeError, ValueError, IndexError) as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        assert Path(origin.filename).is_relative_to(PACKAGE), error
        assert origin.line.startswith("raise "), error
        assert str(error).startswith(f"{case.op.name}: ")
        assert "the decomposition gives" not in str(error)
