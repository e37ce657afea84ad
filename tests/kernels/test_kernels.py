"""The CPU kernels as native code: instruction sets, threads, memory and loading."""

import concurrent.futures
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

import jprim
from jprim.kernels.cpu import layers, library
from tests import harness

ROOT = harness.ROOT
SWEEP = "from tests.kernels import kernel_sweep; kernel_sweep.main()"
X = np.random.default_rng(0).normal(size=(700, 300)).astype(np.float32)


def block(x, weight, key):
    y = jprim.gelu(jprim.layer_norm(jprim.add(x, weight), weight, weight))
    return jprim.log_softmax(jprim.softmax(jprim.dropout(y, key, 0.1)))[:, 0].sum()


def test_the_kernels_are_built():
    assert jprim.load_kernels() in library.runnable()


@pytest.mark.parametrize("isa", library.runnable())
def test_every_kernel_on_each_instruction_set(isa):
    assert harness.python(SWEEP, cwd=ROOT, JPRIM_CPU_ISA=isa).stdout.split()[0] == isa


@pytest.mark.thorough
@pytest.mark.parametrize("isa", library.runnable())
def test_every_kernel_on_every_length_and_on_one_thread(isa):
    together = harness.python(SWEEP, "all", cwd=ROOT, JPRIM_CPU_ISA=isa).stdout
    assert together.split()[0] == isa
    if isa == jprim.load_kernels():
        # XLA sizes its pool from this variable.
        assert harness.python(SWEEP, "all", cwd=ROOT, NPROC="1").stdout == together


def test_calls_from_many_threads_give_the_same_bits():
    with jprim.implementation("native"):
        step = jax.jit(jax.grad(block, (0, 1))).lower(X, X[0], jax.random.key(0)).compile()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: step(X, X[0], jax.random.key(0)), range(32)))
    for result in results:
        jax.tree.map(np.testing.assert_array_equal, result, results[0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jprim.gelu(x, approximate=False),
        jprim.softmax,
        jprim.log_softmax,
        lambda x: jprim.layer_norm(x, X[0], X[1]),
        lambda x: jprim.dropout(x, np.uint32([0, 1]), return_mask=True),
    ],
    ids=["gelu", "softmax", "log_softmax", "layer_norm", "dropout"],
)
def test_auto_runs_kernels_that_need_no_temporary_arrays(fn):
    compiled = jax.jit(lambda x: fn(x)).lower(X).compile()
    assert 'custom_call_target="jprim_' in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < X.nbytes / 100


def test_auto_leaves_a_lone_add_to_xla_but_takes_its_gradient():
    both = jax.value_and_grad(lambda bias, x: jnp.sin(jprim.add(x, bias)).sum())
    assert harness.run(both, X[0], np.tile(X, (3, 1)))[1] == {"add_grad"}


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


IMAGES, ONE, STEPS = zeros(2, 1, 5, 5, 4), np.float32(1), np.int64([1, 1, 0] * 3)
NONE, EPILOGUE = zeros(0), layers.attributes(layers.Activation())
LAYER = {"epilogue": EPILOGUE, "layout": np.int32(0)}
MISMATCHES = {
    "gelu": (X[:5], (X,), {}),
    "add": (X, (X, X[0, :7]), {}),
    "softmax": (X, (X, np.ones((3, 300), bool)), {"inner": np.int64(1)}),
    "matmul": (X, (X, X, zeros(0)), {"a_transposed": False, "b_transposed": False}),
    "conv": (IMAGES, (IMAGES, zeros(1, 3, 3, 5, 4), zeros(0)), {"steps": STEPS}),
    "conv_input_grad": (IMAGES, (IMAGES[:1], zeros(1, 3, 3, 4, 4)), {"steps": STEPS}),
    "conv_kernel_grad": (zeros(1, 3, 3, 4, 4), (IMAGES, IMAGES), {"steps": 0 * STEPS}),
    "conv_depthwise": (
        IMAGES,
        (IMAGES, zeros(1, 3, 3, 1, 4), NONE, zeros(3), *[NONE] * 3),
        {"steps": STEPS, "epilogue": EPILOGUE},
    ),
    "linear_fused": (X, (X, zeros(4, 4), *[NONE] * 6), LAYER | {"bits": np.int32(0)}),
    "conv_bottleneck": (
        IMAGES,
        (IMAGES, *[zeros(1, 3, 3, 1, 4)] * 16),
        dict.fromkeys(["first", "second", "third"], EPILOGUE) | {"steps": STEPS},
    ),
    "linear_rows": (
        X,
        (X,),
        {"code": np.full(200, 10**6), "is_reversed": False}
        | dict.fromkeys(["rows", "length", "scratch_width"], np.int64(1)),
    ),
    "conv_fused": (
        IMAGES,
        (IMAGES, zeros(36, 4), *[NONE] * 4, X),
        LAYER | {"steps": STEPS, "window": np.int64([1, 3, 3])},
    ),
    "conv_winograd": (
        IMAGES,
        (IMAGES, zeros(36, 4), *[NONE] * 5),
        LAYER | {"steps": 2 * STEPS},
    ),
    "conv_winograd_kernel_grad": (zeros(1, 3, 3, 5, 4), (IMAGES, IMAGES), {"steps": STEPS}),
    "conv_to_taps": (X[:5], (X,), {}),
    "batch_norm_activation_grad": ([X, X[0], X[0]], (X, X, zeros(4, 7)), {"epilogue": EPILOGUE}),
    "avg_pool": (IMAGES, (IMAGES, zeros(3)), {"slides": STEPS}),
    "batch_norm": (X, (X, zeros(4, 7)), {}),
    "group_norm": (IMAGES, (IMAGES, X[0], X[0]), {"groups": np.int64(5), "epsilon": ONE}),
    "cross_entropy": ([X[:, 0]] * 3, (X, zeros(3, dtype=np.int32)), {"smoothing": ONE}),
}


@pytest.mark.parametrize("name", MISMATCHES)
def test_handlers_refuse_buffers_that_do_not_match(name):
    outputs, operands, attributes = MISMATCHES[name]
    jprim.load_kernels()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="buffer shapes"):
        jax.block_until_ready(library.call(name, outputs, *operands, **attributes))


def test_a_serialized_executable_runs_after_load_kernels(tmp_path):
    compiled = jax.jit(lambda x: jprim.softmax(x)).lower(X).compile()
    assert "jprim_softmax" in compiled.as_text()
    (tmp_path / "program").write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    script = """
import pickle, sys, jprim, numpy
from jax.experimental.serialize_executable import deserialize_and_load
jprim.load_kernels()
program = deserialize_and_load(*pickle.load(open(sys.argv[1], "rb")))
print(round(float(program(numpy.ones((700, 300), "float32")).sum())))
"""
    assert harness.python(script, tmp_path / "program", cwd=ROOT).stdout == "700\n"


@pytest.mark.slow
@pytest.mark.parametrize("damaged, reason", [(False, "not built"), (True, "failed to load")])
def test_ops_work_without_the_libraries(tmp_path, damaged, reason):
    shutil.copytree(ROOT / "jprim", tmp_path / "jprim", ignore=shutil.ignore_patterns("*.so"))
    if damaged:
        (tmp_path / "jprim/kernels/cpu/libjprim_baseline.so").write_text("not a library")
    script = """
import sys
# An editable install would redirect the import to the checkout.
sys.meta_path = [f for f in sys.meta_path if "ScikitBuild" not in type(f).__name__]
import warnings, jax, jprim, numpy
warnings.filterwarnings("always", "jprim")
x = numpy.ones((64, 256), "float32")
with jprim.implementation("decomposition"):
    jprim.softmax(x)
jax.jit(jprim.softmax).trace(x).lower(lowering_platforms=("tpu",))
jax.export.export(jax.jit(jprim.softmax))(x)
jprim.sqrt(x)
print("A kernel is considered.", file=sys.stderr)
jprim.gelu(x)
print(jprim.load_kernels(), jprim.softmax(x).sum(), jprim.explain(jprim.softmax, x).rows[0].reason)
"""
    result = harness.python(script, cwd=tmp_path)
    assert result.stdout.startswith("None 64.0 ") and reason in result.stdout
    before, after = result.stderr.split("A kernel is considered.")
    assert "jprim:" not in before
    (warning,) = (line for line in after.splitlines() if "jprim: the CPU kernels" in line)
    assert reason in warning and "make kernels" in warning
