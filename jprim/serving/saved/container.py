"""A safetensors file, with a JSON document in its metadata and a checksum on everything."""

import contextlib
import hashlib
import json
import os
import threading
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import jax
import numpy as np

from jprim.core import dtypes
from jprim.serving.saved.values import Json, Unsavable, dtype_named

# Goes up when a reader of the version before could misread a file.
VERSION = 1
_FORMAT = "jprim"
_LONGEST_HEADER = 2**24
# XLA shares memory that is aligned so. A chunk is summed while it is in the cache.
_ALIGNMENT, _CHUNK = 64, 2**19


class Refusal(Exception):
    """Says what is wrong with a file, as the rest of a sentence about it."""


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file, which takes the place of `path` once it is whole and on the disk."""
    temporary = path.with_name(f".jprim-{uuid.uuid4().hex}.tmp")
    try:
        try:
            temporary.touch(exist_ok=False)
        except OSError as error:
            raise type(error)(error.errno, error.strerror, str(path)) from None
        mode = (path if path.is_file() else temporary).stat().st_mode
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write(path: Path, document: Json, tensors: Sequence[Any]) -> None:
    # Only saving needs it.
    import safetensors.numpy

    stored, entries = {}, []
    for number, x in enumerate(tensors):
        impl = str(jax.random.key_impl(x)) if dtypes.is_key(x.dtype) else None
        array = np.asarray(jax.random.key_data(x) if impl else x, order="C")
        is_native = array.dtype.kind in "biuf" and array.dtype.type.__module__ == "numpy"
        stored[str(number)] = array if is_native else _bytes_of(array)
        entry = {"dtype": array.dtype.name, "shape": array.shape, "key": impl}
        entries.append(entry | {"crc32": zlib.crc32(_bytes_of(array).data)})
    text = json.dumps(document | {"tensors": entries}, separators=(",", ":"))
    if len(json.dumps(text)) + 100 * len(entries) > _LONGEST_HEADER:
        raise Unsavable(f"the program takes over {_LONGEST_HEADER >> 20} MB: use a scan.")
    metadata = {"format": _FORMAT, "version": str(VERSION), "document": text}
    with replacing(path) as temporary:
        try:
            safetensors.numpy.save_file(stored, temporary, metadata | {"sha256": _digest(text)})
        except safetensors.SafetensorError as error:
            raise OSError(f"save: {path} could not be written: {error}") from error


def read(path: Path) -> tuple[Json, list[Any]]:
    """The document and the tensors.

    safetensors' own reader maps the file and copies it to where XLA would copy it again. This one
    reads each byte once, and allocates no more than the file holds.
    """
    if path.exists() and not path.is_file():
        raise Refusal("is no regular file")
    with path.open("rb") as file:
        header, left = _header(file)
        document = _document(header.pop("__metadata__", None))
        if header.keys() != set(map(str, range(len(document["tensors"])))):
            raise Refusal("is damaged: it has other tensors than its program names")
        spans = [header[str(number)]["data_offsets"] for number in range(len(header))]
        end = 0
        for start, stop in sorted(spans):
            if not start == end <= stop:
                raise Refusal("is damaged: its tensors overlap, or leave a gap")
            end = stop
        if end > left:
            raise Refusal(f"is truncated: {end - left} bytes are missing")
        if end < left:
            raise Refusal(f"is damaged: it has {left - end} bytes after its end")
        found = zip(_contents(file, spans), document["tensors"], strict=True)
    return document, [_tensor(number, *x, entry) for number, (x, entry) in enumerate(found)]


def _header(file: BinaryIO) -> tuple[Json, int]:
    """With the number of bytes after it."""
    start = file.read(9)
    length = int.from_bytes(start[:8], "little")
    if not (start[8:] == b"{" and 0 < length <= _LONGEST_HEADER):
        raise Refusal("is not a saved function")
    if (left := os.fstat(file.fileno()).st_size - 8 - length) < 0:
        raise Refusal("is truncated: it ends inside its header")
    try:
        return json.loads(start[8:] + file.read(length - 1)), left
    except ValueError:
        raise Refusal("is damaged: its header is no JSON") from None


def _document(metadata: Json) -> Json:
    if not isinstance(metadata, dict) or metadata.get("format") != _FORMAT:
        raise Refusal("is a safetensors file, but not a saved function")
    if (version := metadata.get("version")) != str(VERSION):
        raise Refusal(
            f"has version {version!s:.20} of the format, and this jprim reads version {VERSION}: "
            "upgrade jprim"
        )
    if _digest(metadata.get("document", "")) != metadata.get("sha256"):
        raise Refusal("is damaged: its program does not match its checksum")
    return json.loads(metadata["document"])


def _contents(file: BinaryIO, spans: list[Any]) -> list[tuple[Any, int | None]]:
    """The bytes of each span, and their checksum. One thread sums while the other reads."""
    origin, lock = file.tell(), threading.Lock()
    found: list[tuple[Any, int | None]] = [(aligned_bytes(b - a), None) for a, b in spans]
    pending = iter(sorted(range(len(spans)), key=lambda number: -found[number][0].size))

    def work() -> None:
        for number in pending:
            data, checksum = found[number][0], 0
            for start in range(0, data.size, _CHUNK):
                with lock:
                    file.seek(origin + spans[number][0] + start)
                    file.readinto(chunk := data[start : start + _CHUNK].data)  # type: ignore[attr-defined]
                checksum = zlib.crc32(chunk, checksum)
            found[number] = data, checksum

    (helper := threading.Thread(target=work)).start()
    try:
        work()
    finally:
        helper.join()
    return found


def _tensor(name: int, data: Any, checksum: int | None, entry: Json) -> Any:
    if checksum != entry["crc32"]:
        raise Refusal(f"is damaged: tensor {name} does not match its checksum")
    array: Any = data.view(dtype_named(entry["dtype"])).reshape(entry["shape"])
    return jax.random.wrap_key_data(array, impl=entry["key"]) if entry["key"] else array


def aligned_bytes(size: int) -> np.ndarray[Any, Any]:
    room = np.empty(size + _ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % _ALIGNMENT :][:size]


def _bytes_of(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return array.reshape(-1).view(np.uint8)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
