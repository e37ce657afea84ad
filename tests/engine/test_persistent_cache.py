"""JAX's persistent cache, for a kernel that only a callback of `custom_partitioning` compiles."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from jprim.lowering import fingerprint
from tests import harness

SCRIPT = """
import sys, jax, numpy as np, jprim
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
op = jprim.op(lambda x: 2 * x, name="doubled")
op.def_kernel(lambda x: int(sys.argv[2]) * x, batch=lambda x: {"x"})
mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
x = jax.device_put(np.ones((4, 8), "float32"), jax.NamedSharding(mesh, jax.P("data")))
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
with jprim.implementation("native"):
    y, _ = jax.jit(lambda x: (op(x), jax.grad(lambda x: jprim.layer_norm(x).var())(x)))(x)
print(int(np.asarray(y).max()), "found" if any("cache_hits" in e for e in events) else "compiled")
"""


@pytest.mark.thorough
def test_an_edited_kernel_is_compiled_and_an_unchanged_one_is_found(tmp_path):
    outputs = [
        harness.python(SCRIPT, tmp_path, factor, cwd=harness.ROOT, PYTHONHASHSEED=str(seed)).stdout
        for seed, factor in enumerate([3, 2, 2])
    ]
    assert outputs == ["3 compiled\n", "2 compiled\n", "2 found\n"]


def with_element(value):
    table = np.zeros(5000, np.float32)
    table[2500] = value
    return table


def in_an_op(value):
    return jprim.op(lambda x: x * value, name="inner")


EDITS = {
    "a literal": lambda v: lambda x: x * v,
    "a constant": lambda v: lambda x: x + with_element(v),
    "a constant in jit": lambda v: jax.jit(lambda x: x + jnp.asarray(with_element(v))),
    "the body of an op": in_an_op,
    "an attribute": lambda v: lambda x: jax.ffi.ffi_call("kernel", x)(x, table=with_element(v)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_the_fingerprint_sees_the_last_bit_of(edit):
    def digest(value):
        return fingerprint.of([jax.make_jaxpr(EDITS[edit](value))(np.float32(1))], "").tolist()

    value = np.float32(0.01)
    assert digest(value) == digest(value) != digest(np.nextafter(value, np.float32(1)))
