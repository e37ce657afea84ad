"""`recompose` never changes what a program means: near misses, and the corners of each op."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests.harness import ops_in
from tests.passes.recompose.programs import assert_same, check, evaluated, with_gradient

KEY = jax.random.key(1)
# Square, so that a wrong axis still fits.
X = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)
IMAGES = X.reshape(1, 6, 3, 2)
HEADS = X.reshape(1, 6, 2, 3)
TRIANGLE = np.tri(6, dtype=bool)


def gelu(x, cubic=0.044715, power=3):
    return x * (0.5 * (1 + jnp.tanh(np.float32(np.sqrt(2 / np.pi)) * (x + cubic * x**power))))


def softmax(x, peak_axis=1, sum_axis=1, keepdims=True, after_exp=lambda x: x):
    exps = after_exp(jnp.exp(x - x.max(peak_axis, keepdims=True)))
    return exps / exps.sum(sum_axis, keepdims=keepdims)


def layer_norm(x, mean_axis=1, count=6, epsilon=1e-5, on_mean=lambda x: x, extras=lambda **_: ()):
    mean = on_mean(x.mean(mean_axis, keepdims=True))
    variance = jnp.square(x - mean).sum(1, keepdims=True) / count
    y = (x - mean) * lax.rsqrt(variance + epsilon)
    return y, extras(mean=mean, variance=variance)


def dropout(x, divisor=0.8, fill=0.0, draw=lambda: jax.random.bernoulli(KEY, 0.8, X.shape)):
    return jnp.where(draw(), x / divisor, fill)


def dropout_and_mask(x):
    mask = jax.random.bernoulli(KEY, 0.8, x.shape)
    return dropout(x, draw=lambda: mask), mask


def attention(x, fill=-3e38, axis=-1, precision=None, on_weights=lambda x: x):
    logits = jnp.where(TRIANGLE, jnp.dot(x, x.T, precision=precision) / 2, fill)
    return on_weights(jax.nn.softmax(logits, axis)) @ x


def pooled(x, count=4, **options):
    return lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1,) * 4, "VALID", **options) / count


def convolved(x, **options):
    options = {"padding": "VALID", "dimension_numbers": ("NHWC", "HWIO", "NHWC")} | options
    return lax.conv_general_dilated(x, x[0, :2, :2, :, None], (1, 1), **options)


def rounded(x):
    return x.astype(jnp.bfloat16).astype(jnp.float32)


@pytest.mark.parametrize(
    "fn, x, op",
    [
        (gelu, X, "gelu"),
        (softmax, X, "softmax"),
        (layer_norm, X, "layer_norm"),
        (dropout, X, "dropout"),
        (attention, X, "dot_product_attention"),
        (pooled, IMAGES, "avg_pool2d"),
        (convolved, IMAGES, "conv2d"),
    ],
)
def test_what_the_near_misses_are_near_is_raised(fn, x, op):
    assert check(fn, x) == [op]


NEAR_MISSES = {
    "gelu with another constant": lambda x: gelu(x, cubic=0.0447),
    "gelu with another power": lambda x: gelu(x, power=5),
    "silu of two arrays": lambda x: x * jax.nn.sigmoid(x + 1),
    "silu of a transpose": lambda x: x * jax.nn.sigmoid(x.T),
    "silu with a reused gate": lambda x: (x * (gate := jax.nn.sigmoid(x)), gate),
    "softmax with another axis": lambda x: softmax(x, sum_axis=0),
    "softmax with another peak": lambda x: softmax(x, peak_axis=0),
    "softmax with sums broadcast the other way": lambda x: softmax(x, keepdims=False),
    "softmax with a rounding": lambda x: softmax(x, after_exp=rounded),
    "softmax with a stopped gradient": lambda x: softmax(x, after_exp=lax.stop_gradient),
    "layer norm with another axis": lambda x: layer_norm(x, mean_axis=0, extras=lambda **k: k),
    "layer norm with the unbiased variance": lambda x: layer_norm(x, count=5),
    "layer norm with a traced epsilon": lambda x: layer_norm(x, epsilon=x[0, 0] ** 2),
    "layer norm with a negative epsilon": lambda x: layer_norm(x, epsilon=-1e-3),
    "layer norm with a reused variance": lambda x: layer_norm(x, extras=lambda **k: k["variance"]),
    "dropout with another divisor": lambda x: dropout(x, divisor=0.9),
    "dropout with another fill": lambda x: dropout(x, fill=1.0),
    "dropout with a reused mask": dropout_and_mask,
    "dropout with a rounded draw": lambda x: dropout(
        x, draw=lambda: rounded(jax.random.uniform(KEY, X.shape)) < 0.8
    ),
    "dropout with a finer draw": lambda x: dropout(
        x, draw=lambda: jax.random.bernoulli(KEY, 0.8, X.shape, mode="high")
    ),
    "pool with another count": lambda x: pooled(x.reshape(IMAGES.shape), count=3),
    "dilated pool": lambda x: pooled(x.reshape(IMAGES.shape), window_dilation=(1, 2, 1, 1)),
    "cropping convolution": lambda x: convolved(x.reshape(IMAGES.shape), padding=[(-1, 0)] * 2),
    "look-up with another fill": lambda x: jnp.take(x, np.array([1, 9]), 0, fill_value=0),
    "look-up of columns": lambda x: x[:, np.array([1, 2])],
    "batch of computed products": lambda x: x.reshape(2, 6, 3) @ jnp.sin(x).reshape(2, 3, 6),
    "inner product": lambda x: jnp.vdot(x, x),
    "product of integers": lambda x: x.astype(int) @ x.astype(int),
    "product that widens": lambda x: jnp.dot(
        *[x.astype(jnp.bfloat16)] * 2, preferred_element_type=jnp.float32
    ),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_it_is(name):
    fn = NEAR_MISSES[name]
    assert set(ops_in(jprim.recompose(fn), X)) <= {"random_bits"}


@pytest.mark.parametrize(
    "options",
    [{"fill": np.inf}, {"axis": 0}, {"precision": "highest"}, {"on_weights": jnp.sqrt}],
    ids=lambda options: next(iter(options)),
)
def test_a_near_miss_of_attention_keeps_only_its_parts(options):
    assert set(check(lambda x: attention(x, **options), X)) == {"linear", "softmax"}


def test_a_stopped_gradient_stays_stopped():
    def fn(x):
        return layer_norm(x, on_mean=lax.stop_gradient)[0]

    assert "layer_norm" not in ops_in(jprim.recompose(fn), X)
    assert_same(evaluated(with_gradient(jprim.recompose(fn)), X), evaluated(with_gradient(fn), X))


def test_a_custom_derivative_is_kept():
    straight_through = jax.custom_jvp(lambda x: softmax(x))
    straight_through.defjvps(lambda tangent, *_: tangent)
    recomposed = jprim.recompose(lambda x: straight_through(x @ x.T) @ x)
    assert "dot_product_attention" not in ops_in(recomposed, X)
    gradient = jax.grad(lambda x: jnp.vdot(jprim.recompose(straight_through)(x), X))(X)
    assert_same(gradient, X)


@pytest.mark.parametrize(
    "look_up",
    [
        lambda table, ids: jnp.take(table, ids, 0),
        lambda table, ids: jnp.take(table, ids, 0, mode="clip"),
        lambda table, ids: table[ids],
        lambda table, ids: jax.vmap(lambda id: table[id])(ids),
    ],
    ids=["fill", "clip", "indexing", "mapped"],
)
def test_ids_wrap_and_overflow_as_they_did(look_up):
    ids = np.array([0, -1, -6, -7, 5, 6, 100], np.int32)
    assert check(with_gradient(look_up), X, ids) == ["embedding", "embedding_grad"]

    def derivatives(fn):
        def of_table(table):
            rows = lambda table: fn(table, ids)
            gradient = jax.grad(lambda table: jnp.nansum(rows(table) ** 2))
            return jax.jacfwd(rows)(table), jax.jacrev(rows)(table), jax.jvp(gradient, (X,), (X,))

        return evaluated(of_table, X)

    assert_same(derivatives(jprim.recompose(look_up)), derivatives(look_up))


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16, jnp.float32])
def test_quick_gelu_does_not_overflow(dtype):
    fn = jprim.recompose(lambda x: x * jax.nn.sigmoid(1.702 * x))
    x = (float(jnp.finfo(dtype).max) * np.array([-1, -0.7, 0.7, 1])).astype(dtype)
    y, slopes = evaluated(lambda x: (fn(x), jax.grad(lambda x: fn(x).sum())(x)), x)
    assert ops_in(fn, x) == ["silu"]
    assert y.tolist() == [0, 0, *x[2:].tolist()] and slopes.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(
    "draw",
    [
        lambda: jax.random.bernoulli(KEY, 0.8, X.shape).T,
        lambda: jax.random.bernoulli(KEY, 0.8, (3, 12)).reshape(X.shape),
        lambda: jax.random.bernoulli(KEY, 0.8, (6, 1)),
        lambda: jnp.repeat(jax.random.bernoulli(KEY, 0.8, (6, 3)), 2, 1),
        lambda: jax.vmap(lambda k: jax.random.bernoulli(k, 0.8, (6,)), 0, 1)(
            jax.random.split(KEY, 6)
        ),
        lambda: jax.random.bernoulli(jax.random.PRNGKey(0), 0.8, X.shape),
        lambda: jax.random.bernoulli(jax.random.key(0, impl="rbg"), 0.8, X.shape),
    ],
    ids=["transposed", "reshaped", "shared", "repeated", "mapped", "raw key", "rbg key"],
)
def test_dropout_keeps_its_mask(draw):
    assert check(lambda x: dropout(x, draw=draw), X) == ["dropout"]


def test_dropout_takes_a_traced_rate():
    def fn(x, p):
        return jnp.where(jax.random.bernoulli(KEY, keep := 1 - p, x.shape), x / keep, 0)

    assert check(fn, X, np.float32(0.3)) == ["dropout"]


@pytest.mark.parametrize("attend", [jax.nn.dot_product_attention, nn.dot_product_attention])
def test_a_bias_may_sink_below_the_masked_keys(attend):
    # Left padding under a causal mask: the first queries may attend only to padding.
    bias = np.where(np.arange(6) < 2, np.finfo(np.float32).min, 0).astype(np.float32)[
        None, None, None
    ]
    ops = check(lambda x: attend(x, x, x, bias, TRIANGLE[None, None]), HEADS)
    assert ops == ["dot_product_attention"]


@pytest.mark.parametrize(
    "masked",
    [
        lambda logits, mask: jnp.where(mask, logits, -jnp.inf),
        lambda logits, mask: jnp.where(mask & jnp.tri(6, dtype=bool), logits, -jnp.inf),
        lambda logits, mask: logits + jnp.where(mask, 0, -jnp.inf),
        lambda logits, mask: jnp.where(TRIANGLE.T, logits + jnp.where(mask, 0, -jnp.inf), -3e38),
    ],
    ids=["fill", "causal fill", "bias", "bias and finite fill"],
)
def test_a_query_with_only_infinite_logits_stays_nan(masked):
    def fn(x):
        return jax.nn.softmax(masked(x @ x.T, np.tri(6, k=-2, dtype=bool))) @ x

    assert np.isnan(evaluated(fn, X)[0]).all()
    assert check(fn, X) == ["dot_product_attention"]


def test_batch_statistics_keep_their_gradient():
    norm = nn.BatchNorm(use_running_average=False, momentum=0.5)
    variables = norm.init(KEY, X)

    def loss(x):
        y, state = norm.apply(variables, x, mutable=["batch_stats"])
        return jnp.vdot(y, X) + sum(jnp.vdot(s, X[0]) for s in jax.tree.leaves(state))

    assert ops_in(jprim.recompose(loss), X) == ["batch_norm"]
    assert_same(evaluated(jax.grad(jprim.recompose(loss)), X), evaluated(jax.grad(loss), X))
    # Inside, the statistics' gradients are woven into the backward pass, which then stays.
    assert "batch_norm" not in check(jax.grad(loss), X)


def test_precision_is_kept():
    def fn(x):
        with jax.default_matmul_precision(None):
            plain = x @ x
        return plain, jnp.dot(x, x, precision="high"), x @ x

    with jax.default_matmul_precision("highest"):
        jaxpr = jax.make_jaxpr(jprim.decompose(jprim.recompose(fn)))(X)
        assert ops_in(jprim.recompose(fn), X) == ["linear"] * 3
    precisions = [eqn.params["precision"] for eqn in jaxpr.eqns if "precision" in eqn.params]
    assert precisions == [None, (lax.Precision.HIGH,) * 2, (lax.Precision.HIGHEST,) * 2]


def test_weak_types_empty_arrays_and_effects_are_kept():
    seen = []

    def fn(x):
        jax.debug.callback(lambda: seen.append("before"), ordered=True)
        y = jax.nn.gelu(x)
        jax.debug.callback(lambda _: seen.append("after"), y, ordered=True)
        return jax.nn.silu(jnp.full(2, 1.5)), jax.nn.softmax(x[:0])

    assert ops_in(jprim.recompose(fn), X) == ["gelu"]
    result = jax.jit(jprim.recompose(fn))(X)
    jax.effects_barrier()
    assert seen == ["before", "after"]
    assert_same(result, fn(X))


def test_references_are_read_and_written_in_order():
    def fn(x):
        cell = jax.new_ref(x)
        before = cell[...]
        cell[...] = jax.nn.gelu(x)
        return before * jax.nn.sigmoid(cell[...])

    assert check(fn, X) == ["gelu"]
