"""The convolution kernels on shapes far from an image model's: values, memory, and who runs."""

from functools import partial

import jax
import numpy as np
import pytest
from jax import lax

import jprim
from tests import harness
from tests.ops.cases import convolution


def spec(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def with_gradients(fn):
    def evaluate(grad, *operands):
        y, pullback = jax.vjp(fn, *operands)
        return y, pullback(grad)

    return evaluate


# x, the kernel, the options, and whether the depthwise kernel is the one.
SHAPES = {
    "a filter bank": ((2, 3000, 2), (500, 1, 66), {"groups": 2, "stride": 20}, False),
    "taps cut by a block": ((1, 9, 70, 15), (2, 40, 15, 3), {"padding": "SAME"}, False),
    "more taps than pixels": ((3, 45, 6), (151, 3, 4), {"padding": "SAME", "groups": 2}, False),
    "gaps between windows": ((2, 2500, 3), (3, 3, 5), {"stride": 7, "dilation": 2}, False),
    "3 outputs for each": ((2, 9, 11, 13), (3, 3, 1, 39), {"groups": 13, "padding": 1}, True),
    **{
        f"a window of {taps} that slides by {stride}": (
            (2, 4, length, 19),
            (2, taps, 1, 19),
            {"groups": 19, "stride": stride, "padding": [(2, 0), (taps + 1, 2)]},
            True,
        )
        for taps, stride, length in [(3, 1, 300), (3, 2, 21), (5, 1, 2), (5, 2, 40), (7, 1, 13)]
    },
    "31 outputs for each": ((1, 600, 3), (5, 1, 93), {"groups": 3, "stride": 2}, True),
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_convolution_and_its_transpose(name):
    x_shape, kernel_shape, options, is_depthwise = SHAPES[name]
    rank, rng = len(kernel_shape) - 2, np.random.default_rng(0)
    conv = partial(getattr(jprim, f"conv{rank}d"), **options)
    y_shape = jax.eval_shape(conv, spec(*x_shape), spec(*kernel_shape)).shape
    transpose = partial(getattr(jprim, f"conv_transpose{rank}d"), **options)
    # The input that ends with the last window.
    x_shape = jax.eval_shape(transpose, spec(*y_shape), spec(*kernel_shape)).shape
    x, kernel, y = (rng.normal(size=shape) for shape in (x_shape, kernel_shape, y_shape))

    def both(x, kernel, y):
        return with_gradients(conv)(y, x, kernel), with_gradients(transpose)(x, y, kernel)

    with jprim.implementation("native"):
        results, kernels = harness.run(both, *map(np.float32, (x, kernel, y)))
    assert len(kernels) == (4 if is_depthwise else 6)
    assert all(("depthwise" in kernel) == is_depthwise for kernel in kernels)

    forward = convolution.conv(x, kernel, **options)
    back = convolution.conv_transpose(y, kernel, **options)
    with jax.enable_x64():
        kernel_grad = jax.jit(with_gradients(conv))(y, x, kernel)[1][1]
    wanted = (forward, (back, kernel_grad)), (back, (forward, kernel_grad))
    harness.assert_close_to_scale(results, jax.tree.map(np.asarray, wanted))


def test_kernels_pass_over_padding_that_meets_an_infinity():
    x, ones = np.float32([[[2], [3]]]), np.ones((3, 1, 1), np.float32)
    conv = with_gradients(partial(jprim.conv1d, padding=1))
    with jprim.implementation("native"):
        y, _ = conv(x, x, ones * np.float32([np.inf, 1, 1])[:, None, None])
        _, (_, kernel_grad) = conv(np.float32([[[np.inf], [1]]]), x, ones)
    assert y.ravel().tolist() == [5, np.inf]
    assert kernel_grad.ravel().tolist() == [2, np.inf, np.inf]


def temporaries(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes, harness.kernels_in(compiled)


LAYOUTS = {1: ("NCH", "OIH", "NCH"), -1: ("NHC", "HIO", "NHC")}
# x, the kernel, the stride, the groups and the channel axis.
LARGE = {
    "256 outputs for each input": (spec(2, 2, 160000), spec(512, 1, 512), 256, 2, 1),
    "8 outputs for each input": (spec(8, 20000, 32), spec(9, 1, 256), 8, 32, -1),
    "2 outputs for each input": (spec(8, 20000, 32), spec(3, 1, 64), 1, 32, -1),
    "few channels, padded": (spec(8, 100000, 12), spec(5, 12, 4), 4, 1, -1),
}


@pytest.mark.parametrize("name", LARGE)
def test_kernels_take_no_more_memory_than_xla(name):
    x, kernel, stride, groups, channel_axis = LARGE[name]
    options = {"stride": stride, "padding": "SAME", "groups": groups, "channel_axis": channel_axis}
    ours = partial(jprim.conv1d, **options)

    def plain(x, kernel):
        layout = LAYOUTS[channel_axis]
        return lax.conv_general_dilated(x, kernel, [stride], "SAME", None, None, layout, groups)

    grad = jax.eval_shape(plain, x, kernel)
    for transformed, args in [(lambda fn: fn, (x, kernel)), (with_gradients, (grad, x, kernel))]:
        used, kernels = temporaries(transformed(ours), *args)
        assert kernels
        assert used <= 1.25 * temporaries(transformed(plain), *args)[0] + 8e6


@pytest.mark.parametrize(
    "op, x, kernel, stride, implementation",
    [
        (jprim.conv2d, spec(8, 32, 32, 64), spec(3, 3, 64, 1), 1, "decomposition"),
        (jprim.conv2d, spec(1, 7, 7, 64), spec(7, 7, 64, 64), 1, "decomposition"),
        (jprim.conv2d, spec(8, 32, 32, 1), spec(3, 3, 1, 4), 1, "native"),
        (jprim.conv_transpose2d, spec(8, 32, 32, 64), spec(3, 3, 1, 64), 1, "decomposition"),
        (jprim.conv_transpose2d, spec(8, 32, 32, 64), spec(4, 4, 1, 64), 2, "native"),
    ],
)
def test_a_thin_product_is_left_to_xla(op, x, kernel, stride, implementation):
    (row,) = jprim.explain(partial(op, stride=stride), x, kernel).rows
    assert row.implementation == implementation
