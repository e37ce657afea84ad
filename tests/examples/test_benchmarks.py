"""The parts of the benchmarks that do not depend on a clock."""

import argparse
import functools
import math
import subprocess
import sys
import tomllib

import numpy as np
import pytest

import jprim
from benchmarks import checks, crossover, gpu, machine, pages, results, running, tables
from benchmarks.suites import SUITES, Suite
from benchmarks.sweeps import SWEEPS
from jprim.kernels.cpu import crossovers
from models import flax_models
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
    assert checks.check_gradients("peer", rounded, right, 1e-3) < 1e-4
    for bias in (0.101, np.nan):
        with pytest.raises(AssertionError, match=r"peer: the gradient of \['bias'\]"):
            checks.check_gradients("peer", right | {"bias": np.full(2, bias)}, right, 1e-3)


def test_a_distance_skips_only_what_is_not_finite_in_the_reference():
    wanted = [np.float32([3, np.inf]), np.float32([4, np.nan]), np.arange(2)]
    assert (
        checks.distance([np.float32([3, 0]), np.float32([5, 0]), np.zeros(2, int)], wanted) == 0.2
    )
    with pytest.raises(AssertionError, match="peer: the results are off by nan"):
        checks.check_distance("peer", np.float32([np.nan]), np.float32([1]), 0.1)


def test_llama_cpp_is_refused_without_the_instructions_of_the_processor():
    features = ["sse4_2", "avx2", "fma", "f16c"]
    machine.check_llama_cpp(["SSE3", "AVX2", "F16C", "FMA"], features)
    with pytest.raises(RuntimeError, match="built without AVX2, FMA, F16C, which"):
        machine.check_llama_cpp(["SSE3", "OPENMP"], features)


def test_the_docs_show_the_stored_rows():
    stale = [path.name for path, text in pages.drawn() if path.read_text("utf-8") != text]
    assert not stale, "run `python -m benchmarks --draw`"


def test_the_published_runs_had_the_default_allocator_and_threads():
    runs = {suite: results.load(results.PUBLISHED, suite) for suite in SUITES}
    assert not [suite for suite, run in runs.items() if run and run["setting"]["environment"]]


def test_the_headline_and_the_chart_take_the_fastest_form_of_each_peer(tmp_path):
    seconds = {"jprim": 2, "plain JAX": 9, "plain JAX, best form": 8, "PyTorch": 3}
    rows = {"U-Net, 4x96x96": {"seconds": seconds | {"torch.compile": 1}, "commit": "abc"}}
    results.save(tmp_path, "training", machine.setting([]), rows)
    texts = {path.name: text for path, text in pages.drawn(tmp_path)}
    assert "| U-Net | 4.0x | 0.5x | - | - |" in texts["README.md"]
    assert "| U-Net, 4x96x96 | 2000 | 4.00x | 1.50x | 0.50x |" in texts["performance.md"]
    assert "Commit abc." in texts["performance.md"]
    assert 'width="130" height="13" fill="#1b6ca8"' in texts["performance.svg"]


def test_the_summary_counts_failures_and_the_losses_of_long_calls():
    def row(ours, plain):
        times = {"seconds": {"jprim": ours, "plain JAX": plain}}
        return times | {"program": "a | b", "compiling": {"jprim": 3, "plain JAX": 2}}

    rows = [row(1, 8), row(2, 1), row(4e-5, 1e-5), {"failed": "it differs"}]
    text = tables.random_programs({f"layer {seed}": x for seed, x in enumerate(rows)})
    assert "| layers | 4 | 1 | 1.00x | 2 | 1 | 1.50x | 1.50x |" in text
    assert text.endswith("| layer 1: a \\| b | 2000 | 0.50x |\n| layer 0: a \\| b | 1000 | 8.00x |")


@pytest.mark.slow
def test_a_run_keeps_its_rows_through_a_failure_and_an_interruption(monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    rows = {"good": lambda: {"figure": "1"}, "bad": lambda: 1 / 0, "last": interrupt}
    monkeypatch.setattr(tables, "made_up", lambda _: rows.items(), raising=False)
    monkeypatch.setattr("benchmarks.timing.keep_compiled_programs", lambda: None)
    monkeypatch.setitem(SUITES, "made-up", Suite("tables:made_up", ""))

    def run(pattern, raises):
        with pytest.raises(raises) as raised:
            running.run_suite("made-up", argparse.Namespace(rows=pattern, output=tmp_path))
        return results.load(tmp_path, "made-up")["rows"], raised.value

    stored, _ = run(None, KeyboardInterrupt)
    assert list(stored) == ["good", "bad"] and "ZeroDivisionError" in stored["bad"]["failed"]
    assert run("bad", SystemExit)[1].code
    rows["bad"] = lambda: {"figure": "2"}
    stored, stop = run("bad", SystemExit)
    assert [row["figure"] for row in stored.values()] == ["1", "2"] and not stop.code


@pytest.mark.thorough
def test_the_command_stops_at_its_time_limit(tmp_path):
    command = [sys.executable, "-m", "benchmarks", "layers", "programs", "--minutes", "0.1"]
    command += ["--rounds", "1000000", "--output", tmp_path]
    output = subprocess.check_output(command, cwd=harness.ROOT, text=True, timeout=120)
    assert "Stopped after 0.1 minutes" in output and "## programs" not in output


@pytest.mark.thorough
@pytest.mark.parametrize("model", ["GPT", "ResNet"])
def test_the_accelerators_models_are_checked_and_timed(monkeypatch, model):
    small = {
        "GPT": functools.partial(flax_models.transformer, 2, layers=1, width=16, length=8),
        "ResNet": functools.partial(flax_models.resnet18, 4, 16, (8,)),
    }
    monkeypatch.setattr(gpu.models, "WORKLOADS", {model: small[model]})
    rows = [measure() for _, measure in gpu.whole_models(argparse.Namespace(rounds=1))]
    assert [list(row["seconds"]) for row in rows] == [["jprim", "plain JAX"]] * 4


@pytest.mark.torch
@pytest.mark.thorough
@pytest.mark.parametrize("name", ["mobilenet", "llama"])
def test_all_contestants_have_the_same_gradients(name):
    from benchmarks.training import models, steps

    rng = np.random.default_rng(0)
    if name == "llama":
        network = functools.partial(llama.llama, size=llama.Size(1, 16, 24, 4, 2, 11))
        work = steps.Work(network, *rng.integers(0, 11, (2, 2, 6), np.int32))
    else:
        network = functools.partial(mobilenet.mobilenet_v2, classes=4, stages=((2, 8, 1, 2),))
        work = steps.Work(network, rng.standard_normal((4, 10, 12, 3), np.float32), np.arange(4))
    assert {"jprim", "plain JAX", "PyTorch"} <= models.with_sgd(
        work, True, torch_compile=False
    ).keys()
