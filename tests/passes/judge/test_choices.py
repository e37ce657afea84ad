"""Where size alone would mislead: layers that stay as written, and small ones that get a kernel."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jprim
from tests import harness
from tests.passes.judge.helpers import (
    assert_no_more_memory,
    assert_same,
    compiled,
    for_each,
    in_float64,
    instructions,
    normal,
    spec,
    with_gradients,
)


def attention(q, k, v):
    return jax.nn.softmax(q @ k.mT / 4) @ v


def dense(x, w):
    return jnp.tanh(x @ w)


AS_WRITTEN = {
    "attention with few keys": (attention, [(22, 512, 32), (22, 8, 32), (22, 8, 32)]),
    "attention with tiny heads": (attention, [(64, 1, 8), (64, 1024, 8), (64, 1024, 8)]),
    "a small layer with few rows": (dense, [(16, 192), (192, 192)]),
}


@for_each("fn, shapes", AS_WRITTEN)
def test_a_layer_that_xla_does_as_fast_gets_no_kernel(fn, shapes):
    program = compiled(jprim.recompose(with_gradients(fn)), *(spec(*x) for x in shapes))
    assert not harness.kernels_in(program)


@pytest.mark.parametrize("channels, has_kernels", [(48, True), (4, False)])
def test_a_small_depthwise_convolution_gets_kernels_unless_it_is_tiny(channels, has_kernels):
    layout = "NHWC", "HWIO", "NHWC"
    conv = lambda x, w: lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, layout, channels)
    fn, args = with_gradients(conv), (normal(1, 7, 7, channels), normal(3, 3, 1, channels))
    results, kernels = harness.run(jprim.recompose(fn), *args)
    assert len(kernels) >= 2 if has_kernels else not kernels
    assert_same(results, in_float64(fn, *args), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, 8, 11, 32, 33])
def test_weights_that_are_read_in_place(rows):
    fn, args = with_gradients(dense), (normal(rows, 701), normal(701, 811, spread=0.03))
    results, kernels = harness.run(jprim.recompose(fn), *args)
    assert harness.has_kernel(kernels, "linear")
    assert_same(results, in_float64(fn, *args), 1e-5)


@pytest.mark.slow
def test_the_gradient_of_many_keys_is_not_copied_to_be_scaled():
    fn = jax.grad(lambda *args: jnp.square(attention(*args)).sum(), (0, 1, 2))
    args = spec(64, 1, 64), spec(64, 2048, 64), spec(64, 2048, 64)
    kernels = harness.kernels_in(compiled(jprim.recompose(fn), *args))
    assert harness.has_kernel(kernels, "dot_product_attention_grad")
    assert_no_more_memory(jprim.recompose(fn), fn, *args)


@pytest.mark.slow
def test_what_no_step_changes_is_not_sorted_again_for_the_gradient():
    def loss(x, keys):
        step = lambda x, _: (jax.nn.gelu(x + jnp.median(keys, 1, keepdims=True)), None)
        return lax.scan(step, x, length=3)[0].sum()

    def sorts(program):
        return instructions(program)["sort"] + program.as_text().count('"jprim_argsort"')

    fn, args = jax.grad(loss, (0, 1)), (normal(180, 236), normal(180, 235))
    ours, plain = (compiled(f, *args) for f in (jprim.recompose(fn), fn))
    assert sorts(ours) <= sorts(plain)
    assert_same(ours(*args), plain(*args))
