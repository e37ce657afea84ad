"""A graph as text: a line for each node, with what it runs indented below it."""

import itertools
import textwrap
from collections.abc import Sequence

from jprim.core import jaxprs
from jprim.core.rewrite import rewrite_of
from jprim.graph.nodes import Node, Value


def text(nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> str:
    names: dict[Value, str] = {}
    numbers = itertools.count()

    def defined(values: Sequence[Value]) -> str:
        names.update((x, f"%{next(numbers)}") for x in values)
        return ", ".join(f"{names[x]}: {x.aval.str_short(short_dtypes=True)}" for x in values)

    def used(values: Sequence[Value]) -> str:
        given = (f"<{x.aval.str_short()}>" if x.constant is None else x.constant for x in values)
        return ", ".join(names.get(x, str(other)) for x, other in zip(values, given, strict=True))

    lines = [f"graph({defined(inputs)}):"]
    for node in nodes:
        lines.append(f"  {defined(node.outputs)} = {node.kind}({used(node.inputs)})")
        rewrite = rewrite_of(node.equation)
        bodies = [rewrite.written, rewrite.rewritten] if rewrite else []
        for body in bodies or jaxprs.inner_jaxprs(node.equation):
            lines.append(textwrap.indent(str(body), " " * 6))
    return "\n".join([*lines, f"  return {used(outputs)}\n"])
