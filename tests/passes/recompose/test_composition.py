"""`recompose` with JAX's transformations, Flax NNX's state, and its own arguments."""

import collections
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import jprim
from models import flax_models
from tests import harness
from tests.harness import ops_in, primitives_in
from tests.optional import HAS_NNX, nnx
from tests.passes.recompose.programs import (
    assert_same,
    check,
    evaluated,
    with_gradient,
    with_gradient_ops,
)
from tests.passes.test_passes import CONTAINERS

X = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)
KEY = jax.random.key(0)
OPS = ["layer_norm", "gelu", "softmax"]


def model(x):
    return jax.nn.softmax(jax.nn.gelu(jax.nn.standardize(x)))


@pytest.mark.slow
@pytest.mark.parametrize("container", sorted(set(CONTAINERS) - {"op", "cond"}))
def test_it_reaches_inside(container):
    fn = CONTAINERS[container](model)
    assert check(fn, X) == OPS
    if container in ("scan", "remat", "custom_vjp"):
        gradients = [evaluated(with_gradient(f), X) for f in (jprim.recompose(fn), fn)]
        assert_same(*gradients)


def test_it_reaches_both_branches_of_a_cond():
    assert check(lambda x: lax.cond(x[0, 0] < 0, model, jax.nn.silu, x), X) == ["silu", *OPS]


def test_a_pattern_may_span_jit_calls():
    assert check(lambda x: jax.jit(jnp.multiply)(x, jax.jit(jax.nn.sigmoid)(x)), X) == ["silu"]


@pytest.mark.parametrize("container", ["jit", "vmap", "shard_map"])
def test_a_gradient_inside_is_raised(container):
    gradient = with_gradient(model)
    if container == "shard_map":
        fn = CONTAINERS[container](lambda x: gradient(x)[1][0])
    else:
        fn = with_gradient(CONTAINERS[container](model))
    assert set(check(fn, X)) == set(with_gradient_ops(OPS))


@pytest.mark.parametrize("is_scanned", [False, True])
def test_a_gradient_of_remat_inside_is_raised(is_scanned):
    # Scan takes the constants of RMSNorm and dropout out of its body. The backward pass of remat
    # computes only what it reads, which thanks to the sine is every layer.
    @jax.checkpoint
    def block(x, key):
        x = nn.RMSNorm(use_scale=False).apply({}, x)
        return jnp.sin(nn.Dropout(0.25, deterministic=False).apply({}, x, rng=key)), None

    def fn(x):
        return lax.scan(block, x, jax.random.split(KEY, 3)) if is_scanned else block(x, KEY)

    layers = ["rms_norm", "dropout"]
    assert sorted(check(with_gradient(fn), X)) == sorted(layers + with_gradient_ops(layers))


def test_a_carry_is_not_taken_for_the_constant_that_it_starts_as():
    def fn(x):
        def step(epsilon, _):
            return epsilon + 1, x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + epsilon)

        return lax.scan(step, 1e-3, length=2)

    assert check(fn, X) == []


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: with_gradient(CONTAINERS["scan"](fn)),
        lambda fn: lambda x: jax.jvp(fn, [x], [x]),
        lambda fn: jax.vmap(with_gradient(fn)),
        lambda fn: lambda x: jax.jacrev(fn)(x[0]),
        lambda fn: with_gradient(lambda x: with_gradient(fn)(x)[1]),
    ],
    ids=["grad of scan", "jvp", "vmap of grad", "jacrev", "grad of grad"],
)
@pytest.mark.thorough
def test_other_derivatives_keep_their_meaning_inside_and_outside(transform):
    wanted = evaluated(transform(model), X)
    assert_same(evaluated(jprim.recompose(transform(model)), X), wanted)
    assert_same(evaluated(transform(jprim.recompose(model)), X), wanted)


@pytest.mark.thorough
def test_a_raised_gradient_can_be_differentiated():
    def penalty(x):
        return with_gradient(model)(x)[1]

    assert_same(*(evaluated(with_gradient(fn), X) for fn in (jprim.recompose(penalty), penalty)))


@pytest.mark.thorough
def test_a_shared_layer_gets_each_of_its_gradients():
    def unrolled(kernel, x):
        for _ in range(3):
            x = x + jax.nn.standardize(x) @ kernel + jax.nn.silu(x)
        return x

    ops = check(with_gradient(unrolled), X.T @ X / 8, X)
    assert sorted(ops) == with_gradient_ops(["layer_norm", "linear", "silu"] * 3)


def test_it_works_under_vmap_and_without_jit():
    assert_same(jax.vmap(jprim.recompose(model))(X), model(X))
    assert ops_in(jax.vmap(jprim.recompose(model)), X) == OPS


def test_a_jitted_function_is_compiled_once():
    jitted = jax.jit(lambda x, rate: model(x) * rate)
    alone, among_others = map(jprim.recompose, (jitted, lambda x, rate: -jitted(x, rate)))
    for trace in (
        lambda rate: jax.make_jaxpr(lambda x: alone(x, rate))(X),
        lambda rate: jax.make_jaxpr(lambda: among_others(X, rate))(),
    ):
        first, second = (trace(rate).eqns[0].params["jaxpr"] for rate in (0.1, 0.2))
        assert first is second
        assert primitives_in(first)[:3] == [f"jprim.{op}" for op in OPS]


def test_equal_averages_each_get_a_backward_pass():
    def fn(x):
        return sum(jnp.sin(nn.avg_pool(x[..., None] * k, (2,), (2,))) for k in (1, 2))

    assert sorted(check(with_gradient(fn), X)) == with_gradient_ops(["avg_pool1d"] * 2)


def test_shardings_are_kept():
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (jax.sharding.AxisType.Explicit,) * 2)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, jax.P("rows"))
        kernel = jax.device_put(X.T @ X, jax.P(None, "columns"))
        ops = check(with_gradient(lambda x, kernel: model(x) @ kernel), x, kernel)
    assert sorted(ops) == with_gradient_ops([*OPS, "linear"])


def test_shards_may_share_a_dropout_key():
    dropout = lambda x: nn.Dropout(0.25, deterministic=False).apply({}, x, rng=KEY)
    assert check(CONTAINERS["shard_map"](dropout), X) == ["dropout"]


def test_a_symbolic_batch_is_raised():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 8"), np.float32)
    fn = jprim.recompose(lambda x: model(x) @ X.T)
    assert ops_in(fn, x) == [*OPS, "linear"]
    assert_same(jax.export.export(jax.jit(fn))(x).call(X), model(X) @ X.T)


def test_it_works_under_strict_promotion():
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        assert check(model, X) == OPS


def test_named_scopes_are_kept():
    scoped = jax.named_scope("block")(lambda x: jnp.sin(jax.nn.silu(x)))
    jaxpr = jax.make_jaxpr(jprim.recompose(scoped))(X)
    assert [str(eqn.source_info.name_stack) for eqn in jaxpr.eqns] == ["block"] * 2


@pytest.mark.parametrize(
    "choice, raised",
    [
        ({"only": ["gelu", jprim.softmax]}, ["gelu", "softmax"]),
        ({"keep": jprim.layer_norm}, ["gelu", "softmax"]),
        ({"only": ["gelu", "softmax"], "keep": "softmax"}, ["gelu"]),
        ({"only": []}, []),
    ],
)
def test_only_and_keep(choice, raised):
    recomposed = jprim.recompose(with_gradient(model), **choice)
    assert sorted(ops_in(recomposed, X)) == with_gradient_ops(raised)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"^recompose: only holds 'layernorm'.*'layer_norm'"):
        jprim.recompose(model, only=["layernorm"])
    with pytest.raises(TypeError, match=r"^recompose: fn is 3, but must be a function"):
        jprim.recompose(3)


def test_only_arrays_are_traced():
    def fn(inputs, axis, *, form):
        return {"y": jax.nn.softmax(inputs["x"], axis), "form": form.upper()}

    result = jprim.recompose(fn)({"x": X, "name": "text"}, 0, form="exact")
    assert result["form"] == "EXACT"
    assert_same(result["y"], jax.nn.softmax(X, 0))


def test_explain_shows_what_was_raised_and_its_kernels_run():
    x = np.resize(X, (512, 256))
    step = jprim.recompose(with_gradient(model))
    rows = jprim.explain(step, x).rows
    assert sorted(row.op for row in rows) == with_gradient_ops(OPS)
    assert {"layer_norm", "layer_norm_grad"} <= harness.run(step, x)[1]


def test_a_change_to_an_argument_reaches_the_caller():
    def fn(state):
        state["x"] = jax.nn.gelu(state.pop("y")[0])
        state["all"].append(state["x"] + 1)

    kept, state = [X], {"y": [X], "name": "text"}
    state["all"] = kept
    jprim.recompose(fn)(state)
    assert state.keys() == {"all", "name", "x"} and state["all"] is kept and kept[0] is X
    assert_same([state["x"], kept[1]], [jax.nn.gelu(X), jax.nn.gelu(X) + 1])


def stateful_model():
    """Both dropouts draw from one stream, and both dense layers have one kernel."""
    rngs = nnx.Rngs(0)
    dense = nnx.Linear(8, 8, kernel_init=lambda *_: jnp.asarray(X.T @ X / 8), rngs=rngs)
    dropout = nnx.Dropout(0.5, rngs=rngs)
    other = nnx.Dropout(0.5, rngs=rngs)
    other.rngs = dropout.rngs
    return nnx.Sequential(dense, nnx.BatchNorm(8, rngs=rngs), dropout, dense, other)


def arrays_of(*objects):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return [x for x in jax.tree.leaves(nnx.state(objects)) if not is_key(x)]


def train_step(model, optimizer, x):
    loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(x) - 1) ** 2))(model)
    optimizer.update(model, grads)
    return loss


@pytest.mark.parametrize(
    "order", ["jit outside", pytest.param("jit inside", marks=pytest.mark.thorough)]
)
def test_nnx_state_is_carried_through_training(order):
    def trained(step):
        model = stateful_model()
        optimizer = nnx.Optimizer(model, optax.sgd(0.1, momentum=0.9), wrt=nnx.Param)
        return [step(model, optimizer, X) for _ in range(3)], arrays_of(model, optimizer)

    if order == "jit outside":
        step = nnx.jit(jprim.recompose(train_step))
    else:
        step = jprim.recompose(nnx.jit(train_step))
    assert_same(trained(step), trained(nnx.jit(train_step)))


@pytest.mark.thorough
@pytest.mark.parametrize("wrapped", [lambda model: model, lambda model: model.__call__])
def test_an_nnx_model_may_be_the_function(wrapped):
    models = stateful_model(), stateful_model()
    recomposed = jprim.recompose(wrapped(models[0]))
    assert_same([recomposed(X), recomposed(X)], [models[1](X), models[1](X)])
    assert_same(*map(arrays_of, models))


def test_returned_nnx_objects_keep_their_identity_and_sharing():
    def fn(model):
        model(X)
        return model, {"norm": model.layers[1], "copy": nnx.clone(model)}

    model = stateful_model()
    same, others = nnx.jit(jprim.recompose(fn))(model)
    assert same is model and others["norm"] is model.layers[1]
    assert others["copy"].layers[0] is others["copy"].layers[3] is not model.layers[0]
    assert_same(arrays_of(others["copy"]), arrays_of(model))


def test_an_nnx_change_that_cannot_be_carried_names_the_fix():
    model = stateful_model()
    with pytest.raises(ValueError, match=r"closes over.*pass it as an argument"):
        jprim.recompose(lambda x: model(x))(X)
    with pytest.raises(ValueError, match=r"sets an attribute.*nnx\.split"):
        jprim.recompose(lambda model: model.eval())(model)


WORKLOADS = {
    "mobilenet": (
        functools.partial(flax_models.mobilenet_v2, 2, 16, ((1, 16, 1, 1), (2, 8, 2, 2))),
        {"conv2d": 10, "batch_norm": 10, "dropout": 1, "linear": 1},
    ),
    "transformer": (
        functools.partial(flax_models.transformer, 2, layers=1, width=16, heads=2, length=6),
        {"embedding": 2, "dropout": 4, "layer_norm": 3, "linear": 7, "gelu": 1}
        | {"dot_product_attention": 1},
    ),
}


@pytest.mark.thorough
@pytest.mark.parametrize("api", ["linen", "nnx"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_all_of_a_training_step_is_raised(name, api):
    if api == "nnx" and not HAS_NNX:
        pytest.skip(f"Flax's NNX cannot be imported on JAX {jax.__version__}")
    make, counts = WORKLOADS[name]
    workload = make()
    if api == "linen":
        loss, params, state = flax_models.linen_loss(workload.linen, workload.inputs)
    else:
        loss, params, state = flax_models.nnx_loss(workload.build_nnx())

    def step(params):
        gradient = jax.value_and_grad(loss, has_aux=True)
        (value, _), grads = gradient(params, state, workload.inputs, workload.labels)
        return value, grads

    ops = check(step, params, tolerance=2e-4)
    # On JAX 0.12, the gradient of the loss's logsumexp is itself a softmax.
    in_loss = ops_in(jprim.recompose(jax.grad(flax_models.cross_entropy)), X, np.arange(len(X)))
    layers = list(collections.Counter(counts).elements())
    assert sorted(ops) == sorted(with_gradient_ops(layers) + in_loss)


def test_scanned_and_rematerialized_flax_layers_are_raised():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return x + nn.Dense(8)(nn.LayerNorm()(x)), None

    stack = nn.scan(nn.remat(Block), {"params": 0}, split_rngs={"params": True}, length=3)()
    params = jax.eval_shape(stack.init, jax.random.key(0), X, None)
    gradient = with_gradient(jprim.recompose(lambda params, x: stack.apply(params, x, None)))
    assert set(ops_in(gradient, params, X)) == set(with_gradient_ops(["layer_norm", "linear"]))
