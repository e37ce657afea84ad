"""Symbolic sizes, stored as the text that `jax.export` gives them."""

import ast
import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax

# The value of each variable.
Sizes: TypeAlias = Mapping[str, Any]

_LONGEST, _HIGHEST_POWER, _LARGEST = 1000, 16, 2**63
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": jax.core.max_dim,
    "min": jax.core.min_dim,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.GtE: operator.ge,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
}
_TRIED = (16, 8, 4, 2, 1, 3, 32, 64, 128, 256, 512, 1024, 4096)
_MOST_TRIALS = 30_000


@functools.lru_cache(1024)
def _parsed(text: str) -> ast.expr:
    if len(text) > _LONGEST:
        raise ValueError(f"a size has over {_LONGEST} characters.")
    try:
        return ast.parse(text.strip().replace("^", "**"), mode="eval").body
    except SyntaxError:
        raise ValueError(f"{text!r} is no size.") from None


def value_of(size: int | str, sizes: Sizes) -> Any:
    """That of a size, or the truth of a constraint."""
    return size if isinstance(size, int) else _evaluate(_parsed(size), sizes)


def _evaluate(node: ast.expr, sizes: Sizes) -> Any:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name):
            return sizes[name]
        case ast.UnaryOp(ast.USub(), x):
            return -_evaluate(x, sizes)
        case ast.Call(ast.Name(name), [x, y]) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_evaluate(x, sizes), _evaluate(y, sizes))
        case ast.BinOp(x, op, y) | ast.Compare(x, [op], [y]) if type(op) in _OPERATORS:
            left, right = _evaluate(x, sizes), _evaluate(y, sizes)
            if type(op) is not ast.Pow or (right <= _HIGHEST_POWER and abs(left) < _LARGEST):
                return _OPERATORS[type(op)](left, right)
    raise ValueError(f"load: {ast.unparse(node)!r} is no size that can be worked out.")


def variables_in(size: int | str) -> set[str]:
    nodes = () if isinstance(size, int) else ast.walk(_parsed(size))
    return {node.id for node in nodes if isinstance(node, ast.Name)} - _FUNCTIONS.keys()


def solved(pairs: Sequence[tuple[int | str, Any]]) -> dict[str, Any]:
    """The variables, from sizes that are linear in one unknown. The caller checks the result."""
    sizes: dict[str, Any] = {}
    for _ in range(len({name for size, _ in pairs for name in variables_in(size)})):
        for size, actual in pairs:
            if len(unknown := variables_in(size) - sizes.keys()) == 1:
                (name,) = unknown
                at_0, at_1 = (value_of(size, sizes | {name: x}) for x in (0, 1))
                if at_1 != at_0:
                    sizes[name] = (actual - at_0) // (at_1 - at_0)
    return sizes


def example(names: Iterable[str], constraints: Sequence[str]) -> dict[str, int] | None:
    """Small values that meet the constraints, if a short search finds any."""
    names = sorted(names)
    nodes = (node for text in constraints for node in ast.walk(_parsed(text)))
    limits = [x.value for x in nodes if isinstance(x, ast.Constant) and type(x.value) is int]
    tried = [*_TRIED, *(limit for limit in limits if limit > 0)]
    for values in itertools.islice(itertools.product(tried, repeat=len(names)), _MOST_TRIALS):
        sizes = dict(zip(names, values, strict=True))
        if all(value_of(x, sizes) for x in constraints if variables_in(x) <= sizes.keys()):
            return sizes
    return None
