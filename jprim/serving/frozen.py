"""What `freeze` and `load` return."""

import contextlib
import contextvars
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jprim import _compat
from jprim.core import checks, settings
from jprim.passes import tracing
from jprim.serving import arguments, cache, compiler, derivatives, executables, saving
from jprim.serving.arguments import TRACED, Places, Split
from jprim.serving.compiler import Program
from jprim.serving.function import Function
from jprim.serving.weights import Constants

_may_trace = contextvars.ContextVar("may_trace", default=True)


class Frozen:
    """A function that is compiled for serving. Any thread may call it and its methods."""

    def __init__(self, function: Function, names: list[str], static: Places, donated: Places):
        self._function, self._weights = function, function.weights
        self._names, self._static, self._donated = names, static, donated
        self._has_static = any(static)
        # Whether an outer trace, such as a jit's, may have kept the weights as constants.
        self._is_in_a_trace = False
        self.clear_cache()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._dispatcher
        # A tiny model would show each further call, even that of `map` or `all`.
        is_direct = not (kwargs or self._has_static or dispatcher.may_keep)
        for x in args:
            if type(x) not in TRACED:
                is_direct = False
        try:
            if is_direct:
                result = dispatcher.jitted(self._weights.constants[dispatcher.guess], *args)
                if type(result) in TRACED:
                    return result
            if _compat.is_staging():
                self._is_in_a_trace = True
            if is_direct:
                return dispatcher.finish(result, args, kwargs)
            if self._has_static or not arguments.are_arrays(args, kwargs):
                args, kwargs = self._for_jit(args, kwargs)
            return dispatcher.call(args, kwargs)
        except RuntimeError as error:
            if not (settings.jax_flag("jax_no_tracing") and "no_tracing" in str(error)):
                raise
        # JAX refuses the first call of a jitted function even if that has been compiled.
        token = _may_trace.set(False)
        try:
            with jax.no_tracing(False):
                return dispatcher.call(args, kwargs)
        finally:
            _may_trace.reset(token)

    def compile(self, /, *args: Any, **kwargs: Any) -> None:
        """Compiles for these arguments, and runs nothing. Arrays may be ShapeDtypeStructs.

        Under `jax.no_tracing()`, a call with types that have not been compiled then raises.
        """
        args, kwargs = self._for_jit(args, kwargs)
        shapes = (getattr(x, "shape", ()) for x in jax.tree.leaves((args, kwargs)))
        if any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
            raise ValueError("compile: a size is symbolic, but only save takes those.")
        self._dispatcher.compile(args, kwargs)

    def update(self, *fixed: Any) -> None:
        """Swaps in new weights, with no compile. A call in flight sees the old ones or the new.

        If this function has been called inside `jit` or `scan`, JAX's caches are cleared, since
        they hold the old weights. All is compiled again too if a narrow matrix needs other scales.

        Args:
            *fixed: As given to `freeze`, with the same structure, shapes and types. If `fn` was a
                model that is a pytree, or a method of one, the new model comes first.
        """
        with self._weights.lock, checks.naming("update"):
            if not self._weights.update(self._function.matched(fixed)):
                self.clear_cache()
            if self._is_in_a_trace:
                self._is_in_a_trace = False
                jax.clear_caches()

    def save(self, path: str | os.PathLike[str], /, *args: Any, **kwargs: Any) -> None:
        """Writes one file that `jprim.load` reads on any processor, without the model's code.

        Args:
            path: It is replaced whole, or not at all.
            *args: The arguments that the loaded function takes. Arrays may be ShapeDtypeStructs,
                whose sizes may be those of `jax.export.symbolic_shape`.
            **kwargs: Likewise.
        """
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"save: path is {path!r:.80}, but must be the path of a file.")
        with self._weights.lock, checks.naming("save"):
            calling = saving.Calling(self._names, self._static, self._donated)
            saving.save(Path(path), self._function, calling, *self._for_jit(args, kwargs))

    def clear_cache(self) -> None:
        """Drops the compiled shapes. The weights stay."""
        self._dispatcher = _Dispatcher(self._function, len(self._names), self._donated)

    def _for_jit(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        numbers, names = self._static
        args = tuple(arguments.for_jit(self._name(i), x, i in numbers) for i, x in enumerate(args))
        return args, {k: arguments.for_jit(k, x, k in names) for k, x in kwargs.items()}

    def _name(self, place: int) -> str:
        return f"argument {place}" + "".join(f", {x}," for x in self._names[place : place + 1])


@contextlib.contextmanager
def traced_for_a_report(fn: Any) -> Iterator[None]:
    """No cache keeps such a trace of `fn` itself, so an update need not clear any."""
    before = isinstance(fn, Frozen) and fn._is_in_a_trace
    yield
    if isinstance(fn, Frozen):
        fn._is_in_a_trace = before


class _Dispatcher:
    """Calls go through `jax.jit`, whose cache knows every type, context and mesh.

    The constants are its first argument, and are guessed to be those of the last call. Where the
    arguments need others, the jitted function computes nothing, and returns their program instead.
    Where programs are kept on disk, another jitted function likewise returns the compiled one.
    """

    def __init__(self, function: Function, parameters: int, donated: Places) -> None:
        self._weights = weights = function.weights
        self.guess, self._has_kept = 0, False
        self.may_keep = executables.folder() is not None

        def check(args: Any, kwargs: Any) -> None:
            if missing := [x for x in donated.numbers if x >= max(len(args), parameters)]:
                raise ValueError(
                    f"freeze: donate_argnums holds {missing[0]}, but the call has {len(args)} "
                    "positional arguments: count from the first one after the fixed arguments."
                )
            if not _may_trace.get():
                types = (jax.typeof(x).str_short() for x in jax.tree.leaves((args, kwargs)))
                raise RuntimeError(
                    f"freeze: jax.no_tracing is set, and nothing is compiled for {', '.join(types)}"
                    ": pad the arguments, or give these to compile first."
                )

        # Its cache keeps a program from being made again for the second guess.
        @jax.jit
        def program_for(*args: Any, **kwargs: Any) -> Program:
            check(args, kwargs)
            with weights.lock:
                return compiler.program_for(function, args, kwargs)

        @jax.jit
        def kept_for(*args: Any, **kwargs: Any) -> Program | None:
            check(args, kwargs)
            places = [i in donated.numbers for i in range(len(args))]
            prefix = places, {name: name in donated.names for name in kwargs}
            flags = jax.tree.leaves(jax.tree.broadcast(prefix, (list(args), kwargs)))
            with weights.lock:
                return cache.executable_for(function, args, kwargs, flags)

        def frozen(constants: Constants, /, *args: Any, **kwargs: Any) -> Any:
            program: Program = program_for.eval_shape(*args, **kwargs)
            if program.constants != constants.number:
                return program
            stored = [constants.arrays[place] for place in program.places]
            outputs = derivatives.refusing(program.run, stored, jax.tree.leaves((args, kwargs)))
            return Split.of(program.rebuild_result(outputs), tracing.is_array)

        numbers = [1 + place for place in donated.numbers]
        self._program_for, self._kept_for = program_for, kept_for
        self.jitted = jax.jit(frozen, donate_argnums=numbers, donate_argnames=donated.names)

    def call(self, args: Any, kwargs: Any) -> Any:
        if self.may_keep and (leaves := self._plain_leaves(args, kwargs)) is not None:  # noqa: SIM102
            if program := self._noted(self._kept_for(*args, **kwargs)):
                arrays = self._weights.constants[program.constants].arrays
                outputs = program.run(*[arrays[place] for place in program.places], *leaves)
                return program.rebuild_result(outputs)
        result = self.jitted(self._weights.constants[self.guess], *args, **kwargs)
        return self.finish(result, args, kwargs)

    def finish(self, result: Any, args: Any, kwargs: Any) -> Any:
        """The function's result, from what `jitted` gave for the guess."""
        if type(result) is Program:
            self.guess = result.constants
            result = self.jitted(self._weights.constants[result.constants], *args, **kwargs)
        return result.tree() if type(result) is Split else result

    def compile(self, args: Any, kwargs: Any) -> None:
        if self.may_keep and self._plain_leaves(args, kwargs) is not None:  # noqa: SIM102
            if self._noted(self._kept_for.eval_shape(*args, **kwargs)):
                self._kept_for.lower(*args, **kwargs).compile()
                return
        self.guess = number = self._program_for.eval_shape(*args, **kwargs).constants
        self.jitted.lower(self._weights.constants[number], *args, **kwargs).compile()

    def _plain_leaves(self, args: Any, kwargs: Any) -> list[Any] | None:
        """The arrays of a call that an executable can take, as it can none inside a trace."""
        leaves = jax.tree.leaves((args, kwargs))
        if _compat.is_staging() or any(isinstance(x, jax.core.Tracer) for x in leaves):
            return None
        return leaves if executables.may_take(leaves) else None

    def _noted(self, kept: Program | None) -> Program | None:
        """If its first program is not one to keep, a function does not pay for asking again."""
        self.may_keep = self._has_kept = self._has_kept or kept is not None
        return kept
