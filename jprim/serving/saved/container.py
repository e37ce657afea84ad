"""A safetensors file, with a JSON document in its metadata and a checksum on everything."""

import contextlib
import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from jprim.core import dtypes
from jprim.serving.saved.values import Json, Unsavable, dtype_named

# Goes up when a reader of the version before could misread a file.
VERSION = 1
_FORMAT = "jprim"
_LONGEST_HEADER = 2**25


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
    """The document and the tensors."""
    if path.exists() and not path.is_file():
        raise Refusal("is no regular file")
    with path.open("rb") as start:
        if int.from_bytes(start.read(8), "little") > _LONGEST_HEADER:
            raise Refusal("is not a saved function")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise Refusal("is a safetensors file, but not a saved function")
            if (version := metadata.get("version")) != str(VERSION):
                raise Refusal(
                    f"has version {version!s:.20} of the format, and this jprim reads version "
                    f"{VERSION}: upgrade jprim"
                )
            if _digest(metadata.get("document", "")) != metadata.get("sha256"):
                raise Refusal("is damaged: its program does not match its checksum")
            document = json.loads(metadata["document"])
            if set(file.keys()) != set(map(str, range(len(document["tensors"])))):
                raise Refusal("is damaged: it has other tensors than its program names")
            entries = enumerate(document["tensors"])
            return document, [_tensor(file, str(number), entry) for number, entry in entries]
    except safetensors.SafetensorError as error:
        raise Refusal(f"is truncated, damaged or not a saved function ({error})") from error


def _tensor(file: Any, name: str, entry: Json) -> Any:
    data = _bytes_of(file.get_tensor(name))
    if zlib.crc32(data.data) != entry["crc32"]:
        raise Refusal(f"is damaged: tensor {name} does not match its checksum")
    array = data.view(dtype_named(entry["dtype"])).reshape(entry["shape"])
    return jax.random.wrap_key_data(array, impl=entry["key"]) if entry["key"] else array


def _bytes_of(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return array.reshape(-1).view(np.uint8)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
