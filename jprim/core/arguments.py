"""Splits an op's arguments into the arrays that are traced and everything else."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

_ARRAY_TYPES = (jax.Array, jax.core.Tracer, np.ndarray, np.generic, int, float, complex)


class Arguments:
    """One call's arguments without its arrays: the options, and where the arrays go.

    Equal when the options have the same types and values, so that 2 is not 2.0, nor 0.0 -0.0.
    """

    def __init__(
        self,
        signature: inspect.Signature,
        operand_names: tuple[str, ...],
        tree: Any,
        options: Mapping[str, Any],
    ) -> None:
        self.signature = signature
        self.operand_names = operand_names
        self.tree = tree
        self.options = options
        # The value comes last, because comparing a NumPy integer with a tuple gives an array.
        self._key = (tree, *((type(value), repr(value), value) for value in options.values()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arguments) and self._key == other._key

    def __str__(self) -> str:
        operands = dict.fromkeys(self.leaf_names)
        return ", ".join(
            [*operands, *(f"{name}={value!r}" for name, value in self.options.items())]
        )

    @classmethod
    def split(
        cls,
        signature: inspect.Signature,
        option_names: Collection[str],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> tuple[Self, list[Any]]:
        """Returns the static part of a call, and its arrays."""
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        options, operands = {}, {}
        for name, value in bound.arguments.items():
            if name in option_names:
                options[name] = _frozen(name, value)
            else:
                operands[name] = value
        leaves, tree = jax.tree.flatten(tuple(operands.values()), is_leaf=_is_array_like)
        arguments = cls(signature, tuple(operands), tree, options)
        if not all(isinstance(leaf, _ARRAY_TYPES) and _has_jax_dtype(leaf) for leaf in leaves):
            leaves = list(map(_as_array, arguments.leaf_names, leaves))
        return arguments, leaves

    @functools.cached_property
    def leaf_names(self) -> tuple[str, ...]:
        """For each array, the operand that it is part of."""
        operands = zip(self.operand_names, self.tree.children(), strict=True)
        return tuple(name for name, tree in operands for _ in range(tree.num_leaves))

    def with_options(self, changes: Mapping[str, Any]) -> "Arguments":
        options = {**self.options, **changes}
        return Arguments(self.signature, self.operand_names, self.tree, options)

    def apply(self, hook: Callable[..., Any], leaves: Sequence[Any]) -> Any:
        """Calls a function that has the body's signature, with `leaves` for the arrays."""
        operands = dict(zip(self.operand_names, self.tree.unflatten(leaves), strict=True))
        bound = inspect.BoundArguments(self.signature, {**operands, **self.options})
        return hook(*bound.args, **bound.kwargs)

    def collect(self, result: Any) -> Any:
        return result


def unwrapped(x: Any) -> Any:
    """The array inside a wrapper such as `nnx.Param`, or else `x` itself."""
    is_wrapper = not isinstance(x, _ARRAY_TYPES) and hasattr(x, "__jax_array__")
    # A symbolic size has that method too, but may be meant as an option.
    return jnp.asarray(x) if is_wrapper and not jax.export.is_symbolic_dim(x) else x


def _is_sparse(x: Any) -> bool:
    return hasattr(x, "todense")


def _is_array_like(x: Any) -> bool:
    # These are pytrees to JAX, but one array to the caller.
    return isinstance(x, _ARRAY_TYPES) or hasattr(x, "__jax_array__") or _is_sparse(x)


def _has_jax_dtype(x: Any) -> bool:
    return not isinstance(x, (np.ndarray, np.generic)) or x.dtype.kind not in "OSUMm"


def _as_array(name: str, x: Any) -> Any:
    x = jnp.asarray(x) if jax.export.is_symbolic_dim(x) else unwrapped(x)
    if not isinstance(x, _ARRAY_TYPES):
        if _is_sparse(x):
            raise TypeError(f"{name} is a sparse {type(x).__name__}: pass {name}.todense().")
        raise TypeError(f"{name} holds {x!r:.80} ({type(x).__name__}), but must be an array.")
    if not _has_jax_dtype(x):
        raise TypeError(f"{name} has dtype {x.dtype}, but must be a number or a bool.")  # type: ignore[union-attr]
    return x


def _frozen(name: str, value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(_frozen(name, item) for item in value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{name} is traced, but is an option, which must be known at trace time: "
            "pass a Python value, or list it in jit's static_argnames."
        )
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{name} is {value!r:.80}, but is an option, which must be hashable: "
            "pass a Python number, string or tuple."
        ) from None
    return value
