"""What `recompose` nearly raised, for `explain` to report."""

import contextlib
import dataclasses
import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jprim.core.jaxprs import Equation
from jprim.graph import Node


@dataclasses.dataclass(frozen=True)
class Miss:
    """Plain JAX that is nearly an op.

    Attributes:
        op: The op that it resembles.
        reason: Why it stays as it is written.
        source: The file and line, as "model.py:12". The user's own is preferred to a library's.
    """

    op: str
    reason: str
    source: str


class Log:
    """What the passes have to tell `explain`."""

    def __init__(self) -> None:
        self.misses: list[Miss] = []
        self.weights: list[Any] = []


# Part of jit's cache key, so that a function that was traced before is matched again.
current_log = jax.make_user_context(None)

_LIBRARIES = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
_OURS = tuple(
    str(folder) + os.sep for folder in (Path(jax.__file__).parent, Path(__file__).parents[2])
)


@contextlib.contextmanager
def collected() -> Iterator[Log]:
    log = Log()
    with current_log(log):
        yield log


def report(op: str, reason: str, node: Node) -> None:
    if log := current_log.value:
        log.misses.append(Miss(op, reason, source_of(node.origin)))


def source_of(equation: Equation) -> str:
    traceback = equation.source_info.traceback
    frames = [
        f for f in (traceback.frames if traceback else ()) if not f.file_name.startswith(_OURS)
    ]
    own = (frame for frame in frames if not frame.file_name.startswith((*_LIBRARIES, "<frozen")))
    frame = next(own, frames[0] if frames else None)
    return f"{frame.file_name}:{frame.line_num}" if frame else "unknown"
