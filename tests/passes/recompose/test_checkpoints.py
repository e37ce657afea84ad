"""A `checkpoint` that was differentiated before `recompose` saw it."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests.passes.recompose.programs import check, filled, with_gradient

POLICIES = {
    "nothing": None,
    "products": jax.checkpoint_policies.dots_saveable,
    "unbatched products": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
}
X, W = (filled(jax.ShapeDtypeStruct(shape, np.float32)) for shape in [(2, 5, 8), (4, 8, 8)])


def block(x, w, weigh=jax.nn.softmax):
    query, key, value = (x @ w[i] / 3 for i in range(3))
    weights = weigh(jnp.einsum("bqd,bkd->bqk", query, key))
    return jnp.sin(jnp.einsum("bqk,bkd->bqd", weights, value)) @ w[3]


def runs(fn, *args):
    counts = collections.Counter()
    for row in jprim.explain(jprim.recompose(fn), *args).rows:
        counts[row.op] += row.count * (row.within is None)
    return +counts


def in_a_scan(fn):
    return lambda x, w: jax.lax.scan(lambda x, w: (fn(x, w), None), x, jnp.stack([w, -w]))[0]


@pytest.mark.slow
@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("layers", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_every_backward_pass_is_raised_and_no_saved_layer_runs_again(policy, layers):
    saving = jax.checkpoint(block, policy=POLICIES[policy])
    step = with_gradient(saving if layers == 1 else in_a_scan(saving))
    check(step, X, W)
    each = {"linear": 7 if policy == "nothing" else 4, "linear_grad": 4}
    each |= {"dot_product_attention": 2, "dot_product_attention_grad": 1}
    assert runs(step, X, W) == {op: layers * count for op, count in each.items()}


def test_products_that_are_not_attention_stay_saved():
    fn = jax.checkpoint(lambda x, w: block(x, w, jnp.tanh), policy=POLICIES["products"])
    check(with_gradient(fn), X, W)
    assert runs(with_gradient(fn), X, W) == {"linear": 4, "linear_grad": 4, "dot_general": 6}


def test_the_logits_are_no_longer_stored():
    step = with_gradient(jax.checkpoint(block, policy=POLICIES["products"]))
    long = jax.ShapeDtypeStruct((2, 1024, 8), np.float32)
    compiled = jax.jit(jprim.recompose(step)).lower(long, W).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * 1024 * 1024 * 4 / 2


@pytest.mark.thorough
@pytest.mark.parametrize("axis_type", ["Explicit", "Manual"])
def test_on_a_mesh(axis_type):
    step = with_gradient(jax.checkpoint(block, policy=POLICIES["products"]))
    with jax.set_mesh(jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Explicit,))):
        if axis_type == "Manual":
            split, whole = jax.P("data"), jax.P()
            step = jax.shard_map(step, in_specs=(split, whole), out_specs=(split, (split, whole)))
        assert "dot_product_attention_grad" in check(step, jax.device_put(X, jax.P("data")), W)
