"""What the kernels make of a processor: how many cores they may use, and its instructions."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jprim
from jprim.kernels.cpu import cores, library
from tests import harness

V1 = "3:cpuset:/\n2:cpu,cpuacct:/docker/a\n"


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    "groups, files, quotas",
    [
        ("0::/\n", {"cpu.max": "250000 100000\n"}, [3]),
        ("0::/\n", {"cpu.max": "max 100000\n"}, []),
        ("0::/a/b\n", {"a/cpu.max": "5000 10000\n", "a/b/cpu.max": "40000 10000\n"}, [4, 1]),
        (V1, version_1("cpu,cpuacct", 200000), [2]),
        (V1, version_1("cpu,cpuacct", -1) | version_1("cpu,cpuacct/docker/a", 400000), [4]),
        ("", {}, []),
    ],
)
def test_quotas_are_read_from_both_versions_of_cgroups(tmp_path, groups, files, quotas):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cores.quotas(tmp_path)) == quotas


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has quotas")
def test_a_quota_limits_the_cores(monkeypatch):
    monkeypatch.setattr(cores, "quotas", lambda: [4096, 1])
    assert cores.usable() == 1


def test_the_kernels_use_no_more_threads_than_cores():
    # conftest.py asks for four devices, and XLA's pool has a thread for each.
    assert 1 <= library.threads() <= cores.usable()


@pytest.mark.parametrize("has_instructions", [False, True])
@pytest.mark.parametrize("op", [jprim.linear, jprim.matmul], ids=repr)
def test_xla_takes_the_bfloat16_products_that_it_has_instructions_for(
    monkeypatch, op, has_instructions
):
    monkeypatch.setattr(library, "multiplies_bfloat16", lambda: has_instructions)
    rng = np.random.default_rng(0)
    shapes = (160, 144), (144, 128 + has_instructions), (160, 128 + has_instructions)
    x, kernel, grad = arrays = [rng.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]

    def both_ways(x, kernel, grad):
        y, pullback = jax.vjp(op, x, kernel)
        return y, *pullback(grad)

    compiled = jax.jit(both_ways).lower(*arrays).compile()
    # XLA would widen the transposed left operand of the weights' gradient.
    calls = compiled.as_text().count(f'custom_call_target="jprim_{op.name}')
    assert calls == (1 if has_instructions else 3)
    assert op.grad.name in harness.kernels_in(compiled)
    x, kernel, grad = harness.as_float64(arrays)
    wanted = x @ kernel, grad @ kernel.T, x.T @ grad
    for result, exact in zip(harness.as_float64(compiled(*arrays)), wanted, strict=True):
        np.testing.assert_allclose(result, exact, 2**-8, 1e-4)


@pytest.mark.parametrize(
    "m, k, n",
    [
        (70, 45, 37),
        pytest.param(3000, 9, 100, marks=pytest.mark.slow),
        pytest.param(65, 900, 410, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("transposed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_float64_products_keep_all_their_digits(m, k, n, transposed):
    rng = np.random.default_rng(0)
    x, kernel, bias, grad = (rng.normal(size=shape) for shape in [(m, k), (k, n), n, (m, n)])
    turn = np.transpose if transposed else np.asarray

    def both_ways(*operands):
        y, pullback = jax.vjp(lambda *xs: jprim.linear(*xs, transposed=transposed), *operands)
        return y, *pullback(grad)

    with jax.enable_x64(), jprim.implementation("native"):
        results, kernels = harness.run(both_ways, x, turn(kernel), bias)
    assert kernels == {"linear", "linear_grad"}
    wanted = x @ kernel + bias, grad @ kernel.T, turn(x.T @ grad), grad.sum(0)
    for result, exact in zip(results, wanted, strict=True):
        np.testing.assert_allclose(result, exact, 0, 1e-11)
