"""Each adapter of `models` computes the same network."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from models import flax_models, op_layers, plain_ops
from tests import harness
from tests.optional import nnx

SMALL = {
    "mlp": functools.partial(flax_models.mlp, 4, 6, (8,)),
    "mobilenet": functools.partial(flax_models.mobilenet_v2, 4, 12, ((2, 8, 1, 2),)),
    "resnet": functools.partial(flax_models.resnet18, 4, 16, (4, 8)),
    "transformer": functools.partial(
        flax_models.transformer, 2, layers=1, width=16, heads=2, vocabulary=11, length=6
    ),
    "unet": functools.partial(flax_models.unet, 2, 8, (4, 8), up_size=4),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", SMALL)
def test_ops_give_the_loss_and_the_statistics_of_linen(name):
    workload = SMALL[name]()
    loss, *variables = flax_models.linen_loss(workload.linen, workload.inputs)

    def evaluate(loss):
        value, (statistics, _) = jax.jit(loss)(*variables, workload.inputs, workload.labels)
        return value, statistics

    wanted = evaluate(loss)
    for ops in (plain_ops, jprim):
        harness.assert_close(evaluate(flax_models.loss_of(workload.apply_with(ops))), wanted)


@pytest.mark.parametrize("name", SMALL)
def test_every_adapter_makes_the_same_weights(name):
    model, inputs, _ = workload = SMALL[name]()
    shapes = lambda tree: jax.tree.map(np.shape, tree)
    wanted = shapes(flax_models.linen_loss(model, inputs)[1])
    assert shapes(op_layers.initial_variables(model.network, inputs)["params"]) == wanted
    assert shapes(nnx.to_pure_dict(nnx.state(workload.build_nnx(), nnx.Param))["layers"]) == wanted


@pytest.mark.parametrize("name", SMALL)
def test_a_half_type_reaches_the_logits(name):
    model, inputs, _ = workload = SMALL[name](dtype=jnp.bfloat16)
    variables = jax.eval_shape(model.init, jax.random.key(0), inputs)
    assert {x.dtype.name for x in jax.tree.leaves(variables)} == {"float32"}
    options = {"rngs": {"dropout": jax.random.key(0)}, "mutable": ["batch_stats"]}
    for apply in (model.apply, workload.apply_with(jprim)):
        logits, _ = jax.eval_shape(functools.partial(apply, **options), variables, inputs)
        assert logits.dtype == jnp.bfloat16
