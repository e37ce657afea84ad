"""Convolution kernels: dense or grouped, depthwise, and pointwise, which is a matrix product.

They work with channels last. Channels first are transposed on the way in and out, and between one
layer and the next XLA cancels the two.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jprim.core import dtypes, settings
from jprim.core.checks import Spec
from jprim.kernels.cpu import batches, crossovers, layers, library, limits, products
from jprim.kernels.cpu.layers import Epilogue, Weights, wide
from jprim.lowering.target import Target
from jprim.ops import conv_transpose, convolution
from jprim.ops._common import Gradients, Names
from jprim.ops._correlation import Plan, biased
from jprim.ops._windows import input_shape, output_shape

# From this many outputs for each input channel, a depthwise convolution fills a product's tiles.
_MANY_OUTPUTS = 32
# A product with fewer rows or columns leaves most of each tile empty.
_THIN = 4
# From so many of XLA's multiply-adds, a grouped convolution of small arrays repays a kernel.
_SLOW_IN_GROUPS = 2**17
# With the channels first, XLA transposes a kernel with fewer weights than this.
_LARGE_KERNEL = 2**12
# The side of the tile that Winograd's algorithm makes at once, and the products that it takes.
_TILE, _POINTS = 4, 36


class Convolution(NamedTuple):
    """A convolution as the kernels take it, with three spatial axes and the channels last."""

    kernel: Array
    plan: Plan
    precision: Any = None

    @classmethod
    def of(cls, kernel: Array, plan: Plan, precision: Any = None) -> "Convolution":
        if plan.layout.channels_last or kernel.size < _LARGE_KERNEL:
            return cls(wide(as_taps(kernel, plan)), plan, precision)
        taps = Spec((*_three(list(kernel.shape[2:]), 1), *kernel.shape[1::-1]), np.float32)
        flat = wide(kernel).reshape(*kernel.shape[:2], -1)
        return cls(
            library.call("conv_to_taps", taps, flat, vmap_method="sequential"), plan, precision
        )

    @property
    def is_depthwise(self) -> bool:
        *_, inputs, outputs = self.kernel.shape
        return self.plan.groups > 1 and inputs == 1 and outputs < self.plan.groups * _MANY_OUTPUTS

    @property
    def is_pointwise(self) -> bool:
        moves = ((s.span, s.stride, s.before, s.after) for s in self.plan.slides)
        return self.plan.groups == 1 and all(move == (1, 1, 0, 0) for move in moves)

    def takes_winograd(self, images: int, is_backward: bool = False) -> bool:
        """Whether that algorithm is allowed, and does clearly less work than the direct sum."""
        slides, (*window, inputs, outputs) = self.plan.slides, self.kernel.shape
        is_plain = self.plan.groups == 1 and all((s.stride, s.dilation) == (1, 1) for s in slides)
        if window != [1, 3, 3] or len(slides) != 2 or not is_plain or _is_exact(self.precision):
            return False
        tiles = images * math.prod(-(-slide.positions // _TILE) for slide in slides)
        # In multiply-adds for each pair of channels. Transforms count as so many.
        work = tiles * (_POINTS + 300 / inputs + 300 / outputs) + (300 if is_backward else 160)
        direct = images * math.prod(3 * slide.positions - 2 for slide in slides)
        return min(inputs, outputs) >= 16 and work < 0.9 * direct

    def forward(self, x: Array, bias: Array | None) -> Array:
        if self.is_pointwise:
            return products.dense("conv_pointwise", x, self.kernel[0, 0, 0], bias)
        if self.is_depthwise or self.takes_winograd(len(x)):
            return self.fused(x, Epilogue(bias=bias))
        return self._call("conv", Spec(self.shape(x), np.float32), x, self.kernel, wide(bias))

    def fused(self, x: Array, epilogue: Epilogue, weights: Weights | None = None) -> Array:
        """A dense or a depthwise convolution. Given `weights`, only the kernel's shape is read."""
        shape, steps = self.shape(x), self.steps()
        if self.is_depthwise:
            return layers.call("conv_depthwise", shape, x, self.kernel, epilogue, steps=steps)
        weights = weights or Weights(self.kernel, shape[-1])
        if self.is_pointwise:
            return layers.dense(x, weights, epilogue)
        if self.takes_winograd(len(x)):
            return layers.call("conv_winograd", shape, x, weights, epilogue, steps=steps)
        window = np.array(self.kernel.shape[:3], np.int64)
        return layers.call("conv_fused", shape, x, weights, epilogue, steps=steps, window=window)

    def backward(self, grad: Array, x: Array, is_x_needed: bool) -> tuple[Array, Array]:
        kernel, name = self.kernel, "conv"
        if self.is_pointwise:
            return products.dense_gradients(
                "conv_pointwise_grad", grad, x, kernel[0, 0, 0], is_x_needed
            )
        if self.is_depthwise:
            return self._call("conv_depthwise_grad", (x, kernel), grad, x, kernel)
        if self.takes_winograd(len(x), is_backward=True):
            name, operands = "conv_winograd", (grad, Weights(kernel, grad.shape[-1]), Epilogue())
            grad_x = layers.call(f"{name}_input_grad", x.shape, *operands, steps=self.steps())
        else:
            grad_x = self._call("conv_input_grad", x, grad, kernel)
        earlier = products.after(grad_x, is_x_needed)
        return grad_x, self._call(f"{name}_kernel_grad", kernel, grad, x, *earlier)

    def transposed(self, x: Array) -> Array:
        sizes = _three([slide.size for slide in self.plan.slides], 1)
        shape = len(x), *sizes, self.kernel.shape[-2] * self.plan.groups
        if self.is_depthwise:
            operands = shape, x, self.kernel, Epilogue()
            return layers.call("conv_transpose_depthwise", *operands, steps=self.steps())
        return self._call("conv_transpose", Spec(shape, np.float32), x, self.kernel)

    def transposed_backward(self, grad: Array, x: Array, is_x_needed: bool) -> tuple[Array, Array]:
        kernel = self.kernel
        if self.is_depthwise:
            return self._call("conv_transpose_depthwise_grad", (x, kernel), grad, x, kernel)
        grad_x = self._call("conv_transpose_input_grad", x, grad, kernel, wide(None))
        earlier = products.after(grad_x, is_x_needed)
        return grad_x, self._call("conv_transpose_kernel_grad", kernel, x, grad, *earlier)

    def shape(self, x: Array) -> tuple[int, ...]:
        positions = _three([slide.positions for slide in self.plan.slides], 1)
        return len(x), *positions, self.kernel.shape[-1]

    def steps(self) -> np.ndarray:
        slides = _three([(s.stride, s.dilation, s.before) for s in self.plan.slides], (1, 1, 0))
        return np.array(slides, np.int64).ravel()

    def _call(self, name: str, outputs: Any, *operands: Array) -> Any:
        return library.call(name, outputs, *operands, vmap_method="sequential", steps=self.steps())


def _is_exact(precision: Any) -> bool:
    precision = precision or settings.jax_flag("jax_default_matmul_precision")
    levels = precision if isinstance(precision, tuple) else (precision,)
    return any(lax.Precision(level) == lax.Precision.HIGHEST for level in levels)


def _three(per_axis: list[Any], neutral: Any) -> list[Any]:
    return [neutral] * (3 - len(per_axis)) + per_axis


def as_taps(kernel: Array, plan: Plan) -> Array:
    """A kernel as [depth, height, width, in / groups, out]."""
    outputs, inputs, *taps = plan.axes.rhs_spec
    kernel = kernel.transpose(*taps, inputs, outputs)
    return kernel.reshape(*[1] * (5 - kernel.ndim), *kernel.shape)


def from_taps(kernel: Array, shape: Sequence[int], plan: Plan) -> Array:
    """A kernel in the op's layout. XLA would copy it twice if it were reshaped first."""
    if not plan.layout.channels_last and kernel.size >= _LARGE_KERNEL:
        flat = Spec((*shape[:2], math.prod(shape[2:])), np.float32)
        kernel = library.call("conv_from_taps_grad", flat, kernel, vmap_method="sequential")
    elif not plan.layout.channels_last:
        kernel = jnp.moveaxis(kernel, (-1, -2), (0, 1))
    return kernel.reshape(shape)


def as_images(x: Array, plan: Plan) -> Array:
    sizes = _three([x.shape[axis] for axis in plan.layout.spatial], 1)
    x = jnp.moveaxis(wide(x), plan.layout.channel, -1)
    return x.reshape(-1, *sizes, x.shape[-1])


def from_images(images: Array, shape: Sequence[int], plan: Plan) -> Array:
    """The inverse of `as_images`. The channels in `shape` are ignored."""
    others = (size for axis, size in enumerate(shape) if axis != plan.layout.channel)
    return jnp.moveaxis(images.reshape(*others, -1), -1, plan.layout.channel)


def _define_kernels(rank: int, is_transposed: bool) -> None:
    family = conv_transpose if is_transposed else convolution
    op = family.BY_RANK[rank]

    def plan_of(x: Array | Spec, kernel: Array | Spec, options: dict[str, Any]) -> Plan:
        return family.plan_of(rank, x, kernel, **options)

    def fits(x: Spec, kernel: Spec, bias: Spec | None, **options: Any) -> str | None:
        if 0 in (*output_shape(x, plan_of(x, kernel, options).slides), x.size, kernel.size):
            return "an array is empty"
        return products.product_fits(options["precision"], x=x, kernel=kernel, bias=bias)

    def is_large(x: Spec, kernel: Spec, *_: Any, target: Target, **options: Any) -> str | None:
        return _is_large(x, kernel, plan_of(x, kernel, options), target, is_transposed)

    def wins(x: Spec, kernel: Spec, *_: Any, target: Target, **options: Any) -> str | None:
        return forward_wins(x, kernel, plan_of(x, kernel, options), target, is_transposed)

    def beats_plain_jax(
        x: Spec, kernel: Spec, *_: Any, size: str | None, **options: Any
    ) -> str | None:
        plan = plan_of(x, kernel, options)
        is_slow = plan.groups > 1 and _xlas_work(x, kernel, plan, is_transposed) >= _SLOW_IN_GROUPS
        return None if is_slow else size

    op._definition.beats_plain_jax = beats_plain_jax
    op.grad._definition.beats_plain_jax = limits.of_forward(beats_plain_jax)

    @op.def_kernel(fits=fits, wins=wins, batch=batches.images(rank))
    def forward(x: Array, kernel: Array, bias: Array | None, **options: Any) -> Array:
        plan = plan_of(x, kernel, options)
        conv, images = Convolution.of(kernel, plan, options["precision"]), as_images(x, plan)
        if is_transposed:
            y = from_images(conv.transposed(images), input_shape(x, plan.slides), plan)
            return biased(y, plan.layout, x, kernel, bias)
        y = from_images(conv.forward(images, bias), output_shape(x, plan.slides), plan)
        return dtypes.cast(y, jnp.result_type(x, kernel, *([] if bias is None else [bias])))

    @op.grad.def_kernel(
        fits=limits.of_forward(fits), wins=limits.of_forward(is_large), batch=batches.images(rank)
    )
    def backward(
        grad: Array, x: Array, kernel: Array, bias: Spec | None, *, needs: Names, **options: Any
    ) -> Gradients:
        plan = plan_of(x, kernel, options)
        conv, grad = Convolution.of(kernel, plan, options["precision"]), as_images(grad, plan)
        differentiate = conv.transposed_backward if is_transposed else conv.backward
        grad_x, grad_kernel = differentiate(grad, as_images(x, plan), "x" in needs)
        return {
            "x": from_images(grad_x, x.shape, plan),
            "kernel": from_taps(grad_kernel, kernel.shape, plan),
            "bias": products.column_sums(grad),
        }


def _xlas_work(x: Spec, kernel: Spec, plan: Plan, is_transposed: bool) -> Any:
    """XLA multiplies a grouped convolution as if it were dense, and the gaps of a stride too."""
    return _pixels(plan, x, is_transposed) * kernel.size * plan.groups


def _is_large(x: Spec, kernel: Spec, plan: Plan, target: Target, is_transposed: bool) -> str | None:
    work = _xlas_work(x, kernel, plan, is_transposed)
    return crossovers.reached(target, "conv", multiply_adds=work)


def forward_wins(
    x: Spec, kernel: Spec, plan: Plan, target: Target, is_transposed: bool = False
) -> str | None:
    outputs = kernel.shape[plan.axes.rhs_spec[is_transposed]]
    has_gaps = is_transposed and any(slide.stride > 1 for slide in plan.slides)
    if min(_pixels(plan, x, is_transposed), outputs) < _THIN and plan.groups == 1 and not has_gaps:
        return f"with under {_THIN} pixels or output channels, the kernel's tiles are nearly empty"
    return _is_large(x, kernel, plan, target, is_transposed)


def _pixels(plan: Plan, x: Spec, is_transposed: bool) -> int:
    """How many pixels the result has."""
    sizes = (slide.size if is_transposed else slide.positions for slide in plan.slides)
    return math.prod((*x.shape[: plan.layout.batch_rank], *sizes))


for _rank in (1, 2, 3):
    _define_kernels(_rank, is_transposed=False)
    _define_kernels(_rank, is_transposed=True)
