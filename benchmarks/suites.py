"""The list of suites.

A suite is a function of the command's options that yields `Rows`. A row is measured only when it is
asked for, and gives a dictionary that JSON can hold.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

Row: TypeAlias = dict[str, Any]
# Each row's name, and the function that measures it.
Rows: TypeAlias = Iterator[tuple[str, Callable[[], Row]]]


class Suite(NamedTuple):
    # Its module and function, imported only when it runs, since suites need different packages.
    source: str
    summary: str
    # The keys of `machine.PEERS` that it races.
    peers: tuple[str, ...] = ()
    # The rows that run unless others are asked for.
    rows: str = ""


SUITES = {
    "training": Suite(
        "training.models:rows",
        "training steps, against plain JAX, PyTorch and torch.compile",
        ("PyTorch", "torch.compile"),
        rows="^(?!ResNet-18|Llama by|Keras|Haiku)",
    ),
    "serving": Suite(
        "serving:rows",
        "freeze, against plain JAX, ONNX Runtime and OpenVINO",
        ("ONNX Runtime", "OpenVINO"),
        rows="batch 1$|ResNet|128 tokens",
    ),
    "integers": Suite(
        "serving:in_integers", 'compute="int8", against ONNX Runtime', ("ONNX Runtime",)
    ),
    "service": Suite(
        "service:rows",
        "loading, a new shape and new weights, against plain JAX and ONNX Runtime",
        ("ONNX Runtime",),
    ),
    "tokens": Suite("tokens:rows", "a language model, against llama.cpp", ("llama.cpp",)),
    "ops": Suite(
        "ops:rows",
        "single ops with their gradients, against plain JAX and PyTorch",
        ("PyTorch",),
        rows=r"^(?!.*(channels first|[57]x[57])).*, large, float32$",
    ),
    "simulations": Suite(
        "simulations:rows", "small loops and stencils, against plain JAX and Numba", ("Numba",)
    ),
    "arrays": Suite(
        "arrays:rows",
        "sorts, draws and small matrices, against NumPy and PyTorch",
        ("NumPy", "PyTorch"),
    ),
    "sizes": Suite("arrays:sizes", "sorts and running sums of 2 to ten million, against plain JAX"),
    "depth": Suite("programs:depths", "the time to compile a model, at ten times the depth"),
    "programs": Suite("programs:programs", "random programs, against plain JAX"),
    "layers": Suite("programs:layers", "random layers, against plain JAX"),
    "narrow": Suite("tokens:narrow_weights", "the accuracy and memory of narrow weights"),
    "accuracy": Suite("accuracy:rows", "the activations' worst errors"),
    "gpu-models": Suite("gpu:whole_models", "recompose and freeze, against plain JAX"),
    "flash": Suite("flash:rows", "flash attention, against lax and plain JAX"),
    "gpu-ops": Suite("gpu:single_ops", "single ops with their gradients, against plain JAX"),
    "libraries": Suite("libraries:rows", "models of Keras, Hugging Face, Haiku and Equinox"),
    "regression": Suite("regression:rows", "the models, against the jprim of --baseline"),
    "crossover": Suite("crossover:rows", "the sizes from which the CPU kernels win"),
    "h100": Suite("h100.table:rows", "what XLA plans for an H100, with no GPU"),
}
# XLA's CPU code differs much between versions, so these are also stored for the oldest JAX.
OLDEST = {
    f"{name}-oldest": SUITES[name]._replace(summary=f"{name}, to be run on the oldest JAX")
    for name in ("simulations", "arrays")
}
SUITES |= OLDEST

GROUPS = {
    "cpu": (
        "training",
        "serving",
        "integers",
        "tokens",
        "service",
        "ops",
        "simulations",
        "arrays",
        "sizes",
        "depth",
        "programs",
        "layers",
    ),
    "oldest": tuple(OLDEST),
    # These read no clock, so the machine need not be idle.
    "untimed": ("narrow", "accuracy"),
    # These run on JAX's default device, and all the others on the CPU.
    "accelerator": ("gpu-models", "flash", "gpu-ops"),
}
