"""The kernel for the bits of `jax.random`."""

import math
from typing import Any

import jax
from jax import Array

from jprim.core.checks import Spec
from jprim.kernels.cpu import dropout, library
from jprim.ops.random import random_bits

# The kernel draws 16 to 64 numbers from a key at a time.
_FEWEST_FROM_A_KEY = 16


def _fits(keys: Spec, **_: Any) -> str | None:
    return dropout.has_threefry(keys) or library.unavailable()


def _wins(keys: Spec, *, shape: tuple[int, ...], **_: Any) -> str | None:
    return "too few numbers come from each key" if math.prod(shape) < _FEWEST_FROM_A_KEY else None


@random_bits.def_kernel(fits=_fits, wins=_wins)
def _random_bits(keys: Array, *, shape: tuple[int, ...], width: int) -> Array:
    rows = Spec((*keys.shape, math.prod(shape)), f"uint{width}")
    return library.call("random_bits", rows, jax.random.key_data(keys)).reshape(keys.shape + shape)
