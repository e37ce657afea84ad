"""Convolution kernels: dense or grouped, depthwise, and pointwise, which is a matrix product.

They work with channels last. Channels first are transposed on the way in and out, and between one
layer and the next XLA cancels the two.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jprim.core import dtypes
from jprim.core.checks import Spec
from jprim.define import Op
from jprim.kernels.cpu import batches, crossovers, library, limits, products
from jprim.kernels.cpu.products import wide
from jprim.lowering.target import Target
from jprim.ops._common import Gradients, Names
from jprim.ops._windows import Slide, output_shape
from jprim.ops.convolution import Plan, conv1d, conv2d, conv3d, plan_of

# With fewer channels than this, a row of taps is best taken as one. It must then not meet padding.
_FEW_CHANNELS = 16


class _Convolution(NamedTuple):
    """Operands as the kernels take them, with three spatial axes and the channels last."""

    x: Array
    kernel: Array
    plan: Plan

    @classmethod
    def of(cls, x: Array, kernel: Array, plan: Plan) -> "_Convolution":
        kernel = wide(kernel).transpose(_kernel_order(plan))
        kernel = kernel.reshape(*[1] * (5 - kernel.ndim), *kernel.shape)
        return cls(_as_images(x, plan), kernel, plan)

    @property
    def is_depthwise(self) -> bool:
        return self.plan.groups > 1 and self.kernel.shape[-2] == 1

    @property
    def is_pointwise(self) -> bool:
        moves = ((s.span, s.stride, s.before, s.after) for s in self.plan.slides)
        return self.plan.groups == 1 and all(move == (1, 1, 0, 0) for move in moves)

    @property
    def copies(self) -> int:
        """How many outputs a depthwise convolution has for each input channel."""
        return self.kernel.shape[-1] // self.x.shape[-1]

    def forward(self, bias: Array | None) -> Array:
        x, kernel, slides = self.x, self.kernel, self.plan.slides
        if self.is_pointwise:
            return products.dense("conv_pointwise", x, kernel[0, 0, 0], bias)
        positions = _three([slide.positions for slide in slides], 1)
        y = Spec((len(x), *positions, kernel.shape[-1]), np.float32)
        if self.is_depthwise:
            x = jnp.repeat(x, self.copies, -1)
            return _call("conv_depthwise", y, slides, x, kernel, wide(bias))
        x, slides = self._padded_if_few_channels()
        return _call("conv", y, slides, x, kernel, wide(bias))

    def backward(self, grad: Array) -> tuple[Array, Array]:
        x, kernel, slides = self.x, self.kernel, self.plan.slides
        if self.is_pointwise:
            return products.dense_gradients("conv_pointwise_grad", grad, x, kernel[0, 0, 0])
        if self.is_depthwise:
            repeated = jnp.repeat(x, self.copies, -1)
            grad_x, grad_kernel = _call(
                "conv_depthwise_grad", (repeated, kernel), slides, grad, repeated, kernel
            )
            return grad_x.reshape(*x.shape, self.copies).sum(-1), grad_kernel
        padded, padded_slides = self._padded_if_few_channels()
        return (
            _call("conv_input_grad", x, slides, grad, kernel),
            _call("conv_kernel_grad", kernel, padded_slides, grad, padded),
        )

    def _padded_if_few_channels(self) -> tuple[Array, list[Slide]]:
        *others, last = self.plan.slides
        if self.x.shape[-1] >= _FEW_CHANNELS or last.dilation > 1:
            return self.x, self.plan.slides
        padded = jnp.pad(self.x, [(0, 0)] * 3 + [(last.before, last.after), (0, 0)])
        return padded, [*others, last._replace(before=0)]


def _call(name: str, outputs: Any, slides: list[Slide], *operands: Array) -> Any:
    steps = _three([(s.stride, s.dilation, s.before) for s in slides], (1, 1, 0))
    return library.call(
        name, outputs, *operands, vmap_method="sequential", steps=np.array(steps, np.int64).ravel()
    )


def _three(per_axis: list[Any], neutral: Any) -> list[Any]:
    return [neutral] * (3 - len(per_axis)) + per_axis


def _kernel_order(plan: Plan) -> list[int]:
    outputs, inputs, *taps = plan.axes.rhs_spec
    return [*taps, inputs, outputs]


def _as_images(x: Array, plan: Plan) -> Array:
    sizes = _three([x.shape[axis] for axis in plan.layout.spatial], 1)
    x = jnp.moveaxis(wide(x), plan.layout.channel, -1)
    return x.reshape(-1, *sizes, x.shape[-1])


def _from_images(images: Array, shape: list[int], plan: Plan) -> Array:
    """The inverse of `_as_images`. The channels in `shape` are ignored."""
    others = (size for axis, size in enumerate(shape) if axis != plan.layout.channel)
    return jnp.moveaxis(images.reshape(*others, -1), -1, plan.layout.channel)


def _define_kernels(op: Op[..., Array], rank: int) -> None:
    def plan(x: Array | Spec, kernel: Array | Spec, options: dict[str, Any]) -> Plan:
        names = ("stride", "padding", "dilation", "groups", "channel_axis")
        return plan_of(rank, x, kernel, *(options[name] for name in names))

    def fits(x: Spec, kernel: Spec, bias: Spec | None, **options: Any) -> str | None:
        if 0 in (*output_shape(x, plan(x, kernel, options).slides), x.size, kernel.size):
            return "an array is empty"
        return products.product_fits(options["precision"], x=x, kernel=kernel, bias=bias)

    def wins(
        x: Spec, kernel: Spec, bias: Spec | None, *, target: Target, **options: Any
    ) -> str | None:
        layout, slides, *_ = plan(x, kernel, options)
        pixels = math.prod(output_shape(x, slides)) // x.shape[layout.channel]
        # XLA multiplies a grouped convolution as if it were dense.
        work = pixels * kernel.size * options["groups"]
        return crossovers.reached(target, "conv", multiply_adds=work)

    @op.def_kernel(fits=fits, wins=wins, batch=batches.images(rank))
    def forward(x: Array, kernel: Array, bias: Array | None, **options: Any) -> Array:
        conv = _Convolution.of(x, kernel, plan(x, kernel, options))
        y = _from_images(conv.forward(bias), output_shape(x, conv.plan.slides), conv.plan)
        return dtypes.cast(y, jnp.result_type(x, kernel, *([] if bias is None else [bias])))

    @op.grad.def_kernel(
        fits=limits.of_forward(fits), wins=limits.of_forward(wins), batch=batches.images(rank)
    )
    def backward(
        grad: Array, x: Array, kernel: Array, bias: Spec | None, *, needs: Names, **options: Any
    ) -> Gradients:
        conv = _Convolution.of(x, kernel, plan(x, kernel, options))
        grad, order = _as_images(grad, conv.plan), _kernel_order(conv.plan)
        grad_x, grad_kernel = conv.backward(grad)
        grad_kernel = grad_kernel.reshape([kernel.shape[axis] for axis in order])
        return {
            "x": _from_images(grad_x, list(x.shape), conv.plan),
            "kernel": grad_kernel.transpose(np.argsort(order)),
            "bias": products.column_sums(grad),
        }


for _rank, _op in enumerate((conv1d, conv2d, conv3d), 1):
    _define_kernels(_op, _rank)
