"""The configuration that an op is called under, kept for the code that is traced later."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal, Self

import jax

from jprim.core import checks

_IMPLEMENTATIONS = ("auto", "native", "decomposition", "experimental")


def _default_implementation() -> str:
    name = os.environ.get("JPRIM_IMPLEMENTATION") or "auto"
    checks.one_of(_IMPLEMENTATIONS, JPRIM_IMPLEMENTATION=name)
    return name


# User contexts are part of jit's cache key.
_implementation = jax.make_user_context(_default_implementation())

# Holds a predicate on calls while `decompose` needs them to expand instead of binding.
expanding = jax.make_user_context(None)


def implementation(
    name: Literal["auto", "native", "decomposition", "experimental"],
) -> AbstractContextManager[Any]:
    """Chooses how the ops called inside a `with` block are computed.

    The choice is made when an op is called, covers its derivatives, and is part of `jax.jit`'s
    cache key. The environment variable JPRIM_IMPLEMENTATION sets the default.

    Args:
        name: "auto" takes a kernel where it fits and was measured to win. "native" makes every op
            that has a kernel for the platform use it, or raise ValueError with the reason.
            "decomposition" uses no kernel. "experimental" is "auto", plus the GPU and TPU kernels
            that have not yet been timed on their hardware.

    >>> import jax.numpy as jnp, jprim
    >>> with jprim.implementation("decomposition"):
    ...     print(jprim.softmax(jnp.zeros(2)))
    [0.5 0.5]
    """
    with checks.naming("implementation"):
        checks.one_of(_IMPLEMENTATIONS, name=name)
    return _implementation(name)


_JAX_CONTEXTS: dict[str, Callable[[Any], AbstractContextManager[Any]]] = {
    "jax_default_matmul_precision": jax.default_matmul_precision,
    "jax_default_prng_impl": jax.default_prng_impl,
    "jax_enable_x64": jax.enable_x64,
    "jax_numpy_dtype_promotion": jax.numpy_dtype_promotion,
    "jax_numpy_rank_promotion": jax.numpy_rank_promotion,
    "jax_threefry_partitionable": jax.threefry_partitionable,
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """A snapshot of the contexts that change what an op computes.

    Backward rules and kernels are traced after the caller's `with` blocks have ended.
    """

    implementation: str
    jax_config: tuple[Any, ...]

    @classmethod
    def current(cls) -> Self:
        return cls(
            _implementation.value, tuple(getattr(jax.config, name) for name in _JAX_CONTEXTS)
        )

    @property
    def is_automatic(self) -> bool:
        """Whether it is left to jprim what runs."""
        return self.implementation in ("auto", "experimental")

    def flag(self, name: str) -> Any:
        """The value that one of JAX's flags had."""
        return dict(zip(_JAX_CONTEXTS, self.jax_config, strict=True))[name]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_implementation(self.implementation))
            for (name, enter), value in zip(_JAX_CONTEXTS.items(), self.jax_config, strict=True):
                if getattr(jax.config, name) != value:
                    stack.enter_context(enter(value))
            yield


def jax_flag(name: str) -> Any:
    """The current value of one of JAX's flags."""
    return getattr(jax.config, name)


@contextlib.contextmanager
def default_semantics() -> Iterator[None]:
    """Undoes the caller's strictness and precision, for what stands in for traced equations."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(None),
    ):
        yield
