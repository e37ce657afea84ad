"""Normalizations far from 0, at the ends of the range, in half types and across devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jprim
from tests import harness
from tests.harness import assert_close
from tests.ops.cases import normalization as reference


def batch_norm_of_row(x, **options):
    return jprim.batch_norm(x[:, None], np.zeros(1), np.ones(1), training=True, **options)[0][:, 0]


# Each standardizes one vector.
CENTERING = {
    "layer_norm": jprim.layer_norm,
    "group_norm": lambda x: jprim.group_norm(x[None], 1)[0],
    "instance_norm": lambda x: jprim.instance_norm(x[None, :, None])[0, :, 0],
    "batch_norm": batch_norm_of_row,
    "batch_norm across": lambda x: jax.vmap(
        functools.partial(batch_norm_of_row, axis_name="i"), axis_name="i"
    )(x.reshape(2, -1)).ravel(),
}
for_each_centering = pytest.mark.parametrize("norm", CENTERING.values(), ids=CENTERING)
WEIGHTS = np.float32([1, -2, 4, 0.5])


def value_and_slopes(norm, x):
    """The Jacobian of a norm is symmetric, so the two modes give the same slopes."""

    def evaluate(x):
        weights = WEIGHTS.astype(x.dtype)
        y, pullback = jax.vjp(norm, x)
        return y, *pullback(weights), jax.jvp(norm, (x,), (weights,))[1]

    with jprim.implementation("decomposition"):
        return jax.jit(evaluate)(x)


def exact(x, center=True):
    x = np.asarray(x, np.float64)
    x, weights = (x - x.mean(), WEIGHTS - WEIGHTS.mean()) if center else (x, WEIGHTS)
    factor = 1 / np.sqrt(np.mean(x**2) + 1e-5)
    y = x * factor
    slopes = factor * (weights - y * np.mean(weights * y))
    return y, slopes, slopes


def assert_near(actual, desired):
    """Each array is right to its dtype's precision, at the scale of its largest element."""
    for a, d in zip(actual, desired, strict=True):
        tolerance = max(1e-6, float(jnp.finfo(a.dtype).eps) / 2)
        np.testing.assert_allclose(np.float64(a), d, 0, tolerance * np.abs(d).max())


@pytest.mark.slow
@for_each_centering
def test_any_mean_and_any_spread(norm):
    row = np.float32([0, 1, 2, 5])
    for x in (300 + row / 16, row + 1e7, row - 3e6, row * 1e15, row * 1e18, row * 1e-25):
        assert_near(value_and_slopes(norm, x), exact(x))


@for_each_centering
def test_a_constant_row_gives_zeros(norm):
    fn = jax.jit(lambda x: norm(x * 0.3))
    for value in (9000.1, 1.234567e11, 2.0**70, 3e38):
        assert not fn(np.full(768, value, np.float32)).any()


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_types_are_computed_in_float32(dtype):
    x = np.array([-500, 100, 300, 700], dtype)
    assert_near(value_and_slopes(jprim.rms_norm, x), exact(x, center=False))
    for name in ("group_norm", "instance_norm", "batch_norm"):
        assert_near(value_and_slopes(CENTERING[name], x), exact(x))


def test_the_gradient_of_a_half_bias_is_summed_in_float32():
    x, ones = jnp.ones((1024, 2), jnp.bfloat16), jnp.ones(2, jnp.bfloat16)
    for fn in (
        lambda bias: jprim.group_norm(x, 1, None, bias),
        lambda bias: jprim.batch_norm(x, ones, ones, None, bias)[0],
    ):
        assert_close(jax.grad(lambda b, fn=fn: fn(b).sum())(ones), np.full(2, 1024.0))


@pytest.mark.parametrize("size", [0, 1e-30, 1e-4, 1, 1e15, 2.0**70, 1e30])
def test_rms_norm_of_any_size(size):
    x = np.float32([2, 1, -1, 0.25]) * np.float32(size)
    assert_near(value_and_slopes(jprim.rms_norm, x), exact(x, center=False))


@for_each_centering
def test_nan_and_inf_spoil_the_row(norm):
    for bad in (np.nan, np.inf):
        assert np.isnan(jax.jit(norm)(np.float32([1, 2, bad, 4]))).all()


def test_no_gradient_flows_through_the_updated_statistics():
    def statistics(*operands):
        return sum(jprim.batch_norm(*operands, training=True)[1:]).sum()

    gradients = jax.grad(statistics, (0, 1, 2))(jnp.eye(3), jnp.ones(3), jnp.ones(3))
    assert not any(gradient.any() for gradient in gradients)


def make_mesh(axis_type=AxisType.Auto):
    return jax.make_mesh((2, 2), ("rows", "columns"), (axis_type,) * 2)


def under_shard_map(fn):
    names = "rows", "columns"
    return jax.shard_map(
        functools.partial(fn, axis_name=names),
        mesh=make_mesh(),
        in_specs=(P(names), P(), P(), P(), P()),
        out_specs=(P(names), P(), P()),
    )


def under(mapper, fn):
    """Splits the batch in four. The statistics must come out the same on every part."""
    mapped = mapper(
        functools.partial(fn, axis_name="i"),
        axis_name="i",
        in_axes=(0, None, None, None, None),
        out_axes=(0, None, None),
    )

    def whole(x, *rest):
        y, *statistics = mapped(x.reshape(4, -1, x.shape[-1]), *rest)
        return y.reshape(x.shape), *statistics

    return whole


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "split",
    [
        lambda fn: jax.jit(under_shard_map(fn)),
        lambda fn: under(jax.pmap, fn),
        lambda fn: jax.jit(under(jax.vmap, fn)),
    ],
    ids=["shard_map", "pmap", "vmap"],
)
def test_batch_norm_across_devices_is_that_of_the_whole_batch(split, training):
    rng = np.random.default_rng(0)
    means = np.float32([0, 300, -3e6])
    x = np.float32(rng.normal(size=(12, 3)) + np.arange(12)[:, None] / 4 + means)
    operands = [x, means, *np.float32(rng.uniform(0.5, 2, (3, 3)))]
    fn = split(functools.partial(jprim.batch_norm, training=training))
    wanted = functools.partial(reference.batch_norm, training=training)
    assert_close(fn(*operands), wanted(*harness.as_float64(operands)))

    gradients = jax.grad(lambda *a: harness.score(fn(*a)[:1]), (0, 3, 4))(*operands)
    # The gradients do not depend on the means, which would only blur the differences.
    centered = [np.float64(x) - means, 0 * means, *operands[2:]]
    score = lambda *a: harness.score(wanted(*a)[:1], np)
    assert_close(gradients, harness.numerical_gradients(score, centered, (0, 3, 4)))


def test_batch_norm_across_devices_takes_two_equations():
    fn = under(jax.vmap, functools.partial(jprim.batch_norm, training=True))
    assert harness.ops_in(fn, np.ones((4, 3)), *np.ones((4, 3))) == ["batch_norm"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("groups", [2, 3])
def test_channels_and_positions_may_be_sharded(groups):
    x = np.random.default_rng(0).normal(300, 1, (2, 4, 6)).astype(np.float32)
    ones = np.ones(6, np.float32)

    def outputs(x):
        y, _, variance = jprim.batch_norm(x, ones, ones, ones, training=True)
        return y, variance, jprim.group_norm(x, groups, ones), jprim.rms_norm(x, ones)

    energy = lambda x: sum(jnp.sin(y).sum() for y in outputs(x))
    evaluate = jax.jit(lambda x: (outputs(x), jax.grad(energy)(x)))
    single = evaluate(x)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        assert_close(evaluate(jax.device_put(x, P(None, "rows", "columns"))), single)
