"""`freeze` on models and closures as people write them, and what it keeps alive."""

import dataclasses
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests.optional import nnx
from tests.passes.judge import comparison
from tests.passes.judge.helpers import assert_same, compiled, for_each, for_each_door, normal, spec


@pytest.mark.parametrize("transform", ["jit", "remat"])
def test_an_nnx_transformation_inside_a_model_changes_no_state(transform):
    class Model(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(8, 8, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return getattr(nnx, transform)(lambda layer, x: layer(x))(self.layer, x)

    model, x = Model(), normal(2, 8)
    assert_same(jprim.freeze(model)(x), model(x))


def test_a_random_key_that_is_counted_but_not_used_is_no_state():
    model, x = nnx.RNN(nnx.SimpleCell(8, 8, rngs=nnx.Rngs(0))), normal(2, 3, 8)
    assert_same(jprim.freeze(model)(x), model(x))
    with pytest.raises(ValueError, match="changes its state"):
        jprim.freeze(nnx.Dropout(0.5, rngs=nnx.Rngs(0)))(x)


def test_one_flag_may_be_tested_by_identity_and_another_negated():
    class Model(eqx.Module):
        w: jax.Array
        residual: bool

        def __call__(self, x, done):
            return jnp.where(~done, x * self.w + (x if self.residual is True else 0), -1)

    frozen = jprim.freeze(Model(jnp.ones(2), True))
    assert [frozen(np.ones(2), done)[0] for done in (False, True)] == [2, -1]


@dataclasses.dataclass(slots=True)
class Slots:
    w: object


def appended():
    versions = [jnp.ones(3)]
    return lambda x: x * versions[-1], lambda: versions.append(jnp.full(3, 5.0))


def written_in_place(array):
    return lambda x: x * array, lambda: array.fill(5)


def assigned(read, first):
    model = Slots(first)
    return lambda x: x * read(model.w), lambda: setattr(model, "w", 5 * first)


CHANGES = {
    "a later version is appended": appended,
    "integers in place": lambda: written_in_place(np.ones(3, np.int32)),
    "a number in place": lambda: written_in_place(np.ones((), np.float32)),
    "a slot": lambda: assigned(lambda w: w, jnp.ones(3)),
    "a single number": lambda: assigned(lambda w: w, jnp.ones(())),
    "a number read by Python": lambda: assigned(float, jnp.ones(())),
}


@for_each("make", CHANGES)
@pytest.mark.parametrize("is_called_first", [False, True])
def test_a_change_gives_the_old_weights_or_an_error(make, is_called_first):
    fn, change = make()
    frozen = jprim.freeze(fn)
    if is_called_first:
        frozen(np.ones(3))
    change()
    try:
        np.testing.assert_array_equal(frozen(np.ones((2, 3))), 1)
    except ValueError as error:
        assert "pass the weights as a fixed argument" in str(error)


def test_a_change_to_something_else_is_no_error():
    model = Slots((jnp.ones(1), np.zeros(10, np.float32)))
    frozen = jprim.freeze(lambda x: x * model.w[0] + np.arange(len(x), dtype="f"))
    model.w[1][0] = 0.1
    np.testing.assert_array_equal(frozen(np.ones(3)), [1, 2, 3])


def test_a_reference_is_read_once_if_fixed_and_updated_if_not():
    def step(w, total, x):
        total[...] += w[...] * x

    w, total = jax.new_ref(jnp.ones(2)), jax.new_ref(jnp.zeros(2))
    frozen = jprim.freeze(step, w)
    w[...] = jnp.full(2, 5.0)
    frozen(total, 3.0)
    np.testing.assert_array_equal(total[...], 3)


@for_each_door
@pytest.mark.slow
def test_weights_inside_a_jitted_closure_are_freed(door):
    def used():
        w = jnp.asarray(normal(256, 256)) + 1
        inner = jax.jit(lambda x: jax.nn.gelu(x @ w))
        door(lambda shift, x: inner(x) + shift, 1.0)(normal(64, 256)).block_until_ready()
        return weakref.ref(w)

    alive = used()
    gc.collect()
    assert alive() is None


def test_a_donated_cache_that_is_scanned_with_the_layers_stays_in_place():
    def step(weights, cache, x):
        def layer(x, both):
            x = jnp.tanh(x @ both[0])
            return x + both[1].mean(0), both[1].at[3].set(x[0])

        return lax.scan(layer, x, (weights, cache))

    weights, x, cache = normal(4, 144, 144, spread=0.1), normal(1, 144), normal(4, 8, 144)
    frozen = jprim.freeze(step, weights)
    assert_same(frozen(cache, x), jax.jit(step)(weights, cache, x))
    large = spec(4, 30_000, 144)
    ours, plain = (
        jax.jit(fn, donate_argnums=0).lower(large, x).compile()
        for fn in (frozen, lambda *args: step(weights, *args))
    )
    comparison.assert_memory_within_limit(*map(comparison.temporaries, (ours, plain)))


@pytest.mark.slow
def test_what_each_shape_stores_is_bounded():
    table = normal(1024, 1024)
    frozen, before = jprim.freeze(lambda w, x: x + 2 * w[: len(x)], table), []
    for rows in range(1024, 1018, -1):
        frozen(np.ones((rows, 1), np.float32))
        gc.collect()
        before.append(sum(x.nbytes for x in jax.live_arrays()))
    assert before[-1] - before[0] <= table.nbytes + 2**22


def test_a_large_product_stays_in_a_branch_that_may_not_be_taken():
    def fn(rows, x, flag):
        return lax.cond(flag, lambda: x + jax.nn.logsumexp(rows @ rows.T, 1).mean(), lambda: x)

    program = compiled(jprim.freeze(fn, normal(1000, 16)), spec(), spec(dtype=bool))
    assert comparison.temporaries(program) >= 4 * 1000**2


def test_a_symbolic_size_is_not_fixed():
    fn, w = lambda w, x: x @ (w / x.shape[0]), normal(8, 8)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    exported = jax.export.export(jax.jit(jprim.freeze(fn, w)))(rows)
    assert_same(exported.call(normal(3, 8)), jax.jit(fn)(w, normal(3, 8)))


def test_a_recurrence_on_a_mesh():
    def rnn(w, xs):
        return lax.scan(lambda h, x: (jnp.tanh(x @ w + h @ w),) * 2, 0 * xs[0], xs)[1]

    w, xs = normal(128, 128, spread=0.1), normal(8, 16, 128)
    frozen = jprim.freeze(rnn, w)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        xs = jax.device_put(xs, jax.P(None, "rows"))
        assert_same(frozen(xs), jax.jit(rnn)(w, xs))


def test_narrowing_under_strict_promotion():
    w, x = normal(32, 32), normal(2, 32)
    with jax.numpy_dtype_promotion("strict"):
        assert_same(jprim.freeze(jnp.dot, w.T, weights="int8")(x.T), jnp.dot(w.T, x.T), 0.03)
