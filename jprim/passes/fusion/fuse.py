"""Puts fused ops in the place of layers."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jprim.core import settings
from jprim.core.call import call_of
from jprim.core.jaxprs import Equation, Jaxpr
from jprim.graph import Graph, Value, bodies, equations
from jprim.kernels.cpu import library
from jprim.kernels.cpu.layers import wide
from jprim.lowering import choice
from jprim.ops.fused import Format, Packed, fused_conv, fused_linear
from jprim.passes import regions
from jprim.passes.fusion import norm_gradients
from jprim.passes.fusion.layers import LAYERS, Layer, layers_in
from jprim.passes.fusion.ops import ONE_CPU


def fuse(graph: Graph) -> Graph:
    """Encloses in a region what one CPU kernel may be able to do, at any depth."""
    if not regions.may_be_rewritten():
        return graph
    for layer in layers_in(graph):
        if not layer.is_bare and is_large(layer.op.equation):
            regions.enclose(graph, layer.nodes, _FUSED_LAYER)
    norm_gradients.enclose(graph)
    return bodies.rewritten(
        graph, bodies.once(_fused_body), lambda x: equations.holds(x.equation, _is_fusible)
    )


def _fused_body(body: Jaxpr, _: Any) -> Jaxpr:
    return bodies.edited(body, fuse)


def _fuse_layers(graph: Graph) -> Graph:
    for layer in layers_in(graph):
        splice(graph, layer)
    return graph.edited()


_FUSED_LAYER = regions.Kind(_fuse_layers, fuse)


def is_large(equation: Equation) -> bool:
    size = sum(x.aval.size for x in (*equation.invars, *equation.outvars))
    return type(size) is int and size >= choice.FEWEST_ELEMENTS


def _is_fusible(equation: Equation) -> bool:
    return equation.primitive.name in (*LAYERS, norm_gradients.GRADIENT) and is_large(equation)


def splice(
    graph: Graph,
    layer: Layer,
    pack: Callable[[Any], Packed] | None = None,
    narrow: Format | None = None,
    is_forced: bool = False,
) -> bool:
    """Puts the fused op in a layer's place if it wins or `is_forced`, and says whether it did.

    With `narrow` weights it does so at any size, and without a kernel if XLA is to multiply them.
    """
    vectors = (x for vector in layer.affine.values() for x in vector.inputs)
    inputs = list(
        dict.fromkeys([layer.x, layer.weights, *vectors, *filter(None, [layer.residual])])
    )

    def fused(*arrays: Any) -> list[Any]:
        with settings.default_semantics():
            return [_fused(layer, dict(zip(inputs, arrays, strict=True)), pack, narrow)]

    (result,) = graph.add(fused, inputs, layer.nodes[-1])
    call = call_of(result.node.equation) if result.node else None
    if call is None or layer.result.aval != result.aval:
        return False
    if narrow:
        is_wanted = narrow.compute == "bfloat16" or bool(choice.choose(call, ONE_CPU).kernel)
    else:
        is_wanted = is_forced or not choice.loses_to_plain_jax(call, ONE_CPU)
    if not is_wanted:
        return False
    layer.replace(graph, result)
    return True


def _fused(
    layer: Layer,
    arrays: dict[Value, Any],
    pack: Callable[[Any], Packed] | None,
    narrow: Format | None,
) -> Any:
    x, weights, output_scales, groups = arrays[layer.x], arrays[layer.weights], None, None
    residual = arrays[layer.residual] if layer.residual else None
    if pack:
        weights, output_scales, input_scales, groups = pack(weights)
        x = x if input_scales is None else wide(x) * input_scales
    affine = layer.vectors(arrays, output_scales)
    common: Any = {"activation": layer.activation, "dtype": layer.result.dtype}
    if not layer.is_dense:
        common |= {"packed_from": layer.matrix if pack else None}
        return fused_conv(x, weights, affine, residual, options=(*layer.options.items(),), **common)
    layout: Any = "panels" if pack else "columns" if layer.is_transposed else "rows"
    if not pack:
        weights = weights.reshape(
            (layer.outputs, -1) if layer.is_transposed else (-1, layer.outputs)
        )
    elif narrow and narrow.has_words:
        layout = "words"
    elif narrow and narrow.compute and weights.shape[::2] == (1, layer.outputs):
        layout, weights = "rows", weights[0]
    common |= {"layout": layout, "outputs": layer.outputs, "compute": _compute(narrow)}
    return fused_linear(x, weights, affine, residual, groups, **layer.options, **common)


def _compute(narrow: Format | None) -> str | None:
    """Without an instruction for bytes, pairs of 16 bits are as fast, and lose less.

    A weight of 4 bits does not fit a byte once it has its group's scale.
    """
    if narrow is None or narrow.compute != "int8":
        return narrow and narrow.compute
    return "int8" if narrow.dtype == np.int8 and library.multiplies_bytes() else "int16"
