"""Small inputs on which well-known libraries go wrong, on the kernels and the decompositions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests import harness
from tests.ops.cases.activation import gelu as gelu_reference
from tests.ops.cases.normalization import layer_norm as layer_norm_reference

INF, NAN = np.inf, np.nan
KEY = np.array([1, 2], np.uint32)
HALF_TYPES = [jnp.float16, jnp.bfloat16]


@pytest.fixture(params=["native", "decomposition"])
def compute(request):
    """Runs a function on one of the two paths, and checks that it took that path."""

    def compute(fn, *args):
        with jprim.implementation(request.param):
            result, kernels = harness.run(fn, *args)
        assert bool(kernels) == (request.param == "native")
        return result

    return compute


def f32(values):
    return np.asarray(values, np.float32)


def close(actual, desired, rtol=1e-5, atol=0.0):
    np.testing.assert_allclose(np.asarray(actual, np.float64), desired, rtol, atol)


def slopes(fn):
    return jax.grad(lambda x: fn(x).astype(jnp.float32).sum())


def forward_slopes(fn):
    return lambda x: jax.jvp(fn, (x,), (jnp.ones_like(x),))[1]


# Norms


@pytest.mark.parametrize("offset", [9000, 1e7, -3e6])
def test_layer_norm_far_from_zero(compute, offset):
    x = f32([0, 1, 2, 5]) + f32(offset)
    close(compute(jprim.layer_norm, x), layer_norm_reference(x.astype(float)), atol=1e-6)

    loss = lambda x: jprim.layer_norm(x) @ f32([1, -2, 4, 0.5])
    reference = lambda x: layer_norm_reference(x) @ [1, -2, 4, 0.5]
    (numerical,) = harness.numerical_gradients(reference, [f32([0, 1, 2, 5])], [0])
    close(compute(jax.grad(loss), x), numerical, atol=1e-6)


@pytest.mark.parametrize("value, count", [(2.0**70, 4), (9000.1, 768), (3e38, 33), (1e-30, 5)])
def test_layer_norm_of_a_constant_row(compute, value, count):
    x = np.full((2, count), value, np.float32)
    y, mean, variance = compute(lambda x: jprim.layer_norm(x, return_stats=True), x)
    assert not y.any() and not variance.any() and (mean == x[0, 0]).all()
    assert np.isfinite(compute(slopes(jprim.layer_norm), x)).all()


@pytest.mark.parametrize("shape", [(4, 128), (256, 4)])
def test_layer_norm_of_a_constant_row_made_by_a_fused_product(compute, shape):
    x = np.full(shape, 1.234567e11, np.float32)
    assert not compute(lambda x: jprim.layer_norm(x * 0.3), x).any()


def test_layer_norm_with_an_outlier_first(compute):
    x = f32(np.random.default_rng(0).normal(size=4096))
    x[0] = 1e6
    close(compute(jprim.layer_norm, x), layer_norm_reference(x.astype(float)), atol=1e-5)


def test_layer_norm_of_a_long_row(compute):
    x = f32(np.random.default_rng(0).normal(50, 1, 3_000_001))
    close(compute(jprim.layer_norm, x), layer_norm_reference(x.astype(float)), atol=1e-5)


@pytest.mark.parametrize("bad", [NAN, INF])
def test_layer_norm_keeps_a_bad_value_to_its_row(compute, bad):
    y = compute(jprim.layer_norm, f32([[1, bad, 3], [bad, bad, bad], [1, 2, 3]]))
    assert np.isnan(y[:2]).all() and np.isfinite(y[2]).all()


def test_layer_norm_does_not_overflow_float16(compute):
    x = np.array([-500, 100, 300, 700], np.float16)
    y, mean, variance = compute(lambda x: jprim.layer_norm(x, return_stats=True), x)
    close(y, [-1.501, -0.1155, 0.3464, 1.27], 1e-3)
    close([mean, variance], [150, 187500])


# Softmax


def test_softmax_of_many_float16_zeros(compute):
    x = np.zeros(70_000, np.float16)
    # 1 / 70000 is subnormal in float16, where it is 0.14% too large.
    assert (compute(jprim.softmax, x) == np.float16(1 / 70_000)).all()
    close(compute(jprim.log_softmax, x), np.full(70_000, -11.156), 1e-3)


def test_log_softmax_is_not_clipped(compute):
    # The first result is subnormal, which a CPU flushes to zero and a GPU keeps.
    first = np.float32(-np.exp(-100)) if jax.default_backend() == "gpu" else 0
    close(compute(jprim.log_softmax, f32([3, -97, -INF])), [first, -100, -INF])


@pytest.mark.parametrize("others", [2, 99])
def test_log_softmax_of_a_confident_prediction(compute, others):
    x = f32([[30] + [0] * others, [30, 30] + [0] * (others - 1)])
    wanted = np.log1p([others * np.exp(-30), 1])
    close(compute(jprim.log_softmax, x)[:, 0], -wanted)
    close(jprim.cross_entropy(x, np.zeros(2, int), reduction="none"), wanted)


@pytest.mark.parametrize("op", [jprim.softmax, jprim.log_softmax], ids=repr)
@pytest.mark.parametrize("shape", [(4, 128), (256, 4)])
def test_softmax_of_a_fused_product(compute, op, shape):
    x = f32(np.random.default_rng(0).uniform(1e11, 2e11, shape))
    fn = lambda x: op(x * 0.3)
    assert np.isfinite(compute(fn, x)).all()
    assert np.isfinite(compute(jax.grad(lambda x: jnp.sin(fn(x)).sum()), x)).all()


def test_softmax_of_extreme_rows(compute):
    x = f32([[-INF, -INF, -INF], [0, NAN, 1], [3e38, -3e38, 3e38], [-INF, 0, 0]])
    close(compute(jprim.softmax, x), [[NAN] * 3, [NAN] * 3, [0.5, 0, 0.5], [0, 0.5, 0.5]])


@pytest.mark.parametrize("op, fill", [(jprim.softmax, 0), (jprim.log_softmax, -INF)], ids=repr)
def test_softmax_ignores_what_is_masked(compute, op, fill):
    x, where = f32([[1, NAN, 1, INF], [1, 2, 3, 4]]), np.array([[1, 0, 1, 0], [0] * 4], bool)
    grad = f32([[1, NAN, 3, INF], [NAN, 1, 1, 1]])

    def both(x):
        y, pullback = jax.vjp(lambda x: op(x, where=where), x)
        return y, pullback(grad)[0]

    y, dx = compute(both, x)
    half, step = (0.5, 0.5) if op is jprim.softmax else (np.log(0.5), 1)
    close(y, [[half, fill, half, fill], [fill] * 4])
    close(dx, [[-step, 0, step, 0], [0] * 4])


# gelu


@pytest.mark.parametrize("approximate", [True, False])
def test_gelu_at_the_ends_of_the_range(compute, approximate):
    x = f32([-INF, -3e38, -1e20, -300, 160, 1e20, 3e38, INF, NAN])
    fn = lambda x: jprim.gelu(x, approximate)
    close(compute(fn, x), [0, 0, 0, 0, *x[4:]])
    steps = [0, 0, 0, 0, 1, 1, 1, 1, NAN]
    close(compute(slopes(fn), x), steps)
    close(forward_slopes(fn)(x), steps)
    close(slopes(jprim.decompose(fn))(x), steps)
    close(slopes(slopes(fn))(x[:-1]), np.zeros(8))


@pytest.mark.parametrize("approximate", [True, False])
def test_gelu_keeps_its_relative_accuracy_in_the_tail(compute, approximate):
    x = f32(np.linspace(-9.5, 9.5, 4001))
    fn = lambda x: jprim.gelu(x, approximate)
    reference = lambda x: gelu_reference(x, approximate)
    # In the tail, the rounding of x's powers is multiplied by the size of the exponent, up to 76.
    close(compute(fn, x), reference(x.astype(float)), 2e-5)
    near_minimum = 3e-7 * (abs(x + 0.75) < 0.1)
    wanted = harness.slope(reference, [x], {0: 1})
    assert (abs(compute(slopes(fn), x) - wanted) <= 2e-5 * abs(wanted) + near_minimum).all()


def test_tanh_gelu_tail(compute):
    close(compute(jprim.gelu, f32([-5.25, -7])), [-3.958e-08, -2.315e-15], 1e-3)


def test_gelu_in_half_types(compute):
    close(compute(slopes(jprim.gelu), np.array([-300, 160, 300], np.float16)), [0, 1, 1])
    close(
        compute(jprim.gelu, jnp.array([-2.5, -3, -3.5], jnp.bfloat16)),
        [-0.01508, -0.003637, -0.000616],
        2**-8,
    )


# dropout


def test_dropout_zeroes_what_it_drops(compute):
    x = f32([INF, NAN, -INF] * 20)

    def both(x):
        y, pullback, mask = jax.vjp(
            lambda x: jprim.dropout(x, KEY, return_mask=True), x, has_aux=True
        )
        return y, pullback(x)[0], mask

    y, dx, mask = compute(both, x)
    assert 0 < mask.sum() < mask.size
    close(y, np.where(mask, x, 0))
    close(dx, np.where(mask, x, 0))


@pytest.mark.parametrize("mode", ["upscale_in_train", "downscale_in_infer"])
def test_dropout_of_everything(compute, mode):
    x = f32([1, INF, NAN])
    for fn in (
        lambda x, p: jprim.dropout(x, KEY, p, mode=mode),
        lambda x, p: jprim.dropout(x, KEY, 1.0, mode=mode),
    ):
        close(compute(fn, x, f32(1)), [0, 0, 0])
        close(compute(jax.grad(lambda x, p, fn=fn: fn(x, p).sum()), x, f32(1)), [0, 0, 0])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("p", [-1e-9, 1.5, NAN])
def test_dropout_with_a_bad_traced_rate(compute, p, training):
    fn = lambda x, p: jprim.dropout(x, KEY, p, training=training)
    assert np.isnan(compute(fn, f32([1] * 9), f32(p))).all()


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_dropout_draws_in_float32_for_half_types(dtype):
    x = jnp.ones(2**20, dtype)
    for p in (0.002, dtype(0.002), np.asarray(0.002, dtype)):
        close((jprim.dropout(x, KEY, p) == 0).mean(), 0.002, 0.1)


# Sums


@pytest.mark.parametrize("dtype", HALF_TYPES)
def test_half_types_are_summed_in_float32(dtype):
    ones, total = jnp.ones((4096, 2), dtype), np.full(2, 4096)
    row = jnp.ones(2, dtype)
    close(slopes(lambda table: jprim.embedding(np.zeros(4096, int), table))(row[None])[0], total)
    close(slopes(lambda bias: jprim.add(ones, bias))(row), total)
    close(slopes(lambda scale: jprim.multiply(ones, scale))(row), total)
    close(slopes(lambda bias: jprim.layer_norm(ones, None, bias))(row), total)
    close(slopes(lambda bias: jprim.linear(ones, ones[:2], bias))(row), total)
    close(jprim.linear(ones.T, ones)[0], total)
    close(jprim.mean(ones * 60_000 // 2), float(dtype(30_000)), 2**-8)
    close(jprim.add_n([row * 2048] + [row] * 16), [2064, 2064])


def test_bias_gradient_over_many_rows(compute):
    grad = np.full((1_000_000, 3), 0.1, np.float32)
    pullback = lambda g: jax.vjp(lambda bias: jprim.add(g, bias), f32([0] * 3))[1](g)[0]
    close(compute(pullback, grad), [1e5] * 3)


# cross_entropy


def test_cross_entropy_values():
    close(jprim.cross_entropy(jnp.array([24, 20, 20], jnp.bfloat16), 0), np.log1p(2 * np.exp(-4)))
    close(jprim.cross_entropy(f32([0, 0, -INF]), f32([0.25, 0.75, 0])), np.log(2))
    close(jprim.cross_entropy(f32([0, 0, -INF]), 0), np.log(2))
    close(jprim.cross_entropy(f32([0, 0, -INF]), 2), INF)
    close(jprim.cross_entropy(f32([-3e7] * 3), 1), np.log(3))
    close(
        jprim.cross_entropy(np.zeros((4, 2), np.float32), np.array([0, -100, -100, -100])),
        np.log(2),
    )
    close(jprim.cross_entropy(f32([[0, -3e38]] * 4), np.ones(4, int)), 3e38)
    close(jprim.cross_entropy(f32([0] + [-3e38] * 9), 0, label_smoothing=0.1), 0.09 * 3e38)


def test_cross_entropy_gradient_beside_impossible_classes():
    gradient = jax.grad(jprim.cross_entropy)(f32([0, 0, -INF]), f32([0.25, 0.75, 0]))
    close(gradient, [0.25, -0.25, 0])


@pytest.mark.parametrize("decomposed", [False, True])
def test_cross_entropy_of_ignored_and_bad_rows(decomposed):
    logits, labels = f32([[0, 0], [NAN, INF], [0, 0], [0, 0]]), np.array([0, -100, 2, -1])
    fn = lambda logits, labels: jprim.cross_entropy(logits, labels, reduction="none")
    fn = jax.jit(jprim.decompose(fn) if decomposed else fn)
    close(fn(logits, labels), [np.log(2), 0, NAN, NAN])
    gradient = slopes(lambda logits: fn(logits, labels))(logits)
    close(gradient, [[-0.5, 0.5], [0, 0], [NAN, NAN], [NAN, NAN]])


# Indices


@pytest.mark.parametrize(
    "index",
    [np.int64(2**32 + 1), np.array([2**32 + 1]), 2**32 + 1, 2**70, harness.on_cpu(3)],
    ids=repr,
)
def test_indices_are_checked_before_they_are_narrowed(index):
    with pytest.raises(IndexError, match=r"^embedding: ids holds"):
        jprim.embedding(index, np.eye(3))
    with pytest.raises(IndexError, match=r"^cross_entropy: labels holds"):
        jprim.cross_entropy(np.zeros((*np.shape(index), 3)), index)


@pytest.mark.parametrize("size", [200, 300])
def test_narrow_index_types(size):
    index = np.array([156], np.uint8)
    for transform in (lambda fn: fn, jax.jit):
        close(transform(jprim.cross_entropy)(np.zeros((1, size)), index), np.log(size))
        close(transform(jprim.embedding)(index, np.arange(size, dtype=float)[:, None]), [[156]])


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int8])
def test_traced_bad_ids(dtype):
    ids, table = np.array([0, 3, -1]).astype(dtype), f32([[1], [2], [3]])
    look_up = jax.jit(jprim.embedding)
    close(look_up(ids, table), [[1], [NAN], [NAN]])
    close(slopes(lambda table: look_up(ids, table))(table), [[1], [0], [0]])
    for integers in (np.int16, np.uint8):
        least = np.iinfo(integers).min
        close(look_up(ids, table.astype(integers)), [[1], [least], [least]])


def test_traced_64_bit_ids_do_not_wrap():
    with jax.enable_x64():
        ids = np.array([2**32 + 1, 1])
        close(jax.jit(jprim.embedding)(ids, np.eye(2)), [[NAN, NAN], [0, 1]])
        close(
            jax.grad(lambda t: jax.jit(jprim.embedding)(ids, t).sum())(np.eye(2)), [[0, 0], [1, 1]]
        )
