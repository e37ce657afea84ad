"""Winograd's algorithm differs from the direct sum only by rounding, whatever the data."""

import functools

import jax
import numpy as np
import pytest

import jprim
from jprim.kernels.cpu import convolution, layers, library
from jprim.ops.convolution import plan_of
from jprim.ops.fused import as_panels
from tests import harness

# A result's error, over the sum of its terms' magnitudes. So zeros are exact, and signs are kept.
BOUND, ORDINARY_BOUND = 1e-4, 1e-5


class Operands:
    """Ordinary data, for a case to spoil. `images` are the input and the output's gradient."""

    def __init__(self, shape, outputs, padding):
        self.rng = np.random.default_rng(0)
        batch, height, width, inputs = shape
        sizes = (n + sum(pair) - 2 for n, pair in zip((height, width), padding, strict=True))
        self.x = self.rng.standard_normal(shape, np.float32)
        self.dy = self.rng.standard_normal((batch, *sizes, outputs), np.float32)
        self.kernel = self.rng.standard_normal((3, 3, inputs, outputs), np.float32)
        self.images = self.x, self.dy
        self.arrays = self.x, self.kernel, self.dy

    def thin(self, array, share):
        array *= self.rng.random(array.shape) < share


CASES = {}


def case(spoil):
    CASES[spoil.__name__] = spoil
    return spoil


@case
def ordinary(o):
    pass


@case
def after_relu(o):
    o.x[o.x < 0] = 0
    o.thin(o.dy, 0.5)


@case
def few_positive_pixels(o):
    for array in o.arrays:
        np.abs(array, out=array)
    for image in o.images:
        o.thin(image, 0.002)


@case
def sparse_input(o):
    o.thin(o.x, 0.05)


@case
def sparse_gradient(o):
    o.thin(o.dy, 0.05)


@case
def rare_channels(o):
    for image in o.images:
        o.thin(image[..., ::3], 0.002)


@case
def one_rare_channel(o):
    for image in o.images:
        o.thin(image[..., 5], 0.02)


@case
def masked_kernel(o):
    o.kernel[2] = 0
    o.x[:, 10:] = -9999
    o.dy[:, 10:] = 0


@case
def faint_taps(o):
    o.kernel[:, 0, :, ::7] *= 1e-12
    for image in o.images:
        image[:, :, ::5] *= 1e6


@case
def identity_kernel(o):
    o.kernel[:] = 0
    o.kernel[1, 1] = np.eye(*o.kernel.shape[2:])
    o.x[o.x < 0] = 0


@case
def taps_that_meet_only_padding(o):
    o.kernel[1:] = 0


@case
def huge_pixels(o):
    for image in o.images:
        for power in range(1, 9):
            image[power % len(image), 2 * power - 1, 2 * power] *= 10.0**power
    o.thin(o.dy, 0.7)


@case
def huge_elements(o):
    for image in o.images:
        image.flat[o.rng.integers(image.size, size=24)] *= np.logspace(1, 12, 24)


@case
def huge_channel_that_one_tap_reads(o):
    for image in o.images:
        image[:, ::4, ::3, 2] *= 1e7
    o.kernel[:2, :, 2] = o.kernel[:2, :, :, 2] = 0


@case
def huge_pixels_that_cancel_across_channels(o):
    o.kernel -= o.kernel.mean(2, keepdims=True)
    o.x[:, 7, 7] = 1e8


@case
def checkerboards(o):
    for parity, image in enumerate(o.images):
        image[:, np.indices(image.shape[1:3]).sum(0) % 2 == parity] = 0


@case
def tails_that_underflow(o):
    for array in o.arrays:
        np.abs(array, out=array)
    for image in o.images:
        image *= np.logspace(-15, -37, image.shape[2])[:, None]
    o.kernel *= 1e-4


@case
def tiny_gradient(o):
    o.dy *= 1e-25
    o.dy[:, 9:] = 0
    o.x[:, 10:] *= 1e6


@case
def transforms_that_overflow(o):
    o.x *= 3e37
    o.kernel *= 1e-30
    o.dy *= 1e-30


@case
def infinities(o):
    for image in o.images:
        image[0, 0, 0, 0], image[1, 9, 9, 1], image[1, -1, 4, 2] = np.inf, np.nan, -np.inf
        image[..., 3] = 0


@case
def infinities_among_zeros(o):
    o.thin(o.x, 0.05)
    infinities(o)


def direct_sums(x, kernel, dy, padding):
    """The result and both gradients in float64. The padding has no terms."""
    y, dx, dkernel = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(kernel)
    for tap in np.ndindex(3, 3):
        own, other = [slice(None)], [slice(None)]
        for axis, (place, (before, _)) in enumerate(zip(tap, padding, strict=True), 1):
            shift = place - before
            begin, end = max(0, -shift), min(dy.shape[axis], x.shape[axis] - shift)
            own.append(slice(begin, end))
            other.append(slice(begin + shift, end + shift))
        with np.errstate(invalid="ignore"):
            y[*own] += x[*other] @ kernel[tap]
            dx[*other] += dy[*own] @ kernel[tap].T
            dkernel[tap] = np.tensordot(x[*other], dy[*own], [(0, 1, 2)] * 2)
    return y, dx, dkernel


@functools.cache
def compiled(shape, outputs, padding):
    def sums(x, kernel, dy):
        y, pullback = jax.vjp(functools.partial(jprim.conv2d, padding=padding), x, kernel)
        options = {"stride": 1, "padding": padding, "dilation": 1, "groups": 1, "channel_axis": -1}
        conv = convolution.Convolution.of(kernel, plan_of(2, x, kernel, **options))
        panels = as_panels(kernel.reshape(-1, outputs), library.panel())
        packed = conv.fused(
            x[:, None], layers.Epilogue(), layers.Weights(panels, outputs, "panels")
        )
        return y, *pullback(dy), packed[:, 0]

    program = jax.jit(sums).lower(*Operands(shape, outputs, padding).arrays).compile()
    ends = "", "_input_grad", "_kernel_grad"
    assert harness.kernels_in(program) == {f"conv_winograd{end}" for end in ends}
    return program


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    "shape, outputs, padding",
    [
        pytest.param((2, 18, 21, 19), 43, ((1, 1), (1, 1)), id="small"),
        pytest.param(
            (3, 38, 41, 16), 16, ((0, 2), (3, 0)), id="in parts", marks=pytest.mark.thorough
        ),
        pytest.param((2, 22, 23, 139), 70, ((0, 0), (1, 1)), id="wide", marks=pytest.mark.thorough),
    ],
)
def test_an_error_is_bounded_by_the_terms_of_its_own_sum(name, shape, outputs, padding):
    operands = Operands(shape, outputs, padding)
    CASES[name](operands)
    arrays = harness.as_float64(operands.arrays)
    exact, magnitudes = direct_sums(*arrays, padding), direct_sums(*map(abs, arrays), padding)
    bound = ORDINARY_BOUND if name in ("ordinary", "after_relu") else BOUND
    results = compiled(shape, outputs, padding)(*operands.arrays)
    for result, i in zip(map(np.asarray, results), (0, 1, 2, 0), strict=True):
        finite = np.isfinite(exact[i])
        np.testing.assert_array_equal(result[~finite], exact[i][~finite])
        result, wanted, terms = result[finite], exact[i][finite], magnitudes[i][finite]
        # XLA flushes each term below 2^-126 to zero.
        assert np.all(abs(result - wanted) <= bound * terms + 1e-34 * (terms > 0))
        assert np.all(result[wanted == terms] >= 0)
