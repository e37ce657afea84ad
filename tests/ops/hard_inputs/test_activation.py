"""The activations at infinities, in the tails, at kinks and in half types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jprim
from tests.ops.test_hard_inputs import HALF_TYPES, INF, NAN, close, f32, slopes

# The value and the slope, far to the left and far to the right. None stands for x itself.
LIMITS = {
    "relu": ((0, None), (0, 1)),
    "relu6": ((0, 6), (0, 0)),
    "elu": ((-1, None), (0, 1)),
    "sigmoid": ((0, 1), (0, 0)),
    "hard_sigmoid": ((0, 1), (0, 0)),
    "soft_sign": ((-1, 1), (0, 0)),
    "silu": ((0, None), (0, 1)),
    "hard_swish": ((0, None), (0, 1)),
}


def derivatives(fn, x):
    """The value, the slope in three ways, and the second derivative, from one program."""

    def evaluate(x):
        forward = jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]
        first = [slopes(fn)(x), forward, slopes(jprim.decompose(fn))(x)]
        return fn(x), jnp.stack(first), slopes(slopes(fn))(x)

    return jax.jit(evaluate)(x)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", LIMITS)
def test_the_ends_of_the_range(name, dtype):
    (left, right), (left_slope, right_slope) = LIMITS[name]
    largest = np.finfo(dtype).max
    far = np.array([largest**0.75, largest, INF], dtype)
    with jax.enable_x64(dtype == "float64"):
        y, first, second = derivatives(getattr(jprim, name), np.r_[-far, far, NAN].astype(dtype))
    close(y, [*[left] * 3, *(far if right is None else [right] * 3), NAN], 0)
    close(first, [[left_slope] * 3 + [right_slope] * 3 + [NAN]] * 3, 0)
    close(np.asarray(second)[:-1], np.zeros(6))


def test_leaky_relu_at_infinity():
    x = f32([-INF, -3e38, 3e38, INF, NAN])
    y, first, _ = derivatives(lambda x: jprim.leaky_relu(x, 0.5), x)
    close(y, [-INF, -1.5e38, 3e38, INF, NAN])
    close(first, [[0.5, 0.5, 1, 1, NAN]] * 3)
    close(jprim.leaky_relu(x, 0), [0, 0, 3e38, INF, NAN])


def test_a_parameter_gets_nothing_from_the_side_that_does_not_use_it():
    x = f32([-2, 200, INF])
    close(slopes(lambda a: jprim.leaky_relu(x, a))(0.1), -2)
    close(slopes(lambda a: jprim.elu(x, a))(1.0), np.expm1(-2))


def test_tails_keep_their_relative_accuracy():
    x = np.float64([-80, -40, -20, -1e-10, 1e-10, 20, 40, 80])
    gate, gate_slope = special.expit(x), special.expit(x) * special.expit(-x)
    truths = {
        jprim.sigmoid: (gate, gate_slope),
        jprim.silu: (x * gate, gate + x * gate_slope),
        jprim.elu: (np.where(x > 0, x, np.expm1(x)), np.exp(np.minimum(x, 0))),
        jprim.soft_sign: (x / (1 + abs(x)), (1 + abs(x)) ** -2),
    }
    for fn, (value, slope) in truths.items():
        y, first, _ = derivatives(fn, f32(x))
        close(y, value, 1e-6)
        close(first, [slope] * 3, 1e-6)
    close(slopes(jprim.soft_sign)(f32([-1e8, 1e15])), [1e-16, 1e-30])


def test_second_derivatives_where_the_exponential_overflows():
    x = f32([-500, -100, 100, 500])
    for fn in (jprim.sigmoid, jprim.silu, jprim.elu, jprim.gelu):
        close(derivatives(fn, x)[2], np.zeros(4), atol=1e-37)


@pytest.mark.parametrize(
    "name", ["relu", "relu6", "leaky_relu", "elu", "hard_sigmoid", "hard_swish", "soft_sign"]
)
def test_kinks_follow_jax(name):
    x = f32([-3, -0.0, 0, 3, 6])
    options = {"alpha": 0.3} if name == "elu" else {}
    _, first, _ = derivatives(lambda x: getattr(jprim, name)(x, **options), x)
    close(first, [slopes(lambda x: getattr(jax.nn, name)(x, **options))(x)] * 3)


@pytest.mark.parametrize("fn", [jprim.relu, jprim.relu6, jprim.hard_sigmoid])
def test_a_flat_part_stops_an_infinite_cotangent(fn):
    close(slopes(lambda x: jnp.sqrt(fn(x)))(f32([-5])), [0])


def test_swiglu_does_not_overflow_inside():
    x, y = f32([-INF, -200, -60, 0.5]), f32([3e38, 3e38, 1e30, 3e38])
    close(jprim.swiglu(x, y)[2:], [-60e30 * special.expit(-60), 1.5e38 * special.expit(0.5)])
    dx, dy = jax.grad(lambda *a: 1e20 * jprim.swiglu(*a)[:3].sum(), (0, 1))(x, y)
    close(dx, [0, 0, -59e50 * special.expit(-60), 0])
    close(dy, [0, 0, -60e20 * special.expit(-60), 0])
    # The gated half, -4e-8, is below float16's range.
    close(jprim.swiglu(np.float16([-20, 6e4])), [-12e5 * special.expit(-20)], 2**-11)


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_a_shared_parameters_gradient_is_summed_in_float32(dtype):
    x, parameter = jnp.full(4096, -1, dtype), jnp.ones((), dtype)
    close(slopes(lambda a: jprim.leaky_relu(x, a))(parameter), -4096, 0)
    close(slopes(lambda a: jprim.elu(x, a))(parameter), 4096 * np.expm1(-1), 2**-8)
    assert jprim.leaky_relu(x, np.float32(0.1)).dtype == dtype


@pytest.mark.parametrize("name", [*LIMITS, "leaky_relu"])
def test_integers_give_what_floats_do(name):
    # Adding 3 to the largest, or negating the smallest, would wrap.
    x = np.int8([-128, -2, 0, 5, 127])
    y = getattr(jprim, name)(x)
    assert y.dtype == (np.int8 if name == "relu" else np.float32)
    close(y, getattr(jax.nn, name)(f32(x)))


def test_swiglu_halves_a_symbolic_size_that_is_known_to_be_even():
    even, unknown = (
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
        for shape in ("b, 2 * n", "b, n")
    )
    fn = jax.jit(jax.value_and_grad(lambda x: jprim.swiglu(x).sum()))
    x = f32([[0, 30, 5, 2]])
    total, dx = jax.export.export(fn)(even).call(x)
    close(total, 60)
    close(dx, [[2.5, 2, 0, 30]])
    with pytest.raises(ValueError, match=r"^swiglu: .* write it as 2 \* a symbol"):
        jax.eval_shape(fn, unknown)
