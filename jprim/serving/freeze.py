"""`freeze`: a function compiled for serving, with what depends on its weights done once."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax

from jprim.core import checks
from jprim.serving import arguments
from jprim.serving.arguments import Places
from jprim.serving.frozen import Frozen
from jprim.serving.function import Function
from jprim.serving.narrowing import Precision
from jprim.serving.weights import Weights


def freeze(
    fn: Callable[..., Any],
    *fixed: Any,
    weights: Literal["bfloat16", "float16", "int8", "int4"] | None = None,
    compute: Literal["int8", "bfloat16"] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
) -> Frozen:
    """Returns `fn`, compiled for inference, as a function of the arguments after `fixed`.

    `fn` is recomposed, and whatever depends on `fixed` alone is computed once: norms become a scale
    and a bias, and on a CPU weights are packed. Each new shape is compiled on its first call, and
    shares them. The weights stay as they are now, whatever is later assigned or donated. Any thread
    may call the result, which also has `compile`, `update`, `save` and `clear_cache`.

    Args:
        fn: A function that JAX can trace, or a model of Flax NNX, Equinox or Keras.
        *fixed: Its first arguments, such as the weights.
        weights: The type that dense layers and embedding tables are stored in, unless one would
            lose too much. With None, nothing is narrowed but as `compute` needs.
        compute: The type that dense layers multiply in. With None the arithmetic stays as it was.
        static_argnums: As in `jax.jit`, but from 0 at the first argument after `fixed`. A flag, a
            string, an enum or a dtype is static without that.
        static_argnames: Likewise, by name.
        donate_argnums: As in `jax.jit`, but from 0 at the first argument after `fixed`.

    >>> import numpy as np
    >>> predict = freeze(lambda kernel, x: jax.nn.relu(x @ kernel), np.eye(2))
    >>> print(predict(np.array([-1.0, 3.0])))
    [0. 3.]
    """
    with checks.naming("freeze"):
        if not callable(fn):
            raise TypeError(f"fn is {fn!r}, but must be a function.")
        precision = Precision.of(weights, compute)
        parameters = arguments.positional_names(fn)
        later = parameters[len(fixed) :]
        static = Places.of("static", static_argnums, static_argnames, later)
        donated = Places.of("donate", donate_argnums, (), later)
        names = [
            *parameters[: len(fixed)],
            *(f"fixed[{i}]" for i in range(len(parameters), len(fixed))),
        ]
        fn, named = _with_model_first(fn, dict(zip(names, fixed, strict=True)))
        return Frozen(Function(fn, named, Weights(precision)), later, static, donated)


def _with_model_first(fn: Any, fixed: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The arrays of a model that is a pytree are fixed too."""
    if not jax.tree_util.all_leaves([fn]):
        return (lambda model, /, *args, **kwargs: model(*args, **kwargs)), {"self": fn} | fixed
    if hasattr(fn, "__func__") and not jax.tree_util.all_leaves([fn.__self__]):
        return fn.__func__, {"self": fn.__self__} | fixed
    return fn, fixed
