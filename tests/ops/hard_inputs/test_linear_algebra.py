"""Products on inputs that overflow, cancel or lose their type elsewhere."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jprim
from tests import harness
from tests.harness import assert_close

half_types = pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
PRODUCTS = {
    "matmul": (jprim.matmul, jnp.matmul),
    "addmm": (lambda x, y: jprim.addmm(0, x, y), jnp.matmul),
    "vecdot": (jprim.vecdot, jnp.vecdot),
}
each_product = pytest.mark.parametrize("ours, numpy", PRODUCTS.values(), ids=PRODUCTS)


def gradients(fn, *args):
    total = lambda *a: fn(*a).astype(jnp.float32).sum()
    return jax.jit(jax.grad(total, range(len(args))))(*args)


def product_dtypes(fn, *args):
    """The operand and result types of each dot_general in the decomposition."""
    equations = jax.make_jaxpr(jprim.decompose(fn))(*args).eqns
    products = [e for e in equations if e.primitive.name == "dot_general"]
    return [tuple(v.aval.dtype for v in (*e.invars, *e.outvars)) for e in products]


@half_types
@each_product
def test_half_sums_accumulate_in_float32(ours, numpy, dtype):
    ones = np.ones(4096, dtype)
    assert ours(ones, ones) == 4096
    # The second operand is shared by every row, in a batch or under vmap.
    for fn in (ours, jax.vmap(ours, (0, None))):
        assert gradients(fn, ones.reshape(-1, 1, 1), ones[:1])[1] == 4096


@each_product
def test_half_operands_stay_half_in_the_gradient(ours, numpy):
    x = np.ones((2, 4, 4), jnp.bfloat16)
    both = jax.value_and_grad(lambda *a: ours(*a).sum(), (0, 1))
    assert product_dtypes(both, x, x[:1]) == [(x.dtype, x.dtype, np.float32)] * 3


@each_product
def test_float16_terms_may_overflow_if_their_sum_does_not(ours, numpy):
    assert ours(np.float16([300, 300, 1]), np.float16([300, -300, 1])) == 1


def test_addmm_rounds_once():
    x = np.float16([[300, 300]])
    assert jprim.addmm(np.float16(-60000), x, x.T, beta=3) == 0
    assert jprim.addmm(np.float16(0), x, x.T, alpha=1 / 300) == 600
    rows = np.ones((2**17, 1), np.float16)
    scaled = lambda bias, y: jprim.addmm(bias, rows, y, beta=2**-10, alpha=2**-10)
    assert gradients(scaled, rows[0], rows[:1]) == (128, 128)


def test_a_beta_of_zero_ignores_the_bias():
    bias, x = np.float32([np.nan, np.inf]), np.eye(2, dtype=np.float32)
    y, pullback = jax.vjp(lambda bias: jprim.addmm(bias, x, x, beta=0), bias)
    assert_close((y, pullback(np.full_like(x, np.inf))), (x, np.zeros(2)))


def test_integers_are_exact():
    x = np.int32([[2**24 + 1]])
    result = jprim.addmm(x, x, np.int32([[3]]), beta=-1)
    assert (result.dtype, result.item()) == (np.int32, 2**25 + 2)


@pytest.mark.parametrize("product", [jprim.matmul, jprim.vecdot])
def test_preferred_element_type(product):
    small, half = np.full(4, 100, np.int8), np.full(4, 300, np.float16)
    with jax.numpy_dtype_promotion("strict"):
        assert product(small, small, preferred_element_type=jnp.int32) == 40000
        wide = lambda a, b: product(a, b, preferred_element_type=jnp.float32)
        assert wide(half, half) == 360000
        assert_close(gradients(wide, half, half), (half, half))
        quarter = np.full(4, 32, jnp.float8_e4m3fn)
        assert wide(quarter, quarter) == 4096
        np.testing.assert_array_equal(gradients(wide, quarter, quarter), [quarter, quarter])


@pytest.mark.parametrize("ours, numpy", [*PRODUCTS.values(), (jprim.cross, jnp.cross)])
def test_types_are_those_of_jax_numpy(ours, numpy):
    pairs = [("float16", "bfloat16"), ("int32", "float16"), ("int8", "uint8"), ("bool", "float32")]
    for pair in pairs:
        specs = [jax.ShapeDtypeStruct((3, 3), dtype) for dtype in pair]
        assert jax.eval_shape(ours, *specs).dtype == jax.eval_shape(numpy, *specs).dtype

    real, imaginary = np.random.default_rng(0).normal(size=(2, 3, 3, 3)).astype(np.float32)
    a, b, cotangent = real + 1j * imaginary

    def evaluate(fn):
        y, pullback = jax.vjp(fn, a, b)
        return y, *pullback(cotangent[0] if y.ndim == 1 else cotangent)

    for result, wanted in zip(evaluate(ours), evaluate(numpy), strict=True):
        np.testing.assert_allclose(result, wanted, atol=1e-5)


@half_types
def test_cross_of_nearly_parallel_half_vectors(dtype):
    a, b = np.array([[500, 504, 508], [504, 508, 512]], dtype)
    assert_close(jprim.cross(a, b), np.cross(*harness.as_float64([a, b])))


def test_out_sharding_settles_a_sharded_matmul():
    a, b = np.random.default_rng(0).normal(size=(2, 4, 4, 4)).astype(np.float32)
    evaluate = lambda sharding, *x: gradients(
        lambda *x: jprim.matmul(*x, out_sharding=sharding) ** 2, *x
    )
    single = evaluate(None, a, b[:1])
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        sharded = jax.device_put((a, b[:1]), (P(None, None, "data"), P(None, "data")))
        harness.assert_close_to_scale(evaluate(P("data"), *sharded), single)
        with pytest.raises(ValueError, match=r"matmul: out_sharding is .*explicit axes"):
            jprim.matmul(a, b, out_sharding=P("model"))


@pytest.mark.parametrize("shape", [(8,), (5, 8), (2, 5, 8)])
def test_the_gradient_of_a_transposed_bfloat16_kernel(shape):
    x = (np.arange(np.prod(shape)) % 3).reshape(shape).astype(jnp.bfloat16)
    total = lambda kernel, x: jprim.linear(x, kernel, transposed=True).sum()
    with jprim.implementation("decomposition"):
        gradient = jax.jit(jax.grad(total))(np.ones((6, 8), jnp.bfloat16), x)
    np.testing.assert_array_equal(gradient, np.tile(np.float32(x).reshape(-1, 8).sum(0), (6, 1)))
