"""`decompose` and `explain`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from tests import harness
from tests.harness import assert_close, ops_in, primitives_in
from tests.optional import nnx

X = np.linspace(-2, 3, 32, dtype=np.float32).reshape(4, 8)
LARGE = jax.ShapeDtypeStruct((512, 256), np.float32)


def model(x):
    return jprim.softmax(jprim.gelu(jprim.layer_norm(x)))


def loss(x):
    return jnp.sum(model(x) * X)


def with_custom_jvp(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(lambda x, t: (fn(*x), 7 * t[0]))
    return wrapped


def with_custom_vjp(fn):
    wrapped = jax.custom_vjp(fn)
    wrapped.defvjp(lambda x: (fn(x), None), lambda _, g: (7 * g,))
    return wrapped


def sharded(fn):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))


CONTAINERS = {
    "jit": jax.jit,
    "scan": lambda fn: lambda x: lax.scan(lambda x, _: (fn(x), None), x, length=3)[0],
    "while": lambda fn: (
        lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, fn(c[1])), (0, x))[1]
    ),
    "cond": lambda fn: lambda x: lax.cond(x[0, 0] < 0, fn, jprim.gelu, x),
    "remat": jax.checkpoint,
    "custom_jvp": with_custom_jvp,
    "custom_vjp": with_custom_vjp,
    "shard_map": sharded,
    "vmap": jax.vmap,
    "op": jprim.op,
}


@pytest.mark.thorough
@pytest.mark.parametrize("container", CONTAINERS)
def test_decompose_reaches_inside(container):
    fn = CONTAINERS[container](model)
    decomposed = jprim.decompose(fn)
    assert ops_in(fn, X) and not ops_in(decomposed, X)
    assert_close(jax.jit(decomposed)(X), jax.jit(fn)(X))
    if container != "while":
        gradient = lambda fn: jax.grad(lambda x: jnp.sum(fn(x) * X))
        assert not ops_in(jprim.decompose(gradient(fn)), X)
        wanted = jax.jit(gradient(fn))(X)
        assert_close(jax.jit(jprim.decompose(gradient(fn)))(X), wanted)
        assert_close(jax.jit(gradient(decomposed))(X), wanted)


@pytest.mark.parametrize("container", ["remat", "custom_jvp", "custom_vjp"])
def test_passes_reach_inside_hijax_primitives(container):
    with harness.jax_flags(jax_remat3=True, jax_custom_vjp3=True, jax_custom_jvp3=True):
        fn = CONTAINERS[container](lambda x: model(x))
        decomposed = jprim.decompose(fn, keep="gelu")
        assert [row.op for row in jprim.explain(fn, X).rows] == ["layer_norm", "gelu", "softmax"]
        assert [row.op for row in jprim.explain(decomposed, X).rows] == ["gelu"]
        assert_close(decomposed(X), model(X))


@pytest.mark.parametrize(
    "choice, left",
    [
        ({"only": ["gelu", jprim.softmax]}, ["layer_norm", "layer_norm_grad"]),
        ({"keep": jprim.gelu}, ["gelu", "gelu_grad"]),
        ({"keep": "gelu_grad"}, ["gelu_grad"]),
        (
            {"only": ["gelu", "softmax", "layer_norm"], "keep": ["softmax"]},
            ["softmax", "softmax_grad"],
        ),
        (
            {"only": []},
            ["layer_norm", "gelu", "softmax", "softmax_grad", "gelu_grad", "layer_norm_grad"],
        ),
    ],
)
def test_only_and_keep(choice, left):
    assert ops_in(jprim.decompose(jax.grad(loss), **choice), X) == left


@pytest.mark.parametrize("argument", ["only", "keep"])
def test_an_unknown_name_raises(argument):
    with pytest.raises(ValueError, match=f"^decompose: {argument} holds 'layernorm'.*'layer_norm'"):
        jprim.decompose(model, **{argument: ["layernorm"]})
    with pytest.raises(ValueError, match="must hold jprim ops"):
        jprim.decompose(model, **{argument: [jnp.sin]})


def test_primitives_is_a_back_ends_allowed_set():
    fn = jax.jit(model)
    allowed = set(primitives_in(jax.make_jaxpr(jprim.decompose(fn))(X))) - {
        "jit",
        "custom_jvp_call",
    }
    flat = jprim.decompose(fn, primitives=allowed)
    assert set(primitives_in(jax.make_jaxpr(flat)(X))) == allowed
    assert_close(flat(X), model(X))

    with pytest.raises(ValueError, match="primitive rsqrt, from the op layer_norm, is not in"):
        jprim.decompose(fn, primitives=allowed - {"rsqrt"})(X)
    with pytest.raises(ValueError, match="primitive sin, from the function itself"):
        jprim.decompose(CONTAINERS["scan"](jnp.sin), primitives=["scan"])(X)
    kept = jprim.decompose(fn, keep="layer_norm", primitives=allowed - {"rsqrt"})
    assert ops_in(kept, X) == ["layer_norm"]
    assert jprim.decompose(jprim.sqrt, primitives=[lax.sqrt_p])(np.float32(4)) == 2


def test_passes_trace_only_arrays():
    def fn(inputs, axis, *, form):
        return {"y": jprim.softmax(inputs["x"], axis), "form": form.upper(), "axis": axis}

    result = jprim.decompose(fn)({"x": X, "name": "text"}, 0, form="exact")
    assert (result["form"], result["axis"]) == ("EXACT", 0)
    assert_close(result["y"], jax.nn.softmax(X, 0))
    assert jprim.explain(fn, {"x": X}, 0, form="exact").rows[0].op == "softmax"


def test_decompose_refuses_to_lose_nnx_state():
    layer = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="changes its arguments in place"):
        jprim.decompose(lambda layer, x: jprim.gelu(layer(x)))(layer, X)
    layer.eval()
    assert_close(
        jprim.decompose(lambda layer, x: jprim.gelu(layer(x)))(layer, X), jprim.gelu(layer(X))
    )


def test_explain_says_what_is_compiled():
    def fn(x):
        return jprim.mean(jprim.softmax(jprim.layer_norm(x), 0, x > 0))

    x = np.ones(LARGE.shape, np.float32)
    rows = jprim.explain(jax.value_and_grad(fn), x).rows
    native = {row.op for row in rows if row.implementation == "native"}
    assert native == harness.run(jax.value_and_grad(fn), x)[1] == {"layer_norm", "layer_norm_grad"}
    reasons = {row.op: row.reason for row in rows}
    assert "axis is 0" in reasons["softmax"] and "no cpu kernel" in reasons["mean"]


def test_explain_counts():
    kernel = np.ones((256, 256), np.float32)
    layers = CONTAINERS["scan"](CONTAINERS["scan"](lambda x: jprim.linear(x, kernel)))
    report = jprim.explain(lambda x: jprim.linear(layers(x), kernel), LARGE)
    (row,) = report.rows
    assert (row.op, row.shapes, row.count) == ("linear", ((512, 256), (256, 256)), 10)
    assert report.flops == row.flops == 10 * 2 * 512 * 256 * 256
    assert row.bytes == 10 * 4 * (2 * 512 * 256 + 256 * 256)


def test_explain_lists_the_ops_in_a_body():
    outer = jprim.op(lambda x: jprim.sqrt(x) + 1, name="outer")
    report = jprim.explain(outer, X)
    assert [(row.op, row.within, row.flops) for row in report.rows] == [
        ("outer", None, 64),
        ("sqrt", "outer", 0),
    ]
    assert "outer > sqrt" in report.table()


def test_explain_prints_and_escapes():
    report = jprim.explain(jprim.op(lambda x: x + 1, name="<b>"), LARGE)
    header, line = (line.split()[:6] for line in report.table().splitlines())
    assert header == ["op", "shapes", "count", "flops", "bytes", "implementation"]
    assert line == ["<b>", "512x256", "1", "131.1k", "1.0M", "decomposition"]
    assert "&lt;b&gt;" in report._repr_html_() and "<b>" not in report._repr_html_()
    assert str(jprim.explain(jnp.sin, X)) == "no jprim ops"


def test_the_summary_of_a_deep_model_fits_a_screen():
    def deep(x):
        for width in range(100, 150):
            x = jprim.relu(jprim.layer_norm(x @ jnp.ones((x.shape[1], width))))
        return jprim.layer_norm(x.astype(jnp.bfloat16))

    lines = str(jprim.explain(deep, LARGE)).splitlines()
    assert len(lines) < 12 and max(map(len, lines)) <= 100
    by_op = {line.split()[0]: line.split()[1:] for line in lines if line}
    assert by_op["dot_general"][-2:] == ["plain", "JAX"]
    assert by_op["layer_norm"][:2] + by_op["layer_norm"][-1:] == ["51", "f32,bf16", "native"]
    assert by_op["total"][0] == "151" and "  relu: it has no cpu kernel" in lines


@pytest.mark.parametrize("container", ["remat", "scan", "cond", "custom_vjp", "shard_map"])
def test_decompose_keeps_the_constants_of_a_body(container):
    row = jnp.asarray(X[0])
    fn = CONTAINERS[container](jprim.op(lambda x: x * row[None] + jnp.sin(row)))
    both = jax.value_and_grad(lambda x: fn(x).sum())
    assert_close(jax.jit(jprim.decompose(both))(X), both(X))
    assert_close(jax.grad(lambda x: jprim.decompose(fn)(x).sum())(X), both(X)[1])
