"""Compiled programs on disk, in a folder inside that of JAX's compilation cache.

As with JAX's own entries, whoever can write there can have this process run code.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import platform
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import jax
import jaxlib.version
from jax.experimental import serialize_executable

from jprim import _compat
from jprim.core import settings
from jprim.core.call import REGISTRY
from jprim.core.jaxprs import Aval
from jprim.core.settings import Settings
from jprim.kernels.cpu import cores, library
from jprim.lowering import fingerprint
from jprim.lowering.target import Placement
from jprim.serving.saved.container import replacing

# Takes arrays, and gives a list of them.
Executable: TypeAlias = Callable[..., list[Any]]

# Flags with these in their names change no compiled program.
_IDLE_FLAGS = ("cache", "jax_no_tracing", "jax_log", "jax_explain")
_CHECKING_FLAGS = ("jax_debug_nans", "jax_debug_infs", "jax_disable_jit")
_PROCESSOR_FIELDS = ("model name", "flags", "Features", "CPU implementer", "CPU part")


def folder() -> Path | None:
    """None unless JAX's cache is on, and is on a local disk."""
    place = str(settings.jax_flag("jax_compilation_cache_dir") or "")
    is_on = place and "://" not in place and settings.jax_flag("jax_enable_compilation_cache")
    return Path(place, "jprim") if is_on else None


def device() -> Any:
    """The CPU that a kept program would run on, or None if none may be used now."""
    if not folder() or any(map(settings.jax_flag, _CHECKING_FLAGS)):
        return None
    if not Placement.expected().is_one_cpu or not jax.sharding.get_abstract_mesh().empty:
        return None
    chosen = settings.jax_flag("jax_default_device")
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend="cpu")[0]


def has_users_kernels() -> bool:
    """Nothing tells when such a kernel's code has changed."""
    ops = [op._definition for op in REGISTRY.values()]
    ops += [op.derived("grad") for op in ops if op.backward]
    return any(not kernel.is_built_in for op in ops for kernel in (*op.kernels, *op.forms))


def may_take(arrays: Sequence[Any]) -> bool:
    """Whether none of these is committed to another device than a kept program's."""
    return all(x.devices() == {device()} for x in arrays if getattr(x, "committed", False))


def path_for(program: str) -> Path:
    """Its name changes with `program`, and with all else that the compiled code depends on."""
    flags = sorted(x for x in jax.config.values.items() if not any(y in x[0] for y in _IDLE_FLAGS))
    variables = sorted(x for x in os.environ.items() if x[0].startswith(("XLA_", "JPRIM_")))
    context = _installation(), flags, variables, Settings.current(), device().id, cores.usable()
    digest = fingerprint.of([], repr(context) + program)
    return (folder() or Path()) / digest.tobytes().hex()


@functools.cache
def _installation() -> tuple[Any, ...]:
    chosen = library.instruction_set()
    files = sorted(Path(library.__file__).with_name("crossovers").glob("*.toml"))
    files += [library.runnable()[chosen]] if chosen else []
    kernels = [hashlib.sha256(file.read_bytes()).hexdigest() for file in files]
    versions = jax.__version__, jaxlib.version.__version__, platform.python_version()
    chosen = chosen and f"{chosen} {library.multiplies_bytes()} {library.multiplies_bfloat16()}"
    return *versions, jax.devices("cpu")[0].client.platform_version, _processor(), chosen, kernels


def _processor() -> Any:
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text("utf-8", "replace").splitlines()
        if found := sorted({line for line in lines if line.startswith(_PROCESSOR_FIELDS)}):
            return found
    # Where its features cannot be read, an entry serves this machine alone.
    return platform.node(), platform.machine(), platform.processor()


def compiled(fn: Callable[..., Any], avals: Sequence[Aval], donated: Sequence[int] = ()) -> Any:
    def flat(*arrays: Any) -> list[Any]:
        return list(fn(*arrays))

    # This keeps JAX's cache from answering: XLA cannot serialize again what it has deserialized.
    flat.__name__ = f"frozen_{uuid.uuid4().hex}"
    specs = (jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals)
    return jax.jit(flat, donate_argnums=tuple(donated)).lower(*specs).compile()


def write(path: Path, executable: Any, notes: Any = None) -> None:
    """A cache that cannot be written to costs time, and nothing else."""
    _compat.pickle_layouts_by_name()
    with contextlib.suppress(OSError, ValueError, pickle.PicklingError, jax.errors.JaxRuntimeError):
        code, inputs, outputs = serialize_executable.serialize(executable)
        entry = pickle.dumps((code, inputs.num_leaves, outputs.num_leaves, notes))
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_bytes(_checksum(path, entry) + entry)


def read(path: Path) -> tuple[Executable, Any] | None:
    """The executable and its notes, unless the entry is missing or damaged."""
    with contextlib.suppress(OSError, KeyError, ValueError, jax.errors.JaxRuntimeError):
        data = path.read_bytes()
        if data[:32] == _checksum(path, data[32:]):
            code, inputs, outputs, notes = pickle.loads(data[32:])
            trees = jax.tree.structure(((0,) * inputs, {})), jax.tree.structure([0] * outputs)
            load: Any = serialize_executable.deserialize_and_load
            return load(code, *trees, backend="cpu", execution_devices=[device()]), notes
    return None


def _checksum(path: Path, entry: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + entry).digest()
