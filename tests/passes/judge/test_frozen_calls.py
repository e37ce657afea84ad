"""A frozen function takes its arguments, and heeds its context, as a jitted one does."""

import collections
import enum
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests import harness
from tests.passes.judge.helpers import assert_same, for_each, normal, python_calls

W, X = normal(8, 8), normal(4, 8)


def dense(w, x):
    return jax.nn.softmax(x @ w)


class Tensor:
    """Like PyTorch's, it can be read as an array, is hashed by identity, and can be changed."""

    def __array__(self, dtype=None, copy=None):
        return X


UNKNOWN = {"a tensor": Tensor(), "a tokenizer's result": collections.UserDict(x=X), "a set": {1}}


@for_each("value", UNKNOWN)
def test_an_argument_of_an_unknown_type_is_refused_by_name(value):
    frozen = jprim.freeze(lambda w, x, tokens: x @ w, W)
    with pytest.raises(TypeError, match=rf"(?s)(?=.*{type(value).__name__})(?=.*tokens)"):
        frozen(X, tokens=value)
    with pytest.raises(TypeError, match=type(value).__name__):
        frozen(X, {"inner": value})


class Mode(enum.Enum):
    FAST, EXACT = 1, 2


CONSTANTS = {
    "strings": ("fast", "exact"),
    "None": (None, "exact"),
    "enums": tuple(Mode),
    "dtypes": (np.dtype("float16"), np.dtype("float32")),
    "scalar types": (jnp.bfloat16, np.float32),
}


@for_each("first, second", CONSTANTS)
def test_a_plain_constant_picks_a_program(first, second):
    frozen = jprim.freeze(lambda w, x, mode: x + w if mode is first else x - w, jnp.float32(1))
    assert [frozen(5.0, first), frozen(5.0, mode=second), frozen(5.0, first)] == [6, 4, 6]


def test_numpy_and_jax_arrays_and_numbers_share_one_trace():
    traces = []
    frozen = jprim.freeze(lambda w, x, gain: traces.append(1) or gain * dense(w, x), W)
    frozen(X, 1.0)
    once = len(traces)
    assert_same(
        [frozen(jnp.asarray(X), 2.0), frozen(X + 0, 3.0)], [n * dense(W, X) for n in (2, 3)]
    )
    assert len(traces) == once


OPTIONS = [{"static_argnums": 1}, {"static_argnums": (1,)}, {"static_argnames": "size"}]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_static_arguments_count_from_the_frozen_functions_first(options):
    frozen = jprim.freeze(lambda w, x, size: (x @ w)[:size], W, **options)
    assert [len(frozen(X, 1)), len(frozen(X, size=2)), len(frozen(X, 3))] == [1, 2, 3]


def test_a_static_argument_may_be_of_any_hashable_type():
    frozen = jprim.freeze(lambda w, activation, x: activation(x @ w), W, static_argnums=0)
    assert_same([frozen(jnp.tanh, X), frozen(jnp.sin, X)], [np.tanh(X @ W), np.sin(X @ W)])
    with pytest.raises((TypeError, ValueError), match="hash"):
        frozen([jnp.tanh], X)


WITH_A_BOOL = {
    "not": lambda flag, x: jnp.where(~flag, x, 0.0),
    "a sum": lambda flag, x: x * (flag + flag),
    "a method": lambda flag, x: x * flag.astype(x.dtype),
    "cond": lambda flag, x: lax.cond(flag, jnp.sin, jnp.cos, x),
    "returned": lambda flag, x: (flag, x),
}


@for_each("fn", WITH_A_BOOL)
def test_a_python_bool_means_what_it_does_under_jit(fn):
    frozen = jprim.freeze(fn)
    for flag in True, False:
        wanted = jax.jit(fn)(flag, X)
        assert_same([frozen(flag, X), jprim.freeze(fn, flag)(X)], [wanted] * 2)


def test_a_python_bool_may_still_be_tested():
    def fn(x, negate, done):
        y = -x if negate else x
        return jnp.where(~done, y, 0.0), jnp.where(~negate, 1.0, 2.0)

    frozen = jprim.freeze(fn)
    for negate, done in (True, False), (False, False), (True, True), (True, False):
        wanted = fn(jnp.float32(3), np.bool_(negate), np.bool_(done))
        assert frozen(3.0, negate, done) == frozen(3.0, negate=negate, done=done) == wanted
    for negate in True, False:
        frozen = jprim.freeze(lambda negate, x: -x if negate else x, negate)
        assert frozen(3.0) == (-3 if negate else 3)


WITH_AN_INT = {
    "a method": lambda p, x: x * p[1].astype(x.dtype),
    "a division by zero": lambda p, x: x * (p[0] // p[1]),
    "an overflow": lambda p, x: x * (p[0] * 2**30),
}


@for_each("fn", WITH_AN_INT)
def test_a_fixed_python_int_means_what_it_does_under_jit(fn):
    assert_same(jprim.freeze(fn, (3, 0))(X), jax.jit(fn)((3, 0), X))


def test_a_fixed_python_int_may_still_be_a_size():
    fn = lambda heads, x: sum(x.reshape(heads, -1)[head] for head in range(heads))
    assert_same(jprim.freeze(fn, 2)(X), fn(2, X))


def test_a_users_context_picks_a_program():
    gain = jax.make_user_context(1.0)
    frozen = jprim.freeze(lambda w, x: x * (w * gain.value), jnp.float32(2))
    assert frozen(1.0) == 2
    with gain(5.0):
        assert frozen(1.0) == 10
    assert frozen(1.0) == 2


def noise(key, seed):
    """Of a fixed key, of a constant seed and of a traced one."""
    keys = key, jax.random.key(3), jax.random.key(seed)
    return [seed + jax.random.uniform(key, (4,), "float32") for key in keys]


SETTINGS = {
    "the seed's offset": {"jax_random_seed_offset": 1},
    "partitionable keys": {"jax_threefry_partitionable": False},
}


@for_each("flags", SETTINGS)
def test_a_setting_of_jax_picks_a_program_and_its_fixed_values(flags):
    key = jax.random.key(0)
    frozen, before = jprim.freeze(noise, key), noise(key, 0)
    assert_same(frozen(0), before)
    with harness.jax_flags(**flags):
        after = noise(key, 0)
        assert_same(frozen(0), after)
    assert not np.allclose(before, after)
    assert_same(frozen(0), before)


def test_the_size_of_a_named_axis_picks_a_program():
    frozen = jprim.freeze(lambda w, x: x * (w / lax.axis_size("i")) + lax.psum(x, "i"), 1.0)
    results = [jax.vmap(frozen, axis_name="i")(jnp.ones(n))[0] for n in (2, 4)]
    assert results == [2.5, 4.25]


def mesh_of(kind):
    return jax.make_mesh((2,), ("d",), (kind,), devices=jax.devices()[:2])


for_each_kind_of_mesh = for_each(
    "kind", {"explicit": jax.sharding.AxisType.Explicit, "auto": jax.sharding.AxisType.Auto}
)


@for_each_kind_of_mesh
@pytest.mark.parametrize("width", [8, 256])
def test_it_runs_inside_shard_map(kind, width):
    mesh, rows, w = mesh_of(kind), jax.P("d"), normal(width, width, spread=0.1)
    x = jax.device_put(normal(64, width), jax.NamedSharding(mesh, rows))
    sharded = functools.partial(jax.shard_map, mesh=mesh, in_specs=rows, out_specs=rows)
    frozen, wanted = jprim.freeze(dense, w), jax.jit(sharded(functools.partial(dense, w)))(x)
    assert_same([sharded(frozen)(x), jax.jit(sharded(frozen))(x)], [wanted] * 2)


@for_each_kind_of_mesh
def test_a_sharded_argument_gives_a_sharded_result(kind):
    x = jax.device_put(X, jax.NamedSharding(mesh_of(kind), jax.P("d")))
    frozen, wanted = jprim.freeze(dense, W), jax.jit(dense)(W, x)
    for result in frozen(x), jax.jit(frozen)(x):
        assert_same(result, wanted)
        assert result.sharding.is_equivalent_to(wanted.sharding, 2)


@for_each_kind_of_mesh
def test_a_call_under_a_mesh_leaves_nothing_on_it(kind):
    fn = lambda w, x: dense(jnp.sin(w), x)
    frozen, wanted = jprim.freeze(fn, jnp.asarray(W)), np.asarray(fn(W, X))
    with jax.set_mesh(mesh_of(kind)):
        assert_same(np.asarray(frozen(X)), wanted)
    assert_same(frozen(X), wanted)
    for device in jax.devices()[:2]:
        result = frozen(jax.device_put(X[:2], device))
        assert_same(result, wanted[:2])
        assert result.devices() == {device}


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_donated_argument_is_given_by_position_or_by_keyword(by_keyword):
    frozen = jprim.freeze(lambda w, x, cache: cache + w * x, jnp.float32(2), donate_argnums=1)
    x, cache = jnp.ones(4), jnp.ones(4)
    result = frozen(x, cache=cache) if by_keyword else frozen(x, cache)
    assert (result == 3).all() and cache.is_deleted() and not x.is_deleted()


@jax.tree_util.register_pytree_node_class
class Box:
    def __init__(self, a):
        self.a = jnp.asarray(a)

    def tree_flatten(self):
        return (self.a,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def test_a_pytree_whose_constructor_computes():
    frozen = jprim.freeze(lambda w, x: Box(x.a @ w.a), Box(W))
    assert_same(frozen(Box(X)).a, X @ W)


def test_a_gradient_may_pass_beside_it():
    frozen = jprim.freeze(dense, W)
    loss = lambda teacher, x: jnp.sum(x * lax.stop_gradient(teacher(x)))
    assert_same(jax.grad(functools.partial(loss, frozen))(X), dense(W, X))
    assert_same(jax.grad(lambda gain: jnp.sum(gain * frozen(X)))(jnp.float32(1)), np.float32(4))


def test_a_call_does_little_in_python_however_many_weights_there_are():
    def work(layers):
        mlp = lambda ws, x: functools.reduce(lambda x, w: jnp.tanh(x @ w), ws, x)
        frozen, x = jprim.freeze(mlp, list(normal(layers, 8, 8))), jnp.asarray(X)
        frozen(x), frozen(x)
        return python_calls(frozen, x)

    assert work(1) == work(12) <= 10


def test_a_fixed_numpy_number_is_an_array_where_only_that_works():
    fn = lambda count, x: count.at[()].add(1) * x
    assert jprim.freeze(fn, np.int32(2))(np.float32([1, 2])).tolist() == [3, 6]
