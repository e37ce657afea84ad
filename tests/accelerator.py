"""The plugin behind `pytest --accelerator`: the tests of results, on JAX's default back end."""

import re

import jax
import pytest

import jprim
from tests import harness

# The other files test the CPU kernels, or machinery that is the same on every platform.
FILES = re.compile(
    r"/tests/ops/(hard_inputs/|test_(values|dtypes|transformations|dropout|hard_inputs)\.py)"
    r"|/tests/kernels/test_flash_attention\.py"
)
MESH_SIZE = 4
# Where docs/gpu.md says that a GPU's results differ.
DIFFERENT_ON_A_GPU = {
    "test_conv_rounds_after_the_bias": "cuDNN rounds before the bias",
    "test_it_rounds_after_the_bias": "cuDNN rounds before the bias",
}


def pytest_report_header():
    return f"device: {jax.devices()[0].device_kind}, {jax.device_count()} of them"


def pytest_sessionstart():
    # By default an accelerator multiplies float32 with fewer bits than the tolerances allow.
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_ignore_collect(collection_path):
    is_other_file = collection_path.is_file() and not FILES.search(collection_path.as_posix())
    return is_other_file or None


def pytest_itemcollected(item):
    reason = DIFFERENT_ON_A_GPU.get(item.originalname)
    if reason and jax.default_backend() == "gpu":
        item.add_marker(pytest.mark.xfail(reason=reason, raises=AssertionError))


@pytest.fixture(autouse=True)
def skip_tests_of_cpu_kernels(monkeypatch):
    """Such a test asks for "native", or looks for kernels in a program."""

    def skip(*_):
        pytest.skip("it tests the CPU kernels")

    def implementation(name, original=jprim.implementation):
        return skip() if name == "native" else original(name)

    monkeypatch.setattr(jprim, "implementation", implementation)
    monkeypatch.setattr(harness, "kernels_in", skip)
    monkeypatch.setattr(
        harness, "run", lambda fn, *args: (jax.jit(lambda *a: fn(*a))(*args), set())
    )


@pytest.fixture(autouse=True)
def skip_without_enough_devices(monkeypatch):
    def skip(*_, **__):
        pytest.skip(f"it needs {MESH_SIZE} devices")

    if jax.device_count() < MESH_SIZE:
        monkeypatch.setattr(jax, "make_mesh", skip)
        monkeypatch.setattr(jax, "pmap", skip)
