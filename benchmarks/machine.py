"""What a run is stored with: the machine, the versions, and how each peer computes."""

import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jprim

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
# The variables that change how memory is allocated, or which code runs on how many threads.
_TUNING = re.compile(
    r"MALLOC_|GLIBC_TUNABLES|LD_PRELOAD|XLA_FLAGS|JPRIM_|PJRT_NPROC|OMP_|MKL_|ATEN_|ONEDNN_"
)
# Linux's names for the processor's features that ggml can use, and ggml's own.
_GGML_FEATURES = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
}


class Peer(NamedTuple):
    version: str
    instructions: str
    threads: int


def _cpuinfo(field: str) -> str:
    path = Path("/proc/cpuinfo")
    found = path.exists() and re.search(rf"^(?:{field})\s*: (.*)", path.read_text(), re.MULTILINE)
    return found[1] if found else ""


def _pytorch() -> Peer:
    import torch

    return Peer(torch.__version__, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads())


def _inductor() -> Peer:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    return _pytorch()._replace(instructions=str(pick_vec_isa()).upper())


def _numpy() -> Peer:
    return Peer(np.__version__, "instructions chosen at run time", 1)


def _numba() -> Peer:
    import numba
    from llvmlite.binding import get_host_cpu_name

    return Peer(numba.__version__, get_host_cpu_name(), 1)


def _onnx_runtime() -> Peer:
    import onnxruntime

    # Every build holds all of MLAS's kernels, and has no call that says which it took.
    return Peer(onnxruntime.__version__, "instructions chosen at run time", CORES)


def _openvino() -> Peer:
    import openvino
    from openvino import opset13 as ops

    from benchmarks.serving import OPENVINO_OPTIONS

    x, kernel = ops.parameter([1, 64, 32, 32], np.float32), np.ones((64, 64, 3, 3), np.float32)
    model = openvino.Model([ops.convolution(x, kernel, [1, 1], [0, 0], [0, 0], [1, 1])], [x])
    compiled = openvino.compile_model(model, "CPU", OPENVINO_OPTIONS)
    kernels = (
        op.rt_info["primitiveType"].astype(str) for op in compiled.get_runtime_model().get_ops()
    )
    return Peer(
        importlib.metadata.version("openvino"),
        "".join(re.findall(r"avx\d*|sse\d*|acl", " ".join(kernels))[:1]).upper(),
        compiled.get_property("INFERENCE_NUM_THREADS"),
    )


def _llama_cpp() -> Peer:
    import llama_cpp

    built = re.findall(r"(\w+) = 1", llama_cpp.llama_print_system_info().decode())
    check_llama_cpp(built, _cpuinfo("flags|Features").split())
    return Peer(f"of llama-cpp-python {llama_cpp.__version__}", " ".join(built), CORES)


def check_llama_cpp(built: list[str], features: list[str]) -> None:
    """Refuses a build that leaves some of the processor's features unused."""
    usable = (name for feature, name in _GGML_FEATURES.items() if feature in features)
    if unused := [name for name in usable if name not in built]:
        raise RuntimeError(
            f"llama.cpp was built without {', '.join(unused)}, which this processor has. Build it "
            "here: CMAKE_ARGS=-DGGML_NATIVE=ON pip install --force-reinstall --no-cache-dir "
            "--no-deps --no-binary llama-cpp-python llama-cpp-python"
        )


PEERS: dict[str, Callable[[], Peer]] = {
    "NumPy": _numpy,
    "Numba": _numba,
    "PyTorch": _pytorch,
    "torch.compile": _inductor,
    "ONNX Runtime": _onnx_runtime,
    "OpenVINO": _openvino,
    "llama.cpp": _llama_cpp,
}


def is_cpu() -> bool:
    return jax.default_backend() == "cpu"


def device() -> str:
    if not is_cpu():
        return jax.devices()[0].device_kind
    name = _cpuinfo("model name") or platform.machine()
    # A virtual machine may give a name that many generations share.
    model = (
        f" (family {family}, model {_cpuinfo('model')})"
        if (family := _cpuinfo("cpu family"))
        else ""
    )
    return f"{CORES} cores of {name}{model}"


def setting(peers: Iterable[str]) -> dict[str, Any]:
    return {
        "device": device(),
        "kernels": jprim.load_kernels() if is_cpu() else None,
        "versions": {
            "jprim": jprim.__version__,
            "JAX": jax.__version__,
            "Flax": importlib.metadata.version("flax"),
            "Python": platform.python_version(),
        },
        "peers": {name: PEERS[name]()._asdict() for name in peers},
        "environment": {name: value for name, value in os.environ.items() if _TUNING.match(name)},
    }


def commit() -> str | None:
    """The checkout's commit, marked if the code has changed since. An archive has none."""
    root = Path(jprim.__file__).parents[1]
    if not (root / ".git").exists():
        return None

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=root, text=True).strip()

    changes = git("status", "--porcelain", "jprim", "models", "benchmarks", ":!benchmarks/results")
    return git("rev-parse", "--short", "HEAD") + "+changes" * bool(changes)
