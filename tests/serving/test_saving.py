"""A function that is saved and loaded computes what plain JAX does, with the same kernels."""

import collections
import dataclasses
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jprim
from models import random_programs
from tests import harness
from tests.passes.judge.helpers import assert_same, for_each, normal
from tests.serving import networks
from tests.serving.networks import encoder, ids, reloaded, spec

IDS = spec("batch, length", "int32", constraints=["length <= 64"])


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    frozen = jprim.freeze(encoder, networks.weights())
    return reloaded(frozen, tmp_path_factory.mktemp("saved"), IDS)


def test_one_file_takes_any_batch_and_length_and_keeps_its_kernels(loaded):
    params = networks.weights()
    for x in ids(2, 64), ids(3, 1):
        assert_same(loaded(x), jax.jit(encoder)(params, x))
    assert_same(loaded(ids=x), loaded(x), 0)
    ours, theirs = (jprim.explain(f, ids(2, 64)) for f in (loaded, jprim.freeze(encoder, params)))
    assert ours.rows == theirs.rows and "fused" in {row.implementation for row in ours.rows}


@pytest.mark.parametrize(
    "args, message",
    [
        ([ids(1, 65)], r"ids is int32\[1, 65\], but must be int32\[batch, length\], with length"),
        ([ids(0, 3)], r"ids is int32\[0, 3\], .* with batch >= 1"),
        ([ids(1, 3)[0]], r"ids is int32\[3\], but must be int32\[batch, length\]"),
        ([normal(1, 3)], r"ids is float32\[1, 3\], but must be int32"),
        (["text"], "ids is 'text', but must be int32"),
        ([], "ids is missing"),
        ([ids(1, 3), 2], "argument 1 is given, but the function was saved with ids"),
    ],
)
def test_an_input_that_does_not_fit_is_named(loaded, args, message):
    with pytest.raises((TypeError, ValueError), match=message):
        loaded(*args)


def test_sizes_that_depend_on_each_other(tmp_path):
    fn = lambda w, x, y: jnp.concatenate([x.reshape(-1, 2) * w, y]) / x.shape[0]
    n = jax.export.symbolic_shape("n")[0]
    specs = [jax.ShapeDtypeStruct(shape, "float32") for shape in ((2 * n,), (n + 1, 2))]
    loaded = reloaded(jprim.freeze(fn, normal(2)), tmp_path, *specs)
    assert_same(loaded(normal(6), normal(4, 2)), jax.jit(fn)(normal(2), normal(6), normal(4, 2)))
    with pytest.raises(ValueError, match=r"y is float32\[5, 2\], .*\[n \+ 1, 2\], with n = 3"):
        loaded(normal(6), normal(5, 2))
    with pytest.raises(ValueError, match=r"x is float32\[7\], but must be float32\[2\*n\]"):
        loaded(normal(7), normal(4, 2))


def test_containers_static_arguments_and_donation(tmp_path):
    Result = collections.namedtuple("Result", "total rest")

    def fn(w, batch, count, *, negate):
        total = (batch["x"] * w)[:count].sum() * (-1 if negate else 1)
        return Result(total, {"cache": [batch["x"] + batch["step"], None], "name": "fn"})

    frozen = jprim.freeze(fn, normal(4), static_argnums=1, donate_argnums=0)
    loaded = reloaded(frozen, tmp_path, {"x": spec("4"), "step": 1}, 3, negate=True)
    x = jnp.array(normal(4))
    result = loaded({"x": x, "step": 2}, 3, negate=True)
    np.testing.assert_allclose(result.total, -(normal(4) ** 2)[:3].sum(), 1e-6)
    np.testing.assert_array_equal(result.rest["cache"][0], normal(4) + 2)
    assert result.rest["cache"][1] is None and result.rest["name"] == "fn" and x.is_deleted()
    with pytest.raises(ValueError, match="negate is False, but was saved as True"):
        loaded({"x": normal(4), "step": 2}, 3, negate=False)


@jprim.op(name="test_saving.cube")
def cube(x, *, scale):
    return scale * x**3


KEY, MASK = jax.random.key(3), np.tril(np.ones((8, 8), np.float32))
QUICK = {
    "loops": lambda w, x: lax.while_loop(
        lambda y: y.sum() < 50,
        lambda y: lax.cond(y[0] > 0, lambda: abs(y) + w[0] ** 2, lambda: 1 - y),
        lax.scan(lambda h, row: (jnp.tanh(h @ w + row), h), x[0], x, reverse=True)[0],
    ),
    "ops": lambda w, x: jax.vmap(jprim.softmax)(cube(jprim.layer_norm(x, w[0]), scale=2) * MASK),
}
SLOW = {
    "draws": lambda w, x: x * jax.random.normal(jax.random.split(KEY)[1], x.shape),
    "seeds": lambda w, x: jax.random.categorical(jax.random.key(x.argmax()), x @ w),
    "keys": lambda w, x: jax.vmap(lambda n: jax.random.uniform(jax.random.fold_in(KEY, n), (2,)))(
        x.argmax(0)
    ),
    "indexing": lambda w, x: (
        x.at[x.argsort(0)[:2, 0]].add(w[:2]).at[1].set(lax.top_k(w, 1)[0][:, 0])
    ),
    "halves": lambda w, x: (x.astype("bfloat16") * 0.1 + 1).astype("float16").round() ** 2,
    "exported": lambda w, x: jnp.linalg.eigvalsh(w @ w.T) + abs(jnp.fft.fft(x)),
    "solve": lambda w, x: jnp.linalg.solve(w + 9 * jnp.eye(8), x) + jnp.median(x),
    "gradient": lambda w, x: jax.grad(lambda x: jprim.gelu(jax.nn.relu(x @ w)).sum())(x),
    "recomposed": lambda w, x: jprim.recompose(lambda x: jax.nn.softmax(x @ w))(x),
    "windows": lambda w, x: lax.reduce_window(
        lax.conv(x[None, None], w[None, None, :3, :3], (1, 1), "SAME"),
        *(-np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),
    ).cumsum(-1),
    "platforms": lambda w, x: lax.platform_dependent(x, tpu=jnp.sin, default=jnp.cos),
}


@pytest.mark.parametrize(
    "fn",
    [
        *(pytest.param(fn, id=name) for name, fn in QUICK.items()),
        *(pytest.param(fn, id=name, marks=pytest.mark.slow) for name, fn in SLOW.items()),
    ],
)
def test_a_program_keeps_its_meaning(fn, tmp_path):
    w, x = normal(8, 8), normal(8, 8)[::-1] / 2
    assert_same(reloaded(jprim.freeze(fn, w), tmp_path, x)(x), jax.jit(fn)(w, x), 1e-5)


@pytest.mark.thorough
@harness.for_each_case()
def test_each_op_is_loaded_as_itself(case, tmp_path):
    sample = case.samples[0]
    fn, arrays = harness.flat(case, sample), sample.arrays()
    loaded = reloaded(jprim.freeze(fn), tmp_path, *arrays)
    harness.assert_close(loaded(*arrays), jax.jit(fn)(*arrays))
    assert harness.ops_in(loaded, *arrays) == harness.ops_in(jprim.freeze(fn), *arrays)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(40))
def test_a_random_program(seed, tmp_path):
    program = random_programs.program(seed)
    if not program.is_runnable or "frozen" not in program.ways:
        pytest.skip("it cannot be run frozen")
    with program.types():
        fixed, traced = program.arrays()
        frozen = jprim.freeze(program.fn, fixed)
        if (jaxpr := jax.make_jaxpr(frozen)(traced)).effects or "callback" in str(jaxpr):
            with pytest.raises(ValueError, match=r"calls back into Python|has effects"):
                frozen.save(tmp_path / "model.jprim", traced)
        else:
            tolerance = 100 * float(jnp.finfo(program.rounding).eps)
            assert_same(reloaded(frozen, tmp_path, traced)(traced), frozen(traced), tolerance)


@pytest.mark.parametrize(
    "weights, compute, share",
    [
        ("int8", None, 0.3),
        pytest.param("int4", "int8", 0.2, marks=pytest.mark.slow),
        pytest.param(None, "int8", 0.3, marks=pytest.mark.slow),
        pytest.param(None, "bfloat16", 0.55, marks=pytest.mark.slow),
    ],
)
def test_narrow_weights_stay_narrow_and_are_not_rounded_again(weights, compute, share, tmp_path):
    params, x = networks.weights(), ids(2, 8)
    frozen = jprim.freeze(encoder, params, weights=weights, compute=compute)
    loaded = reloaded(frozen, tmp_path, IDS)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    assert (tmp_path / "model.jprim").stat().st_size < share * size + 12_000
    np.testing.assert_array_equal(loaded(x), frozen(x))
    np.testing.assert_array_equal(reloaded(loaded, tmp_path, x)(x), frozen(x))


@pytest.mark.slow
def test_a_narrow_weight_that_is_also_read_whole_stays_exact(tmp_path):
    fn = lambda w, x: (x @ w, w * x[0, 0])
    w, x = normal(64, 64), normal(2, 64)
    frozen = jprim.freeze(fn, w, weights="int8")
    product, whole = reloaded(frozen, tmp_path, x)(x)
    np.testing.assert_array_equal(whole, w * x[0, 0])
    np.testing.assert_array_equal(product, frozen(x)[0])


@pytest.mark.slow
def test_another_process_needs_neither_the_models_library_nor_these_kernels(tmp_path):
    import flax.linen as nn

    model = nn.Sequential([nn.Dense(512), nn.gelu, nn.LayerNorm(), nn.Dense(70)])
    params = model.init(jax.random.key(0), x := normal(5, 64))
    frozen = jprim.freeze(lambda x: model.apply(params, x), weights="int8")
    frozen.save(tmp_path / "model.jprim", spec("b, 64"))
    np.savez(tmp_path / "data.npz", x=x, y=frozen(x))
    script = """
import sys, jprim, numpy as np
data = np.load(sys.argv[1] + "/data.npz")
loaded = jprim.load(sys.argv[1] + "/model.jprim")
np.testing.assert_allclose(loaded(data["x"]), data["y"], atol=1e-4)
assert "flax" not in sys.modules
"""
    harness.python(script, tmp_path, cwd=harness.ROOT, JPRIM_IMPLEMENTATION="decomposition")


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Output:
    y: jax.Array


def foreign_call(w, x):
    return jax.ffi.ffi_call("someones_handler", x)(x)


@for_each(
    "fn, message",
    {
        "callback": (
            lambda w, x: jax.pure_callback(np.sin, x, x),
            r"pure_callback, at \S*test_saving.py:\d+, could not be loaded",
        ),
        "print": (lambda w, x: lax.map(lambda y: jax.debug.print("{}", y), x), "debug_"),
        "target": (foreign_call, "ffi_call, at .*someones_handler"),
        "result": (lambda w, x: {"out": Output(x)}, r"the result\['out'\] is a Output"),
    },
)
def test_what_could_not_be_loaded_is_refused_by_name(fn, message, tmp_path):
    with pytest.raises(ValueError, match=f"^save: .*{message}"):
        jprim.freeze(fn, normal(2)).save(tmp_path / "model.jprim", normal(2))
    assert not list(tmp_path.iterdir())


def test_a_save_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "model.jprim"
    path.write_bytes(b"old")

    def full(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    frozen = jprim.freeze(jnp.multiply, normal(2))
    with pytest.raises(OSError, match="No space"):
        frozen.save(path, normal(2))
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"old"
    with pytest.raises(FileNotFoundError, match="nowhere"):
        frozen.save(tmp_path / "nowhere" / "model.jprim", normal(2))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaled:
    x: object
    scale: float = dataclasses.field(metadata={"static": True})


def test_static_fields_must_be_those_that_were_saved(tmp_path):
    first, other = Scaled(np.ones(2), 2.0), Scaled(np.ones(2), 5.0)
    frozen = jprim.freeze(lambda w, b: w.x * w.scale + b.x * b.scale, first)
    loaded = reloaded(frozen, tmp_path, first)
    with pytest.raises(ValueError, match=r"static part of b is .*5.0"):
        loaded(other)
    with pytest.raises(
        ValueError, match=r"static part of w holds 5.0, where it was saved with 2.0"
    ):
        loaded.update(other)
    loaded.update(Scaled(np.zeros(2), 2.0))
    np.testing.assert_array_equal(loaded(first), [2, 2])


def test_a_file_that_is_saved_again_takes_its_own_parameters(tmp_path):
    params = {"w": np.ones(2), "step": jnp.int32(3), "eps": 0.5, "act": jnp.tanh}
    loaded = jprim.freeze(lambda p, x: p["act"](x * p["w"]) + p["step"] + p["eps"], params)
    for _ in range(2):
        loaded = reloaded(loaded, tmp_path, np.ones(2))
    loaded.update(params | {"w": np.zeros(2)})
    np.testing.assert_array_equal(loaded(np.ones(2)), [3.5, 3.5])
    with pytest.raises(ValueError, match="act"):
        loaded.update(params | {"act": jnp.sin})


def test_a_named_tuple_can_be_fed_back(tmp_path):
    state = collections.namedtuple("State", "h")(jnp.ones(2))
    loaded = reloaded(
        jprim.freeze(lambda w, s: s._replace(h=s.h * w), np.full(2, 2.0)), tmp_path, state
    )
    assert type(loaded(state)) is type(state)
    np.testing.assert_array_equal(lax.fori_loop(0, 3, lambda _, s: loaded(s), state).h, [8, 8])
