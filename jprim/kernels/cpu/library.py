"""Finds the compiled kernels, picks an instruction set, and registers them with XLA."""

import ctypes
import functools
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jprim.core import checks
from jprim.kernels.cpu import cores

# From the widest down. The narrowest that is installed is asked which of them can run.
_INSTRUCTION_SETS = ("avx512", "avx2", "neon", "baseline")

# `Extension` in arithmetic.h.
_DOT_PRODUCTS, _BFLOAT16_PRODUCTS = 1, 2

_FIX = "install jprim again with a C++ compiler present, or run `make kernels` in a checkout"

_lock = threading.Lock()


class _Registration(ctypes.Structure):
    """The struct of that name in handler.h."""

    _fields_ = (("name", ctypes.c_char_p), ("handler", ctypes.c_void_p), ("next", ctypes.c_void_p))


class _State(NamedTuple):
    instruction_set: str | None = None
    failure: str | None = None
    is_damaged: bool = False
    library: Any = None
    extensions: int = 0


def load_kernels() -> str | None:
    """Registers the CPU kernels with XLA. Returns their instruction set, or None if there are none.

    Compiling an op does this by itself. Call it before loading a serialized executable in a
    process that has compiled none.

    >>> load_kernels() in ("avx512", "avx2", "neon", "baseline", None)
    True
    """
    with _lock:
        state = _load()
        if state.is_damaged:
            _warn_once(state.failure)
        return state.instruction_set


def instruction_set() -> str | None:
    """As `load_kernels`, but silent: a program may be compiled without wanting a kernel."""
    with _lock:
        return _load().instruction_set


def panel() -> int:
    """How many columns of packed weights the kernels read side by side."""
    return int(_load().library.jprim_panel())


def names() -> set[str]:
    """The kernels that `call` can run."""
    return {kernel.name.decode().removeprefix("jprim_") for kernel in _kernels(_load().library)}


def threads() -> int:
    """How many of XLA's threads the kernels use."""
    load_kernels()
    with jax.default_device(jax.devices("cpu")[0]):
        return int(call("threads", jax.ShapeDtypeStruct((), "int32")))


def failure() -> str | None:
    """As `unavailable`, but silent."""
    with _lock:
        return _load().failure


def multiplies_bytes() -> bool:
    """Whether the kernels have VNNI or NEON's dot product."""
    return instruction_set() is not None and bool(_load().extensions & _DOT_PRODUCTS)


def multiplies_bfloat16() -> bool:
    """Whether the processor has instructions for that. XLA uses them, and the kernels do not."""
    return instruction_set() is not None and bool(_load().extensions & _BFLOAT16_PRODUCTS)


def unavailable() -> str | None:
    """Why no kernel can run, if that is so. Every kernel asks this before it is chosen."""
    if reason := failure():
        with _lock:
            _warn_once(reason)
    return reason


@functools.cache
def _warn_once(failure: str) -> None:
    warnings.warn(
        f"jprim: {failure}. Until then ops run in plain `lax`, which is slower. "
        "JPRIM_IMPLEMENTATION=decomposition asks for that, and turns this warning off.",
        stacklevel=1,
    )


def runnable() -> dict[str, Path]:
    """The installed libraries that this processor can run, the fastest first."""
    installed = {
        name: path for name in _INSTRUCTION_SETS if (path := _found(f"libjprim_{name}.so"))
    }
    if not installed:
        return {}
    can_run = ctypes.CDLL(str([*installed.values()][-1])).jprim_can_run
    can_run.restype = ctypes.c_bool
    return {name: path for name, path in installed.items() if can_run(name.encode())}


def _found(name: str) -> Path | None:
    # An editable install keeps what it builds apart from the sources, in a second folder.
    paths = (Path(folder, name) for folder in sys.modules["jprim.kernels.cpu"].__path__)
    return next((path for path in paths if path.exists()), None)


def _why_not_built() -> str:
    if (log := _found("build.log")) is None:
        return ""
    lines = log.read_text("utf-8", "replace").splitlines()
    cause = next((x for x in lines if re.search(r"\berror:|Could not find|No CMAKE_CXX", x)), "")
    return f" ({cause.strip() or 'the build failed'}; the whole log is {log})"


def call(
    name: str,
    outputs: Any,
    *operands: Any,
    vmap_method: str | None = "broadcast_all",
    in_place: dict[int, int] | None = None,
    **attributes: Any,
) -> Any:
    """Runs the kernel `jprim_<name>`. `outputs` gives the shapes and dtypes of its results.

    `in_place` maps an operand to the result that starts out as it.
    """
    specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)
    kernel = jax.ffi.ffi_call(
        f"jprim_{name}", specs, vmap_method=vmap_method, input_output_aliases=in_place
    )
    return kernel(*operands, **attributes)


@functools.cache
def _load() -> _State:
    try:
        libraries = runnable()
        if not libraries:
            return _State(failure=f"the CPU kernels are not built{_why_not_built()}: {_FIX}")
        name = os.environ.get("JPRIM_CPU_ISA") or next(iter(libraries))
        checks.one_of(libraries, JPRIM_CPU_ISA=name)
        _register(library := ctypes.CDLL(str(libraries[name])))
    except (OSError, RuntimeError) as error:
        failure = f"the CPU kernels failed to load ({error}): {_FIX}"
        return _State(failure=failure, is_damaged=True)
    extensions = 0 if os.environ.get("JPRIM_CPU_EXTENSIONS") == "0" else library.jprim_extensions()
    library.jprim_use_extensions(extensions)
    return _State(instruction_set=name, library=library, extensions=extensions)


def _register(library: ctypes.CDLL) -> None:
    # If XLA refuses a handler that was registered before the backend started, the backend fails.
    jax.devices("cpu")
    library.jprim_set_usable_cores(cores.usable())
    for kernel in _kernels(library):
        handler = jax.ffi.pycapsule(kernel.handler)
        jax.ffi.register_ffi_target(kernel.name.decode(), handler, platform="cpu")


def _kernels(library: ctypes.CDLL) -> Iterator[_Registration]:
    library.jprim_first_kernel.restype = ctypes.c_void_p
    address = library.jprim_first_kernel()
    while address:
        yield (kernel := _Registration.from_address(address))
        address = kernel.next
