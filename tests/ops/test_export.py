"""Ops under `jax.export`. Files outlive releases, so the format is held to docs/export.md.

The names that each release used are held by tests/engine/released/.
"""

import json
import re
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from tests import harness
from tests.harness import assert_close, for_each_case

X = np.linspace(-2, 3, 32, dtype=np.float32).reshape(4, 8)
SCALE = np.linspace(1, 2, 8, dtype=np.float32)
KEY = np.array([1, 2], np.uint32)


class Composite(NamedTuple):
    name: str
    attributes: dict
    operand_count: int


def export(fn, *args, **options):
    return jax.export.export(jax.jit(fn), **options)(*args)


def composites(exported):
    """Those of the module, read from its text."""
    pattern = (
        r'composite "jprim\.(\S+)" (.*?) ?{composite_attributes = {(.*)}, decomposition = (.*)'
    )
    found = []
    for name, operands, attributes, rest in re.findall(pattern, exported.mlir_module()):
        assert "version = 1 : i32" in rest
        pairs = re.findall(r"([\w.]+) = (.*?)(?=, [\w.]+ = |$)", attributes)
        found.append(Composite(name, dict(pairs), operands.count("%")))
    return found


def names_in(attribute):
    return re.findall(r'"(.*?)"', attribute)


MOMENTS = [f"output.moments.{part}" for part in ("origin", "offset", "variance")]


@for_each_case()
def test_op_and_gradient_are_the_documented_composites(case):
    sample, name = case.samples[0], case.op.name
    fn, arrays = harness.flat(case, sample), sample.arrays()
    arguments = jax.make_jaxpr(fn)(*arrays).eqns[0].params["call"].convention
    options = [option for option in arguments.options if option != "out_sharding"]

    exported = export(harness.outputs_and_gradients(case, sample, fn), *arrays)
    targets = re.findall(r"custom_call @(\w+)", exported.mlir_module())
    assert all(case.calls_lapack and target.startswith("lapack_") for target in targets)
    # A backward rule may call the op again, with other options.
    found = {composite.name: composite for composite in composites(exported)[::-1]}
    attributes = found[name].attributes
    given = [option for option in options if arguments.options[option] is not None]
    assert set(attributes) == {"jprim.operands", "jprim.results", *given}
    taken = names_in(attributes["jprim.operands"])
    assert [part.split(".")[0] for part in taken] == list(arguments.leaf_names)
    results = names_in(attributes["jprim.results"])
    assert {result.split(".")[0] for result in results} == {"output"}

    if case.differentiable:
        _, of_gradient, count = found[f"{name}_grad"]
        assert all(of_gradient[option] == attributes[option] for option in given)
        saved = names_in(of_gradient["jprim.operands"])
        assert len(saved) == count
        assert set(saved) <= {*taken, *results, *(f"grad.{result}" for result in results)}
        assert set(names_in(of_gradient["jprim.results"])) <= {f"grad.{part}" for part in taken}


def signature(operands, results='"output"'):
    return {"jprim.operands": f"[{operands}]", "jprim.results": f"[{results}]"}


def with_default_precision(x):
    with jax.default_matmul_precision("float32"):
        return jprim.matmul(x, x.T, preferred_element_type=jnp.bfloat16)


PINNED = {
    "layer_norm": (
        lambda x: jprim.layer_norm(x, None, x[0], axis=[np.int8(1)], epsilon=1),
        {"axis": "[1]", "epsilon": "1.000000e+00 : f64", "return_stats": "false"}
        | signature('"x", "bias"'),
    ),
    "conv1d": (
        lambda x: jprim.conv1d(x, x.reshape(2, 8, 2), padding=[(1, 0)], precision="fastest"),
        {"stride": "1 : i64", "padding": "[[1, 0]]", "dilation": "1 : i64", "groups": "1 : i64"}
        | {"channel_axis": "-1 : i64", "precision": '"default"'}
        | signature('"x", "kernel"'),
    ),
    "matmul": (
        with_default_precision,
        {"precision": '"highest"', "preferred_element_type": '"bfloat16"'} | signature('"a", "b"'),
    ),
    "adaptive_avg_pool2d": (
        lambda x: jprim.adaptive_avg_pool2d(x[..., None], (None, 2)),
        {"output_size": '["none", 2]', "channel_axis": "-1 : i64"} | signature('"x"'),
    ),
    "dropout": (
        lambda x: jprim.dropout(x, KEY, x[0, 0]),
        {"training": "true", "mode": '"upscale_in_train"'}
        | signature('"x", "key", "p.drop"', '"output.y", "output.mask"'),
    ),
    "batch_norm": (
        jax.vmap(
            lambda x: jprim.batch_norm(x, SCALE, SCALE, training=True, axis_name="i")[1],
            axis_name="i",
        ),
        {"step": '"measure"', "momentum": "9.000000e-01 : f64", "epsilon": "1.000000e-05 : f64"}
        | {"channel_axis": "-1 : i64"}
        | signature('"x"', json.dumps(MOMENTS)[1:-1])
        | {"jprim.mapped": json.dumps([["x", *MOMENTS]])},
    ),
    "gelu_jvp": (
        lambda x: jax.jvp(jprim.gelu, [x], [x])[1],
        {"approximate": "true"} | signature('"x", "tangent.x"', '"tangent.output"'),
    ),
    "mean_transpose": (
        lambda x: jax.linear_transpose(jprim.mean, x)(x[0, 0]),
        {"keepdims": "false"} | signature('"grad.output"', '"grad.x"'),
    ),
    "square_grad_grad": (
        lambda x: jax.grad(jax.grad(jprim.square))(x[0, 0]),
        signature('"grad2.grad.x", "grad.output"', '"grad2.x"'),
    ),
    # The gradient of a vmap sums over the axis for `y`, which is shared.
    "cross_grad": (
        lambda x: jax.grad(lambda y: jax.vmap(jprim.cross, (0, None))(x[:, :3], y).sum())(x[0, :3]),
        {"axisa": "-1 : i64", "axisb": "-1 : i64", "axisc": "-1 : i64"}
        | signature('"grad.output", "a"', '"grad.b"')
        | {"jprim.mapped": '[["grad.output", "a"]]'},
    ),
}


@pytest.mark.parametrize("name", PINNED)
def test_attributes_are_pinned(name):
    fn, attributes = PINNED[name]
    (composite,) = (c for c in composites(export(fn, X)) if c.name == name)
    assert composite.attributes == attributes


def model(x, scale):
    hidden = jprim.dropout(jprim.layer_norm(x, scale), jax.random.key(0), 0.25)
    return jprim.softmax(jprim.gelu(hidden)) * scale


def test_decompose_gives_the_flat_form():
    assert composites(export(jprim.decompose(model), X, SCALE)) == []
    partly = export(jprim.decompose(model, keep="gelu"), X, SCALE)
    assert [composite.name for composite in composites(partly)] == ["gelu"]


def test_several_platforms_and_symbolic_sizes():
    fn = lambda x, scale: model(x, jprim.rms_norm(scale))
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    exported = export(fn, spec, SCALE, platforms=("tpu", "cpu", "cuda"))
    ((name, attributes, count),) = composites(exported)
    assert (name, count) == ("rms_norm", 2)
    assert names_in(attributes["jprim.operands"]) == ["x", "jprim.platform_index"]
    assert_close(exported.call(X[:3], SCALE), jax.jit(fn)(X[:3], SCALE))


def test_a_body_is_told_the_platform():
    by_platform = jprim.op(lambda x: jax.lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos))
    exported = export(by_platform, X, platforms=("cuda", "cpu"))
    assert [composite.name for composite in composites(exported)] == [f"{__name__}.$lambda$"]
    assert_close(exported.call(X), np.sin(X))


def test_an_op_that_no_composite_describes_is_exported_flat():
    applied = jprim.op(lambda x, *, fn: fn(x))
    exported = export(lambda x: applied(x, fn=jnp.sin), X)
    assert composites(exported) == []
    assert_close(exported.call(X), np.sin(X))

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8"), np.float32)
    exported = export(lambda x: jprim.op(lambda row: row * x.shape[0])(x[0]), spec)
    assert composites(exported) == []
    assert_close(exported.call(X), X[0] * 4)


@pytest.mark.parametrize("manual", [False, True], ids=["automatic", "shard_map"])
def test_a_sharded_program(manual):
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P("data")))
    fn = jprim.layer_norm
    if manual:
        fn = jax.shard_map(fn, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))
    exported = export(fn, x)
    assert [composite.name for composite in composites(exported)] == ["layer_norm"]
    assert_close(jax.jit(exported.call)(x), jprim.layer_norm(X))


LOAD_AND_RUN = """
import pathlib, sys
sys.modules["jprim"] = None
import jax, numpy as np
folder = pathlib.Path(sys.argv[1])
loaded = jax.export.deserialize(bytearray((folder / "model").read_bytes()))
y, pullback = jax.vjp(loaded.call, *np.load(folder / "inputs.npz").values())
np.savez(folder / "outputs.npz", y, *pullback(y))
"""


@pytest.mark.slow
def test_an_export_and_its_gradient_run_without_jprim(tmp_path):
    exported = export(model, X, SCALE, platforms=("cpu", "cuda", "tpu"))
    assert "layer_norm_grad" in [composite.name for composite in composites(exported.vjp())]
    (tmp_path / "model").write_bytes(exported.serialize(vjp_order=1))
    np.savez(tmp_path / "inputs.npz", X, SCALE)
    harness.python(LOAD_AND_RUN, tmp_path)
    y, pullback = jax.vjp(jax.jit(model), X, SCALE)
    assert_close(list(np.load(tmp_path / "outputs.npz").values()), [y, *pullback(y)])
