"""Convolution and pooling on inputs that break simpler versions of them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jprim
from tests import harness
from tests.harness import assert_close
from tests.ops.cases import convolution, pooling

HALF_TYPES = pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])


def column(values, dtype=np.float32):
    return np.array(values, dtype)[:, None]


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def gradients_of_sum(fn, *operands):
    total = lambda *a: fn(*a).astype(jnp.float32).sum()
    return jax.jit(jax.grad(total, range(len(operands))))(*operands)


def with_gradients(fn):
    def evaluate(*operands):
        y, pullback = jax.vjp(fn, *operands)
        return y, pullback(jnp.cos(y))

    return jax.jit(evaluate)


# Half types


@HALF_TYPES
def test_conv_accumulates_in_float32(dtype):
    ones = partial(np.ones, dtype=dtype)
    assert jprim.conv1d(ones((64, 64)), ones((64, 64, 1))) == 4096
    _, kernel, bias = gradients_of_sum(jprim.conv1d, ones((4, 1024, 1)), ones((1, 1, 1)), ones(1))
    assert kernel == bias == 4096
    assert gradients_of_sum(jprim.conv1d, ones((1, 1)), ones((1, 1, 4096)))[0] == 4096


def test_conv_rounds_after_the_bias():
    x, kernel, bias = np.float16([[300]]), np.float16([[[300]]]), np.float16([-60000])
    assert jprim.conv1d(x, kernel, bias) == 30000


@HALF_TYPES
def test_conv_and_its_gradients_keep_half_operands(dtype):
    fn = jprim.decompose(jax.value_and_grad(lambda *a: jprim.conv2d(*a).sum(), (0, 1)))
    jaxpr = jax.make_jaxpr(fn)(np.ones((1, 4, 4, 2), dtype), np.ones((3, 3, 2, 2), dtype))
    products = [e for e in jaxpr.eqns if e.primitive.name == "conv_general_dilated"]
    types = [[v.aval.dtype for v in (*e.invars, *e.outvars)] for e in products]
    assert types == [[dtype, dtype, jnp.float32]] * 3


@HALF_TYPES
def test_half_averages_neither_overflow_nor_stall(dtype):
    x = np.full((65, 65, 1), 49152, dtype)
    assert jprim.avg_pool2d(x, 65) == 49152
    assert (jprim.adaptive_avg_pool2d(x, (1, 2)) == 49152).all()


def test_pool_gradients_sum_overlapping_windows_in_float32():
    x = np.zeros((1023, 1), jnp.bfloat16)
    x[511] = 1
    assert gradients_of_sum(partial(jprim.max_pool1d, window=512, stride=1), x)[0][511] == 512
    assert gradients_of_sum(partial(jprim.avg_pool1d, window=512, stride=1), x)[0][511] == 1
    repeated = partial(jprim.adaptive_avg_pool2d, output_size=(1024, 1))
    assert gradients_of_sum(repeated, x[:1, None])[0] == 1024


# Infinities, NaN and ties


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_max_pool_keeps_nan_and_minus_infinity(dtype):
    x = column([-np.inf, np.nan, 1, 1, np.nan, -np.inf, -np.inf, np.inf], dtype)
    y = jprim.max_pool1d(x, 2, padding=1)
    np.testing.assert_array_equal(np.float32(y), column([-np.inf, np.nan, np.nan, -np.inf, np.inf]))


def test_a_large_max_pool_keeps_nan():
    x = normal(2, 64, 64, 32)
    x.flat[::1001] = np.nan
    for window in (2, 64):
        np.testing.assert_array_equal(jprim.max_pool2d(x, window), pooling.max_pool(2, x, window))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.bool_, jnp.float8_e4m3fn])
def test_padding_is_never_the_maximum(dtype):
    x = column([-128, 0, -96]).astype(np.int32).astype(dtype)
    y = jprim.max_pool1d(x, 2, padding=1)
    assert y.dtype == dtype
    np.testing.assert_array_equal(np.float32(y), pooling.max_pool(1, np.float32(x), 2, padding=1))


def test_the_first_of_equal_maxima_gets_the_derivative_in_both_modes():
    x = np.float32([[0, 1], [1, 1]])[..., None]
    for derivative in (jax.jacfwd, jax.jacrev):
        slopes = derivative(partial(jprim.max_pool2d, window=2))(x)
        np.testing.assert_array_equal(slopes.ravel(), [0, 1, 0, 0])


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_one_element_spoils_only_its_own_windows(bad):
    x = normal(7, 7, 1)
    x[0, 0] = x[6, 3] = bad
    assert_close(jprim.adaptive_avg_pool2d(x, (5, 3)), pooling.adaptive_avg_pool2d(x, (5, 3)))
    assert_close(jprim.avg_pool2d(x, 2, stride=1), pooling.avg_pool(2, x, 2, stride=1))


def test_nan_that_no_window_reads_reaches_nothing():
    x, kernel = column([1, 2, np.nan, 3, 4, np.nan]), np.ones((2, 1, 1), np.float32)
    y, (x_grad, kernel_grad) = with_gradients(partial(jprim.conv1d, stride=3))(x, kernel)
    a, b = np.cos([3, 7])
    assert_close((y, x_grad), (column([3, 7]), column([a, a, 0, b, b, 0])))
    assert_close(kernel_grad.ravel(), np.array([a + 3 * b, 2 * a + 4 * b]))
    for pool, slopes in ((jprim.max_pool1d, [0, 1, 0]), (jprim.avg_pool1d, [0.5, 0.5, 0])):
        assert_close(gradients_of_sum(partial(pool, window=2, stride=3), x), column(slopes * 2))


def test_nan_stays_in_its_group():
    x, kernel = np.float32([[np.nan, 2]]), np.float32([[[np.nan, 3]]])
    results = jax.tree.leaves(with_gradients(partial(jprim.conv1d, groups=2))(x, kernel))
    assert_close([r.ravel()[1] for r in results], [6, 3 * np.cos(6), 2 * np.cos(6)])


# Integers and sizes


def test_integers():
    x = column([200, 250, 255], np.uint8)
    assert_close(jprim.avg_pool1d(x, 3), column([235]))
    assert_close(jprim.adaptive_avg_pool2d(x[None], (1, 2)), column([225, 252.5])[None])
    assert jprim.conv1d(column([2**24, 1], np.int32), np.ones((2, 1, 1), np.int32)) == 2**24 + 1
    either = jprim.conv1d(column([1, 1, 0, 0], bool), np.ones((2, 1, 1), bool))
    assert either.dtype == bool and either.ravel().tolist() == [True, True, False]


@pytest.mark.parametrize(
    "types",
    [
        ("bfloat16", "float32", "bfloat16"),
        ("float16", "float16", "float32"),
        ("uint8", "bfloat16", "bfloat16"),
        ("complex64", "float32", "float32"),
    ],
)
def test_conv_promotes_mixed_types(types):
    shapes = [(3, 2), (2, 2, 1), (1,)]
    x, kernel, bias = (
        np.full(shape, 2, jnp.dtype(t)) for shape, t in zip(shapes, types, strict=True)
    )
    y, pullback = jax.vjp(partial(jprim.conv1d, x), kernel, bias)
    assert y.dtype == jnp.result_type(*types) and (y == 18).all()
    kernel_grad, bias_grad = pullback(jnp.ones_like(y))
    assert (kernel_grad.dtype, bias_grad.dtype) == (kernel.dtype, bias.dtype)
    assert (kernel_grad == 4).all() and bias_grad == 2


def test_adaptive_bins_of_a_long_axis_do_not_overflow():
    size, count = 70001, 40000
    y = jprim.adaptive_avg_pool2d(np.arange(size, dtype=np.float32)[None, :, None], (1, count))
    edges = np.arange(count + 1) * size / count
    assert_close(y.ravel(), (np.floor(edges[:-1]) + np.ceil(edges[1:]) - 1) / 2)


def test_the_mean_of_an_empty_image_is_nan():
    y = jprim.adaptive_avg_pool2d(np.zeros((0, 3, 1), np.float32), 2)
    assert y.shape == (2, 2, 1) and np.isnan(y).all()


# Symbolic sizes and sharding


def network(ops, x, kernel):
    conv, max_pool, avg_pool, adaptive_pool = ops
    x = conv(x, kernel, stride=2, padding="SAME", dilation=(1, 2), groups=2)
    x = max_pool(x, 3, stride=2, padding=1, ceil_mode=True)
    x = avg_pool(x, 2, stride=(1, 3), padding=[(1, 0), 1], ceil_mode=True, count_include_pad=True)
    return adaptive_pool(x, (3, 2))


OPS = (jprim.conv2d, jprim.max_pool2d, jprim.avg_pool2d, jprim.adaptive_avg_pool2d)
REFERENCES = (
    convolution.conv,
    partial(pooling.max_pool, 2),
    partial(pooling.avg_pool, 2),
    pooling.adaptive_avg_pool2d,
)


@pytest.mark.thorough
def test_a_network_exports_with_unconstrained_sizes():
    fn = with_gradients(partial(network, OPS))
    b, h, w, k = jax.export.symbolic_shape("b, h, w, k")
    specs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(b, h, w, 2), (k, 3, 1, 4)]]
    exported = jax.export.export(fn)(*specs)
    for shape, taps in [((1, 1, 1, 2), 1), ((2, 19, 14, 2), 4)]:
        x, kernel = normal(*shape), normal(taps, 3, 1, 4)
        y, gradients = exported.call(x, kernel)
        assert_close(y, network(REFERENCES, *harness.as_float64([x, kernel])))
        assert_close(gradients, fn(x, kernel)[1])


def test_symbolic_sizes_are_lax_sizes_and_only_provable_misfits_raise():
    (h,) = jax.export.symbolic_shape("h", constraints=["h <= 8"])
    x, kernel = jax.ShapeDtypeStruct((1, 1, h), np.float32), normal(1, 1, 3)
    for padding in ("SAME", "VALID"):
        ours = lambda x, p=padding: jprim.conv1d(x, kernel, stride=2, padding=p, channel_axis=1)
        theirs = lambda x, p=padding: jax.lax.conv(x, kernel, [2], p)
        assert jax.eval_shape(ours, x).shape == jax.eval_shape(theirs, x).shape
    with pytest.raises(ValueError, match="max_pool1d: window is 9"):
        jax.eval_shape(lambda x: jprim.max_pool1d(x, 9, channel_axis=1), x)


@pytest.mark.thorough
@pytest.mark.parametrize("spec", [P(None, "data"), P("model", "data")], ids=["second", "both"])
def test_any_batch_axis_may_be_sharded(spec):
    x, kernel = normal(2, 2, 7, 7, 2), normal(3, 3, 1, 4)
    fn = with_gradients(partial(network, OPS))
    single = fn(x, kernel)
    with jax.set_mesh(square_mesh()):
        results = fn(jax.device_put(x, spec), kernel)
    assert_close(results, single)
    assert results[0].sharding.spec[:2] == spec[:2]


@pytest.mark.thorough
def test_out_sharding_settles_a_sharded_kernel():
    x, kernel, bias = normal(2, 2, 5, 2), normal(3, 2, 4), normal(4)
    wanted = P(None, "data", None, "model")
    single = with_gradients(jprim.conv1d)(x, kernel, bias)
    with jax.set_mesh(square_mesh()):
        specs = (P(None, "data"), P(None, None, "model"), P("model"))
        sharded = jax.device_put((x, kernel, bias), specs)
        results = with_gradients(partial(jprim.conv1d, out_sharding=wanted))(*sharded)
    assert_close(results, single)
    assert results[0].sharding.spec == wanted


@pytest.mark.thorough
@pytest.mark.parametrize("is_current", [False, True])
def test_a_grouped_kernel_gradient_is_not_summed_over_replicas(is_current):
    x, kernel = normal(4, 7, 4), normal(3, 2, 4)
    fn, mesh = with_gradients(partial(jprim.conv1d, groups=2)), square_mesh(AxisType.Auto)
    sharded = jax.device_put(x, jax.NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh if is_current else None):
        results = fn(sharded, kernel)
    assert_close(results, fn(x, kernel))


def square_mesh(axis_type=AxisType.Explicit):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)
