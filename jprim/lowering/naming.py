"""Names a kernel's custom calls after its op, for profiles. JAX calls every one "ffi_call"."""

from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.core import Primitive, jaxpr_as_fun
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jprim.core.jaxprs import Jaxpr


def lower(ctx: mlir.LoweringRuleContext, name: str, fn: Callable[..., Any], *operands: Any) -> Any:
    """Emits `fn`. XLA names an instruction after its location."""
    block = ir.InsertionPoint.current.block
    start = len(block.operations)
    results = mlir.lower_fun(fn)(ctx, *operands)
    for emitted in list(block.operations)[start:]:
        for operation in _reached_from(emitted.operation, ctx.module_context.symbol_table):
            if operation.name == "stablehlo.custom_call":
                operation.location = _renamed(operation.location, name)
    return results


def _reached_from(operation: Any, functions: Any) -> Iterator[Any]:
    yield operation
    if operation.name == "func.call":
        yield from _reached_from(functions[operation.attributes["callee"].value], functions)
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _reached_from(inner.operation, functions)


def _renamed(location: Any, name: str) -> Any:
    if not hasattr(location, "name_str"):
        return location
    scopes, slash, last = location.name_str.rpartition("/")
    text = scopes + slash + (name if last == "ffi_call" else last)
    return ir.Location.name(text, _renamed(location.child_loc, name))


def run(name: str, jaxpr: Jaxpr, *leaves: Any) -> list[Any]:
    """Evaluates `jaxpr` in one equation, for code that JAX lowers away from the op's own."""
    return list(_NAMED.bind(*leaves, name=name, jaxpr=jaxpr))


_NAMED = Primitive("jprim_kernel")
_NAMED.multiple_results = True
_NAMED.def_abstract_eval(lambda *_, name, jaxpr: jaxpr.out_avals)
mlir.register_lowering(
    _NAMED, lambda ctx, *operands, name, jaxpr: lower(ctx, name, jaxpr_as_fun(jaxpr), *operands)
)
