"""What runs for an op: the target, forms and experimental kernels. And costs."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from jprim.kernels import Target
from jprim.lowering import target as targets
from tests import harness
from tests.harness import assert_close
from tests.ops import cases

X = np.linspace(0.5, 2, 6, dtype=np.float32).reshape(2, 3)


def lowered_for(platform, fn, *args):
    return jax.jit(lambda *a: fn(*a)).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def row_of(fn, *args):
    return jprim.explain(fn, *args).rows[0]


# The target


def test_a_predicate_that_asks_is_told_the_target():
    op, seen = jprim.op(lambda x: x), set()
    op.def_backward(lambda grad, x, *, needs: {"x": grad})
    op.def_kernel(jnp.sin, fits=lambda x, *, target: seen.add(("fits", *target[:2])))
    op.def_kernel(jnp.cos, platform="gpu", wins=lambda x, *, target: seen.add(target.platform))
    op.grad.def_kernel(
        lambda grad, x, *, needs: {"x": grad},
        wins=lambda grad, x, *, needs, target: seen.add(("wins", *target[:2])),
    )
    jax.jit(jax.value_and_grad(op))(1.0)
    assert "cosine" in lowered_for("cuda", op, X)
    isa = jprim.load_kernels()
    assert seen == {("fits", "cpu", isa), ("wins", "cpu", isa), "cuda"}


def test_only_a_committed_array_or_a_mesh_says_where_a_program_runs(monkeypatch):
    monkeypatch.setattr(targets, "_default_device", lambda: types.SimpleNamespace(platform="tpu"))
    free = jnp.ones((64, 256))
    committed = jax.device_put(free, jax.devices()[0])
    assert row_of(jprim.softmax, free).reason == "it has no tpu kernel"
    assert row_of(jprim.softmax, committed).implementation == "native"
    with jax.set_mesh(jax.make_mesh((1,), ("data",))):
        assert row_of(jprim.softmax, np.asarray(free)).implementation == "native"


def test_a_predicate_that_takes_any_keyword_is_not_told():
    op, seen = jprim.op(lambda x, *, n=1: x), []
    op.def_kernel(lambda x, *, n: x, fits=lambda x, **options: seen.append(options))
    op(X)
    assert seen == [{"n": 1}]


def test_an_op_keeps_its_own_parameter_named_target():
    seen = []
    option = jprim.op(lambda x, *, target: x - target)
    option.def_kernel(lambda x, *, target: x, fits=lambda x, *, target: seen.append(target))
    operand = jprim.op(lambda x, target: x - target)
    operand.def_kernel(lambda x, target: x, wins=lambda x, target: seen.append(target.shape))
    assert_close([option(X, target=3), operand(X, X)], [X, X])
    assert seen == [3, X.shape]


@pytest.mark.parametrize(
    "wins, timed_on, reason",
    [
        (None, None, "the kernel fits"),
        (lambda x: None, "avx2", "the kernel fits and is faster"),
        (lambda x, *, target: None, None, "the kernel fits and is faster"),
        (lambda x, *, target: None, "avx2", "the kernel fits, and was timed only on avx2"),
    ],
)
def test_explain_says_faster_only_of_what_was_measured(wins, timed_on, reason, monkeypatch):
    monkeypatch.setitem(targets.DESCRIBERS, "cpu", lambda: Target("cpu", "neon", timed_on))
    op = jprim.op(lambda x: x)
    op.def_kernel(lambda x: x, wins=wins)
    assert row_of(op, X).reason == reason
    with jprim.implementation("native"):
        assert "faster" not in row_of(op, X).reason


@pytest.mark.thorough
def test_no_built_in_kernel_is_called_faster_on_a_processor_without_timings(monkeypatch):
    monkeypatch.setitem(targets.DESCRIBERS, "cpu", lambda: Target("cpu", "neon", "avx2"))
    reasons = set()
    for case in filter(lambda case: case.kernel, cases.ALL.values()):
        sample = case.samples[0]
        arrays = sample.arrays(b=16, m=32, n=64, h=16, w=16)
        reasons |= {r.reason for r in jprim.explain(harness.gradient(case, sample), *arrays).rows}
    assert "the kernel fits, and was timed only on avx2" in reasons
    assert not [reason for reason in reasons if "is faster" in reason]


# Forms


def with_forms():
    """Each way to compute it gives another result."""
    op = jprim.op(lambda x: jnp.exp(x), name="formed")
    op.def_form(jnp.sin, fits=lambda x: None if x.ndim == 2 else "x is no matrix")
    op.def_form(jnp.cos, platform="gpu")
    return op


@pytest.mark.parametrize(
    "platform, x, primitive",
    [
        ("cpu", X, "sine"),
        ("tpu", X, "sine"),
        ("cuda", X, "cosine"),
        ("rocm", X[0], "cosine"),
        ("cpu", X[0], "exponential"),
    ],
)
def test_the_last_form_that_fits_the_platform_runs(platform, x, primitive):
    text = lowered_for(platform, with_forms(), x)
    assert [p for p in ("sine", "cosine", "exponential") if f"hlo.{p} " in text] == [primitive]


def test_a_form_runs_only_where_no_kernel_does():
    op = with_forms()
    op.def_kernel(jnp.negative)
    assert_close(op(X), -X)
    with jprim.implementation("decomposition"):
        assert_close(op(X), np.sin(X))
        assert_close(jax.vmap(op)(X[None]), np.sin(X[None]))
        with jax.disable_jit():
            assert_close(op(X), np.sin(X))


def test_exports_and_decompose_keep_the_body():
    op = with_forms()
    assert_close(jax.export.export(jax.jit(op))(X).call(X), np.exp(X))
    assert_close(jprim.decompose(op)(X), np.exp(X))


def test_a_form_gets_its_operands_unwidened():
    op, seen = jprim.op(lambda x: x), []
    op.def_form(lambda x: seen.append(x.dtype) or x)
    op(jnp.bfloat16(X))
    assert seen == [jnp.bfloat16]


@pytest.mark.parametrize("platform", [None, "cpu", "tpu"])
def test_check_op_holds_a_form_to_the_body(platform):
    op, others = jprim.op(lambda x: jnp.tan(x / 2)), set(jprim.testing._CHECKS) - {"form"}
    op.def_form(lambda x: jnp.sin(x) / (1 + jnp.cos(x)), platform=platform)
    assert jprim.testing.check_op(op, (X,), skip=others) == ["form"]
    op.def_form(jnp.tanh, platform=platform)
    with pytest.raises(AssertionError, match=r"form: the output differs .* form tanh") as caught:
        jprim.testing.check_op(op, (X,), skip=others)
    assert "form <lambda>" not in str(caught.value)


# Experimental kernels


def test_an_experimental_kernel_runs_only_when_asked_for():
    op = jprim.op(lambda x: x)
    op.def_kernel(lambda x: x + 100, experimental=True, wins=lambda x: None if x.ndim else "small")
    for name in ("auto", "native"):
        with jprim.implementation(name):
            assert_close(op(X), X)
            assert 'implementation("experimental") turns it on' in row_of(op, X).reason
    with jprim.implementation("experimental"):
        assert_close([op(X), op(X[0, 0])], [X + 100, X[0, 0]])
        assert "has not been timed on this hardware" in row_of(op, X).reason


def test_a_tried_kernel_still_runs_beside_an_experimental_one():
    op = jprim.op(lambda x: x)
    op.def_kernel(lambda x: x + 100)
    op.def_kernel(lambda x: x + 200, experimental=True, fits=lambda x: None if x.ndim else "0-d")
    assert_close(op(X), X + 100)
    with jprim.implementation("experimental"):
        assert_close([op(X), op(X[0, 0])], [X + 200, X[0, 0] + 100])


# Costs


def test_a_cost_rule_sets_what_explain_counts():
    op = jprim.op(lambda x, *, steps=1: jnp.sin(x).sum(-1), name="costly")
    before = row_of(op, X)
    assert (before.flops, before.bytes) == (12, 32)
    op.def_cost(lambda result, x, *, steps: jprim.Cost(steps * x.size, 50 * result.size, 8))
    fn = lambda x: op(x, steps=10).sum()
    amounts = lambda fn, x: [(row.flops, row.bytes) for row in jprim.explain(fn, x).rows]
    assert amounts(jax.grad(fn), X) == [(60, 8), (100, 56)]
    assert amounts(jax.vmap(fn), np.stack([X] * 3)) == [(180, 24)]
    op.def_cost(lambda result, x, *, steps: 5)
    with pytest.raises(TypeError, match=r"^costly: the cost rule returned 5"):
        jprim.explain(op, X)
