"""The values and the nodes of a graph."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from jprim.core.jaxprs import Aval, Equation
from jprim.graph import equations


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Value:
    """An array in a graph.

    Attributes:
        node: What computes it. Inputs, literals and closed-over arrays have none.
        given: The literal or closed-over array.
        constant: The NumPy scalar that every element is known to be.
        source: If this is a view, what it shows: the same numbers, in another layout or type.
        base: The end of the chain of sources, which is the value itself if it is no view.
    """

    aval: Aval
    node: "Node | None" = None
    given: Any = None
    constant: Any = None
    source: "Value | None" = None
    base: "Value" = dataclasses.field(init=False)
    users: list["Node"] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        self.base = self

    @property
    def shape(self) -> tuple[Any, ...]:
        return self.aval.shape

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def bytes(self) -> Any:
        return self.aval.size * self.aval.dtype.itemsize

    @property
    def kind(self) -> str | None:
        return self.node.kind if self.node else None

    @property
    def position(self) -> int:
        return self.node.position if self.node else -1

    @property
    def live_users(self) -> list["Node"]:
        return [user for user in self.users if user.is_live]

    def views(self) -> list["Value"]:
        """This value, its source, and so on down to its base."""
        chain = [self]
        while source := chain[-1].source:
            chain.append(source)
        return chain


@dataclasses.dataclass(eq=False, slots=True, repr=False)
class Node:
    """An equation in a graph.

    Attributes:
        kind: The primitive's name, but "mean" for the division that turns a sum into one, and
            "pick" for a gather of one element from each row.
        callers: The equations that it was inlined from, the outermost first.
        depth: The length of the longest chain of computations that ends with it.
        is_hidden: Whether it lies inside another node, and is there only to be matched.
    """

    kind: str
    equation: Equation
    inputs: list[Value]
    position: int
    callers: tuple[Equation, ...] = ()
    outputs: list[Value] = dataclasses.field(default_factory=list)
    depth: int = 0
    is_hidden: bool = False
    is_live: bool = False

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def origin(self) -> Equation:
        """The equation that has its line. JAX traces its own functions only once."""
        return next(filter(equations.hides_its_lines, self.callers), self.equation)

    @property
    def operation(self) -> Hashable:
        """Equal for two nodes that do the same to their inputs."""
        return self.kind, self.equation.primitive, equations.comparable_params(self.equation)

    def inputs_that_matter(self) -> list[Value]:
        """All but the branch that a select with a constant condition does not take."""
        if self.kind != "select_n" or (taken := self.outputs[0].source) is None:
            return self.inputs
        return [self.inputs[0], taken]


def ancestors(
    nodes: Iterable[Node],
    stops: Iterable[Value] = (),
    inputs_of: Callable[[Node], list[Value]] = lambda node: node.inputs,
) -> set[Node]:
    """`nodes`, and all that they need, short of `stops`."""
    found, stops = set(nodes), set(stops)
    pending = list(found)
    while pending:
        for value in inputs_of(pending.pop()):
            if value.node and value.node not in found and value not in stops:
                found.add(value.node)
                pending.append(value.node)
    return found


def descendants(values: Iterable[Value], nodes: Iterable[Node]) -> set[Value]:
    """`values`, and all that `nodes`, which are in order, compute from them."""
    found = set(values)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
