"""The primitives that a saved program may name, each with the parameters that the file has.

They are rebuilt with JAX's public functions, whose arguments outlast a primitive's own parameters.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import primitives as core


class Step(NamedTuple):
    """`fn` takes the operands, and then the `parameters` by name."""

    fn: Callable[..., Any]
    parameters: tuple[str, ...] = ()


def _step(fn: Callable[..., Any], parameters: str = "") -> Step:
    return Step(fn, tuple(parameters.split()))


def _identity(*operands: Any) -> Any:
    return operands


def _convert(x: Any, new_dtype: Any, weak_type: bool) -> Any:
    options = {"new_dtype": new_dtype, "weak_type": weak_type, "sharding": None}
    return lax.convert_element_type_p.bind(x, **options)


def _index_of(fn: Callable[..., Any]) -> Step:
    return _step(lambda x, axes, index_dtype: fn(x, *axes, index_dtype), "axes index_dtype")


def _for_each(fn: Callable[..., Any], parameters: str = "") -> Step:
    """`fn` takes single keys and numbers, where its primitive takes arrays of them."""

    def mapped(*operands: Any, **options: Any) -> Any:
        shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
        each: Any = functools.partial(fn, **options)
        for _ in shape:
            each = jax.vmap(each)
        return each(*(jnp.broadcast_to(x, shape) for x in operands))

    return _step(mapped, parameters)


def _bits(key: Any, bit_width: int, shape: tuple[int, ...]) -> Any:
    return jax.random.bits(key, shape, f"uint{bit_width}")


_ELEMENTWISE = """
    abs acos acosh add asin asinh atan atan2 atanh cbrt ceil clamp clz complex cos cosh digamma div
    eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag is_finite le lgamma log log1p logistic lt
    max min mul ne neg nextafter population_count pow real rem rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
"""
_INDEXING = "dimension_numbers indices_are_sorted unique_indices mode"
_WINDOWS = "window_dimensions window_strides padding base_dilation window_dilation"

STEPS: dict[str, Step] = {
    **{name: _step(getattr(lax, name)) for name in _ELEMENTWISE.split()},
    **{name: _step(getattr(lax, f"bitwise_{name}")) for name in ("and", "not", "or", "xor")},
    **{
        f"reduce_{name}": _step(getattr(lax, f"reduce_{name}"), "axes")
        for name in ("and", "max", "min", "or", "prod", "sum", "xor")
    },
    **{
        f"cum{name}": _step(getattr(lax, f"cum{name}"), "axis reverse")
        for name in ("logsumexp", "max", "min", "prod", "sum")
    },
    **{
        f"reduce_window_{name}": _step(getattr(lax, f"reduce_window_{name}_p").bind, _WINDOWS)
        for name in ("max", "min", "sum")
    },
    **{
        f"scatter_{name}": _step(getattr(lax, f"scatter_{name}"), _INDEXING)
        for name in ("add", "max", "min", "mul", "sub")
    },
    "add_any": _step(core.add_jaxvals_p.bind),
    "argmax": _index_of(lax.argmax),
    "argmin": _index_of(lax.argmin),
    "bitcast_convert_type": _step(lax.bitcast_convert_type, "new_dtype"),
    "broadcast_in_dim": _step(lax.broadcast_in_dim, "shape broadcast_dimensions"),
    "cholesky": _step(lambda x: lax.linalg.cholesky(x, symmetrize_input=False)),
    "concatenate": _step(lambda *x, dimension: lax.concatenate(x, dimension), "dimension"),
    "conv_general_dilated": _step(
        lax.conv_general_dilated,
        "window_strides padding lhs_dilation rhs_dilation dimension_numbers feature_group_count "
        "batch_group_count precision preferred_element_type",
    ),
    "convert_element_type": _step(_convert, "new_dtype weak_type"),
    "copy": _step(lax.copy_p.bind),
    "dim_as_value": _step(lambda dim: jnp.asarray(dim), "dim"),
    "dot_general": _step(lax.dot_general, "dimension_numbers precision preferred_element_type"),
    "dynamic_slice": _step(lax.dynamic_slice_p.bind, "slice_sizes"),
    "dynamic_update_slice": _step(lax.dynamic_update_slice_p.bind),
    "gather": _step(lax.gather, f"{_INDEXING} slice_sizes fill_value"),
    "integer_pow": _step(lax.integer_pow, "y"),
    "iota": _step(lax.broadcasted_iota, "dtype shape dimension"),
    "optimization_barrier": _step(lambda *x: lax.optimization_barrier(x)),
    "pad": _step(lax.pad, "padding_config"),
    "random_bits": _for_each(_bits, "bit_width shape"),
    "random_fold_in": _for_each(jax.random.fold_in),
    "random_seed": _for_each(jax.random.key, "impl"),
    "random_split": _for_each(lambda key, shape: jax.random.split(key, shape), "shape"),
    "random_unwrap": _step(jax.random.key_data),
    "random_wrap": _step(jax.random.wrap_key_data, "impl"),
    "reduce_precision": _step(lax.reduce_precision, "exponent_bits mantissa_bits"),
    "reshape": _step(lax.reshape, "new_sizes dimensions"),
    "rev": _step(lax.rev, "dimensions"),
    "round": _step(lax.round, "rounding_method"),
    "scatter": _step(lax.scatter, _INDEXING),
    "slice": _step(lax.slice, "start_indices limit_indices strides"),
    "sort": _step(lambda *x, **options: lax.sort(x, **options), "dimension is_stable num_keys"),
    "split": _step(lax.split, "sizes axis"),
    "squeeze": _step(lax.squeeze, "dimensions"),
    "stack": _step(lambda *x, axis: jnp.stack(x, axis), "axis"),
    "tile": _step(jnp.tile, "reps"),
    "top_k": _step(lax.top_k, "k axis"),
    "transpose": _step(lax.transpose, "permutation"),
    "triangular_solve": _step(
        lax.linalg.triangular_solve, "left_side lower transpose_a conjugate_a unit_diagonal"
    ),
    "unstack": _step(jnp.unstack, "axis"),
    "identity": _step(_identity),
}

# These only name or place their operands, and a loaded function runs on one device.
IDENTITIES = ("device_put", "name", "reshard", "sharding_constraint")

# JAX's functions that `recompose` knows by their calls.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "det": jnp.linalg.det,
    "inv": jnp.linalg.inv,
    "slogdet": jnp.linalg.slogdet,
    "solve": jnp.linalg.solve,
}
STEPS |= {f"linalg.{name}": _step(fn) for name, fn in FUNCTIONS.items()}
