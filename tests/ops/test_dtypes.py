"""Type promotion."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests import harness

TYPES = [bool, jnp.uint8, jnp.int32, jnp.bfloat16, jnp.float16, jnp.float32, jnp.complex64]
OPERANDS = [*(np.array([2, 1]).astype(dtype) for dtype in TYPES), 2, 2.0, 2j]


def type_of(fn, *operands):
    (aval,) = jax.make_jaxpr(fn)(*operands).out_avals
    return aval.dtype, aval.weak_type


@pytest.mark.parametrize("name", ["add", "subtract", "multiply", "divide"])
def test_arithmetic_promotes_as_jax_numpy_does(name):
    for x, y in itertools.product(OPERANDS, repeat=2):
        if name != "subtract" or not jnp.result_type(x) == jnp.result_type(y) == jnp.bool_:
            assert type_of(getattr(jprim, name), x, y) == type_of(getattr(jnp, name), x, y), (x, y)


@pytest.mark.parametrize(
    "ours, theirs", [(jprim.sqrt, jnp.sqrt), (jprim.mean, jnp.mean)], ids=["sqrt", "mean"]
)
def test_integers_become_floats_as_in_jax_numpy(ours, theirs):
    for x in OPERANDS:
        assert ours(x).dtype == theirs(x).dtype
        np.testing.assert_allclose(np.complex128(ours(x)), np.complex128(theirs(x)), 1e-6)


@pytest.mark.parametrize("name", ["gelu", "softmax", "log_softmax"])
def test_activations_take_integers_as_jax_nn_does(name):
    x = np.arange(-2, 3)
    harness.assert_close(getattr(jprim, name)(x), getattr(jax.nn, name)(x.astype(np.float32)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.int32, "float16"])
def test_mean_takes_a_dtype(dtype):
    result = jprim.mean(np.array([1, 2, 6]), None, dtype)
    assert (result.dtype, result) == (dtype, 3)


def test_linear_promotes_its_three_operands():
    for types in itertools.product([jnp.int32, jnp.bfloat16, jnp.float32], repeat=3):
        x, kernel, bias = (
            np.ones(shape, t) for shape, t in zip([(2,), (2, 3), (3,)], types, strict=True)
        )
        assert type_of(jprim.linear, x, kernel, bias) == type_of(
            lambda *a: a[0] @ a[1] + a[2], x, kernel, bias
        )


def test_linear_keeps_half_operands_in_its_products():
    x, kernel = jnp.ones((2, 4), jnp.bfloat16), jnp.ones((4, 3), jnp.bfloat16)
    both = jax.value_and_grad(lambda *a: jprim.linear(*a).sum(), (0, 1))
    products = [
        e
        for e in jax.make_jaxpr(jprim.decompose(both))(x, kernel).eqns
        if e.primitive.name == "dot_general"
    ]
    types = [[v.aval.dtype for v in (*e.invars, *e.outvars)] for e in products]
    assert types == [[jnp.bfloat16, jnp.bfloat16, jnp.float32]] * 3


def test_a_gradient_has_its_operands_dtype():
    x, wide = jnp.ones((2, 3), jnp.bfloat16), jnp.ones(3, jnp.float32)
    assert jprim.layer_norm(x, wide, wide).dtype == jnp.bfloat16
    for fn in (
        jprim.layer_norm,
        jprim.add,
        jprim.multiply,
        lambda x, w: jprim.linear(x, w[:, None]),
    ):
        gradients = jax.grad(lambda *a, fn=fn: fn(*a).sum(), (0, 1))(x, wide)
        assert [g.dtype for g in gradients] == [jnp.bfloat16, jnp.float32]


def test_gradients_of_complex_arithmetic():
    x, z = np.float32([1, 2]), np.complex64([1 + 2j, 3 - 1j])
    for ours, theirs in ((jprim.add, jnp.add), (jprim.multiply, jnp.multiply)):
        a, b = (jax.grad(lambda *v, f=f: abs(f(*v)).sum(), (0, 1))(x, z) for f in (ours, theirs))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6, strict=True), a, b)


def test_strict_promotion_is_respected():
    with jax.numpy_dtype_promotion("strict"), pytest.raises(ValueError, match=r"^add: .*promotion"):
        jprim.add(jnp.ones(2, jnp.bfloat16), jnp.ones(2))
