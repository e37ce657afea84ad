"""What the kernels show of themselves in a process: names in profiles, and advice on memory."""

import platform
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jprim
from tests import harness
from tests.kernels.test_sharded_kernels import either_sharding, run_sharded
from tests.ops.test_sharding import make_mesh

X = np.ones((4, 8, 2, 16), np.float32)
step = jax.grad(lambda x: jprim.max_pool2d(jprim.layer_norm(x), 2).var())
NAMES = {f"jprim_{op}{end}" for op in ("layer_norm", "max_pool2d") for end in ("", "_grad")}


def custom_calls(compiled):
    return set(re.findall(r"%([a-z]\w+)[.\d]* = .* custom-call\(", compiled.as_text()))


def compiled_natively(fn, *args):
    with jprim.implementation("native"):
        return jax.jit(fn).lower(*args).compile()


def test_a_profile_names_each_kernel_after_its_op(tmp_path):
    compiled = compiled_natively(step, X)
    with jax.profiler.trace(tmp_path):
        compiled(X).block_until_ready()
    profile = jax.profiler.ProfileData.from_file(str(next(tmp_path.rglob("*.xplane.pb"))))
    events = {e.name for plane in profile.planes for line in plane.lines for e in line.events}
    assert {name.split(".")[0] for name in events} >= NAMES
    assert not [name for name in events if "ffi_call" in name]


@either_sharding
def test_a_sharded_kernel_has_its_ops_name(axis_type):
    *_, compiled = run_sharded(step, make_mesh(axis_type), [X], [jax.P("data")], "native")
    assert custom_calls(compiled) == NAMES


def test_a_users_kernel_has_its_ops_name_in_a_loop_too():
    jprim.load_kernels()
    op = jprim.op(lambda x: jax.nn.gelu(x), name="mine")
    op.def_kernel(lambda x: jax.ffi.ffi_call("jprim_gelu", x, vmap_method="sequential")(x))
    assert custom_calls(compiled_natively(jax.vmap(op), X)) == {"jprim_mine"}


ADVICE = """
import ctypes, re, jax, numpy as np, jprim

def advised():
    pattern = r"^([0-9a-f]+)-([0-9a-f]+) .*?^VmFlags:(.*?)$"
    mappings = re.findall(pattern, open("/proc/self/smaps").read(), re.M | re.S)
    return {(int(a, 16), int(b, 16)) for a, b, flags in mappings if "hg" in flags}

shape, size = (4096, 4096), 1 << 26
norm = jax.jit(jprim.layer_norm).lower(jax.ShapeDtypeStruct(shape, "float32")).compile()
calloc = ctypes.CDLL(None).calloc
calloc.restype = ctypes.c_void_p
# The user's memory is the operand, and is mapped just before the result.
start = (calloc(2, size) + 63) // 64 * 64
x = jax.device_put(np.frombuffer((ctypes.c_char * size).from_address(start), "f").reshape(shape))
before = advised()
y = norm(x).block_until_ready()
((begin, end),) = advised() - before
result = y.unsafe_buffer_pointer()
assert result <= begin and end <= result + size and end - begin >= size - (4 << 20)
"""


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="there are no huge pages"
)
@pytest.mark.slow
def test_huge_pages_are_asked_for_only_inside_a_result():
    harness.python(ADVICE, cwd=harness.ROOT, JPRIM_HUGE_PAGES="1")


FAULTS = """
import resource, sys
import jax, jax.numpy as jnp, numpy as np
import jprim

assert sys.argv[1] == "default" or jprim.keep_freed_memory()
step = jax.jit(lambda x: jnp.pad(x, 2**22).cumsum()[-1])
faults = []
for _ in range(101):
    step(jnp.ones(8)).block_until_ready()
    faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
# glibc reuses an aligned block only once it has merged with a neighbour, and each thread caches up
# to 7 small neighbours of a size. So the heap grows in a dozen or so of the steps, and no more.
print(int(np.median(np.diff(faults))))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is a setting of glibc")
def test_kept_memory_is_not_faulted_in_again():
    default, kept = (int(harness.python(FAULTS, way).stdout) for way in ("default", "kept"))
    assert kept < default / 10
