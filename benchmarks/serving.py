"""Whole models under `freeze`, against plain JAX, ONNX Runtime and OpenVINO."""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import onnxruntime
import openvino
import torch
from huggingface_hub import hf_hub_download

import jprim
from benchmarks import checks, machine, timing
from benchmarks.suites import Row, Rows
from benchmarks.training.models import UNET
from benchmarks.training.steps import Work, as_tensors, torch_recurrence
from examples import minilm
from models import best_ops, plain_ops, recurrent, torch_ops
from models.networks.mobilenet import mobilenet_v2
from models.networks.resnet import resnet50

ENGINES = ("ONNX Runtime", "OpenVINO")
OPENVINO_OPTIONS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "PERFORMANCE_HINT": "LATENCY",
    # Pinning would hold this thread, which all contestants share, to one core.
    "ENABLE_CPU_PINNING": False,
}


class Served(NamedTuple):
    """`fn(weights, *inputs)` in plain JAX, and the same model as an ONNX file.

    `as_ours` turns the file's result into that of `fn`. `best_form` is a faster spelling of `fn`.
    """

    fn: Callable[..., Any]
    weights: Any
    inputs: tuple[np.ndarray, ...]
    file: Path
    feeds: tuple[np.ndarray, ...]
    as_ours: Callable[[np.ndarray], np.ndarray] = lambda y: y
    best_form: Callable[..., Any] | None = None


def _exported(name: str, forward: Callable[..., Any], x: np.ndarray, parts: Any = None) -> Path:
    module = torch.nn.Module()
    module.forward, module.parts = forward, parts
    path = timing.CACHE / "onnx" / f"{name}.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        options = {"input_names": ["x"], "dynamic_axes": {"x": [0]}, "dynamo": False}
        torch.onnx.export(module.eval(), (torch.tensor(x),), path, **options)
    return path


def _on_images(name: str, network: Any, side: int, batch: int) -> Served:
    images = np.random.default_rng(0).standard_normal((batch, side, side, 3), np.float32)
    work = Work(network, images, None)
    variables, (planes, _) = work.laid_out(channel_axis=1)
    tensors = jax.tree.map(torch.Tensor.contiguous, as_tensors(variables))
    file = _exported(name, lambda x: _evaluated(work, torch_ops, 1, tensors, x), planes)
    fn, feeds = functools.partial(_evaluated, work, plain_ops, -1), (np.ascontiguousarray(planes),)
    has_depthwise = any("depthwise" in layer for layer in variables["params"])
    best = functools.partial(_evaluated, work, best_ops, -1) if has_depthwise else None
    weights = work.laid_out(-1)[0]
    return Served(fn, weights, (images,), file, feeds, lambda y: np.moveaxis(y, 1, -1), best)


def _evaluated(work: Work, ops: Any, channel_axis: int, variables: Any, images: Any) -> Any:
    return work.evaluate(ops, variables, (images, None), channel_axis)[0]


def _minilm(length: int, batch: int) -> Served:
    weights, config, _ = minilm.load()
    ids = np.random.default_rng(0).integers(1000, 9000, (batch, length), np.int32)
    is_token = np.ones(ids.shape, bool)

    def pooled(hidden: np.ndarray) -> np.ndarray:
        return hidden.sum(1) / np.linalg.norm(hidden.sum(1), axis=-1, keepdims=True)

    return Served(
        lambda weights, *inputs: minilm.embed(weights, config, *inputs, ops=plain_ops),
        weights,
        (ids, is_token),
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")),
        tuple(np.int64(x) for x in (ids, is_token, 0 * ids)),
        pooled,
    )


def _recurrent(kind: str, batch: int, width: int = 256) -> Served:
    x = np.random.default_rng(0).standard_normal((batch, 100, width), np.float32)
    apply, weights = recurrent.NETWORKS[f"Flax {kind}"](width, x)
    layers = torch_recurrence(kind, weights).requires_grad_(False)
    return Served(apply, weights, (x,), _exported(kind, lambda x: layers(x)[0], x, layers), (x,))


_NETWORKS: dict[str, Callable[[int], Served]] = {
    "ResNet-50, 224x224": functools.partial(_on_images, "ResNet-50", resnet50, 224),
    "MobileNetV2, 224x224": functools.partial(_on_images, "MobileNetV2", mobilenet_v2, 224),
    "U-Net, 128x128": functools.partial(_on_images, "U-Net", UNET, 128),
    "MiniLM, 16 tokens": functools.partial(_minilm, 16),
    "MiniLM, 128 tokens": functools.partial(_minilm, 128),
    "Flax LSTM, 100 steps": functools.partial(_recurrent, "LSTM"),
    "Flax GRU, 100 steps": functools.partial(_recurrent, "GRU"),
}


def _engines(model: Served, quantized: Path | None = None) -> Iterator[Callable[[], np.ndarray]]:
    """Each is told the shapes, so that it can specialise as XLA does. `quantized` is ONNX
    Runtime's file instead of the model's.
    """
    onnxruntime.disable_telemetry_events()
    compiler = openvino.Core()
    graph, options = compiler.read_model(model.file), onnxruntime.SessionOptions()
    names = [port.any_name for port in graph.inputs]
    feeds = dict(zip(names, model.feeds, strict=True))
    for name, size in zip(("batch_size", "sequence_length"), model.feeds[0].shape, strict=False):
        options.add_free_dimension_override_by_name(name, size)
    options.add_free_dimension_override_by_name("x_dynamic_axes_1", len(model.feeds[0]))
    # Its threads would otherwise spin on through the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level, options.intra_op_num_threads = 3, machine.CORES
    session = onnxruntime.InferenceSession(
        quantized or model.file, options, ["CPUExecutionProvider"]
    )
    yield lambda: session.run(None, feeds)[0]

    graph.reshape({name: list(x.shape) for name, x in feeds.items()})
    request = compiler.compile_model(graph, "CPU", OPENVINO_OPTIONS).create_infer_request()
    yield lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def _contestants(network: str, batch: int, has_peers: bool) -> timing.Contestants:
    model = _NETWORKS[network](batch)
    weights = jax.device_put(model.weights)
    frozen = jprim.freeze(model.fn, weights)
    calls = {"jprim": lambda: np.asarray(frozen(*model.inputs))}
    if has_peers:
        for name, fn in {"plain JAX": model.fn, "plain JAX, best form": model.best_form}.items():
            if jitted := fn and jax.jit(fn):
                calls[name] = lambda jitted=jitted: np.asarray(jitted(weights, *model.inputs))
                checks.check_agreement(name, calls["jprim"](), calls[name]())
        calls |= zip(ENGINES, _engines(model), strict=True)
        for name in ENGINES:
            checks.check_agreement(name, calls["jprim"](), model.as_ours(calls[name]()))
    return calls


# As in `training.models`, each is a function of `has_peers`.
MODELS = {
    f"{network}, batch {batch}": functools.partial(_contestants, network, batch)
    for network in _NETWORKS
    for batch in (1, 8)
}


def rows(options: argparse.Namespace) -> Rows:
    def measure(name: str) -> Row:
        return {"seconds": timing.race(MODELS[name](True), options.rounds, seconds=2)}

    return ((name, functools.partial(measure, name)) for name in MODELS)


def in_integers(options: argparse.Namespace) -> Rows:
    """MiniLM with `compute="int8"`, against ONNX Runtime's dynamic quantisation."""
    from onnxruntime.quantization import quantize_dynamic

    def measure(batch: int) -> Row:
        model, file = _minilm(128, batch), timing.CACHE / "onnx" / "minilm-int8.onnx"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            # Without the reduced range its sums saturate on AVX2.
            quantize_dynamic(model.file, file, per_channel=True, reduce_range=True)
        frozen = jprim.freeze(model.fn, jax.device_put(model.weights), compute="int8")
        calls = {
            "jprim": lambda: np.asarray(frozen(*model.inputs)),
            "ONNX Runtime": next(_engines(model, file)),
        }
        exact = np.asarray(jax.jit(model.fn)(model.weights, *model.inputs))
        vectors = calls["jprim"](), model.as_ours(calls["ONNX Runtime"]())
        ours, theirs = ((x * exact).sum(-1).min() for x in vectors)
        checks.check_distance("float32", vectors[0], exact, 0.1)
        seconds = timing.race(calls, options.rounds, seconds=2)
        return {
            "seconds": seconds,
            "least cosine: jprim, ONNX Runtime": f"{ours:.4f}, {theirs:.4f}",
        }

    return ((f"MiniLM, {batch}x128", functools.partial(measure, batch)) for batch in (1, 8))
