"""Programs that are no textbook layer: `recompose` keeps their meaning, and does not crash."""

import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental.ode import odeint

import jprim
from jprim.passes.raising import backward, matcher
from jprim.passes.raising.patterns import activations
from tests import harness
from tests.harness import ops_in
from tests.passes.recompose.programs import (
    assert_same,
    check,
    check_on_either_side,
    with_gradient,
)

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(4, 8)).astype(np.float32), RNG.normal(0, 0.3, (8, 8)).astype(np.float32)
TIMES = np.float32([0, 0.5, 1])
either_pass = pytest.mark.parametrize("rewrite", [jprim.recompose, jprim.decompose])


@pytest.mark.thorough
def test_odeint_with_constant_times():
    fn = lambda w: odeint(lambda y, t: jnp.tanh(y @ w), X, TIMES, rtol=1e-6, atol=1e-6)
    assert "linear" in check_on_either_side(fn, W, tolerance=1e-4)


@either_pass
def test_a_custom_rule_may_index_a_constant_with_a_tracer(rewrite):
    scaled = jax.custom_vjp(lambda x, table: x * table[1])
    scaled.defvjp(
        lambda x, table: (x * table[1], table),
        lambda table, g: (g * table[jnp.argmax(g) * 0 + 1], None),
    )
    fn = lambda x: jax.jit(scaled)(jprim.relu(x), TIMES).sum()
    assert_same(jax.jit(jax.grad(rewrite(lambda x: fn(x) + 1)))(X), jnp.asarray((X > 0) * TIMES[1]))


def test_a_constant_result_is_an_array():
    _, constant = jprim.recompose(lambda x: (x + 1, jax.jit(lambda: 2.0)()))(jnp.ones(2))
    assert isinstance(constant, jax.Array) and constant == 2


@pytest.mark.thorough
@pytest.mark.parametrize("transform", [lambda f: f, jax.grad])
def test_no_tracer_leaks(transform):
    def loss(w, x):
        layer = lambda x: nn.BatchNorm(False).init_with_output(jax.random.key(0), x @ w)[0]
        return jprim.recompose(transform(lambda x: jax.nn.gelu(layer(x)).sum()))(x).sum()

    with jax.checking_leaks():
        assert "gelu" in ops_in(jax.grad(loss), W, X)


@pytest.mark.parametrize("condition", [True, False])
def test_a_branch_that_is_not_taken(condition):
    def fn(x, w, b):
        a, skip = jnp.split(x, 2, -1)
        branches = (a @ w, skip) if condition else (skip, a @ w)
        return jnp.sin(jnp.where(condition, *branches) + b)

    assert "linear" in check_on_either_side(fn, X, W[:4, :4], W[0, :4])


@either_pass
def test_equinox_state_is_carried(rewrite):
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(8, "batch", mode="batch")
    fn = lambda x, state: jax.vmap(norm, (0, None), (0, None), axis_name="batch")(x, state)
    direct = lambda x, state: (x, state.set(norm.batch_counter, state.get(norm.batch_counter) + 1))
    for program in (fn, direct):
        assert_same(*(jax.jit(f)(X, state) for f in (rewrite(program), program)))


@jax.tree_util.register_pytree_node_class
class Doubled:
    def __init__(self, x):
        self.x = x

    def tree_flatten(self):
        return (self.x * 2,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(leaves[0] / 2)


@either_pass
def test_a_pytree_may_compute_its_leaves(rewrite):
    result = rewrite(lambda box: Doubled(jax.nn.silu(box.x)))(Doubled(jnp.asarray(X)))
    assert_same(result.x, jax.nn.silu(X))

    def also_changes(box, state):
        state["x"] = box.x

    box, state = Doubled(jnp.asarray(X)), {"x": 0 * X}
    if rewrite is jprim.recompose:
        rewrite(also_changes)(box, state)
        assert_same(state["x"], box.x)
    else:
        with pytest.raises(ValueError, match="changes its arguments"):
            rewrite(also_changes)(box, state)


@pytest.mark.parametrize(
    "step",
    [
        lambda x, i: lax.convert_element_type(x, (jnp.bfloat16, np.float32)[i % 2]),
        lambda x, i: x.reshape(((8, 4), (4, 8))[i % 2]),
    ],
    ids=["casts", "reshapes"],
)
def test_a_long_chain_of_views(step):
    def fn(x, w):
        for i in range(1200):
            x = step(x, i)
        return x @ w

    assert ops_in(jprim.recompose(fn), X, W) == ["linear"]


@either_pass
@pytest.mark.parametrize("axis", [np.int32(0), np.array(0), jnp.int32(0)], ids=type)
def test_a_number_whose_value_is_known_may_be_an_axis(rewrite, axis):
    fn = lambda x, axis, flag: jax.nn.silu(x).sum(int(axis)) if flag else x
    assert_same(rewrite(fn)(X, axis=axis, flag=np.True_), jax.nn.silu(X).sum(0))


@pytest.mark.parametrize("place", [(matcher._Survey, "match"), (backward.Finder, "candidates")])
def test_a_fault_of_its_own_warns_once_and_leaves_the_code(monkeypatch, place):
    def faulty(*_):
        raise ValueError("not enough values")

    fn = lambda x: jax.nn.silu(jnp.sin(jax.nn.silu(x)))
    monkeypatch.setattr(*place, faulty)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert ops_in(jprim.recompose(fn), X) == []
    (warning,) = caught
    assert "silu (ValueError: not enough values)" in str(warning.message)
    with pytest.raises(RuntimeWarning, match="has a fault"):
        jprim.recompose(fn)(X)


def test_a_faulty_replacement_leaves_only_its_own_matches(monkeypatch):
    monkeypatch.setattr(activations.activation, "silu", lambda x: x.reshape(-1, 7)[99, 99, 99])
    with pytest.warns(RuntimeWarning, match="pattern silu"):
        assert check(lambda x: jax.nn.gelu(jax.nn.silu(x)), X) == ["gelu"]


POLICIES = jax.checkpoint_policies


@pytest.mark.parametrize(
    "policy", [POLICIES.dots_saveable, POLICIES.dots_with_no_batch_dims_saveable, None]
)
@pytest.mark.slow
def test_a_checkpoint_policy_saves_what_it_did(policy):
    block = lambda x, w: jnp.sin(jax.nn.gelu(x @ w + 1) @ w.T)
    remat = lambda fn: jax.checkpoint(fn, policy=policy)
    programs = remat(block), jprim.recompose(remat(block)), remat(jprim.recompose(block))
    plain, *ours = (jprim.explain(with_gradient(fn), X, W).product_flops for fn in programs)
    assert ours == [plain, plain]
    check_on_either_side(programs[0], X, W)


def _custom_jvp(fn):
    wrapped = jax.custom_jvp(lambda x: fn(x))
    wrapped.defjvps(lambda tangent, *_: 3 * tangent)
    return wrapped


def _custom_vjp(fn):
    wrapped = jax.custom_vjp(lambda x: fn(x))
    wrapped.defvjp(lambda x: (fn(x), None), lambda _, g: (3 * g,))
    return wrapped


FUTURE_DEFAULTS = {
    "jax_remat3": lambda fn: lambda x: jax.checkpoint(fn)(x),
    "jax_scan3": lambda fn: lambda x: lax.scan(lambda c, _: (fn(c), None), x, length=2)[0],
    "jax_custom_jvp3": lambda fn: lambda x: _custom_jvp(fn)(x),
    "jax_custom_vjp3": lambda fn: lambda x: _custom_vjp(fn)(x),
}


@pytest.mark.parametrize("flag", FUTURE_DEFAULTS)
def test_it_reaches_inside_under_future_defaults(flag):
    fn = FUTURE_DEFAULTS[flag](lambda x: jax.nn.softmax(jax.nn.gelu(x) @ x.T) @ x)
    with harness.jax_flags(**{flag: True}):
        rows = jprim.explain(jprim.recompose(fn), X).rows
        assert {"gelu", "dot_product_attention"} <= {row.op for row in rows}
        # JAX cannot yet transpose the new scan.
        transform = (lambda f: f) if flag == "jax_scan3" else with_gradient
        assert_same(*(jax.jit(transform(f))(X) for f in (jprim.recompose(fn), fn)))


HEADS = RNG.normal(size=(3, 1, 8, 2, 4)).astype(np.float32)
CAUSAL = np.tri(8, dtype=bool)[None, None]


def left_padding(value, dtype):
    return np.where(np.arange(8) < 3, value, 0).astype(dtype)[None, None, None]


@pytest.mark.slow
@pytest.mark.parametrize("implementation", ["native", "decomposition"])
@pytest.mark.parametrize("attend", [jax.nn.dot_product_attention, nn.dot_product_attention])
def test_no_gradient_passes_through_masked_keys_that_a_bias_sinks_to(attend, implementation):
    fn = lambda q, k, v, bias: attend(q, k, v, bias, CAUSAL)
    with jprim.implementation(implementation):
        ops = check_on_either_side(fn, *HEADS, left_padding(np.finfo(np.float32).min, np.float32))
    assert "dot_product_attention_grad" in ops


@pytest.mark.parametrize("implementation", ["native", "decomposition"])
@pytest.mark.parametrize(
    "dtype, value", [(np.float16, -65504), (np.float16, -1e4), (jnp.bfloat16, -1e4)]
)
def test_a_half_precision_bias_absorbs_the_logits(dtype, value, implementation):
    query, key, values = HEADS.astype(dtype)
    bias = np.where(CAUSAL & (left_padding(1, bool) == 0), 0, value).astype(dtype)
    fn = jprim.recompose(lambda *xs: nn.dot_product_attention(*xs, bias))
    with jprim.implementation(implementation):
        assert ops_in(fn, query, key, values) == ["dot_product_attention"]
        y = np.float64(jax.jit(fn)(query, key, values))
    np.testing.assert_allclose(y[0, :3], [np.float64(values)[0].mean(0)] * 3, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("fill", [-1e30, -1e4, -2.0, 0.0])
@pytest.mark.parametrize("cap", [None, 1.5])
def test_any_fill_and_a_soft_cap_are_exact(fill, cap):
    def fn(q, k, v):
        logits = q @ k.T if cap is None else cap * jnp.tanh(q @ k.T / cap)
        return jax.nn.softmax(jnp.where(np.tri(8, k=-1, dtype=bool), logits, fill)) @ v

    with jprim.implementation("native"):
        ops = check_on_either_side(fn, *HEADS.reshape(3, 8, 8))
    assert sorted(ops) == ["dot_product_attention", "dot_product_attention_grad"]


def test_an_infinite_value_reaches_its_own_feature():
    fn = lambda x, v: jax.nn.softmax(jnp.where(jnp.tri(2, dtype=bool), x @ x.T, -jnp.inf)) @ v
    y = jax.jit(jprim.recompose(fn))(
        np.zeros((2, 2), np.float32), np.float32([[np.inf, 1], [2, 3]])
    )
    np.testing.assert_array_equal(y, [[np.inf, 1], [np.inf, 2]])


def spec(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def unrolled_look_ups(table, ids):
    return sum(jnp.sin(table[row]) for row in ids)


WASTEFUL = {
    "look-ups": (unrolled_look_ups, spec(50000, 256), spec(12, 64, dtype=np.int32)),
    "half look-ups": (
        unrolled_look_ups,
        spec(20000, 256, dtype=jnp.bfloat16),
        spec(8, 64, dtype=np.int32),
    ),
    "one key head": (
        lambda q, k, v: jnp.einsum(
            "bhij,bjd->bhid", jax.nn.softmax(jnp.einsum("bhid,bjd->bhij", q, k)), v
        ),
        *(spec(2, 8, 1024, 64), spec(2, 1024, 64), spec(2, 1024, 64)),
    ),
    "shared keys": (
        lambda x, k, v: jax.nn.softmax(x @ k.T) @ v,
        spec(4, 1024, 64),
        spec(1024, 64),
        spec(1024, 64),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WASTEFUL)
def test_a_gradient_takes_no_more_memory_than_it_did(name):
    fn, *args = WASTEFUL[name]
    gradient = lambda f: jax.grad(
        lambda *xs: jnp.sin(f(*xs)).sum(), range(len(args)), allow_int=True
    )
    programs = gradient(fn), gradient(jprim.recompose(fn)), jprim.recompose(gradient(fn))
    plain, *ours = (
        jax.jit(f).lower(*args).compile().memory_analysis().temp_size_in_bytes for f in programs
    )
    assert max(ours) <= 1.25 * plain + 8e6


def test_a_tied_table_is_not_copied_to_be_transposed():
    head = jprim.recompose(lambda table, ids: jnp.sin(table[ids]) @ table.T)
    compiled = jax.jit(head).lower(spec(20000, 384), spec(256, dtype=np.int32)).compile()
    assert "linear" in harness.kernels_in(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes < 2e6


def test_a_table_that_is_read_several_times_gets_each_gradient():
    def fn(table, ids):
        return sum(jnp.sin(table[row]) for row in ids) + table[ids[0, :1]] * table[0]

    ops = check(with_gradient(fn), W, np.int32([[0, 3], [3, 3], [7, 1]]))
    assert (ops.count("embedding"), ops.count("embedding_grad")) == (4, 4)


LOSSES = {
    "optax": optax.softmax_cross_entropy_with_integer_labels,
    "one-hot": lambda x, labels: optax.softmax_cross_entropy(x, jax.nn.one_hot(labels, 8)),
    "picked": lambda x, labels: -jnp.take_along_axis(jax.nn.log_softmax(x), labels[..., None], -1),
}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(4,), (2, 1, 2)])
@pytest.mark.parametrize("name", LOSSES)
def test_cross_entropy_keeps_what_each_label_did(name, shape):
    # One wraps, and one is out of range: its loss is NaN, and its gradient is not.
    labels = np.int32([3, -1, -100, 7]).reshape(shape)
    ops = check_on_either_side(LOSSES[name], X.reshape(*shape, 8), labels)
    assert sorted(ops) == ["cross_entropy", "cross_entropy_grad"]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: jax.nn.logsumexp(x, 1) - jnp.take_along_axis(2 * x, i[:, None], 1)[:, 0],
        lambda x, i: jax.nn.logsumexp(x, 0) - jnp.take_along_axis(x, i[:, None], 1)[:, 0],
        lambda x, i: jax.nn.logsumexp(x, 1) - jnp.take_along_axis(x, i[:, None], 1, "clip")[:, 0],
        lambda x, i: jax.nn.logsumexp(x, 1) - jnp.take_along_axis(x, i[:, None], 1),
    ],
    ids=["other logits", "other axis", "clipped", "broadcast"],
)
def test_a_near_miss_of_cross_entropy_stays(fn):
    assert "cross_entropy" not in check(fn, W, np.arange(8, dtype=np.int32) * 3 % 11)
