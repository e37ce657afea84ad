"""Transposed convolutions, and the convolutions that a backward pass is made of."""

from functools import partial

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests import harness
from tests.passes.recompose.programs import assert_same, check, evaluated, filled, with_gradient

CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")


def spec(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def general(x, kernel, strides=(1, 1), padding=((1, 1), (1, 1)), layout=CHANNELS_LAST, **options):
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=layout, **options
    )


def linen(layer, x):
    return layer.apply, jax.eval_shape(layer.init, jax.random.key(0), x), x


def equinox(make, x):
    layer = eqx.filter_eval_shape(make, key=jax.random.key(0))
    return lambda layer, x: jax.vmap(layer)(x), layer, x


def transposed(strides, padding, **options):
    return partial(lax.conv_transpose, strides=strides, padding=padding, **options)


X, KERNEL = spec(2, 4, 3, 4), spec(3, 2, 4, 4)
TRANSPOSED = {
    "lax": lambda: (transposed((2, 2), "SAME"), X, spec(3, 4, 4, 5)),
    "lax, transpose_kernel": lambda: (
        transposed((2, 1), "VALID", transpose_kernel=True),
        X,
        spec(3, 2, 5, 4),
    ),
    "stride over the taps": lambda: (transposed((4,), "VALID"), spec(2, 3, 4), spec(2, 4, 3)),
    "dilated, uneven": lambda: (
        transposed((2, 3), [(0, 5), (1, 0)], rhs_dilation=(2, 1)),
        X,
        KERNEL,
    ),
    "time first": lambda: (
        transposed((2,), "SAME", dimension_numbers=("HNC", "OHI", "NCH")),
        spec(5, 2, 4),
        spec(3, 3, 4),
    ),
    "Flax": lambda: linen(nn.ConvTranspose(5, (3, 3), (2, 2)), X),
    "Flax, 3-d": lambda: linen(nn.ConvTranspose(2, (2, 2, 2), (2, 1, 2), transpose_kernel=True), X),
    "Equinox": lambda: equinox(partial(eqx.nn.ConvTranspose2d, 4, 6, 3, 2, 1, 1, groups=2), X),
}


@pytest.mark.parametrize("name", TRANSPOSED)
def test_a_transposed_convolution_is_raised_on_either_side_of_grad(name):
    fn, *args = TRANSPOSED[name]()
    args = filled(args)
    op = f"conv_transpose{max(x.ndim for x in jax.tree.leaves(args[:-1] or args)) - 2}d"
    plain = with_gradient(fn)
    inside, outside = with_gradient(jprim.recompose(fn)), jprim.recompose(plain)
    wanted, *results = evaluated(lambda *xs: (plain(*xs), inside(*xs), outside(*xs)), *args)
    for raised, result in zip((inside, outside), results, strict=True):
        assert_same(result, wanted)
        names = harness.primitives_in(jax.make_jaxpr(raised)(*args))
        assert [name for name in names if "conv_" in name] == [f"jprim.{op}", f"jprim.{op}_grad"]
    # The bias went into the op.
    assert "add" not in harness.primitives_in(jax.make_jaxpr(jprim.recompose(fn))(*args))


NEAR_MISSES = {
    "a stride on both sides": {"strides": (2, 1)},
    "more padding than the kernel spans": {"padding": [(3, 0), (0, 0)]},
    "an end that no stride explains": {"padding": [(0, 4), (0, 0)]},
    "groups of the batch": {"batch_group_count": 2},
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_it_is(name):
    fn = partial(general, lhs_dilation=(2, 2), **NEAR_MISSES[name])
    assert harness.ops_in(jprim.recompose(fn), X, KERNEL) == []


def kernel_gradient(layer, x, kernel):
    """A function of `x` and a cotangent in which the layer itself does not run, and their types."""

    def gradient(x, grad):
        return jax.linear_transpose(partial(layer, x), kernel)(grad)

    return gradient, x, jax.eval_shape(layer, x, kernel)


LAYERS = {
    "strided": (partial(general, strides=(2, 3), padding="SAME"), spec(2, 6, 7, 4), KERNEL),
    "dilated groups": (
        partial(general, rhs_dilation=(2, 1), feature_group_count=2),
        X,
        spec(2, 2, 2, 6),
    ),
    "channels first": (partial(general, layout=("NCHW", "OIHW", "NCHW")), X, spec(5, 4, 3, 3)),
    "batch last": (partial(general, layout=("HWCN", "HWIO", "HWCN")), spec(5, 4, 4, 2), KERNEL),
}


@pytest.mark.parametrize("is_mapped", [False, True], ids=["whole", "per example"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_kernel_gradient_is_no_layer(name, is_mapped):
    fn, *args = kernel_gradient(*LAYERS[name])
    if is_mapped:
        fn, args = jax.vmap(fn), [spec(3, *x.shape) for x in args]
    assert check(fn, *filled(args)) == ["conv2d_grad"]


def test_a_raised_kernel_gradient_has_gradients():
    fn, *args = kernel_gradient(*LAYERS["strided"])
    args = filled(args)
    both = lambda *xs: (with_gradient(jprim.recompose(fn))(*xs), with_gradient(fn)(*xs))
    assert_same(*evaluated(both, *args))


@pytest.mark.parametrize(
    "options", [{"lhs_dilation": (2, 2)}, {"padding": [(-1, 0), (0, 0)]}], ids=str
)
def test_the_kernel_gradient_of_another_layer_stays_as_it_is(options):
    fn, *args = kernel_gradient(partial(general, **options), X, KERNEL)
    assert harness.ops_in(jprim.recompose(fn), *args) == []


def test_a_layer_with_more_taps_than_outputs_is_a_layer():
    fn = partial(general, strides=(3, 2), padding="VALID")
    assert check(fn, *filled([X, KERNEL])) == ["conv2d"]


def loss(kernels, x, groups=1):
    x = jnp.tanh(general(x, kernels[0]))
    x = jnp.tanh(general(x, kernels[1], strides=(2, 2), feature_group_count=groups))
    return jnp.mean(general(x, kernels[2]) ** 2)


def per_example(groups):
    return jax.vmap(jax.grad(partial(loss, groups=groups)), (None, 0))


def cnn(width, groups):
    return [spec(3, 3, 3, width), spec(3, 3, width // groups, 2 * width), spec(3, 3, 2 * width, 8)]


def test_gradients_for_each_example():
    ops = check(per_example(1), *filled([cnn(2, 1), spec(3, 1, 6, 6, 3)]))
    assert ops.count("conv2d") == 3 and set(ops) == {"conv2d", "conv2d_grad"}


def scanned(kernels, x):
    step = lambda x, kernel: (general(x, kernel, strides=(2, 2)).repeat(2, 1).repeat(2, 2), None)
    return jnp.sum(lax.scan(step, x, kernels)[0] ** 2)


def test_a_backward_pass_in_a_loop_of_its_own_joins_its_op():
    ops = check(jax.grad(scanned, (0, 1)), *filled([spec(2, 3, 3, 2, 2), spec(2, 4, 4, 2)]))
    assert sorted(ops) == ["conv2d", "conv2d_grad"]


PROGRAMS = {
    "per example": (per_example(1), cnn(32, 1), spec(128, 1, 32, 32, 3)),
    "per example, depthwise": (per_example(32), cnn(32, 32), spec(32, 1, 32, 32, 3)),
    "in a loop": (jax.grad(scanned, (0, 1)), spec(3, 3, 3, 512, 512), spec(8, 16, 16, 512)),
}


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.slow
def test_a_backward_pass_takes_no_more_memory(name):
    fn, *args = PROGRAMS[name]
    ours, plain = (jax.jit(f).lower(*args).compile() for f in (jprim.recompose(fn), fn))
    assert "conv_kernel_grad" in harness.kernels_in(ours)
    used, allowed = (x.memory_analysis().temp_size_in_bytes for x in (ours, plain))
    assert used <= 1.25 * allowed + 8e6
