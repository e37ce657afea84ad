"""The record of an op, its primitive, and the registry."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import jax
from jax.extend.core import Primitive

from jprim.core import settings
from jprim.core.checks import Spec
from jprim.core.jaxprs import Aval, Equation, Jaxpr

Hook: TypeAlias = Callable[..., Any]
Flags: TypeAlias = tuple[bool, ...]
T = TypeVar("T")


class Kernel(NamedTuple):
    """Another way to compute an op: a kernel, or a form in `lax`. None is every platform."""

    fn: Hook
    platform: str | None
    fits: Hook | None
    wins: Hook | None = None
    batch: Hook | None = None
    residuals: bool = False
    experimental: bool = False

    @property
    def is_built_in(self) -> bool:
        fn = self.fn.func if isinstance(self.fn, functools.partial) else self.fn
        return (getattr(fn, "__module__", None) or "").startswith("jprim.")


class Backward(NamedTuple):
    rule: Hook
    saves: tuple[str, ...]


class Cost(NamedTuple):
    """What `explain` counts for one call of an op, beside its matrix products and convolutions.

    Attributes:
        flops: The operations in the op's textbook formula. A function such as exp is one.
        gradient_flops: Those in its derivative.
        bytes: What it reads and writes, if that is not all of its operands and outputs.
    """

    flops: Any
    gradient_flops: Any
    bytes: Any = None


@dataclasses.dataclass(eq=False, repr=False)
class Definition:
    """An op's primitive and what its author has said about it.

    Derivatives are ops too, with a `parent` and no body: `<op>_jvp`, `<op>_grad`, `<op>_transpose`.
    """

    name: str
    register_rules: Callable[[Primitive], None]
    body: Hook | None = None
    widen: bool = True
    linear: tuple[str, ...] = ()
    is_private: bool = False
    # Whether XLA calls a routine for it on a CPU, so that a kernel parts no fusion.
    replaces_a_call: bool = False
    # Like a kernel's `wins`, but against a user's own equations. `size` is the default answer.
    beats_plain_jax: Hook | None = None
    parent: "Definition | None" = None
    shape_rule: Hook | None = None
    backward: Backward | None = None
    fold: Hook | None = None
    residuals: Hook | None = None
    cost: Hook | None = None
    kernels: list[Kernel] = dataclasses.field(default_factory=list)
    forms: list[Kernel] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.primitive = Primitive(f"jprim.{self.name}")
        self.register_rules(self.primitive)
        self._derived: dict[str, Definition] = {}

    def derived(self, suffix: str) -> "Definition":
        if suffix not in self._derived:
            child = Definition(f"{self.name}_{suffix}", self.register_rules, parent=self)
            self._derived.setdefault(suffix, child)
        return self._derived[suffix]

    def lineage(self) -> list[str]:
        """This op's name, and those of the ops that it is a derivative of."""
        return [self.name, *(self.parent.lineage() if self.parent else ())]


DERIVED_SUFFIXES = ("jvp", "grad", "transpose")

# The callable that users hold for each op, by name.
REGISTRY: dict[str, Any] = {}


def list_ops() -> list[str]:
    """The names of all defined ops, built-in and users', in alphabetical order.

    >>> "layer_norm" in list_ops()
    True
    """
    return sorted(REGISTRY)


class Convention(Protocol):
    """How hooks are called on the flat operands of an equation."""

    def apply(self, hook: Hook, leaves: Sequence[Any]) -> Any:
        """Calls `hook` with the op's signature."""

    def collect(self, result: Any) -> Any:
        """Turns what a body, rule or kernel returned into the pytree of the equation's outputs."""


class Mapped(NamedTuple):
    """A call is `example` under vmap, with the `flags` operands mapped along their first axis."""

    example: "Call"
    flags: Flags

    @property
    def in_axes(self) -> tuple[int | None, ...]:
        return tuple(0 if flag else None for flag in self.flags)


class Source(NamedTuple):
    """One of a call's arrays, counting operands and then outputs; or its tangent or cotangent."""

    position: int
    is_differential: bool


class Derivation(NamedTuple):
    """A call is a derivative of `primal`. `sources` says what its operands and outputs are."""

    primal: "Call"
    sources: tuple[Source, ...]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Call:
    """An op applied to operands of known types. It is the one parameter of every jprim equation.

    Calls compare by identity. Equal calls are made once and reused, so that JAX's caches hit
    when a model repeats a layer.
    """

    op: Definition
    decomposition: Callable[..., Sequence[Any]]
    in_avals: tuple[Aval, ...]
    out_avals: tuple[Aval, ...]
    out_tree: Any
    settings: settings.Settings
    traced: Jaxpr | None = None
    convention: Convention | None = None
    mapped: Mapped | None = None
    # On `op_jvp`: which of the primal's operands have a tangent.
    perturbed: Flags | None = None
    derivation: Derivation | None = None
    # On a call that saves residuals, as further outputs: the call that does not, and their pytree.
    plain: "Call | None" = None
    residual_tree: Any = None
    _memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        if self.mapped:
            return f"vmap{self.mapped.example!r}"
        return f"({self.convention or ''})"

    @property
    def specs(self) -> list[Spec]:
        return [spec_of(aval) for aval in self.in_avals]

    @property
    def avals(self) -> tuple[Aval, ...]:
        return (*self.in_avals, *self.out_avals)

    @property
    def example(self) -> "Call":
        """This call without its vmap levels."""
        return self.mapped.example.example if self.mapped else self

    @property
    def original(self) -> "Call":
        """The call of the op itself that this one is a vmap or a derivative of."""
        derivation = self.example.derivation
        return derivation.primal.original if derivation else self.example

    @property
    def hidden(self) -> Flags:
        """For each operand and output, whether it is a residual, which users do not see."""
        if self.mapped:
            return self.mapped.example.hidden
        if self.derivation:
            hidden = self.derivation.primal.hidden
            return tuple(hidden[source.position] for source in self.derivation.sources)
        shown = len(self.in_avals) + self.out_tree.num_leaves
        return tuple(position >= shown for position in range(len(self.avals)))

    def result_in(self, outputs: Sequence[Any]) -> Any:
        """The op's result, from the equation's outputs."""
        return self.out_tree.unflatten(outputs[: self.out_tree.num_leaves])

    def residuals_in(self, leaves: Sequence[Any]) -> Any:
        """The residuals, from arrays that end with them. None if the call saves none."""
        tree = self.residual_tree
        return None if tree is None else tree.unflatten(leaves[-tree.num_leaves :])

    def operand_sources(self, flags: Flags, *, differential: bool = False) -> list[Source]:
        return [Source(i, differential) for i, flag in enumerate(flags) if flag]

    def output_sources(self, flags: Flags, *, differential: bool = False) -> list[Source]:
        return [Source(i, differential) for i, flag in enumerate(flags, len(self.in_avals)) if flag]

    @property
    def jaxpr(self) -> Jaxpr:
        """The decomposition, traced."""
        return self.traced or self.memoized(
            "jaxpr", lambda: jax.make_jaxpr(self.expand)(*self.in_avals)
        )

    def memoized(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo.setdefault(key, make())
        return self._memo[key]

    def expand(self, *leaves: Any) -> list[Any]:
        """Computes the outputs with `lax`."""
        with self.settings.restored():
            return list(self.decomposition(*leaves))

    def bind(self, *leaves: Any) -> list[Any]:
        """Computes the outputs with one equation."""
        should_expand = settings.expanding.value
        if should_expand and should_expand(self):
            return self.expand(*leaves)
        return list(self.op.primitive.bind(*leaves, call=self))


def call_of(equation: Equation) -> Call | None:
    call = equation.params.get("call")
    return call if isinstance(call, Call) else None


def spec_of(aval: Aval) -> Spec:
    return Spec(aval.shape, aval.dtype, weak_type=aval.weak_type)


def avals_of(leaves: Iterable[Any]) -> tuple[Aval, ...]:
    return tuple(map(jax.typeof, leaves))


def pick(items: Iterable[T], flags: Iterable[bool]) -> list[T]:
    """The flagged items."""
    return [item for item, flag in zip(items, flags, strict=True) if flag]


def spread(
    picked: Iterable[Any], flags: Sequence[bool], rest: Sequence[Any] | None = None
) -> list[Any]:
    """Undoes `pick`. Unflagged places are filled from the same place in `rest`, or with None."""
    items = iter(picked)
    fill = [None] * len(flags) if rest is None else rest
    return [next(items) if flag else other for flag, other in zip(flags, fill, strict=True)]
