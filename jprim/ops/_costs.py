"""The cost of an op that applies one formula many times."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from jprim.core.call import Cost, Hook
from jprim.define import Op

# A product under this name scope only keeps out a NaN, and is no part of an op's maths.
GUARD_SCOPE = "jprim.guard"

O = TypeVar("O", bound=Op[..., Any])  # noqa: E741


def _largest_array(result: Any, *args: Any, **_: Any) -> Any:
    sizes = (x.size for x in jax.tree.leaves((result, args)) if isinstance(x, jax.ShapeDtypeStruct))
    return functools.reduce(jax.core.max_dim, sizes)


def costs(flops: int, gradient_flops: int, *, times: Hook = _largest_array) -> Callable[[O], O]:
    """Gives an op the operations in its formula, and in its derivative's, outside any product.

    `times` takes a cost rule's arguments, and says how often the formula is applied.
    """

    def rule(*args: Any, **kwargs: Any) -> Cost:
        count = times(*args, **kwargs)
        return Cost(flops * count, gradient_flops * count)

    def define(op: O) -> O:
        op.def_cost(rule)
        return op

    return define


def each_result(result: Any, *_: Any, **__: Any) -> Any:
    return result.size


def each_biased_result(result: Any, x: Any, kernel: Any, bias: Any, **_: Any) -> Any:
    return 0 if bias is None else result.size
