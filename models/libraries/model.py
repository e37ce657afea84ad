"""One form for the models of every library."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

CLASSES = 10


class Model(NamedTuple):
    """A classifier of examples or of tokens.

    Attributes:
        apply: From `(params, state, inputs, key, training)` to the logits and the new state.
        is_smooth: Whether it lacks ReLUs, whose gradients jump where rounding crosses 0.
    """

    apply: Callable[..., tuple[Any, Any]]
    params: Any
    state: Any
    inputs: Any
    labels: Any
    is_smooth: bool = True

    def program(self, training: bool) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        """The loss and the new state with their gradient, or else the logits; and the arguments."""

        def predict(params: Any, state: Any, inputs: Any, labels: Any, key: Any) -> Any:
            return self.apply(params, state, inputs, key, False)[0]

        def loss(params: Any, state: Any, inputs: Any, labels: Any, key: Any) -> Any:
            logits, state = self.apply(params, state, inputs, key, True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

        fn = jax.value_and_grad(loss, has_aux=True) if training else predict
        return fn, (self.params, self.state, self.inputs, self.labels, jax.random.key(0))


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def integers(*shape: int, below: int = CLASSES) -> np.ndarray:
    return np.random.default_rng(1).integers(below, size=shape, dtype=np.int32)


def filled(shapes: Any) -> Any:
    """Random variables in place of a library's initialisers, which take long to compile."""
    rng = np.random.default_rng(2)

    def array(x: Any) -> np.ndarray:
        if not np.issubdtype(x.dtype, np.floating):
            return np.zeros(x.shape, x.dtype)
        # Scales and variances must be positive.
        if x.size == max(x.shape, default=1):
            return rng.uniform(0.4, 0.6, x.shape).astype(x.dtype)
        return rng.standard_normal(x.shape, x.dtype) / np.float32(x.size / x.shape[-1]) ** 0.5

    return jax.tree.map(array, shapes)
