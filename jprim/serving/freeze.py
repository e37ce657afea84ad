"""`freeze`: a function compiled for serving, with what depends on its weights done once."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir
from jax.interpreters.batching import fancy_primitive_batchers

from jprim.core import checks, dtypes, jaxprs
from jprim.core.call import pick, spread
from jprim.passes import tracing
from jprim.serving import arguments
from jprim.serving.arguments import Places, Split
from jprim.serving.compiler import Compiler, Constants, Program
from jprim.serving.narrowing import Precision


def freeze(
    fn: Callable[..., Any],
    *fixed: Any,
    weights: Literal["bfloat16", "float16", "int8", "int4"] | None = None,
    compute: Literal["int8", "bfloat16"] | None = None,
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    donate_argnums: int | Sequence[int] = (),
) -> Callable[..., Any]:
    """Returns `fn`, compiled for inference, as a function of the arguments after `fixed`.

    `fn` is recomposed, and whatever depends on `fixed` alone is computed once: norms become a scale
    and a bias, and on a CPU weights are packed. Each new shape is compiled on its first call, and
    shares them. The weights stay as they are now, whatever is later assigned or donated. Any thread
    may call the result.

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
        return _Frozen(Compiler(fn, named, precision), later, static, donated)


def _with_model_first(fn: Any, fixed: dict[str, Any]) -> tuple[Callable[..., Any], dict[str, Any]]:
    """The arrays of a model that is a pytree are fixed too."""
    if not jax.tree_util.all_leaves([fn]):
        return (lambda model, /, *args, **kwargs: model(*args, **kwargs)), {"self": fn} | fixed
    if hasattr(fn, "__func__") and not jax.tree_util.all_leaves([fn.__self__]):
        return fn.__func__, {"self": fn.__self__} | fixed
    return fn, fixed


class _Frozen:
    """Calls go through `jax.jit`, whose cache knows every type, context and mesh.

    The constants are its first argument, and are guessed to be those of the last call. Where the
    arguments need others, the jitted function computes nothing, and returns their program instead.
    """

    def __init__(
        self, compiler: Compiler, names: list[str], static: Places, donated: Places
    ) -> None:
        self._names, self._static, self._donated = names, static, donated
        self._constants, self._all_constants = Constants([], -1), compiler.constants
        # Its cache keeps a program from being made again for the second guess.
        program_for = jax.jit(lambda *args, **kwargs: compiler.program(args, kwargs))

        def frozen(constants: Constants, /, *args: Any, **kwargs: Any) -> Any:
            if missing := [x for x in donated.numbers if x >= max(len(args), len(names))]:
                raise ValueError(
                    f"freeze: donate_argnums holds {missing[0]}, but the call has {len(args)} "
                    "positional arguments: count from the first one after the fixed arguments."
                )
            program: Program = program_for.eval_shape(*args, **kwargs)
            if program.constants != constants.number:
                return program
            inputs = jax.tree.leaves((args, kwargs))
            stored = (constants.arrays[place] for place in program.places)
            floats = [_is_float_array(x) for x in inputs]
            stopped = spread(map(jax.lax.stop_gradient, pick(inputs, floats)), floats, inputs)
            outputs = _without_derivative(program.run(*stored, *stopped), pick(inputs, floats))
            result = program.rebuild_result(outputs)
            return Split.of(result, tracing.is_array)

        numbers = [1 + place for place in donated.numbers]
        self._jitted = jax.jit(frozen, donate_argnums=numbers, donate_argnames=donated.names)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if any(self._static) or not arguments.are_arrays(args, kwargs):
            args = tuple(
                arguments.for_jit(self._name(i), x, i in self._static.numbers)
                for i, x in enumerate(args)
            )
            kwargs = {
                k: arguments.for_jit(k, x, k in self._static.names) for k, x in kwargs.items()
            }
        result = self._jitted(self._constants, *args, **kwargs)
        if type(result) is Program:
            self._constants = constants = self._all_constants[result.constants]
            result = self._jitted(constants, *args, **kwargs)
        return result.tree() if type(result) is Split else result

    def _name(self, place: int) -> str:
        return f"argument {place}" + "".join(f", {x}," for x in self._names[place : place + 1])


def _is_float_array(x: Any) -> bool:
    return isinstance(jax.typeof(x), jax.core.ShapedArray) and dtypes.is_inexact(x.dtype)


def _without_derivative(outputs: list[Any], inputs: list[Any]) -> list[Any]:
    """`outputs`, whose tangents raise if they are ever used. The custom rules have been lost."""

    @jax.custom_jvp
    def guarded(outputs: list[Any], inputs: list[Any]) -> list[Any]:
        return outputs

    @guarded.defjvp
    def guarded_jvp(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        changes = tangents[1]
        refused = (
            _REFUSE.bind(y, *changes) if dtypes.is_inexact(y.dtype) else y for y in tangents[0]
        )
        return guarded(*primals), list(refused)

    return guarded(list(map(jaxprs.as_array, outputs)), inputs)


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise TypeError("freeze: a frozen function has no derivative: use jprim.recompose(fn).")


def _transpose(cotangent: Any, *operands: Any) -> list[None]:
    return [None] * len(operands) if type(cotangent) is ad.Zero else _refuse()


_REFUSE = Primitive("jprim_no_derivative")
_REFUSE.def_abstract_eval(lambda tangent, *_: tangent)
_REFUSE.def_impl(_refuse)
mlir.register_lowering(_REFUSE, _refuse)
ad.primitive_transposes[_REFUSE] = _transpose
fancy_primitive_batchers[_REFUSE] = lambda _, operands, axes: (_REFUSE.bind(*operands), axes[0])
