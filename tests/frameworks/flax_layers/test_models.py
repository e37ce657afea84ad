"""Whole models, and what `convert` and the interceptor promise beyond single layers."""

import pickle

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import jprim
from models import flax_models
from tests import harness
from tests.frameworks.flax_layers import records
from tests.frameworks.flax_layers.test_layers import APIS, assert_same, with_gradients, without_keys
from tests.optional import nnx

X = np.random.default_rng(0).standard_normal((4, 3), np.float32)
MODELS = {
    "mobilenet": (
        flax_models.mobilenet_v2(4, 12, stages=((1, 8, 1, 1), (2, 8, 1, 1))),
        {"conv2d": 7, "batch_norm": 7, "dropout": 1, "linear": 1},
    ),
    "transformer": (
        flax_models.transformer(2, layers=1, width=16, heads=2, vocabulary=11, length=6),
        {"embedding": 2, "dropout": 4, "layer_norm": 3, "linear": 7, "dot_product_attention": 1},
    ),
}


def model_functions(api, workload):
    if api == "linen":
        return records.linen_functions(workload.linen, workload.inputs)
    return records.nnx_functions(workload.build_nnx)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("api", APIS)
def test_every_layer_of_a_model_becomes_an_op(api, name):
    workload, counts = MODELS[name]
    _, ours, *variables = model_functions(api, workload)
    ops = harness.ops_in(ours, *variables, workload.inputs)
    assert {op: ops.count(op) for op in ops} == counts


@pytest.mark.thorough
@pytest.mark.parametrize("api", APIS)
def test_a_transformer_has_flaxs_gradients(api):
    workload, _ = MODELS["transformer"]
    flax, ours, *variables = model_functions(api, workload)
    assert_same(with_gradients(flax), with_gradients(ours), *variables, workload.inputs)


def small_model(seed=0):
    rngs = nnx.Rngs(seed)
    return nnx.Sequential(
        nnx.Linear(3, 4, use_bias=False, rngs=rngs),
        nnx.BatchNorm(4, momentum=0.5, rngs=rngs),
        nnx.Dropout(0.4, rngs=rngs),
    )


def state_of(model):
    return without_keys(nnx.to_pure_dict(nnx.state(model)))


def test_a_converted_model_trains_like_the_original_and_apart_from_it():
    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: jnp.sin(m(X)).sum())(model))

    original = small_model()
    before = state_of(original)
    converted = jprim.nnx.convert(original)
    for model in (converted, original):
        chex.assert_trees_all_equal(state_of(original), before)
        optimizer = nnx.Optimizer(original, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        for _ in range(3):
            step(model, optimizer)
        model.eval()
    harness.assert_close(state_of(converted), state_of(original))
    harness.assert_close(converted(X), original(X))
    assert harness.ops_in(converted, X) == ["linear", "batch_norm"]
    assert harness.ops_in(original, X) == []


def test_checkpoints_load_in_both_directions():
    plain, converted = small_model, lambda seed: jprim.nnx.convert(small_model(seed))
    for source, target in ((plain(1), converted(2)), (converted(1), plain(2))):
        source(X)
        saved = nnx.to_pure_dict(nnx.state(source, nnx.Not(nnx.RngState)))
        state = nnx.state(target, nnx.Not(nnx.RngState))
        loaded = serialization.from_bytes(nnx.to_pure_dict(state), serialization.to_bytes(saved))
        nnx.replace_by_pure_dict(state, jax.device_put(loaded))
        nnx.update(target, state, nnx.state(source, nnx.RngState))
        harness.assert_close(target(X), source(X))


def test_a_converted_model_pickles_and_converts_again():
    model = nnx.MultiHeadAttention(1, 3, decode=False, rngs=nnx.Rngs(0))
    model = jprim.nnx.convert(model)
    for copy in (pickle.loads(pickle.dumps(model)), jprim.nnx.convert(model)):
        assert harness.ops_in(copy, X) == harness.ops_in(model, X) != []
        assert isinstance(copy.out, nnx.LinearGeneral)


def test_convert_keeps_shared_layers_shared():
    layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    first, second = jprim.nnx.convert(nnx.Sequential(layer, layer)).layers
    assert first is second is not layer


@pytest.mark.parametrize("pytree", [True, False])
def test_an_nnx_subclass_keeps_its_own_call(pytree):
    class Doubled(nnx.Linear, pytree=pytree):
        def __call__(self, x):
            return 2 * super().__call__(x)

    model = Doubled(3, 2, rngs=nnx.Rngs(0))
    converted = jprim.nnx.convert(model)
    assert isinstance(converted, Doubled)
    assert len(jax.tree.leaves(converted)) == len(jax.tree.leaves(model))
    assert harness.ops_in(converted, X) == ["linear"]
    harness.assert_close(converted(X), model(X))


def test_convert_names_the_right_door():
    for model in (nn.Dense(2), nnx.Linear, jnp.tanh):
        with pytest.raises(TypeError, match=r"an instance of nnx\.Module\. Use jprim\.linen"):
            jprim.nnx.convert(model)


class DoubledDense(nn.Dense):
    @nn.compact
    def __call__(self, x):
        return 2 * super().__call__(x)


class OwnCall(nn.Dense):
    def __call__(self, x):
        return -x


class OwnParameters(nn.Dense):
    def param(self, *args, **kwargs):
        return 2 * super().param(*args, **kwargs)


class CalledTwice(nn.Module):
    def setup(self):
        self.dense = nn.Dense(3)
        self.norm = nn.BatchNorm(False, momentum=0.5, use_fast_variance=False)
        self.dropout = nn.Dropout(0.5, deterministic=False)

    def __call__(self, x):
        for _ in range(2):
            x = self.dropout(self.norm(self.dense(x)))
        return x


class WeightNormed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.WeightNorm(nn.Dense(2))(x)


BOXED = nn.with_partitioning(nn.initializers.normal(), (None, "model"))
LINEN_MODELS = {
    "subclass": (DoubledDense(2), ["linear"]),
    "own call": (OwnCall(2), []),
    "own parameters": (OwnParameters(2), []),
    "called twice": (CalledTwice(), ["linear", "batch_norm", "dropout"] * 2),
    "weight norm": (WeightNormed(), ["linear"]),
    "boxed": (nn.Dense(2, kernel_init=BOXED), ["linear"]),
    "remat": (nn.remat(nn.Dense)(2), ["linear"]),
    "vmap": (
        nn.vmap(nn.Dense, variable_axes={"params": 0}, split_rngs={"params": True})(2),
        ["linear"],
    ),
}


@pytest.mark.parametrize("name", LINEN_MODELS)
def test_linen_subclasses_and_transformations(name):
    model, ops = LINEN_MODELS[name]
    flax, ours, *variables = records.linen_functions(model, X)
    assert harness.ops_in(ours, *variables, X) == ops
    assert_same(flax, ours, *variables, X)


def test_linen_initializes_with_flaxs_own_code():
    init = lambda: CalledTwice().init(records.RNGS, X)
    intercepted = nn.intercept_methods(jprim.linen.interceptor)(init)
    assert str(jax.make_jaxpr(intercepted)()) == str(jax.make_jaxpr(init)())


@pytest.mark.thorough
@pytest.mark.parametrize("api", APIS)
def test_decoding_fills_flaxs_cache(api):
    use = records.attention(decode=True)
    x = use.input()

    def with_cache():
        layer = records.nnx_layer(use)
        layer.init_cache(x.shape)
        return layer

    flax, ours, params, state = (
        records.functions(api, use, x) if api == "linen" else records.nnx_functions(with_cache)
    )

    def decode(step):
        tokens = np.moveaxis(x, 1, 0)[:, :, None]
        return lambda: jax.lax.scan(lambda s, t: step(params, s, t)[::-1], state, tokens)

    assert "dot_product_attention" in harness.ops_in(decode(ours))
    harness.assert_close_to_scale(jax.jit(decode(ours))(), jax.jit(decode(flax))())


@pytest.mark.thorough
def test_flax_is_loaded_on_first_use():
    harness.python(
        "import sys, jprim; assert 'flax' not in sys.modules; "
        "jprim.linen.interceptor; assert not hasattr(jprim, 'flax')"
    )
