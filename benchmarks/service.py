"""What a service pays beside its calls: loading MiniLM, a new shape, new weights, the dispatch."""

import argparse
import functools
import gc
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnxruntime
import psutil
from huggingface_hub import hf_hub_download

import jprim
from benchmarks import checks, machine, timing
from benchmarks.suites import Row, Rows
from examples import minilm
from models import plain_ops

LENGTH, NEW_LENGTHS = 128, (24, 40, 56, 72, 88, 104)


def _inputs(length: int = LENGTH) -> tuple[np.ndarray, np.ndarray]:
    ids = np.random.default_rng(0).integers(1000, 9000, (1, length), np.int32)
    return ids, np.ones(ids.shape, bool)


def _model() -> tuple[Callable[..., Any], Any]:
    weights, config, _ = minilm.load()
    return lambda weights, *x: minilm.embed(weights, config, *x, ops=plain_ops), weights


def _save(frozen: Any, path: Path) -> Path:
    shape = jax.export.symbolic_shape("batch, length", constraints=["length <= 512"])
    frozen.save(path, jax.ShapeDtypeStruct(shape, np.int32), jax.ShapeDtypeStruct(shape, bool))
    return path


def _onnx_file() -> str:
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def _session(file: str) -> Any:
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, machine.CORES
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def _in_new_process(fn: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(fn, *args).result()


def _load_and_answer(path: Path, cache: str | None) -> float:
    jax.config.update("jax_compilation_cache_dir", cache)
    return timing.seconds_of(lambda: np.asarray(jprim.load(path)(*_inputs())))


def _onnx_load_and_answer(file: str) -> float:
    ids, is_token = map(np.int64, _inputs())
    feeds = {"input_ids": ids, "attention_mask": is_token, "token_type_ids": 0 * ids}
    start, session = time.perf_counter(), _session(file)
    session.run(None, feeds)
    return time.perf_counter() - start


def _first_answer(is_warm: bool, rounds: int) -> Row:
    """Each turn is a new process, whose imports are not counted."""
    with tempfile.TemporaryDirectory() as folder:
        path = _save(jprim.freeze(*_model()), Path(folder, "minilm.jprim"))
        cache = str(Path(folder, "cache")) if is_warm else None
        turns = {
            "jprim": functools.partial(_in_new_process, _load_and_answer, path, cache),
            "ONNX Runtime": functools.partial(_in_new_process, _onnx_load_and_answer, _onnx_file()),
        }
        if is_warm:
            turns["jprim"]()
        return {"seconds": timing.interleave(turns, rounds)}


def _new_shapes(is_frozen: bool) -> tuple[float, float]:
    """The seconds and megabytes that each takes, with no cache."""
    jax.config.update("jax_compilation_cache_dir", None)
    fn, weights = _model()
    served = jprim.freeze(fn, weights) if is_frozen else functools.partial(jax.jit(fn), weights)

    def first_call(length: int) -> float:
        return timing.seconds_of(lambda: np.asarray(served(*_inputs(length))))

    def megabytes() -> float:
        gc.collect()
        return psutil.Process().memory_info().rss / 1e6

    first_call(LENGTH)
    before, seconds = megabytes(), statistics.median(map(first_call, NEW_LENGTHS))
    return seconds, (megabytes() - before) / len(NEW_LENGTHS)


def _new_shape() -> Row:
    found = {name: _in_new_process(_new_shapes, name == "jprim") for name in ("jprim", "plain JAX")}
    return {
        unit: {name: timing.rounded(figures[place]) for name, figures in found.items()}
        for place, unit in enumerate(("seconds", "megabytes"))
    }


def _update(rounds: int) -> Row:
    """Against ONNX Runtime's only way, which is to load the model again."""
    (fn, weights), file = _model(), _onnx_file()
    frozen, new = jprim.freeze(fn, weights), jax.tree.map(lambda x: x * 1.01, weights)
    for length in 16, 64, LENGTH:
        frozen.compile(*_inputs(length))
    calls = {"jprim": lambda: frozen.update(new), "ONNX Runtime": lambda: _session(file)}
    seconds = timing.race(calls, rounds)
    checks.check_agreement("update", frozen(*_inputs()), jax.jit(fn)(new, *_inputs()))
    return {"seconds": seconds}


def _tiny(rounds: int) -> Row:
    def mlp(weights: Any, x: Any) -> Any:
        for kernel, bias in weights:
            x = jax.nn.relu(x @ kernel + bias)
        return x

    normal = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    weights, x = jax.device_put([(normal((32, 32)), normal(32)) for _ in range(3)]), normal((1, 32))
    frozen, jitted = jprim.freeze(mlp, weights), jax.jit(mlp)
    calls = {
        "jprim": lambda: np.asarray(frozen(x)),
        "plain JAX": lambda: np.asarray(jitted(weights, x)),
    }
    checks.check_agreement("plain JAX", *(call() for call in calls.values()))
    return {"seconds": timing.race(calls, rounds, seconds=2)}


def _loaded(rounds: int) -> Row:
    frozen, inputs = jprim.freeze(*_model()), _inputs()
    with tempfile.TemporaryDirectory() as folder:
        loaded = jprim.load(_save(frozen, Path(folder, "minilm.jprim")))
    calls = {
        "jprim": lambda: np.asarray(loaded(*inputs)),
        "the one that was saved": lambda: np.asarray(frozen(*inputs)),
    }
    checks.check_agreement("load", *(call() for call in calls.values()))
    return {"seconds": timing.race(calls, rounds, seconds=4)}


def rows(options: argparse.Namespace) -> Rows:
    rounds = options.rounds
    yield "load and first answer, warm cache", functools.partial(_first_answer, True, rounds)
    yield "load and first answer, no cache", functools.partial(_first_answer, False, rounds)
    yield "a new shape, no cache", _new_shape
    yield "update, for three shapes", functools.partial(_update, rounds)
    yield "a call of a loaded function", functools.partial(_loaded, rounds)
    yield "a call of a tiny MLP", functools.partial(_tiny, rounds)
