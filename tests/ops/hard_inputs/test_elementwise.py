"""The elementwise ops at infinities, ties and the edges of their types."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests.ops.test_dtypes import type_of
from tests.ops.test_hard_inputs import HALF_TYPES, INF, NAN, close, f32, slopes


def gradients(fn, *operands):
    return jax.jit(jax.grad(lambda *a: fn(*a).sum(), range(len(operands))))(*operands)


def test_types_follow_jax_numpy():
    operands = [*(np.ones(2, t) for t in (bool, np.uint8, np.int32, jnp.bfloat16)), 2, 2.0]
    for name, count in (("square", 1), ("reciprocal", 1), ("clip", 2), ("heaviside", 2)):
        for args in itertools.product(operands, repeat=count):
            ours, theirs = (type_of(getattr(library, name), *args) for library in (jprim, jnp))
            assert ours[0] == theirs[0], (name, args)
    assert type_of(jprim.clip, 2, 0, 1.5) == type_of(jnp.clip, 2, 0, 1.5)


def test_powers_of_complex_numbers():
    z = np.complex64([1 + 2j, 3 - 1j])
    for ours, theirs in ((jprim.square, jnp.square), (jprim.reciprocal, jnp.reciprocal)):
        np.testing.assert_allclose(ours(z), theirs(z), 1e-6)
        a, b = (slopes(lambda z, f=f: f(z).imag)(z) for f in (ours, theirs))
        np.testing.assert_allclose(a, b, 1e-6)


def test_the_slopes_of_powers_do_not_leave_the_range_inside():
    x, cotangent = f32([1e-25, 1e25, 1e-25, INF]), f32([1e-20, 1e30, 0, 1])
    close(jax.vjp(jprim.reciprocal, x)[1](cotangent)[0], [-1e30, -1e-20, 0, 0])
    close(jprim.reciprocal(f32([0.0, -0.0, INF, NAN])), [INF, -INF, 0, NAN])
    x, cotangent = np.float16([2**-10, 6e4]), np.float16([2**-10, 2**-10])
    close(jax.vjp(jprim.reciprocal, x)[1](cotangent)[0][0], -1024)
    close(jax.vjp(jprim.square, x)[1](cotangent)[0][1], 12e4 / 1024)


def test_clip_keeps_infinities_and_nan():
    x = f32([-INF, INF, NAN])
    close(jprim.clip(x, 0), [0, INF, NAN])
    close(jprim.clip(x, max=0), [-INF, 0, NAN])
    close(jprim.clip(x, NAN, 1), [NAN] * 3)
    close(slopes(lambda x: jprim.clip(x, 0))(x), [0, 1, NAN])


def test_clip_shares_ties_as_jax_does():
    operands = f32([-1, 0, 1, 2, 3, 1]), f32([0, 0, 0, 0, 0, 1]), f32([2, 2, 2, 2, 2, 1])
    close(gradients(jprim.clip, *operands), gradients(jnp.clip, *operands))


def test_clip_stops_an_infinite_cotangent():
    close(slopes(lambda x: jnp.sqrt(jprim.clip(x, 0, 9)))(f32([-1, 4])), [0, 0.25])


def test_clip_does_not_wrap_a_bound_into_a_narrow_type():
    x = np.uint8([0, 100, 255])
    for clip in (jprim.clip, jax.jit(jprim.clip)):
        np.testing.assert_array_equal(clip(x, -1, 300), x, strict=True)
    close(jprim.clip(np.uint32([0, 2**32 - 1]), -1), [0, 2**32 - 1], 0)
    close(jprim.clip(np.int32([-(2**31), 2**24 + 1]), 0), [0, 2**24 + 1], 0)


def test_heaviside_takes_y_only_at_zero():
    x, y = f32([-INF, -1e-30, -0.0, 0, INF, NAN]), f32([NAN, INF, 0.25, 0.5, NAN, 1])
    close(jprim.heaviside(x, y), [0, 0, 0.25, 0.5, 1, NAN])
    close(gradients(jprim.heaviside, x, y), [[0, 0, 0, 0, 0, NAN], [0, 0, 1, 1, 0, 0]])


def test_masked_fill_hides_what_is_masked():
    x, mask = f32([NAN, INF, 4]), np.array([True, True, False])
    close(jprim.masked_fill(x, mask, 0), [0, 0, 4])
    close(slopes(lambda x: jnp.sqrt(jprim.masked_fill(x, mask, 0)))(x), [0, 0, 0.25])


@pytest.mark.parametrize("value", [256, -1, 0.5, NAN, 2**32 + 1, 2**70, np.int64([1, 2**32 + 1])])
def test_masked_fill_refuses_a_value_that_an_integer_cannot_hold(value):
    with pytest.raises(ValueError, match=r"^masked_fill: value holds .* from 0 to 255"):
        jprim.masked_fill(np.uint8([1, 2]), np.array([True, False]), value)


def test_masked_fill_keeps_the_type_of_x():
    mask = np.array([True, False])
    integers = [(np.uint32, 2**32 - 1), (np.int32, 2.0**24 + 1), (np.int8, jnp.bfloat16(-3))]
    for dtype, value in [*integers, (bool, False), (jnp.bfloat16, f32(2))]:
        filled = jprim.masked_fill(np.ones(2, dtype), mask, value)
        assert (filled.dtype, filled.tolist()) == (dtype, [value, 1])


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_broadcast_operands_gradient_is_summed_in_float32(dtype):
    zeros, mask = jnp.zeros(4096, dtype), np.ones(4096, bool)
    for fn in (
        lambda a: jprim.clip(zeros, a),
        lambda a: jprim.clip(a, zeros),
        lambda a: jprim.heaviside(zeros, a),
        lambda a: jprim.masked_fill(zeros, mask, a),
        lambda a: jprim.masked_fill(a, ~mask, 0),
        lambda a: jprim.lerp(zeros, a, 1),
    ):
        close(jax.jit(slopes(fn))(jnp.ones((), dtype)), 4096, 0)


def test_lerp_is_exact_at_its_ends():
    x, y = f32([1e8, 1, INF, 2, -3e38]), f32([1, 1e8, 2, -INF, 3e38])
    close(jprim.lerp(x, y, 0), x, 0)
    close(jprim.lerp(x, y, 1), y, 0)


def test_lerp_neither_overflows_nor_cancels():
    x, y = f32([-3e38, -INF, 1, INF, NAN]), f32([3e38, 1, INF, INF, 1])
    close(jprim.lerp(x, y, 0.25), [-1.5e38, -INF, INF, INF, NAN])
    close(jax.jvp(lambda x: jprim.lerp(x, y, 0.25), (x,), (np.ones_like(x),))[1], [0.75] * 5)
    close(jprim.lerp(np.float16([-6e4]), np.float16([6e4]), 0.75), [3e4])
    close(jprim.lerp(np.uint8([200]), np.uint8([100]), 0.5), [150])
    close(jprim.lerp(f32([9000.1, 3e38]), f32([9000.1, 3e38]), 1e6), f32([9000.1, 3e38]), 0)
    close(jprim.lerp(f32([0, 1e8]), f32([1, 0]), f32([1e-20, 1 - 2**-24])), [1e-20, 1e8 / 2**24])
    assert np.isnan(jprim.lerp(1, 2, NAN))


def test_lerp_between_equal_ends_is_within_an_ulp():
    x, weight = np.random.default_rng(0).random((2, 4096), np.float32)
    np.testing.assert_array_max_ulp(np.asarray(jprim.lerp(x, x, weight)), x, 1)


def test_lerp_has_its_slopes_at_the_ends_too():
    weight = f32([0, 1])
    close(gradients(jprim.lerp, f32([2, 2]), f32([7, 7]), weight), [1 - weight, weight, [5, 5]])
