"""Somebody else's flash attention, with its forward and backward passes taken apart."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jprim.core.checks import Spec


class Library(NamedTuple):
    """A kernel, and the operands that it takes. They have four axes, one type and one width.

    Attributes:
        name: What a refusal calls it.
        platform: As `def_kernel` takes it.
        attend: Called as `attend(query, key, value, is_causal=, scale=)`. It has a custom VJP,
            which saves its output and the log-sum-exp of its logits.
        dtypes: The names of the types that it takes.
        length_step: What the numbers of queries and of keys must be multiples of.
        width_step: Likewise for the last axis.
        widest: The largest size of that axis.
        refusal: From the query's ShapeDtypeStruct to any other reason why it cannot run, or None.
        is_square: Whether there must be as many keys as queries.
        takes_groups: Whether there may be fewer key heads than query heads.
        takes_lengths: Whether `attend` also takes `key_lengths=`, the real keys of each example.
        takes_scale: If not, `scale` is 1.
        heads_first: Whether the layout is [batch, heads, length, dim], and not the op's.
        log_base: That of its log-sum-exp.
    """

    name: str
    platform: str
    attend: Callable[..., Array]
    dtypes: tuple[str, ...]
    length_step: int
    width_step: int
    widest: int
    refusal: Callable[[Spec], str | None] = lambda query: None
    is_square: bool = False
    takes_groups: bool = True
    takes_lengths: bool = False
    takes_scale: bool = True
    heads_first: bool = False
    log_base: float = math.e

    def forward(
        self, operands: Sequence[Array], precision: Any, **options: Any
    ) -> tuple[Array, Array]:
        """The output, and the log-sum-exp as [batch, heads, queries]."""
        with _as_its_authors_expect(precision):
            output, pullback, (_, place) = self._linearized(operands, options)
        return self._swapped(output), jax.tree.leaves(pullback)[place] * math.log(self.log_base)

    def backward(
        self,
        operands: Sequence[Array],
        output: Array,
        log_sum: Array,
        grad: Array,
        precision: Any,
        **options: Any,
    ) -> list[Array]:
        """The operands' gradients.

        JAX offers these backward passes only as pullbacks. One is given the saved values in place
        of its own, which leaves its forward pass as dead code.
        """
        with _as_its_authors_expect(precision):
            _, pullback, (output_place, log_sum_place) = self._linearized(operands, options)
            leaves, tree = jax.tree.flatten(pullback)
            leaves[output_place] = self._swapped(output)
            leaves[log_sum_place] = log_sum / math.log(self.log_base)
            return list(map(self._swapped, jax.tree.unflatten(tree, leaves)(self._swapped(grad))))

    def _linearized(
        self, operands: Sequence[Array], options: dict[str, Any]
    ) -> tuple[Array, Any, tuple[int, int]]:
        """The output, its pullback, and which of that's leaves are the output and log-sum-exp."""
        batch, queries, heads, _ = operands[0].shape
        operands = list(map(self._swapped, operands))
        output, pullback = jax.vjp(functools.partial(self.attend, **options), *operands)

        def place(shape: tuple[int, ...], dtype: Any) -> int:
            places = [
                i
                for i, leaf in enumerate(jax.tree.leaves(pullback))
                if (leaf.shape, leaf.dtype) == (shape, dtype)
                and not any(leaf is operand for operand in operands)
            ]
            if len(places) != 1:
                raise NotImplementedError("this version of JAX saves other values for its gradient")
            return places[0]

        places = place(output.shape, output.dtype), place((batch, heads, queries), jnp.float32)
        return output, pullback, places

    def _swapped(self, x: Array) -> Array:
        return x.swapaxes(1, 2) if self.heads_first else x


@contextlib.contextmanager
def _as_its_authors_expect(precision: Any) -> Iterator[None]:
    """JAX's default settings, and the only way to tell these kernels a precision."""
    with (
        jax.enable_x64(False),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(precision),
    ):
        yield
