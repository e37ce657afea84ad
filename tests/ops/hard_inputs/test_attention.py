"""Attention and rope on inputs that overflow, leak through masks or lose their angles elsewhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jprim
from jprim import dot_product_attention as attention
from jprim.ops.attention import attention_op
from tests import harness
from tests.harness import as_float64, assert_close
from tests.ops.cases import attention as reference
from tests.ops.hard_inputs.test_linear_algebra import gradients, half_types, product_dtypes

KEY = np.array([1, 2], np.uint32)
IS_REAL = np.array([True, True, True, False])
LOWEST = float(np.finfo(np.float32).min)


@pytest.fixture(params=["native", "decomposition"])
def each_implementation(request):
    """With "native", a kernel that cannot run is an error."""
    with jprim.implementation(request.param):
        yield


def operands(dtype=np.float32, heads=4, key_heads=2):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(2, 4, n, 8)).astype(dtype) for n in (heads, key_heads, key_heads)]


def with_gradients(fn, *args):
    return jax.jit(fn)(*args), gradients(fn, *args)


def test_attention_is_that_of_jax_nn():
    mask = np.random.default_rng(1).random((2, 1, 4, 4)) < 0.4
    options = {"bias": np.eye(4, dtype=np.float32), "mask": mask, "is_causal": True}
    ours, theirs = (
        with_gradients(functools.partial(fn, **options), *operands())
        for fn in (attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("window", [1, (2, 0)])
def test_lengths_and_windows_are_those_of_jax_nn(window, each_implementation):
    options = {
        "query_seq_lengths": np.int32([4, 2]),
        "key_value_seq_lengths": np.int32([1, 3]),
        "local_window_size": window,
    }
    ours, theirs = (
        with_gradients(functools.partial(fn, **options), *operands())
        for fn in (attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


def test_decoding_at_a_traced_offset_is_causal_attention(each_implementation):
    query, key, value = operands()

    def decode(position):
        one = jax.lax.dynamic_slice_in_dim(query, position, 1, 1)
        cache = (jnp.where(np.arange(4)[:, None, None] > position, np.nan, x) for x in (key, value))
        return attention(one, *cache, is_causal=True, query_offset=position)[:, 0]

    wanted = reference.attention(*as_float64([query, key, value]), is_causal=True)
    assert_close(jax.lax.map(decode, np.arange(4)).swapaxes(0, 1), wanted)


def textbook(query, key, value, bias, mask, mask_value, logits_dtype=np.float32):
    logits = jnp.einsum("bqhd,bkhd->bhqk", query, key) / 8**0.5 + bias
    rounded = jax.lax.reduce_precision(
        logits, jnp.finfo(logits_dtype).nexp, jnp.finfo(logits_dtype).nmant
    )
    logits = logits + jax.lax.stop_gradient(rounded - logits)
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(mask, logits, mask_value)), value)


@pytest.mark.slow
@pytest.mark.parametrize("mask_value", [0.5, LOWEST, -np.inf])
def test_mask_value_is_the_fill_of_a_where(mask_value, each_implementation):
    """The first query's only key has sunk as low as the lowest fill, and the last has no key."""
    arrays = *operands(heads=2), np.float32([LOWEST, 0, 1, 2])
    mask = np.tri(4, dtype=bool) & IS_REAL[:, None]
    ours = functools.partial(attention, mask=mask, mask_value=mask_value)
    theirs = functools.partial(textbook, mask=mask, mask_value=mask_value)
    assert_close(ours(*arrays), theirs(*arrays))
    if mask_value == -np.inf:
        # The last query's NaN reaches no gradient, since every key is masked from it.
        theirs = lambda query, *rest: textbook(query[:, :3], *rest, mask[:3], mask_value)
        ours = lambda *arrays, fn=ours: fn(*arrays)[:, :3]
    assert_close(gradients(ours, *arrays), gradients(theirs, *arrays))


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype, bias",
    [("float16", np.float32([-1e4, -1e4, -1e4 + 8, 0])), ("bfloat16", None)],
    ids=["float16", "bfloat16"],
)
def test_logits_may_be_rounded_after_the_bias(dtype, bias, each_implementation):
    def ours(*arrays):
        options = {"is_causal": True, "broadcast_dropout": False, "precision": None}
        return attention_op(*arrays, bias, *[None] * 4, **options, logits_dtype=dtype)

    masking = {"bias": 0 if bias is None else bias, "mask": np.tri(4, dtype=bool)}
    theirs = functools.partial(textbook, **masking, mask_value=-np.inf, logits_dtype=dtype)
    assert_close(*(with_gradients(fn, *operands(heads=2)) for fn in (ours, theirs)))


@pytest.mark.parametrize("implementation", ["native", "decomposition"])
@pytest.mark.parametrize(
    "masking",
    [
        {"mask": IS_REAL},
        {"bias": np.where(IS_REAL, 0, -np.inf)},
        {"key_value_seq_lengths": 3, "logits_soft_cap": 2.0, "mask_value": LOWEST},
        {"mask": np.array([True, False, True, False]), "logits_soft_cap": 2.0},
    ],
    ids=["mask", "bias", "lengths", "capped"],
)
def test_padding_may_hold_anything(masking, implementation):
    query, key, value = operands()
    fn = functools.partial(attention, **masking)
    with jprim.implementation(implementation):
        evaluate = jax.jit(functools.partial(with_gradients, fn))
        clean = jax.device_get(evaluate(query, key, value))
        for garbage in (np.nan, np.inf, 3e38):
            key[:, 3] = value[:, 3] = garbage
            assert_close(evaluate(query, key, value), clean)


def test_a_nan_key_reaches_only_the_queries_that_attend_to_it(each_implementation):
    query, key, value = operands()
    key[0, 2, 1] = np.nan
    wanted = np.zeros(query.shape, bool)
    wanted[0, 2:, 2:] = True
    y, grads = with_gradients(functools.partial(attention, is_causal=True), query, key, value)
    np.testing.assert_array_equal(np.isnan(y), wanted)
    np.testing.assert_array_equal(np.isnan(grads[0]), wanted)


def test_an_infinite_value_stays_infinite(each_implementation):
    value = np.float32([[np.inf, 1], [2, 3]])[:, None]
    y = attention(np.zeros_like(value), np.zeros_like(value), value, is_causal=True)
    np.testing.assert_array_equal(y[:, 0], [[np.inf, 1], [np.inf, 2]])


MASKINGS = {
    "causal": {"is_causal": True},
    "offset": {"is_causal": True, "query_offset": np.array([1, -1])},
    "window": {"local_window_size": (1, 0)},
    "key lengths": {"key_value_seq_lengths": np.array([2, 3])},
    "query lengths": {"query_seq_lengths": np.array([1, 3])},
    "mask": {"mask": np.random.default_rng(2).random((2, 1, 4, 4)) < 0.6},
    "mask per head": {"mask": np.random.default_rng(3).random((4, 1, 4)) < 0.6},
    "mask_value": {"is_causal": True, "mask_value": -1.0},
}


@pytest.mark.slow
@pytest.mark.parametrize("masking", MASKINGS.values(), ids=MASKINGS)
def test_a_bad_value_reaches_one_feature_of_its_queries(masking, each_implementation):
    query, key, value = operands()
    flaws = np.zeros_like(value)
    flaws[0, 2, 1, :3] = np.inf, -np.inf, np.nan
    flaws[0, 1, 1, 0], flaws[1, 1, 0, 5], flaws[1, 3, 1, 7] = -np.inf, np.inf, np.nan
    value[flaws != 0] = 0
    allowed = reference.allowed_keys(
        (2, 4, 4, 4), **{name: x for name, x in masking.items() if name != "mask_value"}
    )
    per_head = np.repeat(flaws, 2, -2).swapaxes(1, 2)[:, :, None]
    with np.errstate(invalid="ignore"):
        seen = np.where(allowed[..., None], per_head, 0).sum(-2).swapaxes(1, 2)
    y, grads = with_gradients(functools.partial(attention, **masking), query, key, value + flaws)
    assert_close(y, reference.attention(*as_float64([query, key, value]), **masking) + seen)
    np.testing.assert_array_equal(np.isfinite(grads[0]).all(-1), np.isfinite(seen).all(-1))


@pytest.mark.parametrize(
    "masking", [{"mask": IS_REAL[:, None]}, {"bias": np.where(IS_REAL, 0, -np.inf)[:, None]}]
)
def test_a_fully_masked_query_averages_the_values(masking):
    query, key, value = operands(heads=2)
    query[:, 3] = np.nan
    y, grads = with_gradients(functools.partial(attention, **masking), query, key, value)
    assert_close(y[:, 3], value.mean(1))
    assert not grads[0][:, 3].any() and all(np.isfinite(grad).all() for grad in grads)


def test_the_lowest_bias_does_not_unmask_the_future():
    query, key, value = operands(heads=2)
    y = attention(query, key, value, np.finfo(np.float32).min, is_causal=True)
    assert_close(y[:, 0], value[:, 0])


@pytest.mark.parametrize("dtype, size", [(np.float16, 300), (np.float32, 3e5)])
def test_large_logits_pick_one_value(dtype, size):
    query, key, value = operands(dtype)
    arrays = query * size, key * size, value
    y, grads = with_gradients(functools.partial(attention, scale=0.3), *arrays)
    assert_close(y, reference.attention(*as_float64(arrays), scale=0.3))
    assert all(np.isfinite(grad).all() for grad in grads)


@half_types
def test_many_half_keys_average(dtype):
    signs = np.resize([1, -1], (300_000, 1, 1))
    arrays = np.zeros((1, 1, 1), dtype), signs.astype(dtype), (2 + signs).astype(dtype)
    y, (grad_query, _, _) = with_gradients(attention, *arrays)
    np.testing.assert_allclose(
        as_float64([y, grad_query]), [[[[2]]], [[[1]]]], jnp.finfo(dtype).eps
    )


def test_float16_gradients_of_the_logits_may_overflow():
    query, signs = np.zeros((1, 1, 1), np.float16), np.float16([1, -1]).reshape(2, 1, 1)
    loud = lambda query: attention(query, signs / 1024, signs * 1024).astype(np.float32) * 1024
    assert gradients(loud, query)[0] == 1024


@half_types
def test_half_operands_stay_half_in_every_product(dtype):
    both = jax.value_and_grad(lambda *a: attention(*a).sum(), (0, 1, 2))
    assert set(product_dtypes(both, *operands(dtype))) == {
        tuple(map(np.dtype, (dtype, dtype, "f")))
    }


def test_a_small_half_dropout_rate_is_not_rounded():
    zeros = np.zeros((1, 64, 4, 1), jnp.bfloat16)
    value = np.broadcast_to(np.eye(64, dtype=zeros.dtype)[:, None], (1, 64, 4, 64))
    y = attention(zeros, zeros, value, dropout_rate=0.002, dropout_key=jax.random.key(0))
    keep = jax.random.bernoulli(jax.random.key(0), 1 - 0.002, (1, 4, 64, 64))
    np.testing.assert_array_equal(y.swapaxes(1, 2) != 0, keep)


def test_the_dropout_rate_may_be_traced():
    arrays = operands()
    dropped = lambda rate, *a: attention(*a, dropout_rate=rate, dropout_key=KEY)
    evaluate = jax.jit(lambda rate: with_gradients(functools.partial(dropped, rate), *arrays))
    wanted = reference.attention(*as_float64(arrays), dropout_rate=0.25, dropout_key=KEY)
    assert_close(evaluate(0.25)[0], wanted)
    assert not any(x.any() for x in jax.tree.leaves(evaluate(1.0)))
    assert np.isnan(evaluate(1.5)[0]).all()


@pytest.mark.parametrize("implementation", ["native", "decomposition"])
def test_a_nan_query_leaves_the_gradients_of_keys_that_are_masked_from_it(implementation):
    query, key, value = np.random.default_rng(0).normal(size=(3, 1, 6, 2, 4)).astype(np.float32)
    spoiled = query.copy()
    spoiled[0, 2] = np.nan
    gradients = jax.grad(lambda *x: attention(*x, is_causal=True).sum(), (1, 2))
    with jprim.implementation(implementation):
        pairs = zip(gradients(spoiled, key, value), gradients(query, key, value), strict=True)
    for gradient, clean in pairs:
        assert np.isnan(gradient[0, :3]).all()
        np.testing.assert_array_equal(gradient[0, 3:], clean[0, 3:])


def test_the_memory_of_attention_is_linear_in_its_length():
    fn = functools.partial(attention, is_causal=True, dropout_rate=0.1, dropout_key=KEY)
    x = jax.ShapeDtypeStruct((1, 8192, 2, 64), np.float32)
    compiled = jax.jit(functools.partial(with_gradients, fn)).lower(x, x, x).compile()
    assert harness.kernels_in(compiled) == {"dot_product_attention", "dot_product_attention_grad"}
    # One head's weights would be 64 times an operand.
    assert compiled.memory_analysis().temp_size_in_bytes <= 8 * 4 * x.size


def test_unmasked_attention_transposes_in_its_values():
    query, key, value = operands()
    fn = functools.partial(attention, query, key)
    assert_close(jax.linear_transpose(fn, value)(query), jax.vjp(fn, value)[1](query))


@pytest.mark.slow
def test_heads_may_be_sharded():
    def fn(query, key, value):
        query, key = (jprim.rope(x, jnp.arange(4)) for x in (query, key))
        return attention(query, key, value, is_causal=True, dropout_rate=0.1, dropout_key=KEY)

    arrays = operands(heads=8, key_heads=4)
    single = with_gradients(fn, *arrays)
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (AxisType.Explicit,))):
        sharded = with_gradients(fn, *jax.device_put(arrays, P(None, None, "model")))
    assert_close(sharded, single)
    assert sharded[0].sharding.spec[2] == "model"


@pytest.mark.parametrize(
    "dtype, positions",
    [
        (np.float32, np.int32([131_071, 2**24 + 1, 2**31 - 1, -(2**31)])),
        (np.float32, np.uint32([0, 1, 2**31, 2**32 - 1])),
        (np.float32, np.float32([0.25, -131_071.5, 1_000_000.75, 2e9])),
        (np.float16, np.int32([2049, 65_505, 70_001, 1_000_003])),
        (jnp.bfloat16, np.uint8([0, 129, 251, 255])),
    ],
)
def test_rope_is_accurate_at_large_positions(dtype, positions):
    x = np.random.default_rng(0).uniform(-1, 1, (4, 2, 128)).astype(dtype)
    y, pullback = jax.vjp(lambda x: jprim.rope(x, positions), x)
    wide, exact = np.float64(x), np.float64(positions)
    assert_close(y, reference.rope(wide, exact))
    assert_close(pullback(x), reference.rope(wide, -exact))


def test_rope_keeps_small_angles():
    x = np.float32([[[1] * 32 + [0] * 32]])
    wanted = reference.rope(np.float64(x), [1], base=1e12)
    np.testing.assert_allclose(jprim.rope(x, np.array([1]), base=1e12), wanted, 1e-6)


def test_rope_does_not_narrow_or_hide_a_position():
    x = np.ones((1, 1, 2), np.float32)
    with pytest.raises(ValueError, match="rope: positions holds 4294967297"):
        jprim.rope(x, np.array([2**32 + 1]))
    assert np.isnan(jprim.rope(x, np.nan)).all() and np.isnan(jprim.rope(x, np.inf)).all()


@pytest.mark.parametrize("implementation", ["native", "decomposition"])
@pytest.mark.parametrize("shape", [(), (2, 1, 1, 1), (4, 1)])
def test_a_bias_that_all_keys_share_has_no_gradient(shape, implementation):
    with jprim.implementation(implementation):
        *_, grad_bias = gradients(attention, *operands(), np.ones(shape, np.float32))
    np.testing.assert_array_equal(grad_bias, np.zeros(shape))
