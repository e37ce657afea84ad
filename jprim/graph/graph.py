"""A jaxpr as a dataflow graph, in which equations that compute nothing can be seen through."""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jprim import _compat
from jprim.core.jaxprs import Aval, Equation, Jaxpr
from jprim.graph import equations

# The types that ops are raised in.
FLOATS = frozenset(map(np.dtype, (jnp.bfloat16, np.float16, np.float32, np.float64)))

_LAYOUTS = frozenset({"broadcast_in_dim", "copy", "reshape", "squeeze", "transpose"})
_KEEP_A_CONSTANT = _LAYOUTS | {
    "convert_element_type",
    "dynamic_slice",
    "pvary",
    "reshard",
    "slice",
    "stop_gradient",
}
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "div": np.divide,
    "gt": np.greater,
    "lt": np.less,
    "mul": np.multiply,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "sub": np.subtract,
}
# A constant that leaves the other operand as it is, and the places where it does.
_NEUTRAL = {
    "add": (0, (0, 1)),
    "and": (True, (0, 1)),
    "div": (1, (1,)),
    "max": (-np.inf, (0, 1)),
    "mul": (1, (0, 1)),
    "sub": (0, (1,)),
}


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
        callers: The inlined jit equations around it.
        depth: The length of the longest chain of computations that ends with it.
        is_hidden: Whether it lies inside another node, and is there only to be matched.
        run: Computes the outputs in the equation's place.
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
    run: Callable[..., Sequence[Any]] | None = None

    @property
    def params(self) -> dict[str, Any]:
        return self.equation.params

    @property
    def operation(self) -> Hashable:
        """Equal for two nodes that do the same to their inputs."""
        return self.kind, self.equation.primitive, equations.comparable_params(self.equation)

    def inputs_that_matter(self) -> list[Value]:
        """All but the branch that a select with a constant condition does not take."""
        if self.kind != "select_n" or (taken := self.outputs[0].source) is None:
            return self.inputs
        return [self.inputs[0], taken]


class Graph:
    """A jaxpr's equations in order, with those of its plain jit calls in line.

    Args:
        constants: What is known of the first inputs: the `constant` of each, or None.
        keeps_jits: Whether only the jit calls of JAX's own functions are put in line.

    Attributes:
        kinds: Those of its nodes, and the primitives of the ops that are raised in it.
    """

    def __init__(
        self, jaxpr: Jaxpr, constants: Sequence[Any] = (), keeps_jits: bool = False
    ) -> None:
        self.nodes: list[Node] = []
        self.kinds: set[str] = set()
        self._keeps_jits = keeps_jits
        self.inputs = [Value(variable.aval) for variable in _compat.opened(jaxpr).invars]
        for value, constant in zip(self.inputs, constants, strict=False):
            value.constant = constant
        self.outputs = self._add_jaxpr(jaxpr, self.inputs, (), is_hidden=False)
        end = Node("return", None, self.outputs, len(self.nodes), is_live=True)
        for node in (*self.nodes, end):
            for value in node.inputs:
                value.users.append(node)
        for node in self.live_nodes():
            node.is_live = True

    def live_nodes(self) -> set[Node]:
        roots = [node for node in self.nodes if _may_have_effects(node)]
        return ancestors([*roots, *(value.node for value in self.outputs if value.node)])

    def schedule(self) -> list[Node]:
        """The live nodes, replacements included, each after those that it needs."""
        pending, order = self.live_nodes(), []
        stack = [x for node in self.nodes for x in (node, *(v.node for v in node.outputs)) if x][
            ::-1
        ]
        while stack:
            node = stack.pop()
            if node in pending:
                # An op that provides a value early needs its other operands early too.
                if needed := [x.node for x in node.inputs if x.node in pending]:
                    stack += [node, *needed[::-1]]
                else:
                    pending.remove(node)
                    order.append(node)
        return order

    def _add_jaxpr(
        self, jaxpr: Jaxpr, inputs: Sequence[Value], callers: tuple[Equation, ...], is_hidden: bool
    ) -> list[Value]:
        body = _compat.opened(jaxpr)
        values = dict(zip(body.invars, inputs, strict=True))
        for variable, array in zip(body.constvars, _compat.constants(jaxpr), strict=True):
            values[variable] = _given(variable.aval, array)

        def read(atom: Any) -> Value:
            return _given(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in body.eqns:
            operands = [read(atom) for atom in equation.invars]
            if self._inlines(equation):
                inner = equation.params["jaxpr"]
                outputs = self._add_jaxpr(inner, operands, (*callers, equation), is_hidden)
            else:
                outputs = self._add_node(equation, operands, callers, is_hidden)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in body.outvars]

    def _inlines(self, equation: Equation) -> bool:
        if equation.primitive.name == equations.REGION:
            return True
        return equations.is_plain_jit(equation) and (
            not self._keeps_jits or equations.is_jaxs_own_jit(equation)
        )

    def _add_node(
        self,
        equation: Equation,
        inputs: list[Value],
        callers: tuple[Equation, ...],
        is_hidden: bool,
    ) -> list[Value]:
        node = Node(_kind(equation, inputs), equation, inputs, len(self.nodes), callers)
        node.outputs = [Value(variable.aval, node) for variable in equation.outvars]
        node.is_hidden = is_hidden
        self.kinds.add(node.kind)
        node.depth = 1 + max((x.base.node.depth for x in inputs if x.base.node), default=0)
        if len(node.outputs) == 1:
            (output,) = node.outputs
            output.constant = _constant(node, output.dtype)
            # Any other custom derivative stays shut, for its rule may differ from an op's.
            if body := equations.transparent_body(equation):
                (output.source,) = self._add_jaxpr(body, inputs, callers, is_hidden=True)
            elif output.constant is None:
                output.source = _source(node, output)
            if output.source:
                output.base = output.source.base
        if not is_hidden:
            self.nodes.append(node)
        return node.outputs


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


def rounded(number: Any, dtype: Any) -> Any:
    with np.errstate(all="ignore"):
        return np.asarray(number).astype(dtype)[()]


def holds(wide: Any, narrow: Any) -> bool:
    """Whether the float type `wide` has every value of `narrow`."""
    return bool(wide == narrow or wide.itemsize > narrow.itemsize)


def _is_number_type(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and (dtype in FLOATS or dtype.kind in "biu")


def _given(aval: Aval, array: Any) -> Value:
    value = Value(aval, given=array)
    is_readable = isinstance(array, (int, float)) or not (
        isinstance(array, jax.core.Tracer) or _is_reference(aval)
    )
    if is_readable and _is_number_type(value.dtype) and value.shape == ():
        value.constant = rounded(array, value.dtype)
    return value


def _kind(equation: Equation, inputs: Sequence[Value]) -> str:
    name = equation.primitive.name
    # vmap turns a collective into a sum along an axis of the array.
    if name == "psum" and len(inputs) == 1 and equations.is_positional_sum(equation):
        return "reduce_sum"
    if name == "gather" and equations.is_pick(equation):
        return "pick"
    return "mean" if name in ("div", "mul") and _is_mean(name, inputs) else name


def _is_mean(name: str, inputs: Sequence[Value]) -> bool:
    total, number = inputs if name == "div" or inputs[0].constant is None else inputs[::-1]
    if number.constant is None or total.base.node is None or total.base.kind != "reduce_sum":
        return False
    node = total.base.node
    count = math.prod(node.inputs[0].shape[axis] for axis in node.params["axes"])
    if not isinstance(count, int) or count == 0:
        return False
    return bool(number.constant == rounded(count if name == "div" else 1 / count, number.dtype))


def _constant(node: Node, dtype: Any) -> Any:
    numbers = [value.constant for value in node.inputs]
    if not numbers or any(number is None for number in numbers) or not _is_number_type(dtype):
        return None
    if node.kind in _KEEP_A_CONSTANT:
        # NumPy and XLA disagree on a float that is out of an integer's range.
        is_truncated = node.inputs[0].dtype in FLOATS and dtype.kind in "iu"
        return None if is_truncated and numbers[0] not in (0, 1) else rounded(numbers[0], dtype)
    if node.kind == "select_n":
        return numbers[1 + int(numbers[0])] if isinstance(numbers[0], np.bool_) else None
    if node.kind in _FOLDS and (node.inputs[0].dtype in FLOATS or node.kind in ("add", "lt")):
        with np.errstate(all="ignore"):
            return rounded(_FOLDS[node.kind](*numbers), dtype)
    return None


def _source(node: Node, output: Value) -> Value | None:
    kind, inputs = node.kind, node.inputs
    if kind in _LAYOUTS:
        is_permuted = kind == "reshape" and node.params["dimensions"] is not None
        return None if is_permuted else inputs[0]
    if kind == "gather" and inputs[1].constant == 0 and _only_drops_ones(node):
        return inputs[0]
    if kind == "convert_element_type" and {inputs[0].dtype, output.dtype} <= FLOATS:
        return inputs[0]
    # A checkpoint marks what it saves by rounding that to its own type.
    if kind == "reduce_precision" and output.dtype in FLOATS:
        limits, bits = jnp.finfo(output.dtype), node.params
        is_exact = (bits["exponent_bits"], bits["mantissa_bits"]) == (limits.nexp, limits.nmant)
        return inputs[0] if is_exact else None
    # The transpose of pvary is a sum across devices, but a mask has no gradient.
    if kind == "pvary" and output.dtype == np.bool_:
        return inputs[0]
    if kind == "select_n" and isinstance(inputs[0].constant, np.bool_):
        return inputs[1 + int(inputs[0].constant)]
    if kind == "dot_general" and not node.params["dimension_numbers"][0][0]:
        # Nothing is summed, so this is a product of elements.
        is_cast = any(x.constant is None and x.dtype != output.dtype for x in inputs)
        kind = kind if is_cast else "mul"
    if kind in _NEUTRAL and (output.dtype == np.bool_ if kind == "and" else output.dtype in FLOATS):
        neutral, places = _NEUTRAL[kind]
        for place in places:
            if inputs[place].constant == neutral:
                return inputs[1 - place]
    return None


def _is_reference(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def _only_drops_ones(gather: Node) -> bool:
    """Whether a gather at index 0 gives its whole operand, as `take(0)` on an axis of 1 does."""
    operand, indices = gather.inputs
    return gather.params["slice_sizes"] == operand.shape and math.prod(indices.shape[:-1]) == 1


def replace(
    old: Node | None, run: Callable[..., Any], inputs: list[Value], outputs: list[Value]
) -> None:
    """Has `run` compute `outputs`, in the context of an old node."""
    assert old
    node = Node("raised", old.equation, inputs, old.position, old.callers, outputs, run=run)
    for value in outputs:
        value.node = node


def _may_have_effects(node: Node) -> bool:
    # A hijax primitive need not declare that it writes to a reference.
    return bool(node.equation.effects) or any(_is_reference(value.aval) for value in node.inputs)
