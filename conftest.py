"""Settings for the tests and the doctests."""

import gc
import os
import re

import jax
import pytest

from tests import harness, optional

jax.config.update("jax_num_cpu_devices", 4)
os.environ["KERAS_BACKEND"] = "jax"

# Tracing makes millions of objects. By default every 700 of them start a collection.
gc.set_threshold(50_000)

collect_ignore = [] if optional.HAS_NNX else ["jprim/nnx.py"]


def pytest_addoption(parser):
    parser.addoption(
        "--accelerator", action="store_true", help="run the tests of results on a GPU or TPU"
    )
    parser.addoption(
        "--optimized", action="store_true", help="compile every test's programs as a user's are"
    )


def pytest_configure(config):
    if config.getoption("accelerator"):
        config.pluginmanager.import_plugin("tests.accelerator")
    else:
        # The tests expect the CPU's kernels and its four devices, in their subprocesses too.
        os.environ["JAX_PLATFORMS"] = "cpu"
        jax.config.update("jax_platforms", "cpu")


# These compile thousands of tiny programs, and nothing that they test depends on LLVM's rounding.
UNOPTIMIZED = re.compile(
    r"jprim/|tests/(engine/|frameworks/|serving/|ops/hard_inputs/test_(indexing|layout|windows)"
    r"|ops/test_(values|dropout|transformations|sharding|export)|passes/(?!judge/test_programs|recompose/test_never_worse))"
)


@pytest.fixture(autouse=True)
def compile_quickly_where_that_changes_nothing(request):
    is_as_usual = request.config.getoption("optimized") or request.config.getoption("accelerator")
    is_quick = bool(UNOPTIMIZED.match(request.node.nodeid)) and not is_as_usual
    with harness.jax_flags(jax_disable_most_optimizations=is_quick):
        yield
