"""A layer that is fused with what follows it gives what its parts give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests import harness
from tests.passes.judge import comparison
from tests.passes.judge.helpers import assert_same, compiled, for_each, for_each_door, normal, spec


def convolution(x, kernel):
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


# Each with a value that breaks `y * s + b * s`, or another regrouping. `y` holds whole numbers.
EPILOGUES = {
    "a hard gate": (lambda y, t: jax.nn.sigmoid((y - 1) * (1 / t)), 0.0),
    "an infinite scale": (lambda y, s: jnp.tanh((y - 1) * s), np.inf),
    "a norm without variance": (lambda y, var: jnp.tanh((y - 1) * lax.rsqrt(var) + 1), 0.0),
    "terms that overflow apart": (lambda y, s: jnp.tanh((y - 127) * s), 1e37),
    "rounding by a large shift": (lambda y, c: (y / 3 + c) - c, 1.5 * 2**23),
    "two tiny scales": (lambda y, s: y * 1e30 * s * s, 1e-25),
    "two huge scales": (lambda y, s: y * 1e-30 * s * s, 1e25),
}


@for_each_door
@for_each("epilogue, value", EPILOGUES)
def test_scales_and_shifts_are_not_regrouped_where_that_shows(door, epilogue, value):
    def fn(fixed, traced, x, images):
        kernel, taps, constant = fixed
        products = x @ kernel, x @ (2 * kernel), convolution(images, taps)
        return [epilogue(y, c) for y, c in zip(products, (constant, traced, constant), strict=True)]

    vector = np.full(128, value, np.float32)
    fixed = np.ones((128, 128), "f"), np.ones((2, 2, 32, 128), "f"), vector
    args = vector, np.ones((128, 128), "f"), np.ones((1, 16, 16, 32), "f")
    # Step by step, since XLA may regroup too.
    assert_same(door(fn, fixed)(*args), fn(*jax.tree.map(jnp.asarray, (fixed, *args))))


@for_each_door
def test_no_activation_hides_a_nan(door):
    clip = lambda y: jnp.clip(y, -1, 1)
    activations = (
        jax.nn.relu,
        jax.nn.relu6,
        clip,
        jax.nn.gelu,
        jax.nn.silu,
        jax.nn.sigmoid,
        jnp.tanh,
    )
    fn = lambda kernels, x: [f(x @ w) for f, w in zip(activations, kernels, strict=True)]
    kernels, x = list(normal(len(activations), 128, 128, spread=0.1)), normal(64, 128)
    x[3, 5] = np.nan
    assert_same(door(fn, kernels)(x), jax.jit(fn)(kernels, x))


@pytest.mark.parametrize("name", ["relu", "relu6", "silu"])
def test_called_ops_get_the_fused_gradient_of_a_batch_norm_too(name):
    def with_ops(x, scale, bias):
        y = jprim.batch_norm(x, jnp.zeros(64), jnp.ones(64), scale, bias, training=True)[0]
        return getattr(jprim, name, getattr(jax.nn, name))(y)

    def plain(x, scale, bias):
        centred = x - x.mean((0, 1, 2))
        y = centred * lax.rsqrt(jnp.square(centred).mean((0, 1, 2)) + 1e-5)
        return getattr(jax.nn, name)(y * scale + bias)

    gradients = lambda fn: jax.grad(lambda *args: jnp.square(fn(*args)).sum(), (0, 1, 2))
    args = normal(8, 16, 16, 64), 1 + normal(64) / 8, normal(64)
    called, raised = (compiled(jprim.recompose(gradients(fn)), *args) for fn in (with_ops, plain))
    assert "batch_norm_activation_grad" in harness.kernels_in(raised) & harness.kernels_in(called)
    assert_same(called(*args), jax.jit(gradients(plain))(*args), 1e-3)


WITH_OWN_KERNELS = """
import jax, jax.numpy as jnp, jprim
from jax import lax

@jprim.linear.def_kernel(platform="cpu")
def sevens(x, kernel, bias, **options):
    return jnp.full((*x.shape[:-1], 128), 7.0, x.dtype)

@jprim.conv2d.def_kernel(platform="cpu")
def image_of_sevens(x, kernel, bias, **options):
    return jnp.full_like(x, 7.0)

def conv(w, x):
    image, layout = x.reshape(1, 8, 8, 128), ("NHWC", "HWIO", "NHWC")
    taps = jnp.broadcast_to(w, (3, 3, 128, 128))
    return jax.nn.relu(lax.conv_general_dilated(image, taps, (1, 1), "SAME", None, None, layout))

layers = {
    "alone": lambda w, x: x @ w,
    "with relu": lambda w, x: jax.nn.relu(x @ w),
    "in a scan": lambda w, x: lax.scan(lambda h, _: (jax.nn.relu(h @ w), None), x, None, 4)[0],
    "a convolution": conv,
}
w, x = jnp.ones((128, 128)), jnp.ones((64, 128))
for name, fn in layers.items():
    assert (jax.jit(jprim.recompose(fn))(w, x) == 7).all(), f"recompose, {name}"
    assert (jprim.freeze(fn, w)(x) == 7).all(), f"freeze, {name}"
"""


@pytest.mark.slow
def test_a_users_kernel_runs_where_its_layer_would_be_fused_or_packed():
    # A kernel cannot be taken back, so it gets a process of its own.
    harness.python(WITH_OWN_KERNELS)


@for_each_door
@pytest.mark.parametrize("fn", [jax.nn.gelu, jax.nn.silu, jax.nn.softmax, jax.nn.standardize])
def test_no_kernel_stores_what_xla_fuses_away(door, fn):
    def loss(w, x):
        return (fn(x * w) * x).sum()

    w, x = normal(1024), spec(8192, 1024)
    for program in loss, jax.grad(loss, 1):
        plain = compiled(lambda x, program=program: program(w, x), x)
        ours = compiled(door(program, w), x)
        comparison.assert_memory_within_limit(*map(comparison.temporaries, (ours, plain)))


def test_a_gate_stores_no_gradient_that_is_not_wanted():
    gated, x = jprim.recompose(lambda x, y: jax.nn.silu(x) * y), spec(8192, 1024)
    pullback = lambda x, y, cotangent: jax.vjp(lambda x: gated(x, y), x)[1](cotangent)
    assert comparison.temporaries(compiled(pullback, x, x, x)) < 2**20
