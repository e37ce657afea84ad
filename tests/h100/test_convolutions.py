"""Convolutions and their transposes become cuDNN's own calls, in the operands' type."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jprim
from benchmarks.h100.compiler import compiled
from benchmarks.h100.plan import launches_of, plan_of

TYPE_NAMES = {jnp.float32: "f32", jnp.bfloat16: "bf16", jnp.float16: "f16"}
ALL_THREE = ["BackwardFilter", "BackwardInput", "Forward"]


def specs(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def step(layer):
    def loss(*operands):
        return jnp.sum(jax.nn.silu(layer(*operands)).astype(jnp.float32) ** 2)

    return jax.grad(loss, (0, 1, 2))


def cudnn_calls(program, dtype):
    """The kinds of convolution in a program, whose results must all be of `dtype`."""
    calls = [launch for launch in launches_of(program) if "cudnn$conv" in launch.kind]
    assert all(call.result.startswith(f"({TYPE_NAMES[dtype]}[") for call in calls)
    return sorted(call.kind.split("$conv")[1].removeprefix("BiasActivation") for call in calls)


def assert_no_worse(ours, plain):
    ours, plain = plan_of(ours), plan_of(plain)
    assert ours.traffic <= 1.01 * plain.traffic
    assert ours.temporaries <= 1.01 * plain.temporaries


def conv(x, kernel, bias, strides=(1, 1), padding="SAME", **options):
    layout = ("NHWC", "HWIO", "NHWC")
    y = lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout, **options)
    return y + bias


def transposed(x, kernel, bias, **options):
    return lax.conv_transpose(x, kernel, (2, 2), "SAME", **options) + bias


def channels_first(x, kernel, bias, lhs_dilation=None):
    y = lax.conv_general_dilated(x, kernel, (1, 1), [(2, 2)] * 2, lhs_dilation)
    return y + bias[:, None, None]


X, UPSAMPLED = (16, 32, 32, 64), {"padding": [(2, 2)] * 2, "lhs_dilation": (2, 2)}
# The layer, and the shapes of its input and its kernel.
LAYERS = {
    "3x3": (conv, X, (3, 3, 64, 64)),
    "strided": (partial(conv, strides=(2, 2)), X, (3, 3, 64, 64)),
    "depthwise": (partial(conv, feature_group_count=64), X, (3, 3, 1, 64)),
    "channels first": (channels_first, (16, 64, 32, 32), (64, 64, 5, 5)),
    "transposed": (transposed, X, (4, 4, 64, 64)),
    "transposed 2x2": (transposed, X, (2, 2, 64, 64)),
    "transpose_kernel": (partial(transposed, transpose_kernel=True), X, (3, 3, 64, 64)),
    "transposed, channels first": (
        partial(channels_first, lhs_dilation=(2, 2)),
        (16, 64, 32, 32),
        (64, 64, 4, 4),
    ),
    "transposed groups": (
        partial(conv, **UPSAMPLED, feature_group_count=2),
        X,
        (4, 4, 32, 64),
    ),
    "transposed, dilated": (
        partial(conv, **UPSAMPLED, rhs_dilation=(3, 3)),
        X,
        (3, 3, 64, 64),
    ),
}


@pytest.mark.parametrize(
    "name, dtype",
    [*((name, jnp.bfloat16) for name in LAYERS), ("3x3", jnp.float16), ("transposed", jnp.float32)],
)
def test_a_recomposed_layer_is_no_worse_than_plain_jax(name, dtype):
    layer, x, kernel = LAYERS[name]
    operands = specs(dtype, x, kernel, (64,))
    plain = compiled(step(layer), *operands)
    for fn in (jprim.recompose(step(layer)), step(jprim.recompose(layer))):
        ours = compiled(fn, *operands)
        assert cudnn_calls(ours, dtype) == cudnn_calls(plain, dtype)
        assert_no_worse(ours, plain)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_transposed_convolution_inserts_no_zeros(rank):
    op = getattr(jprim, f"conv_transpose{rank}d")
    layer = partial(op, stride=2, padding=1, output_padding=1)
    operands = specs(jnp.bfloat16, (8, *[16] * rank, 64), (*[3] * rank, 32, 64), (32,))
    assert cudnn_calls(compiled(layer, *operands), jnp.bfloat16) == ["BackwardInput"]
    program = compiled(step(layer), *operands)
    assert cudnn_calls(program, jnp.bfloat16) == ALL_THREE
    assert " pad(" not in program.as_text() and "hs_dilate" not in program.as_text()


def test_a_wider_bias_keeps_the_product_unrounded():
    operands = *specs(jnp.bfloat16, X, (3, 3, 64, 64)), *specs(jnp.float32, (64,))
    assert cudnn_calls(compiled(jprim.conv2d, *operands), jnp.float32) == ["Forward"]


def test_gradients_for_each_example_are_no_worse():
    layer = lambda x, kernel, bias: conv(x[None], kernel, bias, strides=(2, 2))
    fn = jax.vmap(step(layer), (0, None, None))
    operands = specs(jnp.bfloat16, X, (3, 3, 64, 64), (64,))
    assert_no_worse(compiled(jprim.recompose(fn), *operands), compiled(fn, *operands))


@pytest.mark.parametrize("dtype", [bool, jnp.int8, jnp.int32])
@pytest.mark.parametrize("op", [jprim.conv2d, jprim.conv_transpose2d], ids=lambda op: op.name)
def test_integers_do_without_cudnn(op, dtype):
    program = compiled(partial(op, stride=2), *specs(dtype, (2, 9, 9, 8), (3, 3, 8, 8)))
    assert launches_of(program) and not cudnn_calls(program, dtype)
