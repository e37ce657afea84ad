"""Rearranging ops with special values, mixed types, symbolic sizes and split axes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jprim


def round_trip(x):
    matrix = jprim.stack(jprim.unstack(x, axis=1), 1)
    return jprim.flatten(jprim.squeeze(jprim.unsqueeze(matrix, 1), 1))


def symbolic(shape, *constraints):
    return jax.ShapeDtypeStruct(
        jax.export.symbolic_shape(shape, constraints=constraints), "float32"
    )


@pytest.mark.parametrize(
    "x",
    [
        np.array([np.nan, -np.inf, -0.0, 1e-45], np.float32),
        np.array([65504, np.inf, -0.0, 6e-8], np.float16),
        np.array([2**31 - 1, -(2**31), 2**24 + 1, 0], np.int32),
        np.array([True, False, False, True]),
        np.array([1j, np.inf, -1, 0], np.complex64),
    ],
    ids=lambda x: x.dtype.name,
)
def test_every_bit_is_kept(x):
    assert np.asarray(jax.jit(round_trip)(x.reshape(2, 2))).tobytes() == x.tobytes()


def test_an_unused_slice_has_zero_gradient_whatever_it_holds():
    grad = jax.grad(lambda x: jprim.unstack(x)[1] ** 2)(np.float32([np.nan, 3, np.inf]))
    assert_array_equal(grad, [0, 6, 0])


@pytest.mark.parametrize(
    ("arrays", "dtype"),
    [
        ([np.float16(1), 2.5], None),
        ([np.float16(1), jnp.bfloat16(3e38)], None),
        ([np.int8(-1), np.uint8(255)], None),
        ([1, True], None),
        ([np.int32(2**24 + 1), np.float32(2.5)], jnp.int32),
        ([0.0, 2], bool),
    ],
)
def test_stack_has_the_types_of_jax_numpy(arrays, dtype):
    assert_array_equal(
        jprim.stack(arrays, dtype=dtype), jnp.stack(arrays, dtype=dtype), strict=True
    )


def test_each_stacked_array_gets_a_gradient_of_its_own_type():
    grads = jax.grad(lambda xs: jprim.stack(xs).sum())([jnp.bfloat16(1), jnp.float32(1)])
    assert [(grad.dtype, grad) for grad in grads] == [(jnp.bfloat16, 1), (jnp.float32, 1)]


def test_an_empty_axis_unstacks_to_nothing():
    assert jprim.unstack(np.ones((0, 2))) == ()
    assert jax.vmap(jprim.unstack)(np.ones((3, 0))) == ()


def test_vmap_does_not_squeeze_a_batch_of_one():
    assert jax.vmap(jprim.squeeze)(np.ones((1, 1, 3))).shape == (1, 3)


def test_vmap_flattens_each_scalar():
    assert jax.vmap(jprim.flatten)(np.ones(3)).shape == (3, 1)


def test_a_symbolic_size_may_not_decide_the_structure_of_the_result():
    with pytest.raises(ValueError, match=r"^squeeze: axis is None, but a symbolic size"):
        jax.eval_shape(jprim.squeeze, symbolic("b, 1"))
    with pytest.raises(ValueError, match=r"^unstack: x has the symbolic size b"):
        jax.eval_shape(jprim.unstack, symbolic("b, 1"))
    assert jax.eval_shape(jprim.squeeze, symbolic("b, 1", "b >= 2")).ndim == 1


@pytest.mark.thorough
@pytest.mark.parametrize("spec", [P("a", "b"), P(None, "a")], ids=str)
def test_any_axis_may_be_sharded(spec):
    x = np.arange(8, dtype=np.float32).reshape(4, 2)

    def fn(x):
        ys = [jprim.flatten(x), round_trip(x), jprim.stack([jnp.ones(x.shape), x])]
        return sum((y**2).sum() for y in ys), ys

    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        grad, ys = jax.jit(jax.grad(fn, has_aux=True))(jax.device_put(x, spec))
    assert_array_equal(grad, 6 * x)
    jax.tree.map(assert_array_equal, ys, [x.ravel(), x.ravel(), np.stack([np.ones_like(x), x])])
