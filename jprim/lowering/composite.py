"""An exported op: a `stablehlo.composite`. docs/export.md defines the format, which files keep."""

import contextlib
import enum
import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import ad, mlir

from jprim import _compat
from jprim.core import jaxprs, tracing
from jprim.core.arguments import Arguments
from jprim.core.call import Call, pick, spread
from jprim.core.jaxprs import Aval, Jaxpr
from jprim.lowering.labels import Label, labels

# Goes up when a name that has been released is dropped, or changes its type or its meaning.
VERSION = 1

_NOT_ALLOWED_IN_NAME = re.compile(r"[^\w.]|(?<=\.)\.|\.$", re.ASCII)


class _NotStorable(Exception):
    """An option has a value that no attribute can hold."""


def lower(ctx: mlir.LoweringRuleContext, call: Call, *operands: Any) -> Any:
    """Emits the call without its residuals, which only kernels and forms read."""
    if not any(call.hidden):
        return _lower_shown(ctx, call, call, *operands)
    shown = [not flag for flag in call.hidden]
    takes, gives = shown[: len(operands)], shown[len(operands) :]

    def without_residuals(*leaves: Any) -> list[Any]:
        return pick(call.expand(*spread(leaves, takes, _zeros(ctx.avals_in))), gives)

    inner = ctx.replace(avals_in=pick(ctx.avals_in, takes), avals_out=pick(ctx.avals_out, gives))
    body = tracing.trace(call.op, without_residuals, inner.avals_in, call.settings)
    results = _lower_shown(inner, call, body, *pick(operands, takes))
    unread = pick(ctx.avals_out, call.hidden[len(operands) :])
    zeros = mlir.lower_fun(lambda: _zeros(unread))(ctx.replace(avals_in=[], avals_out=unread))
    return [*results, *zeros]


def _zeros(avals: Sequence[Aval]) -> list[Any]:
    return [ad.instantiate_zeros(ad.Zero(aval)) for aval in avals]


def _lower_shown(ctx: mlir.LoweringRuleContext, call: Call, body: Call, *operands: Any) -> Any:
    """Emits `body` inside the call's composite, or on its own where there can be none."""
    try:
        options = _options(call)
    except _NotStorable:
        # Without the option, a consumer would take two different functions for one.
        return mlir.lower_fun(body.expand)(ctx, *operands)
    if _has_symbolic_sizes(ctx) and _uses_symbolic_sizes(body.jaxpr):
        # JAX does not refine the shapes of a composite, so it could not call the export.
        return mlir.lower_fun(body.expand)(ctx, *operands)
    attributes = options | _signature(call, len(operands), _takes_platform_index(ctx))
    name = _NOT_ALLOWED_IN_NAME.sub("$", call.op.primitive.name)
    return _lower_composite(
        ctx, body.expand, *operands, name=name, version=VERSION, attributes=attributes
    )


def _uses_symbolic_sizes(jaxpr: Jaxpr) -> bool:
    """Whether a body has such a size in a shape, or computes with one."""
    body = _compat.opened(jaxpr)
    variables = [*body.invars, *(v for equation in body.eqns for v in equation.outvars)]
    params = jax.tree.leaves([equation.params for equation in body.eqns])
    inner = [param.jaxpr for param in params if isinstance(param, Call)]
    inner += [jaxpr for equation in body.eqns for jaxpr in jaxprs.inner_jaxprs(equation)]
    sizes = (*params, *(size for variable in variables for size in variable.aval.shape))
    return any(map(jax.export.is_symbolic_dim, sizes)) or any(map(_uses_symbolic_sizes, inner))


def _signature(call: Call, operand_count: int, takes_platform_index: bool) -> dict[str, Any]:
    arrays = pick(labels(call), (not flag for flag in call.hidden))
    names = [label.name for label in arrays]
    operands, results = names[:operand_count], names[operand_count:]
    signature: dict[str, Any] = {
        "jprim.operands": operands + ["jprim.platform_index"] * takes_platform_index,
        "jprim.results": results,
    }
    if levels := len(arrays[0].mapped) if arrays else 0:
        signature["jprim.mapped"] = [_mapped_at(level, arrays) for level in range(levels)]
    return signature


def _mapped_at(level: int, arrays: list[Label]) -> list[str]:
    return [label.name for label in arrays if label.mapped[level]]


def _options(call: Call) -> dict[str, Any]:
    arguments = call.original.convention
    assert isinstance(arguments, Arguments)
    options = dict(arguments.options)
    # This places the result, and does not change it.
    options.pop("out_sharding", None)
    if "precision" in options:
        default = call.settings.flag("jax_default_matmul_precision")
        given = options["precision"]
        options["precision"] = _precision(default if given is None else given)
    return {
        name: _option(arguments.signature.parameters[name], value)
        for name, value in options.items()
        if value is not None
    }


def _precision(precision: Any) -> Any:
    """One spelling for each of the levels, which have aliases."""
    if isinstance(precision, tuple) and not isinstance(precision, lax.DotAlgorithm):
        return tuple(map(_precision, precision))
    if isinstance(precision, (str, lax.Precision)):
        with contextlib.suppress(ValueError):
            return lax.Precision(precision).name.lower()
    return precision


def _option(parameter: inspect.Parameter, value: Any) -> Any:
    """An option in one type, however the caller spelled it."""
    if parameter.name in ("dtype", "preferred_element_type"):
        return _dtype_name(value)
    if parameter.annotation in (float, "float") and isinstance(value, (int, np.integer)):
        return float(value)
    return _stored(value)


def _stored(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, (np.dtype, type)):
        return _dtype_name(value)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, tuple):
        return [_stored(item) for item in value]
    if value is None:
        return "none"
    if isinstance(value, (bool, float, str)) or (
        isinstance(value, int) and -(2**63) <= value < 2**63
    ):
        return value
    raise _NotStorable


def _dtype_name(dtype: Any) -> str:
    with contextlib.suppress(TypeError):
        if np.dtype(dtype) != object:
            return jax.dtypes.canonicalize_dtype(dtype).name
    raise _NotStorable


def _takes_platform_index(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether every function of the module is told which of several platforms it runs on."""
    return len(ctx.module_context.platforms) > 1


def _has_symbolic_sizes(ctx: mlir.LoweringRuleContext) -> bool:
    return len(ctx.dim_var_values) > _takes_platform_index(ctx)


def _lower_composite(
    ctx: mlir.LoweringRuleContext,
    fn: Callable[..., Any],
    *operands: Any,
    name: str,
    version: int,
    attributes: Mapping[str, Any],
) -> Any:
    """Emits a `stablehlo.composite` whose body is `fn`, which must use no symbolic size.

    `lax.composite` puts the module's platform index and symbolic sizes in front of the operands,
    and on JAX 0.10 fails in a module that has any. Here the platform index alone follows them.
    """
    platform_index = list(ctx.dim_var_values[: _takes_platform_index(ctx)])
    inputs = [*operands, *platform_index]

    def body(*values: Any) -> list[Any]:
        unused_sizes = [
            stablehlo.constant(ir.DenseElementsAttr.get_splat(size.type, _one_like(size)))
            for size in ctx.dim_var_values[len(platform_index) :]
        ]
        sizes = [*values[len(operands) :], *unused_sizes]
        inner = ctx.replace(dim_var_values=sizes, const_lowering={})
        return list(mlir.lower_fun(fn)(inner, *values[: len(operands)]))

    with ctx.module_context.ip:
        define = func.FuncOp.from_py_func(*(x.type for x in inputs), name=name)  # type: ignore[attr-defined]
        function = define(body).func_op
    function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    symbol = ctx.module_context.symbol_table.insert(function)
    return stablehlo.CompositeOp(
        function.type.results,
        inputs,
        name=ir.StringAttr.get(name),
        decomposition=ir.FlatSymbolRefAttr.get(symbol.value),
        composite_attributes=ir.DictAttr.get({k: _attribute(v) for k, v in attributes.items()}),
        version=mlir.i32_attr(version),
        num_composite_regions=0,
    ).results


def _one_like(integer: Any) -> Any:
    return ir.IntegerAttr.get(integer.type.element_type, 1)


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        return ir.ArrayAttr.get([_attribute(item) for item in value])
    if isinstance(value, float):
        return ir.FloatAttr.get_f64(value)
    return mlir.i64_attr(value) if type(value) is int else mlir.ir_attribute(value)
