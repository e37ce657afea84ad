"""On random layers, `recompose` keeps every result and takes no more memory.

`make test-layers` runs many more of them.
"""

import os

import jax
import numpy as np
import pytest

import jprim
from models import random_layers
from tests import harness

QUICK = 8
COUNT = int(os.environ.get("JPRIM_RANDOM_LAYERS", 40))


def compiled(program, rewrite, arrays):
    return jax.jit(program.build(rewrite)).lower(*arrays).compile()


def errors(actual, wanted):
    """For each array, its distance from the wanted one, over that one's length."""
    pairs = zip(*(harness.as_float64(jax.tree.leaves(x)) for x in (actual, wanted)), strict=True)
    return np.array([np.linalg.norm(a - w) / max(np.linalg.norm(w), 1e-3) for a, w in pairs])


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=() if n < QUICK else pytest.mark.thorough) for n in range(COUNT)]
)
def test_a_random_layer(seed):
    program = random_layers.program(seed)
    ours, plain = (compiled(program, f, program.arrays) for f in (jprim.recompose, lambda fn: fn))
    used, allowed = (x.memory_analysis().temp_size_in_bytes for x in (ours, plain))
    assert used <= 1.25 * allowed + 8e6, program.text

    actual, wanted = ours(*program.arrays), plain(*program.arrays)
    assert jax.tree.map(jax.typeof, actual) == jax.tree.map(jax.typeof, wanted)
    tolerance = 2e-4
    if program.arrays[1].dtype != np.float32:
        # Plain JAX rounds at every step. So float32 gives the values, and plain JAX the tolerance.
        wide = jax.tree.map(lambda x: np.float32(x) if harness.is_float(x) else x, program.arrays)
        rounded, wanted = wanted, compiled(program, lambda fn: fn, wide)(*wide)
        tolerance = 2 * errors(rounded, wanted) + 2**-7
    np.testing.assert_array_less(errors(actual, wanted), tolerance, program.text)
