"""Random wrong shapes, dtypes and options: each call works, or jprim itself says what is wrong."""

import inspect
import random
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests import harness
from tests.harness import for_each_case

PACKAGE = Path(jprim.__file__).parent
ODD_VALUES = [None, True, -7, -1, 0, 1, 2, 9, 0.5, -0.5, np.nan, "wrong", (), (0, 0), (1, 2), [[1]]]
DTYPES = [bool, np.uint8, np.int32, np.uint32, jnp.bfloat16, np.float32, np.complex64]

CALLS_PER_OP = 80


def replacement(rng, value):
    """Something to try in place of an argument."""
    shape = [rng.randrange(6) for _ in range(rng.randrange(6))]
    if not isinstance(value, np.ndarray):
        return rng.choice([*ODD_VALUES, np.zeros(shape), np.zeros(())])
    similar = rng.choice([value.shape[1:], value.shape[::-1], (*value.shape, 1)])
    return rng.choice(
        [
            np.zeros(shape, value.dtype),
            np.zeros(similar, value.dtype),
            np.zeros(value.shape, rng.choice(DTYPES)),
            rng.choice([*ODD_VALUES, jax.random.key(0)]),
        ]
    )


@pytest.mark.thorough
@for_each_case()
def test_errors_come_from_jprims_own_checks(case):
    rng = random.Random(case.op.name)
    for _ in range(CALLS_PER_OP):
        sample = rng.choice(case.samples)
        call = sample.bind(inspect.signature(case.op).bind)(*sample.arrays())
        call.apply_defaults()
        name = rng.choice(list(call.arguments))
        call.arguments[name] = replacement(rng, call.arguments[name])
        check_call(case, call)


def check_call(case, call):
    try:
        with harness.jax_flags(jax_traceback_filtering="off"):
            jax.jit(lambda: case.op(*call.args, **call.kwargs)).lower()
    except (TypeError, ValueError, IndexError) as error:
        origin = traceback.extract_tb(error.__traceback__)[-1]
        assert Path(origin.filename).is_relative_to(PACKAGE), error
        assert origin.line.startswith("raise "), error
        assert str(error).startswith(f"{case.op.name}: ")
        assert "the decomposition gives" not in str(error)
