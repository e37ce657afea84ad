"""JAX's version differences and undocumented names. No other module knows either."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend import core as jex
from jax.extend import source_info_util
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval

Aval: TypeAlias = Any
Equation: TypeAlias = Any
# Open or closed: the two are one class from JAX 0.11.
Jaxpr: TypeAlias = Any
LoweringContext: TypeAlias = Any

Inconclusive = jex.InconclusiveDimensionOperation

# From JAX 0.12, `inline=True` leaves a nested jit in the jaxpr.
INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)

# On the CPU, JAX 0.10.2 skips NaN when it takes the maximum over a large array or its windows.
MAXIMUM_MAY_SKIP_NAN = jax.__version_info__ < (0, 12, 1)
# JAX 0.10.2 sums a convolution with `batch_group_count` over its replicas as well as its shards.
BATCH_GROUPS_MAY_SUM_REPLICAS = jax.__version_info__ < (0, 12, 1)

# Primitives that only wrap a jaxpr, with the parameter that holds it.
WRAPPERS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def config(name: str) -> Any:
    """The current value of one of JAX's flags."""
    return getattr(jax.config, name)


def register_rules(
    primitive: jex.Primitive,
    *,
    jvp: Callable[..., Any],
    transpose: Callable[..., Any],
    batch: Callable[..., Any],
    lower: Callable[..., Any],
) -> None:
    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    # One rule for all platforms: a second one would emit the op twice in a multi-platform export.
    mlir.register_lowering(primitive, lower)


# Types


def varying_axes(x: Any) -> frozenset[str]:
    """The manual mesh axes along which `x` differs from device to device."""
    return frozenset(jax.typeof(x).manual_axis_type.varying)


def is_reference(aval: Aval) -> bool:
    return isinstance(aval, jax.ref.AbstractRef)


def is_typing_error(error: Exception) -> bool:
    """Whether `error` is JAX's for shardings that do not combine, or for undecidable sizes."""
    return isinstance(error, Inconclusive) or type(error).__name__ == "ShardingTypeError"


def is_zero(tangent: Any) -> bool:
    return type(tangent) is ad.Zero


def zero_tangent(aval: Aval) -> Any:
    return ad.Zero(tangent_aval(aval))


def zeros_for(aval: Aval) -> jax.Array:
    """A cotangent of zeros for `aval`, with its sharding and varying axes."""
    return ad.instantiate_zeros(ad.Zero(cotangent_aval(aval)))


def tangent_aval(aval: Aval) -> Aval:
    return aval.to_tangent_aval()


def cotangent_aval(aval: Aval) -> Aval:
    return aval.to_ct_aval()


def is_linear_input(x: Any) -> bool:
    """Whether a transposition is to produce the cotangent of `x`, whose value is not known."""
    return ad.is_undefined_primal(x)


# Random numbers


def uniform_float32_bits() -> int:
    """How many random bits `jax.random.uniform` puts in a float32."""
    return 23 if getattr(jax.config, "jax_legacy_random_uniform", True) else 24


def is_threefry(key_dtype: Any) -> bool:
    if key_dtype == np.uint32:
        return bool(config("jax_default_prng_impl") == "threefry2x32")
    return bool(key_dtype == jax.random.key_dtype("threefry2x32"))


# Lowering


def lowering_platforms(ctx: LoweringContext) -> tuple[str, ...]:
    return tuple(ctx.platforms or ctx.module_context.platforms)


def is_export(ctx: LoweringContext) -> bool:
    return bool(ctx.module_context.lowering_parameters.for_export)


def is_partitioned(ctx: LoweringContext) -> bool:
    """Whether XLA may split the op being lowered across devices."""
    axes = ctx.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return any(
            size > 1 for name, size in axes.mesh.shape.items() if name not in axes.manual_axes
        )
    return getattr(axes, "num_devices", 2) > 1


def uses_shardy() -> bool:
    return bool(getattr(jax.config, "jax_use_shardy_partitioner", True))


def stand_in_devices(ctx: LoweringContext) -> tuple[Any, ...]:
    """As many devices as XLA splits the whole program over, if it does and there are so many.

    `custom_partitioning` needs some to describe shardings with, and only their order counts. JAX
    gives the real ones to a lowering only if it has seen that primitive in the jaxpr.
    """
    count = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if count > 1:
        with contextlib.suppress(RuntimeError):
            devices = jax.devices(lowering_platforms(ctx)[0])
            return tuple(devices[:count]) if len(devices) >= count else ()
    return ()


def with_devices(ctx: LoweringContext, devices: tuple[Any, ...]) -> LoweringContext:
    axes = ctx.module_context.axis_context
    if not devices or axes.device_assignment is not None:
        return ctx
    axes = dataclasses.replace(axes, device_assignment=devices)
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=axes))


def lower_function(ctx: LoweringContext, fn: Callable[..., Any], *operands: Any) -> Any:
    return mlir.lower_fun(fn, multiple_results=True)(ctx, *operands)


def takes_platform_index(ctx: LoweringContext) -> bool:
    """Whether every function of the module is told which of several platforms it runs on."""
    return len(ctx.module_context.platforms) > 1


def has_symbolic_sizes(ctx: LoweringContext) -> bool:
    return len(ctx.dim_var_values) > takes_platform_index(ctx)


def lower_composite(
    ctx: LoweringContext,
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
    platform_index = list(ctx.dim_var_values[: takes_platform_index(ctx)])
    inputs = [*operands, *platform_index]

    def body(*values: Any) -> list[Any]:
        unused_sizes = [
            stablehlo.constant(ir.DenseElementsAttr.get_splat(size.type, _one_like(size)))
            for size in ctx.dim_var_values[len(platform_index) :]
        ]
        sizes = [*values[len(operands) :], *unused_sizes]
        inner = ctx.replace(dim_var_values=sizes, const_lowering={})
        return list(lower_function(inner, fn, *values[: len(operands)]))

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


def devices_of(sharding: Any) -> set[Any]:
    """The devices of a sharding, which has none if its mesh is abstract."""
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    return set() if is_abstract else sharding.device_set


def default_device() -> Any:
    chosen = config("jax_default_device")
    return (
        jax.local_devices(backend=chosen)[0]
        if chosen is None or isinstance(chosen, str)
        else chosen
    )


def lowering_platform(device: Any) -> str:
    """The name under which `device` is lowered for: "cuda" or "rocm" where JAX says "gpu"."""
    if device.platform != "gpu":
        return str(device.platform)
    return "rocm" if "rocm" in device.client.platform_version else "cuda"


# Jaxprs


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, (jex.Jaxpr, jex.ClosedJaxpr))


def opened(jaxpr: Jaxpr) -> Jaxpr:
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Jaxpr) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def in_same_form(original: Jaxpr, closed: Jaxpr) -> Jaxpr:
    """`closed`, as an open jaxpr if `original` is one."""
    return closed if isinstance(original, jex.ClosedJaxpr) else closed.jaxpr


def without_dead_code(jaxpr: Jaxpr) -> Jaxpr:
    return without_unused_inputs(jaxpr, keep_inputs=True)[0]


def without_unused_inputs(jaxpr: Jaxpr, keep_inputs: bool = False) -> tuple[Jaxpr, list[bool]]:
    """A closed jaxpr without its dead code, and which of its inputs it still takes."""
    body = opened(jaxpr)
    all_outputs = [True] * len(body.outvars)
    live, used_constants, used = partial_eval.dce_jaxpr_consts(body, all_outputs, keep_inputs)
    kept = [c for c, flag in zip(constants(jaxpr), used_constants, strict=True) if flag]
    return jex.ClosedJaxpr(live, kept), list(used)


def is_hijax(equation: Equation) -> bool:
    return "_prim" in equation.params


def inner_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
    """The jaxprs that an equation runs, including those that a hijax primitive keeps to itself."""
    hidden = getattr(equation.params.get("_prim"), "params", {})
    for value in (*equation.params.values(), *hidden.values()):
        for item in value if isinstance(value, tuple) else (value,):
            if is_jaxpr(item):
                yield item
            elif isinstance(item, jax.stages.Traced):
                yield item.jaxpr


def equation_context(equation: Equation) -> AbstractContextManager[Any]:
    return equation.ctx.manager


def in_same_context(first: Equation, second: Equation) -> bool:
    """Whether two equations have the same mesh, PRNG flags, device and XLA metadata."""
    return first.ctx is second.ctx or repr(first.ctx) == repr(second.ctx)


def written_at(*nested: Equation) -> AbstractContextManager[Any]:
    """Gives new equations the traceback of the last of some nested ones, and the scopes of all."""
    scopes = source_info_util.current_name_stack()
    for equation in nested:
        scopes += equation.source_info.name_stack
    return source_info_util.user_context(nested[-1].source_info.traceback, name_stack=scopes)


@contextlib.contextmanager
def default_semantics() -> Iterator[None]:
    """Undoes the caller's strictness and precision, for what stands in for traced equations."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.default_matmul_precision(None),
    ):
        yield


def is_plain_jit(equation: Equation) -> bool:
    """Whether an equation is a jit that means no more than the equations in it."""
    if equation.primitive.name != "jit":
        return False
    params = equation.params
    shardings = (*params["in_shardings"], *params["out_shardings"])
    inner = opened(params["jaxpr"]).eqns
    return (
        not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        and not any((*params["in_layouts"], *params["out_layouts"]))
        and not params["compiler_options_kvs"]
        and (not inner or in_same_context(equation, inner[0]))
    )


def is_jaxs_own_jit(equation: Equation) -> bool:
    """Whether a jit equation is one of JAX's functions, such as `jnp.where`."""
    return _is_in_jax(opened(equation.params["jaxpr"]).debug_info)


def _is_in_jax(debug_info: Any) -> bool:
    return bool((debug_info.func_filename or "").startswith(os.path.dirname(jax.__file__) + os.sep))


def fixed_operands(equation: Equation) -> int:
    """How many of an equation's first operands its body gets as they are, on every run."""
    if equation.primitive.name != "scan":
        return len(equation.invars) if equation.primitive.name in WRAPPERS else 0
    params = equation.params
    return len(params["ft_in"].unpack()[0]) if "ft_in" in params else params["num_consts"]


def is_softmax_call(equation: Equation) -> bool:
    """Whether an equation is `jax.nn.softmax` with its own derivative rule, as in JAX 0.12."""
    if equation.primitive.name != "custom_jvp_call":
        return False
    rule = equation.params["jvp_jaxpr_fun"].debug_info
    return rule.func_name == "_softmax_jvp" and _is_in_jax(rule)


def is_positional_sum(equation: Equation) -> bool:
    """Whether a psum is along axes of its operand alone, as vmap leaves it."""
    params = equation.params
    return params["axis_index_groups"] is None and all(type(x) is int for x in params["axes"])


def comparable_params(equation: Equation) -> Hashable:
    """The parameters, with a jaxpr as its text, and without a custom derivative's untraced rule."""
    return tuple(
        (name, str(value) if is_jaxpr(value) else value)
        for name, value in equation.params.items()
        if name != "jvp_jaxpr_fun"
    )


def rebind(equation: Equation, operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    """Applies an equation's primitive to new operands and parameters."""
    primitive = equation.primitive
    outputs = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(outputs) if primitive.multiple_results else [outputs]


def shard_map_like(equation: Equation, body: Callable[..., Any]) -> Callable[..., Any]:
    """`body` under the mesh and specs of a shard_map equation."""
    params = equation.params
    return jax.shard_map(
        lambda *shards: tuple(body(*shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=_newly_manual_axes(equation),
        check_vma=params["check_vma"],
    )


def is_partly_automatic(equation: Equation) -> bool:
    """Whether XLA may still split the body of a shard_map equation across devices."""
    mesh = equation.params["mesh"]
    manual = {*mesh.manual_axes, *_newly_manual_axes(equation)}
    return any(size > 1 for name, size in mesh.shape.items() if name not in manual)


def shard_count(equation: Equation) -> int:
    """On how many shards a shard_map equation runs its body."""
    return math.prod(equation.params["mesh"].shape[name] for name in _newly_manual_axes(equation))


def _newly_manual_axes(equation: Equation) -> set[str]:
    return set(equation.params.get("newly_manual_axes", equation.params.get("manual_axes")))
