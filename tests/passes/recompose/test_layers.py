"""Each layer of jax.nn, Flax and Equinox is raised, and computes what it did."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests.harness import ops_in
from tests.passes.recompose.layers import LAYERS
from tests.passes.recompose.programs import (
    check,
    evaluated,
    filled,
    types_in,
    with_gradient,
    with_gradient_ops,
)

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


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_raised(name):
    fn, shapes = LAYERS[name].build(jnp.float32)
    assert ops_in(jprim.recompose(fn), *shapes) == LAYERS[name].ops


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.thorough) for x in LAYERS]
)
def test_a_layer_is_raised_with_its_backward_pass(name):
    fn, shapes = LAYERS[name].build(jnp.float32)
    assert sorted(check(with_gradient(fn), *filled(shapes))) == with_gradient_ops(LAYERS[name].ops)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in LAYERS if name not in FLOAT32_ONLY])
def test_a_layer_is_raised_in_bfloat16(name):
    (fn, shapes), (wide, wide_shapes) = map(LAYERS[name].build, (jnp.bfloat16, jnp.float32))
    args, recomposed = filled(shapes), jprim.recompose(with_gradient(fn))
    assert sorted(ops_in(recomposed, *args)) == with_gradient_ops(LAYERS[name].ops)

    # Plain JAX rounds at every step, which buries a small gradient. So float32 gives the values.
    pairs = zip(*map(jax.tree.leaves, (args, wide_shapes)), strict=True)
    widened = jax.tree.structure(wide_shapes).unflatten(x.astype(like.dtype) for x, like in pairs)
    ours, wanted = evaluated(lambda a, b: (recomposed(*a), with_gradient(wide)(*b)), args, widened)
    assert types_in(ours) == types_in(jax.eval_shape(with_gradient(fn), *args))
    largest = max(np.abs(x).max() for x in jax.tree.leaves(wanted))
    for actual, desired in zip(*map(jax.tree.leaves, (ours, wanted)), strict=True):
        # Each array is held to its own size, unless it is 0 but for rounding, as a key's bias is.
        size = np.abs(desired).max()
        tolerance = 2**-4 * (size if size > 1e-5 * largest else largest)
        np.testing.assert_allclose(np.float64(actual), desired, 0, tolerance)


@pytest.mark.parametrize("name", ["linen LayerNorm", "linen BatchNorm", "linen RMSNorm"])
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
