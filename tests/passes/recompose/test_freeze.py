"""`freeze`: its results, what it holds, and its errors."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from models import flax_models, op_layers, plain_ops
from models.networks import llama
from models.variables import initialized
from tests import harness
from tests.optional import nnx
from tests.passes.recompose import programs

SIZE = llama.Size(2, 96, 192, 4, 2, vocab_size=960, tie_word_embeddings=True)
IDS = np.random.default_rng(0).integers(0, SIZE.vocab_size, (2, 7), np.int32)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def kernels_of(frozen, *args):
    return harness.run(frozen, *args)[1]


def logits(variables, ids):
    return llama.llama(op_layers.OpLayers(plain_ops, variables), ids, SIZE)


def decoder():
    return op_layers.initial_variables(lambda net, ids: llama.llama(net, ids, SIZE), IDS)


def held_bytes():
    """Arrays that share their memory count once."""
    gc.collect()
    arrays = [x for x in jax.live_arrays() if harness.is_float(x) or x.dtype == np.int8]
    shards = [shard.data for x in arrays for shard in x.addressable_shards]
    return sum({x.unsafe_buffer_pointer(): x.nbytes for x in shards}.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "weights, width, tolerance", [(None, 4, 2e-5), ("bfloat16", 2, 0.03), ("int8", 1, 0.06)]
)
def test_a_decoder_holds_its_weights_once_for_every_shape(weights, width, tolerance):
    inputs = IDS, IDS[:1, :1]
    wanted = [np.array(programs.evaluated(logits, decoder(), ids)) for ids in inputs]
    before, variables = held_bytes(), decoder()
    count = sum(x.size for x in jax.tree.leaves(variables))
    table = weakref.ref(variables["params"]["embed_tokens"]["embedding"])
    predict = jprim.freeze(logits, variables, weights=weights)
    del variables
    for ids, expected in zip(inputs, wanted, strict=True):
        programs.assert_same(predict(ids), expected, tolerance)
        assert count * width <= held_bytes() - before <= 1.2 * count * width
    assert table() is None
    assert "linear_rows" in kernels_of(predict, IDS)


def test_a_new_shape_may_use_weights_that_were_let_go_in_another_way():
    def fn(kernel, x):
        return x @ kernel if len(x) == 1 else x * kernel.sum(1)

    kernel = normal(20, 30)
    predict = jprim.freeze(fn, kernel)
    for x in (normal(1, 20), normal(2, 20)):
        programs.assert_same(predict(x), jnp.asarray(fn(kernel, x)))


@pytest.mark.parametrize("weights", [None, "int8"])
@pytest.mark.slow
def test_a_whole_generate_loop(weights):
    def generate(variables, prompt, steps):
        net = op_layers.OpLayers(plain_ops, variables)

        def step(position, state):
            ids, cache, total = state
            hidden, cache = llama.decode(net, ids, SIZE, cache, position)
            scores = llama.logits(net, hidden, SIZE)
            return (ids * 7 + 3) % SIZE.vocab_size, cache, total + scores

        state = prompt, llama.empty_cache(SIZE, 2, 8), jnp.zeros((2, 1, SIZE.vocab_size))
        return lax.fori_loop(0, steps, step, state)[2]

    wanted = np.array(programs.evaluated(generate, decoder(), IDS[:, :1], 5))
    predict = jprim.freeze(generate, decoder(), weights=weights)
    programs.assert_same(predict(IDS[:, :1], 5), wanted, 0.06 if weights else 2e-5)
    # Nothing is packed inside the call.
    jitted, constants = predict._dispatcher.jitted, predict._weights.constants[-1]
    compiled = jitted.lower(constants, IDS[:, :1], 5).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < SIZE.vocab_size * SIZE.hidden_size


@pytest.mark.slow
def test_layers_stacked_by_scan_and_chosen_by_cond():
    def fn(stack, last, x):
        layer = jax.checkpoint(lambda x, kernel: (jnp.tanh(x @ kernel), x.sum()))
        x, sums = lax.scan(layer, x, stack, reverse=True)
        return lax.cond(x[0, 0] > 0, lambda: x @ last, lambda: x @ last.T), sums

    stack, last, x = jnp.array(normal(3, 144, 144) / 12), normal(144, 144), normal(2, 144)
    wanted = [programs.evaluated(fn, stack, last, sign * x) for sign in (1, -1)]
    predict, stack = jprim.freeze(fn, stack, last), weakref.ref(stack)
    programs.assert_same([predict(x), predict(-x)], wanted)
    gc.collect()
    assert stack() is None


def test_a_linen_cnn_runs_on_fused_kernels():
    work = flax_models.mobilenet_v2(2, 16, stages=((2, 32, 2, 1),))
    model = work.linen.clone(training=False)
    variables = programs.filled(jax.eval_shape(model.init, jax.random.key(0), work.inputs))
    predict = jprim.freeze(model.apply, variables)
    programs.assert_same(
        predict(work.inputs), programs.evaluated(model.apply, variables, work.inputs), 1e-4
    )
    assert kernels_of(predict, work.inputs) == {"conv_fused", "conv_bottleneck", "linear_fused"}


def test_nnx_models_are_frozen_as_they_were():
    build = lambda: nnx.Sequential(
        nnx.Linear(8, 16, rngs=nnx.Rngs(0)), nnx.BatchNorm(16, rngs=nnx.Rngs(0))
    )
    model, x = initialized(nnx.eval_shape(build)), normal(4, 8)
    for fn, *fixed in [(model,), (lambda x: model(x),), (lambda model, x: model(x), model)]:
        with pytest.raises(ValueError, match=r"freeze: fn changes its state.*evaluation mode"):
            jprim.freeze(fn, *fixed)(x)
    model.eval()
    frozen, wanted = [jprim.freeze(model), jprim.freeze(model.__call__)], model(x)
    model.layers[0].kernel[...] = jnp.zeros((8, 16))
    programs.assert_same([predict(x) for predict in frozen], [wanted] * 2)


def test_an_equinox_model():
    model, x = eqx.nn.MLP(8, 16, 16, 1, key=jax.random.key(0)), normal(4, 8)
    programs.assert_same(jprim.freeze(model)(x[0]), model(x[0]))
    programs.assert_same(jprim.freeze(lambda m, x: jax.vmap(m)(x), model)(x), jax.vmap(model)(x))


@pytest.mark.parametrize("weights", [None, "int8"])
def test_ids_out_of_range_and_padding_in_a_packed_table(weights):
    def fn(table, ids):
        rows = jprim.embedding(ids, table, padding_idx=1)
        return rows, rows @ table.T

    table, ids = normal(40, 16), np.array([0, 1, 39, 40, -1], np.int32)
    programs.assert_same(
        jprim.freeze(fn, table, weights=weights)(ids),
        jax.jit(fn)(table, ids),
        0.02 if weights else 2e-5,
    )


def test_narrow_weights_without_kernels():
    with jprim.implementation("decomposition"):
        predict = jprim.freeze(logits, decoder(), weights="int8")
        programs.assert_same(predict(IDS), programs.evaluated(logits, decoder(), IDS), 0.06)
        assert not kernels_of(predict, IDS)


def test_arguments_keywords_and_donation():
    def fn(params, times, state, x, *, negate=False):
        y = x @ params["kernel"] * times
        return {"state": state + 1, "y": -y if negate else y, "name": params["name"]}

    kernel, x = normal(8, 8), normal(2, 8)
    predict = jprim.freeze(fn, {"kernel": kernel, "name": "dense"}, 3, donate_argnums=0)
    wanted = -3 * x @ kernel
    kernel[...] = 0
    result = predict(state := jnp.zeros(4), x, negate=True)
    assert state.is_deleted() and result["name"] == "dense"
    programs.assert_close([result["state"], result["y"]], [np.ones(4), wanted], 2e-5)


def test_many_threads_with_new_shapes_at_once():
    kernel, start, traces = normal(300, 400), threading.Barrier(8), []
    predict = jprim.freeze(lambda w, x: traces.append(x.shape) or jax.nn.relu(x @ w), kernel)

    def serve(number):
        x = normal(1 + 9 * (number % 3), 300) + number
        start.wait()
        for _ in range(20):
            programs.assert_close(predict(x), np.maximum(np.float64(x) @ kernel, 0), 2e-5)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(serve, range(8)))
    assert len(traces) == 3


def test_a_batch_split_across_devices():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    kernel, x = normal(32, 32), normal(8, 32)
    predict = jprim.freeze(lambda kernel, x: jnp.tanh(x @ kernel), kernel)
    for given in (x, jax.device_put(x, jax.NamedSharding(mesh, jax.P("data")))):
        programs.assert_close(predict(given), np.tanh(x @ kernel), 2e-5)


def test_misuse_names_the_fix():
    with pytest.raises(TypeError, match=r"freeze: a fixed argument is traced.*outside jit"):
        jax.jit(lambda kernel: jprim.freeze(jnp.dot, kernel))(1.0)
    with pytest.raises(TypeError, match="freeze: fn closes over a traced value"):
        jax.jit(lambda y: jprim.freeze(lambda x: x + y)(np.ones(2)))(np.ones(2))
    with pytest.raises(ValueError, match=r"freeze: weights is 'int3'.*'int8'"):
        jprim.freeze(jnp.dot, weights="int3")
    with pytest.raises(TypeError, match="freeze: fn is 3"):
        jprim.freeze(3)
    with pytest.raises(ValueError, match=r"freeze: donate_argnums holds 1.*after the fixed"):
        jprim.freeze(jnp.dot, np.ones(2), donate_argnums=1)(np.ones(2))
    with pytest.raises(ValueError, match="freeze: fn changes its state"):
        jprim.freeze(lambda state, x: state.update(n=x), {"n": np.ones(2)})(np.ones(2))
    with pytest.raises(TypeError, match=r"freeze: .* no derivative: use jprim.recompose"):
        jax.grad(jprim.freeze(jnp.dot, np.ones(2)))(np.ones(2))


def test_a_half_precision_call_does_not_round_the_weights_for_later_ones():
    kernel, x = normal(32, 32), normal(2, 32)
    predict = jprim.freeze(lambda kernel, x: x @ kernel.astype(x.dtype), kernel)
    predict(x.astype(jnp.bfloat16))
    programs.assert_close(predict(x), x @ kernel, 2e-5)


def test_a_long_computation_on_fixed_values_is_done_once():
    def merged(kernel, down, up, x):
        kernel += down @ up
        for _ in range(400):
            kernel = jnp.sin(kernel)
        return x @ kernel

    fixed, x = (normal(32, 32), normal(32, 16), normal(16, 32)), normal(2, 32)
    predict = jprim.freeze(merged, *fixed)
    programs.assert_same(predict(x), merged(*fixed, x), 1e-4)
    names = harness.primitives_in(jax.make_jaxpr(predict)(x))
    assert "sin" not in names and names.count("jprim.fused_linear") == 1
