"""The differences between versions of JAX. No other module knows them."""

import copyreg
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core as jex
from jax.interpreters import partial_eval

# From JAX 0.12, `inline=True` leaves a nested jit in the jaxpr.
INLINE: Any = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)

# On the CPU, JAX 0.10.2 skips NaN when it takes the maximum over a large array or its windows.
MAXIMUM_MAY_SKIP_NAN = jax.__version_info__ < (0, 12, 1)
# JAX 0.10.2 sums a convolution with `batch_group_count` over its replicas as well as its shards.
BATCH_GROUPS_MAY_SUM_REPLICAS = jax.__version_info__ < (0, 12, 1)
# On the CPU, JAX 0.10.2 drops optimization barriers before it decides which arrays to copy.
BARRIERS_ORDER_UPDATES = jax.__version_info__ >= (0, 12, 2)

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


def uniform_float32_bits() -> int:
    """How many random bits `jax.random.uniform` puts in a float32."""
    return 23 if getattr(jax.config, "jax_legacy_random_uniform", True) else 24


def triton_attention() -> Any:
    """Pallas's module of flash attention for Triton, which JAX 0.12 lacks."""
    try:
        return importlib.import_module("jax.experimental.pallas.ops.gpu.attention")
    except ModuleNotFoundError as error:
        raise ImportError(f"JAX {jax.__version__} does not have it") from error


def mesh_for_shard_map(mesh: jax.sharding.AbstractMesh) -> jax.sharding.AbstractMesh:
    """`mesh`, with a spare axis if all are manual and JAX refuses that, as 0.12 does.

    JAX 0.10 would take such an axis for one that is still to be partitioned.
    """
    try:
        with jax.sharding.use_abstract_mesh(mesh):
            jax.eval_shape(jax.shard_map(lambda: (), in_specs=(), out_specs=()))
    except ValueError:
        types = *(mesh.axis_types or ()), jax.sharding.AxisType.Auto
        return jax.sharding.AbstractMesh((*mesh.axis_sizes, 1), (*mesh.axis_names, "spare"), types)
    return mesh


def uses_shardy() -> bool:
    return bool(getattr(jax.config, "jax_use_shardy_partitioner", True))


def constraints_on(size: Any) -> list[str]:
    """Those of a symbolic size's scope, which JAX shows only in its text."""
    text = str(getattr(size, "scope", "")).partition(" with constraints:")[2]
    return [line.strip() for line in text.splitlines() if line.strip()]


def pickle_layouts_by_name() -> None:
    """JAX 0.12.2 pickles a copy of its one automatic layout, so a type comes back unequal."""
    layout = getattr(jax.core.ShapedArray((), bool), "layout", None)
    if layout is getattr(sys.modules[type(layout).__module__], "AutoLayout", ...):
        copyreg.pickle(type(layout), lambda _: "AutoLayout")


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, (jex.Jaxpr, jex.ClosedJaxpr))


def opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants(jaxpr: Any) -> Sequence[Any]:
    return getattr(jaxpr, "consts", ())


def in_same_form(original: Any, closed: Any) -> Any:
    """`closed`, as an open jaxpr if `original` is one."""
    return closed if isinstance(original, jex.ClosedJaxpr) else closed.jaxpr


def fixed_operands(equation: Any) -> int:
    """How many of an equation's first operands its body gets as they are, on every run."""
    if equation.primitive.name != "scan":
        return len(equation.invars) if equation.primitive.name in WRAPPERS else 0
    return scan_counts(equation)[0]


def newly_manual_axes(equation: Any) -> set[str]:
    return set(equation.params.get("newly_manual_axes", equation.params.get("manual_axes")))


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many after those are carried."""
    params = equation.params
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    constants, carried, _ = params["ft_in"].unpack()
    return len(constants), len(carried)


def mapped_axis(x: Any) -> int | None:
    """Where a value inside `jax.vmap` has the mapped axis, if it differs along that."""
    return getattr(x, "batch_dim", None)


def is_staging() -> bool:
    """Whether equations are being collected for a compiler, as under `jit`, and not run at once."""
    with jex.take_current_trace() as trace:
        while trace is not None and type(trace).__name__ != "DynamicJaxprTrace":
            trace = getattr(trace, "parent_trace", None)
    return trace is not None


def set_dce_rule(primitive: jex.Primitive, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule` takes the used outputs and the equation. JAX 0.12 passes more between them."""
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def have_checkify_enter(primitive: jex.Primitive) -> None:
    """Has `checkify` check `call.jaxpr` in an equation's place. JAX has no public way to say so."""
    try:
        from jax._src.checkify import checkify_jaxpr, error_checks
    except ImportError:
        return

    def rule(*arguments: Any, call: Any, **_: Any) -> Any:
        count = len(arguments) - len(call.in_avals)
        # From JAX 0.12 a context comes first.
        *context, error, enabled = arguments[:count]
        check: Any = checkify_jaxpr
        return check(*context, call.jaxpr, enabled, error, *arguments[count:])

    error_checks[primitive] = rule
