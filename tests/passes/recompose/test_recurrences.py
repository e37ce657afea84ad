"""Recurrent scans, whose products `recompose` moves before and after each run of steps."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from models.recurrent import NETWORKS
from tests.passes.recompose import programs

ROWS, WIDTH = 48, 20


def arguments(length):
    shapes = [(WIDTH, WIDTH)] * 3 + [(WIDTH,), (length, ROWS, WIDTH)]
    return [x / 3 for x in programs.filled([jax.ShapeDtypeStruct(x, "f4") for x in shapes])]


def rnn(reading, recurring, writing, bias, xs, reverse=False):
    def step(carry, x):
        h, count = carry
        h = jnp.tanh(x @ reading + bias + h @ recurring.T)
        return (h, count + 1), (h @ writing + x, count)

    (h, count), (ys, counts) = lax.scan(step, (jnp.zeros_like(xs[0]), 0), xs, reverse=reverse)
    return ys + h, count, counts


def gradient_rows(fn, *args):
    """How many rows each product for a weight's gradient sums over, in a compiled program."""
    text = jax.jit(fn).lower(*args).as_text()
    return set(
        map(int, re.findall(r"@jprim_linear_grad.*a_transposed = true.*: \(tensor<(\d+)x", text))
    )


@pytest.mark.slow
@pytest.mark.parametrize("length, reverse", [(20, False), (13, True), (23, False)])
def test_runs_of_steps_give_the_same_values_and_gradients(length, reverse):
    fn = lambda *xs: rnn(*xs, reverse=reverse)
    programs.check_on_either_side(fn, *arguments(length))
    programs.check(fn, *arguments(length))


def test_a_weights_gradient_is_one_product_for_each_run():
    for step in (
        jprim.recompose(programs.with_gradient(rnn)),
        programs.with_gradient(jprim.recompose(rnn)),
    ):
        assert gradient_rows(step, *arguments(20)) == {10 * ROWS}


def test_weights_that_are_cut_apart_in_the_loop():
    def fn(reading, recurring, writing, bias, xs):
        def step(h, x):
            first, second = jnp.split(recurring, 2, 1)
            return jnp.tanh(jnp.concatenate([h @ first, (h * x) @ second], 1) + x @ reading), None

        return lax.scan(step, xs[0], xs)[0]

    programs.check_on_either_side(fn, *arguments(20))
    assert gradient_rows(jprim.recompose(programs.with_gradient(fn)), *arguments(20)) == {10 * ROWS}


@pytest.mark.parametrize("length, reverse", [(20, False), (13, True)])
@pytest.mark.slow
def test_inputs_that_are_cut_into_gates_are_read_a_step_ahead(length, reverse):
    def fn(reading, recurring, writing, bias, xs):
        def step(h, inputs):
            x, both = inputs
            keep, new = jnp.split(both, 2, -1)
            # With a sine, the loop cannot be a row program.
            h = jax.nn.sigmoid(keep + h @ recurring) * h + jnp.sin(new) * x
            return h, h

        both = xs @ jnp.concatenate([reading, writing], 1)
        return lax.scan(step, xs[0], (xs, both), reverse=reverse)[1]

    operands = arguments(length)
    programs.check(fn, *operands)
    programs.check_on_either_side(fn, *operands)
    text = jax.jit(jprim.recompose(fn)).lower(*operands).as_text()
    (loop,) = re.findall(r"stablehlo.while.*", text)
    assert f"tensor<{ROWS}x{2 * WIDTH}xf32>" in loop


def test_a_large_input_is_not_read_ahead():
    def fn(weights, xs):
        step = lambda h, x: (jnp.tanh(h @ weights + x[:8]) * x[8:16], None)
        return lax.scan(step, xs[0, :8], xs)[0]

    specs = [jax.ShapeDtypeStruct(shape, "f4") for shape in [(256, 256), (16, 2**15, 256)]]
    compiled = jax.jit(jprim.recompose(fn)).lower(*specs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**21


def learning(weights, xs):
    def step(weights, x):
        return weights - 0.1 * jax.grad(lambda w: jnp.tanh(x @ w).var())(weights), None

    return lax.scan(step, weights, xs)[0]


def accumulating(update):
    def fn(weights, xs):
        def step(total, x):
            total = update(total, jax.grad(lambda w: jnp.tanh(x @ w).var())(weights))
            return total, None

        return lax.scan(step, weights, xs)[0]

    return fn


def truncating(weights, xs):
    def step(total, x):
        return total + jax.grad(lambda w: jnp.sin(x @ w).sum())(weights).astype(int), None

    return lax.scan(step, weights.astype(int), xs)[0]


def reporting(weights, xs):
    def step(total, x):
        total += jax.grad(lambda w: jnp.tanh(x @ w).var())(weights)
        return total, total

    return lax.scan(step, weights, xs)


@pytest.mark.parametrize(
    "fn, steps",
    [
        (accumulating(jnp.add), 10),
        (accumulating(lambda total, g: 0.5 * total + g), 1),
        (accumulating(lambda total, g: total + g * g), 1),
        (learning, 1),
        (reporting, 1),
        (truncating, 1),
    ],
    ids=[
        "a sum",
        "a decaying sum",
        "a sum of squares",
        "changing weights",
        "partial sums",
        "integers",
    ],
)
def test_only_a_plain_sum_of_gradients_leaves_the_loop(fn, steps):
    weights, *_, xs = arguments(20)
    programs.check(fn, weights, xs)
    assert gradient_rows(jprim.recompose(fn), jnp.tile(weights, (2, 2)), jnp.tile(xs, 2)) == {
        steps * ROWS
    }


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: (
            lambda *xs: jax.vmap(lambda a: fn(*xs[:4], a * xs[4]), out_axes=(0, None, None))(
                jnp.ones(2)
            )
        ),
        lambda fn: lambda *xs: jax.jvp(lambda *xs: fn(*xs)[0], xs, xs),
        lambda fn: lambda *xs: jax.grad(jax.grad(lambda a: fn(a * xs[0], *xs[1:])[0].var()))(1.0),
        lambda fn: programs.with_gradient(jax.checkpoint(fn)),
    ],
    ids=["vmap", "jvp", "second derivative", "checkpoint"],
)
def test_a_recurrent_scan_can_be_transformed(transform):
    found, wanted = (
        programs.evaluated(transform(fn), *arguments(5)) for fn in (jprim.recompose(rnn), rnn)
    )
    programs.assert_same(found, wanted)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [name for name in NETWORKS if "Haiku" not in name])
def test_the_cells_of_libraries(name):
    x = np.random.default_rng(0).standard_normal((32, 32, 64), np.float32)
    apply, params = NETWORKS[name](64, x)
    programs.check_on_either_side(apply, params, x)
    assert 512 in gradient_rows(jprim.recompose(programs.with_gradient(apply)), params, x)
