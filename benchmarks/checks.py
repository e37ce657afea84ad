"""Checks that contestants compute the same thing. A row that fails one is not timed."""

import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# How far apart the gradients of a deep network with ReLUs may be, and those of a smooth one.
PAST_RELUS, SMOOTH = 0.05, 1e-3


def _on_host(x: Any) -> np.ndarray:
    """An array of JAX or a tensor of PyTorch."""
    return x.numpy(force=True) if hasattr(x, "numpy") else np.asarray(x)


def check_agreement(what: str, ours: Any, theirs: Any, tolerance: float = 1e-4) -> None:
    """Compares every element, to a share of its array's largest."""
    for pair in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        a, b = map(_on_host, pair)
        scale = max(float(np.abs(b).max()), 1e-30)
        np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale, err_msg=what)


def check_gradients(what: str, ours: Any, theirs: Any, tolerance: float) -> float:
    """Like `check_agreement`, by the norm of each array. Returns the largest relative error.

    Single elements can be far apart, since rounding moves some inputs of a ReLU across 0.
    """
    wanted = {
        jax.tree_util.keystr(path): np.float64(_on_host(x))
        for path, x in jax.tree.leaves_with_path(theirs)
    }
    if jax.tree.structure(ours) != jax.tree.structure(theirs):
        raise AssertionError(f"{what}: the gradients are not of the same weights")
    typical = statistics.median(np.sqrt(np.mean(x**2)) for x in wanted.values())
    worst = 0.0
    for found, (name, x) in zip(jax.tree.leaves(ours), wanted.items(), strict=True):
        # The gradient of a bias before a norm is 0, so all of it is rounding.
        scale = max(np.linalg.norm(x), 0.05 * typical * math.sqrt(x.size))
        error = float(np.linalg.norm(_on_host(found) - x) / scale)
        if not error <= tolerance:
            raise AssertionError(
                f"{what}: the gradient of {name} is off by {error:.2g} of its norm"
            )
        worst = max(worst, error)
    return worst


def distance(ours: Any, theirs: Any) -> float:
    """The norm of the difference over that of `theirs`, among the floats that are finite there."""
    off = size = 0.0
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        if jnp.issubdtype(a.dtype, jnp.floating):
            a, b = (np.asarray(x, np.float64) for x in (a, b))
            is_finite = np.isfinite(b)
            off = math.hypot(off, np.linalg.norm(a[is_finite] - b[is_finite]))
            size = math.hypot(size, np.linalg.norm(b[is_finite]))
    return off / max(size, 1e-3)


def check_distance(what: str, ours: Any, theirs: Any, tolerance: float) -> float:
    if not (error := distance(ours, theirs)) <= tolerance:
        raise AssertionError(f"{what}: the results are off by {error:.2g} of their norm")
    return error
