"""Each layer of jax.nn, Flax and Equinox is raised, and computes what it did."""

import jax
import jax.numpy as jnp
import pytest

import jprim
from tests.harness import ops_in
from tests.recompose.layers import LAYERS
from tests.recompose.programs import check, filled, with_gradient, with_gradient_ops

QUICK = {
    "jax grouped, masked attention",
    "linen BatchNorm",
    "linen Embed",
    "linen depthwise Conv",
    "linen training MultiHeadAttention",
    "nnx GroupNorm",
    "equinox Dropout",
    "equinox MLP",
}
# Flax divides the rounded sums by float32 counts, and an op would skip that rounding.
FLOAT32_ONLY = {"linen avg_pool without padding"}
CASES = [
    pytest.param(
        name, dtype, marks=() if name in QUICK and dtype == "float32" else pytest.mark.thorough
    )
    for name in LAYERS
    for dtype in ("float32", "bfloat16")
    if dtype == "float32" or name not in FLOAT32_ONLY
]


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_raised(name):
    fn, shapes = LAYERS[name].build(jnp.float32)
    assert ops_in(jprim.recompose(fn), *shapes) == LAYERS[name].ops


@pytest.mark.parametrize("name, dtype", CASES)
def test_a_layer_is_raised_with_its_backward_pass(name, dtype):
    fn, shapes = LAYERS[name].build(jnp.dtype(dtype))
    # Plain JAX rounds to bfloat16's 8 bits at every step, and an op only once.
    tolerance = 2e-5 if dtype == "float32" else 2**-4
    ops = check(with_gradient(fn), *filled(shapes), tolerance=tolerance)
    wanted = with_gradient_ops(LAYERS[name].ops)
    # This backward pass reads nothing from the forward one, so there is nothing to find it by.
    assert sorted(ops) == [op for op in wanted if not (op.startswith("avg") and "grad" in op)]


@pytest.mark.parametrize("name", ["linen LayerNorm", "linen BatchNorm", "equinox RMSNorm"])
def test_a_half_precision_layer_stays_in_half_precision(name):
    fn, shapes = LAYERS[name].build(jnp.bfloat16)
    (equation,) = (
        equation
        for equation in jax.make_jaxpr(jprim.recompose(fn))(*shapes).eqns
        if equation.primitive.name.startswith("jprim.")
    )
    assert equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype == jnp.bfloat16


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["jax gelu", "linen Dropout", "linen training MultiHeadAttention"])
def test_a_layer_is_raised_in_float64(name):
    with jax.enable_x64(True):
        fn, shapes = LAYERS[name].build(jnp.float64)
        ops = check(fn, *filled(shapes), tolerance=1e-12)
    assert ops == LAYERS[name].ops
