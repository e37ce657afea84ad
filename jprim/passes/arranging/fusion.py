"""Runs a chain as one CPU kernel."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jprim.core import dtypes
from jprim.core.call import spec_of
from jprim.graph.graph import Value
from jprim.kernels.cpu import convolution, layers, library, products
from jprim.kernels.cpu.layers import Epilogue, Weights, wide
from jprim.lowering.choice import choose
from jprim.lowering.target import Placement
from jprim.ops._correlation import Plan
from jprim.ops._moments import inverse_std
from jprim.ops.convolution import plan_of
from jprim.passes.arranging import packing
from jprim.passes.arranging.chains import DENSE, Chain, arguments_of
from jprim.passes.arranging.fixed import Fixed, applied, at_hand
from jprim.passes.arranging.packing import Matrix

# With fewer outputs, most of a panel would be padding.
_NARROW = 8
# With fewer inputs or outputs, a tile's start and end outweigh its sums.
_WIDE = 64


def fits(chain: Chain, placement: Placement) -> bool:
    call = chain.layer.params["call"]
    if not placement.is_one_cpu or not call.settings.is_automatic:
        return False
    with call.settings.restored():
        if library.instruction_set() is None or products.product_fits(_precision(chain)):
            return False
    return chain.layer.kind in DENSE or _plan(chain).groups == 1 or _shaped(chain).is_depthwise


def wins(chain: Chain, placement: Placement) -> bool:
    """Whether the kernel beats the chain's parts, with the weights as they lie."""
    if choose(chain.layer.params["call"], placement).kernel:
        return True
    if chain.layer.kind not in DENSE:
        return False
    x, kernel = spec_of(chain.x.aval), spec_of(chain.kernel.aval)
    if math.prod(x.shape[:-1]) <= products.FEW_ROWS:
        weights = kernel.update(dtype=chain.weights.dtype)
        return products.few_rows_win(x, weights, target=placement.target) is None
    # A product that is only as fast as XLA's still saves a pass over its result.
    return min(kernel.shape) >= _WIDE and not products.has_own_instructions(x, kernel)


def is_worth_packing(chain: Chain, dtype: Any) -> bool:
    """The answer holds for any batch, so that one copy of the weights serves them all."""
    return dtype is not None or chain.outputs >= _NARROW


def matrix_of(chain: Chain) -> Matrix | None:
    """None for a depthwise or a grouped convolution."""
    matrix = Matrix(chain.weights.shape, chain.weights.dtype, chain.outputs, chain.is_transposed)
    if chain.layer.kind in DENSE:
        return matrix
    outputs, inputs, *taps = (plan := _plan(chain)).axes.rhs_spec
    return matrix._replace(order=(*taps, inputs, outputs)) if plan.groups == 1 else None


def run(chain: Chain, arrays: Mapping[Value, Any], packed: packing.Packed | None) -> Array:
    """`arrays` has an array or a Fixed for each of the chain's inputs."""
    x = at_hand(arrays[chain.x])
    residual = at_hand(arrays[chain.residual]) if chain.residual else None
    scale, bias = _scale_and_bias(chain, arrays, packed and packed.scale)
    epilogue = Epilogue(scale, bias, residual=residual, activation=chain.activation)
    weights = packed and Weights(packed.panels.kept(), chain.outputs, "panels")
    if chain.layer.kind in DENSE:
        layout: Any = "columns" if chain.is_transposed else "rows"
        weights = weights or Weights(at_hand(arrays[chain.weights]), chain.outputs, layout)
        return dtypes.cast(layers.dense(x, weights, epilogue), chain.result.dtype)

    plan, conv = _plan(chain), _shaped(chain)
    if weights is None and not isinstance(arrays[chain.weights], Fixed):
        conv = convolution.Convolution.of(arrays[chain.weights], plan, conv.precision)
    elif weights is None:
        as_taps = functools.partial(convolution.as_taps, plan=plan)
        taps = applied(("taps", plan.axes), lambda x: wide(as_taps(x)), arrays[chain.weights])
        conv = conv._replace(kernel=at_hand(taps))
    if residual is not None:
        epilogue = epilogue._replace(residual=convolution.as_images(residual, plan))
    y = conv.fused(convolution.as_images(x, plan), epilogue, weights)
    return dtypes.cast(convolution.from_images(y, chain.result.shape, plan), chain.result.dtype)


def _precision(chain: Chain) -> Any:
    default = chain.layer.params["call"].settings.flag("jax_default_matmul_precision")
    return arguments_of(chain.layer)["precision"] or default


def _plan(chain: Chain) -> Plan:
    x, kernel, *_ = chain.layer.params["call"].specs
    names = "stride", "padding", "dilation", "groups", "channel_axis"
    return plan_of(kernel.ndim - 2, x, kernel, *(arguments_of(chain.layer)[name] for name in names))


def _shaped(chain: Chain) -> convolution.Convolution:
    """The convolution, with only the shape of its kernel."""
    plan = _plan(chain)
    kernel = jax.eval_shape(lambda x: convolution.as_taps(x, plan), spec_of(chain.kernel.aval))
    return convolution.Convolution(kernel, plan, _precision(chain))


def _scale_and_bias(chain: Chain, arrays: Mapping[Value, Any], first_scale: Any) -> list[Any]:
    """The one scale and the one bias that do all of the chain's steps."""
    operands = [arrays[x] if isinstance(x, Value) else None for s in chain.steps for x in s[1:5]]
    kinds = tuple((step[0], *step[5:]) for step in chain.steps)
    if first_scale is None and not kinds:
        return [None, None]
    fold = functools.partial(_folded, chain.outputs, kinds)
    return at_hand(applied((_folded, chain.outputs, kinds), fold, first_scale, *operands))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _folded(outputs: int, kinds: tuple[Any, ...], scale: Any, *operands: Any) -> list[Any]:
    vectors: Any = iter([x if x is None else wide(jnp.ravel(x)) for x in operands])
    bias: Any = None
    for kind, *epsilon in kinds:
        vector: Any = next(vectors)
        factor, shift = {"mul": (vector, None), "add": (None, vector)}.get(kind, (None, None))
        if kind == "div":
            factor = 1 / vector
        elif kind in ("sub", "norm"):
            bias = -vector if bias is None else bias - vector
        if kind == "norm":
            variance, own_scale, shift = (next(vectors) for _ in range(3))
            factor = inverse_std(variance, *epsilon) * (1 if own_scale is None else own_scale)
        if factor is not None:
            scale = factor if scale is None else scale * factor
            bias = None if bias is None else bias * factor
        if shift is not None:
            bias = shift if bias is None else bias + shift
    return [x if x is None else jnp.broadcast_to(x, outputs) for x in (scale, bias)]
