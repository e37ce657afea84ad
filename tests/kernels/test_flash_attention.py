"""The experimental attention kernels: on their hardware if it is here, or else interpreted."""

import contextlib
import functools
import importlib.util
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jprim
from jprim import dot_product_attention as attention
from jprim.kernels.flash.kernel import register
from jprim.kernels.gpu.attention import CUDNN, TRITON
from jprim.kernels.tpu.attention import SPLASH
from jprim.lowering.choice import PLATFORMS
from jprim.lowering.target import Placement
from tests import harness
from tests.harness import as_float64
from tests.ops.cases import attention as reference

thorough = pytest.mark.thorough
HIGHEST = (jax.lax.Precision.HIGHEST,) * 2
LOWEST = float(np.finfo(np.float32).min)
HAS_TRITON = importlib.util.find_spec("jax.experimental.pallas.ops.gpu.attention") is not None
BOTH_PASSES = ["dot_product_attention", "dot_product_attention_grad"]


@pytest.fixture
def only(monkeypatch):
    """A function that adds a library as a kernel. Attention has no others meanwhile."""
    for host in (attention, attention.grad):
        monkeypatch.setattr(host._definition, "kernels", [])
    with jprim.implementation("experimental"):
        yield register
    attention._binder.forget_traces()


def as_it_runs_here(library):
    """The library, if its hardware is JAX's default. On a CPU, Pallas's kernels are interpreted."""
    (platform,) = Placement.of_arrays([]).platforms
    if platform != "cpu":
        return library if platform in PLATFORMS[library.platform] else None
    interpreted = functools.partial(library.attend, interpret=True)
    return None if library is CUDNN else library._replace(platform="cpu", attend=interpreted)


@pytest.fixture(params=(CUDNN, TRITON, SPLASH), ids=lambda library: library.name)
def library(request, only):
    library = as_it_runs_here(request.param)
    if library is None or (request.param is TRITON and not HAS_TRITON):
        pytest.skip(f"{request.param.name} cannot run here")
    only(library)
    return library


def operands(dtype, batch=(2,), queries=70, keys=70, heads=4, key_heads=2, dim=16, value_dim=16):
    """A query, a key, a value and a cotangent."""
    rng = np.random.default_rng(0)
    shapes = [
        (queries, heads, dim),
        (keys, key_heads, dim),
        (keys, key_heads, value_dim),
        (queries, heads, value_dim),
    ]
    return [rng.normal(size=(*batch, *shape)).astype(jnp.dtype(dtype)) for shape in shapes]


def both_passes(fn):
    def evaluate(*arrays):
        y, pullback = jax.vjp(fn, *arrays[:-1])
        return y, *pullback(arrays[-1])

    return evaluate


def run(fn, *arrays):
    """The output and the gradients, which must both come from a kernel."""
    rows = jprim.explain(both_passes(fn), *arrays).rows
    chosen = [row.op for row in rows if 'implementation("experimental") is set' in row.reason]
    assert chosen == BOTH_PASSES, [row.reason for row in rows]
    return jax.jit(both_passes(fn))(*arrays)


def expected(arrays, scale=None, mask_value=None, precision=None, **masking):
    """The same in float64, and last the gradient of the scale."""
    query, key, value, grad = as_float64(arrays)
    *batch, keys, key_heads, _ = key.shape
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    of = functools.partial(reference.attention, scale=scale, mask_value=mask_value, **masking)
    identity = np.broadcast_to(np.eye(keys)[:, None], (*batch, keys, key_heads, keys))
    weights = of(query, key, identity).swapaxes(-2, -3)
    keys_by_head, values_by_head = (
        np.repeat(x, query.shape[-2] // key_heads, -2) for x in (key, value)
    )
    slopes = np.einsum("...qhd,...khd->...hqk", grad, values_by_head)
    slopes = weights * (slopes - (weights * slopes).sum(-1, keepdims=True))
    slopes *= reference.allowed_keys(slopes.shape, **masking)

    def over_queries(factors, x):
        sums = np.einsum("...hqk,...qhd->...khd", factors, x)
        return sums.reshape(*batch, keys, key_heads, -1, x.shape[-1]).sum(-2)

    toward_keys = np.einsum("...hqk,...khd->...qhd", slopes, keys_by_head)
    gradients = (
        scale * toward_keys,
        scale * over_queries(slopes, query),
        over_queries(weights, grad),
    )
    return of(query, key, value), *gradients, np.sum(toward_keys * query)


def assert_agree(actual, desired):
    """A half type is rounded in the weights or their gradients, the output, and the result."""
    for a, d in zip(actual, desired, strict=True):
        tolerance = 1e-5 if a.dtype == np.float32 else 1.5 * float(jnp.finfo(a.dtype).eps)
        scale = np.max(np.abs(d), initial=0, where=np.isfinite(d))
        np.testing.assert_allclose(*as_float64([a, d]), rtol=0, atol=tolerance * float(scale))


# The first example is padded on the left, and the second has no key.
PADDED = np.stack([np.arange(70) >= 66, np.zeros(70, bool)])[:, None, None]
LENGTHS = {"query_seq_lengths": np.int32([70, 9]), "key_value_seq_lengths": np.int32([33, 70])}
WIDE = {"dim": 128, "value_dim": 128}
CALLS = {
    "causal": ({"queries": 192, "keys": 192}, {"is_causal": True, "mask_value": LOWEST}),
    "lengths": ({"keys": 130, "value_dim": 24}, LENGTHS | {"scale": 0.4, "precision": HIGHEST}),
    "left padding": ({}, {"mask": PADDED, "is_causal": True, "mask_value": 0.7 * LOWEST}),
    "whole blocks": ({"batch": (), "queries": 128, "keys": 128, "key_heads": 4, "dim": 64}, {}),
    "more queries": ({"batch": (2, 1), "keys": 20, "key_heads": 1}, {"is_causal": True}),
    "causal lengths": (WIDE, {"is_causal": True, "key_value_seq_lengths": np.int32([0, 41])}),
    "a masked head of 128": (WIDE, {"mask": ~PADDED}),
    "a head of 256": ({"dim": 256, "value_dim": 256}, {}),
}
TYPED_CALLS = [
    ("causal", "bfloat16"),
    ("lengths", "float32"),
    ("left padding", "float16"),
    ("left padding", "bfloat16"),
    ("whole blocks", "bfloat16"),
    ("more queries", "float32"),
    ("causal lengths", "bfloat16"),
    ("a masked head of 128", "bfloat16"),
    ("a head of 256", "bfloat16"),
]


@thorough
@pytest.mark.parametrize("name, dtype", TYPED_CALLS)
def test_values_and_gradients(library, name, dtype):
    sizes, options = CALLS[name]
    arrays = operands(dtype if dtype in library.dtypes else "bfloat16", **sizes)
    assert_agree(
        run(functools.partial(attention, **options), *arrays), expected(arrays, **options)[:4]
    )


@thorough
def test_a_learned_scale_under_vmap_and_strict_settings(library):
    if "float32" not in library.dtypes:
        pytest.skip("in a half type, rounding swamps the sum that is the scale's gradient")
    *arrays, grad = operands("float32")
    fn = jax.vmap(lambda *a: attention(*a[:3], scale=a[3], is_causal=True), (0, 0, 0, None))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = run(fn, *arrays, np.asarray(0.5, grad.dtype), grad)
    assert_agree(actual, expected([*arrays, grad], scale=0.5, is_causal=True))


@thorough
def test_lengths_that_vmap_shares_or_maps(library):
    *arrays, grad = (x.reshape(2, 2, *x.shape[1:]) for x in operands("bfloat16", batch=(4,)))
    for lengths in np.int32([33, 70]), np.int32([[33, 70], [5, 12]]):
        # The mapped scale keeps vmap's axis from becoming part of the batch.
        def one(q, k, v, lengths, scale):
            return attention(q, k, v, key_value_seq_lengths=lengths, scale=scale)

        mapped = jax.vmap(one, (0, 0, 0, 0 if lengths.ndim == 2 else None, 0))
        actual = run(
            lambda *a, f=mapped, n=lengths: f(*a, n, np.float32([0.25, 0.25])), *arrays, grad
        )
        assert_agree(actual, expected([*arrays, grad], key_value_seq_lengths=lengths)[:4])


def test_cudnn_is_given_lengths_and_no_wider_head(only):
    seen = []

    def attend(query, key, value, *, key_lengths=None, **options):
        seen.append((query.shape[-1], key_lengths is not None))
        return as_cudnn_is_called(query, key, value, **options)

    only(CUDNN._replace(platform=Placement.of_arrays([]).platforms[0], attend=attend))
    query = resized(dim=128)
    jax.jit(functools.partial(attention, **LENGTHS)).lower(query, query, query)
    assert seen[-1] == (128, True)


@thorough
@pytest.mark.parametrize("mask_value", [None, -np.inf])
def test_inf_and_nan_go_where_the_decomposition_sends_them(library, mask_value):
    arrays = query, key, value, _ = operands("bfloat16", batch=(3,))
    mask = (np.arange(70) >= np.array([[0], [5], [0]]))[:, None, None]
    key[1, :5], value[1, :5] = np.nan, np.inf
    key[0, 60, 1, 3], query[0, 10, 0, 0] = np.nan, np.nan
    value[2, 30, 0, :3], value[2, 50, 0, 0] = (np.inf, -np.inf, np.nan), -np.inf
    fn = functools.partial(attention, mask=mask, is_causal=True, mask_value=mask_value)
    actual = run(fn, *arrays)
    with jprim.implementation("decomposition"):
        y, *gradients = jax.jit(both_passes(fn))(*(x.astype(np.float32) for x in arrays))
    assert np.isfinite(y[1, 5:]).all() and np.isinf(y).any()
    assert_agree(actual, [y, *(np.where(np.isfinite(x), x, np.nan) for x in gradients)])


@thorough
def test_in_a_scan_on_each_shard_of_the_heads(library):
    def one_by_one(*arrays):
        return jax.lax.map(lambda example: attention(*example, is_causal=True), arrays)

    arrays, spec = operands("bfloat16"), P(None, None, "heads")
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("heads",))
    actual = run(jax.shard_map(one_by_one, mesh=mesh, in_specs=spec, out_specs=spec), *arrays)
    assert_agree(actual, expected(arrays, is_causal=True)[:4])


@thorough
def test_each_device_takes_its_part_of_the_batch(library):
    if jax.device_count() < 2:
        pytest.skip("it needs two devices")
    arrays = operands("bfloat16")
    split = NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("data",)), P("data"))
    fn, placed = functools.partial(attention, **LENGTHS), jax.device_put(arrays, split)
    assert_agree(run(fn, *placed), expected(arrays, **LENGTHS)[:4])
    program = jax.jit(both_passes(fn)).lower(*placed).compile().as_text()
    assert "all-gather" not in program and "[1,4,70,70]" not in program


def as_cudnn_is_called(query, key, value, *, is_causal, scale):
    """A stand-in that, like JAX's call of cuDNN, has a partitioning rule. It doubles the query."""

    @custom_partitioning
    def doubled(x):
        return 2 * x

    doubled.def_partition(lambda *_: pytest.fail("partitioned"), sharding_rule="... -> ...")

    def forward(query):
        output = doubled(query)
        return output, (output, query[..., 0].swapaxes(1, 2).astype(jnp.float32))

    attend = jax.custom_vjp(doubled.__call__)
    attend.defvjp(forward, lambda saved, grad: (doubled(grad),))
    return attend(query)


@thorough
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("mesh_is", ["absent", "on the arrays", "set", "explicit"])
def test_a_library_may_have_a_partitioning_rule_of_its_own(devices, mesh_is, only):
    if jax.default_backend() != "cpu" or (mesh_is, devices) == ("absent", 2):
        pytest.skip("it needs the CPU's devices, and a mesh for more than one")
    only(CUDNN._replace(platform="cpu", attend=as_cudnn_is_called))
    kind = AxisType.Explicit if mesh_is == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((devices,), ("data",), (kind,))
    arrays = operands("bfloat16", queries=4, keys=4)
    placed = (
        arrays if mesh_is == "absent" else jax.device_put(arrays, NamedSharding(mesh, P("data")))
    )
    with jax.set_mesh(mesh) if mesh_is in ("set", "explicit") else contextlib.nullcontext():
        y, grad_query, *_ = run(attention, *placed)
    np.testing.assert_array_equal([y, grad_query], [2 * arrays[0], 2 * arrays[3]])


def flax_layer(x):
    nn = pytest.importorskip("flax.linen")
    layer = nn.MultiHeadDotProductAttention(2, dtype=x.dtype)
    mask = nn.make_causal_mask(x[..., 0])
    return layer.apply(layer.init(jax.random.key(0), x), x, mask=mask)


def jax_nn_layer(x):
    x = x.reshape(*x.shape[:2], 4, -1)
    y = jax.nn.dot_product_attention(x, x[:, :, :2], x[:, :, 2:], is_causal=True)
    return y.reshape(*x.shape[:2], -1)


@thorough
@pytest.mark.parametrize("model", [jax_nn_layer, flax_layer])
def test_an_unedited_model_gets_the_kernel(library, model):
    x, grad = np.random.default_rng(0).normal(size=(2, 2, 40, 32)).astype(jnp.bfloat16)
    wanted = jax.jit(both_passes(model))(*(a.astype(np.float32) for a in (x, grad)))
    # `--accelerator` sets "highest", which `jax.nn` would give to only one of its two products.
    with jax.default_matmul_precision(None):
        assert_agree(run(jprim.recompose(model), x, grad), wanted)


@pytest.mark.parametrize("queries", [4, 16], ids=["decomposition", "CPU kernel"])
def test_a_call_that_no_library_takes_is_computed_as_usual(queries):
    arrays = operands("float32", queries=queries, keys=5)
    options = {"local_window_size": (16, 1)}
    with jprim.implementation("experimental"):
        actual = jax.jit(both_passes(functools.partial(attention, **options)))(*arrays)
    assert_agree(actual, expected(arrays, **options)[:4])


X = jax.ShapeDtypeStruct((2, 64, 2, 16), jnp.bfloat16)


def resized(**sizes):
    shape = {"batch": 2, "length": 64, "heads": 2, "dim": 16} | sizes
    return jax.ShapeDtypeStruct(tuple(shape.values()), X.dtype)


@pytest.mark.parametrize(
    "arrays, options, reason",
    [
        ([X] * 3, {"bias": np.zeros(64, np.float32)}, "no bias"),
        ([X] * 3, {"dropout_rate": 0.1, "dropout_key": np.uint32([0, 1])}, "no dropout"),
        ([X] * 3, {"mask": np.tri(64, dtype=bool)}, "mask has shape (64, 64)"),
        ([X] * 3, {"mask": np.ones((2, 1, 64), bool)}, "mask has shape (2, 1, 64)"),
        ([X] * 3, {"is_causal": True, "mask_value": -1e4}, "mask_value is -10000.0"),
        ([X] * 3, {"local_window_size": 3}, "no local_window_size"),
        ([X] * 3, {"is_causal": True, "query_offset": 3}, "no query_offset"),
        ([X] * 3, {"logits_soft_cap": 3.0}, "no logits_soft_cap"),
        ([X] * 3, {"precision": ("high", "default")}, "precision is a pair"),
        ([resized(dim=272)] * 3, {}, "a padded head has"),
        ([resized(batch=0)] * 3, {}, "empty"),
        ([resized(length=1), X, X], {}, "a single query"),
        ([resized(length=8), X, X], {"is_causal": True}, "would pad a length of 8 to 64"),
    ],
)
def test_a_refusal_says_why(library, arrays, options, reason):
    row = jprim.explain(functools.partial(attention, **options), *arrays).rows[0]
    if library is CUDNN and reason == "a single query":
        reason = "Unsupported sequence length Q 1"
    assert reason in row.reason


def test_a_library_that_is_missing_is_refused(only, monkeypatch):
    if jax.default_backend() != "cpu":
        pytest.skip("cuDNN may be here")
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.ops.gpu.attention", None)
    for library in (TRITON, CUDNN):
        only(library._replace(platform="cpu"))
    row = jprim.explain(attention, X, X, X).rows[0]
    assert row.reason.startswith("cuDNN cannot run: ")
    assert f"the Triton kernel cannot run: JAX {jax.__version__} does not have it" in row.reason


@thorough
@pytest.mark.parametrize("dtype", SPLASH.dtypes)
def test_a_step_lowers_for_a_tpu(dtype):
    fn = both_passes(functools.partial(attention, is_causal=True, **LENGTHS))
    with jprim.implementation("experimental"):
        traced = jax.jit(fn).trace(*operands(dtype, queries=1000, keys=1000))
    module = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert "1000x1000" not in module and "1024x1024" not in module
    assert all(f'kernel_name = "splash_mha_{part}' in module for part in ("fwd", "dq", "dkv"))


@thorough
def test_a_shard_map_lowers_for_a_tpu():
    with jprim.implementation("experimental"), jax.set_mesh(jax.make_mesh((2,), ("data",))):
        fn = jax.shard_map(functools.partial(attention, is_causal=True), out_specs=P("data"))
        traced = jax.jit(fn).trace(*jax.device_put(operands("bfloat16")[:3], P("data")))
        assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.slow
def test_importing_jprim_registers_each_kernel_and_does_not_import_pallas():
    harness.python(
        "import jprim, sys\n"
        "for op in jprim.dot_product_attention, jprim.dot_product_attention.grad:\n"
        "    assert {k.platform for k in op._definition.kernels} == {'cpu', 'gpu', 'cuda', 'tpu'}\n"
        "assert not [m for m in sys.modules if 'pallas.ops' in m]"
    )
