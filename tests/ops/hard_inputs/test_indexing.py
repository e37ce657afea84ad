"""Look-ups with bad, narrow, wide and repeated indices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

import jprim

# Each is `x[index]` for two vectors.
LOOK_UPS = {
    "embedding": lambda x, index: jprim.embedding(index, x[:, None])[:, 0],
    "index_select": lambda x, index: jprim.index_select(x[None], index, axis=1)[0],
    "index_sample": lambda x, index: jprim.index_sample(x[None], index[None])[0],
}
each_look_up = pytest.mark.parametrize("look_up", LOOK_UPS.values(), ids=LOOK_UPS)
X = np.array([10, 20, 30], np.float32)


def value_and_gradient(look_up, x, index):
    y, pull_back = jax.vjp(lambda x: look_up(x, index), x)
    return y, pull_back(jnp.ones_like(y))[0]


@each_look_up
@pytest.mark.parametrize(
    "index", [np.int64(2**32 + 1), np.int64(1 - 2**32), np.uint64(2**63 + 1), np.int8(-1)], ids=str
)
def test_host_indices_are_checked_before_narrowing(look_up, index):
    with pytest.raises(IndexError, match=f"holds {index},"):
        look_up(X, index[None])


@each_look_up
@pytest.mark.parametrize(
    ("dtype", "bad"),
    [
        ("int8", [-1, 3]),
        ("int32", [-3, 2**31 - 1]),
        ("uint32", [2**32 - 1, 2**31 + 1]),
        ("int64", [2**32 + 1, 1 - 2**32]),
        ("uint64", [2**32 + 1, 2**64 - 1]),
    ],
)
def test_a_traced_bad_index_gives_nan_and_no_gradient(look_up, dtype, bad):
    with jax.enable_x64(dtype.endswith("64")):
        y, grad = jax.jit(value_and_gradient, static_argnums=0)(
            look_up, X, np.array([2, *bad], dtype)
        )
    assert_array_equal(y, [30, np.nan, np.nan])
    assert_array_equal(grad, [0, 0, 1])


@each_look_up
def test_a_traced_index_into_nothing_gives_nan(look_up):
    assert_array_equal(jax.jit(look_up)(X[:0], np.array([0])), [np.nan])


@each_look_up
def test_integers_stay_exact_and_a_missing_one_is_the_minimum(look_up):
    y = jax.jit(look_up)(np.array([2**31 - 1], np.int32), np.array([0, 1]))
    assert_array_equal(y, [2**31 - 1, -(2**31)])


@each_look_up
@pytest.mark.parametrize("index", [np.uint8(200), np.int8(127)], ids=str)
def test_a_narrow_index_into_a_longer_axis(look_up, index):
    assert_array_equal(look_up(np.arange(300.0), index[None]), [index])


@each_look_up
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_gradients_of_a_repeated_index_are_summed_in_float32(look_up, dtype):
    _, grad = value_and_gradient(look_up, X.astype(dtype), np.ones(4096, np.int32))
    assert grad.dtype == dtype
    assert_array_equal(np.float32(grad), [0, 4096, 0])


def test_a_table_shared_by_vmap_sums_its_gradient_in_float32():
    # Rounded example by example, 257 and -256 would cancel.
    weights = np.array([[256, 1], [-256, 0]], jnp.bfloat16)
    for look_up in (LOOK_UPS["embedding"], jprim.index_select):
        mapped = jax.vmap(look_up, (None, 0))
        loss = lambda x, mapped=mapped: (mapped(x, np.zeros((2, 2), int)) * weights).sum()
        assert jax.grad(loss)(jnp.ones(1, jnp.bfloat16)) == 1


@each_look_up
def test_elements_that_are_not_picked_do_not_leak(look_up):
    x = np.array([np.nan, -np.inf, 5], np.float32)
    y, grad = value_and_gradient(look_up, x, np.array([1, 2]))
    assert_array_equal(y, [-np.inf, 5])
    assert_array_equal(grad, [0, 1, 1])


def test_an_index_never_reaches_the_next_row():
    y = jax.jit(jprim.index_sample)(np.arange(4.0).reshape(2, 2), np.array([[2], [-1]]))
    assert np.isnan(y).all()


@each_look_up
def test_the_indexed_axis_may_be_symbolic(look_up):
    x, index = jax.export.symbolic_args_specs((X, np.zeros(1, np.int32)), ("n", "k"))
    exported = jax.export.export(jax.jit(look_up))(x, index)
    assert_array_equal(exported.call(X, np.int32([2, 3])), [30, np.nan])
    assert_array_equal(exported.call(X[:2], np.int32([2, 1, -1])), [np.nan, 20, np.nan])


@each_look_up
def test_a_host_index_is_not_narrowed_into_a_symbolic_axis(look_up):
    (x,) = jax.export.symbolic_args_specs((X,), "n")
    with pytest.raises(IndexError, match="holds 4294967297"):
        jax.eval_shape(lambda x: look_up(x, np.array([2**32 + 1])), x)


@pytest.mark.thorough
@pytest.mark.parametrize("x_spec", [P("a", "b"), P("b", "a"), P()], ids=str)
@pytest.mark.parametrize("index_spec", [P(None, "a"), P()], ids=str)
def test_any_axis_may_be_sharded(x_spec, index_spec):
    x, index = np.arange(16, dtype=np.float32).reshape(4, 4), np.arange(8).reshape(4, 2) % 3

    def fn(x, index):
        picked = [jprim.index_select(x, index, axis=1), jprim.index_sample(x, index)]
        return sum((y**2).sum() for y in picked), [*picked, jprim.one_hot(index, 4, axis=1)]

    evaluate = jax.jit(jax.grad(fn, has_aux=True))
    single = evaluate(x, index)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (AxisType.Explicit,) * 2)):
        sharded = evaluate(*jax.device_put((x, index), (x_spec, index_spec)))
    jax.tree.map(assert_array_equal, sharded, single)


def test_one_hot_checks_host_classes_before_narrowing():
    with pytest.raises(IndexError, match="x holds 4294967297"):
        jprim.one_hot(np.array([2**32 + 1]), 3)


@pytest.mark.parametrize("x", [2**32 + 1, 2**70, np.int64(1 - 2**32), np.uint64(2**63 + 1), -1, 3])
def test_lenient_one_hot_gives_zeros_however_wide_the_number(x):
    assert_array_equal(jprim.one_hot(x, 3, strict=False), [0, 0, 0])


@pytest.mark.parametrize(
    ("dtype", "missing"), [(jnp.bfloat16, np.nan), (jnp.int8, -128), (bool, False)]
)
def test_one_hot_marks_a_traced_bad_class(dtype, missing):
    y = jax.jit(lambda x: jprim.one_hot(x, 2, dtype=dtype))(np.array([1, -1, 2]))
    assert y.dtype == dtype
    assert_array_equal(np.float32(y), [[0, 1], [missing] * 2, [missing] * 2])


@pytest.mark.parametrize("x", [np.uint8(44), np.int8(44), np.uint32(44)], ids=repr)
def test_one_hot_does_not_count_classes_in_a_narrow_type(x):
    assert_array_equal(jprim.one_hot(x, 600), np.arange(600) == 44)


def test_one_hot_does_not_count_classes_in_a_half_type():
    assert_array_equal(np.float32(jprim.one_hot(257, 300, dtype=jnp.bfloat16)), np.eye(300)[257])


def test_one_hot_takes_a_computed_number_of_classes():
    x = jnp.array([1, 0])
    assert_array_equal(jprim.one_hot(x, x.max() + 1), [[0, 1], [1, 0]])


def test_one_hot_takes_a_symbolic_number_of_classes():
    (spec,) = jax.export.symbolic_args_specs((np.zeros(1, np.int32),), "n")
    exported = jax.export.export(jax.jit(lambda x: jprim.one_hot(x, x.shape[0])))(spec)
    assert_array_equal(exported.call(np.int32([2, 0, 1])), np.eye(3)[[2, 0, 1]])
    assert_array_equal(exported.call(np.int32([1, 2])), [[0, 1], [np.nan, np.nan]])
