"""`explain` says what really runs."""

import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jprim
from tests import harness
from tests.passes.judge.helpers import compiled, for_each, normal, spec

ON_KERNELS = {"native", "fused"}
IMPLEMENTATIONS = ON_KERNELS | {"form", "decomposition", "as written"}


def mlp(w, x):
    return jax.nn.softmax(jax.nn.gelu(x @ w + w[0]) @ w.T)


def attention(w, x):
    heads = (jax.nn.standardize(x) @ w).reshape(1, len(x), 2, -1)
    return jax.nn.dot_product_attention(heads, heads, heads, is_causal=True)


def cnn(w, x):
    image, layout = x.reshape(1, 8, -1, len(w)), ("NHWC", "HWIO", "NHWC")
    taps = w[:, :72].reshape(3, 3, len(w), -1) if len(w) > 72 else w[None, None]
    y = jax.nn.relu(lax.conv_general_dilated(image, taps, (1, 1), "SAME", None, None, layout))
    return lax.reduce_window(y, -jnp.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "SAME")


def recurrence(w, x):
    step = lambda h, row: (jnp.tanh(h @ w + row),) * 2
    return lax.scan(step, x[:8], x)[1]


def small_loop(w, x):
    return lax.fori_loop(0, 5000, lambda _, h: jax.nn.softmax(w[:8, :8] @ h), x[0, :8])


def branch(w, x):
    return lax.cond(x[0, 0] > 0, lambda: jax.nn.silu(x @ w), lambda: jax.nn.log_softmax(x))


def called_ops(w, x):
    return jprim.relu(jprim.linear(jprim.layer_norm(x), w)), jprim.p_norm(x, axis=-1)


def training_step(w, x):
    return jax.grad(lambda w: jnp.square(mlp(w, x)).sum())(w)


def family(name):
    """The first word of an op or a kernel. All products share their kernels."""
    word = re.match("[a-z]+", name)[0]
    return "product" if word in ("linear", "matmul", "conv") else word


def assert_report_matches_program(fn, *args):
    rows = jprim.explain(fn, *args).rows
    assert rows and {row.implementation for row in rows} <= IMPLEMENTATIONS
    # Any gradient's kernel may call that one, to sum a bias's.
    kernels = set(map(family, harness.kernels_in(compiled(fn, *args)) - {"add_grad", "empty"}))
    having = lambda *names: {family(row.op) for row in rows if row.implementation in names}
    assert having("native") <= kernels <= having(*ON_KERNELS)
    assert not having("fused") or having("fused") & kernels


PROGRAMS = [mlp, attention, cnn, recurrence, small_loop, branch, called_ops, training_step]


@pytest.mark.parametrize("fn", PROGRAMS)
@pytest.mark.parametrize("rows, width", [(8, 8), (256, 256)], ids=["tiny", "large"])
@pytest.mark.slow
def test_the_kernels_in_the_report_are_those_in_the_compiled_program(fn, rows, width):
    w, x = normal(width, width), spec(rows, width)
    assert_report_matches_program(jprim.recompose(fn), w, x)
    assert_report_matches_program(jprim.freeze(fn, w), x)


def test_a_report_follows_the_chosen_implementation():
    w, x = normal(256, 256), spec(256, 256)
    with jprim.implementation("decomposition"):
        for fn, *args in (jprim.recompose(mlp), w, x), (jprim.freeze(mlp, w), x):
            assert_report_matches_program(fn, *args)
            assert not {row.implementation for row in jprim.explain(fn, *args).rows} & ON_KERNELS


def operations(fn, *args):
    return set(re.findall(r"stablehlo\.\w+", jax.jit(fn).lower(*args).as_text()))


CALLS = {
    "p_norm": (lambda x: jprim.p_norm(x, axis=-1), "form"),
    "sqrt": (jprim.sqrt, "decomposition"),
    "softmax": (jprim.softmax, "native"),
}


@for_each("fn, implementation", CALLS)
def test_only_the_decomposition_is_called_so(fn, implementation):
    x = spec(50_000, 64)
    assert jprim.explain(fn, x).rows[0].implementation == implementation
    is_same_code = operations(fn, x) == operations(jprim.decompose(fn), x)
    assert is_same_code == (implementation == "decomposition")


def test_a_raised_op_that_nothing_wins_is_reported_as_written():
    w, x = normal(8, 8), spec(8, 8)
    rows = jprim.explain(jprim.recompose(small_loop), w, x).rows
    assert {row.implementation for row in rows} == {"as written"}
    assert {row.count for row in rows} == {5000}


@pytest.mark.parametrize("weights", [None, "bfloat16", "int8"])
def test_a_frozen_function_lists_its_packed_layers_and_their_weights(weights):
    fn = lambda params, x: jax.nn.gelu(x @ params["up"]) @ params["down"]
    params, x = {"up": normal(256, 512), "down": normal(512, 128)}, spec(64, 256)
    report = jprim.explain(jprim.freeze(fn, params, weights=weights), x)
    assert report.flops == jprim.explain(jprim.recompose(fn), params, x).flops
    assert report.product_flops == 2 * 64 * 512 * (256 + 128)
    assert sorted(row.op for row in report.rows) == ["gelu", "linear", "linear"]
    assert {row.implementation for row in report.rows} <= ON_KERNELS

    assert len(report.weights) == 2
    for name, array in params.items():
        (record,) = [record for record in report.weights if name in record.name]
        assert (record.shape, record.stored) == (array.shape, weights or "float32")
