"""Flax's NNX, where it can be imported.

Flax 0.12.12's NNX needs a private name that JAX 0.12.2 removed. A test that touches `nnx` is
skipped there, and `.ci/run` runs it on JAX 0.12.1 instead.
"""

import jax
import pytest


class _Unimportable:
    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        pytest.skip(f"Flax's NNX cannot be imported on JAX {jax.__version__}")


try:
    from flax import nnx
except ImportError:
    if jax.__version_info__ < (0, 12, 2):
        raise
    nnx = _Unimportable()

HAS_NNX = not isinstance(nnx, _Unimportable)
