"""Layers that `recompose` runs as one kernel with what is around them, and the near misses."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from jprim.kernels.cpu import library
from models import plain_ops
from tests import harness
from tests.passes.recompose import programs

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


X, KERNEL, BIAS, OTHER = normal(5, 288), normal(288, 232) / 16, normal(232), normal(5, 232)
INT8 = RNG.integers(-127, 128, KERNEL.shape, np.int8)
IMAGES, TAPS = normal(2, 13, 12, 24), normal(3, 3, 24, 24) / 12


def fused(fn, *args):
    """Checks the recomposed values, and returns its kernels and what `explain` says was fused."""
    found, kernels = harness.run(jprim.recompose(fn), *args)
    programs.assert_same(found, programs.evaluated(fn, *args))
    rows = jprim.explain(jprim.recompose(fn), *args).rows
    return kernels, {
        x.op: re.sub("one kernel does (the product with float32 weights, )?", "", x.reason)
        for x in rows
        if x.implementation == "fused"
    }


# Each with what the kernel does after the product.
EPILOGUES = {
    "relu": (lambda y, b, z: jax.nn.relu(y), "a bias, clamp"),
    "relu6 after a residual": (lambda y, b, z: jax.nn.relu6(z + y), "a bias, a residual, clamp"),
    "clip": (lambda y, b, z: jnp.clip(y, -0.5, 0.25), "a bias, clamp"),
    "affine and tanh": (
        lambda y, b, z: jnp.tanh(y / (2 + b * b) - b),
        "a bias, a scale, a bias, tanh",
    ),
    "gelu": (lambda y, b, z: jax.nn.gelu(y), "a bias, tanh gelu"),
    "sigmoid": (lambda y, b, z: jax.nn.sigmoid(y), "a bias, sigmoid"),
    # The rest are near misses, which may not be taken as if they came in the epilogue's order.
    "a residual after the activation": (lambda y, b, z: jnp.tanh(y) + z, None),
    "a scale after the residual": (lambda y, b, z: (y + z) * b, None),
    "three stages": (lambda y, b, z: jnp.tanh((y * b - b) / 3), None),
    "limits that cross": (lambda y, b, z: jnp.minimum(jnp.maximum(y, 1), 0), None),
    "subtracted": (lambda y, b, z: b - y, None),
    "added to itself": (lambda y, b, z: y + y, None),
    "a scale for each row": (lambda y, b, z: y * z[:, :1], None),
    "used twice": (lambda y, b, z: jnp.tanh(y) * y, None),
    "a limit that varies": (lambda y, b, z: jnp.maximum(y, z), None),
}


@pytest.mark.parametrize("epilogue, steps", EPILOGUES.values(), ids=EPILOGUES)
def test_a_dense_layer_keeps_its_epilogue(epilogue, steps):
    """A near miss is held only to its values and gradients, however much of it is fused."""
    fn = lambda x, kernel, bias, other: epilogue(x @ kernel + bias, bias, other)
    kernels, rows = fused(fn, X, KERNEL, BIAS, OTHER)
    assert kernels == {"linear_fused"} and (steps is None or rows["linear"] == steps)
    programs.check_on_either_side(fn, X, KERNEL, BIAS, OTHER)


NARROW = {
    "bfloat16": (lambda w, s: w.astype("f4"), KERNEL.astype(jnp.bfloat16), BIAS, True),
    "float16, transposed": (lambda w, s: w.astype("f4").T, KERNEL.T.astype("f2"), BIAS, True),
    "int8": (lambda w, s: w.astype("f4") * s, INT8, BIAS / 500, True),
    "int8, transposed": (lambda w, s: (s[:, None] * w.astype("f4")).T, INT8.T, BIAS / 500, True),
    "int8 with a scale for each input": (
        lambda w, s: w.astype("f4") * s,
        INT8,
        X[:1].T / 500,
        False,
    ),
    "uint8": (lambda w, s: w.astype("f4") * s, INT8.view("u1"), BIAS / 500, False),
}


@pytest.mark.parametrize("widen, weights, scale, must_be_in_place", NARROW.values(), ids=NARROW)
def test_narrow_weights_are_read_in_place(widen, weights, scale, must_be_in_place):
    fn = lambda x, weights, scale: x @ widen(weights, scale)
    _, rows = fused(fn, X, weights, scale)
    if must_be_in_place:
        assert rows["linear"].startswith(f"the product with {weights.dtype} weights")
        compiled = jax.jit(jprim.recompose(fn)).lower(X, weights, scale).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < weights.size
    programs.check_on_either_side(fn, X, weights, scale, tolerance=1e-2)


def test_a_square_kernels_scale_is_not_taken_for_the_other_axis():
    fn = lambda x, q, scale: jnp.tanh(x @ (q.astype("f4") * scale).T)
    fused(fn, X, RNG.integers(-9, 9, (288, 288), np.int8), X[0] / 50)


@pytest.mark.parametrize(
    "stride, groups, channel_axis, kernel",
    [(1, 1, -1, "conv_winograd"), (2, 1, 1, "conv_fused"), (1, 24, -1, "conv_depthwise")],
)
def test_a_convolution_takes_its_norm_residual_and_activation(stride, groups, channel_axis, kernel):
    def block(x, taps, mean, variance):
        options = {"stride": stride, "padding": 1, "groups": groups, "channel_axis": channel_axis}
        y = plain_ops.conv2d(x, taps, **options)
        y = plain_ops.batch_norm(
            y, mean, variance, mean, variance, training=False, channel_axis=channel_axis
        )[0]
        return jax.nn.silu(y + jnp.cos(x[:, :, ::2, ::2] if stride > 1 else x))

    x, taps = IMAGES, TAPS[:, :, ::groups]
    if channel_axis == 1:
        x, taps = x.transpose(0, 3, 1, 2), taps.transpose(3, 2, 0, 1)
    arguments = x, taps, BIAS[:24], 1 + BIAS[:24] ** 2
    kernels, rows = fused(block, *arguments)
    assert kernels - {"conv_to_taps"} == {kernel}
    assert rows["conv2d"] == "a bias, a scale, a bias, a residual, silu"


def dense(x, kernel):
    return jax.nn.gelu(x @ kernel + 1.5 * BIAS)


def test_exports_and_decompose_see_only_the_parts():
    recomposed = jprim.recompose(dense)
    assert "jprim_region" in harness.primitives_in(jax.make_jaxpr(recomposed)(X, KERNEL))
    text = jax.export.export(jax.jit(recomposed))(X, KERNEL).mlir_module()
    assert 'composite "jprim.linear"' in text and 'composite "jprim.gelu"' in text
    assert "custom_call" not in text
    names = harness.primitives_in(jax.make_jaxpr(jprim.decompose(recomposed))(X, KERNEL))
    assert not [name for name in names if "jprim" in name]


@pytest.mark.parametrize(
    "transform",
    [
        lambda fn: jax.vmap(lambda x, kernel: fn(x[None], kernel), (0, None)),
        lambda fn: lambda x, kernel: jax.jvp(fn, (x, kernel), (x, kernel)),
        lambda fn: lambda x, kernel: jax.hessian(lambda a: fn(a * x, kernel).sum())(1.0),
        lambda fn: jax.grad(jax.checkpoint(lambda x, kernel: fn(x, kernel).sum()), 1),
    ],
    ids=["vmap", "jvp", "hessian", "checkpoint"],
)
def test_a_fused_layer_can_be_transformed(transform):
    found, wanted = (
        programs.evaluated(transform(fn), X, KERNEL) for fn in (jprim.recompose(dense), dense)
    )
    programs.assert_same(found, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    "activation, must_fuse",
    [
        (jax.nn.relu, True),
        (jax.nn.relu6, True),
        (jax.nn.silu, True),
        (lambda z: jnp.where(z >= 0, z, 0), False),
        (lambda z: jax.nn.relu(z + 0.5), False),
        (lambda z: jax.nn.relu(z) + z, False),
    ],
    ids=["relu", "relu6", "silu", "closed at 0", "shifted", "used twice"],
)
def test_a_batch_norms_gradient_takes_its_activations(activation, must_fuse):
    def layer(x, scale, bias):
        return activation(plain_ops.batch_norm(x, bias, scale, scale, bias, training=True)[0])

    kernels, rows = fused(programs.with_gradient(layer), IMAGES, 4 * BIAS[:24], BIAS[24:48])
    assert ("batch_norm_activation_grad" in kernels) == ("batch_norm_grad" in rows)
    assert "batch_norm_grad" in rows or not must_fuse


def test_winograd_is_close_to_float64_and_left_out_at_the_highest_precision():
    x, taps = normal(2, 24, 24, 64), normal(3, 3, 64, 64)
    layer = lambda precision: programs.with_gradient(
        lambda *xs: jprim.conv2d(*xs, padding=1, precision=precision)
    )
    found, kernels = harness.run(layer(None), x, taps)
    assert kernels == {f"conv_winograd{end}" for end in ("", "_input_grad", "_kernel_grad")}
    assert not any("winograd" in name for name in harness.run(layer("highest"), x, taps)[1])
    with jax.enable_x64():
        direct = lambda *xs: lax.conv_general_dilated(
            *xs, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        exact = programs.evaluated(programs.with_gradient(direct), np.float64(x), np.float64(taps))
    for ours, wanted in zip(
        *map(harness.as_float64, map(jax.tree.leaves, (found, exact))), strict=True
    ):
        assert np.abs(ours - wanted).max() < 2e-5 * wanted.std()


def test_bfloat16_products_are_left_to_a_processor_that_has_them(monkeypatch):
    monkeypatch.setattr(library, "multiplies_bfloat16", lambda: True)
    kernel = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
    many, few = (
        jprim.explain(jprim.linear, kernel.update(shape=(n, 512)), kernel).rows[0] for n in (512, 2)
    )
    assert "own instructions" in many.reason and few.implementation == "native"


def test_a_temperature_of_zero_gives_infinities():
    fn = lambda x, kernel, bias, t: (x @ kernel + bias) / t
    arguments = X, KERNEL, BIAS, np.float32(0)
    assert "linear" in fused(fn, *arguments)[1]
    assert np.isinf(jax.jit(jprim.recompose(fn))(*arguments)).all()


def test_a_custom_derivative_with_an_effect_is_no_clamp():
    logged = jax.custom_jvp(lambda y: (jax.debug.callback(lambda: None), y)[1])
    logged.defjvps(lambda tangent, *_: tangent)
    assert programs.check(lambda x, kernel: logged(x @ kernel), X, KERNEL) == ["linear"]
