"""Runs kernels on more than 2^31 elements. It needs 9 GB, so the test suite leaves it out."""

import jax
import jax.numpy as jnp
import numpy as np

import jprim
from tests import harness
from tests.ops.cases.activation import gelu
from tests.ops.cases.normalization import layer_norm

ROWS, COLUMNS = 2**21 + 3, 1031


def main():
    # With a period that is no power of two, an index that wraps around reads other values.
    rows = np.random.default_rng(0).normal(size=(7, COLUMNS)).astype(jnp.bfloat16)
    x = jax.jit(lambda rows: rows[jnp.arange(ROWS) % 7])(rows)
    last = rows[np.arange(ROWS - 7, ROWS) % 7].astype(np.float64)
    for op, reference in [(jprim.gelu, gelu), (jprim.layer_norm, layer_norm)]:
        tail, kernels = harness.run(lambda x, op=op: op(x)[-7:], x)
        assert kernels == {op.name}
        np.testing.assert_allclose(np.asarray(tail, np.float64), reference(last), 2**-8, 1e-6)
        print(f"{op.name} is right at the end of {x.size} elements", flush=True)


if __name__ == "__main__":
    main()
