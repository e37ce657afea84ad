"""Flash attention, compiled for an H100. Without cuDNN and a device, that is the Triton kernel."""

import functools

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import jprim
from benchmarks.h100 import compiler
from benchmarks.h100.plan import launches_of, plan, plan_of

LENGTH = 8192
causal = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def step(fn):
    return jax.value_and_grad(lambda arrays: jnp.square(fn(*arrays).astype(jnp.float32)).sum())


def operands(dtype, dim, length=LENGTH):
    return [jax.ShapeDtypeStruct((1, length, heads, dim), dtype) for heads in (8, 2, 2)]


def with_kernels(fn, arrays):
    with jprim.implementation("experimental"):
        return compiler.compiled(step(fn), arrays)


def pallas_launches(program):
    return sum(launch.name.startswith("pallas_call") for launch in launches_of(program))


def jax_nn_layer():
    return causal, operands(jnp.bfloat16, 128)


def flax_layer():
    layer, x = nn.MultiHeadDotProductAttention(8), jax.ShapeDtypeStruct((1, LENGTH, 512), "float32")
    apply = lambda params, x: layer.apply(params, x, mask=nn.make_causal_mask(x[..., 0]))
    return apply, [jax.eval_shape(layer.init, jax.random.key(0), x), x]


@pytest.mark.parametrize("model", [jax_nn_layer, flax_layer])
def test_an_unedited_model_takes_under_a_tenth_of_the_temporaries(model):
    fn, arrays = model()
    program = with_kernels(jprim.recompose(fn), arrays)
    assert plan_of(program).temporaries < plan(step(fn), arrays).temporaries / 10
    # One forward pass, and the gradient's two kernels.
    assert pallas_launches(program) == 3


def test_the_forward_pass_runs_once_for_each_layer_of_a_scan():
    def layers(query, key, value):
        layer = lambda x, _: (jprim.dot_product_attention(x, key, value, is_causal=True), None)
        return jax.lax.scan(layer, query, length=4)[0]

    assert pallas_launches(with_kernels(layers, operands(jnp.bfloat16, 64, 1024))) == 4 * 3


@pytest.mark.parametrize("dtype, dim", [(jnp.float16, 64), (jnp.float32, 128)])
def test_padding_and_lengths_compile_in_linear_memory(dtype, dim):
    fn = functools.partial(jprim.dot_product_attention, key_value_seq_lengths=5000)
    program = with_kernels(fn, operands(dtype, dim, LENGTH - 5))
    assert pallas_launches(program) == 3
    assert plan_of(program).temporaries < 8 * LENGTH**2


def test_auto_leaves_the_kernel_out_and_says_why():
    on_h100 = jax.sharding.SingleDeviceSharding(compiler.devices()[0])
    x = jax.ShapeDtypeStruct((1, 256, 2, 64), jnp.bfloat16, sharding=on_h100)
    row = jprim.explain(jprim.recompose(causal), x, x, x).rows[0]
    assert (row.op, row.implementation) == ("dot_product_attention", "as written")
    assert 'implementation("experimental") turns it on' in row.reason
    assert not pallas_launches(compiler.compiled(step(jprim.recompose(causal)), [x, x, x]))
