"""Prints docs/reference.md from the registry. `make format` rewrites the page."""

import inspect
import itertools
from collections.abc import Iterator

import jax

import jprim
from jprim import _compat
from jprim.passes import walk
from tests.ops import cases
from tests.ops.cases.records import Absent, Case, Twin

# Paddle's names, where they are neither jprim's nor in the op's case record.
PADDLE_NAMES = {
    "addmm": "addmm, baddbmm",
    **{f"conv_transpose{rank}d": f"conv{rank}d_transpose" for rank in (1, 2, 3)},
    "dot_product_attention": "scaled_dot_product_attention",
    "hard_sigmoid": "hardsigmoid",
    "hard_swish": "hardswish",
    "kl_div": "kldiv_loss",
    "linear": "linear_v2, fc",
    "matmul": "matmul, bmm",
    "mean": "mean, mean_all",
    "resize": "bilinear_interp, nearest_interp",
    "rms_norm": "rms_norm, fused_rms_norm_quant",
    "rope": "fused_rotary_position_embedding",
    "silu": "silu, swish",
    "soft_sign": "softsign",
    "unstack": "unstack, unbind",
    "vecdot": "dot",
}

IN_JAX_NUMPY = {
    "diag": "jnp.diag",
    "eye": "jnp.eye",
    "full_like": "jnp.full_like",
    "meshgrid": 'jnp.meshgrid(..., indexing="ij")',
    "numel": "jnp.size",
}

INTRODUCTION = """\
# Op reference

Generated from the registry by `make format`. `help(jprim.<op>)` describes each argument, and
[What every op promises](ops.md) holds for all of them. The primitives are those that an op's test
samples decompose into on the oldest supported JAX. The operands and attributes are those of its
[exported composite](export.md)."""


def signature(case: Case) -> str:
    parameters = inspect.signature(case.op).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    return f"{case.op.name}{bare}"


def primitives(case: Case) -> list[str]:
    names = set()
    for sample in case.samples:
        jaxpr = jax.make_jaxpr(jprim.decompose(sample.bind(case.op)))(*sample.arrays())
        names |= {equation.primitive.name for equation in walk.equations(jaxpr)}
    return sorted(names - set(_compat.WRAPPERS))


def kernels(case: Case) -> str:
    definition = case.op._definition
    passes = {"forward": definition.kernels, "backward": definition.derived("grad").kernels}
    found = [f"{k.platform} {direction}" for direction, given in passes.items() for k in given]
    return ", ".join(found) or "none"


def paddle_name(case: Case) -> str:
    if isinstance(case.paddle, Twin):
        return case.paddle.path.rpartition(".")[2]
    if isinstance(case.paddle, Absent):
        return f"none ({case.paddle.reason})"
    return PADDLE_NAMES.get(case.op.name, case.op.name)


def composite(case: Case) -> str:
    binder = case.op._binder
    options = binder.option_names - {"out_sharding"}
    attributes = ", ".join(name for name in binder.signature.parameters if name in options)
    return f"operands {', '.join(binder.operand_names)}; attributes {attributes or 'none'}"


def family(case: Case) -> str:
    return case.op.__module__.rpartition(".")[2].replace("_", " ").capitalize()


def paragraphs() -> Iterator[str]:
    yield INTRODUCTION
    ordered = sorted(cases.ALL.values(), key=lambda case: (family(case), case.op.name))
    families = {heading: [*members] for heading, members in itertools.groupby(ordered, family)}
    links = (
        f"| {heading} | {', '.join(f'[{case.op.name}](#{case.op.name})' for case in members)} |"
        for heading, members in families.items()
    )
    yield "\n".join(["| family | ops |", "| --- | --- |", *links])
    for heading, members in families.items():
        yield f"## {heading}"
        for case in members:
            yield f"### {case.op.name}\n\n`{signature(case)}`"
            yield inspect.getdoc(case.op).split("\n\n")[0]
            yield (
                f"- Paddle: {paddle_name(case)}\n"
                f"- Decomposes into: {', '.join(primitives(case)) or 'nothing'}\n"
                f"- Kernels: {kernels(case)}\n"
                f"- Exported with: {composite(case)}"
            )
    yield "## Left to jax.numpy\n\nThese Paddle ops compute nothing that `jax.numpy` does not."
    rows = (f"| {paddle} | `{ours}` |" for paddle, ours in IN_JAX_NUMPY.items())
    yield "\n".join(["| Paddle | use |", "| --- | --- |", *rows])


if __name__ == "__main__":
    print("\n\n".join(paragraphs()))
