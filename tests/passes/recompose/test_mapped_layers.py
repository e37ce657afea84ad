"""Ensembles, per-example gradients, and attention with a dropout key for each head."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests import harness
from tests.passes.recompose.programs import (
    check,
    check_on_either_side,
    filled,
    with_gradient,
    with_gradient_ops,
)

KEY = jax.random.key(0)
NORMS = {
    "layer_norm": ("layer_norm", nn.LayerNorm(), (5, 8)),
    # The rows of all members are then the groups of one norm.
    "one row": ("group_norm", nn.LayerNorm(), (8,)),
    "rms_norm": ("rms_norm", nn.RMSNorm(), (2, 5, 8)),
    "group_norm": ("group_norm", nn.GroupNorm(2), (1, 4, 5, 8)),
    "batch_norm": ("batch_norm", nn.BatchNorm(False), (4, 5, 8)),
    "running statistics": ("batch_norm", nn.BatchNorm(True), (4, 5, 8)),
}
QUICK = ("layer_norm", "batch_norm")
each_norm = pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.thorough) for x in NORMS]
)


def norm(name, members=()):
    """The op, the layer as a function, its parameters and three inputs."""
    op, layer, shape = NORMS[name]
    x = filled(jax.ShapeDtypeStruct((3, *shape), np.float32))
    variables = jax.eval_shape(layer.init, KEY, x[0])
    rng = np.random.default_rng(1)
    variables = jax.tree.map(
        lambda v: rng.uniform(0.5, 1.5, (*members, *v.shape)).astype(v.dtype), variables
    )
    params = variables.pop("params")
    state = jax.tree.map(lambda v: v[0] if members else v, variables)
    return op, lambda p, x: layer.apply({"params": p, **state}, x, mutable="batch_stats"), params, x


@each_norm
def test_an_ensemble_is_raised_on_either_side_of_its_gradient(name):
    op, fn, params, x = norm(name, members=(3,))
    assert sorted(check_on_either_side(jax.vmap(fn), params, x)) == with_gradient_ops([op])


@each_norm
def test_per_example_gradients_are_raised(name):
    op, fn, params, x = norm(name)
    per_example = jax.vmap(with_gradient(lambda *args: jnp.sin(fn(*args)[0])), (None, 0))
    # Without statistics to take, a norm is one product and one sum, which XLA fuses.
    wanted = [] if name == "running statistics" else with_gradient_ops([op])
    assert sorted(check(per_example, params, x)) == wanted


def test_a_scale_for_each_example_is_raised_and_one_for_each_element_is_left_out():
    def modulated(x, scale):
        return x * (jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-3) * scale)

    x = filled(jax.ShapeDtypeStruct((3, 5, 8), np.float32))
    assert check_on_either_side(modulated, x, x[:, :1] + 2) == ["rms_norm", "rms_norm_grad"]
    assert check_on_either_side(modulated, x, x + 2) == []


@pytest.mark.slow
@pytest.mark.parametrize("has_mask", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_attention_drops_what_each_heads_key_dropped(has_mask):
    layer = eqx.nn.MultiheadAttention(2, 8, dropout_p=0.3, key=KEY)
    mask = np.tri(5, dtype=bool) if has_mask else None

    def attend(x):
        one = lambda x, key: layer(x, x, x, mask, key=key)
        return jax.vmap(one)(x, jax.random.split(KEY, len(x)))

    x = filled(jax.ShapeDtypeStruct((3, 5, 8), np.float32))
    ops = set(check_on_either_side(attend, x))
    assert ops == set(with_gradient_ops(["linear", "dot_product_attention"]))
    with jprim.implementation("native"):
        y, kernels = harness.run(jprim.recompose(attend), x)
    assert harness.has_kernel(kernels, "dot_product_attention")
    np.testing.assert_allclose(y, attend(x), atol=1e-5)
