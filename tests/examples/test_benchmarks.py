"""The parts of the benchmarks that do not depend on a clock."""

import functools
import math
import platform
import tomllib

import numpy as np
import pytest

import jprim
from benchmarks import crossover, timing
from benchmarks.sweeps import SWEEPS
from jprim.kernels.cpu import crossovers
from models.networks import llama, mobilenet
from tests import harness

TABLES = sorted((harness.ROOT / "jprim/kernels/cpu/crossovers").glob("*.toml"))


@pytest.mark.parametrize("path", TABLES, ids=lambda path: path.stem)
def test_the_benchmark_makes_every_key_of_a_table(path):
    table = tomllib.loads(path.read_text("utf-8"))
    keys = lambda table: {kernel: set(amounts) for kernel, amounts in table.items()}
    assert keys(table) == keys(SWEEPS)
    table["gelu"]["elements"] = math.inf
    assert tomllib.loads(crossover.as_toml(table)) == table


@pytest.mark.parametrize("rungs", [6, 7])
def test_a_crossover_is_the_first_rung_of_the_wins(rungs):
    ladder = [4 << power for power in range(rungs)]
    for first in ladder[1:]:
        assert crossover.crossover(ladder, lambda amount, first=first: amount >= first) == first
    assert crossover.crossover(ladder, lambda amount: True) == 1
    assert crossover.crossover(ladder, lambda amount: amount < ladder[-1]) == math.inf
    assert crossover.crossover(ladder, lambda amount: amount != ladder[-3]) == ladder[-2]


@pytest.mark.thorough
@pytest.mark.parametrize("kernel, key", [(name, key) for name in SWEEPS for key in SWEEPS[name]])
def test_a_sweep_varies_the_amount_that_the_kernel_asks_about(monkeypatch, kernel, key):
    asked = []
    monkeypatch.setattr(
        crossovers, "reached", lambda _, *name, **sizes: asked.append((*name, sizes))
    )
    sweep = SWEEPS[kernel][key]
    for amount in (sweep.ladder[0], sweep.ladder[-1]):
        asked.clear()
        fn, varying, fixed = sweep.case(amount)
        rows = jprim.explain(fn, *varying, *fixed).rows
        assert {sizes[key] for name, sizes in asked if name == kernel} == {amount}
        assert "native" in {row.implementation for row in rows}


def test_a_wrong_gradient_of_one_small_array_stops_the_run():
    right = {"kernel": np.full(1000, 5.0), "bias": np.full(2, 0.1), "cancelled": np.zeros(2)}
    rounded = right | {"cancelled": np.full(2, 1e-8)}
    assert timing.check_gradients("peer", rounded, right, 1e-3) < 1e-4
    for bias in (0.101, np.nan):
        with pytest.raises(AssertionError, match=r"peer: the gradient of \['bias'\]"):
            timing.check_gradients("peer", right | {"bias": np.full(2, bias)}, right, 1e-3)


FAULTS = """
import numpy as np
from benchmarks import timing
timing.choose_allocator({is_default})
step = timing.compiled_call(lambda x: (x + 1, x + 2), np.ones(20_000_000, np.float32))
faults = timing.measure({{"step": step}}, 4)["step"].page_faults
assert {check}, faults
"""


@pytest.mark.thorough
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
@pytest.mark.parametrize("is_default, check", [(True, "faults > 70"), (False, "faults < 30")])
def test_kept_memory_is_not_faulted_in_again(is_default, check):
    # The results fill 76 huge pages.
    harness.python(FAULTS.format(is_default=is_default, check=check))


@pytest.mark.torch
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["mobilenet", "llama"])
def test_all_contestants_have_the_same_gradients(name):
    from benchmarks.models import steps, tables

    rng = np.random.default_rng(0)
    if name == "llama":
        network = functools.partial(llama.llama, size=llama.Size(1, 16, 24, 4, 2, 11))
        work = steps.Work(network, *rng.integers(0, 11, (2, 2, 6), np.int32))
    else:
        network = functools.partial(mobilenet.mobilenet_v2, classes=4, stages=((2, 8, 1, 2),))
        work = steps.Work(network, rng.standard_normal((4, 10, 12, 3), np.float32), np.arange(4))
    _, error = tables.contestants(work, torch_compile=False)
    assert 0 < error < 1e-3
