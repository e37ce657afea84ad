"""A jaxpr as a dataflow graph, which can be edited, run and printed."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import source_info_util
from jax.extend.core import Literal

from jprim import _compat
from jprim.core import jaxprs
from jprim.core.jaxprs import Aval, Equation, Jaxpr
from jprim.graph import equations, evaluation, printing, views
from jprim.graph.nodes import Node, Value, ancestors

# Says whether a call's body takes its place.
Inlines: TypeAlias = Callable[[Equation], bool]


class Graph:
    """A jaxpr's equations in order. Calling it evaluates them.

    A pass looks through `nodes`, records its changes with `splice`, and returns `edited()`.

    Args:
        constants: What is known of the first inputs: the `constant` of each, or None.
    """

    def __init__(
        self,
        jaxpr: Jaxpr | None = None,
        constants: Sequence[Any] = (),
        inlines: Inlines = equations.is_plain_call,
    ) -> None:
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self._added: list[Node] = []
        self._replaced: dict[Value, Value] = {}
        self._removed: set[Node] = set()
        if jaxpr is not None:
            self.inputs = [Value(variable.aval) for variable in _compat.opened(jaxpr).invars]
            for value, constant in zip(self.inputs, constants, strict=False):
                value.constant = constant
            self._end_with(_Builder(self.nodes, inlines).add_jaxpr(jaxpr, self.inputs, ()))

    def __call__(self, *inputs: Any, rebind: evaluation.Rebind = evaluation.as_written) -> Any:
        return evaluation.evaluate(self.live_nodes, self.inputs, self.outputs, inputs, rebind)

    def __str__(self) -> str:
        return printing.text(self.live_nodes, self.inputs, self.outputs)

    @property
    def live_nodes(self) -> list[Node]:
        return [node for node in self.nodes if node.is_live]

    @functools.cached_property
    def kinds(self) -> set[str]:
        """Those of its nodes, the hidden ones included."""
        return {node.kind for node in self.with_hidden_nodes()}

    def with_hidden_nodes(self) -> set[Node]:
        shown = (y.source for node in self.nodes for y in node.outputs if y.source)
        return ancestors([*self.nodes, *(x.node for x in shown if x.node)])

    def jaxpr(self) -> Jaxpr:
        return jax.make_jaxpr(self.__call__)(*(x.aval for x in self.inputs))

    def add(self, fn: Callable[..., Sequence[Any]], inputs: Sequence[Value], at: Node) -> list[Any]:
        """Traces `fn` on `inputs` into new nodes, in the place and context of `at`."""
        traceback = at.equation.source_info.traceback
        with at.equation.ctx.manager, source_info_util.user_context(traceback):
            jaxpr = jax.make_jaxpr(fn)(*(x.aval for x in inputs))
        return self.inline(jaxpr, inputs, at)

    def inline(self, jaxpr: Jaxpr, inputs: Sequence[Value], at: Node) -> list[Value]:
        """Like `add`, for a function that is traced already."""
        builder = _Builder(self._added, equations.is_jaxs_own_jit, at.position)
        return builder.add_jaxpr(jaxpr, inputs, (*at.callers, at.equation))

    def replace(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        """Has the users of each old value read the new one."""
        self._replaced.update((x, y) for x, y in zip(old, new, strict=True) if x is not y)

    def splice(self, fn: Callable[..., Sequence[Any]], inputs: Sequence[Value], node: Node) -> None:
        """Puts `fn(*inputs)` in the place of `node`. What only that needed goes too."""

        def typed_alike(*arrays: Any) -> list[Any]:
            return list(map(jaxprs.as_weak_as, fn(*arrays), (y.aval for y in node.outputs)))

        self.remove(node, self.add(typed_alike, inputs, node))

    def remove(self, node: Node, outputs: Sequence[Value]) -> None:
        """Drops a node, with any effects that it has. Its users read `outputs`."""
        self.replace(node.outputs, outputs)
        self._removed.add(node)

    def append(self, equation: Equation, inputs: list[Value]) -> list[Value]:
        """Adds a node at the end, for a graph that is built up and not edited."""
        outputs = _Builder(self.nodes, equations.is_plain_jit).add_node(equation, inputs, ())
        for value in inputs:
            value.users.append(self.nodes[-1])
        return outputs

    def edited(self) -> "Graph":
        """A graph with the recorded changes and no dead nodes, or this one if there are none."""
        if not (self._replaced or self._removed):
            return self
        kept = (x for x in (*self.nodes, *self._added) if x not in self._removed)
        effects = [node for node in kept if _may_have_effects(node)]
        return _copied(self.inputs, self.outputs, effects, self._current)

    def part(
        self, inputs: Sequence[Value], outputs: Sequence[Value], with_effects: bool = False
    ) -> "Graph":
        """A graph of the nodes that compute `outputs` from `inputs`."""
        effects = filter(_may_have_effects, self.nodes if with_effects else ())
        return _copied(inputs, outputs, effects, lambda x: x)

    def _current(self, value: Value) -> Value:
        while value in self._replaced:
            value = self._replaced[value]
        return value

    def _end_with(self, outputs: list[Value]) -> None:
        self.outputs = outputs
        end = Node("return", None, outputs, len(self.nodes), is_live=True)
        for node in (*self.nodes, end):
            for value in node.inputs:
                value.users.append(node)
        roots = [node for node in self.nodes if _may_have_effects(node)]
        for node in ancestors([*roots, *(value.node for value in outputs if value.node)]):
            node.is_live = True


class _Builder:
    """Appends nodes to a list, at their own positions or else all at one."""

    def __init__(self, nodes: list[Node], inlines: Inlines, position: int | None = None) -> None:
        self.nodes, self.inlines, self.position = nodes, inlines, position

    def add_jaxpr(
        self, jaxpr: Jaxpr, inputs: Sequence[Value], callers: Any, is_hidden: bool = False
    ) -> list[Value]:
        body = _compat.opened(jaxpr)
        values = dict(zip(body.invars, inputs, strict=True))
        for variable, array in zip(body.constvars, _compat.constants(jaxpr), strict=True):
            values[variable] = views.given(variable.aval, array)

        def read(atom: Any) -> Value:
            return views.given(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in body.eqns:
            operands = [read(atom) for atom in equation.invars]
            inlines = equations.is_plain_jit if is_hidden else self.inlines
            if inlines(equation) and not equations.is_whole_function(equation):
                inner = equations.body_of(equation)
                outputs = self.add_jaxpr(inner, operands, (*callers, equation), is_hidden)
            else:
                outputs = self.add_node(equation, operands, callers, is_hidden)
            values.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in body.outvars]

    def add_node(
        self, equation: Equation, inputs: list[Value], callers: Any, is_hidden: bool = False
    ) -> list[Value]:
        position = len(self.nodes) if self.position is None else self.position
        node = Node(views.kind_of(equation, inputs), equation, inputs, position, callers)
        node.outputs = [Value(variable.aval, node) for variable in equation.outvars]
        node.is_hidden = is_hidden
        node.depth = 1 + max((x.base.node.depth for x in inputs if x.base.node), default=0)
        if len(node.outputs) == 1:
            (output,) = node.outputs
            output.constant = views.constant_of(node, output.dtype)
            # Any other custom derivative stays shut, for its rule may differ from an op's.
            if body := equations.transparent_body(equation):
                (output.source,) = self.add_jaxpr(body, inputs, callers, is_hidden=True)
            elif output.constant is None:
                output.source = views.source_of(node, output)
            if output.source:
                output.base = output.source.base
        if not is_hidden:
            self.nodes.append(node)
        return node.outputs


def _copied(
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    effects: Iterable[Node],
    current: Callable[[Value], Value],
) -> Graph:
    """The nodes that `outputs` and `effects` need, in their old order where that still works."""
    graph = Graph()
    graph.inputs = [Value(x.aval, constant=x.constant) for x in inputs]
    copies = dict(zip(inputs, graph.inputs, strict=True))
    builder = _Builder(graph.nodes, equations.is_plain_jit)

    def copy_of(value: Value) -> Value:
        if (value := current(value)) not in copies:
            assert value.given is not None, "a value is neither an input nor computed from them"
            copies[value] = views.given(value.aval, value.given)
        return copies[value]

    def makers(values: Iterable[Value]) -> list[Node]:
        return [x.node for x in map(current, values) if x.node and x not in copies]

    pending = dict.fromkeys([*effects, *makers(outputs)])
    stack = list(pending)
    while stack:
        stack += (found := [x for x in makers(stack.pop().inputs) if x not in pending])
        pending.update(dict.fromkeys(found))
    stack = sorted(pending, key=lambda node: node.position)[::-1]
    while stack:
        if (node := stack.pop()) not in pending:
            continue
        if needed := makers(node.inputs):
            stack += [node, *needed[::-1]]
            continue
        del pending[node]
        results = builder.add_node(node.equation, list(map(copy_of, node.inputs)), node.callers)
        copies.update((x, y) for x, y in zip(node.outputs, results, strict=True) if x not in copies)
    graph._end_with(list(map(copy_of, outputs)))
    return graph


def _may_have_effects(node: Node) -> bool:
    # A hijax primitive need not declare that it writes to a reference.
    return bool(node.equation.effects) or any(views.is_reference(x.aval) for x in node.inputs)


def traced(fn: Callable[..., Sequence[Any]], avals: Iterable[Aval]) -> Graph:
    """The graph of `fn`, in which jitted functions other than JAX's own stay calls."""
    return Graph(jax.make_jaxpr(fn)(*avals), inlines=equations.is_jaxs_own_jit)
