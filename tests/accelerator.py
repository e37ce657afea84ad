"""The plugin behind `pytest --accelerator`: the tests of results, on JAX's default back end."""

import re

import jax
import pytest

# The other files test the CPU kernels, or machinery that is the same on every platform.
FILES = re.compile(
    r"tests/(hard_inputs/|test_(values|dtypes|transformations|dropout|hard_inputs)\.py)"
)
NEEDS_CPU_KERNELS = re.compile(r"native|kernels|test_kernel\[")
MESH_SIZE = 4


def pytest_report_header():
    return f"device: {jax.devices()[0].device_kind}, {jax.device_count()} of them"


def pytest_sessionstart():
    # By default an accelerator multiplies float32 with fewer bits than the tolerances allow.
    jax.config.update("jax_default_matmul_precision", "highest")


def pytest_collection_modifyitems(config, items):
    def is_portable(item):
        return FILES.match(item.nodeid) and not NEEDS_CPU_KERNELS.search(item.name)

    config.hook.pytest_deselected(items=[item for item in items if not is_portable(item)])
    items[:] = filter(is_portable, items)


@pytest.fixture(autouse=True)
def skip_without_enough_devices(monkeypatch):
    def skip(*_, **__):
        pytest.skip(f"it needs {MESH_SIZE} devices")

    if jax.device_count() < MESH_SIZE:
        monkeypatch.setattr(jax, "make_mesh", skip)
        monkeypatch.setattr(jax, "pmap", skip)
