"""Private ops, which only the passes call: layers with their epilogues, and packed weights."""

import math
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import dtypes
from jprim.core.call import Call
from jprim.define import private_op
from jprim.ops import activation as activations
from jprim.ops import convolution, quantization
from jprim.ops._common import along
from jprim.ops.indexing import embedding
from jprim.ops.linear_algebra import linear

# What a scale brings the largest weight to.
_LARGEST = {np.dtype(np.int8): 127, np.dtype(np.float16): 2**14}
# The bits of each type of integer that a layer's input can be rounded to.
INTEGERS: dict[str | None, int] = {"int8": 8, "int16": 16}
_ARITHMETIC = {
    "int8": " in integers of 8 bits",
    "int16": " in integers of 16 bits",
    "bfloat16": " in float32",
}


class Activation(NamedTuple):
    name: Literal["clamp", "tanh gelu", "exact gelu", "silu", "sigmoid", "tanh"] = "clamp"
    low: float = -math.inf
    high: float = math.inf

    def __call__(self, x: Array) -> Array:
        if self.name == "clamp":
            return jnp.clip(x, self.low, self.high)
        if self.name.endswith("gelu"):
            return activations.gelu(x, approximate=self.name == "tanh gelu")
        others: Any = {"silu": activations.silu, "sigmoid": jax.nn.sigmoid, "tanh": jnp.tanh}
        return others[self.name](x)


class Affine(NamedTuple):
    """`(y * scale + bias) * second_scale + second_bias`, with a float32 for each channel.

    Folding the two stages into one would turn an infinite scale into inf - inf.
    """

    scale: Array | None = None
    bias: Array | None = None
    second_scale: Array | None = None
    second_bias: Array | None = None


class Matrix(NamedTuple):
    """How an array of `shape` and `dtype` is a matrix [inputs, outputs].

    Its axes are put in `order`. Then the outputs come last, or first if it `is_transposed`.
    """

    shape: tuple[int, ...]
    dtype: Any
    outputs: int
    is_transposed: bool = False
    order: tuple[int, ...] | None = None

    @property
    def inputs(self) -> int:
        return math.prod(self.shape) // self.outputs

    def of(self, array: Array) -> Array:
        array = array.transpose(self.order) if self.order else array
        if self.is_transposed:
            return array.reshape(self.outputs, -1).T
        return array.reshape(-1, self.outputs)

    def undone(self, matrix: Array) -> Array:
        order = self.order or range(len(self.shape))
        array = (matrix.T if self.is_transposed else matrix).reshape([self.shape[i] for i in order])
        return array.transpose(np.argsort(order).tolist()).astype(self.dtype)


class Format(NamedTuple):
    """The type that a matrix is stored in, its scales, and the type that multiplies it."""

    dtype: Any
    scales_outputs: bool = False
    scales_inputs: bool = False
    compute: str | None = None

    @property
    def has_words(self) -> bool:
        """Whether its panels hold the words of `quantization`, and not one weight each."""
        return bool(self.dtype == jnp.int4 or self.compute == "int8")


class Packed(NamedTuple):
    """A matrix as panels [outputs / width, inputs, width], which a kernel reads from end to end."""

    panels: Array
    output_scales: Array | None = None
    input_scales: Array | None = None
    # In panels too.
    group_scales: Array | None = None


Layout: TypeAlias = Literal["rows", "columns", "panels", "words"]


@private_op
def pack(array: Array, *, matrix: Matrix, width: int, format: Format) -> Packed:
    values, output_scales, input_scales = matrix.of(array), None, None
    if format.scales_inputs:
        # Between the largest and the mean, so that one outlier's input and output share its harm.
        largest = _largest(values, axis=1)
        shares = jnp.abs(values.astype(np.float32) / largest[:, None]).mean(1)
        input_scales = largest * jnp.sqrt(jnp.where(shares == 0, 1, shares))
        values = values.astype(np.float32) / input_scales[:, None]
    if format.dtype == jnp.int4:
        values, groups, output_scales = quantization.in_four_bits(values.astype(np.float32))
        words = as_panels(quantization.as_words(values, 4), width)
        return Packed(words, output_scales, input_scales, as_panels(groups, width))
    if format.scales_outputs:
        output_scales = _largest(values, axis=0) / _LARGEST[np.dtype(format.dtype)]
        values = values.astype(np.float32) / output_scales[None]
        values = jnp.round(values) if format.dtype == np.int8 else values
    values = quantization.as_words(values, 8) if format.has_words else values.astype(format.dtype)
    return Packed(as_panels(values, width), output_scales, input_scales)


def as_panels(matrix: Array, width: int) -> Array:
    padded = jnp.pad(matrix, [(0, 0), (0, -matrix.shape[1] % width)])
    return padded.reshape(len(matrix), -1, width).swapaxes(0, 1)


def _largest(values: Array, axis: int) -> Array:
    largest = jnp.abs(values).max(axis).astype(np.float32)
    return jnp.where(largest == 0, 1, largest)


def unpacked(packed: Packed, matrix: Matrix) -> Array:
    values = _values(packed.panels, packed.group_scales, matrix.inputs, matrix.outputs)
    if packed.output_scales is not None:
        values = values.astype(np.float32) * packed.output_scales[None]
    if packed.input_scales is not None:
        values = values * packed.input_scales[:, None]
    return matrix.undone(values)


def _values(panels: Array, group_scales: Array | None, inputs: int, outputs: int) -> Array:
    """The matrix, but for the scales of its inputs and outputs."""
    if panels.dtype != np.int32:
        return _from_panels(panels, outputs)
    groups = None if group_scales is None else _from_panels(group_scales, outputs).T
    return quantization.from_words(_from_panels(panels, outputs).T, groups, inputs).T


def _from_panels(panels: Array, outputs: int) -> Array:
    return panels.swapaxes(0, 1).reshape(panels.shape[1], -1)[:, :outputs]


@private_op
def fused_linear(
    x: Array,
    weights: Array,
    affine: Affine,
    residual: Array | None,
    group_scales: Array | None = None,
    *,
    layout: Layout,
    outputs: int,
    activation: Activation,
    precision: Any,
    dtype: Any,
    compute: str | None = None,
) -> Array:
    """`weights` is [inputs, outputs], or the transpose of that, or panels, in any type.

    `compute` is the type that `x` is rounded to.
    """
    is_packed = layout in ("panels", "words")
    kernel = _values(weights, group_scales, x.shape[-1], outputs) if is_packed else weights
    if compute == "bfloat16":
        y = jnp.matmul(x.astype(compute), kernel, preferred_element_type=np.float32)
    else:
        x = quantization.rounded_rows(_wide(x), compute) if compute in INTEGERS else _wide(x)
        y = linear(x, _wide(kernel), precision=precision, transposed=layout == "columns")
    return _epilogue(y, y.ndim - 1, affine, residual, activation).astype(dtype)


@private_op
def fused_conv(
    x: Array,
    weights: Array,
    affine: Affine,
    residual: Array | None,
    *,
    packed_from: Matrix | None,
    options: tuple[tuple[str, Any], ...],
    activation: Activation,
    dtype: Any,
) -> Array:
    """`weights` is the convolution's kernel, or else panels."""
    kernel = weights if packed_from is None else unpacked(Packed(weights), packed_from)
    y = convolution.BY_RANK[kernel.ndim - 2](_wide(x), _wide(kernel), **dict(options))
    channel = dict(options)["channel_axis"] % y.ndim
    return _epilogue(y, channel, affine, residual, activation).astype(dtype)


class ConvLayer(NamedTuple):
    weights: Array
    affine: Affine


class ConvOptions(NamedTuple):
    """The keywords of `fused_conv`."""

    packed_from: Matrix | None
    options: tuple[tuple[str, Any], ...]
    activation: Activation
    dtype: Any


@private_op
def fused_bottleneck(
    x: Array, layers: list[ConvLayer], residual: Array | None, *, options: tuple[ConvOptions, ...]
) -> Array:
    """Convolutions one after the other. The last takes the residual."""
    for layer, each in zip(layers, options, strict=True):
        x = fused_conv(x, *layer, residual if layer is layers[-1] else None, **each._asdict())
    return x


def _epilogue(
    y: Array, channel: int, affine: Affine, residual: Array | None, activation: Activation
) -> Array:
    for step, vector in zip((jnp.multiply, jnp.add) * 2, affine, strict=True):
        y = y if vector is None else step(y, along(vector, y, [channel]))
    return activation(y if residual is None else y + _wide(residual))


def _wide(x: Array) -> Array:
    return dtypes.cast(x, np.float32)


@private_op
def packed_embedding(ids: Array, packed: Packed, *, matrix: Matrix, padding_idx: Any) -> Array:
    """A look-up in a table that is stored as its transpose, so that a dense layer can share it."""
    return embedding(ids, unpacked(packed, matrix), padding_idx=padding_idx)


@packed_embedding.def_form
def _unpack_only_the_rows(ids: Array, packed: Packed, *, matrix: Matrix, padding_idx: Any) -> Array:
    panels, scales, features, groups = packed
    # The op itself says which ids give zeros or NaN.
    scales = jnp.ones(matrix.outputs, np.float32) if scales is None else scales
    factor = embedding(ids, scales[:, None], padding_idx=padding_idx)
    panel, place = jnp.divmod(jnp.clip(ids.astype(np.int32), 0, len(scales) - 1), panels.shape[-1])

    def rows_of(x: Array) -> Array:
        return embedding(panel, x[..., 0]) if x.shape[-1] == 1 else x[panel, :, place]

    rows = rows_of(panels)
    if panels.dtype == np.int32:
        rows = quantization.from_words(
            rows, None if groups is None else rows_of(groups), matrix.inputs
        )
    rows = _wide(rows) * factor
    rows = rows if features is None else rows * along(features, rows, [rows.ndim - 1])
    return jnp.where(factor == 0, 0, rows).astype(matrix.dtype)


@private_op
def fused_batch_norm_grad(
    grad: Array,
    normalized: Array,
    bias: Array | None,
    others: list[Array],
    *,
    gradient: Call,
    activation: Activation,
) -> list[Array]:
    """The gradient of an activation, and then a batch norm's `gradient`, given `others`."""
    if activation.name == "clamp":
        passes = (normalized > activation.low) & ~(normalized >= activation.high)
        return gradient.bind(jnp.where(passes, grad, 0), *others)
    return gradient.bind(jax.vjp(activation.__call__, normalized)[1](grad)[0], *others)


def is_fused(call: Call) -> bool:
    """Whether a call is one of this module's, which `explain` reports by the ops in its body."""
    return getattr(call.original.op.body, "__module__", None) == __name__ and call.op.is_private


def is_in_bfloat16(call: Call) -> bool:
    return getattr(call.convention, "options", {}).get("compute") == "bfloat16"


def parts_of(call: Call) -> list[str]:
    """What a fused op does, in words and in order."""
    arguments: Any = call.convention
    given = dict(zip(arguments.operand_names, arguments.tree.unflatten(call.specs), strict=True))
    activation = arguments.options["activation"]
    last = [activation.name] * (activation != Activation())
    if "affine" not in given:
        return [f"the gradients of {last[0]}", "batch_norm"]
    weights, names = given["weights"], ("a scale", "a bias") * 2
    options = arguments.options
    is_packed = options.get("layout") in ("panels", "words") or options.get("packed_from")
    steps = [name for name, x in zip(names, given["affine"], strict=True) if x is not None]
    stored = weights.dtype
    if options.get("layout") == "words":
        stored = "int8" if given["group_scales"] is None else "int4"
    arithmetic = _ARITHMETIC.get(options.get("compute"), "")
    product = f"the product{arithmetic} with {'packed ' * bool(is_packed)}{stored} weights"
    return [product, *steps, *["a residual"] * (given["residual"] is not None), *last]
