"""`freeze`: a function compiled for serving, with what depends on its weights done once."""

import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jprim import _compat
from jprim.core import checks, jaxprs
from jprim.core.arguments import unwrapped
from jprim.core.call import pick, spread
from jprim.core.settings import Settings
from jprim.lowering.target import Placement
from jprim.passes import state, walk
from jprim.passes.arranging.fixed import Store
from jprim.passes.arranging.staging import Staging, tied_shapes
from jprim.passes.recompose import recompose

_WEIGHTS = {None: None, "bfloat16": jnp.bfloat16, "float16": np.float16, "int8": np.int8}
_ARRAYS = (jax.Array, np.ndarray)
_CHANGES_STATE = (
    "freeze: fn changes its state, which a frozen function cannot keep: put the model in "
    "evaluation mode, or pass what changes as a later argument and return its new value."
)


def freeze(
    fn: Callable[..., Any],
    *fixed: Any,
    weights: Literal["bfloat16", "float16", "int8"] | None = None,
    donate_argnums: int | Sequence[int] = (),
) -> Callable[..., Any]:
    """Returns `fn`, compiled for inference, as a function of the arguments after `fixed`.

    `fn` is recomposed, and whatever depends on `fixed` alone is computed once: norms are folded,
    and on a CPU weights are packed. From the first call on, the result does not hold the originals
    of those. Each new shape is compiled on its first call, and shares them. Any thread may call it.

    Args:
        fn: A function that JAX can trace, or a model that is a pytree, as in Flax NNX and Equinox.
        *fixed: Its first arguments, such as the weights. JAX arrays are not copied, so they must
            not be donated later.
        weights: The type that dense layers and embedding tables are stored in. int8 has a scale for
            each output. The arithmetic stays as it was. With None, results change only by rounding.
        donate_argnums: As in `jax.jit`, counting from the first argument after `fixed`.

    >>> predict = freeze(lambda kernel, x: jax.nn.relu(x @ kernel), jnp.eye(2))
    >>> print(predict(jnp.array([-1.0, 3.0])))
    [0. 3.]
    """
    with checks.naming("freeze"):
        if not callable(fn):
            raise TypeError(f"fn is {fn!r}, but must be a function.")
        name = weights if weights is None or isinstance(weights, str) else _name_of(weights)
        checks.one_of(_WEIGHTS, weights=name)
        donated = (
            tuple(donate_argnums) if isinstance(donate_argnums, Iterable) else (donate_argnums,)
        )
        if not all(type(place) is int and place >= 0 for place in donated):
            raise ValueError(
                f"donate_argnums is {donate_argnums!r}, but must hold positions from 0."
            )
        return _Frozen(*_with_model_first(fn, fixed), _WEIGHTS[name], donated)


def _name_of(dtype: Any) -> Any:
    return np.dtype(dtype).name if isinstance(dtype, (type, np.dtype)) else repr(dtype)


def _with_model_first(fn: Any, fixed: tuple[Any, ...]) -> tuple[Callable[..., Any], Any]:
    """A model's own arrays are fixed too."""
    if not jax.tree_util.treedef_is_leaf(jax.tree.structure(fn)):
        return (lambda model, *args, **kwargs: model(*args, **kwargs)), (fn, *fixed)
    if hasattr(fn, "__func__") and not jax.tree_util.treedef_is_leaf(
        jax.tree.structure(fn.__self__)
    ):
        return fn.__func__, (fn.__self__, *fixed)
    return fn, fixed


class _Program(NamedTuple):
    compiled: Callable[..., Any]
    constants: list[Any]
    rebuild_result: Callable[[Sequence[Any]], Any]


class _Frozen:
    def __init__(
        self, fn: Callable[..., Any], fixed: Any, weights: Any, donated: tuple[int, ...]
    ) -> None:
        self._fn, self._weights, self._donated = fn, weights, donated
        self._lock, self._programs = threading.RLock(), dict[Hashable, _Program]()
        leaves, self._structure = jax.tree.flatten(fixed)
        leaves = list(map(unwrapped, leaves))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise TypeError(
                "a fixed argument is traced, but must be at hand: call freeze outside jit, grad "
                "and vmap, or use jprim.recompose inside them."
            )
        # A single integer may be meant as a size or an axis, as in `recompose`.
        self._is_array = [walk.is_traced(leaf) and isinstance(leaf, _ARRAYS) for leaf in leaves]
        with jax.core.eval_context():
            self._store = Store()
            # NumPy's arrays are copied, since their owner may write to them.
            own = {
                id(x): x if isinstance(x, jax.Array) else jnp.asarray(x.copy())
                for x in pick(leaves, self._is_array)
            }
        arrays = {key: self._store.array(x) for key, x in own.items()}
        self._arrays = [arrays[id(x)] for x in pick(leaves, self._is_array)]
        self._specs = [_spec(x.value) for x in self._arrays]
        self._others = spread([None] * len(self._arrays), self._is_array, leaves)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        key = structure, Settings.current(), *map(_signature, leaves)
        if (program := self._programs.get(key)) is None:
            with self._lock:
                if key not in self._programs:
                    self._programs[key] = self._compile(leaves, structure)
            program = self._programs[key]
        run = functools.partial(program.compiled, program.constants)
        if any(isinstance(x, jax.core.Tracer) for x in leaves):
            run = _without_derivative(run)
        return program.rebuild_result(run(*filter(_is_dynamic, leaves)))

    def _compile(self, leaves: list[Any], structure: Any) -> _Program:
        are_dynamic = list(map(_is_dynamic, leaves))
        specs = list(map(_spec, pick(leaves, are_dynamic)))
        args, kwargs = jax.tree.unflatten(structure, spread(specs, are_dynamic, leaves))
        if missing := [place for place in self._donated if place >= len(args)]:
            raise ValueError(
                f"freeze: donate_argnums holds {missing[0]}, but the call has {len(args)} "
                "positional arguments: count from the first one after the fixed arguments."
            )
        program = self._trace(args, kwargs)
        placement = Placement.of_arrays([*self._specs, *specs, *_compat.constants(program.jaxpr)])
        staging = Staging(
            self._store, placement, self._weights, tied_shapes(program.jaxpr, placement)
        )
        staged = jax.make_jaxpr(functools.partial(staging.arrays, program.jaxpr, *self._arrays))
        jaxpr = jaxprs.without_dead_code(staged(*specs))
        with jax.core.eval_context():
            constants = list(map(walk.as_array, _compat.constants(jaxpr)))
        self._store.release(self._arrays)

        # The arrays of each argument, counting from 1.
        owners = [
            place
            for place, x in enumerate(args)
            for leaf in jax.tree.leaves(x)
            if isinstance(leaf, jax.ShapeDtypeStruct)
        ]
        donated = [i for i, place in enumerate(owners, 1) if place in self._donated]
        run = functools.partial(_evaluated, _compat.opened(jaxpr))
        return _Program(jax.jit(run, donate_argnums=donated), constants, program.rebuild_result)

    def _trace(self, args: Any, kwargs: Any) -> walk.Program:
        def whole(arrays: list[Any], args: Any, kwargs: Any) -> Any:
            fixed = jax.tree.unflatten(
                self._structure, spread(arrays, self._is_array, self._others)
            )
            have_changed = walk.watch(*fixed, *args, *kwargs.values())
            result = recompose(self._fn)(*fixed, *args, **kwargs)
            if have_changed():
                raise ValueError(_CHANGES_STATE)
            return result

        try:
            program = walk.trace(whole, (self._specs, args, kwargs), {})
        except state.LostChange as error:
            raise ValueError(_CHANGES_STATE) from error
        if any(isinstance(x, jax.core.Tracer) for x in _compat.constants(program.jaxpr)):
            raise TypeError("freeze: fn closes over a traced value: pass that as an argument.")
        return program


def _without_derivative(fn: Callable[..., Any]) -> Any:
    """The program has lost its custom derivative rules, and its kernels have none."""

    def refuse(*_: Any) -> Any:
        raise TypeError("freeze: a frozen function has no derivative: use jprim.recompose(fn).")

    guarded = jax.custom_jvp(lambda *arrays: fn(*arrays))
    guarded.defjvp(refuse)
    return guarded


def _evaluated(jaxpr: Any, constants: list[Any], *arrays: Any) -> list[Any]:
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, constants))(*arrays)


def _is_dynamic(x: Any) -> bool:
    """Numbers are traced, as by `jax.jit`. Anything else, such as a flag, picks a program."""
    return isinstance(x, (*_ARRAYS, np.generic, int, float, complex)) and not isinstance(x, bool)


def _signature(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        return jax.typeof(x)
    if isinstance(x, jax.Array):
        return x.aval, x.sharding
    return jax.typeof(x) if _is_dynamic(x) else (type(x), x)


def _spec(x: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(x)
    sharding = None if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)
