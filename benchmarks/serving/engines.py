"""Whole models under `freeze`, against ONNX Runtime and OpenVINO, all in float32."""

import functools
import re
import statistics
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
from benchmarks import timing
from benchmarks.models.steps import Work, as_tensors
from benchmarks.models.tables import UNET
from examples import minilm
from models import plain_ops, recurrent, torch_ops
from models.networks.mobilenet import mobilenet_v2
from models.networks.resnet import resnet50

ENGINES = ("ONNX Runtime", "OpenVINO")


class Served(NamedTuple):
    """`fn(weights, *inputs)` in plain JAX, and the same model as an ONNX file.

    `as_ours` turns the file's result into that of `fn`.
    """

    fn: Callable[..., Any]
    weights: Any
    inputs: tuple[np.ndarray, ...]
    file: Path
    feeds: tuple[np.ndarray, ...]
    as_ours: Callable[[np.ndarray], np.ndarray] = lambda y: y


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
    return Served(fn, work.laid_out(-1)[0], (images,), file, feeds, lambda y: np.moveaxis(y, 1, -1))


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


def _lstm(batch: int, width: int = 256) -> Served:
    x = np.random.default_rng(0).standard_normal((batch, 100, width), np.float32)
    apply, weights = recurrent.NETWORKS["Flax LSTM"](width, x)
    layers = torch.nn.LSTM(width, width, 2, batch_first=True).requires_grad_(False)
    for number, layer in enumerate(weights["params"].values()):
        for side in "ih":
            gates = [layer["cell"][side + gate] for gate in "ifgo"]
            kernel = np.concatenate([gate["kernel"] for gate in gates], 1).T
            getattr(layers, f"weight_{side}h_l{number}").copy_(torch.tensor(kernel))
            getattr(layers, f"bias_{side}h_l{number}").zero_()
    return Served(apply, weights, (x,), _exported("LSTM", lambda x: layers(x)[0], x, layers), (x,))


MODELS: dict[str, Callable[[int], Served]] = {
    "ResNet-50, 224x224": functools.partial(_on_images, "ResNet-50", resnet50, 224),
    "MobileNetV2, 224x224": functools.partial(_on_images, "MobileNetV2", mobilenet_v2, 224),
    "U-Net, 128x128": functools.partial(_on_images, "U-Net", UNET, 128),
    "MiniLM, 16 tokens": functools.partial(_minilm, 16),
    "MiniLM, 128 tokens": functools.partial(_minilm, 128),
    "LSTM, 2x256, 100 steps": _lstm,
}


def _engines(model: Served) -> Iterator[Callable[[], np.ndarray]]:
    """Each is told the shapes, so that it can specialise as XLA does."""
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
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.file, options, ["CPUExecutionProvider"])
    yield lambda: session.run(None, feeds)[0]

    graph.reshape({name: list(x.shape) for name, x in feeds.items()})
    hints = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    # Pinning would hold this thread, which all contestants share, to one core.
    request = compiler.compile_model(
        graph, "CPU", hints | {"ENABLE_CPU_PINNING": False}
    ).create_infer_request()
    yield lambda: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def contestants(model: Served) -> dict[str, Callable[[], Any]]:
    frozen = jprim.freeze(model.fn, jax.device_put(model.weights))
    calls = {"freeze": lambda: np.asarray(frozen(*model.inputs))}
    calls |= zip(ENGINES, _engines(model), strict=True)
    for name in ENGINES:
        timing.check_agreement(name, calls["freeze"](), model.as_ours(calls[name]()))
    return calls


def run(rounds: int, pattern: str) -> None:
    ratios = []

    def rows() -> Iterator[list[str]]:
        for name, batch in ((name, batch) for name in MODELS for batch in (1, 8)):
            if re.search(pattern, title := f"{name}, batch {batch}"):
                found = timing.measure(contestants(MODELS[name](batch)), rounds, 1)
                ours, *theirs = (each.seconds for each in found.values())
                ratios.append(min(theirs) / ours)
                yield [title, *map(timing.milliseconds, (ours, *theirs)), f"{ratios[-1]:.2f}x"]

    timing.print_table("ms a call", ["model", "freeze", *ENGINES, "over the better"], rows())
    if ratios:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}x")
