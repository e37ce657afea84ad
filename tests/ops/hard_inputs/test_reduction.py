"""Reductions at the ends of the range, at singular points and in half types."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jprim
from tests.harness import assert_close
from tests.ops.cases.reduction import p_norm as reference

INF, NAN = np.inf, np.nan


def norms_and_slopes(rows, p, dtype=np.float32):
    """Each row's norm and gradient. Forward mode must agree."""
    norm = lambda x: jprim.p_norm(x, p)
    evaluate = jax.vmap(lambda x: (norm(x), jax.grad(norm)(x), jax.jacfwd(norm)(x)))
    norms, slopes, forward = jax.jit(evaluate)(np.asarray(rows, dtype))
    is_defined = ~np.isnan(norms)
    np.testing.assert_allclose(forward[is_defined], slopes[is_defined], 1e-6)
    return np.float64(norms), np.float64(slopes)


@pytest.mark.parametrize("p", [2, 1, 3, 1.5, 0.5, 100, -1, -2.5])
def test_p_norm_whose_powers_leave_the_range(p):
    row = np.array([5, -12, 9.5])
    sizes = np.array([1e-36, 1e-23, 1e-13, 1, 2e11, 1e19, 4e36])
    norms, slopes = norms_and_slopes(sizes[:, None] * row, p)
    # A relative error in an element is p times as large in its slope.
    rtol = 2e-6 * max(1, p / 5)
    np.testing.assert_allclose(norms, sizes * reference(row, p), 2e-6)
    wanted = np.sign(row) * (np.abs(row) / reference(row, p)) ** (p - 1)
    np.testing.assert_allclose(slopes, np.broadcast_to(wanted, slopes.shape), rtol, 1e-37)


@pytest.mark.parametrize("p", [2, 3, 1e9])
def test_p_norm_near_and_beyond_the_largest_float(p):
    norms, slopes = norms_and_slopes([[3e38, 1], [3e38, -3e38], [-INF, 1]], p)
    np.testing.assert_allclose(norms, [3e38, 3e38 if p > 3 else INF, INF], 1e-6)
    tied = 2 ** (1 / p - 1)
    np.testing.assert_allclose(slopes, [[1, 0], [tied, -tied], [-1, 0]], 1e-6, 1e-37)


@pytest.mark.parametrize("p", [2, 1, 0, 0.5, 3, -1, INF, -INF])
def test_p_norm_of_zeros_and_nan(p):
    norms, slopes = norms_and_slopes([[0, 0], [0, -4], [NAN, 1]], p)
    with_a_zero = {0: 1}.get(p, 4 if p > 0 else 0)
    np.testing.assert_allclose(norms, [0, with_a_zero, NAN], 1e-6)
    np.testing.assert_allclose(slopes[:2], [[0, 0], [0, -1 if p > 0 else 0]], 1e-6)


@pytest.mark.parametrize("p", [2, 3])
def test_second_derivatives_of_p_norm_with_ties_and_zeros(p):
    x = np.array([2.0, -2.0, 0.0, 1.0])
    norm = reference(x, p)
    slopes = np.sign(x) * (np.abs(x) / norm) ** (p - 1)
    wanted = (p - 1) / norm * (np.diag((np.abs(x) / norm) ** (p - 2)) - np.outer(slopes, slopes))
    hessian = jax.jit(jax.hessian(lambda x: jprim.p_norm(x, p)))
    np.testing.assert_allclose(hessian(x), wanted, 1e-5, 1e-7)
    assert np.isfinite(hessian(0 * x)).all()


def test_ties_share_the_gradient_of_the_largest_magnitude():
    np.testing.assert_array_equal(norms_and_slopes([[3, -3, 1]], INF)[1], [[0.5, -0.5, 0]])


def test_p_norm_in_float64():
    with jax.enable_x64():
        norms, _ = norms_and_slopes([[5e300, 12e300], [5e-300, 12e-300]], 2, np.float64)
    np.testing.assert_allclose(norms, [13e300, 13e-300], 1e-15)


def test_half_types_are_summed_in_float32():
    assert jprim.p_norm(np.float16([3000, 4000])) == 5000
    ones = jnp.ones(4096, jnp.bfloat16)
    assert jprim.squared_l2_norm(ones) == jprim.p_norm(ones, 1) == jprim.p_norm(ones, 0) == 4096
    assert jprim.squared_l2_norm(np.full(4096, 2.0**-13, np.float16)) == 2.0**-14


def test_integers_do_not_wrap():
    x = np.int8([-128, 96])
    assert (jprim.p_norm(x), jprim.p_norm(x, INF), jprim.squared_l2_norm(x)) == (160, 128, 25600)


def test_any_sees_what_a_sum_or_a_cast_would_lose():
    for x in ([1, -1], [NAN], [1e-30], [1j], np.uint8([128, 128])):
        assert jprim.any(np.asarray(x))
    assert not jprim.any(np.float32([-0.0, NAN]), where=np.array([True, False]))


def test_equal_all_compares_values():
    assert jprim.equal_all(np.float32([INF, 0.0]), np.float16([INF, -0.0]))
    assert not jprim.equal_all(NAN, NAN)
    assert not jprim.equal_all(np.zeros((0, 2)), np.zeros((0, 3)))
    assert not jprim.equal_all(np.int32([2**24]), np.int32([2**24 + 1]))
    assert not jprim.equal_all(np.int32([-1]), np.uint32([2**32 - 1]))


def test_equal_all_refuses_to_guess_about_symbolic_sizes():
    a, b = jax.export.symbolic_shape("a, b")
    spec = lambda *shape: jax.ShapeDtypeStruct(shape, np.float32)
    assert jax.eval_shape(jprim.equal_all, spec(a, 2), spec(b, 3)).shape == ()
    with pytest.raises(ValueError, match=r"^equal_all: .* use one symbol"):
        jax.eval_shape(jprim.equal_all, spec(a), spec(b))


def test_the_reduced_axis_may_be_sharded():
    x = np.random.default_rng(0).normal(size=(3, 8)).astype(np.float32)
    norms = lambda x: sum(jprim.p_norm(x, p, 1) for p in (0, 0.5, 2, 3, INF)).sum()
    evaluate = jax.jit(lambda x: (jax.value_and_grad(norms)(x), jprim.any(x, 1, where=x > 1)))
    single = evaluate(x)
    with jax.set_mesh(jax.make_mesh((4,), ("data",), (AxisType.Explicit,))):
        assert_close(evaluate(jax.device_put(x, P(None, "data"))), single)
