"""An equation that the format has no step for, stored as `jax.export` serializes it."""

import base64
import dataclasses
import functools
import re
from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.mlir import ir, serialize_portable_artifact
from jax.interpreters.mlir import make_ir_context

from jprim.core import jaxprs
from jprim.graph import Node
from jprim.serving.saved.values import Unsavable

# Routines that only compute. A callback or a user's handler is not among them.
_KNOWN_TARGETS = re.compile(
    r"lapack_[a-z0-9]+_ffi|shape_assertion|ApproxTopK|mhlo\.(erf|tan|topk)"
    r"|stablehlo\.dynamic_(approx_top_k|reduce_window|rng_bit_generator|top_k)"
)
_STABLEHLO_VERSION = "1.13.0"
_UNKNOWN = "it calls {!r}, which is no call target that jprim knows"


def written(node: Node) -> str:
    def equation(*operands: Any) -> list[Any]:
        with node.equation.ctx.manager:
            return jaxprs.rebind(node.equation, operands, node.params)

    if (target := node.params.get("target_name")) and not _KNOWN_TARGETS.fullmatch(target):
        raise Unsavable(_UNKNOWN.format(target))
    specs = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in node.inputs)
    try:
        exported = _without_locations(jax.export.export(jax.jit(equation))(*specs))
        text = base64.b64encode(exported.serialize()).decode()
        read(text)
    except Exception as error:
        raise Unsavable(str(error).partition("\n")[0][:300]) from error
    return text


def _without_locations(exported: jax.export.Exported) -> jax.export.Exported:
    """They hold this machine's paths. The module is also written for an older jaxlib."""
    with make_ir_context():
        module = ir.Module.parse(exported.mlir_module())
        bare = module.operation.get_asm(enable_debug_info=False)
    serialized = serialize_portable_artifact(bare, _STABLEHLO_VERSION, True)
    return dataclasses.replace(exported, mlir_module_serialized=serialized)


@functools.lru_cache(256)
def read(text: str) -> jax.export.Exported:
    exported = jax.export.deserialize(bytearray(base64.b64decode(text, validate=True)))
    with make_ir_context():
        module = ir.Module.parse(exported.mlir_module())
        unknown = [x for x in _targets(module.operation) if not _KNOWN_TARGETS.fullmatch(x)]
    if unknown:
        raise ValueError(_UNKNOWN.format(unknown[0]))
    if exported.ordered_effects or exported.unordered_effects or exported.nr_devices != 1:
        raise ValueError("it has effects, or needs several devices")
    return exported


def _targets(operation: Any) -> Iterator[str]:
    if "call_target_name" in operation.attributes:
        yield operation.attributes["call_target_name"].value
    for region in operation.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from _targets(inner.operation)
