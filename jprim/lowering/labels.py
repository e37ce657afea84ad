"""Names for the arrays that an equation takes and gives."""

from typing import Any, NamedTuple

import jax

from jprim.core.arguments import Arguments
from jprim.core.call import Call, Flags


class Label(NamedTuple):
    """An array's name, and for each vmap level, outermost first, whether it has that axis."""

    name: str
    mapped: Flags = ()


def labels(call: Call) -> list[Label]:
    """One for each operand, and then for each output."""
    if call.mapped:
        flags = (*call.mapped.flags, *[True] * len(call.out_avals))
        inner = zip(labels(call.mapped.example), flags, strict=True)
        return [Label(name, (flag, *mapped)) for (name, mapped), flag in inner]
    if call.derivation:
        primal, prefix = labels(call.derivation.primal), _prefix(call)
        return [
            primal[i]._replace(name=prefix * is_differential + primal[i].name)
            for i, is_differential in call.derivation.sources
        ]
    arguments = call.convention
    assert isinstance(arguments, Arguments)
    trees = [*zip(arguments.operand_names, arguments.tree.children(), strict=True)]
    trees += [("output", call.out_tree), *[("residuals", call.residual_tree)] * bool(call.plain)]
    return [Label(leaf) for name, tree in trees for leaf in _paths(name, tree)]


def _prefix(call: Call) -> str:
    """Marks a tangent or a cotangent. The order keeps those of higher derivatives apart."""
    order = len(call.op.lineage()) - 1
    return f"{'tangent' if call.perturbed else 'grad'}{order if order > 1 else ''}."


def _paths(name: str, tree: Any) -> list[str]:
    leaves = jax.tree.leaves_with_path(tree.unflatten(range(tree.num_leaves)))
    return [
        ".".join([name, *(jax.tree_util.keystr((key,), simple=True) for key in path)])
        for path, _ in leaves
    ]
