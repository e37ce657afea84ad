"""Layers and whole scans that become one kernel, and their near misses, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from models import op_layers, plain_ops
from models.networks import llama
from models.recurrent import NETWORKS
from tests import harness
from tests.passes.judge.helpers import (
    assert_no_more_memory,
    assert_same,
    compiled,
    for_each,
    in_float64,
    normal,
    spec,
    with_gradients,
)

WIDTH = 128
slow = pytest.mark.slow


def programs_in(program):
    return program.as_text().count('custom_call_target="jprim_linear_rows"')


def lstm(w, state, x):
    h, c = state
    i, f, g, o = jnp.split(x @ w[0] + h @ w[1] + w[2], 4, -1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (h, c), h


def swapped(w, state, x):
    """Each new state is read from an old one, and one output is given twice."""
    h, c = state
    new = jnp.tanh(x + c @ w[1][:, :WIDTH])
    return (c, jnp.concatenate([new[:, 9:], h[:, :9]], 1)), (new, new, h)


def _then(change):
    return lambda w, state, x: (jax.tree.map(change, (step := lstm(w, state, x))[0]), step[1])


# No program can do these: rows that meet, an unknown function, another type.
NEAR_MISSES = {
    "a mean over the rows": _then(lambda h: h - h.mean(0)),
    "rows that change places": _then(lambda h: jnp.roll(h, 1, 0)),
    "a sine": _then(jnp.sin),
    "a rounding": _then(lambda h: (h * 2**-30).astype("float16").astype(h.dtype) + h),
}


def scanned(cell, reverse=False):
    def fn(w, xs):
        zeros = jnp.zeros_like(xs[0])
        return lax.scan(lambda *args: cell(w, *args), (zeros, zeros), xs, reverse=reverse)

    return fn


def sequences(steps, rows):
    spread = WIDTH**-0.5
    w = normal(2, WIDTH, 4 * WIDTH, spread=spread)
    return (*w, normal(4 * WIDTH)), normal(steps, rows, WIDTH)


@pytest.mark.parametrize(
    "cell, steps, rows, reverse",
    [
        (lstm, 9, 1, False),
        pytest.param(lstm, 37, 33, True, marks=slow),
        pytest.param(swapped, 6, 5, False, marks=slow),
    ],
)
def test_a_scan_and_its_gradient_are_one_kernel_each(cell, steps, rows, reverse):
    fn, args = with_gradients(scanned(cell, reverse)), sequences(steps, rows)
    program = compiled(jprim.recompose(fn), *args)
    assert programs_in(program) >= 2
    assert_same(program(*args), in_float64(fn, *args), 1e-5)


@slow
@for_each("cell", NEAR_MISSES)
def test_a_near_miss_keeps_its_loop(cell):
    fn, args = scanned(cell), sequences(8, 4)
    assert programs_in(compiled(jprim.recompose(fn), *args)) == 0
    both = with_gradients(fn)
    assert_same(jax.jit(jprim.recompose(both))(*args), in_float64(both, *args), 1e-5)


@slow
@pytest.mark.parametrize("name", [name for name in NETWORKS if "Haiku" not in name])
def test_the_libraries_cells(name):
    x = normal(16, 40, WIDTH)
    apply, params = NETWORKS[name](WIDTH, x)
    step = jax.grad(lambda params, x: jnp.square(apply(params, x)).mean())
    program = compiled(jprim.recompose(step), params, x)
    assert programs_in(program) >= 4
    assert_same(program(params, x), jax.jit(step)(params, x))
    assert_no_more_memory(jprim.recompose(step), step, params, x)

    frozen = jprim.freeze(apply, params)
    assert programs_in(compiled(frozen, x[:1])) >= 2
    assert_same(frozen(x[:1]), apply(params, x[:1]), 1e-5)
    for report in jprim.explain(frozen, x[:1]), jprim.explain(jprim.recompose(apply), params, x):
        assert any("the whole loop" in row.reason for row in report.rows)
        assert any(loop.is_one_kernel for loop in report.loops)


@slow
@pytest.mark.parametrize("tokens, batch", [(1, 1), (1, 3), (7, 1), (3, 2)])
def test_a_decoder_calls_one_kernel_between_two_attentions(tokens, batch):
    size = llama.Size(2, 512, 384, 8, 4, vocab_size=300)
    ids = np.arange(batch * tokens, dtype="int32").reshape(batch, tokens)
    variables = op_layers.initial_variables(lambda net, ids: llama.llama(net, ids, size), ids)

    def step(variables, ids, cache, start):
        net = op_layers.OpLayers(plain_ops, variables)
        hidden, cache = llama.decode(net, ids, size, cache, start)
        return llama.logits(net, hidden, size), cache

    cache = jax.tree.map(lambda x: normal(*x.shape), llama.empty_cache(size, batch, 512))
    frozen = jprim.freeze(step, variables)
    program = jax.jit(frozen, donate_argnums=1).lower(ids, cache, 0).compile()
    assert programs_in(program) == 1 + size.num_hidden_layers
    assert "linear_fused" not in harness.kernels_in(program)
    assert program.memory_analysis().temp_size_in_bytes < 2 * cache[0][0].nbytes
    # The last start is out of range, and is held as XLA holds it.
    for start in 0, 40, 600:
        assert_same(frozen(ids, cache, start), jax.jit(step)(variables, ids, cache, start), 1e-5)


def _two_layers(between):
    return lambda w, x: between(x @ w[0]) @ w[1]


LAYERS = {
    "a norm": (_two_layers(jax.nn.standardize), 1),
    "a norm over the rows": (_two_layers(lambda y: jax.nn.standardize(y, 0)), 0),
    "the first row for all": (_two_layers(lambda y: y * y[:1]), 0),
    "a sum of each row, along the columns": (_two_layers(lambda y: y * y.sum(1)[None] / 99), 0),
    "a transpose": (_two_layers(jnp.transpose), 0),
    "a reversal": (_two_layers(lambda y: y[:, ::-1]), 0),
}


@slow
@for_each("case", LAYERS)
def test_layers_are_one_kernel_only_if_their_rows_stay_apart(case):
    # As many rows as columns, so that a shape alone does not tell the two apart.
    (fn, count), w, x = case, list(normal(2, 256, 256, spread=1 / 16)), normal(256, 256)
    frozen = jprim.freeze(fn, w)
    assert programs_in(compiled(frozen, x)) == count
    assert_same(frozen(x), in_float64(fn, w, x), 1e-5)


@slow
def test_a_cache_that_is_read_after_its_update_keeps_its_old_values():
    def fn(w, x, cache, start):
        new = lax.dynamic_update_slice(cache, jnp.tanh(x @ w[0]) @ w[1], (start, 0))
        return new, cache - new

    w, args = list(normal(2, 384, 384, spread=1 / 20)), (normal(2, 384), normal(9, 384), 3)
    frozen = jprim.freeze(fn, w)
    assert programs_in(compiled(frozen, *args)) == 1
    assert_same(frozen(*args), in_float64(fn, w, *args), 1e-5)


@slow
def test_new_weights_and_a_mapped_call():
    fn = lambda w, x: (jax.nn.standardize(x @ w[0] + w[2]) * w[3]) @ w[1]
    old = [*normal(2, 384, 384, spread=1 / 20), *normal(2, 384)]
    new, xs = [w[::-1] for w in old], normal(3, 2, 384)
    frozen = jprim.freeze(fn, old)
    assert programs_in(compiled(lambda x: frozen(x), xs[0])) == 1
    frozen.update(new)
    assert_same(jax.vmap(frozen)(xs), in_float64(fn, new, xs), 1e-5)


def _bottleneck(w, x, middle=lambda y: y):
    conv = lambda y, k: lax.conv_general_dilated(
        y, k, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), y.shape[-1] // k.shape[2]
    )
    expanded = jax.nn.relu6(conv(x, w[0]))
    return x + conv(jax.nn.silu(conv(expanded, w[1])), w[2]), middle(expanded)


@slow
@pytest.mark.parametrize("is_read_again", [False, True])
def test_a_bottleneck_is_one_kernel_unless_its_wide_image_is_needed(is_read_again):
    fn = lambda w, x: _bottleneck(w, x, (lambda y: y.max()) if is_read_again else lambda _: ())
    w = normal(1, 1, 24, 144, spread=0.2), normal(3, 3, 1, 144), normal(1, 1, 144, 24, spread=0.1)
    x, frozen = normal(2, 30, 30, 24), jprim.freeze(fn, w)
    results, kernels = harness.run(frozen, x)
    assert ("conv_bottleneck" in kernels) != is_read_again
    assert_same(results, in_float64(fn, w, x), 1e-5)
    assert_no_more_memory(lambda x: frozen(x), lambda x: fn(w, x), x)


@slow
@pytest.mark.parametrize("where", ["inside", "outside", "frozen"])
def test_a_stack_that_nobody_reads_takes_no_memory(where):
    fn, (w, _) = scanned(lstm), sequences(1, 1)
    last = lambda fn: lambda *args: fn(*args)[0]
    frozen = jprim.freeze(last(fn), w)
    ours = {
        "inside": jprim.recompose(last(fn)),
        "outside": last(jprim.recompose(fn)),
        "frozen": lambda _, xs: frozen(xs),
    }
    assert_no_more_memory(ours[where], last(fn), w, spec(8000, 32, WIDTH))
    assert programs_in(compiled(ours[where], w, spec(8000, 32, WIDTH)))


@slow
def test_the_source_of_a_slice_is_not_computed_whole():
    fn = lambda w, x: jnp.tanh(jnp.sin(x)[:, -1] @ w[0]) @ w[1]
    w, x = list(normal(2, 384, 384)), spec(8, 5000, 384)
    frozen = jprim.freeze(fn, w)
    assert programs_in(compiled(lambda x: frozen(x), x)) == 1
    assert_no_more_memory(lambda x: frozen(x), lambda x: fn(w, x), x)


def _ring(w, state, x, i):
    h = jnp.tanh(state[0] @ w + x[:, :WIDTH])
    return h, lax.dynamic_update_slice(state[1], h, (i, np.int32(0)), allow_negative_indices=False)


@jax.checkpoint
def _window(w, state, x, i):
    part = lax.dynamic_slice_in_dim(x, i, WIDTH, 1, allow_negative_indices=False)
    return jnp.tanh(state[0] @ w + part), state[1]


@slow
@pytest.mark.parametrize("cell", [_ring, _window], ids=["a ring buffer", "a window of the input"])
def test_a_moving_index_in_a_scan(cell):
    def fn(w, xs, places):
        state = jnp.zeros((48, WIDTH), xs.dtype), jnp.zeros((96, WIDTH), xs.dtype)
        return lax.scan(lambda state, xs: (cell(w, state, *xs), None), state, (xs, places))[0]

    places = np.arange(60, dtype="int32") * 7 % 48
    args = normal(WIDTH, WIDTH, spread=0.05), normal(60, 48, 2 * WIDTH), places
    assert_same(jax.jit(jprim.recompose(fn))(*args), in_float64(fn, *args), 1e-5)
