"""`@op`: turns a function into a JAX primitive with all of its rules."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir, partial_eval
from jax.interpreters.batching import fancy_primitive_batchers

from jprim import _compat
from jprim.core import checks, settings, tracing
from jprim.core.arguments import Arguments, unwrapped
from jprim.core.call import REGISTRY, Backward, Call, Definition, Hook, Kernel, avals_of
from jprim.core.rewrite import Rewrite
from jprim.lowering import choice, execution
from jprim.rules import abstract_eval, autodiff, batching, remat, sharding

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
H = TypeVar("H", bound=Hook)

_BUILT_IN_PACKAGE = "jprim.ops."


def register_rules(primitive: Primitive) -> None:
    """Gives a primitive its rules. The parameter `call` of its equations is a Call or a Rewrite."""

    def either(of_call: Hook, method: str) -> Hook:
        def rule(*args: Any, call: Call | Rewrite, **_: Any) -> Any:
            if isinstance(call, Rewrite):
                return getattr(call, method)(*args)
            return of_call(*args, call=call)

        return rule

    primitive.multiple_results = True
    primitive.def_impl(execution.run_eagerly)
    primitive.def_abstract_eval(abstract_eval.abstract_eval)
    ad.primitive_jvps[primitive] = either(autodiff.jvp, "jvp")
    ad.primitive_transposes[primitive] = either(autodiff.transpose, "transpose")
    fancy_primitive_batchers[primitive] = either(batching.batch, "batch")
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = remat.split
    _compat.have_checkify_enter(primitive)
    # One rule for all platforms: a second one would emit the op twice in a multi-platform export.
    mlir.register_lowering(primitive, execution.lower)


class _Binder:
    """Takes an op's arguments to one equation."""

    def __init__(self, definition: Definition, static: tuple[str, ...]) -> None:
        assert definition.body
        self.definition = definition
        self.signature = inspect.signature(definition.body)
        parameters = self.signature.parameters
        for name in static:
            checks.one_of(parameters, **{"a name in static": name})
        for parameter in parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                raise TypeError(f"the body takes **{parameter.name}: give each option a name.")
        keyword_only = (name for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY)
        self.option_names = frozenset((*static, *keyword_only))
        self.operand_names = tuple(name for name in parameters if name not in self.option_names)
        for name in definition.linear:
            checks.one_of(self.operand_names, **{"a name in linear": name})
        self.forget_traces()

    def forget_traces(self) -> None:
        def bind(arguments: Arguments, default_prng: str, *leaves: Any) -> Any:
            operands = sharding.varying_alike(leaves)
            call = tracing.trace_body(self.definition, arguments, avals_of(operands))
            return call.out_tree.unflatten(call.bind(*operands))

        # jit makes eager calls fast, and keeps one Call for each set of types, options and
        # contexts. Inlined, it leaves only the op's equation in a jaxpr.
        bind.__name__ = bind.__qualname__ = self.definition.name
        self._bind = jax.jit(bind, static_argnums=(0, 1), inline=_compat.INLINE)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments, leaves = Arguments.split(self.signature, self.option_names, args, kwargs)
        # This setting says what a raw key means, and jit leaves it out of its cache key.
        default_prng = settings.jax_flag("jax_default_prng_impl")
        try:
            return self._bind(arguments, default_prng, *leaves)
        except OverflowError as error:
            named = zip(arguments.leaf_names, leaves, strict=True)
            if not (integers := [f"{name} is {x}" for name, x in named if type(x) is int]):
                raise
            raise ValueError(
                f"{' and '.join(integers)}, too large for a JAX integer: pass a float."
            ) from error


class _KernelHost:
    """An op, or its gradient: something that kernels can compute."""

    def __init__(self, binder: _Binder, definition: Definition) -> None:
        self._binder = binder
        self._definition = definition

    @property
    def name(self) -> str:
        """The bare name. In a jaxpr the equation is `jprim.<name>`."""
        return self._definition.name

    @property
    def primitive(self) -> Primitive:
        """The JAX primitive, for a checkpoint policy or an interpreter to recognise."""
        return self._definition.primitive

    def __repr__(self) -> str:
        return f"<jprim op {self.name}>"

    @overload
    def def_kernel(
        self,
        fn: H,
        *,
        platform: str = ...,
        fits: Hook | None = ...,
        wins: Hook | None = ...,
        batch: Hook | None = ...,
        residuals: bool = ...,
        experimental: bool = ...,
    ) -> H: ...

    @overload
    def def_kernel(
        self,
        *,
        platform: str = ...,
        fits: Hook | None = ...,
        wins: Hook | None = ...,
        batch: Hook | None = ...,
        residuals: bool = ...,
        experimental: bool = ...,
    ) -> Callable[[H], H]: ...

    def def_kernel(
        self,
        fn: Hook | None = None,
        *,
        platform: str = "cpu",
        fits: Hook | None = None,
        wins: Hook | None = None,
        batch: Hook | None = None,
        residuals: bool = False,
        experimental: bool = False,
    ) -> Any:
        """Adds a faster way to compute this on one platform.

        Args:
            fn: A traceable function with the signature of the body (of the backward rule, for a
                gradient), such as one that calls `jax.ffi.ffi_call` or Pallas. It gets the operands
                as they are, not widened.
            platform: "cpu", "gpu", "cuda", "rocm" or "tpu".
            fits: Takes the same arguments, with ShapeDtypeStructs for arrays. Returns None if the
                kernel gives the right answer for them, or else the reason why not. If it
                has a keyword-only parameter `target`, that is given a `jprim.kernels.Target`.
            wins: Likewise, for whether the kernel is faster than the decomposition.
            batch: Lets the kernel run on each shard of a batch that is split across devices. Takes
                the arguments of the op's shape rule, for a gradient too. Returns the names of the
                operands whose first axis is the batch, or None if there is no such axis. Outputs
                without that axis, and the gradients of other operands, are summed over the shards.
            residuals: Whether the kernel takes part in `def_residuals`. That of an op then returns
                `(result, residuals)`, and that of a gradient is given `residuals=`.
            experimental: Whether only `implementation("experimental")` may choose it.
        """
        with checks.naming(self.name):
            checks.one_of(choice.PLATFORMS, platform=platform)
        details = platform, fits, wins, batch, residuals, experimental
        return self._add(self._definition.kernels, fn, *details)

    @overload
    def def_form(
        self,
        fn: H,
        *,
        platform: str | None = ...,
        fits: Hook | None = ...,
        residuals: bool = ...,
    ) -> H: ...

    @overload
    def def_form(
        self,
        *,
        platform: str | None = ...,
        fits: Hook | None = ...,
        residuals: bool = ...,
    ) -> Callable[[H], H]: ...

    def def_form(
        self,
        fn: Hook | None = None,
        *,
        platform: str | None = None,
        fits: Hook | None = None,
        residuals: bool = False,
    ) -> Any:
        """Adds a cheaper way to write this in `lax`, which runs where no kernel does.

        XLA fuses and shards a form as it does any other code. Exports and `decompose` keep the
        body. The arguments are those of `def_kernel`, and a `platform` of None is every one.
        """
        if platform is not None:
            with checks.naming(self.name):
                checks.one_of(choice.PLATFORMS, platform=platform)
        details = platform, fits, None, None, residuals, False
        return self._add(self._definition.forms, fn, *details)

    def _add(self, kernels: list[Kernel], fn: Hook | None, *details: Any) -> Any:
        if fn is None:
            return lambda fn: self._add(kernels, fn, *details)
        kernel = Kernel(fn, *details)
        if kernel.residuals and self._binder.definition.residuals is None:
            raise ValueError(f"{self.name}: residuals is True: call def_residuals first.")
        kernels.append(kernel)
        self._binder.forget_traces()
        return fn


class Op(_KernelHost, Generic[P, R]):
    """A function that stays one primitive under every JAX transformation. `op` makes one."""

    __name__: str
    __qualname__: str

    def __init__(self, binder: _Binder, fn: Callable[P, R], entry: Callable[..., R]) -> None:
        functools.update_wrapper(self, fn, updated=())
        super().__init__(binder, binder.definition)
        self._entry = entry
        if not binder.definition.is_private:
            REGISTRY[self.name] = self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        with checks.naming(self.name):
            return self._entry(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self.__module__, self.name)

    @property
    def grad(self) -> _KernelHost:
        """The op `<name>_grad`, whose `def_kernel` adds a kernel for the backward rule."""
        if self._definition.backward is None:
            raise AttributeError(
                f"{self.name}: a gradient kernel stands in for a backward rule: "
                "call def_backward first."
            )
        return _KernelHost(self._binder, self._definition.derived("grad"))

    def def_shape(self, rule: H) -> H:
        """Sets the rule that checks the arguments and says what the op returns.

        Args:
            rule: Has the body's signature, with ShapeDtypeStructs in and out. The op's name is put
                in front of the message of any TypeError, ValueError or IndexError that it raises.
        """
        self._definition.shape_rule = rule
        self._binder.forget_traces()
        return rule

    @overload
    def def_backward(self, rule: H, *, saves: Iterable[str] | None = ...) -> H: ...

    @overload
    def def_backward(self, *, saves: Iterable[str] | None = ...) -> Callable[[H], H]: ...

    def def_backward(self, rule: Hook | None = None, *, saves: Iterable[str] | None = None) -> Any:
        """Sets how reverse mode computes gradients. Forward mode differentiates the body.

        Args:
            rule: Called as `rule(grad, <the body's arguments>, needs=..., <saved outputs>)`. `grad`
                has the structure of the op's result, with None for integer outputs, and `needs` is
                the set of operands whose gradient is wanted. It returns a dict from operand names
                to gradients. A needed operand that it omits is differentiated through the body.
            saves: What the rule reads, by default every operand. An operand that is not named
                arrives as a ShapeDtypeStruct. "output" names the whole result; a field names one
                part of a result that is a named tuple or a dict.
        """
        if rule is None:
            return functools.partial(self.def_backward, saves=saves)
        names = self._binder.operand_names if saves is None else _names(saves)
        self._definition.backward = Backward(rule, names)
        self._binder.forget_traces()
        return rule

    def def_residuals(self, rule: H) -> H:
        """Defines values that this op's kernels and forms can save for those of its gradient.

        They are hidden from the op's result, from the backward rule and from exports.

        Args:
            rule: Has the body's signature, and returns a pytree of arrays, or None. It runs where a
                gradient wants the values, and what computed the op did not save them.
        """
        if "residuals" in self._binder.signature.parameters:
            raise ValueError(
                f"{self.name}: the body has a parameter named residuals, which is how a gradient's "
                "kernel is given these values: rename it."
            )
        self._definition.residuals = rule
        self._binder.forget_traces()
        return rule

    def def_cost(self, rule: H) -> H:
        """Sets what `explain` counts, in place of one operation for each element of the body.

        Args:
            rule: Called as `rule(result, <the shape rule's arguments>)`, with ShapeDtypeStructs.
                Returns a `jprim.Cost`. Products and convolutions are counted from the body.
        """
        self._definition.cost = rule
        return rule

    def def_fold(self, rule: H) -> H:
        """Says when vmap of this op is the op itself, on operands with one more leading axis.

        vmap works without this. With it, kernels see the whole batch, and the gradient of a shared
        weight is never computed example by example.

        Args:
            rule: Called as `rule(mapped, <the shape rule's arguments>)`, where `mapped` is the set
                of operands that have the new axis. Returns a dict of the options that change, or
                None if the op cannot take the axis.
        """
        self._definition.fold = rule
        self._binder.forget_traces()
        return rule

    def def_front(self, front: Callable[Q, S]) -> "Op[Q, S]":
        """Returns this op with `front`, a function that calls it, as its public signature.

        The front sees the caller's own values, before they become JAX arrays. It is the place to
        check concrete data, and to hide an output that only the backward rule needs.
        """

        def entry(*args: Any, **kwargs: Any) -> S:
            return front(*map(unwrapped, args), **{k: unwrapped(v) for k, v in kwargs.items()})

        return Op(self._binder, front, entry)


@overload
def op(
    fn: Callable[P, R],
    *,
    name: str | None = ...,
    static: Iterable[str] = ...,
    widen: bool = ...,
    linear: Iterable[str] = ...,
) -> Op[P, R]: ...


@overload
def op(
    *,
    name: str | None = ...,
    static: Iterable[str] = ...,
    widen: bool = ...,
    linear: Iterable[str] = ...,
) -> Callable[[Callable[P, R]], Op[P, R]]: ...


def op(
    fn: Callable[P, R] | None = None,
    *,
    name: str | None = None,
    static: Iterable[str] = (),
    widen: bool = True,
    linear: Iterable[str] = (),
) -> Any:
    """Makes a function one JAX primitive, whose decomposition is the function's body.

    Shapes, derivatives, transposition, batching and sharding are derived from the body.

    Args:
        fn: The body. Its keyword-only parameters are options: hashable values that are fixed at
            trace time. The others are operands: pytrees of arrays, with None for an absent one.
        name: By default `<module>.<function>`. Defining a name again replaces the op.
        static: Positional parameters that are options too.
        widen: Whether half-precision operands are computed in float32, and the result rounded once.
        linear: Operands that the op is linear in although its body reads their values, say to keep
            out a NaN. Only such a body needs this for `jax.linear_transpose`.

    >>> import jax, jax.numpy as jnp
    >>> @op(name="softplus")
    ... def softplus(x, *, beta=1.0):
    ...     return jnp.logaddexp(beta * x, 0) / beta
    >>> [eqn.primitive.name for eqn in jax.make_jaxpr(jax.grad(softplus))(1.0).eqns]
    ['jprim.softplus', 'jprim.softplus_grad']
    """
    if fn is None:
        return functools.partial(op, name=name, static=static, widen=widen, linear=linear)
    if not callable(fn):
        raise TypeError(f"op: fn is {fn!r}, but must be a function. Give a name as op(name=...).")
    if name is None:
        name = fn.__name__ if _is_built_in(fn) else f"{fn.__module__}.{fn.__name__}"
    if not (isinstance(name, str) and name):
        raise ValueError(f"op: name is {name!r}, but must be a string that is not empty.")
    if _is_built_in(REGISTRY.get(name)) and not _is_built_in(fn):
        raise ValueError(f"op: name is {name!r}, which is a built-in op: choose another name.")
    with checks.naming(name):
        definition = Definition(name, register_rules, fn, widen, _names(linear))
        binder = _Binder(definition, _names(static))
    return Op(binder, fn, binder)


def private_op(fn: Callable[P, R]) -> Op[P, R]:
    """Makes an op that only jprim's passes call. It is not listed, and exports hold its body."""
    definition = Definition(fn.__name__, register_rules, fn, widen=False, is_private=True)
    binder = _Binder(definition, ())
    return Op(binder, fn, binder)


def _names(names: Iterable[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _is_built_in(fn: Any) -> bool:
    return (getattr(fn, "__module__", None) or "").startswith(_BUILT_IN_PACKAGE)


def _look_up(module: str, name: str) -> Op[..., Any]:
    """Unpickles an op. A copy would be a primitive that JAX has no rules for."""
    if name not in REGISTRY:
        importlib.import_module(module)
    if name not in REGISTRY:
        raise LookupError(
            f"op {name} is not defined: define it before unpickling what refers to it."
        )
    return REGISTRY[name]
