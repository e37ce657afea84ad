"""The records that describe an op to the generic tests.

A size is an int or a letter. Letters become symbols in the export test, and random sizes in the
property tests. "b" is the batch axis, which the sharding tests split.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

SIZES = {"b": 4, "m": 3, "n": 5, "k": 2, "h": 5, "w": 6}
# These letters are never smaller than this, so that a window fits in them.
SPATIAL, MIN_SPATIAL = ("h", "w"), 4


class Operand:
    """Stands for an array in a sample."""

    def __init__(self, *shape):
        self.shape = shape

    def concrete_shape(self, sizes):
        return tuple(sizes.get(size, size) for size in self.shape)


class Floats(Operand):
    """Normally distributed, or uniformly in `between`."""

    def __init__(self, *shape, between=None):
        super().__init__(*shape)
        self.between = between

    def draw(self, rng, sizes, dtype):
        shape = self.concrete_shape(sizes)
        values = rng.uniform(*self.between, shape) if self.between else rng.normal(0, 1.5, shape)
        return np.asarray(values).astype(dtype)


class Ints(Operand):
    def __init__(self, *shape, below, extra=None):
        super().__init__(*shape)
        self.below, self.extra = below, extra

    def draw(self, rng, sizes, dtype):
        values = np.asarray(rng.integers(0, self.below, self.concrete_shape(sizes), np.int32))
        if self.extra is not None:
            values.flat[::3] = self.extra
        return values


class Bools(Operand):
    def draw(self, rng, sizes, dtype):
        return np.asarray(rng.random(self.concrete_shape(sizes)) < 0.7)


class Key(Operand):
    """A raw key, so that NumPy can stack it. Typed keys have tests of their own."""

    def __init__(self):
        super().__init__(2)

    def draw(self, rng, sizes, dtype):
        return rng.integers(0, 2**32, 2, np.uint32)


class Sample:
    """Arguments for one call."""

    def __init__(self, *args, **kwargs):
        self.leaves, self.tree = jax.tree.flatten((args, kwargs))
        self.operands = [leaf for leaf in self.leaves if isinstance(leaf, Operand)]
        self.fits_kernel = True

    def no_kernel(self):
        """Marks a sample that the op's kernel must refuse."""
        self.fits_kernel = False
        return self

    def arrays(self, dtype=np.float32, seed=0, **sizes):
        rng = np.random.default_rng(seed)
        return [operand.draw(rng, SIZES | sizes, dtype) for operand in self.operands]

    def bind(self, fn):
        """`fn` as a function of the sample's arrays."""

        def bound(*arrays):
            given = iter(arrays)
            leaves = [next(given) if isinstance(x, Operand) else x for x in self.leaves]
            args, kwargs = self.tree.unflatten(leaves)
            return fn(*args, **kwargs)

        return bound

    @property
    def letters(self):
        return {size for operand in self.operands for size in operand.shape if size in SIZES}

    @property
    def float_positions(self):
        return tuple(i for i, operand in enumerate(self.operands) if isinstance(operand, Floats))


@dataclasses.dataclass
class Rejected:
    """A call that must raise `error`, with the op's name and then `message` in its text."""

    sample: Sample
    error: type[Exception]
    message: str


class Inexpressible(Exception):
    """Raised by an oracle, with the reason, for a call that its library cannot make."""


@dataclasses.dataclass
class Twin:
    """The op in PyTorch or Paddle.

    Attributes:
        path: Its name below the library's module, such as "nn.functional.softplus".
        call: Where the signatures differ: takes that function, and then the op's arguments.
    """

    path: str
    call: Callable = lambda fn, /, *args, **kwargs: fn(*args, **kwargs)


@dataclasses.dataclass
class Absent:
    """Says why PyTorch or Paddle has no such op to compare with."""

    reason: str


@dataclasses.dataclass
class Case:
    """All that the generic tests know about an op.

    Attributes:
        op: The op.
        reference: The same function, written in float64 NumPy.
        samples: Valid calls. The first goes through every transformation, and has a "b" axis.
        rejected: Invalid calls.
        linear_in: The positions, among the first sample's arrays, that the op is linear in.
        kernel: Whether the op has a CPU kernel.
        gradient_kernel: Whether its gradient then has one too.
        result_dtypes: From the operands' float type to each output's type, if that differs.
        differentiable: False for an op without float operands, or without float outputs.
        detached: The positions of outputs that no gradient flows through.
        min_size: The least size that a letter other than "b" may have.
        max_size: The largest, if its kernel has a limit.
        float64_kernel: Whether its kernel takes float64.
        inner_roundings: How many intermediate values are rounded to a half type, to be the
            operands of a product.
        calls_lapack: Whether its decomposition calls LAPACK, or a GPU's library, as JAX does.
        torch: What to compare with, unless tests/oracles/torch_ops/ has a longer oracle.
        paddle: Likewise. The reference gives a twin's name as Paddle's.
    """

    op: Callable
    reference: Callable
    samples: list[Sample]
    rejected: list[Rejected]
    linear_in: tuple[int, ...] = ()
    kernel: bool = False
    gradient_kernel: bool = True
    result_dtypes: Callable | None = None
    differentiable: bool = True
    detached: tuple[int, ...] = ()
    min_size: int = 0
    max_size: int = 10**9
    float64_kernel: bool = False
    inner_roundings: int = 0
    calls_lapack: bool = False
    torch: Twin | Absent | None = None
    paddle: Twin | Absent | None = None


def at_least_float32(dtype):
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)
