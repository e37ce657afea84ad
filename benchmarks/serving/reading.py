"""The floor under a generated token: the time to read the weights once."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from benchmarks import timing


def readers(size: int) -> dict[str, Callable[[], Any]]:
    """Ways to read `size` bytes with all cores. The fastest counts."""
    matrix = np.ones((size // 4 // 1024, 1024), np.float32)
    return {
        "read by BLAS": lambda: matrix @ matrix[0],
        "read by XLA": timing.compiled_call(jnp.sum, matrix),
    }


def fastest(seconds: dict[str, float]) -> float:
    return min(time for name, time in seconds.items() if name.startswith("read by"))
