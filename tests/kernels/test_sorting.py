"""Sorts, selections, running sums and random bits under `recompose`: JAX's answers, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests import harness

slow = lambda *values: pytest.param(*values, marks=pytest.mark.slow)


def hard_rows(length, dtype):
    """A row of each kind that troubles some algorithm."""
    rng, dtype, counting = np.random.default_rng(length), jnp.dtype(dtype), np.arange(length)
    bits = rng.integers(0, 256, length * dtype.itemsize, np.uint8).view(dtype)
    rows = [
        counting % 30000,
        counting[::-1] % 30000,
        np.full(length, 7),
        np.minimum(counting, counting[::-1]) % 30000,
        rng.integers(0, 3, length),
        np.where(counting == 5, 30000, rng.integers(0, 200, length)),
        2 ** rng.integers(0, 15, length),
    ]
    if harness.is_float(bits):
        tiny = float(jnp.finfo(dtype).smallest_subnormal)
        rows += [
            rng.normal(size=length),
            rng.choice([0.0, -0.0, 1, -1, tiny, -tiny, np.inf], length),
            rng.choice([0.0, -0.0, np.nan, -np.nan, -np.inf, 2], length),
        ]
        # XLA may change the payload of a NaN in a half type as it moves it.
        bits = np.where(np.isnan(bits), dtype.type(3), bits) if dtype.itemsize == 2 else bits
    return np.stack([*(row.astype(dtype) for row in rows), bits])


def assert_same_bits(fn, *args, kernels):
    ours, ran = harness.run(jprim.recompose(fn), *args)
    assert ran == set(kernels.split())
    for a, b in zip(*map(jax.tree.leaves, (ours, jax.jit(fn)(*args))), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_array_equal(*(np.asarray(x).view(f"u{x.itemsize}") for x in (a, b)))


TYPES = ["float32", *map(slow, ["bfloat16", "float16", "float64", "int32", "uint32", "int64"])]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("length", [slow(11), 300, 9000])
def test_sorts(length, dtype):
    def sorts(x):
        by_two = lax.sort((x > 1, x[::-1], x), num_keys=2)
        return x.sort(), x.argsort(), x.T.argsort(0, descending=True), by_two

    with jax.enable_x64("64" in dtype):
        assert_same_bits(sorts, hard_rows(length, dtype), kernels="sort argsort reorder")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_a_row_that_all_threads_share(dtype):
    with jax.enable_x64("64" in dtype):
        for row in hard_rows(70_000, dtype):
            assert_same_bits(lambda x: (x.sort(), x.argsort()), row, kernels="sort argsort")


@pytest.mark.parametrize("dtype", TYPES)
def test_selections(dtype):
    def selections(x):
        extremes = x.argmax(1), x.argmin(1), x.T.argmax(0), x.T.argmin(0)
        return extremes, lax.top_k(x, 20), lax.top_k(x.T, 3000, axis=0)

    with jax.enable_x64("64" in dtype):
        kernels = "arg_extreme top_k argsort reorder"
        assert_same_bits(selections, hard_rows(5000, dtype), kernels=kernels)


@pytest.mark.parametrize("length", [slow(6), 2001, slow(40_000)])
def test_quantiles_select(length):
    def quantiles(x, few, many):
        methods = "lower", "higher", "nearest"
        picked = [jnp.quantile(x, few, 1, method=method) for method in methods]
        return jax.vmap(jnp.median)(x), picked, jnp.percentile(x.T, many, 0, keepdims=True)

    args = hard_rows(length, "float32"), np.float32([0, 0.3, 1]), np.linspace(0, 100, 9)
    with jax.debug_nans(False):
        ours, kernels = harness.run(jprim.recompose(quantiles), *args)
    *exact, between = jax.jit(quantiles)(*args)
    assert kernels == {"select"}
    flushed = lambda x: np.where(abs(x) < 1e-37, 0, x)
    jax.tree.map(
        lambda a, b: np.testing.assert_array_equal(flushed(a), flushed(b)), ours[:2], (*exact,)
    )
    np.testing.assert_allclose(ours[2], between, 1e-6, 1e-37)


def test_an_unstable_sort_keeps_the_places_of_zeros():
    fn, x = lambda x: jnp.sort(x, stable=False), np.random.default_rng(0).normal(size=300) * 0
    assert np.asarray(jax.jit(jprim.recompose(fn))(x)).tobytes() == np.asarray(fn(x)).tobytes()


@pytest.mark.parametrize("dtype", ["float32", slow("float64"), slow("bfloat16")])
def test_a_running_sum_of_a_million_is_as_accurate_as_jaxs(dtype):
    x = np.random.default_rng(0).random(10**6).astype(jnp.dtype(dtype))
    fn = lambda x: (x.cumsum(), jnp.stack([x, x], 1).cumsum(0)[:, 1])
    exact = x.astype(np.float64).astype(np.longdouble).cumsum()
    with jax.enable_x64(dtype == "float64"):
        (ours, kernels), plain = harness.run(jprim.recompose(fn), x), jax.jit(fn)(x)
    error = lambda y: np.abs(np.asarray(y).astype(np.float64) / exact - 1).max()
    assert kernels == {"cumsum"}
    assert all(error(a) <= error(b) for a, b in zip(ours, plain, strict=True))


def test_running_sums_of_integers_wrap_and_of_infinities_agree():
    x = np.zeros((4000, 9), np.float32)
    x[:, 2], x[::2, 6], x[::3, 4] = np.inf, -np.inf, 1
    fn = lambda x, n: (jnp.nan_to_num(x.cumsum(1), nan=5), n.cumsum(0), lax.cumprod(n, 1, True))
    assert_same_bits(fn, x, hard_rows(9000, "int32"), kernels="cumsum cumprod")


def test_random_draws_keep_their_bits():
    def draws(key):
        bits = [jax.random.bits(key, (3, 11_111), f"uint{width}") for width in (8, 16, 32, 64)]
        mapped = jax.vmap(lambda key: jax.random.normal(key, (999,), "float32"))
        return bits, mapped(jax.random.split(key, 40))

    with jax.enable_x64():
        assert_same_bits(draws, jax.random.key(3), kernels="random_bits")
    shuffle = lambda key: jax.random.permutation(key, 40_000)
    assert_same_bits(shuffle, jax.random.key(3), kernels="random_bits argsort reorder")


@pytest.mark.parametrize("axes", [(1, 1), (0, 0), (0, None)])
def test_a_mapped_segment_sum(axes):
    rng = np.random.default_rng(0)
    x, ids = rng.normal(size=(200, 200)).astype("float32"), rng.integers(-2, 12, (200, 200))
    fn = jax.vmap(lambda x, ids: jax.ops.segment_sum(x, ids, 10), axes)
    assert_same_bits(fn, x, ids[0] if None in axes else ids, kernels="add_by_segment")


NEAR_MISSES = {
    "an unstable sort with a payload": lambda x: lax.sort((x > 0, x), is_stable=False),
    "complex keys": lambda x: jnp.sort(x * 1j).imag,
    "another generator": lambda x: jax.random.bits(jax.random.key(0, impl="rbg"), (2**16,)),
    "a search that XLA fuses": lambda x: abs(x[:, None] - x).argmin(1),
    "an empty axis": lambda x: (x[:0].sort(), x[:0].argsort(), x[:0].cumsum()),
}


@pytest.mark.parametrize("fn", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses_run_as_written(fn):
    assert_same_bits(fn, np.random.default_rng(0).normal(size=2000).astype("float32"), kernels="")


@pytest.mark.slow
def test_the_functions_are_found_and_their_gradients_are_jaxs():
    def fn(x):
        picked = jnp.median(x, 1) + jnp.quantile(x, 0.3, 1) + lax.top_k(x, 2)[0][:, 1]
        return (
            jnp.sin(x.sort() * x.cumsum(1) + picked[:, None]).sum() + x.argmax() + x.argsort()[0, 0]
        )

    x = np.random.default_rng(0).normal(size=(3, 40)).astype("float32")
    names = {"median", "quantile", "top_k", "sort", "cumsum", "argmax", "argsort"}
    assert set(harness.ops_in(jprim.recompose(fn), x)) == names
    for gradient in jax.grad(jprim.recompose(fn)), jprim.recompose(jax.grad(fn)):
        ours, kernels = harness.run(gradient, x)
        assert "argsort" in kernels
        harness.assert_close_to_scale(ours, jax.jit(jax.grad(fn))(x))
