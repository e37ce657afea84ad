"""Settings for the tests and the doctests."""

import os
import re

import hypothesis
import jax
import pytest

from jprim.kernels.cpu import library
from tests import harness, optional

jax.config.update("jax_num_cpu_devices", 4)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# The tests expect the same kernels on every processor.
library.multiplies_bfloat16 = lambda: False

collect_ignore = [] if optional.HAS_NNX else ["jprim/nnx.py"]


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator", action="store_true", help="run the tests of results on a GPU or TPU"
    )


def pytest_configure(config):
    if config.getoption("accelerator"):
        config.pluginmanager.import_plugin("tests.accelerator")
    else:
        # The tests expect the CPU's kernels and its four devices, in their subprocesses too.
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")


# These compile thousands of tiny programs, to test rules that come before LLVM.
OF_STRUCTURE = re.compile(
    r"tests/(engine/|frameworks/flax_layers/test_layers|passes/test_|kernels/test_sharded"
    r"|ops/test_(transformations|sharding|random_shapes|export))"
)


@pytest.fixture(autouse=True)
def compile_quickly_where_that_changes_nothing(request):
    with harness.jax_flags(
        jax_disable_most_optimizations=bool(OF_STRUCTURE.match(request.node.nodeid))
    ):
        yield
