"""`def_residuals`: values that an op's kernels and forms save for those of its gradient."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

import jprim
from tests import harness
from tests.harness import assert_close
from tests.kernels.test_sharded_kernels import either_sharding, run_sharded
from tests.ops.test_export import composites, export, names_in
from tests.ops.test_sharding import make_mesh

X = np.linspace(-1, 2, 24, dtype=np.float32).reshape(4, 2, 3)
# Each piece of `wave` holds a primitive that the others lack, so a program shows which it has.
MARKS = {"tanh": "forward kernel", "cbrt": "definition", "sqrt": "gradient kernel"}
SAVED, DEFINED = {"forward kernel", "gradient kernel"}, {"definition", "gradient kernel"}


def saves(x):
    return jnp.sin(x), {"slope": jnp.cos(x) + jnp.tanh(0 * x)}


def reads(grad, x, *, needs, residuals):
    return {"x": grad * residuals["slope"] + jnp.sqrt(0 * x)}


def wave(forward=saves, backward=reads, folds=False, hook="def_kernel"):
    op = jprim.op(lambda x: jnp.sin(x), name="wave")
    op.def_backward(lambda grad, x, *, needs: {"x": grad * jnp.cos(x)})
    op.def_residuals(lambda x: {"slope": jnp.cos(x) + jnp.cbrt(0 * x)})
    options = {"batch": lambda x: {"x"}} if hook == "def_kernel" else {}
    for host, kernel in ((op, forward), (op.grad, backward)):
        if kernel:
            getattr(host, hook)(kernel, residuals=True, **options)
    if folds:
        op.def_fold(lambda mapped, x: {})
    return op


def marks_in(compiled):
    return {mark for name, mark in MARKS.items() if f" {name}(" in compiled.as_text()}


def run(fn, *args):
    compiled = jax.jit(fn).lower(*args).compile()
    return compiled(*args), marks_in(compiled)


def gradient(fn):
    return jax.grad(lambda x: (fn(x) ** 2).sum())


def twice(fn):
    return lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=2)[0]


@pytest.mark.parametrize("hook", ["def_kernel", "def_form"])
@pytest.mark.parametrize(
    "forward, backward, marks",
    [(saves, reads, SAVED), (None, reads, DEFINED), (saves, None, set())],
)
def test_either_direction_may_be_lax(forward, backward, marks, hook):
    op = wave(forward, backward, hook=hook)
    result, found = run(gradient(op), X)
    assert_close(result, np.sin(2 * X))
    assert found == marks
    assert_close(op(X), np.sin(X))


def test_a_kernel_that_saves_nothing_leaves_the_residuals_to_their_definition():
    op = wave(None)
    op.def_kernel(lambda x: jnp.sin(x))
    result, found = run(gradient(op), X)
    assert_close(result, np.sin(2 * X))
    assert found == DEFINED


def test_without_jit():
    op = wave()
    assert_close(gradient(op)(X), np.sin(2 * X))
    with jax.disable_jit():
        assert_close(gradient(op)(X), np.sin(2 * X))


TRANSFORMED = {
    "vmap of grad": lambda f: jax.vmap(jax.vmap(gradient(f)), 1, 1),
    "grad of vmap": lambda f: gradient(jax.vmap(jax.vmap(f), 1, 1)),
    "scan": lambda f: gradient(twice(f)),
    "remat": lambda f: gradient(twice(jax.checkpoint(f))),
    "cond": lambda f: gradient(lambda x: lax.cond(x.sum() > 0, f, jnp.negative, x)),
    "second order": lambda f: gradient(gradient(f)),
    "second order in scan": lambda f: gradient(gradient(twice(f))),
    "jvp of grad": lambda f: lambda x: jax.jvp(gradient(f), (x,), (x,)),
    "jacrev": lambda f: jax.jacrev(f),
}


@pytest.mark.parametrize(
    "name, folds",
    [*((name, False) for name in TRANSFORMED), ("vmap of grad", True), ("grad of vmap", True)],
)
def test_the_kernels_hand_over_their_residuals_under(name, folds):
    result, found = run(TRANSFORMED[name](wave(folds=folds)), X)
    assert_close(result, jax.jit(TRANSFORMED[name](jnp.sin))(X))
    assert found == SAVED


def test_forward_mode_computes_none():
    result, found = run(lambda x: jax.jvp(wave(), (x,), (x,)), X)
    assert_close(result, (np.sin(X), np.cos(X) * X))
    assert not found


def test_a_scan_without_kernels_stores_none():
    with jprim.implementation("decomposition"):
        assert not run(gradient(twice(wave())), X)[1]


def with_scalar_residual():
    """Its residual belongs to the whole array, so it cannot be folded or sharded with the rest."""
    op = jprim.op(lambda x: jnp.exp(x), name="exponential")
    op.def_backward(lambda grad, x, *, needs: {"x": grad * jnp.exp(x)})
    op.def_residuals(lambda x: x.max())
    op.def_fold(lambda mapped, x: {})
    options = {"residuals": True, "batch": lambda x: {"x"}}
    op.def_kernel(lambda x: (jnp.exp(x), x.max()), **options)

    @op.grad.def_kernel(**options)
    def reveals_it(grad, x, *, needs, residuals):
        return {"x": jnp.full_like(x, residuals)}

    return op


def test_a_residual_that_does_not_follow_a_fold_is_mapped():
    result = jax.vmap(gradient(with_scalar_residual()))(X)
    assert_close(result, np.broadcast_to(X.max((1, 2), keepdims=True), X.shape))


@either_sharding
def test_each_shard_keeps_its_own(axis_type):
    result, _, compiled = run_sharded(gradient(wave()), make_mesh(axis_type), [X], [jax.P("data")])
    assert_close(result, np.sin(2 * X))
    assert marks_in(compiled) == SAVED


def test_a_residual_without_a_batch_axis_is_not_summed_over_shards():
    fn = gradient(with_scalar_residual())
    result, *_ = run_sharded(fn, make_mesh(AxisType.Auto), [X], [jax.P("data")])
    assert_close(result, np.full_like(X, X.max()))


def test_inside_shard_map():
    spec = jax.P("data")
    fn = jax.shard_map(wave(), mesh=make_mesh(), in_specs=spec, out_specs=spec)
    result, found = run(gradient(fn), X)
    assert_close(result, np.sin(2 * X))
    assert found == SAVED


@pytest.mark.parametrize("name", ["vmap of grad", "grad of vmap", "scan", "second order in scan"])
def test_an_export_hides_them(name):
    exported = export(TRANSFORMED[name](wave()), X)
    assert not re.search(rf"hlo\.({'|'.join(MARKS)})", exported.mlir_module())
    signatures = {
        c.name: [names_in(c.attributes[f"jprim.{side}"]) for side in ("operands", "results")]
        for c in composites(exported)
    }
    assert signatures["wave"] == [["x"], ["output"]]
    assert signatures["wave_grad"] == [["grad.output", "x"], ["grad.x"]]
    assert_close(exported.call(X), jax.jit(TRANSFORMED[name](jnp.sin))(X))


@pytest.mark.parametrize("folds", [False, True])
@pytest.mark.parametrize("name", ["vmap of grad", "grad of vmap"])
def test_an_export_that_maps_a_symbolic_batch(name, folds):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4, b, 3"), np.float32)
    assert_close(export(TRANSFORMED[name](wave(folds=folds)), spec).call(X), np.sin(2 * X))


def test_decompose_drops_them_unless_the_gradient_stays_whole():
    fn = gradient(wave())
    assert not MARKS.keys() & harness.primitives_in(jax.make_jaxpr(jprim.decompose(fn))(X))
    result, found = run(jprim.decompose(fn, keep="wave_grad"), X)
    assert_close(result, np.sin(2 * X))
    assert found == DEFINED


def test_explain_does_not_count_them():
    with_residuals, without = (
        [(r.op, r.shapes, r.flops, r.bytes) for r in jprim.explain(gradient(op), X).rows]
        for op in (wave(), wave(None, None))
    )
    assert with_residuals == without
    assert [row[0] for row in without] == ["wave", "wave_grad"]


@pytest.mark.parametrize("kind", ["kernel", "form"])
def test_check_op_finds_wrong_residuals(kind):
    def check(forward):
        others = set(jprim.testing._CHECKS) - {kind}
        return jprim.testing.check_op(wave(forward, hook=f"def_{kind}"), (X,), skip=others)

    def forgetful(x):
        return jnp.sin(x), {"slope": x}

    assert check(saves) == [kind]
    with pytest.raises(AssertionError, match=f"{kind} forgetful and wave_grad's {kind} reads"):
        check(forgetful)


@pytest.mark.parametrize(
    "forward, error, message",
    [
        (lambda x: jnp.sin(x), TypeError, r"must return \(result, residuals\)"),
        (lambda x: (x, {"slope": x[0]}), ValueError, "as residuals, the kernel gives"),
    ],
)
def test_a_kernel_must_return_them(forward, error, message):
    with pytest.raises(error, match=f"^wave: .*{message}"):
        jax.jit(gradient(wave(forward)))(X)


def test_bad_definitions_raise():
    op = jprim.op(lambda residuals: residuals**2, name="squares")
    with pytest.raises(ValueError, match="call def_residuals first"):
        op.def_kernel(saves, residuals=True)
    with pytest.raises(ValueError, match="a parameter named residuals"):
        op.def_residuals(jnp.cos)


LABELS = np.zeros((2, 8, 2), np.int32)
LAYERS = {
    "max_pool": lambda x: jprim.max_pool2d(x, 3, stride=1, padding=1),
    "cross_entropy": lambda x: x * jprim.cross_entropy(x, LABELS),
    "dot_product_attention": lambda x: jprim.dot_product_attention(x, x, x, is_causal=True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_built_in_kernel_runs_once_in_the_gradient_of_a_scan(name):
    x = np.random.default_rng(0).normal(size=(2, 8, 2, 4)).astype(np.float32)
    with jprim.implementation("native"):
        compiled = jax.jit(gradient(twice(LAYERS[name]))).lower(x).compile()
    calls = re.findall(r'custom_call_target="jprim_(\w+)"', compiled.as_text())
    assert sorted(call for call in calls if call.startswith(name)) == [name, f"{name}_grad"]
    with jprim.implementation("decomposition"):
        harness.assert_close_to_scale(compiled(x), jax.jit(gradient(twice(LAYERS[name])))(x))
