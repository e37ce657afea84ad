"""What a norm saves for its GPU form costs nothing on the CPU."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jprim


@pytest.mark.parametrize(
    "norm, statistics",
    [(jprim.layer_norm, "f32[7,3,5]"), (lambda x: jprim.group_norm(x, 2), "f32[7,3,8]")],
    ids=["layer_norm", "group_norm"],
)
def test_a_scan_does_not_store_the_statistics(norm, statistics):
    loss = lambda x: jnp.sin(lax.scan(lambda x, _: (norm(x), None), x, length=7)[0]).sum()
    traced = jax.jit(jax.grad(loss)).trace(jnp.ones((3, 5, 8)))
    assert statistics in str(traced.jaxpr)
    assert statistics not in traced.lower().compile().as_text()
