"""Loops, branches and repeated calls cost no more than they do in plain JAX, and mean the same."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests import harness
from tests.passes.judge.helpers import (
    assert_no_more_memory,
    assert_same,
    compiled,
    counted,
    for_each,
    for_each_door,
    instructions,
    normal,
    python_calls,
    spec,
)


def in_fori_loop(step, x):
    return lax.fori_loop(0, 5000, lambda _, x: step(x), x)


def in_while_loop(step, x):
    return lax.while_loop(lambda x: x.sum() < 100, step, x)


def in_map(step, x):
    return lax.map(lambda scale: step(scale * x), jnp.arange(5000.0))


SMALL_LOOPS = {
    "a matrix and a vector": (in_fori_loop, lambda w, x: jnp.tanh(0.1 * w @ x + 1), (16,)),
    "a dense layer": (in_while_loop, lambda w, x: jax.nn.relu(x @ w + w[0]), (2, 16)),
    "softmax": (in_fori_loop, lambda w, x: jax.nn.softmax(x * w[0]), (16,)),
    "a norm and gelu": (in_map, lambda w, x: jax.nn.gelu(jax.nn.standardize(x) * w[0]), (2, 16)),
}


@for_each("loop, step, shape", SMALL_LOOPS)
def test_a_small_loop_is_one_kernel_and_calls_none(loop, step, shape):
    fn = lambda w, x: loop(functools.partial(step, w), x)
    w, x = normal(16, 16), normal(*shape)
    ours = compiled(jprim.recompose(fn), w, x)
    assert not harness.kernels_in(ours)
    assert_same(ours(w, x), jax.jit(fn)(w, x))
    assert all(row.is_one_kernel for row in jprim.explain(jprim.freeze(fn, w), x).loops)
    assert not harness.kernels_in(compiled(jprim.freeze(fn, w), x))


@pytest.mark.parametrize("contraction", ["bi,io->bo", "bi,oi->bo", "ib,oi->ob"])
def test_a_float64_dense_layer_gains_no_transpose(contraction):
    fn = lambda x, w: jnp.tanh(jnp.einsum(contraction, x, w))
    args = [spec(256, 256, dtype="float64")] * 2
    with jax.enable_x64():
        ours, plain = (instructions(compiled(f, *args)) for f in (jprim.recompose(fn), fn))
    assert ours["transpose"] + ours["copy"] <= plain["transpose"] + plain["copy"]


def search(table, queries):
    return lax.map(lambda query: (query @ table).argmax(), queries)


def chunked_cross_entropy(table, chunks, wrap=lambda step: step):
    def step(total, chunk):
        return total - jax.nn.log_softmax(chunk @ table)[:, 0].sum(), None

    return lax.scan(wrap(step), 0.0, chunks)[0]


def accumulated_gradients(w, batches):
    gradient = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())
    return lax.scan(lambda total, x: (total + gradient(w, x), None), jnp.zeros_like(w), batches)[0]


def wide_read_out(w, read_out, xs):
    def step(h, x):
        h = jnp.tanh(h @ w + x)
        return h, ((h @ read_out).max(), (x @ read_out + h[0]).argmax())

    return lax.scan(step, xs[0], xs)[1]


def wide_input(w, times):
    return lax.map(lambda t: jnp.sin(t * jnp.arange(len(w), dtype=w.dtype)) @ w, times)


def map_into_a_reverse_scan(w, times):
    ys = lax.map(lambda t: jnp.sin(t[:, None] * jnp.arange(5000.0)) @ w, times)
    decay = lambda total, y: (0.9 * total + (y + w[0]),) * 2
    return lax.scan(decay, jnp.zeros((100, 4)), ys, reverse=True)[1]


BOUNDED_MEMORY = {
    "a search": (search, [spec(16, 10**6), spec(1024, 16)]),
    "a chunked cross-entropy": (chunked_cross_entropy, [spec(64, 2**17), spec(256, 8, 64)]),
    "its gradient": (
        jax.grad(functools.partial(chunked_cross_entropy, wrap=jax.checkpoint)),
        [spec(16, 2**17), spec(256, 8, 16)],
    ),
    "accumulated gradients": (accumulated_gradients, [spec(2, 10**5), spec(1024, 1, 2)]),
    "a wide read-out": (wide_read_out, [spec(16, 16), spec(16, 2**18), spec(1024, 16)]),
    "a wide input": (wide_input, [spec(2**18, 4), spec(1024)]),
    "a map into a reverse scan": (map_into_a_reverse_scan, [spec(5000, 4), spec(500, 100)]),
}


@for_each("fn, args", BOUNDED_MEMORY)
def test_a_loop_that_bounds_memory_still_does(fn, args):
    assert_no_more_memory(jprim.recompose(fn), fn, *args)


def test_a_frozen_search_bounds_memory_too():
    table, queries = normal(4, 10**5), spec(1024, 4)
    frozen = jprim.freeze(search, table)
    assert_no_more_memory(lambda _, queries: frozen(queries), search, table, queries)


def recurrence(w, h, steps=10_000):
    return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, None, steps)[0]


DERIVATIVES = {
    "jvp": lambda fn: lambda *args: jax.jvp(fn, args, args),
    "jvp of jvp": lambda fn: lambda *args: jax.jvp(lambda *a: jax.jvp(fn, a, a), args, args),
    "jacfwd": lambda fn: lambda w, h: jax.jacfwd(lambda gain: fn(w * gain, h))(1.0),
    "grad": lambda fn: jax.grad(lambda *args: fn(*args).sum()),
}


@for_each("derivative", DERIVATIVES)
def test_a_derivative_of_a_recurrence_stores_no_more_steps(derivative):
    args = spec(256, 256), spec(32, 256)
    plain = derivative(recurrence)
    assert_no_more_memory(derivative(jprim.recompose(recurrence)), plain, *args)
    assert_no_more_memory(jprim.recompose(plain), plain, *args)


def test_forward_mode_through_a_recurrence():
    fn, tangent = functools.partial(recurrence, steps=6), DERIVATIVES["jvp"]
    args = normal(256, 256, spread=1 / 16), normal(32, 256)
    assert_same(jax.jit(tangent(jprim.recompose(fn)))(*args), jax.jit(tangent(fn))(*args))


# Each adds `value()` to x if `count` is 1, and must not compute it if `count` is 0.
GUARDS = {
    "cond": lambda count, value, x: lax.cond(count > 0, lambda: x + value(), lambda: x),
    "switch": lambda count, value, x: lax.switch(
        count, [lambda: x, lambda: x + value(), lambda: -x]
    ),
    "cond under remat": lambda count, value, x: jax.checkpoint(GUARDS["cond"], static_argnums=1)(
        count, value, x
    ),
}


@for_each_door
@for_each("guard", GUARDS)
@pytest.mark.parametrize("count_is_fixed", [True, False], ids=["fixed", "traced"])
def test_guarded_code_runs_only_when_it_is_reached(door, guard, count_is_fixed):
    calls = []

    def fn(fixed, count, x):
        w, fixed_count = fixed
        value, count = lambda: counted(calls, w[0]), fixed_count if count_is_fixed else count
        return lax.scan(lambda h, _: (guard(count, value, h) @ w, None), x, None, 5)[0]

    w, x, plain = normal(128, 128, spread=1 / 12), normal(8, 128), jax.jit(fn)
    for count in jnp.int32(0), jnp.int32(1):
        result = jax.block_until_ready(door(fn, (w, count))(count, x))
        assert bool(calls) == bool(count)
        assert_same(result, plain((w, count), count, x))


@for_each_door
def test_a_guarded_loop_that_would_never_end_is_not_started(door):
    calls = []

    def fn(fixed, x):
        w, b = fixed
        # The host ends the loop, which would double zeros for ever.
        give_up = lambda v: calls.append(1) or np.ones_like(v)
        doubled = lambda v: 2 * jax.pure_callback(give_up, v, v)
        grown = lambda: lax.while_loop(lambda v: abs(v).max() < 1, doubled, b)
        step = lambda h, _: (lax.cond(abs(b).max() > 0, lambda: h + grown(), lambda: h) @ w, None)
        return lax.scan(step, x, None, 5)[0]

    assert door(fn, (jnp.eye(8), jnp.zeros(8)))(jnp.ones((2, 8))).sum() == 16 and not calls


@pytest.mark.parametrize("mean_is_an_output", [False, True])
def test_a_scan_that_feeds_a_reverse_scan_need_not_be_a_gradient(mean_is_an_output):
    def fn(scale, xs):
        def forward(total, x):
            mean = x.mean(0)
            z = (x - mean) * lax.rsqrt(((x - mean) ** 2).mean(0) + 1e-5)
            return (total, (z, mean)) if mean_is_an_output else (total + mean, (z, None))

        total, (zs, means) = lax.scan(forward, jnp.zeros(8), xs)
        return total, means, lax.scan(lambda c, z: (c, z * scale), 0.0, zs, reverse=True)[1]

    args = normal(8), normal(6, 4, 8)
    assert_same(jax.jit(jprim.recompose(fn))(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("side", ["forward", "inside grad", "outside grad"])
def test_a_recurrence_of_symbolic_length_is_exported(side):
    loss = lambda w, xs: lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), w[0], xs)[0].sum()
    ours, plain = {
        "forward": (jprim.recompose(loss), loss),
        "inside grad": (jax.grad(jprim.recompose(loss)), jax.grad(loss)),
        "outside grad": (jprim.recompose(jax.grad(loss)), jax.grad(loss)),
    }[side]
    w, xs = normal(4, 4), normal(7, 4)
    exported = jax.export.export(jax.jit(ours))(w, spec(*jax.export.symbolic_shape("t"), 4))
    assert_same(exported.call(w, xs), jax.jit(plain)(w, xs))


def binomial_filter(depth, total, y):
    for _ in range(depth):
        y = y[1:] + y[:-1]
    return total + y[: len(total)]


def long_sum(depth, total, y):
    y = y[: len(total)]
    for i in range(depth):
        total = total + y * i
    return total


def lowered(fn, *args):
    return jax.jit(fn).lower(*args)


DEEP_BODIES = {
    "a binomial filter": (binomial_filter, 8, lambda fn: fn),
    "its gradient": (binomial_filter, 8, jax.grad),
    "a long sum": (long_sum, 120, lambda fn: fn),
}


@pytest.mark.slow
@for_each("body, depth, around", DEEP_BODIES)
def test_lowering_a_scan_is_linear_in_its_body(body, depth, around):
    def work(depth, **limit):
        def fn(w, xs):
            step = lambda total, x: (body(depth, total, jnp.tanh(x @ w)), None)
            return lax.scan(step, jnp.zeros(128), xs)[0].sum()

        ours = jprim.recompose(around(fn))
        return python_calls(lowered, ours, spec(256, 256), spec(8, 256), **limit)

    work(1)
    shallow = work(depth)
    assert work(5 * depth, most=6 * shallow) > shallow


@pytest.mark.slow
@pytest.mark.parametrize(
    "rewrite",
    [jprim.recompose, lambda fn: jprim.recompose(jax.grad(fn)), lambda fn: jprim.freeze(fn)],
    ids=["recompose", "around grad", "freeze"],
)
def test_a_jitted_function_is_raised_once_however_often_it_is_called(rewrite):
    def work(calls, **limit):
        @jax.jit
        def helper(x):
            for _ in range(10):
                x = jax.nn.gelu(jnp.sin(x) * 1.1 + lax.exp(-x))
            return x

        fn = lambda x: functools.reduce(lambda x, _: helper(x), range(calls), x).sum()
        return python_calls(lowered, rewrite(fn), spec(16), **limit)

    work(1)
    few = work(6)
    assert work(60, most=2 * few) > few


def test_a_scan_over_fixed_data_is_not_written_out():
    def sample(noise, x):
        return lax.scan(lambda x, step: (jnp.tanh(x + step), None), x, noise)[0]

    noise, x = normal(100, 160, 128), normal(160, 128)
    frozen = jprim.freeze(sample, noise)
    assert harness.primitives_in(jax.make_jaxpr(frozen)(x)).count("tanh") == 1
    assert_same(frozen(x), jax.jit(sample)(noise, x))


@for_each_door
def test_a_scan_keeps_the_weak_type_of_its_outputs(door):
    def fn(stack, x):
        h, (ones, counts) = lax.scan(lambda h, w: (jnp.tanh(h @ w), (1.0, 2)), x, stack)
        return h, ones, counts, ones * h[0, :3].astype(jnp.bfloat16)

    stack, x = normal(3, 144, 144, spread=1 / 12), normal(2, 144)
    assert_same(door(fn, stack)(x), jax.jit(fn)(stack, x), 1e-2)
