"""What a family's module needs to describe random calls."""

import random
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

DTYPES = ("float32", "bfloat16", "float16")


class Draw(random.Random):
    """The seeded choices for one call. Its floats have one type, unless they ask for another."""

    def __init__(self, seed, dtype, is_large):
        super().__init__(seed)
        self.dtype, self.is_large = jnp.dtype(dtype), is_large
        self.numpy = np.random.default_rng(self.getrandbits(64))

    def flag(self):
        return self.random() < 0.5

    def size(self, largest, least=0):
        """Spread evenly over the orders of magnitude, and now and then the least allowed."""
        if not self.is_large and self.random() < 0.06:
            return least
        return max(least, round(largest ** self.random()))

    def shape(self, *largest, least=0):
        """Sizes up to these. A large call has an axis stretched, to give several threads work."""
        sizes = [self.size(n, least) for n in largest]
        if self.is_large:
            sizes[self.randrange(len(sizes))] *= -(-150_000 // int(np.prod(sizes)))
        return tuple(sizes)

    def floats(self, *shape, dtype=None):
        return np.asarray(self.numpy.normal(0, 2, shape)).astype(dtype or self.dtype)

    def parameter(self, *shape):
        """None, or floats, which may be wider than the call's."""
        return self.choice([None, self.floats(*shape), self.floats(*shape, dtype=np.float32)])

    def integers(self, shape, low, high, dtype=np.int32):
        return np.asarray(self.numpy.integers(low, high, shape)).astype(dtype)


class Property(NamedTuple):
    """A kind of call, on which the kernels must agree with the decomposition.

    Attributes:
        draw: From a `Draw` to a function and its arguments, which are arrays or None. The floats
            among them are differentiated, and in a second run hold NaN and infinities.
        kernels: The FFI targets that the draws must reach, without "jprim_".
        dtypes: The float types that the kernels take.
        tolerance: The error allowed on top of a result's rounding, over its largest element.
        skips_zeros: Whether the kernels pass over padding or masked keys, where the decomposition
            multiplies by 0. A NaN that it lets in that way may leave their result as it was,
            or infinite.
        rounds_inside: Whether the decomposition rounds to a half type on its way, for the matrix
            units. The kernels do not, so it is run in float32.
        regroups: Whether the two ways multiply out a sum differently, as `a * (x - mean)` and
            `a * x - a * mean` do. With an infinite input, one may then give NaN for an infinity.
        formula: For a kernel that is no op's, and has no gradient: from the drawn function, which
            calls it, to one that does not.
        spoils: The positions of the arguments that get NaN and infinities, if not all do.
    """

    draw: Callable
    kernels: tuple[str, ...]
    dtypes: tuple[str, ...] = DTYPES
    tolerance: float = 2e-5
    skips_zeros: bool = False
    rounds_inside: bool = False
    regroups: bool = False
    formula: Callable | None = None
    spoils: tuple[int, ...] | None = None
